"""An LSTM that computes in float32. Its weights may be quantised to 8 bits."""

from collections.abc import Mapping
from dataclasses import dataclass

from nnjit import prims
from nnjit.ir import FLOAT32, DType, Value
from nnjit.ops.quantization import Tensor
from nnjit.ops.recurrent.float_arithmetic import (
    WEIGHT_TYPES,
    RecurrentActivation,
    add_bias,
    dequantize_weights,
    matmul_stacked,
)
from nnjit.ops.recurrent.lstm import Gate, Lstm

_VARIANCE_FLOOR = 1e-8


@dataclass(frozen=True)
class FloatLstm(Lstm):
    activation: RecurrentActivation

    def get_operand_types(self) -> Mapping[str, tuple[DType, ...]]:
        weights = dict.fromkeys(("weights", "recurrent", "peephole", "aux"), WEIGHT_TYPES)
        return weights | dict.fromkeys(("bias", "norm", "input", "cell"), (FLOAT32,))

    def project_inputs(self, x: Tensor, aux: Tensor | None) -> Value:
        preactivations = matmul_stacked(x.value, [gate.weights for gate in self.gates])
        if (bias := self.get_input_bias()) is not None:
            preactivations = preactivations + bias
        if aux is not None:
            preactivations = preactivations + matmul_stacked(aux.value, [gate.aux for gate in self.gates if gate.aux])
        return preactivations

    def add_recurrent_projection(self, input_projection: Value, output: Value) -> Value:
        recurrent = [gate.recurrent for gate in self.gates]
        if all(weights.rank == 2 for weights in recurrent):
            return input_projection + matmul_stacked(output, recurrent)
        # Recurrent weights of rank 1 are the diagonal of a matrix.
        parts = [
            output * dequantize_weights(weights) if weights.rank == 1 else matmul_stacked(output, [weights])
            for weights in recurrent
        ]
        return input_projection + prims.concatenate(parts, 1)

    def activate_gate(self, gate: Gate, preactivation: Value, cell: Value) -> Value:
        if gate.peephole:
            preactivation = preactivation + cell * dequantize_weights(gate.peephole)
        if gate.norm:
            preactivation = _standardize(preactivation) * gate.norm.value + gate.bias.value
        return self.activation.apply(preactivation) if gate.name == "cell" else prims.logistic(preactivation)

    def update_cell(self, cell: Value, forget_gate: Value, cell_gate: Value, input_gate: Value | None) -> Value:
        gated_input = cell_gate * (1 - forget_gate if input_gate is None else input_gate)
        return _clip(forget_gate * cell + gated_input, self.cell_clip)

    def compute_output(self, cell: Value, output_gate: Value) -> Value:
        hidden = output_gate * self.activation.apply(cell)
        if self.weights.projection is None:
            return hidden
        projected = add_bias(matmul_stacked(hidden, [self.weights.projection]), self.weights.projection_bias)
        return _clip(projected, self.projection_clip)


def _standardize(x: Value) -> Value:
    deviation = x - prims.reduce(x, "add", 1) / x.shape[1]
    variance = prims.reduce(deviation * deviation, "add", 1) / x.shape[1]
    return deviation * (1 / prims.sqrt(variance + _VARIANCE_FLOOR))


def _clip(x: Value, clip: float) -> Value:
    return prims.clamp(x, -clip, clip) if clip else x
