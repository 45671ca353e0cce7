"""LiteRT's "8x8->8" LSTM, which requantises each matmul to 8 bits and normalises its gates in float32."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from nnjit import prims
from nnjit.ir import FLOAT32, FLOAT64, INT16, INT32, Array, Value
from nnjit.ir.scalar import convert
from nnjit.ops import libm
from nnjit.ops.quantization import QuantizedType, Tensor, multiply_by_factor, requantize_accumulator, saturate
from nnjit.ops.recurrent.integer_arithmetic import (
    GATE_SCALE,
    compute_effective_scale,
    get_weight_scale,
    matmul_stacked_integers,
)
from nnjit.ops.recurrent.integer_lstm import NORM_FRACTION_BITS, QuantizedLstm, multiply_widening
from nnjit.ops.recurrent.lstm import Gate
from nnjit.support.errors import InvalidModelError, UnsupportedError

_Q15_SCALE = 2.0**-15  # The scale of the gates, the cell state and the hidden state.


class GateTypes(NamedTuple):
    preactivation: QuantizedType
    input_term: QuantizedType
    recurrent_term: QuantizedType


@dataclass(frozen=True)
class Lstm8x8To8(QuantizedLstm):
    gate_types: Mapping[str, GateTypes]

    def project_inputs(self, x: Tensor, aux: Tensor | None) -> Value:
        term_types = [self.gate_types[gate.name].input_term for gate in self.gates]
        return self._project(x, [gate.weights for gate in self.gates], term_types)

    def add_recurrent_projection(self, input_projection: Value, output: Value) -> Value:
        term_types = [self.gate_types[gate.name].recurrent_term for gate in self.gates]
        terms = self._project(
            self.output_state._replace(value=output), [gate.recurrent for gate in self.gates], term_types
        )
        return saturate(input_projection + terms, INT16)

    def activate_gate(self, gate: Gate, preactivation: Value, cell: Value) -> Value:
        if gate.name == "input" or gate.peephole or not gate.norm:
            raise UnsupportedError(
                "an LSTM with 12 intermediates requires layer normalisation, no input gate and no peepholes"
            )
        weighted = _standardize(preactivation.cast(FLOAT32)) * gate.norm.value.cast(FLOAT32) * gate.norm.scale
        biased = weighted + gate.bias.value.cast(FLOAT32) * (gate.norm.scale * 2.0**-NORM_FRACTION_BITS)
        normalized = prims.round_away(biased / GATE_SCALE).cast(INT16)
        return _apply_table(_tanh if gate.name == "cell" else _logistic, normalized, GATE_SCALE)

    def compute_output(self, cell: Value, output_gate: Value) -> Value:
        projection = self.weights.projection
        if projection is None or self.cell_integer_bits:
            raise InvalidModelError(
                "an LSTM with 12 intermediates requires a projection and a cell_state scale of 2**-15"
            )
        hidden = prims.rounding_shift(multiply_widening(output_gate, _apply_table(_tanh, cell, _Q15_SCALE)), 15).cast(
            INT16
        )
        return self.requantize_projection(prims.matmul(hidden, projection.value), _Q15_SCALE, projection)

    def _project(self, x: Tensor, matrices: Sequence[Tensor], term_types: Sequence[QuantizedType]) -> Value:
        """Return each gate's matmul, requantised to its term type and then rescaled to the gate's preactivation."""
        terms = []
        for gate, matrix, term_type in zip(self.gates, matrices, term_types, strict=True):
            term_factor = compute_effective_scale(get_weight_scale(matrix), x.scale, term_type.scale)
            int8_term = requantize_accumulator(matmul_stacked_integers(x, [matrix]), term_factor, term_type)
            preactivation_factor = compute_effective_scale(
                term_type.scale, 1, self.gate_types[gate.name].preactivation.scale
            )
            terms.append(
                multiply_by_factor(
                    Tensor(int8_term, term_type.quantization).subtract_zero_point(), preactivation_factor
                )
            )
        return prims.concatenate(terms, -1)


def _standardize(x: Value) -> Value:
    mean = _compute_sequential_mean(x)
    variance = _compute_sequential_mean(x * x) - mean * mean
    return (x - mean) * (1 / prims.sqrt(prims.select(variance > 0, variance, 1e-8)))


def _compute_sequential_mean(x: Value) -> Value:
    """Sum in index order, since the integer results depend on the rounding of this sum."""
    return prims.slice_axis(prims.cumulative_sum(x, 1), 1, -1, None) / x.shape[1]


def _tanh(x: Array) -> Array:
    return libm.tanh(x.astype(FLOAT32))


def _logistic(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x).astype(FLOAT32)))


def _apply_table(function: Callable[[Array], Array], x: Value, scale: float) -> Value:
    """Apply `function` through a lookup table, which returns the same integers on every back end."""
    return prims.lookup(_build_table(function, scale), x.cast(INT32) + 2**15)


@cache
def _build_table(function: Callable[[Array], Array], scale: float) -> Array:
    real_values = np.arange(-(2**15), 2**15, dtype=FLOAT64) * scale
    return convert(function(real_values).astype(FLOAT32) / _Q15_SCALE, INT16)
