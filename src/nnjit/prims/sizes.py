"""Primitives that convert between tensor contents and symbolic sizes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from nnjit.ir import INT32, Array, Dim, Primitive, TensorType, Value, apply, constant
from nnjit.ir.symbolic import Symbol, is_static
from nnjit.ir.value import check_tensor_limits
from nnjit.prims.multi_result import TOKEN_TYPE


@dataclass(frozen=True, eq=False)
class DefineSizes(Primitive):
    """Assigns each element of an integer tensor to a symbol."""

    symbols: tuple[Symbol, ...]
    has_effect = True

    def result_type(self, x: TensorType) -> TensorType:
        return TOKEN_TYPE

    def evaluate(self, x: Array) -> Array:
        return np.zeros((), TOKEN_TYPE.dtype)

    def __repr__(self) -> str:
        return f"DefineSizes({[symbol.dim for symbol in self.symbols]})"


@dataclass(frozen=True)
class Truncate(Primitive):
    """The first rows of a tensor. The second operand is their count, and `row_count` is its symbol."""

    row_count: Dim

    def result_type(self, x: TensorType, row_count: TensorType) -> TensorType:
        return TensorType(x.dtype, (self.row_count, *x.shape[1:]))

    def evaluate(self, x: Array, row_count: Array) -> Array:
        return x[: max(0, row_count.item())]


@dataclass(frozen=True)
class Iota(Primitive):
    """`numpy.arange(length)` as int32, for a symbolic length."""

    length: Dim

    def result_type(self) -> TensorType:
        return TensorType(INT32, (self.length,))

    def evaluate(self) -> Array:
        return np.arange(self.length, dtype=INT32)


def as_operand(size: Dim, dtype: DTypeLike) -> Any:
    """Return an argument for a `fused` function: a static size as it is, and a symbolic one as a scalar tensor."""
    return size if is_static(size) else constant(size, dtype)


def iota(length: Dim, dtype: DTypeLike = INT32) -> Value:
    """`numpy.arange(length)`. It is a constant if `length` is static."""
    if not is_static(length):
        return apply(Iota(length)).cast(dtype)
    check_tensor_limits(TensorType(np.dtype(dtype), (length,)))
    return constant(np.arange(length, dtype=dtype))
