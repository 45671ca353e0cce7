"""The mutable memory of one run of an artifact: its registers and its arenas."""

import ctypes
from collections.abc import Mapping, Sequence

import numpy as np

from nnjit.artifact.artifact import Artifact, LoopInfo
from nnjit.artifact.plan import WORD_BYTES, Status, decode_operand
from nnjit.artifact.runtime_abi import ArrayRecord, Binding, Context
from nnjit.ir import Array, Shape
from nnjit.jit.loader import LoadedCode
from nnjit.prims.control_flow import create_assertion_error
from nnjit.runtime.library import RuntimeLibrary
from nnjit.support import deadlines
from nnjit.support.errors import DeadlineError
from nnjit.support.memory import get_address

_TUPLE_ITEMS_OFFSET = tuple.__basicsize__


class ShapeMismatchError(Exception):
    """The arrays fail a guard of the executable, or an output array has the wrong type. Nothing has run."""


class MispredictionError(Exception):
    """A size that depends on data failed a guard. The run has changed neither its inputs nor the state."""


class RunContext:
    """Only one thread may use it at a time."""

    def __init__(
        self,
        artifact: Artifact,
        code: LoadedCode,
        library: RuntimeLibrary,
        segments: Sequence[Array],
        pool_address: int,
        specialized_contents: Mapping[int, bytes],
    ) -> None:
        self._artifact, self._library = artifact, library
        segment_addresses = np.array(list(map(get_address, segments)), np.int64)
        self.address: int = library.create_context(
            get_address(artifact.plan), code.address, get_address(segment_addresses), pool_address
        )
        if not self.address:
            raise MemoryError
        self.fields = Context.from_address(self.address)
        poll = _DeadlinePoll(self.fields, artifact.loops)
        contents = {index: np.frombuffer(content, np.uint8) for index, content in specialized_contents.items()}
        records = [
            ArrayRecord(id(tensor.dtype), *((get_address(contents[n]), len(contents[n])) if n in contents else (0, 0)))
            for n, tensor in enumerate([*artifact.inputs, *artifact.outputs])
        ]
        self._binding = np.frombuffer(
            bytearray().join(map(bytes, [Binding(self.address, id(poll)), *records])), np.int64
        )
        self._staging_arrays: dict[int, Array] = {}
        self.binding_address = get_address(self._binding)
        self._referents = code, segments, poll, contents

    def close(self) -> None:
        if self.address:
            self._library.destroy_context(self.address)
            self.address = 0

    __del__ = close

    def run(self, inputs: tuple[Array, ...], outputs: tuple[Array, ...] | None = None) -> tuple[Array, ...]:
        """Every array must be contiguous and aligned, and have the same dtype object as the artifact."""
        input_items = id(inputs) + _TUPLE_ITEMS_OFFSET
        result = self._library.run_binding(
            self.binding_address, input_items, len(inputs), 0 if outputs is None else id(outputs)
        )
        if isinstance(result, tuple):
            return result
        raise self._create_error(Status(result))

    def get_staging_array(self, output_index: int, shape: Shape) -> Array:
        """Return this context's array for a result that cannot be written to the caller's array directly."""
        array = self._staging_arrays.get(output_index)
        if array is None or array.shape != shape:
            self._get_output_record(output_index).aliased_input = 0  # the record may point to the old array
            array = self._staging_arrays[output_index] = np.empty(shape, self._artifact.outputs[output_index].dtype)
        return array

    def allow_alias(self, input_index: int, output_index: int, is_staged: bool) -> None:
        """Let the native entry accept one array as both. With `is_staged`, it uses the output's staging array."""
        record = self._get_output_record(output_index)
        record.aliased_input = 0
        record.staging_array = id(self._staging_arrays[output_index]) if is_staged else 0
        record.aliased_input = 1 + input_index

    def _get_output_record(self, output_index: int) -> ArrayRecord:
        offset = ctypes.sizeof(Binding) + (len(self._artifact.inputs) + output_index) * ctypes.sizeof(ArrayRecord)
        return ArrayRecord.from_address(self.binding_address + offset)

    def prepare(self, input_shapes: Sequence[Shape]) -> None:
        """Compute the sizes, and reserve the memory, of a run on inputs of these shapes."""
        for index, shape in enumerate(input_shapes):
            sizes = (ctypes.c_int64 * len(shape))(*shape)
            if status := self._library.set_input(self.address, index, 0, len(shape), ctypes.addressof(sizes)):
                raise self._create_error(Status(status))
        if status := self._library.prepare(self.address):
            raise self._create_error(Status(status))

    def evaluate(self, operand: int) -> int:
        """Return the current value of an operand of the plan."""
        register, constant = decode_operand(operand)
        return ctypes.c_int64.from_address(self.fields.registers + register * WORD_BYTES).value + constant

    def _create_error(self, status: Status) -> Exception:
        if status is not Status.ASSERTION_FAILED:
            return {Status.MISMATCH: ShapeMismatchError, Status.GUARD_FAILED: MispredictionError}.get(
                status, MemoryError
            )()
        message, invalid_value, dtype = self._artifact.assertions[self.fields.failure_index]
        parts = [part if isinstance(part, str) else self.evaluate(part) for part in message]
        return create_assertion_error(parts, np.array([self.evaluate(invalid_value)], np.int64).view(dtype)[0])


class _DeadlinePoll:
    """Called while a loop runs. Running Python code also lets signal handlers raise."""

    def __init__(self, fields: Context, loops: Sequence[LoopInfo]) -> None:
        self._fields, self._loops = fields, loops

    def __call__(self) -> None:
        loop = self._loops[self._fields.loop_index]
        seconds = (self._fields.last_poll_time - self._fields.loop_start_time) * 1e-9
        try:
            deadlines.check_deadlines(
                seconds, loop.has_loop_timeout, seconds + self._fields.finished_loop_duration * 1e-9
            )
        except DeadlineError as error:
            raise error.add_context(loop.name) from None
