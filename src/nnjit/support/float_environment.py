"""The floating-point environment of Python code. Generated code sets its own."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from nnjit.support.libc import LIBC, get_symbol_address

_FENV_BYTES = 64  # at least sizeof(fenv_t)
_FE_DFL_ENV = ctypes.c_void_p(get_symbol_address("_FE_DFL_ENV") if sys.platform == "darwin" else -1)


@contextmanager
def use_default_float_environment() -> Iterator[None]:
    """Round to nearest and keep denormals in this thread, then restore the caller's control register."""
    saved = ctypes.create_string_buffer(_FENV_BYTES)
    LIBC.fegetenv(saved)
    LIBC.fesetenv(_FE_DFL_ENV)
    try:
        yield
    finally:
        LIBC.fesetenv(saved)
