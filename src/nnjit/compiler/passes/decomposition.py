"""Passes that replace a primitive by others, which have lowerings."""

from nnjit import prims
from nnjit.compiler.passes.manager import PassContext
from nnjit.ir import FLOAT32, INT32, Graph, Value, apply
from nnjit.ir.symbolic import get_min_nonzero, is_provably_at_least, is_static
from nnjit.prims.attention import Softmax
from nnjit.prims.contractions import BatchMatmul
from nnjit.prims.lowered import IndexMap
from nnjit.prims.movement import Gather
from nnjit.support.memory import round_up


def decompose_softmax(graph: Graph, context: PassContext) -> Graph:
    def rule(value: Value, operands: tuple[Value, ...]) -> Value | None:
        if not isinstance(value.primitive, Softmax):
            return None
        (x,) = operands
        weights = prims.exp(x - prims.reduce(x, "max", -1))
        return weights * (1 / prims.reduce(weights, "add", -1))

    return graph.rewrite(rule)


def pad_symbolic_columns(graph: Graph, context: PassContext) -> Graph:
    """Give a batched product at least a whole panel of columns, so that one kernel serves every size."""
    width = 2 * context.isa.lanes(FLOAT32)

    def rule(value: Value, operands: tuple[Value, ...]) -> Value | None:
        if not isinstance(value.primitive, BatchMatmul) or is_static(columns := value.shape[3]):
            return None
        if get_min_nonzero(columns) >= width:
            return None
        padded = prims.pad(operands[1], [(0, 0), (0, 0), (0, round_up(columns, width) - columns), (0, 0)])
        return prims.slice_axis(apply(value.primitive, operands[0], padded), 3, 0, columns)

    return graph.rewrite(rule)


def use_index_maps(graph: Graph, context: PassContext) -> Graph:
    """Gather the rows or columns of an image without a copy, if the indices depend only on shapes, as in a resize."""
    depends_on_data: set[Value] = set(graph.inputs)
    for value in graph.values:
        if value.primitive.has_effect or not depends_on_data.isdisjoint(value.operands):
            depends_on_data.add(value)

    def rule(value: Value, operands: tuple[Value, ...]) -> Value | None:
        if not isinstance(gather := value.primitive, Gather) or value.rank != 4 or gather.axis not in (1, 2):
            return None
        (x, indices), length = operands, operands[0].shape[gather.axis]
        if indices.rank != 1 or value.operands[1] in depends_on_data or not is_provably_at_least(length, 1):
            return None
        if indices.size == 1:  # a mapped axis cannot be broadcast
            return None
        return apply(IndexMap(gather.axis), x, prims.minimum(prims.maximum(indices, 0), length - 1).cast(INT32))

    return graph.rewrite(rule)
