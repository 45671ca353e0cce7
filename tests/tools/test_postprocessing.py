"""Labels, score calibration and box formats, from flags and from metadata."""

import math
from functools import partial

import numpy as np
import pytest
from tool_models import (
    COLORS,
    make_constant_model,
    make_detector_model,
    make_echo_model,
    make_model_with_metadata,
    write_file,
)

import nnjit
from nnjit.tools import Options, predict


def detect(tmp_path, label_text, score_count=4, name="labels.txt"):
    """Return the label of a box of the second of three classes."""
    options = Options(labels=write_file(tmp_path / name, label_text.encode()))
    scores = np.float32([[[0, 0, 0.9, 0][-score_count:]]])
    (box,) = predict(make_detector_model(score_count), scores, options).findings.boxes
    return box.label


@pytest.mark.parametrize("score_count", [3, 4])
@pytest.mark.parametrize(
    "first_line", ["", "???\n", "__background__\n", "unlabeled\n", "N/A\n", "name\n", "# COCO\n", "Labels\n???\n"]
)
def test_detector_labels_skip_a_background_or_header(tmp_path, first_line, score_count):
    assert detect(tmp_path, f"{first_line}red\ngreen\nblue", score_count) == "green"


@pytest.mark.parametrize("text", ["1 red\n2 green\n3 blue", "0 red\n1 green\n2 blue", "2 green\n3 blue\n1 red"])
def test_detector_labels_with_indices(tmp_path, text):
    assert detect(tmp_path, text.replace(" ", ","), name="labels.csv") == "green"


@pytest.mark.parametrize("score_count", [3, 4])
@pytest.mark.parametrize("text", ["red\nblue", "Colors\nred\ngreen\nblue", "red\ngreen\nblue\npink", "1 red\n2 green"])
def test_detector_labels_with_an_ambiguous_numbering_are_rejected(tmp_path, text, score_count):
    with pytest.raises(nnjit.InputError, match="do not match the model's 3 classes"):
        detect(tmp_path, text, score_count)


@pytest.mark.parametrize("labels", [COLORS, ["???", *COLORS]])
def test_detector_labels_in_metadata(labels):
    model = make_model_with_metadata(make_detector_model, outputs=[{}, {"labels": labels}, {}, {}])
    for source in (model, nnjit.load(model)):
        assert predict(source, "0,0,0.9,0").findings.boxes[0].label == "green"


def make_box_model(box, boxes_metadata=None, classes_metadata=None, scores_metadata=None):
    """Outputs one box of class 1 with a score of 0.25, for an image 20 pixels wide and 10 high."""
    outputs = np.float32([[box]]), np.float32([[1]]), np.float32([[0.25]])
    metadata = [entry or {} for entry in (boxes_metadata, classes_metadata, scores_metadata)]
    return make_model_with_metadata(
        partial(make_constant_model, *outputs, input_shape=(1, 10, 20, 3)), outputs=metadata
    )


def test_labels_for_a_detector_with_no_postprocess_operator(tmp_path):
    def get_label(label_text, classes_metadata=None):
        options = Options(task="boxes", threshold=0, labels=write_file(tmp_path / "labels.txt", label_text))
        return predict(make_box_model([0, 0, 1, 1], None, classes_metadata), "zeros", options).findings.boxes[0].label

    assert get_label(b"red\ngreen") == get_label(b"0 name\n1 green") == "green"
    assert get_label(b"N/A\nred\ngreen\nblue", {"labels": ["a", "b", "c"]}) == "green"
    with pytest.raises(nnjit.InputError, match="'name', which may be a header"):
        get_label(b"name\nred\ngreen")


@pytest.mark.parametrize(
    ("values", "box_format"),
    [
        ([0.2, 0.1, 0.8, 0.5], ([1, 0, 3, 2], 1, 0)),
        ([0.1, 0.2, 0.4, 0.6], ([0, 1, 2, 3], 2, 0)),
        ([0.5, 0.3, 0.6, 0.4], ([1, 0, 3, 2], 3, 0)),
        ([2, 2, 10, 8], ([0, 1, 2, 3], 1, 1)),
    ],
    ids=["boundaries", "upper left", "center", "pixels"],
)
def test_box_formats_in_metadata(values, box_format):
    (box,) = predict(make_box_model(values, {"box": box_format}, None, {"threshold": 0}), "zeros").findings.boxes
    assert (box.left, box.top, box.right, box.bottom) == pytest.approx((0.1, 0.2, 0.5, 0.8))


@pytest.mark.parametrize("labels", [["1 star", "2 stars", "3 stars"], ["0 legs", "2 wings", "4 wheels"]])
def test_labels_in_metadata_are_verbatim(labels):
    model = make_model_with_metadata(partial(make_echo_model, (1, 3)), outputs=[{"labels": labels}])
    assert [result.label for result in predict(model, "3,2,1").findings.classes] == labels


def test_labels_in_metadata_apply_only_to_their_output():
    make_model = partial(make_constant_model, np.float32([[9, 0, 0]]), np.float32([[0, 1, 0]]))
    model = make_model_with_metadata(make_model, outputs=[{}, {"labels": COLORS}])
    assert predict(model, "zeros").findings.classes[0].label == "green"


def test_missing_associated_file_is_reported():
    model = make_model_with_metadata(partial(make_echo_model, (1, 3)), outputs=[{"labels": COLORS}])
    without_archive = model[: model.rindex(b"PK\3\4")]
    assert "associated file '0.txt' is ignored" in predict(without_archive, "1,2,3").assumptions[0]


@pytest.mark.parametrize(("task", "output"), [("keypoints", [[[0, 0, 1]] * 2]), ("landmarks", [[0] * 6])])
def test_point_labels_must_match_the_point_count(tmp_path, task, output):
    def get_labels(text):
        options = Options(task=task, labels=write_file(tmp_path / "labels.txt", text))
        return [
            point.label for point in predict(make_constant_model(np.float32(output)), "zeros", options).findings.points
        ]

    assert get_labels(b"name\nhead\ntail") == ["head", "tail"]
    with pytest.raises(nnjit.InputError, match="do not match the model's 2 points"):
        get_labels(b"Parts\nhead\ntail")


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2)], ids=["NHWC", "NCHW"])
def test_mask_of_a_channels_first_model(axes):
    expected = np.arange(4 * 8).reshape(4, 8) % 3
    scores = np.eye(3, dtype=np.float32)[expected][None].transpose(axes)
    model = make_constant_model(scores, input_shape=(1, 3, 8, 16))
    np.testing.assert_array_equal(predict(model, "zeros", Options(task="mask")).findings.mask, expected)


def compute_sigmoid(x):
    return 1 / (1 + math.exp(-x))


@pytest.mark.parametrize(
    ("transformation", "transform"),
    [(0, lambda x: x), (1, math.log), (2, lambda x: math.log(x / (1 - x)))],
    ids=["identity", "log", "inverse logistic"],
)
def test_score_calibration_of_classes(transformation, transform):
    # The third class has no parameters, the fourth is below its minimum score, and the fifth is exactly at it.
    calibration = transformation, 0.125, "0.5,2,-1\r\n0.9, 1, 3, 0.1\r\n\r\n1,1,0,0.8\r\n1,1,0,0.7\r\n"
    metadata = {"labels": list("abcde"), "calibration": calibration}
    model = make_model_with_metadata(partial(make_echo_model, (1, 5)), outputs=[metadata])
    prediction = predict(model, "0.8,0.2,0.9,0.75,0.7")
    expected = {
        "a": 0.5 * compute_sigmoid(2 * transform(0.8) - 1),
        "b": 0.9 * compute_sigmoid(transform(0.2) + 3),
        "c": 0.125,
        "d": 0.125,
        "e": compute_sigmoid(transform(0.7)),
    }
    assert {result.label: result.score for result in prediction.findings.classes} == pytest.approx(expected)
    assert prediction.findings.classes[0].label == "b"
    assert prediction.outputs["y"][0, 0] == np.float32(0.8)


def test_score_calibration_is_finite_at_zero_and_one():
    metadata = {"labels": ["a", "b"], "calibration": (2, 0, "1,0,0\n1,100,0")}
    model = make_model_with_metadata(partial(make_echo_model, (1, 2)), outputs=[metadata])
    assert [result.score for result in predict(model, "1,0").findings.classes] == [0.5, 0]


def test_score_calibration_of_boxes_uses_the_class_and_precedes_the_threshold():
    model = make_box_model([0, 0, 1, 1], None, None, {"calibration": (0, 0, "1,0,-9\n1,4,1")})
    (box,) = predict(model, "zeros", Options(task="boxes")).findings.boxes
    assert box.score == pytest.approx(compute_sigmoid(2))


@pytest.mark.parametrize("text", ["1,2", "1,2,3,4,5", "1,2,x"])
def test_malformed_score_calibration_is_reported(text):
    model = make_model_with_metadata(partial(make_echo_model, (1, 1)), outputs=[{"calibration": (0, 0, text)}])
    assert "line 1 must have 3 or 4 numbers" in predict(model, "1").assumptions[0]
