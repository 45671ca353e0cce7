"""Quantised tensor types, and the fixed-point rescaling that quantised operators share."""

import enum
import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nnjit import prims
from nnjit.ir import FLOAT32, FLOAT64, INT32, INT64, Array, DType, Shape, Value, constant, get_value_range
from nnjit.ir.program import Quantization
from nnjit.ir.scalar import OPERATIONS, convert
from nnjit.prims import Requantize, Rounding, X
from nnjit.support.errors import InvalidModelError

SATURATING_FACTOR = 2.0**17
"""From this rescaling factor on, every integer but 0 saturates a 16-bit result, whatever its zero point."""


class QuantizedType(NamedTuple):
    """A dtype with its quantisation parameters, if it has any."""

    dtype: DType
    quantization: Quantization | None = None

    @property
    def is_quantized(self) -> bool:
        return self.quantization is not None and self.dtype.kind in "iu"

    @property
    def scale(self) -> float:
        return self._per_tensor.scale

    @property
    def zero_point(self) -> int:
        return self._per_tensor.zero_point

    @property
    def _per_tensor(self) -> Quantization:
        quantization = self.quantization
        if quantization is None or quantization.per_channel or not 0 < quantization.scale < math.inf:
            actual = list(quantization.scales[:4]) if quantization else "none"
            raise InvalidModelError(f"{self.dtype} tensor must have one positive, finite scale, but has {actual}")
        # LiteRT accepts an 8-bit zero point that was left in the range of the other signedness.
        if not (self.dtype.itemsize == 1 and -128 <= quantization.zero_point <= 255):
            check_zero_point(quantization.zero_point, self.dtype)
        return quantization


def check_zero_point(zero_point: int, dtype: DType) -> int:
    """Return `zero_point`, which must be a value of `dtype` because it is stored as one, for example as padding."""
    low, high = get_value_range(dtype)
    if not low <= zero_point <= high:
        raise InvalidModelError(f"zero point {zero_point} is out of range for {dtype}")
    return zero_point


class Tensor(NamedTuple):
    """A value with its quantisation parameters, if it has any."""

    value: Value
    quantization: Quantization | None = None

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def shape(self) -> Shape:
        return self.value.shape

    @property
    def rank(self) -> int:
        return self.value.rank

    @property
    def quantized_type(self) -> QuantizedType:
        return QuantizedType(self.value.dtype, self.quantization)

    @property
    def is_quantized(self) -> bool:
        return self.quantized_type.is_quantized

    @property
    def scale(self) -> float:
        return self.quantized_type.scale

    @property
    def zero_point(self) -> int:
        return self.quantized_type.zero_point

    def subtract_zero_point(self) -> Value:
        """Return the stored integers minus the zero point, as int32."""
        return _subtract_zero_point(self.value, self.zero_point)


@prims.fused
def _subtract_zero_point(x: X, zero_point: int) -> X:
    return x.cast(INT32) - zero_point


class Activation(enum.Enum):
    """A fused activation. Its value is the real range that it clamps to."""

    NONE = (-math.inf, math.inf)
    RELU = (0.0, math.inf)
    RELU1 = (-1.0, 1.0)
    RELU6 = (0.0, 6.0)


@lru_cache(maxsize=1024)
def get_activation_range(activation: Activation, output: QuantizedType) -> tuple[int, int]:
    """Return the range of stored integers that `activation` clamps to."""
    bounds = np.array(activation.value, FLOAT32)
    low, high = get_value_range(output.dtype)
    if output.is_quantized:
        with np.errstate(all="ignore"):
            rounded = OPERATIONS["round_away"].evaluate(bounds / np.float32(output.scale))
        bounds = rounded.astype(FLOAT64) + output.zero_point
    quantized_low, quantized_high = convert(bounds, INT64).tolist()
    return min(max(quantized_low, low), high), high if math.isinf(bounds[1]) else min(max(quantized_high, low), high)


def apply_activation(x: Value, activation: Activation) -> Value:
    """Apply `activation` to floats or to unquantised integers."""
    low, high = activation.value
    if activation is Activation.NONE:
        return x
    return prims.maximum(x, low) if high == math.inf else prims.clamp(x, low, high)


def quantize_multipliers(factor: ArrayLike) -> tuple[Array, Array]:
    """Convert real factors below 2**30 to the int32 multipliers and shifts of `prims.rescale`."""
    factors = np.asarray(factor, FLOAT64)
    if not np.isfinite(factors).all():
        raise InvalidModelError(
            f"rescaling factor {factors[~np.isfinite(factors)][0]}, derived from the scales, must be finite"
        )
    fraction, shift = np.frexp(factors)
    multiplier = np.trunc(fraction * 2**31 + np.copysign(0.5, fraction))
    overflows = multiplier == 2**31
    multiplier, shift = np.where(overflows, 2**30, multiplier), shift + overflows
    underflows = shift < -31
    return np.where(underflows, 0, multiplier).astype(INT32), np.where(underflows, 0, shift).astype(INT32)


@lru_cache(maxsize=4096)
def quantize_multiplier(factor: float) -> tuple[int, int]:
    multiplier, shift = quantize_multipliers(factor)
    return int(multiplier), int(shift)


def multiply_by_factor(x: Value, factor: float | Array) -> Value:
    """Multiply int32 `x` by a real `factor` in fixed point. An array of factors broadcasts.

    A product beyond the 16-bit range is only guaranteed to stay beyond it, so the caller must saturate it.
    """
    return prims.rescale(*prepare_rescale(x, factor))


def requantize_accumulator(
    accumulator: Value, factor: float | Array, output: QuantizedType, activation: Activation = Activation.NONE
) -> Value:
    """Multiply int32 `accumulator` by `factor`, add the output's zero point, and clamp to the activation's range."""
    low, high = get_activation_range(activation, output)
    requantize = Requantize(output.dtype, output.zero_point, low, high, Rounding.DOUBLE)
    if output.dtype.itemsize <= 2 or np.max(factor) < 1:
        return prims.requantize(*prepare_rescale(accumulator, factor), requantize)
    # An int32 result is not saturated where the left shift overflows, so those elements are computed in float64.
    multiplier, shift = quantize_multiplier(min(float(factor), 2.0**29))
    in_double = prims.round_away(accumulator.cast(FLOAT64) * float(factor)) + output.zero_point
    limit = (2**31 - 1) >> shift if factor <= 2.0**29 else 0
    is_in_range = (abs(accumulator.cast(INT64)) <= limit) & (abs(in_double) < 2**31 - 2)
    in_fixed_point = prims.requantize(accumulator, multiplier, shift, requantize)
    return prims.select(is_in_range, in_fixed_point, prims.clamp(in_double, low, high).cast(output.dtype))


def prepare_rescale(x: Value, factor: float | Array) -> tuple[Value, Value | int, Value | int]:
    """Return the operands with which `prims.rescale` multiplies `x` by `factor`, for a result of at most 16 bits.

    A factor of 1 or more starts with a left shift. `x` is clamped so that the shift saturates instead of wrapping.
    """
    if np.ndim(factor) == 0:
        multiplier, shift = quantize_multiplier(min(max(float(factor), -SATURATING_FACTOR), SATURATING_FACTOR))
        return prims.clamp(x, -(2**30 >> shift), 2**30 >> shift) if shift > 0 else x, multiplier, shift
    multipliers, shifts = quantize_multipliers(np.clip(factor, -SATURATING_FACTOR, SATURATING_FACTOR))
    if shifts.max(initial=0) > 0:
        bounds = np.where(shifts > 0, 2**30 >> shifts.clip(0), 2**31 - 1)
        x = prims.clamp(x, constant(-bounds, INT32), constant(bounds, INT32))
    return x, constant(multipliers), constant(shifts)


@prims.fused
def saturate(x: X, dtype: DType) -> X:
    """Convert integers to `dtype`, clamping to its range."""
    (low, high), (source_low, source_high) = get_value_range(dtype), get_value_range(x.dtype)
    return prims.clamp(x, max(low, source_low), min(high, source_high)).cast(dtype)
