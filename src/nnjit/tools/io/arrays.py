"""Quantises, casts and reshapes arrays to match a model's tensors."""

import itertools
import math
import operator
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from nnjit import InputError, TensorInfo
from nnjit.ir import Array, DType, Shape, TensorType, get_value_range
from nnjit.ir.value import check_tensor_limits
from nnjit.tools.io.formatting import format_shape


def is_quantized(info: TensorInfo) -> bool:
    return info.quantization is not None and info.dtype.kind in "iu" and info.quantization.scale > 0


def dequantize(stored: Array, info: TensorInfo) -> Array:
    """Return the real values of a quantised tensor as float32. Any other tensor is returned unchanged."""
    if not is_quantized(info):
        return stored
    scales, zero_points = _broadcast_quantization(info, stored.ndim)
    return np.asarray((stored - zero_points) * scales, np.float32)


def quantize(values: ArrayLike, info: TensorInfo) -> Array:
    """Round `values` to the nearest values that the tensor `info` can represent, with saturation."""
    real = np.asarray(values)
    if info.dtype.kind not in "iu":
        return real.astype(info.dtype)
    if np.isnan(real).any():
        raise InputError(f"NaN cannot be stored as {info.dtype}")
    if is_quantized(info):
        scales, zero_points = _broadcast_quantization(info, real.ndim)
        real = real / scales + zero_points
    minimum, maximum = get_value_range(info.dtype)
    # The int64 maximum rounds up in float64 and would wrap. For narrower types the cast truncates the bound's fraction.
    upper_bound = np.nextafter(np.float64(maximum + 1), 0)
    return np.asarray(np.clip(np.rint(real, dtype=np.float64), minimum, upper_bound), info.dtype)


def _broadcast_quantization(info: TensorInfo, rank: int) -> tuple[Array, Array]:
    """Return the scales and zero points, shaped to broadcast against an array of `rank` dimensions."""
    quantization = info.quantization
    assert quantization is not None
    shape = (-1, *[1] * (rank - quantization.axis - 1)) if quantization.per_channel else ()
    return np.reshape(quantization.scales, shape), np.reshape(quantization.zero_points, shape)


def cast_exactly(values: Array, info: TensorInfo) -> Array:
    """Cast `values` to `info.dtype`. Rounding to a narrower float is allowed; any other change is an error."""
    if values.dtype.kind not in ("biufc" if info.dtype.kind == "c" else "biuf"):
        raise InputError(f"{values.dtype} values cannot be stored as {info.dtype}")
    with np.errstate(all="ignore"):
        stored = values.astype(info.dtype)
    is_changed = np.isinf(stored) & ~np.isinf(values) if info.dtype.kind in "fc" else stored != values
    if is_changed.any():
        hint = "; if these are real values, pass --quantize" if is_quantized(info) else ""
        raise InputError(f"{values[is_changed][0]} cannot be stored as {info.dtype}{hint}")
    return stored


def check_size_limits(dtype: DType, shape: Shape) -> None:
    """Raise LimitError before an input array is allocated, if the runtime would reject its size."""
    check_tensor_limits(TensorType(dtype, shape))


def get_default_shape(info: TensorInfo) -> Shape:
    """Return the declared shape, with each dynamic dimension at the size that the model was saved with."""
    if info.shape is None:
        if info.default_shape is None:
            raise InputError("the tensor's rank is unknown; pass --shape")
        return info.default_shape
    default_shape = info.default_shape or (1,) * len(info.shape)
    return tuple(default_shape[axis] if size is None else size for axis, size in enumerate(info.shape))


def reshape_to_tensor(values: Array, info: TensorInfo) -> Array:
    """Reshape `values` to `info.shape`. Axes may be merged or split, but [2, 3] does not become [3, 2]."""
    if info.shape is None:
        return values
    padded_shape = (1,) * (len(info.shape) - values.ndim) + values.shape
    is_compatible = len(padded_shape) == len(info.shape) and all(
        declared in (None, actual) for declared, actual in zip(info.shape, padded_shape, strict=True)
    )
    if is_compatible and values.ndim > 1:
        return values.reshape(padded_shape)
    shape = _infer_shape(values.size, info.shape)
    actual_sizes, expected_sizes = _get_subarray_sizes(values.shape), _get_subarray_sizes(shape)
    if not (actual_sizes <= expected_sizes or expected_sizes <= actual_sizes):
        raise InputError(
            f"values of shape {list(values.shape)} do not match the input shape {format_shape(info.shape)}; "
            "if their order is correct, write them as one row or one column"
        )
    return values.reshape(shape)


def _get_subarray_sizes(shape: Shape) -> set[int]:
    """Return the element counts of a row, a plane, and so on."""
    return set(itertools.accumulate(reversed(shape), operator.mul)) - {1}


def _infer_shape(element_count: int, declared_shape: Sequence[int | None]) -> Shape:
    """Solve for the one dynamic dimension. With two, a leading one is the batch dimension, of size 1."""
    sizes = [1 if size is None else size for size in declared_shape]
    dynamic_axes = [axis for axis, size in enumerate(declared_shape) if size is None]
    if len(dynamic_axes) > 1 and dynamic_axes[0] == 0:
        del dynamic_axes[0]
    if len(dynamic_axes) > 1:
        raise InputError(
            f"the shape {format_shape(declared_shape)} is ambiguous for {element_count} values; pass --shape"
        )
    static_count = math.prod(sizes)
    if dynamic_axes and static_count and element_count:
        sizes[dynamic_axes[0]] = element_count // static_count
    if math.prod(sizes) != element_count:
        expected = f"a multiple of {static_count}" if dynamic_axes else static_count
        raise InputError(f"found {element_count} values, but the shape {format_shape(declared_shape)} needs {expected}")
    return tuple(sizes)
