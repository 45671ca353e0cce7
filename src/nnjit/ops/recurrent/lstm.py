"""The structure of an LSTM layer, independent of its arithmetic."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

from nnjit import prims
from nnjit.ir import DType, Value
from nnjit.ops.quantization import Tensor
from nnjit.ops.recurrent.operands import get_matrix_shape, reshape_state
from nnjit.ops.validation import check_dtype, check_shape
from nnjit.support.errors import InvalidModelError

GATES = ("input", "forget", "cell", "output")

# The operand name pattern of each field of Gate.
OPERAND_NAMES = {
    "weights": "input_to_{}_weights",
    "recurrent": "recurrent_to_{}_weights",
    "bias": "{}_gate_bias",
    "peephole": "cell_to_{}_weights",
    "norm": "{}_layer_norm_weights",
    "aux": "aux_input_to_{}_weights",
}


class Gate(NamedTuple):
    name: str
    weights: Tensor
    recurrent: Tensor
    bias: Tensor
    peephole: Tensor | None
    norm: Tensor | None
    aux: Tensor | None


class LstmWeights(NamedTuple):
    """An LSTM's weights. Without an input gate, that gate is 1 minus the forget gate (CIFG)."""

    gates: tuple[Gate, ...]
    projection: Tensor | None
    projection_bias: Tensor | None

    @classmethod
    def from_operands(cls, find_operand: Callable[[str], Tensor | None]) -> Self:
        """Collect the weights. `find_operand` returns the operand of a given name, or None if it is omitted."""
        is_coupled = all(
            find_operand(OPERAND_NAMES[field].format("input")) is None for field in ("weights", "recurrent", "bias")
        )
        names = GATES[1:] if is_coupled else GATES
        for field in ("peephole", "norm", "aux"):
            group = [OPERAND_NAMES[field].format(name) for name in names if (field, name) != ("peephole", "cell")]
            if len({find_operand(operand) is None for operand in group}) > 1:
                raise InvalidModelError(f"{', '.join(group)} must be all present or all omitted")
        weights = cls(
            tuple(_collect_gate(name, find_operand) for name in names),
            find_operand("projection_weights"),
            find_operand("projection_bias"),
        )
        if weights.projection is None and weights.projection_bias is not None:
            raise InvalidModelError("projection_bias is present, but projection_weights is omitted")
        return weights


def _collect_gate(name: str, find_operand: Callable[[str], Tensor | None]) -> Gate:
    def get_required(field: str) -> Tensor:
        operand = OPERAND_NAMES[field].format(name)
        tensor = find_operand(operand)
        if tensor is None:
            raise InvalidModelError(f"{operand} is omitted, but the {name} gate needs it")
        return tensor

    peephole, norm, aux = (find_operand(OPERAND_NAMES[field].format(name)) for field in ("peephole", "norm", "aux"))
    return Gate(name, get_required("weights"), get_required("recurrent"), get_required("bias"), peephole, norm, aux)


@dataclass(frozen=True)
class Lstm(ABC):
    """Subclasses implement the arithmetic. One matmul computes all gates, concatenated along the last axis."""

    weights: LstmWeights
    output_state: Tensor
    cell_state: Tensor
    cell_clip: float  # 0 disables clipping.
    projection_clip: float

    @property
    def gates(self) -> tuple[Gate, ...]:
        return self.weights.gates

    @property
    def has_aux_weights(self) -> bool:
        return self.gates[0].aux is not None

    @property
    def cell_count(self) -> int:
        return get_matrix_shape("input_to_output_weights", self.gates[-1].weights)[0]

    @property
    def output_size(self) -> int:
        projection = self.weights.projection
        return self.cell_count if projection is None else get_matrix_shape("projection_weights", projection)[0]

    def run(self, x: Tensor, aux: Tensor | None, reverse: bool) -> tuple[Value, list[Value]]:
        self._check_operands(x, aux)
        batch = x.shape[1]
        output = reshape_state("output_state", self.output_state, (batch, self.output_size))
        cell = reshape_state("cell_state", self.cell_state, (batch, self.cell_count))
        (output, cell), (outputs,) = prims.loop(self._step, [output, cell], [self.project_inputs(x, aux)], reverse)
        return outputs, [prims.reshape(output, self.output_state.shape), prims.reshape(cell, self.cell_state.shape)]

    def _step(self, states: list[Value], elements: list[Value]) -> tuple[list[Value], list[Value]]:
        output, cell = states
        preactivations = self.add_recurrent_projection(elements[0], output)

        def activate(gate_index: int, cell: Value) -> Value:
            start = gate_index * self.cell_count
            return self.activate_gate(
                self.gates[gate_index], prims.slice_axis(preactivations, 1, start, start + self.cell_count), cell
            )

        # The output gate is last. Its peephole alone reads the updated cell.
        last = len(self.gates) - 1
        gate_values = {self.gates[gate_index].name: activate(gate_index, cell) for gate_index in range(last)}
        cell = self.update_cell(cell, gate_values["forget"], gate_values["cell"], gate_values.get("input"))
        output = self.compute_output(cell, activate(last, cell))
        return [output, cell], [output]

    def _check_operands(self, x: Tensor, aux: Tensor | None) -> None:
        if not (self.cell_clip >= 0 and self.projection_clip >= 0):
            raise InvalidModelError(
                f"cell_clip and projection_clip must not be negative, but are {self.cell_clip} and "
                f"{self.projection_clip}"
            )
        cell_count, output_size, types = self.cell_count, self.output_size, self.get_operand_types()
        column_counts = {"weights": x.shape[2], "recurrent": output_size, "aux": (aux or x).shape[2]}
        for gate in self.gates:
            for field, pattern in OPERAND_NAMES.items():
                operand, name = getattr(gate, field), pattern.format(gate.name)
                is_diagonal = field == "recurrent" and cell_count == output_size and operand.rank == 1
                is_matrix = field in column_counts and not is_diagonal
                check_shape(operand, name, *((cell_count, column_counts[field]) if is_matrix else (cell_count,)))
                check_dtype(operand, name, *types[field])
        check_shape(self.weights.projection, "projection_weights", output_size, cell_count)
        check_shape(self.weights.projection_bias, "projection_bias", output_size)
        check_dtype(self.weights.projection, "projection_weights", *types["weights"])
        check_dtype(self.weights.projection_bias, "projection_bias", *types["bias"])
        check_dtype(x, "input", *types["input"])
        check_dtype(aux, "aux_input", *types["input"])
        check_dtype(self.output_state, "output_state", *types["input"])
        check_dtype(self.cell_state, "cell_state", *types["cell"])

    def get_input_bias(self) -> Value | None:
        """Return the concatenated gate biases, or None with layer normalisation, which adds them afterwards."""
        return None if self.gates[0].norm else prims.concatenate([gate.bias.value for gate in self.gates], 0)

    @abstractmethod
    def get_operand_types(self) -> Mapping[str, tuple[DType, ...]]:
        """Return the allowed dtypes for each field of Gate, and for "input" and "cell"."""

    @abstractmethod
    def project_inputs(self, x: Tensor, aux: Tensor | None) -> Value:
        """Return the inputs' contribution to the gate preactivations, for all time steps."""

    @abstractmethod
    def add_recurrent_projection(self, input_projection: Value, output: Value) -> Value:
        """Add the previous `output`'s contribution to one time step of `project_inputs`."""

    @abstractmethod
    def activate_gate(self, gate: Gate, preactivation: Value, cell: Value) -> Value:
        """Apply a gate's peephole, layer normalisation and activation to its `preactivation`."""

    @abstractmethod
    def update_cell(self, cell: Value, forget_gate: Value, cell_gate: Value, input_gate: Value | None) -> Value: ...

    @abstractmethod
    def compute_output(self, cell: Value, output_gate: Value) -> Value: ...
