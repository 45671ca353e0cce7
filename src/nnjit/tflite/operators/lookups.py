"""Embedding lookups, hash table lookups and locality-sensitive hashing."""

import numpy as np

from nnjit.ir import FLOAT32, INT8, Array, Value, constant
from nnjit.ops import blockwise, hashing, indexing, lookups
from nnjit.support.errors import InvalidModelError
from nnjit.tflite import constants
from nnjit.tflite.node import HostNode, Node
from nnjit.tflite.registry import NUMBERS, register_host_fallback, register_operator

_ELEMENT_TYPES = f"{NUMBERS} bool complex64"


@register_operator(
    "EMBEDDING_LOOKUP", max_version=6, inputs=2, types={0: "int32", 1: f"{_ELEMENT_TYPES} int4 uint4 int2"}
)
def embedding_lookup(node: Node) -> Value:
    ids, table, output = node.get_input(0).value, node.get_input(1).value, node.output
    is_tied = node.is_matmul_weights(1)
    if output.dtype.kind == "f" and table.rank == 2 and (blocks := node.get_blocks(1)):
        rows = lookups.embedding_lookup(node.tracer, ids, table, is_tied)
        zero_points = None if blocks.zero_points is None else indexing.take(blocks.zero_points, ids, 0)
        selected_blocks = blockwise.Blocks(indexing.take(blocks.scales, ids, 0), zero_points, blocks.size)
        return blockwise.dequantize(rows, selected_blocks).cast(output.dtype)
    if table.dtype.itemsize > 1 or output.dtype.kind != "f":
        return lookups.embedding_lookup(node.tracer, ids, table, is_tied)
    signed = table.cast(INT8)  # Early converters declared symmetric int8 weights as uint8.
    return lookups.quantized_embedding_lookup(node.tracer, ids, signed, _get_row_scales(node), is_tied).cast(
        output.dtype
    )


def _get_row_scales(node: Node) -> Value:
    table = node.get_input(1)
    if table.quantization is None or table.quantization.axis or any(table.quantization.zero_points):
        raise InvalidModelError(
            "the table must have symmetric per-tensor, per-row or blockwise quantisation, but has zero points "
            f"{list(table.quantization.zero_points[:4]) if table.quantization else None}"
        )
    return constant(np.array(table.quantization.scales, FLOAT32))


@register_operator(
    "EMBEDDING_LOOKUP_SPARSE",
    inputs=5,
    types={0: "int32", 1: "int32", 3: "float32", 4: "float32"},
    note="The entries may be in any order. An entry outside the dense shape is an error.",
)
def embedding_lookup_sparse(node: Node) -> Value:
    ids, coordinates, _, weights, table = (tensor.value for tensor in node.inputs)
    combiner = lookups.Combiner[node.options.combiner]
    return lookups.sparse_embedding_lookup(node.tracer, ids, coordinates, node.read_sizes(2), weights, table, combiner)


@register_operator(
    "HASHTABLE_LOOKUP",
    inputs=3,
    outputs=2,
    types={0: "int32", 1: "int32", 2: f"{_ELEMENT_TYPES} string"},
    note="Unsorted keys are an error.",
)
def hashtable_lookup(node: Node) -> tuple[Value, Value]:
    return lookups.hashtable_lookup(node.tracer, *(tensor.value for tensor in node.inputs))


@register_operator(
    "LSH_PROJECTION",
    inputs=(2, 3),
    types={0: "float32", 1: f"{_ELEMENT_TYPES} string", 2: "float32"},
    note="As in LiteRT, a string tensor is hashed as equal parts of its serialised form, not string by string.",
)
def lsh_projection(node: Node) -> Value:
    weights = node.get_optional_input(2)
    return _project(
        node.options.type, node.get_input(0).value, node.get_input(1).value, weights.value if weights else None
    )


@register_host_fallback("LSH_PROJECTION")
def project_strings(node: HostNode) -> list[Array]:
    seeds, strings, weights, *_ = *node.arrays, None
    if seeds is None or strings is None or strings.dtype.kind != "O" or not strings.ndim or not len(strings):
        raise InvalidModelError("input 0 (seeds) is required, and input 1 must have at least one row of strings")
    serialized = constants.pack_strings(strings)
    rows = constant(serialized[: serialized.size - serialized.size % len(strings)].reshape(len(strings), -1))
    return [_project(node.options.type, constant(seeds), rows, None if weights is None else constant(weights)).read()]


def _project(projection_type: str, seeds: Value, x: Value, weights: Value | None) -> Value:
    if projection_type == "UNKNOWN":
        raise InvalidModelError("projection type must be SPARSE or DENSE, not UNKNOWN")
    return hashing.lsh_projection(
        seeds, x, weights, hashing.ProjectionType.IDS if projection_type == "SPARSE" else hashing.ProjectionType.BITS
    )
