"""Primitives that combine elements along axes or over windows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from nnjit.ir import (
    FLOAT16,
    FLOAT64,
    INT32,
    Array,
    DType,
    Primitive,
    TensorType,
    Value,
    apply,
    get_contiguous_strides,
    get_value_range,
)
from nnjit.ir.scalar import OPERATIONS
from nnjit.ir.symbolic import is_provably_equal, is_static
from nnjit.ir.value import check_work
from nnjit.prims.views import View, as_dim, full, is_empty, normalize_axis, reshape
from nnjit.prims.windows import Pair, Window
from nnjit.support.errors import InvalidModelError

type Combine = Literal["add", "mul", "min", "max"]


@dataclass(frozen=True)
class Reduce(Primitive):
    """Combines in any order, and leaves each reduced axis with size 1."""

    combine: Combine
    axes: tuple[int, ...]

    def result_type(self, x: TensorType) -> TensorType:
        shape = tuple(1 if axis in self.axes else size for axis, size in enumerate(x.shape))
        return TensorType(get_accumulator_type(self.combine, x.dtype), shape)

    def evaluate(self, x: Array) -> Array:
        return _reduce_array(self.combine, x, self.axes, keepdims=True)

    def find_row_operands(self, result: TensorType, /, *operands: TensorType) -> Sequence[bool] | None:
        return None if 0 in self.axes else (True,)


@dataclass(frozen=True)
class WindowReduce(Primitive):
    """Combines each window of an NHWC tensor."""

    combine: Combine
    window: Window

    def result_type(self, x: TensorType) -> TensorType:
        return TensorType(get_accumulator_type(self.combine, x.dtype), (*self.window.get_output_size(x), x.shape[3]))

    def estimate_work(self, result: TensorType, /, *operands: TensorType) -> int:
        return self.window.estimate_work(result)

    def evaluate(self, x: Array) -> Array:
        return _reduce_array(self.combine, self.window.extract_patches(x), (3, 4), keepdims=False)


@dataclass(frozen=True)
class CumulativeSum(Primitive):
    """An inclusive prefix sum, accumulated in order in the operand's dtype."""

    axis: int

    def result_type(self, x: TensorType) -> TensorType:
        get_accumulator_type("add", x.dtype)
        return x

    def evaluate(self, x: Array) -> Array:
        return np.cumsum(x, self.axis, x.dtype)


@dataclass(frozen=True)
class TopIndices(Primitive):
    """Indices of the `count` largest elements of the last axis, in stable descending order. NaN is the largest."""

    count: int

    def result_type(self, x: TensorType) -> TensorType:
        get_accumulator_type("max", x.dtype)
        if not x.shape or not 0 <= self.count <= x.shape[-1]:
            raise InvalidModelError(f"k must be between 0 and the size of the last axis of {x}, not {self.count}")
        return TensorType(INT32, (*x.shape[:-1], self.count))

    def evaluate(self, x: Array) -> Array:
        ascending = np.argsort(x[..., ::-1], axis=-1, kind="stable")
        return np.asarray(x.shape[-1] - 1 - ascending[..., ::-1][..., : self.count], INT32)


def get_accumulator_type(combine: Combine, dtype: DType) -> DType:
    """Sums of 8-bit and 16-bit integers are int32. Any other reduction keeps `dtype`."""
    if dtype.kind not in OPERATIONS[combine].kinds or dtype == FLOAT16:
        raise InvalidModelError(f"reduction {combine!r} does not support dtype {dtype}")
    return INT32 if combine == "add" and dtype.itemsize < 4 else dtype


def get_identity_element(combine: Combine, dtype: DType) -> Any:
    low, high = get_value_range(dtype)
    return {"add": 0, "mul": 1, "min": high, "max": low}[combine]


def reduce(x: Value, combine: Combine, axes: int | Iterable[int] | None = None, keep_axes: bool = True) -> Value:
    """`axes=None` means all. On bool, "max" is any and "min" is all."""
    axis_list = range(x.rank) if axes is None else axes if isinstance(axes, Iterable) else [axes]
    primitive = Reduce(combine, tuple(sorted({normalize_axis(axis, x.rank) for axis in axis_list})))
    dtype, shape = primitive.result_type(x.type)
    if is_empty(x):
        result = full(shape, get_identity_element(combine, dtype), dtype)
    elif all(map(is_provably_equal, shape, x.shape)):
        result = x.cast(dtype)
    else:  # `x` may be fused into the reduction, so the limit on tensors does not bound it
        result = check_work(apply(primitive, x))
    return result if keep_axes else reshape(result, [n for axis, n in enumerate(shape) if axis not in primitive.axes])


def window_reduce(x: Value, combine: Combine, size: Pair, strides: Pair = (1, 1), dilations: Pair = (1, 1)) -> Value:
    """There is no padding: pad first."""
    if x.rank == 4 and not is_static(x.shape[3]):  # kernels are specialised on it
        shape = (*x.shape[:3], int(x.shape[3]))
        x = apply(View(shape, get_contiguous_strides(shape)), x)
    return check_work(apply(WindowReduce(combine, Window(size, strides, dilations)), x))


def cumulative_sum(x: Value, axis: int) -> Value:
    return apply(CumulativeSum(normalize_axis(axis, x.rank)), x)


def top_indices(x: Value, count: int) -> Value:
    return apply(TopIndices(as_dim(count)), x)


def _reduce_array(combine: Combine, x: Array, axes: tuple[int, ...], keepdims: bool) -> Array:
    dtype = get_accumulator_type(combine, x.dtype)
    compute_dtype = FLOAT64 if dtype.kind == "f" and combine == "add" else dtype
    result = OPERATIONS[combine].evaluate.reduce(x, axes, compute_dtype, keepdims=keepdims)  # type: ignore[attr-defined]
    return np.asarray(result, dtype)
