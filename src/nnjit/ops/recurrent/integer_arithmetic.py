"""The integer arithmetic that recurrent layers share."""

import math
from collections.abc import Sequence

import numpy as np

from nnjit import prims
from nnjit.ir import INT16, Array, Value
from nnjit.ir.program import Quantization
from nnjit.ops.quantization import QuantizedType, Tensor
from nnjit.ops.weights import get_channel_scales
from nnjit.support.errors import InvalidModelError

GATE_INTEGER_BITS = 3  # A gate's preactivation is an int16 in [-8, 8).
GATE_SCALE = 2.0 ** (GATE_INTEGER_BITS - 15)
RAW_INT16 = QuantizedType(INT16, Quantization((1.0,), (0,)))


def compute_effective_scale(left_scale: float, right_scale: float, output_scale: float) -> float:
    """Return `left_scale * right_scale / output_scale`. Both formats compute it in float32."""
    with np.errstate(all="ignore"):
        return float(np.float32(left_scale) * np.float32(right_scale) / np.float32(output_scale))


def get_weight_scale(weights: Tensor) -> float:
    """Return the scale of `weights`. It is 0 for weights that are all zero."""
    return float(get_channel_scales(weights, 1))


def get_row_scales(matrices: Sequence[Tensor]) -> Array:
    """Return each matrix's scale, repeated for each of its rows."""
    return np.repeat([get_weight_scale(matrix) for matrix in matrices], [matrix.shape[0] for matrix in matrices])


def matmul_stacked_integers(x: Tensor, matrices: Sequence[Tensor]) -> Value:
    """Multiply `x` by the concatenated rows of `matrices`, ignoring their zero points."""
    return prims.matmul(x.value, prims.concatenate([matrix.value for matrix in matrices], 0), x.zero_point)


def get_integer_bits(name: str, scale: float) -> int:
    """Return the integer bit count of an int16 whose `scale` is approximately a power of two."""
    exponent = math.log2(scale)
    if abs(exponent - round(exponent)) >= 1e-3:
        raise InvalidModelError(f"the scale of {name} must be a power of two, not {scale:g}")
    return 15 + round(exponent)


def clip_quantized(x: Value, clip: float, scale: float) -> Value:
    """Clamp the stored integers symmetrically, ignoring the zero point. A `clip` below `scale` disables clipping."""
    quantized_clip = int(min(compute_effective_scale(clip, 1, scale), np.iinfo(x.dtype).max))
    return prims.clamp(x, -quantized_clip, quantized_clip) if quantized_clip else x
