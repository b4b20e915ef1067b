import pytest

from tests.documents import docx, load, paragraph, pptx, read_as, with_links, write, xlsx

SPACES = 'xmlns:c="http://schemas.openxmlformats.org/drawingml/2006/chart" '
SPACES += 'xmlns:a="http://schemas.openxmlformats.org/drawingml/2006/main"'
GRAPHIC = f'<a:graphic {SPACES}><a:graphicData><c:chart r:id="r0"/></a:graphicData></a:graphic>'
SHAPES = {"xl/d.xml": f'<d xmlns:r="urn:relationships">{GRAPHIC}</d>'}
HOLDERS = {
    "docx": (docx(f"<w:p><w:r><w:drawing>{GRAPHIC}</w:drawing></w:r></w:p>"), "word/document.xml"),
    "pptx": (pptx(f"<p:graphicFrame>{GRAPHIC}</p:graphicFrame>"), "ppt/slides/slide1.xml"),
    "xlsx": (with_links(xlsx(A="<sheetData/>"), "xl/worksheets/0.xml", ("drawing", "../d.xml"), **SHAPES), "xl/d.xml"),
}


def points(values):
    return "".join(f'<c:pt idx="{n}"><c:v>{value}</c:v></c:pt>' for n, value in enumerate(values) if value is not None)


def words(tag, *values):
    return f"<c:{tag}><c:strRef><c:f>A1</c:f><c:strCache>{points(values)}</c:strCache></c:strRef></c:{tag}>"


def numbers(tag, *values, code="General"):
    cache = f"<c:numCache><c:formatCode>{code}</c:formatCode>{points(values)}</c:numCache>"
    return f"<c:{tag}><c:numRef>{cache}</c:numRef></c:{tag}>"


def title(text):
    return f'<c:title><c:tx><c:rich><a:p><a:r><a:rPr b="1"/><a:t>{text}</a:t></a:r></a:p></c:rich></c:tx></c:title>'


def plot(*series, kind="bar", own="", across="", up=""):
    inside = "".join(f"<c:ser>{words('tx', name)}{data}</c:ser>" for name, data in series)
    axes = f'<c:valAx><c:axId val="2"/>{up}</c:valAx><c:catAx><c:axId val="1"/>{across}</c:catAx>'
    return (
        f'<c:plotArea><c:{kind}Chart>{own}{inside}<c:axId val="1"/><c:axId val="2"/></c:{kind}Chart>{axes}</c:plotArea>'
    )


def holding(kind, chart, link="chart", settings=""):
    part = f"<c:chartSpace {SPACES}>{settings}<c:chart>{chart}</c:chart></c:chartSpace>"
    return with_links(*HOLDERS[kind], (link, "/c.xml"), **{"c.xml": part})


MONTHS, PERCENT = words("cat", "April", "May", "June"), '<c:numFmt formatCode="0%" sourceLinked="0"/>'
LEVELS = f"<c:lvl>{points(['Q1', 'Q2', 'Q1'])}</c:lvl><c:lvl>{points([2030, None, 2031])}</c:lvl>"
RUNS = [(0, "CO"), (-25000, "2"), (0, " in 10"), ("30%", "3"), (0, " t")]
SCRIPTS = "".join(f'<a:r><a:rPr baseline="{height}"/><a:t>{text}</a:t></a:r>' for height, text in RUNS)
SCRIPTED = f"<c:title><c:tx><c:rich><a:p>{SCRIPTS}</a:p></c:rich></c:tx></c:title>"
CHARTS = {
    "scripts": (
        SCRIPTED + plot(("Used", words("cat", "A") + numbers("val", 5)), across=SCRIPTED),
        ["CO_2 in 10^3 t", "", "CO_2 in 10^3 t | Used", "A | 5"],
    ),
    "gap": (
        plot(("Ferry", MONTHS + numbers("val", 41, None, 57)), ("Bus", MONTHS + numbers("val", 11, 12.0, "#N/A"))),
        ["| Ferry | Bus", "April | 41 | 11", "May | | 12", "June | 57 | #N/A"],
    ),
    "formats": (
        title("Beds") + plot(("Used", numbers("cat", 45413.0, code="mmm-yy") + numbers("val", 0.62, code="0%"))),
        ["Beds", "", "| Used", "2024-05-01 | 62%"],
    ),
    "axes": (
        plot(("Used", words("cat", "A") + numbers("val", 0.62)), across=title("Ward"), up=title("Share") + PERCENT),
        ["Share", "", "Ward | Used", "A | 62%"],
    ),
    "shares": (
        plot(("Used", numbers("val", 30, 4.4000000000000004)), own='<c:grouping val="percentStacked"/>', up=PERCENT),
        ["| Used", "1 | 30", "2 | 4.4"],
    ),
    "scatter": (
        plot(
            ("Oak", numbers("xVal", 1.5, 3) + numbers("yVal", 7, 9)),
            ("Ash", numbers("xVal", 2) + numbers("yVal", 4) + numbers("bubbleSize", 10)),
            kind="scatter",
        ),
        ["| Oak", "1.5 | 7", "3 | 9", "", "| Ash | Ash (size)", "2 | 4 | 10"],
    ),
    "levels": (
        plot(("Sales", f"<c:cat><c:multiLvlStrRef>{LEVELS}</c:multiLvlStrRef></c:cat>{numbers('val', 1, 2, 3)}")),
        ["| Sales", "2030 Q1 | 1", "2030 Q2 | 2", "2031 Q1 | 3"],
    ),
}


@pytest.mark.parametrize("kind", HOLDERS)
@pytest.mark.parametrize("name", CHARTS)
def test_a_chart_is_its_titles_and_each_value_beside_its_category(tmp_path, kind, name):
    chart, lines = CHARTS[name]
    assert read_as(tmp_path, f"a.{kind}", holding(kind, chart))[-len(lines) :] == lines


@pytest.mark.parametrize(
    ("flag", "on"), [('val="1"', True), ('val="true"', True), ("", True), ('val="0"', False), ('val="false"', False)]
)
def test_a_charts_flags_count_in_every_spelling(tmp_path, flag, on):
    labels = f"<c:dLbls>{PERCENT}<c:showVal {flag}/></c:dLbls>"
    chart = plot(("Used", labels + numbers("cat", 366, code="d/m/yyyy") + numbers("val", 1)))
    lines = read_as(tmp_path, "a.pptx", holding("pptx", chart, settings=f"<c:date1904 {flag}/>"))
    assert lines[-1] == ("1905-01-01 | 100%" if on else "1900-12-31 | 1")


@pytest.mark.parametrize("kind", HOLDERS)
@pytest.mark.parametrize(
    ("link", "why"),
    [
        ("chart", "a chart that cannot be read"),
        ("chartEx", "a chart that cannot be read"),
        ("oleObject", "an embedded object"),
    ],
)
def test_a_chart_with_no_saved_values_and_an_object_are_listed(tmp_path, kind, link, why):
    write(tmp_path, {f"a.{kind}": holding(kind, plot(("Used", "")), link), "z.docx": docx(paragraph("text"))})
    assert [each for name, each in load(tmp_path).skipped.items() if name.endswith(":c.xml")] == [why]
