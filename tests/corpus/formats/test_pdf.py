import pytest

from kvtui.errors import KvtuiError
from tests.documents import PICTURE, Page, drawn, load, pdf, read_as, write

PROSE = ["First line of the page.", "Second line follows it.", "Third line is last."]


def lines(*texts, font="F"):
    return "".join(drawn(text, y=700 - 14 * number, font=font) for number, text in enumerate(texts))


def rows(*cells, xs=(72, 200, 300), font="F"):
    places = ((text, x, 700 - 20 * number) for number, row in enumerate(cells) for text, x in zip(row, xs, strict=True))
    return "".join(drawn(*place, font=font) for place in places if place[0])


def rules(*ends):
    return "".join(f"{x} {y} m {to_x} {to_y} l S\n" for x, y, to_x, to_y in ends)


def read(tmp_path, *pages):
    return read_as(tmp_path, "a.pdf", pdf(*(Page(page) if isinstance(page, str) else page for page in pages)))


def test_scripts_and_strikes_are_marked_and_an_underline_is_not(tmp_path):
    text = "BT /F 12 Tf 72 700 Td (10) Tj /F 7 Tf 4 Ts (5) Tj /F 12 Tf 0 Ts ( of H) Tj /F 7 Tf -2 Ts (2) Tj "
    text += "/F 12 Tf 0 Ts (O) Tj ET\n" + drawn("300450", y=680) + drawn("kept", y=660) + drawn("gone", y=640)
    note = "/Subtype /StrikeOut /Rect [72 637 99 650] /QuadPoints [72 650 99 650 72 637 99 637]"
    page = Page(text + rules((72, 683.5, 92, 683.5), (72, 658, 95, 658)), annotations=(note,))
    assert read(tmp_path, page) == ["10^5 of H_{2}O", "~~300~~450", "kept", "~~gone~~"]


@pytest.mark.parametrize("rotate", [0, 90, 180, 270])
@pytest.mark.parametrize("turn", ["1 0 0 1 0 -150", "0 1 -1 0 800 0", "-1 0 0 -1 612 792", "0 -1 1 0 -300 792"])
def test_a_page_reads_in_order_however_it_and_its_text_are_turned(tmp_path, rotate, turn):
    assert read(tmp_path, Page(f"{turn} cm\n{lines(*PROSE)}", rotate)) == PROSE


@pytest.mark.parametrize(
    ("head", "tail", "word"),
    [
        ("compre", "hensive", "comprehensive"),
        ("re", "sign", "re-sign"),
        ("KX", "4471", "KX-4471"),
        ("cost", "effective", "cost-effective"),
        ("state-of", "the-art", "state-of-the-art"),
        ("Hafenmeister, Hafen", "meister", "Hafenmeister, Hafenmeister"),
        ("long-hand, long", "hand", "long-hand, long-hand"),
    ],
)
def test_a_hyphen_at_a_lines_end_goes_only_from_a_word_that_has_none(tmp_path, head, tail, word):
    assert read(tmp_path, lines(f"It is {head}-", f"{tail} here.")) == [f"It is {word} here."]


def test_form_values_stand_beside_their_labels(tmp_path):
    tick = "/FT /Btn /AP << /N << /Yes 3 0 R >> >>"
    notes = (
        "/Subtype /Widget /FT /Tx /T (plot) /V (Willow 27) /Rect [150 695 300 712]",
        f"/Subtype /Widget {tick} /T (a) /V /Yes /AS /Yes /Rect [56 684 68 696]",
        f"/Subtype /Widget {tick} /T (b) /V /Off /AS /Off /Rect [56 670 68 682]",
        "/Subtype /Widget /FT /Ch /Ff 131072 /T (c) /Opt [[(1) (red)] [(2) (blue)]] /V (2) /Rect [150 655 300 668]",
        "/Subtype /Widget /FT /Tx /Ff 8192 /T (pin) /V (1234) /Rect [350 695 400 712]",
        "/Subtype /FreeText /Contents (Typed below) /Rect [72 600 300 620]",
    )
    page = Page(lines("Plot wanted:", "Water", "Power", "Colour:"), annotations=notes)
    assert read(tmp_path, page) == ["Plot wanted: Willow 27", "[x] Water", "[ ] Power", "Colour: blue", "Typed below"]


@pytest.mark.parametrize("font", "FM")
@pytest.mark.parametrize("frame", [False, True])
def test_each_value_stays_under_its_heading(tmp_path, font, frame):
    table = rows(("Item", "Debit", "Credit"), ("Rent", "900", ""), ("Tax", "12", ""), ("Salary", "", "2500"), font=font)
    across, down = [(70, y, 400, y) for y in (714, 694, 634)], [(x, 634, x, 714) for x in (70, 198, 298, 400)]
    found = read(tmp_path, table + rules(*across, *down) * frame + drawn(PROSE[0] * 3, y=600))
    assert found == ["Item | Debit | Credit", "Rent | 900 |", "Tax | 12 |", "Salary | | 2500", PROSE[0] * 3]


def test_numbers_set_right_stay_under_headings_set_left(tmp_path):
    values = drawn("Rent", y=680) + drawn("900", 270, 680) + drawn("Pay", y=660) + drawn("2500", 370, 660)
    assert read(tmp_path, rows(("Item", "Debit", "Credit")) + values)[1:] == ["Rent | 900 |", "Pay | | 2500"]


def test_a_ruled_table_has_its_merged_and_wrapped_cells_in_one_line(tmp_path):
    text = rows(("Shed", "Sheep", "Goats"), ("East", "14", "3"), ("", "9", "six in"), ("", "", "all"))
    across = [(70, 714, 400, 714), (70, 694, 400, 694), (198, 674, 400, 674), (70, 634, 400, 634)]
    grid = rules(*across, *((x, 634, x, 714) for x in (70, 198, 298, 400)))
    assert read(tmp_path, text + grid) == ["Shed | Sheep | Goats", "East | 14 | 3", "East | 9 | six in all"]


def test_lists_and_listings_are_no_tables(tmp_path):
    steps = rows(("1.", "Close it"), ("2.", "Lift it"), xs=(72, 110))
    code = rows(("int", "count;"), ("char", "letter;"), xs=(72, 140), font="M")
    assert read(tmp_path, steps, code) == ["1. Close it", "2. Lift it", "int count;", "char letter;"]


def test_a_scan_under_a_stamp_is_refused_or_listed_and_one_with_ocr_is_read(tmp_path):
    stamped = [Page(PICTURE.stream + drawn(f"Scanned, page {number}")) for number in (1, 2)]
    with pytest.raises(KvtuiError, match="scanned PDF with no text but a stamp"):
        read(tmp_path, *stamped)
    write(tmp_path, {"a.pdf": pdf(stamped[0], Page(f"{PICTURE.stream}3 Tr {drawn('Total 5')}"))})
    corpus = load(tmp_path / "a.pdf")
    assert "".join(corpus.text()) == "Scanned, page 1\nTotal 5\n"
    assert corpus.skipped == {"a.pdf p. 1": "a scanned page, but for a stamp or caption"}


@pytest.mark.parametrize(
    ("shown", "line"),
    [
        ("[(Z) -111 (¨) 444 (urich)] TJ", "Zürich"),
        ("[(Zu) 444 (¨) -111 (rich)] TJ", "Zürich"),
        ("[(gar) -83 (¸) 416 (con, ) -111 (´) 444 (ecole)] TJ", "garçon, école"),
        ("[(an ) -167] TJ 3 Ts [(´) 500] TJ 0 Ts (Ecole) Tj", "an École"),
        ("(`a` x^2 ~b it´s) Tj", "`a` x^2 ~b it´s"),
    ],
)
def test_an_accent_joins_only_a_letter_that_it_is_drawn_over(tmp_path, shown, line):
    assert read(tmp_path, f"BT /F 12 Tf 72 700 Td {shown} ET") == [line]


@pytest.mark.parametrize(
    ("ligature", "word"), [("لا", "سلام"), ("\ufefb", "سلام"), ("لم", "سلمم"), ("\ufc42", "سلمم"), ("بب", "سببم")]
)
def test_a_ligatures_letters_keep_their_order(tmp_path, ligature, word):
    page = Page(drawn("abc", font="M") + drawn("oXer", y=600, font="M"))
    data = pdf(page, letters={"a": "م", "b": ligature, "c": "س", "X": "ff"})
    assert read_as(tmp_path, "a.pdf", data) == [word, "offer"]


@pytest.mark.parametrize(("across", "up"), [(0, 0), (0.3, 0), (-0.25, -0.25), (0.7, -0.7)])
def test_text_that_is_printed_over_itself_is_read_once(tmp_path, across, up):
    text = "Hall 1100, will fill..."
    page = drawn(text) + drawn(f"{text} ", 72 + across, 700 + up) + drawn(text, y=686)
    assert read(tmp_path, page) == [text, text]


@pytest.mark.parametrize("frame", [False, True])
@pytest.mark.parametrize(("clip", "x"), [("", 200), ("70 650 127 60 re W n", 200), ("70 650 127 60 re W n", 250)])
def test_a_cell_that_is_cut_off_leaves_the_next_in_its_column(tmp_path, frame, clip, x):
    long, xs = "Scaffold hire, order 77-20291234", (72, x, 300)
    page = rows(("Item", "Debit", "Credit"), xs=xs) + f"q {clip} {drawn(long, y=680)} Q " + drawn("5830", x, 680)
    page += drawn("Pay", y=660) + drawn("25", 300, 660)
    across, down = [(70, y, 400, y) for y in (714, 694, 674, 654)], [(x, 654, x, 714) for x in (70, 198, 298, 400)]
    assert read(tmp_path, page + rules(*across, *down) * frame)[1:] == [f"{long} | 5830 |", "Pay | | 25"]


def test_tightly_set_punctuation_starts_no_cell(tmp_path):
    assert read(tmp_path, "BT /M 12 Tf 72 700 Td [(in the end,) 560 (all)] TJ ET") == ["in the end,all"]


def test_attachments_are_listed(tmp_path):
    names = b"/Catalog /Names << /EmbeddedFiles << /Names [(a) << /Type /Filespec /F (fees.xlsx) >>] >> >>"
    write(tmp_path, {"a.pdf": pdf("See the attachment.").replace(b"/Catalog", names)})
    assert load(tmp_path).skipped == {"a.pdf:fees.xlsx": "an attachment"}


def test_a_doubled_letter_in_small_turned_text_is_no_overprint(tmp_path):
    margin = "BT /F 5 Tf 0 1 -1 0 30 100 Tm (Bell will fill) Tj ET"
    assert (
        read(tmp_path, drawn("The page has far more upright text than turned text.") + margin)[-1] == "Bell will fill"
    )
