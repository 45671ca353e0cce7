"""Binary arithmetic, with NumPy's broadcasting."""

import functools
import math
import operator
from collections.abc import Callable

from nnjit import prims
from nnjit.ir import FLOAT32, FLOAT64, INT16, INT32, Value
from nnjit.ops import fixed_point
from nnjit.ops.conversion import cast_to_compute_type, divide_float32, has_quantized_arithmetic
from nnjit.ops.quantization import (
    Activation,
    QuantizedType,
    Tensor,
    apply_activation,
    get_activation_range,
    multiply_by_factor,
    quantize_multiplier,
    requantize_accumulator,
)
from nnjit.prims import X
from nnjit.prims.division import FloorDivide, FloorModulo, wrap_remainder

BinaryFunction = Callable[[Value, Value], Value]


def apply_unquantized(function: BinaryFunction, a: Value, b: Value, activation: Activation = Activation.NONE) -> Value:
    """Apply `function` to the stored values, ignoring quantisation, and return the type of `a`."""
    return apply_activation(function(cast_to_compute_type(a), cast_to_compute_type(b)), activation).cast(a.dtype)


def add(a: Tensor, b: Tensor, output: QuantizedType, activation: Activation) -> Value:
    return _add_or_subtract(operator.add, a, b, output, activation)


def subtract(a: Tensor, b: Tensor, output: QuantizedType, activation: Activation, negate_factor: bool = False) -> Value:
    """Subtract `b`. `negate_factor` adds `b` with a negated rescaling factor instead, which rounds ties differently."""
    if negate_factor and has_quantized_arithmetic(a):
        return _add_or_subtract(operator.add, a, b, output, activation, sign=-1)
    return _add_or_subtract(operator.sub, a, b, output, activation)


def _add_or_subtract(
    combine: BinaryFunction, a: Tensor, b: Tensor, output: QuantizedType, activation: Activation, sign: int = 1
) -> Value:
    if not has_quantized_arithmetic(a):
        return apply_unquantized(combine, a.value, b.value, activation)
    left, right, common_scale = rescale_to_common_scale(a, b, 15 if a.dtype == INT16 else 20, sign)
    return requantize_accumulator(combine(left, right), common_scale / output.scale, output, activation)


def rescale_to_common_scale(a: Tensor, b: Tensor, extra_bits: int, sign: int = 1) -> tuple[Value, Value, float]:
    """Return `a` and `b` as int32 with a common scale, and that scale. Their sum cannot overflow."""
    common_scale = 2 * max(a.scale, b.scale)
    left = multiply_by_factor(a.subtract_zero_point() << extra_bits, a.scale / common_scale)
    right = multiply_by_factor(b.subtract_zero_point() << extra_bits, sign * b.scale / common_scale)
    return left, right, common_scale / 2**extra_bits


def add_with_power_of_two_scales(
    combine: BinaryFunction, a: Tensor, b: Tensor, output: QuantizedType, activation: Activation
) -> Value | None:
    """Add or subtract int16 tensors using shifts. Return None if shifts cannot align their scales."""
    exponents = [get_scale_exponent(encoding) for encoding in (a.quantized_type, b.quantized_type, output)]
    if exponents[0] is None or exponents[1] is None or exponents[2] is None:
        return None
    shifts = [exponents[2] - exponents[0], exponents[2] - exponents[1]]
    if min(shifts) != 0:
        return None
    left, right = (
        prims.rounding_shift(x.subtract_zero_point(), min(shift, 30)) for x, shift in zip((a, b), shifts, strict=True)
    )
    return prims.clamp(combine(left, right), *get_activation_range(activation, output)).cast(INT16)


def get_scale_exponent(encoding: QuantizedType) -> int | None:
    """Return n if the type is symmetric int16 with a scale of approximately 2**n, and otherwise None."""
    if encoding.dtype != INT16 or not encoding.is_quantized or encoding.zero_point:
        return None
    exponent = math.log2(encoding.scale)
    return round(exponent) if abs(exponent - round(exponent)) < 1e-3 else None


def multiply(a: Tensor, b: Tensor, output: QuantizedType, activation: Activation, in_float32: bool = False) -> Value:
    """Multiply `a` by `b`. `in_float32` rounds the product of their scales to float32, as AOSP does."""
    if not has_quantized_arithmetic(a):
        return apply_unquantized(operator.mul, a.value, b.value, activation)
    product = divide_float32(a.scale * b.scale, 1) if in_float32 else a.scale * b.scale
    return requantize_accumulator(
        a.subtract_zero_point() * b.subtract_zero_point(), product / output.scale, output, activation
    )


def multiply_q15(a: Value, b: Value, output: QuantizedType, activation: Activation) -> Value:
    """Multiply two Q15 tensors into an 8-bit result with scale 1/128."""
    product = prims.rounding_shift(fixed_point.multiply(a, b).cast(INT32), 8) + output.zero_point
    return prims.clamp(product, *get_activation_range(activation, output)).cast(output.dtype)


def divide(a: Tensor, b: Tensor, output: QuantizedType, activation: Activation) -> Value:
    """Divide `a` by `b`. Unquantised integers round towards zero."""
    if not has_quantized_arithmetic(a):
        return apply_unquantized(operator.truediv, a.value, b.value, activation)
    factor = quantize_multiplier(a.scale / (b.scale * output.scale))
    quotient = _divide_fixed_point(a.subtract_zero_point(), b.subtract_zero_point(), *factor)
    return prims.clamp(quotient + output.zero_point, *get_activation_range(activation, output)).cast(output.dtype)


@prims.fused
def _divide_fixed_point(a: X, b: X, multiplier: int, shift: int) -> X:
    dividend, divisor = prims.select(b < 0, -a, a), prims.absolute(b)
    headroom = prims.leading_zeros(dividend ^ (dividend >> 31)) - 1
    fraction = prims.high_product(dividend << headroom, fixed_point.reciprocal(divisor))
    right_shift = headroom - prims.leading_zeros(divisor) + (31 - shift)
    # A right shift below 1 means that the quotient far exceeds 16 bits, so it saturates even when halved.
    quotient = prims.rounding_shift(prims.high_product(fraction, multiplier), prims.clamp(right_shift, 1, 31))
    return prims.select(right_shift > 31, 0, quotient)


def squared_difference(a: Tensor, b: Tensor, output: QuantizedType) -> Value:
    if not has_quantized_arithmetic(a):
        difference = a.value - b.value
        return difference * difference
    left, right, common_scale = rescale_to_common_scale(a, b, 7)
    difference = left - right
    return requantize_accumulator(difference * difference, common_scale * common_scale / output.scale, output)


@prims.fused
def floor_divide(a: X, b: X) -> X:
    """Divide and round down. Integer division by 0 returns 0."""
    if a.dtype.kind == "f":
        return prims.floor(a.cast(FLOAT64) / b.cast(FLOAT64)).cast(a.dtype)
    return a.operate("macro", a, b, attribute=FloorDivide(a.dtype))


@prims.fused
def floor_modulo(a: X, b: X) -> X:
    """Return the remainder that has the sign of `b`."""
    if a.dtype == FLOAT32:
        return wrap_remainder(float_remainder(a, b), b)
    return a.operate("macro", a, b, attribute=FloorModulo(a.dtype))


def float_remainder(a: X, b: X) -> X:
    """Compute fmod exactly, by long division in float64: 28 of the quotient's up to 277 bits at a time."""
    remainder = a.cast(FLOAT64)
    for exponent in range(252, -1, -28):
        divisor = b.cast(FLOAT64) * 2.0**exponent
        digit = prims.trunc(remainder / divisor)
        remainder = prims.select(digit.equal(0), remainder, remainder - digit * divisor)
    return remainder.cast(FLOAT32)


def power(base: Value, exponent: Value) -> Value:
    """Raise `base` to `exponent`. Integer results wrap, and integer exponents must not be negative."""
    if exponent.is_constant and exponent.size == 1 and exponent.rank <= base.rank:
        exponent_value = exponent.read().item()
        if exponent_value in (1, 2, 3, 4):
            return functools.reduce(operator.mul, [base] * int(exponent_value))
    return prims.power(base, exponent) if base.dtype.kind == "f" else _integer_power(base, exponent)


@prims.fused
def _integer_power(base: X, exponent: X) -> X:
    result = prims.select((exponent & 1).equal(0), 1, base)
    for bit in range(1, 8 * base.dtype.itemsize - 1):
        base = base * base
        result = prims.select((exponent & (1 << bit)).equal(0), result, result * base)
    return result


@prims.fused
def select_greater(a: X, b: X) -> X:
    """Return the maximum, or `b` if either operand is NaN."""
    return prims.select(a > b, a, b) if a.dtype.kind == "f" else prims.maximum(a, b)


@prims.fused
def select_lesser(a: X, b: X | float) -> X:
    """Return the minimum, or `b` if either operand is NaN."""
    return prims.select(a < b, a, b) if a.dtype.kind == "f" else prims.minimum(a, b)


@prims.fused
def shift_right(x: X, count: X) -> X:
    """Shift right by `count`, clamped to the bit width of `x`."""
    return x >> prims.clamp(count, 0, 8 * x.dtype.itemsize - 1)
