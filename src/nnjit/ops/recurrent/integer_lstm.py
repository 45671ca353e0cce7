"""An LSTM with 8-bit inputs, weights and outputs, and 16-bit gates and cell state."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nnjit import prims
from nnjit.ir import INT8, INT16, INT32, INT64, Array, DType, Value
from nnjit.ops import fixed_point
from nnjit.ops.layers import requantize_int64
from nnjit.ops.quantization import (
    Activation,
    QuantizedType,
    Tensor,
    multiply_by_factor,
    requantize_accumulator,
    saturate,
)
from nnjit.ops.recurrent.integer_arithmetic import (
    GATE_INTEGER_BITS,
    GATE_SCALE,
    RAW_INT16,
    clip_quantized,
    compute_effective_scale,
    get_integer_bits,
    get_weight_scale,
    matmul_stacked_integers,
)
from nnjit.ops.recurrent.lstm import Gate, Lstm
from nnjit.prims import X
from nnjit.support.errors import InvalidModelError, UnsupportedError

Q15_ONE = 2**15 - 1  # The Q15 value nearest to 1.
NORM_FRACTION_BITS = 10  # The fraction bits of a normalised preactivation.

_MAX_TANH_INTEGER_BITS = 6  # With more, tanh saturates to 1 or -1.


@dataclass(frozen=True)
class QuantizedLstm(Lstm):
    """The operand types and the cell update that both integer LSTMs share."""

    def get_operand_types(self) -> Mapping[str, tuple[DType, ...]]:
        int8_operands = dict.fromkeys(("input", "weights", "recurrent", "aux"), (INT8,))
        return int8_operands | dict.fromkeys(("peephole", "norm", "cell"), (INT16,)) | {"bias": (INT32,)}

    @cached_property
    def cell_integer_bits(self) -> int:
        bits = get_integer_bits("cell_state", self.cell_state.scale)
        if not 0 <= bits <= 15:
            raise UnsupportedError(f"the scale of cell_state must be in [2**-15, 1], not {self.cell_state.scale:g}")
        return bits

    def update_cell(self, cell: Value, forget_gate: Value, cell_gate: Value, input_gate: Value | None) -> Value:
        updated = _update_cell(
            cell,
            forget_gate,
            cell_gate,
            Q15_ONE - forget_gate if input_gate is None else input_gate,
            self.cell_integer_bits,
        )
        return clip_quantized(updated, self.cell_clip, self.cell_state.scale)

    def requantize_projection(self, accumulators: Value, hidden_scale: float, projection: Tensor) -> Value:
        """Convert the product of the hidden state and `projection` to the output."""
        if self.weights.projection_bias:
            accumulators = accumulators + self.weights.projection_bias.value.cast(accumulators.dtype)
        output = self.output_state.quantized_type
        output_factor = np.array(compute_effective_scale(get_weight_scale(projection), hidden_scale, output.scale))
        result = (requantize_int64 if accumulators.dtype == INT64 else requantize_accumulator)(
            accumulators, output_factor, output, Activation.NONE
        )
        return clip_quantized(result, self.projection_clip, output.scale)


@dataclass(frozen=True)
class IntegerLstm(QuantizedLstm):
    preactivation_scales: Mapping[str, float]  # By gate name. Used only with layer normalisation.
    hidden: QuantizedType  # The type of the output before its projection.
    scales_variance_floor: bool  # Whether a variance of 0 is replaced by a multiple of the norm scale, or by 1.

    def project_inputs(self, x: Tensor, aux: Tensor | None) -> Value:
        matrices = [gate.weights for gate in self.gates]
        accumulators = matmul_stacked_integers(x, matrices)
        if (bias := self.get_input_bias()) is not None:
            accumulators = accumulators + bias
        return requantize_accumulator(accumulators, self._compute_factors(x, matrices), RAW_INT16)

    def add_recurrent_projection(self, input_projection: Value, output: Value) -> Value:
        previous_output, matrices = self.output_state._replace(value=output), [gate.recurrent for gate in self.gates]
        return _add_saturating(
            input_projection,
            multiply_by_factor(
                matmul_stacked_integers(previous_output, matrices), self._compute_factors(previous_output, matrices)
            ),
        )

    def activate_gate(self, gate: Gate, preactivation: Value, cell: Value) -> Value:
        if gate.peephole:
            peephole_factor = compute_effective_scale(
                2.0 ** (self.cell_integer_bits - 15),
                get_weight_scale(gate.peephole),
                self._get_preactivation_scale(gate),
            )
            preactivation = _add_saturating(
                preactivation, multiply_by_factor(multiply_widening(cell, gate.peephole.value), peephole_factor)
            )
        if gate.norm:
            variance_floor = (
                int(min(compute_effective_scale(10_000, gate.norm.scale, 1), 2**30))
                if self.scales_variance_floor
                else 1
            )
            weighted = _apply_norm_weights(
                _standardize(preactivation, variance_floor), gate.norm.value, gate.bias.value
            )
            preactivation = requantize_accumulator(weighted, gate.norm.scale / GATE_SCALE, RAW_INT16)
        return (fixed_point.tanh if gate.name == "cell" else fixed_point.logistic)(preactivation, GATE_INTEGER_BITS)

    def compute_output(self, cell: Value, output_gate: Value) -> Value:
        bits = min(self.cell_integer_bits, _MAX_TANH_INTEGER_BITS)
        if bits < self.cell_integer_bits:
            cell = fixed_point.saturating_shift(cell, self.cell_integer_bits - bits)
        gated_output = multiply_widening(output_gate, fixed_point.tanh(cell, bits))
        hidden_factor = compute_effective_scale(2.0**-15, 2.0**-15, self.hidden.scale)
        projection = self.weights.projection
        if projection is None:
            return requantize_accumulator(gated_output, hidden_factor, self.hidden)
        # Before a projection, both formats subtract the zero point. That determines where values saturate.
        offset = -self.hidden.zero_point
        hidden = saturate(multiply_by_factor(gated_output, hidden_factor) + offset, INT8)
        row_sums = prims.reduce(projection.value, "add", 1, keep_axes=False)
        return self.requantize_projection(
            prims.matmul(hidden, projection.value) - row_sums * offset, self.hidden.scale, projection
        )

    def _get_preactivation_scale(self, gate: Gate) -> float:
        if not gate.norm:
            return GATE_SCALE
        if not self.preactivation_scales[gate.name] > 0:
            raise InvalidModelError(
                f"the {gate.name} gate's intermediate scale must be positive, not "
                f"{self.preactivation_scales[gate.name]}"
            )
        return self.preactivation_scales[gate.name]

    def _compute_factors(self, x: Tensor, matrices: Sequence[Tensor]) -> Array:
        pairs = zip(matrices, self.gates, strict=True)
        factors = [
            compute_effective_scale(get_weight_scale(matrix), x.scale, self._get_preactivation_scale(gate))
            for matrix, gate in pairs
        ]
        return np.repeat(factors, self.cell_count)


@prims.fused
def multiply_widening(a: X, b: X) -> X:
    return a.cast(INT32) * b.cast(INT32)


@prims.fused
def _add_saturating(preactivation: X, term: X) -> X:
    return saturate(preactivation.cast(INT32) + term, INT16)


@prims.fused
def _update_cell(cell: X, forget_gate: X, cell_gate: X, input_gate: X, cell_integer_bits: int) -> X:
    retained = prims.rounding_shift(multiply_widening(forget_gate, cell), 15)
    return saturate(
        retained + prims.rounding_shift(multiply_widening(input_gate, cell_gate), 15 + cell_integer_bits), INT16
    )


def _standardize(x: Value, variance_floor: int) -> Value:
    """Normalise each row. Both formats truncate 1 / count, so the variance is exact only for a power of two."""
    count, unit = x.shape[1], 1 << NORM_FRACTION_BITS
    int64_values = x.cast(INT64)
    mean = prims.reduce(int64_values, "add", 1) * unit / count
    variance = (
        (prims.reduce(int64_values * int64_values, "add", 1) * (unit**2 // count) - mean * mean) / unit**2
    ).cast(INT32)
    multiplier, shift = fixed_point.inverse_sqrt(prims.select(variance < 1, variance_floor, variance))
    return prims.rescale(x.cast(INT32) * unit - mean.cast(INT32), multiplier, shift)


@prims.fused
def _apply_norm_weights(x: X, weights: X, bias: X) -> X:
    return prims.rounding_shift(x * weights.cast(INT32) + bias, NORM_FRACTION_BITS)
