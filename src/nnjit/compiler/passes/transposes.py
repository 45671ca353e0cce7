"""Moves transposes after elementwise primitives and concatenations, which then cost no step of their own.

A model from PyTorch transposes each convolution's result to NCHW, applies the activation, and transposes it back.
"""

from collections.abc import Sequence

from nnjit import prims
from nnjit.compiler.passes.manager import PassContext
from nnjit.ir import Elementwise, Graph, Shape, Value, apply, get_contiguous_strides
from nnjit.ir.symbolic import is_provably_equal
from nnjit.prims.contractions import Contraction
from nnjit.prims.movement import Concatenate
from nnjit.prims.views import View, apply_view, are_same_shape, reshape_to_rank_4, undo_transpose


def sink_transposes(graph: Graph, context: PassContext) -> Graph:
    def rule(value: Value, operands: tuple[Value, ...]) -> Value | None:
        if isinstance(value.primitive, Elementwise) and value.rank == 4:
            return _compute_before_transpose(value, operands)
        if isinstance(value.primitive, Concatenate) and (order := _find_common_order(operands)):
            parts = [prims.transpose(x, order) for x in operands]
            return undo_transpose(prims.concatenate(parts, order.index(value.primitive.axis)), order)
        if isinstance(value.primitive, View) and operands != value.operands:
            return _merge_views(operands[0], value.primitive)
        return None

    return graph.rewrite(rule)


def _find_common_order(tensors: Sequence[Value]) -> list[int] | None:
    """Return the order of the axes in memory, if all tensors transpose the result of a step in the same way."""
    views = [x.primitive for x in tensors if isinstance(x.primitive, View)]
    if not views or len(views) < len(tensors) or views[0].is_contiguous:
        return None
    sources = [x.operands[0] for x in tensors]
    if any(x.is_constant or not isinstance(x.primitive, Elementwise | Contraction) for x in sources):
        return None
    first, *others = (view.find_memory_order(source.size) for view, source in zip(views, sources, strict=True))
    return first if all(order == first for order in others) else None


def _compute_before_transpose(value: Value, operands: tuple[Value, ...]) -> Value | None:
    tensors = [x for x in operands if not x.is_constant and are_same_shape(x.shape, value.shape)]
    if not (order := _find_common_order(tensors)):
        return None
    shape, transposed = tensors[0].operands[0].shape, [prims.transpose(reshape_to_rank_4(x), order) for x in operands]
    transposed_shape = [value.shape[axis] for axis in order]
    if not are_same_shape(shape, transposed_shape):
        if not _can_undo_reshape(operands, tensors, shape):
            return None
        transposed = [x if is_provably_equal(x.size, 1) else prims.reshape(x, shape) for x in transposed]
    return undo_transpose(prims.reshape(apply(value.primitive, *transposed), transposed_shape), order)


def _can_undo_reshape(operands: Sequence[Value], tensors: Sequence[Value], source_shape: Shape) -> bool:
    """Of the operands that are not among `tensors`, only a scalar can still be broadcast to `source_shape`."""
    return len(source_shape) == 4 and all(x in tensors or is_provably_equal(x.size, 1) for x in operands)


def _merge_views(x: Value, outer: View) -> Value:
    """Two views are one if each axis of the outer one is a whole axis of the inner one."""
    if isinstance(inner := x.primitive, View) and is_provably_equal(outer.offset, 0):
        inner_axes = zip(inner.shape, get_contiguous_strides(inner.shape), strict=True)
        unused_strides = dict(zip(inner_axes, inner.strides, strict=True))
        axes = zip(outer.shape, outer.strides, strict=True)
        strides = [0 if size == 1 else unused_strides.pop((size, stride), None) for size, stride in axes]
        if len(known_strides := [stride for stride in strides if stride is not None]) == len(strides):
            return apply_view(x.operands[0], View(outer.shape, tuple(known_strides), inner.offset))
    return apply_view(x, outer)
