"""Scaled dot-product attention and its key-value caches. Tensors are [batch, sequence, heads, depth]."""

from nnjit import prims
from nnjit.ir import INT64, Value
from nnjit.ir.program import Tracer
from nnjit.ir.symbolic import max_dim
from nnjit.ir.value import ConcretizationError
from nnjit.ops.indexing import require_in_range
from nnjit.ops.quantization import Tensor
from nnjit.ops.ranges import iota
from nnjit.ops.reshaping import flatten_to_matrix
from nnjit.ops.softmax import softmax
from nnjit.ops.validation import check_dtype, check_rank, check_shape
from nnjit.support.errors import InvalidModelError


def scaled_dot_product_attention(
    query: Value, key: Value, value: Value, mask: Value | None, scale: float, logit_cap: float
) -> Value:
    """Consecutive query heads share a key head. `mask` is added to the [batch, heads, queries, keys] logits.

    A `logit_cap` of 0 leaves the logits uncapped.
    """
    check_rank(query, "query", 4)
    batch, query_count, head_count, depth = query.shape
    check_shape(key, "key", batch, None, None, depth)
    check_shape(value, "value", *key.shape[:3], None)
    _, key_count, group_count, value_depth = value.shape
    if not group_count or head_count % group_count:
        raise InvalidModelError(f"{head_count} query heads are not a multiple of {group_count} key heads")
    grouped_shape = (batch, group_count, head_count // group_count * query_count)
    queries = prims.reshape(prims.transpose(query * scale, (0, 2, 1, 3)), (*grouped_shape, depth))
    logits = prims.matmul(queries, prims.transpose(key, (0, 2, 1, 3)))
    logits = soft_cap(prims.reshape(logits, (batch, head_count, query_count, key_count)), logit_cap)
    if mask is not None:
        logits += prims.broadcast_to(mask, logits.shape)
    weights = prims.reshape(softmax(Tensor(logits), -1, 1, logits.dtype), (*grouped_shape, key_count))
    result = prims.matmul(weights, prims.transpose(value, (0, 2, 3, 1)))
    return prims.transpose(prims.reshape(result, (batch, head_count, query_count, value_depth)), (0, 2, 1, 3))


def soft_cap(x: Value, cap: float) -> Value:
    """Limit `x` smoothly to (-cap, cap). A `cap` of 0 means no limit."""
    return prims.tanh(x / cap) * cap if cap else x


def find_cache_slots(tracer: Tracer, positions: Value, capacity: int) -> Value:
    """Return `positions`, with -1 from the first decrease on: a caller pads them with zeros."""
    check_rank(positions, "positions", 1)
    previous = prims.slice_axis(prims.pad(positions, [(1, 0)], -1), 0, 0, positions.size)
    is_used = prims.cumulative_sum((positions < previous).cast(positions.dtype), 0).equal(0)
    require_in_range(tracer, prims.select(is_used, positions, 0), capacity, "position")
    return prims.select(is_used, positions, -1)


def write_cache_entries(cache: Value, slots: Value, entries: Value) -> Value:
    """Overwrite the given `slots` of the sequence axis. A slot out of range is skipped."""
    check_shape(cache, "the cache", 1, None, None, None)
    check_shape(entries, "the new entries", 1, slots.size, *cache.shape[2:])
    check_dtype(entries, "the new entries", cache.dtype)
    return prims.reshape(prims.scatter(flatten_to_matrix(cache, 2), slots, flatten_to_matrix(entries, 2)), cache.shape)


def evict_cache_entries(tracer: Tracer, cache: Value, count: Value) -> Value:
    """Move the entries `count` slots towards the start. The vacated slots at the end keep their old contents."""
    capacity = cache.shape[1]
    try:  # With a size that depends on data, a run that evicts nothing moves nothing.
        (visited_count,) = tracer.read_sizes(prims.select(count > 0, prims.maximum(capacity - count, 0), 0))
    except ConcretizationError:
        visited_count = capacity
    slots = iota(max_dim(visited_count, 0), INT64)
    sources = prims.select(count < capacity - slots, slots + count, slots)
    return write_cache_entries(cache, slots, prims.gather(cache, sources, 1))
