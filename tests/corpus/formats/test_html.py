import zipfile

import pytest
from inscriptis import Inscriptis
from inscriptis.css_profiles import CSS_PROFILES
from inscriptis.model.config import ParserConfig
from lxml import html

from tests.documents import epub, read_as, zipped

CASES = {
    "10<sup>6</sup> of H<sub>2</sub>O, e<sup>n+1</sup>, 10<sup>-3</sup>": ["10^6 of H_{2}O, e^{n+1}, 10^-3"],
    "2<sup>2<sup>n</sup></sup> and 2<sup>1</sup><sup><b>0</b></sup>": ["2^{2^n} and 2^10"],
    "In 1990<sup><a>3</a></sup>. In 1991.<sup>4</sup>5 died": ["In 1990^3. In 1991.^{4}5 died"],
    "the 1<sup>st</sup> Acme<sup>®</sup> in 1990<sup>[2]</sup>": ["the 1st Acme® in 1990[2]"],
    "<del>$100</del><ins>$80</ins> <s>a <b>b</b></s>": ["~~$100~~$80 ~~a b~~"],
    "<del><p>one<p>two</p></del>": ["~~one~~", "", "~~two~~"],
    '<i style="text-decoration: line-through">3</i>4<i style="vertical-align:super">5</i>': ["~~3~~4^5"],
    "<style>p{} .a,span.b{text-decoration:line-through}</style><span class='c b'>3</span>4": ["~~3~~4"],
    "<math><mfrac><mn>1</mn><msup><mi>x</mi><mn>2</mn></msup></mfrac></math>": [r"$\frac{1}{x^{2}}$"],
    "<input value=Willow><input type=checkbox checked><input type=password value=x>": ["Willow [x]"],
    "Pick<select><option>red<option selected>blue</select><textarea>a note</textarea>": ["Pick blue", "a note"],
    "<html><body>first</body></html><html><head><title>t</title><body>second": ["first", "second"],
    "<dl><dt>term<dd>def</dl><section>a</section><section>b</section>": ["term", "def", "a", "b"],
    "<div style='display:flex'><span>12</span><span>34</span></div><div style='display:grid'>5</div>": ["12 34", "5"],
    "a<div hidden>b</div><template>c</template><p style='display:none'>d<!-- -->e</p>": ["a"],
    "write &amp;lt; or ?a=1&amp;copy=2": ["write &lt; or ?a=1&copy=2"],
    "<ol start=5><li>a<li value=9>b<li>c</ol><ol reversed><li>d<li>e</ol>": [
        " 5. a",
        " 9. b",
        "10. c",
        " 2. d",
        " 1. e",
    ],
    "<ol type=A start=26><li>a<li>b</ol><ol type=i start=14><li>c</ol>": [" Z. a", "AA. b", "xiv. c"],
    "<table><tr><th>Shed<th>Sheep<tr><td rowspan=2>East<td>14<tr><td>9</table>": [
        "Shed | Sheep",
        "East | 14",
        "East | 9",
    ],
    "<table><thead><tr><th rowspan=2>A<th>B</thead><tbody><tr><td rowspan=0>c<td>1<tr><td>2<tbody><tr><td>d<td>3": [
        *("A | B", "c | 1", "c | 2", "d | 3")
    ],
    "<table><tr><td colspan=3>Title<tr><th><th colspan=2>2020<tr><td>a|b<td><td>1</table>": [
        *("Title", "| 2020 | 2020", r"a\|b | | 1")
    ],
    "<table><tr><td><p>12<p>34<td>a<br>b<td><table><tr><td>c<td>d</table></table>": ["12; 34 | a b | c, d"],
    "<table><tr><td>menu<td><pre>a\n b</pre><tr><td>c<td>d</table>": ["menu", "a", " b", "c | d"],
    "10<sup>a</sup>, 2<sup>e</sup>, 3<sup>o</sup>, 4<sup>º</sup>": ["10^a, 2^e, 3^o, 4º"],
    "<ol style='list-style:none'><li>a<li style='list-style-type:decimal'>b</ol>": ["    a", " 2. b"],
    "<ol><li>a<li style='list-style: none inside'>b<li>c</ol>": [" 1. a", "    b", " 3. c"],
    "<ol style='list-style:square'><li>a</ol><ol style='list-style-image:none'><li>b</ol>": ["  * a", " 1. b"],
    "1<span style='visibility:hidden'>x<b>y</b>z<input value=v><i style='visibility:visible'>2</i></span>": ["1 2"],
    "<table><tr><td>a<td style='visibility:hidden'>x<td>b<tr style='visibility:collapse'><td>y<td>z</table>": [
        "a | | b"
    ],
    "<ol><li style='visibility:hidden'>x<li style='backface-visibility:hidden'>b</ol>": [" 2. b"],
    "a\x0cb\x01<b>c</b>": ["a bc"],
}


@pytest.mark.parametrize("markup", CASES)
def test_a_page_reads_as_a_browser_shows_it(tmp_path, markup):
    assert read_as(tmp_path, "a.html", markup) == CASES[markup]


@pytest.mark.parametrize(
    "markup",
    [
        "<h1>A <i>b</i></h1><p>c <q>d</q><br>e</p><ul><li>f<ol><li><p>g<li>h</ol></ul><pre> i\n  <b>j</b></pre>k",
        "<h3>a<div>b</div></h3>c<br><br>d<ul><li><ul><li>e<br>f<ul><li>g</ul></ul><li></ul><ul><li><pre>h\n i</pre>",
        "<p style='margin-bottom:0in'>a</p>b<div style='padding-left:30px; margin-top:6pt'>c</div><div>d&nbsp; e",
        "a<span style='display:block'>b</span><div style='display:inline'>c</div>d<p style='white-space:pre'>e  f</p>",
    ],
)
def test_an_ordinary_page_reads_as_inscriptis_reads_it(tmp_path, markup):
    expected = Inscriptis(html.fromstring(markup), ParserConfig(css=CSS_PROFILES["strict"])).get_text()
    assert read_as(tmp_path, "a.html", markup) == [line.rstrip() for line in expected.splitlines()]


@pytest.mark.parametrize(
    ("label", "encoding", "text"),
    [("gb2312", "gb18030", "瑠璃喆€"), ("latin1", "cp1252", "“5 €”"), ("sjis", "cp932", "①"), ("utf-16", "utf-8", "é")],
)
def test_a_label_means_what_it_means_to_a_browser(tmp_path, label, encoding, text):
    markup = f'<!-- <meta charset="koi8-r"> --><meta content="text/html; charset={label}"><p>{text}'
    assert read_as(tmp_path, "a.html", markup.encode(encoding)) == [text]


@pytest.mark.parametrize(
    ("name", "start", "encoding", "options"),
    [
        ("a.html", "<meta charset=windows-1251>", "cp1251", {}),
        ("a.html", "<meta charset=windows-1251>", "utf-8-sig", {}),
        ("a.html", "<meta charset=windows-1251>", "utf-8", {"encoding": "utf-8"}),
        ("a.xhtml", '<?xml version="1.0" encoding="windows-1251"?>', "cp1251", {}),
        ("a.xhtml", '<?xml version="1.0"?><meta charset="latin1"/>', "utf-8", {}),
        ("a.eml", "Content-Type: text/plain; charset=windows-1251\n\n", "cp1251", {}),
        ("a.eml", "Content-Type: text/plain; charset=windows-1251\n\n", "utf-8-sig", {}),
        ("a.eml", "Content-Type: text/html; charset=utf-8\n\n<meta charset=latin1>", "utf-8", {}),
    ],
)
def test_a_label_holds_for_bytes_that_are_also_utf8(tmp_path, name, start, encoding, options):
    assert read_as(tmp_path, name, f"{start}Её".encode(encoding), **options) == ["Её"]


def test_an_epubs_style_sheet_counts(tmp_path):
    (tmp_path / "plain").write_bytes(epub('<link href="../a.css"/>10<span class="up">5</span>'))
    with zipfile.ZipFile(tmp_path / "plain") as book:
        parts = {name: book.read(name) for name in book.namelist()}
    assert read_as(tmp_path, "a.epub", zipped(parts | {"a.css": ".up { vertical-align: super }"})) == ["10^5"]


@pytest.mark.parametrize(
    ("markup", "lines"),
    [
        ('<ol type=""><li>a<li type="">b</ol>', [" 1. a", " 2. b"]),
        ('<li style="display:inline">a </li><li style="display:inline">b</li>', ["a b"]),
        ('4<span style="display:contents">5</span>0', ["450"]),
    ],
)
def test_an_empty_type_and_an_inline_display_are_taken_as_a_browser_takes_them(tmp_path, markup, lines):
    assert read_as(tmp_path, "a.html", markup) == lines
