"""NNAPI's recurrent operations, compared with LiteRT where it has the operator, and otherwise with the definition."""

import numpy as np
import pytest
from recurrent_models import FEATURES, LstmCase, Operands, get_sequence_shape, make_intermediates

import nnjit
from support import Constant, Input, Output, Variable, assert_same, random, run_litert, write_operator_model
from support.operations import TypedOperand, compile_operation, get_initial_values, run_operation

TANH = 4


def make_float_outputs(count):
    return [Output("float32") for _ in range(count)]


def run_litert_sequence_lstm(inputs, output, **options):
    kind, options = "UNIDIRECTIONAL_SEQUENCE_LSTM", options | {"fused_activation_function": "TANH", "time_major": True}
    return run_litert(*write_operator_model(kind, inputs, output, **options))[0]


def run_step_by_step(compiled, sequence, states, first_state):
    """Return the last output of each step, feeding back the outputs from index `first_state` on as the states."""
    outputs = []
    for x in sequence:
        results = compiled.run(x, *states)
        states = results[first_state:-1]
        outputs.append(results[-1])
    return np.stack(outputs)


@pytest.mark.parametrize("features", ["coupled", "peephole norm projection projection_bias"])
def test_lstm_by_steps_and_as_a_sequence(backend, features):
    sequence = random(get_sequence_shape(time_major=True))
    inputs = LstmCase("float32", features).make_inputs(Input(sequence), batch=3)
    expected = run_litert_sequence_lstm(inputs, Output("float32"), cell_clip=0.7, proj_clip=0.4)
    operands, norms = [*inputs[1:20], TANH, 0.7, 0.4], inputs[20:]

    sequence_results = run_operation(
        "UNIDIRECTIONAL_SEQUENCE_LSTM", [inputs[0], *operands, True, *norms], make_float_outputs(3), backend
    )
    assert_same(sequence_results[:2], [expected, expected[-1]])
    step = compile_operation("LSTM", [Input(sequence[0]), *operands, *norms], make_float_outputs(4), backend)
    assert_same([run_step_by_step(step, sequence, get_initial_values(operands), first_state=1)], [expected])


def make_quantized_lstm_inputs(inputs, hidden_zero_point=-5):
    int8_type, int16_type, bias = "TENSOR_QUANT8_SYMM", "TENSOR_QUANT16_SYMM", "TENSOR_INT32"
    weights = map(
        TypedOperand, [*[int8_type] * 8, *[int16_type] * 3, *[bias] * 4, int8_type, bias], inputs[1:18], strict=True
    )
    tensors = [inputs[0], *weights, *inputs[18:20], *(TypedOperand(int16_type, norm) for norm in inputs[20:])]
    *preactivations, hidden = (intermediate.scale for intermediate in make_intermediates())
    return [*tensors, 1.5, 0.0, *preactivations, hidden_zero_point, hidden]


@pytest.mark.parametrize("features", ["", "peephole norm", "coupled norm projection projection_bias"])
def test_quantized_lstm(backend, features):
    case, sequence = LstmCase("integer", features), random(get_sequence_shape(time_major=True), "int8")
    inputs = case.make_inputs(Input(sequence, scale=0.02, zero_point=11), batch=3)
    expected = run_litert_sequence_lstm(inputs, case.make_output(), intermediates=make_intermediates(), cell_clip=1.5)

    inputs[0] = Input(sequence[0], scale=0.02, zero_point=11)
    outputs = [case.make_output(), Output("int16", scale=2**-12), case.make_output()]
    step = compile_operation("QUANTIZED_LSTM", make_quantized_lstm_inputs(inputs), outputs, backend)
    assert_same([run_step_by_step(step, sequence, get_initial_values(inputs[1:]), first_state=0)], [expected])
    with pytest.raises(nnjit.InvalidModelError, match="hidden_zero_point must be a value of type int8, not 300"):
        run_operation("QUANTIZED_LSTM", make_quantized_lstm_inputs(inputs, 300), outputs, backend)


def make_16bit_lstm_operands(cells=6):
    unit, cell = {"scale": 1 / 128, "zero_point": 128}, {"scale": 2**-11}
    shapes = [(cells, FEATURES)] * 4 + [(cells, cells)] * 4
    weights = [Constant(random(shape, "uint8", seed=n), scale=2**-8, zero_point=100) for n, shape in enumerate(shapes)]
    biases = [Constant(random((cells,), "int32", -30000, 30000, seed=n), scale=2**-15) for n in range(4)]
    states = [Input(random((2, cells), "int16", -4000, 4000), **cell), Input(random((2, cells), "uint8"), **unit)]
    inputs = [Input(random((2, FEATURES), "uint8"), **unit), *weights, *biases, *states]
    return inputs, [Output("int16", **cell), Output("uint8", **unit)]


def test_quantized_16bit_lstm_is_near_its_definition(backend):
    inputs, outputs = make_16bit_lstm_operands()
    x, *parameters, cell, output = ((item.value.astype(float) - item.zero_point) * item.scale for item in inputs)
    # AOSP concatenates the weights in the opposite order to the values that they multiply.
    concatenated = np.hstack([x, output])
    preactivations = [
        concatenated @ np.hstack([parameters[4 + n], parameters[n]]).T + parameters[8 + n] for n in range(4)
    ]
    input_gate, forget_gate, _, output_gate = (1 / (1 + np.exp(-total)) for total in preactivations)
    cell = forget_gate * cell + input_gate * np.tanh(preactivations[2])
    results = run_operation("QUANTIZED_16BIT_LSTM", inputs, outputs, backend)
    np.testing.assert_allclose(results[0], cell * 2**11, atol=3)
    np.testing.assert_allclose(results[1], output_gate * np.tanh(cell) * 128 + 128, atol=1)


@pytest.mark.parametrize(("position", "message"), [(0, "scale 1/128"), (6, "share one scale"), (13, r"2\*\*-11")])
def test_quantized_16bit_lstm_has_fixed_scales(backend, position, message):
    inputs, outputs = make_16bit_lstm_operands()
    inputs[position].scale *= 2
    with pytest.raises(nnjit.InvalidModelError, match=message):
        run_operation("QUANTIZED_16BIT_LSTM", inputs, outputs, backend)


def test_svdf_shifts_its_state_after_each_step(backend):
    operands, sequence = Operands(), random(get_sequence_shape(time_major=True, steps=5, batch=2))
    features, time, bias = operands.make_floats(6, FEATURES), operands.make_floats(6, 3), operands.make_floats(3)
    inputs = [Input(sequence[0]), features, time, bias, Variable("float32", (2, 18)), 2, 0]
    outputs = run_step_by_step(
        compile_operation("SVDF", inputs, make_float_outputs(2), backend), sequence, get_initial_values(inputs[1:]), 0
    )
    filtered = np.einsum("tbf,ft->bf", sequence[-3:] @ features.value.T, time.value)
    assert_same([outputs[-1]], [filtered.reshape(2, 3, 2).sum(2) + bias.value])


def make_rnn_inputs(x, activation=6, time_major=1):
    operands = Operands()
    cell = [
        operands.make_floats(4, FEATURES),
        operands.make_floats(4, 4),
        operands.make_floats(4),
        Input(random((3, 4))),
    ]
    return [x, *cell, activation, time_major]


def test_rnn_takes_sequences_of_any_length(backend):
    inputs = make_rnn_inputs(Variable("float32", (0, 3, FEATURES)))
    compiled = compile_operation("UNIDIRECTIONAL_SEQUENCE_RNN", inputs, make_float_outputs(2), backend)
    weights, recurrent, bias, first = (item.value for item in inputs[1:5])
    for steps in (5, 1, 2):
        sequence, state = random((steps, 3, FEATURES)), first
        for x in sequence:
            state = 1 / (1 + np.exp(-(x @ weights.T + state @ recurrent.T + bias)))
        outputs, last = compiled.run(sequence, first)
        assert_same([outputs[-1], last], [state, state])


@pytest.mark.parametrize(
    ("options", "message"),
    [({"activation": 7}, r"activation must be in \[0, 6\], not 7"), ({"time_major": 2}, "must be 0 or 1, not 2")],
)
def test_rnn_options_are_checked(backend, options, message):
    inputs = make_rnn_inputs(Input(random((2, 3, FEATURES))), **options)
    with pytest.raises(nnjit.InvalidModelError, match=message):
        run_operation("UNIDIRECTIONAL_SEQUENCE_RNN", inputs, make_float_outputs(1), backend)
