"""Convolution and matrix product.

Both sum `(x - zero_point) * weights`. The operands are both float32, or both integers of 8 or 16 bits.
Integer sums wrap in int32, unless `x` is int16: then they are int64.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from nnjit.ir import (
    FLOAT32,
    FLOAT64,
    INT8,
    INT16,
    INT32,
    INT64,
    UINT8,
    Array,
    DType,
    Primitive,
    Shape,
    TensorType,
    Value,
    apply,
    broadcast_shapes,
    get_value_range,
)
from nnjit.ir.symbolic import are_static, is_provably_equal
from nnjit.ir.value import check_work
from nnjit.prims.elementwise import X, fused
from nnjit.prims.reductions import reduce
from nnjit.prims.views import broadcast_to, full, is_empty, reshape, reshape_to_rank_4, reshape_to_static
from nnjit.prims.windows import Pair, Window
from nnjit.support.errors import InvalidModelError

_INTEGERS = (INT8, UINT8, INT16)
_CHUNK_ELEMENTS = 1 << 22


@dataclass(frozen=True)
class Contraction(Primitive):
    dtype: DType  # of the sums
    zero_point: int
    max_input: int | None = field(default=None, kw_only=True)  # the magnitude of 8-bit inputs that a pass has widened


@dataclass(frozen=True)
class Convolution(Contraction):
    """Convolves an NHWC tensor, without padding, with weights of shape [outputs, height, width, channels / groups]."""

    window: Window
    groups: int

    def result_type(self, x: TensorType, weights: TensorType) -> TensorType:
        positions = self.window.get_output_size(x)
        outputs = weights.shape[0]
        if self.groups < 1 or outputs % self.groups or weights.shape[3] * self.groups != x.shape[3]:
            raise InvalidModelError(f"cannot convolve {x} by {weights} in {self.groups} group(s)")
        return TensorType(self.dtype, (*positions, outputs))

    def estimate_work(self, result: TensorType, /, *operands: TensorType) -> int:
        return self.window.estimate_work(result, operands[1].shape[3])

    def evaluate(self, x: Array, weights: Array) -> Array:
        patches = self.window.extract_patches(x.astype(FLOAT64) - self.zero_point)
        depth = weights.shape[3]
        filters = weights.astype(FLOAT64).reshape(self.groups, -1, *weights.shape[1:])
        total = np.zeros((math.prod(patches.shape[:3]), *filters.shape[:2]))
        for row, column in np.ndindex(*self.window.size):
            pixels, taps = patches[:, :, :, row, column].reshape(-1, self.groups, depth), filters[:, :, row, column]
            total += pixels * taps[:, :, 0] if depth == 1 else (pixels.swapaxes(0, 1) @ taps.mT).swapaxes(0, 1)
        return _narrow_sums(total.reshape(*patches.shape[:3], -1), self.dtype)


@dataclass(frozen=True)
class BatchMatmul(Contraction):
    """Multiplies [outer, inner, rows, depth] by [outer, inner, columns, depth]."""

    def result_type(self, x: TensorType, weights: TensorType) -> TensorType:
        if len(x.shape) != 4 or (x.shape[:2], x.shape[3:]) != (weights.shape[:2], weights.shape[3:]):
            raise InvalidModelError(f"cannot multiply {x} by the transpose of {weights}")
        return TensorType(self.dtype, (*x.shape[:3], weights.shape[2]))

    def estimate_work(self, result: TensorType, /, *operands: TensorType) -> int:
        return Window((1, 1)).estimate_work(result, operands[1].shape[3])

    def evaluate(self, x: Array, weights: Array) -> Array:
        return _narrow_sums((x.astype(FLOAT64) - self.zero_point) @ weights.astype(FLOAT64).mT, self.dtype)


@dataclass(frozen=True)
class BlockMatmul(Contraction):
    """8-bit [outer, inner, rows, depth] by [columns, depth], with float32 scales [columns, depth / block_size].

    Each block of `block_size` products is summed in integers. The result is the sum of the scaled blocks.
    """

    block_size: int

    def result_type(self, x: TensorType, weights: TensorType, scales: TensorType) -> TensorType:
        columns, depth = weights.shape
        if (
            x.shape[3:] != (depth,)
            or depth % self.block_size
            or scales != (FLOAT32, (columns, depth // self.block_size))
        ):
            raise InvalidModelError(f"cannot multiply {x} by {weights} with scales {scales}")
        return TensorType(FLOAT32, (*x.shape[:3], columns))

    def estimate_work(self, result: TensorType, /, *operands: TensorType) -> int:
        return Window((1, 1)).estimate_work(result, operands[1].shape[1])

    def evaluate(self, x: Array, weights: Array, scales: Array) -> Array:
        centered, chunk_rows = x.astype(FLOAT64) - self.zero_point, max(1, _CHUNK_ELEMENTS // weights.shape[1])
        chunks = (slice(start, start + chunk_rows) for start in range(0, len(weights), chunk_rows))
        sums = [
            centered @ (weights[rows] * scales[rows].repeat(self.block_size, 1).astype(FLOAT64)).T for rows in chunks
        ]
        return np.concatenate(sums, -1).astype(FLOAT32)


def is_depthwise(contraction: Primitive, weights: Shape) -> bool:
    return isinstance(contraction, Convolution) and contraction.groups == weights[0] > 1 and weights[3] == 1


def convolution(
    x: Value, weights: Value, strides: Pair = (1, 1), dilations: Pair = (1, 1), groups: int = 1, zero_point: int = 0
) -> Value:
    """There is no padding: pad first, with the zero point. Weights that have a zero point are passed as int16."""
    if weights.rank != 4:
        raise InvalidModelError(f"weights must have rank 4, not shape {list(weights.shape)}")
    if not are_static((groups, *weights.shape)):  # kernels are specialised on these
        groups, weights = int(groups), reshape_to_static(weights)
    window = Window((weights.shape[1], weights.shape[2]), strides, dilations)
    return _apply_contraction(
        Convolution(_get_sum_type(x, weights, zero_point), zero_point, window, groups), x, weights
    )


def matmul(x: Value, weights: Value, zero_point: int = 0) -> Value:
    """Multiply [..., rows, depth] by [..., columns, depth] into [..., rows, columns]. The leading axes broadcast."""
    if x.rank < 2 or weights.rank < 2 or x.shape[-1] != weights.shape[-1]:
        raise InvalidModelError(f"cannot multiply {x.type} by the transpose of {weights.type}")
    batch = broadcast_shapes(x.shape[:-2], weights.shape[:-2])
    rows, (columns, depth) = x.shape[-2], weights.shape[-2:]
    if is_provably_equal(math.prod(weights.shape[:-2]), 1) and are_static(weights.shape):
        result = convolution(reshape_to_rank_4(x), reshape(weights, (columns, 1, 1, depth)), zero_point=zero_point)
    else:
        stacks = [reshape_to_rank_4(broadcast_to(matrices, batch + matrices.shape[-2:])) for matrices in (x, weights)]
        result = _apply_contraction(BatchMatmul(_get_sum_type(x, weights, zero_point), zero_point), *stacks)
    return reshape(result, (*batch, rows, columns))


def block_matmul(x: Value, weights: Value, scales: Value, block_size: int) -> Value:
    """int8 [..., rows, depth] by constant int8 [columns, depth], with a float32 scale for each block of a row."""
    sums = _apply_contraction(BlockMatmul(FLOAT32, 0, block_size), reshape_to_rank_4(x), weights, scales)
    return reshape(sums, (*x.shape[:-1], weights.shape[0]))


@fused
def center_unsigned(weights: X, offset: int) -> X:
    """Return uint8 weights minus `offset`, as int8. With an offset of 8, 4-bit weights are still stored in 4 bits."""
    return (weights - offset).bitcast(INT8)


def sum_scaled_blocks(weights: Value, scales: Value) -> Value:
    """Return the sum of each row of the weights that `block_matmul` multiplies by."""
    sums = reduce(reshape(weights, (*scales.shape, weights.shape[1] // scales.shape[1])), "add", -1, keep_axes=False)
    return reduce(sums.cast(FLOAT32) * scales, "add", -1, keep_axes=False)


def _apply_contraction(primitive: Contraction, x: Value, *weights: Value) -> Value:
    result = check_work(apply(primitive, x, *weights))
    return full(result.shape, 0, result.dtype) if is_empty(x) else result


def _get_sum_type(x: Value, weights: Value, zero_point: int) -> DType:
    if x.dtype == weights.dtype == FLOAT32 and not zero_point:
        return FLOAT32
    if x.dtype in _INTEGERS and weights.dtype in _INTEGERS:
        low, high = get_value_range(x.dtype)
        if low <= zero_point <= high:
            return INT64 if x.dtype == INT16 else INT32
    raise InvalidModelError(f"cannot multiply {x.dtype} with zero point {zero_point} by {weights.dtype}")


def _narrow_sums(total: Array, dtype: DType) -> Array:
    """float64 represents these integer sums exactly, and lets NumPy use BLAS."""
    return total.astype(dtype) if dtype.kind == "f" else total.astype(INT64).astype(dtype)
