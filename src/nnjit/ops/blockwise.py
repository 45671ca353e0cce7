"""Fully connected layers whose weights, or whose inputs, have a scale for each block of a row."""

from typing import NamedTuple

from nnjit import prims
from nnjit.ir import FLOAT32, FLOAT64, INT16, INT32, UINT8, UINT32, Value, constant
from nnjit.ir.packed import PackedIntegers
from nnjit.ops import dynamic_range
from nnjit.ops.conversion import cast_to_compute_type
from nnjit.ops.layers import Layer, finalize_float, reshape_bias
from nnjit.ops.quantization import Tensor, apply_activation, get_activation_range
from nnjit.ops.weights import get_channel_scales
from nnjit.prims import X
from nnjit.prims.contractions import center_unsigned, sum_scaled_blocks
from nnjit.support.errors import InvalidModelError

_MICRO_BLOCK = 32
_BLOCK_ALIGNMENT = 8  # a multiple of every micro-kernel's step


class Blocks(NamedTuple):
    """Scales (float32) and zero points have the tensor's shape, its last axis in blocks. The last may be short."""

    scales: Value
    zero_points: Value | None
    size: int


def dequantize(x: Value, blocks: Blocks) -> Value:
    steps = _split_into_blocks(x, blocks.size).cast(FLOAT32)
    per_block = (*blocks.scales.shape, 1)
    if blocks.zero_points is not None:
        steps = steps - prims.reshape(blocks.zero_points, per_block).cast(FLOAT32)
    real = steps * prims.reshape(blocks.scales, per_block)
    padded_rows = prims.reshape(real, (*x.shape[:-1], real.shape[-2] * blocks.size))
    return prims.slice_axis(padded_rows, -1, 0, x.shape[-1])


def apply_dynamic_range_layer(x: Value, layer: Layer, blocks: Blocks) -> Value:
    """Quantise the rows of `x` to int8, and sum each block's products in integers."""
    weights, (row_count, depth) = layer.weights.value, x.shape
    if not weights.is_constant or not depth or depth % blocks.size or blocks.size % _BLOCK_ALIGNMENT:
        rounded = dynamic_range.fake_quantize_rows(cast_to_compute_type(x))
        return finalize_float(prims.matmul(rounded, dequantize(weights, blocks)), layer)
    rows, offset = dynamic_range.quantize_rows(cast_to_compute_type(x)), 0
    if weights.dtype == UINT8:
        offset = 8 if isinstance(getattr(weights.primitive, "data", None), PackedIntegers) else 128
        weights = center_unsigned(weights, offset)
    sums = prims.block_matmul(rows.values, weights, blocks.scales, blocks.size)
    sums -= rows.zero_points.cast(FLOAT32) * sum_scaled_blocks(weights, blocks.scales)
    shifts = constant(offset, FLOAT32) - (0 if blocks.zero_points is None else blocks.zero_points.cast(FLOAT32))
    if prims.reduce(abs(shifts), "max").read().any():
        centered = prims.reshape(
            rows.values.cast(INT32) - rows.zero_points, (row_count, depth // blocks.size, blocks.size)
        )
        block_sums = prims.reduce(centered, "add", -1, keep_axes=False).cast(FLOAT32)
        sums += prims.matmul(block_sums, shifts * blocks.scales)
    return finalize_float(sums * rows.scales, layer)


def apply_integer_layer(rows: Tensor, layer: Layer, blocks: Blocks, bias: Tensor | None) -> Value:
    """Each block is summed in integers, and scaled in float64. The bias has a scale of its own."""
    centered = _split_into_blocks(rows.value.cast(INT16) - rows.zero_point, blocks.size)
    x, weights = (prims.move_axis(v, 1, 0) for v in (centered, _split_into_blocks(layer.weights.value, blocks.size)))

    def arrange_by_block(parameter: Value) -> Value:
        return prims.reshape(prims.move_axis(parameter, 1, 0), (x.shape[0], 1, weights.shape[1])).cast(FLOAT64)

    sums = prims.matmul(x, weights.cast(INT16)).cast(FLOAT64)
    if blocks.zero_points is not None:
        sums = sums - arrange_by_block(blocks.zero_points) * prims.reduce(x.cast(INT32), "add", 2).cast(FLOAT64)
    real = prims.reduce(sums * arrange_by_block(blocks.scales), "add", 0, keep_axes=False) * rows.scale
    if bias is not None:
        units = real.shape[1]
        scales = constant(get_channel_scales(bias, units) if bias.dtype.kind == "i" else 1, FLOAT64)
        real = real + reshape_bias(bias.value, units).cast(FLOAT64) * scales
    output = layer.output
    if output.dtype.kind == "f":
        return apply_activation(real.cast(FLOAT32), layer.activation).cast(output.dtype)
    steps = prims.round_away(real / output.scale) + output.zero_point
    return prims.clamp(steps, *get_activation_range(layer.activation, output)).cast(INT32).cast(output.dtype)


def apply_microscaled_layer(rows: Value, layer: Layer, dilation: float) -> Value:
    """Inputs rounded to 4 bits, with a power of two as each block's scale, by weights at half-integer values.

    A block's largest element may be `dilation` steps past the range, and is then clipped.
    """
    if rows.shape[1] % _MICRO_BLOCK:
        raise InvalidModelError(f"blocks of {_MICRO_BLOCK} do not divide rows of length {rows.shape[1]}")
    x = _split_into_blocks(rows, _MICRO_BLOCK)
    scales = _round_up_to_power_of_two(prims.reduce(abs(x), "max", -1) / (7 + constant(dilation, FLOAT32)))
    rounded = prims.reshape(prims.clamp(prims.round_even(x / scales), -8, 7) * scales, rows.shape)
    sums = prims.matmul(rounded, layer.weights.value.cast(FLOAT32) + 0.5)
    return finalize_float(sums * constant(get_channel_scales(layer.weights, sums.shape[1])), layer)


@prims.fused
def _round_up_to_power_of_two(x: X) -> X:
    """The result is never subnormal or zero, so it is a safe divisor."""
    exponent = (x.bitcast(UINT32) + 0x7FFFFF) & 0x7F800000
    return prims.maximum(exponent, 0x800000).bitcast(FLOAT32)


def _split_into_blocks(x: Value, size: int) -> Value:
    """Reshape the last axis to [blocks, block size], and pad the last block with zeros."""
    padded = prims.pad(x, [*[(0, 0)] * (x.rank - 1), (0, -x.shape[-1] % size)])
    return prims.reshape(padded, (*x.shape[:-1], padded.shape[-1] // size, size))
