"""ReLU and related activation functions."""

import math
from collections.abc import Callable

from nnjit import prims
from nnjit.ir import FLOAT32, FLOAT64, INT16, INT32, DType, Value, constant, get_value_range
from nnjit.ops import fixed_point, libm
from nnjit.ops.conversion import cast_to_compute_type, dequantize, divide_float32, has_quantized_arithmetic, quantize
from nnjit.ops.quantization import (
    QuantizedType,
    Tensor,
    multiply_by_factor,
    quantize_multiplier,
    requantize_accumulator,
    saturate,
)
from nnjit.prims import X


def bounded_relu(x: Tensor, output: QuantizedType, low: float, high: float) -> Value:
    """Clamp the real values of `x` to [`low`, `high`]."""
    if not has_quantized_arithmetic(x):
        floored = prims.maximum(cast_to_compute_type(x.value), low)
        return (floored if high == math.inf else prims.minimum(floored, high)).cast(x.dtype)
    quantized_low, quantized_high = quantize(constant([low, high], FLOAT32), output).read().tolist()
    has_same_type = x.quantized_type == output
    rescaled = (
        x.value if has_same_type else requantize_accumulator(x.subtract_zero_point(), x.scale / output.scale, output)
    )
    return prims.clamp(rescaled, quantized_low, quantized_high)


def leaky_relu(x: Tensor, output: QuantizedType, alpha: float) -> Value:
    if not has_quantized_arithmetic(x):
        return _leaky_relu(x.value, alpha)
    centered = x.subtract_zero_point()
    negative_part = multiply_by_factor(centered, x.scale * abs(alpha) / output.scale)
    return _requantize_by_sign(centered, x.scale / output.scale, -negative_part if alpha < 0 else negative_part, output)


def prelu(x: Tensor, alpha: Tensor, output: QuantizedType, in_float32: bool = False) -> Value:
    """Apply PReLU. `in_float32` rounds the rescaling factors' intermediate terms to float32, as AOSP does."""
    if not has_quantized_arithmetic(x):
        return _leaky_relu(cast_to_compute_type(x.value), cast_to_compute_type(alpha.value)).cast(x.dtype)
    centered, product, factor = x.subtract_zero_point(), x.scale * alpha.scale, x.scale / output.scale
    if in_float32:
        product, factor = divide_float32(product, 1), divide_float32(x.scale, output.scale)
    return _requantize_by_sign(
        centered, factor, multiply_by_factor(centered * alpha.subtract_zero_point(), product / output.scale), output
    )


@prims.fused
def _leaky_relu(x: X, alpha: X | float) -> X:
    return prims.select(x >= 0, x, x * alpha)


def _requantize_by_sign(centered: Value, factor: float, negative_part: Value, output: QuantizedType) -> Value:
    """Select `negative_part` where `centered` is negative, and `centered * factor` elsewhere."""
    positive_part = multiply_by_factor(centered, factor)
    return saturate(prims.select(centered < 0, negative_part, positive_part) + output.zero_point, output.dtype)


def hard_swish(x: Tensor, output: QuantizedType) -> Value:
    if not has_quantized_arithmetic(x):
        return _hard_swish(cast_to_compute_type(x.value)).cast(x.dtype)
    if divide_float32(x.scale / 128, output.scale) >= 1:
        return quantize(_hard_swish(dequantize(x)), output)  # The fixed-point form cannot scale its result up.
    return _quantized_hard_swish(x.subtract_zero_point(), x.scale, output.scale, output.zero_point, output.dtype)


@prims.fused
def _hard_swish(x: X) -> X:
    return x * prims.clamp(x * (1 / 6) + 0.5, 0, 1)


@prims.fused
def _quantized_hard_swish(x: X, scale: float, output_scale: float, zero_point: int, dtype: DType) -> X:
    """Compute hard swish in 16-bit fixed point, on the input extended by 7 fractional bits."""
    high_resolution, high_resolution_scale = x << 7, scale / 128
    # The gate is x / 3, saturated to [-1, 1] and then mapped to [0, 1].
    multiplier, shift = _quantize_multiplier_int16(divide_float32(min(high_resolution_scale, 1), 3 / 32768))
    gate = fixed_point.multiply(saturate(high_resolution << min(max(shift - 1, 0), 15), INT16), multiplier).cast(INT32)
    gate = prims.clamp(gate * 2, *get_value_range(INT16)) if shift > 0 else prims.rounding_shift(gate, -shift)
    gate = (gate + 2**15) >> 1

    multiplier, shift = _quantize_multiplier_int16(divide_float32(high_resolution_scale, output_scale))
    product = gate * fixed_point.multiply(high_resolution.cast(INT16), multiplier).cast(INT32)
    return saturate(prims.rounding_shift(product / 2**15, -shift) + zero_point, dtype)


def _quantize_multiplier_int16(factor: float) -> tuple[int, int]:
    multiplier, shift = quantize_multiplier(factor)
    return fixed_point.round_multiplier_to_int16(multiplier), shift


def elu(x: Value, alpha: float = 1) -> Value:
    negative_part = (prims.exp(_promote_constant(x)) - 1).cast(x.dtype)
    return prims.select(x < 0, negative_part if alpha == 1 else negative_part * alpha, x)


def gelu(x: Value) -> Value:
    return 0.5 * x * (1 + prims.erf(_promote_constant(x * math.sqrt(1 / 2)))).cast(x.dtype)


@prims.fused
def approximate_gelu(x: X) -> X:
    return _approximate_gelu_with(prims.tanh, x)


def approximate_gelu_for_table(x: Value) -> Value:
    """Evaluate on a constant with libm's tanh, as LiteRT does. Its last bit can change an int16 table entry."""
    return _approximate_gelu_with(lambda argument: constant(libm.tanh(argument.read())), x)


def _approximate_gelu_with(tanh: Callable[[X], X], x: X) -> X:
    return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def _promote_constant(x: Value) -> Value:
    """Convert a constant to float64. Lookup tables are built from constants, and must avoid cancellation."""
    return x.cast(FLOAT64) if x.is_constant else x
