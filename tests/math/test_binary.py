"""Elementwise .tflite operators of several tensors, against LiteRT's reference kernels."""

import numpy as np
import pytest

import nnjit
from support import Constant, Input, Output, check_operator, random, run_operator

SHAPES = [((3, 37), (3, 37)), ((2, 1, 3, 1, 5), (4, 1, 2, 5)), ((), (7,))]
ZERO_POINTS = {"int8": (-7, 20, 3), "uint8": (121, 148, 131), "int16": (0, 0, 0)}
EDGES = np.float32([0, -0.0, 1, -1, 2.5, -7.25, 1e-30, 3e30, np.inf, -np.inf, np.nan])


def check_quantized_operator(kind, dtype, scales, backend, shapes=((257, 1), (131,)), **options):
    inputs = [
        Input(random(shape, dtype, seed=index), scale=scales[index], zero_point=ZERO_POINTS[dtype][index])
        for index, shape in enumerate(shapes)
    ]
    output = Output(dtype, scale=scales[2], zero_point=ZERO_POINTS[dtype][2]) if len(scales) > 2 else Output("bool")
    return check_operator(kind, inputs, output, backend, **options)


@pytest.mark.parametrize(
    ("kind", "dtypes"),
    [
        ("ADD", "float16 float32 int16 int32 int64"),
        ("SUB", "float32 int32 int64"),
        ("MUL", "float16 float32 int16 int32 int64 uint32 complex64"),
        ("DIV", "float32 int32"),
        ("FLOOR_DIV", "float32 int8 int16 int32"),
        ("FLOOR_MOD", "float32 int8 int16 int32 int64"),
        ("SQUARED_DIFFERENCE", "float32 int32"),
        ("MAXIMUM", "float16 float32 int8 uint8 int16 int32 int64"),
        ("MINIMUM", "float16 float32 int8 uint8 int16 int32 int64"),
        ("BITWISE_XOR", "int8 uint8 int16 uint16 int32 uint32"),
        ("LOGICAL_AND", "bool"),
        ("LOGICAL_OR", "bool"),
    ],
)
def test_unquantized(kind, dtypes, backend):
    for index, dtype in enumerate(dtypes.split()):
        for left, right in SHAPES if index == 0 else SHAPES[:1]:
            a, b = random(left, dtype), random(right, dtype, seed=1)
            b = np.where(b == 0, np.ones_like(b), b) if "DIV" in kind or "MOD" in kind else b
            check_operator(kind, [Input(a), Input(b)], Output(dtype), backend)


@pytest.mark.parametrize("activation", ["RELU", "RELU6", "RELU_N1_TO_1"])
@pytest.mark.parametrize("kind", ["ADD", "SUB", "MUL", "DIV"])
def test_fused_activation(kind, activation, backend):
    inputs = [Input(random((50,), low=-9, high=9)), Constant(random((50,)))]
    check_operator(kind, inputs, Output("float32"), backend, fused_activation_function=activation)


@pytest.mark.parametrize("activation", ["NONE", "RELU6"])
@pytest.mark.parametrize("dtype", ZERO_POINTS)
@pytest.mark.parametrize("kind", ["ADD", "SUB", "MUL"])
def test_quantized(kind, dtype, activation, backend):
    unit = 1 / 256 if dtype == "int16" else 1
    scales = [0.0213 * unit, 0.0377 * unit, 0.0591 * unit]
    check_quantized_operator(kind, dtype, scales, backend, fused_activation_function=activation)


@pytest.mark.parametrize("exponents", [(-12, -15, -12), (-14, -12, -12), (-12, -12, -12)])
@pytest.mark.parametrize("by_shifts", [True, False])
@pytest.mark.parametrize("kind", ["ADD", "SUB"])
def test_int16_scales_that_are_powers_of_two(kind, by_shifts, exponents, backend):
    scales = [2.0**exponent for exponent in exponents]
    check_quantized_operator(kind, "int16", scales, backend, [(999,), (999,)], pot_scale_int16=by_shifts)


@pytest.mark.parametrize(("dtype", "zero_point"), [("int8", 0), ("uint8", 128)])
def test_product_of_int16_fractions(dtype, zero_point, backend):
    inputs = [Input(random((999,), "int16", seed=seed), scale=2**-15) for seed in (0, 1)]
    check_operator("MUL", inputs, Output(dtype, scale=1 / 128, zero_point=zero_point), backend)


def test_quantized_squared_difference(backend):
    check_quantized_operator("SQUARED_DIFFERENCE", "int8", [0.0213, 0.0377, 0.21], backend)


@pytest.mark.parametrize("dtype", ZERO_POINTS)
def test_quantized_division(dtype, backend):
    steps = np.arange(-100, 101)
    a, b = steps[np.abs(steps) > 8, None] * (300 if dtype == "int16" else 1), steps[steps != 0]
    zero = ZERO_POINTS[dtype][0]
    inputs = [Input(a + zero, dtype, scale=0.03, zero_point=zero), Input(b + zero, dtype, scale=0.02, zero_point=zero)]
    check_operator("DIV", inputs, Output(dtype, scale=0.09, zero_point=zero), backend)


def test_tiny_quantized_quotients_are_zero(backend):
    inputs = [Input([0, 1, -1, 0], "int8", scale=1.0), Input([5, 127, 127, -128], "int8", scale=1.0)]
    assert run_operator("DIV", inputs, Output("int8", scale=1.0), backend).tolist() == [0, 0, 0, 0]


@pytest.mark.parametrize(("kind", "invalid_value"), [("DIV", 0), ("FLOOR_DIV", 0), ("FLOOR_MOD", 0), ("POW", -1)])
def test_undefined_integer_operands_are_rejected(kind, invalid_value, backend):
    with pytest.raises(nnjit.InputError, match=kind):
        run_operator(kind, [Input([4, 5]), Input([2, invalid_value])], Output("int32"), backend)


@pytest.mark.parametrize(("kind", "expected"), [("DIV", -(2**31)), ("FLOOR_DIV", -(2**31)), ("FLOOR_MOD", 0)])
def test_quotient_that_overflows_wraps(kind, expected, backend):
    assert run_operator(kind, [Input([-(2**31)]), Input([-1])], Output("int32"), backend).tolist() == [expected]


@pytest.mark.parametrize("kind", ["FLOOR_MOD", "MAXIMUM", "MINIMUM", "POW"])
def test_special_floats(kind, backend):
    check_operator(kind, [Input(EDGES[:, None]), Input(EDGES)], Output("float32"), backend)


def test_float_modulo_is_exact_for_any_quotient(backend):
    a, b = (random((999,), seed=seed) * 2 ** random((999,), low=-120, high=120, seed=seed) for seed in (0, 1))
    check_operator("FLOOR_MOD", [Input(a), Input(b)], Output("float32"), backend, tolerance=0)


@pytest.mark.parametrize("exponent", [2.0, 3.0, 0.5, -1.5, [[1.0], [2.5]]])
def test_power(exponent, backend):
    check_operator("POW", [Input(random((2, 19))), Constant(exponent)], Output("float32"), backend)


def test_integer_power(backend):
    check_operator(
        "POW",
        [Input(np.arange(-5, 6, dtype="i4")[:, None]), Input(np.arange(13, dtype="i4"))],
        Output("int32"),
        backend,
    )


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_atan2(dtype, backend):
    check_operator("ATAN2", [Input(random((99,), dtype, seed=seed)) for seed in (0, 1)], Output(dtype), backend)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32"])
def test_right_shift(dtype, backend):
    counts = np.arange(-2, 40).astype(dtype)
    check_operator("RIGHT_SHIFT", [Input(random((9, 1), dtype)), Input(counts)], Output(dtype), backend)


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_add_n(dtype, backend):
    check_operator("ADD_N", [Input(random((3, 7), dtype, seed=seed)) for seed in range(4)], Output(dtype), backend)


@pytest.mark.parametrize("kind", ["EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"])
def test_comparison(kind, backend):
    for values in (EDGES, np.arange(-2, 3, dtype="int32"), np.int64([-(2**40), 0, 2**40, 2**40 + 1])):
        check_operator(kind, [Input(values[:, None]), Input(values)], Output("bool"), backend)
    check_quantized_operator(kind, "int8", [0.0013, 0.002], backend)
    check_quantized_operator(kind, "uint8", [0.5, 0.25], backend)
    steps = np.arange(-120, 120, dtype="int16")
    check_operator(kind, [Input(steps[:, None], scale=1e-6), Input(steps, scale=2.3e-6)], Output("bool"), backend)


def test_equality_of_other_types(backend):
    check_operator("EQUAL", [Input([[True], [False]]), Input([True, False])], Output("bool"), backend)
    words = [Input(np.array(texts, object)) for texts in ([b"a", b"", b"bc"], [b"a", b"b", b"bc"])]
    check_operator("NOT_EQUAL", words, Output("bool"), backend)


def test_large_scales_are_compared_by_real_value(backend):
    inputs = [Input([1, 2, 3], "int8", scale=4.0), Input([4, 4, 4], "int8", scale=2.0)]
    assert run_operator("LESS_EQUAL", inputs, Output("bool"), backend).tolist() == [True, True, False]


@pytest.mark.parametrize(
    ("kind", "shapes", "dtype"),
    [
        ("SELECT", [(3, 3), (3, 3), (3, 3)], "float32"),
        ("SELECT", [(3,), (3, 3), (3, 3)], "int8"),
        ("SELECT", [(), (2, 3), (2, 3)], "bool"),
        ("SELECT_V2", [(3,), (2, 1), (4, 1, 3)], "int64"),
        ("SELECT_V2", [(5, 1), (), (7,)], "float16"),
        ("SELECT_V2", [(5, 1), (3,), ()], "complex64"),
    ],
)
def test_select(kind, shapes, dtype, backend):
    inputs = [Input(random(shape, dtype if seed else "bool", seed=seed)) for seed, shape in enumerate(shapes)]
    check_operator(kind, inputs, Output(dtype), backend)


@pytest.mark.parametrize(
    ("kind", "inputs", "message"),
    [
        ("ADD", [[1.0, 2.0], [1.0, 2.0, 3.0]], "do not broadcast"),
        ("ADD", [[1.0], [1]], "the same type"),
        ("ADD_N", [[1.0, 2.0], [1.0]], "must be equal"),
        ("SELECT", [[True, False], [[1.0, 2.0]], [[1.0, 2.0]]], "must be equal"),
    ],
)
def test_incompatible_operands_are_rejected(kind, inputs, message, backend):
    with pytest.raises(nnjit.InvalidModelError, match=message):
        run_operator(kind, [Input(values) for values in inputs], Output("float32"), backend)


def test_product_of_int16_fractions_with_an_activation(backend):
    inputs = [Input(random((99,), "int16", seed=seed), scale=2**-15) for seed in (0, 1)]
    check_operator("MUL", inputs, Output("int8", scale=1 / 128), backend, fused_activation_function="RELU")
