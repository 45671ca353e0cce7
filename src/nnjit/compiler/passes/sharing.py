"""Lets layers share kernels: where expressions differ only in their literals, those literals become operands."""

import dataclasses
from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import lru_cache

from nnjit.compiler.passes.manager import PassContext
from nnjit.ir import Elementwise, Expr, Graph, Value, argument, constant
from nnjit.prims.lowered import Fused

_MAX_ADDED_OPERANDS = 12

type _Position = tuple[int, int]
"""The index of a node in `_list_operations`, and the index of one of its operands."""


def parameterize_literals(graph: Graph, context: PassContext) -> Graph:
    families: dict[Hashable, dict[Expr, None]] = defaultdict(dict)
    for value in graph.values:
        if (expr := _get_expression(value)) is not None:
            families[_get_family(value, expr)][expr] = None
    parameters = {key: _find_parameters(list(members)) for key, members in families.items() if len(members) > 1}

    def rule(value: Value, operands: tuple[Value, ...]) -> Value | None:
        if (expr := _get_expression(value)) is None or not (positions := parameters.get(_get_family(value, expr))):
            return None
        primitive = value.primitive
        first_index = len(operands) - (primitive.arity - 1 if isinstance(primitive, Fused) else 0)
        expr, literals = _replace_literals(expr, positions, first_index)
        primitive = dataclasses.replace(primitive, epilogue=expr) if isinstance(primitive, Fused) else Elementwise(expr)
        return Value(primitive, (*operands, *[constant(x.number) for x in literals]), value.type)

    return graph.rewrite(rule) if any(parameters.values()) else graph


def _get_expression(value: Value) -> Expr | None:
    primitive = value.primitive
    if isinstance(primitive, Fused):
        return primitive.epilogue
    return primitive.expr if isinstance(primitive, Elementwise) else None


def _get_family(value: Value, expr: Expr) -> Hashable:
    return type(getattr(value.primitive, "anchor", None)).__name__, _get_skeleton(expr)


def _list_operations(expr: Expr) -> list[Expr]:
    return [node for node in expr.list_nodes() if node.op != "literal"]


def _is_parameterizable(node: Expr, operand: Expr) -> bool:
    """A literal divisor avoids a division, and a literal float bound avoids a test for NaN."""
    needs_literal = node.op in (("min", "max") if node.dtype.kind == "f" else ("div",))
    return operand.op == "literal" and not needs_literal and operand.dtype.kind != "b"


@lru_cache(maxsize=1024)
def _get_skeleton(expr: Expr) -> Hashable:
    """Return a key that ignores parameterizable literals, and the contents of tables."""
    indices = {node: index for index, node in enumerate(_list_operations(expr))}
    return tuple(
        (
            node.op,
            node.dtype,
            None if node.op == "lookup" else node.attribute,
            *[None if _is_parameterizable(node, x) else indices.get(x, x) for x in node.operands],
        )
        for node in indices
    )


def _find_parameters(members: Sequence[Expr]) -> list[list[_Position]]:
    """Return the positions at which the members' literals differ. Those that always agree share a parameter."""
    positions: dict[tuple[Expr, ...], list[_Position]] = defaultdict(list)
    for index, nodes in enumerate(zip(*map(_list_operations, members), strict=True)):
        for operand_index, operands in enumerate(zip(*(node.operands for node in nodes), strict=True)):
            if operands[0].op == "literal" and len(set(operands)) > 1:
                positions[operands].append((index, operand_index))
    return list(positions.values()) if len(positions) <= _MAX_ADDED_OPERANDS else []


def _replace_literals(expr: Expr, parameters: list[list[_Position]], first_index: int) -> tuple[Expr, list[Expr]]:
    nodes = _list_operations(expr)
    indices = {position: index for index, positions in enumerate(parameters, first_index) for position in positions}
    rebuilt: dict[Expr, Expr] = {}
    for node_index, node in enumerate(nodes):
        rebuilt[node] = node.rebuild(
            [
                argument(indices[node_index, n], x.dtype) if (node_index, n) in indices else rebuilt.get(x, x)
                for n, x in enumerate(node.operands)
            ]
        )
    return rebuilt[expr], [nodes[node_index].operands[n] for (node_index, n), *_ in parameters]
