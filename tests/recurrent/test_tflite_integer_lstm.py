"""The integer LSTMs of .tflite models, against LiteRT's reference kernels, bit for bit."""

import platform

import numpy as np
import pytest
from recurrent_models import FEATURES, LstmCase, get_sequence_shape, make_intermediates

import nnjit
from support import Constant, Input, Output, Variable, check_operator, random, run_nnjit, write_operator_model

SEQUENCE = "UNIDIRECTIONAL_SEQUENCE_LSTM"


def make_quantized_input(shape):
    return Input(random(shape, "int8"), scale=0.02, zero_point=11)


def make_options(**extra_options):
    return {"fused_activation_function": "TANH", "intermediates": make_intermediates()} | extra_options


@pytest.mark.parametrize(
    "features", ["", "coupled peephole", "norm", "projection", "coupled norm projection projection_bias"]
)
@pytest.mark.parametrize("time_major", [True, False])
def test_sequence(backend, features, time_major):
    case = LstmCase("integer", features, cells=19)
    inputs = case.make_inputs(make_quantized_input(get_sequence_shape(time_major, steps=9)), batch=3)
    (result,) = check_operator(
        SEQUENCE, inputs, case.make_output(), backend, runs=2, **make_options(time_major=time_major)
    )
    assert len(np.unique(result)) > 30


@pytest.mark.parametrize("exponent", [-15, -11, -9])
def test_one_step_with_all_features(backend, exponent):
    case = LstmCase("integer", "peephole norm projection projection_bias", cells=16, outputs=16)
    inputs = case.make_inputs(make_quantized_input((5, FEATURES)), batch=5, cell_scale=2.0**exponent)
    check_operator("LSTM", inputs, case.make_output(), backend, runs=6, **make_options(cell_clip=0.9, proj_clip=0.6))


@pytest.mark.parametrize("norm_scale", [4e-5, 1e-3])
def test_layer_normalization_of_equal_sums(backend, norm_scale):
    case = LstmCase("integer", "norm", cells=8)
    x = Input(np.eye(FEATURES, dtype=np.int8), scale=0.001)
    inputs = case.make_inputs(x, batch=FEATURES, norm_scale=norm_scale)
    check_operator("LSTM", inputs, case.make_output(), backend, **make_options())


def run_sequence(backend, features, cell_scale, edit=lambda inputs: None):
    case = LstmCase("integer", features)
    inputs = case.make_inputs(make_quantized_input(get_sequence_shape(False)), batch=3, cell_scale=cell_scale)
    edit(inputs)
    return run_nnjit(*write_operator_model(SEQUENCE, inputs, case.make_output(), **make_options()), backend)[0]


def test_large_cell_scale_approximates_a_small_one(backend):
    """Above 2**-9, LiteRT omits the cell's tanh."""
    np.testing.assert_allclose(run_sequence(backend, "", 2**-8), run_sequence(backend, "", 2**-12), atol=2)


def test_all_peepholes_apply_with_a_projection(backend):
    """LiteRT takes the number of peepholes from the size of the projection."""

    def zero_last_peephole(inputs):
        inputs[11].value[-1] = 0

    results = [run_sequence(backend, "peephole projection", 2**-12, edit) for edit in (zero_last_peephole, len)]
    assert not np.array_equal(*results)


@pytest.mark.parametrize(("cell_scale", "message"), [(0.0003, "power of two"), (2**-20, "must be in"), (0, "scale")])
def test_unusable_cell_scale_is_rejected(backend, cell_scale, message):
    with pytest.raises(nnjit.Error, match=message):
        run_sequence(backend, "", cell_scale)


def test_missing_intermediates_are_rejected(backend):
    case = LstmCase("integer")
    model = write_operator_model(
        "LSTM", case.make_inputs(make_quantized_input((1, FEATURES)), batch=1), case.make_output()
    )
    with pytest.raises(nnjit.InvalidModelError, match="5 or 12 intermediate"):
        run_nnjit(*model, backend)


def test_twelve_intermediates(backend):
    case = LstmCase("integer", "coupled norm projection projection_bias", cells=21, outputs=11)
    inputs = case.make_inputs(make_quantized_input((6, FEATURES)), batch=6, cell_scale=2**-15)
    # LiteRT reads the scale of this product from beyond an array's end, which matters little if it is 0.
    inputs[8].value[...] = 0
    parameters = [(0.0005, 0), (0.03, 3), (0.02, -4)]
    intermediates = [Output("int8", (0,), scale=scale, zero_point=zero_point) for scale, zero_point in parameters * 4]
    extra_options = make_options(intermediates=intermediates, cell_clip=0.8, proj_clip=0.9)
    (result,) = check_operator("LSTM", inputs, case.make_output(), backend, runs=5, **extra_options)
    assert len(np.unique(result)) > 30


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="LiteRT's rounding varies by processor")
@pytest.mark.parametrize(("batch", "features", "cells"), [(1, 32, 16), (7, 5, 23)])
def test_basic_kernel(backend, batch, features, cells):
    unit, cell = {"scale": 1 / 128, "zero_point": 128}, {"scale": 2**-11}
    inputs = [
        Input(random((batch, features), "uint8"), **unit),
        Variable("uint8", (batch, cells), **unit),
        Constant(random((4 * cells, features + cells), "uint8"), scale=0.0041, zero_point=120),
        Constant(random((4 * cells,), "int32", -30000, 30000), scale=0.0041 / 128),
        Variable("int16", (batch, cells), **cell),
    ]
    outputs = [Output("uint8", **unit), Output("int16", **cell), Output("uint8", **unit), Output("int16", scale=2**-12)]
    check_operator("LSTM", inputs, outputs, backend, runs=4, kernel_type="BASIC", fused_activation_function="TANH")
