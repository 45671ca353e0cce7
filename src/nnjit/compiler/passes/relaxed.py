"""Relaxed precision: float32 matrix products become int16 ones, with a scale for each row, and `erf` is shorter."""

import functools
import math
import operator

from nnjit import prims
from nnjit.compiler.int16_weights import WeightBlock, quantize_weights
from nnjit.compiler.llvm.isa import Isa
from nnjit.compiler.llvm.isa.transcendental import coarse_erf
from nnjit.compiler.passes.byte_products import (
    MAX_SPLIT_WEIGHT,
    get_high_byte,
    get_low_byte,
    multiply_bytes,
    prefers_byte_products,
)
from nnjit.compiler.passes.manager import PassContext
from nnjit.compiler.strassen_sizes import has_strassen_size
from nnjit.compiler.weight_format import estimate_density
from nnjit.ir import FLOAT32, INT16, INT32, Elementwise, Expr, Graph, Value, apply, constant, get_contiguous_strides
from nnjit.ir.symbolic import estimate_dim
from nnjit.prims.contractions import Convolution
from nnjit.prims.int16_rows import MAX_ADDEND, MAX_ROW_NORM, quantize_rows
from nnjit.prims.windows import Window

_MAX_BLOCK_DEPTH = 512
_MIN_DENSITY = 0.45  # on x86-64, skipping the zeros of sparser float32 weights is faster

# Strassen's algorithm adds two inputs in int16. In trained transformers, one element is often most of a row's norm,
# and this leaves room for an ordinary one beside it.
_STRASSEN_ROW_NORM = 29_000

# Costs, relative to the time that one int16 multiply-add saves.
_INPUT_ELEMENT_COST, _OUTPUT_ELEMENT_COST, _ROW_COST = 22, 11, 250
_BYTEWISE_OUTPUT_ELEMENT_COST = 48  # each of the four products of bytes stores its sums
_MIN_SAVED_MULTIPLY_ADDS = 20_000


def use_int16_products(graph: Graph, context: PassContext) -> Graph:
    if not context.is_relaxed:
        return graph
    max_weight = MAX_ADDEND if context.isa.has_pair_products else MAX_SPLIT_WEIGHT

    def rule(value: Value, operands: tuple[Value, ...]) -> Value | None:
        product = value.primitive
        if not isinstance(product, Convolution) or not _is_profitable(value, product, context.isa):
            return None
        if context.isa.has_pair_products and estimate_density(operands[1], context.weights) < _MIN_DENSITY:
            return None
        x = _extract_windows(operands[0], product.window)
        matrix = prims.reshape(operands[1], (value.shape[3], 1, 1, x.shape[3]))
        blocks = quantize_weights(matrix, _MAX_BLOCK_DEPTH, max_weight, context.weights)
        return (
            functools.reduce(operator.add, [_multiply_block(x, block, context.isa) for block in blocks])
            if blocks
            else None
        )

    return graph.rewrite(rule)


def use_coarse_erf(graph: Graph, context: PassContext) -> Graph:
    """GELU follows a transformer's widest product. AVX-512's `erf` is a table, which is already faster."""
    if not context.is_relaxed or context.isa.has_masks:
        return graph

    def replace_erf(node: Expr) -> Expr:
        return coarse_erf(node.operands[0]) if (node.op, node.dtype) == ("erf", FLOAT32) else node

    def rule(value: Value, operands: tuple[Value, ...]) -> Value | None:
        if not isinstance(value.primitive, Elementwise):
            return None
        expr = value.primitive.expr.transform(replace_erf)
        return None if expr is value.primitive.expr else apply(Elementwise(expr), *operands)

    return graph.rewrite(rule)


def _has_cheap_rows(window: Window) -> bool:
    """Return whether each window is one contiguous run, or a separate patch. Winograd's method suits the others."""
    (height, width), (row_stride, column_stride) = window.size, window.strides
    is_run = height == 1 and (width, column_stride) != (3, 1)
    return window.extent == window.size and (is_run or (height <= row_stride and width <= column_stride))


def _extract_windows(x: Value, window: Window) -> Value:
    """Return [batch, height, width, depth], with one window in each row."""
    if window.size == (1, 1):
        return prims.slice_axes(x, slice(None), *(slice(None, None, stride) for stride in window.strides))
    (height, width), positions = window.size, window.get_output_size(x.type)
    by_image, by_row, by_column, _ = get_contiguous_strides(x.shape)
    strides = by_image, by_row * window.strides[0], by_column * window.strides[1], by_row, 1
    windows = prims.as_strided(x, (*positions, height, width * x.shape[3]), strides)
    return prims.reshape(windows, (*positions, height * width * x.shape[3]))


def _is_profitable(value: Value, product: Convolution, isa: Isa) -> bool:
    weights = value.operands[1]
    if (
        (product.dtype, product.groups) != (FLOAT32, 1)
        or not weights.is_constant
        or not _has_cheap_rows(product.window)
    ):
        return False
    output_count, depth = weights.shape[0], weights.size // weights.shape[0]
    block_count = -(-depth // _MAX_BLOCK_DEPTH)
    if not isa.has_pair_products and not prefers_byte_products(product, value.operands[0], weights, INT16, isa):
        return False
    output_cost = _OUTPUT_ELEMENT_COST if isa.has_pair_products else _BYTEWISE_OUTPUT_ELEMENT_COST
    input_cost = _INPUT_ELEMENT_COST * (1 if product.window.size[0] == 1 else 2)  # taller windows are copied first
    saving = weights.size - depth * input_cost - block_count * (output_count * output_cost + _ROW_COST)
    return saving * estimate_dim(value.size) > _MIN_SAVED_MULTIPLY_ADDS * output_count


def _multiply_block(x: Value, block: WeightBlock, isa: Isa) -> Value:
    columns = prims.slice_axis(x, 3, block.start, block.start + len(block.by_input))
    may_use_strassen = has_strassen_size(isa, math.prod(x.shape[:3]), columns.shape[3], block.integers.shape[0])
    norm = _STRASSEN_ROW_NORM if may_use_strassen else MAX_ROW_NORM
    rows, row_scales = quantize_rows(columns, constant(block.by_input), norm=norm)
    product = Convolution(INT32, 0, Window((1, 1)), 1)
    if isa.has_pair_products:
        sums = apply(product, rows, block.integers)
    else:
        sums = multiply_bytes(product, (get_high_byte(rows), get_low_byte(rows)), block.integers, INT32)
    return sums.cast(FLOAT32) * constant(block.by_output) * row_scales
