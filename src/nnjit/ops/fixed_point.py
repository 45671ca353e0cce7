"""Elementary functions in fixed point, bit-exact with gemmlowp, which both formats' reference kernels use.

A value is a raw int16 or int32. "Qn" means n integer bits, not counting the sign bit.
"""

import math

from nnjit import prims
from nnjit.ir import INT16, INT32, UINT16, UINT32, DType, Number, get_value_range
from nnjit.prims import X, high_product, rounding_shift


def _count_fraction_bits(dtype: DType, integer_bits: int = 0) -> int:
    return 8 * dtype.itemsize - 1 - integer_bits


def _to_fixed_point(real: float, dtype: DType, integer_bits: int = 0) -> int:
    """Convert a real constant. In Q0, 1 saturates to the maximum value."""
    return min(round(real * 2 ** _count_fraction_bits(dtype, integer_bits)), int(get_value_range(dtype)[1]))


def round_multiplier_to_int16(multiplier: int) -> int:
    """Round an int32 multiplier to its upper 16 bits."""
    return min((multiplier + 2**15) >> 16, 2**15 - 1)


@prims.fused
def multiply(a: X, b: X | Number) -> X:
    """Multiply Qm by Qn into Q(m + n), rounding half up."""
    if a.dtype == INT32:
        return high_product(a, b)
    product = a.cast(INT32) * (b.cast(INT32) if isinstance(b, type(a)) else b)
    return prims.minimum((product + 2**14) >> 15, 2**15 - 1).cast(INT16)


@prims.fused
def saturating_shift(x: X, count: int) -> X:
    """Return x * 2**count, saturated for a positive `count` and rounded for a negative one."""
    if count <= 0:
        return rounding_shift(x, -count) if count else x
    low, high = get_value_range(x.dtype)
    limit = high >> count
    return prims.select(x > limit, high, prims.select(x < -limit, low, x << count))


def _average(a: X, b: int) -> X:
    """Average two values whose sum is not negative, rounding half up."""
    return ((a.bitcast(UINT16 if a.dtype == INT16 else UINT32) + (b + 1)) >> 1).bitcast(a.dtype)


def _exp_near_zero(x: X) -> X:
    """Compute exp on [-1/4, 0), from Q0 to Q0, by the Taylor series of degree 4 around -1/8."""
    center = _to_fixed_point(math.exp(-1 / 8), x.dtype)
    offset = x + _to_fixed_point(1 / 8, x.dtype)
    square = multiply(offset, offset)
    higher = rounding_shift(multiply(square, square), 2) + multiply(square, offset)
    series = offset + rounding_shift(multiply(higher, _to_fixed_point(1 / 3, x.dtype)) + square, 1)
    return prims.minimum(multiply(series, center), _to_fixed_point(1, x.dtype) - center) + center


@prims.fused
def exp_of_negative(x: X, integer_bits: int) -> X:
    """Compute exp(x) in Q0, for x <= 0."""
    fraction_bits = _count_fraction_bits(x.dtype, integer_bits)
    quarter = 1 << (fraction_bits - 2)
    fraction = (x & (quarter - 1)) - quarter
    result = _exp_near_zero(saturating_shift(fraction, integer_bits))
    # The remainder is a multiple of 1/4, and each of its bits contributes a constant factor.
    quarters = fraction - x
    for bit in range(-2, min(integer_bits, 5)):
        factor = _to_fixed_point(math.exp(-(2.0**bit)), x.dtype)
        result = prims.select((quarters & (1 << (fraction_bits + bit))).equal(0), result, multiply(result, factor))
    if integer_bits > 5:
        result = prims.select(x < -(32 << fraction_bits), 0, result)
    return prims.select(x.equal(0), _to_fixed_point(1, x.dtype), result)


def _invert_half_of_one_plus(x: X) -> X:
    """Compute 2 / (1 + x) in Q2, for Q0 `x` in [0, 1], by three Newton-Raphson iterations."""
    divisor = _average(x, _to_fixed_point(1, x.dtype))
    estimate = multiply(divisor, _to_fixed_point(-32 / 17, x.dtype, 2)) + _to_fixed_point(48 / 17, x.dtype, 2)
    for _ in range(3):
        error = _to_fixed_point(1, x.dtype, 2) - multiply(divisor, estimate)
        estimate = estimate + saturating_shift(multiply(estimate, error), 2)
    return estimate


def _invert_one_plus(x: X) -> X:
    return saturating_shift(_invert_half_of_one_plus(x), 1)


@prims.fused
def logistic(x: X, integer_bits: int) -> X:
    """Compute the logistic function in Q0, in the dtype of `x`."""
    upper = _invert_one_plus(exp_of_negative(-prims.absolute(x), integer_bits))
    result = prims.select(x > 0, upper, _to_fixed_point(1, x.dtype) - upper)
    return prims.select(x.equal(0), _to_fixed_point(1 / 2, x.dtype), result)


@prims.fused
def tanh(x: X, integer_bits: int) -> X:
    """Compute tanh in Q0, in the dtype of `x`."""
    doubled_logistic = _invert_half_of_one_plus(exp_of_negative(-prims.absolute(x), integer_bits + 1))
    upper = saturating_shift(doubled_logistic - _to_fixed_point(1, x.dtype, 2), 2)
    result = prims.select(x < 0, -upper, upper)
    return prims.select(x.equal(0), 0, result)


@prims.fused
def reciprocal(x: X) -> X:
    """Return the Q0 value r such that 1 / x = r * 2**(leading_zeros(x) - 31), for a positive int32 `x`."""
    fraction = (x.bitcast(UINT32) << prims.leading_zeros(x).bitcast(UINT32)) - 2**31
    return _invert_one_plus(fraction.bitcast(INT32))


def inverse_sqrt(x: X) -> tuple[X, X]:
    """Return 1 / sqrt(x) as a multiplier and a shift for `prims.rescale`. An int32 below 1 is treated as 1."""
    return _inverse_sqrt_multiplier(x), _inverse_sqrt_shift(x)


def _count_headroom_bit_pairs(x: X) -> X:
    """Return n such that x * 4**n is in [2**27, 2**29)."""
    return ((prims.leading_zeros(x) - 1) >> 1) - 1


@prims.fused
def _inverse_sqrt_shift(x: X) -> X:
    return prims.select(x <= 1, 0, prims.minimum(_count_headroom_bit_pairs(x) - 11, 0))


@prims.fused
def _inverse_sqrt_multiplier(x: X) -> X:
    pairs = _count_headroom_bit_pairs(x)
    normalized = prims.select(pairs < 0, x >> 2, x << (2 * pairs))
    half = rounding_shift(normalized >> 1, 1)
    # Five Newton-Raphson iterations in Q3. The first starts from 1, which simplifies it.
    one, three_halves = _to_fixed_point(1, INT32, 3), _to_fixed_point(1.5, INT32, 3)
    estimate = saturating_shift((three_halves >> 3) - multiply(half, one), 3)
    for _ in range(4):
        cube = saturating_shift(multiply(multiply(estimate, estimate), estimate), 6)
        estimate = saturating_shift(multiply(estimate, three_halves) - multiply(half, cube), 3)
    multiplier = multiply(estimate, _to_fixed_point(math.sqrt(1 / 2), INT32)) << prims.maximum(pairs - 11, 0)
    return prims.select(x <= 1, _to_fixed_point(1, INT32), multiplier)


@prims.fused
def log(x: X, integer_bits: int, result_bits: int) -> X:
    """Compute the logarithm of a fixed-point int32 of at least 1. The result has `result_bits` integer bits."""
    sum_bits = result_bits + 1
    mantissa, exponent = _split_at_half_octave(x, integer_bits, sum_bits)
    # A rational approximation of the logarithm around the middle of the mantissa's range.
    root = 2 ** (1 / 4)
    middle = _to_fixed_point(1 / root, INT32)
    mean, offset = _average(mantissa, middle), (mantissa - middle) * 2
    square = multiply(offset, offset)
    numerator = multiply(offset, mantissa) + multiply(multiply(offset, square), _to_fixed_point(11 / 240 * root, INT32))
    slope = multiply(square, _to_fixed_point(root / 20, INT32)) + offset + _to_fixed_point(2 / root - root, INT32)
    denominator = multiply(mean, slope) + multiply(offset, _to_fixed_point(root / 4, INT32))
    quotient = multiply(rounding_shift(numerator, sum_bits), _invert_one_plus(denominator))
    return saturating_shift(multiply(exponent, _to_fixed_point(math.log(2), INT32)) + quotient, 1)


def _split_at_half_octave(x: X, integer_bits: int, exponent_bits: int) -> tuple[X, X]:
    """Return a Q0 mantissa m in [sqrt(1/2), 1) and an exponent e such that x = m * 2**(e + 1/4)."""
    fraction_bits, sqrt_half = 31 - exponent_bits, _to_fixed_point(math.sqrt(1 / 2), INT32)
    quarter = 1 << (fraction_bits - 2)
    headroom = prims.leading_zeros(x) - 1
    reduced_headroom = prims.leading_zeros(multiply(x, sqrt_half)) - 1
    doubled = saturating_shift(multiply(x << headroom, sqrt_half), 1)
    mantissa = prims.minimum(
        doubled, prims.select(reduced_headroom > headroom, _to_fixed_point(1, INT32), x << headroom)
    )
    exponent = prims.maximum(
        ((integer_bits - 1 - headroom) << fraction_bits) + quarter,
        ((integer_bits - reduced_headroom) << fraction_bits) - quarter,
    )
    return mantissa, exponent
