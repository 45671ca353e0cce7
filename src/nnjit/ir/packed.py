"""Constants of 2- and 4-bit integers, which stay packed until their rows are needed."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from nnjit.ir.types import Array, DType, Shape


@dataclass(frozen=True, eq=False)
class PackedIntegers:
    """An array-like whose elements are `bits` wide, with the first in the low bits of the first byte."""

    packed: Array
    bits: int
    dtype: DType  # int8 or uint8
    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.packed.nbytes

    def __getitem__(self, rows: slice) -> Array:
        start, stop, _ = rows.indices(self.shape[0])
        row_size = math.prod(self.shape[1:])
        return self._unpack(start * row_size, stop * row_size).reshape(stop - start, *self.shape[1:])

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.asarray(self._unpack(0, self.size).reshape(self.shape), dtype)

    def _unpack(self, start: int, stop: int) -> Array:
        per_byte = 8 // self.bits
        packed = self.packed[start // per_byte : -(-stop // per_byte)]
        # Spread each byte's fields over the bytes of a word. NumPy is slow at strided stores and at 8-bit shifts.
        words = packed.astype(f"<u{per_byte}")
        for shift in (4,) if self.bits == 4 else (12, 6):
            words |= words << shift
        fields = words.view(np.uint8) & (2**self.bits - 1)
        if self.dtype.kind == "i":
            fields ^= 2 ** (self.bits - 1)
            fields -= 2 ** (self.bits - 1)
        return np.asarray(fields.view(self.dtype)[start % per_byte :][: stop - start])
