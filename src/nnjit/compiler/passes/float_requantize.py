"""Requantisation to 8 bits in a few float instructions, where that can be proved exact.

Requantisation is a non-decreasing step function of the accumulator, with at most 255 steps. So is
`floor(x * factor + offset)`. They are therefore equal on an interval if they are equal on both sides of each step.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from nnjit.ir import FLOAT32, FLOAT64, INT32, INT64, Array
from nnjit.ir.expr import get_macro_definition
from nnjit.ir.scalar import OPERATIONS
from nnjit.prims.rescaling import Requantize, RequantizeInDouble, Rounding

_MAX_EXACT_INTEGER = 2**24  # in float32
_MAX_CHANNELS = 1 << 14
_BLOCK_ELEMENTS = 1 << 13  # larger temporaries leave the cache, and the allocator maps new pages for each
_MIN_SLACK = 2.0**-40  # covers the rounding errors of the proof's own float64 arithmetic


class FloorFmaFit(NamedTuple):
    """The result, before clamping, is `floor((accumulator + origin) * sum(factors) + offset)`."""

    origin: Array  # replaces the zero point, so that the offset is small and therefore precise
    factors: list[Array]  # a second one holds the bits that do not fit in float32
    offset: Array
    negative_offset: Array | None  # for negative accumulators, whose ties round in the other direction


class _Steps(NamedTuple):
    """The least accumulator that reaches a channel's i-th next result is `start + i * stride + remainder(i)`."""

    start: Array
    stride: Array
    compute_remainders: Callable[[Array, Array], Array]  # from channels [n] and indices [n, m], as a new array


class _FixedPointScale:
    """Scaling by `multiplier * 2**(shift - 31)`."""

    def __init__(self, multiplier: Array, shift: Array, rounding: Rounding) -> None:
        self._shift = np.where(multiplier == 0, -31, shift).astype(INT64)
        self._multiplier = np.where(multiplier == 0, 1, multiplier).astype(INT64)  # which also gives 0 everywhere
        self.factor = np.ldexp(self._multiplier.astype(FLOAT64), self._shift - 31)
        self.depends_on_sign = rounding is Rounding.DOUBLE

    def find_steps(self, first_results: Array) -> _Steps:
        """The results of one channel must be all positive, or all not positive."""
        left_shift, right_shift = np.maximum(self._shift, 0), np.maximum(-self._shift, 0)
        halves = (2 * first_results - 1) << right_shift
        if self.depends_on_sign:
            halves -= np.where(first_results > 0, 1, -1) * (right_shift > 0)
        # A step is ceil((a + i * b) / multiplier). Without their integer parts, the quotients are precise in float64.
        start, start_remainder = np.divmod((halves << (30 - left_shift)) + self._multiplier - 1, self._multiplier)
        stride, stride_remainder = np.divmod(1 << (31 - self._shift), self._multiplier)
        phases, rates = (start_remainder + 0.5) / self._multiplier, stride_remainder / self._multiplier

        def compute_remainders(channels: Array, indices: Array) -> Array:
            remainders: Array = indices * rates[channels, None]
            remainders += phases[channels, None]
            return np.floor(remainders, out=remainders)

        return _Steps(start.astype(FLOAT64), stride.astype(FLOAT64), compute_remainders)


class _DoubleScale:
    depends_on_sign = True

    def __init__(self, factor: Array) -> None:
        self.factor = factor

    def find_steps(self, first_results: Array) -> _Steps:
        def compute_steps(channels: Array, indices: Array) -> Array:
            results, factor = first_results[channels, None] + indices, self.factor[channels, None]
            lower_bound = np.ceil((results - 0.5) / factor) - 2  # rounding moves a step by at most 1 from the quotient
            round_away = OPERATIONS["round_away"].evaluate
            return np.asarray(lower_bound + 1 + sum(round_away((lower_bound + n) * factor) < results for n in (1, 2)))

        return _Steps(np.zeros(len(first_results)), np.zeros(len(first_results)), compute_steps)


class _Constraints:
    """What the float form must satisfy on one interval of accumulators. Arrays have a column for each channel."""

    def __init__(
        self, scale: _FixedPointScale | _DoubleScale, macro: Requantize, ends: Array, results: Array, origin: Array
    ) -> None:
        """`ends` has the first and the last accumulator, and `results` has the result of each."""
        is_empty = ends[0] > ends[1]
        self._last_indices = np.where(is_empty, 0.0, results[1] - results[0]) - 1
        self._has_steps, self._results, self._ends = self._last_indices >= 0, results, ends + origin
        self._is_end_constrained = np.stack([results[0] > macro.low, results[1] < macro.high]) & ~is_empty
        start, self._stride, self._compute_remainders = scale.find_steps(results[0] + 1 - macro.zero_point)
        self._start = start + origin
        indices = self._last_indices * np.arange(2)[:, None]
        outer_steps = (
            self._start + indices * self._stride + self._compute_remainders(np.arange(len(start)), indices.T).T
        )
        magnitudes = np.abs([outer_steps * self._has_steps, self._ends * self._is_end_constrained])
        self.is_exact_in_float32 = magnitudes.max() < _MAX_EXACT_INTEGER

    def find_offsets(self, channels: Array, factor: Array, ideal: Array) -> tuple[Array, Array]:
        """Return a float32 offset near `ideal`, and its slack, which is not positive if it violates a constraint."""
        (first, last), (first_result, last_result) = self._ends[:, channels], self._results[:, channels]
        constrains_first, constrains_last = self._is_end_constrained[:, channels]
        has_steps = self._has_steps[channels]
        min_gap, max_gap = first_result + 1 + factor * (self._measure_gaps(channels, factor) - self._start[channels])
        low = np.maximum(
            np.where(has_steps, max_gap, -np.inf), np.where(constrains_first, first_result - factor * first, -np.inf)
        )
        high = np.minimum(
            np.where(has_steps, min_gap + factor, np.inf),
            np.where(constrains_last, last_result + 1 - factor * last, np.inf),
        )
        offset = ((np.maximum(low, ideal - 0.5) + np.minimum(high, ideal + 0.5)) / 2).astype(FLOAT32).astype(FLOAT64)
        return offset, np.minimum(offset - low, high - offset)

    def _measure_gaps(self, channels: Array, factor: Array) -> Array:
        """Return the minimum and the maximum of `i / factor - (step(i) - start)` over each channel's steps."""
        extremes, slopes = np.empty((2, len(channels))), 1 / factor - self._stride[channels]
        last_indices = self._last_indices[channels]
        indices = np.arange(max(last_indices.max(), 0) + 1)
        is_uniform, block_size = last_indices.min() == indices[-1], _BLOCK_ELEMENTS // len(indices)
        for start in range(0, len(channels), block_size):
            block = slice(start, start + block_size)
            block_indices = indices if is_uniform else np.minimum(indices, last_indices[block, None])
            gaps = block_indices * slopes[block, None]
            gaps -= self._compute_remainders(channels[block], block_indices)
            extremes[:, block] = gaps.min(1), gaps.max(1)
        return extremes


def fit_floor_fma(macro: Requantize, parameters: Sequence[Array], minimum: Array, maximum: Array) -> FloorFmaFit | None:
    """Take the constant operands of `macro`, and the accumulator's bounds. All broadcast to one value per channel."""
    if all(x.size == 1 for x in parameters):  # one set of constants serves a layer that has one scale
        minimum, maximum = minimum.min(), maximum.max()
    arrays = np.broadcast_arrays(minimum, maximum, *parameters)
    minimum, maximum, *parameters = (x.ravel() for x in arrays)
    if not 0 < macro.high - macro.low < 256 or len(minimum) > _MAX_CHANNELS or abs(macro.zero_point) >= 2**15:
        return None
    is_double = isinstance(macro, RequantizeInDouble)
    scale = _DoubleScale(parameters[0]) if is_double else _FixedPointScale(parameters[0], parameters[1], macro.rounding)
    factor = scale.factor
    if not (factor > 2.0**-100).all() or (maximum - minimum >= 2**31 - _MAX_EXACT_INTEGER).any():
        return None
    if ((np.maximum(-minimum, maximum) + 1) * np.maximum(2 * factor, 1) >= 2**31 - 2**16).any():
        return None  # the definition itself may overflow
    root = np.rint(-(macro.zero_point + 0.5) / factor)  # the accumulator whose result is 0
    nearest = root.clip(minimum, maximum)  # for a channel that never comes near it, such as one without weights
    origin = -np.where(np.abs(root - nearest) < _MAX_EXACT_INTEGER / 4, root, nearest)
    ideal = (macro.zero_point + 0.5 - origin * factor).clip(min(macro.low, 0) - 2, max(macro.high, 0) + 2)

    intervals = np.array([(minimum, maximum)], FLOAT64)
    if scale.depends_on_sign and macro.low < macro.zero_point < macro.high:
        intervals = np.array([(np.maximum(minimum, 0), maximum), (minimum, np.minimum(maximum, -1))], FLOAT64)
    results = _evaluate(macro, intervals.astype(INT32), parameters)
    constraints = [_Constraints(scale, macro, *interval, origin) for interval in zip(intervals, results, strict=True)]
    if not all(x.is_exact_in_float32 for x in constraints):
        return None
    if (fit := _fit_one_factor(factor, ideal, constraints) or _fit_two_factors(factor, ideal, constraints)) is None:
        return None
    shape = arrays[0].shape
    factors, offsets = ([x.astype(FLOAT32).reshape(shape) for x in columns] for columns in fit)
    return FloorFmaFit(origin.astype(INT32).reshape(shape), factors, offsets[0], offsets[1] if offsets[1:] else None)


def _evaluate(macro: Requantize, accumulators: Array, parameters: Sequence[Array]) -> Array:
    """Apply the zero point and the clamp separately, so that all layers share one cached definition."""
    scaling = dataclasses.replace(macro, dtype=INT32, zero_point=0, low=-(2**30), high=2**30)
    operands = [accumulators, *parameters]
    scaled = get_macro_definition(scaling, *[x.dtype for x in operands]).evaluate(operands)
    return np.asarray((scaled.astype(INT64) + macro.zero_point).clip(macro.low, macro.high))


def _fit_one_factor(
    exact: Array, ideal: Array, constraints: Sequence[_Constraints]
) -> tuple[list[Array], list[Array]] | None:
    """A product of two float32 is exact in float64, and an FMA that rounds down never changes the floor."""
    nearest = exact.astype(FLOAT32)
    factor, offsets = np.empty(exact.shape), np.empty((len(constraints), *exact.shape))
    channels = np.arange(len(exact))
    for ulps in (0, 1, -1, 2, -2):
        factor[channels] = (nearest[channels].view(INT32) + ulps).view(FLOAT32)
        solutions = np.array([x.find_offsets(channels, factor[channels], ideal[channels]) for x in constraints])
        offsets[:, channels] = solutions[:, 0]
        channels = channels[~(solutions[:, 1] > _MIN_SLACK).all(0)]
        if not len(channels):
            return [factor], list(offsets)
    return None


def _fit_two_factors(
    exact: Array, ideal: Array, constraints: Sequence[_Constraints]
) -> tuple[list[Array], list[Array]] | None:
    high = exact.astype(FLOAT32).astype(FLOAT64)
    exact = high + (exact - high).astype(FLOAT32)
    solutions = [x.find_offsets(np.arange(len(exact)), exact, ideal) for x in constraints]
    # The inner FMA rounds the offset, plus a small product, to float32.
    if all((slack > (np.abs(offset) + exact + 2.0**-14) * 2.0**-23 + _MIN_SLACK).all() for offset, slack in solutions):
        return [high, exact - high], [offset for offset, _ in solutions]
    return None
