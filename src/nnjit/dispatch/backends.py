"""The back ends, which turn a traced stage into an executable. They import the compiler only to compile."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nnjit.artifact.artifact import Artifact
from nnjit.artifact.stage import StageInterface
from nnjit.artifact.weights import WeightStore
from nnjit.dispatch import host
from nnjit.ir import Array, Graph
from nnjit.ir.program import Program
from nnjit.ir.symbolic import DataDependentSizeError, ExpressionTooLargeError
from nnjit.ir.value import check_tensor_limits
from nnjit.jit.cache import Cache
from nnjit.runtime import sanitizer
from nnjit.runtime.executable import Executable, NativeExecutable
from nnjit.support import deadlines
from nnjit.support.compiling import enter_compiler
from nnjit.support.cores import count_default_threads, count_usable_cores
from nnjit.support.errors import LimitError
from nnjit.support.float_environment import use_default_float_environment

if TYPE_CHECKING:
    from nnjit.compiler.pipeline import CompileRequest
    from nnjit.compiler.stages import StageRequest, TracedStage


class Stage(NamedTuple):
    interface: StageInterface
    executable: Executable


class Backend:
    supports_symbolic_sizes = False

    def compile_stage(self, request: StageRequest) -> Stage:
        with deadlines.exclude_from_timeouts(), enter_compiler():
            from nnjit.compiler.stages import trace_stage

            try:
                traced = trace_stage(request)
                try:
                    return Stage(traced.interface, self.create_executable(traced, request.program))
                except DataDependentSizeError, LimitError:
                    # A kernel needs the exact value of a size, or the predicted one is wrong.
                    if not request.predicts_sizes or not traced.scope.has_data_symbols:
                        raise
            except ExpressionTooLargeError:
                return self.compile_stage(request.specialize())
            return self.compile_stage(dataclasses.replace(request, predicts_sizes=False))

    def create_executable(self, traced: TracedStage, program: Program) -> Executable:
        raise NotImplementedError


class ReferenceBackend(Backend):
    """Evaluates the graph with NumPy, before any pass, and traces again for each shape."""

    def create_executable(self, traced: TracedStage, program: Program) -> Executable:
        traced.graph.verify()
        for value in traced.graph.values:
            try:
                check_tensor_limits(value.type)
            except LimitError as error:
                raise error.add_context(str(program.operators[value.origins[-1]])) if value.origins else error from None
        return _ReferenceExecutable(traced.graph, traced.updated_inputs)


class _ReferenceExecutable(NamedTuple):
    graph: Graph
    updated_inputs: Sequence[int]

    def run(self, inputs: Sequence[Array]) -> tuple[Array, ...]:
        with use_default_float_environment(), deadlines.run_scope():
            results = [np.array(result, order="C") for result in self.graph.evaluate(inputs)]
        output_count = len(results) - len(self.updated_inputs)
        for index, contents in zip(self.updated_inputs, results[output_count:], strict=True):
            inputs[index][...] = contents
        return tuple(results[:output_count])


class NativeBackend(Backend):
    supports_symbolic_sizes = True

    def __init__(self, threads: int | None, is_relaxed: bool, cache: Cache, weights: WeightStore) -> None:
        if threads and threads > 1:
            threads = min(threads, count_usable_cores())  # more would only wait for each other
        self.thread_count = threads or count_default_threads()
        self.library = host.get_runtime_library(cache)
        self.target, self.is_relaxed, self.cache, self.weights = host.select_host_target(), is_relaxed, cache, weights
        self.is_sanitized = sanitizer.is_enabled()

    def create_request(self, traced: TracedStage, program: Program) -> CompileRequest:
        from nnjit.compiler.pipeline import CompileRequest

        def describe_origin(position: int) -> str:
            return str(program.operators[position])

        return CompileRequest(
            traced.graph, traced.scope, traced.updated_inputs, self.weights, self.cache, describe_origin
        )

    def create_executable(self, traced: TracedStage, program: Program) -> Executable:
        from nnjit.compiler.options import CompileOptions
        from nnjit.compiler.pipeline import compile_graph

        def compile_executable(isolates_buffers: bool) -> NativeExecutable:
            options = CompileOptions(self.thread_count, self.is_relaxed, isolates_buffers)
            return self.load_artifact(
                compile_graph(self.create_request(traced, program), self.target, options), traced.interface
            )

        executable = compile_executable(isolates_buffers=False)
        self.cache.trim()
        if self.is_sanitized:
            return sanitizer.SanitizedExecutable(
                compile_executable(isolates_buffers=True), executable, traced.updated_inputs
            )
        return executable

    def load_artifact(self, artifact: Artifact, interface: StageInterface) -> NativeExecutable:
        return NativeExecutable(artifact, self.library, self.thread_count, interface.specialized_contents)
