"""How a recording with --record-indices grows with an answer's length, on a tiny random Llama.

uv run python -m benchmarks.recording_growth [FOLDER]

The recordings stay in FOLDER, if one is given.
"""

import sys
import tempfile
from pathlib import Path

from kvtui.job import Job
from kvtui.messages import Settings
from kvtui.recording.writer import Recorder
from kvtui.session.session import Session
from kvtui.units import format_bytes
from tests.tiny import TinyModels, prose

LENGTHS = (500, 5000)


def measure(model: Path, folder: Path, tokens: int) -> None:
    (text := folder / "text.txt").write_text(prose(600))
    paths = {"model": str(model), "dataset": str(text), "cache_dir": str(folder / "cache")}
    settings = Settings(**paths, device="cpu", retriever="topk", record_indices=True, max_new_tokens=tokens)
    recorder, session = Recorder(folder / f"{tokens}.kvrec"), Session()
    session.open(settings, Job(recorder))
    session.ask("Why?", Job(recorder), to_the_limit=True)
    recorder.close()
    size = recorder.path.stat().st_size
    print(f"{tokens:,} tokens: {format_bytes(size)}, {format_bytes(size / tokens)} a token")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        kept = Path(sys.argv[1] if len(sys.argv) > 1 else name)
        kept.mkdir(parents=True, exist_ok=True)
        tiny = TinyModels(Path(name))["llama"]
        for length in LENGTHS:
            measure(tiny, kept, length)
