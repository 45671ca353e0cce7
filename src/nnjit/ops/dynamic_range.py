"""Dynamic-range arithmetic: float inputs are quantised on each run, then multiplied by 8-bit weights.

Inputs are always quantised asymmetrically, as XNNPACK does whatever `asymmetric_quantize_inputs` says. On one-sided
data, such as the output of a ReLU, that halves the step size.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nnjit import prims
from nnjit.ir import FLOAT32, INT8, INT16, INT32, Value, constant
from nnjit.ops.quantization import Tensor, check_zero_point
from nnjit.ops.weights import get_channel_scales
from nnjit.prims import X

_MIN_SCALE = float(np.finfo(FLOAT32).smallest_normal)  # The reciprocal of a smaller scale can overflow.


class QuantizedRows(NamedTuple):
    """int8 `values`, with a float32 scale and an int32 zero point for each row. Both broadcast against `values`."""

    values: Value
    scales: Value
    zero_points: Value


def quantize_rows(x: Value, axes: Sequence[int] = (-1,)) -> QuantizedRows:
    """Quantise `x` to int8, with one scale and zero point for each slice along `axes`."""
    minimum, maximum = prims.reduce(x, "min", axes), prims.reduce(x, "max", axes)
    scales = _compute_scale(minimum, maximum)
    zero_points = _compute_zero_point(minimum, scales)
    return QuantizedRows(_quantize(x, 1 / scales, zero_points), scales, zero_points.cast(INT32))


def fake_quantize_rows(x: Value) -> Value:
    """Quantise each row of `x` to int8 and convert it back to float32."""
    values, scales, zero_points = quantize_rows(x)
    return (values.cast(INT32) - zero_points).cast(FLOAT32) * scales


def as_signed_weights(weights: Tensor) -> Value:
    """Return the stored weights as int8. Early converters declared symmetric int8 weights as uint8."""
    return weights.value.bitcast(INT8)


def quantized_matmul(rows: QuantizedRows, weights: Tensor) -> Value:
    """Multiply [..., rows, depth] by quantised [..., columns, depth] `weights`, and return float32."""
    integers = as_signed_weights(weights)
    if weights.dtype == INT8 and weights.quantization and any(zero_points := weights.quantization.zero_points):
        check_zero_point(max(zero_points, key=abs), INT8)
        integers = integers.cast(INT16) - constant(np.reshape(zero_points, (-1, 1)), INT16)
    weight_sums = prims.move_axis(prims.reduce(integers, "add", -1), -1, -2)
    return dequantize_accumulators(prims.matmul(rows.values, integers), rows, weights, weight_sums)


def dequantize_accumulators(accumulators: Value, rows: QuantizedRows, weights: Tensor, weight_sums: Value) -> Value:
    """Convert the int32 products of `rows.values` and `weights` to float32.

    `weight_sums` is the sum of each output channel's weights, which corrects for the rows' zero points.
    """
    weight_scales = constant(get_channel_scales(weights, accumulators.shape[-1]))
    return _apply_scales(accumulators - rows.zero_points * weight_sums, rows.scales, weight_scales)


@prims.fused
def _compute_scale(minimum: X, maximum: X) -> X:
    """Divide the range, extended to include 0, into 255 steps. An empty range gets scale 1."""
    scale = (prims.maximum(maximum, 0) - prims.minimum(minimum, 0)) / 255
    return prims.select(scale < _MIN_SCALE, 1, scale)


@prims.fused
def _compute_zero_point(minimum: X, scale: X) -> X:
    return prims.round_even(prims.minimum(-128 - prims.minimum(minimum, 0) / scale, 127))


@prims.fused
def _quantize(x: X, inverse_scale: X, zero_point: X) -> X:
    return (prims.round_even(x * inverse_scale) + zero_point).cast(INT8)


@prims.fused
def _apply_scales(accumulator: X, row_scale: X, weight_scale: X) -> X:
    return accumulator.cast(FLOAT32) * (row_scale * weight_scale)
