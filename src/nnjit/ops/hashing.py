"""Locality-sensitive hashing."""

import enum

from nnjit import prims
from nnjit.ir import FLOAT32, FLOAT64, INT32, INT64, UINT8, Value
from nnjit.ops.farmhash import fingerprint64
from nnjit.ops.ranges import iota
from nnjit.ops.reshaping import flatten, flatten_to_matrix
from nnjit.support.errors import InvalidModelError


class ProjectionType(enum.Enum):
    """The output format of an LSH projection."""

    BITS = "each bit"
    BUCKETS = "the bits of each row of seeds, as a binary number"
    IDS = "the bucket numbers, offset so that the rows' ranges are disjoint"


def lsh_projection(seeds: Value, x: Value, weights: Value | None, projection_type: ProjectionType) -> Value:
    """Compute one bit for each seed: whether the weighted sum of its hashes with the rows of `x` is positive."""
    if seeds.rank != 2 or seeds.shape[1] > 32 or not x.rank or not x.shape[0]:
        raise InvalidModelError(
            f"seeds must be a matrix of at most 32 columns and the input must have rows, not {seeds.type} and {x.type}"
        )
    if weights is not None and weights.shape != x.shape[:1]:
        raise InvalidModelError(f"weights {weights.type} must have one element for each row of input {x.type}")
    terms = _compute_hashes(seeds, x).bitcast(INT64).cast(FLOAT64)
    if weights is not None:
        terms = terms * weights.cast(FLOAT64)
    bits = prims.reshape((prims.reduce(terms, "add", 1) > 0).cast(INT64), seeds.shape)
    if projection_type is ProjectionType.BITS:
        return flatten(bits).cast(INT32)
    function_count, bit_count = seeds.shape
    buckets = prims.reduce(bits << (bit_count - 1 - iota(bit_count, INT64)), "add", 1, keep_axes=False)
    return (
        buckets if projection_type is ProjectionType.BUCKETS else buckets + (iota(function_count, INT64) << bit_count)
    ).cast(INT32)


def _compute_hashes(seeds: Value, x: Value) -> Value:
    """Return the [seeds, rows] fingerprints of each seed's bytes followed by each row's bytes."""
    pair_shape, row_bytes = (seeds.size, x.shape[0]), int(x.type.nbytes // x.shape[0])
    seed_bytes = prims.broadcast_to(prims.reinterpret(seeds.cast(FLOAT32), UINT8, (seeds.size, 1, 4)), (*pair_shape, 4))
    input_bytes = prims.broadcast_to(prims.reinterpret(x, UINT8, (x.shape[0], row_bytes)), (*pair_shape, row_bytes))
    return prims.reshape(
        fingerprint64(flatten_to_matrix(prims.concatenate([seed_bytes, input_bytes], 2), 2)), pair_shape
    )
