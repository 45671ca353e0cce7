import numpy as np
import pytest

import nnjit
from support import (
    Input,
    assert_same,
    check_operator,
    make_output_like,
    random,
    run_nnjit,
    write_operator_model,
)
from support.layers import make_activations

TYPES = ["float32", "int8", "uint8", "int16"]
SAMPLINGS = [{}, {"align_corners": True}, {"half_pixel_centers": True}]


def make_pool_options(window, strides, padding, activation="NONE"):
    sizes = dict(zip(["filter_height", "filter_width", "stride_h", "stride_w"], window + strides, strict=True))
    return sizes | {"padding": padding, "fused_activation_function": activation}


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [(kind, dtype) for kind in ("AVERAGE_POOL_2D", "MAX_POOL_2D") for dtype in TYPES] + [("L2_POOL_2D", "float32")],
)
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 9, 8, 19), make_pool_options((2, 2), (2, 2), "VALID")),
        ((1, 7, 10, 3), make_pool_options((3, 4), (2, 1), "SAME", "RELU_N1_TO_1")),
        ((2, 20, 18, 5), make_pool_options((20, 18), (1, 1), "VALID", "RELU")),
        ((1, 4, 5, 2), make_pool_options((30_000, 7), (1, 2), "SAME")),
    ],
)
def test_pool_2d(kind, dtype, shape, options, backend):
    x = make_activations(dtype, shape)
    check_operator(kind, [x], make_output_like(x), backend, **options)


def test_average_whose_sum_overflows_int32(backend):
    x = Input(np.full((1, 300, 300, 1), 32_767, np.int16), scale=1.0)
    model = write_operator_model(
        "AVERAGE_POOL_2D", [x], make_output_like(x), **make_pool_options((300, 300), (1, 1), "VALID")
    )
    assert run_nnjit(*model, backend)[0].item() == 32_767


@pytest.mark.parametrize(("kind", "combine"), [("AveragePool3D", np.mean), ("MaxPool3D", np.max)])
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_pool_3d(kind, combine, dtype, backend):
    x = make_activations(dtype, (2, 5, 4, 3, 3))
    options = {"ksize": [1, 3, 2, 2, 1], "strides": [1, 2, 2, 1, 1], "padding": "SAME", "data_format": "NDHWC"}
    expected = np.empty((2, 3, 2, 3, 3))
    for plane, row, column in np.ndindex(3, 2, 3):
        window = x.value[:, max(0, 2 * plane - 1) : 2 * plane + 2, 2 * row : 2 * row + 2, column : column + 2]
        expected[:, plane, row, column] = combine(window, axis=(1, 2, 3))
    if dtype == "int8":
        expected = np.trunc(expected + np.copysign(0.5, expected))
    assert_same(
        run_nnjit(*write_operator_model(kind, [x], make_output_like(x), **options), backend), [expected.astype(dtype)]
    )


@pytest.mark.parametrize("radius", [0, 2, 1000])
def test_local_response_normalization(radius, backend):
    x = Input(random((2, 3, 2, 11)))
    options = {"radius": radius, "bias": 1.5, "alpha": 0.3, "beta": 0.75}
    kernels = "BUILTIN_WITHOUT_DEFAULT_DELEGATES"  # the reference kernel leaves out the window's last element
    check_operator("LOCAL_RESPONSE_NORMALIZATION", [x], make_output_like(x), backend, kernels=kernels, **options)


@pytest.mark.parametrize("kind", ["RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"])
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("sampling", SAMPLINGS, ids=str)
@pytest.mark.parametrize(
    ("shape", "size"), [((2, 5, 7, 3), [10, 23]), ((1, 14, 9, 17), [6, 9]), ((1, 1, 6, 2), [4, 1])]
)
def test_resize(kind, dtype, sampling, shape, size, backend):
    x = make_activations(dtype, shape)
    check_operator(kind, [x, size], make_output_like(x), backend, **sampling)


def test_resize_to_a_size_given_at_run_time(backend):
    x = Input(random((1, 3, 4, 2)))
    check_operator("RESIZE_BILINEAR", [x, Input([5, 9])], make_output_like(x), backend)


@pytest.mark.parametrize("kind", ["RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"])
@pytest.mark.parametrize("size", [[4, -1], [4], [2**31 - 1, 2**31 - 1], [1, 2**27]])
def test_invalid_size_is_rejected(kind, size, backend):
    x = Input(random((1, 3, 4, 1)))
    with pytest.raises(nnjit.Error, match=kind):
        run_nnjit(*write_operator_model(kind, [x, size], make_output_like(x)), backend)


def test_resize_nearest_neighbor_to_an_empty_image(backend):
    x = Input(random((1, 3, 4, 1)))
    (result,) = run_nnjit(*write_operator_model("RESIZE_NEAREST_NEIGHBOR", [x, [0, 4]], make_output_like(x)), backend)
    assert result.shape == (1, 0, 4, 1)


def test_average_whose_sum_exceeds_float32_precision(backend):
    """The mean is just below 30000.5, and a float32 sum rounds it up to that tie."""
    x = Input(np.where(np.arange(10_000) < 4999, 30_001, 30_000).reshape(1, 100, 100, 1), "int16", scale=1.0)
    options = make_pool_options((100, 100), (1, 1), "VALID")
    assert check_operator("AVERAGE_POOL_2D", [x], make_output_like(x), backend, **options)[0].item() == 30_000
