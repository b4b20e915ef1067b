"""npz: every number of the recording, for `numpy.load`. Nothing is pickled, and no large array is held whole."""

import zipfile
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple

import numpy as np

from kvtui.messages.step_arrays import EMPTY, AllPicks, Reading
from kvtui.messages.steps import ERROR, METRICS
from kvtui.recording.export import ExportedTurns


class _PerStep(NamedTuple):
    dtype: str
    fill: float  # where a step has less than the others, or nothing
    take: Callable[..., np.ndarray]  # [layers, heads, any]


_OF_READINGS = {
    "metrics": _PerStep("<f2", np.nan, lambda reading: np.stack([reading.metrics[each] for each in METRICS], -1)),
    "errors": _PerStep("<f2", np.nan, lambda reading: reading.metrics[ERROR][..., None]),
    "positions": _PerStep("<i4", EMPTY, Reading.picked),
    "weights": _PerStep("<f4", 0, lambda reading: reading.weights),
}
_FIXED_WIDTHS = {"metrics": len(METRICS), "errors": 1}
_OF_INDICES = {
    "all_positions": _PerStep("<i4", EMPTY, AllPicks.picked),
    "all_scores": _PerStep("<f4", -np.inf, lambda picks: picks.scores),
    "queries": _PerStep("<f2", np.nan, lambda picks: picks.queries),
}
_OF_LIVE_TOKENS = {"live_scores": _PerStep("<f2", -np.inf, lambda scores: scores)}
_Read = Callable[[int], Reading | AllPicks | np.ndarray | None]  # of a step


class _StepArrayWriter:
    """Writes the per-step arrays. A zip file takes one member at a time, so each array is a pass over the steps."""

    def __init__(self, exported: ExportedTurns, archive: zipfile.ZipFile, count: int) -> None:
        self._exported, self._archive, self._count, self._done = exported, archive, count, 0
        self._heads = len(exported.ready.layers), exported.ready.heads

    def _each(self, reader: _Read) -> Iterator[Reading | AllPicks | np.ndarray | None]:
        for number in self._exported.steps:
            self._exported.progress(self._done / (self._count * len(self._exported.steps)))
            self._done += 1
            yield reader(number)

    def write(self, arrays: dict[str, _PerStep], reader: _Read) -> None:
        widths = dict.fromkeys(arrays, 0)
        for read in self._each(reader):
            if read is not None:
                widths = {name: max(widths[name], array.take(read).shape[-1]) for name, array in arrays.items()}
        for name, array in arrays.items():
            shape = (len(self._exported.steps), *self._heads, _FIXED_WIDTHS.get(name, widths[name]))
            header = {"descr": array.dtype, "fortran_order": False, "shape": shape}
            with self._archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array_header_1_0(member, header)
                for read in self._each(reader):
                    padded = np.full(shape[1:], array.fill, array.dtype)
                    if read is not None:
                        values = array.take(read)
                        padded[..., : values.shape[-1]] = values
                    member.write(padded.tobytes())


def _small_arrays(exported: ExportedTurns) -> dict[str, np.ndarray]:
    recording, ready, text, turns = exported.recording, exported.ready, exported.text, exported.turns
    steps = [recording.bare_step(number) for number in exported.steps]
    lines = text.lines_at(np.arange(text.length))
    pieces = [piece for piece in text.pieces(0, text.length) if piece is not None]
    spans = [(at, span) for at, turn in enumerate(turns) for span in exported.context(turn).files[len(text.files) :]]
    lengths = [turn.chat.event.context_tokens if turn.chat else text.length for turn in turns]
    return {
        "tokens": np.array([step.token for step in steps], np.int64),
        "texts": np.array([step.text for step in steps], str),
        "retrievers": np.array([step.retriever for step in steps], str),
        "probabilities": np.array([step.probability for step in steps], np.float32),
        "seconds": np.array([recording.seconds(number) for number in exported.steps]),
        "turns": np.repeat(np.arange(len(turns)), np.array([turn.count for turn in turns], int)),
        "prompts": np.array([turn.prompt for turn in turns], str),
        "answers": np.array([exported.answer(turn) for turn in turns], str),
        "estimated_errors": np.array([turn.answered and turn.answered.estimated_error for turn in turns], np.float32),
        "conversations": np.array([turn.conversation for turn in turns], np.int64),
        "metric_names": np.array(METRICS),
        "layers": np.array(ready.layers),
        "context_tokens": np.array(ready.context_tokens),
        "file_names": np.array([file.name for file in ready.files], str),
        "file_starts": np.array([file.start for file in ready.files], np.int64),
        "context_positions": np.flatnonzero(lines >= 0),
        "context_lines": lines[lines >= 0],
        "context_ends": np.cumsum([len(piece) for piece in pieces], dtype=np.int64),
        "context_text": np.array("".join(pieces)),
        "turn_context_tokens": np.array(lengths, np.int64),
        "chat_span_turns": np.array([at for at, _ in spans], np.int64),
        "chat_span_names": np.array([span.name for _, span in spans], str),
        "chat_span_starts": np.array([span.start for _, span in spans], np.int64),
        "cut": np.array(recording.cut),
    }


def write(exported: ExportedTurns, file: BinaryIO) -> None:
    recording = exported.recording
    groups: list[tuple[dict[str, _PerStep], _Read]] = [(_OF_READINGS, recording.reading)]
    if recording.has_indices:
        groups += [(_OF_INDICES, recording.all_picks), (_OF_LIVE_TOKENS, recording.live_scores)]
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, array in _small_arrays(exported).items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
        passes = _StepArrayWriter(exported, archive, sum(len(arrays) + 1 for arrays, _ in groups))
        for arrays, reader in groups:
            passes.write(arrays, reader)
