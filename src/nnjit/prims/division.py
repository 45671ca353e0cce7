"""Integer division that rounds down. These are macros, so that arithmetic on sizes can recognise them."""

from dataclasses import dataclass

from nnjit.ir import DType, Expr, Macro
from nnjit.prims.elementwise import X, select


@dataclass(frozen=True)
class FloorDivide(Macro):
    """Division by 0 returns 0."""

    dtype: DType

    def expand(self, *operands: Expr) -> Expr:
        a, b = operands
        quotient = a / b
        return quotient - (_has_opposite_sign(a - quotient * b, b) & ~b.equal(0)).cast(self.dtype)


@dataclass(frozen=True)
class FloorModulo(Macro):
    dtype: DType

    def expand(self, *operands: Expr) -> Expr:
        a, b = operands
        return wrap_remainder(a - (a / b) * b, b)


def wrap_remainder(remainder: X, divisor: X) -> X:
    """Convert a remainder that has the sign of the dividend to one that has the sign of `divisor`."""
    return select(_has_opposite_sign(remainder, divisor), remainder + divisor, remainder)


def _has_opposite_sign(remainder: X, divisor: X) -> X:
    return ~remainder.equal(0) & ((remainder < 0) ^ (divisor < 0))
