"""An execution: its arguments, its state machine, and the result of its last computation."""

import mmap
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

from nnjit import nnapi
from nnjit.capi.arguments import (
    BufferSink,
    MemorySink,
    OmittedSink,
    Sink,
    Source,
    create_buffer_source,
    create_memory_source,
)
from nnjit.capi.compilation import Compilation, Direction
from nnjit.capi.enums import DurationCode
from nnjit.capi.errors import BadDataError, BadStateError, OpFailedError
from nnjit.capi.events import Event
from nnjit.capi.memory import Memory, Role, TensorMemory, refine_operand
from nnjit.ir import Array
from nnjit.nnapi import ResultCode
from nnjit.nnapi.futures import run_in_background
from nnjit.nnapi.graph import Operand
from nnjit.support.errors import Error, InputError, InvalidModelError


class _Result(NamedTuple):
    shapes: list[tuple[int, ...]]
    is_sufficient: list[bool]
    queued_ns: int
    started_ns: int
    computed_ns: int
    ended_ns: int


class Execution:
    def __init__(self, compilation: Compilation) -> None:
        self.compilation = compilation
        self.is_reusable = False
        self.measures_timing = False
        self.timeout: float | None = None
        self.loop_timeout: float | None = None
        self._compiled = compilation.get_compiled_model()
        self._allows_padding = False
        self._sources: dict[int, Source] = {}
        self._sinks: dict[int, Sink] = {}
        self._has_started = False
        self._compute_lock = threading.Lock()
        self._result: _Result | None = None

    def require_unstarted(self) -> None:
        if self._has_started:
            raise BadStateError("an execution cannot be changed once it has started")

    def allow_padding(self, allow: bool) -> None:
        self.require_unstarted()
        if self._sources or self._sinks:
            raise BadStateError("padding must be enabled before any input or output is set")
        self._allows_padding = allow

    def get_settable_operand(self, direction: Direction, index: int) -> Operand:
        """Return an input or output, after checking that the execution may still be modified."""
        self.require_unstarted()
        return self.compilation.get_operand(direction, index)

    def set_buffer(self, direction: Direction, index: int, operand: Operand, buffer: memoryview | None) -> None:
        """`operand` has the caller's dimensions. If `buffer` is None, the argument is omitted."""
        if direction == Direction.INPUT:
            _set_once(self._sources, direction, index, create_buffer_source(operand, buffer, self._allows_padding))
        else:
            sink: Sink = OmittedSink() if buffer is None else BufferSink(operand, buffer, self._allows_padding)
            _set_once(self._sinks, direction, index, sink)

    def set_memory(
        self, direction: Direction, index: int, operand: Operand, memory: Memory, offset: int, length: int
    ) -> None:
        if not isinstance(memory, TensorMemory):
            access = mmap.PROT_READ if direction == Direction.INPUT else mmap.PROT_WRITE
            self.set_buffer(direction, index, operand, memory.get_region(offset, length, access))
            return
        if Role(self.compilation, direction, index) not in memory.roles:
            raise BadDataError(f"the memory's descriptor has no role for {direction.value} {index} of this compilation")
        if offset or length:
            raise BadDataError(
                f"offset and length must be 0 for a memory created from a descriptor, not {offset} and {length}"
            )
        operand = refine_operand(operand, memory.operand.dims)
        if direction == Direction.INPUT:
            _set_once(self._sources, direction, index, create_memory_source(operand, memory))
        else:
            _set_once(self._sinks, direction, index, MemorySink(operand, memory))

    def compute(self) -> None:
        self._begin()
        self._complete(time.monotonic_ns(), (), None)

    def start(self, dependencies: Sequence[Event] = (), fenced_timeout: float | None = None) -> Future[None]:
        """Compute on another thread, once the dependencies are signalled."""
        for index, event in enumerate(dependencies):
            if event.has_failed:
                raise OpFailedError(f"dependency {index} has failed")
        self._begin()
        queued_ns = time.monotonic_ns()
        try:
            return run_in_background(lambda: self._complete(queued_ns, dependencies, fenced_timeout))
        except RuntimeError:  # No thread could be started.
            self._compute_lock.release()
            raise

    def require_output_shapes(self) -> None:
        for index, sink in self._sinks.items():
            if sink.has_unknown_shape:
                raise BadDataError(
                    f"output {index} has unspecified dimensions, which a fenced execution does not allow"
                )

    def get_output_shape(self, index: int) -> tuple[int, ...]:
        result = self._get_result()
        self.compilation.get_operand(Direction.OUTPUT, index)
        return result.shapes[index]

    def require_sufficient_size(self, index: int) -> None:
        result = self._get_result()
        if not result.is_sufficient[index]:
            reason = f"the buffer of output {index} is too small for a result of shape {list(result.shapes[index])}"
            raise Error(reason, code=ResultCode.OUTPUT_INSUFFICIENT_SIZE)

    def get_duration(self, code: DurationCode) -> int:
        """Return nanoseconds. "On hardware" is the model's run; "in driver" adds copying the outputs."""
        result = self._get_result()
        if not self.measures_timing or not all(result.is_sufficient):
            raise BadStateError("durations need setMeasureTiming and a computation that succeeded")
        return {
            DurationCode.DURATION_ON_HARDWARE: result.computed_ns - result.started_ns,
            DurationCode.DURATION_IN_DRIVER: result.ended_ns - result.queued_ns,
            DurationCode.FENCED_DURATION_ON_HARDWARE: result.computed_ns - result.started_ns,
            DurationCode.FENCED_DURATION_IN_DRIVER: result.ended_ns - result.started_ns,
        }[code]

    def _get_result(self) -> _Result:
        if self._result is None:
            raise BadStateError("the execution has not completed, or has failed")
        return self._result

    def _begin(self) -> None:
        if not self._compute_lock.acquire(blocking=False):
            raise BadStateError("the execution is already computing")
        try:
            if not self._has_started:
                self._sources = _sort_arguments(self._sources, Direction.INPUT, self.compilation)
                self._sinks = _sort_arguments(self._sinks, Direction.OUTPUT, self.compilation)
            elif not self.is_reusable:
                raise BadStateError("the execution has already been computed, and setReusable was not called")
        except Error:
            self._compute_lock.release()
            raise
        self._has_started = True
        self._result = None

    def _complete(self, queued_ns: int, dependencies: Sequence[Event], fenced_timeout: float | None) -> None:
        try:
            for event in dependencies:
                event.wait()
            started_ns = time.monotonic_ns() if dependencies else queued_ns
            outputs = self._run(queued_ns, fenced_timeout)
            computed_ns = time.monotonic_ns()
            is_sufficient = [self._sinks[index].write(output) for index, output in enumerate(outputs)]
            shapes = [output.shape for output in outputs]
            self._result = _Result(shapes, is_sufficient, queued_ns, started_ns, computed_ns, time.monotonic_ns())
            if not all(is_sufficient):
                self.require_sufficient_size(is_sufficient.index(False))
        except BaseException:
            for sink in self._sinks.values():
                sink.invalidate()
            raise
        finally:
            self._compute_lock.release()

    def _run(self, queued_ns: int, fenced_timeout: float | None) -> tuple[Array, ...]:
        inputs = [source() for source in self._sources.values()]
        try:
            if self.timeout is None and self.loop_timeout is None and fenced_timeout is None:
                return self._compiled.run(*inputs)
            waited_seconds = (time.monotonic_ns() - queued_ns) / 1e9
            remaining_seconds = None if self.timeout is None else max(self.timeout - waited_seconds, 0.0)
            with nnapi.time_limits(remaining_seconds, self.loop_timeout), nnapi.time_limits(fenced_timeout):
                return self._compiled.run(*inputs)
        except (InputError, InvalidModelError) as error:
            # NNAPI reserves BAD_DATA for a call's own arguments, and the inputs were accepted when they were set.
            raise OpFailedError(str(error)) from error


def _set_once[Argument](arguments: dict[int, Argument], direction: Direction, index: int, argument: Argument) -> None:
    if index in arguments:
        raise BadStateError(f"{direction.value} {index} is already set")
    arguments[index] = argument


def _sort_arguments[Argument](
    arguments: dict[int, Argument], direction: Direction, compilation: Compilation
) -> dict[int, Argument]:
    indices = range(len(compilation.operands[direction]))
    if missing := [index for index in indices if index not in arguments]:
        raise BadDataError(f"{direction.value} {missing[0]} has not been set")
    return {index: arguments[index] for index in indices}
