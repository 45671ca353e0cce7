"""Merges the minimum and the maximum of each row, and the arithmetic on them, into one step."""

from collections import defaultdict
from collections.abc import Mapping

from nnjit import prims
from nnjit.compiler.passes.manager import PassContext
from nnjit.ir import FLOAT32, Elementwise, Expr, Graph, Value, apply, argument
from nnjit.ir.symbolic import is_provably_at_least
from nnjit.prims.lowered import RowExtremes
from nnjit.prims.reductions import Reduce
from nnjit.prims.views import are_same_shape

_EXTREMES = ("min", "max")  # in the order of `RowExtremes`'s arguments


def fuse_row_extremes(graph: Graph, context: PassContext) -> Graph:
    reductions = _find_reductions(graph, RowExtremes.MIN_VECTORS * context.isa.lanes(FLOAT32))
    if not reductions:
        return graph
    sources = {value: value.operands[0] for value in reductions}  # of the reductions and of what only they determine
    exprs = {value: argument(index, FLOAT32) for value, index in reductions.items()}
    read_values = set(graph.outputs)
    for value in graph.values:
        operand_sources = {sources.get(x) for x in value.operands}
        is_float = isinstance(value.primitive, Elementwise) and value.dtype == FLOAT32
        if is_float and len(operand_sources) == 1 and (source := operand_sources.pop()) is not None:
            sources[value], exprs[value] = source, _inline_operands(value, exprs)
        else:
            read_values.update(value.operands)
    members: dict[Value, list[Value]] = defaultdict(list)
    for value, source in sources.items():
        members[source].append(value)
    steps: dict[Value, Value] = {}
    new_sources: dict[Value, Value] = {}

    def rule(value: Value, operands: tuple[Value, ...]) -> Value | None:
        if value in reductions:
            new_sources[sources[value]] = operands[0]
        if value not in sources or value not in read_values:
            return None
        results = [x for x in members[sources[value]] if x in read_values]
        if (source := sources[value]) not in steps:
            steps[source] = apply(RowExtremes(tuple(exprs[x] for x in results)), new_sources[source])
            steps[source].origins = tuple(sorted({n for x in members[source] for n in x.origins}))
        index = results.index(value)
        return prims.slice_axis(steps[source], 3, index, index + 1)

    return graph.rewrite(rule)


def _find_reductions(graph: Graph, min_length: int) -> dict[Value, int]:
    """Return the minima and maxima of the tensors whose rows have both, each with its argument's index."""
    by_source: dict[Value, dict[Value, int]] = defaultdict(dict)
    for value in graph.values:
        reduce = value.primitive
        if (
            not isinstance(reduce, Reduce)
            or reduce.combine not in _EXTREMES
            or (value.dtype, value.rank) != (FLOAT32, 4)
        ):
            continue
        (x,) = value.operands
        if are_same_shape(value.shape, (*x.shape[:3], 1)) and is_provably_at_least(x.shape[3], min_length):
            by_source[x][value] = _EXTREMES.index(reduce.combine)
    return {
        value: index for pair in by_source.values() if len(set(pair.values())) == 2 for value, index in pair.items()
    }


def _inline_operands(value: Value, exprs: Mapping[Value, Expr]) -> Expr:
    assert isinstance(value.primitive, Elementwise)
    return value.primitive.expr.substitute({index: exprs[x] for index, x in enumerate(value.operands)})
