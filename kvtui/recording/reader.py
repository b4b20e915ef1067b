"""Reading a recording: its events at once, and each step's arrays when they are asked for."""

import io
import math
import os
import threading
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

import numpy as np

from kvtui.chat.context_text import ChatText, ContextText
from kvtui.errors import KvtuiError, UsageError
from kvtui.messages import (
    Answered,
    AnswerStarted,
    Branch,
    ChatContext,
    Done,
    Event,
    Examined,
    NewConversation,
    Passage,
    Ready,
    Settings,
    Status,
    Step,
    Tokens,
)
from kvtui.messages.step_arrays import AllPicks, Reading, unpack, unpack_indices
from kvtui.recording import frames
from kvtui.recording.conversations import Conversations
from kvtui.recording.live import LiveKeys, LiveScores
from kvtui.recording.spool import Spool
from kvtui.units import counted

_MAX_SECONDS = 1e9
MAX_CONTEXT_TOKENS, MAX_HEADS = 2**26, 2**15  # the heads of all layers together


class _StepFrame(NamedTuple):
    step: Step  # without its arrays
    frame: int  # where its frame begins
    header: frames.Header
    keys: int  # the number of the last frame of keys before it, or -1
    context_tokens: int  # of its answer's context


class _KeyFrame(NamedTuple):
    keys: LiveKeys
    frame: int
    header: frames.Header


class Recording:
    """Any thread may read steps. With `live`, the file is still being written, so a missing end is not a cut."""

    def __init__(self, path: Path | str | Spool, live: bool = False) -> None:
        self._begin(path if isinstance(path, Spool) else Path(path))
        if isinstance(self.path, Path) and self.path.exists() and not self.path.is_file():  # a pipe would wait for ever
            raise KvtuiError(f"{self.path} is not a file. Give a recording, as `kvtui --record FILE` writes it.")
        try:
            self._file: BinaryIO = self.path.open("rb")
        except OSError as error:
            raise KvtuiError(f"Cannot read {self.path}: {error.strerror}. Check its name and permissions.") from error
        try:
            self.cut = not (self._read_preamble() and self._read_frames()) and not live
        except BaseException:
            self._file.close()
            raise

    def _begin(self, path: Path | Spool) -> None:
        self.path = path
        self.events: list[tuple[float, Event]] = []  # each `Tokens` has at most one step, without its arrays
        self.step_events: list[int] = []  # each step's index into `events`
        self.conversations = Conversations()
        self.turns = self.conversations.turns
        self.ready: Ready | None = None  # None if it was cut before that
        self.settings: Settings | None = None  # the first that were in force
        self.text = ContextText([], 0)  # without earlier turns; see `RecordedTurn.chat`
        self._chat: ChatText | None = None  # what the next `ChatContext` may build on
        self._step_frames: list[_StepFrame] = []
        self._keys: list[_KeyFrame] = []
        self._live, self._version = LiveScores(self._read_keys), frames.VERSION
        self._size = 0  # counts whole frames, without the last one
        self._lock = threading.Lock()

    @classmethod
    def of_saved(cls, model: str, dataset: str, branch: Branch) -> Self:
        """Make an empty recording of a saved conversation, so that it can be exported while no cache is open."""
        self = cls.__new__(cls)
        self._begin(Path())
        self._file, self.cut = io.BytesIO(), False
        self.ready = Ready(model, dataset, 0, 0, "", "", "", [], 0, 0, [], [])
        self.conversations.show(branch)
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        return len(self._step_frames)

    def close(self) -> None:
        self._file.close()

    @property
    def cut_notice(self) -> str:
        """What to tell the user; empty when the recording is whole."""
        steps = counted(len(self), "step")
        return f"{self.path.name} was cut short. It is read up to the cut: {steps}." if self.cut else ""

    @property
    def has_indices(self) -> bool:
        return any(stored.header.indices for stored in self._step_frames)

    def require_ready(self) -> Ready:
        if self.ready is None:
            raise KvtuiError(f"{self.path} was cut short before a cache was open, so it holds nothing. Record again.")
        return self.ready

    def holds(self, index: int) -> tuple[bool, bool]:
        """Whether that step has picks, and whether it has indices. This does not read the file."""
        header = self._step_frames[index].header
        return bool(header.picks), bool(header.indices)

    def bare_step(self, index: int) -> Step:
        """The step without its arrays. This does not read the file."""
        return self._step_frames[index].step

    def seconds(self, index: int) -> float:
        return self.events[self.step_events[index]][0]

    def step(self, index: int, indices: bool = True) -> Step:
        """Read a step with its arrays, but no live keys. `indices=False` skips the large `--record-indices` arrays."""
        step, frame, header, _, context_tokens = self._step_frames[index]
        offset = frame + frames.HEADER_BYTES + header.event
        try:
            if header.picks:
                step = frames.with_picks(step, frames.inflate(self._read(offset, header.picks)))
            if header.indices and indices:
                data = frames.inflate(self._read(offset + header.picks, header.indices))
                step = frames.with_indices(step, data, self._version)
            _check_step(step, self.require_ready(), context_tokens)
        except ValueError as error:
            raise self._damaged(frame, error) from error
        return step

    def reading(self, index: int) -> Reading | None:
        ready = self.require_ready()
        return unpack(self.step(index, indices=False), len(ready.layers), ready.heads)

    def all_picks(self, index: int) -> AllPicks | None:
        ready = self.require_ready()
        return unpack_indices(self.step(index), len(ready.layers), ready.heads)

    def live_scores(self, index: int) -> np.ndarray | None:
        """float16 [layers, heads, live tokens], for a step that has indices. Quickest for steps in order."""
        ready, stored, indices = self.require_ready(), self._step_frames[index], self.step(index).indices
        if indices is None:
            return None
        shape = len(ready.layers), ready.heads, -1
        try:
            if stored.keys < 0:
                return np.frombuffer(indices.live_scores, "<f2").reshape(shape)
            return self._live.after(stored.keys, np.frombuffer(indices.queries, "<f4").reshape(shape))
        except ValueError as error:
            raise self._damaged(stored.frame, ValueError("a step's queries do not fit its live tokens")) from error

    def _read_keys(self, number: int) -> tuple[LiveKeys, np.ndarray]:
        keys, frame, header = self._keys[number]
        data = self._read(frame + frames.HEADER_BYTES + header.event + header.picks, header.indices)
        try:
            return keys, frames.decode_keys(frames.inflate(data)).reshape(keys.shape(self.require_ready()))
        except ValueError as error:
            raise self._damaged(frame, error) from error

    def copy_to(self, file: BinaryIO) -> None:
        """Copies the frames that were read. A recording that was cut short gets no end frame."""
        for offset in range(0, self._size, 2**20):
            file.write(self._read(offset, min(2**20, self._size - offset)))
        if not self.cut:
            file.write(frames.frame(self.events[-1][0] if self.events else 0.0))

    def _read(self, offset: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(offset)
            return self._file.read(size)

    def _damaged(self, frame: int, error: Exception) -> KvtuiError:
        return KvtuiError(
            f"{self.path} is damaged after byte {frame:,} ({error}). "
            f"Get another copy, or keep what comes before with `head -c {frame}`."
        )

    def _read_preamble(self) -> bool:
        preamble = self._read(0, len(frames.PREAMBLE))
        if not frames.MAGIC.startswith(preamble[: len(frames.MAGIC)]):
            raise KvtuiError(f"{self.path} is not a kvtui recording. Give a file that `kvtui --record FILE` wrote.")
        if len(preamble) < len(frames.PREAMBLE):
            return False
        version = int.from_bytes(preamble[len(frames.MAGIC) :], "little")
        if version > frames.VERSION:
            raise KvtuiError(
                f"{self.path} is a recording of format {version}, and this kvtui reads up to {frames.VERSION}. "
                "Update kvtui."
            )
        self._size, self._version = len(preamble), version
        return True

    def _read_frames(self) -> bool:
        """Index every frame, and return whether the end frame was present."""
        file_size, seconds, spare = self._file.seek(0, os.SEEK_END), 0.0, frames.SPARE_BYTES
        try:
            while (body := self._size + frames.HEADER_BYTES) <= file_size:
                header = frames.parse_header(self._read(self._size, frames.HEADER_BYTES))
                end = body + header.event + header.picks + header.indices
                if end > file_size:
                    break
                if not header.event:
                    if end < file_size:
                        raise ValueError("bytes follow its end")
                    return True
                if not math.isfinite(header.seconds) or header.seconds > _MAX_SECONDS:
                    raise ValueError("a time is out of range")
                data = frames.inflate(self._read(body, header.event), spare)
                spare += frames.INFLATION * header.event - len(data)  # events stay in memory, so they share it
                seconds = max(seconds, header.seconds)
                if isinstance(event := frames.decode_event(data), LiveKeys):
                    spare += frames.INFLATION * header.indices - self._add_keys(event, header)  # and so do keys
                    _require(spare >= 0, f"its keys inflate to more than {frames.INFLATION} times their size")
                else:
                    self._add_event(seconds, event, header)
                self._size = end
        except (ValueError, UsageError, RecursionError) as error:  # a UsageError is from settings out of range
            raise self._damaged(self._size, error) from error
        return False

    def _add_keys(self, keys: LiveKeys, header: frames.Header) -> int:
        """Index a frame of live keys, and return their size in memory."""
        if self.ready is None:
            raise ValueError("keys come before a cache is open")
        before = self._keys[-1].keys if self._keys else LiveKeys(0, 0, keys.dim, keys.scale)
        _require(0 <= keys.first <= before.first + before.count, "some live keys are missing")
        _require(keys.count >= 0 and keys.dim == before.dim > 0, "live keys are misshapen")
        self._keys.append(_KeyFrame(keys, self._size, header))
        return 4 * math.prod(keys.shape(self.ready))

    def _add_event(self, seconds: float, event: Event, header: frames.Header) -> None:
        _check_event(event, self.ready)
        running = self.turns[-1] if self.turns and self.turns[-1].answered is None else None
        match event:
            case Tokens(steps=[step]):
                if running is None:
                    raise ValueError("a token belongs to no answer")
                running.count += 1
                tokens = running.chat.event.context_tokens if running.chat else self.text.length
                self._step_frames.append(_StepFrame(step, self._size, header, len(self._keys) - 1, tokens))
                self.step_events.append(len(self.events))
            case Passage():
                self.text.add(event)
            case ChatContext():
                if running is None or running.count or self.ready is None:
                    raise ValueError("earlier turns belong to no answer")
                _check_chat(event, self.text.length, self._chat)
                running.chat = self._chat = ChatText.after(self._chat, event)
            case Ready():
                self.ready, self.text = event, ContextText(event.files, event.context_tokens)
            case Status() if self.settings is None:
                self.settings = event.settings
            case AnswerStarted():
                self.conversations.ask(event, len(self))
            case Branch():
                self.conversations.show(event)
            case Answered() if running:
                running.answered = event
            case Done(command=NewConversation(), outcome="ok"):
                self.conversations.end()
                self._chat = None
        self.events.append((seconds, event))


def _require(holds: object, otherwise: str) -> None:
    if not holds:
        raise ValueError(otherwise)


def _check_event(event: Event, ready: Ready | None) -> None:
    """Checks what types cannot, before an array is sized or indexed by it. `ready` is the open cache, if any."""
    if isinstance(event, Ready):
        _require(ready is None, "a second cache is opened")
        _check_ready(event)
    elif isinstance(event, Tokens | Passage | Examined):
        if ready is None:
            raise ValueError("tokens come before a cache is open")
        if isinstance(event, Passage):
            _check_passage(event, 0, ready.context_tokens)
        elif isinstance(event, Examined):
            _require(len(event.mass) == len(event.recall) == 4 * len(ready.layers) * ready.heads, "a grid is misshapen")
        else:
            bare = not any(
                step.metrics or step.positions or step.weights or step.indices or step.errors for step in event.steps
            )
            _require(len(event.steps) <= 1 and bare, "a frame holds more than one bare step")


def _check_ready(ready: Ready) -> None:
    tokens, heads = ready.context_tokens, len(ready.layers) * ready.heads
    _require(0 <= tokens <= MAX_CONTEXT_TOKENS, f"its context has {tokens:,} tokens")
    _require(0 < heads <= MAX_HEADS, f"its model has {heads:,} heads")
    _require(ready.kv_heads > 0 and ready.heads % ready.kv_heads == 0, f"its model has {ready.kv_heads:,} KV heads")
    starts = [0, *(file.start for file in ready.files), tokens]
    _require(starts == sorted(starts), "its files are out of order")


def _check_chat(event: ChatContext, text_tokens: int, before: ChatText | None) -> None:
    tokens, known = event.context_tokens, before.event.context_tokens if before else text_tokens
    _require(text_tokens < tokens <= MAX_CONTEXT_TOKENS, f"an answer's context has {tokens:,} tokens")
    _require(text_tokens <= event.start <= known, "some earlier turns are missing")
    starts = [*(span.start for span in event.spans), tokens]
    _require(starts[0] == event.start and starts == sorted(starts), "its earlier turns are out of order")
    _require(all(span.file.start == span.start for span in event.spans if span.file), "its files are out of order")
    for passage in event.passages:
        _check_passage(passage, event.start, tokens)


def _check_passage(passage: Passage, start: int, stop: int) -> None:
    count = len(passage.ends) // 4
    _require(count and len(passage.ends) == len(passage.lines), "a passage is misshapen")
    _require(start <= passage.start <= stop - count, "a passage lies outside the context")
    ends = np.frombuffer(passage.ends, "<u4")
    _require((ends[1:] >= ends[:-1]).all() and ends[-1] <= len(passage.text), "a passage's tokens overlap")
    _require(np.frombuffer(passage.lines, "<u4").max() < 2**31 - 1, "a line's number is out of range")


def _check_step(step: Step, ready: Ready, context_tokens: int) -> None:
    shape = len(ready.layers), ready.heads
    try:
        reading, indices = unpack(step, *shape), unpack_indices(step, *shape)
    except ValueError as error:
        raise ValueError("a step's arrays do not fit the model") from error
    if reading:
        picked = reading.positions[reading.weights > 0]
        _require(((picked >= 0) & (picked < context_tokens)).all(), "a pick lies outside the context")
    if indices:
        _require(indices.positions.shape == indices.scores.shape, "a step's picks and scores differ in number")
        picked = indices.positions[indices.scores > -np.inf]
        _require(((picked >= 0) & (picked < context_tokens)).all(), "a pick lies outside the context")
