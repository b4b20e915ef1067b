"""The bytes of a recording; docs/recordings.md describes them."""

import functools
import operator
import re
import struct
import zlib
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import asdict, replace

from kvtui.messages import Command, Done, Event, Indices, Notice, Passage, Step, Tokens
from kvtui.recording.live import LiveKeys

SUFFIX = ".kvrec"
MAGIC, VERSION = b"\x89kvtui recording\r\n", 3
PREAMBLE = MAGIC + VERSION.to_bytes(2, "little")
_HEADER = struct.Struct("<dIII")
HEADER_BYTES = _HEADER.size + 4  # and its CRC-32
# Deflated bytes may grow by this factor, and by some spare: a few crafted kilobytes cannot ask for gigabytes.
INFLATION, SPARE_BYTES = 20, 32 * 2**20
# The bytes in one value of each array
_PICK_WIDTHS = {"metrics": 2, "positions": 4, "weights": 1, "errors": 2}
_INDEX_WIDTHS = {"positions": 4, "scores": 4, "queries": 4}
_INDEX_WIDTHS_1 = _INDEX_WIDTHS | {"queries": 2, "live_scores": 2}  # in format 1
_KEY_WIDTHS = {"keys": 4}
_MAY_QUOTE_A_URL = ("error", "obstacle", "remedy", "report", "summary")


class Header(NamedTuple):
    """A frame's time, and the sizes of its three deflated parts. A frame with no event ends the recording."""

    seconds: float
    event: int
    picks: int
    indices: int


def frame(seconds: float, event: bytes = b"", picks: bytes = b"", indices: bytes = b"") -> bytes:
    """Assemble a frame. One without an event marks the end of the recording."""
    header = _HEADER.pack(seconds, len(event), len(picks), len(indices))
    return b"".join((header, zlib.crc32(header).to_bytes(4, "little"), event, picks, indices))


def event_frame(seconds: float, event: Event) -> bytes:
    return frame(seconds, zlib.compress(_encode(event), 1))


def passage_frame(seconds: float, start: int, text: str, ends: np.ndarray, lines: np.ndarray) -> bytes:
    return event_frame(seconds, Passage(start, text, _delta_encode(ends), _delta_encode(lines)))


def step_frame(seconds: float, event: Tokens, step: Step) -> bytes:
    light = replace(event, steps=[replace(step, metrics=b"", positions=b"", weights=b"", indices=None, errors=b"")])
    picks = _deflate(asdict(step), _PICK_WIDTHS) if step.metrics else b""
    indices = _deflate(asdict(step.indices), _INDEX_WIDTHS) if step.indices else b""
    return frame(seconds, zlib.compress(_encode(light), 1), picks, indices)


def keys_frame(seconds: float, header: LiveKeys, keys: bytes) -> bytes:
    return frame(seconds, zlib.compress(msgspec.msgpack.encode(header), 1), b"", _deflate({"keys": keys}, _KEY_WIDTHS))


def _encode(event: Event) -> bytes:
    if isinstance(event, Tokens | Passage):
        try:
            return msgspec.msgpack.encode(event)
        except UnicodeEncodeError:
            pass
    fields = _redacted(msgspec.to_builtins(event, builtin_types=(bytes,)))
    if isinstance(event, Notice):
        fields["text"] = _redacted(event.text, "error")
    return msgspec.msgpack.encode(fields)


def _redacted(value: Any, name: str = "") -> Any:
    """Recursively remove secrets, and replace the surrogates of file names that are not UTF-8."""
    if isinstance(value, dict):
        return {key: _redacted(item, key) for key, item in value.items() if key not in ("api_key", "traceback")}
    if isinstance(value, list | tuple):
        return [_redacted(item, name) for item in value]
    if not isinstance(value, str):
        return value
    if name == "url":  # a password, or a token in the query
        value = re.sub(r"[^/]*@|[?#].*", "", value)
    elif name in _MAY_QUOTE_A_URL:
        value = re.sub(r"(?<=://)[^/\s]*@", "", value)
    return re.sub(r"[\ud800-\udfff]", "\ufffd", value)


def _to_planes(data: bytes, width: int) -> bytes:
    """Group the values' bytes by significance. The high bytes hardly vary, and so deflate well."""
    return np.frombuffer(data, np.uint8).reshape(-1, width).T.tobytes()


def _from_planes(data: bytes, width: int) -> bytes:
    return np.frombuffer(data, np.uint8).reshape(width, len(data) // width).T.tobytes()


def _delta_encode(values: np.ndarray) -> bytes:
    differences = values.astype("<i4")
    differences[1:] -= values[:-1]
    return _to_planes(differences.tobytes(), 4)


def _delta_decode(data: bytes) -> bytes:
    return np.frombuffer(_from_planes(data, 4), "<i4").cumsum(dtype="<i4").tobytes()


def _deflate(fields: dict[str, bytes], widths: dict[str, int]) -> bytes:
    arrays = {name: _to_planes(fields[name], width) for name, width in widths.items()}
    # Numbers have runs but few repeats, so searching is time lost. Small blocks give each plane a code of its own.
    deflater = zlib.compressobj(1, wbits=13, memLevel=7, strategy=zlib.Z_RLE)
    return deflater.compress(msgspec.msgpack.encode(arrays)) + deflater.flush()


# The functions below decode frames. They raise ValueError for any damage.


def parse_header(data: bytes) -> Header:
    if zlib.crc32(data[: _HEADER.size]) != int.from_bytes(data[_HEADER.size :], "little"):
        raise ValueError("a checksum is wrong")
    return Header(*_HEADER.unpack_from(data))


def inflate(data: bytes, spare: int = SPARE_BYTES) -> bytes:
    inflater, most = zlib.decompressobj(), spare + INFLATION * len(data)
    try:
        inflated = inflater.decompress(data, most + 1)
    except zlib.error as error:
        raise ValueError("a part does not inflate") from error
    if len(inflated) > most:
        raise ValueError(f"a part inflates to more than {most:,} bytes")
    if not inflater.eof:
        raise ValueError("a part ends too soon")
    return inflated


def _union(kinds: list[type]) -> Any:
    return functools.reduce(operator.or_, kinds)


# `Done.command` is declared as the base class, and decoding needs the choice spelled out.
_StoredDone = msgspec.defstruct(
    "_StoredDone", [("command", _union(Command.__subclasses__()))], bases=(Done,), tag="Done", frozen=True
)
_events = msgspec.msgpack.Decoder(
    _union([_StoredDone, LiveKeys, *(k for k in Event.__subclasses__() if k is not Done)])
)
_arrays = msgspec.msgpack.Decoder(dict[str, bytes])


def decode_event(data: bytes) -> Event | LiveKeys:
    event = _events.decode(data)
    if isinstance(event, Passage):
        return replace(event, ends=_delta_decode(event.ends), lines=_delta_decode(event.lines))
    return Done(**asdict(event)) if isinstance(event, Done) else event


def _decode_arrays(data: bytes, widths: dict[str, int]) -> dict[str, bytes]:
    arrays = _arrays.decode(data)
    return {name: _from_planes(arrays.get(name, b""), width) for name, width in widths.items()}


def with_picks(step: Step, data: bytes) -> Step:
    return replace(step, **_decode_arrays(data, _PICK_WIDTHS))


def with_indices(step: Step, data: bytes, version: int) -> Step:
    arrays: dict[str, Any] = _decode_arrays(data, _INDEX_WIDTHS if version > 1 else _INDEX_WIDTHS_1)
    if version <= 1:
        arrays["queries"] = np.frombuffer(arrays["queries"], "<f2").astype("<f4").tobytes()
    return replace(step, indices=Indices(**arrays))


def decode_keys(data: bytes) -> np.ndarray:
    return np.frombuffer(_decode_arrays(data, _KEY_WIDTHS)["keys"], "<f4")
