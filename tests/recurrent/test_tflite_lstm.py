"""The float and dynamic-range LSTMs of .tflite models, against LiteRT's reference kernels."""

import numpy as np
import pytest
from recurrent_models import FEATURES, LstmCase, get_sequence_shape

import nnjit
from support import (
    Constant,
    Input,
    Output,
    Variable,
    assert_same,
    check_operator,
    random,
    run_nnjit,
    write_operator_model,
)

STRUCTURES = ["", "coupled peephole", "norm projection", "peephole norm projection projection_bias"]
ASYMMETRIC_TANH = {"fused_activation_function": "TANH", "asymmetric_quantize_inputs": True}


@pytest.mark.parametrize("features", STRUCTURES)
@pytest.mark.parametrize("kind", ["float32", "int8", "uint8"])
def test_one_step(backend, features, kind):
    inputs = LstmCase(kind, features).make_inputs(Input(random((3, FEATURES))), batch=3)
    check_operator("LSTM", inputs, Output("float32"), backend, runs=3, **ASYMMETRIC_TANH)


@pytest.mark.parametrize("activation", ["RELU", "RELU_N1_TO_1", "RELU6", "SIGN_BIT"])
def test_activations_and_twenty_inputs(backend, activation):
    inputs = LstmCase().make_inputs(Input(random((2, FEATURES), low=-9, high=9)), batch=2)[:20]
    check_operator("LSTM", inputs, Output("float32"), backend, runs=3, fused_activation_function=activation)


@pytest.mark.parametrize("features", [*STRUCTURES, "diagonal"])
@pytest.mark.parametrize(("kind", "time_major"), [("float32", True), ("float32", False), ("int8", False)])
def test_sequence_with_clips(backend, features, kind, time_major):
    inputs = LstmCase(kind, features).make_inputs(Input(random(get_sequence_shape(time_major))), batch=3)
    options = {**ASYMMETRIC_TANH, "time_major": time_major, "cell_clip": 0.7, "proj_clip": 0.3}
    check_operator("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, Output("float32"), backend, runs=2, **options)


def make_bidirectional_inputs(kind, linking, time_major):
    case = LstmCase(kind, "peephole projection" if linking == "cross" else "coupled")
    shape = get_sequence_shape(time_major)
    aux = None if linking == "none" else Input(random(shape, seed=1))
    aux_weights = [*case.make_input_weights(), *case.make_input_weights()] if linking == "cross" else [None] * 8
    cells, states = (
        [*case.make_cell_operands(), *case.make_cell_operands()],
        [*case.make_states(3), *case.make_states(3)],
    )
    return [Input(random(shape)), *cells, *states, aux, *aux_weights]


@pytest.mark.parametrize("linking", ["none", "parallel", "cross"])
@pytest.mark.parametrize(
    ("kind", "time_major", "merge"), [("float32", True, True), ("float32", False, False), ("int8", True, False)]
)
def test_bidirectional(backend, linking, kind, time_major, merge):
    inputs = make_bidirectional_inputs(kind, linking, time_major)
    outputs = [Output("float32") for _ in range(1 if merge else 2)]
    options = {**ASYMMETRIC_TANH, "time_major": time_major, "merge_outputs": merge}
    check_operator("BIDIRECTIONAL_SEQUENCE_LSTM", inputs, outputs, backend, runs=2, **options)


def test_merged_batch_major_output_is_the_concatenation(backend):
    """LiteRT cannot be the reference here: it steps through its states by the width of the merged output."""
    options = {"fused_activation_function": "TANH", "time_major": False}
    kind, outputs = "BIDIRECTIONAL_SEQUENCE_LSTM", [Output("float32"), Output("float32")]
    separate = check_operator(kind, make_bidirectional_inputs("float32", "none", False), outputs, backend, **options)
    inputs = make_bidirectional_inputs("float32", "none", False)
    model, values = write_operator_model(kind, inputs, Output("float32"), merge_outputs=True, **options)
    assert_same(run_nnjit(model, values, backend), [np.concatenate(separate, 2)])


def test_no_activation_is_the_identity(backend):
    """LiteRT reads a stale buffer here."""
    inputs = LstmCase().make_inputs(Input(random((2, FEATURES))), batch=2)
    model, (x,) = write_operator_model("LSTM", inputs, Output("float32"), fused_activation_function="NONE")
    input_gate, _, cell_gate, output_gate = (x @ inputs[1 + n].value.T + inputs[12 + n].value for n in range(4))
    assert_same(run_nnjit(model, [x], backend), [cell_gate / (1 + np.exp(-input_gate)) / (1 + np.exp(-output_gate))])


def test_basic_kernel(backend):
    states = [Variable("float32", (2, 5)), Variable("float32", (2, 5))]
    inputs = [Input(random((2, 3))), states[0], Constant(random((20, 8))), Constant(random((20,))), states[1]]
    outputs = [Output("float32") for _ in range(4)]
    check_operator("LSTM", inputs, outputs, backend, runs=3, kernel_type="BASIC", fused_activation_function="TANH")


def test_reset_restores_the_initial_state(backend):
    inputs = LstmCase().make_inputs(Input(random(get_sequence_shape(False))), batch=3)
    model, (x,) = write_operator_model(
        "UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, Output("float32"), fused_activation_function="TANH"
    )
    compiled = nnjit.load(model).compile(backend=backend)
    first, second = compiled.run(x), compiled.run(x)
    compiled.reset()
    assert not np.array_equal(first, second)
    np.testing.assert_array_equal(compiled.run(x), first)


@pytest.mark.parametrize(
    ("position", "replacement", "message"),
    [
        (0, Input(random((3, 2, FEATURES))), "must have rank 2"),
        (1, None, "input_to_input_weights is omitted"),
        (3, Constant(random((9, 2))), r"input_to_cell_weights must have shape \[9, 7\], not \[9, 2\]"),
        (4, Constant(random((9,))), "input_to_output_weights must be a non-empty matrix"),
        (6, Constant(random((9, 9), "int32")), "recurrent_to_forget_weights must be float32"),
        (10, Constant(random((9,))), "must be all present or all omitted"),
        (13, Constant(random((1,))), r"forget_gate_bias must have shape \[9\]"),
        (17, Constant(random((9,))), "projection_bias is present, but projection_weights is omitted"),
        (19, Variable("float32", (2, 9)), r"cell_state must have shape \[3, 9\]"),
        (21, Constant(random((9,))), "must be all present or all omitted"),
    ],
)
def test_error_names_the_invalid_operand(backend, position, replacement, message):
    inputs = LstmCase().make_inputs(Input(random((3, FEATURES))), batch=3)
    inputs[position] = replacement
    model, values = write_operator_model("LSTM", inputs, Output("float32"), fused_activation_function="TANH")
    with pytest.raises(nnjit.InvalidModelError, match=message):
        run_nnjit(model, values, backend)


def test_layer_normalization_of_zero_variance(backend):
    inputs = LstmCase("float32", "norm").make_inputs(Input(np.zeros((2, FEATURES), np.float32)), batch=2)
    check_operator("LSTM", inputs, Output("float32"), backend, fused_activation_function="TANH")
