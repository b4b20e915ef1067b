"""One HTML page that holds all it needs. Its policy admits only its own style and script, and no request."""

import base64
import hashlib
import math
import zlib
from collections.abc import Callable
from importlib.resources import files
from typing import Any, BinaryIO, NamedTuple

import jinja2
import msgspec
import numpy as np

from kvtui.chat.citations import Source, Tally, by_position, place_at
from kvtui.messages import STRONGEST, WEIGHT_CODES_PER_HALVING
from kvtui.messages.step_arrays import Reading
from kvtui.recording.conversations import RecordedTurn
from kvtui.recording.export import ExportedTurns, Token
from kvtui.recording.export.answers import answer_html
from kvtui.recording.reader import MAX_CONTEXT_TOKENS
from kvtui.units import counted, printable

LEVELS, UNKNOWN = 64, 255  # a value is stored as the nearest of so many levels
BINS = 240  # of the context
_NAMED_PICK = 0.02  # a head's pick is kept if it has this share of the head's attention
_PICK_REACH = 8  # tokens of its line that are quoted on each side of it


class Scale(NamedTuple):
    title: str
    meaning: str
    levels: np.ndarray  # [LEVELS], rising
    label: Callable[[float], str]
    log: bool = False

    def codes(self, values: np.ndarray) -> np.ndarray:
        nearest = np.searchsorted((self.levels[1:] + self.levels[:-1]) / 2, values)
        return np.where(np.isnan(values), UNKNOWN, nearest).astype(np.uint8)

    def described(self) -> dict[str, Any]:
        labels = [self.label(level) for level in self.levels]
        return {"title": self.title, "meaning": self.meaning, "labels": labels, "log": self.log}


def _log_share(title: str, meaning: str = "") -> Scale:
    def label(share: float) -> str:
        return f"{share:.{0 if share >= 0.095 else 1}%}" if share else "<0.1%"

    return Scale(title, meaning, np.append(0, np.geomspace(0.001, 1, LEVELS - 1)), label, log=True)


def _share(title: str, meaning: str) -> Scale:
    return Scale(title, meaning, np.linspace(0, 1, LEVELS), "{:.0%}".format)


_TOP_SOURCE = _share("The top source", "How much of each head's attention went to this token's strongest source.")


def _scales(context_tokens: int, with_turns: bool) -> dict[str, Scale]:
    """The colour scale of each metric, by its name in SHOWN_METRICS."""
    bits, back = np.linspace(0, 13, LEVELS), np.linspace(0, math.log2(context_tokens + 4096), LEVELS)

    def tokens(log2: float) -> str:
        return counted(round(float(f"{2**log2:.2g}")), "token")

    what = "the text and earlier turns" if with_turns else "the text"
    return {
        "text": _log_share(
            f"Attention on {what}", f"How much of each head's attention went to what it read in {what}."
        ),
        "sink": _share(
            "Idle attention", "How much it parked before the text begins, as a head does that seeks nothing."
        ),
        "kept": _share("Attention retrieved", "How much of what each head wanted from the text the retriever fetched."),
        "tail": _log_share(
            "Attention on the rest", "How much of its attention went to text that was estimated, not fetched."
        ),
        "entropy": Scale(
            "Spread of attention", "Over how many tokens each head spread its attention.", bits, tokens, log=True
        ),
        "distance": Scale("Tokens looked back", "How far each head looked back, on average.", back, tokens, log=True),
        "new": _share("Newly retrieved", "How much of what each head read it had not read for the token before."),
        "error": _log_share("Estimated error", "How far each head's output is expected to be from exact attention."),
    }


class PageData:
    """The page's numbers, rounded to what an eye can tell apart, so that a token takes under 5 KB."""

    def __init__(self, exported: ExportedTurns) -> None:
        self._exported, self._text = exported, exported.text
        lengths = [turn.chat.event.context_tokens for turn in exported.turns if turn.chat]
        longest = max(lengths, default=exported.ready.context_tokens)
        self._scales, self._weight = _scales(longest, bool(lengths)), _log_share("Weight")
        self._bins = min(BINS, longest)
        self._chat_offset = 0
        self._tokens: list[dict[str, Any]] = []
        self._turns: list[dict[str, Any]] = []
        self._places: dict[tuple[str, str], int] = {}  # a file, and what follows its name -> its number
        self._pick_numbers: dict[int, int] = {}  # by `_page_position`
        self._picks: list[tuple[int, int, int, int]] = []  # by number, as `_describe` gives them
        self._quoted: dict[int, str] = {}  # the text of the tokens that the page shows, by `_page_position`
        # Bytes for each token that has a reading. Each kind has its own plane, which deflates better.
        self._planes: dict[str, bytearray] = {
            name: bytearray() for name in (*self._scales, "where", "count", "weight", "pick0", "pick1", "pick2")
        }
        self._readings = 0

    def __len__(self) -> int:
        return len(self._tokens)

    def begin_turn(self, turn: RecordedTurn) -> None:
        if (text := self._exported.context(turn)) is not self._text:
            self._text, self._chat_offset = text, self._chat_offset + MAX_CONTEXT_TOKENS

    def _page_position(self, position: int) -> int:
        """Past the text, a position is another token in each conversation, so each context gets a range of its own."""
        return position if position < self._exported.text.length else position + self._chat_offset

    def _quote(self, start: int, stop: int) -> None:
        pieces = enumerate(self._text.pieces(start, stop), self._page_position(start))
        self._quoted.update((at, printable(piece or "")) for at, piece in pieces if at not in self._quoted)

    def add_token(self, token: Token) -> None:
        step = token.step
        self._tokens.append(
            {
                "turn": len(self._turns),
                "text": printable(step.text),
                "retriever": printable(step.retriever),
                "probability": _rounded(step.probability),
                "alternatives": [(printable(other.text), _rounded(other.probability)) for other in step.alternatives],
                "sources": [self._source(source) for source in token.with_turns],
                "picks": len(self._planes["weight"]),  # where its heads' picks begin
                "row": self._add_reading(token.reading) if token.reading else None,
            }
        )

    def end_turn(self, count: int) -> None:
        spans = [(printable(span.name), span.start) for span in self._text.files[len(self._exported.text.files) :]]
        first = len(self._tokens) - count
        self._turns.append({"first": first, "count": count, "context": self._text.length, "spans": spans})

    def finish(self) -> tuple[dict[str, Any], list[bytes]]:
        """What goes as JSON, and the planes of bytes that it lists."""
        ready, runs = self._exported.ready, list[tuple[int, list[str]]]()
        for position, piece in sorted(self._quoted.items()):
            if position - 1 not in self._quoted:
                runs.append((position, []))
            runs[-1][1].append(piece)
        description = {
            "context": ready.context_tokens,
            "layers": ready.layers,
            "heads": ready.heads,
            "bins": self._bins,
            "files": [(printable(file.name), file.start) for file in ready.files],
            "scales": {name: scale.described() for name, scale in self._scales.items()},
            "top": _TOP_SOURCE.described(),
            "weight": self._weight.described(),
            "codesPerHalving": WEIGHT_CODES_PER_HALVING,
            "planes": [(name, len(plane)) for name, plane in self._planes.items()],
            "places": list(self._places),
            "named": list(zip(*self._picks, strict=True)),
            "text": runs,
            "turns": self._turns,
            "tokens": self._tokens,
        }
        return description, list(map(bytes, self._planes.values()))

    def _place(self, file: str, place: str) -> int:
        return self._places.setdefault(_split_place(file, place), len(self._places))

    def _pick_number(self, position: int) -> int:
        number = self._pick_numbers.setdefault(self._page_position(position), len(self._picks))
        if number == len(self._picks):
            self._picks.append(self._describe(position))
        return number

    def _describe(self, position: int) -> tuple[int, int, int, int]:
        """A pick's position, its place, and how many tokens are quoted before and from it."""
        start, stop = self._text.line_span(position, _PICK_REACH) or (position, position + 1)
        self._quote(start, stop)
        place = self._place(self._text.file_at(position), place_at(self._text, position))
        return self._page_position(position), place, position - start, stop - position

    def _source(self, source: Source) -> tuple[int, float | None, int, list[int]]:
        """Its place, its share, its first position, and each token's weight in percent of the strongest."""
        self._quote(source.start, source.stop)
        weights = np.ceil(100 * (source.weights / source.weights.max())).astype(int).tolist()
        place = self._place(source.file, source.place)
        return place, _rounded(source.share), self._page_position(source.start), weights

    def _add_reading(self, reading: Reading) -> int:
        for name, scale in self._scales.items():
            self._planes[name] += scale.codes(reading.metrics[name]).tobytes()
        picked, sums, _ = by_position(reading.positions, reading.weights, self._text.length)
        where = np.bincount(picked * self._bins // self._text.length, sums, self._bins)
        self._planes["where"] += self._weight.codes(where / (where.sum() or 1)).tobytes()
        strong = reading.weights >= _NAMED_PICK
        strong[strong] = self._text.lines_at(reading.positions[strong], turns=True) > 0
        strong &= strong.cumsum(-1) <= STRONGEST
        numbers = np.array([self._pick_number(at) for at in reading.positions[strong].tolist()], int)
        self._planes["count"] += strong.sum(-1).astype(np.uint8).tobytes()
        # These are shown as figures, so they keep the recording's own codes.
        codes = np.rint(-WEIGHT_CODES_PER_HALVING * np.log2(reading.weights[strong]))
        self._planes["weight"] += codes.astype(np.uint8).tobytes()
        for byte in range(3):
            self._planes[f"pick{byte}"] += (numbers >> 8 * byte).astype(np.uint8).tobytes()
        self._readings += 1
        return self._readings - 1


def _split_place(file: str, place: str) -> tuple[str, str]:
    """Split a place into its file, which the page may truncate, and its line or page, which it never does."""
    return printable(file), place[len(file) :]


def _rounded(share: float | None) -> float | None:
    return None if share is None else float(f"{share:.3g}")


def _asset(name: str) -> str:
    return (files(__package__) / name).read_text(encoding="utf-8")


def _digest(source: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()


def _packed(data: PageData) -> str:
    """The JSON's size, the JSON, and the planes: deflated, in base64."""
    description, planes = data.finish()
    head, deflater = msgspec.json.encode(description), zlib.compressobj()
    # A block for each part, so that each has a Huffman code of its own.
    parts = [len(head).to_bytes(4, "little") + head, *planes]
    blocks = [deflater.compress(part) + deflater.flush(zlib.Z_BLOCK) for part in parts]
    return base64.b64encode(b"".join((*blocks, deflater.flush()))).decode()


def _turn(exported: ExportedTurns, turn: RecordedTurn, data: PageData) -> dict[str, Any]:
    tally, first, pieces = Tally(exported.context(turn)), len(data), []
    data.begin_turn(turn)
    for token in exported.tokens(turn, tally):
        data.add_token(token)
        pieces.append(token.step.text)
    data.end_turn(turn.count)
    if turn.restored:
        answer = answer_html([exported.answer(turn)], None, turn.thinking)
    else:
        answer = answer_html(pieces, first, turn.thinking)
    cited = exported.cited(turn, tally)
    return {
        "turn": turn,
        "answer": answer,
        "warnings": exported.warnings(turn, cited),
        "figures": exported.figures(turn),
        "cited": [
            (each.share, *_split_place(each.file, each.place), exported.excerpt(turn, each)) for each in cited.sources
        ],
        "after": exported.note_after(turn),
    }


def _retrievers(exported: ExportedTurns) -> dict[str, str]:
    """The retrievers that were used, each with a description."""
    used = dict.fromkeys(spec for turn in exported.turns for spec in exported.retrievers(turn))
    return {spec: _what_it_reads(spec) for spec in used}


def _what_it_reads(spec: str) -> str:
    name, *modifiers = spec.split("+")
    if name in ("full", "stream"):
        return "reads all of it"
    if name == "window":
        return "reads only its start and end"
    estimates = any(modifier.startswith("tail") for modifier in modifiers)
    return f"reads the best matches and {'estimates' if estimates else 'ignores'} the rest"


def write(exported: ExportedTurns, file: BinaryIO) -> None:
    data = PageData(exported)
    turns = [_turn(exported, turn, data) for turn in exported.turns]
    style, script = _asset("page.css"), _asset("page.js")
    environment = jinja2.Environment(
        autoescape=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.from_string(_asset("page.html")).render(
        ready=exported.ready,
        retrievers=_retrievers(exported),
        notices=exported.notices(),
        turns=turns,
        style=style,
        script=script,
        style_digest=_digest(style),
        script_digest=_digest(script),
        data=_packed(data),
    )
    file.write(page.encode())
