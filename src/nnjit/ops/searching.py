"""Sorting and searching: top-k, binary search, nonzero and unique."""

import functools

import numpy as np

from nnjit import prims
from nnjit.ir import BOOL, FLOAT32, INT32, Value, constant, get_value_range
from nnjit.ir.program import BoundedDynamicResult
from nnjit.ir.symbolic import is_static
from nnjit.ops.indexing import take
from nnjit.ops.ranges import iota
from nnjit.prims import X
from nnjit.prims.nonzero import find_nonzero
from nnjit.support.errors import InvalidModelError


def top_k(x: Value, count: int) -> tuple[Value, Value]:
    """Return the `count` largest values of the last axis and their indices. Ties go to the lower index; NaN is last."""
    indices = prims.top_indices(_compute_sort_key(x), count)
    return take(x, indices, x.rank - 1, batch_axes=x.rank - 1), indices


@prims.fused
def _compute_sort_key(x: X) -> X:
    """Map elements to integers with the same order."""
    if x.dtype.kind != "f":
        return x
    real = x.cast(FLOAT32)
    bits = real.bitcast(INT32)
    int32_min, int32_max = get_value_range(INT32)
    magnitude = bits & int32_max
    return prims.select(real.equal(real), prims.select(bits < 0, -magnitude, magnitude), int32_min)


def search_sorted(sorted_values: Value, x: Value) -> Value:
    """For each element of `x`, count the elements of `sorted_values` that do not exceed it, by binary search.

    The last axis of `sorted_values` is searched. Its other axes are batch axes, and lead the axes of `x`.
    """
    length, batch_axes = sorted_values.shape[-1], sorted_values.rank - 1

    def bisect(count: Value, step: Value | int) -> Value:
        pivot = take(sorted_values, prims.minimum(count + (step - 1), length - 1), batch_axes, batch_axes)
        return _bisect_step(count, x, pivot, step, prims.as_operand(length, INT32))

    zeros = prims.full(x.shape, 0, INT32)
    if is_static(length):
        return functools.reduce(bisect, [2**bit for bit in reversed(range(length.bit_length()))], zeros)
    steps = constant(2 ** np.arange(30, -1, -1), INT32)
    return prims.loop(lambda counts, step: ([bisect(counts[0], step[0])], []), [zeros], [steps])[0][0]


@prims.fused
def _bisect_step(count: X, x: X, pivot: X, step: X | int, length: X | int) -> X:
    return prims.select((x < pivot) | (count > length - step), count, count + step)


def bucketize(x: Value, boundaries: tuple[float, ...]) -> Value:
    edges = np.array(boundaries, FLOAT32)
    if not (edges[:-1] <= edges[1:]).all():
        raise InvalidModelError(f"boundaries {edges.tolist()} are not in ascending order")
    real = x if x.dtype.kind == "f" else x.cast(FLOAT32)
    return search_sorted(constant(edges, real.dtype), real)


def nonzero(x: Value) -> BoundedDynamicResult:
    """Return the coordinates of the non-zero elements, in row-major order."""
    return BoundedDynamicResult(*find_nonzero(x.cast(BOOL)))


def unique(x: Value) -> tuple[BoundedDynamicResult, Value]:
    """Return the distinct elements in order of first occurrence, and each element's index among them."""
    if x.rank != 1:
        raise InvalidModelError(f"input must have rank 1, not {x.type}")
    sorted_values, order = top_k(x, x.size)
    starts_group = ~prims.slice_axis(sorted_values, 0, 1, None).equal(prims.slice_axis(sorted_values, 0, None, -1))
    group = prims.cumulative_sum(prims.pad(starts_group.cast(INT32), [(1, 0)]), 0)
    group = prims.slice_in_bounds(group, 0, 0, x.size)
    first_of_group = prims.scatter(prims.broadcast_to(constant(x.size, INT32), x.shape), group, order, "min")
    first_equal = prims.scatter(order, order, prims.gather(first_of_group, group))
    is_first = first_equal.equal(iota(x.size))
    return _compact(x, is_first), prims.gather(_compute_compacted_indices(is_first), first_equal)


def _compute_compacted_indices(mask: Value) -> Value:
    """Return each element's destination when those outside `mask` are removed.

    The removed elements all map to the last index, which is unused if there are any. That avoids an unpredictable
    branch.
    """
    return prims.select(mask, prims.cumulative_sum(mask.cast(INT32), 0) - 1, mask.size - 1)


def _compact(x: Value, mask: Value) -> BoundedDynamicResult:
    rows = prims.scatter(x, _compute_compacted_indices(mask), x)
    return BoundedDynamicResult(rows, prims.reduce(mask.cast(INT32), "add", keep_axes=False))
