"""StableHLO's elementwise operators."""

import operator
from collections.abc import Callable

from nnjit import prims
from nnjit.ir import Value
from nnjit.ops.comparison import COMPARISONS
from nnjit.ops.conversion import cast_to_compute_type
from nnjit.ops.stablehlo import elementwise
from nnjit.ops.stablehlo.elementwise import convert_result, get_real_value
from nnjit.ops.validation import check_dtype
from nnjit.support.errors import InvalidModelError
from nnjit.tflite.node import Node
from nnjit.tflite.operators.operands import get_same_type_inputs
from nnjit.tflite.registry import NUMBERS, register_operator

_INTEGERS = "int8 int16 int32 int64 uint8 uint16 uint32 uint64"
_REALS = "float16 float32 float64 int8 int16 uint8"
_NUMBERS_OR_BOOL = f"{NUMBERS} bool"
_RELATIONS = {
    "EQ": "EQUAL",
    "NE": "NOT_EQUAL",
    "GE": "GREATER_EQUAL",
    "GT": "GREATER",
    "LE": "LESS_EQUAL",
    "LT": "LESS",
}


def _register_function(name: str, function: Callable[..., Value], arity: int, types: str, note: str = "") -> None:
    @register_operator(f"STABLEHLO_{name}", inputs=arity, types=types, note=note)
    def lower(node: Node) -> Value:
        inputs = get_same_type_inputs(node)
        check_dtype(inputs[0], "an input with the output's type", node.output.dtype)
        operands = [cast_to_compute_type(get_real_value(x)) for x in inputs]
        return convert_result(function(*operands), node.output)


_QUANTIZED_NOTE = "LiteRT ignores the quantisation parameters."
_ZERO_DIVISOR_NOTE = "An integer divided by 0 gives {}."

_register_function("ABS", lambda x: x if x.dtype.kind == "u" else abs(x), 1, NUMBERS)
_register_function("CBRT", elementwise.cube_root, 1, _REALS)
_register_function("COSINE", prims.cos, 1, _REALS)
_register_function("EXPONENTIAL", prims.exp, 1, _REALS)
_register_function("FLOOR", prims.floor, 1, _REALS)
_register_function("LOG", prims.log, 1, _REALS)
_register_function("LOGISTIC", prims.logistic, 1, _REALS)
_register_function("NEGATE", elementwise.negate, 1, NUMBERS)
_register_function("RSQRT", prims.rsqrt, 1, _REALS)
_register_function("TANH", prims.tanh, 1, _REALS)
_register_function("ADD", operator.add, 2, _NUMBERS_OR_BOOL, _QUANTIZED_NOTE)
_register_function("AND", operator.and_, 2, f"{_INTEGERS} bool")
_register_function("DIVIDE", operator.truediv, 2, NUMBERS, _ZERO_DIVISOR_NOTE.format(0))
_register_function("MAXIMUM", prims.maximum, 2, _NUMBERS_OR_BOOL, _QUANTIZED_NOTE)
_register_function("MINIMUM", prims.minimum, 2, _NUMBERS_OR_BOOL, _QUANTIZED_NOTE)
_register_function("MULTIPLY", operator.mul, 2, _NUMBERS_OR_BOOL, _QUANTIZED_NOTE)
_register_function("OR", operator.or_, 2, f"{_INTEGERS} bool")
_register_function("POWER", elementwise.power, 2, NUMBERS)
_register_function(
    "REMAINDER", elementwise.remainder, 2, f"float16 float32 {_INTEGERS}", _ZERO_DIVISOR_NOTE.format("the dividend")
)
_register_function("SHIFT_LEFT", elementwise.shift_left, 2, _INTEGERS, "A count outside the bit width gives 0.")
_register_function("SUBTRACT", operator.sub, 2, NUMBERS)
_register_function("CLAMP", lambda low, x, high: prims.clamp(x, low, high), 3, _NUMBERS_OR_BOOL)


@register_operator("STABLEHLO_COMPARE", inputs=2, types=_NUMBERS_OR_BOOL)
def compare(node: Node) -> Value:
    operands = [cast_to_compute_type(get_real_value(x)) for x in get_same_type_inputs(node)]
    if node.options.compare_type == "FLOAT_TOTAL_ORDER":
        if operands[0].dtype.kind != "f":
            raise InvalidModelError(f"compare_type FLOAT_TOTAL_ORDER needs floats, not {operands[0].dtype}")
        operands = [elementwise.make_total_order_key(x) for x in operands]
    return COMPARISONS[_RELATIONS[node.options.comparison_direction]](*operands)


@register_operator("STABLEHLO_SELECT", inputs=3, types={0: "bool", 1: _NUMBERS_OR_BOOL})
def select(node: Node) -> Value:
    if_true, if_false = map(get_real_value, get_same_type_inputs(node, first=1))
    return convert_result(prims.select(node.get_input(0).value, if_true, if_false), node.output)


@register_operator(
    "STABLEHLO_CONVERT",
    inputs=1,
    types={0: _NUMBERS_OR_BOOL, "output": _NUMBERS_OR_BOOL},
    note="Floats saturate to integers, with NaN as 0. Integers wrap.",
)
def convert(node: Node) -> Value:
    return convert_result(get_real_value(node.get_input(0)), node.output)
