"""Brings integer products into the one form that kernels have: no zero point, and sums in int32."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from nnjit import prims
from nnjit.compiler.passes.byte_products import get_high_byte, get_low_byte, multiply_bytes, prefers_byte_products
from nnjit.compiler.passes.manager import PassContext
from nnjit.compiler.saturation import select_merged_steps
from nnjit.compiler.weight_format import find_stored_format, select_activation_type
from nnjit.ir import (
    INT8,
    INT16,
    INT32,
    INT64,
    UINT8,
    Array,
    Elementwise,
    Graph,
    Primitive,
    Value,
    apply,
    constant,
    get_value_range,
)
from nnjit.ir.symbolic import is_static
from nnjit.prims import X
from nnjit.prims.contractions import BlockMatmul, Contraction, Convolution, is_depthwise, sum_scaled_blocks
from nnjit.prims.movement import Concatenate, Pad
from nnjit.prims.views import View
from nnjit.prims.windows import Window

# In a whole graph. `MatvecKernel` is faster only for weights that mostly stay in the L2 cache, and it shares no panels
# with products of more rows, so this also bounds the memory of a second copy.
_MAX_MATVEC_WEIGHT_COUNT = 1 << 20


def legalize_contractions(graph: Graph, context: PassContext) -> Graph:
    weight_tensors = (value.operands[1] for value in graph.values if isinstance(value.primitive, Contraction))
    has_few_weights = sum(x.size for x in weight_tensors if x.is_constant) <= _MAX_MATVEC_WEIGHT_COUNT

    def rule(value: Value, operands: tuple[Value, ...]) -> Value | None:
        product = value.primitive
        if isinstance(product, BlockMatmul):
            return _legalize_block_matmul(product, operands[0], operands[1], operands[2], context)
        if not isinstance(product, Contraction) or product.dtype.kind == "f":
            return None
        x, weights = operands
        if product.dtype == INT32 and context.isa.dot_input == INT8 and (split := _split_offset(product, weights)):
            row_sums = prims.reduce(x.cast(INT32) - product.zero_point, "add", 3)
            return _legalize_integer_product(product, x, split[0], context) + row_sums * split[1]
        is_matvec = has_few_weights and _can_use_matvec(value, x, weights, context)
        return _legalize_integer_product(product, x, weights, context, is_matvec)

    return graph.rewrite(rule)


def _can_use_matvec(result: Value, x: Value, weights: Value, context: PassContext) -> bool:
    """Return whether the product is one row of int8 by constant int8 weights on AVX2, as `MatvecKernel` takes."""
    product, isa = result.primitive, context.isa
    if not (isa.has_unsigned_byte_products and isa.dot_input == INT16 and isinstance(product, Convolution)):
        return False
    if (x.dtype, weights.dtype, product.dtype, product.groups) != (INT8, INT8, INT32, 1) or not weights.is_constant:
        return False
    is_one_row = all(is_static(size) and size == 1 for size in result.shape[:3])
    fills_lanes = weights.shape[0] >= isa.lanes(INT32) and not weights.shape[3] % 4
    return is_one_row and fills_lanes and find_stored_format(weights).bits == 8


def _legalize_integer_product(
    product: Contraction, x: Value, weights: Value, context: PassContext, is_matvec: bool = False
) -> Value:
    legal_product = dataclasses.replace(product, dtype=INT32, zero_point=0)
    if is_matvec:
        total = apply(legal_product, x, weights)
    elif _prefers_unsigned_bytes(product, x, weights, context):
        if x.dtype == INT8:
            x = convert_at_source(x, flip_signedness)
            product = dataclasses.replace(product, zero_point=product.zero_point + 128)
        total = apply(legal_product, x, weights)
    elif product.dtype == INT64:
        total = _compute_int16_sums(legal_product, x, weights, context)
    else:
        legal_product = dataclasses.replace(legal_product, max_input=max(map(abs, get_value_range(x.dtype))))
        total = _compute_narrow_sums(legal_product, x, weights, context)
    if not product.zero_point:
        return total
    if weights.is_constant:
        return total + context.weights.get_or_compute(
            ("offset", product, weights.constant_key), lambda: _compute_offset(product, weights)
        )
    return total + _compute_offset(product, weights)


def _split_offset(product: Contraction, weights: Value) -> tuple[Value, int] | None:
    """Return int8 weights and an offset whose sum is `weights`, if those are run-time bytes minus a zero point."""
    is_pointwise = not isinstance(product, Convolution) or (product.groups, product.window) == (1, Window((1, 1)))
    if weights.is_constant or weights.dtype != INT16 or not is_pointwise:
        return None
    if (traced := _trace_to_bytes(weights)) is None:
        return None
    offsets = traced[1] - np.arange(-128, 128)
    return (traced[0], int(offsets[0])) if offsets.min() == offsets.max() else None


def _trace_to_bytes(x: Value) -> tuple[Value, Array] | None:
    """Return the int8 tensor of which `x` is an elementwise function, and that function's results for -128 to 127."""
    if x.dtype in (INT8, UINT8):
        low = get_value_range(x.dtype)[0]
        return x if x.dtype == INT8 else flip_signedness(x), np.arange(low, low + 256).astype(x.dtype)
    if x.dtype not in (INT16, INT32) or len(x.operands) != 1 or not isinstance(x.primitive, View | Elementwise):
        return None
    if (traced := _trace_to_bytes(x.operands[0])) is None:
        return None
    source, table = traced
    if isinstance(x.primitive, View):
        return apply(x.primitive, source), table
    return source, x.primitive.expr.evaluate([table])


def _prefers_unsigned_bytes(product: Contraction, x: Value, weights: Value, context: PassContext) -> bool:
    """Return whether AVX2's `vpmaddubsw` is faster than widening to int16. It is for 4-bit and other small weights."""
    is_matmul = isinstance(product, Convolution) and (product.groups, product.window.size) == (1, (1, 1))
    has_instruction = context.isa.has_unsigned_byte_products and context.isa.dot_input == INT16
    if not (is_matmul and has_instruction and weights.is_constant and product.dtype == INT32):
        return False
    if select_activation_type(context.isa, weights) == UINT8:
        return weights.dtype == INT8
    is_narrow = x.dtype.itemsize == 1 and (weights.dtype == INT8 or _weights_fit_int9(weights, context))
    return is_narrow and bool(select_merged_steps(weights, context.weights))


def _legalize_block_matmul(
    product: BlockMatmul, x: Value, weights: Value, scales: Value, context: PassContext
) -> Value:
    """A constant for each channel undoes the move of the activations to uint8."""
    if (dtype := select_activation_type(context.isa, weights)) != UINT8:
        return apply(product, convert_at_source(x, lambda value: value.cast(dtype)), weights, scales)
    return (
        apply(product, convert_at_source(x, flip_signedness), weights, scales)
        + sum_scaled_blocks(weights, scales) * -128
    )


@prims.fused
def flip_signedness(x: X) -> X:
    """Move int8 by 128 to uint8, or back."""
    return (x.cast(INT32) + (128 if x.dtype == INT8 else -128)).cast(UINT8 if x.dtype == INT8 else INT8)


def convert_at_source(x: Value, convert: Callable[[Value], Value]) -> Value:
    """Return `convert(x)`, applied before any padding, concatenation or reshape, where it can fuse."""
    if isinstance(x.primitive, Pad):
        return apply(x.primitive, convert_at_source(x.operands[0], convert), convert(x.operands[1]))
    if isinstance(x.primitive, Concatenate):
        return apply(x.primitive, *(convert_at_source(part, convert) for part in x.operands))
    if isinstance(x.primitive, View) and x.primitive.is_contiguous:
        (source,) = x.operands
        if isinstance(source.primitive, Elementwise) and source.size == x.size:
            return prims.reshape(convert(source), x.shape)
    return convert(x)


def _get_depth_axes(product: Primitive) -> tuple[int, ...]:
    return (1, 2, 3) if isinstance(product, Convolution) else (3,)


def get_depth(product: Primitive, weights: Value) -> int:
    return math.prod(weights.shape[axis] for axis in _get_depth_axes(product))


def _compute_offset(product: Contraction, weights: Value) -> Value:
    """What the zero point adds to the sums."""
    sums = prims.reduce(weights.cast(product.dtype), "add", _get_depth_axes(product), keep_axes=False)
    shape = (1, 1, 1, -1) if isinstance(product, Convolution) else (*weights.shape[:2], 1, -1)
    return prims.reshape(sums * -product.zero_point, shape)


def _compute_narrow_sums(product: Contraction, x: Value, weights: Value, context: PassContext) -> Value:
    """Activations stay 8 bits wide where the processor can multiply them so."""
    is_packed = isinstance(product, Convolution)  # only packing makes steps for what exceeds int8
    weights_fit_int8 = weights.dtype == INT8 or (is_packed and _weights_fit_int9(weights, context))
    if context.isa.dot_input != INT16 and weights_fit_int8:
        return apply(product, x, weights)
    if not is_depthwise(product, weights.shape):  # whose kernel widens as it loads
        x = convert_at_source(x, lambda value: value.cast(INT16))
    return apply(product, x, weights.cast(INT16))


def _weights_fit_int9(weights: Value, context: PassContext) -> bool:
    """Constant weights of 9 bits, as a zero point leaves them. Kernels add what exceeds int8 in further steps."""
    return weights.is_constant and context.weights.get_or_compute(
        ("9 bits", weights.constant_key), lambda: bool((data := weights.read()).min() >= -256 and data.max() <= 255)
    )


def _get_weight_magnitude(product: Contraction, weights: Value, context: PassContext) -> int:
    """A bound on the sum of the absolute weights of one result."""
    axes = _get_depth_axes(product)
    if not weights.is_constant:
        return get_depth(product, weights) * max(map(abs, get_value_range(weights.dtype)))  # type: ignore[no-any-return]
    key = ("magnitude", weights.constant_key, axes)
    return int(
        context.weights.get_or_compute(key, lambda: prims.reduce(abs(weights.cast(INT64)), "add", axes).read().max())
    )


def _compute_int16_sums(product: Contraction, x: Value, weights: Value, context: PassContext) -> Value:
    magnitude = _get_weight_magnitude(product, weights, context)
    can_split = weights.dtype == INT8 and 2**7 * magnitude < 2**31
    if not can_split or not prefers_byte_products(product, x, weights, INT8, context.isa):
        return _compute_wide_sums(product, x, weights, 2**15, magnitude)
    parts = convert_at_source(x, get_high_byte), convert_at_source(x, get_low_byte)
    return multiply_bytes(product, parts, weights, INT32 if 2**15 * magnitude < 2**31 else INT64).cast(INT64)


def _compute_wide_sums(product: Contraction, x: Value, weights: Value, largest: int, magnitude: int) -> Value:
    """int64 sums, from as many parts as it takes for each to fit int32. `largest` bounds the activations."""
    weights = weights.cast(INT16)
    if largest * magnitude < 2**31:
        return apply(product, x, weights).cast(INT64)
    if largest > 255:
        high, low = (_compute_wide_sums(product, part, weights, 255, magnitude) for part in (x >> 8, x & 255))
        return (high << 8) + low
    shape = weights.shape[_get_depth_axes(product)[0] :]
    span = 2**15  # this many products of two bytes fit
    section = constant(np.arange(math.prod(shape)).reshape(shape) // span)
    parts = [
        apply(product, x, prims.select(section.equal(n), byte, 0)).cast(INT64) << shift
        for n in range(-(-section.size // span))
        for byte, shift in ((weights >> 8, 8), (weights & 255, 0))
    ]
    return sum(parts[1:], parts[0])
