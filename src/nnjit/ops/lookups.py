"""Embedding and hash table lookups."""

import enum
import math
from collections.abc import Sequence

from nnjit import prims
from nnjit.ir import FLOAT32, UINT8, Value
from nnjit.ir.program import Tracer
from nnjit.ops.indexing import gather, ravel_coordinates, require_in_range, take
from nnjit.ops.reshaping import as_shape, expand_dims, flatten_to_matrix
from nnjit.ops.searching import search_sorted
from nnjit.ops.segments import reduce_segments
from nnjit.support.errors import InvalidModelError


class Combiner(enum.Enum):
    """The divisor of each weighted sum of embedding rows."""

    SUM = "nothing"
    MEAN = "the sum of its weights"
    SQRTN = "the Euclidean norm of its weights"


def embedding_lookup(tracer: Tracer, ids: Value, table: Value, is_tied: bool = False) -> Value:
    """With `is_tied`, the table is also the weights of a fully connected layer."""
    if ids.rank != 1 or table.rank < 2:
        raise InvalidModelError(f"ids must have rank 1 and the table rank 2 or more, not {ids.type} and {table.type}")
    if is_tied:
        return prims.gather(table, require_in_range(tracer, ids, table.shape[0]), is_tied=True)
    return gather(tracer, table, ids)


def quantized_embedding_lookup(tracer: Tracer, ids: Value, table: Value, scales: Value, is_tied: bool) -> Value:
    """Gather rows of `table` and dequantise only those. `scales` has one element, or one for each row."""
    rows = embedding_lookup(tracer, ids, table, is_tied)
    if scales.size not in (1, table.shape[0]):
        raise InvalidModelError(
            f"scales {scales.type} must have one element, or one for each row of table {table.type}"
        )
    factors = scales if scales.size == 1 else take(scales, ids, 0)
    return rows.cast(FLOAT32) * prims.reshape(factors, (factors.size, *[1] * (rows.rank - 1)))


def sparse_embedding_lookup(
    tracer: Tracer,
    ids: Value,
    coordinates: Value,
    dense_shape: Sequence[int],
    weights: Value,
    table: Value,
    combiner: Combiner,
) -> Value:
    """Compute weighted sums of rows. `ids` and `weights` form a sparse tensor, which is summed over its last axis."""
    rows = embedding_lookup(tracer, ids, table)
    if not dense_shape or weights.shape != ids.shape or coordinates.shape != (ids.size, len(dense_shape)):
        raise InvalidModelError(
            f"ids {ids.type}, indices {coordinates.type} and weights {weights.type} "
            f"are not a sparse tensor of shape {list(dense_shape)}"
        )
    result = prims.full(as_shape((*dense_shape[:-1], *table.shape[1:])), 0, FLOAT32)
    bag_shape = tuple(dense_shape[:-1])
    bags = ravel_coordinates(tracer, prims.slice_axis(coordinates, 1, 0, -1), bag_shape)

    def sum_by_bag(x: Value) -> Value:
        return reduce_segments(x, bags, math.prod(bag_shape), "add")

    column = expand_dims(weights, 1)
    sums = sum_by_bag(flatten_to_matrix(rows, 1) * column)
    if combiner is not Combiner.SUM:
        divisors = sum_by_bag(column) if combiner is Combiner.MEAN else prims.sqrt(sum_by_bag(column * column))
        is_nonempty = sum_by_bag(prims.full(column.shape, 1, FLOAT32)) > 0
        sums = prims.select(is_nonempty, sums / divisors, sums)
    return prims.reshape(sums, result.shape)


def hashtable_lookup(tracer: Tracer, queries: Value, keys: Value, table: Value) -> tuple[Value, Value]:
    """Return the row for each of `queries`, or zeros if absent, and a uint8 hit flag. `keys` must be sorted."""
    if queries.rank != 1 or keys.rank != 1 or keys.dtype != queries.dtype or table.shape[:1] != keys.shape:
        raise InvalidModelError(
            f"lookups {queries.type} and keys {keys.type} must be vectors of one dtype, "
            f"and values {table.type} must have one row for each key"
        )
    next_keys = prims.slice_axis(keys, 0, 1, None)
    tracer.require(
        prims.slice_axis(keys, 0, 0, -1) <= next_keys, "keys must be in ascending order, but {} is not", next_keys
    )
    count = search_sorted(keys, queries)
    is_found = (count > 0) & prims.gather(keys, count - 1).equal(queries)
    rows = prims.gather(table, count - 1)
    return prims.select(prims.reshape(is_found, (-1, *[1] * (table.rank - 1))), rows, 0), is_found.cast(UINT8)
