"""Moves a 1x1 convolution before the upsampling that it reads, where there are fewer pixels.

The convolution mixes channels and the upsampling mixes pixels, both linearly, so they commute. If only some operands of
a concatenation are upsampled, as in a feature pyramid, each gets its own convolution and the sums are added.
"""

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

from nnjit import prims
from nnjit.compiler.passes.manager import PassContext
from nnjit.ir import FLOAT32, INT32, Elementwise, Graph, Value, apply, argument, get_contiguous_strides
from nnjit.ir.symbolic import are_static, estimate_dim, is_provably_equal
from nnjit.prims.contractions import Convolution
from nnjit.prims.movement import Concatenate, Gather
from nnjit.prims.views import View, are_same_shape
from nnjit.prims.windows import Window

# Upsampling one sum costs about as much as this many products.
_MIN_SAVED_PRODUCTS = {FLOAT32: 12, INT32: 48}
_INTERPOLATION = Elementwise(argument(0, FLOAT32) * argument(2, FLOAT32) + argument(1, FLOAT32) * argument(3, FLOAT32))


class _Upsampling(NamedTuple):
    source: Value
    apply: Callable[[Value], Value]  # takes any number of channels, and leaves a broadcast to its caller


def convolve_before_upsampling(graph: Graph, context: PassContext) -> Graph:
    def rule(value: Value, operands: tuple[Value, ...]) -> Value | None:
        product = value.primitive
        if not isinstance(product, Convolution) or (product.window, product.groups) != (Window((1, 1)), 1):
            return None
        x, weights = operands
        if product.dtype not in _MIN_SAVED_PRODUCTS or not weights.is_constant:
            return None
        parts = x.operands if x.primitive == Concatenate(3) else (x,)
        if not are_static([part.shape[3] for part in parts]):
            return None
        terms, others, start = list[Value](), list[tuple[Value, Value]](), 0
        for part in parts:
            part_weights = prims.slice_axis(weights, 3, start, start := start + part.shape[3])
            upsampling = _find_upsampling(part)
            saved_share = 1 - estimate_dim(upsampling.source.size) / max(1, estimate_dim(part.size))
            if part.shape[3] * saved_share >= _MIN_SAVED_PRODUCTS[product.dtype]:
                terms.append(upsampling.apply(apply(product, upsampling.source, part_weights)))
            else:
                others.append((part, part_weights))
        if not terms or (len(others) > 1 and graph.use_counts[value.operands[0]] > 1):
            return None
        if others:
            terms.insert(0, apply(product, *(prims.concatenate(group, 3) for group in zip(*others, strict=True))))
        return prims.broadcast_to(functools.reduce(operator.add, terms), value.shape)

    return graph.rewrite(rule)


def _find_upsampling(x: Value) -> _Upsampling:
    """Return the identity if `x` is not upsampled."""
    if _is_spatial_broadcast(x):
        return _Upsampling(x.operands[0], lambda y: y)
    steps = []
    while (step := _find_last_step(x)) and estimate_dim(step.source.size) < estimate_dim(x.size):
        steps.append(step.apply)
        x = step.source
    return _Upsampling(x, lambda y: functools.reduce(lambda z, function: function(z), reversed(steps), y))


def _find_last_step(x: Value) -> _Upsampling | None:
    if _is_spatial_gather(x):
        return _Upsampling(x.operands[0], lambda y: apply(x.primitive, y, x.operands[1]))
    if x.primitive == _INTERPOLATION:
        lower, upper, *weights = x.operands
        if not all(map(_is_spatial_gather, (lower, upper))) or lower.operands[0] is not upper.operands[0]:
            return None
        if any(weight.shape[-1:] != (1,) for weight in weights):
            return None
        return _Upsampling(
            lower.operands[0],
            lambda y: apply(x.primitive, *(apply(z.primitive, y, z.operands[1]) for z in (lower, upper)), *weights),
        )
    return None


def _is_spatial_broadcast(x: Value) -> bool:
    if not isinstance(view := x.primitive, View) or x.operands[0].rank != 4 or not is_provably_equal(view.offset, 0):
        return False
    source = x.operands[0]
    axes = zip(source.shape, get_contiguous_strides(source.shape), view.shape, view.strides, strict=True)
    return is_provably_equal(source.shape[3], x.shape[3]) and all(
        is_provably_equal(stride * (size - 1), 0)
        if is_provably_equal(source_size, 1)
        else are_same_shape((size, stride), (source_size, source_stride))
        for source_size, source_stride, size, stride in axes
    )


def _is_spatial_gather(x: Value) -> bool:
    return isinstance(x.primitive, Gather) and x.primitive.axis in (1, 2) and x.rank == x.operands[0].rank == 4
