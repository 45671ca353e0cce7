"""Groups a compiled model's kernel calls into steps, and maps each step to the model's operators."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from nnjit import CompiledModel
from nnjit.ir import Array
from nnjit.ir.program import Program

if TYPE_CHECKING:
    from nnjit.dispatch.reports import PlanReport, StepReport  # it imports the compiler

_DATA_MOVEMENT_KERNELS = ("fill", "copy")
_NO_OPERATOR = -1  # for a call that belongs to no operator, such as a copy of the state
_MAX_OPERATORS_IN_TITLE = 4


@dataclass(frozen=True)
class OperatorReference:
    index: int
    name: str


@dataclass(frozen=True)
class Step:
    index: int
    operators: list[OperatorReference]
    kernel: str
    tensor: str  # the last operator's result
    macs: int  # as compiled; Winograd convolution needs fewer than the model's operator
    product: str | None  # the operand type of its convolution or matrix multiplication
    bytes: int  # read and written
    in_python: bool
    chain: int | None  # the first step of its tiled fusion group
    after: list[int]  # the steps whose results it reads
    calls: list[int] = field(repr=False)  # indices into the steps of `CompiledModel.explain`

    @property
    def kind(self) -> str:
        return " + ".join(dict.fromkeys(operator.name for operator in self.operators)) or self.kernel

    @property
    def title(self) -> str:
        names = [f"{operator.name} {operator.index}" for operator in self.operators]
        if len(names) > _MAX_OPERATORS_IN_TITLE:
            names[1:-1] = [f"{len(names) - 2} more"]
        return " + ".join(names) or self.kernel


@dataclass(frozen=True)
class Plan:
    steps: list[Step]
    arena_bytes: int
    explanation: PlanReport = field(repr=False)

    def format_ir(self) -> str:
        graphs = "\n\n".join(map(repr, self.explanation.graphs))
        return graphs + "\n\n" + self._format_listing(";", lambda call: call.llvm_ir)

    def format_assembly(self) -> str:
        return self._format_listing("#", lambda call: call.assembly)

    def _format_listing(self, comment: str, get_code: Callable[[StepReport], str]) -> str:
        """List each kernel once, under the titles of all the steps that call it."""
        headings_by_code = defaultdict(list)
        for step in self.steps:
            for code in dict.fromkeys(get_code(self.explanation.steps[call]) for call in step.calls):
                headings_by_code[code].append(f"{comment} step {step.index}: {step.title}\n")
        return "\n".join("".join(headings) + code for code, headings in headings_by_code.items() if code)


def build_plan(compiled: CompiledModel, inputs: Sequence[Array]) -> Plan:
    program, explanation = compiled.model.program, compiled.explain(*inputs)
    groups = _group_calls(explanation.steps)
    predecessors = _find_predecessors(program, [group.operators for group in groups])
    chains: dict[int, int] = {}
    steps = []
    for index, (operator_indices, calls) in enumerate(groups):
        reports = sorted((explanation.steps[call] for call in calls), key=lambda report: (-report.macs, -report.bytes))
        main = reports[0]
        operators = [program.operators[operator_index] for operator_index in sorted(operator_indices - {_NO_OPERATOR})]
        results = [program.tensors[tensor].name for operator in operators for tensor in operator.outputs[:1]]
        steps.append(
            Step(
                index=index,
                operators=[OperatorReference(operator.index, operator.name) for operator in operators],
                kernel=", ".join(dict.fromkeys(report.kernel for report in reports)),
                tensor=results[-1] if results else "",
                macs=sum(report.macs for report in reports),
                product=None if not main.macs else "8-bit" if main.dtype in ("int8", "uint8") else main.dtype,
                bytes=sum(report.bytes for report in reports),
                in_python=main.in_python,
                chain=None if main.chain is None else chains.setdefault(main.chain, index),
                after=predecessors[index],
                calls=calls,
            )
        )
    return Plan(steps, explanation.arena_bytes, explanation)


class _CallGroup(NamedTuple):
    operators: set[int]  # indices into `program.operators`
    calls: list[int]


def _group_calls(calls: Sequence[StepReport]) -> list[_CallGroup]:
    """Group the calls by layer, in the order in which the layers finish.

    An operator may need several calls, such as for padding or for Winograd's transforms. A call joins a group that has
    all of its operators. Otherwise a call with no MACs joins a group with MACs that shares one of its operators.
    """
    groups: list[_CallGroup] = []
    groups_by_operator = defaultdict[int, list[_CallGroup]](list)
    for index in sorted(range(len(calls)), key=lambda n: (not calls[n].macs, -len(calls[n].operators))):
        call = calls[index]
        operator_indices = call.operators or (_NO_OPERATOR,)
        overlapping = [group for operator_index in operator_indices for group in groups_by_operator[operator_index]]
        candidates = [group for group in overlapping if group.operators.issuperset(operator_indices)]
        if not candidates and not call.macs:
            candidates = [group for group in overlapping if calls[group.calls[0]].macs]
        target = candidates[0] if candidates else _CallGroup(set(), [])
        if not candidates:
            groups.append(target)
        for operator_index in set(operator_indices) - target.operators:
            target.operators.add(operator_index)
            groups_by_operator[operator_index].append(target)
        target.calls.append(index)
    return sorted(
        groups, key=lambda group: max((calls[n].kernel not in _DATA_MOVEMENT_KERNELS, n) for n in group.calls)[1]
    )


def _find_predecessors(program: Program, steps: Sequence[set[int]]) -> list[list[int]]:
    """Return the earlier steps that each step reads, looking through operators with no step, such as RESHAPE."""
    steps_by_operator = defaultdict(list)
    for index, operator_indices in enumerate(steps):
        for operator_index in operator_indices:
            steps_by_operator[operator_index].append(index)
    predecessors: list[set[int]] = [set() for _ in steps]
    producers: dict[int | None, set[int]] = {}
    for operator_index, operator in enumerate(program.operators):
        upstream = {index for tensor in operator.inputs for index in producers.get(tensor, ())}
        for index in steps_by_operator[operator_index]:
            predecessors[index] |= upstream
            upstream = {index}
        producers |= dict.fromkeys(operator.outputs, upstream)
    return [
        sorted(predecessor for predecessor in indices if predecessor < index)
        for index, indices in enumerate(predecessors)
    ]
