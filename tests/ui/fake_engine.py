"""A scripted engine, and the means to drive the app against it."""

import asyncio

import numpy as np
from msgspec.structs import replace

from kvtui import messages as m
from kvtui.ui.app import KvtuiApp

WIDE, SMALL = (120, 40), (80, 24)
PIECES = ["The", " vault", "'s", " code", " is", " 7", "3", "9", "1", "."]
SUGGESTIONS = ["What is the vault's code?", "Who keeps the lighthouse?", "When does the last ferry leave?"]
MACHINE = m.Machine(
    "8 cores, 16 GB of RAM, no GPU",
    [
        m.ModelChoice(m.DEFAULT_MODEL, "32K context, 0.7 GB", True, True),
        m.ModelChoice("HuggingFaceTB/SmolLM2-360M-Instruct", "8K context, 0.7 GB", True, False),
        m.ModelChoice("Qwen/Qwen3.5-9B", "256K context, 19 GB", False, False),
    ],
)
COMPARED = m.Compared(
    ["native+tailm"], PIECES, [0, 0.0002, 0, 0.002, 0, 0.4, 0.03, 0.008, 0, 0], 0.044, 0.37, 0.4, 0.9, "It is 7391."
)
PAGING = m.Paging(2**29, 470_000_000, 33_600_000, 29_400_000, 8192, 22_528, 1024, 4, "pinned RAM")
TRAFFIC = m.Traffic(streamed_bytes=12_000_000_000, copy_s=0.5, stall_s=0.125, passes=10)


def tail_map(n=128, gated=True, layers=28):
    before = [[0.08 + (layer * 7 + head * 5) % 11 / 20 for head in range(4)] for layer in range(layers)]
    strength = [[{3: 0.0, 9: 0.5}.get((layer * 4 + head) % 37, 1.0) for head in range(4)] for layer in range(layers)]
    after = [[e * (1 - 0.8 * s) for e, s in zip(*pair, strict=True)] for pair in zip(before, strength, strict=True)]
    errors = (before, after) if gated else (None, None)
    return m.TailMap(n, f"cache/niah/granite/3fa9/tailm/n{n}", gated, strength, *errors, 256, 41.0)


class FakeEngine:
    """Answers at once, apart from the kinds of command in `hold`, which the test plays out itself."""

    def __init__(
        self, hold=(), fail=None, layers=28, heads=16, tokens=30_720, tails=(128,), prefilled=True, paging=None
    ):
        self.paging = paging
        self.hold, self.fail = hold, fail or {}
        self.shape, self.tokens, self.prefilled = (layers, heads), tokens, prefilled
        self.needle_head, self.needle = (layers // 2, 3), tokens * 7 // 10
        self.tails = {n: tail_map(n, layers=layers) for n in tails}
        self.settings = m.Settings()
        self.sent, self.held, self.stops = [], [], 0
        self.listener = None

    def start(self, listener):
        self.listener = listener
        self.emit(m.Progress("start", "Loading torch"))
        if m.Machine not in self.hold:
            self.emit(MACHINE)

    def emit(self, *events):
        for event in events:
            self.listener(event)

    def commands(self, kind):
        return [command for command in self.sent if isinstance(command, kind)]

    def send(self, command):
        self.sent.append(command)
        if isinstance(command, self.hold):
            self.held.append(command)
        else:
            self.run(command)

    def release(self):
        self.run(self.held.pop(0))

    def stop(self):
        self.stops += 1
        while self.held:
            self.emit(m.Done(self.held.pop(0), "stopped"))

    def run(self, command):
        error = self.fail.get(type(command)) or self.play(command)
        self.emit(m.Done(command, "failed", error) if error else m.Done(command))

    def play(self, command):
        match command:
            case m.Estimate():
                self.emit(self.estimate(command.settings))
            case m.Open(build=False) if not self.prefilled:
                self.emit(m.NotPrefilled(command.settings))
            case m.Open():
                self.settings = command.settings if self.tails else replace(command.settings, retriever="native")
                self.emit(self.ready(), self.status(), m.Notice("native runs on the numba kernel; attention is SDPA."))
            case m.Configure(settings=settings):
                if settings.retriever not in [choice.spec for choice in self.status().choices]:
                    return f"There is no retriever {settings.retriever}."
                if "+tailm" in settings.retriever and settings.n_retrieved not in self.tails:
                    return f"tailM is not built for n={settings.n_retrieved}. Press F4."
                self.settings = settings
                self.emit(self.status())
            case m.Ask():
                self.emit(m.AnswerStarted(command.prompt), self.stream(PIECES), self.answered(command.prompt))
                if self.settings.tailm_check:
                    self.emit(m.TailChecked(0.31, 0.062, 10))
            case m.BuildTail():
                n = self.settings.n_retrieved
                self.tails[n] = tail_map(n, command.gate)
                self.emit(m.TailBuilt(self.tails[n]), self.status())
            case m.Compare():
                slow = self.tokens > 100_000 and not command.confirmed
                self.emit(m.CompareIsSlow(95) if slow else COMPARED)
        return None

    def estimate(self, settings):
        ram, disk = m.Usage(2_400_000_000, 16 * 10**9), m.Usage(1_100_000_000, 200 * 10**9)
        return m.Estimated(settings, settings.context or 8192, 0, 1, "", 705_000_000, None, ram, disk, 74, 38, [])

    def ready(self):
        layers, heads = self.shape
        files = [m.FileSpan("notes.md", 0)]
        model, dataset = self.settings.model, self.settings.dataset
        return m.Ready(
            model, dataset, self.tokens, 0, "cache", "cpu", "float32", list(range(layers)), heads, 4, files, SUGGESTIONS
        )

    def status(self):
        tail = self.tails.get(self.settings.n_retrieved)
        missing = () if tail else ("not built", "tailM is not built for this cache. Press F4 to build it.", True)
        choices = [
            m.RetrieverChoice("native+tailm", "Sketch scan, with the tail corrected", *missing),
            m.RetrieverChoice("native", "Scan of a 4-bit sketch"),
            m.RetrieverChoice("topk+tailm", "Exact top n, with the tail corrected", *missing),
            m.RetrieverChoice("topk", "Exact top n"),
            m.RetrieverChoice("full", "Exact attention"),
            m.RetrieverChoice("stream", "Every key, paged through an arena"),
            m.RetrieverChoice("window", "First and last keys only"),
        ]
        if "+q" in self.settings.retriever:
            choices.append(m.RetrieverChoice(self.settings.retriever, "Every key, paged through an arena"))
        ram, disk = m.Usage(940_000_000, 4 * 10**9), m.Usage(1_100_000_000, 200 * 10**9)
        kernel = "Triton on packed rows, paged" if self.paging else "numba, 8 threads"
        return m.Status(self.settings, kernel, "SDPA", choices, None, ram, disk, tail, sorted(self.tails), self.paging)

    def step(self, index, text):
        """Dull, repeatable attention everywhere, and one head that reads the needle."""
        cells = np.arange(self.shape[0] * self.shape[1]).reshape(self.shape)
        focus = (0.004 * 1.5 ** ((cells * cells // 7 + index % 2) % 11)).astype("<f4")
        focus[self.needle_head] = 0.9
        if self.settings.retriever == "full":
            return m.Step(index, text, "full", focus.tobytes())
        positions = ((cells[..., None] * 977 + np.arange(4) * 7919 + index * 4513) % (self.tokens // 2)).astype("<i4")
        weights = np.full(positions.shape, 0.004, "<f4")
        positions[(*self.needle_head, 0)], weights[(*self.needle_head, 0)] = self.needle, 0.8 if index > 3 else 0.05
        return m.Step(index, text, self.settings.retriever, focus.tobytes(), positions.tobytes(), weights.tobytes())

    def stream(self, pieces):
        return m.Tokens([self.step(index, text) for index, text in enumerate(pieces)], 21.4, self.paging and TRAFFIC)

    def answered(self, prompt, finish="end"):
        figures = (len(PIECES), 0.31, 21.4, 0.004, finish, TRAFFIC.streamed_bytes if self.paging else 0)
        return m.Answered(prompt, "".join(PIECES), [self.settings.retriever], *figures)


def make_app(engine, first_run=False, **settings):
    app = KvtuiApp(engine, m.Settings(**settings), first_run)
    app.animation_level = "none"
    return app


def screen_text(app):
    return "\n".join(strip.text for strip in app.screen._compositor.render_strips())


async def until(pilot, condition):
    """Wait for a condition, or for a text to be on screen. The limit only keeps a failure from hanging."""
    for _ in range(300):
        if condition in screen_text(pilot.app) if isinstance(condition, str) else condition():
            return
        await pilot.pause(0.02)
    raise AssertionError(f"Never came: {condition}\n{screen_text(pilot.app)}")


async def send(pilot, text):
    pilot.app.main.prompt.put(text)
    await pilot.press("enter")


def drive(engine, size=WIDE, wait_for="Try asking", **options):
    """A decorator that runs an `async def scenario(app, pilot)` on the spot, once `wait_for` is on screen."""

    async def main(scenario):
        app = make_app(engine, **options)
        async with app.run_test(size=size) as pilot:
            await until(pilot, wait_for)
            await scenario(app, pilot)

    return lambda scenario: asyncio.run(main(scenario))
