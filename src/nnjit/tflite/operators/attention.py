"""The `odml.*` custom operators of LiteRT's generative models. The other `odml.*` names are composites."""

import numpy as np

from nnjit import prims
from nnjit.ir import FLOAT32, INT64, TensorType, Value
from nnjit.ir.value import check_tensor_limits
from nnjit.ops import attention
from nnjit.ops.ranges import iota
from nnjit.ops.validation import check_rank, check_shape
from nnjit.support.errors import InvalidModelError
from nnjit.tflite.node import Node
from nnjit.tflite.registry import register_operator

_DEFAULT_CACHE_CAPACITY = 2048


@register_operator(
    "odml.scaled_dot_product_attention",
    inputs=(3, 4),
    types=dict.fromkeys(range(4), "float32"),
    note="The mask is optional, and `logit_cap` applies, as in XNNPACK.",
)
def scaled_dot_product_attention(node: Node) -> Value:
    (query, key, value), mask = (node.get_input(index).value for index in range(3)), node.get_optional_input(3)
    check_rank(query, "query", 4)
    scale, logit_cap = node.get_custom_number("scale", 0), node.get_custom_number("logit_cap", 0)
    scale = scale if scale > 0 else max(query.shape[3], 1) ** -0.5
    return attention.scaled_dot_product_attention(query, key, value, mask and mask.value, scale, logit_cap)


@register_operator("odml.update_external_kv_cache", inputs=5, outputs=2, types={0: "float32", 2: "int32"})
def update_external_kv_cache(node: Node) -> list[Value]:
    key_cache, value_cache, positions, keys, values = (x.value for x in node.inputs)
    check_rank(key_cache, "the key cache", 4)
    check_shape(value_cache, "the value cache", *key_cache.shape)
    slots = attention.find_cache_slots(node.tracer, positions, key_cache.shape[1])
    return [attention.write_cache_entries(x, slots, new) for x, new in [(key_cache, keys), (value_cache, values)]]


@register_operator(
    "odml.update_kv_cache",
    inputs=3,
    outputs=2,
    types={0: "int64", 1: "float32", 2: "float32"},
    note="Each layer's cache is state. When it is full, the oldest entries are evicted.",
    has_state=True,
)
def update_kv_cache(node: Node) -> list[Value]:
    positions, keys, values = (x.value for x in node.inputs)
    check_rank(positions, "positions", 1)
    check_shape(keys, "keys", 1, positions.size, None, None)
    capacity = max(int(node.get_custom_number("kv_cache_max", 0)), 0) or _DEFAULT_CACHE_CAPACITY
    if not 0 < positions.size <= capacity:
        raise InvalidModelError(f"the number of positions must be 1 to kv_cache_max={capacity}, not {positions.size}")
    cache_type = TensorType(FLOAT32, (1, capacity, *keys.shape[2:]))
    check_tensor_limits(cache_type)
    layer = "kv_cache", max(int(node.get_custom_number("layer_index", 0)), 0)
    # Only the first position counts: the new entries are consecutive.
    position = prims.slice_axis(positions, 0, 0, 1)
    oldest = node.tracer.get_state((*layer, "oldest_position"), np.zeros(1, INT64))
    node.require(position >= oldest, "position {} precedes the oldest entry of the cache", position)
    slot = prims.minimum(position - oldest, capacity - positions.size)
    evicted_count = position - oldest - slot
    node.tracer.set_state((*layer, "oldest_position"), oldest + evicted_count)
    results = []
    for name, entries in [("keys", keys), ("values", values)]:
        cache = node.tracer.get_state((*layer, name), np.zeros(cache_type.shape, FLOAT32))
        cache = attention.evict_cache_entries(node.tracer, cache, evicted_count)
        results.append(attention.write_cache_entries(cache, slot + iota(positions.size, INT64), entries))
        node.tracer.set_state((*layer, name), results[-1])
    return results
