"""Copying a recording without one of its conversations."""

from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from kvtui.messages import (
    AnswerStarted,
    Ask,
    Branch,
    Done,
    Event,
    IndexBuilt,
    Machine,
    NewConversation,
    Passage,
    Ready,
    Status,
    TailBuilt,
    Tokens,
    Trim,
)
from kvtui.recording import frames
from kvtui.recording.live import LiveKeys

# Every other event belongs to the conversation in view, so that a new kind of event is erased by default.
_ABOUT_THE_CACHE = Machine | Ready | Passage | Status | TailBuilt | IndexBuilt


class Copied(NamedTuple):
    steps: dict[int, int]  # for each step that is kept, from where its frame began to where it begins in the copy
    live_keys: int  # how many of the keys that were live at the end the copy has too
    erased: bool  # whether anything was left out


def copy_without(conversation: str, source: BinaryIO, target: BinaryIO) -> Copied:
    """Raises ValueError if the source is damaged."""
    steps, keys, in_view, erased = dict[int, int](), _KeyFrameRewriter(), "", False
    target.write(source.read(len(frames.PREAMBLE)))
    for offset, header, event, frame in _read_frames(source):
        if isinstance(event, AnswerStarted | Branch):
            in_view = event.conversation
        elif isinstance(event, Done) and isinstance(event.command, NewConversation) and event.outcome == "ok":
            in_view = ""
        # A first question that was refused is in no conversation, but may have been asked again in this one.
        refused = not in_view and isinstance(event, Done) and isinstance(event.command, Ask | Trim)
        kept = event is None or isinstance(event, _ABOUT_THE_CACHE) or not (in_view == conversation or refused)
        if isinstance(event, LiveKeys):
            keys.take(event, frame[-header.indices :])
        if not kept:
            erased = True
            continue
        if isinstance(event, Tokens):
            steps[offset] = target.tell()
        target.write(keys.frame(header.seconds, event, frame) if isinstance(event, LiveKeys) else frame)
    return Copied(steps, keys.copied, erased)


def _read_frames(source: BinaryIO) -> Iterator[tuple[int, frames.Header, Event | LiveKeys | None, bytes]]:
    """Each whole frame with its offset. The end frame has no event."""
    while len(head := source.read(frames.HEADER_BYTES)) == frames.HEADER_BYTES:
        offset, header = source.tell() - len(head), frames.parse_header(head)
        if len(body := source.read(size := header.event + header.picks + header.indices)) < size:
            return
        event = frames.decode_event(frames.inflate(body[: header.event])) if header.event else None
        yield offset, header, event, head + body


class _KeyFrameRewriter:
    """Rewrites key frames. Each builds on earlier ones, so it must take over the keys it needs from erased frames."""

    def __init__(self) -> None:
        self._live: list[bytes] = []  # one for each token
        self.copied = 0

    def take(self, header: LiveKeys, deflated: bytes) -> None:
        rows = frames.decode_keys(frames.inflate(deflated)).reshape(header.count, -1) if header.count else ()
        self._live[header.first :] = [row.tobytes() for row in rows]
        self.copied = min(self.copied, header.first)

    def frame(self, seconds: float, header: LiveKeys, original: bytes) -> bytes:
        first, self.copied = self.copied, len(self._live)
        if first == header.first:
            return original
        header = LiveKeys(first, len(self._live) - first, header.dim, header.scale)
        return frames.keys_frame(seconds, header, b"".join(self._live[first:]))
