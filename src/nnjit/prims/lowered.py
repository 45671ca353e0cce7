"""Primitives and macros that only passes create."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from nnjit.ir import (
    FLOAT32,
    FLOAT64,
    INT16,
    INT32,
    Array,
    DType,
    Elementwise,
    Expr,
    Macro,
    Primitive,
    TensorType,
    Value,
    get_value_range,
)
from nnjit.prims.elementwise import X, clamp, floor, power, round_away, select
from nnjit.prims.movement import Concatenate, Gather, Pad
from nnjit.prims.reductions import Reduce, WindowReduce
from nnjit.prims.views import View


@dataclass(frozen=True)
class Fused(Primitive):
    """The anchor takes the first `arity` operands. Its result is the epilogue's argument 0, and the rest follow."""

    anchor: Primitive
    arity: int
    epilogue: Expr

    def result_type(self, *operands: TensorType) -> TensorType:
        first = self.anchor.result_type(*operands[: self.arity])
        return Elementwise(self.epilogue).result_type(first, *operands[self.arity :])

    def evaluate(self, *operands: Array) -> Array:
        first = self.anchor.evaluate(*operands[: self.arity])
        return Elementwise(self.epilogue).evaluate(first, *operands[self.arity :])


@dataclass(frozen=True)
class FusedReduce(Primitive):
    """Reduces one axis of a float32 expression, or axes 1 and 2.

    For the last axis, each operand has all the other axes, or none of them. For any other, none is broadcast.
    """

    reduce: Reduce
    prologue: Expr

    def result_type(self, *operands: TensorType) -> TensorType:
        return self.reduce.result_type(Elementwise(self.prologue).result_type(*operands))

    def evaluate(self, *operands: Array) -> Array:
        return self.reduce.evaluate(Elementwise(self.prologue).evaluate(*operands))


@dataclass(frozen=True)
class RowExtremes(Primitive):
    """Replaces the last axis of float32 by `results`, whose arguments are that row's minimum and its maximum."""

    MIN_VECTORS: ClassVar = 2  # that a row must fill

    results: tuple[Expr, ...]

    def result_type(self, x: TensorType) -> TensorType:
        return TensorType(FLOAT32, (*x.shape[:-1], len(self.results)))

    def evaluate(self, x: Array) -> Array:
        extremes = x.min(-1), x.max(-1)
        return np.stack([Elementwise(expr).evaluate(*extremes) for expr in self.results], -1)


@dataclass(frozen=True)
class IndexMap(Primitive):
    """A gather of the rows or columns of an NHWC tensor by an int32 vector of valid indices. It makes no copy."""

    axis: int

    def result_type(self, x: TensorType, indices: TensorType) -> TensorType:
        return Gather(self.axis).result_type(x, indices)

    def evaluate(self, x: Array, indices: Array) -> Array:
        return x.take(indices, self.axis)


def count_moved_operands(value: Value) -> int:
    """Return n if each element of `value` is an element of its first n operands, and otherwise 0."""
    primitive = value.primitive
    if isinstance(primitive, Reduce | WindowReduce):
        return int(primitive.combine in ("min", "max"))
    if isinstance(primitive, Pad | Concatenate):
        return len(value.operands)
    return int(isinstance(primitive, View | Gather | IndexMap))


@dataclass(frozen=True)
class FloorFma(Macro):
    """`floor(x * sum(factors) + offset)`, of an int32 and float32 constants, in FMAs that round down."""

    dtype: DType = INT32

    def expand(self, *operands: Expr) -> Expr:
        x, *factors, total = (operand.cast(FLOAT64) for operand in operands)
        for factor in reversed(factors):
            total = x * factor + total
        return floor(total).cast(INT32)


@dataclass(frozen=True)
class BoundedCast(Macro):
    """Converts float32 to int32 and clamps it. Clamping the float first makes an overflow check unnecessary."""

    low: int
    high: int
    dtype: DType = INT32

    def expand(self, *operands: Expr) -> Expr:
        return clamp(operands[0].cast(INT32), self.low, self.high)


@dataclass(frozen=True)
class BoundedRound(BoundedCast):
    """Rounds half away from zero first. The bounds are below 2**21 in magnitude."""

    def expand(self, *operands: Expr) -> Expr:
        return super().expand(round_away(operands[0]))


@dataclass(frozen=True)
class Saturate(Macro):
    """Clamps int32 to [`low`, `high`] and narrows it to 8 bits. Pack instructions do it for four vectors at once."""

    dtype: DType
    low: int
    high: int

    def expand(self, *operands: Expr) -> Expr:
        return clamp(operands[0], self.low, self.high).cast(self.dtype)


@dataclass(frozen=True)
class RoundToByte(Saturate):
    """Rounds float32 half away from zero, with NaN as 0, and adds `zero_point` before it saturates."""

    zero_point: int

    def expand(self, *operands: Expr) -> Expr:
        rounding = BoundedRound(self.low - self.zero_point, self.high - self.zero_point)
        return (Expr("macro", operands, INT32, rounding) + self.zero_point).cast(self.dtype)


@dataclass(frozen=True)
class SaturateToHalfWidth(Macro):
    """Narrows int32 to int16, or int16 to 8 bits, with saturation. One pack instruction does it for two vectors."""

    dtype: DType

    def expand(self, *operands: Expr) -> Expr:
        return clamp(operands[0], *get_value_range(self.dtype)).cast(self.dtype)


@dataclass(frozen=True)
class HighHalfProduct(Macro):
    """The high 16 bits of a product of int16, which is one instruction on x86."""

    dtype: DType = INT16

    def expand(self, *operands: Expr) -> Expr:
        return (operands[0].cast(INT32) * operands[1].cast(INT32) >> 16).cast(INT16)


def evaluate_linear_pieces(x: X, parameters: Sequence[X], fraction_bits: int) -> X:
    """Take an int16 multiplier and offset. Three more `parameters` are those from a threshold on, and the threshold."""
    multiplier, offset, *upper = parameters
    if upper:
        multiplier, offset = select(x < upper[2], multiplier, upper[0]), select(x < upper[2], offset, upper[1])
    return (x.operate("macro", x, multiplier, attribute=HighHalfProduct()) + offset) >> fraction_bits


@dataclass(frozen=True)
class LinearPieces(Macro):
    """`evaluate_linear_pieces` of 256 times an int8, saturated to 8 bits. The other operands are scalars."""

    dtype: DType
    fraction_bits: int

    def expand(self, *operands: Expr) -> Expr:
        words = evaluate_linear_pieces(operands[0].cast(INT16) << 8, operands[1:], self.fraction_bits)
        return Expr("macro", (words,), self.dtype, SaturateToHalfWidth(self.dtype))


@dataclass(frozen=True)
class ScaleByPower(Macro):
    """`x * 2**n` on float32, for an integral n, rounded once."""

    dtype: DType = FLOAT32

    def expand(self, *operands: Expr) -> Expr:
        x, exponent = (operand.cast(FLOAT64) for operand in operands)
        return (x * power(2, exponent)).cast(FLOAT32)
