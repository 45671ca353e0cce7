"""C library functions, for the lookup tables that LiteRT fills with them. NumPy's differ in the last bit."""

import ctypes
from collections.abc import Callable
from functools import cache

import numpy as np

from nnjit.ir import FLOAT32, Array


def tanh(x: Array) -> Array:
    """Call `tanhf` on each element of `x`."""
    return np.fromiter(map(_load_function("tanhf"), x.ravel().tolist()), FLOAT32, x.size).reshape(x.shape)


@cache
def _load_function(name: str) -> Callable[[float], float]:
    return ctypes.PYFUNCTYPE(ctypes.c_float, ctypes.c_float)((name, ctypes.CDLL(None)))
