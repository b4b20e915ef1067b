"""The HTML export, in a real browser."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace
from playwright.sync_api import expect, sync_playwright

from kvtui import messages as m
from kvtui.recording.export import export
from kvtui.recording.reader import Recording
from kvtui.recording.writer import Recorder
from kvtui.units import printable
from tests.recorded import ODD, MadeUp, odd
from tests.recording.test_conversations import CITED, RUN, asked, shown
from tests.recording.test_format import record

REAL = Path(__file__).parents[2] / "assets" / "needle.kvrec"
SCREENS = {
    "desktop": {"viewport": {"width": 1280, "height": 720}},
    "390": {"viewport": {"width": 390, "height": 780}, "has_touch": True, "is_mobile": True},
    "360": {"viewport": {"width": 360, "height": 640}, "has_touch": True, "is_mobile": True},
}
# Whether the element's text is all on the screen, with nothing over it and nothing cut off.
IN_SIGHT = """element => {
    const range = document.createRange();
    range.selectNodeContents(element);
    const corners = box => [[box.left + 2, box.top + 3], [box.right - 2, box.bottom - 3]];
    const points = [...range.getClientRects()].filter(box => box.width > 4).flatMap(corners);
    return points.length > 0 && points.every(point => element.contains(document.elementFromPoint(...point)));
}"""
PIXEL = """(canvas, [x, y]) =>
    [...canvas.getContext('2d').getImageData(x * canvas.width, y * canvas.height, 1, 1).data.slice(0, 3)]"""


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def visit(browser, tmp_path):
    """Each visit must end with no request but the page's own, no error, and no dialog."""
    pages, trouble, path = [], [], tmp_path / "page.html"

    def open_page(source, **options):
        with Recording(source if isinstance(source, Path) else source.write(tmp_path / "run.kvrec")) as recording:
            export(recording, "html", path, overwrite=True)
        pages.append(page := browser.new_page(offline=True, **options))
        page.on("request", lambda request: request.url == path.as_uri() or trouble.append(request.url))
        page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
        for kind in ("pageerror", "dialog"):
            page.on(kind, lambda what: trouble.append(what))
        page.goto(path.as_uri())
        if options.get("java_script_enabled", True):
            page.wait_for_selector("#inspector")
        return page

    yield open_page
    for page in pages:
        page.close()
    assert trouble == []


def test_pointing_at_a_token_of_a_real_run_shows_its_needle(visit, tmp_path):
    page = visit(REAL)
    page.locator("[data-token]", has_text="836").hover()
    expect(page.locator("#token")).to_have_text("836")
    first = page.locator("#sources li").first
    expect(first.locator(".place")).to_have_text("haystack.txt:815")
    expect(first.locator(".passage")).to_have_text("The height of Mount Pellam is 8361 metres.")
    expect(first.locator(".peak")).to_have_text("836")
    expect(page.locator("#alternatives .taken code")).to_have_text("836")
    assert (tmp_path / "page.html").stat().st_size <= 5000 * page.locator("[data-token]").count()


def test_keys_move_the_cursor_and_a_click_holds_it(visit):
    page = visit(MadeUp())
    tokens, about = page.locator("[data-token]"), page.locator("#about")
    tokens.nth(5).click()
    tokens.nth(1).hover()
    expect(about).to_contain_text("token 6 of 6")
    page.keyboard.press("ArrowRight")
    expect(about).to_have_text("token 1 of 6probability 75%retriever topk")
    page.keyboard.press("Escape")
    tokens.nth(2).hover()
    expect(about).to_contain_text("token 3 of 6")
    page.locator(".cited summary").first.click()
    expect(page.locator(".cited .passage").first).to_be_visible()
    expect(page.locator(".cited .passage").first).to_have_text("The vault's code is 7391.")


@pytest.mark.parametrize("scheme", ["dark", "light"])
def test_the_heatmaps_stand_out_at_the_needles_head_and_position(visit, scheme):
    run = MadeUp()
    page = visit(run, color_scheme=scheme)
    heads, trace = page.locator("#heads"), page.locator("#trace")

    def strongest(canvas, points):
        def contrast(point):
            lightness = sum(a * b for a, b in zip(canvas.evaluate(PIXEL, point), (0.3, 0.6, 0.1), strict=True))
            return lightness if scheme == "dark" else -lightness

        return max(points, key=lambda name: contrast(points[name]))

    cells = {(layer, head): [(layer + 0.5) / 3, (head + 0.5) / 4] for layer in range(3) for head in range(4)}
    assert strongest(heads, cells) == run.needle_head
    assert (
        strongest(trace, {at: [at / run.context, 0.5] for at in (100, 900, run.needle_peak, 2000)}) == run.needle_peak
    )
    box = heads.bounding_box()
    heads.hover(position={"x": box["width"] / 2, "y": box["height"] * 5 / 8})
    expect(page.locator("#head")).to_contain_text("Layer 1, head 2")
    expect(page.locator("#head")).to_contain_text("50% to “␣7391” in notes.md:21")
    page.get_by_label("Colour by").select_option("Attention on the text")
    assert strongest(heads, cells) == run.needle_head
    expect(page.locator("#heads-legend")).to_contain_text("log scale")
    page.locator("#theme").click()
    assert page.locator("html.dark").count() == (scheme == "light")


def test_markup_stays_text(visit):
    page, text = visit(odd()), printable("".join(ODD))
    page.locator("[data-token]").nth(1).hover()
    expect(page.locator("#token")).to_have_text("<script>alert(1)</script>")
    for selector in ("h2", "#intro", "#sources .place", "#sources .passage", ".cited", "#files bdi:last-child"):
        expect(page.locator(selector).first).to_contain_text(text)
    expect(page.locator(".answer")).to_contain_text("<script>alert(1)</script>")
    assert page.locator("script").count() == 2 and page.locator("a, b, img").count() == 0


def test_an_unwatched_token_says_so_and_the_conversation_reads_without_scripts(visit, tmp_path):
    recorder = Recorder(tmp_path / "plain.kvrec")
    for event in (
        MadeUp().ready(),
        m.AnswerStarted("?"),
        m.AnswerStarted("Why?"),
        m.Tokens([m.Step(1, "So", "full")], 1),
    ):
        recorder(event)
    recorder.close()
    page = visit(recorder.path, viewport={"width": 360, "height": 700})
    expect(page.locator("#head")).to_contain_text("Not measured")
    expect(page.locator("#sources")).to_contain_text("not recorded")
    assert page.locator("html").evaluate("root => root.scrollWidth") <= 360
    assert visit(recorder.path, java_script_enabled=False).locator(".answer").last.inner_text() == "So"


def test_markdown_is_drawn_and_its_tokens_can_be_clicked(visit):
    code = ("```py\n", "def", " f", "():\n\treturn", " '<b>'\n", "```\n")
    answer = ("# Top\n", "**bo", "ld** [a", "](http://a.io/x) ![i](http://a.io/i)\n", *code, "|k|\n|-|\n|", "cell", "|")
    page = visit(MadeUp(answer=answer, steps=len(answer), turns=1))
    for selector, text, token in (("h3", "Top", 1), ("strong", "bo", 2), (".keyword", "def", 6), ("td", "cell", 12)):
        page.locator(f".answer {selector}").get_by_text(text).or_(page.locator(selector, has_text=text)).last.click()
        expect(page.locator("#about")).to_contain_text(f"token {token} of 13")
    page.keyboard.press("ArrowRight")  # to one that is only markup
    expect(page.locator("#token")).to_have_text("|")
    assert page.locator("pre").text_content() == "def f():\n\treturn '<b>'\n"
    expect(page.locator(".answer p")).to_have_text("bold a a.io ↗ ![i](http://a.io/i)")
    assert page.locator("a").get_attribute("href") == "http://a.io/x" and page.locator("img, b").count() == 0


def test_a_restored_turn_shows_its_passages_and_the_next_its_tokens(visit, tmp_path):
    page = visit(record(tmp_path / "a", [RUN.ready(), RUN.passage(), shown("old"), *asked("new")]))
    expect(page.locator(".answer strong")).to_have_text("1234")
    expect(page.locator(".cited .source").first).to_have_text(f"80%book.pdf p. 12{CITED.text}", use_inner_text=False)
    page.locator("[data-token]").last.click()
    expect(page.locator("#about")).to_contain_text("token 2 of 2")


def in_sight(locator):
    return locator.evaluate(IN_SIGHT)


@pytest.mark.parametrize("screen", SCREENS)
def test_the_page_is_usable_on_each_screen(visit, screen):
    name, needle = "folder/" * 30 + "notes.md", ("The", " vault" * 150, "'s", " code", " is", " 7391", ".", "\n")
    run = MadeUp(names=("book.pdf", name), needle=needle, answer=("It", " is", " 907", " unquestionably"), turns=6)
    page, touch = visit(run, **SCREENS[screen]), screen != "desktop"
    tokens, about, first = page.locator("[data-token]"), page.locator("#about"), page.locator("#sources li").first

    def press(locator, **where):
        (locator.tap if touch else locator.click)(**where)

    # The first screen
    for words in ("Click or tap any word", "retriever", "book.pdf", name, "native+tailm"):
        assert in_sight(page.locator("#intro").get_by_text(words).first), words
    assert in_sight(tokens.first) and page.evaluate("document.documentElement.scrollWidth <= innerWidth")

    # The chosen token is whole. So are its source's line and strongest token, wherever the lists were scrolled to.
    for token, text in ((2, "␣907"), (3, "␣unquestionably")):
        page.evaluate("for (const list of document.querySelectorAll('#sources, #panes')) list.scrollTop = 9999")
        press(tokens.nth(token))
        expect(page.locator("#token")).to_have_text(text)
        expect(first.locator(".place")).to_have_text(f"{name}:21")
        for locator in (page.locator("#token"), tokens.nth(token), first.locator(".line"), first.locator(".peak")):
            assert in_sight(locator), locator
        assert in_sight(about.get_by_text(f"token {token + 1} of")) and in_sight(about.get_by_text("probability"))

    # A head is held, and the sources follow it.
    box, chosen = page.locator("#heads").bounding_box(), about.text_content()
    press(page.locator("#heads"), position={"x": box["width"] / 6, "y": box["height"] / 8})
    page.mouse.move(5, 5)
    expect(page.locator("#sources-of")).to_have_text("of layer 0, head 0")
    expect(page.locator("#sources")).not_to_contain_text("7391")
    press(page.locator("#readers button"))
    expect(page.locator("#sources-of")).to_have_text("of layer 1, head 2")
    expect(page.locator("#sources .share")).to_have_text("50%")
    assert in_sight(first.locator(".peak"))
    press(page.locator("#release"))
    expect(page.locator("#sources li")).to_have_count(5)

    # Tab reaches the heatmap, where the arrows move the head.
    tokens.nth(3).focus()
    for _ in range(15):
        page.keyboard.press("Tab")
        if page.evaluate("document.activeElement.id") == "heads":
            break
    expect(page.locator("#head")).to_contain_text("Layer 1, head 2")
    page.keyboard.press("ArrowRight")
    expect(page.locator("#sources-of")).to_have_text("of layer 2, head 2")
    assert about.text_content() == chosen

    if touch:  # a swipe that starts on a word
        tokens.first.evaluate("token => token.scrollIntoView()")
        box, top, finger = tokens.first.bounding_box(), page.evaluate("scrollY"), page.context.new_cdp_session(page)
        for kind, down in (("touchStart", 0), *(("touchMove", 20 * step) for step in range(1, 6)), ("touchEnd", None)):
            points = [] if down is None else [{"x": box["x"] + 3, "y": box["y"] + 10 + down}]
            finger.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
        expect(tokens.first).not_to_have_class("current")
        assert page.evaluate("scrollY") < top - 40 and about.text_content() == chosen


def test_a_heads_share_is_the_recorded_one(visit, tmp_path):
    recorder = Recorder(tmp_path / "sure.kvrec")
    for event in MadeUp().events():
        if isinstance(event, m.Tokens):  # the needle's code goes from 50% to 2 ** (-1 / 16), which is 95.8%
            event = replace(event, steps=[replace(s, weights=s.weights.replace(b"\x10", b"\x01")) for s in event.steps])
        recorder(event)
    recorder.close()
    page = visit(recorder.path)
    page.locator("#readers button").click()
    expect(page.locator("#head")).to_contain_text("It gave 96%")
    expect(page.locator("#sources .share")).to_have_text("96%")


def test_a_head_is_held_only_while_it_is_wanted(visit):
    page = visit(MadeUp())
    tokens, about, release = page.locator("[data-token]"), page.locator("#about"), page.locator("#release")
    tokens.first.click()
    page.locator("#after").focus()
    for _ in range(5):
        page.keyboard.press("Tab")
        if page.evaluate("document.activeElement.id") == "heads":
            break
    expect(page.locator("#heads")).to_be_focused()
    page.keyboard.press("Tab")
    expect(release).to_be_hidden()

    page.locator("#heads").click(position={"x": 5, "y": 5})
    expect(release).to_be_visible()
    page.keyboard.press("Escape")
    page.keyboard.press("ArrowRight")
    expect(about).to_contain_text("token 2 of 6")
    expect(release).to_be_hidden()

    page.locator("#heads").click(position={"x": 5, "y": 5})
    expect(page.locator("#sources")).to_contain_text("This head gave no token")
    tokens.nth(3).click()
    expect(page.locator("#sources li").first).to_contain_text("7391")


def test_one_position_is_another_earlier_turn_in_each_conversation(visit, tmp_path):
    run, recorder, words = MadeUp(), Recorder(tmp_path / "chat.kvrec"), iter(("apples", "plums"))
    for event in run.events():
        if isinstance(event, m.Tokens):
            (step,) = event.steps
            positions = np.frombuffer(step.positions, "<i4").copy()
            positions[positions == run.needle_peak] = run.context + 5
            event = replace(event, steps=[replace(step, positions=positions.tobytes())])
        recorder(event)
        if isinstance(event, m.AnswerStarted):
            word, count = next(words), np.arange(1, 513, dtype="<i4")
            passage = m.Passage(run.context, word * 512, (count * len(word)).tobytes(), count.tobytes())
            spans = [m.ChatSpan(run.context, len(word), "question")]
            recorder(m.ChatContext(run.context + 512, run.context, spans, [passage]))
    recorder.close()
    page = visit(tmp_path / "chat.kvrec", **SCREENS["desktop"])
    for token, word in ((0, "apples"), (run.steps, "plums")):
        page.locator(f'[data-token="{token}"]').click()
        expect(page.locator("#sources li").first).to_contain_text(f"turn {len(word)}, question{word}")
        expect(page.locator("#files bdi").last).to_have_text(f"turn {len(word)}, question")
    expect(page.locator("#position")).to_have_text("The text and earlier turns: 2,560 tokens")
    assert "question" not in page.locator(".cited").last.text_content()
