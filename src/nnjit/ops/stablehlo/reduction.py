"""REDUCE and REDUCE_WINDOW.

The specification allows any association of the elements, but keeps their order. So a body need not be commutative.
"""

import math
from collections.abc import Sequence

from nnjit import prims
from nnjit.ir import Value
from nnjit.ir.symbolic import estimate_dim, is_provably_equal, is_static
from nnjit.ops.conversion import cast_to_compute_type
from nnjit.ops.reduction import cumulative_sum, reduce_unquantized
from nnjit.ops.reshaping import replace_axis, split_shape_at_axis
from nnjit.ops.stablehlo.computation import Computation
from nnjit.ops.stablehlo.dimensions import check_positive, get_remaining_axes
from nnjit.ops.stablehlo.windows import WindowDimension, pad_base, view_windows
from nnjit.ops.validation import check_per_axis, check_same_shape
from nnjit.prims.views import is_empty, limit_step
from nnjit.support.errors import InvalidModelError

_MAX_FOLD_OPERANDS = 8  # of one elementwise primitive
_MAX_DIRECT_OVERLAP = 8  # windows that read an element; beyond it, sharing partial results is faster


def reduce(
    inputs: Sequence[Value], init_values: Sequence[Value], dimensions: Sequence[int], body: Computation
) -> list[Value]:
    inputs, init_values = _promote_operands(inputs, init_values, body)
    shape, axes = inputs[0].shape, tuple(sorted(dimensions))
    kept_axes = get_remaining_axes(len(shape), dimensions, "dimensions")
    result_shape = [shape[axis] for axis in kept_axes]
    if is_empty(inputs[0]):
        return [prims.broadcast_to(x, result_shape) for x in init_values]
    if (combine := body.match_combiner()) and combine != "set":
        results = [reduce_unquantized(x, combine, axes) for x in inputs]
    else:
        matrix_shape = (int(math.prod(shape[axis] for axis in axes)), math.prod(result_shape))
        if not matrix_shape[0]:
            return [prims.broadcast_to(x, result_shape) for x in init_values]
        results = _reduce_rows(
            [prims.reshape(prims.transpose(x, [*axes, *kept_axes]), matrix_shape) for x in inputs], body
        )
    return body.fold([init_values, [prims.reshape(x, result_shape) for x in results]])


def reduce_window(
    inputs: Sequence[Value], init_values: Sequence[Value], window: Sequence[WindowDimension], body: Computation
) -> list[Value]:
    """Reduce one axis at a time."""
    inputs, init_values = _promote_operands(inputs, init_values, body)
    check_per_axis(inputs[0], window_dimensions=window)
    check_positive(window_dimensions=[dimension.size for dimension in window])
    shape = [dimension.count_windows(size) for dimension, size in zip(window, inputs[0].shape, strict=True)]
    if is_provably_equal(math.prod(shape), 0):
        return [prims.full(shape, 0, x.dtype) for x in inputs]
    combine = body.match_combiner()
    if (
        combine == "add"
        and len(inputs) == 1
        and (sums := _lower_as_cumulative_sum(inputs[0], init_values[0], window)) is not None
    ):
        return [sums]
    results = [pad_base(x, fill, window) for x, fill in zip(inputs, init_values, strict=True)]
    # Only the last axis first keeps the order. Where that is free, the first is faster: it has the longest rows.
    is_commutative = combine not in (None, "set")
    for axis, dimension in list(enumerate(window))[:: 1 if is_commutative else -1]:
        reduced = _reduce_axis([prims.reshape(x, split_shape_at_axis(x, axis)) for x in results], dimension, body)
        results = [prims.reshape(x, replace_axis(results[0], axis, shape[axis])) for x in reduced]
    return body.fold([init_values, results])


def _promote_operands(
    inputs: Sequence[Value], init_values: Sequence[Value], body: Computation
) -> tuple[list[Value], list[Value]]:
    check_same_shape(*inputs)
    for x in init_values:
        if x.size != 1:
            raise InvalidModelError(f"each init value must be a scalar, not {x.type}")
    scalars = [prims.reshape(x, ()) for x in init_values]
    return body.promote_operands(inputs, "inputs"), body.promote_operands(scalars, "init values")


def _get_fold_width(body: Computation) -> int:
    return max(2, _MAX_FOLD_OPERANDS // len(body.results))


def _reduce_rows(matrices: list[Value], body: Computation) -> list[Value]:
    """Fold runs of adjacent rows, level by level, until one row is left."""

    def fold_runs(start: int, stop: int, width: int) -> list[Value]:
        return body.fold([[prims.slice_axis(x, 0, start + n, stop, width) for x in matrices] for n in range(width)])

    while (length := matrices[0].shape[0]) > 1:
        width = min(length, _get_fold_width(body))
        remainder = length % width
        parts = [fold_runs(0, length - remainder, width)]
        if remainder:
            parts.append(fold_runs(length - remainder, length, remainder))
        matrices = [prims.concatenate(pieces, 0) for pieces in zip(*parts, strict=True)]
    return matrices


def _reduce_axis(blocks: list[Value], dimension: WindowDimension, body: Computation) -> list[Value]:
    """Reduce the windows along the middle axis of tensors of rank 3."""
    count, step = dimension.count_windows_in_padded(blocks[0].shape[1]), dimension.window_dilation

    def slice_windows(values: Sequence[Value], element: int) -> list[Value]:
        stride = limit_step(dimension.stride, values[0].shape[1])
        return [prims.slice_in_bounds(x, 1, element * step, count, stride) for x in values]

    if dimension.size <= _get_fold_width(body):
        return body.fold([slice_windows(blocks, element) for element in range(dimension.size)])
    is_sparse = estimate_dim(count) * dimension.size <= _MAX_DIRECT_OVERLAP * estimate_dim(blocks[0].shape[1])
    if is_sparse and (combine := body.match_combiner()) and combine != "set":
        return [reduce_unquantized(view_windows(x, 1, dimension), combine, (2,)) for x in blocks]
    # Each position of `blocks` holds the reduction of `span` elements. A window is one such run for each set bit.
    runs, covered = [], 0
    for bit in range(dimension.size.bit_length()):
        span = 1 << bit
        if dimension.size & span:
            runs.append(slice_windows(blocks, covered))
            covered += span
        if covered < dimension.size:
            halves = [(0, -span * step), (span * step, None)]
            blocks = body.fold([[prims.slice_axis(x, 1, *half) for x in blocks] for half in halves])
    return body.fold(runs)


def _lower_as_cumulative_sum(x: Value, init_value: Value, window: Sequence[WindowDimension]) -> Value | None:
    """JAX writes a cumulative sum as a window as long as the axis, padded on one side."""
    axes = [axis for axis, dimension in enumerate(window) if dimension != WindowDimension()]
    if len(axes) != 1 or not init_value.is_constant or init_value.read() != 0:
        return None
    size = x.shape[axes[0]]
    forward, backward = WindowDimension(size, low=size - 1), WindowDimension(size, high=size - 1)
    if not is_static(size) or window[axes[0]] not in (forward, backward):
        return None
    return cumulative_sum(cast_to_compute_type(x), axes[0], False, window[axes[0]] == backward).cast(x.dtype)
