"""Computes int16 products from those of their bytes, where NEON multiplies bytes many times faster.

For each instruction, `smlal` has 4 products at half the issue rate, `sdot` has 16, and `smmla` has 32.
"""

import math

from nnjit import prims
from nnjit.compiler.llvm.isa import Isa
from nnjit.compiler.llvm.isa.arm import NeonDotProduct, NeonInt8Matrix
from nnjit.ir import INT8, INT32, DType, Value, apply
from nnjit.ir.symbolic import estimate_dim
from nnjit.prims import X
from nnjit.prims.contractions import Contraction, Convolution, is_depthwise

MAX_SPLIT_WEIGHT = 127 * 256 + 127
_MIN_DEPTH = 32
_MIN_ROWS = 4  # fewer are bound by reading the weights, which this does twice


def prefers_byte_products(product: Contraction, x: Value, weights: Value, weight_type: DType, isa: Isa) -> bool:
    """`weight_type` is int8 or int16. The latter takes four products of bytes, and gains only with `smmla`."""
    if not isinstance(isa, NeonDotProduct if weight_type == INT8 else NeonInt8Matrix) or not weights.is_constant:
        return False
    if not isinstance(product, Convolution) or is_depthwise(product, weights.shape):
        return False
    row_count = math.prod(product.window.get_output_size(x.type))
    return math.prod(weights.shape[1:]) >= _MIN_DEPTH and estimate_dim(row_count) >= _MIN_ROWS


def multiply_bytes(product: Contraction, parts: tuple[Value, Value], weights: Value, sum_type: DType) -> Value:
    """Apply an int32 `product` to the int16 tensor that has these `get_high_byte` and `get_low_byte` parts.

    The weights are int8, or int16 up to MAX_SPLIT_WEIGHT. The products of bytes are combined in `sum_type`.
    """
    factors = [weights] if weights.dtype == INT8 else [_round_to_high_byte(weights), weights.cast(INT8)]
    terms = [(i + j, apply(product, x, factor)) for i, x in enumerate(parts) for j, factor in enumerate(factors)]
    (level, total), *others = sorted(((level, term.cast(sum_type)) for level, term in terms), key=lambda item: item[0])
    for next_level, term in others:
        total, level = term + (total << 8 if next_level > level else total), next_level
    return total + prims.reduce(weights.cast(sum_type), "add", (1, 2, 3), keep_axes=False) * 128


@prims.fused
def get_high_byte(x: X) -> X:
    return (x >> 8).cast(INT8)


@prims.fused
def get_low_byte(x: X) -> X:
    """Return the unsigned low byte minus 128."""
    return x.cast(INT8) ^ -128


@prims.fused
def _round_to_high_byte(weights: X) -> X:
    """Return `high` such that `weights` is `256 * high + weights.cast(INT8)`."""
    return ((weights.cast(INT32) + 128) >> 8).cast(INT8)
