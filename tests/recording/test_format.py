import struct
import tracemalloc
import zlib
from pathlib import Path

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

from kvtui import messages as m
from kvtui.chat.citations import sources
from kvtui.chat.context_text import ContextText
from kvtui.errors import KvtuiError
from kvtui.messages.step_arrays import unpack
from kvtui.recording.reader import Recording
from kvtui.recording.writer import Recorder
from tests.recorded import MadeUp

SMALL = MadeUp(context=128, layers=2, heads=4, steps=3, turns=1, indices=True, n=8, dim=2, needle_line=3)
PREAMBLE = b"\x89kvtui recording\r\n\x03\x00"


def record(path, events):
    recorder = Recorder(path)
    for event in events:
        recorder(event)
    recorder.close()
    return path


def frames_of(data):
    """Each frame's end and event, read as docs/recordings.md says and with none of kvtui's code."""
    assert data.startswith(PREAMBLE)
    offset = len(PREAMBLE)
    while offset < len(data):
        _, event, picks, indices, crc = struct.unpack_from("<dIIII", data, offset)
        assert crc == zlib.crc32(data[offset : offset + 20])
        body, offset = offset + 24, offset + 24 + event + picks + indices
        yield offset, msgspec.msgpack.decode(zlib.decompress(data[body : body + event])) if event else None


def frame(event, picks=b""):
    header = struct.pack("<dIII", 0, len(event), len(picks), 0)
    return header + struct.pack("<I", zlib.crc32(header)) + event + picks


def read_all(path):
    with Recording(path) as recording:
        return [(recording.step(index), recording.live_scores(index).tobytes()) for index in range(len(recording))]


def without_keys(step):
    return replace(step, indices=m.Indices(step.indices.positions, step.indices.scores, step.indices.queries))


def test_a_recording_gives_back_what_was_sent(tmp_path):
    run = MadeUp(indices=True)
    with Recording(run.write(tmp_path / "a")) as recording:
        assert [recording.step(index) for index in range(12)] == [without_keys(run.step(at)) for at in range(12)]
        assert recording.step(3, indices=False) == replace(run.step(3), indices=None)
        others = [event for event in run.events() if not isinstance(event, m.Tokens | m.Passage)]
        assert [event for _, event in recording.events if not isinstance(event, m.Tokens | m.Passage)] == others
        assert [(turn.steps, turn.conversation) for turn in recording.turns] == [(range(6), 0), (range(6, 12), 1)]
        times = [seconds for seconds, _ in recording.events]
        assert times == sorted(times) and recording.seconds(1) - recording.seconds(0) == pytest.approx(0.05)
        assert not recording.cut and not recording.cut_notice


def test_each_step_is_in_the_file_before_the_next(tmp_path):
    recorder, sent = Recorder(tmp_path / "a"), 0
    for event in SMALL.events():
        recorder(event)
        sent += isinstance(event, m.Tokens)
        with Recording(tmp_path / "a", live=True) as recording:
            assert (len(recording), recording.cut) == (sent, False)
    assert recorder.step(2) == replace(SMALL.step(2), indices=None)
    recorder.close()


def test_only_the_surroundings_of_picks_are_kept_once_and_give_the_live_sources(tmp_path):
    run = MadeUp(context=2**17, steps=2)
    live = ContextText(run.ready().files, run.context)
    live.add(run.passage())
    with Recording(run.write(tmp_path / "a")) as recording:
        starts = [event.start for _, event in recording.events if isinstance(event, m.Passage)]
        assert len(set(starts)) == len(starts)
        readings = [unpack(run.step(index), run.layers, run.heads) for index in range(4)]
        picked = np.concatenate([reading.positions.ravel() for reading in readings])
        assert all(np.abs(picked - (start + 128)).min() <= 256 for start in starts)
        assert len(starts) < run.context // 256
        for _, positions, weights in readings:
            both = (sources(positions, weights, text, limit=1000) for text in (live, recording.text))
            for ours, theirs in zip(*both, strict=True):
                assert (ours[:5], ours.weights.tolist()) == (theirs[:5], theirs.weights.tolist())
                assert recording.text.surroundings(ours.peak) == live.surroundings(ours.peak)
                assert recording.text.pieces(ours.peak, ours.peak + 1) == [run.pieces[ours.peak]]


def test_a_recording_cut_at_any_byte_opens_up_to_the_cut_and_says_so(tmp_path):
    data = SMALL.write(path := tmp_path / "a.kvrec").read_bytes()
    step_ends = [end for end, event in frames_of(data) if event and event["type"] == "Tokens"]
    with path.open("rb+") as file:
        for size in reversed(range(len(data))):
            file.truncate(size)
            with Recording(path) as recording:
                assert len(recording) == sum(end <= size for end in step_ends)
                assert recording.cut_notice.startswith("a.kvrec was cut short")
                if size in step_ends:
                    assert recording.step(len(recording) - 1) == without_keys(SMALL.step(len(recording) - 1))


def test_a_changed_byte_is_refused_by_name_and_never_read_as_something_else(tmp_path):
    data = SMALL.write(path := tmp_path / "a.kvrec").read_bytes()
    whole = read_all(path)
    for at in range(len(PREAMBLE), len(data), 13):
        path.write_bytes(data[:at] + bytes([data[at] ^ 0x41]) + data[at + 1 :])
        try:
            assert read_all(path) == whole  # deflate has a few bits that mean nothing
        except KvtuiError as error:
            assert "a.kvrec is damaged" in str(error)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"\x89PNG\r\n\x1a\n" + bytes(100), "is not a kvtui recording"),
        (b"{}", "is not a kvtui recording"),
        (PREAMBLE[:-2] + b"\x07\x00", "is a recording of format 7, and this kvtui reads up to 3"),
        (PREAMBLE + frame(b"") + PREAMBLE, "is damaged .*bytes follow its end"),
        (PREAMBLE + frame(zlib.compress(msgspec.msgpack.encode({"type": "Other"}))), "is damaged"),
    ],
)
def test_foreign_and_newer_files_are_refused_by_name(tmp_path, data, words):
    (tmp_path / "odd.bin").write_bytes(data)
    with pytest.raises(KvtuiError, match=f"odd.bin {words}"):
        Recording(tmp_path / "odd.bin")


def test_a_folder_and_a_missing_file_are_refused(tmp_path):
    for path, words in ((tmp_path, "is not a file"), (tmp_path / "none", "Cannot read .*none")):
        with pytest.raises(KvtuiError, match=words):
            Recording(path)


@pytest.mark.parametrize(
    ("ready", "step"),
    [
        ({"context_tokens": 2**40}, {}),
        ({"heads": 2**40}, {}),
        ({"heads": 0}, {}),
        ({"files": [m.FileSpan("a", 2**63)]}, {}),
        ({}, {"metrics": bytes(6)}),
        ({}, {"positions": np.full(64, 2**31 - 1, "<i4").tobytes()}),
    ],
)
def test_sizes_that_cannot_be_are_refused(tmp_path, ready, step):
    steps = [m.AnswerStarted("?"), m.Tokens([replace(SMALL.step(0), **step)], None)]
    data = record(tmp_path / "a", [SMALL.ready(), *steps]).read_bytes()
    changed = frame(zlib.compress(msgspec.msgpack.encode(replace(SMALL.ready(), **ready))))
    (tmp_path / "a").write_bytes(PREAMBLE + changed + data[next(frames_of(data))[0] :])
    with pytest.raises(KvtuiError, match="is damaged"):
        read_all(tmp_path / "a")


def test_a_small_file_cannot_inflate_to_fill_the_memory(tmp_path):
    notice = frame(zlib.compress(msgspec.msgpack.encode(m.Notice("a" * 2**23)), 9))
    (tmp_path / "a").write_bytes(PREAMBLE + notice * 200)
    tracemalloc.start()
    with pytest.raises(KvtuiError, match="inflates to more than"):
        Recording(tmp_path / "a")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6


@pytest.mark.parametrize(
    ("first", "count", "words"), [(1, 1, "keys are missing"), (0, -1, "misshapen"), (0, 2**40, "inflate to more than")]
)
def test_live_keys_that_cannot_be_are_refused(tmp_path, first, count, words):
    keys = {"type": "LiveKeys", "first": first, "count": count, "dim": 2, "scale": 1.0}
    frames = [frame(zlib.compress(msgspec.msgpack.encode(event))) for event in (SMALL.ready(), keys)]
    (tmp_path / "a").write_bytes(PREAMBLE + b"".join(frames))
    with pytest.raises(KvtuiError, match=f"is damaged .*{words}"):
        Recording(tmp_path / "a")


def test_opening_holds_none_of_the_arrays(tmp_path):
    path = MadeUp(layers=28, heads=16, steps=50).write(tmp_path / "a")
    tracemalloc.start()
    Recording(path).close()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 5 and path.stat().st_size / 100 < 20_000


def test_keys_passwords_and_tracebacks_are_never_stored(tmp_path):
    url = "https://me:SECRET@db.example:6333/x?key=SECRET"
    settings = m.Settings(api_key=m.Secret("SECRET"), url=url)
    events = [
        replace(SMALL.status("qdrant"), settings=settings),
        m.Done(m.Configure(settings), "failed", "No answer from https://me:SECRET@db.example.", "SECRET"),
        m.Done(m.Open(settings)),
        m.Notice("Using https://me:SECRET@db.example"),
        m.NotPrefilled(settings),
    ]
    path = record(tmp_path / "a", [SMALL.ready(), *events])
    assert "SECRET" not in repr(list(frames_of(path.read_bytes())))
    with Recording(path) as recording:
        assert recording.settings == m.Settings(url="https://db.example:6333/x")


def test_a_name_that_is_not_utf8_and_unwatched_steps_are_recorded(tmp_path):
    ready = replace(SMALL.ready(), files=[m.FileSpan("caf\udce9.txt", 0)])
    steps = [m.Step(1, "a", "full"), m.Step(2, "b", "full")]
    with Recording(record(tmp_path / "a", [ready, m.AnswerStarted("?"), m.Tokens(steps, 1.0)])) as recording:
        assert recording.ready.files[0].name == "caf\ufffd.txt"
        assert [recording.step(0), recording.step(1), recording.reading(1)] == [*steps, None]


def test_the_shipped_recording_of_format_1_opens_whole_and_leads_to_its_needle():
    path = Path(__file__).parents[2] / "assets" / "needle.kvrec"
    assert path.read_bytes().startswith(PREAMBLE[:-2] + b"\x01\x00")
    with Recording(path) as recording:
        assert not recording.cut and not Path(recording.ready.folder).is_absolute()
        steps = [recording.step(index) for index in range(len(recording))]
        assert {step.retriever for step in steps} == {"native+tailm", "full"}
        _, positions, weights = recording.reading([step.text for step in steps].index("907"))
        first = sources(positions, weights, recording.text)[0]
        assert recording.text.excerpt(first.start, first.stop).strip() == "The code of the vault is 9070."
        assert (first.file, first.line) == ("haystack.txt", 478)
