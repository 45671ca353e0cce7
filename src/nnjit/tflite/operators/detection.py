"""Non-maximum suppression, and SSD post-processing."""

import numpy as np

from nnjit import prims
from nnjit.ir import FLOAT32, Value
from nnjit.ops.conversion import dequantize
from nnjit.ops.detection.postprocess import DetectionOptions, decode_boxes, select_detections
from nnjit.ops.detection.suppression import non_max_suppression
from nnjit.ops.validation import check_shape
from nnjit.support.errors import InvalidModelError
from nnjit.tflite.node import Node
from nnjit.tflite.registry import TensorPosition, register_operator

_NMS_TYPES: dict[TensorPosition, str] = {0: "float32", 1: "float32", 2: "int32", 3: "float32", 4: "float32"}
_NMS_NOTE = (
    "Ties go to the lower index. No box is selected twice, as LiteRT does with an empty box or a threshold above 1."
)


@register_operator("NON_MAX_SUPPRESSION_V4", inputs=5, outputs=2, types=_NMS_TYPES, note=_NMS_NOTE)
def non_max_suppression_v4(node: Node) -> list[Value]:
    indices, _, count = _suppress(node, sigma=None)
    return [indices, count]


@register_operator("NON_MAX_SUPPRESSION_V5", inputs=6, outputs=3, types={**_NMS_TYPES, 5: "float32"}, note=_NMS_NOTE)
def non_max_suppression_v5(node: Node) -> list[Value]:
    sigma = _get_scalar(node, 5)
    node.require(sigma >= 0, "sigma must not be negative, but is {}", sigma)
    return list(_suppress(node, sigma))


def _suppress(node: Node, sigma: Value | None) -> tuple[Value, Value, Value]:
    boxes, scores = node.get_input(0).value, node.get_input(1).value
    return non_max_suppression(boxes, scores, node.read_size(2), _get_scalar(node, 3), _get_scalar(node, 4), sigma)


def _get_scalar(node: Node, position: int) -> Value:
    check_shape(node.get_input(position), f"input {position}")
    return node.get_input(position).value


@register_operator(
    "TFLite_Detection_PostProcess",
    inputs=3,
    outputs=4,
    types={0: "float32 uint8", 1: "float32 uint8", 2: "float32 uint8"},
    note="Ties between a box's scores go to the lower class. Unused output slots are zero; LiteRT leaves them unset.",
)
def detection_postprocess(node: Node) -> list[Value]:
    deltas, scores, anchors = node.inputs
    check_shape(scores, "scores", 1, None, None)
    class_count = int(node.get_custom_number("num_classes"))
    background_count = scores.shape[2] - class_count
    if background_count not in (0, 1):
        raise InvalidModelError(f"scores has {scores.shape[2]} columns, but num_classes is {class_count}")
    options = _read_detection_options(node)

    corners = decode_boxes(deltas, anchors, [node.get_custom_number(f"{name}_scale") for name in "yxhw"])
    sizes = prims.slice_axis(dequantize(anchors), 1, 2, 4)
    node.require(sizes >= 0, "anchor sizes must not be negative, but one is {}", sizes)
    detections = select_detections(scores, corners, background_count, 0, options)
    slots_per_box = 1 if options.is_per_class else options.classes_per_box
    top_scores, boxes, labels = detections.to_padded_lists(
        slots_per_box, options.max_detections * options.classes_per_box
    )
    return [boxes, labels.cast(FLOAT32), top_scores, detections.counts.cast(FLOAT32)]


def _read_detection_options(node: Node) -> DetectionOptions:
    classes_per_box = int(node.get_custom_number("max_classes_per_detection"))
    if classes_per_box < 1:
        raise InvalidModelError(f"max_classes_per_detection must be positive, not {classes_per_box}")
    iou_threshold = node.get_custom_number("nms_iou_threshold")
    if not 0 < iou_threshold <= 1:
        raise InvalidModelError(f"nms_iou_threshold must be above 0 and at most 1, not {iou_threshold}")
    return DetectionOptions(
        is_per_class=bool(node.get_custom_number("use_regular_nms", False)),
        max_detections=int(node.get_custom_number("max_detections")),
        max_detections_per_class=int(node.get_custom_number("detections_per_class", 100)),
        classes_per_box=classes_per_box,
        # LiteRT keeps a box whose score or IoU equals its threshold.
        score_threshold=_get_adjacent_float32(
            node.get_custom_number("nms_score_threshold", 0, allow_infinity=True), -np.inf
        ),
        iou_threshold=_get_adjacent_float32(iou_threshold, np.inf),
    )


def _get_adjacent_float32(number: float, towards: float) -> float:
    with np.errstate(all="ignore"):
        return float(np.nextafter(np.float32(number), np.float32(towards)))
