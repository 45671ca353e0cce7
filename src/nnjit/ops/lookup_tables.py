"""Real functions of quantised tensors, by lookup table: complete for 8 bits, and interpolated for 16."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from nnjit import prims
from nnjit.ir import FLOAT32, INT16, INT32, Array, DType, Value, constant, get_value_range
from nnjit.ops.conversion import cast_to_compute_type, dequantize
from nnjit.ops.quantization import QuantizedType, Tensor, saturate
from nnjit.prims import X
from nnjit.support.errors import InvalidModelError

UnaryFunction = Callable[[Value], Value]

_SEGMENT_COUNT = 512


def apply_function(function: UnaryFunction, x: Tensor, output: QuantizedType) -> Value:
    """Apply the float `function` to `x`. Tables are cached by the function's identity, so reuse the same object."""
    if x.dtype.kind == "f":
        return function(cast_to_compute_type(x.value)).cast(output.dtype)
    if x.dtype == INT16:
        if output.zero_point:
            raise InvalidModelError(f"int16 output must have zero point 0, not {output.zero_point}")
        return interpolate(
            build_interpolation_table(function, x.scale, x.zero_point, output.scale, FLOAT32), x.value.cast(INT32)
        )
    return prims.lookup(
        _build_full_table(function, x.quantized_type, output), x.value.cast(INT32) - int(get_value_range(x.dtype)[0])
    )


@lru_cache(maxsize=256)
def _build_full_table(function: UnaryFunction, input_type: QuantizedType, output: QuantizedType) -> Array:
    low, high = get_value_range(input_type.dtype)
    inputs = Tensor(constant(np.arange(low, high + 1), input_type.dtype), input_type.quantization)
    rounded = prims.round_away(function(dequantize(inputs)) * (1 / constant(output.scale, FLOAT32)))
    return saturate((rounded + output.zero_point).cast(INT32), output.dtype).read()


@lru_cache(maxsize=256)
def build_interpolation_table(
    function: UnaryFunction, scale: float, zero_point: int, output_scale: float, compute_type: DType
) -> Array:
    """Approximate `function` from int16 to symmetric int16 by linear segments, computed in `compute_type`.

    Each segment is an int32, with its start value in the upper half and its delta in the lower half.
    """
    low, high = get_value_range(INT16)
    input_step, output_step = constant(scale, compute_type), constant(output_scale, compute_type)
    first, last = input_step * (low - zero_point), input_step * (high - zero_point)
    width = (last - first) / _SEGMENT_COUNT
    gain = 2**16 / (output_step * high - output_step * low)

    positions = constant(np.arange(_SEGMENT_COUNT), compute_type)
    starts = first + positions * width
    left = prims.round_away(function(starts) * gain)
    middle = prims.round_away(function(starts + width / 2) * gain)
    right = function(first + (positions + 1) * width) * gain
    # Offsetting a start by half the midpoint error spreads that error between the midpoint and the ends.
    correction = prims.round_away((prims.round_away((left + right) / 2) - middle) / 2)
    end = prims.round_away(function(last) * gain)
    knots = np.append((left - correction).cast(INT16).read(), end.cast(INT16).read())
    return np.asarray(knots[:-1].astype(INT32) << 16 | np.diff(knots).view(np.uint16))


def interpolate(segments: Array, x: Value) -> Value:
    """Evaluate `segments` at `x`, an int32 within the range of int16, and return int16."""
    return _interpolate_segment(prims.lookup(segments, (x >> 7) + _SEGMENT_COUNT // 2), x)


@prims.fused
def _interpolate_segment(segment: X, x: X) -> X:
    start, delta = segment >> 16, (segment << 16) >> 16
    return (start + ((delta * (x & 127) + 64) >> 7)).cast(INT16)
