import pytest

from kvtui.corpus.formats.numbers import shown, shown_text
from kvtui.corpus.tokens import tokenise
from tests.documents import by_character, docx, load, odt, paragraph, pptx, read_as, run, with_links, write, xlsx

MARKED = "10^5 of H_{2}O, ~~300~~450"
RAISED, LOWERED = '<w:vertAlign w:val="superscript"/>', '<w:vertAlign w:val="subscript"/>'
BASELINE = '<w:vertAlign w:val="baseline"/>'


def cited(path):
    """(file, number) -> text."""
    text = tokenise(load(path), by_character, 10**6)
    found = {}
    for position in text.lines.nonzero()[0]:
        place = [file.name for file in text.files if file.start <= position][-1], int(text.lines[position])
        found[place] = found.get(place, "") + text.characters[position]
    return {place: words.strip() for place, words in found.items()}


def cell(text, merge=""):
    return f"<w:tc><w:tcPr>{merge}</w:tcPr>{paragraph(text)}</w:tc>"


def test_a_docx_keeps_its_marks_also_through_styles_and_in_headings(tmp_path):
    styles = f'<w:style w:type="character" w:styleId="Up"><w:rPr>{RAISED}</w:rPr></w:style>'
    styles += '<w:style w:type="paragraph" w:styleId="H"><w:name w:val="heading 1"/><w:rPr><w:b/></w:rPr></w:style>'
    runs = run("10", "<w:b/><w:i/>") + run("5", '<w:rStyle w:val="Up"/>') + run(" of H") + run("2", LOWERED)
    runs += run("O, ") + run("3", "<w:strike/>") + run("00", "<w:dstrike/>") + run("unseen", "<w:vanish/>") + run("450")
    body = f'<w:p><w:pPr><w:pStyle w:val="H"/></w:pPr>{runs}</w:p><w:p>{runs}</w:p>'
    assert read_as(tmp_path, "a.docx", docx(body, styles=styles)) == [MARKED, "", MARKED]


@pytest.mark.parametrize(
    ("outer", "inner", "own", "line"),
    [
        ("", RAISED, LOWERED, "x_2"),
        ("", LOWERED, RAISED, "x^2"),
        (RAISED, "", LOWERED, "x_2"),
        (RAISED, LOWERED, "", "x_2"),
        (RAISED, RAISED, "", "x^2"),
        ("", RAISED, BASELINE, "x2"),
        ("", "<w:vanish/>", RAISED, "x"),
        ("", "<w:vanish/>", f'<w:vanish w:val="0"/>{RAISED}', "x^2"),
    ],
)
def test_the_nearest_formatting_of_a_docx_run_holds(tmp_path, outer, inner, own, line):
    styles = f'<w:style w:type="paragraph" w:styleId="P"><w:rPr>{outer}</w:rPr></w:style>'
    styles += f'<w:style w:type="character" w:styleId="Base"><w:rPr>{inner}</w:rPr></w:style>'
    styles += '<w:style w:type="character" w:styleId="C"><w:basedOn w:val="Base"/></w:style>'
    runs = run("x", BASELINE) + run("2", f'<w:rStyle w:val="C"/>{own}')
    body = f'<w:p><w:pPr><w:pStyle w:val="P"/></w:pPr>{runs}</w:p>'
    assert read_as(tmp_path, "a.docx", docx(body, styles=styles)) == [line]


def field(data):
    marks = (f'<w:r><w:fldChar w:fldCharType="{kind}">{inside}</w:fldChar></w:r>' for kind, inside in data.items())
    return "".join(marks)


@pytest.mark.parametrize(
    ("inside", "lines"),
    [
        (f"<w:del><w:r><w:delText>old</w:delText></w:r></w:del><w:ins>{run('new')}</w:ins>", ["new"]),
        (f"<w:moveFrom>{run('old')}</w:moveFrom><w:moveTo>{run('new')}</w:moveTo>", ["new"]),
        ("<m:oMath><m:r><m:t>t=7h+3</m:t></m:r></m:oMath>", ["$t=7h+3$"]),
        (f'<w:fldSimple w:instr="REF x">{run("Section 4.2")}</w:fldSimple>', ["Section 4.2"]),
        (f"<w:sdt><w:sdtContent>{run('Willow 27')}</w:sdtContent></w:sdt>", ["Willow 27"]),
        (field({"begin": "<w:ffData><w:checkBox><w:checked/></w:checkBox></w:ffData>", "end": ""}), ["[x]"]),
        (field({"begin": '<w:ffData><w:checkBox><w:default w:val="0"/></w:checkBox></w:ffData>', "end": ""}), ["[ ]"]),
        ('<w:r><w:t>KX</w:t><w:noBreakHyphen/><w:t>4</w:t><w:sym w:font="Symbol" w:char="F06D"/></w:r>', ["KX-4μ"]),
        (run("5 ") + run("m\uf06d", '<w:rFonts w:ascii="Symbol"/>') + run("g"), ["5 μμg"]),
        (run("10", '<w:position w:val="1"/>') + run("5", '<w:position w:val="8"/>'), ["10^5"]),
        (f"<w:r><w:ruby><w:rt>{run('くら')}</w:rt><w:rubyBase>{run('倉')}</w:rubyBase></w:ruby></w:r>", ["倉(くら)"]),
        (
            f"{run('a')}<w:r><w:pict><v:shape><v:textbox><w:txbxContent>{paragraph('box')}</w:txbxContent>"
            f"</v:textbox></v:shape></w:pict></w:r>{run('b')}",
            ["a", "", "box", "", "b"],
        ),
    ],
)
def test_what_is_no_plain_run_of_a_docx_is_kept(tmp_path, inside, lines):
    assert read_as(tmp_path, "a.docx", docx(f"<w:p>{inside}</w:p>")) == lines


def test_a_docxs_footnotes_lists_and_tables(tmp_path):
    level = '<w:lvl w:ilvl="0"><w:start w:val="1"/><w:numFmt w:val="decimal"/><w:lvlText w:val="%1."/></w:lvl>'
    numbering = f'<w:abstractNum w:abstractNumId="0">{level}</w:abstractNum>'
    numbering += '<w:num w:numId="1"><w:abstractNumId w:val="0"/></w:num>'
    step = f'<w:p><w:pPr><w:numPr><w:ilvl w:val="0"/><w:numId w:val="1"/></w:numPr></w:pPr>{run("step")}</w:p>'
    noted = f'<w:p>{run("In 1990")}<w:r><w:rPr>{RAISED}</w:rPr><w:footnoteReference w:id="7"/></w:r></w:p>'
    rows = [
        cell("Shed") + cell("Stock", '<w:gridSpan w:val="2"/>'),
        cell("East", '<w:vMerge w:val="restart"/>') + cell("") + cell("3"),
        cell("", "<w:vMerge/>") + cell("9") + cell(""),
    ]
    body = f"{step}{step}{noted}{step}<w:tbl>{''.join(f'<w:tr>{row}</w:tr>' for row in rows)}</w:tbl>"
    data = docx(body, numbering=numbering, footnotes=f'<w:footnote w:id="7">{paragraph("Dry.")}</w:footnote>')
    assert read_as(tmp_path, "a.docx", data) == [
        *(" 1. step", " 2. step", "", "In 1990[1]", "", " 3. step", ""),
        *("Shed | Stock | Stock", "East | | 3", "East | 9 |", "", "[1] Dry."),
    ]


def test_an_odt_keeps_its_marks_and_leaves_out_comments(tmp_path):
    looks = {
        "up": 'style:text-position="super 58%"',
        "down": 'style:text-position="-33% 58%"',
        "out": 'style:text-line-through-style="solid"',
        "bold": 'fo:font-weight="bold"',
        "unseen": 'text:display="none"',
    }
    style = '<style:style style:name="{}" style:family="text"><style:text-properties {}/></style:style>'
    spans = {name: f'<text:span text:style-name="{name}">{{}}</text:span>'.format for name in looks}
    text = f"{spans['bold'](10)}{spans['up'](5)} of H{spans['down'](2)}O, {spans['out'](300)}{spans['unseen'](1)}"
    body = f"<text:p>{text}<office:annotation><text:p>Why?</text:p></office:annotation>450</text:p>"
    assert read_as(tmp_path, "a.odt", odt(body, "".join(style.format(*each) for each in looks.items()))) == [MARKED]


def test_an_rtf_keeps_its_marks_and_its_code_page(tmp_path):
    text = r"{\b 10}\super 5\nosupersub  of H{\sub 2}O, {\strike 300}{\deleted 1}{\v 2}450\par"
    text += r"\'ca\'ee\'e4 C:\\b \u8364?{\pict\bin3 \b }\par"
    text += r"{\field{\*\fldinst FORMCHECKBOX {\*\formfield{\fftype1\ffres1}}}{\fldrslt}}"
    assert read_as(tmp_path, "a.rtf", rf"{{\rtf1\ansi\ansicpg1251 {text}}}") == [MARKED, "", r"Код C:\b €", "", "[x]"]


@pytest.mark.parametrize(
    ("text", "line"),
    [
        (r"{\deleted 10{\super 7}}new", "new"),
        (r"\v a\sub 2\nosupersub b\up0 c\v0 new", "new"),
        (r"x{\super\v 1\v0 2}{\v\deleted 3\v0 4\plain  \{y\}}", "x^2 {y}"),
        (r"5 {\f3 m}g, {\f3\'6d\b W\plain m}, \f3 a\f0 a", "5 μg, μΩm, αa"),
        (r"{\f3\u-3987\'6d\u956 m\uc0\u61549 m}{\f4 m}", "μμμμm"),
        (r'5 {\field{\*\fldinst SYMBOL 109 \\f "Symbol" \\s 12}{\fldrslt\f3\fs24}}g', "5 μg"),
    ],
)
def test_an_rtf_hides_all_that_is_hidden_and_shows_the_symbol_font(tmp_path, text, line):
    fonts = r"{\f0 Times;}{\f3\froman\fcharset2{\*\panose 0505}Symbol;}{\f4\fswiss Segoe UI Symbol;}"
    assert read_as(tmp_path, "a.rtf", rf"{{\rtf1\ansi\deff0{{\fonttbl{fonts}}}{text}}}") == [line]


def test_a_presentation_is_cited_by_slide(tmp_path):
    def shape(*runs):
        text = "".join(f"<a:r><a:rPr {style}/><a:t>{text}</a:t></a:r>" for text, style in runs)
        return f"<p:sp><p:txBody><a:p>{text}</a:p></p:txBody></p:sp>"

    runs = [("10", 'b="1"'), ("5", 'baseline="30000"'), (" of H", ""), ("2", 'baseline="-25000"'), ("O, ", "")]
    marks = shape(*runs, ("300", 'strike="sngStrike"'), ("450", ""))
    write(tmp_path, {"a.pptx": pptx("", marks, "<p:pic/>", shape(("one", "")) + shape(("two", "")))})
    assert cited(tmp_path) == {("a.pptx", 2): MARKED, ("a.pptx", 4): "one\n\ntwo"}
    corpus = load(tmp_path)
    list(corpus.text())
    assert corpus.skipped == {"a.pptx slide 3": "a page that is only a picture"}


def words(place, text):
    return f'<c r="{place}" t="inlineStr"><is>{text if "<" in text else f"<t>{text}</t>"}</is></c>'


def test_a_workbook_is_cited_by_sheet_and_row_with_its_values_as_shown(tmp_path):
    power = '<r><t>10</t></r><r><rPr><vertAlign val="superscript"/></rPr><t>5</t></r>'
    rows = [
        f'<row r="3">{words("B3", "Shed")}{words("C3", "unseen")}{words("D3", "Rate")}{words("E3", "Day")}</row>',
        f'<row r="4">{words("B4", "East")}<c r="D4" s="1"><v>0.15</v></c><c r="E4" s="2"><v>45000</v></c></row>',
        '<row r="5"><c r="E5" s="3"><v>300</v></c></row>',
        f'<row r="6" hidden="1">{words("B6", "unseen")}</row>',
        f'<row r="900">{words("B900", power)}<c r="D900"><f>1+2</f><v>3</v></c></row>',
    ]
    hidden = '<cols><col min="3" max="3" hidden="1"/><col min="6" max="16384" hidden="1"/></cols>'
    fees = f'{hidden}<sheetData>{"".join(rows)}</sheetData><mergeCells><mergeCell ref="B4:B5"/></mergeCells>'
    unplaced = "<sheetData><row/><row><c><v>1</v></c><c><f>A2</f></c><c><v>2</v></c></row></sheetData>"
    write(tmp_path, {"a.xlsx": xlsx(Fees=fees, Blank="<sheetData/>", Last=unplaced)})
    assert cited(tmp_path / "a.xlsx") == {
        ("a.xlsx#Fees", 3): "Shed | Rate | Day",
        ("a.xlsx#Fees", 4): "East | 15% | 2023-03-15",
        ("a.xlsx#Fees", 5): "East | | ~~300~~",
        ("a.xlsx#Fees", 900): "10^5 | 3 |",
        ("a.xlsx#Last", 2): "1 | | 2",
    }
    corpus = load(tmp_path, exclude=("*#Blank",))
    list(corpus.text())
    assert corpus.skipped == {"a.xlsx#Blank": "excluded"}
    assert corpus.all_notes() == [
        "What is hidden in a.xlsx#Fees is left out.",
        "Formulas in a.xlsx#Last have no saved result. Open the workbook and save it.",
    ]


@pytest.mark.parametrize(
    ("stored", "code", "text"),
    [
        ("123456789012", "General", "123456789012"),
        ("0.30000000000000004", "@", "0.3"),
        ("1.234E-5", 0, "0.00001234"),
        ("-1234.5", 39, "(1,234.50)"),
        ("-1234.5", '[>=1000]0.0,"k";0', "-1234.5"),
        ("2.675", '0.00" days"', "2.68 days"),
        ("1234.5", "[$€-407] #,##0.00", "€ 1,234.50"),
        ("45000.75", "[$-409]d/m/yy h:mm AM/PM;@", "2023-03-15 18:00:00"),
        ("45000", 22, "2023-03-15"),
        ("45000", "mmmm", "2023-03-15"),
        ("0", "h:mm", "00:00:00"),
        ("1.5", "[mm]:ss", "36:00:00"),
        ("-0.25", 46, "-6:00:00"),
        ("-1", 14, "-1"),
        ("12.5", "0.0 USD", "12.5"),
        ("-1234567.891234", 'General" kg"', "-1234567.891234 kg"),
        ("12.5", "[$-409]0.00", "12.50"),
        ("#N/A", "0%", "#N/A"),
        ("-1234.5", '"$"#,##0.00;[Red]"$"#,##0.00', "-$1,234.50"),
        ("-1234.5", '#,##0;"▲ "#,##0', "▲ 1,235"),
        ("-5", "[$$-409]0.00;@", "-$5.00"),
        ("0", '_("$"* #,##0_);_("$"* \\(#,##0\\);_("$"* "-"??_);_(@_)', " $- "),
        ("0.145", "0%", "15%"),
        ("0.145", '0.0"%"', "0.1%"),
        ("0.5", "%0", "0.5"),
        ("1250000", '0.0,,"M"', "1.3M"),
        ("12345678", "000\\-00\\-0000", "012-34-5678"),
        ("1234.5", "#\\ ##0.00", "1 234.50"),
        ("0.5", "0.0##", "0.5"),
        ("-0.00099999", 11, "-1.00E-03"),
        ("-125", "0 kr.", "-125"),
        ("1250", '0.0"k",', "1250"),
        ("-1.5", "# ?/?", "-1.5"),
        ("45000", '[$-411]ggge"年"m"月"d"日"', "2023-03-15"),
        ("59", 14, "1900-02-28"),
        ("-0.25", "h:mm", "-6:00:00"),
        ("3000000", 14, "3000000"),
    ],
)
def test_a_value_is_shown_in_its_format_and_a_date_in_isos(stored, code, text):
    assert shown(stored, code, False) == text


@pytest.mark.parametrize(("code", "text"), [(0, "a"), ("0.00", "a"), ('"No. "@', "No. a"), ("0;-0;0;@\\!", "a!")])
def test_text_takes_only_the_section_for_text(code, text):
    assert shown_text("a", code) == text


def test_a_sheet_of_many_cells_is_read_whole(tmp_path):
    row = "<row>" + "".join(f'<c s="1"><v>0.{n:02}</v></c>' for n in range(100)) + "</row>"
    lines = read_as(tmp_path, "a.xlsx", xlsx(A=f"<sheetData>{row * 700}</sheetData>"))
    assert lines[-700:] == [" | ".join(f"{n}%" for n in range(100))] * 700


@pytest.mark.parametrize("bound", [False, True], ids=["the style names the level", "the level names the style"])
def test_clauses_are_numbered_at_the_level_of_their_style(tmp_path, bound):
    def style(name, inside):
        return f'<w:style w:type="paragraph" w:styleId="{name}">{inside}</w:style>'

    levels = "".join(
        f'<w:lvl w:ilvl="{n}"><w:start w:val="1"/><w:numFmt w:val="decimal"/><w:lvlText w:val="{text}"/>'
        + f'<w:pStyle w:val="L{n}"/>' * bound
        + "</w:lvl>"
        for n, text in enumerate(["%1.", "%1.%2."])
    )
    numbering = f'<w:abstractNum w:abstractNumId="0">{levels}</w:abstractNum>'
    numbering += '<w:num w:numId="1"><w:abstractNumId w:val="0"/></w:num>'
    styles = style("L0", '<w:pPr><w:numPr><w:numId w:val="1"/></w:numPr></w:pPr>')
    styles += style(
        "L1", f'<w:basedOn w:val="L0"/><w:pPr><w:numPr><w:ilvl w:val="{int(not bound)}"/></w:numPr></w:pPr>'
    )
    styles += style("Like", '<w:basedOn w:val="L1"/>')
    body = "".join(f'<w:p><w:pPr><w:pStyle w:val="{n}"/></w:pPr>{run("x")}</w:p>' for n in ("L0", "L1", "Like", "L0"))
    lines = read_as(tmp_path, "a.docx", docx(body, styles=styles, numbering=numbering))
    assert [line.split()[0] for line in lines if line] == ["1.", "1.1.", "1.2.", "2."]


def test_an_odts_list_takes_its_numbering_from_its_paragraphs_style(tmp_path):
    level = '<text:list-level-style-number text:level="{0}" text:display-levels="{0}" '
    level += 'style:num-format="1" style:num-suffix="."/>'
    styles = f'<text:list-style style:name="N">{level.format(1)}{level.format(2)}</text:list-style>'
    styles += '<style:style style:name="P" style:family="paragraph" style:list-style-name="N"/>'
    item = '<text:list-item><text:p text:style-name="P">x</text:p>{}</text:list-item>'.format
    inner = f"<text:list>{item('') * 2}</text:list>"
    body = f"<text:list>{item(inner)}{item('')}</text:list>"
    assert [line.split()[0] for line in read_as(tmp_path, "a.odt", odt(body, styles)) if line] == [
        "1.",
        "1.1.",
        "1.2.",
        "2.",
    ]


MHT = """MIME-Version: 1.0
Subject: Saved page
Content-Type: multipart/related; boundary=a

--a
Content-Type: text/html; charset=iso-8859-1
Content-Transfer-Encoding: quoted-printable

<p>Caf=E9 10<sup>5</sup>
--a
Content-Type: image/png

AAAA
--a--
"""


def embedding(kind, content):
    data = docx(f'{paragraph("before")}<w:altChunk r:id="r0"/>{paragraph("after")}')
    types = f'<Types><Override PartName="/word/a.dat" ContentType="{kind}"/></Types>'
    parts = {"word/a.dat": content, "[Content_Types].xml": types}
    return with_links(data, "word/document.xml", ("aFChunk", "/word/a.dat"), **parts)


@pytest.mark.parametrize(
    ("kind", "content"),
    [
        ("text/html", "<p>Café 10<sup>5</sup>".encode("utf-16")),
        ("message/rfc822", MHT),
        ("application/rtf", r"{\rtf1\ansi Caf\'e9 10{\super 5}}"),
        ("text/plain", "Café 10^5"),
        ("application/vnd.openxmlformats-officedocument.wordprocessingml.document", docx(paragraph("Café 10^5"))),
    ],
    ids=["html", "mht", "rtf", "text", "docx"],
)
def test_a_document_inside_a_docx_is_read_in_its_place(tmp_path, kind, content):
    assert read_as(tmp_path, "a.docx", embedding(kind, content)) == ["before", "", "Café 10^5", "", "after"]


@pytest.mark.parametrize(
    ("name", "data", "part"),
    [
        ("a.docx", embedding("application/rtf", "damaged"), "a.dat"),
        ("a.docx", embedding("application/pdf", "%PDF-"), "a.dat"),
        ("a.odt", odt("<text:p>after<draw:frame><draw:object-ole/></draw:frame></text:p>"), "object"),
        ("a.rtf", r"{\rtf1 after{\object\objemb{\*\objdata 00}}}", "object 1"),
        ("a.html", "<p>after<iframe src=b.html></iframe>", "iframe 1"),
    ],
    ids=lambda value: value if len(value) < 9 else "",
)
def test_what_is_embedded_and_cannot_be_read_is_listed(tmp_path, name, data, part):
    write(tmp_path, {name: data})
    corpus = load(tmp_path / name)
    assert "after" in "".join(corpus.text())
    assert corpus.skipped[f"{name}:{part}"].startswith("an embedded")
