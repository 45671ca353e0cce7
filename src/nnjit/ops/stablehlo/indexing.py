"""GATHER, SCATTER and DYNAMIC_SLICE, as gathers and scatters of the longest contiguous rows."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from nnjit import prims
from nnjit.ir import INT64, UINT64, Shape, Value, constant, get_contiguous_strides, get_value_range
from nnjit.ir.symbolic import is_provably_equal
from nnjit.ops.conversion import cast_to_compute_type
from nnjit.ops.indexing import take
from nnjit.ops.ranges import iota
from nnjit.ops.reshaping import expand_dims, flatten, flatten_to_matrix, stack, unstack
from nnjit.ops.stablehlo.computation import Computation
from nnjit.ops.stablehlo.dimensions import check_ascending, get_remaining_axes, move_axes_to
from nnjit.ops.validation import check_per_axis, check_same_shape
from nnjit.prims import X
from nnjit.prims.views import is_empty
from nnjit.support.errors import InvalidModelError

_SKIPPED_ROW = -1  # `prims.scatter` ignores an index that is out of range


class GatherDimensions(NamedTuple):
    offset_dims: Sequence[int]
    collapsed_slice_dims: Sequence[int]
    start_index_map: Sequence[int]
    index_vector_dim: int


class ScatterDimensions(NamedTuple):
    update_window_dims: Sequence[int]
    inserted_window_dims: Sequence[int]
    scatter_dims_to_operand_dims: Sequence[int]
    index_vector_dim: int


class _StartIndices(NamedTuple):
    batch_shape: Shape
    by_axis: dict[int, Value]
    """For each indexed axis of the operand, int64 coordinates of shape `batch_shape`."""


def gather(x: Value, indices: Value, dimensions: GatherDimensions, slice_sizes: Sequence[int]) -> Value:
    """Start indices are clamped so that each slice is in bounds."""
    offset_dims, collapsed, index_map, index_vector_dim = dimensions
    starts = _split_index_vectors(indices, index_vector_dim, x.rank, index_map, "start_index_map")
    _check_slice_sizes(x, slice_sizes)
    check_ascending(offset_dims=offset_dims, collapsed_slice_dims=collapsed)
    window_axes = get_remaining_axes(x.rank, collapsed, "collapsed_slice_dims")
    if len(offset_dims) != len(window_axes) or any(slice_sizes[axis] != 1 for axis in collapsed):
        raise InvalidModelError(
            f"offset_dims {list(offset_dims)} and collapsed_slice_dims {list(collapsed)} "
            f"do not match slice_sizes {list(slice_sizes)}"
        )
    batch_dims = get_remaining_axes(len(starts.batch_shape) + len(offset_dims), offset_dims, "offset_dims")
    slices = _gather_slices(x, starts, slice_sizes)
    shape = (*starts.batch_shape, *(slice_sizes[axis] for axis in window_axes))
    return move_axes_to(prims.reshape(slices, shape), [*batch_dims, *offset_dims])


def dynamic_slice(x: Value, start_indices: Sequence[Value], slice_sizes: Sequence[int]) -> Value:
    _check_slice_sizes(x, slice_sizes)
    starts = dict(enumerate(_convert_scalar_indices(x, start_indices)))
    return prims.reshape(_gather_slices(x, _StartIndices((), starts), slice_sizes), slice_sizes)


def stack_start_indices(x: Value, start_indices: Sequence[Value]) -> Value:
    """Return one int64 vector, from one scalar for each axis of `x`."""
    scalars = _convert_scalar_indices(x, start_indices)
    return stack(scalars, 0) if scalars else prims.full((0,), 0, INT64)


def scatter(
    inputs: Sequence[Value], indices: Value, updates: Sequence[Value], dimensions: ScatterDimensions, body: Computation
) -> list[Value]:
    """Updates apply in row-major order. An element that falls out of bounds is skipped."""
    check_same_shape(*inputs)
    check_same_shape(*updates)
    inputs, updates = body.promote_operands(inputs, "inputs"), body.promote_operands(updates, "updates")
    shape = inputs[0].shape
    row_indices, row_axis, update_order = _locate_updates(shape, indices, updates[0].shape, dimensions)
    if is_empty(inputs[0]) or is_empty(updates[0]):
        return inputs
    targets = [flatten_to_matrix(x, row_axis) for x in inputs]
    rows = [prims.reshape(prims.transpose(x, update_order), (row_indices.size, targets[0].shape[1])) for x in updates]
    match body.match_combiner():
        case "set":
            results = [prims.scatter(x, row_indices, new) for x, new in zip(targets, rows, strict=True)]
        case None:
            results = _scatter_sequentially(targets, row_indices, rows, body)
        case combine:
            results = [
                prims.scatter(cast_to_compute_type(x), row_indices, cast_to_compute_type(new), combine).cast(x.dtype)
                for x, new in zip(targets, rows, strict=True)
            ]
    return [prims.reshape(x, shape) for x in results]


def _gather_slices(x: Value, starts: _StartIndices, sizes: Sequence[int]) -> Value:
    """Return the slices in row-major order of [batch, *sizes]."""
    # A start index along an axis that the slice spans is clamped to 0, so only the other axes need addressing.
    partial_axes = [axis for axis in range(x.rank) if not is_provably_equal(sizes[axis], x.shape[axis])]
    first, end = min(partial_axes, default=0), max(partial_axes, default=-1) + 1
    origins, offsets = prims.full(starts.batch_shape, 0, INT64), constant(0, INT64)
    for axis, stride in enumerate(get_contiguous_strides(x.shape[first:end]), first):
        offsets = expand_dims(offsets, -1) + iota(sizes[axis], INT64) * stride
        if axis in starts.by_axis:
            origins += (
                prims.clamp(starts.by_axis[axis], 0, prims.as_operand(x.shape[axis] - sizes[axis], INT64)) * stride
            )
    row_indices = prims.reshape(origins, (origins.size, 1)) + flatten(offsets)
    tables = prims.reshape(x, [math.prod(part) for part in (x.shape[:first], x.shape[first:end], x.shape[end:])])
    return prims.move_axis(take(tables, row_indices, 1), 1, 0)


def _locate_updates(
    shape: Shape, indices: Value, update_shape: Shape, dimensions: ScatterDimensions
) -> tuple[Value, int, list[int]]:
    """Split the operand into rows, which span the trailing axes that every window covers entirely.

    Return the row index of each update row, the first axis within a row, and the permutation of the update's axes
    that moves those within a row to the end.
    """
    window_dims, inserted, index_map, index_vector_dim = dimensions
    starts = _split_index_vectors(indices, index_vector_dim, len(shape), index_map, "scatter_dims_to_operand_dims")
    check_ascending(update_window_dims=window_dims, inserted_window_dims=inserted)
    window_axes = get_remaining_axes(len(shape), inserted, "inserted_window_dims")
    scatter_dims = get_remaining_axes(len(update_shape), window_dims, "update_window_dims")
    update_axis_of = dict(zip(window_axes, window_dims, strict=False))
    if (
        len(window_axes) != len(window_dims)
        or tuple(update_shape[axis] for axis in scatter_dims) != starts.batch_shape
        or any(update_shape[update_axis] > shape[axis] for axis, update_axis in update_axis_of.items())
    ):
        raise InvalidModelError(
            f"cannot scatter updates of shape {list(update_shape)} by indices {indices.type} into shape {list(shape)} "
            f"with update_window_dims {list(window_dims)} and inserted_window_dims {list(inserted)}"
        )
    sizes = [update_shape[update_axis_of[axis]] if axis in update_axis_of else 1 for axis in range(len(shape))]
    indexed = {axis: x for axis, x in starts.by_axis.items() if not x.is_constant or x.read().any()}
    row_axis = max(
        (axis + 1 for axis, size in enumerate(shape) if axis in indexed or not is_provably_equal(sizes[axis], size)),
        default=0,
    )
    inner_dims = [update_axis for axis, update_axis in update_axis_of.items() if axis >= row_axis]
    outer_dims = [axis for axis in range(len(update_shape)) if axis not in inner_dims]
    start_shape = [update_shape[axis] if axis in scatter_dims else 1 for axis in outer_dims]
    row_indices, is_in_bounds = constant(0, INT64), constant(True)
    for axis, stride in enumerate(get_contiguous_strides(shape[:row_axis])):
        coordinates = constant(0, INT64)
        if axis in update_axis_of:
            coordinates = iota(sizes[axis], INT64, outer_dims[::-1].index(update_axis_of[axis]))
        if axis in indexed:
            coordinates += prims.reshape(indexed[axis], start_shape)
            is_in_bounds &= coordinates.bitcast(UINT64) < shape[axis]
        row_indices += coordinates * stride
    row_indices = prims.select(is_in_bounds, row_indices, _SKIPPED_ROW)
    row_indices = prims.broadcast_to(row_indices, [update_shape[axis] for axis in outer_dims])
    return flatten(row_indices), row_axis, outer_dims + inner_dims


def _scatter_sequentially(
    targets: Sequence[Value], row_indices: Value, updates: Sequence[Value], body: Computation
) -> list[Value]:
    """Sort the updates by row and scan them, so that the loop carries one row and not the whole target.

    The last partial result for each row is the one that the final scatter keeps.
    """
    order = prims.top_indices(row_indices, row_indices.size)
    sorted_indices = prims.gather(row_indices, order)
    previous_indices = prims.slice_in_bounds(prims.pad(sorted_indices, [(1, 0)], _SKIPPED_ROW), 0, 0, order.size)
    old_rows = [prims.gather(x, sorted_indices) for x in targets]
    new_rows = [prims.gather(x, order) for x in updates]
    count = len(targets)

    def apply_update(accumulators: list[Value], elements: list[Value]) -> tuple[list[Value], list[Value]]:
        is_same_row, *rows = elements
        current = [prims.select(is_same_row, x, old) for x, old in zip(accumulators, rows[:count], strict=True)]
        results = body.apply(*current, *rows[count:])
        return results, results

    initial = [prims.full(x.shape[1:], 0, x.dtype) for x in targets]
    _, results = prims.loop(apply_update, initial, [sorted_indices.equal(previous_indices), *old_rows, *new_rows])
    return [prims.scatter(x, sorted_indices, rows) for x, rows in zip(targets, results, strict=True)]


def _split_index_vectors(
    indices: Value, index_vector_dim: int, operand_rank: int, index_map: Sequence[int], name: str
) -> _StartIndices:
    if not 0 <= index_vector_dim <= indices.rank:
        raise InvalidModelError(f"index_vector_dim {index_vector_dim} is out of range for indices {indices.type}")
    vectors = expand_dims(indices, -1) if index_vector_dim == indices.rank else indices
    get_remaining_axes(operand_rank, index_map, name)
    if len(index_map) != vectors.shape[index_vector_dim]:
        raise InvalidModelError(f"{name} {list(index_map)} must have {vectors.shape[index_vector_dim]} entries")
    components = map(_convert_indices, unstack(vectors, index_vector_dim, len(index_map)))
    batch_shape = vectors.shape[:index_vector_dim] + vectors.shape[index_vector_dim + 1 :]
    return _StartIndices(batch_shape, dict(zip(index_map, components, strict=True)))


def _convert_scalar_indices(x: Value, start_indices: Sequence[Value]) -> list[Value]:
    check_per_axis(x, start_indices=start_indices)
    for index in start_indices:
        if index.size != 1:
            raise InvalidModelError(f"each start index must be a scalar, not {index.type}")
    return [_convert_indices(prims.reshape(index, ())) for index in start_indices]


@prims.fused
def _convert_indices(indices: X) -> X:
    """Cast to int64, with saturation."""
    if indices.dtype.kind not in "iu":
        raise InvalidModelError(f"indices must have an integer type, not {indices.dtype}")
    return (prims.minimum(indices, get_value_range(INT64)[1]) if indices.dtype == UINT64 else indices).cast(INT64)


def _check_slice_sizes(x: Value, slice_sizes: Sequence[int]) -> None:
    check_per_axis(x, slice_sizes=slice_sizes)
    if not all(0 <= size <= limit for size, limit in zip(slice_sizes, x.shape, strict=True)):
        raise InvalidModelError(f"slice_sizes {list(slice_sizes)} must be within the operand's shape {list(x.shape)}")
