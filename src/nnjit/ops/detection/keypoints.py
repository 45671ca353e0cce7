"""Heat map keypoints, refined to sub-pixel positions by a quadratic fit around each maximum."""

from typing import NamedTuple

import numpy as np

from nnjit import prims
from nnjit.ir import FLOAT32, INT32, Value, constant
from nnjit.ir.program import Tracer
from nnjit.ops.conversion import dequantize
from nnjit.ops.detection.boxes import (
    batch_gather,
    quantize_output,
    require_ordered_corners,
    reshape_tensor,
    to_planar,
    unstack_pair,
)
from nnjit.ops.quantization import QuantizedType, Tensor
from nnjit.ops.reshaping import unstack
from nnjit.ops.validation import check_shape
from nnjit.prims import X
from nnjit.support.errors import InvalidModelError

_MAX_OFFSET = 1.5  # The maximum sub-pixel correction, in pixels.


class _QuadraticFit(NamedTuple):
    """The derivatives at each maximum. Pairs are in (x, y) order."""

    gradient: tuple[Value, Value]
    second_derivatives: tuple[Value, Value]
    mixed_derivative: Value


def heatmap_max_keypoint(
    tracer: Tracer, heatmaps: Tensor, boxes: Tensor, tolerance: float, outputs: tuple[QuantizedType, QuantizedType]
) -> list[Value]:
    """Return [box, keypoint] scores and [box, keypoint, (x, y)] positions, from square NHWC maps that span `boxes`.

    A maximum is not refined if the determinant of its Hessian is within `tolerance` of zero.
    """
    check_shape(heatmaps, "heatmaps", None, None, None, None)
    box_count, size, width, keypoint_count = heatmaps.shape
    if size != width or size < 2:
        raise InvalidModelError(f"heatmaps must be square and at least 2x2, not {size}x{width}")
    check_shape(boxes, "boxes", box_count, 4)
    low, high = unstack_pair(to_planar(reshape_tensor(boxes, box_count, 1, 4)))
    require_ordered_corners(tracer, low, high)

    maps = prims.reshape(prims.move_axis(dequantize(heatmaps), 3, 1), (box_count * keypoint_count, size * size))
    peak = prims.top_indices(_replace_nan(maps), 1)
    row = peak / size
    column = peak - row * size
    row_offset, column_offset = (constant(offsets.ravel() - 1) for offsets in np.indices((3, 3), INT32))
    neighbors = _get_neighbor_index(row, column, row_offset, column_offset, prims.as_operand(size, INT32))
    neighborhood = unstack(batch_gather(maps, neighbors), 1, 9)

    fit = _fit_quadratic(*neighborhood)
    offsets = _find_stationary_point(fit, tolerance)
    scores = neighborhood[4] + _compute_score_delta(
        *offsets, *fit.gradient, *fit.second_derivatives, fit.mixed_derivative
    )
    pixels = prims.reshape(prims.concatenate([column, row], 0), (2, box_count, keypoint_count))
    positions = _map_to_box(
        pixels, prims.reshape(prims.concatenate(offsets, 0), pixels.shape), low, high, prims.as_operand(size, FLOAT32)
    )
    return [
        quantize_output(prims.reshape(scores, (box_count, keypoint_count)), outputs[0]),
        prims.move_axis(quantize_output(positions, outputs[1]), 0, -1),
    ]


@prims.fused
def _replace_nan(x: X) -> X:
    return prims.select(x.equal(x), x, -np.inf)


@prims.fused
def _get_neighbor_index(row: X, column: X, row_offset: X, column_offset: X, size: X | int) -> X:
    return _reflect_index(row + row_offset, size - 1) * size + _reflect_index(column + column_offset, size - 1)


def _reflect_index(index: X, last: X | int) -> X:
    return prims.select(index > last, last - 1, prims.select(index < 0, 1, index))


def _fit_quadratic(*neighborhood: Value) -> _QuadraticFit:
    top_left, top, top_right, left, center, right, bottom_left, bottom, bottom_right = neighborhood
    return _QuadraticFit(
        gradient=((right - left) / 2, (bottom - top) / 2),
        second_derivatives=(left - 2 * center + right, top - 2 * center + bottom),
        mixed_derivative=(bottom_right - bottom_left - top_right + top_left) / 4,
    )


def _find_stationary_point(fit: _QuadraticFit, tolerance: float) -> tuple[Value, Value]:
    """Return the Newton step, limited to `_MAX_OFFSET`. It is zero where the Hessian is singular."""
    diagonal = fit.second_derivatives[0] * fit.second_derivatives[1]
    determinant = diagonal - fit.mixed_derivative * fit.mixed_derivative
    is_singular = (abs(determinant) < tolerance + tolerance * diagonal) | determinant.equal(0)
    x, y = (
        (fit.mixed_derivative * fit.gradient[1 - axis] - fit.second_derivatives[1 - axis] * fit.gradient[axis])
        / determinant
        for axis in (0, 1)
    )
    step_scale = prims.minimum(_MAX_OFFSET / prims.maximum(abs(x), abs(y)), 1)
    return prims.select(is_singular, 0, x * step_scale), prims.select(is_singular, 0, y * step_scale)


@prims.fused
def _compute_score_delta(
    x: X, y: X, x_gradient: X, y_gradient: X, x_curvature: X, y_curvature: X, mixed_derivative: X
) -> X:
    quadratic_term = (x_curvature * x + mixed_derivative * y) * x + (mixed_derivative * x + y_curvature * y) * y
    return x_gradient * x + y_gradient * y + quadratic_term / 2


@prims.fused
def _map_to_box(pixel: X, offset: X, low: X, high: X, size: X | int) -> X:
    return (pixel.cast(FLOAT32) + offset + 0.5) / size * (high - low) + low
