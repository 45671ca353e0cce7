"""Dynamic-range operators are at least as close to the float result as LiteRT's default kernels."""

import numpy as np
import pytest

from support import Constant, Input, Output, Variable, assert_same, random, run_litert, run_nnjit, write_operator_model

UNIT_STRIDES = {"stride_h": 1, "stride_w": 1}
TANH = {"fused_activation_function": "TANH"}


class Weights:
    """Creates the same weights in quantised or in float form."""

    def __init__(self, is_quantized):
        self.is_quantized, self.seed = is_quantized, 0

    def __call__(self, *shape, axis=None, dtype="int8", block_size=0, zero_point=0):
        self.seed += 1
        limit = {"int8": 100, "int4": 7}[dtype]
        integers = random(shape, "int8", -limit, limit, self.seed)
        if block_size:
            scales = random((shape[0], shape[1] // block_size), "float16", 0.01, 0.02)
            broadcast_scales = np.repeat(scales, block_size, 1).astype(np.float32)
        else:
            scales = random((1 if axis is None else shape[axis],), low=0.1 / limit, high=0.2 / limit)
            broadcast_scales = scales.reshape(-1, *[1] * (len(shape) - 1 - (axis or 0)))
        if not self.is_quantized:
            return Constant((integers.astype(np.float32) - zero_point) * broadcast_scales)
        return Constant(integers, dtype, scale=scales, zero_point=zero_point, axis=axis or 0, block_size=block_size)


def make_activations(*shape):
    """Return one-sided values whose magnitude differs from row to row, as after a ReLU."""
    return Input(np.maximum(random(shape), 0) * np.exp(random((*shape[:-1], 1), high=0.5)))


def make_bias(size):
    return np.zeros(size, np.float32)


def make_rnn_inputs(w, *shape):
    return [make_activations(*shape), w(24, 64), w(24, 24), make_bias(24), Variable("float32", (8, 24))]


def make_lstm_inputs(w, *shape):
    matrices = [w(24, columns) for columns in (64, 24) for _ in range(4)]
    states = [Variable("float32", (8, 24)) for _ in range(2)]
    return [make_activations(*shape), *matrices, *[None] * 3, *[make_bias(24)] * 4, None, None, *states]


def make_conv(*filter_shape, axis=0, **options):
    return "CONV_2D", lambda w: [make_activations(2, 9, 9, 16), w(*filter_shape, axis=axis), make_bias(8)], options


CASES = {
    "fully connected": ("FULLY_CONNECTED", lambda w: [make_activations(16, 64), w(24, 64, axis=0)], {}),
    "fully connected, one scale": ("FULLY_CONNECTED", lambda w: [make_activations(2, 8, 64), w(24, 64)], {}),
    "int4": ("FULLY_CONNECTED", lambda w: [make_activations(16, 64), w(24, 64, axis=0, dtype="int4")], {}),
    "blockwise": ("FULLY_CONNECTED", lambda w: [make_activations(64, 64), w(64, 64, dtype="int4", block_size=32)], {}),
    "batch matmul": ("BATCH_MATMUL", lambda w: [make_activations(2, 16, 64), w(64, 24, axis=1)], {}),
    "conv": make_conv(8, 3, 3, 16, **UNIT_STRIDES),
    "conv, one scale": make_conv(8, 3, 3, 16, axis=None, **UNIT_STRIDES),
    "conv, groups": make_conv(8, 1, 1, 4, **UNIT_STRIDES),
    "pointwise conv": make_conv(8, 1, 1, 16, **UNIT_STRIDES),
    "strided pointwise conv": make_conv(8, 1, 1, 16, stride_h=2, stride_w=2),
    "depthwise conv": (
        "DEPTHWISE_CONV_2D",
        lambda w: [make_activations(2, 9, 9, 16), w(1, 3, 3, 16, axis=3), make_bias(16)],
        UNIT_STRIDES,
    ),
    "transpose conv": (
        "TRANSPOSE_CONV",
        lambda w: [[2, 10, 10, 8], w(8, 3, 3, 16, axis=0), make_activations(2, 5, 5, 16)],
        {"stride_h": 2, "stride_w": 2},
    ),
    "rnn": ("RNN", lambda w: make_rnn_inputs(w, 8, 64), TANH),
    "sequence rnn": ("UNIDIRECTIONAL_SEQUENCE_RNN", lambda w: make_rnn_inputs(w, 8, 5, 64), TANH),
    "lstm": ("LSTM", lambda w: make_lstm_inputs(w, 8, 64), TANH),
    "sequence lstm": ("UNIDIRECTIONAL_SEQUENCE_LSTM", lambda w: make_lstm_inputs(w, 8, 5, 64), TANH),
    "svdf": (
        "SVDF",
        lambda w: [make_activations(8, 64), w(24, 64), w(24, 3), None, Variable("float32", (8, 72))],
        {"rank": 1},
    ),
}


def make_model(kind, make_inputs, options, is_quantized):
    """Return the model with its output shape filled in, which XNNPACK needs, and its inputs."""
    (result,) = run_litert(*write_operator_model(kind, make_inputs(Weights(False)), Output("float32"), **options))
    return write_operator_model(kind, make_inputs(Weights(is_quantized)), Output("float32", result.shape), **options)


@pytest.mark.parametrize("name", CASES)
def test_error_does_not_exceed_that_of_the_default_kernels(name, backend):
    """Each model asks for symmetric inputs, which is the schema's default."""
    (expected,) = run_litert(*make_model(*CASES[name], is_quantized=False))
    model = make_model(*CASES[name], is_quantized=True)
    error = np.linalg.norm(run_nnjit(*model, backend)[0] - expected)
    assert error <= 1.02 * np.linalg.norm(run_litert(*model, "AUTO")[0] - expected)


@pytest.mark.parametrize("axis", [None, 0])
def test_weight_zero_point_is_subtracted(axis, backend):
    """LiteRT rejects these models."""
    x, (quantized, real) = (
        make_activations(16, 64),
        [Weights(flag)(24, 64, axis=axis, zero_point=20) for flag in (1, 0)],
    )
    result = run_nnjit(*write_operator_model("FULLY_CONNECTED", [x, quantized], Output("float32")), backend)
    assert_same(result, [x.value @ real.value.T], tolerance=0.02)


def test_inputs_round_to_nearest_even(backend):
    x, identity = Input([[0, 255, 0.5, 1.5, 2.5, 2.51]]), Constant(np.eye(6, dtype=np.int8), scale=1.0)
    (result,) = run_nnjit(*write_operator_model("FULLY_CONNECTED", [x, identity], Output("float32")), backend)
    assert result.tolist() == [[0, 255, 0, 2, 2, 3]]


def test_rows_without_a_usable_range(backend):
    x, ones = Input([[0, 0], [1e-40, -1e-40], [np.nan, 1], [-3, -3], [3, 3]]), Constant(np.int8([[1, 1]]), scale=1.0)
    result = run_nnjit(*write_operator_model("FULLY_CONNECTED", [x, ones], Output("float32")), backend)
    assert_same(result, [np.float32([[0], [0], [np.nan], [-6], [6]])])
