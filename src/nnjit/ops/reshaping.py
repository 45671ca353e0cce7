"""Shape manipulation. Everything here is a view, except the operators that join or repeat tensors."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from nnjit import prims
from nnjit.ir import BOOL, FLOAT32, INT32, UINT8, DType, Value, get_value_range
from nnjit.ir.symbolic import divide_exactly, estimate_dim, is_provably_equal
from nnjit.ops.quantization import QuantizedType, Tensor
from nnjit.ops.validation import check_per_axis
from nnjit.prims import X
from nnjit.support.errors import InvalidModelError

_LONG_ROW_BYTES = 64
_MAX_AXES_PER_COPY = 3  # Each tiled axis takes two axes of the view, whose rank is limited.


def as_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """Validate a shape that comes from a tensor's values."""
    if any(size < 0 for size in shape):
        raise InvalidModelError(f"shape {list(shape)} has a negative size")
    return tuple(shape)


def split_shape_at_axis(x: Value, axis: int) -> tuple[int, int, int]:
    """Return the element count of the axes before `axis`, its size, and the element count of the axes after it."""
    return math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])


def replace_axis(x: Value, axis: int, *sizes: int) -> tuple[int, ...]:
    """Return the shape of `x` with `sizes` in place of `axis`."""
    return (*x.shape[:axis], *sizes, *x.shape[axis + 1 :])


def reshape(x: Value, shape: Sequence[int]) -> Value:
    """Reshape `x`. One size may be -1. Next to a size of 0, it is inferred from the non-zero sizes."""
    if shape.count(-1) == 1 and divide_exactly(x.size, -math.prod(shape)) is None and 0 in shape and not x.size:
        inferred_size = math.prod(size for size in x.shape if size) // math.prod(size for size in shape if size > 0)
        shape = [inferred_size if size == -1 else size for size in shape]
    return prims.reshape(x, shape)


def flatten(x: Value) -> Value:
    return prims.reshape(x, [x.size])


def flatten_to_matrix(x: Value, axes: int) -> Value:
    """Reshape `x` to a matrix with one row for each index into its first `axes` axes."""
    return prims.reshape(x, [math.prod(x.shape[:axes]), math.prod(x.shape[axes:])])


def squeeze(x: Value, axes: Sequence[int] = ()) -> Value:
    """Remove `axes`, or every axis of size 1 if `axes` is empty."""
    squeezed_axes = {prims.normalize_axis(axis, x.rank) for axis in axes}
    for axis in squeezed_axes:
        if x.shape[axis] != 1:
            raise InvalidModelError(f"cannot squeeze axis {axis} of shape {list(x.shape)}: its size is not 1")
    shape = [size for axis, size in enumerate(x.shape) if (axis not in squeezed_axes if axes else size != 1)]
    return prims.reshape(x, shape)


def expand_dims(x: Value, axis: int) -> Value:
    axis = prims.normalize_axis(axis, x.rank + 1)
    return prims.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def stack(parts: Sequence[Value], axis: int) -> Value:
    for part in parts:
        if part.type != parts[0].type:
            raise InvalidModelError(f"cannot stack {parts[0].type} and {part.type}")
    return prims.concatenate([expand_dims(part, axis) for part in parts], axis)


def unstack(x: Value, axis: int, count: int) -> list[Value]:
    if x.shape[prims.normalize_axis(axis, x.rank)] != count:
        raise InvalidModelError(f"axis {axis} of shape {list(x.shape)} must have size {count}, the number of outputs")
    return [squeeze(part, [axis]) for part in split(x, axis, [1] * count)]


def split(x: Value, axis: int, sizes: Sequence[int]) -> list[Value]:
    """Split `x` along `axis`. One of `sizes` may be -1, which means the remainder."""
    length = x.shape[prims.normalize_axis(axis, x.rank)]
    resolved_sizes = list(sizes)
    if resolved_sizes.count(-1) == 1:
        resolved_sizes[resolved_sizes.index(-1)] = length - sum(resolved_sizes) - 1
    if sum(resolved_sizes) != length or any(size < 0 for size in resolved_sizes):
        raise InvalidModelError(f"cannot split axis {axis} of shape {list(x.shape)} into sizes {list(sizes)}")
    starts = itertools.accumulate(resolved_sizes, initial=0)
    return [prims.slice_in_bounds(x, axis, start, size) for start, size in zip(starts, resolved_sizes, strict=False)]


def split_evenly(x: Value, axis: int, count: int) -> list[Value]:
    return split(x, axis, [_get_part_size(x, axis, count)] * count)


def _get_part_size(x: Value, axis: int, count: int) -> int:
    length = x.shape[prims.normalize_axis(axis, x.rank)]
    if count < 1 or length % count:
        raise InvalidModelError(f"axis {axis} of shape {list(x.shape)} does not divide into {count} equal parts")
    return length // count


def concatenate_rescaled(parts: Sequence[Tensor], axis: int, output: QuantizedType) -> Value:
    """Concatenate 8-bit `parts`, requantising those whose quantisation differs from that of `output`."""
    quantization = output.quantization
    return prims.concatenate(
        [x.value if x.quantization == quantization else _rescale_to_output(x, output) for x in parts], axis
    )


def _rescale_to_output(x: Tensor, output: QuantizedType) -> Value:
    # The reference rounding is defined on unsigned values, so signed ones are shifted to that range.
    type_min = get_value_range(x.dtype)[0]
    with np.errstate(all="ignore"):
        factor = np.float32(x.scale) * (np.float32(1) / np.float32(output.scale))
        bias = np.float32(type_min - x.zero_point) * factor
    return _apply_affine(x.value, float(factor), float(bias), output.zero_point)


@prims.fused
def _apply_affine(x: X, factor: float, bias: float, zero_point: int) -> X:
    low, high = get_value_range(x.dtype)
    unsigned: X = (x.cast(INT32) - low).cast(FLOAT32)
    return prims.clamp(prims.round_away(unsigned * factor + bias) + zero_point, low, high).cast(x.dtype)


def tile(x: Value, multiples: Sequence[int]) -> Value:
    check_per_axis(x, multiples=multiples)
    if any(count < 0 for count in multiples):
        raise InvalidModelError(f"multiples {list(multiples)} must not be negative")
    if is_provably_equal(math.prod(multiples), 0):
        return prims.full([count * size for count, size in zip(multiples, x.shape, strict=True)], 0, x.dtype)
    axes = [axis for axis, count in enumerate(multiples) if not is_provably_equal(count, 1)]
    while axes:  # While rows are short, tile the last axis alone, so that the largest copy has long rows.
        is_short = estimate_dim(math.prod(x.shape[axes[-1] :])) * x.dtype.itemsize < _LONG_ROW_BYTES
        axis_count = 1 if is_short else _MAX_AXES_PER_COPY
        x, axes = _tile_in_one_copy(x, {axis: multiples[axis] for axis in axes[-axis_count:]}), axes[:-axis_count]
    return x


def _tile_in_one_copy(x: Value, multiples: dict[int, int]) -> Value:
    before = math.prod(x.shape[: min(multiples)])
    source, repeated = [before], [before]
    for axis, next_axis in itertools.pairwise([*multiples, x.rank]):
        source += [1, math.prod(x.shape[axis:next_axis])]
        repeated += [multiples[axis], source[-1]]
    tiled = prims.broadcast_to(prims.reshape(x, source), repeated)
    return prims.reshape(tiled, [size * multiples.get(axis, 1) for axis, size in enumerate(x.shape)])


def reverse(x: Value, axes: Sequence[int]) -> Value:
    reversed_axes = {prims.normalize_axis(axis, x.rank) for axis in axes}
    if len(reversed_axes) != len(axes):
        raise InvalidModelError(f"axes {list(axes)} contain a duplicate")
    return prims.slice_axes(x, *(slice(None, None, -1 if axis in reversed_axes else 1) for axis in range(x.rank)))


def shuffle_channels(x: Value, groups: int, axis: int) -> Value:
    """Interleave `groups` groups along `axis`: the first channel of each group, then the second, and so on."""
    group_size = _get_part_size(x, axis, groups)
    before, _, after = split_shape_at_axis(x, prims.normalize_axis(axis, x.rank))
    grouped = prims.reshape(x, (before, groups, group_size, after))
    return prims.reshape(prims.transpose(grouped, (0, 2, 1, 3)), x.shape)


def bitcast(x: Value, dtype: DType) -> Value:
    """Reinterpret the bytes as `dtype`. A narrower type appends an axis, and a wider type removes the last axis."""
    shape = x.shape
    if dtype.itemsize < x.dtype.itemsize:
        shape = (*shape, x.dtype.itemsize // dtype.itemsize)
    elif dtype.itemsize > x.dtype.itemsize:
        size_ratio = dtype.itemsize // x.dtype.itemsize
        if shape[-1:] != (size_ratio,):
            raise InvalidModelError(f"cannot bitcast {x.type} to {dtype}: the last axis must have size {size_ratio}")
        shape = shape[:-1]
    if dtype == BOOL:  # Kernels require a bool to be 0 or 1.
        return prims.reinterpret(x, UINT8, shape).cast(BOOL)
    return prims.reinterpret(x, dtype, shape)
