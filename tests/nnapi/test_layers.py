import numpy as np
import pytest

import nnjit
from support import Constant, Input, Output, assert_same, random, run_litert, write_operator_model
from support import layers as schemes
from support.layers import make_layer
from support.operations import run_operation

SAME, VALID = 1, 2


def run_layer(operation, tensors, scalars, output, backend):
    return run_operation(operation, [*tensors, *scalars], [output], backend)


@pytest.mark.parametrize("scheme", [schemes.FLOAT, schemes.UINT8], ids=str)
def test_grouped_convolution_in_nchw_equals_litert_in_nhwc(scheme, backend):
    x, weights, bias, output = make_layer(scheme, (2, 7, 6, 6), (4, 3, 2, 3))
    (expected,) = run_litert(*write_operator_model("CONV_2D", [x, weights, bias], output, stride_h=2, stride_w=1))
    nchw_input = Input(x.value.transpose(0, 3, 1, 2), scale=x.scale, zero_point=x.zero_point)
    results = run_layer("GROUPED_CONV_2D", [nchw_input, weights, bias], [SAME, 1, 2, 2, 0, True], output, backend)
    assert_same(results, [expected.transpose(0, 3, 1, 2)])


def test_fully_connected_rounds_twice_like_a_convolution(backend):
    x, weights, bias, output = make_layer(schemes.UINT8, (500, 1, 1, 3), (40, 1, 1, 3))
    (expected,) = run_litert(*write_operator_model("CONV_2D", [x, weights, bias], output, stride_h=1, stride_w=1))
    matrix = Constant(weights.value[:, 0, 0], scale=weights.scale, zero_point=weights.zero_point)
    assert_same(run_layer("FULLY_CONNECTED", [x, matrix, bias], [0], output, backend), [expected[:, 0, 0]])


@pytest.mark.parametrize(("left", "right", "top", "bottom"), [(0, 0, 0, 0), (5, 0, 1, 4), (0, -3, 6, -1)])
def test_explicit_padding_crops_a_transposed_convolution(left, right, top, bottom, backend):
    x, weights, bias, output = make_layer(schemes.FLOAT, (1, 4, 3, 2), (3, 3, 4, 2))
    uncropped = np.zeros((1, 9 + 3, 10 + 3, 3), np.float32) + bias.value
    for row, column in np.ndindex(4, 3):
        patch = np.einsum("ohwi,i->hwo", weights.value, x.value[0, row, column])
        uncropped[0, 2 * row : 2 * row + 3, 3 * column : 3 * column + 4] += patch
    results = run_layer(
        "TRANSPOSE_CONV_2D", [x, weights, bias], [left, right, top, bottom, 3, 2, 0, False], output, backend
    )
    assert_same(results, [uncropped[:, top : 9 - bottom, left : 10 - right]])


def test_batch_matmul_of_int32(backend):
    left, right = Input(random((2, 3, 5), "int32")), Constant(random((1, 4, 5), "int32"))
    results = run_layer("BATCH_MATMUL", [left, right], [False, True], Output("int32"), backend)
    assert_same(results, [left.value @ right.value.mT])


@pytest.mark.parametrize(
    ("operation", "scalars", "message"),
    [
        ("MAX_POOL_2D", [3, 1, 1, 2, 2, 0], "padding_scheme"),
        ("MAX_POOL_2D", [VALID, 0, 1, 2, 2, 0], "must be positive"),
        ("AVERAGE_POOL_2D", [2, 0, 0, 0, 1, 1, 2, 2, 0], "less than the window"),
        ("AVERAGE_POOL_2D", [0, 0, -1, 0, 1, 1, 2, 2, 0], "0 or more"),
        ("RESIZE_BILINEAR", [float("nan"), 2.0], "cannot scale"),
        ("RESIZE_BILINEAR", [0.1, 2.0], "cannot resize"),
        ("RESIZE_NEAREST_NEIGHBOR", [2, 2, False, True, True], "cannot both be set"),
        ("LOCAL_RESPONSE_NORMALIZATION", [-1, 1.0, 1.0, 1.0], "radius"),
    ],
)
def test_invalid_options_are_rejected(operation, scalars, message, backend):
    with pytest.raises(nnjit.InvalidModelError, match=f"{operation}.*{message}"):
        run_layer(operation, [Input(random((1, 4, 4, 2)))], scalars, Output("float32"), backend)


def test_bias_on_another_scale_is_rejected(backend):
    x, weights, bias, output = make_layer(schemes.UINT8, (1, 3, 3, 2), (2, 1, 1, 2))
    bias.scale = 2 * bias.scale
    with pytest.raises(nnjit.InvalidModelError, match="bias scale must equal"):
        run_layer("CONV_2D", [x, weights, bias], [VALID, 1, 1, 0], output, backend)
