"""Custom operators that users implement in Python."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nnjit.frontend import overrides
from nnjit.ir import Array
from nnjit.ir.program import TensorInfo
from nnjit.support.errors import Error, InputError
from nnjit.tflite import flexbuffer
from nnjit.tflite.codes import OPERATORS
from nnjit.tflite.node import HostNode
from nnjit.tflite.records import OMITTED
from nnjit.tflite.registry import OperatorSpec


class CustomOperator(NamedTuple):
    """The declared inputs, outputs and options of one custom operator in a model."""

    inputs: tuple[TensorInfo | None, ...]
    outputs: tuple[TensorInfo, ...]
    raw_options: bytes

    @property
    def options(self) -> dict[str, Any]:
        """The options, decoded from the FlexBuffers map that the converter writes."""
        return flexbuffer.read_map(self.raw_options)


type Implementation = Callable[..., Array | Sequence[Array]]


def custom_operator[Function: Implementation](name: str) -> Callable[[Function], Function]:
    """Register a function as the custom operator `name`, for models that are loaded afterwards.

    The function takes a `CustomOperator` and then the inputs, as read-only arrays. It returns an array or a
    sequence of them, in the types that the model declares. It replaces a custom operator of the same name in nnjit.
    """
    if name in OPERATORS:
        raise InputError(f"{name!r} is a built-in operator, which cannot be replaced")

    def register(function: Function) -> Function:
        overrides.CUSTOM_OPERATORS[name] = OperatorSpec(
            name=name, run=lambda node: _call_implementation(function, node)
        )
        return function

    return register


def _call_implementation(function: Implementation, node: HostNode) -> list[Array]:
    record, tensors = node.context.operator, node.context.tensors
    operator = CustomOperator(
        tuple(None if tensor == OMITTED else tensors[tensor] for tensor in record.inputs),
        tuple(tensors[tensor] for tensor in record.outputs),
        record.custom_options,
    )
    read_only = [None if array is None else np.broadcast_to(array, array.shape) for array in node.arrays]
    try:
        returned = function(operator, *read_only)
    except Error:
        raise
    except Exception as error:
        raise Error(f"the registered function raised {error!r}") from error
    return [np.asarray(result) for result in (returned if isinstance(returned, list | tuple) else [returned])]
