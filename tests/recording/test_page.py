"""The HTML export, in a real browser."""

import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from kvtui import messages as m
from kvtui.recording.export import export
from kvtui.recording.reader import Recording
from kvtui.recording.writer import Recorder
from kvtui.units import printable
from tests.recorded import ODD, MadeUp, odd

REAL = Path(__file__).parents[2] / "assets" / "needle.kvrec"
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
    page.locator(".answer span", has_text="836").hover()
    expect(page.locator("#token")).to_have_text("836")
    first = page.locator("#sources li").first
    expect(first.locator(".place")).to_have_text("haystack.txt:815")
    expect(first.locator(".passage")).to_have_text("The height of Mount Pellam is 8361 metres.")
    expect(first.locator(".peak")).to_have_text("836")
    expect(page.locator("#alternatives .taken code")).to_have_text("836")
    assert (tmp_path / "page.html").stat().st_size <= 5000 * page.locator(".answer span").count()


def test_keys_move_the_cursor_and_a_click_holds_it(visit):
    page = visit(MadeUp())
    tokens, about = page.locator(".answer span"), page.locator("#about")
    tokens.nth(5).click()
    tokens.nth(1).hover()
    expect(about).to_contain_text("token 6 of 6")
    page.keyboard.press("ArrowRight")
    expect(about).to_have_text("token 1 of 6probability 75%topk")
    page.keyboard.press("Escape")
    tokens.nth(2).hover()
    expect(about).to_contain_text("token 3 of 6")
    page.locator(".cited button").first.click()
    expect(page.locator("#sources-of")).to_have_text("of the whole answer")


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
    expect(page.locator("#head")).to_contain_text("“␣7391” in notes.md:21, with 51%")
    page.get_by_role("button", name="Entropy").click()
    expect(page.locator("#heads-legend")).to_contain_text("1.0 bits")
    page.locator("#theme").click()
    assert page.locator("html.dark").count() == (scheme == "light")


def test_markup_stays_text(visit):
    page, shown = visit(odd()), printable("".join(ODD))
    page.locator(".answer span").nth(1).hover()
    expect(page.locator("#token")).to_have_text("<script>alert(1)</script>")
    for selector in ("h2", ".answer", ".place", ".passage", ".cited button", "#files bdi:last-child"):
        expect(page.locator(selector).first).to_contain_text(shown)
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
    expect(page.locator("#sources")).to_contain_text("No picks")
    assert page.locator("html").evaluate("root => root.scrollWidth") <= 360
    assert visit(recorder.path, java_script_enabled=False).locator(".answer").last.inner_text() == "So"
