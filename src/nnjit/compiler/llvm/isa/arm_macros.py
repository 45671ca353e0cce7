"""Macros that stand for NEON's fixed-point instructions. `passes/fixed_point.py` creates them."""

from dataclasses import dataclass

from nnjit.ir import INT32, INT64, DType, Expr, Macro
from nnjit.prims import clamp
from nnjit.prims.lowered import Saturate
from nnjit.prims.rescaling import high_product


@dataclass(frozen=True)
class BoundedHighProduct(Macro):
    """`high_product` of operands that are not both -2**31, the one case in which `sqrdmulh` differs from it."""

    dtype: DType = INT32

    def expand(self, *operands: Expr) -> Expr:
        return high_product(*operands)


@dataclass(frozen=True)
class RoundingShift(Macro):
    """`x * 2**exponent` for an exponent in [-31, 0], with halves rounded up: `srshl`."""

    fits_int16: bool = False  # the result
    dtype: DType = INT32

    def expand(self, *operands: Expr) -> Expr:
        x, count = operands[0].cast(INT64), (-operands[1]).cast(INT64)
        return ((x + ((1 << count) >> 1)) >> count).cast(INT32)


@dataclass(frozen=True)
class SaturateInSteps(Saturate):
    """`Saturate` of `(x >> shift) + offset`, computed in int16. The int16 offset is an optional scalar operand."""

    shift: int = 0  # 0, or in [16, 24]
    fits_int16: bool = False  # `x >> shift`

    def expand(self, *operands: Expr) -> Expr:
        total = sum((offset.cast(INT64) for offset in operands[1:]), (operands[0] >> self.shift).cast(INT64))
        return clamp(total, self.low, self.high).cast(self.dtype)
