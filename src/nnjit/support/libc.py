"""The C library of this process."""

import ctypes

LIBC = ctypes.CDLL(None, use_errno=True)


def get_symbol_address(name: str) -> int:
    """Return the address of a function of the C library or of the Python interpreter."""
    return ctypes.cast(LIBC[name], ctypes.c_void_p).value or 0
