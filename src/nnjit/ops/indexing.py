"""Gather and scatter operators. Indices that come from data are bounds-checked on each run."""

import math
from collections.abc import Sequence

import numpy as np

from nnjit import prims
from nnjit.ir import BOOL, INT32, INT64, Shape, Value, constant, get_contiguous_strides
from nnjit.ir.program import Tracer
from nnjit.ir.symbolic import get_upper_bound, is_provably_at_least, min_dim
from nnjit.ops.ranges import iota
from nnjit.ops.reshaping import as_shape, expand_dims, flatten, flatten_to_matrix, replace_axis
from nnjit.prims import X
from nnjit.prims.views import undo_transpose
from nnjit.support.errors import InvalidModelError


def as_indices(indices: Value) -> Value:
    """Convert signed integer indices to int32, unless they are int64."""
    if indices.dtype.kind != "i":
        raise InvalidModelError(f"indices must be signed integers, not {indices.type}")
    return indices if indices.dtype == INT64 else indices.cast(INT32)


def require_in_range(tracer: Tracer, indices: Value, count: int, name: str = "index") -> Value:
    """Return `indices`, with a run-time assertion that all of them are in [0, `count`)."""
    indices = as_indices(indices)
    max_index = prims.as_operand(
        min_dim(count - 1, np.iinfo(indices.dtype).max) if indices.dtype == INT32 else count - 1, indices.dtype
    )
    tracer.require(_is_in_range(indices, max_index), f"{name} {{}} is out of range [0, {count})", indices)
    return indices


@prims.fused
def _is_in_range(index: X, max_index: X | int) -> X:
    return (index >= 0) & (index <= max_index)


def gather(tracer: Tracer, x: Value, indices: Value, axis: int = 0, batch_axes: int = 0) -> Value:
    """Gather along `axis`. The first `batch_axes` axes are shared by `x` and `indices`."""
    axis = prims.normalize_axis(axis, x.rank)
    batch_rank = batch_axes + indices.rank if batch_axes < 0 else batch_axes
    if not 0 <= batch_rank <= min(axis, indices.rank) or x.shape[:batch_rank] != indices.shape[:batch_rank]:
        raise InvalidModelError(
            f"cannot gather along axis {axis} of {x.type} by {indices.type} with {batch_axes} batch axes"
        )
    return take(x, require_in_range(tracer, indices, x.shape[axis]), axis, batch_rank)


def take(x: Value, indices: Value, axis: int, batch_axes: int = 0) -> Value:
    """Like `gather`, for indices that are known to be in range."""
    shape = replace_axis(x, axis, *indices.shape[batch_axes:])
    if batch_axes:
        batch_size, middle_size = math.prod(x.shape[:batch_axes]), math.prod(x.shape[batch_axes:axis])
        row_offsets = prims.reshape(iota(batch_size * middle_size, INT64) * x.shape[axis], (batch_size, middle_size, 1))
        rows = row_offsets + expand_dims(flatten_to_matrix(indices, batch_axes), 1).cast(INT64)
        return prims.reshape(prims.gather(flatten_to_matrix(x, axis + 1), rows), shape)
    if index_range := _as_range(indices, x.shape[axis]):
        return prims.reshape(prims.slice_in_bounds(x, axis, index_range.start, indices.size, index_range.step), shape)
    return prims.gather(x, indices, axis)


def _as_range(indices: Value, count: int) -> range | None:
    """Return constant, evenly spaced indices as a range, so that the gather can be a view."""
    if not indices.is_constant or not 0 < indices.size <= get_upper_bound(count):
        return None
    values = indices.read().ravel()
    step = int(values[1] - values[0]) if values.size > 1 else 1
    if step == 0 or (np.diff(values) != step).any() or values.min() < 0 or values.max() >= count:
        return None
    return range(int(values[0]), int(values[-1]) + step, step)


def ravel_coordinates(tracer: Tracer, coordinates: Value, shape: Shape) -> Value:
    """Convert the last axis of `coordinates`, which indexes the leading axes of `shape`, to a flat index."""
    if not coordinates.rank or coordinates.shape[-1] > len(shape):
        raise InvalidModelError(f"indices {coordinates.type} are not coordinates in shape {list(shape)}")
    sizes = shape[: coordinates.shape[-1]]
    int64_coordinates = as_indices(coordinates).cast(INT64)
    is_in_range = (int64_coordinates >= 0) & (int64_coordinates < constant(sizes, INT64))
    tracer.require(is_in_range, f"index {{}} is out of range for shape {list(shape)}", int64_coordinates)
    return prims.reduce(int64_coordinates * constant(get_contiguous_strides(sizes), INT64), "add", -1, keep_axes=False)


def gather_nd(tracer: Tracer, x: Value, coordinates: Value) -> Value:
    rows = ravel_coordinates(tracer, coordinates, x.shape)
    depth = coordinates.shape[-1]
    return prims.reshape(take(flatten_to_matrix(x, depth), rows, 0), rows.shape + x.shape[depth:])


def scatter_nd(tracer: Tracer, coordinates: Value, updates: Value, shape: Sequence[int]) -> Value:
    """Add `updates` at `coordinates` to a zero tensor of `shape`."""
    zeros = prims.full(as_shape(shape), 0, updates.dtype)
    rows = ravel_coordinates(tracer, coordinates, zeros.shape)
    depth = coordinates.shape[-1]
    if updates.shape != rows.shape + zeros.shape[depth:]:
        raise InvalidModelError(
            f"updates {updates.type} do not match indices {coordinates.type} and shape {list(shape)}"
        )
    target, update_rows = flatten_to_matrix(zeros, depth), flatten_to_matrix(updates, rows.rank)
    return prims.reshape(
        prims.scatter(target, flatten(rows), update_rows, "max" if update_rows.dtype == BOOL else "add"), shape
    )


def sparse_to_dense(tracer: Tracer, coordinates: Value, shape: Sequence[int], values: Value, default: Value) -> Value:
    """Write `values`, which may be a scalar, at `coordinates`. For a duplicate coordinate the last value is kept."""
    if coordinates.rank < 2:
        coordinates = prims.reshape(coordinates, (coordinates.size, 1))
    if coordinates.shape[1:] != (len(shape),) or values.shape not in ((), coordinates.shape[:1]):
        raise InvalidModelError(f"values {values.type} and indices {coordinates.type} do not match shape {list(shape)}")
    dense = fill(shape, default)
    rows = ravel_coordinates(tracer, coordinates, dense.shape)
    return prims.reshape(prims.scatter(flatten(dense), rows, prims.broadcast_to(values, rows.shape)), shape)


def fill(shape: Sequence[int], element: Value) -> Value:
    return prims.broadcast_to(prims.reshape(element, ()), as_shape(shape))


def one_hot(indices: Value, depth: int, on: Value, off: Value, axis: int) -> Value:
    """Encode `indices` along a new `axis`. An index out of range produces only `off` values."""
    axis = prims.normalize_axis(axis, indices.rank + 1)
    as_shape([depth])
    indices = as_indices(indices)
    classes = iota(depth, indices.dtype, indices.rank - axis)
    return _select_if_equal(expand_dims(indices, axis), classes, prims.reshape(on, ()), prims.reshape(off, ()))


@prims.fused
def _select_if_equal(a: X, b: X, if_equal: X, otherwise: X) -> X:
    return prims.select(a.equal(b), if_equal, otherwise)


def set_diagonal(matrices: Value, diagonal: Value) -> Value:
    if matrices.rank < 2 or diagonal.shape != (*matrices.shape[:-2], min_dim(*matrices.shape[-2:])):
        raise InvalidModelError(f"diagonal {diagonal.type} does not match input {matrices.type}")
    rows, columns = matrices.shape[-2:]
    if is_provably_at_least(rows, columns):
        entries = expand_dims(diagonal, -2)
    else:  # A gather clamps the indices of any rows below the diagonal.
        entries = expand_dims(
            diagonal if is_provably_at_least(columns, rows) else prims.gather(diagonal, iota(rows), -1), -1
        )
    return _select_if_equal(iota(rows, trailing_axes=1), iota(columns), entries, matrices)


def make_diagonal_matrix(diagonal: Value) -> Value:
    return set_diagonal(prims.full(diagonal.shape + diagonal.shape[-1:], 0, diagonal.dtype), diagonal)


def reverse_sequences(tracer: Tracer, x: Value, lengths: Value, time_axis: int, batch_axis: int) -> Value:
    """Reverse the first `lengths[b]` time steps of each batch entry b."""
    axes = prims.normalize_axis(batch_axis, x.rank), prims.normalize_axis(time_axis, x.rank)
    if axes[0] == axes[1] or lengths.shape != (x.shape[axes[0]],):
        raise InvalidModelError(
            f"cannot reverse axis {time_axis} of {x.type} by lengths {lengths.type} along axis {batch_axis}"
        )
    step_count = x.shape[axes[1]]
    ends = expand_dims(require_in_range(tracer, lengths, step_count + 1, "sequence length"), 1)
    time_steps = iota(step_count, ends.dtype)
    order = [*axes, *(axis for axis in range(x.rank) if axis not in axes)]
    result = take(
        prims.transpose(x, order), prims.select(time_steps < ends, ends - 1 - time_steps, time_steps), 1, batch_axes=1
    )
    return undo_transpose(result, order)
