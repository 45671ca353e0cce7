"""Finds int16 arithmetic that equals a function of a byte with one or two linear pieces, such as a leaky ReLU.

It has twice the lanes of a linear form in int32, and on AVX2 half the instructions of a lookup table.
"""

from typing import NamedTuple

import numpy as np

from nnjit import prims
from nnjit.compiler.passes.algebra import Bounds
from nnjit.ir import INT8, INT16, INT32, Array, DType, Expr, argument, literal
from nnjit.prims.lowered import LinearPieces, evaluate_linear_pieces

_MAX_FRACTION_BITS = 7
_SEARCH_RADIUS = 96  # around the least-squares slope, in units of the multiplier


class _Piece(NamedTuple):
    multiplier: int
    offset: int


class TwoPieceFit(NamedTuple):
    origin: int  # the inputs minus this are int8
    parameters: tuple[int, ...]  # of `evaluate_linear_pieces`
    fraction_bits: int
    bounds: Bounds
    dtype: DType

    def build_in_int16(self, x: Expr) -> Expr:
        upper_bytes = (x.cast(INT16) - self.origin) << 8
        result = evaluate_linear_pieces(upper_bytes, self._list_literals(), self.fraction_bits)
        return prims.clamp(result, *self.bounds).cast(self.dtype)

    def build_in_bytes(self, x: Expr, results: Array) -> Expr:
        """Take an 8-bit `x`, and the 8-bit `results` for all its values."""
        signed = x if x.dtype == INT8 else (x ^ 128).bitcast(INT8)
        macro = LinearPieces(self.dtype, self.fraction_bits)
        unclamped = Expr("macro", (argument(0, INT8), *self._list_literals()), self.dtype, macro)
        is_exact = np.array_equal(unclamped.evaluate([np.arange(-128, 128).astype(INT8)]), results)
        expr = unclamped.substitute({0: signed})
        return expr if is_exact else prims.clamp(expr, *self.bounds)

    def _list_literals(self) -> list[Expr]:
        return [literal(number, INT16) for number in self.parameters]


def fit_two_pieces(inputs: Array, results: Array, knot: int, bounds: Bounds) -> TwoPieceFit | None:
    """Map `inputs`, at most 256 ascending integers, to `results`, which are within `bounds`. Pieces meet at `knot`."""
    origin = int(inputs[0]) + 128
    centered, levels = inputs.astype(INT32) - origin, results.astype(INT32)
    is_interior = (bounds[0] < levels) & (levels < bounds[1])
    sides = [inputs < knot, inputs >= knot]
    slopes = [_estimate_slope(centered[side & is_interior], levels[side & is_interior]) for side in sides]
    if not np.isfinite(slopes).all():
        return None
    steepest = max(slopes, key=abs)
    max_bits = _MAX_FRACTION_BITS - int(abs(steepest) * 1.01).bit_length()
    for bits in range(max_bits, max(max_bits - 2, -1), -1):  # with fewer, sums that are clamped may fit int16
        pieces = [_fit_piece(centered, levels, steepest, bits, bounds)]
        if pieces[0] is None and all(side.any() for side in sides):
            pieces = [_fit_piece(centered[x], levels[x], y, bits, bounds) for x, y in zip(sides, slopes, strict=True)]
        parameters = [number for piece in pieces if piece for number in piece]
        if not all(pieces):
            return None
        threshold = [(knot - origin) << 8] if len(pieces) == 2 else []
        fit = TwoPieceFit(origin, (*parameters, *threshold), bits, bounds, results.dtype)
        if np.array_equal(fit.build_in_int16(argument(0, INT16)).evaluate([inputs.astype(INT16)]), results):
            return fit
    return None


def _estimate_slope(inputs: Array, levels: Array) -> float:
    """Return NaN if the points are not on a line, up to rounding."""
    if len(inputs) < 2:
        return 0
    centered = inputs - inputs.mean()
    slope = float(centered @ levels / (centered @ centered))
    return slope if np.ptp(levels - slope * centered) < 1.5 else np.nan


def _fit_piece(inputs: Array, levels: Array, slope: float, fraction_bits: int, bounds: Bounds) -> _Piece | None:
    center = round(slope * 2 ** (8 + fraction_bits))
    multipliers = np.arange(center - _SEARCH_RADIUS, center + _SEARCH_RADIUS + 1, dtype=INT32).clip(-(2**15), 2**15 - 1)
    gaps = (levels << fraction_bits) - (multipliers[:, None] * inputs >> 8)
    # The sum must reach each level and stay below the next one, except where the clamp applies.
    min_offsets = gaps.max(1, where=levels > bounds[0], initial=-(2**16))
    max_offsets = (gaps + (2**fraction_bits - 1)).min(1, where=levels < bounds[1], initial=2**16)
    best = np.argmax(max_offsets - min_offsets)
    offset = ((min_offsets[best] + max_offsets[best]) // 2).astype(INT16)  # it may wrap, as the sum does
    return _Piece(int(multipliers[best]), int(offset)) if min_offsets[best] <= max_offsets[best] else None
