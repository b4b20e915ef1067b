import os
import zlib
from itertools import count

import pytest

from kvtui.corpus import parsing, worker
from kvtui.corpus.worker import TooCostly, bounded
from kvtui.errors import KvtuiError
from tests.documents import Page, docx, epub, load, odt, pdf, text_of, with_parts, write, xlsx, zipped


def shared_string(rows=100_000):
    def more(parts):
        links, kind = "xl/_rels/workbook.xml.rels", "http://schemas.openxmlformats.org/officeDocument/2006"
        link = f'<Relationship Id="s" Type="{kind}/relationships/sharedStrings" Target="sharedStrings.xml"/></Rel'
        space = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"
        strings = f'<sst xmlns="{space}"><si><t>{"word " * 6000}</t></si></sst>'
        return {links: parts[links].replace(b"</Rel", link.encode()), "xl/sharedStrings.xml": strings}

    cells = "".join(f'<row r="{n}"><c r="A{n}" t="s"><v>0</v></c></row>' for n in range(1, rows + 1))
    return with_parts(xlsx(Sheet=f"<sheetData>{cells}</sheetData>"), more)


def inflating_pdf(megabytes):
    packer = zlib.compressobj(1)
    packed = b"".join(packer.compress(b" " * 10**6) for _ in range(megabytes)) + packer.flush()
    stream = zlib.compress(packed).hex() + ">"
    filters = b"<< /Filter [/ASCIIHexDecode /FlateDecode /FlateDecode] /Length"
    return pdf(Page(stream)).replace(b"<< /Length", filters)


EXPANDING = {
    "strings.xlsx": lambda: shared_string(20_000),
    "empty.docx": lambda: docx("<w:p/>" * 3_000_000),
    "padded.docx": lambda: with_parts(docx("<w:p/>" * 3_000_000), lambda _: {"word/a.dat": os.urandom(10**6)}),
    "empty.odt": lambda: odt("<text:p/>" * 3_000_000),
    "empty.epub": lambda: epub("<b/>" * 3_000_000),
    "stream.pdf": lambda: inflating_pdf(200),
}


@pytest.mark.parametrize("name", EXPANDING)
def test_a_file_that_expands_is_skipped_once_and_the_others_are_read(tmp_path, monkeypatch, name):
    monkeypatch.setattr(worker, "LEAST_BYTES", 150 * 10**6)
    monkeypatch.setattr(worker, "BYTES_PER_BYTE", 100)
    write(tmp_path, {name: EXPANDING[name](), "z.html": "<p>text"})
    corpus = load(tmp_path)
    assert "".join(corpus.text()) == "=== z.html ===\ntext\n"
    [why] = corpus.skipped.values()
    assert why.startswith("over the limit of 1")
    monkeypatch.setattr(parsing, "bounded", None)
    assert text_of(corpus.documents[0]) == ""


def test_a_workbook_of_too_many_sheets_is_refused(tmp_path):
    book = {"xl/workbook.xml": f"<workbook>{'<sheet/>' * 10_001}</workbook>"}
    write(tmp_path, {"a.xlsx": zipped(book)})
    with pytest.raises(KvtuiError, match="10,001 sheets, and the limit is 10,000"):
        load(tmp_path / "a.xlsx")


@pytest.mark.parametrize("arguments", [(sum, [range(10**15)]), (abs, range(10**15))], ids=["one item", "many items"])
def test_endless_work_is_ended(monkeypatch, arguments):
    monkeypatch.setattr(worker, "LEAST_S", 0.1)
    with pytest.raises(TooCostly, match="s of CPU time"):
        list(bounded(0, map, *arguments))


def test_a_large_file_gets_more_time_only_as_it_gives_text(monkeypatch):
    monkeypatch.setattr(worker, "MOST_S", 0.2)
    pages = [range(10**6)] * 80
    with pytest.raises(TooCostly, match="s of CPU time"):
        list(bounded(10**9, map, sum, pages))
    assert len(list(bounded(10**9, map, "{:1000}".format, map(sum, pages)))) == 80
    with pytest.raises(TooCostly, match=r" [01] s of CPU time"):  # a long first page buys no long wait
        list(bounded(10**9, map, "{:100000}".format, map(sum, [range(1), range(10**15)])))


def test_a_reader_that_dies_costs_only_its_own_file():
    with pytest.raises(TooCostly, match="crashed"):
        list(bounded(0, map, os._exit, [1]))
    assert list(bounded(0, map, print, ["noise"])) == [None]


def test_readers_can_take_turns_and_be_abandoned():
    first, second = bounded(0, count, 0), bounded(0, count, 100)
    assert [next(first), next(second), next(first), next(second)] == [0, 100, 1, 101]
    first.close()
    second.close()
    assert list(bounded(0, iter, "ab")) == ["a", "b"]
