"""Behaviour of AOSP's kernels that its test vectors, with their tolerance of one step, do not reveal."""

import numpy as np
import pytest

import nnjit
from support import Constant, Input, Output, assert_same, random, run_litert, write_operator_model
from support.operations import run_operation

IMAGE = Input(random((1, 2, 2, 4), "uint8"), scale=0.5, zero_point=3)


def make_int32_constant(*values):
    return Constant(np.int32(values))


@pytest.mark.parametrize(("operation", "expected"), [("ARGMAX", [0, 2, 0]), ("ARGMIN", [0, 0, 2])])
@pytest.mark.parametrize("axis", [0, -1])
def test_only_a_leading_nan_is_selected(operation, expected, axis, backend):
    rows = np.float32([[np.nan, 1, 2], [1, np.nan, 2], [2, np.nan, 1]])
    (result,) = run_operation(operation, [np.moveaxis(rows, 1, axis), axis], [Output("int32")], backend)
    assert result.tolist() == expected


@pytest.mark.parametrize(("dtype", "zero_point"), [("uint8", 128), ("int8", 0)])
def test_l2_normalization_along_the_last_axis_rounds_as_litert_does(dtype, zero_point, backend):
    x = Input(random((2000, 5), dtype), scale=0.1, zero_point=zero_point + 7)
    output = Output(dtype, scale=1 / 128, zero_point=zero_point)
    expected = run_litert(*write_operator_model("L2_NORMALIZATION", [x], output))
    for inputs in ([x], [x, 1]):
        assert_same(run_operation("L2_NORMALIZATION", inputs, [output], backend), expected)


@pytest.mark.parametrize(
    ("operation", "options"),
    [
        ("RESHAPE", [make_int32_constant(16)]),
        ("GATHER", [3, make_int32_constant(0)]),
        ("PAD", [make_int32_constant(*[(0, 1)] * 4)]),
        ("MEAN", [make_int32_constant(1), 0]),
        ("MAX_POOL_2D", [2, 1, 1, 2, 2, 0]),
        ("RESIZE_BILINEAR", [3, 3]),
    ],
)
@pytest.mark.parametrize(("scale", "zero_point"), [(0.25, 3), (0.5, 4)])
def test_output_quantization_must_equal_input_quantization(operation, options, scale, zero_point):
    output = Output("uint8", scale=scale, zero_point=zero_point)
    with pytest.raises(nnjit.InvalidModelError, match=f"{operation}.*must have the scale and zero point of operand 0"):
        run_operation(operation, [IMAGE, *options], [output], "reference")


def test_every_part_of_a_split_keeps_the_scale():
    outputs = [Output("uint8", scale=scale, zero_point=3) for scale in (0.5, 0.25)]
    with pytest.raises(nnjit.InvalidModelError, match="the output, operand 4"):
        run_operation("SPLIT", [IMAGE, 3, 2], outputs, "reference")


@pytest.mark.parametrize(
    ("shape", "bins", "samples", "message"),
    [
        ((1, 50, 50, 1), 1, (0, 4096), "NNJIT_MAX_BIN_SAMPLES"),
        ((1, 4, 4, 1), 10_000, (64, 64), "NNJIT_MAX_WORK"),
        ((0, 4, 4, 1), 1, (1, 1), "must have elements"),
    ],
)
def test_roi_align_bounds_its_work(shape, bins, samples, message):
    inputs = [random(shape), np.float32([[0, 0, 4, 4]]), np.int32([0]), bins, bins, 1.0, 1.0, *samples, False]
    with pytest.raises(nnjit.Error, match=message):
        run_operation("ROI_ALIGN", inputs, [Output("float32")], "reference")


@pytest.mark.parametrize(("dtype", "expected"), [("uint8", [255, 255, 0, 5]), ("int8", [127, 127, -128, 5])])
@pytest.mark.parametrize("float_type", ["float32", "float16"])
def test_quantize_maps_nan_to_the_maximum(float_type, dtype, expected, backend):
    x = np.array([np.nan, np.inf, -np.inf, 1], float_type)
    (result,) = run_operation("QUANTIZE", [x], [Output(dtype, scale=0.5, zero_point=3)], backend)
    assert result.tolist() == expected


@pytest.mark.parametrize(("operation", "maximum"), [("RELU", np.inf), ("RELU1", 1), ("RELU6", 6)])
def test_relu_propagates_nan(operation, maximum, backend):
    (result,) = run_operation(operation, [np.float32([np.nan, np.inf])], [Output("float32")], backend)
    np.testing.assert_array_equal(result, [np.nan, maximum])


@pytest.mark.parametrize(("limit", "expected"), [(-1, [0.75, 0.25]), (0, [0.75, 0.25]), (1, [0.75])])
def test_limit_on_proposals_must_be_positive_to_apply(limit, expected, backend):
    scores, deltas = np.float32([[[[0.25, 0.75]]]]), np.zeros((1, 1, 1, 8), np.float32)
    anchors, image = np.float32([[0, 0, 4, 4], [5, 5, 9, 9]]), np.float32([[10, 10]])
    inputs = [scores, deltas, anchors, image, 1.0, 1.0, 0, limit, 0.5, 1.0, False]
    outputs = [Output("float32"), Output("float32"), Output("int32")]
    assert run_operation("GENERATE_PROPOSALS", inputs, outputs, backend)[0].tolist() == expected
