"""Elementwise operators with two or more inputs."""

import functools
import operator

from nnjit import prims
from nnjit.ir import INT16, Value
from nnjit.ops import arithmetic, comparison, complex_numbers
from nnjit.ops.arithmetic import BinaryFunction
from nnjit.ops.conversion import has_quantized_arithmetic
from nnjit.ops.quantization import Activation
from nnjit.ops.validation import check_same_shape
from nnjit.support.errors import InvalidModelError
from nnjit.tflite.node import Node
from nnjit.tflite.operators.operands import get_binary_inputs, get_input_of_output_type, get_same_type_inputs
from nnjit.tflite.registry import NUMBERS, register_operator

_ARITHMETIC_TYPES = "float16 float32 int8 int16 int32 int64 uint8"
_BITWISE_TYPES = "int8 int16 int32 uint8 uint16 uint32"
_OVERFLOW_NOTE = "A float result that overflows is infinite; LiteRT clamps it to the largest finite value."
_COMPARISON_NOTE = "8-bit tensors with a scale of 1 or more are compared by real value; LiteRT's result is wrong."

_UNQUANTIZED_FUNCTIONS: dict[str, BinaryFunction] = {
    "MAXIMUM": arithmetic.select_greater,
    "MINIMUM": arithmetic.select_lesser,
    "ATAN2": prims.atan2,
    "BITWISE_XOR": operator.xor,
    "RIGHT_SHIFT": arithmetic.shift_right,
    "LOGICAL_AND": operator.and_,
    "LOGICAL_OR": operator.or_,
}


@register_operator("ADD", max_version=6, inputs=2, types=_ARITHMETIC_TYPES, note=_OVERFLOW_NOTE)
def add(node: Node) -> Value:
    shifted = _try_power_of_two_sum(node, operator.add)
    return arithmetic.add(*get_binary_inputs(node), node.output, node.activation) if shifted is None else shifted


@register_operator("SUB", max_version=5, inputs=2, types=_ARITHMETIC_TYPES, note=_OVERFLOW_NOTE)
def subtract(node: Node) -> Value:
    shifted = _try_power_of_two_sum(node, operator.sub)
    return arithmetic.subtract(*get_binary_inputs(node), node.output, node.activation) if shifted is None else shifted


def _try_power_of_two_sum(node: Node, combine: BinaryFunction) -> Value | None:
    if not node.options.pot_scale_int16:
        return None
    return arithmetic.add_with_power_of_two_scales(combine, *get_binary_inputs(node), node.output, node.activation)


@register_operator("MUL", max_version=8, inputs=2, types=f"{_ARITHMETIC_TYPES} uint32 complex64", note=_OVERFLOW_NOTE)
def multiply(node: Node) -> Value:
    a, b = get_same_type_inputs(node)
    if a.dtype.kind == "c":
        if node.activation is not Activation.NONE:
            raise InvalidModelError(f"fused activation must be NONE for complex inputs, not {node.activation.name}")
        return complex_numbers.multiply(a.value, b.value)
    if a.dtype == INT16 and node.output.dtype.kind in "iu" and node.output.dtype.itemsize == 1:
        return arithmetic.multiply_q15(a.value, b.value, node.output, node.activation)
    return arithmetic.multiply(get_input_of_output_type(node), b, node.output, node.activation)


@register_operator("DIV", max_version=2, inputs=2, types="float32 int8 int16 int32 uint8", note=_OVERFLOW_NOTE)
def divide(node: Node) -> Value:
    a, b = get_binary_inputs(node)
    if b.dtype.kind != "f":
        _require_nonzero_divisor(node, b.subtract_zero_point() if has_quantized_arithmetic(b) else b.value)
    return arithmetic.divide(a, b, node.output, node.activation)


@register_operator("FLOOR_DIV", max_version=3, inputs=2, types="float32 int8 int16 int32")
def floor_divide(node: Node) -> Value:
    a, b = get_binary_inputs(node)
    _require_nonzero_divisor(node, b.value)
    return arithmetic.floor_divide(a.value, b.value)


@register_operator("FLOOR_MOD", max_version=2, inputs=2, types="float32 int8 int16 int32 int64")
def floor_modulo(node: Node) -> Value:
    a, b = get_binary_inputs(node)
    if b.dtype.kind != "f":
        _require_nonzero_divisor(node, b.value)
    return arithmetic.floor_modulo(a.value, b.value)


def _require_nonzero_divisor(node: Node, divisor: Value) -> None:
    node.require(~divisor.equal(0), "integer or floor division by zero")


@register_operator("POW", inputs=2, types="float32 int32", note="Integers wrap.")
def power(node: Node) -> Value:
    base, exponent = (x.value for x in get_binary_inputs(node))
    if base.dtype.kind != "f":
        node.require(exponent >= 0, "integer exponent must not be negative, but is {}", exponent)
    return arithmetic.power(base, exponent)


@register_operator("SQUARED_DIFFERENCE", max_version=2, inputs=2, types="float32 int8 int32")
def squared_difference(node: Node) -> Value:
    return arithmetic.squared_difference(*get_binary_inputs(node), node.output)


@register_operator("MAXIMUM", max_version=4, inputs=2, types=_ARITHMETIC_TYPES)
@register_operator("MINIMUM", max_version=4, inputs=2, types=_ARITHMETIC_TYPES)
@register_operator("ATAN2", inputs=2, types="float16 float32 float64")
@register_operator("BITWISE_XOR", inputs=2, types=_BITWISE_TYPES)
@register_operator("RIGHT_SHIFT", inputs=2, types=_BITWISE_TYPES)
@register_operator("LOGICAL_AND", inputs=2, types="bool")
@register_operator("LOGICAL_OR", inputs=2, types="bool")
def apply_unquantized_function(node: Node) -> Value:
    a, b = get_binary_inputs(node)
    return arithmetic.apply_unquantized(_UNQUANTIZED_FUNCTIONS[node.name], a.value, b.value)


@register_operator("ADD_N", inputs=(2, None), types="float32 int32")
def add_n(node: Node) -> Value:
    terms = [x.value for x in get_same_type_inputs(node)]
    check_same_shape(*terms)
    return functools.reduce(operator.add, terms)


@register_operator("EQUAL", max_version=5, inputs=2, types=f"{_ARITHMETIC_TYPES} bool string", note=_COMPARISON_NOTE)
@register_operator(
    "NOT_EQUAL", max_version=4, inputs=2, types=f"{_ARITHMETIC_TYPES} bool string", note=_COMPARISON_NOTE
)
@register_operator("LESS", max_version=3, inputs=2, types=_ARITHMETIC_TYPES, note=_COMPARISON_NOTE)
@register_operator("LESS_EQUAL", max_version=2, inputs=2, types=_ARITHMETIC_TYPES, note=_COMPARISON_NOTE)
@register_operator("GREATER", max_version=3, inputs=2, types=_ARITHMETIC_TYPES, note=_COMPARISON_NOTE)
@register_operator("GREATER_EQUAL", max_version=3, inputs=2, types=_ARITHMETIC_TYPES, note=_COMPARISON_NOTE)
def compare(node: Node) -> Value:
    a, b = get_same_type_inputs(node)
    return comparison.compare_in_fixed_point(comparison.COMPARISONS[node.name], a, b)


@register_operator("SELECT", max_version=4, inputs=3, types={0: "bool", 1: f"{NUMBERS} bool complex64"})
@register_operator("SELECT_V2", max_version=2, inputs=3, types={0: "bool", 1: f"{NUMBERS} bool complex64"})
def select(node: Node) -> Value:
    condition = node.get_input(0).value
    if_true, if_false = (x.value for x in get_same_type_inputs(node, first=1))
    # Operands of one element may have any ranks.
    has_compatible_ranks = if_true.rank == if_false.rank and condition.rank in (0, min(1, if_true.rank), if_true.rank)
    if node.name == "SELECT" and (has_compatible_ranks or not condition.size == if_true.size == if_false.size == 1):
        # SELECT broadcasts only its condition, and only from a scalar or along the first axis.
        check_same_shape(if_true, if_false)
        if condition.shape not in ((), if_true.shape[:1]):
            check_same_shape(condition, if_true)
        condition = prims.reshape(condition, condition.shape + (1,) * (if_true.rank - condition.rank))
    if if_true.dtype.kind == "c":
        choices = zip(complex_numbers.split_complex(if_true), complex_numbers.split_complex(if_false), strict=True)
        return complex_numbers.make_complex(*(prims.select(condition, a, b) for a, b in choices))
    return prims.select(condition, if_true, if_false)
