"""Quantises rows of floats to int16, each scaled by its Euclidean norm.

By the Cauchy-Schwarz inequality, no dot product of two such rows overflows int32.
"""

from dataclasses import dataclass

import numpy as np

from nnjit.ir import FLOAT32, INT16, INT32, Array, DType, Primitive, TensorType, Value, apply, constant
from nnjit.prims.elementwise import X, clamp, fused, maximum, sqrt
from nnjit.prims.views import reinterpret, reshape_to_rank_4, slice_axis
from nnjit.support.memory import round_up

MAX_INT16 = 32767
MAX_ADDEND = MAX_INT16 // 2  # Strassen's algorithm adds two weights in int16
ROUNDER = 1.5 * 2**23  # adding it leaves the rounded integer in the low bits
MAX_ROW_NORM = 32700  # leaves room for rounding
_ROW_ALIGNMENT = 16
_MIN_NORM = 1e-17  # the squares of smaller rows underflow


def compute_row_scale(squared_norm: X, quantized_norm: int = MAX_ROW_NORM) -> X:
    return maximum(sqrt(squared_norm), _MIN_NORM) / quantized_norm


@fused
def compute_row_factor(scale: X) -> X:
    """The factor is never 0, so an infinite element keeps its sign, and the row's infinite scale restores it."""
    return maximum(1 / scale, _MIN_NORM**2)


@fused
def round_to_int16(x: X) -> X:
    return (clamp(x, -MAX_INT16, MAX_INT16) + ROUNDER).bitcast(INT32).cast(INT16)


def count_row_elements(depth: int) -> int:
    """Return the length of a row that `QuantizeRows` writes."""
    return round_up(depth + FLOAT32.itemsize // INT16.itemsize, _ROW_ALIGNMENT)


@dataclass(frozen=True)
class QuantizeRows(Primitive):
    """Quantises the rows of `x * column_factors`, which have rank 4. The factors have one row for each matrix at most.

    Each row of the result is padded, and ends with the bits of its float32 scale. With a single result, the step can be
    tiled and divided among threads.
    """

    norm: int  # of each row's integers

    def result_type(self, x: TensorType, column_factors: TensorType) -> TensorType:
        return TensorType(INT16, (*x.shape[:3], count_row_elements(x.shape[3])))

    def evaluate(self, x: Array, column_factors: Array) -> Array:
        rows, result = x * column_factors, np.zeros((*x.shape[:3], count_row_elements(x.shape[3])), INT16)
        scales = compute_row_scale(constant(np.square(rows).sum(3, keepdims=True)), self.norm)
        result[..., : x.shape[3]] = round_to_int16(compute_row_factor(scales) * constant(rows)).read()
        result.view(FLOAT32)[..., -1:] = scales.read()
        return result


def quantize_rows(
    x: Value, column_factors: Value, dtype: DType = INT16, norm: int = MAX_ROW_NORM
) -> tuple[Value, Value]:
    """Return the integers, or pairs of them if `dtype` is int32, and each row's scale."""
    rows = apply(QuantizeRows(norm), x, reshape_to_rank_4(column_factors))
    integers, words = (
        reinterpret(rows, view_type, (*x.shape[:3], rows.shape[3] * INT16.itemsize // view_type.itemsize))
        for view_type in (dtype, FLOAT32)
    )
    element_count = x.shape[3] * INT16.itemsize // dtype.itemsize
    return slice_axis(integers, 3, 0, element_count), slice_axis(words, 3, words.shape[3] - 1, words.shape[3])
