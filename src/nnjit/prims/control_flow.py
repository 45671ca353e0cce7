"""Primitives with effects: assertions, branches and while loops."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nnjit.ir import Array, Dim, Graph, Primitive, TensorType
from nnjit.ir.symbolic import Symbol
from nnjit.prims.multi_result import TOKEN_TYPE, MultiResultPrimitive
from nnjit.support import deadlines
from nnjit.support.errors import DeadlineError, InputError


@dataclass(frozen=True)
class Assert(Primitive):
    """Takes a bool scalar and a scalar of any type. Fails the run with an InputError if the first is false.

    The message is the concatenation of its parts, with the second operand in place of `{}`.
    """

    message: tuple[str | Dim, ...]
    has_effect = True

    def result_type(self, condition: TensorType, invalid_value: TensorType) -> TensorType:
        return TOKEN_TYPE

    def evaluate(self, condition: Array, invalid_value: Array) -> Array:
        if not condition:
            raise create_assertion_error(self.message, invalid_value[()])
        return np.zeros((), TOKEN_TYPE.dtype)


def create_assertion_error(message: Sequence[object], invalid_value: object) -> InputError:
    return InputError("".join(map(str, message)).replace("{}", str(invalid_value)))


class VaryingSize(NamedTuple):
    """An axis of a result whose size differs between branches or iterations. The primitive defines the symbol."""

    result_index: int
    axis: int
    symbol: Symbol


@dataclass(frozen=True, eq=False)
class Branch(MultiResultPrimitive):
    """The operands are a bool scalar, then the inputs of `if_true`, then those of `if_false`."""

    if_true: Graph
    if_false: Graph
    types: tuple[TensorType, ...]
    varying_sizes: tuple[VaryingSize, ...]
    has_effect = True

    def result_types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return self.types

    def evaluate(self, condition: Array, *operands: Array) -> list[Array]:
        split = len(self.if_true.inputs)
        return self.if_true.evaluate(operands[:split]) if condition else self.if_false.evaluate(operands[split:])


@dataclass(frozen=True, eq=False)
class While(MultiResultPrimitive):
    """Runs the body until the first carried value, a bool scalar, is false. The results are the carried values.

    The operands are the initial carried values, then the values that the body captures. The body takes both.
    """

    body: Graph
    varying_sizes: tuple[VaryingSize, ...]
    name: str  # of the operator, for errors
    has_loop_timeout: bool
    has_effect = True

    def result_types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return tuple(x.type for x in self.body.inputs[: len(self.body.outputs)])

    def evaluate(self, *operands: Array) -> list[Array]:
        carried, captured = list(operands[: len(self.body.outputs)]), operands[len(self.body.outputs) :]
        start_time = deadlines.read_clock()
        try:
            with deadlines.control_flow_scope():
                while carried[0]:
                    carried = self.body.evaluate([*carried, *captured])
                    deadlines.check_deadlines(deadlines.read_clock() - start_time, self.has_loop_timeout)
        except DeadlineError as error:
            raise error.add_context(self.name) from None
        return carried
