"""Quantisation parameters at the edge of their range, as calibration leaves them on tensors that were always 0."""

import numpy as np
import pytest

import nnjit
from support import Constant, Input, Output, assert_same, check_operator, random, run_nnjit, write_operator_model

UNIT_STRIDES = {"stride_h": 1, "stride_w": 1}
INTEGERS = np.array([-100, -2, -1, 0, 1, 2, 100]).reshape(1, 7, 1, 1)


def make_case(kind, dtype):
    """Return the inputs and options with which `kind` gives the sign of INTEGERS."""
    x = Input(INTEGERS.astype(dtype), scale=0.5)
    zero, one = (Constant(np.full((1, 1, 1, 1), value, dtype), scale=0.5) for value in (0, 1))
    filters = Constant(np.ones((1, 1, 1, 1), np.int8), scale=0.5)
    bias = Constant(np.zeros(1, np.int64 if dtype == "int16" else np.int32), scale=0.25)
    return {
        "ADD": ([x, zero], {}),
        "SUB": ([x, zero], {}),
        "MUL": ([x, one], {}),
        "DIV": ([x, one], {}),
        "PRELU": ([x, one], {}),
        "LEAKY_RELU": ([x], {"alpha": 0.5}),
        "QUANTIZE": ([x], {}),
        "MEAN": ([x, [3]], {"keep_dims": True}),
        "SUM": ([x, [3]], {"keep_dims": True}),
        "REDUCE_PROD": ([x, [3]], {"keep_dims": True}),
        "CONV_2D": ([x, filters, bias], UNIT_STRIDES),
        "DEPTHWISE_CONV_2D": ([x, filters, bias], UNIT_STRIDES),
        "BATCH_MATMUL": ([x, one], {}),
        "FULLY_CONNECTED": ([x, Constant(np.ones((1, 1), np.int8), scale=0.5)], {"keep_num_dims": True}),
    }[kind]


KINDS = "ADD SUB MUL DIV PRELU LEAKY_RELU QUANTIZE MEAN SUM REDUCE_PROD CONV_2D DEPTHWISE_CONV_2D BATCH_MATMUL"


@pytest.mark.parametrize("kind", [*KINDS.split(), "FULLY_CONNECTED"])
@pytest.mark.parametrize("dtype", ["int8", "int16"])
@pytest.mark.parametrize("scale", [3e-35, 3e-9])
def test_tiny_output_scale_saturates(kind, dtype, scale, backend):
    """At 3e-9 the multiplier is representable, and the left shift before it would overflow."""
    inputs, options = make_case(kind, dtype)
    zero_point, limits = 5 * (dtype == "int8"), np.iinfo(dtype)
    model = write_operator_model(kind, inputs, Output(dtype, scale=scale, zero_point=zero_point), **options)
    expected = np.select([INTEGERS < 0, INTEGERS > 0], [limits.min, limits.max], zero_point).astype(dtype)
    assert_same(run_nnjit(*model, backend), [expected])


@pytest.mark.parametrize(("kind", "signs"), [("RELU", [0, 0, 1]), ("ABS", [1, 0, 1]), ("HARD_SWISH", [-1, 0, 1])])
def test_tiny_output_scale_saturates_activations(kind, signs, backend):
    model = write_operator_model(kind, [Input(np.int8([-2, 0, 3]), scale=0.5)], Output("int8", scale=3e-35))
    assert_same(run_nnjit(*model, backend), [np.clip(np.multiply(signs, 128), -128, 127).astype(np.int8)])


def test_one_channel_saturates_and_the_others_keep_their_values(backend):
    x = Input(INTEGERS.astype(np.int8), scale=1.0)
    filters = Constant(np.ones((2, 1, 1, 1), np.int8), scale=[1e20, 1.0])
    (result,) = run_nnjit(
        *write_operator_model("CONV_2D", [x, filters], Output("int8", scale=1.0), **UNIT_STRIDES), backend
    )
    assert result.reshape(7, 2).T.tolist() == [[-128, -128, -128, 0, 127, 127, 127], INTEGERS.ravel().tolist()]


@pytest.mark.parametrize(("scale", "step"), [(2.0**-20, 2**20), (3e-35, 2**40)])
def test_requantization_to_int32_saturates(scale, step, backend):
    x = Input(np.int16([-32768, -2047, -1, 0, 1, 2047, 2048]), scale=1.0)
    expected = np.clip(x.value.astype(np.int64) * step + 3, -(2**31), 2**31 - 1).astype(np.int32)
    assert_same(
        run_nnjit(*write_operator_model("QUANTIZE", [x], Output("int32", scale=scale, zero_point=3)), backend),
        [expected],
    )


@pytest.mark.parametrize("kind", ["DEQUANTIZE", "QUANTIZE", "ADD", "MUL"])
def test_int8_zero_point_in_the_range_of_uint8(kind, backend):
    x = Input(random((64,), "int8"), scale=0.02, zero_point=128)
    output = (
        Output("float32") if kind == "DEQUANTIZE" else Output("int8", scale=0.11, zero_point=60 - 120 * (kind == "MUL"))
    )
    check_operator(kind, [x, x] if kind in ("ADD", "MUL") else [x], output, backend)


@pytest.mark.parametrize("scale", [-1.0, np.inf, np.nan])
def test_invalid_scale_matters_only_where_it_is_used(scale, backend):
    x = Input(random((2, 3), "int8"), scale=scale)
    check_operator("TRANSPOSE", [x, [1, 0]], Output("int8", scale=scale), backend)
    with pytest.raises(nnjit.InvalidModelError, match=f"DEQUANTIZE.*positive, finite scale, but has \\[{scale}\\]"):
        run_nnjit(*write_operator_model("DEQUANTIZE", [x], Output("float32")), backend)


def test_zero_point_that_cannot_be_stored_as_padding_is_rejected(backend):
    x = Input(random((2,), "int8"), scale=0.5, zero_point=128)
    with pytest.raises(nnjit.InvalidModelError, match="zero point 128 is out of range for int8"):
        run_nnjit(*write_operator_model("PAD", [x, [[1, 1]]], Output("int8", scale=0.5, zero_point=128)), backend)


def test_all_zero_constant_with_scale_0_is_dequantized(backend):
    check_operator("DEQUANTIZE", [Constant(np.zeros(4, np.int8), scale=0.0)], Output("float32"), backend)
