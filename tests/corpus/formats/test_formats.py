import subprocess
import sys
from pathlib import Path

import pytest

from kvtui.corpus.tokens import tokenise
from kvtui.errors import KvtuiError
from tests.documents import (
    PICTURE,
    by_character,
    docx,
    epub,
    load,
    notebook,
    odt,
    paragraph,
    pdf,
    text_of,
    write,
    zipped,
)

INPUTS = Path(__file__).parents[4] / "shared" / "inputs"
LFS = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a1' * 32}\nsize 12345\n"
PAGE = "<html><head><style>p {}</style><script>run()</script></head><body><h1>Café</h1><p>Fish &amp;\n <b>chips</b></p>"


def by_line(corpus):
    """The text that has each line's or page's number."""
    text = tokenise(corpus, by_character, 10**6)
    found = {int(line): "".join(map(chr, text.ids[text.lines == line])).strip() for line in set(text.lines) - {0}}
    return {line: words for line, words in found.items() if words}


@pytest.mark.parametrize(
    ("name", "data", "expected"),
    [
        ("a.PDF", pdf("", "Café", "", "5 €"), {2: "Café", 4: "5 €"}),
        ("2401.12345", pdf("No suffix"), {1: "No suffix"}),
        ("a.epub", epub("日本 <i>one</i>", "", "three 😊"), {1: "日本 one", 3: "three 😊"}),
        ("a.html", PAGE, {1: "Café", 3: "Fish & chips"}),
        ("a.htm", PAGE.encode("utf-16"), {1: "Café", 3: "Fish & chips"}),
        ("a.html", '<meta charset="iso-8859-1"><p>“5 €”'.encode("cp1252"), {1: "“5 €”"}),
        ("a.html", '<meta charset="shift_jis"><p>日本語です'.encode("shift_jis"), {1: "日本語です"}),
        ("a.html", '<meta charset="shift_jis"><p>日本語です'.encode("utf-8-sig"), {1: "日本語です"}),
        ("a.docx", docx(paragraph("a &lt;b&gt; 語") + paragraph("two")), {1: "a <b> 語", 3: "two"}),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 12 else "",
)
def test_a_document_is_read_as_its_text(tmp_path, name, data, expected):
    write(tmp_path, {name: data})
    assert by_line(load(tmp_path / name)) == expected


def test_html_with_unclosed_tags_is_read_whole_or_refused(tmp_path):
    write(tmp_path, {f"{lines}.html": "".join(f"<font>line {n}<br>" for n in range(lines)) for lines in (400, 5000)})
    assert text_of(load(tmp_path / "400.html").documents[0]).endswith("line 399\n")
    with pytest.raises(KvtuiError, match="cannot be read as HTML"):
        by_line(load(tmp_path / "5000.html"))


def test_a_tables_rows_are_lines_whatever_its_widest_cell(tmp_path):
    write(tmp_path, {"a.html": f"<table><tr><td>{'x' * 9000}</td><td>y</td></tr>{'<tr><th>a<td>b' * 3}</table>"})
    assert text_of(load(tmp_path / "a.html").documents[0]).splitlines()[1:] == ["a | b"] * 3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_notebooks_cells_are_its_pages_and_its_images_are_left_out(tmp_path, encoding):
    outputs = [
        {"output_type": "stream", "name": "stdout", "text": ["\x1b[31mred\x1b[0m\n"]},
        {"output_type": "display_data", "metadata": {}, "data": {"image/png": "AAAA", "text/plain": ["<Figure>"]}},
        {"output_type": "error", "ename": "KeyError", "evalue": "'x'", "traceback": ["long"]},
    ]
    write(tmp_path, {"a.ipynb": notebook("# Título\ntext", ("", []), ("if x:\n    f()", outputs)).encode(encoding)})
    code = "```\nif x:\n    f()\n```\nOutput:\nred\n<Figure>\nKeyError: 'x'"
    assert by_line(load(tmp_path / "a.ipynb")) == {1: "# Título\ntext", 3: code}


def test_scanned_pages_among_others_are_listed(tmp_path):
    write(tmp_path, {"a.pdf": pdf(PICTURE, "text", "", PICTURE)})
    corpus = load(tmp_path)
    assert by_line(corpus) == {2: "text"}
    assert corpus.skipped == dict.fromkeys(["a.pdf p. 1", "a.pdf p. 4"], "a page that is only a picture")


@pytest.mark.parametrize(
    ("name", "make", "alone", "listed"),
    [
        ("a.pdf", lambda: pdf(PICTURE, PICTURE), "scanned PDF with no text.*OCR", "scanned, with no text"),
        ("a.pdf", lambda: pdf("text", locked=True), "needs a password", "needs a password"),
        ("a.pdf", lambda: pdf("text")[:90], "cannot be read as PDF", "not readable as PDF"),
        ("a.pdf", lambda: b"", "It is empty", "empty"),
        ("a.epub", lambda: epub("text", locked=True), "DRM", "locked by DRM"),
        ("a.epub", lambda: zipped({"a": "b"}), "cannot be read as EPUB", "not readable as EPUB"),
        ("a.docx", lambda: b"plain text", "cannot be read as docx", "not readable as docx"),
        ("a.docx", lambda: docx(" " * 65_000_000), "65.0 MB, and the limit .* is 64.0 MB", "over the limit"),
        ("a.xlsx", lambda: zipped({"xl/a.xml": " " * 65_000_000}), "65.0 MB, and the limit", "over the limit"),
        ("a.xlsx", lambda: b"\xd0\xcf\x11\xe0" * 200, "needs a password, or is in", "needs a password"),
        ("a.odt", lambda: zipped({"META-INF/manifest.xml": "<encryption-data/>"}), "password", "needs a password"),
        ("a.pptx", lambda: zipped({"a": "b"}), "cannot be read as pptx", "not readable as pptx"),
        ("a.pdf", lambda: LFS, "git lfs pull", "a Git LFS pointer"),
        ("a.csv", lambda: LFS, "git lfs pull", "a Git LFS pointer"),
        ("a.log", lambda: "boot ok\n" * 9 + "\0" * 16 + "up\n", "text with NUL", "binary, or text with NULs"),
        ("a.html", lambda: "<p><IMG src=scan.png>", "only a picture.*OCR", "only a picture"),
        ("a.html", lambda: "<script>show('<img>')</script>", "It is empty", "empty"),
        ("a.rtf", lambda: r"{\rtf1{\pict\pngblip 00}}", "only a picture", "only a picture"),
        ("a.docx", lambda: docx("<w:p><w:r><w:pict><v:imagedata/></w:pict></w:r></w:p>"), "OCR", "only a picture"),
        ("a.odt", lambda: odt("<text:p><draw:frame><draw:image/></draw:frame></text:p>"), "OCR", "only a picture"),
        ("a.ipynb", lambda: "[]", "cannot be read as a notebook", "not readable as a notebook"),
        ("a.html", lambda: "<script>run()</script>", "It is empty", "empty"),
    ],
)
def test_a_document_without_text_is_refused_alone_and_skipped_in_a_folder(tmp_path, name, make, alone, listed):
    write(tmp_path, {name: make(), "z.txt": "text"})
    with pytest.raises(KvtuiError, match=alone):
        load(tmp_path / name)
    assert load(tmp_path).skipped[name].startswith(listed)


def test_a_document_over_its_limit_is_refused_unread(tmp_path):
    with (tmp_path / "a.pdf").open("wb") as file:
        file.truncate(3 * 10**9)
    with pytest.raises(KvtuiError, match=r"holds 3.0 GB, and the limit for PDF is 2.0 GB"):
        load(tmp_path / "a.pdf")


def test_importing_loads_no_reader_and_no_model_library():
    code = "import sys, kvtui.corpus.changes\n"
    code += "assert not {'torch', 'pypdfium2', 'lxml', 'anydoc', 'nbformat', 'chardet'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_notebook_shows_rich_output_and_the_last_state_of_a_progress_bar(tmp_path):
    def shown(**data):
        return {"output_type": "display_data", "metadata": {}, "data": {f"text/{k}": v for k, v in data.items()}}

    outputs = [
        shown(markdown="**acc 0.93**", plain="<IPython.core.display.Markdown object>"),
        shown(html="<table><tr><th>a<th>b<tr><td>1<td></table>", plain="a b\n1"),
        *({"output_type": "stream", "name": "stderr", "text": text} for text in ("\r 1%", "\r 2%", "\r100%\r\n")),
    ]
    write(tmp_path, {"a.ipynb": notebook(f"![x](data:image/png;base64,{'A' * 100})", ("df", outputs))})
    code = "```\ndf\n```\nOutput:\n**acc 0.93**\na | b\n1 |\n100%"
    assert by_line(load(tmp_path / "a.ipynb")) == {1: "![x](data:image/png;base64,…)", 2: code}


@pytest.mark.skipif(not INPUTS.is_dir(), reason="../shared/inputs is absent")
@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("superscript.docx", "The pond holds 10^5 litres."),
        ("strikethrough.docx", "The deposit is ~~300~~450 crowns."),
        ("equation.docx", "The tank drains in $t=7h+3$ minutes."),
        ("fields.docx", "Field: Section 4.2"),
        ("numbering.docx", " 3. Rake out the weed."),
        ("table-rows.docx", "Heron | | 40"),
        ("form.pdf", "Plot wanted: Willow 27"),
        ("empty-cells.pdf", "Salary | | 2500"),
        ("note.rtf", "Café costs 5 € today"),
    ],
)
def test_files_that_other_programs_wrote(name, line):
    assert line in "".join(load(INPUTS / name).text()).splitlines()
