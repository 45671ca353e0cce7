"""Non-maximum suppression and SSD post-processing, compared with LiteRT."""

import numpy as np
import pytest

import nnjit
from support import (
    Constant,
    Input,
    Output,
    assert_same,
    check_operator,
    random,
    run_litert,
    run_nnjit,
    write_operator_model,
)

POSTPROCESS = "TFLite_Detection_PostProcess"
SSD_OPTIONS = {
    "max_detections": 8,
    "max_classes_per_detection": 1,
    "nms_score_threshold": 0.25,
    "nms_iou_threshold": 0.4,
    "num_classes": 5,
    "y_scale": 10.0,
    "x_scale": 9.0,
    "h_scale": 5.0,
    "w_scale": 4.0,
}


def make_nms_arguments(boxes, scores, limit, *thresholds, parameter_class=Constant):
    """Return the arguments for V4, or for V5 if there is a third threshold."""
    parameters = [parameter_class(np.int32(limit)), *(parameter_class(np.float32(x)) for x in thresholds)]
    inputs = [Input(np.array(boxes, np.float32)), Input(np.array(scores, np.float32)), *parameters]
    if len(thresholds) == 2:
        return "NON_MAX_SUPPRESSION_V4", inputs, [Output("int32"), Output("int32")]
    return "NON_MAX_SUPPRESSION_V5", inputs, [Output("int32"), Output("float32"), Output("int32")]


@pytest.mark.parametrize("count", [1, 7, 16, 33, 300])
@pytest.mark.parametrize("limit", [0, 5, 400])
@pytest.mark.parametrize("thresholds", [(0.3, -9), (0.0, 0.5), (0.5, 5), (0.4, 0.1, 0), (1, 0.1, 0.5), (0.6, 0.2, 0.1)])
def test_suppression(count, limit, thresholds, backend):
    check_operator(*make_nms_arguments(random((count, 4)), random((count,)), limit, *thresholds), backend)


def test_suppression_takes_its_parameters_at_run_time(backend):
    check_operator(
        *make_nms_arguments(random((50, 4)), random((50,)), 9, 0.5, 0.1, 0.3, parameter_class=Input), backend
    )


def test_ties_select_the_lower_index_and_nan_is_never_selected(backend):
    boxes = [[n, 0, n + 1, 1] for n in range(40)]
    scores = [np.nan, 1, 2, 1] * 10
    indices, count = run_nnjit(*write_operator_model(*make_nms_arguments(boxes, scores, 32, 0.5, 0)), backend)
    assert (indices.tolist(), count) == ([*range(2, 40, 4), *range(1, 40, 2), 0, 0], 30)


def test_empty_box_is_selected_once(backend):
    indices, count = run_nnjit(
        *write_operator_model(*make_nms_arguments([[1, 1, 1, 1]] * 2, [1, 2], 3, 0.5, 0)), backend
    )
    assert (indices.tolist(), count) == ([1, 0, 0], 2)


def test_no_boxes(backend):
    indices, count = run_nnjit(*write_operator_model(*make_nms_arguments(np.zeros((0, 4)), [], 2, 0.5, 0)), backend)
    assert (indices.tolist(), count) == ([0, 0], 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((random((3, 5)), [1, 2, 3], 2, 0.5, 0), r"boxes must have shape \[any, 4\]"),
        ((random((3, 4)), [1, 2], 2, 0.5, 0), r"scores must have shape \[3\]"),
        ((random((3, 4)), [1, 2, 3], -1, 0.5, 0), "must not be negative"),
        ((random((3, 4)), [1, 2, 3], 2**31 - 1, 0.5, 0), "over the limit"),
        ((random((3, 4)), [1, 2, 3], 2, 0.5, 0, -1), "sigma must not be negative, but is -1"),
    ],
)
def test_invalid_suppression(arguments, message, backend):
    with pytest.raises(nnjit.Error, match=message):
        run_nnjit(*write_operator_model(*make_nms_arguments(*arguments)), backend)


def write_ssd_model(anchors=60, columns=6, encoding=4, dtype="float32", **options):
    if dtype == "uint8":
        inputs = [
            Input(random((1, anchors, encoding), dtype), scale=0.02, zero_point=120),
            Input(random((1, anchors, columns), dtype, 0, 24), scale=1 / 32),
            Constant(random((anchors, 4), dtype, 30), scale=0.004),
        ]
    else:
        scores = random((1, anchors, columns), low=0, high=1)
        inputs = [Input(random((1, anchors, encoding))), Input(scores), Constant(random((anchors, 4), low=0.1, high=1))]
    return write_operator_model(POSTPROCESS, inputs, [Output("float32") for _ in range(4)], **SSD_OPTIONS | options)


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"columns": 5, "encoding": 7},
        {"anchors": 3},
        {"anchors": 500, "max_detections": 100, "columns": 91, "num_classes": 90},
        {"nms_score_threshold": 0.75, "nms_iou_threshold": 1.0},
        {"nms_score_threshold": 2.0},
        {"nms_score_threshold": -np.inf},
        {"nms_score_threshold": -np.inf, "use_regular_nms": True},
        {"use_regular_nms": True},
        {"use_regular_nms": True, "detections_per_class": 1, "max_classes_per_detection": 2},
        {"use_regular_nms": True, "anchors": 2, "max_detections": 20, "columns": 5},
    ],
)
def test_postprocess(dtype, options, backend):
    model, inputs = write_ssd_model(dtype=dtype, **options)
    expected = run_litert(model, inputs)
    for unset in expected[:3]:
        unset[:, int(expected[3][0]) :] = 0
    assert_same(run_nnjit(model, inputs, backend), expected, tolerance=1e-6)


@pytest.mark.parametrize("classes_per_box", [3, 7])
def test_postprocess_with_several_classes_for_each_box(classes_per_box, backend):
    model, inputs = write_ssd_model(max_classes_per_detection=classes_per_box)
    expected = run_litert(model, inputs)
    assert expected[3] == 8
    for unset in expected[:3]:
        unset.reshape(8, classes_per_box, -1)[:, 5:] = 0
    assert_same(run_nnjit(model, inputs, backend), expected, tolerance=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_classes": 3}, "6 columns, but num_classes is 3"),
        ({"num_classes": 0, "columns": 1}, "a class besides the background"),
        ({"encoding": 3}, "at least 4 columns"),
        ({"max_detections": -1}, "max_detections must not be negative.*not -1"),
        ({"max_detections": 2**30}, "over the limit"),
        ({"max_classes_per_detection": 0}, "must be positive"),
        ({"use_regular_nms": True, "detections_per_class": 0}, "detections per class must be positive, not 8 and 0"),
        ({"nms_iou_threshold": 0.0}, "must be above 0"),
        ({"h_scale": 0.0}, "must be positive"),
    ],
)
def test_invalid_postprocess(options, message, backend):
    with pytest.raises(nnjit.Error, match=message):
        run_nnjit(*write_ssd_model(**options), backend)
