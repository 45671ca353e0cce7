"""Elementwise .tflite operators of one tensor, against LiteRT's reference kernels on every quantised input."""

import numpy as np
import pytest

import nnjit
from support import Constant, Input, Output, check_operator, random, run_nnjit, write_operator_model

ACTIVATIONS = "RELU RELU6 RELU_N1_TO_1 RELU_0_TO_1 HARD_SWISH ELU GELU LOGISTIC TANH"
FUNCTIONS = "EXP LOG SQRT RSQRT ABS NEG SIGN SQUARE FLOOR CEIL ROUND SIN COS"
EDGES = np.float32([0, -0.0, 0.5, -0.5, 1.5, 2.5, 1e-40, -20, 90, -110, 1e20, -1e20, np.inf, -np.inf, np.nan])


def make_exhaustive_input(dtype, scale, offset=0, start=None):
    """Return an input with every stored value. `offset` moves an 8-bit zero point from the middle of the range."""
    info = np.iinfo(dtype)
    zero_point = 0 if dtype == "int16" else info.min + 128 + offset
    values = np.arange(info.min if start is None else zero_point + start, info.max + 1).astype(dtype)
    return Input(values, scale=scale / 256 if dtype == "int16" else scale, zero_point=zero_point)


def make_output(dtype, scale, offset=0):
    template = make_exhaustive_input(dtype, scale, offset)
    return Output(dtype, scale=template.scale, zero_point=template.zero_point)


@pytest.mark.parametrize("kind", f"{ACTIVATIONS} {FUNCTIONS}".split())
def test_float32(kind, backend):
    # LiteRT's ReLU variants treat NaN inconsistently.
    edges = EDGES[:-1] if "RELU" in kind else EDGES
    check_operator(kind, [Input(np.append(random((200,), low=-8, high=8), edges))], Output("float32"), backend)


@pytest.mark.parametrize(
    ("kind", "dtypes"),
    [
        ("ABS", "int16 int32"),
        ("NEG", "float16 int8 int16 int32 int64"),
        ("SIGN", "float64 int32"),
        ("LOGICAL_NOT", "bool"),
        *[(kind, "float16") for kind in ("LOGISTIC", "TANH", "GELU", "FLOOR", "ROUND", "SIN", "COS")],
    ],
)
def test_other_unquantized_types(kind, dtypes, backend):
    for dtype in dtypes.split():
        check_operator(kind, [Input(random((3, 11), dtype))], Output(dtype), backend)


@pytest.mark.parametrize(
    ("kind", "dtypes", "options"),
    [
        ("RELU", "int8 uint8 int16", {}),
        ("RELU6", "int8 uint8 int16", {}),
        ("RELU_N1_TO_1", "int8 uint8", {}),
        ("RELU_0_TO_1", "int8 uint8", {}),
        ("LEAKY_RELU", "int8 uint8 int16", {"alpha": 0.2}),
        ("LEAKY_RELU", "int8 int16", {"alpha": -1.5}),
        ("HARD_SWISH", "int8 uint8", {}),
        ("ELU", "int8", {}),
        ("GELU", "int8 uint8 int16", {"approximate": False}),
        ("GELU", "int8 int16", {"approximate": True}),
        ("EXP", "int8 int16", {}),
        ("LOG", "int8 int16", {}),
        ("ABS", "int8 int16", {}),
        ("SQRT", "int8 int16", {}),
        ("RSQRT", "int8 int16", {}),
    ],
)
@pytest.mark.parametrize("scales", [(0.0731, 0.0419), (0.0043, 0.0127), (0.03125, 0.03125)])
def test_quantized(kind, dtypes, options, scales, backend):
    for dtype in dtypes.split():
        x = make_exhaustive_input(dtype, scales[0], -9, start=0 if "SQRT" in kind else None)
        check_operator(
            kind, [x], make_output(dtype, scales[1], -9 if scales[0] == scales[1] else 17), backend, **options
        )


@pytest.mark.parametrize("scale", [0.0031, 0.0625, 0.0731, 0.125, 0.9])
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
def test_quantized_sigmoids(dtype, scale, backend):
    x = make_exhaustive_input(dtype, scale, 11)
    check_operator("TANH", [x], make_output(dtype, 1 / 128), backend)
    check_operator("LOGISTIC", [x], make_output(dtype, 1 / 128 if dtype == "int16" else 1 / 256, -128), backend)


def test_int16_sigmoids_saturate_at_any_scale(backend):
    x = Input([-32768, -1, 0, 1, 32767], "int16", scale=1000.0)
    (result,) = run_nnjit(*write_operator_model("TANH", [x], Output("int16", scale=2**-15)), backend)
    assert result.tolist() == [-32767, -32767, 0, 32767, 32767]


def test_leaky_relu(backend):
    check_operator("LEAKY_RELU", [Input(EDGES)], Output("float32"), backend, alpha=0.1)


@pytest.mark.parametrize("alpha_shape", [(5,), (3, 1, 5), (2, 3, 4, 5)])
def test_prelu(alpha_shape, backend):
    check_operator("PRELU", [Input(random((2, 3, 4, 5))), Constant(random(alpha_shape))], Output("float32"), backend)


@pytest.mark.parametrize(("dtype", "alpha_type"), [("int8", "int8"), ("uint8", "uint8"), ("int16", "int8")])
def test_quantized_prelu(dtype, alpha_type, backend):
    template = make_exhaustive_input(dtype, 0.031, 5)
    x = Input(random((300, 17), dtype), scale=template.scale, zero_point=template.zero_point)
    alpha = Constant(random((17,), alpha_type), scale=0.007, zero_point=40)
    check_operator("PRELU", [x, alpha], make_output(dtype, 0.043, -20), backend)


@pytest.mark.parametrize("kind", ["SQRT", "RSQRT"])
def test_root_of_a_negative_quantized_number_is_rejected(kind, backend):
    model, values = write_operator_model(kind, [Input([5, -3], "int8", scale=0.1)], Output("int8", scale=0.1))
    with pytest.raises(nnjit.InputError, match="-3"):
        run_nnjit(model, values, backend)


def test_prelu_with_an_int16_alpha(backend):
    x, alpha = Input(np.int16([-100, -100, 100]), scale=0.5), Constant(np.int16([512, -2048, 512]), scale=2**-10)
    (result,) = run_nnjit(*write_operator_model("PRELU", [x, alpha], Output("int16", scale=0.5)), backend)
    assert result.tolist() == [-50, 200, 100]


def test_approximate_float_gelu(backend):
    check_operator("GELU", [Input(random((200,), low=-6, high=6))], Output("float32"), backend, approximate=True)


@pytest.mark.parametrize("kind", ["LOGISTIC", "TANH"])
def test_int16_sigmoids_treat_a_nearly_exact_scale_as_a_power_of_two(kind, backend):
    x = Input(np.arange(-32768, 32768, 7, np.int16), scale=2**-12 * 1.0005)
    check_operator(kind, [x], Output("int16", scale=2**-15), backend)
