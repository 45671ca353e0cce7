"""Binds an operator record to its registry entry."""

from collections.abc import Sequence
from dataclasses import replace

from nnjit.frontend import overrides
from nnjit.frontend.results import normalize_results
from nnjit.ir import Array, DType, Value
from nnjit.ir.order import topological_sort
from nnjit.ir.program import BoundedDynamicResult, Host, HostFallbackRequired, Operator, Program, Tracer
from nnjit.ir.value import ConcretizationError
from nnjit.support.errors import InvalidModelError, UnsupportedError
from nnjit.tflite import bfloat16, tensors
from nnjit.tflite.node import HostNode, Node, OperatorContext
from nnjit.tflite.records import OMITTED, OperatorRecord, TensorRecord
from nnjit.tflite.registry import OPERATOR_REGISTRY, Arity, OperatorSpec
from nnjit.tflite.strings import StringOperatorAdapter

_BITWISE_OPERATORS = {"BITCAST", "LSH_PROJECTION"}


def find_operator_spec(operator: OperatorRecord) -> OperatorSpec | None:
    if operator.is_custom and operator.name in overrides.CUSTOM_OPERATORS:
        spec: OperatorSpec | None = overrides.CUSTOM_OPERATORS[operator.name]
        return spec
    spec = OPERATOR_REGISTRY.get(operator.name)
    return spec if spec and spec.is_custom == operator.is_custom else None


def get_unsupported_reason(operator: OperatorRecord, records: Sequence[TensorRecord]) -> str:
    """Return the operator's name with the reason that nnjit cannot run it, or "" if it is supported."""
    spec = find_operator_spec(operator)
    if spec is None:
        if not operator.is_custom:
            return operator.name
        if operator.name.startswith("Flex"):
            return f"the Flex operator {operator.name!r}, which needs TensorFlow"
        return f"the custom operator {operator.name!r}, which is not registered"
    if spec.max_version is not None and operator.version > spec.max_version:
        return f"{spec.name} version {operator.version}, which is newer than version {spec.max_version}"
    for tensor in operator.inputs + operator.outputs:
        if tensor != OMITTED and (reason := tensors.get_unsupported_reason(records[tensor])):
            return f"{spec.name} on {reason}"
    for position, types in spec.types.items():
        indices = operator.outputs[:1] if position == "output" else operator.inputs[position : position + 1]
        if indices and indices[0] != OMITTED and not _accepts_type(spec, types, records[indices[0]].type):
            location = "an output" if position == "output" else f"input {position}"
            return f"{spec.name} with {location} of type {records[indices[0]].type}"
    return ""


def bind_operator(context: OperatorContext, index: int) -> Operator:
    """Return the runtime's Operator for `context`. `get_unsupported_reason` must have returned ""."""
    record, spec = context.operator, find_operator_spec(context.operator)
    assert spec is not None
    record = _drop_surplus_omitted_inputs(record, spec.inputs)
    context = context if record is context.operator else replace(context, operator=record)
    # Variables live in the state, and are not passed between operators.
    inputs = tuple(None if tensor == OMITTED or tensor in context.variables else tensor for tensor in record.inputs)
    uses_variables = not context.variables.isdisjoint(record.inputs + record.outputs)
    calls_state = any(operator.has_state for program in context.programs.values() for operator in program.operators)
    has_state = spec.has_state or uses_variables or calls_state
    name = spec.name if spec.name.isprintable() else repr(spec.name)
    _check_arity(len(record.inputs), spec.inputs, f"{name} (operator {index})", "inputs")
    _check_arity(len(record.outputs), spec.outputs, f"{name} (operator {index})", "outputs")
    bound = _BoundOperator(context, spec)
    has_strings = any(
        context.records[tensor].type == "string" for tensor in record.inputs + record.outputs if tensor != OMITTED
    )
    needs_host = has_strings or not all(map(_can_be_inlined, context.programs.values()))
    if (spec.run or has_strings) and not context.variables.isdisjoint(record.outputs):
        raise UnsupportedError(f"{name} (operator {index}) may run in Python, so it cannot write a variable tensor")
    if spec.lower is None or (spec.run and needs_host):
        return Operator(name, index, inputs, record.outputs, run=bound.run, has_state=has_state)
    if has_strings:
        if not any("string" in types for types in spec.types.values()):
            raise InvalidModelError(f"{name} (operator {index}) does not accept string tensors")
        adapter = StringOperatorAdapter(context, index, lambda id_context: _BoundOperator(id_context, spec).lower)
        return Operator(name, index, inputs, record.outputs, run=adapter.run)
    return Operator(name, index, inputs, record.outputs, bound.lower, bound.run if spec.run else None, has_state)


def _drop_surplus_omitted_inputs(record: OperatorRecord, arity: Arity) -> OperatorRecord:
    """Remove inputs past the operator's maximum count if all of them are omitted."""
    maximum = arity if isinstance(arity, int) else arity[1]
    if maximum is None or set(record.inputs[maximum:]) != {OMITTED}:
        return record
    return replace(record, inputs=record.inputs[:maximum])


def _accepts_type(spec: OperatorSpec, types: Sequence[str], actual_type: str) -> bool:
    """Return whether `types` allows `actual_type`. bfloat16 counts as float16, unless the operator reads its bits."""
    return actual_type in types or (
        actual_type == "bfloat16" and "float16" in types and spec.name not in _BITWISE_OPERATORS
    )


def _check_arity(count: int, arity: Arity, owner: str, role: str) -> None:
    minimum, maximum = (arity, arity) if isinstance(arity, int) else arity
    if count < minimum or (maximum is not None and count > maximum):
        expected = (
            minimum if minimum == maximum else f"at least {minimum}" if maximum is None else f"{minimum} to {maximum}"
        )
        raise InvalidModelError(f"{owner} has {count} {role}, but must have {expected}")


def _can_be_inlined(program: Program) -> bool:
    return all(operator.lower for operator in program.operators)


def _depends_on_state(value: Value, inputs: Sequence[Value | None]) -> bool:
    """Return whether `value` is computed from a placeholder that does not come through `inputs`."""
    sources = topological_sort([value], lambda x: () if x in inputs else x.operands)
    return any(not (x.is_constant or x.operands or x in inputs) for x in sources)


class _BoundOperator:
    """A registry entry bound to one operator. It checks the results against the declared output types."""

    def __init__(self, context: OperatorContext, spec: OperatorSpec) -> None:
        self._context, self._spec = context, spec

    def lower(self, tracer: Tracer, values: list[Value | None]) -> list[Value | BoundedDynamicResult]:
        assert self._spec.lower is not None
        node, outputs = Node(self._context, tracer, values), self._context.operator.outputs
        try:
            results = normalize_results(self._spec.lower(node), len(outputs))
        except ConcretizationError as error:
            if not _depends_on_state(error.value, values):
                raise
            # The runtime can compute an input ahead of lowering, but not a state variable.
            if self._context.programs and self._spec.run:
                raise HostFallbackRequired from None
            raise UnsupportedError("a shape, size or axis input cannot be a variable tensor") from None
        self._check_types([(x.rows if isinstance(x, BoundedDynamicResult) else x).dtype for x in results])
        for position, (tensor, result) in enumerate(zip(outputs, results, strict=True)):
            if self._context.records[tensor].type == "bfloat16" and isinstance(result, Value):
                results[position] = bfloat16.round_to_bfloat16(result)
            if tensor in self._context.variables:
                node.write_variable(tensor, results[position])
        return results

    def run(self, host: Host, arrays: list[Array | None]) -> Sequence[Array]:
        assert self._spec.run is not None
        results = self._spec.run(HostNode(self._context, host, arrays))
        self._check_types([result.dtype for result in results])
        return results

    def _check_types(self, dtypes: Sequence[DType]) -> None:
        for tensor, dtype in zip(self._context.operator.outputs, dtypes, strict=False):
            declared = self._context.tensors[tensor]
            if dtype != declared.dtype:
                raise InvalidModelError(
                    f"result type {dtype} does not match output {declared.name!r} of type {declared.dtype}"
                )
