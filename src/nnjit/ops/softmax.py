"""Softmax and log-softmax."""

import math
from functools import lru_cache

import numpy as np

from nnjit import prims
from nnjit.ir import FLOAT16, FLOAT32, FLOAT64, INT16, INT32, INT64, Array, DType, Value, constant, get_value_range
from nnjit.ir.symbolic import get_upper_bound
from nnjit.ops import fixed_point, lookup_tables
from nnjit.ops.conversion import cast_to_compute_type
from nnjit.ops.quantization import Tensor, multiply_by_factor, quantize_multiplier, saturate
from nnjit.ops.reduction import has_short_rows
from nnjit.prims import X
from nnjit.support.errors import InvalidModelError

# The integer bit counts of the fixed-point values in the 8-bit implementations.
_EXPONENT_BITS = 5
_SUM_BITS = 12
_FRACTION_BITS = 31 - _EXPONENT_BITS
_MIN_LOGARITHM = -16 << _FRACTION_BITS

_INT16_RANGE = 2**16 - 1


def softmax(x: Tensor, axis: int, beta: float, dtype: DType) -> Value:
    """Compute softmax.

    A quantised result covers [0, 1), with all of `dtype` for an 8-bit input and with its positive half for int16.
    """
    if has_short_rows(x.value, axis):
        columns = Tensor(prims.move_axis(x.value, axis, 0), x.quantization)
        return prims.move_axis(softmax(columns, 0, beta, dtype), 0, axis)
    if x.dtype in (FLOAT16, FLOAT32) and beta == 1 and prims.normalize_axis(axis, x.rank) == x.rank - 1:
        return prims.softmax(x.value.cast(FLOAT32)).cast(dtype)
    if x.dtype.kind == "f":
        exponentials = prims.exp(_subtract_maximum(cast_to_compute_type(x.value), axis, beta))
        return (exponentials * (1 / prims.reduce(exponentials, "add", axis))).cast(dtype)
    if not beta >= 0:
        raise InvalidModelError(f"beta must not be negative for a quantised input, but is {beta}")
    if x.dtype == INT16:
        return _softmax_int16(x, axis, beta)
    exponentials = prims.lookup(_build_exp_tables(x.scale * beta)[1], _subtract_from_maximum(x.value, axis))
    total, dropped_bits = _sum_in_int32(prims.rounding_shift(exponentials, _SUM_BITS), axis, 31 - _SUM_BITS)
    right_shift = dropped_bits - prims.leading_zeros(total) + (_SUM_BITS + 31 - 8 * dtype.itemsize)
    inverse = prims.select(right_shift > 31, 0, fixed_point.reciprocal(total))
    return _normalize_probability(exponentials, inverse, prims.minimum(right_shift, 31), dtype)


@prims.fused
def _normalize_probability(exponential: X, inverse: X, right_shift: X, dtype: DType) -> X:
    # The product is not negative, so two shifts round it without overflow.
    level = ((prims.high_product(exponential, inverse) >> (right_shift - 1)) + 1) >> 1
    return saturate(level + int(get_value_range(dtype)[0]), dtype)


def log_softmax(x: Tensor, axis: int, beta: float) -> Value:
    """Compute log-softmax. An 8-bit result covers (-16, 0]."""
    if x.dtype.kind == "f":
        exponents = _subtract_maximum(cast_to_compute_type(x.value), axis, beta)
        return (exponents - prims.log(prims.reduce(prims.exp(exponents), "add", axis))).cast(x.dtype)
    distance = _subtract_from_maximum(x.value, axis)
    exponents, exponentials = (prims.lookup(table, distance) for table in _build_exp_tables(x.scale * beta))
    total, dropped_bits = _sum_in_int32(prims.rounding_shift(exponentials, _SUM_BITS), axis, 31 - _SUM_BITS)
    logarithm = fixed_point.log(total, _SUM_BITS, _EXPONENT_BITS) + dropped_bits * round(
        math.ldexp(math.log(2), _FRACTION_BITS)
    )
    result = exponents - prims.minimum(logarithm, -_MIN_LOGARITHM)
    return saturate(prims.rounding_shift(result, _FRACTION_BITS - 4) + int(get_value_range(x.dtype)[1]), x.dtype)


def _subtract_maximum(x: Value, axis: int, beta: float) -> Value:
    difference = x - prims.reduce(x, "max", axis)
    return difference if beta == 1 else difference * beta


def _subtract_from_maximum(x: Value, axis: int) -> Value:
    return prims.reduce(x, "max", axis).cast(INT32) - x.cast(INT32)


@lru_cache(maxsize=256)
def _build_exp_tables(input_scale: float) -> tuple[Array, Array]:
    """Return the clamped exponent and its exp, for each distance from the row maximum."""
    # With an input scale of 16 or more, only the maximum has a non-zero exponential.
    multiplier, shift = quantize_multiplier(min(input_scale * 2**_FRACTION_BITS, 2**30 - 1))
    max_distance = (2**_EXPONENT_BITS - 1) << _FRACTION_BITS >> max(shift, 0)
    distance = constant(np.arange(256), INT32)
    exponents = prims.rescale(-distance, multiplier, shift)
    return (
        prims.select(distance > max_distance, _MIN_LOGARITHM, prims.maximum(exponents, _MIN_LOGARITHM)).read(),
        prims.select(distance > max_distance, 0, fixed_point.exp_of_negative(exponents, _EXPONENT_BITS)).read(),
    )


def _sum_in_int32(exponentials: Value, axis: int, bits: int) -> tuple[Value, Value]:
    """Sum values of up to 2**`bits`. Return the int32 sum, and the number of low bits dropped to make it fit."""
    if get_upper_bound(exponentials.shape[prims.normalize_axis(axis, exponentials.rank)] << bits) < 2**31:
        return prims.reduce(exponentials, "add", axis), constant(0, INT32)
    total = prims.reduce(exponentials.cast(INT64), "add", axis)
    dropped_bits = prims.maximum(33 - prims.leading_zeros(total), 0)
    return (total >> dropped_bits).cast(INT32), dropped_bits.cast(INT32)


def _softmax_int16(x: Tensor, axis: int, beta: float) -> Value:
    low, high = get_value_range(INT16)
    # Both tables cover all of int16: exp on [-10, 0], and 1 / (1 + x) on [0, 1].
    exp_table = lookup_tables.build_interpolation_table(prims.exp, 10 / _INT16_RANGE, high, 2 / _INT16_RANGE, FLOAT64)
    reciprocal_table = lookup_tables.build_interpolation_table(
        _invert_one_plus, 1 / _INT16_RANGE, low, 2 / _INT16_RANGE, FLOAT64
    )

    # The two clamps keep the product within int32, and only affect values below the table's range.
    factor = min(x.scale * beta / (10 / _INT16_RANGE), 2**16)
    distance = _subtract_from_maximum(x.value, axis)
    if factor > 2**13:
        distance = prims.minimum(distance, 8)
    exponentials = lookup_tables.interpolate(
        exp_table, prims.maximum(multiply_by_factor(-distance, factor) + high, low)
    )

    total, dropped_bits = _sum_in_int32(exponentials, axis, 15)
    headroom = prims.leading_zeros(total) - 1
    mantissa = ((total << headroom >> 13) + 1) >> 1
    reciprocal = lookup_tables.interpolate(reciprocal_table, prims.clamp(mantissa - 2**16 + low, low, high))
    right_shift = prims.minimum(30 - headroom + dropped_bits, 31)
    probabilities = (exponentials.cast(INT32) * reciprocal.cast(INT32) + (1 << (right_shift - 1))) >> right_shift
    return prims.clamp(probabilities, 0, high).cast(INT16)


def _invert_one_plus(x: Value) -> Value:
    return 1 / (1 + x)
