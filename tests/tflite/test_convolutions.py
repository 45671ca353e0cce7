import struct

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
from support import layers as schemes
from support.layers import Scheme, make_layer

COMMON = [schemes.FLOAT, schemes.UINT8, schemes.INT8, schemes.INT8_PER_CHANNEL, schemes.INT16]
COMMON += [schemes.DYNAMIC_RANGE_PER_CHANNEL]
UNIT_STRIDES = {"stride_h": 1, "stride_w": 1}


def make_window_options(padding, strides, activation="NONE", dilations=None):
    axes = "dhw"[-len(strides) :]
    options = {f"stride_{axis}": stride for axis, stride in zip(axes, strides, strict=True)}
    if dilations:
        options |= {f"dilation_{axis}_factor": dilation for axis, dilation in zip(axes, dilations, strict=True)}
    return options | {"padding": padding, "fused_activation_function": activation}


@pytest.mark.parametrize(
    "scheme",
    [*COMMON, schemes.INT4, schemes.INT16_WITH_INT32_BIAS, schemes.DYNAMIC_RANGE],
    ids=str,
)
@pytest.mark.parametrize(
    ("shape", "filters", "options"),
    [
        ((2, 9, 8, 3), (17, 3, 3, 3), make_window_options("SAME", (2, 2), "RELU6")),
        ((1, 5, 7, 19), (33, 1, 1, 19), make_window_options("VALID", (1, 1))),
        ((2, 9, 11, 5), (4, 2, 3, 5), make_window_options("SAME", (1, 3), "RELU_N1_TO_1", dilations=(3, 2))),
        ((1, 12, 9, 2), (3, 5, 1, 2), make_window_options("VALID", (4, 5), "RELU")),
    ],
)
def test_conv_2d(scheme, shape, filters, options, backend):
    *inputs, output = make_layer(scheme, shape, filters)
    output.shape = (1, 1, 1, 1)  # XNNPACK checks the rank.
    kernels = "AUTO" if scheme.is_dynamic_range else "BUILTIN_REF"
    check_operator("CONV_2D", inputs, output, backend, kernels=kernels, tolerance=1e-4, **options, **scheme.options)


@pytest.mark.parametrize("scheme", [*COMMON, Scheme("float32", "int4", "float32", True)], ids=str)
def test_conv_2d_in_groups(scheme, backend):
    *inputs, output = make_layer(scheme, (2, 5, 6, 12), (9, 3, 2, 4))
    check_operator("CONV_2D", inputs, output, backend, tolerance=1e-4, **make_window_options("SAME", (1, 2)))


@pytest.mark.parametrize("scheme", [schemes.FLOAT, schemes.UINT8, schemes.INT8_PER_CHANNEL], ids=str)
def test_conv_2d_with_weights_as_an_input(scheme, backend):
    *inputs, output = make_layer(scheme, (1, 5, 6, 7), (9, 3, 2, 7), weights_as=Input)
    check_operator("CONV_2D", inputs, output, backend, tolerance=1e-4, **make_window_options("SAME", (1, 2)))


@pytest.mark.parametrize("scheme", [*COMMON, schemes.INT4], ids=str)
@pytest.mark.parametrize(
    ("shape", "filters", "options"),
    [
        ((2, 9, 8, 19), (1, 3, 3, 19), make_window_options("SAME", (1, 1), "RELU6")),
        ((1, 10, 11, 33), (1, 5, 5, 33), make_window_options("SAME", (2, 2))),
        ((2, 9, 9, 3), (1, 2, 3, 12), make_window_options("VALID", (1, 2), "RELU", dilations=(3, 2))),
        ((1, 12, 9, 1), (1, 4, 3, 8), make_window_options("SAME", (2, 1))),
    ],
)
def test_depthwise_conv_2d(scheme, shape, filters, options, backend):
    *inputs, output = make_layer(scheme, shape, filters, axis=3)
    check_operator("DEPTHWISE_CONV_2D", inputs, output, backend, tolerance=1e-4, **options)


@pytest.mark.parametrize("scheme", [*COMMON, schemes.INT16_WITH_INT32_BIAS, schemes.DYNAMIC_RANGE], ids=str)
@pytest.mark.parametrize(
    ("shape", "window", "size", "options", "has_bias"),
    [
        ((2, 4, 5, 3), (2, 2), (8, 10), make_window_options("SAME", (2, 2), "RELU"), True),
        ((1, 4, 3, 5), (3, 7), (7, 8), make_window_options("SAME", (2, 3)), True),
        ((1, 3, 3, 2), (3, 4), (8, 6), make_window_options("VALID", (2, 1)), False),
        ((1, 3, 2, 2), (1, 2), (8, 9), make_window_options("VALID", (3, 4), "RELU6"), True),
    ],
)
def test_transpose_conv(scheme, shape, window, size, options, has_bias, backend):
    x, weights, bias, output = make_layer(scheme, shape, (5, *window, shape[3]))
    inputs = [[shape[0], *size, 5], weights, x, bias][: 3 + has_bias]
    check_operator("TRANSPOSE_CONV", inputs, output, backend, tolerance=1e-4, **options, **scheme.options)


@pytest.mark.parametrize(
    ("code", "padding", "size"),
    [(1, "SAME", (8, 15)), (1, "SAME", (7, 13)), (2, "VALID", (9, 16)), (2, "VALID", (10, 18))],
)
def test_mediapipe_transposed_convolution_is_transpose_conv(code, padding, size, backend):
    x, weights, bias, _ = make_layer(schemes.FLOAT, (1, 4, 5, 3), (2, 3, 4, 3))
    shape = (1, *size, 2)
    options = struct.pack("<3i", code, 3, 2)
    custom = write_operator_model(
        "Convolution2DTransposeBias", [x, weights, bias], Output("float32", shape), custom_options=options
    )
    builtin = write_operator_model(
        "TRANSPOSE_CONV", [list(shape), weights, x, bias], Output("float32"), **make_window_options(padding, (2, 3))
    )
    assert_same(run_nnjit(*custom, backend), run_litert(*builtin))


@pytest.mark.parametrize(
    ("shape", "window", "options"),
    [
        ((2, 5, 6, 7), (2, 3, 3), make_window_options("SAME", (2, 1, 3), "RELU")),
        ((1, 8, 6, 7), (3, 2, 1), make_window_options("VALID", (2, 2, 3), dilations=(2, 3, 1))),
    ],
)
def test_conv_3d(shape, window, options, backend):
    x, weights, bias, output = make_layer(schemes.FLOAT, (*shape, 3), (*window, 3, 5), axis=4)
    check_operator("CONV_3D", [x, weights, bias], output, backend, tolerance=1e-4, **options)


@pytest.mark.parametrize(
    ("shape", "result", "window", "options"),
    [
        ((2, 3, 6, 3), (2, 5, 6, 7), (2, 3, 3), make_window_options("SAME", (2, 1, 3), "RELU")),
        ((1, 2, 2, 3), (1, 7, 6, 7), (3, 2, 1), make_window_options("VALID", (2, 2, 3), dilations=(2, 3, 1))),
    ],
)
def test_conv_3d_transpose(shape, result, window, options, backend):
    x, weights, bias, output = make_layer(schemes.FLOAT, (*shape, 3), (*window, 5, 3), axis=3)
    check_operator("CONV_3D_TRANSPOSE", [[*result, 5], weights, x, bias], output, backend, tolerance=1e-4, **options)


@pytest.mark.parametrize(
    ("shape", "filters", "bias", "options", "message"),
    [
        ((1, 4, 4, 3), (2, 3, 3, 2), 2, UNIT_STRIDES, "incompatible with 3 input channels"),
        ((1, 4, 4, 3), (2, 3, 3, 3), 3, UNIT_STRIDES, "there are 2 output channels"),
        ((1, 4, 4, 3), (2, 3, 3, 3), 2, {"stride_h": 0, "stride_w": 1}, "must be positive"),
        ((4, 4, 3), (2, 3, 3, 3), 2, UNIT_STRIDES, "must have rank 4"),
        ((1, 2, 2, 3), (2, 5, 5, 3), 2, make_window_options("VALID", (1, 1)), "exceeds input size"),
        (
            (1, 4, 4, 3),
            (2, 3, 3, 3),
            2,
            make_window_options("SAME", (1, 1), dilations=(2**31 - 1, 9)),
            "over the limit",
        ),
    ],
)
def test_invalid_conv_2d_is_rejected(shape, filters, bias, options, message, backend):
    inputs = [Input(random(shape)), Constant(random(filters)), Constant(np.zeros(bias, np.float32))]
    with pytest.raises(nnjit.Error, match=f"CONV_2D.*{message}"):
        run_nnjit(*write_operator_model("CONV_2D", inputs, Output("float32"), **options), backend)


@pytest.mark.parametrize("shape", [[1, 9, 8, 2], [2, 8, 8, 2], [1, 8, 8, 3], [1, -8, 8, 2], [8, 8]])
def test_transpose_conv_rejects_an_incompatible_output_shape(shape, backend):
    x, weights, _, output = make_layer(schemes.FLOAT, (1, 4, 4, 3), (2, 3, 3, 3))
    with pytest.raises(nnjit.InvalidModelError, match="TRANSPOSE_CONV"):
        run_nnjit(
            *write_operator_model("TRANSPOSE_CONV", [shape, weights, x], output, **make_window_options("SAME", (2, 2))),
            backend,
        )


def test_window_slightly_larger_than_the_image_gives_an_empty_result(backend):
    *inputs, output = make_layer(schemes.FLOAT, (1, 2, 6, 3), (2, 5, 1, 3))
    (result,) = check_operator("CONV_2D", inputs, output, backend, **make_window_options("VALID", (2, 1)))
    assert result.shape == (1, 0, 6, 2)


def test_transposed_filter_with_too_many_parts_is_rejected(backend):
    x, weights, _, output = make_layer(schemes.FLOAT, (1, 1, 1, 1, 1), (9, 9, 9, 1, 1), axis=3)
    options = make_window_options("SAME", (9, 9, 9), dilations=(10, 10, 10))
    with pytest.raises(nnjit.UnsupportedError, match="dilations"):
        run_nnjit(*write_operator_model("CONV_3D_TRANSPOSE", [[1, 2, 2, 2, 1], weights, x], output, **options), backend)


@pytest.mark.parametrize(("window", "stride"), [(3, 2), (1, 2), (4, 3), (2, 5)])
def test_infinite_pixel_reaches_only_its_window_in_a_transposed_convolution(window, stride, backend):
    image = np.zeros((1, 6, 6, 16), np.float32)
    image[0, 2, 3] = np.inf
    size = 5 * stride + window
    inputs = [[1, size, size, 8], Constant(np.ones((8, window, window, 16), np.float32)), Input(image)]
    options = make_window_options("VALID", (stride, stride))
    (result,) = run_nnjit(*write_operator_model("TRANSPOSE_CONV", inputs, Output("float32"), **options), backend)
    expected = np.zeros((1, size, size, 8), np.float32)
    expected[0, 2 * stride : 2 * stride + window, 3 * stride : 3 * stride + window] = np.inf
    assert_same([result], [expected])
