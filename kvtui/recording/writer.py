"""Writing the events of one opened cache to a file, as they happen."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import cast

import numpy as np

from kvtui.chat.context_text import REACH
from kvtui.corpus.private import private_opener
from kvtui.messages import (
    NO_WEIGHT,
    Add,
    Closed,
    Done,
    Estimate,
    Estimated,
    Event,
    NotPrefilled,
    Passage,
    Progress,
    Ready,
    Step,
    Tokens,
)
from kvtui.recording import frames
from kvtui.recording.live import NewKeys
from kvtui.recording.spool import Spool

BLOCK_TOKENS = 2 * REACH


class Recorder:
    """A listener. It raises OSError when it cannot write, and FileExistsError rather than overwrite."""

    def __init__(self, path: Path | Spool, clock: Callable[[], float] = time.monotonic) -> None:
        self.path, self._clock, self._began = path, clock, clock()
        self._blocks: list[bytes] = []  # the context, as frames
        self._unwritten = np.zeros(0, bool)  # [blocks]
        self._step_frames: list[int] = []  # where each begins, or -1 once it is erased
        self._new_keys: NewKeys | None = None
        self._size = self._text_tokens = 0
        self._file = path.open("xb") if isinstance(path, Spool) else open(path, "xb", opener=private_opener)  # noqa: SIM115 (`close` closes it)
        try:
            self._write(frames.PREAMBLE)
        except OSError:  # an empty file would block the next attempt
            with suppress(OSError):
                self._file.close()
            if isinstance(path, Path):
                path.unlink()
            raise

    def __call__(self, event: Event) -> None:
        seconds = self._clock() - self._began
        match event:
            case Tokens() if event.steps:
                for step in event.steps:
                    frame = frames.step_frame(seconds, event, step)
                    self._write(b"".join((*self._blocks_for(step), self._keys_for(seconds, step), frame)))
                    self._step_frames.append(self._size - len(frame))
            case Passage():
                self._prepare_blocks(event)
            case Progress() | Estimated() | NotPrefilled() | Closed() | Done(command=Estimate() | Add()):
                pass  # progress reports and events about other caches are not recorded; `Branch` says what was added
            case _:
                if isinstance(event, Ready):
                    self._unwritten = np.zeros(-(-event.context_tokens // BLOCK_TOKENS), bool)
                    self._blocks = [b""] * len(self._unwritten)
                    self._new_keys, self._text_tokens = NewKeys(event), event.context_tokens
                self._write(frames.event_frame(seconds, event))

    def __len__(self) -> int:
        return len(self._step_frames)

    def step(self, index: int) -> Step:
        """Read a step back, without its indices. Any thread may call this while another records."""
        if (offset := self._step_frames[index]) < 0:
            raise LookupError(index)
        with self.path.open("rb") as file:
            file.seek(offset)
            header = frames.parse_header(file.read(frames.HEADER_BYTES))
            event, picks = file.read(header.event), file.read(header.picks)
        step = cast(Tokens, frames.decode_event(frames.inflate(event))).steps[0]
        return frames.with_picks(step, frames.inflate(picks)) if picks else step

    def move_to(self, path: Path | Spool, steps: dict[int, int], live_keys: int) -> None:
        """Continue recording into a copy that `copy_without` made. The steps keep their numbers."""
        self.path, self._step_frames = path, [steps.get(offset, -1) for offset in self._step_frames]
        if self._new_keys:
            self._new_keys.forget_after(live_keys)
        if not self._file.closed:
            self._file.close()
            self._file = path.open("ab")
            self._size = self._file.seek(0, os.SEEK_END)

    def close(self, whole: bool = True) -> None:
        """Close the file. Without `whole`, no end frame is written, so readers report it as cut short."""
        with self._file:
            if whole and not self._file.closed:
                self._write(frames.frame(self._clock() - self._began))

    def _write(self, data: bytes) -> None:
        self._file.write(data)
        self._file.flush()
        self._size += len(data)

    def _prepare_blocks(self, passage: Passage) -> None:
        """Deflate the text's blocks in advance, so that a step which needs many of them only has to write them."""
        ends, lines = np.frombuffer(passage.ends, "<i4"), np.frombuffer(passage.lines, "<i4")
        first, last = passage.start, passage.start + len(ends)
        for block in range(first // BLOCK_TOKENS, -(-last // BLOCK_TOKENS)):
            start, stop = max(first, block * BLOCK_TOKENS) - first, min(last, (block + 1) * BLOCK_TOKENS) - first
            before = int(ends[start - 1]) if start else 0
            text = passage.text[before : ends[stop - 1]]
            # At second 0, since it is not known when they will be written; a reader never lets time run backwards.
            self._blocks[block] += frames.passage_frame(
                0.0, first + start, text, ends[start:stop] - before, lines[start:stop]
            )
            self._unwritten[block] = True

    def _keys_for(self, seconds: float, step: Step) -> bytes:
        if step.indices is None or not step.indices.keys or self._new_keys is None:
            return b""
        return frames.keys_frame(seconds, *self._new_keys.of(step.indices))

    def _blocks_for(self, step: Step) -> list[bytes]:
        if not step.positions or not self._unwritten.any():
            return []
        positions = np.frombuffer(step.positions, "<i4")[np.frombuffer(step.weights, np.uint8) != NO_WEIGHT]
        positions = positions[positions < self._text_tokens]  # `ChatContext` has the text of the others
        near = (np.concatenate((positions - REACH, positions + REACH)) // BLOCK_TOKENS).clip(0, len(self._blocks) - 1)
        new = sorted(set(near[self._unwritten[near]].tolist()))
        self._unwritten[new] = False
        blocks = [self._blocks[block] for block in new]
        for block in new:
            self._blocks[block] = b""
        return blocks
