"""Graphs of values, with their verifier and printer."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from nnjit.ir.evaluation import evaluate
from nnjit.ir.order import topological_sort
from nnjit.ir.primitive import Elementwise, Input
from nnjit.ir.types import Array
from nnjit.ir.value import Value

type RewriteRule = Callable[[Value, tuple[Value, ...]], Value | None]
"""Takes a value and its rewritten operands. Returns a replacement, or None to keep the primitive."""


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    effects: tuple[Value, ...] = ()
    """Assertions, definitions of symbols and control flow. They run in this order, and as early as possible."""

    @cached_property
    def values(self) -> list[Value]:
        """The values that each run computes, in execution order."""
        roots = select_computed([*self.effects, *self.outputs])
        return topological_sort(roots, lambda value: select_computed(value.operands))

    @cached_property
    def use_counts(self) -> Counter[Value]:
        """The number of users of each value. Being an output counts as one use."""
        return Counter([*(x for value in self.values for x in set(value.operands)), *self.outputs])

    def evaluate(self, arrays: Sequence[Array]) -> list[Array]:
        results = evaluate([*self.effects, *self.outputs], dict(zip(self.inputs, arrays, strict=True)))
        return results[len(self.effects) :]

    def rewrite(self, rule: RewriteRule) -> Graph:
        replacements: dict[Value, Value] = {}
        for value in self.values:
            operands = tuple([replacements.get(x, x) for x in value.operands]) if replacements else value.operands
            result = rule(value, operands)
            if result is None and operands != value.operands:
                result = Value(value.primitive, operands, value.type)
            if result is not None and result is not value:
                set_origins(result, value.origins)
                replacements[value] = result
        return self.replace_roots(replacements) if replacements else self

    def replace_roots(self, replacements: Mapping[Value, Value]) -> Graph:
        outputs, effects = (tuple([replacements.get(x, x) for x in roots]) for roots in (self.outputs, self.effects))
        return Graph(self.inputs, outputs, effects)

    def verify(self) -> None:
        """Raise AssertionError if the graph is malformed, which is always a bug in nnjit."""
        inputs, effects = set(self.inputs), set(self.effects)
        for value in self.use_counts:
            if isinstance(value.primitive, Input) and value not in inputs:
                raise AssertionError(f"{value} is read, but is not an input of the graph")
        for value in self.values:
            expected = value.primitive.result_type(*(x.type for x in value.operands))
            if value.type != expected:
                raise AssertionError(f"{value} should have type {expected}")
            if value.primitive.has_effect and value not in effects:
                raise AssertionError(f"{value} has an effect, but is not listed in the graph's effects")
            if isinstance(value.primitive, Elementwise):
                for node in value.primitive.expr.list_nodes():
                    if node.op == "argument" and node.dtype != value.operands[node.attribute].dtype:
                        raise AssertionError(f"{value} reads {value.operands[node.attribute]} as {node.dtype}")

    def __repr__(self) -> str:
        names = {value: f"%{index}" for index, value in enumerate([*self.inputs, *self.values])}

        def format_values(values: Sequence[Value]) -> str:
            return ", ".join(names.get(x) or f"constant {x.type}" for x in values)

        lines = [f"graph({', '.join(f'{names[x]}: {x.type}' for x in self.inputs)}):"]
        lines += [f"  {names[x]}: {x.type} = {x.primitive} of {format_values(x.operands)}" for x in self.values]
        return "\n".join([*lines, f"  return {format_values(self.outputs)}"])


def select_computed(values: Iterable[Value]) -> list[Value]:
    """Return the values that are neither inputs nor constants."""
    return [value for value in values if not value.is_constant and type(value.primitive) is not Input]


def set_origins(result: Value, origins: tuple[int, ...]) -> None:
    """Assign `origins` to `result`, and to its dependencies that have none yet."""
    pending = [result]
    while pending and origins:
        value = pending.pop()
        if not value.origins and not value.is_constant and type(value.primitive) is not Input:
            value.origins = origins
            pending.extend(value.operands)
