"""Transcendental functions in branch-free arithmetic, since generated code has no C library.

Results are within a few units in the last place, with or without a fused multiply-add, and follow C on zeros,
denormals, infinities and NaN. The exception is float64 `pow`, whose error grows with the result's exponent.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from nnjit.compiler.llvm.isa.series import (
    FRACTION_BITS,
    compute_fixed_point_log2,
    compute_fixed_point_pi,
    economize,
    fma,
    horner,
)
from nnjit.ir import FLOAT32, FLOAT64, INT32, INT64, UINT32, Array, DType, Expr, Macro, literal
from nnjit.prims import clamp, lookup, maximum, minimum, round_even, select, sqrt, trunc
from nnjit.prims.lowered import ScaleByPower


class _Format(NamedTuple):
    integer: DType
    mantissa_bits: int
    bias: int


_FORMATS = {FLOAT32: _Format(INT32, 23, 127), FLOAT64: _Format(INT64, 52, 1023)}
MAX_SMALL_ANGLE = 2048  # the largest magnitude for which `small_angle_sin` and `small_angle_cos` are accurate
_LOG2 = math.log(2)
_DIGIT_BITS = 24
_RSQRT_BIAS = round(1.5 * (127 - 0.045) * 2**23)  # the offset balances the errors of the estimate, at 3.5%
FAST_VARIANTS = {"sin": "small_angle_sin", "cos": "small_angle_cos", "rsqrt": "normal_rsqrt", "log": "normal_log"}
"""Cheaper float32 approximations that hold for common arguments."""


class _OddRational(NamedTuple):
    """x * P(x**2) / Q(x**2), constant terms first. It has the least relative error on [0, `limit`] for its degrees."""

    limit: float
    numerator: tuple[float, ...]
    denominator: tuple[float, ...]


_TANH = _OddRational(
    9,
    (1, 0.13381024, 0.0034955856, 2.0609046e-05, 1.3354615e-08),
    (1, 0.4671434, 0.025876973, 0.0003285631, 7.7765384e-07),
)
_ERF = _OddRational(
    3.9,
    (1.1283791, 0.18866166, 0.05136961, 0.0035402735, 0.00023000527),
    (1, 0.5005295, 0.11237281, 0.014342347, 0.001045223, 2.3241435e-05, -1.1346803e-07),
)
_COARSE_ERF = _OddRational(
    3.35, (1.128376, 0.15535439, 0.042992875, 0.00073676253), (1, 0.47100941, 0.09504166, 0.0091923559)
)


def approximate(op: str, *operands: Expr) -> Expr:
    """Return an approximation of the scalar operation `op`, or of one of its variants, on float32 or float64."""
    return _FUNCTIONS[op](*operands)


def _get_tolerance(dtype: DType) -> float:
    """The relative error of one rounding."""
    return 2.0 ** -(_FORMATS[dtype].mantissa_bits + 1)


def _bitcast_to_integer(x: Expr) -> Expr:
    return x.bitcast(_FORMATS[x.dtype].integer)


def _copy_sign(magnitude: Expr, x: Expr) -> Expr:
    return (
        _bitcast_to_integer(abs(magnitude)) | (_bitcast_to_integer(x) & -(1 << (8 * x.dtype.itemsize - 1)))
    ).bitcast(x.dtype)


def _make_power_of_two(exponent: Expr, dtype: DType) -> Expr:
    """The result must be normal. Only the low bits of `exponent` count."""
    _, mantissa_bits, bias = _FORMATS[dtype]
    return ((exponent + bias) << mantissa_bits).bitcast(dtype)


@cache
def _split_log2(dtype: DType) -> tuple[float, float]:
    """Two parts, the first so short that its product with any exponent is exact."""
    dropped = FRACTION_BITS - (_FORMATS[dtype].mantissa_bits - 11)
    upper, lower = divmod(compute_fixed_point_log2(), 1 << dropped)
    return (upper << dropped) / (1 << FRACTION_BITS), lower / (1 << FRACTION_BITS)


def _compute_exp_parts(x: Expr, tolerance: float, bias: int = 0) -> tuple[Expr, Expr]:
    """Return n + `bias`, in the low bits of an integer, and g, such that exp(x) = 2**n * (1 + g)."""
    # Adding this leaves no bits for a fraction.
    rounder = 1.5 * 2 ** _FORMATS[x.dtype].mantissa_bits + bias
    shifted = fma(x, 1 / _LOG2, rounder)
    remainder = x
    for part in _split_log2(x.dtype):
        remainder = fma(shifted - rounder, -part, remainder)
    series = economize(lambda n: 1 / math.factorial(n + 2), -_LOG2 / 2, _LOG2 / 2, 4 * tolerance)
    return _bitcast_to_integer(shifted), fma(remainder * remainder, horner(remainder, series), remainder)


def _get_underflow_threshold(dtype: DType) -> float:
    """Return an argument for which exp underflows to 0."""
    return -(_FORMATS[dtype].bias + _FORMATS[dtype].mantissa_bits + 1) * _LOG2


def _exp(x: Expr, tolerance: float = 0) -> Expr:
    _, mantissa_bits, bias = _FORMATS[x.dtype]
    bounded = clamp(x, _get_underflow_threshold(x.dtype), (bias + 2) * _LOG2)
    exponent, growth = _compute_exp_parts(bounded, tolerance or _get_tolerance(x.dtype), 2 * bias)
    # 2**n may be out of range where the result is not, so it is applied in halves.
    half = exponent >> 1
    first, second = ((part << mantissa_bits).bitcast(x.dtype) for part in (half, exponent - half))
    return fma(first, growth, first) * select(
        x < _get_underflow_threshold(x.dtype), 0, second
    )  # an underflow would be slow


def exp_of_non_positive(x: Expr, tolerance: float = 0) -> Expr:
    """Return exp(x) for float32. The error grows with -x, and results below 2**-126 may be 0."""
    _, mantissa_bits, bias = _FORMATS[FLOAT32]
    rounder = 1.5 * 2**mantissa_bits + bias
    exponent = maximum(x * (1 / _LOG2), -bias)
    shifted = exponent + rounder
    series = economize(
        lambda n: _LOG2 ** (n + 1) / math.factorial(n + 1), -0.5, 0.5, tolerance or 8 * _get_tolerance(FLOAT32)
    )
    return horner(exponent - (shifted - rounder), (1, *series)) * (
        _bitcast_to_integer(shifted) << mantissa_bits
    ).bitcast(FLOAT32)


def _expm1(x: Expr) -> Expr:
    """Return exp(x) - 1, for x in [-80, 80]."""
    exponent, growth = _compute_exp_parts(x, _get_tolerance(x.dtype))
    scale = _make_power_of_two(exponent, x.dtype)
    return fma(scale, growth, scale - 1)


def _get_logistic_range(dtype: DType) -> tuple[float, float]:
    """At the lower end 2**n overflows and the result is 0, so most denormal results are flushed."""
    return -(_FORMATS[dtype].bias + 1) * _LOG2, 2 * _FORMATS[dtype].mantissa_bits


def _logistic_denominator(x: Expr, has_fma: bool) -> Expr:
    """1 + exp(-x), for x in `_get_logistic_range`."""
    _, mantissa_bits, bias = _FORMATS[x.dtype]
    # The bias puts the exponent field of 2**n in the low bits.
    rounder = 1.5 * 2**mantissa_bits + bias
    shifted = fma(x, -1 / _LOG2, rounder)
    remainder = x
    for part in (_LOG2,) if has_fma else _split_log2(x.dtype):
        remainder = fma(shifted - rounder, part, remainder)
    series = economize(
        lambda n: (-1) ** (n + 1) / math.factorial(n + 1), -_LOG2 / 2, _LOG2 / 2, 16 * _get_tolerance(x.dtype)
    )
    power = (_bitcast_to_integer(shifted) << mantissa_bits).bitcast(x.dtype)
    return fma(power, horner(remainder, (1, *series)), 1)


def _logistic(x: Expr, has_fma: bool = False) -> Expr:
    return 1 / _logistic_denominator(clamp(x, *_get_logistic_range(x.dtype)), has_fma)


def silu(x: Expr, has_fma: bool) -> Expr:
    """x * logistic(x) in float32. The clamp is in integers, which leaves the multipliers free; x carries a NaN."""
    low, high = np.array(_get_logistic_range(FLOAT32), FLOAT32)
    bounded = minimum(minimum(_bitcast_to_integer(x), int(high.view(INT32))).bitcast(UINT32), int(low.view(UINT32)))
    return x / _logistic_denominator(bounded.bitcast(FLOAT32), has_fma)


def _evaluate_sigmoid(x: Expr, function: _OddRational) -> Expr:
    """Beyond the limit the quotient is constant, so the product passes 1 in magnitude, and the clamp saturates it."""
    square = minimum(x * x, function.limit**2)
    return clamp(x * horner(square, function.numerator) / horner(square, function.denominator), -1, 1)


def _tanh(x: Expr) -> Expr:
    if x.dtype == FLOAT32:
        return _evaluate_sigmoid(x, _TANH)
    growth = _expm1(minimum(abs(x), 20) * -2)
    return _copy_sign(growth / (growth + 2), x)


def _erf(x: Expr) -> Expr:
    if x.dtype == FLOAT32:
        return _evaluate_sigmoid(x, _ERF)
    # This series has only positive terms, so nothing cancels.
    magnitude = minimum(abs(x), 6)
    square = magnitude * magnitude
    series = [2**n / math.prod(range(1, 2 * n + 2, 2)) * (2 / math.sqrt(math.pi)) for n in range(100)]
    return _copy_sign(select(magnitude >= 6, 1, minimum(horner(square, series) * _exp(-square) * magnitude, 1)), x)


def coarse_erf(x: Expr) -> Expr:
    """For relaxed precision. Its relative error is 3e-6, a hundredth of float16's."""
    return _evaluate_sigmoid(x, _COARSE_ERF)


def _piecewise_erf(x: Expr) -> Expr:
    """For float32, where a table of 32 words is one instruction: a short polynomial around the nearest of 32 points."""
    step, rounder = float(np.float32(1 / 7.5)), 2.0**23
    magnitude = minimum(abs(x), 31 * step)
    shifted = fma(magnitude, 1 / step, rounder)
    offset = fma(shifted - rounder, -step, magnitude)
    nodes = np.polynomial.chebyshev.chebpts1(6) * step / 2
    pieces = []
    for point in np.arange(32) * step:
        slopes = [(math.erf(point + node) - math.erf(point)) / node for node in nodes]
        pieces.append([math.erf(point), *np.polynomial.polynomial.polyfit(nodes, slopes, 4)])
    result, *lower = (lookup(column, _bitcast_to_integer(shifted) & 31) for column in np.array(pieces, FLOAT32).T[::-1])
    for coefficient in lower:
        result = fma(result, offset, coefficient)
    return _copy_sign(result, x)


def _scaled_exp(x: Expr) -> Expr:
    """Return exp(x) for float32, where scaling by a power of two is one instruction."""
    exponent, growth = _compute_exp_parts(clamp(x, _get_underflow_threshold(FLOAT32), 90), _get_tolerance(FLOAT32))
    return x.operate("macro", growth + 1, exponent.bitcast(FLOAT32) - 1.5 * 2**23, attribute=ScaleByPower())


def _log(x: Expr, tolerance: float = 0) -> Expr:
    integer, mantissa_bits, bias = _FORMATS[x.dtype]
    is_denormal = x < 2.0 ** (1 - bias)
    shift = select(is_denormal, literal(mantissa_bits, integer), 0)
    result = _normal_log(select(is_denormal, x * 2.0**mantissa_bits, x), tolerance, shift)
    special = select(x.equal(0), -math.inf, select(x > 0, x, math.nan))
    return select((x > 0) & (x < math.inf), result, special)


def _normal_log(x: Expr, tolerance: float = 0, shift: Expr | None = None) -> Expr:
    """Return log(x / 2**shift), for a positive, normal `x`."""
    bits, mantissa_bits = _bitcast_to_integer(x), _FORMATS[x.dtype].mantissa_bits
    # x = 2**exponent * (1 + offset), with the second factor between the roots of 1/2 and 2.
    exponent = (bits - _bitcast_to_integer(literal(math.sqrt(1 / 2), x.dtype))) >> mantissa_bits
    offset = (bits - (exponent << mantissa_bits)).bitcast(x.dtype) - 1
    # log(1 + offset) = 2 * atanh(ratio)
    ratio = offset / (offset + 2)
    square = ratio * ratio
    series = economize(lambda n: 2 / (2 * n + 3), 0, 0.0295, 32 * (tolerance or _get_tolerance(x.dtype)))
    result = fma(ratio, fma(square, horner(square, series), -offset), offset)
    count = (exponent if shift is None else exponent - shift).cast(INT32).cast(x.dtype)
    for part in reversed(_split_log2(x.dtype)):
        result = fma(count, part, result)
    return result


def _pow(x: Expr, y: Expr) -> Expr:
    tolerance = _get_tolerance(x.dtype)
    logarithm = _log(abs(x).cast(FLOAT64), tolerance / 256 if x.dtype == FLOAT32 else tolerance)
    magnitude = _exp(logarithm * y.cast(FLOAT64), tolerance).cast(x.dtype)
    is_whole = trunc(y).equal(y)
    is_odd = is_whole & ~trunc(y * 0.5).equal(y * 0.5)
    result = select(is_odd, _copy_sign(magnitude, x), magnitude)
    result = select((x < 0) & (x > -math.inf) & ~is_whole, math.nan, result)
    return select(y.equal(0) | x.equal(1) | (x.equal(-1) & abs(y).equal(math.inf)), 1, result)


@cache
def _list_digits_of_inverse_pi() -> Array:
    inverse = (1 << 2 * FRACTION_BITS) // compute_fixed_point_pi()
    shifts = range(FRACTION_BITS - _DIGIT_BITS, 0, -_DIGIT_BITS)
    return np.array([(inverse >> shift) % (1 << _DIGIT_BITS) for shift in shifts], FLOAT64)


def _list_half_periods(x: Expr) -> list[Expr]:
    """Exact float64 products, in descending order, whose sum differs from x / pi by an even number."""
    digits = _list_digits_of_inverse_pi()
    weights = [2.0 ** (-_DIGIT_BITS * (n + 1)) for n in range(9)]
    if x.dtype == FLOAT32:
        return [x.cast(FLOAT64) * (digits[n] * weights[n]) for n in range(8)]
    # The first digits would give only even numbers with a large x, so they are skipped.
    lowest_bit = (_bitcast_to_integer(abs(x)) >> 52).cast(INT32) - (1023 + 52)
    skipped = maximum(lowest_bit - 1, 0) / _DIGIT_BITS
    scaled = x * _make_power_of_two((skipped * -_DIGIT_BITS).cast(INT64), FLOAT64)
    upper = (_bitcast_to_integer(scaled) & -(1 << 27)).bitcast(FLOAT64)
    factors = [lookup(digits, skipped + n) * weight for n, weight in enumerate(weights)]
    products = [upper * factors[0]]
    for n in range(1, len(factors)):
        products += [upper * factors[n], (scaled - upper) * factors[n - 1]]
    return products


def _sine(x: Expr, phase: float) -> Expr:
    """sin(x + phase * pi). Multiples of pi are removed after each addition, so that a small remainder is exact."""
    remainder, quotient = literal(phase, FLOAT64), literal(0, FLOAT64)
    for product in _list_half_periods(x):
        remainder = remainder + fma(round_even(product * 0.5), -2, product)
        nearest = round_even(remainder)
        remainder, quotient = remainder - nearest, quotient + nearest

    def term(n: int) -> float:
        return math.pi * (-(math.pi**2)) ** n / math.factorial(2 * n + 1)

    result = remainder * horner(remainder * remainder, economize(term, 0, 1 / 4, _get_tolerance(x.dtype)))
    return select(trunc(quotient * 0.5).equal(quotient * 0.5), result, -result).cast(x.dtype)


def _sin(x: Expr) -> Expr:
    return select(abs(x) < 2.0**-27, x, _sine(x, 0))


def _cos(x: Expr) -> Expr:
    return select(abs(x) < 2.0**-27, 1, _sine(x, 1 / 2))


def _small_angle_sine(x: Expr, phase: float, has_fma: bool = False) -> Expr:
    """sin(x + phase * pi) in float32 alone, for abs(x) up to MAX_SMALL_ANGLE."""
    rounder = 1.5 * 2**23
    shifted = fma(x, 1 / math.pi, phase) + rounder if phase else fma(x, 1 / math.pi, rounder)
    half_periods = shifted - rounder - phase if phase else shifted - rounder
    # Without an FMA, each part of pi but the last must be so short that its product is exact.
    remainder, remaining = x, compute_fixed_point_pi()
    for bits in (24, 24, 24) if has_fma else (13, 13, 13, 24):
        dropped = remaining.bit_length() - bits
        part = remaining >> dropped << dropped
        remainder, remaining = fma(half_periods, -part / (1 << FRACTION_BITS), remainder), remaining - part
    signed = (_bitcast_to_integer(remainder) ^ (_bitcast_to_integer(shifted) << 31)).bitcast(x.dtype)
    square = remainder * remainder
    series = economize(lambda n: (-1) ** (n + 1) / math.factorial(2 * n + 3), 0, 2.5, _get_tolerance(x.dtype) / 4)
    return clamp(signed * horner(square, (1, *series)), -1, 1)


def _normal_rsqrt(x: Expr) -> Expr:
    """For a positive, normal float32. Halving and negating its bits gives an estimate, which one series corrects."""
    estimate = (_RSQRT_BIAS - (_bitcast_to_integer(x) >> 1)).bitcast(FLOAT32)
    error = fma(x * estimate, estimate, -1)
    series = economize(
        lambda n: math.comb(2 * n + 2, n + 1) / (-4) ** (n + 1), -0.07, 0.07, 16 * _get_tolerance(FLOAT32)
    )
    return fma(estimate * error, horner(error, series), estimate)


@dataclass(frozen=True)
class EstimateRsqrt(Macro):
    """A processor's estimate for a positive, normal float32, with a relative error below 2**-11."""

    dtype: DType = FLOAT32

    def expand(self, *operands: Expr) -> Expr:
        return 1 / sqrt(operands[0])


def _estimated_rsqrt(x: Expr) -> Expr:
    estimate = Expr("macro", (x,), FLOAT32, EstimateRsqrt())
    error = fma(x * estimate, estimate, -1)
    return fma(estimate * error, fma(error, 3 / 8, -1 / 2), estimate)


def is_outside_fast_range(op: str, x: Expr) -> Expr:
    """Return where the variant `FAST_VARIANTS[op]` does not apply to a float32."""
    if op in ("sin", "cos"):
        return abs(x) > MAX_SMALL_ANGLE
    # The sum wraps, so that one signed comparison tests both ends of the positive, normal numbers.
    return _bitcast_to_integer(x) + (2**31 - 2**23) >= -(2**24)


def _atan2(y: Expr, x: Expr) -> Expr:
    smaller, larger = minimum(abs(x), abs(y)), maximum(abs(x), abs(y))
    slope = select(larger.equal(0), 0, select(smaller.equal(math.inf), 1, smaller / larger))
    # Above 1/2, the angle is measured from the diagonal.
    is_steep = slope > 1 / 2
    remainder = select(is_steep, (slope - 1) / (slope + 1), slope)
    square = remainder * remainder
    series = economize(lambda n: (-1) ** (n + 1) / (2 * n + 3), 0, 1 / 4, 2 * _get_tolerance(x.dtype))
    angle = fma(remainder * square, horner(square, series), remainder)
    angle = select(is_steep, angle + math.pi / 4, angle)
    angle = select(abs(y) > abs(x), math.pi / 2 - angle, angle)
    return _copy_sign(select(_bitcast_to_integer(x) < 0, math.pi - angle, angle), y)


_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "exp": _exp,
    "log": _log,
    "normal_log": _normal_log,
    "tanh": _tanh,
    "logistic": _logistic,
    "erf": _erf,
    "piecewise_erf": _piecewise_erf,
    "scaled_exp": _scaled_exp,
    "fma_logistic": partial(_logistic, has_fma=True),
    "sin": _sin,
    "cos": _cos,
    "small_angle_sin": partial(_small_angle_sine, phase=0),
    "small_angle_cos": partial(_small_angle_sine, phase=1 / 2),
    "fma_small_angle_sin": partial(_small_angle_sine, phase=0, has_fma=True),
    "fma_small_angle_cos": partial(_small_angle_sine, phase=1 / 2, has_fma=True),
    "rsqrt": lambda x: 1 / sqrt(x),
    "normal_rsqrt": _normal_rsqrt,
    "estimated_rsqrt": _estimated_rsqrt,
    "pow": _pow,
    "atan2": _atan2,
}
