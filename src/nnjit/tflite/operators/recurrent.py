"""RNNs, LSTMs and SVDF. Their states are variable tensors."""

from collections.abc import Iterable, Sequence

from nnjit.ir import FLOAT32, INT8, Value
from nnjit.ops.quantization import QuantizedType
from nnjit.ops.recurrent import sequences
from nnjit.ops.recurrent.basic_lstm import basic_lstm
from nnjit.ops.recurrent.float_arithmetic import RecurrentActivation
from nnjit.ops.recurrent.float_lstm import FloatLstm
from nnjit.ops.recurrent.integer_lstm import IntegerLstm
from nnjit.ops.recurrent.lstm import GATES, OPERAND_NAMES, Lstm, LstmWeights
from nnjit.ops.recurrent.lstm_8x8_8 import GateTypes, Lstm8x8To8
from nnjit.ops.recurrent.rnn import Rnn
from nnjit.ops.recurrent.svdf import Svdf
from nnjit.support.errors import InvalidModelError, UnsupportedError
from nnjit.tflite.node import Node
from nnjit.tflite.registry import TensorPosition, register_operator

_WEIGHT_TYPES = "float32 int8 uint8"
_RNN_TYPES: dict[TensorPosition, str] = {0: "float32", 1: _WEIGHT_TYPES}
_LSTM_TYPES: dict[TensorPosition, str] = {0: "float32 int8", 2: _WEIGHT_TYPES}
_LSTM_NOTE = (
    "Follows the definition where LiteRT deviates: with activation NONE, with integer peepholes and a projection to "
    "another size, and with an integer cell scale above 2^-9."
)


def _get_gate_operand_names(field: str, gates: Iterable[str] = GATES) -> list[str]:
    return [OPERAND_NAMES[field].format(gate) for gate in gates]


_LSTM_WEIGHT_NAMES = [
    *_get_gate_operand_names("weights"),
    *_get_gate_operand_names("recurrent"),
    *_get_gate_operand_names("peephole", ("input", "forget", "output")),
    *_get_gate_operand_names("bias"),
    "projection_weights",
    "projection_bias",
]


@register_operator("RNN", max_version=3, inputs=5, types=_RNN_TYPES)
def rnn(node: Node) -> list[Value]:
    return _store_states(node, [4], sequences.run_step(_make_rnn(node, 1), node.get_input(0)))


@register_operator("UNIDIRECTIONAL_SEQUENCE_RNN", max_version=3, inputs=5, types=_RNN_TYPES)
def unidirectional_rnn(node: Node) -> list[Value]:
    return _store_states(
        node, [4], sequences.run_unidirectional(_make_rnn(node, 1), node.get_input(0), node.options.time_major)
    )


@register_operator(
    "BIDIRECTIONAL_SEQUENCE_RNN",
    max_version=3,
    inputs=12,
    outputs=(1, 2),
    types=_RNN_TYPES,
    note="Follows the definition where LiteRT deviates: with time-major hybrid weights (it repeats the sequence), "
    "and with a batch-major auxiliary input that has no weights (it ignores it).",
)
def bidirectional_rnn(node: Node) -> list[Value]:
    forward, backward = _make_rnn(node, 1, aux_weights=10), _make_rnn(node, 5, aux_weights=11)
    return _store_states(node, [4, 8], _run_bidirectional(node, forward, backward, aux=9))


@register_operator(
    "LSTM",
    max_version=4,
    inputs=(5, 24),
    outputs=(1, 4),
    types={0: "float32 int8 uint8", 2: _WEIGHT_TYPES},
    note=f"{_LSTM_NOTE} With 12 intermediates LiteRT misreads the output gate's recurrent scale; nnjit does not. "
    "The basic uint8 kernel rounds as LiteRT does on x86.",
)
def lstm(node: Node) -> list[Value]:
    if node.options.kernel_type != "BASIC":
        return _store_states(node, [18, 19], sequences.run_step(_make_unidirectional_lstm(node), node.get_input(0)))
    x, output, weights, bias, cell = (node.get_input(position) for position in range(5))
    step = basic_lstm(x, output, cell, weights, bias, rounds_half_up=True)
    return _store_states(node, [1, 4], sequences.RecurrentResults(list(step), [step.output, step.cell]))


@register_operator("UNIDIRECTIONAL_SEQUENCE_LSTM", max_version=4, inputs=(20, 24), types=_LSTM_TYPES, note=_LSTM_NOTE)
def unidirectional_lstm(node: Node) -> list[Value]:
    results = sequences.run_unidirectional(_make_unidirectional_lstm(node), node.get_input(0), node.options.time_major)
    return _store_states(node, [18, 19], results)


@register_operator(
    "BIDIRECTIONAL_SEQUENCE_LSTM",
    max_version=3,
    inputs=48,
    outputs=(1, 2),
    types={0: "float32", 2: _WEIGHT_TYPES},
    note="Follows the definition where LiteRT deviates: with activation NONE, and with merged batch-major outputs.",
)
def bidirectional_lstm(node: Node) -> list[Value]:
    forward = _make_lstm(node, weights_start=1, states_start=35, extra_field="aux", extra_start=40)
    backward = _make_lstm(node, weights_start=18, states_start=37, extra_field="aux", extra_start=44)
    return _store_states(node, range(35, 39), _run_bidirectional(node, forward, backward, aux=39))


@register_operator(
    "SVDF",
    max_version=4,
    inputs=5,
    types={0: "float32 int8", 1: _WEIGHT_TYPES},
    note="As in LiteRT, int8 results ignore a fused RELU.",
)
def svdf(node: Node) -> Value:
    x, activation = node.get_input(0), _get_activation(node)
    layer = Svdf(
        node.get_input(1),
        node.get_input(2),
        node.get_optional_input(3),
        node.get_input(4),
        node.options.rank,
        shifts_state_after_step=False,
    )
    if x.dtype == FLOAT32:
        output, state = layer.run_float(x, activation)
    elif activation in (RecurrentActivation.NONE, RecurrentActivation.RELU):
        output, state = layer.run_integer(x, node.output)
    else:
        raise UnsupportedError(f"activation must be NONE or RELU for int8 inputs, not {activation.name}")
    node.update_state(4, state)
    return output


def _get_activation(node: Node) -> RecurrentActivation:
    name = node.options.fused_activation_function
    return RecurrentActivation[name if name in ("TANH", "SIGN_BIT") else node.activation.name]


def _store_states(node: Node, positions: Sequence[int], results: sequences.RecurrentResults) -> list[Value]:
    for position, state in zip(positions, results.states, strict=True):
        node.update_state(position, state)
    return results.outputs


def _run_bidirectional(
    node: Node, forward: sequences.RecurrentLayer, backward: sequences.RecurrentLayer, aux: int
) -> sequences.RecurrentResults:
    x, options = node.get_input(0), node.options
    return sequences.run_bidirectional(
        forward, backward, x, node.get_optional_input(aux), options.time_major, options.merge_outputs
    )


def _make_rnn(node: Node, first: int, aux_weights: int | None = None) -> Rnn:
    weights, recurrent, bias, state = (node.get_input(first + offset) for offset in range(4))
    aux = None if aux_weights is None else node.get_optional_input(aux_weights)
    return Rnn(weights, recurrent, bias, state, aux, _get_activation(node))


def _make_unidirectional_lstm(node: Node) -> Lstm:
    return _make_lstm(node, weights_start=1, states_start=18, extra_field="norm", extra_start=20)


def _make_lstm(node: Node, weights_start: int, states_start: int, extra_field: str, extra_start: int) -> Lstm:
    """Build an LSTM from the input groups at the `*_start` positions. The last group has each gate's `extra_field`."""
    named_positions = [
        *enumerate(_LSTM_WEIGHT_NAMES, weights_start),
        *enumerate(_get_gate_operand_names(extra_field), extra_start),
    ]
    operands = {name: node.get_optional_input(position) for position, name in named_positions}
    options, intermediates = node.options, node.intermediates
    gates = LstmWeights.from_operands(operands.get)
    common = (
        gates,
        node.get_input(states_start),
        node.get_input(states_start + 1),
        options.cell_clip,
        options.proj_clip,
    )
    if node.get_input(0).dtype == FLOAT32:
        return FloatLstm(*common, _get_activation(node))
    int8_types = [QuantizedType(INT8, intermediate.quantization) for intermediate in intermediates]
    if len(int8_types) == 5:
        scales = {gate.name: int8_types[GATES.index(gate.name)].scale for gate in gates.gates if gate.norm}
        return IntegerLstm(*common, scales, hidden=int8_types[4], scales_variance_floor=True)
    if len(int8_types) == 12:
        return Lstm8x8To8(
            *common,
            {
                name: GateTypes(*int8_types[3 * gate_index : 3 * gate_index + 3])
                for gate_index, name in enumerate(GATES)
            },
        )
    raise InvalidModelError(f"an integer LSTM must have 5 or 12 intermediate tensors, not {len(int8_types)}")
