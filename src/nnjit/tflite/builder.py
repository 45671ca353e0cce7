"""Converts the records of a model to a Program."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from nnjit.ir.order import topological_sort
from nnjit.ir.program import Operator, Program, Signature, TensorInfo
from nnjit.support import limits
from nnjit.support.errors import InvalidModelError, UnsupportedError
from nnjit.tflite import bfloat16, binding, tensors
from nnjit.tflite.node import OperatorContext, get_variable_key, make_initial_value
from nnjit.tflite.records import OMITTED, ModelRecord, OperatorRecord, SubgraphRecord


def build_program(model: ModelRecord) -> Program:
    """Return the program of subgraph 0, with the subgraphs that it or a signature uses."""
    entry_points = [0, *(signature.subgraph for signature in model.signatures.values())]
    order = topological_sort(entry_points, lambda index: _iterate_callees(model, index))
    _check_calls(model, order)
    _check_support(model, order)
    builder = _ProgramBuilder(model)
    for index in order:
        builder.add(index)
    setup = tuple(builder.setup)
    is_deterministic = is_repeatable(operator for index in order for operator in model.subgraphs[index].operators)
    exposed = {
        index: bfloat16.add_boundary_casts(builder.programs[index], model.subgraphs[index].tensors)
        for index in entry_points
    }
    programs = {
        index: dataclasses.replace(exposed[index], setup=setup, is_repeatable=is_deterministic)
        for index in entry_points
    }
    signatures = {key: Signature(programs[x.subgraph], x.inputs, x.outputs) for key, x in model.signatures.items()}
    metadata = {name: content.tobytes() for name, content in model.metadata.items()}
    return dataclasses.replace(programs[0], signatures=signatures, metadata=metadata)


def is_repeatable(operators: Iterable[OperatorRecord]) -> bool:
    """Return whether every random operator has a fixed seed. Only the low 32 bits of each seed count."""
    seeded = (operator.options for operator in operators if hasattr(operator.options, "seed"))
    return all((options.seed | options.seed2) & 0xFFFFFFFF for options in seeded)


def get_called_subgraphs(operator: OperatorRecord) -> list[int]:
    options = vars(operator.options)
    single = [index for key, index in options.items() if key.endswith("subgraph_index")]
    return [*single, *options.get("branch_subgraph_indices", ())]


def _iterate_callees(model: ModelRecord, subgraph: int) -> Iterator[int]:
    for position, operator in enumerate(model.subgraphs[subgraph].operators):
        for index in get_called_subgraphs(operator):
            if not 0 <= index < len(model.subgraphs):
                raise InvalidModelError(
                    f"{operator.name} (operator {position}) calls subgraph {index}, but the subgraph count is "
                    f"{len(model.subgraphs)}"
                )
            yield index


def _check_calls(model: ModelRecord, order: Sequence[int]) -> None:
    """Check for recursion and for the size limits. A subgraph counts once for each call, as if it were inlined."""
    depths: dict[int, int] = {}
    sizes: dict[int, int] = {}
    for index in order:
        callees = list(_iterate_callees(model, index))
        if any(callee not in depths for callee in callees):
            raise InvalidModelError(f"subgraph {index} calls itself, directly or through others")
        depths[index] = max((depths[callee] + 1 for callee in callees), default=0)
        sizes[index] = len(model.subgraphs[index].operators) + sum(sizes[callee] for callee in callees)
        limits.NESTING.check(depths[index], f"subgraph {index}")
        limits.OPERATORS.check(sizes[index], f"subgraph {index}")


def _check_support(model: ModelRecord, order: Sequence[int]) -> None:
    locations: dict[str, list[str]] = defaultdict(list)
    for index in sorted(order):
        subgraph, suffix = model.subgraphs[index], f" of subgraph {index}" if index else ""
        for position, operator in enumerate(subgraph.operators):
            if reason := binding.get_unsupported_reason(operator, subgraph.tensors):
                locations[reason].append(f"operator {position}{suffix}")
        for tensor in subgraph.inputs + subgraph.outputs:
            if reason := tensors.get_unsupported_reason(subgraph.tensors[tensor]):
                locations[reason].append(f"tensor {tensor}{suffix}")
    if locations:
        lines = [
            f"  {reason} ({_summarize_locations(reason_locations)})" for reason, reason_locations in locations.items()
        ]
        raise UnsupportedError("\n".join(["the model uses features that nnjit does not support:", *lines]))


def _summarize_locations(locations: Sequence[str]) -> str:
    return ", ".join(locations[:3]) + (f" and {len(locations) - 3} more" if len(locations) > 3 else "")


class _ProgramBuilder:
    """Builds the programs of subgraphs. A subgraph must be added after those that it calls."""

    def __init__(self, model: ModelRecord) -> None:
        self.programs: dict[int, Program] = {}
        self.setup: list[Program] = []
        self._model = model
        self._tensor_reader = tensors.TensorReader()
        self._resource_ids: dict[tuple[str, str], int] = {}
        self._matmul_weight_ids = frozenset(
            id(subgraph.tensors[tensor].data)
            for subgraph in model.subgraphs
            for operator in subgraph.operators
            for tensor in operator.inputs[1:2]
            if operator.name == "FULLY_CONNECTED" and tensor != OMITTED and subgraph.tensors[tensor].data is not None
        )

    def add(self, index: int) -> None:
        subgraph = self._model.subgraphs[index]
        infos = [
            self._tensor_reader.describe(tensor_index, record) for tensor_index, record in enumerate(subgraph.tensors)
        ]
        variables = frozenset(index for index, x in enumerate(subgraph.tensors) if x.is_variable) - set(subgraph.inputs)
        _check_data_flow(subgraph, infos, variables)
        operators = []
        for position, record in enumerate(subgraph.operators):
            programs = {callee: self.programs[callee] for callee in get_called_subgraphs(record)}
            if record.name == "VAR_HANDLE" and not record.is_custom:
                name = (record.options.container, record.options.shared_name)
                self._resource_ids.setdefault(name, len(self._resource_ids))
            context = OperatorContext(
                record, index, subgraph.tensors, infos, variables, programs, self._resource_ids, self._matmul_weight_ids
            )
            operator = binding.bind_operator(context, position)
            if operator.name == "CALL_ONCE" and not record.is_custom:
                self._add_setup(operator, *programs.values())
            else:
                operators.append(operator)
        for tensor in sorted(variables.intersection(subgraph.outputs)):
            operators.append(_make_variable_reader(index, tensor, infos[tensor], len(subgraph.operators)))
        self.programs[index] = Program(infos, operators, subgraph.inputs, subgraph.outputs)

    def _add_setup(self, operator: Operator, program: Program) -> None:
        if program.inputs or program.outputs:
            raise InvalidModelError(f"{operator} calls a subgraph that has inputs or outputs")
        if program not in self.setup:
            self.setup.append(program)


def _make_variable_reader(subgraph: int, tensor: int, info: TensorInfo, index: int) -> Operator:
    """Return an operator that reads the final value of a variable tensor that is a subgraph output."""
    return Operator(
        "READ_VARIABLE",
        index,
        (),
        (tensor,),
        lower=lambda tracer, _: [tracer.get_state(get_variable_key(subgraph, tensor), make_initial_value(info))],
        has_state=True,
    )


def _check_data_flow(subgraph: SubgraphRecord, infos: list[TensorInfo], variables: frozenset[int]) -> None:
    """Check that each tensor is written once, before it is read. An unwritten empty tensor becomes a constant."""
    defined = {
        OMITTED,
        *subgraph.inputs,
        *variables,
        *(index for index, info in enumerate(infos) if info.data is not None),
    }

    def define_if_empty(tensor: int, consumer: str) -> None:
        info = infos[tensor]
        if info.default_shape is None or 0 not in info.default_shape:
            raise InvalidModelError(f"{consumer} reads tensor {tensor} ({info.name!r}) before it is written")
        infos[tensor] = dataclasses.replace(info, data=np.empty(info.default_shape, info.dtype))
        defined.add(tensor)

    for position, operator in enumerate(subgraph.operators):
        for tensor in operator.inputs:
            if tensor not in defined:
                define_if_empty(tensor, f"{operator.name} (operator {position})")
        for tensor in operator.outputs:
            if tensor in defined and tensor not in variables:
                raise InvalidModelError(
                    f"{operator.name} (operator {position}) writes tensor {tensor} ({infos[tensor].name!r}),"
                    " which already has a value"
                )
            defined.add(tensor)
    for tensor in set(subgraph.outputs) - defined:
        define_if_empty(tensor, "the list of outputs")
