"""Reductions and normalisations."""

from nnjit import prims
from nnjit.ir import INT8, Value, get_value_range
from nnjit.nnapi.node import Node
from nnjit.nnapi.registry import register_operator
from nnjit.ops import normalization, reduction, softmax
from nnjit.ops.conversion import check_output_quantization
from nnjit.prims.reductions import Combine
from nnjit.support.errors import InvalidModelError

_REDUCTIONS: dict[str, Combine] = {
    "REDUCE_SUM": "add",
    "REDUCE_PROD": "mul",
    "REDUCE_MAX": "max",
    "REDUCE_MIN": "min",
    "REDUCE_ANY": "max",
    "REDUCE_ALL": "min",
}


@register_operator("MEAN", *_REDUCTIONS)
def reduce(node: Node) -> Value:
    x, axes_tensor = node.get_input(0), node.get_input("axes")
    if axes_tensor.rank != 1:
        raise InvalidModelError(f"axes must have rank 1, not shape {list(axes_tensor.shape)}")
    axes = reduction.resolve_axes(node.read_integers("axes"), x.rank)
    if node.name == "MEAN":
        result = reduction.reduce_mean_unquantized(x.value, axes)
    else:
        result = reduction.reduce_unquantized(x.value, _REDUCTIONS[node.name], axes)
    keeps_axes = node.read_integer("keep_dims") > 0 if node.name == "MEAN" else node.read_bool("keep_dims")
    return result if keeps_axes else reduction.drop_axes(result, axes)


@register_operator("ARGMAX", "ARGMIN", note="NaN is ignored, unless it is the first element.")
def arg_reduce(node: Node) -> Value:
    combine: Combine = "max" if node.name == "ARGMAX" else "min"
    x, axis = node.get_input(0).value, node.read_integer("axis")
    index = reduction.arg_reduce(x, combine, axis)
    if x.dtype.kind != "f":
        return index
    # AOSP keeps the first element until another compares greater or less, which none does against NaN.
    first = prims.reshape(prims.slice_axis(x, axis, 0, 1), index.shape)
    return prims.select(first.equal(first), index, 0)


@register_operator("SOFTMAX")
def apply_softmax(node: Node) -> Value:
    x, beta = node.get_input(0), node.read_float("beta")
    if not beta > 0:
        raise InvalidModelError(f"beta must be positive, not {beta}")
    if x.is_quantized:
        check_output_quantization(node.output, 1 / 256, get_value_range(x.dtype)[0])
    return softmax.softmax(x, node.read_integer("axis"), beta, x.dtype)


@register_operator("LOG_SOFTMAX")
def apply_log_softmax(node: Node) -> Value:
    return softmax.log_softmax(node.get_input(0), node.read_integer("axis"), node.read_float("beta"))


@register_operator("L2_NORMALIZATION")
def l2_normalize(node: Node) -> Value:
    x, axis = node.get_input(0), node.read_integer("axis")
    if x.is_quantized:
        check_output_quantization(node.output, 1 / 128, get_value_range(x.dtype)[0] + 128)
    # For int8 along the last axis, AOSP calls LiteRT's kernel, which rounds differently from its own.
    uses_litert_kernel = x.dtype == INT8 and axis in (-1, x.rank - 1)
    return normalization.l2_normalize(x, axis, scale_input_first=not uses_litert_kernel)


@register_operator("INSTANCE_NORMALIZATION")
def instance_normalize(node: Node) -> Value:
    axes = (2, 3) if node.read_bool("nchw") else (1, 2)
    return normalization.instance_normalize(
        node.get_input(0).value, axes, *map(node.read_float, ("gamma", "beta", "epsilon"))
    )
