"""SSD post-processing: box decoding, non-maximum suppression and class selection."""

import math
from typing import NamedTuple

import numpy as np

from nnjit import prims
from nnjit.ir import FLOAT32, FLOAT64, INT32, Value, constant
from nnjit.ir.symbolic import min_dim
from nnjit.ops.conversion import dequantize
from nnjit.ops.detection.boxes import (
    batch_gather,
    flatten_indices,
    make_corner_offsets,
    reshape_tensor,
    to_interleaved,
    to_planar,
    unstack_pair,
)
from nnjit.ops.detection.suppression import apply_hard_suppression, apply_score_threshold, zero_unselected
from nnjit.ops.quantization import Tensor
from nnjit.ops.validation import check_shape
from nnjit.prims import X
from nnjit.prims.suppression import select_candidates
from nnjit.support.errors import InvalidModelError


class DetectionOptions(NamedTuple):
    is_per_class: bool  # Whether to suppress within each class, or once on each box's highest score.
    max_detections: int
    max_detections_per_class: int  # Used if `is_per_class`.
    classes_per_box: int  # Used otherwise.
    score_threshold: float  # A score must exceed it.
    iou_threshold: float  # An IoU of at least this suppresses.


class Detections(NamedTuple):
    """The top boxes of each image, with the top classes of each box. Entries past an image's count are zero."""

    scores: Value  # [image, box, choice]
    boxes: Value  # [image, box, choice, 4]
    classes: Value  # [image, box, choice]
    counts: Value  # [image]

    def to_padded_lists(self, choice_count: int, length: int) -> list[Value]:
        """Return the scores, boxes and classes as lists of `length`, with `choice_count` entries for each box."""
        lists = []
        for x in self[:3]:
            image_count, box_count, actual_choice_count, *trailing_shape = x.shape
            padded = prims.pad(
                x, [(0, 0), (0, 0), (0, choice_count - actual_choice_count), *[(0, 0)] * len(trailing_shape)]
            )
            flat = prims.reshape(padded, (image_count, box_count * choice_count, *trailing_shape))
            lists.append(
                prims.pad(flat, [(0, 0), (0, length - box_count * choice_count), *[(0, 0)] * len(trailing_shape)])
            )
        return lists


def decode_boxes(deltas: Tensor, anchors: Tensor, scales: list[float]) -> Value:
    """Decode [image, anchor, 4 or more] `deltas` against [anchor, 4] `anchors` into planar boxes.

    Both, and the `scales` that divide the deltas, are in the order y, x, height, width.
    """
    check_shape(deltas, "box encodings", None, None, None)
    check_shape(anchors, "anchors", deltas.shape[1], 4)
    if deltas.shape[2] < 4:
        raise InvalidModelError(f"box encodings must have at least 4 columns, not {deltas.shape[2]}")
    if not all(0 < scale < math.inf for scale in scales):
        raise InvalidModelError(f"the y, x, height and width scales must be positive and finite, not {scales}")
    planar_deltas = to_planar(Tensor(prims.slice_axis(deltas.value, 2, 0, 4), deltas.quantization))
    shift, log_scale = unstack_pair(planar_deltas)
    shift_scale, size_scale = unstack_pair(constant(np.reshape(scales, (2, 2, 1, 1)), FLOAT32))
    center, size = unstack_pair(to_planar(reshape_tensor(anchors, 1, *anchors.shape)))
    return _compute_corner(
        _decode_center(center, size, shift, shift_scale),
        _decode_size(size, log_scale, size_scale),
        make_corner_offsets(4),
    )


@prims.fused
def _decode_center(center: X, size: X, shift: X, scale: X) -> X:
    return (shift.cast(FLOAT64) / scale.cast(FLOAT64) * size.cast(FLOAT64) + center.cast(FLOAT64)).cast(FLOAT32)


@prims.fused
def _decode_size(size: X, log_scale: X, scale: X) -> X:
    return (prims.exp(log_scale.cast(FLOAT64) / scale.cast(FLOAT64)) * size.cast(FLOAT64)).cast(FLOAT32)


@prims.fused
def _compute_corner(center: X, size: X, corner_offset: X) -> X:
    return center + size * corner_offset


def select_detections(
    scores: Tensor, boxes: Value, background_count: int, first_label: int, options: DetectionOptions
) -> Detections:
    """Select detections by their [image, anchor, class] `scores`.

    The first `background_count` classes are ignored, and the next class gets the label `first_label`.
    """
    image_count, anchor_count = boxes.shape[2:]
    check_shape(scores, "scores", image_count, anchor_count, None)
    if scores.shape[2] <= background_count:
        raise InvalidModelError(
            f"scores must include a class besides the background, but have shape {list(scores.shape)}"
        )
    sub_limit = options.max_detections_per_class if options.is_per_class else options.classes_per_box
    if options.max_detections < 0 or sub_limit < 1:
        sub_limit_name = "detections per class" if options.is_per_class else "classes per detection"
        raise InvalidModelError(
            f"max_detections must not be negative and {sub_limit_name} must be positive, not {options.max_detections} "
            f"and {sub_limit}"
        )
    run_nms = _run_per_class_nms if options.is_per_class else _run_class_agnostic_nms
    indices, top_scores, classes = run_nms(
        scores, background_count, prims.reshape(boxes, (4, image_count, anchor_count)), options
    )

    column = prims.reshape(indices, (*indices.shape, 1))
    flat_boxes = prims.reshape(boxes, (2, 2, image_count * anchor_count))
    selected = to_interleaved(
        zero_unselected(prims.gather(flat_boxes, flatten_indices(column, anchor_count), axis=2), column)
    )
    return Detections(
        zero_unselected(top_scores, column),
        prims.broadcast_to(selected, (*top_scores.shape, 4)),
        zero_unselected(classes + first_label, column),
        prims.reduce((indices >= 0).cast(INT32), "add", 1, keep_axes=False),
    )


def _run_class_agnostic_nms(
    scores: Tensor, background_count: int, boxes: Value, options: DetectionOptions
) -> tuple[Value, Value, Value]:
    """Return the [image, box] anchor indices, and their [image, box, choice] scores and classes."""
    image_count, anchor_count, class_count = scores.shape
    # Quantised scores sort like their stored integers, so only the selected ones are dequantised.
    max_scores = prims.reduce(prims.slice_axis(scores.value, 2, background_count, None), "max", 2)
    max_scores = dequantize(Tensor(prims.reshape(max_scores, (image_count, 1, anchor_count)), scores.quantization))
    candidates = apply_score_threshold(max_scores, options.score_threshold)
    limit = min_dim(options.max_detections, anchor_count)
    selected = select_candidates(candidates, boxes, limit, apply_hard_suppression, [options.iou_threshold])
    indices = prims.reshape(selected.indices, (image_count, limit))

    choice_count = min_dim(options.classes_per_box, class_count - background_count)
    rows = prims.slice_axis(batch_gather(scores.value, indices), 2, background_count, None)
    rows = prims.reshape(rows, (image_count * limit, class_count - background_count))
    labels = prims.top_indices(rows, choice_count)
    top_scores = dequantize(Tensor(batch_gather(rows, labels), scores.quantization))
    return (
        indices,
        prims.reshape(top_scores, (image_count, limit, choice_count)),
        prims.reshape(labels, (image_count, limit, choice_count)),
    )


def _run_per_class_nms(
    scores: Tensor, background_count: int, boxes: Value, options: DetectionOptions
) -> tuple[Value, Value, Value]:
    """Like `_run_class_agnostic_nms`, with one choice for each box. Ties go to the lower class."""
    by_class = prims.transpose(prims.slice_axis(scores.value, 2, background_count, None), (0, 2, 1))
    image_count, class_count, anchor_count = by_class.shape
    candidates = apply_score_threshold(dequantize(Tensor(by_class, scores.quantization)), options.score_threshold)
    per_class_limit = min_dim(min(options.max_detections_per_class, options.max_detections), anchor_count)
    selected = select_candidates(candidates, boxes, per_class_limit, apply_hard_suppression, [options.iou_threshold])

    indices, kept_scores = (
        prims.reshape(x, (image_count, class_count * per_class_limit)) for x in (selected.indices, selected.scores)
    )
    order = prims.top_indices(kept_scores, min_dim(options.max_detections, class_count * per_class_limit))
    column = prims.reshape(order, (*order.shape, 1))
    return batch_gather(indices, order), batch_gather(kept_scores, column), column / constant(per_class_limit, INT32)
