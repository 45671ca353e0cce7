"""Runs named passes over a graph and over the bodies of its loops and branches.

NNJIT_VERIFY=1 verifies the graph after each pass. NNJIT_DUMP_PASSES=1 prints each pass's time and result to stderr.
"""

import dataclasses
import os
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from nnjit.artifact.weights import WeightStore
from nnjit.compiler.llvm.isa import Isa
from nnjit.ir import Graph, Value


@dataclass(frozen=True)
class PassContext:
    isa: Isa
    weights: WeightStore  # memoizes what is derived from weights, for all signatures and shapes
    is_relaxed: bool = False
    seconds_by_pass: dict[str, float] = field(default_factory=dict)


type Pass = Callable[[Graph, PassContext], Graph]
"""A pass preserves the graph's inputs, output types and results. Dumps and timings use the function's name."""


def run_passes(passes: Sequence[Pass], graph: Graph, context: PassContext) -> Graph:
    should_verify, should_dump = (os.environ.get(name) == "1" for name in ("NNJIT_VERIFY", "NNJIT_DUMP_PASSES"))
    graph = _map_bodies(graph, lambda body: run_passes(passes, body, context))
    for run_pass in passes:
        name, start_time = run_pass.__name__, time.perf_counter()
        result = run_pass(graph, context)
        seconds = time.perf_counter() - start_time
        context.seconds_by_pass[name] = context.seconds_by_pass.get(name, 0) + seconds
        if should_dump:
            print(
                f"// after {name} ({seconds * 1e3:.1f} ms)",
                "unchanged" if result is graph else result,
                sep="\n",
                file=sys.stderr,
            )
        if should_verify:
            _verify_pass(name, graph, result)
        graph = result
    return graph


def _verify_pass(name: str, before: Graph, after: Graph) -> None:
    try:
        after.verify()
        signatures = [(graph.inputs, [x.type for x in graph.outputs], len(graph.effects)) for graph in (before, after)]
        if signatures[0] != signatures[1]:
            raise AssertionError("the graph's inputs, output types or effects have changed")
    except AssertionError as error:
        raise AssertionError(f"after the pass {name}: {error}") from error


def _map_bodies(graph: Graph, transform: Callable[[Graph], Graph]) -> Graph:
    def rule(value: Value, operands: tuple[Value, ...]) -> Value | None:
        bodies = {name: transform(body) for name, body in vars(value.primitive).items() if isinstance(body, Graph)}
        return Value(dataclasses.replace(value.primitive, **bodies), operands, value.type) if bodies else None  # type: ignore[type-var]

    return graph.rewrite(rule)
