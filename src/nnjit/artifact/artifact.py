"""A compiled graph."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nnjit.artifact.plan import PlanHeader, TensorRecord
from nnjit.artifact.target import Target
from nnjit.artifact.weights import Segment
from nnjit.jit.loader import CodeImage


class Assertion(NamedTuple):
    """The integers are operands of the plan, to be evaluated when the assertion has failed."""

    message: Sequence[str | int]
    invalid_value: int
    invalid_value_dtype: str


class LoopInfo(NamedTuple):
    name: str
    has_loop_timeout: bool


class TensorUse(NamedTuple):
    """Determines which arrays may be both an input and an output."""

    dtype: np.dtype[Any]
    time: int  # in the plan's order: an input's last read, or an output's first write
    updated_input: int | None = None  # of an output: the input that it can be computed in place of


@dataclass(frozen=True)
class Artifact:
    target: Target
    code: CodeImage
    plan: NDArray[np.int64]
    segments: Sequence[Segment]  # the first has the small constants, and the WeightStore owns the others
    inputs: Sequence[TensorUse]
    outputs: Sequence[TensorUse]
    assertions: Sequence[Assertion]
    loops: Sequence[LoopInfo]

    def read_header(self) -> PlanHeader:
        return PlanHeader.from_buffer_copy(self.plan.data)

    def read_tensor_records(self) -> Sequence[TensorRecord]:
        """Return those of the inputs, then those of the outputs."""
        records = TensorRecord * (len(self.inputs) + len(self.outputs))
        return records.from_buffer_copy(self.plan.data, len(bytes(PlanHeader())))[:]

    def may_alias(self, input_index: int, output_index: int) -> bool:
        """Return whether one array can be passed as both, with the result that separate arrays would give."""
        output = self.outputs[output_index]
        return output.updated_input == input_index or self.inputs[input_index].time < output.time
