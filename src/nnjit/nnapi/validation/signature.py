"""The types in which operation signatures are declared."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from nnjit.nnapi.enums import OperandType
from nnjit.nnapi.graph import Operand

Types = frozenset[OperandType]
TypeRule = OperandType | Types | Callable[[OperandType], OperandType | Types]
"""One type, a choice of types, or a function that returns either from the operation's main type."""

Rule = Callable[[Sequence[Operand], Sequence[Operand]], str | None]
"""A constraint on the inputs and outputs. It returns a description of the violation, or None."""


def get_main_type(main: OperandType) -> OperandType:
    """Return `main`. This is the type rule of operands of the main type, the first of which determines that type."""
    return main


@dataclass(frozen=True)
class Param:
    """One input or output of an operation."""

    name: str
    type: TypeRule = get_main_type
    rank: int | None = None
    max_rank: int | None = None
    is_optional: bool = False
    """Whether the operand may have no value."""
    default: int | None = None
    """The value in overloads that end before this parameter."""
    is_repeated: bool = False
    """Whether the parameter matches one or more operands."""

    def get_allowed_types(self, main: OperandType) -> Types:
        allowed = self.type(main) if callable(self.type) else self.type
        return allowed if isinstance(allowed, frozenset) else frozenset({allowed})


Overload = tuple[Param, ...]


@dataclass(frozen=True)
class Signature:
    """The operands that an operation accepts: any overload of its inputs with any overload of its outputs."""

    types: Types
    """The allowed main types."""
    inputs: Sequence[Overload]
    outputs: Sequence[Overload] = ((Param("output"),),)
    rules: Sequence[Rule] = ()
    late_rules: Sequence[Rule] = ()
    """Rules that AOSP does not check when the operation is added. They are checked at lowering."""

    @cached_property
    def defaults(self) -> dict[str, int]:
        return {
            param.name: param.default for overload in self.inputs for param in overload if param.default is not None
        }


def make_overloads(required: Sequence[Param], *optional_groups: Sequence[Param]) -> list[Overload]:
    """Return the overload with only `required`, and then one more for each of `optional_groups` appended in turn."""
    result = [tuple(required)]
    for optional_group in optional_groups:
        result.append((*result[-1], *optional_group))
    return result


def make_params(names: str, type: TypeRule = get_main_type, is_optional: bool = False) -> list[Param]:
    """Return parameters that differ only in name. `names` is separated by spaces."""
    return [Param(name, type, is_optional=is_optional) for name in names.split()]


def add_prefix(prefix: str, group: Sequence[Param]) -> list[Param]:
    return [replace(param, name=prefix + param.name) for param in group]


def expand_overload(overload: Overload, count: int) -> Overload | None:
    """Return one parameter for each of `count` operands, or None if `overload` does not accept that count."""
    if count == len(overload):
        return overload
    for position, param in enumerate(overload):
        if param.is_repeated and count > len(overload):
            return overload[:position] + (param,) * (count - len(overload)) + overload[position:]
    return None
