"""Quantised weights, with one scale or one for each output channel."""

import numpy as np

from nnjit import prims
from nnjit.ir import FLOAT32, INT16, Array, Value
from nnjit.ops.quantization import Tensor, check_zero_point
from nnjit.prims import X
from nnjit.support.errors import InvalidModelError, UnsupportedError


def get_channel_scales(weights: Tensor, channel_count: int) -> Array:
    """Return the scales as a float32 scalar, or as a vector of `channel_count`."""
    if weights.quantization is None:
        # Converters give all-zero weights a scale of 0, which also means "not quantised".
        if weights.value.is_constant and not weights.value.read().any():
            return np.zeros((), FLOAT32)
        raise InvalidModelError(f"{weights.dtype} weights have no scale")
    scales = np.array(weights.quantization.scales, FLOAT32)
    if scales.size not in (1, channel_count):
        raise InvalidModelError(f"weights have {scales.size} scales for {channel_count} output channels")
    is_valid = (scales >= 0) & (scales < np.inf)
    if not is_valid.all():
        raise InvalidModelError(f"weight scales must be finite and not negative, not {scales[~is_valid][0]}")
    return scales.reshape(()) if scales.size == 1 else scales


def get_weight_zero_point(weights: Tensor) -> int:
    """Return the zero point of `weights`. Per-channel weights are symmetric."""
    if weights.quantization is None or weights.quantization.per_channel:
        return 0
    return check_zero_point(weights.quantization.zero_point, weights.dtype)


def subtract_weight_zero_point(weights: Tensor) -> Value:
    """Return the stored integers minus their zero point, in a type that the contraction primitives accept."""
    zero_point = get_weight_zero_point(weights)
    if zero_point and weights.dtype == INT16:
        raise UnsupportedError(f"int16 weights must have zero point 0, not {zero_point}")
    return _subtract_in_int16(weights.value, zero_point) if zero_point else weights.value


@prims.fused
def _subtract_in_int16(weights: X, zero_point: int) -> X:
    return weights.cast(INT16) - zero_point
