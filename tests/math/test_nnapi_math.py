"""The rules of NNAPI's arithmetic that differ from .tflite's, or that AOSP's vectors are too lenient to show."""

import numpy as np
import pytest

import nnjit
from support import Constant, Input, Output, random
from support.operations import run_operation

BYTES = np.arange(256, dtype="uint8")


def run_single_output(name, inputs, output, backend):
    return run_operation(name, inputs, [output], backend)[0]


def test_integer_division_rounds_down_and_never_traps(backend):
    a, b = np.int32([7, -7, 7, -7, 5, -5, -(2**31)]), np.int32([2, 2, -2, -2, 0, 0, -1])
    assert run_single_output("DIV", [a, b, 0], Output("int32"), backend).tolist() == [3, -4, -4, 3, 0, 0, -(2**31)]


@pytest.mark.parametrize("values", [np.int32([-5, 7, 300]), np.float32([-5.5, 7.9, 1e20])])
def test_cast_to_eight_bits_saturates(values, backend):
    assert run_single_output("CAST", [values], Output("uint8", scale=4.0, zero_point=9), backend).tolist() == [
        0,
        7,
        255,
    ]


def test_quantized_mean_truncates_the_stored_values(backend):
    x = Input([[1, 2], [-1, -2]], "int8", scale=0.5, zero_point=3)
    assert run_single_output(
        "MEAN", [x, Constant([1]), 0], Output("int8", scale=0.5, zero_point=3), backend
    ).tolist() == [1, -1]


def test_maximum_rounds_after_adding_the_zero_point(backend):
    a, b = Input([-3, 3], "int8", scale=0.5), Input([-128], "int8", scale=1.0)
    assert run_single_output("MAXIMUM", [a, b], Output("int8", scale=1.0, zero_point=10), backend).tolist() == [9, 12]


def test_comparison_is_of_real_values(backend):
    a, b = Input([1, 2, 3], "int8", scale=2.0**-20), Input([1], "int8", scale=2.0**-19)
    assert run_single_output("LESS", [a, b], Output("bool"), backend).tolist() == [True, False, False]


@pytest.mark.parametrize("scale", [0.003, 0.0625, 0.11, 50.0])
@pytest.mark.parametrize(
    ("name", "function", "steps", "zero_point"),
    [("TANH", np.tanh, 128, 128), ("LOGISTIC", lambda x: (1 + np.tanh(x / 2)) / 2, 256, 0)],
)
def test_quantized_sigmoids_are_rounded_correctly(name, function, steps, zero_point, scale, backend):
    output = Output("uint8", scale=1 / steps, zero_point=zero_point)
    result = run_single_output(name, [Input(BYTES, scale=scale, zero_point=100)], output, backend)
    exact = np.clip(function((BYTES - 100.0) * scale) * steps + zero_point, 0, 255)
    assert np.abs(result - exact).max() <= 0.501


def test_rsqrt_of_nonpositive_input_is_the_maximum_value(backend):
    x = Input([0, 10, 14], "uint8", scale=1.0, zero_point=10)
    assert run_single_output("RSQRT", [x], Output("uint8", scale=0.01), backend).tolist() == [255, 255, 50]


@pytest.mark.parametrize(
    ("name", "inputs", "output", "message"),
    [
        ("ADD", [np.int32([1]), np.int32([1]), 1], Output("int32"), "must be NONE for TENSOR_INT32, not RELU"),
        ("SOFTMAX", [random((2, 3)), 0.0], Output("float32"), "beta"),
        ("SOFTMAX", [random((2, 3)), 1.0, 2], Output("float32"), "axis 2"),
        ("LOGISTIC", [Input(BYTES, scale=0.1)], Output("uint8", scale=0.1), "must have scale"),
        ("MEAN", [Input(BYTES, scale=0.1), Constant([0]), 0], Output("uint8", scale=0.2), "scale and zero point of"),
        ("SELECT", [Input([True]), random((2,)), random((2,))], Output("float32"), "must be equal"),
        ("INSTANCE_NORMALIZATION", [random((2, 3)), 1.0, 0.0, 0.1, False], Output("float32"), "rank 4"),
    ],
)
def test_invalid_operations_are_rejected(name, inputs, output, message, backend):
    with pytest.raises(nnjit.InvalidModelError, match=message):
        run_single_output(name, inputs, output, backend)


def test_float_division_keeps_the_fraction(backend):
    result = run_single_output("DIV", [np.float32([7, -1]), np.float32([2, 4]), 0], Output("float32"), backend)
    assert result.tolist() == [3.5, -0.25]


@pytest.mark.parametrize(("name", "scale", "zero_point"), [("TANH", 1 / 128, 128), ("LOGISTIC", 1 / 256, 0)])
def test_signed_sigmoids_equal_unsigned_ones(name, scale, zero_point, backend):
    results = []
    for dtype, offset in [("uint8", 0), ("int8", -128)]:
        x = Input(np.arange(256) + offset, dtype, scale=0.05, zero_point=100 + offset)
        output = Output(dtype, scale=scale, zero_point=zero_point + offset)
        results.append(run_single_output(name, [x], output, backend).astype(int) - offset)
    np.testing.assert_array_equal(*results)
