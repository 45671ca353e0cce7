"""Runs a program stage by stage, with its host operators in between."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from nnjit.artifact.stage import ShapePattern, TensorTable
from nnjit.dispatch.backends import Backend, Stage
from nnjit.ir import Array, Value
from nnjit.ir.program import Operator, Program
from nnjit.runtime.context import MispredictionError, ShapeMismatchError
from nnjit.runtime.executable import NativeExecutable
from nnjit.runtime.state import StateEntries
from nnjit.support.errors import Error, InputError, LimitError
from nnjit.support.lru import LruCache

MAX_VARIANTS = 32  # of a stage
_MAX_CHANNEL_LIKE_SIZE = 4

type DeclaredShapes = Mapping[int, ShapePattern | None]
"""Replacements for the shapes that a program declares, by tensor."""


def find_shape_pattern(declared: ShapePattern | None, shape: Sequence[int]) -> ShapePattern:
    """A size is dynamic if it is declared so, or is in a group of resized axes. Earlier runs have no effect."""
    if declared is None or len(declared) != len(shape):
        return (None,) * len(shape)
    resized_axes = {axis for group in _find_resized_groups(declared, shape) for axis in group}
    return tuple([None if axis in resized_axes else size for axis, size in enumerate(declared)])


def _find_resized_groups(declared: ShapePattern | None, shape: Sequence[int]) -> list[dict[int, int]]:
    """Return the declared sizes, by axis, of each group in which one differs from `shape`.

    The spatial axes are one group, so that there is no compilation for each subset of them. Any other axis is its own.
    """
    if declared is None or len(declared) != len(shape):
        return []
    fixed = {axis: size for axis, size in enumerate(declared) if size is not None}
    candidates = range(1, len(shape)) if len(shape) >= 4 else range(len(shape) - 1)  # without the batch or the features
    spatial = {axis: size for axis, size in fixed.items() if axis in candidates and size > _MAX_CHANNEL_LIKE_SIZE}
    groups = [spatial, *({axis: size} for axis, size in fixed.items() if axis not in spatial)]
    return [group for group in groups if any(shape[axis] != size for axis, size in group.items())]


class VariantCache:
    """Compiled forms of one stage, by key. Those with the same key differ in their guards. It never blocks."""

    def __init__(self) -> None:
        self._stages: LruCache[Hashable, list[Stage]] = LruCache(MAX_VARIANTS)

    def get(self, key: Hashable) -> list[Stage]:
        return self._stages.get(key) or []

    def add(self, key: Hashable, stage: Stage) -> None:
        for stages in self._stages.values():  # so that memory does not grow with the number of variants
            for _, executable in stages:
                if isinstance(executable, NativeExecutable):
                    executable.free_idle_contexts()
        self._stages.put(key, [stage, *self.get(key)[: MAX_VARIANTS - 1]])


def has_specialized_contents(stage: Stage, inputs: Sequence[Array]) -> bool:
    return all(inputs[index].tobytes() == contents for index, contents in stage.interface.specialized_contents.items())


class StagedProgram:
    """The stages of one program. Threads may share it."""

    def __init__(self, program: Program, backend: Backend, declared_shapes: DeclaredShapes) -> None:
        self.program, self._backend, self._declared_shapes = program, backend, declared_shapes
        self.last_readers = {
            t: n for n, operator in enumerate(program.operators) for t in operator.inputs if t is not None
        }
        self.last_readers |= dict.fromkeys(program.outputs, len(program.operators))
        self.predicts_sizes = backend.supports_symbolic_sizes
        self._variants: dict[tuple[int, bool], VariantCache] = {}
        self._consulted_tensors: dict[int, frozenset[int]] = {}  # only these distinguish the variants at a position

    def iterate_stages(
        self, start: int, tensors: TensorTable, state: Mapping[Hashable, Any], predicts_sizes: bool
    ) -> Iterator[Stage]:
        """Yield the stages that may fit `tensors`, and then new ones."""
        yield from self._variants.setdefault((start, predicts_sizes), VariantCache()).get(
            self._make_key(start, tensors)
        )
        # A symbolic stage fails on the inputs that it was compiled for if an intermediate result overflows int64.
        for is_symbolic in (True, False):
            stage = self.compile_stage(start, tensors, state, predicts_sizes, is_symbolic=is_symbolic)
            self.add_stage(start, tensors, predicts_sizes, stage)
            yield stage

    def compile_stage(
        self,
        start: int,
        tensors: TensorTable,
        state: Mapping[Hashable, Any],
        predicts_sizes: bool,
        has_contents: bool = True,
        is_symbolic: bool = True,
    ) -> Stage:
        from nnjit.compiler.stages import StageRequest

        arrays = {tensor: x for tensor, x in tensors.items() if isinstance(x, np.ndarray)}
        patterns = {tensor: self._get_pattern(tensor, x) for tensor, x in arrays.items()}
        excluded_sizes = [
            (tensor, group)
            for tensor, x in arrays.items()
            for group in _find_resized_groups(self._get_declared_shape(tensor), x.shape)
        ]
        request = StageRequest(
            self.program, start, tensors, patterns, state, predicts_sizes, has_contents, excluded_sizes
        )
        return self._backend.compile_stage(request if is_symbolic else request.specialize())

    def add_stage(self, start: int, tensors: TensorTable, predicts_sizes: bool, stage: Stage) -> None:
        self._consulted_tensors[start] = (
            self._consulted_tensors.get(start, frozenset()) | stage.interface.consulted_tensors
        )
        self._variants.setdefault((start, predicts_sizes), VariantCache()).add(self._make_key(start, tensors), stage)

    def _get_pattern(self, tensor: int, array: Array) -> ShapePattern:
        if not self._backend.supports_symbolic_sizes:
            return array.shape
        return find_shape_pattern(self._get_declared_shape(tensor), array.shape)

    def _get_declared_shape(self, tensor: int) -> ShapePattern | None:
        return self._declared_shapes.get(tensor, self.program.tensors[tensor].shape)

    def _make_key(self, start: int, tensors: TensorTable) -> Hashable:
        key: list[Hashable] = []
        for tensor in sorted(self._consulted_tensors.get(start, ())):
            # A tensor that another variant consulted may be absent, or be a constant of the program.
            if isinstance(value := tensors.get(tensor), np.ndarray):
                key.append((tensor, value.dtype, self._get_pattern(tensor, value)))
            else:
                key.append((tensor, None if value is None else value.constant_key))
        return tuple(key)


class ProgramCache:
    """The stages of a model and of its subgraphs, on one back end."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._programs: dict[Program, StagedProgram] = {}

    def get_staged_program(self, program: Program, declared_shapes: DeclaredShapes | None = None) -> StagedProgram:
        if program not in self._programs:
            self._programs.setdefault(program, StagedProgram(program, self._backend, declared_shapes or {}))
        return self._programs[program]


class StagedRun:
    """One run of a model: the `program.Host` of its host operators. It changes `state`, but no array in it."""

    def __init__(self, programs: ProgramCache, state: StateEntries) -> None:
        self.state, self._programs = state, programs

    def call(self, program: Program, inputs: Sequence[Array | None], predicts_sizes: bool = True) -> list[Array]:
        staged = self._programs.get_staged_program(program)
        tensors: TensorTable = dict(zip(program.inputs, inputs, strict=True))
        position, predicts_sizes = 0, predicts_sizes and staged.predicts_sizes
        while position < len(program.operators):
            operator, stop = program.operators[position], position
            if operator.lower is not None:
                try:
                    stop = self._run_stage_at(staged, position, tensors, predicts_sizes)
                except MispredictionError:
                    predicts_sizes = False
                    continue
            if stop == position:
                self.run_on_host(program, operator, tensors)
            position = max(stop, position + 1)
            for tensor in [tensor for tensor in tensors if staged.last_readers.get(tensor, -1) < position]:
                del tensors[tensor]
        return _collect_outputs(program, tensors)

    def _run_stage_at(self, staged: StagedProgram, start: int, tensors: TensorTable, predicts_sizes: bool) -> int:
        """Return the position after the stage."""
        for stage in staged.iterate_stages(start, tensors, self.state, predicts_sizes):
            interface = stage.interface
            inputs: list[Any] = [tensors[tensor] for tensor in interface.inputs]
            state_arrays = interface.collect_state(self.state)
            if state_arrays is None or not has_specialized_contents(stage, inputs):
                continue
            updated = {
                key: np.array(x, order="C") for key, x in state_arrays.items() if interface.state_inputs[key].is_updated
            }
            try:
                results = self.run_stage(stage, [*inputs, *(state_arrays | updated).values()])
            except ShapeMismatchError:
                continue
            except MispredictionError:
                if interface.has_unpredictable_sizes:
                    raise
                continue
            tensors.update(interface.folded_outputs)
            tensors.update(zip(interface.outputs, results, strict=False))
            self.state.update(
                updated | dict(zip(interface.state_outputs, results[len(interface.outputs) :], strict=True))
            )
            return interface.stop
        raise LimitError("a size of the run exceeds the range of int64")

    def run_stage(self, stage: Stage, inputs: Sequence[Array]) -> Sequence[Array]:
        return stage.executable.run(inputs)

    def run_on_host(self, program: Program, operator: Operator, tensors: TensorTable) -> None:
        assert operator.run is not None
        try:
            results = operator.run(self, [_get_array(program, tensors, tensor) for tensor in operator.inputs])
            operator.check_result_count(results)
        except Error as error:
            raise error.add_context(str(operator)) from error.__cause__
        # A result may be one of the inputs, or a constant, which the caller must not own.
        tensors.update(zip(operator.outputs, (np.array(x, order="C") for x in results), strict=True))


def _collect_outputs(program: Program, tensors: TensorTable) -> list[Array]:
    outputs = []
    for position, tensor in enumerate(program.outputs):
        if (array := _get_array(program, tensors, tensor)) is None:
            raise InputError(f"output {program.tensors[tensor].name!r} has no value")
        is_new = array is tensors.get(tensor) and tensor not in (*program.inputs, *program.outputs[:position])
        outputs.append(array if is_new else np.array(array, order="C"))
    return outputs


def _get_array(program: Program, tensors: TensorTable, tensor: int | None) -> Array | None:
    value = None if tensor is None else tensors[tensor] if tensor in tensors else program.tensors[tensor].value
    return value.read() if isinstance(value, Value) else value
