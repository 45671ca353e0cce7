"""Resource variables and hash tables. A handle is an int32, so that it passes through subgraphs like any tensor."""

from typing import Any, NamedTuple

import numpy as np

from nnjit import prims
from nnjit.ir import INT32, INT64, Array, DType, Value, constant
from nnjit.support.errors import InputError, InvalidModelError
from nnjit.tflite.node import HostNode, Node
from nnjit.tflite.registry import NUMBERS, register_operator

_HANDLE_TYPES = "resource int32"
_TABLE_TYPES = "int64 string"


@register_operator("VAR_HANDLE", inputs=0, types={"output": _HANDLE_TYPES})
def var_handle(node: Node) -> Value:
    return constant(node.context.resource_ids[node.options.container, node.options.shared_name], INT32)


@register_operator(
    "READ_VARIABLE", inputs=1, types={0: _HANDLE_TYPES, "output": f"{NUMBERS} bool complex64"}, has_state=True
)
def read_variable(node: Node) -> Value:
    dynamic_axes = [axis for axis, size in enumerate(node.get_declared_output_shape()) if size is None]
    return node.tracer.get_state(("variable", node.read_integer(0)), dynamic_axes=dynamic_axes)


@register_operator(
    "ASSIGN_VARIABLE", inputs=2, outputs=0, types={0: _HANDLE_TYPES, 1: f"{NUMBERS} bool complex64"}, has_state=True
)
def assign_variable(node: Node) -> list[Value]:
    node.tracer.set_state(("variable", node.read_integer(0)), node.get_input(1).value)
    return []


class _HashTable(NamedTuple):
    entries: dict[Any, Any]
    key_type: DType
    value_type: DType


@register_operator("HASHTABLE", inputs=0, types={"output": "resource"})
def hashtable(node: Node) -> Value:
    return prims.full([1], node.options.table_id, INT32)


@register_operator(
    "HASHTABLE_IMPORT",
    inputs=3,
    outputs=0,
    types={0: "resource", 1: _TABLE_TYPES, 2: _TABLE_TYPES},
    note="Only the first import fills a table, as in LiteRT.",
    has_state=True,
    is_host_operator=True,
)
def hashtable_import(node: HostNode) -> list[Array]:
    _, keys, values = node.inputs
    if keys.shape != values.shape:
        raise InvalidModelError(
            f"keys and values must have the same shape, not {list(keys.shape)} and {list(values.shape)}"
        )
    if _get_table_key(node) not in node.host.state:
        # Insert in reverse, so that the first of several equal keys is kept.
        entries = dict(zip(keys.ravel()[::-1].tolist(), values.ravel()[::-1].tolist(), strict=True))
        node.host.state[_get_table_key(node)] = _HashTable(entries, keys.dtype, values.dtype)
    return []


@register_operator(
    "HASHTABLE_FIND",
    inputs=3,
    types={0: "resource", 1: _TABLE_TYPES, 2: _TABLE_TYPES},
    has_state=True,
    is_host_operator=True,
)
def hashtable_find(node: HostNode) -> list[Array]:
    _, keys, default = node.inputs
    table = node.host.state.get(_get_table_key(node))
    if table is None:
        raise InputError(f"hash table {_get_table_key(node)[1]} is read before HASHTABLE_IMPORT")
    if (keys.dtype, default.dtype) != (table.key_type, table.value_type) or not default.size:
        raise InvalidModelError(
            f"the table maps {table.key_type} to {table.value_type}, but the keys are {keys.dtype} and the default is "
            f"{default.dtype}{list(default.shape)}"
        )
    default_value = default.item(0)
    values = [table.entries.get(key, default_value) for key in keys.ravel().tolist()]
    return [np.array(values, table.value_type).reshape(keys.shape)]


@register_operator("HASHTABLE_SIZE", inputs=1, types="resource", has_state=True, is_host_operator=True)
def hashtable_size(node: HostNode) -> list[Array]:
    table = node.host.state.get(_get_table_key(node))
    return [np.array([len(table.entries) if table else 0], INT64)]


def _get_table_key(node: HostNode) -> tuple[str, int]:
    handle = node.inputs[0]
    if handle.size != 1:
        raise InvalidModelError(f"table handle must have 1 element, not {handle.size}")
    return "table", handle.item()
