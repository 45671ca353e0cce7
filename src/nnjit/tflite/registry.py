"""The registry of .tflite operators: the tensors that each one accepts, and the function that lowers it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from nnjit.frontend.registry import BaseOperatorSpec, OperatorRegistry
from nnjit.tflite.codes import OPERATORS
from nnjit.tflite.node import HostNode, Node

type Arity = int | tuple[int, int | None]
"""An exact tensor count, or the minimum and the maximum."""
type TensorPosition = int | Literal["output"]
"""An input index, or the first output."""

ANY_NUMBER: Arity = (0, None)
NUMBERS = "float16 float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64"
ANY_TYPE = f"{NUMBERS} bool complex64 int4 uint4 string"


@dataclass(frozen=True, kw_only=True)
class OperatorSpec(BaseOperatorSpec[Node, HostNode]):
    max_version: int | None = None
    """The newest operator version that is implemented. None accepts every version."""
    inputs: Arity = ANY_NUMBER
    outputs: Arity = ANY_NUMBER
    types: Mapping[TensorPosition, Sequence[str]] = field(default_factory=dict)

    @property
    def is_custom(self) -> bool:
        return self.name not in OPERATORS


OPERATOR_REGISTRY = OperatorRegistry[OperatorSpec]()
register_host_fallback = OPERATOR_REGISTRY.register_host_fallback


def register_operator[Function: Callable[..., Any]](
    name: str,
    *,
    max_version: int = 1,
    inputs: Arity,
    outputs: Arity = 1,
    types: str | Mapping[TensorPosition, str] = "",
    note: str = "",
    has_state: bool = False,
    is_host_operator: bool = False,
) -> Callable[[Function], Function]:
    """Return a decorator that registers a function from a `Node` to its results. Decorators may be stacked.

    `types` lists the allowed types of input 0, or maps input indices and "output" to such lists. An operator that only
    moves or compares elements supports strings by listing "string": it then receives int32 string ids.
    `note` goes into docs/operators.md. Set `has_state` if the function accesses the tracer's state directly.
    With `is_host_operator`, the function is called with a `HostNode` on each run and returns a list of arrays.
    """
    types_by_position: Mapping[TensorPosition, str] = {0: types} if isinstance(types, str) else types

    def register(function: Function) -> Function:
        spec = OperatorSpec(
            name=name,
            max_version=max_version,
            inputs=inputs,
            outputs=outputs,
            types={position: names.split() for position, names in types_by_position.items() if names},
            note=note,
            has_state=has_state,
            lower=None if is_host_operator else function,
            run=function if is_host_operator else None,
        )
        OPERATOR_REGISTRY.add(spec)
        return function

    return register
