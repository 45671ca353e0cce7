"""Operators that create a tensor from a shape, or return a tensor's shape."""

import numpy as np

from nnjit import prims
from nnjit.ir import INT32, INT64, Array, Value, broadcast_shapes, constant
from nnjit.ops import indexing, ranges, reshaping
from nnjit.ops.conversion import has_quantized_arithmetic
from nnjit.ops.quantization import check_zero_point
from nnjit.tflite.node import HostNode, Node
from nnjit.tflite.registry import ANY_TYPE, NUMBERS, register_host_fallback, register_operator

_SHAPE_TYPES = "int32 int64"


@register_operator("SHAPE", inputs=1, types={"output": _SHAPE_TYPES})
def shape(node: Node) -> Value:
    return constant(node.get_input(0).shape, node.output.dtype)


@register_host_fallback("SHAPE")
def get_string_shape(node: HostNode) -> list[Array]:
    return [np.array(node.inputs[0].shape, node.outputs[0].dtype)]


@register_operator("RANK", inputs=1)
def rank(node: Node) -> Value:
    return constant(node.get_input(0).rank, INT32)


@register_host_fallback("RANK")
def get_string_rank(node: HostNode) -> list[Array]:
    return [np.array(node.inputs[0].ndim, INT32)]


@register_operator("BROADCAST_ARGS", inputs=2, types={0: _SHAPE_TYPES, 1: _SHAPE_TYPES})
def broadcast_args(node: Node) -> Value:
    shapes = [reshaping.as_shape(node.read_sizes(position)) for position in (0, 1)]
    return constant(broadcast_shapes(*shapes), INT64).cast(node.get_input(0).dtype)


@register_operator("FILL", max_version=5, inputs=2, types={1: ANY_TYPE})
def fill(node: Node) -> Value:
    return indexing.fill(node.read_sizes(0), node.get_input(1).value)


@register_operator("ZEROS_LIKE", inputs=1, types=f"{NUMBERS} bool")
def zeros_like(node: Node) -> Value:
    x = node.get_input(0)
    return prims.full(x.shape, check_zero_point(x.zero_point, x.dtype) if has_quantized_arithmetic(x) else 0, x.dtype)


@register_operator("RANGE", max_version=2, inputs=3, types="float32 int32 int64")
def arange(node: Node) -> Value:
    return ranges.arange(node.tracer, *(tensor.value for tensor in node.inputs))
