"""Slicing. A slice is a view, whose start and size may be symbolic.

If only the start comes from data, the slice is a gather instead, so that its shape is known before the run.
"""

from collections.abc import Sequence
from typing import NamedTuple

from nnjit import prims
from nnjit.ir import INT64, Value, constant, get_contiguous_strides
from nnjit.ir.program import Tracer
from nnjit.ir.symbolic import are_static, indicate_less, is_expected_at_least, is_provably_equal, max_dim, min_dim
from nnjit.ops.indexing import as_indices, gather, take
from nnjit.ops.ranges import iota
from nnjit.ops.reshaping import expand_dims, flatten, flatten_to_matrix, squeeze
from nnjit.ops.validation import check_per_axis
from nnjit.prims.views import resolve_slice
from nnjit.support.errors import InvalidModelError


class SliceMasks(NamedTuple):
    """The masks of a strided slice. Bit i of each applies to entry i of begin, end and strides."""

    begin: int = 0  # Ignore begin, and start at the first element.
    end: int = 0  # Ignore end, and continue to the last element.
    shrink: int = 0  # Take one element, and remove the axis.
    new_axis: int = 0
    ellipsis: int = 0

    def get_entry_flags(self, entry: int) -> SliceMasks:
        return SliceMasks(*(mask >> entry & 1 for mask in self))


def slice_block(tracer: Tracer, x: Value, begin: Value, sizes: Sequence[int]) -> Value:
    """Return the block of `sizes` that starts at `begin`. A size of -1 extends to the end of its axis."""
    check_per_axis(x, size=sizes)
    _check_entries(x.rank, begin=begin)
    if are_static(sizes) and -1 not in sizes and not tracer.depends_only_on_shapes(begin):
        return _dynamic_slice(tracer, x, begin, sizes)
    starts, result = tracer.read_sizes(begin), x
    for axis, (start, size, length) in enumerate(zip(starts, sizes, x.shape, strict=True)):
        count = size if is_expected_at_least(size, 0) else length - start
        if not (start >= 0 and size >= -1 and count >= 0 and start + count <= length):
            raise InvalidModelError(f"slice with begin {starts} and size {list(sizes)} is out of bounds for {x.type}")
        result = prims.slice_in_bounds(result, axis, start, count)
    return result


def _dynamic_slice(tracer: Tracer, x: Value, begin: Value, sizes: Sequence[int]) -> Value:
    max_starts = _get_max_starts(x, sizes)
    starts = begin.cast(INT64)
    message = f"slice with begin index {{}} and size {list(sizes)} is out of bounds for {x.type}"
    tracer.require((starts >= 0) & (starts <= max_starts), message, starts)
    rows = _compute_block_rows(x, starts, sizes)
    return prims.reshape(take(flatten_to_matrix(x, rows.rank), rows, 0), sizes)


def update_block(x: Value, update: Value, begin: Value) -> Value:
    """Return `x` with `update` written at `begin`, which is clamped so that the update is in bounds."""
    _check_entries(x.rank, start_indices=begin)
    check_per_axis(x, update_shape=update.shape)
    _get_max_starts(x, update.shape)
    return prims.update_slice(x, update, flatten(begin))


def _get_max_starts(x: Value, sizes: Sequence[int]) -> Value:
    """Return the largest valid start along each axis for a block of `sizes`."""
    if not all(0 <= size <= length for size, length in zip(sizes, x.shape, strict=True)):
        raise InvalidModelError(f"block size {list(sizes)} is out of bounds for {x.type}")
    return constant([length - size for size, length in zip(sizes, x.shape, strict=True)], INT64)


def _compute_block_rows(x: Value, starts: Value, sizes: Sequence[int]) -> Value:
    """Return the indices of the rows of `x` in a block. A row spans the trailing axes that the block covers fully."""
    axes = max((axis + 1 for axis in range(x.rank) if not is_provably_equal(sizes[axis], x.shape[axis])), default=0)
    strides = get_contiguous_strides(x.shape[:axes])
    offsets = constant(0, INT64)
    for size, stride in zip(sizes, strides, strict=False):
        offsets = expand_dims(offsets, -1) + iota(size, INT64) * stride
    first = prims.reduce(prims.slice_axis(flatten(starts), 0, 0, axes) * constant(strides, INT64), "add", 0, False)
    return first + offsets


def strided_slice(
    tracer: Tracer,
    x: Value,
    begin: Value,
    end: Value,
    strides: Sequence[int],
    masks: SliceMasks,
    relative_end: bool = False,
) -> Value:
    """Slice as NumPy's basic indexing does. With `relative_end`, each end is an offset from its begin."""
    _check_entries(len(strides), begin=begin, end=end)
    entry_flags = _decode_masks(x, len(strides), masks)
    axis = 0
    for entry, flags in enumerate(entry_flags):
        if flags.ellipsis:
            axis = x.rank - sum(not later_flags.new_axis for later_flags in entry_flags[entry + 1 :])
        elif flags.new_axis:
            x = expand_dims(x, axis)
            axis += 1
        elif strides[entry] == 0:
            raise InvalidModelError(f"strides {list(strides)} must not be 0")
        elif flags.shrink:
            first_index = constant(0 if strides[entry] > 0 else -1, INT64)
            x = _select_index(tracer, x, axis, first_index if flags.begin else _get_entry(begin, entry))
        elif relative_end and not (flags.begin or flags.end or tracer.depends_only_on_shapes(begin)):
            step_count = max_dim(0, -(-tracer.read_sizes(end)[entry] // strides[entry]))
            first = _normalize_index(_get_entry(begin, entry), x.shape[axis])
            x = gather(tracer, x, first + iota(step_count, INT64) * strides[entry], axis)
            axis += 1
        else:
            start = None if flags.begin else tracer.read_sizes(begin)[entry]
            stop = None if flags.end else tracer.read_sizes(end)[entry]
            if relative_end and stop is not None:
                origin, _, _ = resolve_slice(slice(start, None, strides[entry]), x.shape[axis])
                stop += min_dim(max_dim(origin, -1), x.shape[axis])
            x = prims.slice_axis(x, axis, start, stop, strides[entry])
            axis += 1
    return x


def require_unit_shrink_axes(
    tracer: Tracer, x: Value, begin: Value, end: Value, strides: Sequence[int], masks: SliceMasks
) -> None:
    """Assert NNAPI's rule that each shrunk axis selects exactly one element. LiteRT ignores the end of such an axis."""
    for axis, (size, stride) in enumerate(zip(x.shape, strides, strict=True)):
        flags = masks.get_entry_flags(axis)
        if flags.shrink:
            if stride < 0:
                raise InvalidModelError(
                    f"shrink_axis_mask selects axis {axis}, so its stride must be positive, not {stride}"
                )
            start = constant(0, INT64) if flags.begin else _normalize_index(_get_entry(begin, axis), size)
            stop = (
                constant(size, INT64)
                if flags.end
                else prims.minimum(_normalize_index(_get_entry(end, axis), size), size)
            )
            extent = stop - start
            message = f"shrink_axis_mask selects axis {axis}, so end - begin must cover one element, not {{}}"
            tracer.require((extent > 0) & (extent <= stride), message, extent)


def _decode_masks(x: Value, count: int, masks: SliceMasks) -> list[SliceMasks]:
    entry_flags = [masks.get_entry_flags(entry) for entry in range(count)]
    if sum(flags.ellipsis for flags in entry_flags) > 1:
        raise InvalidModelError(f"ellipsis mask {masks.ellipsis:#b} has more than one ellipsis")
    sliced_axes = sum(not (flags.ellipsis or flags.new_axis) for flags in entry_flags)
    if sliced_axes > x.rank:
        raise InvalidModelError(f"cannot slice {sliced_axes} axes of {x.type}")
    return entry_flags


def _get_entry(entries: Value, index: int) -> Value:
    return squeeze(prims.slice_axis(entries, 0, index, index + 1))


def _select_index(tracer: Tracer, x: Value, axis: int, index: Value) -> Value:
    size = x.shape[axis]
    if tracer.depends_only_on_shapes(index):
        (position,) = tracer.read_sizes(index)
        if not -size <= position < size:
            raise InvalidModelError(f"index {position} is out of range for an axis of size {size}")
        return squeeze(prims.slice_in_bounds(x, axis, position + size * indicate_less(position, 0), 1), [axis])
    return gather(tracer, x, _normalize_index(index, size), axis)


def _normalize_index(index: Value, size: int) -> Value:
    """Wrap a negative index. An index out of range is unchanged, so that the error message shows it."""
    int64_index = index.cast(INT64)
    return prims.select((int64_index < 0) & (int64_index >= -size), int64_index + size, int64_index)


def _check_entries(count: int, **parameters: Value) -> None:
    for name, entries in parameters.items():
        if as_indices(entries).shape != (count,):
            raise InvalidModelError(f"{name} must have shape [{count}], not {list(entries.shape)}")
