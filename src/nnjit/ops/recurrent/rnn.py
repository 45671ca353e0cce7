"""The simple RNN layer: state = activation(x * weights + state * recurrent + bias)."""

from dataclasses import dataclass

from nnjit import prims
from nnjit.ir import FLOAT32, Value
from nnjit.ops.quantization import Tensor
from nnjit.ops.recurrent.float_arithmetic import WEIGHT_TYPES, RecurrentActivation, matmul_stacked
from nnjit.ops.recurrent.operands import get_matrix_shape, reshape_state
from nnjit.ops.validation import check_dtype, check_shape


@dataclass(frozen=True)
class Rnn:
    weights: Tensor
    recurrent: Tensor
    bias: Tensor
    state: Tensor
    aux_weights: Tensor | None
    activation: RecurrentActivation

    @property
    def has_aux_weights(self) -> bool:
        return self.aux_weights is not None

    def run(self, x: Tensor, aux: Tensor | None, reverse: bool) -> tuple[Value, list[Value]]:
        unit_count, _ = get_matrix_shape("weights", self.weights)
        self._check_operands(x, aux, unit_count)
        input_projection = matmul_stacked(x.value, [self.weights]) + self.bias.value
        if aux and self.aux_weights:
            input_projection = input_projection + matmul_stacked(aux.value, [self.aux_weights])
        state = reshape_state("hidden_state", self.state, (x.shape[1], unit_count))
        (state,), (outputs,) = prims.loop(self._step, [state], [input_projection], reverse)
        return outputs, [prims.reshape(state, self.state.shape)]

    def _step(self, states: list[Value], input_projection: list[Value]) -> tuple[list[Value], list[Value]]:
        state = self.activation.apply(input_projection[0] + matmul_stacked(states[0], [self.recurrent]))
        return [state], [state]

    def _check_operands(self, x: Tensor, aux: Tensor | None, unit_count: int) -> None:
        for name, weights, column_count in [
            ("weights", self.weights, x.shape[2]),
            ("recurrent_weights", self.recurrent, unit_count),
            ("aux_weights", self.aux_weights, (aux or x).shape[2]),
        ]:
            check_shape(weights, name, unit_count, column_count)
            check_dtype(weights, name, *WEIGHT_TYPES)
        check_shape(self.bias, "bias", unit_count)
        float_operands = {"input": x, "aux_input": aux, "bias": self.bias, "hidden_state": self.state}
        for name, tensor in float_operands.items():
            check_dtype(tensor, name, FLOAT32)
