"""Conversion of a scalar subgraph to a `Computation`."""

import dataclasses
from collections.abc import Sequence
from typing import Any, cast

from nnjit.ir import Value
from nnjit.ir.program import HostFallbackRequired, Operator, Program, Tracer
from nnjit.ir.value import ConcretizationError
from nnjit.ops.conversion import cast_to_compute_type
from nnjit.ops.stablehlo.computation import Computation, trace_computation
from nnjit.ops.stablehlo.elementwise import canonicalize_float
from nnjit.support.errors import UnsupportedError


def trace_subgraph(tracer: Tracer, program: Program) -> Computation:
    for operator in program.operators:
        if operator.has_state:
            raise UnsupportedError(f"a computation must be stateless, but contains {operator}")
    try:
        return trace_computation(
            lambda *arguments: _UncheckedTracer(tracer).inline(program, arguments),
            [program.tensors[tensor].dtype for tensor in program.inputs],
        )
    except HostFallbackRequired, ConcretizationError:
        raise UnsupportedError("a computation must be elementwise, without control flow or computed shapes") from None


class _UncheckedTracer:
    """Drops run-time assertions, such as that a divisor is not 0: StableHLO's scalar operations never fail."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tracer, name)

    def require(self, *_arguments: object) -> None:
        pass

    def inline(self, program: Program, inputs: Sequence[Value | None]) -> list[Value]:
        operators = [self._redirect(operator) for operator in program.operators]
        return self._tracer.inline(dataclasses.replace(program, operators=operators), inputs)

    def _redirect(self, operator: Operator) -> Operator:
        if (lower := operator.lower) is None:
            return operator
        return dataclasses.replace(operator, lower=lambda _, values: lower(cast(Tracer, self), values))


def restore_sort_constants(comparator: Program) -> Program:
    """Repair the float comparator of JAX and PyTorch, as LiteRT's converter exports it.

    The comparator replaces `x` by `select(x != x, NaN, select(x == 0, 0, x))`. The converter hoists the constants out
    of the region, and then writes tensor 0, the first argument, in their place.
    """
    producers = {tensor: operator for operator in comparator.operators for tensor in operator.outputs}

    def get_inputs(tensor: int | None, name: str) -> tuple[int | None, ...]:
        producer = None if tensor is None else producers.get(tensor)
        return producer.inputs if producer and producer.name == name else ()

    def repair(operator: Operator) -> Operator:
        if operator.name == "SELECT" and operator.inputs[1] == 0:
            match get_inputs(operator.inputs[2], "SELECT"):
                case (is_zero, 0, int(x)) if (
                    comparator.tensors[x].dtype.kind == "f"
                    and get_inputs(is_zero, "EQUAL") == (x, 0)
                    and get_inputs(operator.inputs[0], "NOT_EQUAL") == (x, x)
                ):
                    return dataclasses.replace(operator, inputs=(x,), lower=_lower_canonicalization)
        return operator

    # The operators that the repair leaves unused can have mismatched types, so they must not be lowered.
    live_tensors: set[int | None] = set(comparator.outputs)
    operators = []
    for operator in map(repair, reversed(comparator.operators)):
        if live_tensors.intersection(operator.outputs):
            live_tensors.update(operator.inputs)
            operators.append(operator)
    return dataclasses.replace(comparator, operators=operators[::-1])


def _lower_canonicalization(_: Tracer, values: list[Value | None]) -> list[Value]:
    return [canonicalize_float(cast_to_compute_type(x)).cast(x.dtype) for x in values if x is not None]
