"""Softmax, and the attention that a pass builds from it."""

from dataclasses import dataclass

import numpy as np

from nnjit.ir import FLOAT32, FLOAT64, INT16, INT32, Array, Elementwise, Expr, Primitive, TensorType, Value, apply
from nnjit.support.errors import InvalidModelError

CHUNK_KEYS = 120  # the keys that a kernel processes at a time; a multiple of every tile height


@dataclass(frozen=True)
class Softmax(Primitive):
    """Along the last axis of a float32 tensor."""

    def result_type(self, x: TensorType) -> TensorType:
        if x.dtype != FLOAT32 or not x.shape:
            raise InvalidModelError(f"cannot apply softmax to {x}")
        return x

    def evaluate(self, x: Array) -> Array:
        return _compute_softmax(x).astype(FLOAT32)


@dataclass(frozen=True)
class Attention(Primitive):
    """`softmax(score(queries @ keys.mT, *extras)) @ values`, on float32 [batch, head, position, feature] tensors.

    The operands are the queries, keys and values, then the key ranges, then the extras of `score`, such as a mask.
    The key ranges are int32 [batch or 1, head or 1, query or 1, 2]: a start and a stop for each query, outside which
    every probability is known to be 0. A kernel may skip those keys.
    """

    score: Expr

    def result_type(
        self, queries: TensorType, keys: TensorType, values: TensorType, key_ranges: TensorType, *extras: TensorType
    ) -> TensorType:
        is_compatible = keys.shape[:3] == values.shape[:3] and queries.shape[:2] + queries.shape[3:] == (
            keys.shape[:2] + keys.shape[3:]
        )
        if not is_compatible or key_ranges.dtype != INT32:
            raise InvalidModelError(f"cannot attend from {queries} to keys {keys} and values {values}")
        return TensorType(FLOAT32, (*queries.shape[:3], values.shape[3]))

    def evaluate(self, queries: Array, keys: Array, values: Array, key_ranges: Array, *extras: Array) -> Array:
        scores = Elementwise(self.score).evaluate((queries.astype(FLOAT64) @ keys.mT).astype(FLOAT32), *extras)
        positions = np.arange(keys.shape[2])
        is_visible = (positions >= key_ranges[..., :1]) & (positions < key_ranges[..., 1:])
        return np.asarray(_compute_softmax(np.where(is_visible, scores, -np.inf)) @ values, FLOAT32)


@dataclass(frozen=True)
class Int16Attention(Attention):
    """Each int32 of the queries and keys is a pair of int16 features, and each of the values is a pair of positions.

    No product of a query and a key may overflow int32. The values have whole chunks of CHUNK_KEYS positions, and the
    norm of a column of a chunk is below 2**15. A kernel rounds the probabilities to int16 as `int16_rows` does.
    """

    def result_type(
        self, queries: TensorType, keys: TensorType, values: TensorType, key_ranges: TensorType, *extras: TensorType
    ) -> TensorType:
        return super().result_type(queries, keys, TensorType(INT32, keys.shape[:3] + values.shape[3:]), key_ranges)

    def evaluate(self, queries: Array, keys: Array, values: Array, key_ranges: Array, *extras: Array) -> Array:
        queries, keys, columns = (np.ascontiguousarray(x).view(INT16) for x in (queries, keys, values.mT))
        return super().evaluate(queries, keys, columns.mT[:, :, : keys.shape[2]], key_ranges, *extras)


def _compute_softmax(x: Array) -> Array:
    weights = np.exp((x - x.max(-1, keepdims=True)).astype(FLOAT64))
    return np.asarray(weights / weights.sum(-1, keepdims=True))


def softmax(x: Value) -> Value:
    return apply(Softmax(), x)
