"""Validates an operation against its signature."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nnjit.nnapi.enums import OperandType
from nnjit.nnapi.graph import Operand, Operation
from nnjit.nnapi.validation.signature import Overload, Param, Signature, Types, expand_overload, get_main_type
from nnjit.nnapi.validation.signatures import SIGNATURES
from nnjit.support.errors import InvalidModelError


class Binding(NamedTuple):
    """The signature parameter of each input and output of an operation."""

    inputs: Overload
    outputs: Overload


class _BoundOperand(NamedTuple):
    role: str
    position: int
    param: Param
    operand: Operand

    def format_violation(self, rule: str) -> str:
        return f"{self.role} {self.position} ({self.param.name}) is {self.operand}, but must {rule}"


def check_operation(operation: Operation, operands: Sequence[Operand]) -> Binding:
    """Return the overload that matches `operation`, or raise an error that names the operand and the violated rule."""
    signature = SIGNATURES[operation.type]
    inputs = [operands[index] for index in operation.inputs]
    outputs = [operands[index] for index in operation.outputs]
    candidates = [
        Binding(input_overload, output_overload)
        for input_overload in _find_overloads(operation, "inputs", signature.inputs, len(inputs))
        for output_overload in _find_overloads(operation, "outputs", signature.outputs, len(outputs))
    ]
    violations = {
        binding: list(_find_violations(signature, _bind_operands(binding, inputs, outputs))) for binding in candidates
    }
    closest = min(candidates, key=lambda binding: len(violations[binding]))
    if violations[closest]:
        raise InvalidModelError(f"{operation}: {violations[closest][0]}")
    for rule in signature.rules:
        if violation := rule(inputs, outputs):
            raise InvalidModelError(f"{operation}: {violation}")
    return closest


def check_late_rules(operation: Operation, inputs: Sequence[Operand], outputs: Sequence[Operand]) -> None:
    """Check the rules that apply at lowering. The runtime adds the operation's name to the message."""
    for rule in SIGNATURES[operation.type].late_rules:
        if violation := rule(inputs, outputs):
            raise InvalidModelError(violation)


def _find_overloads(operation: Operation, role: str, overloads: Sequence[Overload], count: int) -> list[Overload]:
    matching = [expanded for overload in overloads if (expanded := expand_overload(overload, count))]
    if not matching:
        lengths = " or ".join(str(length) for length in sorted({len(overload) for overload in overloads}))
        suffix = " or more" if any(param.is_repeated for overload in overloads for param in overload) else ""
        raise InvalidModelError(f"{operation}: the number of {role} must be {lengths}{suffix}, not {count}")
    return matching


def _bind_operands(binding: Binding, inputs: Sequence[Operand], outputs: Sequence[Operand]) -> list[_BoundOperand]:
    sides = (("input", binding.inputs, inputs), ("output", binding.outputs, outputs))
    return [
        _BoundOperand(role, position, param, operands[position])
        for role, overload, operands in sides
        for position, param in enumerate(overload)
    ]


def _find_violations(signature: Signature, bound_operands: Sequence[_BoundOperand]) -> Iterator[str]:
    first_main = next((bound for bound in bound_operands if bound.param.type is get_main_type), None)
    if first_main and first_main.operand.type not in signature.types:
        yield first_main.format_violation(f"be {_format_types(signature.types)}")
        return
    main = first_main.operand.type if first_main else OperandType.MODEL
    for bound in bound_operands:
        allowed = bound.param.get_allowed_types(main)
        rank = len(bound.operand.dims)  # 0 is an unknown rank, which is valid until lowering.
        if bound.operand.type not in allowed:
            yield bound.format_violation(f"be {_format_types(allowed)}")
        elif bound.param.rank and rank not in (0, bound.param.rank):
            yield bound.format_violation(f"have rank {bound.param.rank}")
        elif bound.param.max_rank and rank > bound.param.max_rank:
            yield bound.format_violation(f"have rank {bound.param.max_rank} or less")


def _format_types(types: Types) -> str:
    return " or ".join(operand_type.name for operand_type in sorted(types))
