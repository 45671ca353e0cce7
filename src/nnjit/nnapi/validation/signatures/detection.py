"""Signatures of the object detection operations."""

from nnjit.nnapi.validation.signature import Param, Signature, make_overloads, make_params
from nnjit.nnapi.validation.signatures.common import (
    BOOL,
    FLOATS,
    INPUT,
    INT32,
    NCHW,
    REALS,
    SYMMETRIC16,
    TENSOR_INT32,
    UNSIGNED16,
    get_float_scalar_type,
    make_quantized_type_rule,
)

_COORDINATES = make_quantized_type_rule(UNSIGNED16)
_SCORES = Param("scores")
_BOXES = Param("boxes", _COORDINATES)
_BATCHES = Param("batches", TENSOR_INT32)
_CLASSES = Param("classes", TENSOR_INT32)
_IMAGE_INFO = Param("image_info", _COORDINATES)
_IOU_THRESHOLD = Param("iou_threshold", get_float_scalar_type)
_SCORE_THRESHOLD = Param("score_threshold", get_float_scalar_type)
_STRIDES = make_params("height_stride width_stride", get_float_scalar_type)
_REGIONS = [INPUT, _BOXES, _BATCHES, *make_params("height width", INT32), *_STRIDES]

SIGNATURES = {
    "ROI_POOLING": Signature(REALS, make_overloads([*_REGIONS, NCHW])),
    "ROI_ALIGN": Signature(
        REALS, make_overloads([*_REGIONS, *make_params("height_samples width_samples", INT32), NCHW])
    ),
    "AXIS_ALIGNED_BBOX_TRANSFORM": Signature(
        REALS, make_overloads([_BOXES, Param("deltas"), _BATCHES, _IMAGE_INFO]), make_overloads([_BOXES])
    ),
    "HEATMAP_MAX_KEYPOINT": Signature(
        REALS,
        make_overloads([Param("heatmaps"), _BOXES, NCHW]),
        make_overloads([_SCORES, Param("keypoints", _COORDINATES)]),
    ),
    "GENERATE_PROPOSALS": Signature(
        REALS,
        make_overloads(
            [
                _SCORES,
                Param("deltas"),
                Param("anchors", make_quantized_type_rule(SYMMETRIC16)),
                _IMAGE_INFO,
                *_STRIDES,
                *make_params("pre_nms_limit post_nms_limit", INT32),
                _IOU_THRESHOLD,
                Param("min_size", get_float_scalar_type),
                NCHW,
            ]
        ),
        make_overloads([_SCORES, _BOXES, _BATCHES]),
    ),
    "BOX_WITH_NMS_LIMIT": Signature(
        REALS,
        make_overloads(
            [
                _SCORES,
                _BOXES,
                _BATCHES,
                _SCORE_THRESHOLD,
                *make_params("max_detections kernel", INT32),
                _IOU_THRESHOLD,
                *make_params("sigma nms_score_threshold", get_float_scalar_type),
            ]
        ),
        make_overloads([_SCORES, _BOXES, _CLASSES, _BATCHES]),
    ),
    "DETECTION_POSTPROCESSING": Signature(
        FLOATS,
        make_overloads(
            [
                *make_params("scores deltas anchors"),
                *make_params("y_scale x_scale height_scale width_scale", get_float_scalar_type),
                Param("regular_nms", BOOL),
                *make_params("max_detections max_classes_per_detection max_detections_per_class", INT32),
                _SCORE_THRESHOLD,
                _IOU_THRESHOLD,
                Param("background_in_labels", BOOL),
            ]
        ),
        make_overloads([_SCORES, _BOXES, _CLASSES, Param("counts", TENSOR_INT32)]),
    ),
}
