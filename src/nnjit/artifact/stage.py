"""How a compiled graph connects to the tensors and the state of its program."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from nnjit.ir import Array, TensorType, Value

type ShapePattern = tuple[int | None, ...]
"""A shape with None for each dynamic size."""

type TensorTable = dict[int, Array | Value | None]
"""The known tensors of a running program: an array, a constant that was folded, or None if omitted."""


class StateInput(NamedTuple):
    type: TensorType  # its shape is a ShapePattern
    initial: Array | None
    is_updated: bool  # the graph overwrites the array, after every check has passed


@dataclass(frozen=True)
class StageInterface:
    """A stage is a run of operators that compile to one graph.

    The graph takes `inputs`, then `state_inputs`. It returns `outputs`, then `state_outputs`.
    """

    stop: int  # the position of the first operator after the stage
    is_whole_program: bool  # then `inputs` and `outputs` are the program's, without the omitted inputs
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    state_inputs: Mapping[Hashable, StateInput]
    state_outputs: tuple[Hashable, ...]  # variables that change type, and so cannot be updated in place
    specialized_contents: Mapping[int, bytes]  # by position in `inputs`
    folded_outputs: Mapping[int, Value]
    consulted_tensors: frozenset[int]  # those whose types, or whose absence, the graph depends on
    has_unpredictable_sizes: bool  # if false, tracing for the inputs of a mispredicted run gives a stage that fits
    is_stopped_by_error: bool = False  # the next operator failed on the traced sizes, and may not on others

    def collect_state(self, state: Mapping[Hashable, Any]) -> dict[Hashable, Array] | None:
        """Return the arrays of `state_inputs`, or None if a variable has another type than it was compiled for."""
        arrays = {}
        for key, (expected, initial, _) in self.state_inputs.items():
            stored = state.get(key)
            array = stored if stored is not None and _has_type(stored, expected) else initial
            if array is None:
                return None
            arrays[key] = array
        return arrays


def _has_type(array: Array, expected: TensorType) -> bool:
    sizes = zip(expected.shape, array.shape, strict=True)
    return (array.dtype, array.ndim) == (expected.dtype, len(expected.shape)) and all(a in (None, b) for a, b in sizes)
