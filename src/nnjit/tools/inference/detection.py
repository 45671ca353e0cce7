"""Locates a detector's outputs, and converts its boxes to (left, top, right, bottom)."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from flatbuffers import flexbuffers

from nnjit.ir import Array
from nnjit.tflite import read_model
from nnjit.tools.inference.layers import Producer
from nnjit.tools.inference.model_context import ModelContext
from nnjit.tools.io.metadata import BoxEncoding, BoxFormat, TensorMetadata

_POSTPROCESS_OPERATOR = "TFLite_Detection_PostProcess"
_POSTPROCESS_BOXES, _POSTPROCESS_SCORES = Producer(_POSTPROCESS_OPERATOR, 0), Producer(_POSTPROCESS_OPERATOR, 2)
_TOP_LEFT_BOTTOM_RIGHT = BoxFormat(BoxEncoding.BOUNDARIES, (1, 0, 3, 2))


class DetectionOutputs(NamedTuple):
    boxes_index: int
    classes_index: int
    scores_index: int
    box_format: BoxFormat


def find_detection_outputs(
    outputs: Sequence[Array],
    producers: Sequence[Producer | None],
    metadata: Sequence[TensorMetadata],
    is_requested: bool,
) -> DetectionOutputs | None:
    """Find boxes [1, N, 4] with classes and scores [1, N]. Shapes alone suffice only if `is_requested`."""
    boxes_index = next(
        (i for i, output in enumerate(outputs) if output.ndim == 3 and output.shape[::2] == (1, 4)), None
    )
    if boxes_index is None:
        return None
    vector_indices = [i for i, output in enumerate(outputs) if output.shape == outputs[boxes_index].shape[:2]]
    if len(vector_indices) != 2:
        return None
    first, second = vector_indices
    box_format = metadata[boxes_index].box_format
    if producers[boxes_index] == _POSTPROCESS_BOXES:
        box_format, is_scores_first = None, producers[first] == _POSTPROCESS_SCORES
    elif box_format or is_requested:
        is_scores_first = "score" in metadata[first].name.lower() or bool(np.any(outputs[first] % 1))
    else:
        return None
    classes_index, scores_index = (second, first) if is_scores_first else (first, second)
    return DetectionOutputs(boxes_index, classes_index, scores_index, box_format or _TOP_LEFT_BOTTOM_RIGHT)


def convert_to_boundaries(boxes: Array, box_format: BoxFormat) -> Array:
    """Convert [N, 4] `boxes` to (left, top, right, bottom), in the same units."""
    ordered: Array = boxes[:, list(box_format.order)]
    if box_format.encoding is BoxEncoding.BOUNDARIES:
        return ordered
    origin, size = ordered[:, :2], ordered[:, 2:]
    upper_left = origin - size / 2 if box_format.encoding is BoxEncoding.CENTER else origin
    return np.hstack([upper_left, upper_left + size])


def read_detector_class_count(context: ModelContext) -> int | None:
    """Return `num_classes` of the model's TFLite_Detection_PostProcess, which excludes the background."""
    if not context.snapshot.data or all(x.name != _POSTPROCESS_OPERATOR for x in context.model.program.operators):
        return None
    for subgraph in read_model(context.snapshot.data).subgraphs:
        for operator in subgraph.operators:
            if operator.name == _POSTPROCESS_OPERATOR:
                with suppress(Exception):  # the compiler reports invalid options; flexbuffers raises many types
                    return int(flexbuffers.GetRoot(operator.custom_options).AsMap["num_classes"].AsInt)
    return None
