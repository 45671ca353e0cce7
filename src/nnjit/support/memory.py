"""Addresses of arrays, and aligned allocation."""

import ctypes
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

ALIGNMENT = 64  # bytes; one cache line, and the widest vector
ARRAY_DATA_OFFSET = object.__basicsize__  # of the data pointer in NumPy's PyArrayObject
_read_word = ctypes.c_size_t.from_address


def get_address(array: NDArray[Any]) -> int:
    """Return the address of the first element. This is ten times as fast as `array.ctypes.data`."""
    if not isinstance(array, np.ndarray):
        raise TypeError(f"a {type(array).__name__} has no address")
    return _read_word(id(array) + ARRAY_DATA_OFFSET).value


def round_up(value: int, multiple: int = ALIGNMENT) -> int:
    return (value + (multiple - 1)) // multiple * multiple


def divide_rounding_up(dividend: int, divisor: int) -> int:
    return (dividend + (divisor - 1)) // divisor


def allocate_aligned(nbytes: int, like: int = 0, zeroed: bool = False) -> NDArray[np.uint8]:
    """Return `nbytes` bytes whose address equals `like` modulo ALIGNMENT."""
    memory = (np.zeros if zeroed else np.empty)(nbytes + ALIGNMENT, np.uint8)
    start = (like - get_address(memory)) % ALIGNMENT
    return memory[start : start + nbytes]


def allocate_zeros(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return an aligned array. The pages of a large one become resident only when they are written."""
    return np.ndarray(shape, dtype, allocate_aligned(math.prod(shape) * dtype.itemsize, zeroed=True))
