"""Segment reductions, which combine the rows that have the same segment id."""

import numpy as np

from nnjit import prims
from nnjit.ir import INT64, Value
from nnjit.ir.program import BoundedDynamicResult, Tracer
from nnjit.ops.indexing import as_indices
from nnjit.ops.reshaping import as_shape, flatten, flatten_to_matrix
from nnjit.prims.reductions import Combine, get_identity_element
from nnjit.support.errors import InvalidModelError


def reduce_segments(x: Value, ids: Value, segment_count: int, combine: Combine) -> Value:
    """Reduce rows by id, ignoring ids out of range. An empty segment gets the identity, clamped to a finite value."""
    if x.shape[: ids.rank] != ids.shape:
        raise InvalidModelError(f"segment ids {ids.type} do not match the first axes of {x.type}")
    identity = np.nan_to_num(np.array(get_identity_element(combine, x.dtype), x.dtype))
    target = prims.full(as_shape((segment_count, *x.shape[ids.rank :])), identity, x.dtype)
    rows = prims.scatter(
        flatten_to_matrix(target, 1), flatten(as_indices(ids)), flatten_to_matrix(x, ids.rank), combine
    )
    return prims.reshape(rows, target.shape)


def unsorted_segment_reduce(tracer: Tracer, x: Value, ids: Value, segment_count: int, combine: Combine) -> Value:
    """Reduce rows by id. Negative ids are ignored, and an id of `segment_count` or more fails the run."""
    tracer.require(
        ids.cast(INT64) < segment_count, f"segment id {{}} is out of range: there are {segment_count} segments", ids
    )
    return reduce_segments(x, ids, segment_count, combine)


def sorted_segment_sum(tracer: Tracer, x: Value, ids: Value) -> BoundedDynamicResult:
    if ids.rank != 1:
        raise InvalidModelError(f"segment ids must be a vector, not {ids.type}")
    int64_ids = as_indices(ids).cast(INT64)
    previous = prims.slice_axis(prims.pad(int64_ids, [(1, 0)], -1), 0, 0, ids.size)
    is_consecutive = (int64_ids >= prims.maximum(previous, 0)) & (int64_ids <= previous + 1)
    tracer.require(is_consecutive, "segment ids must start at 0 and rise by at most 1, but {} does not", ids)
    count = prims.reduce(prims.pad(int64_ids + 1, [(1, 0)]), "max", keep_axes=False)
    return BoundedDynamicResult(reduce_segments(x, ids, ids.size, "add"), count)
