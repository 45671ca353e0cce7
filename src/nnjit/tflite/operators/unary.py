"""Activations and other unary elementwise operators."""

import math
import operator

from nnjit import prims
from nnjit.ir import INT8, INT16, Value
from nnjit.ops import activations, lookup_tables, sigmoids, unary
from nnjit.ops.conversion import cast_to_compute_type, check_output_quantization, has_quantized_arithmetic
from nnjit.ops.quantization import Tensor
from nnjit.support.errors import InvalidModelError
from nnjit.tflite.node import Node
from nnjit.tflite.operators.operands import get_input_of_output_type, get_same_type_inputs
from nnjit.tflite.registry import register_operator

_REAL_TYPES = "float32 int8 int16 uint8"
_SIGNED_TYPES = "float32 int8 int16"

_RELU_RANGES = {"RELU": (0, math.inf), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}
_UNQUANTIZED_FUNCTIONS: dict[str, lookup_tables.UnaryFunction] = {
    "NEG": operator.neg,
    "SIGN": unary.sign,
    "SQUARE": lambda x: x * x,
    "FLOOR": prims.floor,
    "CEIL": prims.ceil,
    "ROUND": prims.round_even,
    "SIN": prims.sin,
    "COS": prims.cos,
}


@register_operator("RELU", max_version=3, inputs=1, types=_REAL_TYPES)
@register_operator("RELU6", max_version=3, inputs=1, types=_REAL_TYPES)
@register_operator("RELU_N1_TO_1", inputs=1, types=_REAL_TYPES)
@register_operator("RELU_0_TO_1", inputs=1, types=_REAL_TYPES)
def relu(node: Node) -> Value:
    return activations.bounded_relu(get_input_of_output_type(node), node.output, *_RELU_RANGES[node.name])


@register_operator("LEAKY_RELU", max_version=2, inputs=1, types=_REAL_TYPES)
def leaky_relu(node: Node) -> Value:
    return activations.leaky_relu(get_input_of_output_type(node), node.output, node.options.alpha)


@register_operator(
    "PRELU",
    inputs=2,
    types=_REAL_TYPES,
    note="With an int16 input, alpha may be int8 or int16; LiteRT reads both as int8.",
)
def prelu(node: Node) -> Value:
    x = get_input_of_output_type(node)
    alpha = node.get_input(1) if (x.dtype, node.get_input(1).dtype) == (INT16, INT8) else get_same_type_inputs(node)[1]
    result = activations.prelu(x, alpha, node.output)
    if result.shape != x.shape:
        raise InvalidModelError(f"alpha shape {list(alpha.shape)} does not broadcast to input shape {list(x.shape)}")
    return result


@register_operator("HARD_SWISH", inputs=1, types="float32 int8 uint8")
def hard_swish(node: Node) -> Value:
    return activations.hard_swish(get_input_of_output_type(node), node.output)


@register_operator("ELU", inputs=1, types="float32 int8")
def elu(node: Node) -> Value:
    return lookup_tables.apply_function(activations.elu, get_input_of_output_type(node), node.output)


@register_operator("GELU", max_version=3, inputs=1, types=f"float16 {_REAL_TYPES}")
def gelu(node: Node) -> Value:
    is_float = node.output.dtype.kind == "f"
    approximate = activations.approximate_gelu if is_float else activations.approximate_gelu_for_table
    function = approximate if node.options.approximate else activations.gelu
    return lookup_tables.apply_function(function, get_input_of_output_type(node), node.output)


@register_operator("LOGISTIC", max_version=3, inputs=1, types=f"float16 {_REAL_TYPES}")
def logistic(node: Node) -> Value:
    return sigmoids.logistic(_get_sigmoid_input(node), node.output)


@register_operator("TANH", max_version=3, inputs=1, types=f"float16 {_REAL_TYPES}")
def tanh(node: Node) -> Value:
    return sigmoids.tanh(_get_sigmoid_input(node), node.output)


def _get_sigmoid_input(node: Node) -> Tensor:
    if node.output.dtype == INT16:
        check_output_quantization(node.output, 2**-15, 0, tolerance=1e-3)
    return get_input_of_output_type(node)


@register_operator("EXP", max_version=2, inputs=1, types=_SIGNED_TYPES)
def exp(node: Node) -> Value:
    return lookup_tables.apply_function(prims.exp, get_input_of_output_type(node), node.output)


@register_operator("LOG", max_version=2, inputs=1, types=_SIGNED_TYPES)
def log(node: Node) -> Value:
    return unary.log(get_input_of_output_type(node), node.output)


@register_operator("SQRT", max_version=2, inputs=1, types=_SIGNED_TYPES)
@register_operator("RSQRT", max_version=3, inputs=1, types=_SIGNED_TYPES)
def sqrt_or_rsqrt(node: Node) -> Value:
    x = get_input_of_output_type(node)
    if has_quantized_arithmetic(x):
        node.require(
            x.subtract_zero_point() >= 0,
            "input must not be negative, but the quantised value {} is below the zero point",
            x.value,
        )
    return (unary.sqrt if node.name == "SQRT" else unary.rsqrt)(x, node.output)


@register_operator("ABS", max_version=5, inputs=1, types=f"{_SIGNED_TYPES} int32")
def absolute(node: Node) -> Value:
    return unary.absolute(get_input_of_output_type(node), node.output)


@register_operator("NEG", inputs=1, types="float16 float32 int8 int16 int32 int64")
@register_operator("SIGN", max_version=2, inputs=1, types="float32 float64 int32")
@register_operator("SQUARE", inputs=1, types="float32")
@register_operator("FLOOR", inputs=1, types="float16 float32")
@register_operator("CEIL", inputs=1, types="float16 float32")
@register_operator("ROUND", inputs=1, types="float16 float32")
@register_operator("SIN", max_version=2, inputs=1, types="float16 float32")
@register_operator("COS", max_version=2, inputs=1, types="float16 float32")
def apply_unquantized_function(node: Node) -> Value:
    x = node.get_input(0).value
    return _UNQUANTIZED_FUNCTIONS[node.name](cast_to_compute_type(x)).cast(x.dtype)


@register_operator("LOGICAL_NOT", inputs=1, types="bool")
def logical_not(node: Node) -> Value:
    return ~node.get_input(0).value
