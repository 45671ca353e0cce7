"""Runs a model with a counter for each step, and describes those steps."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nnjit.artifact.stage import TensorTable
from nnjit.artifact.target import Target
from nnjit.compiler.cpu.plan_ir import Kernel
from nnjit.compiler.cpu.profiling import COUNTER_NAMES
from nnjit.compiler.llvm.emission import emit_assembly
from nnjit.compiler.llvm.kernel_cache import format_kernels
from nnjit.compiler.options import CompileOptions
from nnjit.compiler.pipeline import Compilation
from nnjit.compiler.stages import TracedStage
from nnjit.dispatch.backends import Backend, NativeBackend, Stage
from nnjit.dispatch.staged import DeclaredShapes, ProgramCache, StagedRun
from nnjit.ir import Array, Graph
from nnjit.ir.program import Operator, Program
from nnjit.runtime.executable import Executable, NativeExecutable
from nnjit.runtime.state import StateEntries


@dataclass(frozen=True)
class StepReport:
    operators: tuple[int, ...]  # positions in `model.program.operators`
    kernel: str
    shape: tuple[int, ...] = ()  # of the result
    dtype: str = ""  # of the first operand
    macs: int = 0
    bytes: int = 0  # read and written
    chain: int | None = None  # steps with the same number run together, tile by tile
    code: tuple[Sequence[Kernel], Target] | None = field(default=None, repr=False)

    @property
    def in_python(self) -> bool:
        return self.code is None

    @property
    def llvm_ir(self) -> str:
        return format_kernels(*self.code) if self.code else ""

    @property
    def assembly(self) -> str:
        return emit_assembly(self.llvm_ir, self.code[1]) if self.code else ""


class PlanReport(NamedTuple):
    steps: list[StepReport]
    arena_bytes: int
    graphs: list[Graph]  # of each stage, after the passes


class _ProfiledExecutable(NamedTuple):
    executable: NativeExecutable
    compilation: Compilation

    def run(self, inputs: Sequence[Array]) -> tuple[Array, ...]:
        return self.executable.run(inputs)


class Reporter(Backend):
    supports_symbolic_sizes = True

    def __init__(self, backend: NativeBackend) -> None:
        self._backend, self._programs = backend, ProgramCache(self)

    def create_executable(self, traced: TracedStage, program: Program) -> Executable:
        backend = self._backend
        options = CompileOptions(is_relaxed=backend.is_relaxed, is_profiled=True)
        compilation = Compilation(backend.create_request(traced, program), backend.target, options)
        return _ProfiledExecutable(backend.load_artifact(compilation.artifact, traced.interface), compilation)

    def run(
        self, host_run: StagedRun, program: Program, declared_shapes: DeclaredShapes, inputs: Sequence[Array | None]
    ) -> tuple[PlanReport, list[float]]:
        """Return the steps, and the seconds of each. `host_run` runs the host operators, with their subgraphs."""
        self._programs.get_staged_program(program, declared_shapes)
        run = _ReportedRun(self._programs, host_run)
        run.call(program, inputs)
        return PlanReport(run.steps, run.arena_bytes, run.graphs), run.seconds


class _ReportedRun(StagedRun):
    def __init__(self, programs: ProgramCache, host_run: StagedRun) -> None:
        state: StateEntries = host_run.state
        super().__init__(programs, state)
        self.steps: list[StepReport] = []
        self.seconds: list[float] = []
        self.graphs: list[Graph] = []
        self.arena_bytes = 0
        self._host_run = host_run

    def run_stage(self, stage: Stage, inputs: Sequence[Array]) -> Sequence[Array]:
        assert isinstance(stage.executable, _ProfiledExecutable)
        executable, compilation = stage.executable
        assert compilation.profiler is not None
        context = executable.acquire_context()
        results = context.run(executable.normalize_inputs(inputs))
        group_numbers: dict[int, int] = {}
        for counters in compilation.profiler.counters.values():
            operands = (compilation.encoder.get_counter_operand((counters, name)) for name in COUNTER_NAMES)
            (nanoseconds, macs, nbytes), step = map(context.evaluate, operands), counters.step
            chain = None if counters.group is None else group_numbers.setdefault(id(counters.group), len(self.steps))
            shape, dtype = (
                tuple(map(context.evaluate, compilation.step_shapes[counters])),
                (step.operands or [step.result])[0].dtype,
            )
            code = list(counters.kernels), executable.artifact.target
            self.steps.append(
                StepReport(
                    step.origins, step.name, shape, dtype.name, macs, nbytes + step.lowering.weight_bytes, chain, code
                )
            )
            self.seconds.append(nanoseconds * 1e-9)
        self.graphs += [compilation.graph] if compilation.graph.values else []
        self.arena_bytes = max(self.arena_bytes, sum(map(context.evaluate, compilation.arena_sizes)))
        executable.release_context(context)
        return results

    def run_on_host(self, program: Program, operator: Operator, tensors: TensorTable) -> None:
        start_time = time.perf_counter()
        self._host_run.run_on_host(program, operator, tensors)
        self.seconds.append(time.perf_counter() - start_time)
        self.steps.append(StepReport((program.operators.index(operator),), "Python"))
