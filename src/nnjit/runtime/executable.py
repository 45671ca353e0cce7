"""A loaded artifact."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Protocol

import numpy as np

from nnjit.artifact.artifact import Artifact
from nnjit.ir import Array, Shape
from nnjit.jit.loader import LoadedCode
from nnjit.runtime.context import RunContext
from nnjit.runtime.library import RuntimeLibrary


class Executable(Protocol):
    def run(self, inputs: Sequence[Array]) -> tuple[Array, ...]:
        """Return new arrays. Raises ShapeMismatchError or MispredictionError if a guard fails."""


class NativeExecutable:
    """Many threads may run it at once. Each run takes an idle context, or creates one."""

    def __init__(
        self,
        artifact: Artifact,
        library: RuntimeLibrary,
        pool_size: int = 1,
        specialized_contents: Mapping[int, bytes] = {},
    ) -> None:
        self.artifact, self._library, self.specialized_contents = artifact, library, specialized_contents
        self._code = LoadedCode(artifact.code)
        self._pool_address = (
            library.get_pool(pool_size) if min(pool_size, artifact.read_header().thread_count) > 1 else 0
        )
        self._idle_contexts: list[RunContext] = []

    @cached_property
    def has_data_dependent_outputs(self) -> bool:
        return any(record.is_owned_by_plan for record in self.artifact.read_tensor_records())

    def create_context(self, segments: Sequence[Array] | None = None) -> RunContext:
        segments = [segment.memory for segment in self.artifact.segments] if segments is None else segments
        return RunContext(
            self.artifact, self._code, self._library, segments, self._pool_address, self.specialized_contents
        )

    def acquire_context(self) -> RunContext:
        try:
            return self._idle_contexts.pop()
        except IndexError:
            return self.create_context()

    def release_context(self, context: RunContext) -> None:
        self._idle_contexts.append(context)

    def free_idle_contexts(self) -> None:
        self._idle_contexts.clear()

    def normalize_inputs(self, inputs: Sequence[Array]) -> tuple[Array, ...]:
        """Return the arrays as `RunContext.run` takes them. Only strided or unaligned ones are copied."""
        return tuple([normalize_array(x, tensor.dtype) for x, tensor in zip(inputs, self.artifact.inputs, strict=True)])

    def run(self, inputs: Sequence[Array]) -> tuple[Array, ...]:
        context = self.acquire_context()
        try:
            return context.run(self.normalize_inputs(inputs))
        finally:
            self.release_context(context)

    def infer_output_shapes(self, context: RunContext, input_shapes: Sequence[Shape]) -> list[Shape | None]:
        """Return None for each shape that depends on data."""
        context.prepare(input_shapes)
        return [None if shape is None else tuple(map(context.evaluate, shape)) for shape in self._output_shapes]

    @cached_property
    def _output_shapes(self) -> list[list[int] | None]:
        """The operands of each output's sizes, or None if they depend on data."""
        return [
            None if record.is_owned_by_plan else self.artifact.plan[record.shape :][: record.rank].tolist()
            for record in self.artifact.read_tensor_records()[len(self.artifact.inputs) :]
        ]


def normalize_array(array: Array, dtype: np.dtype[np.generic]) -> Array:
    flags = array.flags
    array = array if flags.c_contiguous and flags.aligned else np.array(array, order="C")
    return array if array.dtype is dtype and type(array) is np.ndarray else array.view(dtype, np.ndarray)
