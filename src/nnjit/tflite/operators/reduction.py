"""Reductions and normalisations."""

from nnjit.ir import BOOL, INT8, INT16, Value, get_value_range
from nnjit.ops import normalization, reduction, softmax, window_reduction
from nnjit.ops.conversion import check_output_quantization, has_quantized_arithmetic
from nnjit.prims.reductions import Combine
from nnjit.support.errors import InvalidModelError
from nnjit.tflite.node import Node
from nnjit.tflite.operators.operands import get_input_of_output_type
from nnjit.tflite.registry import NUMBERS, register_operator

_REDUCTION_TYPES = "float32 int8 int16 int32 int64 uint8"
_REAL_TYPES = "float32 int8 uint8"
_NAN_NOTE = "NaN propagates; LiteRT ignores it. An empty float reduction returns an infinity."
_UNQUANTIZED_REDUCTIONS: dict[str, Combine] = {
    "REDUCE_MAX": "max",
    "REDUCE_MIN": "min",
    "REDUCE_ANY": "max",
    "REDUCE_ALL": "min",
}
_EMPTY_NOTE = "An empty quantised reduction returns the zero point; LiteRT returns 0."
_REQUANTIZING_REDUCTIONS = {
    "MEAN": reduction.reduce_mean,
    "SUM": reduction.reduce_sum,
    "REDUCE_PROD": reduction.reduce_product,
}
_WINDOW_REDUCTIONS: dict[str, Combine] = {
    "ADD": "add",
    "MUL": "mul",
    "MINIMUM": "min",
    "MAXIMUM": "max",
    "ALL": "min",
    "ANY": "max",
}


@register_operator("MEAN", max_version=3, inputs=2, types=_REDUCTION_TYPES, note=_EMPTY_NOTE)
@register_operator("SUM", max_version=3, inputs=2, types=f"float16 {_REDUCTION_TYPES} bool", note=_EMPTY_NOTE)
@register_operator(
    "REDUCE_PROD",
    max_version=2,
    inputs=2,
    types=f"{_REDUCTION_TYPES} bool",
    note="A quantised product saturates; LiteRT's can wrap.",
)
@register_operator("REDUCE_MAX", max_version=3, inputs=2, types=f"{_REDUCTION_TYPES} bool", note=_NAN_NOTE)
@register_operator("REDUCE_MIN", max_version=3, inputs=2, types=f"{_REDUCTION_TYPES} bool", note=_NAN_NOTE)
@register_operator("REDUCE_ANY", inputs=2, types="bool")
@register_operator("REDUCE_ALL", inputs=2, types="bool")
def reduce(node: Node) -> Value:
    x = get_input_of_output_type(node)
    axes = reduction.resolve_axes(node.read_integers(1), x.rank)
    if node.name in _REQUANTIZING_REDUCTIONS:
        result = _REQUANTIZING_REDUCTIONS[node.name](x, axes, node.output)
    else:
        if has_quantized_arithmetic(x):
            check_output_quantization(node.output, x.scale, x.zero_point)
        result = reduction.reduce_unquantized(x.value, _UNQUANTIZED_REDUCTIONS[node.name], axes)
    return result if node.options.keep_dims else reduction.drop_axes(result, axes)


@register_operator("REDUCE_WINDOW", inputs=5, types=f"{NUMBERS} bool")
def reduce_window(node: Node) -> Value:
    function = node.options.reduce_function
    if function not in _WINDOW_REDUCTIONS:
        raise InvalidModelError(f"reduce_function must be one of {', '.join(_WINDOW_REDUCTIONS)}, not {function}")
    x, initial_value = node.get_input(0).value, node.get_input(1).value
    if function in ("ALL", "ANY"):
        x, initial_value = x.cast(bool), initial_value.cast(bool)
    elif x.dtype == BOOL:
        function = {"ADD": "ANY", "MUL": "ALL"}.get(function, function)
    result = window_reduction.reduce_window(
        x, initial_value, _WINDOW_REDUCTIONS[function], *map(node.read_integers, (2, 3, 4))
    )
    return result.cast(node.get_input(0).dtype)


@register_operator("ARG_MAX", max_version=3, inputs=2, types={0: f"{_REDUCTION_TYPES} bool", "output": "int32 int64"})
@register_operator("ARG_MIN", max_version=3, inputs=2, types={0: f"{_REDUCTION_TYPES} bool", "output": "int32 int64"})
def arg_reduce(node: Node) -> Value:
    combine: Combine = "max" if node.name == "ARG_MAX" else "min"
    return reduction.arg_reduce(node.get_input(0).value, combine, node.read_integer(1)).cast(node.output.dtype)


@register_operator("CUMSUM", inputs=2, types="float32 int32 int64")
def cumulative_sum(node: Node) -> Value:
    return reduction.cumulative_sum(
        node.get_input(0).value, node.read_integer(1), node.options.exclusive, node.options.reverse
    )


@register_operator(
    "SOFTMAX",
    max_version=4,
    inputs=1,
    types="float16 float32 int8 int16 uint8",
    note="Also correct on 8-bit rows whose exponentials sum to 512 or more, where LiteRT's reference kernel aborts.",
)
def apply_softmax(node: Node) -> Value:
    x, output = node.get_input(0), node.output
    is_widening = x.dtype.itemsize == 1 and output.dtype == INT16
    if not is_widening:
        get_input_of_output_type(node)
    if x.dtype == output.dtype == INT8:
        check_output_quantization(output, 2**-8, -128, tolerance=1e-3)
    elif x.dtype == INT16:
        check_output_quantization(output, 2**-15, 0, tolerance=1e-3)
    return softmax.softmax(x, -1, node.options.beta, output.dtype)


@register_operator("LOG_SOFTMAX", max_version=2, inputs=1, types=_REAL_TYPES)
def apply_log_softmax(node: Node) -> Value:
    x = get_input_of_output_type(node)
    if x.dtype.kind != "f":
        check_output_quantization(node.output, 1 / 16, get_value_range(x.dtype)[1])
    return softmax.log_softmax(x, -1, 1)


@register_operator("L2_NORMALIZATION", max_version=2, inputs=1, types=_REAL_TYPES)
def l2_normalize(node: Node) -> Value:
    x = get_input_of_output_type(node)
    if node.options.fused_activation_function != "NONE":
        raise InvalidModelError(f"fused activation must be NONE, not {node.options.fused_activation_function}")
    if x.dtype.kind != "f":
        check_output_quantization(node.output, 1 / 128, get_value_range(x.dtype)[0] + 128)
    return normalization.l2_normalize(x, -1, scale_input_first=x.dtype != INT8)
