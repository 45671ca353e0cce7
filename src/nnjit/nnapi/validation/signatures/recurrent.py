"""Signatures of the recurrent operations."""

from nnjit.nnapi.validation.signature import (
    Param,
    Signature,
    TypeRule,
    add_prefix,
    get_main_type,
    make_overloads,
    make_params,
)
from nnjit.nnapi.validation.signatures.common import (
    ACTIVATION,
    BOOL,
    FLOAT32,
    FLOATS,
    INPUT,
    INT32,
    SIGNED8,
    SYMMETRIC8,
    SYMMETRIC16,
    TENSOR_INT32,
    UNSIGNED8,
    get_float_scalar_type,
)

_GATES = ("input", "forget", "cell", "output")


def _make_gate_params(
    pattern: str, type: TypeRule = get_main_type, optional_gates: tuple[str, ...] = ()
) -> list[Param]:
    return [Param(pattern.format(gate), type, is_optional=gate in optional_gates) for gate in _GATES]


def _make_lstm_weight_params(weights: TypeRule, peepholes: TypeRule, biases: TypeRule) -> list[Param]:
    """Return the weights of an LSTM cell. The input gate, the peepholes and the projection are optional."""
    return [
        *_make_gate_params("input_to_{}_weights", weights, optional_gates=("input",)),
        *_make_gate_params("recurrent_to_{}_weights", weights, optional_gates=("input",)),
        *make_params(
            "cell_to_input_weights cell_to_forget_weights cell_to_output_weights", peepholes, is_optional=True
        ),
        *_make_gate_params("{}_gate_bias", biases, optional_gates=("input",)),
        Param("projection_weights", weights, is_optional=True),
        Param("projection_bias", biases, is_optional=True),
    ]


def _make_bidirectional(group: list[Param]) -> list[Param]:
    return add_prefix("forward_", group) + add_prefix("backward_", group)


def _make_layer_norm_params(type: TypeRule) -> list[Param]:
    return _make_gate_params("{}_layer_norm_weights", type, optional_gates=_GATES)


_OUTPUT = Param("output")
_TIME_MAJOR = Param("time_major", BOOL)
_MERGE_OUTPUTS = Param("merge_outputs", BOOL)
_AUX_INPUT = Param("aux_input", is_optional=True)
_RNN_STATE = make_params("hidden_state")
_RNN_CELL = [*make_params("weights recurrent_weights bias"), *_RNN_STATE]
_LSTM_WEIGHTS = _make_lstm_weight_params(get_main_type, get_main_type, get_main_type)
_LSTM_STATE = make_params("output_state cell_state")
_LSTM_OPTIONS = [ACTIVATION, *make_params("cell_clip projection_clip", get_float_scalar_type)]
_LSTM = [INPUT, *_LSTM_WEIGHTS, *_LSTM_STATE, *_LSTM_OPTIONS]
_QUANTIZED_STATE = [Param("output_state"), Param("cell_state", SYMMETRIC16)]

SIGNATURES = {
    "RNN": Signature(FLOATS, make_overloads([INPUT, *_RNN_CELL, ACTIVATION]), make_overloads([*_RNN_STATE, _OUTPUT])),
    "UNIDIRECTIONAL_SEQUENCE_RNN": Signature(
        FLOATS,
        make_overloads([INPUT, *_RNN_CELL, ACTIVATION, Param("time_major", INT32)]),
        make_overloads([_OUTPUT], _RNN_STATE),
    ),
    "BIDIRECTIONAL_SEQUENCE_RNN": Signature(
        FLOATS,
        make_overloads(
            [
                INPUT,
                *_make_bidirectional(_RNN_CELL),
                _AUX_INPUT,
                *_make_bidirectional(make_params("aux_weights", is_optional=True)),
                ACTIVATION,
                _TIME_MAJOR,
                _MERGE_OUTPUTS,
            ]
        ),
        make_overloads([_OUTPUT], _make_bidirectional(_RNN_STATE))
        + make_overloads(_make_bidirectional([_OUTPUT]), _make_bidirectional(_RNN_STATE)),
    ),
    "SVDF": Signature(
        FLOATS,
        make_overloads(
            [
                *make_params("input feature_weights time_weights"),
                Param("bias", is_optional=True),
                Param("state"),
                Param("rank", INT32),
                ACTIVATION,
            ]
        ),
        make_overloads(make_params("state output")),
    ),
    "LSTM": Signature(
        FLOATS,
        make_overloads(_LSTM, _make_layer_norm_params(get_main_type)),
        make_overloads([Param("scratch"), *_LSTM_STATE, _OUTPUT]),
    ),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": Signature(
        FLOATS,
        make_overloads([*_LSTM, _TIME_MAJOR, *_make_layer_norm_params(get_main_type)]),
        make_overloads([_OUTPUT], _LSTM_STATE),
    ),
    "BIDIRECTIONAL_SEQUENCE_LSTM": Signature(
        FLOATS,
        make_overloads(
            [
                INPUT,
                *_make_bidirectional(_LSTM_WEIGHTS),
                *_make_bidirectional(_LSTM_STATE),
                _AUX_INPUT,
                *_make_bidirectional(_make_gate_params("aux_input_to_{}_weights", optional_gates=_GATES)),
                *_LSTM_OPTIONS,
                _MERGE_OUTPUTS,
                _TIME_MAJOR,
                *_make_bidirectional(_make_layer_norm_params(get_main_type)),
            ]
        ),
        make_overloads([_OUTPUT], _make_bidirectional(_LSTM_STATE))
        + make_overloads(_make_bidirectional([_OUTPUT]), _make_bidirectional(_LSTM_STATE)),
    ),
    "QUANTIZED_LSTM": Signature(
        frozenset({SIGNED8}),
        make_overloads(
            [
                INPUT,
                *_make_lstm_weight_params(SYMMETRIC8, SYMMETRIC16, TENSOR_INT32),
                *_QUANTIZED_STATE,
                *_make_layer_norm_params(SYMMETRIC16),
                *make_params("cell_clip projection_clip", FLOAT32),
                *_make_gate_params("{}_intermediate_scale", FLOAT32),
                Param("hidden_zero_point", INT32),
                Param("hidden_scale", FLOAT32),
            ]
        ),
        make_overloads([*_QUANTIZED_STATE, _OUTPUT]),
    ),
    "QUANTIZED_16BIT_LSTM": Signature(
        frozenset({UNSIGNED8}),
        make_overloads(
            [
                INPUT,
                *_make_gate_params("input_to_{}_weights"),
                *_make_gate_params("recurrent_to_{}_weights"),
                *_make_gate_params("{}_gate_bias", TENSOR_INT32),
                Param("cell_state", SYMMETRIC16),
                Param("output_state"),
            ]
        ),
        make_overloads([Param("cell_state", SYMMETRIC16), _OUTPUT]),
    ),
}
