"""The RNNs and SVDF of .tflite models, against LiteRT's reference kernels."""

import pytest
from recurrent_models import FEATURES, Operands, get_sequence_shape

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

KINDS = ["float32", "int8", "uint8"]
UNITS = 11
BIDIRECTIONAL = "BIDIRECTIONAL_SEQUENCE_RNN"


def make_rnn_cell(operands, batch=3):
    weights = [operands.make_weights(UNITS, FEATURES), operands.make_weights(UNITS, UNITS)]
    return [*weights, operands.make_floats(UNITS), Variable("float32", (batch, UNITS))]


@pytest.mark.parametrize("activation", ["NONE", "RELU6", "TANH"])
@pytest.mark.parametrize("kind", KINDS)
def test_rnn(backend, activation, kind):
    inputs = [Input(random((3, FEATURES))), *make_rnn_cell(Operands(kind))]
    options = {"fused_activation_function": activation, "asymmetric_quantize_inputs": True}
    check_operator("RNN", inputs, Output("float32"), backend, runs=3, **options)


@pytest.mark.parametrize("time_major", [True, False])
@pytest.mark.parametrize("kind", ["float32", "int8"])
def test_sequence_rnn(backend, time_major, kind):
    inputs = [Input(random(get_sequence_shape(time_major))), *make_rnn_cell(Operands(kind))]
    options = {"fused_activation_function": "RELU", "time_major": time_major, "asymmetric_quantize_inputs": True}
    check_operator("UNIDIRECTIONAL_SEQUENCE_RNN", inputs, Output("float32"), backend, runs=2, **options)


def make_bidirectional_inputs(kind, linking, x, aux):
    operands = Operands(kind)
    cells = [*make_rnn_cell(operands), *make_rnn_cell(operands)]
    aux_weights = [operands.make_weights(UNITS, FEATURES) if linking == "cross" else None for _ in range(2)]
    return [Input(x), *cells, None if linking == "none" else Input(aux), *aux_weights]


@pytest.mark.parametrize(
    ("kind", "linking", "time_major", "merge"),
    [
        ("float32", "none", False, False),
        ("float32", "cross", True, True),
        ("float32", "parallel", True, False),
        ("int8", "none", False, False),
        ("int8", "cross", False, True),
    ],
)
def test_bidirectional_rnn_in_either_layout(backend, kind, linking, time_major, merge):
    """LiteRT is the reference in the layout given. In the other it is wrong for hybrid and for parallel layers."""
    sequences = random((2, *get_sequence_shape(time_major)))
    inputs = make_bidirectional_inputs(kind, linking, *sequences)
    outputs = [Output("float32") for _ in range(1 if merge else 2)]
    options = {"fused_activation_function": "RELU6", "merge_outputs": merge, "asymmetric_quantize_inputs": True}
    expected = check_operator(BIDIRECTIONAL, inputs, outputs, backend, runs=2, time_major=time_major, **options)

    inputs = make_bidirectional_inputs(kind, linking, *sequences.swapaxes(1, 2))
    model, values = write_operator_model(BIDIRECTIONAL, inputs, outputs, time_major=not time_major, **options)
    compiled = nnjit.load(model).compile(backend=backend)
    compiled.run(*values)
    assert_same(compiled.run(*values), [result.swapaxes(0, 1) for result in expected])


def test_auxiliary_weights_need_an_auxiliary_input(backend):
    inputs = make_bidirectional_inputs("float32", "cross", *random((2, *get_sequence_shape(time_major=False))))
    inputs[9] = None
    model = write_operator_model(BIDIRECTIONAL, inputs, Output("float32"), merge_outputs=True)
    with pytest.raises(nnjit.InvalidModelError, match="with an auxiliary input"):
        run_nnjit(*model, backend)


def make_svdf_inputs(kind, memory, bias):
    operands = Operands(kind)
    weights = [operands.make_weights(12, FEATURES), operands.make_weights(12, memory)]
    return [
        Input(random((2, FEATURES))),
        *weights,
        bias and operands.make_floats(bias),
        Variable("float32", (2, 12 * memory)),
    ]


@pytest.mark.parametrize(("rank", "memory", "bias"), [(1, 1, None), (3, 5, 4)])
@pytest.mark.parametrize("kind", KINDS)
def test_svdf(backend, rank, memory, bias, kind):
    options = {"rank": rank, "fused_activation_function": "RELU", "asymmetric_quantize_inputs": True}
    check_operator("SVDF", make_svdf_inputs(kind, memory, bias), Output("float32"), backend, runs=7, **options)


@pytest.mark.parametrize("rank", [0, -2, 5])
def test_svdf_rank_must_divide_the_filters(backend, rank):
    model = write_operator_model("SVDF", make_svdf_inputs("float32", 3, None), Output("float32"), rank=rank)
    with pytest.raises(nnjit.InvalidModelError, match=f"divisor of the 12 filters, not {rank}"):
        run_nnjit(*model, backend)


@pytest.mark.parametrize("rank", [1, 2])
def test_integer_svdf(backend, rank):
    inputs = [
        Input(random((3, FEATURES), "int8"), scale=0.02, zero_point=-7),
        Constant(random((14, FEATURES), "int8"), scale=0.004),
        Constant(random((14, 4), "int16", -3000, 3000), scale=0.0002),
        Constant(random((14 // rank,), "int32", -900000, 900000), scale=0.0002 * 0.0003),
        Variable("int16", (3, 56), scale=0.0003),
    ]
    output = Output("int8", scale=0.03, zero_point=9)
    check_operator("SVDF", inputs, output, backend, runs=6, rank=rank, fused_activation_function="RELU")
