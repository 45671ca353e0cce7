"""BROADCAST_IN_DIM, IOTA, SLICE and PAD."""

from collections.abc import Sequence

from nnjit import prims
from nnjit.ir import INT64, Shape, Value
from nnjit.ir.symbolic import are_static, max_dim
from nnjit.ops import ranges
from nnjit.ops.padding import dilate
from nnjit.ops.stablehlo.dimensions import check_positive, get_remaining_axes, move_axes_to
from nnjit.ops.validation import check_per_axis
from nnjit.prims.views import reshape_to_static
from nnjit.support.errors import InvalidModelError


def broadcast_in_dim(x: Value, shape: Shape, broadcast_dimensions: Sequence[int]) -> Value:
    check_per_axis(x, broadcast_dimensions=broadcast_dimensions)
    new_axes = get_remaining_axes(len(shape), broadcast_dimensions, "broadcast_dimensions")
    expanded = prims.reshape(x, (*x.shape, *[1] * len(new_axes)))
    return prims.broadcast_to(move_axes_to(expanded, [*broadcast_dimensions, *new_axes]), shape)


def iota(shape: Shape, iota_dimension: int) -> Value:
    """Return int64 coordinates along `iota_dimension`, in a shape that broadcasts to `shape`."""
    get_remaining_axes(len(shape), [iota_dimension], "iota_dimension")
    return ranges.iota(shape[iota_dimension], INT64, trailing_axes=len(shape) - 1 - iota_dimension)


def slice_strided(
    x: Value, start_indices: Sequence[int], limit_indices: Sequence[int], strides: Sequence[int]
) -> Value:
    check_per_axis(x, start_indices=start_indices, limit_indices=limit_indices, strides=strides)
    check_positive(strides=strides)
    if not all(
        0 <= start <= limit <= size for start, limit, size in zip(start_indices, limit_indices, x.shape, strict=True)
    ):
        raise InvalidModelError(
            f"start_indices {list(start_indices)} and limit_indices {list(limit_indices)} "
            f"are not a range within shape {list(x.shape)}"
        )
    return prims.slice_axes(x, *map(slice, start_indices, limit_indices, strides, strict=True))


def pad(x: Value, fill: Value, low: Sequence[int], high: Sequence[int], interior: Sequence[int]) -> Value:
    """Insert `interior` elements between neighbours, then pad the edges. Negative edge padding crops."""
    check_per_axis(x, edge_padding_low=low, edge_padding_high=high, interior_padding=interior)
    if fill.size != 1 or fill.dtype != x.dtype:
        raise InvalidModelError(f"the padding value must be one {x.dtype}, not {fill.type}")
    shape = list(map(get_padded_size, x.shape, low, high, interior, strict=True))
    if min(interior, default=0) < 0 or any(size < 0 for size in shape):
        raise InvalidModelError(
            f"cannot pad shape {list(x.shape)} by low {list(low)}, high {list(high)} and interior {list(interior)}"
        )
    if any(interior) and min(*low, *high) < 0:
        x, shape = reshape_to_static(x), list(map(int, shape))
    if not are_static(x.shape):
        edges = [(max(before, 0), max(after, 0)) for before, after in zip(low, high, strict=True)]
        x = prims.pad(dilate(x, [gap + 1 for gap in interior], fill), edges, fill)
        for axis, (before, size) in enumerate(zip(low, shape, strict=True)):
            x = prims.slice_in_bounds(x, axis, max(-before, 0), size)
        return x
    # Crop before dilating, so that no intermediate tensor is larger than the result.
    crop_slices, widths = [], []
    for size, padded_size, before, gap in zip(x.shape, shape, low, interior, strict=True):
        step = gap + 1
        first, last = max(0, -(before // step)), min(size - 1, (padded_size - 1 - before) // step)
        if first > last:
            return prims.broadcast_to(prims.reshape(fill, ()), shape)
        crop_slices.append(slice(first, last + 1))
        widths.append((before + first * step, padded_size - 1 - (before + last * step)))
    return prims.pad(dilate(prims.slice_axes(x, *crop_slices), [gap + 1 for gap in interior], fill), widths, fill)


def get_padded_size(size: int, low: int, high: int, interior: int) -> int:
    return low + size + max_dim(size - 1, 0) * interior + high
