"""Maps linked machine code into this process."""

import ctypes
import mmap
import os
import struct
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nnjit.support.errors import Error, LimitError
from nnjit.support.libc import LIBC, get_symbol_address
from nnjit.support.memory import get_address


class CodeImage(NamedTuple):
    """Position-independent code and its read-only data. It must be loaded at a multiple of 4096."""

    content: bytes
    exports: Mapping[str, int]  # offsets by name
    imports: Sequence[tuple[str, int]] = ()  # each name's 8-byte address goes at that offset


class LoadedCode:
    """The code stays mapped for as long as this object lives."""

    def __init__(self, image: CodeImage, resolve_import: Callable[[str], int] = get_symbol_address) -> None:
        self._exports = image.exports
        try:
            self._memory = mmap.mmap(-1, max(1, len(image.content)), flags=mmap.MAP_PRIVATE)
        except OSError as error:
            raise LimitError(f"cannot map {len(image.content)} bytes for code: {error.strerror}", code=1) from None
        self._memory.write(image.content)
        for name, offset in image.imports:
            struct.pack_into("Q", self._memory, offset, resolve_import(name))
        self.address = get_address(np.frombuffer(self._memory, np.uint8))
        span = ctypes.c_void_p(self.address), ctypes.c_size_t(len(self._memory))
        if LIBC.mprotect(*span, mmap.PROT_READ | mmap.PROT_EXEC):
            raise Error(
                f"this process may not map executable memory ({os.strerror(ctypes.get_errno())}); "
                "use backend='reference', or a library from `nnjit export`"
            )
        if sys.platform == "darwin":  # Linux synchronises the instruction cache when a page becomes executable
            LIBC.sys_icache_invalidate(*span)

    def get_export_address(self, name: str) -> int:
        return self.address + self._exports[name]
