"""Type conversion, quantisation and dequantisation."""

import math

import numpy as np

from nnjit import prims
from nnjit.ir import BOOL, FLOAT16, FLOAT32, FLOAT64, INT32, UINT8, DType, Value, constant, get_value_range
from nnjit.ops.quantization import QuantizedType, Tensor, requantize_accumulator
from nnjit.ops.weights import get_channel_scales
from nnjit.prims import X
from nnjit.support.errors import InvalidModelError


def has_quantized_arithmetic(x: Tensor) -> bool:
    """Return whether arithmetic on `x` uses its quantisation. A scale on a wider integer only describes a bias."""
    return x.is_quantized and x.dtype.itemsize <= 2


def cast_to_compute_type(x: Value) -> Value:
    """Convert the storage-only types, float16 and bool, to float32 and uint8."""
    return x.cast({FLOAT16: FLOAT32, BOOL: UINT8}.get(x.dtype, x.dtype))


def divide_float32(numerator: float, denominator: float) -> float:
    """Divide in float32, as many reference kernels do with scales."""
    with np.errstate(all="ignore"):
        return float(np.float32(numerator) / np.float32(denominator))


def check_output_quantization(output: QuantizedType, scale: float, zero_point: int, tolerance: float = 0) -> None:
    """Check the output of an operator whose quantised result has a fixed `scale` and `zero_point`."""
    if output.zero_point != zero_point or not math.isclose(output.scale, scale, rel_tol=tolerance):
        raise InvalidModelError(
            f"{output.dtype} output must have scale {scale} and zero point {zero_point}, not {output.scale} and "
            f"{output.zero_point}"
        )


def dequantize(x: Tensor) -> Value:
    """Return the real values of `x` as float32."""
    if x.dtype.kind == "f":
        return x.value.cast(FLOAT32)
    if x.quantization is None:
        return x.value.cast(FLOAT32) * constant(get_channel_scales(x, 1))  # Accepts only an all-zero constant.
    return _dequantize(x.value, *_broadcast_quantization_parameters(x.quantized_type, x.value))


def quantize(x: Value, output: QuantizedType, stored_range: tuple[int, int] | None = None) -> Value:
    """Quantise `x`, rounding half away from zero and saturating. NaN becomes the zero point.

    `stored_range` is the range of a type that is narrower than its dtype, such as int4. A float `output` is a cast.
    """
    if output.dtype.kind == "f":
        return x.cast(output.dtype)
    low, high = stored_range or get_value_range(output.dtype)
    return _quantize(x, *_broadcast_quantization_parameters(output, x), low, high, output.dtype)


def requantize(x: Tensor, output: QuantizedType) -> Value:
    """Convert `x` to the quantisation of `output`, in fixed point."""
    if x.quantized_type == output:
        return x.value
    return requantize_accumulator(x.subtract_zero_point(), x.scale / output.scale, output)


def requantize_in_double(x: Tensor, output: QuantizedType) -> Value:
    """Convert `x` to the quantisation of `output`, in float64. The zero point is added before rounding."""
    if not has_quantized_arithmetic(x) or x.quantized_type == output:
        return x.value
    return prims.round_away(dequantize(x).cast(FLOAT64) / output.scale + output.zero_point).cast(output.dtype)


def fake_quantize(x: Value, low: float, high: float, bits: int) -> Value:
    """Round `x` to 2**`bits` levels, which span approximately [`low`, `high`] and include 0."""
    if not (-math.inf < low < high < math.inf and 1 <= bits <= 31):
        raise InvalidModelError(
            f"num_bits must be in [1, 31] and min < max must be finite, not {bits}, {low} and {high}"
        )
    with np.errstate(all="ignore"):
        max_level = np.float32(2**bits - 1)
        scale = (np.float32(high) - np.float32(low)) / max_level
        zero_point = np.float32(np.floor(float(np.clip(-np.float32(low) / scale, 0, max_level)) + 0.5))
        nudged_low, nudged_high, inverse_scale = -zero_point * scale, (max_level - zero_point) * scale, 1 / scale
    rounded: Value = (
        prims.round_away((prims.clamp(x, nudged_low, nudged_high) - nudged_low) * inverse_scale) * scale + nudged_low
    )
    return rounded


@prims.fused
def _dequantize(x: X, scale: X | float, zero_point: X | int) -> X:
    # 8- and 16-bit integers are exact in float32, so the product is rounded once, as it would be in float64.
    compute_type = FLOAT32 if x.dtype.itemsize <= 2 else FLOAT64
    factor = scale.cast(compute_type) if isinstance(scale, type(x)) else scale
    return ((x.cast(INT32) - zero_point).cast(compute_type) * factor).cast(FLOAT32)


@prims.fused
def _quantize(x: X, scale: X | float, zero_point: X | int, low: int, high: int, dtype: DType) -> X:
    rounded = prims.round_away(x.cast(FLOAT32) / scale).cast(INT32)
    return (prims.clamp(rounded, low - zero_point, high - zero_point) + zero_point).cast(dtype)


def _broadcast_quantization_parameters(encoding: QuantizedType, x: Value) -> tuple[Value | float, Value | int]:
    """Return the scale and the zero point in a form that broadcasts against `x`."""
    quantization = encoding.quantization
    if quantization is None or not quantization.per_channel:
        return encoding.scale, encoding.zero_point
    count, axis = len(quantization.scales), quantization.axis
    if not 0 <= axis < x.rank or x.shape[axis] != count:
        raise InvalidModelError(f"scale count {count} does not match axis {axis} of shape {list(x.shape)}")
    if invalid := [scale for scale in quantization.scales if not 0 <= scale < math.inf]:
        raise InvalidModelError(f"per-channel scales must be finite and not negative, not {invalid[0]}")
    shape = (count, *[1] * (x.rank - axis - 1))
    scales = constant(np.reshape(quantization.scales, shape), FLOAT32)
    if len(set(quantization.zero_points)) == 1:
        return scales, quantization.zero_point
    return scales, constant(np.reshape(quantization.zero_points, shape), INT32)
