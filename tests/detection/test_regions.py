"""ROI_ALIGN, ROI_POOLING and HEATMAP_MAX_KEYPOINT, compared with their definitions."""

import numpy as np
import pytest

import nnjit
from support import Input, Output, assert_same, random
from support.operations import run_operation

BOXES = np.float32([[0, 0, 16, 18], [1.5, 3, 9.25, 7], [4, 4, 4, 4], [15, 17, 16, 18]])
BATCHES = np.int32([1, 0, 1, 0])


def run_roi_align(
    x, boxes=BOXES, batches=BATCHES, bins=(3, 2), strides=(2.0, 2.0), samples=(0, 0), *, output=None, backend
):
    inputs = [x, boxes, batches, *bins, *strides, *samples, False]
    return run_operation("ROI_ALIGN", inputs, [output or Output("float32")], backend)[0]


def make_interpolation_matrix(start, end, bins, samples, size):
    """Return the [bin, pixel] mean weight of each pixel, along one axis."""
    step = max(end - start, 1) / bins
    samples = samples or int(np.ceil(step))
    points = np.minimum(start + (np.arange(bins * samples) + 0.5) * step / samples, size - 1)
    weights = np.maximum(1 - abs(points[:, None] - np.arange(size)), 0)
    return weights.reshape(bins, samples, size).mean(1)


def compute_expected_alignment(x, samples):
    results = []
    for (left, top, right, bottom), batch in zip(BOXES / 2, BATCHES, strict=True):
        rows = make_interpolation_matrix(top, bottom, 3, samples[0], x.shape[1])
        columns = make_interpolation_matrix(left, right, 2, samples[1], x.shape[2])
        results.append(np.einsum("iy,jx,yxc->ijc", rows, columns, x[batch]))
    return np.float32(results)


@pytest.mark.parametrize(("channels", "samples"), [(1, (0, 0)), (19, (2, 0)), (128, (1, 3)), (261, (0, 0))])
def test_align(channels, samples, backend):
    x = random((2, 9, 8, channels))
    assert_same([run_roi_align(x, samples=samples, backend=backend)], [compute_expected_alignment(x, samples)])


@pytest.mark.parametrize(("dtype", "zero_point"), [("uint8", 120), ("int8", -3)])
def test_quantized_align_is_accurate_and_backend_independent(dtype, zero_point, backend):
    x = Input(random((2, 9, 8, 37), dtype), scale=0.5, zero_point=zero_point)
    boxes, output = Input(np.uint16(BOXES * 8), scale=0.125), Output(dtype, scale=0.75, zero_point=zero_point)
    result = run_roi_align(x, boxes, output=output, backend=backend)
    expected = compute_expected_alignment(np.float32(x.value) - zero_point, (0, 0)) / 1.5 + zero_point
    np.testing.assert_allclose(result, expected, atol=1.25)
    np.testing.assert_array_equal(result, run_roi_align(x, boxes, output=output, backend="reference"))


@pytest.mark.parametrize("corner", [-1, 3, 17, 1e30, np.inf, np.nan])
def test_region_must_be_inside_the_feature_map(corner, backend):
    x, boxes = random((1, 9, 8, 1)), np.float32([[4, 0, corner, 2]])
    with pytest.raises(nnjit.InputError, match="inverted or outside"):
        run_roi_align(x, boxes, BATCHES[1:2], backend=backend)
    with pytest.raises(nnjit.InputError, match="inverted or outside"):
        run_operation("ROI_POOLING", [x, boxes, BATCHES[1:2], 2, 2, 2.0, 2.0, False], [Output("float32")], backend)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batches": np.int32([0, 2, 0, 0])}, "batch index 2 is out of range"),
        ({"batches": np.int32([0, -(2**31), 0, 0])}, "batch index -2147483648"),
        ({"batches": np.int32([0])}, r"must have shape \[4\]"),
        ({"bins": (0, 2)}, "must be positive"),
        ({"bins": (2**31 - 1, 1)}, "NNJIT_MAX_TENSOR_BYTES"),
        ({"strides": (0.0, 1.0)}, "must be positive"),
        ({"samples": (-1, 0)}, "must not be negative"),
        ({"samples": (2**31 - 1, 2**31 - 1)}, "NNJIT_MAX_BIN_SAMPLES"),
    ],
)
def test_invalid_align(arguments, message, backend):
    with pytest.raises(nnjit.Error, match=message):
        run_roi_align(random((2, 9, 8, 1)), **arguments, backend=backend)


def test_pooling_returns_the_maximum_and_zero_out_of_bounds(backend):
    x = random((1, 4, 6, 70), low=-2, high=-1)
    inputs = [x, np.float32([[0, 0, 5, 3], [5, 0, 6, 1]]), np.int32([0, 0]), 2, 2, 1.0, 1.0, False]
    (result,) = run_operation("ROI_POOLING", inputs, [Output("float32")], backend)
    np.testing.assert_array_equal(result[0], x.reshape(2, 2, 2, 3, 70).max((1, 3)))
    np.testing.assert_array_equal(result[1], np.stack([x[0, :2, 5], np.zeros((2, 70))], 1))


def run_heatmap_max_keypoint(heatmaps, backend):
    inputs = [np.float32(heatmaps), np.float32([[10, 20, 20, 40]]), False]
    return run_operation("HEATMAP_MAX_KEYPOINT", inputs, [Output("float32"), Output("float32")], backend)


def test_keypoint_of_a_quadratic_has_subpixel_accuracy(backend):
    y, x = np.indices((5, 5)) - np.reshape([1.25, 2.75], (2, 1, 1))
    heatmaps = np.stack([7 - x * x - 2 * y * y + x * y / 2, np.full((5, 5), 3)], -1)[None]
    assert_same(
        run_heatmap_max_keypoint(heatmaps, backend), [np.float32([[7, 3]]), np.float32([[[16.5, 27], [11, 22]]])]
    )


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (1, 3, 4, 1)])
def test_heat_map_must_be_square(shape, backend):
    with pytest.raises(nnjit.InvalidModelError, match="square and at least 2x2"):
        run_heatmap_max_keypoint(np.zeros(shape), backend)


def test_sum_that_could_overflow_is_rejected(backend):
    x, boxes = (
        Input(np.full((1, 200, 200, 1), 255, np.uint8), scale=1.0),
        Input(np.uint16([[0, 0, 3200, 3200]]), scale=0.125),
    )
    with pytest.raises(nnjit.InputError, match="40000 samples in a bin would overflow"):
        run_roi_align(x, boxes, BATCHES[1:2], (1, 1), output=Output("uint8", scale=1.0), backend=backend)


def test_pooling_rounds_the_region_to_whole_pixels(backend):
    x = np.arange(8, dtype=np.float32).reshape(1, 1, 8, 1)
    inputs = [x, np.float32([[0, 0, 2.4, 0], [0, 0, 2.6, 0]]), np.int32([0, 0]), 1, 1, 1.0, 1.0, False]
    assert run_operation("ROI_POOLING", inputs, [Output("float32")], backend)[0].ravel().tolist() == [2, 3]
