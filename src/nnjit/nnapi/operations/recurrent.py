"""RNNs, LSTMs and SVDF. Their states are explicit inputs and outputs."""

from nnjit import prims
from nnjit.ir import FLOAT32, INT8, Value, get_value_range
from nnjit.ir.program import Quantization
from nnjit.nnapi.node import Node
from nnjit.nnapi.registry import register_operator
from nnjit.ops.quantization import QuantizedType, Tensor
from nnjit.ops.recurrent import sequences
from nnjit.ops.recurrent.basic_lstm import ACTIVATION_QUANTIZATION, GATE_ORDER, basic_lstm
from nnjit.ops.recurrent.float_arithmetic import RecurrentActivation
from nnjit.ops.recurrent.float_lstm import FloatLstm
from nnjit.ops.recurrent.integer_lstm import IntegerLstm
from nnjit.ops.recurrent.lstm import GATES, OPERAND_NAMES, LstmWeights
from nnjit.ops.recurrent.rnn import Rnn
from nnjit.ops.recurrent.svdf import Svdf
from nnjit.support.errors import InvalidModelError

_DIRECTIONS = ("forward_", "backward_")


@register_operator("RNN")
def rnn(node: Node) -> list[Value]:
    outputs, states = sequences.run_step(_make_rnn(node), node.get_input(0))
    return states + outputs


@register_operator("UNIDIRECTIONAL_SEQUENCE_RNN")
def unidirectional_rnn(node: Node) -> list[Value]:
    time_major = node.read_integer("time_major")
    if time_major not in (0, 1):
        raise InvalidModelError(f"time_major must be 0 or 1, not {time_major}")
    return _select_outputs(node, sequences.run_unidirectional(_make_rnn(node), node.get_input(0), bool(time_major)))


@register_operator("BIDIRECTIONAL_SEQUENCE_RNN")
def bidirectional_rnn(node: Node) -> list[Value]:
    return _run_bidirectional(node, *(_make_rnn(node, direction) for direction in _DIRECTIONS))


@register_operator("LSTM", note="The scratch output is filled with zeros.")
def lstm(node: Node) -> list[Value]:
    layer, x = _make_float_lstm(node), node.get_input(0)
    outputs, states = sequences.run_step(layer, x)
    return [prims.full((x.shape[0], len(layer.gates) * layer.cell_count), 0, FLOAT32), *states, *outputs]


@register_operator("UNIDIRECTIONAL_SEQUENCE_LSTM")
def unidirectional_lstm(node: Node) -> list[Value]:
    return _select_outputs(
        node, sequences.run_unidirectional(_make_float_lstm(node), node.get_input(0), node.read_bool("time_major"))
    )


@register_operator("BIDIRECTIONAL_SEQUENCE_LSTM")
def bidirectional_lstm(node: Node) -> list[Value]:
    return _run_bidirectional(node, *(_make_float_lstm(node, direction) for direction in _DIRECTIONS))


@register_operator(
    "QUANTIZED_LSTM",
    note="Follows the specification where AOSP deviates: in the peepholes, the scale of the projection clip, the "
    "biases without layer normalisation, and the hidden zero point without a projection.",
)
def quantized_lstm(node: Node) -> list[Value]:
    zero_point, (low, high) = node.read_integer("hidden_zero_point"), get_value_range(INT8)
    if not low <= zero_point <= high:
        raise InvalidModelError(f"hidden_zero_point must be a value of type int8, not {zero_point}")
    layer = IntegerLstm(
        *_get_lstm_operands(node),
        preactivation_scales={gate: node.read_float(f"{gate}_intermediate_scale") for gate in GATES},
        hidden=QuantizedType(INT8, Quantization((node.read_float("hidden_scale"),), (zero_point,))),
        scales_variance_floor=False,
    )
    outputs, states = sequences.run_step(layer, node.get_input(0))
    return states + outputs


@register_operator(
    "QUANTIZED_16BIT_LSTM",
    note="As in AOSP and its test vectors, [recurrent weights, input weights] multiplies [input, previous output].",
)
def quantized_16bit_lstm(node: Node) -> list[Value]:
    for name in ("input", "output_state"):
        if node.get_input(name).quantization != ACTIVATION_QUANTIZATION:
            raise InvalidModelError(f"{name} must have scale 1/128 and zero point 128, but is {node.get_operand(name)}")
    weights = _concatenate_operands([_stack_gates(node, "recurrent"), _stack_gates(node, "weights")], 1)
    bias = _stack_gates(node, "bias")
    if bias.scale != weights.scale * ACTIVATION_QUANTIZATION.scale:
        raise InvalidModelError(f"bias scale {bias.scale:g} must be 1/128 of weight scale {weights.scale:g}")
    x, output, cell = (node.get_input(name) for name in ("input", "output_state", "cell_state"))
    step = basic_lstm(x, output, cell, weights, bias, rounds_half_up=False)
    return [step.cell, step.output]


@register_operator("SVDF")
def svdf(node: Node) -> list[Value]:
    weights = node.get_input("feature_weights"), node.get_input("time_weights")
    layer = Svdf(
        *weights,
        node.get_optional_input("bias"),
        node.get_input("state"),
        node.read_integer("rank"),
        shifts_state_after_step=True,
    )
    output, state = layer.run_float(node.get_input(0), _read_activation(node))
    return [state, output]


def _read_activation(node: Node) -> RecurrentActivation:
    return RecurrentActivation.from_code(node.read_integer("activation"))


def _select_outputs(node: Node, results: sequences.RecurrentResults) -> list[Value]:
    """Append the final states if the operation has outputs for them, which feature level 4 added."""
    return results.outputs if len(node.outputs) == len(results.outputs) else results.outputs + results.states


def _run_bidirectional(
    node: Node, forward: sequences.RecurrentLayer, backward: sequences.RecurrentLayer
) -> list[Value]:
    flags = node.read_bool("time_major"), node.read_bool("merge_outputs")
    results = sequences.run_bidirectional(
        forward, backward, node.get_input(0), node.get_optional_input("aux_input"), *flags
    )
    return _select_outputs(node, results)


def _make_rnn(node: Node, prefix: str = "") -> Rnn:
    names = ("weights", "recurrent_weights", "bias", "hidden_state")
    weights, recurrent, bias, state = (node.get_input(prefix + name) for name in names)
    return Rnn(weights, recurrent, bias, state, node.get_optional_input(f"{prefix}aux_weights"), _read_activation(node))


def _make_float_lstm(node: Node, prefix: str = "") -> FloatLstm:
    return FloatLstm(*_get_lstm_operands(node, prefix), _read_activation(node))


def _get_lstm_operands(node: Node, prefix: str = "") -> tuple[LstmWeights, Tensor, Tensor, float, float]:
    weights = LstmWeights.from_operands(lambda name: node.get_optional_input(prefix + name))
    states = node.get_input(f"{prefix}output_state"), node.get_input(f"{prefix}cell_state")
    return weights, *states, node.read_float("cell_clip"), node.read_float("projection_clip")


def _stack_gates(node: Node, field: str) -> Tensor:
    parts = [node.get_input(OPERAND_NAMES[field].format(gate)) for gate in GATE_ORDER]
    if any(part.shape != parts[0].shape for part in parts):
        raise InvalidModelError(f"gate operands must have the same shape, not {[list(part.shape) for part in parts]}")
    return _concatenate_operands(parts, 0)


def _concatenate_operands(parts: list[Tensor], axis: int) -> Tensor:
    if len({part.quantization for part in parts}) > 1:
        actual = [(part.scale, part.zero_point) for part in parts]
        raise InvalidModelError(f"gate operands must share one scale and zero point, but have {actual}")
    return Tensor(prims.concatenate([part.value for part in parts], axis), parts[0].quantization)
