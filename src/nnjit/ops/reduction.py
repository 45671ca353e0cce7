"""Reductions along axes. The reduced axes are kept, with size 1, unless noted."""

import math
from collections.abc import Iterable

from nnjit import prims
from nnjit.ir import BOOL, FLOAT64, INT32, INT64, Value, constant, get_value_range
from nnjit.ir.symbolic import get_upper_bound, is_static, max_dim, min_dim
from nnjit.ops import fixed_point
from nnjit.ops.conversion import cast_to_compute_type, dequantize, has_quantized_arithmetic, quantize
from nnjit.ops.quantization import QuantizedType, Tensor, quantize_multiplier, saturate
from nnjit.prims import Requantize, Rounding, X
from nnjit.prims.reductions import Combine
from nnjit.prims.views import is_empty
from nnjit.support.errors import InvalidModelError

Axes = tuple[int, ...]


def resolve_axes(axes: Iterable[int], rank: int) -> Axes:
    """Return `axes` normalised, sorted and without duplicates. A scalar has no axes, whatever `axes` lists."""
    return tuple(sorted({prims.normalize_axis(axis, rank) for axis in axes})) if rank else ()


def drop_axes(x: Value, axes: Axes) -> Value:
    return prims.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


def has_short_rows(x: Value, axis: int) -> bool:
    """Return whether `axis` is the last axis, and short enough that moving it to the front vectorises better."""
    return x.rank > 1 and prims.normalize_axis(axis, x.rank) == x.rank - 1 and get_upper_bound(x.shape[-1]) <= 3


def _count_reduced_elements(x: Value, axes: Axes) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def reduce_unquantized(x: Value, combine: Combine, axes: Axes) -> Value:
    """Reduce the stored values. Integers wrap, and bool saturates."""
    if x.dtype == BOOL:
        return prims.reduce(x, "max" if combine in ("max", "add") else "min", axes)
    return prims.reduce(cast_to_compute_type(x), combine, axes).cast(x.dtype)


def reduce_sum(x: Tensor, axes: Axes, output: QuantizedType) -> Value:
    return (
        _sum_and_requantize(x, axes, output, 1)
        if has_quantized_arithmetic(x)
        else reduce_unquantized(x.value, "add", axes)
    )


def reduce_mean(x: Tensor, axes: Axes, output: QuantizedType) -> Value:
    return (
        _sum_and_requantize(x, axes, output, _count_reduced_elements(x.value, axes))
        if has_quantized_arithmetic(x)
        else reduce_mean_unquantized(x.value, axes)
    )


def reduce_mean_unquantized(x: Value, axes: Axes) -> Value:
    """Average the stored values. Integers round towards zero."""
    if x.dtype.kind == "f":
        return reduce_mean_float(cast_to_compute_type(x), axes).cast(x.dtype)
    return (_sum_integers(x, axes) / _count_reduced_elements(x, axes)).cast(x.dtype)


def reduce_mean_float(x: Value, axes: Axes) -> Value:
    return prims.reduce(x, "add", axes) / _count_reduced_elements(x, axes)


def _sum_integers(x: Value, axes: Axes) -> Value:
    """Sum in int32 if that cannot overflow, even after subtracting a zero point, and otherwise in int64."""
    max_sum = _count_reduced_elements(x, axes) << (8 * x.dtype.itemsize)
    # 8-bit sums overflow only from 2**23 elements on. So that is a guard, which keeps the faster kernel.
    fits_int32 = (max_sum if x.dtype.itemsize == 1 else get_upper_bound(max_sum)) < 2**31
    return prims.reduce(x if fits_int32 else x.cast(INT64), "add", axes)


def _sum_and_requantize(x: Tensor, axes: Axes, output: QuantizedType, divisor: int) -> Value:
    factor, divisor, count = x.scale / output.scale, max_dim(divisor, 1), _count_reduced_elements(x.value, axes)
    centered = _sum_integers(x.value, axes) - x.zero_point * count
    real_steps: Value = centered.cast(FLOAT64) * (factor / prims.as_operand(divisor, FLOAT64))
    in_double = (prims.round_away(real_steps) + output.zero_point).cast(output.dtype)
    multiplier, shift = _divide_multiplier(factor, constant(divisor, INT64))
    limit: Value = 2**31 >> prims.maximum(shift, 0).cast(INT64)
    requantize = Requantize(output.dtype, output.zero_point, *get_value_range(output.dtype), Rounding.DOUBLE)
    if is_static(count):
        if shift.read() > 30:
            return in_double
        if count << (8 * x.dtype.itemsize + 1) <= limit.read():
            return prims.requantize(centered.cast(INT32), int(multiplier.read()), int(shift.read()), requantize)
    in_fixed_point = prims.requantize(centered.cast(INT32), multiplier, prims.minimum(shift, 30), requantize)
    # Fixed point would wrap on a sum that does not fit in int32 after the left shift.
    return prims.select((abs(centered).cast(INT64) < limit) & (shift <= 30), in_fixed_point, in_double)


def _divide_multiplier(factor: float, divisor: Value) -> tuple[Value, Value]:
    """Return the int32 multiplier and shift of `factor / divisor`.

    The divisor's power of two goes into the shift, and the rest into the multiplier, rounding down.
    """
    multiplier, shift = quantize_multiplier(factor)
    bits = prims.minimum(63 - prims.leading_zeros(divisor), min(31 + shift, 32))
    return ((multiplier << bits) / divisor).cast(INT32), (shift - bits).cast(INT32)


def reduce_product(x: Tensor, axes: Axes, output: QuantizedType) -> Value:
    if not has_quantized_arithmetic(x):
        return reduce_unquantized(x.value, "mul", axes)
    count = int(_count_reduced_elements(x.value, axes))
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    if not count or is_empty(x.value):
        low, high = get_value_range(x.dtype)
        return prims.full(shape, max(low, min(round(1 / output.scale) + output.zero_point, high)), x.dtype)
    # Each partial product is rescaled by the same root of the total factor, so the order matters.
    multiplier, shift = quantize_multiplier(x.scale / output.scale ** (1 / count))
    if shift > 14:  # The factor does not fit the fixed-point form.
        return quantize(prims.reduce(dequantize(x), "mul", axes), output)
    factor = fixed_point.round_multiplier_to_int16(multiplier), 15 - shift

    def step(carried: list[Value], elements: list[Value]) -> tuple[list[Value], list[Value]]:
        return [_rescale_int64(carried[0].cast(INT64) * elements[0].cast(INT64), *factor)], []

    kept_axes = [axis for axis in range(x.rank) if axis not in axes]
    factors = prims.reshape(prims.transpose(x.subtract_zero_point(), [*axes, *kept_axes]), (count, -1))
    first = prims.reshape(prims.slice_axis(factors, 0, 0, 1), (-1,))
    (partial,), _ = prims.loop(step, [first], [prims.slice_axis(factors, 0, 1, None)])
    result = _rescale_int64(partial.cast(INT64), *factor).cast(INT64) + output.zero_point
    return prims.reshape(saturate(result, output.dtype), shape)


@prims.fused
def _rescale_int64(x: X, multiplier: int, right_shift: int) -> X:
    return saturate((x * multiplier + (1 << (right_shift - 1))) >> right_shift, INT32)


def arg_reduce(x: Value, combine: Combine, axis: int) -> Value:
    """Return the int32 index of the first maximum or minimum along `axis`, which is removed. NaN is ignored."""
    axis = prims.normalize_axis(axis, x.rank)
    if not x.shape[axis] and x.shape.count(0) == 1:
        raise InvalidModelError(f"axis {axis} of shape {list(x.shape)} has no elements")
    if has_short_rows(x, axis):
        x, axis = prims.move_axis(x, axis, 0), 0
    length = x.shape[axis]
    candidates = values = cast_to_compute_type(x)
    if values.dtype.kind == "f":
        candidates = prims.select(values.equal(values), values, -math.inf if combine == "max" else math.inf)
    positions = prims.reshape(prims.iota(length), (length, *[1] * (x.rank - axis - 1)))
    matches = prims.select(values.equal(prims.reduce(candidates, combine, axis)), positions, length)
    first = prims.reduce(matches, "min", axis, keep_axes=False)
    return prims.select(first < length, first, 0)


def cumulative_sum(x: Value, axis: int, exclusive: bool, reverse: bool) -> Value:
    axis, step = prims.normalize_axis(axis, x.rank), -1 if reverse else 1
    terms = prims.slice_axis(x, axis, None, None, step)
    if exclusive:
        shift = min_dim(x.shape[axis], 1)
        widths = [(shift if other == axis else 0, 0) for other in range(x.rank)]
        terms = prims.pad(prims.slice_in_bounds(terms, axis, 0, x.shape[axis] - shift), widths)
    return prims.slice_axis(prims.cumulative_sum(terms, axis), axis, None, None, step)
