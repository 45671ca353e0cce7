"""The scalar functions that SCATTER, SORT, REDUCE and REDUCE_WINDOW take as regions."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal

from nnjit import prims
from nnjit.ir import BOOL, DType, Elementwise, Expr, TensorType, Value, argument, literal, placeholder
from nnjit.ir.graph import Graph
from nnjit.ir.value import trace
from nnjit.ops import arithmetic
from nnjit.prims.reductions import Combine
from nnjit.prims.views import Reinterpret, View
from nnjit.support.errors import InvalidModelError, UnsupportedError

_NUMERIC_COMBINERS: list[tuple[arithmetic.BinaryFunction, Combine]] = [
    (operator.add, "add"),
    (operator.mul, "mul"),
    (prims.maximum, "max"),
    (prims.minimum, "min"),
    # Converters rewrite a region's maximum and minimum as MAXIMUM and MINIMUM.
    (arithmetic.select_greater, "max"),
    (arithmetic.select_lesser, "min"),
]
_BOOLEAN_COMBINERS: dict[Combine, Combine] = {"add": "max", "mul": "min"}


@dataclass(frozen=True)
class Computation:
    """A function of scalars, with one expression for each result."""

    parameter_types: tuple[DType, ...]
    results: tuple[Expr, ...]

    def apply(self, *operands: Value) -> list[Value]:
        """Evaluate the function elementwise."""
        return [trace(_substitute_arguments, *operands, expr=result) for result in self.results]

    def fold(self, terms: Sequence[Sequence[Value]]) -> list[Value]:
        """Evaluate `f(f(terms[0], terms[1]), terms[2])` and so on, as one elementwise primitive for each result."""
        if len(terms) == 1:
            return list(terms[0])
        operands = [x for term in terms for x in term]
        return [trace(_fold_left, *operands, results=self.results, index=index) for index in range(len(self.results))]

    def match_combiner(self) -> Combine | Literal["set"] | None:
        """Return the one operation, if any, by which a reducer combines each accumulator with its own element."""
        count = len(self.results)
        matches = {
            _make_combiner_templates(result.dtype, index, count + index).get(result)
            for index, result in enumerate(self.results)
        }
        return matches.pop() if len(matches) == 1 else None

    def promote_operands(self, operands: Sequence[Value], name: str) -> list[Value]:
        """Cast `operands` to the accumulator types of this reducer, and check its signature."""
        types = tuple(result.dtype for result in self.results)
        if (
            self.parameter_types != types * 2
            or len(operands) != len(types)
            or not all(map(_is_promotable, (x.dtype for x in operands), types, strict=True))
        ):
            raise InvalidModelError(
                f"a computation from {list(map(str, self.parameter_types))} to {list(map(str, types))} "
                f"cannot combine {name} of types {[str(x.dtype) for x in operands]}"
            )
        return [x.cast(dtype) for x, dtype in zip(operands, types, strict=True)]


def trace_computation(function: Callable[..., Sequence[Value]], parameter_types: Sequence[DType]) -> Computation:
    """Call `function` on scalar placeholders, and collapse the graph that it builds into expressions."""
    parameters = tuple(placeholder(TensorType(dtype, ())) for dtype in parameter_types)
    graph = Graph(parameters, tuple(function(*parameters)))
    exprs = {x: argument(index, x.dtype) for index, x in enumerate(parameters)}

    def get_expr(x: Value) -> Expr:
        if x.size != 1:
            raise UnsupportedError(f"a computation must operate on scalars, not on {x.type}")
        return literal(x.read().ravel()[0], x.dtype) if x.is_constant else exprs[x]

    for value in graph.values:
        operands = [get_expr(x) for x in value.operands]
        match value.primitive:
            case Elementwise(expr):
                exprs[value] = _substitute_arguments(*operands, expr=expr)
            case View() | Reinterpret() if value.size == 1:
                exprs[value] = operands[0].bitcast(value.dtype)
            case other:
                raise UnsupportedError(f"a computation must be elementwise, but contains a {type(other).__name__}")
    return Computation(tuple(parameter_types), tuple(map(get_expr, graph.outputs)))


def _substitute_arguments(*operands: Expr, expr: Expr) -> Expr:
    return expr.substitute(dict(enumerate(operands)))


def _fold_left(*operands: Expr, results: tuple[Expr, ...], index: int) -> Expr:
    count = len(results)
    accumulators = operands[:count]
    for start in range(count, len(operands), count):
        arguments = (*accumulators, *operands[start : start + count])
        accumulators = tuple(_substitute_arguments(*arguments, expr=result) for result in results)
    return accumulators[index]


@cache
def _make_combiner_templates(dtype: DType, left: int, right: int) -> dict[Expr, Combine | Literal["set"]]:
    """Return the expression of each known combiner of the arguments `left` and `right`. Expressions are interned."""

    def apply_all_combiners(a: Value, b: Value) -> list[Value]:
        results = [arithmetic.apply_unquantized(function, a, b) for function, _ in _NUMERIC_COMBINERS]
        return [*results, a | b, a & b] if dtype == BOOL else results

    names = [name for _, name in _NUMERIC_COMBINERS]
    if dtype == BOOL:
        names = [*(_BOOLEAN_COMBINERS.get(name, name) for name in names), "max", "min"]
    a, b = argument(left, dtype), argument(right, dtype)
    templates: dict[Expr, Combine | Literal["set"]] = {b: "set"}
    if dtype.kind in "biuf":
        for expr, name in zip(trace_computation(apply_all_combiners, [dtype, dtype]).results, names, strict=True):
            templates[_substitute_arguments(a, b, expr=expr)] = templates[_substitute_arguments(b, a, expr=expr)] = name
    return templates


def _is_promotable(source: DType, target: DType) -> bool:
    is_same_kind = source.kind == target.kind or {source.kind, target.kind} == {"i", "u"}
    return is_same_kind and source.itemsize <= target.itemsize
