"""Elementwise operations."""

import math
import operator

from nnjit import prims
from nnjit.ir import INT32, UINT8, Value, get_value_range
from nnjit.nnapi.node import Node
from nnjit.nnapi.registry import register_operator
from nnjit.ops import activations, arithmetic, comparison, lookup_tables, sigmoids, unary
from nnjit.ops.conversion import check_output_quantization, dequantize, quantize, requantize_in_double
from nnjit.ops.quantization import Activation, QuantizedType, saturate
from nnjit.ops.validation import check_same_shape
from nnjit.support.errors import InvalidModelError

_ACTIVATIONS = {"RELU": Activation.RELU, "RELU1": Activation.RELU1, "RELU6": Activation.RELU6}
_UNARY_FUNCTIONS: dict[str, lookup_tables.UnaryFunction] = {
    "ABS": abs,
    "NEG": operator.neg,
    "EXP": prims.exp,
    "LOG": prims.log,
    "SIN": prims.sin,
    "SQRT": prims.sqrt,
    "FLOOR": prims.floor,
    "LOGICAL_NOT": operator.invert,
}
_BINARY_FUNCTIONS: dict[str, arithmetic.BinaryFunction] = {
    "POW": arithmetic.power,
    "LOGICAL_AND": operator.and_,
    "LOGICAL_OR": operator.or_,
}


def _get_activation(node: Node) -> Activation:
    if node.output.dtype == INT32 and node.activation is not Activation.NONE:
        raise InvalidModelError(f"activation must be NONE for TENSOR_INT32, not {node.activation.name}")
    return node.activation


@register_operator("ADD")
def add(node: Node) -> Value:
    return arithmetic.add(node.get_input(0), node.get_input(1), node.output, _get_activation(node))


@register_operator("SUB")
def subtract(node: Node) -> Value:
    return arithmetic.subtract(
        node.get_input(0), node.get_input(1), node.output, _get_activation(node), negate_factor=True
    )


@register_operator("MUL")
def multiply(node: Node) -> Value:
    return arithmetic.multiply(
        node.get_input(0), node.get_input(1), node.output, _get_activation(node), in_float32=True
    )


@register_operator("DIV", note="Integers round down, and integer division by 0 returns 0.")
def divide(node: Node) -> Value:
    function = arithmetic.floor_divide if node.output.dtype == INT32 else operator.truediv
    return arithmetic.apply_unquantized(
        function, node.get_input(0).value, node.get_input(1).value, _get_activation(node)
    )


@register_operator("MAXIMUM", "MINIMUM")
def maximum_or_minimum(node: Node) -> Value:
    left, right = (requantize_in_double(node.get_input(position), node.output) for position in (0, 1))
    # If either operand is NaN, AOSP returns the left one.
    return arithmetic.select_greater(right, left) if node.name == "MAXIMUM" else arithmetic.select_lesser(right, left)


@register_operator(*_BINARY_FUNCTIONS)
def apply_binary_function(node: Node) -> Value:
    return _BINARY_FUNCTIONS[node.name](node.get_input(0).value, node.get_input(1).value)


@register_operator(*comparison.COMPARISONS)
def compare(node: Node) -> Value:
    return comparison.compare(comparison.COMPARISONS[node.name], node.get_input(0), node.get_input(1))


@register_operator("SELECT")
def select(node: Node) -> Value:
    condition = node.get_input("condition").value
    choices = [requantize_in_double(node.get_input(name), node.output) for name in ("if_true", "if_false")]
    check_same_shape(condition, *choices)
    return prims.select(condition, *choices)


@register_operator(*_UNARY_FUNCTIONS)
def apply_unary_function(node: Node) -> Value:
    return _UNARY_FUNCTIONS[node.name](node.get_input(0).value)


@register_operator("RSQRT")
def rsqrt(node: Node) -> Value:
    return _quantize_output(unary.reciprocal_sqrt(dequantize(node.get_input(0))), node.output)


@register_operator(*_ACTIVATIONS, note="NaN propagates; AOSP returns the lower bound. RELU also preserves infinity.")
def relu(node: Node) -> Value:
    return activations.bounded_relu(node.get_input(0), node.output, *_ACTIVATIONS[node.name].value)


@register_operator("PRELU")
def prelu(node: Node) -> Value:
    return activations.prelu(node.get_input(0), node.get_input("alpha"), node.output, in_float32=True)


@register_operator("HARD_SWISH")
def hard_swish(node: Node) -> Value:
    return activations.hard_swish(node.get_input(0), node.output)


@register_operator("ELU")
def elu(node: Node) -> Value:
    return activations.elu(node.get_input(0).value, node.read_float("alpha"))


@register_operator("LOGISTIC")
def logistic(node: Node) -> Value:
    x = node.get_input(0)
    if x.dtype.kind == "f":
        return prims.logistic(x.value)
    check_output_quantization(node.output, 1 / 256, get_value_range(x.dtype)[0])
    return sigmoids.logistic_in_fixed_point(x)


@register_operator("TANH")
def tanh(node: Node) -> Value:
    x = node.get_input(0)
    if x.dtype.kind == "f":
        return prims.tanh(x.value)
    check_output_quantization(node.output, 1 / 128, get_value_range(x.dtype)[0] + 128)
    return sigmoids.tanh_in_fixed_point(x)


@register_operator("CAST", note="Scales are ignored. A conversion to 8 bits saturates.")
def cast(node: Node) -> Value:
    x, dtype = node.get_input(0).value, node.output.dtype
    return saturate(x, dtype) if (x.dtype, dtype) == (INT32, UINT8) else x.cast(dtype)


@register_operator("QUANTIZE", note="NaN becomes the maximum value.")
def quantize_tensor(node: Node) -> Value:
    return _quantize_output(node.get_input(0).value, node.output)


@register_operator("DEQUANTIZE")
def dequantize_tensor(node: Node) -> Value:
    return _quantize_output(dequantize(node.get_input(0)), node.output)


def _quantize_output(real: Value, output: QuantizedType) -> Value:
    """Quantise `real`. AOSP's clamp maps NaN to the maximum value."""
    return quantize(arithmetic.select_lesser(real, math.inf) if output.is_quantized else real, output)
