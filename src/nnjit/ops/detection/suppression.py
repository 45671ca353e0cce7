"""Non-maximum suppression (NMS): the score update rules, and the operators that use them."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

from nnjit import prims
from nnjit.ir import FLOAT32, INT32, Expr, Value, get_value_range
from nnjit.ir.program import BoundedDynamicResult, Tracer
from nnjit.ir.symbolic import max_dim, min_dim
from nnjit.ops.conversion import dequantize
from nnjit.ops.detection.boxes import (
    batch_gather,
    flatten_indices,
    quantize_output,
    require_ordered_corners,
    reshape_tensor,
    to_planar,
    unstack_pair,
)
from nnjit.ops.quantization import QuantizedType, Tensor
from nnjit.ops.ranges import iota
from nnjit.ops.reshaping import expand_dims, stack
from nnjit.ops.validation import check_shape
from nnjit.prims import X
from nnjit.prims.suppression import SUPPRESSED_SCORE, select_candidates
from nnjit.support.errors import InvalidModelError

Box = Sequence[Expr]  # The minimum corner, the maximum corner, then any other features.


def compute_iou(a: Box, b: Box) -> Expr:
    """Return the intersection over union. It is NaN for two empty boxes, which then never suppress each other."""
    width, height = (_minimum(a[axis + 2], b[axis + 2]) - _maximum(a[axis], b[axis]) for axis in (0, 1))
    intersection = prims.select(width > 0, width, 0) * prims.select(height > 0, height, 0)
    return intersection / (_compute_area(a) + _compute_area(b) - intersection)


def _compute_area(box: Box) -> Expr:
    return (box[2] - box[0]) * (box[3] - box[1])


# Each of these is one instruction, unlike `prims.minimum` and `prims.maximum`, which propagate NaN.
def _minimum(a: Expr, b: Expr) -> Expr:
    return prims.select(a < b, a, b)


def _maximum(a: Expr, b: Expr) -> Expr:
    return prims.select(a > b, a, b)


def apply_hard_suppression(score: Expr, box: Box, selected: Box, threshold: Expr) -> Expr:
    """Suppress `box` if its IoU with `selected` is at least `threshold`."""
    return prims.select(compute_iou(box, selected) >= threshold, SUPPRESSED_SCORE, score)


@prims.fused
def apply_score_threshold(score: X, threshold: X | float) -> X:
    """Suppress scores that do not exceed `threshold`."""
    return prims.select(score > threshold, score, SUPPRESSED_SCORE)


def _apply_soft_suppression(
    score: Expr, box: Box, selected: Box, threshold: Expr, min_score: Expr, sigma: Expr
) -> Expr:
    iou = compute_iou(box, selected)
    rate = prims.select(sigma > 0, -0.5 / sigma, 0)
    decayed = prims.select(iou > 0, score * prims.exp(rate * iou * iou), score)
    return prims.select(iou >= threshold, SUPPRESSED_SCORE, apply_score_threshold(decayed, min_score))


def non_max_suppression(
    boxes: Value, scores: Value, limit: int, iou_threshold: Value, score_threshold: Value, sigma: Value | None
) -> tuple[Value, Value, Value]:
    """Return the indices and scores of the selected boxes, zero-padded to `limit`, and their count.

    A box is any two opposite corners. With `sigma`, an IoU below the threshold decays the score (soft NMS).
    """
    check_shape(boxes, "boxes", None, 4)
    box_count = boxes.shape[0]
    check_shape(scores, "scores", box_count)
    if limit < 0:
        raise InvalidModelError(f"max_output_size must not be negative, but is {limit}")
    first_corner, second_corner = unstack_pair(to_planar(Tensor(prims.reshape(boxes, (1, box_count, 4)))))
    corners = prims.concatenate(
        [prims.minimum(first_corner, second_corner), prims.maximum(first_corner, second_corner)], 0
    )
    candidates = prims.reshape(apply_score_threshold(scores, score_threshold), (1, 1, box_count))
    if sigma is None:
        selected = select_candidates(candidates, corners, limit, apply_hard_suppression, [iou_threshold])
    else:
        selected = select_candidates(
            candidates, corners, limit, _apply_soft_suppression, [iou_threshold, score_threshold, sigma]
        )
    indices, final_scores = (
        prims.reshape(zero_unselected(x, selected.indices), (limit,)) for x in (selected.indices, selected.scores)
    )
    return indices, final_scores, prims.reshape(selected.counts, ())


@prims.fused
def zero_unselected(x: X, index: X) -> X:
    """Return 0 where `index` is negative, which marks an unused output slot."""
    return prims.select(index < 0, 0, x)


class SuppressionKernel(enum.Enum):
    """How a score decays with the IoU, numbered as in NNAPI."""

    HARD = 0
    LINEAR = 1
    GAUSSIAN = 2

    def update_score(self, score: Expr, box: Box, selected: Box, threshold: Expr, sigma: Expr, min_score: Expr) -> Expr:
        """Return the new score of `box`. Only boxes of the same class, which is feature 4, affect each other."""
        iou = compute_iou(box, selected)
        if self is SuppressionKernel.HARD:
            decayed = prims.select(iou < threshold, score, score * 0)
        elif self is SuppressionKernel.LINEAR:
            decayed = prims.select(iou >= threshold, score * (1 - iou), score)
        else:
            decayed = prims.select(iou > 0, score * prims.exp(-iou * iou / sigma), score)
        return prims.select(
            box[4].equal(selected[4]), prims.select(decayed < min_score, SUPPRESSED_SCORE, decayed), score
        )


class ClassNmsOptions(NamedTuple):
    score_threshold: float
    max_detections: int  # For each image. A negative value means no limit.
    kernel: SuppressionKernel
    iou_threshold: float
    sigma: float
    decayed_threshold: float


def suppress_by_class(
    tracer: Tracer, scores: Tensor, boxes: Tensor, batch_indices: Value, options: ClassNmsOptions, output: QuantizedType
) -> list[BoundedDynamicResult]:
    """Return the scores, boxes, classes and batch indices of the selected boxes, sorted by image, class and score.

    Each region has a score and a box for each class. Class 0 is the background.
    """
    check_shape(scores, "scores", None, None)
    region_count, class_count = scores.shape
    check_shape(boxes, "boxes", region_count, 4 * class_count)
    check_shape(batch_indices, "batch indices", region_count)
    if class_count < 2:
        raise InvalidModelError(
            f"scores must include a class besides the background, but have shape {list(scores.shape)}"
        )

    region_indices = _group_by_batch(tracer, batch_indices)
    image_count, length = region_indices.shape[0], region_indices.shape[1] * class_count
    class_operand = prims.as_operand(class_count, INT32)
    flat_indices = _compute_flat_index(expand_dims(region_indices, 2), iota(class_count), class_operand)
    flat_indices = prims.reshape(flat_indices, (image_count, length))
    labels = prims.reshape(_get_class(flat_indices, class_operand).cast(FLOAT32), (1, image_count, length))

    def group_by_image(x: Tensor, *trailing_shape: int) -> Tensor:
        rows = Tensor(prims.gather(x.value, region_indices), x.quantization)
        return reshape_tensor(rows, image_count, length, *trailing_shape)

    corners = to_planar(group_by_image(boxes, 4))
    candidates = _mask_background(dequantize(group_by_image(scores)), labels, options.score_threshold)
    low, high = unstack_pair(corners)
    require_ordered_corners(tracer, prims.select(candidates > SUPPRESSED_SCORE, low, high), high)
    features = prims.concatenate([prims.reshape(corners, (4, image_count, length)), labels], 0)
    limit = length if options.max_detections < 0 else min_dim(options.max_detections, length)
    parameters = [options.iou_threshold, options.sigma, options.decayed_threshold]
    selected = select_candidates(
        prims.reshape(candidates, (image_count, 1, length)), features, limit, options.kernel.update_score, parameters
    )

    indices = prims.reshape(selected.indices, (image_count, limit))
    positions = batch_gather(flat_indices, indices)
    order = sort_selections(indices, _get_class(positions, class_operand), class_count)
    positions = prims.gather(prims.reshape(positions, (image_count * limit,)), order)
    results = [
        quantize_output(prims.gather(prims.reshape(selected.scores, (image_count * limit,)), order), output),
        prims.gather(prims.reshape(boxes.value, (region_count * class_count, 4)), positions),
        _get_class(positions, class_operand),
        prims.gather(batch_indices, positions / class_count),
    ]
    count = prims.reduce(selected.counts, "add", keep_axes=False)
    return [BoundedDynamicResult(rows, count) for rows in results]


def _group_by_batch(tracer: Tracer, batch_indices: Value) -> Value:
    """Return the indices in each run of equal `batch_indices`, as rows padded with -1."""
    regions = iota(region_count := batch_indices.size)
    starts_run = regions.equal(0) | ~batch_indices.equal(prims.gather(batch_indices, regions - 1))
    rows = prims.cumulative_sum(starts_run.cast(INT32), 0) - 1
    run_starts = prims.scatter(regions, prims.select(starts_run, rows, -1), regions)
    columns = regions - prims.gather(run_starts, rows)
    last_indices = prims.reduce(stack([rows, columns], 0), "max", 1, keep_axes=False)
    row_count, column_count = (min_dim(max_dim(last + 1, 0), region_count) for last in tracer.read_sizes(last_indices))
    padding = prims.full([row_count * column_count], -1, INT32)
    return prims.reshape(prims.scatter(padding, rows * column_count + columns, regions), (row_count, column_count))


@prims.fused
def _mask_background(score: X, label: X, threshold: float) -> X:
    return prims.select(label > 0, apply_score_threshold(score, threshold), SUPPRESSED_SCORE)


@prims.fused
def _compute_flat_index(region: X, label: X, class_count: X | int) -> X:
    """Return the index into the flattened scores. Padding entries point at a background score."""
    return prims.select(region < 0, 0, region * class_count + label)


@prims.fused
def _get_class(position: X, class_count: X | int) -> X:
    return position - position / class_count * class_count


def sort_selections(indices: Value, groups: Value, group_count: int) -> Value:
    """Return the order that sorts [image, iteration] selections by image, group and iteration, unused slots last."""
    keys = _compute_sort_key(indices, flatten_indices(groups, group_count))
    return prims.top_indices(prims.reshape(keys, (indices.size,)), indices.size)


@prims.fused
def _compute_sort_key(index: X, group: X) -> X:
    return prims.select(index < 0, get_value_range(INT32)[0], -group)
