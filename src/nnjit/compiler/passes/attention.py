"""Recognises `softmax(f(queries @ keys.mT)) @ values`, as composites and converters express it, and fuses it."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from nnjit import prims
from nnjit.compiler.passes.manager import PassContext
from nnjit.compiler.passes.masks import compute_key_ranges
from nnjit.ir import FLOAT32, Dim, Elementwise, Expr, Graph, Shape, Value, apply, argument, literal
from nnjit.ir.symbolic import are_static, divide_exactly, is_static
from nnjit.prims.attention import Attention, Softmax
from nnjit.prims.contractions import BatchMatmul, Convolution
from nnjit.prims.views import View, split_view, undo_transpose

_MAX_DEPTH = 1024
_MAX_SCANNED_SIZE = 1 << 22
_MAX_CHAIN_LENGTH = 12  # of the primitives between the first product and the softmax


class _Match(NamedTuple):
    """The members are in order, from the first product to the second."""

    members: Sequence[Value]
    score_steps: Sequence[tuple[Value, Value]]  # each elementwise member, with the member that it reads
    is_transposed: bool  # the second product is `values.mT @ probabilities.mT`, as in models with NCHW tensors


def fuse_attention(graph: Graph, context: PassContext) -> Graph:
    if not any(isinstance(value.primitive, Softmax) for value in graph.values):
        return graph
    rewritten: dict[Value, Value] = {}

    def rule(value: Value, operands: tuple[Value, ...]) -> Value | None:
        rewritten.update(zip(value.operands, operands, strict=True))
        if not _is_product(value):
            return None
        match = _match_attention(value, graph.use_counts) or _match_attention(
            value, graph.use_counts, is_transposed=True
        )
        if not match:
            return None
        result = _create_attention(match, rewritten)
        origins = tuple(sorted({origin for member in match.members for origin in member.origins}))
        next(x for x in (result, *result.operands) if isinstance(x.primitive, Attention)).origins = origins
        return result

    return graph.rewrite(rule)


def _is_product(value: Value) -> bool:
    """A product with a single matrix, as with one head of keys, is a pointwise convolution."""
    primitive = value.primitive
    is_pointwise = isinstance(primitive, Convolution) and (primitive.groups, *primitive.window[:2]) == (
        1,
        (1, 1),
        (1, 1),
    )
    is_product = is_pointwise or isinstance(primitive, BatchMatmul)
    return is_product and value.dtype == FLOAT32 and not value.operands[1].is_constant


def _is_reshape(value: Value) -> bool:
    """Return whether the view reshapes only the leading axes."""
    if not isinstance(view := value.primitive, View) or not view.is_contiguous:
        return False
    return value.size == value.operands[0].size and value.shape[-1:] == value.operands[0].shape[-1:]


def _match_attention(output: Value, use_counts: Counter[Value], is_transposed: bool = False) -> _Match | None:
    probabilities = output.operands[1 if is_transposed else 0]
    members = [output, probabilities]
    while _is_reshape(members[-1]):
        members.append(members[-1].operands[0])
    if not isinstance(members[-1].primitive, Softmax) or any(use_counts[x] > 1 for x in members[1:]):
        return None
    if not (chain := _find_chain(members[-1].operands[0], use_counts, _MAX_CHAIN_LENGTH)):
        return None
    depths = chain[0].operands[0].shape[3], output.shape[2 if is_transposed else 3]
    matrices = _get_matrices(probabilities, output) if is_transposed else probabilities
    if chain[0].shape != matrices.shape or not are_static(depths) or not 0 < min(depths) <= max(depths) <= _MAX_DEPTH:
        return None
    steps = [(x, source) for source, x in itertools.pairwise(chain) if isinstance(x.primitive, Elementwise)]
    return _Match([*chain, *reversed(members)], steps, is_transposed)


def _find_chain(value: Value, use_counts: Counter[Value], max_length: int) -> list[Value] | None:
    """Return the values from a product to `value`, each of which only the next one reads."""
    if use_counts[value] > 1 or not max_length or value.dtype != FLOAT32:
        return None
    if _is_product(value):
        return [value]
    is_elementwise = isinstance(value.primitive, Elementwise) and all(x.dtype.itemsize <= 4 for x in value.operands)
    for operand in dict.fromkeys(value.operands) if is_elementwise or _is_reshape(value) else ():
        is_same_size = operand.size == value.size and operand.shape[-1:] == value.shape[-1:]
        if is_same_size and (chain := _find_chain(operand, use_counts, max_length - 1)):
            return [*chain, value]
    return None


def _create_attention(match: _Match, rewritten: dict[Value, Value]) -> Value:
    first, last = match.members[0], match.members[-1]
    queries, shape = rewritten[first.operands[0]], first.shape
    keys = _get_matrices(rewritten[first.operands[1]], first)
    left, right = (rewritten[x] for x in last.operands)
    values = prims.move_axis(left if match.is_transposed else _get_matrices(right, last), 2, 3)
    keys, key_scale = _extract_scale(keys)
    score, operands = argument(0, FLOAT32), list[Value]()
    score = score if key_scale is None else score * key_scale
    for step, source in match.score_steps:
        assert isinstance(step.primitive, Elementwise)
        arguments = {}
        for index, x in enumerate(step.operands):
            if x is source:
                arguments[index] = score
            elif (number := _read_uniform_constant(x)) is not None:
                arguments[index] = number
            else:
                operands.append(prims.broadcast_to(rewritten[x], step.shape))
                arguments[index] = argument(len(operands), x.dtype)
        if (result := step.primitive.expr.substitute(arguments)) is not score + 0:  # a softmax ignores the sign of 0
            score = result
    if grouped := _find_shared_heads(keys, values):
        keys, values = grouped
        shape = (shape[0], keys.shape[1], shape[1] // keys.shape[1] * shape[2], shape[3])
    operands = [_reshape_broadcast(x, shape) for x in operands]
    queries, key_ranges = (
        prims.reshape(queries, (*shape[:3], keys.shape[3])),
        compute_key_ranges(score, operands, shape[3]),
    )
    attention = apply(Attention(score), queries, keys, values, key_ranges, *operands)
    output = prims.reshape(attention, (*first.shape[:3], values.shape[3]))
    return prims.move_axis(output, 2, 3) if match.is_transposed else output


def _read_uniform_constant(x: Value) -> Expr | None:
    """An encoder's mask is often a whole matrix of zeros."""
    if not x.is_constant or x.size > _MAX_SCANNED_SIZE:
        return None
    elements = x.read().ravel()
    return literal(elements[0], x.dtype) if x.size == 1 or (x.size and elements.min() == elements.max()) else None


def _get_matrices(weights: Value, product: Value) -> Value:
    """Return a product's second operand as [batch, head, columns, depth]."""
    if isinstance(product.primitive, BatchMatmul):
        return weights
    return prims.broadcast_to(prims.reshape(weights, weights.shape[::3]), (*product.shape[:2], *weights.shape[::3]))


def _extract_scale(keys: Value) -> tuple[Value, Expr | None]:
    """PyTorch scales the keys, which would be a pass over the whole cache."""
    source, view = split_view(keys)
    if isinstance(source.primitive, Elementwise) and source.primitive.expr.op == "mul" and len(source.operands) == 2:
        (x, factor), factors = source.operands, source.primitive.expr.operands
        if factor.is_constant and factor.size == 1 and factors == (argument(0, FLOAT32), argument(1, FLOAT32)):
            return _compose_views(x, view), literal(factor.read().item(), FLOAT32)
    return keys, None


def _compose_views(x: Value, view: View) -> Value:
    """Apply `view` to `x`. If it only reshapes and transposes, it merges with a view that `x` is."""
    if (order := view.find_memory_order(x.size)) is None:
        return apply(view, x)
    return undo_transpose(prims.reshape(x, [view.shape[axis] for axis in order]), order)


def _find_shared_heads(keys: Value, values: Value) -> tuple[Value, Value] | None:
    """If consecutive heads repeat the same keys and values, return each of those once."""
    head_count, source = keys.shape[1], split_view(keys)[0]
    repeated_axes = zip(source.shape, split_view(source)[1].strides, strict=True)
    for group_size in (head_count, *(size for size, stride in repeated_axes if stride == 0)):
        if are_static((head_count, group_size)) and group_size > 1 and not head_count % group_size:
            first, second = (_select_first_of_each_group(x, group_size) for x in (keys, values))
            if first is not None and second is not None:
                return first, second
    return None


def _select_first_of_each_group(x: Value, group_size: int) -> Value | None:
    batch, head_count, *matrix_shape = x.shape
    shape = (batch, head_count // group_size, *matrix_shape)
    groups = _compose_views(*split_view(prims.reshape(x, (*shape[:2], group_size, *matrix_shape))))
    return prims.reshape(prims.slice_axis(groups, 2, 0, 1), shape) if split_view(groups)[1].strides[2] == 0 else None


def _reshape_broadcast(x: Value, shape: Shape) -> Value:
    """Reshape a broadcast tensor, and leave size 1 on each axis along which it only repeats."""
    groups = _find_common_factors(x.shape, shape)
    if groups is None:
        return prims.reshape(x, shape)
    factored, sizes, axis = prims.reshape(x, [factor for factors in groups for factor in factors]), [], 0
    strides = split_view(factored)[1].strides
    for size, factors in zip(shape, groups, strict=True):
        axes, axis = range(axis, axis + len(factors)), axis + len(factors)
        is_repeated = all(strides[n] == 0 for n in axes)
        for n in axes if is_repeated else ():
            source, view = split_view(factored)
            factored = apply(View((*view.shape[:n], 1, *view.shape[n + 1 :]), view.strides, view.offset), source)
        sizes.append(1 if is_repeated else size)
    return prims.reshape(factored, sizes)


def _find_common_factors(old_shape: Shape, new_shape: Shape) -> list[list[Dim]] | None:
    """Split each size of `new_shape` into factors, such that those also split each size of `old_shape`."""
    remaining, groups = [size for size in reversed(old_shape) if size != 1], []
    for size in new_shape:
        factors = []
        while not (is_static(size) and size == 1):
            if not remaining:
                return None
            if (quotient := divide_exactly(size, remaining[-1])) is not None:
                factors.append(remaining.pop())
                size = quotient
            elif (quotient := divide_exactly(remaining[-1], size)) is not None:
                factors.append(size)
                remaining[-1], size = quotient, 1
            else:
                return None
        groups.append(factors)
    return groups
