"""MediaPipe's max pool that records where each maximum is, and its inverse.

An index counts the elements of one window in column-major order, as in XNNPACK.
"""

import itertools
import math

from nnjit import prims
from nnjit.ir import INT32, Shape, Value
from nnjit.ir.symbolic import is_provably_equal
from nnjit.ops.ranges import iota
from nnjit.ops.validation import check_rank, check_shape
from nnjit.ops.windows import WindowParameters
from nnjit.support.errors import UnsupportedError

_MAX_WINDOW_ELEMENTS = 1024  # each is an operand of the index computation


def max_pool_with_argmax(x: Value, window: Shape, parameters: WindowParameters) -> tuple[Value, Value]:
    """Return the maxima, and the int32 index of the first of each. Padding repeats the edge."""
    check_rank(x, "input", 4)
    rows, columns = axes = parameters.resolve_axes(x.shape[1:3], window)
    if math.prod(window) > _MAX_WINDOW_ELEMENTS:
        raise UnsupportedError(f"window {list(window)} has more than {_MAX_WINDOW_ELEMENTS} elements")
    shape = (x.shape[0], rows.output_size, columns.output_size, x.shape[3])
    if is_provably_equal(math.prod(shape), 0):
        return prims.full(shape, 0, x.dtype), prims.full(shape, 0, INT32)
    for axis, span in enumerate(axes, 1):
        if span.may_be_padded:  # A gather clamps its indices.
            x = prims.gather(x, iota(span.before + span.length + span.after) - span.before, axis)
    maxima = prims.window_reduce(x, "max", (rows.extent, columns.extent), (rows.stride, columns.stride))
    indices = prims.full(shape, 0, INT32)
    for index, (column, row) in reversed(list(enumerate(itertools.product(range(window[1]), range(window[0]))))):
        tap_rows = prims.slice_in_bounds(x, 1, row, shape[1], rows.stride)
        elements = prims.slice_in_bounds(tap_rows, 2, column, shape[2], columns.stride)
        indices = prims.select(elements.equal(maxima), index, indices)
    return maxima, indices


def max_unpool(x: Value, indices: Value, window: Shape) -> Value:
    """Expand each element to a `window` of zeros, with the element at its int32 index."""
    check_rank(x, "input", 4)
    check_shape(indices, "indices", *x.shape)
    batch, height, width, channels = x.shape
    expanded_shape = (batch * height, 1, width, 1, channels)
    window_indices = iota(window[1], trailing_axes=1) * window[0] + iota(window[0], trailing_axes=3)
    is_selected = prims.reshape(indices, expanded_shape).equal(window_indices)
    result = prims.select(is_selected, prims.reshape(x, expanded_shape), 0)
    return prims.reshape(result, (batch, height * window[0], width * window[1], channels))
