"""Channels-last pooling, and local response normalisation."""

import math
from typing import Literal

from nnjit import prims
from nnjit.ir import FLOAT32, FLOAT64, INT32, INT64, DType, Shape, Value, constant, get_value_range
from nnjit.ir.symbolic import is_static
from nnjit.ops.quantization import Activation, QuantizedType, apply_activation, get_activation_range
from nnjit.ops.ranges import iota
from nnjit.ops.validation import check_rank
from nnjit.ops.windows import WindowAxis, WindowParameters, pad_spatial
from nnjit.prims import X
from nnjit.prims.views import is_empty
from nnjit.support.errors import InvalidModelError

_MAX_UNTRIMMED_EXTENT = 256  # A longer padded window is trimmed to the input, which specialises the code on its size.


def max_pool(
    x: Value, window_shape: Shape, window: WindowParameters, output: QuantizedType, activation: Activation
) -> Value:
    maximum = _reduce_windows(x, "max", _resolve_pool_axes(x, window_shape, window), get_value_range(x.dtype)[0])
    return _apply_pool_activation(maximum, output, activation)


def average_pool(
    x: Value, window_shape: Shape, window: WindowParameters, output: QuantizedType, activation: Activation
) -> Value:
    """Average each window, excluding padding. Stored integers are averaged, rounding half away from zero."""
    window_axes = _resolve_pool_axes(x, window_shape, window)
    if x.dtype == FLOAT32:
        return apply_activation(_average_windows(x, window_axes, FLOAT32), activation)
    # The quotient rounds to the correct integer if the float type holds the sum with one extra bit.
    max_sum = math.prod(window_axis.extent for window_axis in window_axes) << (8 * x.dtype.itemsize)
    terms = x if max_sum < 2**31 else x.cast(FLOAT64)
    mean = _average_windows(terms, window_axes, FLOAT32 if max_sum < 2**23 else FLOAT64)
    return _apply_pool_activation(prims.round_away(mean).cast(INT32).cast(x.dtype), output, activation)


def l2_pool(
    x: Value, window_shape: Shape, window: WindowParameters, output: QuantizedType, activation: Activation
) -> Value:
    return _apply_pool_activation(
        prims.sqrt(_average_windows(x * x, _resolve_pool_axes(x, window_shape, window), FLOAT32)), output, activation
    )


def local_response_normalization(x: Value, axis: int, radius: int, bias: float, alpha: float, beta: float) -> Value:
    axis = prims.normalize_axis(axis, x.rank)
    if radius < 0:
        raise InvalidModelError(f"radius must not be negative, but is {radius}")
    if is_empty(x):
        return x
    length = x.shape[axis]
    if is_static(length) or 2 * radius >= _MAX_UNTRIMMED_EXTENT:
        radius = max(0, min(radius, int(length) - 1))
    squares = prims.reshape(x * x, (math.prod(x.shape[:axis]), 1, length, math.prod(x.shape[axis + 1 :])))
    padded = prims.pad(squares, [(0, 0), (0, 0), (radius, radius), (0, 0)])
    energy = prims.window_reduce(padded, "add", (1, 2 * radius + 1))
    return _normalize_by_energy(x, prims.reshape(energy, x.shape), bias, alpha, beta)


@prims.fused
def _normalize_by_energy(x: X, energy: X, bias: float, alpha: float, beta: float) -> X:
    return x * prims.power(bias + alpha * energy, -beta)


def _resolve_pool_axes(x: Value, window_shape: Shape, window: WindowParameters) -> list[WindowAxis]:
    check_rank(x, "input", len(window_shape) + 2)
    return [_trim_window(window_axis) for window_axis in window.resolve_axes(x.shape[1:-1], window_shape)]


def _trim_window(window_axis: WindowAxis) -> WindowAxis:
    """Remove the taps that only ever read padding, so that a window far larger than the image has no extra cost."""
    if not is_static(window_axis.length):
        if window_axis.extent <= _MAX_UNTRIMMED_EXTENT or not window_axis.may_be_padded:
            return window_axis
        window_axis = WindowAxis(*map(int, window_axis))
    if not window_axis.output_size:
        return window_axis
    front = max(0, window_axis.before - (window_axis.output_size - 1) * window_axis.stride)
    back = max(0, window_axis.extent - window_axis.before - window_axis.length)
    return window_axis._replace(
        extent=window_axis.extent - front - back, before=window_axis.before - front, after=window_axis.after - back
    )


def _reduce_windows(x: Value, combine: Literal["add", "max"], window_axes: list[WindowAxis], fill: float) -> Value:
    if len(window_axes) == 3:
        return _reduce_windows_3d(x, combine, window_axes, fill)
    rows, columns = window_axes
    size, strides = (rows.extent, columns.extent), (rows.stride, columns.stride)
    return prims.window_reduce(pad_spatial(x, window_axes, fill), combine, size, strides)


def _reduce_windows_3d(x: Value, combine: Literal["add", "max"], window_axes: list[WindowAxis], fill: float) -> Value:
    """Pool within each plane, and then across the planes."""
    batch, depth, *plane = x.shape
    planes = _reduce_windows(prims.reshape(x, (batch * depth, *plane)), combine, window_axes[1:], fill)
    _, height, width, channels = planes.shape
    stacked = prims.reshape(planes, (batch, depth, height * width, channels))
    pooled = _reduce_windows(stacked, combine, [window_axes[0], WindowAxis(height * width, 1, 1, 0, 0)], fill)
    return prims.reshape(pooled, (batch, window_axes[0].output_size, height, width, channels))


def _average_windows(x: Value, window_axes: list[WindowAxis], dtype: DType) -> Value:
    sums = _reduce_windows(x, "add", window_axes, 0).cast(dtype)
    if is_empty(sums) or not any(window_axis.may_be_padded for window_axis in window_axes):
        return sums / math.prod(window_axis.extent for window_axis in window_axes)
    counts = constant([1], dtype)
    for window_axis in reversed(window_axes):
        counts = counts * _count_valid_elements(window_axis, counts.rank).cast(dtype)
    return sums / counts


def _count_valid_elements(window_axis: WindowAxis, trailing_axes: int) -> Value:
    """Return the number of non-padding elements in the window at each output position."""
    starts = iota(window_axis.output_size, INT64, trailing_axes) * window_axis.stride - window_axis.before
    return prims.minimum(starts + window_axis.extent, window_axis.length) - prims.maximum(starts, 0)


def _apply_pool_activation(x: Value, output: QuantizedType, activation: Activation) -> Value:
    if x.dtype == FLOAT32 or activation is Activation.NONE:
        return apply_activation(x, activation)
    return prims.clamp(x, *get_activation_range(activation, output))
