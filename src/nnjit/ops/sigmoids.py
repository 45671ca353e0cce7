"""The logistic function and tanh."""

import math
from functools import cache

import numpy as np

from nnjit import prims
from nnjit.ir import INT16, INT32, Array, DType, Value, get_value_range
from nnjit.ops import fixed_point, lookup_tables
from nnjit.ops.arithmetic import get_scale_exponent
from nnjit.ops.quantization import QuantizedType, Tensor, quantize_multiplier, saturate
from nnjit.prims import X

_KNOTS_PER_UNIT = 24
_LAST_KNOT = 255
_INTEGER_BITS = 4


def logistic(x: Tensor, output: QuantizedType) -> Value:
    """Compute the logistic function. An int16 result has scale 2**-15."""
    if x.dtype == INT16:
        return _logistic_int16(_rescale_to_table_units(x, exact_exponents=(-12,)))
    return lookup_tables.apply_function(prims.logistic if x.dtype.kind == "f" else _logistic_by_definition, x, output)


def tanh(x: Tensor, output: QuantizedType) -> Value:
    """Compute tanh. An int16 result has scale 2**-15."""
    if x.dtype == INT16:
        return _tanh_int16(_rescale_to_table_units(x, exact_exponents=(-12, -11)))
    return lookup_tables.apply_function(prims.tanh, x, output)


def _logistic_by_definition(x: Value) -> Value:
    """Compute 1 / (1 + exp(-x)) literally, since the table entries depend on the rounding of each operation."""
    return 1 / (1 + prims.exp(-x))


def _rescale_to_table_units(x: Tensor, exact_exponents: tuple[int, ...]) -> Value:
    """Return `x` in 1/512 of the knot spacing. A scale near 2**e, for e in `exact_exponents`, is treated as 2**e."""
    exponent = get_scale_exponent(x.quantized_type)
    scale = 2.0**exponent if exponent is not None and exponent in exact_exponents else x.scale
    # A larger factor could overflow, and would map every input but 0 past the last knot.
    factor, shift = min(scale * _KNOTS_PER_UNIT * 512, 2**17), 0
    while factor <= 32767 / 2 and shift <= 30:
        factor, shift = factor * 2, shift + 1
    limit = (2**31 - 1) // max(int(factor), 1)
    centered = x.subtract_zero_point() if limit > 2**16 else prims.clamp(x.subtract_zero_point(), -limit, limit)
    return (centered * int(factor) + (1 << shift >> 1)) >> shift


@cache
def _build_logistic_table() -> Array:
    """Return linear segments of 65536 * logistic(x) for x >= 0, each packed as start << 10 | delta."""
    exact = 65536 / (1 + np.exp(-np.arange(-1, _LAST_KNOT + 2) / _KNOTS_PER_UNIT))
    # A chord is below a concave function. Raising each knot by half the gap halves the maximum error.
    knots = np.rint(exact[1:-1] - np.diff(exact, 2) / 16).astype(INT32)
    knots[-1] = 65535
    return np.asarray(knots[:-1] << 10 | np.diff(knots))


def _lookup_positive_logistic(magnitude: X, bits: int, saturated_value: int) -> X:
    """Return 2**(16 + bits) * logistic(magnitude), where the low `bits` bits interpolate between knots."""
    index = magnitude >> bits
    segment = prims.lookup(_build_logistic_table(), index)
    interpolated = (segment >> 10 << bits) + (segment & 1023) * (magnitude & ((1 << bits) - 1))
    return prims.select(index < _LAST_KNOT, interpolated, saturated_value << bits)


@prims.fused
def _logistic_int16(x: X) -> X:
    upper = _lookup_positive_logistic(prims.absolute(x), 9, saturated_value=65534)
    return ((prims.select(x < 0, 2**25 - 1 - upper, upper) + 2**9) >> 10).cast(INT16)


@prims.fused
def _tanh_int16(x: X) -> X:
    # tanh(x) = 2 * logistic(2 * x) - 1
    upper = _lookup_positive_logistic(prims.absolute(x), 8, saturated_value=65535) - 2**23
    return ((prims.select(x < 0, ~upper, upper) + 2**7) >> 8).cast(INT16)


def logistic_in_fixed_point(x: Tensor) -> Value:
    """Compute the logistic function from 8 bits to 8 bits, with an output range of [0, 1)."""
    return _fixed_point_sigmoid(x.subtract_zero_point(), x.scale, x.dtype, is_tanh=False)


def tanh_in_fixed_point(x: Tensor) -> Value:
    """Compute tanh from 8 bits to 8 bits, with an output range of [-1, 1)."""
    return _fixed_point_sigmoid(x.subtract_zero_point(), x.scale, x.dtype, is_tanh=True)


@prims.fused
def _fixed_point_sigmoid(x: X, scale: float, dtype: DType, is_tanh: bool) -> X:
    fraction_bits = 31 - _INTEGER_BITS
    # From a scale of 4 on, every input but 0 saturates.
    multiplier, shift = quantize_multiplier(math.ldexp(min(scale, 4), fraction_bits))
    radius = (2**_INTEGER_BITS - 1) << fraction_bits >> max(shift, 0)
    argument = prims.rescale(x, multiplier, shift)
    if is_tanh:
        level = prims.rounding_shift(fixed_point.tanh(argument, _INTEGER_BITS), 24) + 128
    else:
        level = prims.rounding_shift(fixed_point.logistic(argument, _INTEGER_BITS), 23)
    level = prims.select(x <= -radius, 0, prims.select(x >= radius, 255, level))
    return saturate(level + int(get_value_range(dtype)[0]), dtype)
