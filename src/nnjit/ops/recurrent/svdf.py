"""SVDF: a feature filter on each time step, followed by a time filter over the recent feature outputs."""

from dataclasses import dataclass

from nnjit import prims
from nnjit.ir import FLOAT32, INT8, INT16, INT32, DType, Value
from nnjit.ops.quantization import QuantizedType, Tensor, requantize_accumulator
from nnjit.ops.recurrent.float_arithmetic import (
    WEIGHT_TYPES,
    RecurrentActivation,
    add_bias,
    dequantize_weights,
    matmul_stacked,
)
from nnjit.ops.recurrent.integer_arithmetic import RAW_INT16, compute_effective_scale, matmul_stacked_integers
from nnjit.ops.recurrent.operands import get_matrix_shape
from nnjit.ops.validation import check_dtype, check_shape
from nnjit.support.errors import InvalidModelError


@dataclass(frozen=True)
class Svdf:
    """The state holds a time window for each filter, oldest entry first. Each output sums `rank` filters."""

    feature_weights: Tensor
    time_weights: Tensor
    bias: Tensor | None
    state: Tensor
    rank: int
    shifts_state_after_step: bool  # Whether the oldest entry is dropped after a step, or before the next one.

    def run_float(self, x: Tensor, activation: RecurrentActivation) -> tuple[Value, Value]:
        """Return the output and the next state."""
        self._check_operands(x, [(FLOAT32,), WEIGHT_TYPES, WEIGHT_TYPES, (FLOAT32,), (FLOAT32,)])
        window, state = self._advance_state(matmul_stacked(x.value, [self.feature_weights]))
        return activation.apply(self._reduce_rank(window * dequantize_weights(self.time_weights))), state

    def run_integer(self, x: Tensor, output: QuantizedType) -> tuple[Value, Value]:
        """Return the output, which has no activation, and the next state."""
        self._check_operands(x, [(INT8,), (INT8,), (INT16,), (INT32,), (INT16,)])
        state_factor = compute_effective_scale(x.scale, self.feature_weights.scale, self.state.scale)
        window, state = self._advance_state(
            requantize_accumulator(matmul_stacked_integers(x, [self.feature_weights]), state_factor, RAW_INT16)
        )
        accumulators = self._reduce_rank(window.cast(INT32) * self.time_weights.value.cast(INT32))
        return requantize_accumulator(
            accumulators, compute_effective_scale(self.state.scale, self.time_weights.scale, output.scale), output
        ), state

    def _advance_state(self, features: Value) -> tuple[Value, Value]:
        """Return the time windows that end in `features`, and the next state."""
        stored = prims.reshape(self.state.value, (features.shape[0], *self.time_weights.shape))
        history = (
            prims.slice_axis(stored, 2, None, -1)
            if self.shifts_state_after_step
            else prims.slice_axis(stored, 2, 1, None)
        )
        next_state = window = prims.concatenate([history, prims.reshape(features, (*features.shape, 1))], 2)
        if self.shifts_state_after_step:
            next_state = prims.pad(prims.slice_axis(window, 2, 1, None), [(0, 0), (0, 0), (0, 1)])
        return window, prims.reshape(next_state, self.state.shape)

    def _reduce_rank(self, terms: Value) -> Value:
        batch, filter_count, memory_size = terms.shape
        by_unit = prims.reshape(terms, (batch, filter_count // self.rank, self.rank * memory_size))
        return add_bias(prims.reduce(by_unit, "add", 2, keep_axes=False), self.bias)

    def _check_operands(self, x: Tensor, types: list[tuple[DType, ...]]) -> None:
        batch, features = get_matrix_shape("input", x)
        filter_count, memory_size = get_matrix_shape("time_weights", self.time_weights)
        if self.rank < 1 or filter_count % self.rank:
            raise InvalidModelError(f"rank must be a divisor of the {filter_count} filters, not {self.rank}")
        operands = [
            ("input", x, x.shape),
            ("feature_weights", self.feature_weights, (filter_count, features)),
            ("time_weights", self.time_weights, (filter_count, memory_size)),
            ("bias", self.bias, (filter_count // self.rank,)),
            ("state", self.state, (batch, filter_count * memory_size)),
        ]
        for (name, tensor, shape), allowed in zip(operands, types, strict=True):
            check_shape(tensor, name, *shape)
            check_dtype(tensor, name, *allowed)
