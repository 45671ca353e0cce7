"""Dispatches each run of a compiled model to the fastest path: the native entry, a single stage, or stage by stage."""

import contextlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nnjit.artifact.stage import ShapePattern, TensorTable
from nnjit.dispatch.aliasing import Destinations, can_write_directly
from nnjit.dispatch.backends import Backend, NativeBackend, Stage
from nnjit.dispatch.persistence import StageStore
from nnjit.dispatch.staged import (
    ProgramCache,
    StagedProgram,
    StagedRun,
    VariantCache,
    find_shape_pattern,
    has_specialized_contents,
)
from nnjit.ir import Array, DType, Shape, TensorType
from nnjit.ir.program import Program
from nnjit.ir.value import ConcretizationError, check_tensor_limits
from nnjit.runtime.context import MispredictionError, RunContext, ShapeMismatchError
from nnjit.runtime.entry import NativeEntry
from nnjit.runtime.executable import NativeExecutable
from nnjit.runtime.state import State, StateEntries, copy_entries
from nnjit.support import deadlines
from nnjit.support.errors import Error
from nnjit.support.locks import COMPILE_LOCK
from nnjit.support.lru import LruCache

_MAX_FAILED_TRACES = 4  # for one key; then the error is taken to be independent of the sizes

type Inputs = Sequence[Array | None]


class ProgramSource(NamedTuple):
    get_program: Callable[[], Program]  # it may have to parse a file
    cache_id: str | None  # identifies the program in the disk cache
    input_shapes: Sequence[ShapePattern | None]


class Dispatcher:
    """Many threads may use one at once. A thread whose code is ready never waits for one that compiles."""

    def __init__(self, source: ProgramSource, backend: Backend, state: State | None) -> None:
        self.state, self.programs = state or State(), ProgramCache(backend)
        self._source, self._backend = source, backend
        self.entry: NativeEntry | None = None
        self._store: StageStore | None = None
        if isinstance(backend, NativeBackend) and not backend.is_sanitized:
            self.entry = NativeEntry(backend.library)
            if source.cache_id and backend.cache.directory:
                self._store = StageStore(backend, source.cache_id)
        self._single_stages = VariantCache()
        self._multi_stage_keys: LruCache[Hashable, bool] = LruCache(64)
        self._failed_trace_counts: Counter[Hashable] = Counter()
        self._initial_state: StateEntries | None = None

    @property
    def staged_program(self) -> StagedProgram:
        program = self._source.get_program()
        return self.programs.get_staged_program(
            program, dict(zip(program.inputs, self._source.input_shapes, strict=True))
        )

    def run(self, inputs: Inputs, outputs: Destinations | None = None) -> tuple[Array, ...]:
        """Write the results to `outputs`, if they are given."""
        arrays, predicts_sizes = [x for x in inputs if x is not None], True
        for stage in self._iterate_single_stages(inputs):
            try:
                return self._run_single_stage(stage, arrays, outputs, is_repeatable=len(arrays) == len(inputs))
            except ShapeMismatchError:
                continue
            except MispredictionError:
                if stage.interface.has_unpredictable_sizes:
                    predicts_sizes = False
                    break
        return self._run_staged(inputs, outputs, predicts_sizes)

    def prepare(self, examples: Sequence[Array], should_compile: bool) -> list[Shape | None] | None:
        """Return the outputs' shapes for inputs of these types, if the program is a single native stage."""
        with contextlib.suppress(ConcretizationError):
            for stage in self._iterate_single_stages(examples, False, should_compile):
                interface, executable = stage
                state_arrays = interface.collect_state(self.read_state_types()) if interface.state_inputs else {}
                if interface.specialized_contents or not isinstance(executable, NativeExecutable):
                    return None
                if state_arrays is not None:
                    with contextlib.suppress(ShapeMismatchError), self._borrow_context(executable) as context:
                        shapes = executable.infer_output_shapes(
                            context, [x.shape for x in (*examples, *state_arrays.values())]
                        )
                        return [None] * len(interface.outputs) if interface.state_outputs else shapes
        return None

    def read_state_types(self) -> StateEntries:
        """Return a snapshot of the state, of whose arrays only the types may be used."""
        with self.state.lock:
            return dict(self.state.get_entries(self._create_initial_state))

    def read_state(self) -> StateEntries:
        with self.state.lock:
            return copy_entries(self.state.get_entries(self._create_initial_state))

    def _make_key(self, inputs: Inputs) -> Hashable:
        if not self._backend.supports_symbolic_sizes:
            return _list_shapes(inputs)
        pairs = zip(self._source.input_shapes, inputs, strict=True)
        return tuple(
            [
                None if x is None else declared if declared == x.shape else find_shape_pattern(declared, x.shape)
                for declared, x in pairs
            ]
        )

    def _iterate_single_stages(
        self, inputs: Inputs, has_contents: bool = True, should_compile: bool = True
    ) -> Iterator[Stage]:
        """Yield the variants in memory, those on disk, and a new one. Stop if the program needs several stages."""
        yield from (tried := self._single_stages.get(key := self._make_key(inputs)))
        if self._needs_several_stages(key, inputs):
            return
        for stage, initial_state in self._store.load_stages(key) if self._store else ():
            self._initial_state = initial_state
            self._single_stages.add(key, stage)
            tried = [*tried, stage]
            yield stage
        while should_compile:
            state = self.read_state_types() if _has_state(self.staged_program.program) else {}
            with deadlines.exclude_from_timeouts(), COMPILE_LOCK:  # another thread may have compiled meanwhile
                untried = [stage for stage in self._single_stages.get(key) if not any(stage is x for x in tried)]
                new_stage = None if untried else self._compile_single_stage(key, inputs, state, has_contents)
            yield from untried
            tried = [*tried, *untried]
            if new_stage:
                self._prepare_declared_shapes(inputs)
                yield new_stage
                self._multi_stage_keys.put(_list_shapes(inputs), True)
            should_compile = bool(untried)

    def _needs_several_stages(self, key: Hashable, inputs: Inputs) -> bool:
        return bool(self._multi_stage_keys.get(key) or self._multi_stage_keys.get(_list_shapes(inputs)))

    def _compile_single_stage(
        self, key: Hashable, inputs: Inputs, state: StateEntries, has_contents: bool
    ) -> Stage | None:
        staged = self.staged_program
        program, predicts_sizes = staged.program, staged.predicts_sizes
        if self._needs_several_stages(key, inputs):
            return None
        if program.operators and program.operators[0].lower is None:
            self._multi_stage_keys.put(key, True)
            return None
        tensors: TensorTable = dict(zip(program.inputs, inputs, strict=True))
        stage = staged.compile_stage(0, tensors, state, predicts_sizes, has_contents)
        if not stage.interface.is_whole_program:
            staged.add_stage(0, tensors, predicts_sizes, stage)
            self._failed_trace_counts[key] += 1
            may_fit_other_sizes = (
                stage.interface.is_stopped_by_error and self._failed_trace_counts[key] < _MAX_FAILED_TRACES
            )
            self._multi_stage_keys.put(_list_shapes(inputs) if may_fit_other_sizes else key, True)
            return None
        self._single_stages.add(key, stage)
        if self._store and program.is_repeatable:
            self._store.save_stage(key, stage, self._create_initial_state())
        return stage

    def _prepare_declared_shapes(self, inputs: Inputs) -> None:
        """Compile for the declared shapes now, so that they cause no delay after runs on resized inputs."""
        with contextlib.suppress(Error):
            examples = []
            for declared, x in zip(self._source.input_shapes, inputs, strict=True):
                if x is None or declared is None or len(declared) != x.ndim:
                    return
                shape = [actual if size is None else size for size, actual in zip(declared, x.shape, strict=True)]
                examples.append(create_example(x.dtype, tuple(shape)))
            if self.entry and self._make_key(examples) != self._make_key(inputs):
                self.prepare(examples, should_compile=True)

    def _run_single_stage(
        self, stage: Stage, inputs: list[Array], outputs: Destinations | None, is_repeatable: bool
    ) -> tuple[Array, ...]:
        interface = stage.interface
        if not has_specialized_contents(stage, inputs):
            raise ShapeMismatchError
        if not interface.state_inputs and not interface.state_outputs:
            return self._execute(stage, inputs, [], outputs, is_repeatable)
        with self.state.lock:
            entries = self.state.get_entries(self._create_initial_state)
            if (arrays := interface.collect_state(entries)) is None:
                raise ShapeMismatchError
            # If an output's shape can be checked only after the run, the state must survive that check's failure.
            is_in_place = outputs is None or (can_write_directly(stage.executable) and not interface.state_outputs)
            arrays = {
                key: x if is_in_place and x is entries.get(key) else np.array(x, order="C") for key, x in arrays.items()
            }
            self.state.active_fast_path = self.entry
            if interface.state_outputs:
                results = self._execute(stage, inputs, list(arrays.values()), None, is_repeatable=False)
                results, new_state = results[: len(interface.outputs)], results[len(interface.outputs) :]
                results = outputs.copy_results(results) if outputs else results
                entries |= arrays | dict(zip(interface.state_outputs, new_state, strict=True))
                return results
            results = self._execute(stage, inputs, list(arrays.values()), outputs, is_repeatable)
            entries |= arrays
            return results

    def _execute(
        self,
        stage: Stage,
        inputs: list[Array],
        state_arrays: list[Array],
        outputs: Destinations | None,
        is_repeatable: bool,
    ) -> tuple[Array, ...]:
        executable = stage.executable
        if not isinstance(executable, NativeExecutable):
            results = executable.run([*inputs, *state_arrays])
            return outputs.copy_results(results) if outputs else results
        arrays = executable.normalize_inputs([*inputs, *state_arrays])
        with self._borrow_context(executable, arrays[len(inputs) :] if is_repeatable else None) as context:
            if outputs and can_write_directly(executable):
                outputs.run_natively(executable, context, arrays)
                return ()
            results = context.run(arrays)
            return outputs.copy_results(results) if outputs else results

    @contextlib.contextmanager
    def _borrow_context(
        self, executable: NativeExecutable, state_arrays: Sequence[Array] | None = None
    ) -> Iterator[RunContext]:
        """With `state_arrays`, a successful run becomes the one that the native entry repeats."""
        if self.entry:
            self.entry.invalidate_fast_path(should_wait=False)  # so that its memory is used again
        context = executable.acquire_context()
        try:
            yield context
        except BaseException:
            executable.release_context(context)
            raise
        if self.entry and state_arrays is not None:
            self.entry.install_fast_path(executable, context, state_arrays)
        else:
            executable.release_context(context)

    @deadlines.run_scope()
    def _run_staged(self, inputs: Inputs, outputs: Destinations | None, predicts_sizes: bool) -> tuple[Array, ...]:
        program = self.staged_program.program
        if not _has_state(program):
            results = StagedRun(self.programs, {}).call(program, inputs, predicts_sizes)
            return outputs.copy_results(results) if outputs else tuple(results)
        with self.state.lock:
            entries = self.state.get_entries(self._create_initial_state)
            run = StagedRun(self.programs, dict(entries))
            results = run.call(program, inputs, predicts_sizes)
            returned = outputs.copy_results(results) if outputs else tuple(results)
            entries |= copy_entries({key: x for key, x in run.state.items() if x is not entries.get(key)})
            return returned

    def _create_initial_state(self) -> StateEntries:
        if self._initial_state is None:
            run = StagedRun(self.programs, {})
            for program in self._source.get_program().setup:
                run.call(program, [])
            self._initial_state = run.state
        return self._initial_state


def create_example(dtype: DType, shape: Shape) -> Array:
    """Return an array that has an input's dtype and shape, and allocates no memory."""
    check_tensor_limits(TensorType(dtype, shape))
    return np.broadcast_to(np.zeros((), dtype), shape)


def _list_shapes(inputs: Inputs) -> tuple[Shape | None, ...]:
    return tuple([None if x is None else x.shape for x in inputs])


def _has_state(program: Program) -> bool:
    return bool(program.setup) or any(operator.has_state for operator in program.operators)
