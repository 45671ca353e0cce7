"""Instruments a plan with counters of each step's time, arithmetic and memory traffic."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from nnjit.compiler.cpu.lowering import Step
from nnjit.compiler.cpu.memref import MemRef
from nnjit.compiler.cpu.plan_ir import Accumulate, Call, Kernel, PlanBuilder, ReadClock, walk_nodes
from nnjit.ir import Dim, Shape
from nnjit.ir.symbolic import divide_exactly, max_dim


@dataclass(eq=False)
class StepCounters:
    """The counters are `(self, field name)`."""

    step: Step
    shape: Shape
    group: object
    kernels: dict[Kernel, None] = field(default_factory=dict)


_FRACTION_UNITS = 1 << 16
COUNTER_NAMES = "nanoseconds", "multiply_adds", "bytes"


class StepProfiler:
    """A `scheduling.StepObserver`."""

    def __init__(self) -> None:
        self.counters: dict[object, StepCounters] = {}

    @contextmanager
    def __call__(self, plan: PlanBuilder, step: Step, refs: Sequence[MemRef], group: object) -> Iterator[None]:
        lowering = step.lowering
        counters = self.counters.setdefault(lowering, StepCounters(step, lowering.result_shape, group))
        plan.append(ReadClock(start := plan.create_symbol()))
        first_node = len(plan.nodes)
        yield
        counters.kernels |= {
            node.kernel: None for node in walk_nodes(plan.nodes[first_node:]) if isinstance(node, Call)
        }
        plan.append(ReadClock(stop := plan.create_symbol()))
        amounts: Sequence[Dim] = (
            stop.dim - start.dim,
            _scale_to_slice(lowering.multiply_adds, refs[0].size, lowering.result_size),
            sum(ref.size * ref.dtype.itemsize for ref in refs),
        )
        for name, amount in zip(COUNTER_NAMES, amounts, strict=True):
            plan.append(Accumulate((counters, name), amount))


def _scale_to_slice(amount: Dim, slice_size: Dim, result_size: Dim) -> Dim:
    if (per_element := divide_exactly(amount, result_size)) is not None:
        return per_element * slice_size
    return amount * _FRACTION_UNITS // max_dim(result_size, 1) * slice_size // _FRACTION_UNITS
