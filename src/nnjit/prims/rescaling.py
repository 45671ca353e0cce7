"""Multiplication of int32 by a fixed-point number, `multiplier * 2**(shift - 31)`."""

import enum
from dataclasses import dataclass

from nnjit.ir import FLOAT64, INT32, INT64, DType, Expr, Macro, Number
from nnjit.prims.elementwise import X, clamp, fused, maximum, round_away


class Rounding(enum.Enum):
    SINGLE = "single"  # the exact product, with halves rounded up
    DOUBLE = "double"  # `high_product`, then `rounding_shift`

    def __repr__(self) -> str:
        return self.value


def high_product(a: X, b: X | Number) -> X:
    """round(a * b / 2**31) on int32, with halves rounded up. The one overflow, -2**31 squared, wraps."""
    return a.operate("high_product", a, b)


@fused
def rounding_shift(x: X, count: X | int) -> X:
    """round(x / 2**count), with halves rounded away from zero."""
    mask = (1 << count) - 1
    threshold = (x < 0).cast(x.dtype) + (mask >> 1)
    return (x >> count) + ((x & mask) > threshold).cast(x.dtype)


@dataclass(frozen=True)
class Rescale(Macro):
    """Multiplies its first operand by the multiplier and the shift that follow. The shift is in [-31, 30]."""

    rounding: Rounding
    dtype: DType = INT32

    def expand(self, *operands: Expr) -> Expr:
        x, multiplier, shift = operands
        if self.rounding is Rounding.SINGLE:
            count = (31 - shift).cast(INT64)
            return ((x.cast(INT64) * multiplier.cast(INT64) + (1 << (count - 1))) >> count).cast(INT32)
        return rounding_shift(high_product(x << maximum(shift, 0), multiplier), maximum(-shift, 0))


@fused
def rescale(x: X, multiplier: X | int, shift: X | int, rounding: Rounding = Rounding.DOUBLE) -> X:
    return x.operate("macro", x, multiplier, shift, attribute=Rescale(rounding))


@dataclass(frozen=True)
class Requantize(Macro):
    """Rescales an int32 accumulator, adds `zero_point`, and clamps the sum to [`low`, `high`]."""

    dtype: DType
    zero_point: int
    low: int
    high: int
    rounding: Rounding

    def expand(self, *operands: Expr) -> Expr:
        accumulator, multiplier, shift = operands
        scaled = rescale(accumulator, multiplier, shift, self.rounding)
        return clamp(scaled + self.zero_point, self.low, self.high).cast(self.dtype)


@dataclass(frozen=True)
class RequantizeInDouble(Requantize):
    """Requantises by a float64 factor, with halves rounded away from zero. The accumulator may be int64."""

    rounding: Rounding = Rounding.SINGLE

    def expand(self, *operands: Expr) -> Expr:
        accumulator, factor = operands
        steps = round_away(accumulator.cast(FLOAT64) * factor)
        return clamp(steps + self.zero_point, self.low, self.high).cast(INT32).cast(self.dtype)


@fused
def requantize_in_double(accumulator: X, factor: X, macro: RequantizeInDouble) -> X:
    return accumulator.operate("macro", accumulator, factor, attribute=macro)


@fused
def requantize(accumulator: X, multiplier: X | int, shift: X | int, macro: Requantize) -> X:
    return accumulator.operate("macro", accumulator, multiplier, shift, attribute=macro)
