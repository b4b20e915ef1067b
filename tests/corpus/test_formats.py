import subprocess
import sys

import pytest

from kvtui.corpus.datasets import load_corpus
from kvtui.corpus.tokens import tokenise
from kvtui.errors import KvtuiError
from tests.documents import PICTURE, docx, epub, notebook, paragraph, pdf, text_of, write, zipped

PAGE = "<html><head><style>p {}</style><script>run()</script></head><body><h1>Café</h1><p>Fish &amp;\n <b>chips</b></p>"


def load(path):
    return load_corpus(str(path), 100, len, path.parent)


def by_line(corpus):
    """The text that has each line's or page's number."""
    text = tokenise(corpus, lambda piece: ([*map(ord, piece)], [(i, i + 1) for i in range(len(piece))]), 10**6)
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


def test_a_docx_has_its_tables_and_tracked_insertions_but_not_what_was_deleted(tmp_path):
    table = f"<w:tbl><w:tr><w:tc>{paragraph('left')}</w:tc><w:tc>{paragraph('right')}</w:tc></w:tr></w:tbl>"
    edit = "<w:del><w:r><w:delText>old</w:delText></w:r></w:del><w:ins><w:r><w:t>new</w:t></w:r></w:ins>"
    write(tmp_path, {"a.docx": docx(f"{table}<w:p>{edit}</w:p>")})
    assert text_of(load(tmp_path / "a.docx").documents[0]).split() == ["left", "|", "right", "new"]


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
    assert corpus.skipped == dict.fromkeys(["a.pdf:1", "a.pdf:4"], "a page that is only a picture")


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
    code += "assert not {'torch', 'pypdfium2', 'lxml', 'inscriptis', 'mammoth', 'nbformat'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)
