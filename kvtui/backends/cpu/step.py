"""An RMS norm in one call: as torch operators, its overhead is many times its work."""

import numpy as np
from numpy import ndarray

from kvtui.backends.cpu.jit import kernel
from kvtui.backends.cpu.linear import dot
from kvtui.backends.cpu.simd import LANES, load, splat, store


@kernel
def normalise(x: ndarray, gain: ndarray, epsilon: float) -> ndarray:
    """RMS norm of x [rows, dim]; dim is a multiple of 16."""
    out, dim = np.empty_like(x), len(gain)
    for row in range(len(x)):
        factor = splat(1 / np.sqrt(dot(x[row], x, row * dim) / dim + epsilon))
        for column in range(0, dim, LANES):
            store(out, row * dim + column, load(x, row * dim + column) * factor * load(gain, column))
    return out
