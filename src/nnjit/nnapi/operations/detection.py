"""Object detection operations."""

from nnjit.ir import Value
from nnjit.ir.program import BoundedDynamicResult
from nnjit.nnapi.enums import OperandType
from nnjit.nnapi.node import Node
from nnjit.nnapi.registry import register_operator
from nnjit.ops.conversion import requantize
from nnjit.ops.detection import boxes, keypoints, postprocess, proposals, roi, suppression
from nnjit.ops.quantization import QuantizedType, Tensor
from nnjit.support.errors import InvalidModelError

_TIE_NOTE = "Ties between scores go to the lower index."


def _check_coordinate_type(coordinate_type: QuantizedType, name: str) -> QuantizedType:
    if coordinate_type.is_quantized and (coordinate_type.scale, coordinate_type.zero_point) != (0.125, 0):
        actual = f"{coordinate_type.scale:g} and {coordinate_type.zero_point}"
        raise InvalidModelError(f"{name} must have scale 0.125 and zero point 0, not {actual}")
    return coordinate_type


def _get_coordinates(node: Node, name: str) -> Tensor:
    tensor = node.get_input(name)
    _check_coordinate_type(tensor.quantized_type, name)
    return tensor


def _read_strides(node: Node) -> tuple[float, float]:
    return node.read_float("height_stride"), node.read_float("width_stride")


def _get_roi_arguments(node: Node) -> tuple[Tensor, Tensor, Value, roi.RoiGrid]:
    grid = roi.RoiGrid((node.read_integer("height"), node.read_integer("width")), _read_strides(node))
    return node.get_nhwc_input(), _get_coordinates(node, "boxes"), node.get_input("batches").value, grid


@register_operator("ROI_ALIGN")
def roi_align(node: Node) -> Value:
    samples = node.read_integer("height_samples"), node.read_integer("width_samples")
    return node.restore_layout(roi.roi_align(node.tracer, *_get_roi_arguments(node), samples, node.output))


@register_operator("ROI_POOLING")
def roi_pooling(node: Node) -> Value:
    pooled = Tensor(roi.roi_pool(node.tracer, *_get_roi_arguments(node)), node.get_input(0).quantization)
    return node.restore_layout(requantize(pooled, node.output))


@register_operator("AXIS_ALIGNED_BBOX_TRANSFORM")
def axis_aligned_bbox_transform(node: Node) -> Value:
    return boxes.transform_boxes(
        node.tracer,
        _get_coordinates(node, "boxes"),
        node.get_input("deltas"),
        node.get_input("batches").value,
        _get_coordinates(node, "image_info"),
        _check_coordinate_type(node.output, "output"),
    )


@register_operator("HEATMAP_MAX_KEYPOINT")
def heatmap_max_keypoint(node: Node) -> list[Value]:
    outputs = node.outputs[0], _check_coordinate_type(node.outputs[1], "keypoints")
    tolerance = 1e-3 if node.get_operand("heatmaps").type == OperandType.TENSOR_FLOAT16 else 1e-5
    return keypoints.heatmap_max_keypoint(
        node.tracer, node.get_nhwc_input("heatmaps"), _get_coordinates(node, "boxes"), tolerance, outputs
    )


@register_operator(
    "GENERATE_PROPOSALS",
    note=f"{_TIE_NOTE} A post-NMS limit of 0 means no limit, as specified; AOSP's kernel returns no boxes.",
)
def generate_proposals(node: Node) -> list[BoundedDynamicResult]:
    options = proposals.ProposalOptions(
        strides=_read_strides(node),
        pre_nms_limit=node.read_integer("pre_nms_limit"),
        post_nms_limit=node.read_integer("post_nms_limit"),
        iou_threshold=node.read_float("iou_threshold"),
        min_size=node.read_float("min_size"),
    )
    return proposals.generate_proposals(
        node.tracer,
        node.get_nhwc_input("scores"),
        node.get_nhwc_input("deltas"),
        _get_coordinates(node, "anchors"),
        _get_coordinates(node, "image_info"),
        options,
        (node.outputs[0], _check_coordinate_type(node.outputs[1], "output boxes")),
    )


@register_operator("BOX_WITH_NMS_LIMIT", note=_TIE_NOTE)
def box_with_nms_limit(node: Node) -> list[BoundedDynamicResult]:
    kernel = node.read_integer("kernel")
    if kernel not in range(len(suppression.SuppressionKernel)):
        raise InvalidModelError(f"kernel must be 0 (hard), 1 (linear) or 2 (Gaussian), not {kernel}")
    _check_coordinate_type(node.outputs[1], "output boxes")
    options = suppression.ClassNmsOptions(
        score_threshold=node.read_float("score_threshold"),
        max_detections=node.read_integer("max_detections"),
        kernel=suppression.SuppressionKernel(kernel),
        iou_threshold=node.read_float("iou_threshold"),
        sigma=node.read_float("sigma"),
        decayed_threshold=node.read_float("nms_score_threshold"),
    )
    scores, batch_indices = node.get_input("scores"), node.get_input("batches").value
    return suppression.suppress_by_class(
        node.tracer, scores, _get_coordinates(node, "boxes"), batch_indices, options, node.output
    )


@register_operator(
    "DETECTION_POSTPROCESSING", note="Ties between scores go to the lower class, then to the lower anchor."
)
def detection_postprocessing(node: Node) -> list[Value]:
    options = postprocess.DetectionOptions(
        is_per_class=node.read_bool("regular_nms"),
        max_detections=node.read_integer("max_detections"),
        max_detections_per_class=node.read_integer("max_detections_per_class"),
        classes_per_box=node.read_integer("max_classes_per_detection"),
        score_threshold=node.read_float("score_threshold"),
        iou_threshold=node.read_float("iou_threshold"),
    )
    if not (options.max_detections > 0 and options.score_threshold >= 0 and options.iou_threshold >= 0):
        raise InvalidModelError(
            "max_detections must be positive and the thresholds not negative, "
            f"but they are {options.max_detections}, {options.score_threshold:g} and {options.iou_threshold:g}"
        )
    scales = [node.read_float(f"{name}_scale") for name in ("y", "x", "height", "width")]
    corners = postprocess.decode_boxes(node.get_input("deltas"), node.get_input("anchors"), scales)
    first_label = int(node.read_bool("background_in_labels"))
    detections = postprocess.select_detections(node.get_input("scores"), corners, 1, first_label, options)
    choice_count = detections.scores.shape[2]
    length = options.max_detections * (1 if options.is_per_class else options.classes_per_box)
    return [*detections.to_padded_lists(choice_count, length), detections.counts * choice_count]
