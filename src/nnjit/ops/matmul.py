"""Fully connected layers, batched matrix multiplication and the Hadamard transform."""

import math
from collections.abc import Callable

import numpy as np

from nnjit import prims
from nnjit.ir import FLOAT32, INT16, INT32, INT64, Value, constant
from nnjit.ir.program import Quantization
from nnjit.ops import dynamic_range
from nnjit.ops.layers import Layer, apply_layer
from nnjit.ops.quantization import Tensor
from nnjit.ops.validation import check_rank
from nnjit.ops.weights import get_weight_zero_point
from nnjit.prims.views import is_empty
from nnjit.support.errors import InvalidModelError

_HADAMARD_RADIX = 32


def fully_connected(x: Tensor, layer: Layer, keep_axes: bool = False) -> Value:
    return apply_to_rows(x, layer, keep_axes, lambda rows: _apply_matmul_layer(rows, layer))


def apply_to_rows(x: Tensor, layer: Layer, keep_axes: bool, multiply: Callable[[Tensor], Value]) -> Value:
    """Call `multiply` on `x` reshaped to [rows, depth], where the layer's weights are [units, depth]."""
    check_rank(layer.weights, "weights", 2)
    units, depth = layer.weights.shape
    row_count = x.value.size // depth if depth else math.prod(x.shape[:-1])
    if row_count * depth != x.value.size or (keep_axes and x.shape[-1:] != (depth,)):
        raise InvalidModelError(f"input shape {list(x.shape)} is incompatible with weight shape {[units, depth]}")
    result = multiply(Tensor(prims.reshape(x.value, (row_count, depth)), x.quantization))
    return prims.reshape(result, (*x.shape[:-1], units)) if keep_axes else result


def hadamard_transform(x: Value, size: int) -> Value:
    """Apply the orthonormal Walsh-Hadamard transform to each block of `size` elements along the last axis."""
    if size < 1 or size.bit_count() != 1 or not x.rank or x.shape[-1] % size:
        raise InvalidModelError(
            f"hadamard_size must be a power of two that divides the last axis of {list(x.shape)}, not {size}"
        )
    block_count, result, remaining_size = x.size // size, x, size
    # Each pass transforms the lowest digit of the index and rotates it to the top, which restores the order.
    while remaining_size > 1 and not is_empty(x):
        radix = min(remaining_size, _HADAMARD_RADIX)
        signs = (-1.0) ** np.bitwise_count(np.bitwise_and.outer(np.arange(radix), np.arange(radix)))
        digits = prims.matmul(prims.reshape(result, (block_count, size // radix, radix)), constant(signs, FLOAT32))
        result, remaining_size = prims.transpose(digits, (0, 2, 1)), remaining_size // radix
    return prims.reshape(result, x.shape) * (1 / math.sqrt(size))


def batch_matmul(x: Tensor, layer: Layer, adjoint_left: bool, adjoint_right: bool) -> Value:
    """Multiply `x` by the layer's weights. An int32 output is the product of the stored integers."""
    right = layer.weights.value
    if min(x.rank, right.rank) < 2:
        raise InvalidModelError(f"inputs must have rank 2 or more, not shapes {list(x.shape)} and {list(right.shape)}")
    rows = prims.move_axis(x.value, -1, -2) if adjoint_left else x.value
    columns = right if adjoint_right else prims.move_axis(right, -1, -2)
    if rows.shape[-1] != columns.shape[-1]:
        raise InvalidModelError(
            f"cannot multiply {list(x.shape)} by {list(right.shape)}: contracted sizes {rows.shape[-1]} and "
            f"{columns.shape[-1]} differ"
        )
    if x.dtype == INT32:
        return _matmul_int32(rows, columns)
    if layer.output.dtype == INT32:
        return prims.matmul(rows, columns)
    return _apply_matmul_layer(Tensor(rows, x.quantization), layer.with_weights(columns))


def _apply_matmul_layer(x: Tensor, layer: Layer) -> Value:
    def contract_dynamic_range() -> Value:
        return dynamic_range.quantized_matmul(dynamic_range.quantize_rows(x.value), layer.weights)

    weight_zero_point = get_weight_zero_point(layer.weights)
    if not weight_zero_point or layer.weights.dtype != INT16:
        return apply_layer(x, layer, prims.matmul, contract_dynamic_range)

    def contract(rows: Value, weights: Value, zero_point: int) -> Value:
        """Subtract the weights' zero point from the accumulators, since centred int16 weights need 17 bits."""
        return prims.matmul(rows, weights, zero_point) - weight_zero_point * prims.reduce(
            rows.cast(INT64) - zero_point, "add", -1
        )

    symmetric = Tensor(layer.weights.value, Quantization((layer.weights.scale,), (0,)))
    return apply_layer(x, layer._replace(weights=symmetric), contract, contract_dynamic_range)


def _matmul_int32(rows: Value, columns: Value) -> Value:
    """Multiply int32 matrices, which `prims.matmul` does not accept."""
    left = prims.reshape(rows, (*rows.shape[:-1], 1, rows.shape[-1]))
    right = prims.reshape(columns, (*columns.shape[:-2], 1, *columns.shape[-2:]))
    return prims.reduce(left * right, "add", -1, keep_axes=False)
