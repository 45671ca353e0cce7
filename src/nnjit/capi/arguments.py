"""The sources of an execution's inputs and the sinks of its outputs."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

import numpy as np

from nnjit.capi.errors import BadDataError, OpFailedError
from nnjit.capi.memory import TensorMemory
from nnjit.ir import Array
from nnjit.nnapi.graph import Operand

type Source = Callable[[], Array | None]
"""Returns an input's value when the computation starts."""


def create_buffer_source(operand: Operand, buffer: memoryview | None, allows_padding: bool) -> Source:
    if buffer is None:
        return lambda: None
    _check_length(operand, buffer, allows_padding)
    stored = np.frombuffer(buffer, np.uint8, operand.nbytes)
    if operand.dtype == np.bool_:  # Any nonzero byte is true, but kernels assume 0 or 1.
        return partial(stored.reshape(operand.dims).astype, np.bool_)
    array = stored.view(operand.dtype).reshape(operand.dims)
    return lambda: array


def create_memory_source(operand: Operand, memory: TensorMemory) -> Source:
    return partial(memory.read, operand)


class Sink(Protocol):
    """The destination of an output."""

    @property
    def has_unknown_shape(self) -> bool:
        """Whether the output's shape is not fully specified before the computation."""

    def write(self, result: Array) -> bool:
        """Store `result`, and return whether the destination was large enough."""

    def invalidate(self) -> None:
        """Mark the destination as uninitialized after a failed computation."""


class OmittedSink:
    has_unknown_shape = False

    def write(self, result: Array) -> bool:
        return True

    def invalidate(self) -> None:
        pass


class BufferSink:
    def __init__(self, operand: Operand, buffer: memoryview, allows_padding: bool) -> None:
        self.has_unknown_shape = not operand.has_known_shape
        if operand.has_known_shape:
            _check_length(operand, buffer, allows_padding)
        self._operand = operand
        self._buffer = np.frombuffer(buffer, operand.dtype, len(buffer) // operand.dtype.itemsize)
        self._view: Array | None = None  # a prefix of the buffer, in the shape of the last result

    def write(self, result: Array) -> bool:
        if self._view is None or self._view.shape != result.shape:
            _check_result(self._operand, result)
            if result.size > self._buffer.size:
                return False
            self._view = self._buffer[: result.size].reshape(result.shape)
        self._view[...] = result
        return True

    def invalidate(self) -> None:
        pass


class MemorySink:
    def __init__(self, operand: Operand, memory: TensorMemory) -> None:
        self.has_unknown_shape = not operand.has_known_shape
        self._operand, self._memory = operand, memory

    def write(self, result: Array) -> bool:
        _check_result(self._operand, result)
        self._memory.value = result
        return True

    def invalidate(self) -> None:
        self._memory.value = None


def _check_length(operand: Operand, buffer: memoryview, allows_padding: bool) -> None:
    if len(buffer) < operand.nbytes or (len(buffer) > operand.nbytes and not allows_padding):
        raise BadDataError(f"{operand} requires {operand.nbytes} bytes, but length is {len(buffer)}")


def _check_result(operand: Operand, result: Array) -> None:
    if not operand.accepts_shape(result.shape):
        raise OpFailedError(f"result shape {list(result.shape)} is incompatible with {operand}")
