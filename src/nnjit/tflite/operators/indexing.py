"""Gather, scatter, segment and search operators."""

import numpy as np

from nnjit.ir import Value
from nnjit.ir.program import BoundedDynamicResult
from nnjit.ir.symbolic import max_dim
from nnjit.ops import indexing, searching, segments
from nnjit.prims.reductions import Combine
from nnjit.support.errors import InvalidModelError
from nnjit.tflite.node import Node
from nnjit.tflite.registry import ANY_TYPE, NUMBERS, register_operator

_INDEX_TYPES = "int16 int32 int64"
_NUMERIC_TYPES = f"{NUMBERS} bool"
_ORDERED_TYPES = "float16 float32 int8 int16 int32 int64 uint8"
_SEGMENT_TYPES = "float32 int32"
_BOUNDS_NOTE = "Each coordinate is checked against its own axis; LiteRT checks only the flat index."
_SEGMENT_REDUCTIONS: dict[str, Combine] = {"SUM": "add", "PROD": "mul", "MIN": "min", "MAX": "max"}


@register_operator("GATHER", max_version=8, inputs=2, types={0: ANY_TYPE, 1: _INDEX_TYPES})
def gather(node: Node) -> Value:
    x, indices = node.inputs
    return indexing.gather(node.tracer, x.value, indices.value, node.options.axis, node.options.batch_dims)


@register_operator("GATHER_ND", max_version=6, inputs=2, types={0: ANY_TYPE, 1: _INDEX_TYPES}, note=_BOUNDS_NOTE)
def gather_nd(node: Node) -> Value:
    return indexing.gather_nd(node.tracer, node.get_input(0).value, node.get_input(1).value)


@register_operator(
    "SCATTER_ND", inputs=3, types={0: _INDEX_TYPES, 1: "float32 int8 int32 int64 uint8 bool"}, note=_BOUNDS_NOTE
)
def scatter_nd(node: Node) -> Value:
    return indexing.scatter_nd(node.tracer, node.get_input(0).value, node.get_input(1).value, node.read_sizes(2))


@register_operator("SPARSE_TO_DENSE", max_version=3, inputs=4, types={0: _INDEX_TYPES, 2: _NUMERIC_TYPES})
def sparse_to_dense(node: Node) -> Value:
    coordinates, _, values, default = (tensor.value for tensor in node.inputs)
    return indexing.sparse_to_dense(node.tracer, coordinates, node.read_sizes(1), values, default)


@register_operator("ONE_HOT", inputs=4, types={0: _INDEX_TYPES, 2: _NUMERIC_TYPES})
def one_hot(node: Node) -> Value:
    indices, _, on, off = (tensor.value for tensor in node.inputs)
    return indexing.one_hot(indices, node.read_size(1), on, off, node.options.axis)


@register_operator("MATRIX_DIAG", inputs=1, types=_NUMERIC_TYPES)
def matrix_diag(node: Node) -> Value:
    return indexing.make_diagonal_matrix(node.get_input(0).value)


@register_operator("MATRIX_SET_DIAG", inputs=2, types=_NUMERIC_TYPES)
def matrix_set_diag(node: Node) -> Value:
    return indexing.set_diagonal(node.get_input(0).value, node.get_input(1).value)


@register_operator("REVERSE_SEQUENCE", inputs=2, types={0: ANY_TYPE, 1: _INDEX_TYPES})
def reverse_sequence(node: Node) -> Value:
    x, lengths = node.inputs
    return indexing.reverse_sequences(node.tracer, x.value, lengths.value, node.options.seq_dim, node.options.batch_dim)


@register_operator("SEGMENT_SUM", inputs=2, types={0: _SEGMENT_TYPES, 1: "int32"})
def segment_sum(node: Node) -> BoundedDynamicResult:
    return segments.sorted_segment_sum(node.tracer, node.get_input(0).value, node.get_input(1).value)


@register_operator("UNSORTED_SEGMENT_SUM", inputs=3, types={0: _SEGMENT_TYPES, 1: "int32"})
@register_operator("UNSORTED_SEGMENT_PROD", inputs=3, types={0: _SEGMENT_TYPES, 1: "int32"})
@register_operator(
    "UNSORTED_SEGMENT_MIN", inputs=3, types={0: _SEGMENT_TYPES, 1: "int32"}, note="NaN propagates; LiteRT ignores it."
)
@register_operator(
    "UNSORTED_SEGMENT_MAX", inputs=3, types={0: _SEGMENT_TYPES, 1: "int32"}, note="NaN propagates; LiteRT ignores it."
)
def unsorted_segment_reduce(node: Node) -> Value:
    combine = _SEGMENT_REDUCTIONS[node.name.removeprefix("UNSORTED_SEGMENT_")]
    return segments.unsorted_segment_reduce(
        node.tracer, node.get_input(0).value, node.get_input(1).value, node.read_size(2), combine
    )


@register_operator("TOPK_V2", max_version=3, inputs=2, outputs=2, types=_ORDERED_TYPES)
def top_k(node: Node) -> tuple[Value, Value]:
    values, indices = searching.top_k(node.get_input(0).value, max_dim(node.read_size(1), 0))
    return values, _cast_index_output(node, indices, node.get_input(0).shape[-1])


@register_operator("UNIQUE", inputs=1, outputs=2, types=_ORDERED_TYPES, note="Each NaN is a distinct element.")
def unique(node: Node) -> tuple[BoundedDynamicResult, Value]:
    elements, indices = searching.unique(node.get_input(0).value)
    return elements, _cast_index_output(node, indices, indices.size)


def _cast_index_output(node: Node, indices: Value, count: int) -> Value:
    dtype = node.outputs[1].dtype
    if dtype.kind != "i" or count - 1 > np.iinfo(dtype).max:
        raise InvalidModelError(f"output 1 of type {dtype} cannot represent indices up to {count - 1}")
    return indices.cast(dtype)


@register_operator("WHERE", max_version=2, inputs=1, types=_NUMERIC_TYPES)
def where(node: Node) -> BoundedDynamicResult:
    return searching.nonzero(node.get_input(0).value)


@register_operator("BUCKETIZE", inputs=1, types="float32 float64 int32 int64")
def bucketize(node: Node) -> Value:
    return searching.bucketize(node.get_input(0).value, node.options.boundaries or ())
