"""Stores an 8-bit tensor as int16 if a contraction reads it as that, which saves a separate step to widen it."""

from collections import defaultdict
from functools import lru_cache

from nnjit.compiler.passes.manager import PassContext
from nnjit.ir import INT8, INT16, UINT8, Elementwise, Expr, Graph, Value, apply, argument
from nnjit.prims.lowered import IndexMap
from nnjit.prims.reductions import WindowReduce
from nnjit.prims.views import View

_WIDENINGS = frozenset(Elementwise(argument(0, dtype).cast(INT16)) for dtype in (INT8, UINT8))


def store_widened_activations(graph: Graph, context: PassContext) -> Graph:
    """The widening then fuses into the producer. Other users narrow the value again, which their bounds make free."""
    selected = _select_values(graph)
    wide_values: dict[Value, Value] = {}  # one for each operand of a widening, however many contractions read it

    def rule(value: Value, operands: tuple[Value, ...]) -> Value | None:
        primitive = value.primitive
        if _is_widening(value):
            return wide_values.setdefault(value.operands[0], operands[0].cast(INT16))
        is_wide = tuple([x in selected for x in value.operands])
        if not any(is_wide) and value not in selected:
            return None
        if isinstance(primitive, Elementwise):
            primitive = Elementwise(_narrow_arguments(primitive.expr, is_wide))
        result = apply(primitive, *operands)
        return result.cast(INT16) if value in selected else result

    return graph.rewrite(rule) if any(map(_is_widening, graph.values)) else graph


def _is_widening(value: Value) -> bool:
    return isinstance(value.primitive, Elementwise) and value.primitive in _WIDENINGS


def _select_values(graph: Graph) -> set[Value]:
    """Return the values that are widened somewhere and otherwise read only by expressions, with all their views."""
    producers: dict[Value, Value] = {}  # of a value and of its views
    user_kinds: dict[Value, set[str]] = defaultdict(set)
    for value in graph.values:
        if isinstance(value.primitive, View | IndexMap):
            if value.operands[0] in producers:
                producers[value] = producers[value.operands[0]]
            continue
        is_elementwise = isinstance(value.primitive, Elementwise)
        for producer in (producers[x] for x in value.operands if x in producers):
            user_kinds[producer].add("widening" if _is_widening(value) else "expression" if is_elementwise else "other")
        if value.dtype in (INT8, UINT8) and (is_elementwise or isinstance(value.primitive, WindowReduce)):
            producers[value] = value
    for producer in (producers[x] for x in graph.outputs if x in producers):
        user_kinds[producer].add("other")
    return {value for value, producer in producers.items() if user_kinds[producer] - {"expression"} == {"widening"}}


@lru_cache(maxsize=1024)
def _narrow_arguments(expr: Expr, is_wide: tuple[bool, ...]) -> Expr:
    def narrow(node: Expr) -> Expr:
        is_selected = node.op == "argument" and is_wide[node.attribute]
        return argument(node.attribute, INT16).cast(node.dtype) if is_selected else node

    return expr.transform(narrow)
