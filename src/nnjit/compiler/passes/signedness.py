"""Keeps 8-bit tensors in the signedness that the processor's dot product takes.

x86 multiplies unsigned activations and Arm signed ones. Converting at each layer would cost a pass, so all
8-bit tensors are offset by 128 together, and the offset folds into the arithmetic that produces and consumes them.
"""

import dataclasses
from functools import lru_cache

from nnjit.compiler.passes.contractions import convert_at_source, flip_signedness
from nnjit.compiler.passes.manager import PassContext
from nnjit.ir import INT8, UINT8, DType, Elementwise, Expr, Graph, Value, apply, argument
from nnjit.prims.contractions import Contraction
from nnjit.prims.lowered import count_moved_operands


def unify_signedness(graph: Graph, context: PassContext) -> Graph:
    other_type = {UINT8: INT8, INT8: UINT8}.get(context.isa.dot_input)
    if not any(_is_integer_contraction(x) and x.operands[0].dtype == other_type for x in graph.values):
        return graph
    converted_values: dict[Value, Value] = {}  # each value of the other signedness, with its equivalent

    def restore(x: Value) -> Value:
        result = flip_signedness(x)
        converted_values[result] = x
        return result

    def convert(x: Value) -> Value:
        if x not in converted_values:
            converted_values[x] = convert_at_source(x, flip_signedness)
        return converted_values[x]

    def rule(value: Value, operands: tuple[Value, ...]) -> Value | None:
        primitive = value.primitive
        if _is_integer_contraction(value) and operands[0].dtype == other_type:
            assert isinstance(primitive, Contraction)
            shifted = dataclasses.replace(primitive, zero_point=primitive.zero_point + _get_offset(operands[0].dtype))
            return apply(shifted, convert(operands[0]), operands[1])
        if isinstance(primitive, Elementwise):
            converted = tuple(x in converted_values and not x.is_constant for x in operands)
            if value.dtype != other_type and not any(converted):
                return None
            expr = _wrap_with_conversions(primitive.expr, converted, value.dtype == other_type)
            result = apply(
                Elementwise(expr),
                *(converted_values[x] if flip else x for x, flip in zip(operands, converted, strict=True)),
            )
            return restore(result) if value.dtype == other_type else result
        if value.dtype == other_type and count_moved_operands(value) and any(x in converted_values for x in operands):
            return restore(apply(primitive, *(convert(x) if x.dtype == other_type else x for x in operands)))
        return None

    return graph.rewrite(rule)


def _is_integer_contraction(value: Value) -> bool:
    return isinstance(value.primitive, Contraction) and value.dtype.kind != "f"


def _get_offset(dtype: DType) -> int:
    return 128 if dtype == INT8 else -128


def _get_other_type(dtype: DType) -> DType:
    return UINT8 if dtype == INT8 else INT8


@lru_cache(maxsize=1024)
def _wrap_with_conversions(expr: Expr, converted: tuple[bool, ...], convert_result: bool) -> Expr:
    def rewrite_node(node: Expr) -> Expr:
        if node.op == "argument" and converted[node.attribute]:
            return flip_signedness(argument(node.attribute, _get_other_type(node.dtype)))
        return node

    inner = expr.transform(rewrite_node)
    return flip_signedness(inner) if convert_result else inner
