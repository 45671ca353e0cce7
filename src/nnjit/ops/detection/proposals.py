"""Region proposals: the top-scoring anchors over all positions of a feature map."""

from typing import NamedTuple

import numpy as np

from nnjit import prims
from nnjit.ir import FLOAT32, INT32, Value, constant
from nnjit.ir.program import BoundedDynamicResult, Tracer
from nnjit.ir.symbolic import get_upper_bound, min_dim
from nnjit.ops.conversion import dequantize
from nnjit.ops.detection.boxes import (
    apply_box_deltas,
    batch_gather,
    flatten_indices,
    get_image_extents,
    quantize_output,
    require_ordered_corners,
    reshape_tensor,
    to_interleaved,
    to_planar,
    unstack_pair,
)
from nnjit.ops.detection.suppression import apply_hard_suppression, sort_selections
from nnjit.ops.quantization import QuantizedType, Tensor
from nnjit.ops.ranges import iota
from nnjit.ops.reshaping import stack
from nnjit.ops.validation import check_shape
from nnjit.prims import X
from nnjit.prims.suppression import SUPPRESSED_SCORE, select_candidates


class ProposalOptions(NamedTuple):
    strides: tuple[float, float]  # Image pixels for each feature map pixel, as (height, width).
    pre_nms_limit: int  # For each image. A limit that is not positive means no limit.
    post_nms_limit: int
    iou_threshold: float
    min_size: float


def generate_proposals(
    tracer: Tracer,
    scores: Tensor,
    deltas: Tensor,
    anchors: Tensor,
    image_info: Tensor,
    options: ProposalOptions,
    outputs: tuple[QuantizedType, QuantizedType],
) -> list[BoundedDynamicResult]:
    """Return scores, boxes and batch indices, sorted by image and then by score. `scores` and `deltas` are NHWC."""
    check_shape(scores, "scores", None, None, None, None)
    image_count, height, width, anchor_count = scores.shape
    check_shape(deltas, "deltas", image_count, height, width, 4 * anchor_count)
    check_shape(anchors, "anchors", anchor_count, 4)
    check_shape(image_info, "image_info", image_count, 2)
    box_count = height * width * anchor_count
    candidate_count = _apply_limit(box_count, options.pre_nms_limit)
    limit = _apply_limit(candidate_count, options.post_nms_limit)

    scores = reshape_tensor(scores, image_count, box_count)
    top_indices = prims.top_indices(scores.value, candidate_count)
    top_scores = dequantize(Tensor(batch_gather(scores.value, top_indices), scores.quantization))
    top_deltas = Tensor(
        batch_gather(prims.reshape(deltas.value, (image_count, box_count, 4)), top_indices), deltas.quantization
    )
    top_anchors = prims.gather(_tile_anchors(tracer, anchors, height, width, options.strides), top_indices, axis=2)
    extents = prims.reshape(get_image_extents(image_info), (2, image_count, 1))
    boxes = apply_box_deltas(*unstack_pair(top_anchors), to_planar(top_deltas), extents)

    is_valid = _is_valid_extent(*unstack_pair(boxes), extents, options.min_size)
    candidates = prims.reshape(
        _mask_invalid_score(top_scores, *unstack_pair(is_valid)), (image_count, 1, candidate_count)
    )
    selected = select_candidates(
        candidates,
        prims.reshape(boxes, (4, image_count, candidate_count)),
        limit,
        apply_hard_suppression,
        [options.iou_threshold],
    )

    indices = prims.reshape(selected.indices, (image_count, limit))
    positions = prims.reshape(flatten_indices(indices, candidate_count), (image_count * limit,))
    if get_upper_bound(image_count) > 1:
        positions = prims.gather(positions, sort_selections(indices, prims.full((image_count, 1), 0, INT32), 1))
    selected_boxes = prims.gather(prims.reshape(boxes, (2, 2, image_count * candidate_count)), positions, axis=2)
    results = [
        quantize_output(
            prims.gather(prims.reshape(top_scores, (image_count * candidate_count,)), positions), outputs[0]
        ),
        to_interleaved(quantize_output(selected_boxes, outputs[1])),
        positions / constant(candidate_count, INT32),
    ]
    count = prims.reduce(selected.counts, "add", keep_axes=False)
    return [BoundedDynamicResult(rows, count) for rows in results]


def _apply_limit(count: int, limit: int) -> int:
    return min_dim(count, limit) if limit > 0 else count


def _tile_anchors(tracer: Tracer, anchors: Tensor, height: int, width: int, strides: tuple[float, float]) -> Value:
    """Return planar boxes for each anchor at each position, in the order of the scores."""
    anchor_count = anchors.shape[0]
    corners = to_planar(reshape_tensor(anchors, 1, 1, anchor_count, 4))
    require_ordered_corners(tracer, *unstack_pair(corners))
    indices = iota(width, FLOAT32, trailing_axes=1), iota(height, FLOAT32, trailing_axes=2)
    cells = stack([prims.broadcast_to(x, (height, width, 1)) for x in indices], 0)
    pixel_strides = constant(np.reshape(strides[::-1], (2, 1, 1, 1)), FLOAT32)
    return prims.reshape(corners + cells * pixel_strides, (2, 2, height * width * anchor_count))


@prims.fused
def _is_valid_extent(low: X, high: X, extent: X, min_size: float) -> X:
    size = high - low
    return (size > min_size) & (low + size * 0.5 < extent)


@prims.fused
def _mask_invalid_score(score: X, is_width_valid: X, is_height_valid: X) -> X:
    return prims.select(is_width_valid & is_height_valid, prims.maximum(score, np.finfo(FLOAT32).min), SUPPRESSED_SCORE)
