"""Python's operators, shared by scalar expressions and tensor values."""

from collections.abc import Hashable
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from nnjit.ir.types import DType, Number


class Arithmetic:
    """Operands have one type: nothing is promoted. A plain number takes the type of the other operand.

    `==` compares identity, so that these can be dictionary keys; `equal` compares elements.
    """

    __slots__ = ()
    __array_ufunc__ = None  # NumPy then defers `numpy_scalar * value` to the reflected method
    dtype: DType

    @classmethod
    def operate(cls, op: str, *operands: Any, attribute: Hashable = None) -> Self:
        """Apply the scalar operation named `op`, one of `nnjit.ir.scalar.OPERATIONS`."""
        raise NotImplementedError

    def cast(self, dtype: DTypeLike) -> Self:
        """Integers wrap. Floats become integers by truncation and saturation, and NaN becomes 0."""
        target = np.dtype(dtype)
        return self if target == self.dtype else self.operate("cast", self, attribute=target)

    def bitcast(self, dtype: DTypeLike) -> Self:
        """Reinterpret the bits as `dtype`, which has the same size."""
        target = np.dtype(dtype)
        return self if target == self.dtype else self.operate("bitcast", self, attribute=target)

    def equal(self, other: Self | Number) -> Self:
        return self.operate("equal", self, other)

    def __add__(self, other: Self | Number) -> Self:
        return self.operate("add", self, other)

    def __radd__(self, other: Number) -> Self:
        return self.operate("add", other, self)

    def __sub__(self, other: Self | Number) -> Self:
        return self.operate("sub", self, other)

    def __rsub__(self, other: Number) -> Self:
        return self.operate("sub", other, self)

    def __mul__(self, other: Self | Number) -> Self:
        return self.operate("mul", self, other)

    def __rmul__(self, other: Number) -> Self:
        return self.operate("mul", other, self)

    def __truediv__(self, other: Self | Number) -> Self:
        return self.operate("div", self, other)

    def __rtruediv__(self, other: Number) -> Self:
        return self.operate("div", other, self)

    def __lshift__(self, other: Self | Number) -> Self:
        return self.operate("shift_left", self, other)

    def __rlshift__(self, other: Number) -> Self:
        return self.operate("shift_left", other, self)

    def __rshift__(self, other: Self | Number) -> Self:
        return self.operate("shift_right", self, other)

    def __rrshift__(self, other: Number) -> Self:
        return self.operate("shift_right", other, self)

    def __and__(self, other: Self | Number) -> Self:
        return self.operate("and", self, other)

    def __or__(self, other: Self | Number) -> Self:
        return self.operate("or", self, other)

    def __xor__(self, other: Self | Number) -> Self:
        return self.operate("xor", self, other)

    def __lt__(self, other: Self | Number) -> Self:
        return self.operate("less", self, other)

    def __le__(self, other: Self | Number) -> Self:
        return self.operate("less_equal", self, other)

    def __gt__(self, other: Self | Number) -> Self:
        return self.operate("less", other, self)

    def __ge__(self, other: Self | Number) -> Self:
        return self.operate("less_equal", other, self)

    def __neg__(self) -> Self:
        return self.operate("neg", self)

    def __abs__(self) -> Self:
        return self.operate("abs", self)

    def __invert__(self) -> Self:
        return self.operate("not", self)

    def __bool__(self) -> bool:
        raise TypeError("a traced value has no truth value: use select(), or compare with None")
