"""Pads a tensor once for all its users. It can be computed in only one padded buffer, and each other takes a copy."""

from collections import defaultdict
from collections.abc import Hashable

from nnjit import prims
from nnjit.compiler.passes.manager import PassContext
from nnjit.ir import Graph, Value, get_contiguous_strides
from nnjit.ir.symbolic import are_static, estimate_dim
from nnjit.prims.movement import Pad
from nnjit.prims.views import View, apply_view

type _Widths = tuple[tuple[int, int], ...]


def merge_sibling_pads(graph: Graph, context: PassContext) -> Graph:
    """Replace pads of one tensor with one fill value by slices of a pad that has the largest of their widths.

    Run it after `legalize_contractions`, which moves conversions before a pad but not before a slice.
    """
    siblings: dict[Hashable, list[Value]] = defaultdict(list)
    for value in graph.values:
        if isinstance(pad := value.primitive, Pad) and are_static([width for pair in pad.widths for width in pair]):
            x, fill = value.operands
            if fill.is_constant and value not in graph.outputs:
                siblings[x, fill.read().tobytes()].append(value)
    groups = {value: pads for pads in siblings.values() if len(pads) > 1 for value in pads}
    merged: dict[Value, Value] = {}  # by the first pad of a group

    def rule(value: Value, operands: tuple[Value, ...]) -> Value | None:
        if (pads := groups.get(value)) is None:
            return None
        widths = tuple(
            (max(before for before, _ in pairs), max(after for _, after in pairs))
            for pairs in zip(*map(_get_widths, pads), strict=True)
        )
        padded = merged.setdefault(pads[0], prims.pad(operands[0], widths, operands[1]))
        if estimate_dim(padded.size) >= sum(estimate_dim(x.size) for x in pads):
            return None
        strides = get_contiguous_strides(padded.shape)
        offset = sum((a[0] - b[0]) * stride for a, b, stride in zip(widths, _get_widths(value), strides, strict=True))
        return apply_view(padded, View(value.shape, strides, offset))

    return graph.rewrite(rule) if groups else graph


def _get_widths(value: Value) -> _Widths:
    assert isinstance(value.primitive, Pad)
    return value.primitive.widths
