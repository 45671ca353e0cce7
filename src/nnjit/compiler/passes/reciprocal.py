"""Replaces the division by a scale in a quantisation to bytes by two multiplications, which are faster."""

from functools import lru_cache

import numpy as np

from nnjit import prims
from nnjit.compiler.llvm.isa.series import fma
from nnjit.ir import FLOAT32, FLOAT64, INT32, INT64, Expr, argument
from nnjit.prims.lowered import BoundedCast

_MAX_LEVEL = 256
_NEIGHBORS = np.arange(-3, 4, dtype=INT32)  # in ULP around the estimate of a step
_DROPPED_BITS = 29  # when float64 is rounded to float32


def multiply_by_reciprocal(node: Expr) -> Expr:
    """The instruction set must have a fused multiply-add."""
    if type(cast := node.attribute) is not BoundedCast or max(-cast.low, cast.high) > _MAX_LEVEL:
        return node
    if node.operands[0].op != "round_away" or (quotient := node.operands[0].operands[0]).op != "div":
        return node
    x, divisor = quotient.operands
    if divisor.op != "literal" or (product := _find_product(float(divisor.number))) is None:
        return node
    return node.rebuild([prims.round_away(product.substitute({0: x}))])


@lru_cache(maxsize=1024)
def _find_product(divisor: float) -> Expr | None:
    """Return an expression that rounds to the same level as its argument over `divisor`.

    Both are odd and monotonic, so they agree everywhere if they do on both sides of each positive step.
    """
    if not 2.0**-60 < divisor < 2.0**60:
        return None
    high = np.float32(1 / divisor)
    high = np.nextafter(high, np.float32(0)) if float(high) > 1 / divisor else high
    low, x = np.float32(1 / divisor - float(high)), argument(0, FLOAT32)
    if low == 0:  # LLVM replaces a division by a power of two
        return None
    product, levels = fma(x, float(high), x * float(low)), np.arange(1, _MAX_LEVEL + 1)
    inputs = (((levels - 0.5) * divisor).astype(FLOAT32).view(INT32)[:, None] + _NEIGHBORS).view(FLOAT32)
    expected, actual = (prims.round_away(form).evaluate([inputs]) for form in (x / divisor, product))
    # `evaluate` rounds the sum to float64 first, which differs from the instruction only if that creates a tie.
    sums = inputs.astype(FLOAT64) * float(high) + inputs * low
    has_tie = (sums.view(INT64) % 2**_DROPPED_BITS == 2 ** (_DROPPED_BITS - 1)).any()
    spans_steps = (expected[:, 0] == levels - 1).all() and (expected[:, -1] == levels).all()
    return product if spans_steps and not has_tie and np.array_equal(expected, actual) else None
