"""Decodes a model's outputs as classes, boxes, points or a mask, using their shapes, the labels and the metadata."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from nnjit.ir import Array
from nnjit.tools.inference import poses
from nnjit.tools.inference.decoded_outputs import (
    Box,
    Classification,
    ClassScores,
    DecodedOutputs,
    Point,
    Region,
    RowClassification,
)
from nnjit.tools.inference.detection import convert_to_boundaries, find_detection_outputs, read_detector_class_count
from nnjit.tools.inference.layers import Producer, find_output_producers
from nnjit.tools.inference.model_context import ModelContext
from nnjit.tools.inference.output_labels import OutputLabels
from nnjit.tools.io.errors import OutputMismatchError
from nnjit.tools.io.image_tensors import find_image_layout
from nnjit.tools.io.labels import get_label

_BOX_THRESHOLD, _KEYPOINT_THRESHOLD, _MASK_THRESHOLD = 0.5, 0.3, 0.5
_AUTOMATIC_TASKS = ("boxes", "keypoints", "mask", "classes")


class _InputImage(NamedTuple):
    width: int
    height: int
    is_channels_first: bool


class OutputDecoder:
    """Each `_decode_*` method returns None if no output has the form of its task."""

    def __init__(self, context: ModelContext) -> None:
        self._options, self._metadata = context.options, context.metadata.outputs
        self._producers = find_output_producers(context.model)
        self._input_layouts = [find_image_layout(reader.info) for reader in context.input_readers]
        self.detector_class_count = read_detector_class_count(context)
        self.labels = OutputLabels(self._options.labels, self._metadata)

    def decode(self, outputs: Sequence[Array], inputs: Sequence[Array]) -> DecodedOutputs:
        """Decode the dequantised `outputs` of a run on `inputs`."""
        image = self._find_input_image(inputs)
        decoders: dict[str, Callable[[], DecodedOutputs | None]] = {
            "boxes": lambda: self._decode_boxes(outputs, image),
            "keypoints": lambda: self._decode_keypoints(outputs),
            "mask": lambda: self._decode_mask(outputs, image),
            "classes": lambda: self._decode_classes(outputs),
            "landmarks": lambda: self._decode_landmarks(outputs, image),
            "none": DecodedOutputs,
        }
        task = self._options.task
        for candidate in _AUTOMATIC_TASKS if task == "auto" else (task,):
            if decoded := decoders[candidate]():
                return decoded
        shapes = ", ".join(str(list(output.shape)) for output in outputs)
        if self.labels.user_labels and task in ("auto", "classes", "mask"):
            raise self.labels.make_mismatch_error(f"fit no output: {shapes}")
        if task != "auto":
            raise OutputMismatchError(f"no output has the form of {task}: {shapes}")
        return DecodedOutputs()

    def _find_input_image(self, inputs: Sequence[Array]) -> _InputImage | None:
        for layout, array in zip(self._input_layouts, inputs, strict=True):
            if layout:
                return _InputImage(array.shape[layout.index("W")], array.shape[layout.index("H")], "CHW" in layout)
        return None

    def _decode_classes(self, outputs: Sequence[Array]) -> DecodedOutputs | None:
        for index, output in enumerate(outputs):
            is_vector = output.shape[-1:] == (output.size,)
            if output.dtype.kind not in "fiu" or not output.size or not (is_vector or self._has_rows(index, output)):
                continue
            class_count = output.shape[-1]
            labels = self.labels.find_for_axis(index, class_count)
            is_classifier = self._producers[index] == Producer("SOFTMAX", 0) or self._options.task == "classes"
            if not labels and (self.labels.user_labels or not is_classifier):
                continue
            scores, notes = self._calibrate(index, output.reshape(-1, class_count), np.arange(class_count))
            scores = scores.astype(np.float64)
            rows = [ClassScores(row, labels).select_top(self._options.top) for row in scores]
            by_row: list[Classification] = [
                RowClassification(**dataclasses.asdict(result), row=row_index)
                for row_index, row in enumerate(rows)
                for result in row
            ]
            with np.errstate(invalid="ignore"):
                mean_scores = ClassScores(scores.mean(axis=0), labels)
            notes += self.labels.describe(labels)
            return DecodedOutputs(classes=rows[0] if is_vector else by_row, class_scores=mean_scores, assumptions=notes)
        return None

    def _has_rows(self, index: int, output: Array) -> bool:
        """Return whether `output` has scores for several images or frames. A softmax alone does not imply that."""
        has_labels = self.labels.user_labels or self._metadata[index].labels
        return output.ndim == 2 and output.shape[1] > 1 and bool(has_labels or self._options.task == "classes")

    def _calibrate(self, index: int, scores: Array, class_indices: Array) -> tuple[Array, list[str]]:
        """Return the scores of output `index` with any calibration in its metadata, and a note if there is one."""
        if calibration := self._metadata[index].calibration:
            return calibration.apply(scores, class_indices), ["scores calibrated by the model's metadata"]
        return scores, []

    def _decode_boxes(self, outputs: Sequence[Array], image: _InputImage | None) -> DecodedOutputs | None:
        detection_outputs = find_detection_outputs(
            outputs, self._producers, self._metadata, self._options.task == "boxes"
        )
        if detection_outputs is None:
            return None
        boundaries = convert_to_boundaries(outputs[detection_outputs.boxes_index][0], detection_outputs.box_format)
        if detection_outputs.box_format.is_in_pixels:
            if image is None:
                return None
            boundaries = boundaries / np.tile([image.width, image.height], 2)
        classes, scores = outputs[detection_outputs.classes_index][0], outputs[detection_outputs.scores_index][0]
        box_count = min((output.item() for output in outputs if output.shape == (1,)), default=len(scores))
        is_valid = (
            (np.arange(len(scores)) < box_count) & (np.abs(classes) < 2**31) & np.isfinite(boundaries).all(axis=1)
        )
        class_indices = classes[is_valid].astype(np.int64)
        scores, notes = self._calibrate(detection_outputs.scores_index, scores[is_valid], class_indices)
        threshold = self._get_threshold(detection_outputs.scores_index, _BOX_THRESHOLD)
        labels = self.labels.get_for_class_indices(detection_outputs.classes_index, self.detector_class_count)
        boxes = [
            Box(int(index), get_label(labels, int(index)), float(score), *edges.tolist())
            for index, score, edges in zip(class_indices, scores, boundaries[is_valid], strict=True)
            if score >= threshold
        ]
        boxes.sort(key=lambda box: -box.score)
        notes += [f"boxes with a score of at least {threshold:g}", *self.labels.describe(labels)]
        return DecodedOutputs(boxes=boxes, assumptions=notes)

    def _decode_keypoints(self, outputs: Sequence[Array]) -> DecodedOutputs | None:
        is_requested = self._options.task == "keypoints"
        for index, output in enumerate(outputs):
            is_pose = output.shape == poses.OUTPUT_SHAPE
            if is_pose or (is_requested and output.ndim >= 2 and output.shape[-1] == 3):
                threshold, point_count = self._get_threshold(index, _KEYPOINT_THRESHOLD), output.shape[-2]
                labels = self.labels.get_for_points(index, point_count) or (poses.KEYPOINT_NAMES if is_pose else None)
                points = [
                    Point(point_index, get_label(labels, point_index % point_count), score, x, y)
                    for point_index, (y, x, score) in enumerate(output.reshape(-1, 3).tolist())
                    if score >= threshold
                ]
                note = f"keypoints as (y, x, score), with a score of at least {threshold:g}"
                return DecodedOutputs(points=points, skeleton=poses.SKELETON if is_pose else (), assumptions=[note])
        return None

    def _decode_landmarks(self, outputs: Sequence[Array], image: _InputImage | None) -> DecodedOutputs | None:
        stride = self._options.landmark_values
        for index, output in enumerate(outputs):
            if image and output.size and output.size % stride == 0:
                labels = self.labels.get_for_points(index, output.size // stride)
                points = [
                    Point(point_index, get_label(labels, point_index), None, x / image.width, y / image.height)
                    for point_index, (x, y, *_) in enumerate(output.reshape(-1, stride).tolist())
                ]
                note = f"landmarks of {stride} values, the first two being x and y in the input's pixels"
                return DecodedOutputs(points=points, assumptions=[note])
        return None

    def _decode_mask(self, outputs: Sequence[Array], image: _InputImage | None) -> DecodedOutputs | None:
        is_requested = self._options.task == "mask"
        for index, (metadata, output) in enumerate(zip(self._metadata, outputs, strict=True)):
            if (planes := _get_mask_planes(output, image)) is None:
                continue
            has_class_indices = planes.shape[-1] == 1 and planes.dtype.kind in "iu"
            if has_class_indices:
                labels = self.labels.user_labels or metadata.labels
            else:
                labels = self.labels.find_for_axis(index, planes.shape[-1])
            is_mask = (metadata.is_image and metadata.labels) or (labels and output.ndim == 4)
            if not (is_mask or is_requested) or (self.labels.user_labels and not labels):
                continue
            if has_class_indices:
                mask, labels = planes[..., 0], self.labels.get_for_class_indices(index)
            notes = self.labels.describe(labels)
            if planes.shape[-1] > 1:
                mask = planes.argmax(axis=-1)
            elif not has_class_indices:
                mask = (planes[..., 0] >= self._get_threshold(index, _MASK_THRESHOLD)).astype(np.uint8)
                labels = {0: "background", 1: labels[0] if labels else "foreground"}
            class_indices, pixel_counts = (array.tolist() for array in np.unique(mask, return_counts=True))
            regions = [
                Region(class_index, get_label(labels, class_index), pixel_count / mask.size)
                for class_index, pixel_count in zip(class_indices, pixel_counts, strict=True)
            ]
            regions.sort(key=lambda region: -region.share)
            return DecodedOutputs(regions=regions, mask=mask, assumptions=notes)
        return None

    def _get_threshold(self, index: int, default: float) -> float:
        candidates = self._options.threshold, self._metadata[index].threshold
        return next((threshold for threshold in candidates if threshold is not None), default)


def _get_mask_planes(output: Array, image: _InputImage | None) -> Array | None:
    """Return `output` as [height, width, planes], or None if it cannot be a mask."""
    if output.ndim not in (3, 4) or output.shape[0] != 1 or not output.size:
        return None
    planes: Array = np.atleast_3d(output[0])
    # A model with an NCHW input may have either layout at its output. The aspect ratio shows which.
    if image and image.is_channels_first and output.ndim == 4:
        _, height, width = planes.shape
        if abs(height * image.width - width * image.height) < image.width + image.height:
            planes = planes.transpose(1, 2, 0)
    return planes if min(planes.shape[:2]) > 1 else None
