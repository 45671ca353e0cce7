"""NNAPI's operations that transform and select boxes, compared with their definitions."""

import itertools

import numpy as np
import pytest

import nnjit
from support import Input, Output, assert_same, random
from support.operations import run_operation

FLOATS, INTEGERS = Output("float32"), Output("int32")
ANCHORS = np.float32([[-4, -2, 4, 2], [-3, -6, 3, 6], [-1, -1, 1, 1]])


def make_random_boxes(*shape):
    low = random((*shape, 2), low=0, high=10)
    return np.concatenate([low, low + random((*shape, 2), low=3, high=9)], -1)


def compute_iou(a, b):
    intersection = np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0).prod()
    return intersection / ((a[2:] - a[:2]).prod() + (b[2:] - b[:2]).prod() - intersection)


def apply_deltas(boxes, deltas, height, width):
    size = boxes[..., 2:] - boxes[..., :2]
    center = boxes[..., :2] + size * (0.5 + deltas[..., :2])
    half = size * np.exp(deltas[..., 2:]) / 2
    return np.concatenate([center - half, center + half], -1).clip(0, np.float32([width, height] * 2))


def run_bbox_transform(boxes, deltas, batches, backend):
    inputs = [boxes, deltas, np.int32(batches), np.float32([[12, 15], [30, 9]])]
    return run_operation("AXIS_ALIGNED_BBOX_TRANSFORM", inputs, [FLOATS], backend)


def test_boxes_are_clipped_to_their_own_image(backend):
    boxes, deltas = make_random_boxes(2), random((2, 19, 4), low=-1, high=1)
    expected = [apply_deltas(boxes[0], deltas[0], 30, 9).ravel(), apply_deltas(boxes[1], deltas[1], 12, 15).ravel()]
    assert_same(run_bbox_transform(boxes, deltas.reshape(2, -1), [1, 0], backend), [np.float32(expected)])


@pytest.mark.parametrize(
    ("boxes", "columns", "batch", "message"),
    [
        ([3, 0, 2, 1], 4, 0, "box start coordinate 3.0 exceeds its end"),
        ([0, 0, 2, 1], 4, 2, "batch index 2 is out of range"),
        ([0, 0, 2, 1], 6, 0, "4 columns for each class"),
    ],
)
def test_invalid_transform(boxes, columns, batch, message, backend):
    with pytest.raises(nnjit.Error, match=message):
        run_bbox_transform(np.float32([boxes]), random((1, columns)), [batch], backend)


def test_quantized_coordinates_require_scale_one_eighth(backend):
    boxes, sizes = Input(np.uint16([[0, 0, 8, 8]]), scale=0.25), Input(np.uint16([[8, 8]]), scale=0.125)
    inputs = [boxes, Input(random((1, 4), "uint8"), scale=0.01), np.int32([0]), sizes]
    with pytest.raises(nnjit.InvalidModelError, match=r"must have scale 0\.125"):
        run_operation("AXIS_ALIGNED_BBOX_TRANSFORM", inputs, [Output("uint16", scale=0.125)], backend)


@pytest.mark.parametrize(
    ("pre_nms_limit", "post_nms_limit", "min_size"), [(30, 6, 2.0), (0, 0, 0.0), (500, -1, 3.0), (9, 9, 99.0)]
)
def test_proposals(pre_nms_limit, post_nms_limit, min_size, backend):
    scores = np.float32(random((2, 4, 5, 3), "int8", -3, 3))  # with many ties
    deltas, sizes = random((2, 4, 5, 12), low=-0.5, high=0.5), np.float32([[16, 15], [7, 11]])
    shifts = np.float32([[3 * x, 4 * y] * 2 for y, x in np.ndindex(4, 5)])
    expected = [[], [], []]
    for image in range(2):
        boxes = apply_deltas((shifts[:, None] + ANCHORS).reshape(-1, 4), deltas[image].reshape(-1, 4), *sizes[image])
        kept = []
        for n in np.argsort(-scores[image].ravel(), kind="stable")[: pre_nms_limit or None]:
            if min(boxes[n, 2:] - boxes[n, :2]) > min_size and all(compute_iou(boxes[n], boxes[k]) < 0.3 for k in kept):
                kept.append(n)
        for n in kept[: post_nms_limit if post_nms_limit > 0 else None]:
            for column, entry in zip(expected, (scores[image].flat[n], boxes[n], image), strict=True):
                column.append(entry)
    inputs = [scores, deltas, ANCHORS, sizes, 4.0, 3.0, pre_nms_limit, post_nms_limit, 0.3, min_size, False]
    results = run_operation("GENERATE_PROPOSALS", inputs, [FLOATS, FLOATS, INTEGERS], backend)
    assert_same(results, [np.float32(expected[0]), np.float32(expected[1]).reshape(-1, 4), np.int32(expected[2])])


DECAYS = [
    lambda iou: float(iou < 0.2),
    lambda iou: 1 if iou < 0.2 else 1 - iou,
    lambda iou: np.exp(-iou * iou / 0.5),
]


def iterate_selected_boxes(scores, boxes, regions, label, decay):
    """Yield (score, region, class) for each selected box of one class."""
    remaining = {region: scores[region, label] for region in regions if scores[region, label] > 0.25}
    while remaining:
        best = max(remaining, key=remaining.get)
        yield remaining.pop(best), best, label
        decayed = {n: score * decay(compute_iou(boxes[n, label], boxes[best, label])) for n, score in remaining.items()}
        remaining = {n: score for n, score in decayed.items() if score >= 0.3}


def run_box_with_nms_limit(scores, boxes, batches, limit, kernel, backend):
    inputs = [scores, boxes.reshape(len(boxes), -1), np.int32(batches), 0.25, limit, kernel, 0.2, 0.5, 0.3]
    return run_operation("BOX_WITH_NMS_LIMIT", inputs, [FLOATS, FLOATS, INTEGERS, INTEGERS], backend)


@pytest.mark.parametrize("kernel", range(3))
@pytest.mark.parametrize("limit", [-1, 0, 7])
@pytest.mark.parametrize("batches", [[3] * 20, [5] * 3 + [-1] * 16 + [5]], ids=["one image", "three"])
def test_suppression_by_class(kernel, limit, batches, backend):
    scores, boxes = np.float32(random((20, 4), "uint8", 0, 8) / 8), make_random_boxes(20, 4)
    expected = []
    for _, run in itertools.groupby(range(20), key=batches.__getitem__):
        regions = list(run)
        selected = [
            x for label in (1, 2, 3) for x in iterate_selected_boxes(scores, boxes, regions, label, DECAYS[kernel])
        ]
        best = sorted(selected, key=lambda x: (-x[0], *x[1:]))[: None if limit < 0 else limit]
        expected += sorted(best, key=lambda x: x[2])
    final, *indices = np.reshape(expected, (-1, 3)).T
    regions, labels = np.int32(indices)
    results = run_box_with_nms_limit(scores, boxes, batches, limit, kernel, backend)
    assert_same(results, [np.float32(final), boxes[regions, labels], labels, np.int32(batches)[regions]])


def test_invalid_suppression_by_class(backend):
    scores, boxes = np.ones((2, 2), np.float32), make_random_boxes(2, 2)
    with pytest.raises(nnjit.InvalidModelError, match="kernel must be"):
        run_box_with_nms_limit(scores, boxes, [0, 0], 5, 3, backend)
    with pytest.raises(nnjit.InputError, match="exceeds its end"):
        run_box_with_nms_limit(scores, -boxes, [0, 0], 5, 0, backend)


@pytest.mark.parametrize(("by_class", "count"), [(True, 4), (False, 8)])
def test_postprocessing_is_independent_per_image(by_class, count, backend):
    scores, deltas = random((3, 40, 3), low=0, high=1), random((3, 40, 5))
    scores[1] = 0

    def run(images):
        inputs = [scores[images], deltas[images], make_random_boxes(40), *[5.0] * 4, by_class, 4, 3, 2, 0.1, 0.5, False]
        return run_operation("DETECTION_POSTPROCESSING", inputs, [FLOATS, FLOATS, INTEGERS, INTEGERS], backend)

    results = run([0, 1, 2])
    assert results[3].tolist() == [count, 0, count]
    assert_same(results, [np.concatenate(parts) for parts in zip(*(run([n]) for n in range(3)), strict=True)])


def test_quantized_coordinates_round_to_nearest(backend):
    boxes, sizes = Input(np.uint16([[0, 0, 8, 8]]), scale=0.125), Input(np.uint16([[80, 80]]), scale=0.125)
    inputs = [boxes, Input(np.uint8([[10, 5, 0, 0]]), scale=0.01), np.int32([0]), sizes]
    (result,) = run_operation("AXIS_ALIGNED_BBOX_TRANSFORM", inputs, [Output("uint16", scale=0.125)], backend)
    assert result.tolist() == [[1, 0, 9, 8]]
