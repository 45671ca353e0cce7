"""Converts a finished NNAPI graph to a Program."""

from collections.abc import Sequence
from functools import partial

from nnjit import prims
from nnjit.api.model import Model
from nnjit.frontend.results import normalize_results
from nnjit.ir import FLOAT16, FLOAT32, Array, Shape, Value
from nnjit.ir.program import BoundedDynamicResult, Host, Operator, Program, TensorInfo, Tracer
from nnjit.nnapi import operations  # noqa: F401  (the import fills the registry)
from nnjit.nnapi.graph import Graph, Lifetime, Operand, Operation
from nnjit.nnapi.node import HostNode, Node, OperatorContext, get_quantization
from nnjit.nnapi.registry import OPERATOR_REGISTRY, OperatorSpec
from nnjit.nnapi.validation.checker import check_late_rules, check_operation
from nnjit.support.errors import InputError, InvalidModelError

_MAX_INLINED_OPERATIONS = 20_000  # Nested references can expand a few small models into billions of operations.


def lower_graph(graph: Graph) -> Model:
    may_inline = _count_operations(graph, {}) - len(graph.operations) <= _MAX_INLINED_OPERATIONS
    return Model(_build_program(graph, {}, may_inline), (lower_graph, (graph,)))


def _count_operations(graph: Graph, counts: dict[Graph, int]) -> int:
    """Count the operations of `graph` with every referenced model inlined. `counts` memoises the result."""
    if graph not in counts:
        models = (graph.operands[index].model for operation in graph.operations for index in operation.inputs)
        counts[graph] = len(graph.operations) + sum(_count_operations(model, counts) for model in models if model)
    return counts[graph]


def _build_program(graph: Graph, programs_by_graph: dict[Graph, Program], may_inline: bool) -> Program:
    """Convert `graph`. `programs_by_graph` memoises, so that a model with many references is compiled once."""
    if graph not in programs_by_graph:
        tensors = [_describe_operand(operand) for operand in graph.operands]
        operators = [
            _bind_operation(_make_context(graph, operation, programs_by_graph, may_inline), may_inline)
            for operation in graph.operations
        ]
        programs_by_graph[graph] = Program(tensors, operators, graph.inputs, graph.outputs, is_relaxed=graph.is_relaxed)
    return programs_by_graph[graph]


def _describe_operand(operand: Operand) -> TensorInfo:
    has_unknown_rank = operand.is_tensor and not operand.dims
    shape = None if has_unknown_rank else tuple(size or None for size in operand.dims)
    return TensorInfo(f"operand_{operand.index}", operand.dtype, shape, get_quantization(operand), data=operand.value)


def _make_context(
    graph: Graph, operation: Operation, programs_by_graph: dict[Graph, Program], may_inline: bool
) -> OperatorContext:
    inputs = [graph.operands[index] for index in operation.inputs]
    outputs = [graph.operands[index] for index in operation.outputs]
    programs = {
        position: _build_program(operand.model, programs_by_graph, may_inline)
        for position, operand in enumerate(inputs)
        if operand.model
    }
    return OperatorContext(operation, check_operation(operation, graph.operands).inputs, inputs, outputs, programs)


def _bind_operation(context: OperatorContext, may_inline: bool) -> Operator:
    operation = context.operation
    for position, (param, operand) in enumerate(zip(context.params, context.inputs, strict=True)):
        if operand.lifetime == Lifetime.NO_VALUE and not param.is_optional:
            raise InvalidModelError(f"{operation}: {context.describe_input(position)} is required, but has no value")
    spec = OPERATOR_REGISTRY[operation.type.name]
    return Operator(
        operation.type.name,
        operation.index,
        tuple(None if x.lifetime in (Lifetime.NO_VALUE, Lifetime.MODEL) else x.index for x in context.inputs),
        operation.outputs,
        lower=partial(_lower, spec, context) if may_inline or not context.programs else None,
        run=partial(_run, spec, context) if spec.run else None,
        has_state=spec.has_state or any(x.has_state for callee in context.programs.values() for x in callee.operators),
    )


def _lower(
    spec: OperatorSpec, context: OperatorContext, tracer: Tracer, values: list[Value | None]
) -> list[Value | BoundedDynamicResult]:
    assert spec.lower is not None
    _check_required_inputs(context, values)
    check_late_rules(context.operation, context.inputs, context.outputs)
    results = normalize_results(spec.lower(Node(context, tracer, values, spec.keeps_float16)), len(context.outputs))
    return [
        _convert_to_output(result, operand, tracer) for result, operand in zip(results, context.outputs, strict=True)
    ]


def _run(spec: OperatorSpec, context: OperatorContext, host: Host, arrays: list[Array | None]) -> Sequence[Array]:
    _check_required_inputs(context, arrays)
    assert spec.run is not None
    results = spec.run(HostNode(context, host, arrays))
    for result, operand in zip(results, context.outputs, strict=True):
        _check_shape(operand, result.shape)
    return results


def _check_required_inputs(context: OperatorContext, inputs: Sequence[object]) -> None:
    for position, value in enumerate(inputs):
        if value is None and not context.params[position].is_optional and position not in context.programs:
            raise InputError(f"{context.describe_input(position)} is required, but was omitted")


def _convert_to_output(
    result: Value | BoundedDynamicResult, operand: Operand, tracer: Tracer
) -> Value | BoundedDynamicResult:
    """Convert `result` to the type of `operand`, and check it against the declared dimensions."""
    if isinstance(result, BoundedDynamicResult):
        length = operand.dims[0] if operand.dims else 0
        _check_shape(operand, (length, *result.rows.shape[1:]))
        if length:
            tracer.require(
                result.length.equal(length), f"result row count {{}} does not match {operand}", result.length
            )
        return BoundedDynamicResult(_cast_to_output_type(result.rows, operand), result.length)
    value = result
    if operand.is_tensor and not value.shape:  # NNAPI has no tensors of rank 0.
        value = prims.reshape(value, (1,))
    _check_shape(operand, value.shape)
    return _cast_to_output_type(value, operand)


def _cast_to_output_type(value: Value, operand: Operand) -> Value:
    if (value.dtype, operand.dtype) == (FLOAT32, FLOAT16):
        return value.cast(FLOAT16)
    assert value.dtype == operand.dtype, f"a result of {value.dtype} for {operand}"
    return value


def _check_shape(operand: Operand, shape: Shape) -> None:
    if not operand.accepts_shape(shape):
        raise InvalidModelError(f"result shape {list(shape)} does not match {operand}")
