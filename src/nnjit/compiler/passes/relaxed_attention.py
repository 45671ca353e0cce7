"""Relaxed precision: both products of a self-attention become int16 ones. Its softmax stays in float32."""

from nnjit import prims
from nnjit.compiler.passes.manager import PassContext
from nnjit.ir import FLOAT32, INT32, Graph, Value, apply, argument
from nnjit.ir.symbolic import estimate_dim, is_provably_equal
from nnjit.prims import X
from nnjit.prims.attention import CHUNK_KEYS, Attention, Int16Attention
from nnjit.prims.int16_rows import compute_row_factor, compute_row_scale, quantize_rows, round_to_int16
from nnjit.support.memory import divide_rounding_up

_MIN_POSITIONS = 192  # fewer queries do not amortise quantising the keys and the values
_MIN_DEPTH, _MAX_DEPTH = 32, 256
_MAX_BALANCE = 1e6


def use_int16_attention(graph: Graph, context: PassContext) -> Graph:
    if not context.is_relaxed or not context.isa.has_pair_products:
        return graph

    def rule(value: Value, operands: tuple[Value, ...]) -> Value | None:
        if not isinstance(value.primitive, Attention):
            return None
        queries, keys, values, key_ranges, *extras = operands
        position_count, depth = keys.shape[2:]
        # With more keys than queries, the keys are a cache, most of which may be hidden.
        if not is_provably_equal(queries.shape[2], position_count) or estimate_dim(position_count) < _MIN_POSITIONS:
            return None
        if depth % 2 or not _MIN_DEPTH <= depth <= _MAX_DEPTH:
            return None
        balance = _compute_balance(*map(_sum_squares, (queries, keys)))
        queries, query_scales = quantize_rows(queries, balance, INT32)
        keys, key_scales = quantize_rows(keys, 1 / balance, INT32)
        values, value_scales = _quantize_columns(values)
        product = argument(0, FLOAT32) * argument(len(extras) + 1, FLOAT32) * argument(len(extras) + 2, FLOAT32)
        arguments = {index: argument(index, x.dtype) for index, x in enumerate(extras, 1)}
        attention = Int16Attention(value.primitive.score.substitute(arguments | {0: product}))
        extras += [query_scales, prims.move_axis(key_scales, 2, 3)]
        # The product also puts each position's heads together, as the next projection reads them.
        sums = prims.move_axis(apply(attention, queries, keys, values, key_ranges, *extras), 1, 2)
        return prims.move_axis(sums * value_scales, 2, 1)

    return graph.rewrite(rule)


def _join_heads(x: Value) -> Value:
    """Return [batch, 1, position, head * feature]. A projection leaves its result so, and this then copies nothing."""
    batch, head_count, position_count, depth = x.shape
    return prims.reshape(prims.move_axis(x, 1, 2), (batch, 1, position_count, head_count * depth))


def _sum_squares(x: Value) -> Value:
    rows = _join_heads(x)
    return prims.reshape(prims.reduce(rows * rows, "add", 2), (*x.shape[:2], 1, x.shape[3]))


@prims.fused
def _compute_balance(query_squares: X, key_squares: X) -> X:
    """Give a feature the same norm in the queries and in the keys, so that an outlier does not coarsen the others."""
    balance = prims.sqrt(prims.sqrt(key_squares / query_squares))
    return prims.select((balance > 1 / _MAX_BALANCE) & (balance < _MAX_BALANCE), balance, 1)


def _quantize_columns(x: Value) -> tuple[Value, Value]:
    """The kernel sums one chunk of positions in int32, so a column's scale is that of its largest chunk."""
    batch, head_count, position_count, depth = x.shape
    chunk_count = divide_rounding_up(position_count, CHUNK_KEYS)
    rows = prims.pad(_join_heads(x), [(0, 0), (0, 0), (0, chunk_count * CHUNK_KEYS - position_count), (0, 0)])
    chunks = prims.reshape(rows, (batch, chunk_count, CHUNK_KEYS, head_count * depth))
    scales = compute_row_scale(prims.reduce(prims.reduce(chunks * chunks, "add", 2), "max", 1))
    integers = prims.move_axis(round_to_int16(rows * compute_row_factor(scales)), 2, 3)
    columns = _join_pairs(prims.reshape(integers, (batch, head_count, depth, chunk_count * CHUNK_KEYS)))
    return prims.move_axis(columns, 2, 3), prims.reshape(scales, (batch, 1, head_count, depth))


def _join_pairs(x: Value) -> Value:
    return prims.reinterpret(x, INT32, (*x.shape[:3], x.shape[3] // 2))
