"""The NNAPI model builder."""

import operator
import os
from collections.abc import Iterable
from dataclasses import replace
from enum import IntEnum
from typing import TYPE_CHECKING, Any, Literal, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike

from nnjit.api.compiled import CompiledModel, Precision
from nnjit.nnapi.enums import OperandType, OperationType, ResultCode
from nnjit.nnapi.graph import ChannelScales, Graph, Lifetime, Operand, Operation
from nnjit.nnapi.lowering import lower_graph
from nnjit.nnapi.registry import OPERATOR_REGISTRY
from nnjit.nnapi.validation.checker import check_operation
from nnjit.nnapi.validation.operands import check_channel_scales, check_operand, make_constant_value
from nnjit.nnapi.validation.structure import build_validated_graph
from nnjit.support import limits
from nnjit.support.errors import InvalidModelError

if TYPE_CHECKING:
    from nnjit.export import ExportResult


class Model:
    """An NNAPI model: add its operands and operations, `finish` it, then `compile` it.

    Each method mirrors one of NNAPI's `ANeuralNetworksModel_` functions. A call that raises leaves the model unchanged,
    except that a failed `finish` makes it immutable.
    """

    def __init__(self) -> None:
        self._operands: list[Operand] = []
        self._operations: list[Operation] = []
        self._inputs: tuple[int, ...] = ()
        self._outputs: tuple[int, ...] = ()
        self._is_immutable = self._is_relaxed = False
        self._graph: Graph | None = None

    def add_operand(
        self, type: OperandType | str | int, dims: Iterable[int] = (), scale: float = 0.0, zero_point: int = 0
    ) -> int:
        """Add an operand and return its index. In `dims`, 0 is an unknown size and `[]` a tensor's unknown rank."""
        self._check_unfinished()
        operand = Operand(
            index=len(self._operands),
            type=_to_enum_member(OperandType, type),
            dims=_to_integers(dims, "dimensions"),
            scale=_to_float32([scale], "scale")[0],
            zero_point=_to_integers([zero_point], "zero_point")[0],
        )
        check_operand(operand)
        self._operands.append(operand)
        return operand.index

    def set_operand_value(self, index: int, value: ArrayLike | bytes | None) -> None:
        """Make the operand a constant, or with None an omitted optional operand.

        The value is copied. It is bytes, Python numbers, or an array of the operand's dtype and size in any shape.
        """
        self._check_unfinished()
        operand = self.get_operand(index)
        if value is None:
            self._update_operand(operand, lifetime=Lifetime.NO_VALUE, value=None, model=None)
        else:
            self._update_operand(operand, lifetime=Lifetime.CONSTANT, value=make_constant_value(operand, value))

    def set_operand_channel_scales(self, index: int, dim: int, scales: Iterable[float]) -> None:
        """Give a TENSOR_QUANT8_SYMM_PER_CHANNEL operand one scale for each index along `dim`."""
        self._check_unfinished()
        operand = self.get_operand(index)
        channels = ChannelScales(_to_integers([dim], "dim")[0], _to_float32(scales, "scales"))
        check_channel_scales(operand, channels)
        self._update_operand(operand, channels=channels)

    def set_operand_model(self, index: int, model: Model) -> None:
        """Make a MODEL operand refer to a finished model, for IF and WHILE."""
        self._check_unfinished()
        if not isinstance(model, Model):
            raise InvalidModelError(f"model must be an nnapi.Model, not {type(model).__name__}")
        graph = model.graph
        operand = self.get_operand(index)
        if operand.type != OperandType.MODEL:
            raise InvalidModelError(f"{operand}: only a MODEL operand can refer to a model")
        limits.NESTING.check(graph.depth + 1, "a model that refers to models")
        self._update_operand(operand, lifetime=Lifetime.MODEL, model=graph)

    def add_operation(self, type: OperationType | str | int, inputs: Iterable[int], outputs: Iterable[int]) -> None:
        """Add an operation on the operands with these indices. Operations may be added in any order."""
        self._check_unfinished()
        operation_type = _to_enum_member(OperationType, type)
        operation = Operation(
            len(self._operations), operation_type, self._check_indices(inputs), self._check_indices(outputs)
        )
        check_operation(operation, self._operands)
        limits.OPERATORS.check(operation.index + 1, "the model")
        self._operations.append(operation)

    def identify_inputs_and_outputs(self, inputs: Iterable[int], outputs: Iterable[int]) -> None:
        """Select the operands that are the arguments and the results of a run, in order."""
        self._check_unfinished()
        inputs, outputs = self._check_indices(inputs), self._check_indices(outputs)
        if self._inputs or self._outputs:
            raise InvalidModelError("the model's inputs and outputs are already identified")
        roles: dict[int, Lifetime] = {}
        for indices, role in ((inputs, Lifetime.INPUT), (outputs, Lifetime.OUTPUT)):
            for index in indices:
                operand = self._operands[index]
                current_role = roles.get(index, operand.lifetime)
                if current_role != Lifetime.TEMPORARY:
                    raise InvalidModelError(
                        f"{operand} cannot become {role.value}, because it is already {current_role.value}"
                    )
                roles[index] = role
        for index, role in roles.items():
            self._update_operand(self._operands[index], lifetime=role)
        self._inputs, self._outputs = inputs, outputs

    def relax_float32(self, allow: bool) -> None:
        """Allow float32 to be computed with float16's precision. `compile` then defaults to precision="relaxed"."""
        self._check_unfinished()
        self._is_relaxed = bool(allow)

    def finish(self) -> None:
        """Validate the graph and make the model immutable."""
        self._check_unfinished()
        self._is_immutable = True
        self._graph = build_validated_graph(self._operands, self._operations, self._inputs, self._outputs)
        self._graph = replace(self._graph, is_relaxed=self._is_relaxed)

    def supported_operations(self) -> list[bool]:
        """Return whether each operation is supported, in the order of adding. All devices give the same answer."""
        operations = sorted(self.graph.operations, key=lambda operation: operation.index)
        return [operation.type.name in OPERATOR_REGISTRY for operation in operations]

    def compile(
        self,
        threads: int | None = None,
        backend: Literal["native", "reference"] = "native",
        cache: bool | str | os.PathLike[str] = True,
        *,
        precision: Precision | None = None,
    ) -> CompiledModel:
        """Compile the finished model, as `nnjit.Model.compile` does."""
        return lower_graph(self.graph).compile(threads, backend, cache=cache, precision=precision)

    def export(self, directory: str | os.PathLike[str], name: str = "model", **options: Any) -> ExportResult:
        """Write the finished model as a C library. The options are those of `nnjit.Model.export`."""
        return lower_graph(self.graph).export(directory, name, **options)

    def get_operand(self, index: int) -> Operand:
        """Return the operand at `index`."""
        (valid_index,) = self._check_indices([index])
        return self._operands[valid_index]

    @property
    def graph(self) -> Graph:
        """The finished model's operands and operations."""
        if self._graph is None:
            reason = "finish failed" if self._is_immutable else "call finish first"
            raise InvalidModelError(f"the model is not finished: {reason}", code=ResultCode.BAD_STATE)
        return self._graph

    def _check_unfinished(self) -> None:
        if self._is_immutable:
            raise InvalidModelError("the model is immutable after finish", code=ResultCode.BAD_STATE)

    def _check_indices(self, values: Iterable[int]) -> tuple[int, ...]:
        indices = _to_integers(values, "operand indices")
        for index in indices:
            if not 0 <= index < len(self._operands):
                raise InvalidModelError(f"operand index {index} is out of range [0, {len(self._operands)})")
        return indices

    def _update_operand(self, operand: Operand, **changes: Any) -> None:
        self._operands[operand.index] = replace(operand, **changes)


def _to_enum_member[Member: IntEnum](enum: type[Member], key: str | int) -> Member:
    try:
        return enum[key] if isinstance(key, str) else enum(key)
    except KeyError, ValueError:
        raise InvalidModelError(f"{key!r} is not an {enum.__name__} of NNAPI") from None


def _to_integers(values: Iterable[SupportsIndex], name: str) -> tuple[int, ...]:
    try:
        return tuple(operator.index(value) for value in values)
    except TypeError:
        raise InvalidModelError(f"expected integers for {name}, but got {values!r}") from None


def _to_float32(values: Iterable[float], name: str) -> tuple[float, ...]:
    """Round `values` to float32. NNAPI stores scales in float32, and quantised results depend on their exact values."""
    try:
        with np.errstate(over="ignore"):
            return tuple(float(np.float32(float(value))) for value in values)
    except TypeError, ValueError, OverflowError:
        raise InvalidModelError(f"expected real numbers for {name}, but got {values!r}") from None
