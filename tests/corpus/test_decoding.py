import base64
import hashlib
import random
import struct

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from kvtui.corpus import decoding
from kvtui.corpus.decoding import decode_text, encoding_named
from kvtui.corpus.files import read_text
from kvtui.errors import KvtuiError, UsageError
from tests.documents import load, read_as, text_of, write

CLEAN = "The café is “open” – 5 €\nsecond line\n"
WESTERN = ["The café opens at nine.", "It costs £5 a week.", "Die Tür ist für Gäste geöffnet.", "Meet me at the café"]
WESTERN += ["Où?\n", "£5\n", "a,b\n1,é\n"]
OTHERS = [
    ("gbk", "仓库周三开门。"),
    ("gbk", "int main() { return 0; } // 这是程序的主函数\n" + "call();\n" * 50),
    ("big5", "今天天氣很好，我們去公園散步。"),
    ("shift_jis", "倉庫は水曜日に開きます。"),
    ("euc_jp", "倉庫は水曜日に開きます。"),
    ("iso2022_jp", "倉庫は水曜日に開きます。"),
    ("euc_kr", "창고는 수요일에 문을 엽니다."),
    ("cp1250", "Magazyn jest otwarty w środę rano."),
    ("cp1250", "Sklad se otevírá ve středu ráno."),
    ("cp1251", "Код от сейфа 7391."),
    ("cp932", "品名,数量,産地\n林檎,12,青森\n蜜柑,30,愛媛\n葡萄,8,山梨\n"),
    ("utf-8", "A line in plain English.\n" * 10_000 + "Zürich"),
    ("cp1252", "A line in plain English.\n" * 10_000 + "The café in Zürich"),
    ("cp1253", "Η αποθήκη ανοίγει την Τετάρτη."),
    ("cp1254", "Depo çarşamba günü açılıyor, değil mi?"),
    ("cp1255", "המחסן נפתח ביום רביעי."),
    ("cp1256", "يفتح المستودع يوم الأربعاء."),
    ("cp1257", "Sandėlis atidaromas trečiadienį, ačiū už žinią."),
    ("utf-16-le", "今天天气很好，我们去公园散步。仓库周三开门。"),
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_saved_forms_give_the_clean_text(tmp_path, encoding, line_end):
    data = CLEAN.replace("\n", line_end).encode(encoding)
    write(tmp_path, {"a": data})
    assert decode_text(data) == read_text(tmp_path / "a") == text_of(load(tmp_path).documents[0]) == CLEAN


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff\x1b"), max_size=12))
@example("# coding: cp1252\né")
@example("\x1b[31mred\x1b[0m, and echo \x1b$HOME")
def test_valid_utf8_is_never_misread(text):
    assert decode_text(text.encode()) == text


@pytest.mark.parametrize(("encoding", "text"), [*(("cp1252", text) for text in WESTERN), *OTHERS], ids=lambda v: v[:12])
def test_a_sentence_reads_right_in_its_encoding(encoding, text):
    assert decode_text(text.encode(encoding)) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "gbk", "shift_jis"])
def test_a_cut_last_character_spoils_only_itself(encoding):
    text = "今天天気很好，我去公園散歩。" * 3 if encoding == "gbk" else "倉庫は水曜日に開きます。" * 3
    assert decode_text(text.encode(encoding)[:-1]) == f"{text[:-1]}\ufffd"


@pytest.mark.parametrize("text", ["Größe: 5 €", "日本語です。" * 30], ids=len)
def test_damaged_utf8_is_skipped_with_the_way_to_read_it(tmp_path, text):
    data = text.encode() + b" caf\xe9."
    with pytest.raises(KvtuiError, match=r"is damaged UTF-8.* --encoding utf-8 reads it with \ufffd"):
        read_as(tmp_path, "a", data)
    assert read_as(tmp_path, "a", data, encoding="utf-8") == [f"{text} caf\ufffd."]
    assert read_as(tmp_path, "b.html", b"<meta charset=utf-8>" + data) == [f"{' '.join(text.split())} caf\ufffd."]
    assert "--encoding utf-8" in load(tmp_path).skipped["a"]


@pytest.mark.parametrize(("wrap", "left"), [("\n  ", "\n"), ("\\n", ""), ("\\r\\n", "")])
def test_base64_is_left_out_when_indented_or_in_a_json_string(tmp_path, wrap, left):
    data = wrap.join(base64.encodebytes(random.Random(0).randbytes(400)).decode().split())
    digests = wrap.join(hashlib.sha256(bytes([n])).hexdigest().upper() for n in range(9))
    assert read_as(tmp_path, "a", f'"{data}", "{digests}"') == f'"…{left * 7}", "{digests}"'.split("\n")


def test_a_guess_is_named_and_the_option_settles_it_for_what_is_not_unicode(tmp_path):
    write(tmp_path, {"a": "Код от сейфа 7391.".encode("cp1251"), "b": "né", "c": "né".encode("utf-16"), "d.png": b"\0"})
    write(tmp_path, {"e": "Größe: 5 € – déjà vu, café".encode()[:-1]})
    guessed, told = load(tmp_path), load(tmp_path, encoding="koi8-r", exclude=("e",))
    assert [text_of(each) for each in guessed.documents][-1] == "Größe: 5 € – déjà vu, caf\ufffd"
    assert guessed.all_notes() == [
        "Read as cp1251: a. If that is wrong, give --encoding.",
        "Damaged characters stand as \ufffd in e.",
    ]
    assert [text_of(each) for each in told.documents] == ["йНД НР ЯЕИТЮ 7391.", "né", "né", ""]
    assert told.all_notes() == ["Read as koi8-r: a."]


def test_an_encoding_has_one_name_and_an_unknown_one_is_refused():
    assert encoding_named("Windows-1251") == encoding_named("cp1251")
    for name in ("klingon", "base64", "rot13", "", "a\0"):
        with pytest.raises(UsageError, match="no encoding"):
            encoding_named(name)


@pytest.mark.parametrize("seed", range(5))
def test_noise_without_a_nul_is_still_binary(tmp_path, seed):
    with pytest.raises(KvtuiError, match="is binary"):
        read_as(tmp_path, "a", random.Random(seed).randbytes(3000).replace(b"\0", b""))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("shift", range(4))
def test_a_long_file_reads_the_same_wherever_its_head_ends(tmp_path, monkeypatch, encoding, shift):
    monkeypatch.setattr(decoding, "HEAD", 1024)
    text = "x" * shift + "日本😊😊語\n" * 500
    write(tmp_path, {"a": ("\ufeff" + text.replace("\n", "\r\n")).encode(encoding)})
    assert text_of(load(tmp_path / "a").documents[0]) == text


@pytest.mark.parametrize("head", [2**22, 4000])
def test_base64_is_left_out_and_lines_keep_their_numbers(tmp_path, monkeypatch, head):
    monkeypatch.setattr(decoding, "HEAD", head)
    monkeypatch.setattr(decoding, "BLOCK", 1000)
    data = random.Random(0).randbytes(57 * 50 + 7)
    kept = [hashlib.sha256(bytes([n])).hexdigest() for n in range(9)] + ["GATTACA" * 10] * 9
    text = f"![](data:image/png;base64,{base64.b64encode(data).decode()})\n\n{base64.encodebytes(data).decode()}end\n"
    lines = read_as(tmp_path, "a.md", text + "\n".join(kept))
    assert lines == ["![](data:image/png;base64,…)", "", "…", *[""] * 50, "end", *kept]


@pytest.mark.parametrize("text", ["é", "Zoë\n", "5 €", "中", "😊\n", "1,2,3\n4,5,6\n", "7", "0,0,0\n" * 50], ids=len)
def test_a_short_utf8_file_is_read_as_it_is_with_no_note(tmp_path, text):
    write(tmp_path, {"a.csv": text})
    corpus = load(tmp_path)
    assert ([text_of(each) for each in corpus.documents], corpus.all_notes()) == ([text], [])


@pytest.mark.parametrize("line", ["a plain line\n", "déjà vu\n"])
def test_the_nuls_that_a_crash_leaves_never_reach_the_text(tmp_path, monkeypatch, line):
    monkeypatch.setattr(decoding, "HEAD", 4000)
    write(tmp_path, {"early": f"{line * 50}\0\0\0{line}", "late": f"{line * 500}\0\0\0{line}"})
    corpus = load(tmp_path)
    assert [text_of(each) for each in corpus.documents] == ["", line * 501]
    assert corpus.skipped == {"early": "binary, or text with NULs"}
    assert corpus.all_notes() == ["NUL characters are left out of late."]


def test_a_small_binary_does_not_pass_for_utf16(tmp_path):
    catalogue = (
        struct.pack("<16I", *range(0, 640, 40)) + b"Open the file\0Close the file\0\0" * 4
    )  # offsets and strings
    with pytest.raises(KvtuiError, match="is binary"):
        read_as(tmp_path, "de.mo", catalogue)


def test_a_log_in_colours_is_text_and_ascii_is_not_named(tmp_path):
    write(tmp_path, {"a.log": (log := "\x1b[32mok\x1b[0m\n" * 50), "b.txt": "plain"})
    corpus = load(tmp_path)
    assert ([text_of(each) for each in corpus.documents], corpus.all_notes()) == ([log, "plain"], [])
