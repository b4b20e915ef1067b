"""Arguments, paths and formatting that the benchmarks share. This module does not import torch."""

from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Annotated

from cyclopts import Parameter

from kvtui.units import parse_tokens

ROOT = Path(__file__).parents[1]
NEEDLE_RECORDING = ROOT / "assets" / "needle.kvrec"

Length = Annotated[
    int, Parameter(converter=lambda _, tokens: parse_tokens(tokens[0].value), help="In tokens: 8192, 128k or 1m.")
]
Model = Annotated[str, Parameter(alias="-m", help="As for kvtui's -m.")]
Original = Annotated[str, Parameter(help="The model that the GGUF was converted from.")]
Switch = Annotated[bool, Parameter(negative="")]
Several = Parameter(consume_multiple=True, negative="")


def median_and_worst(milliseconds: Sequence[float]) -> str:
    return f"median {median(milliseconds):,.1f} ms, worst {max(milliseconds):,.1f} ms"


def process_status(field: str) -> int:
    """A size in bytes from Linux's /proc/self/status, such as `VmRSS`."""
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])
