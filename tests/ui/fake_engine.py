"""A scripted engine, and the means to drive the app against it."""

import asyncio
import os
import time

import numpy as np
from msgspec.structs import replace

from kvtui import messages as m
from kvtui.errors import KvtuiError
from kvtui.kv import manifest as store
from kvtui.ui.app import KvtuiApp

WIDE, SMALL = (120, 40), (80, 24)
PIECES = ["The", " vault", "'s", " code", " is", " 7", "3", "9", "1", "."]
FILLER = [
    piece
    for line in (
        "The keeper wound the clock at dusk and wrote the weather down in the log",
        "A ferry passed the point with all its lamps lit and sounded its horn twice",
        "Supplies came by boat and were carried up the steps before the tide turned again",
    )
    for piece in (*(f" {word}" for word in line.split()), ".\n")
]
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
    ["native+tailq"],
    PIECES,
    [0, 0.0002, 0, 0.002, 0, 0.4, 0.03, 0.008, 0, 0],
    0.044,
    0.37,
    0.4,
    0.9,
    "It is 7391.",
    5e-5,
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
        self.needle_head, self.needle = (layers // 2, min(3, heads - 1)), min(tokens * 7 // 160 * 16 + 5, tokens - 1)
        self.files = [m.FileSpan("log.md", 0), m.FileSpan("notes.md", max(self.needle - 5 - 211 * 16, 0))]
        self.needle_line, self.watching = PIECES, False  # it is notes.md:212
        self.tails = {n: tail_map(n, layers=layers) for n in tails}
        self.settings = m.Settings()
        self.sent, self.held, self.stops = [], [], 0
        self.listener = self.recorder = self.store = self.branch = self.window = None
        self.supersedes = ""

    def start(self, listener):
        self.listener = self.recorder.before(listener) if self.recorder else listener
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
        if isinstance(error, KvtuiError):
            self.emit(m.Done(command, "failed", str(error), action=error.action))
        else:
            self.emit(m.Done(command, "failed", error) if error else m.Done(command))

    def play(self, command):
        match command:
            case m.Estimate():
                self.emit(self.estimate(command.settings))
            case m.Open(build=False) if not self.prefilled:
                self.emit(m.NotPrefilled(command.settings))
            case m.Open():
                refused = "+tailm" in command.settings.retriever and not self.tails
                self.settings = replace(command.settings, retriever="native") if refused else command.settings
                self.emit(self.ready(), self.passage(), *filter(None, [self.branch]), self.status())
                self.emit(m.Notice("native runs on the numba kernel; attention is SDPA."))
            case m.Resume():
                tree = self.store.load(command.conversation)
                self.branch = tree.branch(tree.head)
                self.emit(self.branch)
            case m.NewConversation():
                self.branch = None
            case m.Close():
                self.emit(m.Closed())
            case m.Watch():
                self.watching = command.on
            case m.Examine():
                grids = (np.full(self.shape, share, "<f4").tobytes() for share in (0.81, 0.97))
                self.emit(m.Examined(command.turn, command.step, *grids))
            case m.Configure(settings=settings):
                if settings.retriever not in [choice.spec for choice in self.status().choices]:
                    return f"There is no retriever {settings.retriever}."
                if "+tailm" in settings.retriever and settings.n_retrieved not in self.tails:
                    return KvtuiError(f"tailM is not built for n={settings.n_retrieved}.", action="build_tail")
                self.settings = settings
                self.emit(self.status())
            case m.Ask():
                started = m.AnswerStarted(command.prompt, turn=f"turn{len(self.commands(m.Ask))}", conversation="new")
                self.emit(started, self.stream(PIECES), self.answered(command.prompt))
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
        files = self.files
        model, dataset, folder = self.settings.model, self.settings.dataset, self.settings.saved or "cache"
        shape = list(range(layers)), heads, 4
        return m.Ready(
            model, dataset, self.tokens, 0, folder, "cpu", "float32", *shape, files, SUGGESTIONS, self.supersedes
        )

    def status(self):
        tail = self.tails.get(self.settings.n_retrieved)
        missing = () if tail else ("not built", "tailM is not built for this cache.", True, False, "build_tail")
        choices = [
            m.RetrieverChoice("native+tailq", "Sketch scan, with the rest counted"),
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
        return m.Status(
            self.settings, kernel, "SDPA", choices, None, ram, disk, tail, sorted(self.tails), self.paging, self.window
        )

    def passage(self):
        """Lines of 16 tokens. The needle begins one, and its " 7" is at `self.needle`."""
        pieces = (FILLER * (self.tokens // len(FILLER) + 1))[: self.tokens]
        start = self.needle - 5
        if start >= 0:
            pieces[start : start + 16] = self.needle_line + [""] * (15 - len(self.needle_line)) + ["\n"]
        ends, lines = np.cumsum(list(map(len, pieces))), np.arange(self.tokens) // 16 + 1
        for file in self.files:
            lines[file.start :] -= lines[file.start] - 1
        return m.Passage(0, "".join(pieces), ends.astype("<i4").tobytes(), lines.astype("<i4").tobytes())

    def step(self, index, text):
        """Dull, repeatable attention everywhere, and one head that reads the needle from the fifth token on."""
        retriever = self.settings.retriever
        if not self.watching:
            return m.Step(index, text, retriever)
        cells = np.arange(self.shape[0] * self.shape[1]).reshape(self.shape)
        on_text = 0.004 * 1.5 ** ((cells * cells // 7 + index % 2) % 11)
        on_text[self.needle_head] = 0.9
        known = {"text": on_text, "sink": 0.625, "entropy": cells % 7, "distance": 12, "new": 0.25}
        known |= {"kept": 0.75, "tail": 0.125} if "+tail" in retriever else {"tail": 0}
        metrics = np.stack([np.broadcast_to(known.get(name, np.nan), self.shape) for name in m.METRICS])
        positions = (cells[..., None] * 977 + np.arange(4) * 7919 + index * 4513) % max(self.tokens // 2, 1)
        weights = np.full(positions.shape, 2**-8)
        weights[(*self.needle_head, 1)] = 0.25 if index < 4 else 2**-8
        positions[(*self.needle_head, 0)], weights[(*self.needle_head, 0)] = self.needle, 2**-5 if index < 4 else 0.5
        arrays = metrics.astype("<f2"), positions.astype("<i4"), np.rint(-16 * np.log2(weights)).astype("u1")
        sure = 0.5 if index == 5 else 0.875
        others = [m.Alternative(text, sure), m.Alternative(" 8", 0.0625), m.Alternative("\n", 0.03125)]
        errors = (on_text / 16).astype("<f2").tobytes() if "+tailq" in retriever else b""
        return m.Step(index, text, retriever, sure, others, *(array.tobytes() for array in arrays), errors=errors)

    def stream(self, pieces):
        return m.Tokens([self.step(index, text) for index, text in enumerate(pieces)], 21.4, self.paging and TRAFFIC)

    def answered(self, prompt, finish="end"):
        figures = (len(PIECES), 0.31, 21.4, 0.004, finish, TRAFFIC.streamed_bytes if self.paging else 0)
        error = 0.0042 if "+tailq" in self.settings.retriever else None
        return m.Answered(prompt, "".join(PIECES), [self.settings.retriever], *figures, estimated_error=error)


def write_caches(cache_dir):
    """The folders of three, the last used first: two that are whole, and one whose prefill was stopped."""
    folders = []
    for number, (text, model, tokens, age_s) in enumerate(
        [
            ("niah", m.DEFAULT_MODEL, 30_720, 5),
            ("/books/[b]moby[b] dick.txt", "Qwen/Qwen3.5-9B", 262_144, 3.5 * 3600),
            ("/code/engine", m.DEFAULT_MODEL, 8192, 12.5 * 86400),
        ]
    ):
        name, origin = f"{number:016x}", store.Origin(model, text, None, None, None, "int8" if number == 1 else None)
        (folder := cache_dir / text.split("/")[-1] / "model" / name).mkdir(parents=True)
        store.segment_path(folder, name).write_bytes(b"kv" * tokens)
        if number < 2:
            described = store.Identity(model, "", "float32", None, None), store.Shape((0,), 1, 1, 16, 1.0), origin
            segments = [store.Segment(name, tokens, 2 * tokens)]
            store.write_manifest(folder, store.Manifest(1, name, *described, tokens, segments, [], 1.0))
        else:
            store.write_description(folder / store.UNFINISHED, store.Unfinished(1, origin, tokens))
        os.utime(folder, (time.time() - age_s,) * 2)
        folders.append(folder)
    return folders


def make_app(engine, first_run=False, preferences=None, history=None, restored=None, **settings):
    app = KvtuiApp(
        engine, m.Settings(**settings), first_run, engine.recorder, preferences, history, engine.store, restored
    )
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


async def click_on(pilot, text, within="Screen"):
    area = (pilot.app.screen if within == "Screen" else pilot.app.screen.query_one(within)).region

    def rows():
        return [row[area.x : area.right] for row in screen_text(pilot.app).splitlines()[area.y : area.bottom]]

    await until(pilot, lambda: any(text in row for row in rows()))
    x, y = next((row.index(text), y) for y, row in enumerate(rows()) if text in row)
    await pilot.click(offset=(area.x + x, area.y + y))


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
