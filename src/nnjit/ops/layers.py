"""The epilogue that convolutions and matrix multiplications share: bias, rescaling and activation."""

import enum
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nnjit import prims
from nnjit.ir import FLOAT32, FLOAT64, INT16, INT32, INT64, Array, DType, Value, constant
from nnjit.ops.quantization import (
    SATURATING_FACTOR,
    Activation,
    QuantizedType,
    Tensor,
    apply_activation,
    get_activation_range,
    quantize_multipliers,
    requantize_accumulator,
)
from nnjit.ops.weights import get_channel_scales, subtract_weight_zero_point
from nnjit.prims import X
from nnjit.prims.rescaling import RequantizeInDouble, requantize_in_double
from nnjit.support.errors import InvalidModelError


class Rescaling(enum.Enum):
    """How integer accumulators are rescaled to the output's scale."""

    FIXED_POINT = enum.auto()  # The input scale and the weight scale are multiplied in float64.
    FIXED_POINT_FROM_FLOAT32 = enum.auto()  # The scales are multiplied in float32.
    DOUBLE = enum.auto()  # Each accumulator is multiplied in float64, and rounded half away from zero.


class Layer(NamedTuple):
    """Weights and epilogue parameters. Float inputs with quantised weights make a dynamic-range layer."""

    weights: Tensor
    bias: Value | None
    output: QuantizedType
    activation: Activation = Activation.NONE
    rescaling: Rescaling = Rescaling.FIXED_POINT
    quantizes_per_pixel: bool = False  # A dynamic-range convolution otherwise has one scale for each image.

    def with_weights(self, weights: Value) -> Layer:
        return self._replace(weights=Tensor(weights, self.weights.quantization))


ContractionFunction = Callable[[Value, Value, int], Value]
"""Maps inputs, weights and the inputs' zero point to accumulators, whose last axis is the output channels."""


def apply_layer(
    x: Tensor, layer: Layer, contract: ContractionFunction, contract_dynamic_range: Callable[[], Value]
) -> Value:
    if x.dtype != FLOAT32:
        finalize = _finalize_dequantized if layer.output.dtype.kind == "f" else _finalize_requantized
        return finalize(contract(x.value, subtract_weight_zero_point(layer.weights), x.zero_point), x.scale, layer)
    if layer.weights.dtype != FLOAT32 and layer.weights.dtype.itemsize != 1:
        raise InvalidModelError(f"cannot multiply float32 inputs by {layer.weights.dtype} weights")
    accumulators = (
        contract(x.value, layer.weights.value, 0) if layer.weights.dtype == FLOAT32 else contract_dynamic_range()
    )
    return apply_activation(_add_bias(accumulators, layer.bias), layer.activation)


def reshape_bias(bias: Value, channel_count: int) -> Value:
    if bias.size != channel_count:
        raise InvalidModelError(f"bias has shape {list(bias.shape)}, but there are {channel_count} output channels")
    return prims.reshape(bias, (channel_count,))


def _add_bias(accumulators: Value, bias: Value | None) -> Value:
    if bias is None:
        return accumulators
    if bias.dtype not in (accumulators.dtype, INT32 if accumulators.dtype == INT64 else accumulators.dtype):
        raise InvalidModelError(f"bias must be {accumulators.dtype}, not {bias.dtype}")
    return accumulators + reshape_bias(bias, accumulators.shape[-1]).cast(accumulators.dtype)


def _finalize_dequantized(accumulators: Value, input_scale: float, layer: Layer) -> Value:
    scales = constant(get_channel_scales(layer.weights, accumulators.shape[-1])) * input_scale
    return finalize_float(accumulators.cast(FLOAT32) * scales, layer)


def finalize_float(accumulators: Value, layer: Layer) -> Value:
    """Apply the bias and the activation to float32 accumulators. The bias and the output may be float16."""
    if layer.output.dtype.kind != "f":
        raise InvalidModelError(f"output must have a float type if the input has, not {layer.output.dtype}")
    bias = layer.bias.cast(FLOAT32) if layer.bias is not None and layer.bias.dtype.kind == "f" else layer.bias
    return apply_activation(_add_bias(accumulators, bias), layer.activation).cast(layer.output.dtype)


def _finalize_requantized(accumulators: Value, input_scale: float, layer: Layer) -> Value:
    # With 16-bit inputs and 8-bit weights, the type of the bias selects the type of the accumulator.
    if layer.bias is not None and layer.bias.dtype == INT32 and layer.weights.dtype != INT16:
        accumulators = accumulators.cast(INT32)
    accumulators, output = _add_bias(accumulators, layer.bias), layer.output
    factor = _compute_rescaling_factor(input_scale, get_channel_scales(layer.weights, accumulators.shape[-1]), layer)
    if layer.rescaling is Rescaling.DOUBLE:
        requantize = RequantizeInDouble(
            output.dtype, output.zero_point, *get_activation_range(layer.activation, output)
        )
        return requantize_in_double(accumulators, constant(factor), requantize)
    if accumulators.dtype == INT32:
        return requantize_accumulator(accumulators, factor, output, layer.activation)
    return requantize_int64(accumulators, factor, output, layer.activation)


def _compute_rescaling_factor(input_scale: float, weight_scales: Array, layer: Layer) -> Array:
    precision = FLOAT32 if layer.rescaling is Rescaling.FIXED_POINT_FROM_FLOAT32 else FLOAT64
    with np.errstate(over="ignore", under="ignore"):
        scale_product = weight_scales.astype(precision) * input_scale
    return np.asarray(scale_product.astype(FLOAT64) / layer.output.scale)


def requantize_int64(accumulators: Value, factor: Array, output: QuantizedType, activation: Activation) -> Value:
    """Requantise int64 accumulators. The multiplier keeps 15 bits, so that its product with 48 bits fits in 64."""
    multiplier, shift = quantize_multipliers(np.minimum(factor, SATURATING_FACTOR))
    multiplier = np.minimum((multiplier.astype(INT64) + 2**15) >> 16, 2**15 - 1)
    right_shift = 15 - shift.astype(INT64)
    if (right_shift < 1).any():  # Fold the left shift into the multiplier, and clamp to avoid overflow.
        multiplier, right_shift = multiplier << np.maximum(1 - right_shift, 0), np.maximum(right_shift, 1)
        accumulators = prims.clamp(accumulators, -(2**42), 2**42)
    operands = constant(multiplier), constant(1 << (right_shift - 1)), constant(right_shift)
    return _rescale_int64(
        accumulators, *operands, output.zero_point, get_activation_range(activation, output), output.dtype
    )


@prims.fused
def _rescale_int64(
    accumulators: X,
    multiplier: X,
    rounding_term: X,
    right_shift: X,
    zero_point: int,
    bounds: tuple[int, int],
    dtype: DType,
) -> X:
    return prims.clamp(((accumulators * multiplier + rounding_term) >> right_shift) + zero_point, *bounds).cast(dtype)
