"""Reduction over a window that slides along every axis."""

import math
from collections.abc import Sequence

from nnjit import prims
from nnjit.ir import FLOAT16, FLOAT32, Value
from nnjit.ir.symbolic import is_provably_equal, max_dim
from nnjit.ops.reshaping import replace_axis, split_shape_at_axis
from nnjit.ops.validation import check_per_axis
from nnjit.prims.reductions import Combine
from nnjit.prims.views import limit_step
from nnjit.support.errors import InvalidModelError


def reduce_window(
    x: Value,
    initial_value: Value,
    combine: Combine,
    window: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
) -> Value:
    """Combine `initial_value` with each window that is entirely inside `x`. Integers wrap."""
    check_per_axis(x, window=window, strides=strides, dilations=dilations)
    if min((*window, *strides, *dilations), default=1) < 1:
        raise InvalidModelError(
            f"window {list(window)}, strides {list(strides)} and dilations {list(dilations)} must be positive"
        )
    if initial_value.dtype != x.dtype:
        raise InvalidModelError(f"the initial value is {initial_value.type}, but the input is {x.type}")
    result = x.cast(FLOAT32) if x.dtype == FLOAT16 else x
    for axis, (window_size, stride, dilation) in enumerate(zip(window, strides, dilations, strict=True)):
        result = _reduce_window_along_axis(result, axis, combine, window_size, stride, dilation)
    return Value.operate(combine, result, prims.reshape(initial_value, ()).cast(result.dtype)).cast(x.dtype)


def _reduce_window_along_axis(
    x: Value, axis: int, combine: Combine, window_size: int, stride: int, dilation: int
) -> Value:
    before, size, after = split_shape_at_axis(x, axis)
    output_size = max_dim((size - (window_size - 1) * dilation - 1) // stride + 1, 0)
    shape = replace_axis(x, axis, output_size)
    if is_provably_equal(math.prod(shape), 0):
        return prims.full(shape, 0, x.dtype)
    view_strides = (size * after, limit_step(stride, size) * after, limit_step(dilation, size) * after, 1)
    windows = prims.as_strided(x, (before, output_size, window_size, after), view_strides)
    return prims.reshape(prims.reduce(windows, combine, 2), shape)
