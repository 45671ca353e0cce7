"""Closure conversion: turns values traced inside a loop or a branch into a graph of their own."""

from collections.abc import Callable, Sequence

from nnjit.ir import Graph, Input, Value, placeholder
from nnjit.ir.order import topological_sort


def lift_captured_values(
    first_serial_number: int,
    parameters: Sequence[Value],
    outputs: Sequence[Value],
    effects: Sequence[Value] = (),
    is_pinned: Callable[[Value], bool] = lambda value: False,
) -> tuple[Graph, list[Value]]:
    """Return the graph, and the outer values that became its inputs after `parameters`.

    Values from before `first_serial_number` are outer. So is any later one that depends on no parameter, which
    hoists invariant code, unless it has an effect or `is_pinned`.
    """
    inner = {x: x for x in parameters}
    captured: dict[Value, Value] = {}

    def get_inner_value(x: Value) -> Value:
        return x if x.is_constant else inner[x] if x in inner else captured.setdefault(x, placeholder(x.type))

    def is_leaf(x: Value) -> bool:
        # A variable's placeholder is created when it is first read, which may be inside.
        return x.is_constant or x in inner or x.serial_number < first_serial_number or type(x.primitive) is Input

    for value in topological_sort([*effects, *outputs], lambda x: () if is_leaf(x) else x.operands):
        depends_on_body = any(x in inner for x in value.operands)
        if not is_leaf(value) and (depends_on_body or value.primitive.has_effect or is_pinned(value)):
            inner[value] = Value(value.primitive, tuple(map(get_inner_value, value.operands)), value.type)
    results, inner_effects = tuple(map(get_inner_value, outputs)), tuple(map(get_inner_value, effects))
    return Graph((*parameters, *captured.values()), results, inner_effects), list(captured)
