"""Finds a model's layers, and runs variants of the model that output each layer's result."""

import dataclasses
import difflib
from collections.abc import Mapping
from typing import NamedTuple

from nnjit import Model
from nnjit.ir import Array, Shape
from nnjit.ir.program import Operator, Program
from nnjit.tools.inference.model_context import ModelContext


class Producer(NamedTuple):
    operator_name: str
    result_index: int


def find_output_producers(model: Model) -> list[Producer | None]:
    """Return the producer of each output, or None for an output that is a constant or an input."""
    producers = {
        tensor: Producer(operator.name, index)
        for operator in model.program.operators
        for index, tensor in enumerate(operator.outputs)
    }
    return [producers.get(tensor) for tensor in model.program.outputs]


def find_layers(program: Program) -> dict[int, Operator]:
    """Map each numeric tensor that depends on an input or on state to its operator, in execution order."""
    non_constant = set(program.inputs)
    layers: dict[int, Operator] = {}
    for operator in program.operators:
        if operator.has_state or not non_constant.isdisjoint(operator.inputs):
            non_constant.update(operator.outputs)
            layers |= {tensor: operator for tensor in operator.outputs if program.tensors[tensor].dtype.kind in "biufc"}
    return layers


def expose_all_layers(model: Model) -> Model:
    return model.with_outputs(list(find_layers(model.program)))


def run_all_layers(context: ModelContext, inputs: list[Array]) -> dict[int, Array]:
    model = expose_all_layers(context.model)
    return dict(zip(model.program.outputs, context.compile(model).run(*inputs), strict=True))


def run_layers_in_isolation(
    context: ModelContext, inputs: list[Array], substitutes: Mapping[int, Array]
) -> dict[int, Array]:
    """Return each layer's result when it reads `substitutes` instead of the results of earlier layers."""
    program = context.model.program
    new_inputs = {tensor: len(program.tensors) + offset for offset, tensor in enumerate(substitutes)}
    new_tensors = [dataclasses.replace(program.tensors[tensor], shape=None) for tensor in substitutes]
    operators = [
        dataclasses.replace(
            operator,
            inputs=tuple(None if tensor is None else new_inputs.get(tensor, tensor) for tensor in operator.inputs),
        )
        for operator in program.operators
    ]
    isolated = dataclasses.replace(
        program,
        tensors=[*program.tensors, *new_tensors],
        operators=operators,
        inputs=(*program.inputs, *new_inputs.values()),
        outputs=tuple(substitutes),
    )
    return dict(zip(substitutes, context.compile(Model(isolated)).run(*inputs, *substitutes.values()), strict=True))


def match_layers(
    program: Program, values: Mapping[int, Array], other_program: Program, other_values: Mapping[int, Array]
) -> dict[int, int]:
    """Map the tensors of `program` to those of `other_program`, which is another form of the same network.

    The two sequences of (operator, shape) are aligned, and an equal tensor name overrides the alignment.
    """
    keys, other_keys = _get_layer_keys(program, values), _get_layer_keys(other_program, other_values)
    tensors, other_tensors = list(keys), list(other_keys)
    matcher = difflib.SequenceMatcher(None, list(keys.values()), list(other_keys.values()), autojunk=False)
    matches = {
        tensors[block.a + offset]: other_tensors[block.b + offset]
        for block in matcher.get_matching_blocks()
        for offset in range(block.size)
    }
    other_by_name = {(other_program.tensors[tensor].name, key): tensor for tensor, key in other_keys.items()}
    for tensor, key in keys.items():
        name = program.tensors[tensor].name
        if name and (name, key) in other_by_name:
            matches[tensor] = other_by_name[name, key]
    return matches


def _get_layer_keys(program: Program, values: Mapping[int, Array]) -> dict[int, tuple[str, Shape]]:
    return {tensor: (operator.name, values[tensor].shape) for tensor, operator in find_layers(program).items()}
