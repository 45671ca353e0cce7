"""A loop over the first axis of some tensors, as in a recurrent layer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from nnjit.ir import Array, Dim, Graph, TensorType, Value, placeholder
from nnjit.ir.primitive import STEP_WORK
from nnjit.ir.symbolic import is_provably_equal
from nnjit.prims.closures import lift_captured_values
from nnjit.prims.multi_result import MultiResultPrimitive, apply_multi_result
from nnjit.prims.views import full, is_empty, reshape
from nnjit.support.errors import InvalidModelError


@dataclass(frozen=True)
class Scan(MultiResultPrimitive):
    """The operands are the carried values, then the sequences, then the values that the body captures.

    The body takes those, with one element of each sequence. It returns the next carried values, then
    one element of each resulting sequence. The results are the last carried values, then those sequences.
    """

    body: Graph
    carried_count: int
    sequence_count: int
    trip_count: Dim
    reverse: bool = False

    def result_types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        initial_types = operands[: self.carried_count]
        carried_types = tuple(x.type for x in self.body.outputs[: self.carried_count])
        if carried_types != initial_types:
            raise InvalidModelError(
                f"the loop body must return the carried types {list(map(str, initial_types))}, "
                f"not {list(map(str, carried_types))}"
            )
        elements = self.body.outputs[self.carried_count :]
        return carried_types + tuple(TensorType(x.dtype, (self.trip_count, *x.shape)) for x in elements)

    def estimate_work(self, result: TensorType, /, *operands: TensorType) -> int:
        return self.trip_count * (STEP_WORK + sum(STEP_WORK + value.work for value in self.body.values))

    def evaluate(self, *operands: Array) -> list[Array]:
        end = self.carried_count + self.sequence_count
        carried, sequences = list(operands[: self.carried_count]), operands[self.carried_count : end]
        results = [np.empty((self.trip_count, *x.shape), x.dtype) for x in self.body.outputs[self.carried_count :]]
        for index in range(self.trip_count)[:: -1 if self.reverse else 1]:
            outputs = self.body.evaluate([*carried, *(x[index, ...] for x in sequences), *operands[end:]])
            carried = outputs[: self.carried_count]
            for result, element in zip(results, outputs[self.carried_count :], strict=True):
                result[index] = element
        return carried + results


type Step = Callable[[list[Value], list[Value]], tuple[Sequence[Value], Sequence[Value]]]


def loop(
    step: Step, carried: Sequence[Value], sequences: Sequence[Value], reverse: bool = False
) -> tuple[list[Value], list[Value]]:
    """`step(carried, elements)` returns (next carried, result elements), and may use any outer value.

    Returns the last carried values and the stacked result elements, which are in the sequences' order.
    """
    trip_count = sequences[0].shape[0]
    if any(x.shape[0] != trip_count for x in sequences):
        raise InvalidModelError(f"sequences have different lengths: {[x.shape[0] for x in sequences]}")
    if is_provably_equal(trip_count, 1):
        next_carried, elements = step(list(carried), [reshape(x, x.shape[1:]) for x in sequences])
        return list(next_carried), [reshape(x, (1, *x.shape)) for x in elements]
    state = [placeholder(x.type) for x in carried]
    current = [placeholder(TensorType(x.dtype, x.shape[1:])) for x in sequences]
    next_carried, elements = step(state, current)
    if any(map(is_empty, sequences)):
        return list(carried), [full((trip_count, *x.shape), 0, x.dtype) for x in elements]
    body, captured = lift_captured_values(current[0].serial_number, state + current, [*next_carried, *elements])
    primitive = Scan(body, len(state), len(current), trip_count, reverse)
    results = apply_multi_result(primitive, *carried, *sequences, *captured)
    return results[: len(state)], results[len(state) :]
