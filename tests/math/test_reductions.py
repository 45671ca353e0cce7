"""Reductions, softmax and normalisation in .tflite models."""

import numpy as np
import pytest

import nnjit
from support import Constant, Input, Output, check_operator, random, run_operator

SHAPE = (2, 7, 5, 19)
AXES = [[1, 2], [-1], [0, 3, -1], [0, 1, 2, 3], []]
ZERO_POINTS = {"int8": -9, "uint8": 120, "int16": 0}


def make_axes(axes):
    return np.array(axes, "int32")


def make_quantized_input(shape, dtype, scale, low=None, high=None):
    return Input(random(shape, dtype, low, high), scale=scale, zero_point=ZERO_POINTS[dtype])


@pytest.mark.parametrize("axes", AXES)
@pytest.mark.parametrize("kind", ["MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN"])
def test_unquantized(kind, axes, backend):
    for dtype in ("float32", "int32", "int64"):
        inputs = [Input(random(SHAPE, dtype)), make_axes(axes)]
        check_operator(kind, inputs, Output(dtype), backend, keep_dims=dtype == "int32", tolerance=1e-4)


@pytest.mark.parametrize("axes", [[0], [1, 2]])
def test_products_and_logic(axes, backend):
    for kind, values in [
        ("REDUCE_PROD", random((2, 3, 4))),
        ("REDUCE_PROD", random((2, 3, 4), "int32")),
        ("REDUCE_PROD", random((2, 3, 4)) < 1.5),
        ("SUM", random((2, 3, 4)) > 1.5),
        ("SUM", random((2, 3, 4), "int8", -9, 9).astype("float16")),
        ("REDUCE_ANY", random((2, 3, 4)) > 1.5),
        ("REDUCE_ALL", random((2, 3, 4)) < 1.5),
    ]:
        check_operator(kind, [Input(values), axes], Output(values.dtype), backend)


@pytest.mark.parametrize("axes", AXES)
@pytest.mark.parametrize("dtype", ZERO_POINTS)
def test_quantized_mean(dtype, axes, backend):
    for scale in (0.031, 0.0057):
        output = Output(dtype, scale=scale, zero_point=ZERO_POINTS[dtype])
        check_operator(
            "MEAN", [make_quantized_input(SHAPE, dtype, 0.031), make_axes(axes)], output, backend, keep_dims=True
        )


@pytest.mark.parametrize("dtype", ZERO_POINTS)
def test_quantized_sum_product_and_maximum(dtype, backend):
    x, zero_point = make_quantized_input((40, 3, 2), dtype, 0.031), ZERO_POINTS[dtype]
    check_operator("REDUCE_MAX", [x, [1]], Output(dtype, scale=0.031, zero_point=zero_point), backend)
    check_operator("SUM", [x, [1]], Output(dtype, scale=0.07, zero_point=zero_point), backend)
    if dtype != "uint8":
        x = make_quantized_input((40, 3, 2), dtype, 1 / np.iinfo(dtype).max)
        for axes in ([1], [1, 2]):
            check_operator("REDUCE_PROD", [x, axes], Output(dtype, scale=x.scale / 4, zero_point=zero_point), backend)


def test_mean_whose_sum_overflows_int32(backend):
    x = Input(np.full((1, 100_000), 30_000, "int16"), scale=0.5)
    assert run_operator("MEAN", [x, [1]], Output("int16", scale=1.0), backend).tolist() == [15_000]


def test_empty_reductions(backend):
    x = Input(np.zeros((0, 2), "float32"))
    assert np.isnan(run_operator("MEAN", [x, [0]], Output("float32"), backend)).tolist() == [True, True]
    assert run_operator("SUM", [x, [0]], Output("float32"), backend).tolist() == [0, 0]
    assert run_operator("SOFTMAX", [x], Output("float32"), backend, beta=1.0).shape == (0, 2)
    with pytest.raises(nnjit.InvalidModelError, match="no elements"):
        run_operator("ARG_MAX", [x, [0]], Output("int32"), backend)


def test_axis_out_of_range(backend):
    with pytest.raises(nnjit.InvalidModelError, match="axis 2"):
        run_operator("MEAN", [Input(random((2, 3))), [2]], Output("float32"), backend)


@pytest.mark.parametrize("dtype", ["float32", "int8", "uint8", "int32", "bool"])
@pytest.mark.parametrize("kind", ["ARG_MAX", "ARG_MIN"])
def test_arg_max_and_arg_min(kind, dtype, backend):
    values = random((3, 6, 37), "int8", 0, 5).astype(dtype)
    for axis, index_type in ((1, "int32"), (-1, "int64")):
        check_operator(kind, [Input(values), [axis]], Output(index_type), backend, output_type=index_type)


@pytest.mark.parametrize("kind", ["ARG_MAX", "ARG_MIN"])
def test_arg_max_and_arg_min_ignore_nan(kind, backend):
    values = np.float32([[np.nan, 1, 2], [np.nan] * 3, [np.nan, -np.inf, np.nan], [3, np.nan, np.inf]])
    check_operator(kind, [Input(values), [1]], Output("int32"), backend, output_type="int32")


@pytest.mark.parametrize("exclusive", [False, True])
@pytest.mark.parametrize("reverse", [False, True])
def test_cumsum(exclusive, reverse, backend):
    for dtype, axis in (("float32", -1), ("int32", 0), ("int64", 1), ("float32", 2)):
        inputs = [Input(random((3, 5, 1, 19), dtype)), np.int32(axis)]
        check_operator("CUMSUM", inputs, Output(dtype), backend, exclusive=exclusive, reverse=reverse)


@pytest.mark.parametrize("shape", [(1,), (5, 3), (2, 3, 101)])
def test_float_rows(shape, backend):
    x = Input(random(shape, low=-30, high=30))
    check_operator("SOFTMAX", [x], Output("float32"), backend, beta=0.7)
    check_operator("SOFTMAX", [Input(random(shape, "float16"))], Output("float16"), backend, beta=1.0)
    check_operator("LOG_SOFTMAX", [x], Output("float32"), backend)
    check_operator("L2_NORMALIZATION", [x], Output("float32"), backend)


@pytest.mark.parametrize("scale", [0.002, 0.0713, 0.6, 40.0])
@pytest.mark.parametrize("depth", [2, 301])
def test_quantized_softmax(depth, scale, backend):
    for source, target in (("int8", "int8"), ("uint8", "uint8"), ("int8", "int16"), ("uint8", "int16")):
        output = Output(target, scale=1 / 2 ** np.iinfo(target).bits, zero_point=np.iinfo(target).min)
        check_operator("SOFTMAX", [make_quantized_input((200, depth), source, scale)], output, backend, beta=0.9)
    x = make_quantized_input((200, depth), "int16", scale / 256)
    check_operator("SOFTMAX", [x], Output("int16", scale=2**-15), backend, beta=0.9)


@pytest.mark.parametrize("depth", [600, 5000, 70_000])
def test_softmax_of_long_flat_rows(depth, backend):
    x = Input(np.zeros((1, depth), "int8"), scale=0.1)
    assert set(run_operator("SOFTMAX", [x], Output("int8", scale=2**-8, zero_point=-128), backend, beta=1.0).flat) == {
        -128
    }
    wide = run_operator("SOFTMAX", [x], Output("int16", scale=2**-16, zero_point=-32768), backend, beta=1.0)
    assert set(wide.flat) == {round(2**16 / depth) - 32768}
    logarithms = run_operator("LOG_SOFTMAX", [x], Output("int8", scale=1 / 16, zero_point=127), backend)
    assert set(logarithms.flat) == {127 - round(16 * np.log(depth))}
    x = Input(np.zeros((1, depth), "int16"), scale=0.001)
    assert set(run_operator("SOFTMAX", [x], Output("int16", scale=2**-15), backend, beta=1.0).flat) == {
        round(2**15 / depth)
    }


@pytest.mark.parametrize("depth", [1, 3, 301])
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_quantized_log_softmax_and_l2_normalization(dtype, depth, backend):
    info = np.iinfo(dtype)
    for scale in (0.004, 0.0713, 0.126, 3.0):
        x = make_quantized_input((200, depth), dtype, scale)
        check_operator("LOG_SOFTMAX", [x], Output(dtype, scale=1 / 16, zero_point=info.max), backend)
    check_operator("L2_NORMALIZATION", [x], Output(dtype, scale=1 / 128, zero_point=info.min + 128), backend)


def test_l2_normalization_whose_sum_overflows_int32(backend):
    x = Input(np.full((40_000,), 255, "uint8"), scale=1.0)
    assert set(run_operator("L2_NORMALIZATION", [x], Output("uint8", scale=1 / 128, zero_point=128), backend).flat) == {
        129
    }


def test_fixed_output_range_is_checked(backend):
    with pytest.raises(nnjit.InvalidModelError, match="must have scale"):
        run_operator("SOFTMAX", [make_quantized_input((4,), "int8", 0.1)], Output("int8", scale=0.1), backend, beta=1.0)


@pytest.mark.parametrize("function", ["ADD", "MUL"])
def test_reduce_window_adds_and_multiplies_bool(function, backend):
    inputs = [Input([True, True, False, False]), Constant(function == "MUL"), *np.int64([[2], [1], [1]])]
    check_operator("REDUCE_WINDOW", inputs, Output("bool"), backend, reduce_function=function)


@pytest.mark.parametrize("kind", ["SOFTMAX", "LOG_SOFTMAX"])
def test_large_logits_do_not_overflow(kind, backend):
    options = {"beta": 1.0} if kind == "SOFTMAX" else {}
    check_operator(
        kind, [Input(random((3, 9)) + np.float32([[500], [-500], [0]]))], Output("float32"), backend, **options
    )


@pytest.mark.parametrize("scale", [0.05, 2.0])
def test_int16_softmax_with_a_large_scale(scale, backend):
    x = Input(np.int16([[-32768, 32767, 32766, 0]]), scale=scale)
    expected = np.exp((x.value - 32767.0) * scale)
    result = run_operator("SOFTMAX", [x], Output("int16", scale=2**-15), backend, beta=1.0)
    np.testing.assert_allclose(result, expected / expected.sum() * 2**15, atol=3)


def test_l2_normalization_of_a_long_row_with_a_small_norm(backend):
    x = Input(np.pad(np.uint8([30, 40]), (0, 40_000)), scale=1.0)
    result = run_operator("L2_NORMALIZATION", [x], Output("uint8", scale=1 / 128, zero_point=128), backend)
    assert result[:3].tolist() == [205, 230, 128]
