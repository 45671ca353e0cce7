"""Validation of a whole graph: each operand has one source, and the operations are acyclic."""

import heapq
from collections import defaultdict
from collections.abc import Sequence

from nnjit.nnapi.enums import OperandType
from nnjit.nnapi.graph import Graph, Lifetime, Operand, Operation
from nnjit.nnapi.validation.checker import check_operation
from nnjit.support.errors import InvalidModelError

_COMPUTED_LIFETIMES = (Lifetime.TEMPORARY, Lifetime.OUTPUT)


def build_validated_graph(
    operands: Sequence[Operand], operations: Sequence[Operation], inputs: Sequence[int], outputs: Sequence[int]
) -> Graph:
    """Return the graph, or raise an error that names the first violated rule."""
    if not operations:
        raise InvalidModelError("a model needs at least one operation")
    if not outputs:
        raise InvalidModelError("a model needs at least one output; set it with identify_inputs_and_outputs")
    _check_lifetimes(operands, inputs, Lifetime.INPUT)
    _check_lifetimes(operands, outputs, Lifetime.OUTPUT)
    for operand in operands:
        _check_complete(operand)
    for operation in operations:  # Check again, since operands may have received scales or models.
        check_operation(operation, operands)
    ordered = _sort_topologically(operations, _find_producers(operands, operations))
    depth = max((operand.model.depth + 1 for operand in operands if operand.model), default=0)
    return Graph(tuple(operands), ordered, tuple(inputs), tuple(outputs), depth)


def _check_lifetimes(operands: Sequence[Operand], indices: Sequence[int], lifetime: Lifetime) -> None:
    for index in indices:
        operand = operands[index]
        if operand.lifetime != lifetime:
            raise InvalidModelError(f"{operand} is both {lifetime.value} and {operand.lifetime.value}")


def _check_complete(operand: Operand) -> None:
    if operand.type == OperandType.MODEL and operand.lifetime != Lifetime.MODEL:
        raise InvalidModelError(f"{operand} refers to no model; set it with set_operand_model")
    if operand.type == OperandType.TENSOR_QUANT8_SYMM_PER_CHANNEL and operand.channels is None:
        raise InvalidModelError(f"{operand} has no scales; set them with set_operand_channel_scales")


def _find_producers(operands: Sequence[Operand], operations: Sequence[Operation]) -> dict[int, Operation]:
    """Return the single operation that writes each computed operand."""
    producers: dict[int, Operation] = {}
    for operation in operations:
        for index in operation.outputs:
            operand = operands[index]
            if operand.lifetime not in _COMPUTED_LIFETIMES:
                raise InvalidModelError(f"{operation} writes {operand}, which is {operand.lifetime.value}")
            if index in producers:
                raise InvalidModelError(f"{operand} is written twice: by {producers[index]} and by {operation}")
            producers[index] = operation
    for operand in operands:
        if operand.lifetime in _COMPUTED_LIFETIMES and operand.index not in producers:
            raise InvalidModelError(f"{operand} is {operand.lifetime.value}, but no operation writes it")
    return producers


def _sort_topologically(operations: Sequence[Operation], producers: dict[int, Operation]) -> tuple[Operation, ...]:
    """Sort `operations` topologically, preferring the order in which they were added."""
    dependencies = [
        {producers[index].index for index in operation.inputs if index in producers} for operation in operations
    ]
    dependents = defaultdict(list)
    for dependent, predecessors in enumerate(dependencies):
        for predecessor in predecessors:
            dependents[predecessor].append(dependent)

    ready = [index for index, predecessors in enumerate(dependencies) if not predecessors]
    ordered = []
    while ready:
        predecessor = heapq.heappop(ready)
        ordered.append(operations[predecessor])
        for dependent in dependents[predecessor]:
            dependencies[dependent].remove(predecessor)
            if not dependencies[dependent]:
                heapq.heappush(ready, dependent)
    if len(ordered) < len(operations):
        raise InvalidModelError(
            f"the graph has a cycle: {operations[_find_operation_on_cycle(dependencies)]} depends on its own result"
        )
    return tuple(ordered)


def _find_operation_on_cycle(dependencies: Sequence[set[int]]) -> int:
    """Return the index of an operation that is on a cycle, as opposed to one that only depends on a cycle."""
    index = next(index for index, predecessors in enumerate(dependencies) if predecessors)
    visited = set()
    while index not in visited:
        visited.add(index)
        index = min(dependencies[index])
    return index
