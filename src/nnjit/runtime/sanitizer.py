"""Guard mode, set by NNJIT_GUARD=1: an out-of-bounds access ends the process, and an uninitialised read fails the run.

Each run is made three times. Twice, a plan in which every buffer has pages of its own runs with a guard page next to
each buffer: first at its end, then at its start. The third is the real plan, with its threads and shared arena. Inputs
and constants are read-only. All other memory starts as a different poison each time, and the results must be identical.
"""

import ctypes
import mmap
import os
from collections.abc import Collection, Sequence

import numpy as np

from nnjit.ir import UINT8, Array
from nnjit.runtime.executable import NativeExecutable
from nnjit.support.libc import LIBC
from nnjit.support.memory import get_address

_NO_ACCESS = 0
_POISONS = 0xFF, 0x7B, 0xC5  # as floats: NaN, huge and negative
_Callback = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)


def is_enabled() -> bool:
    return os.environ.get("NNJIT_GUARD") == "1"


def allocate_with_guard_pages(
    nbytes: int, poison: int, at_end: bool = True, content: Array | None = None, is_writable: bool = False
) -> Array:
    """Return bytes between two inaccessible pages. With a `content`, they are read-only unless `is_writable`."""
    page = mmap.PAGESIZE
    capacity = nbytes + -nbytes % page
    memory = np.frombuffer(mmap.mmap(-1, capacity + 2 * page, flags=mmap.MAP_PRIVATE), UINT8)
    before, inside, after = np.split(memory, [page, page + capacity])
    inside[:] = poison
    data: Array = inside[capacity - nbytes :] if at_end else inside[:nbytes]
    if content is not None:
        data[:] = np.ascontiguousarray(content).reshape(-1).view(UINT8)
        if not is_writable and nbytes:
            _protect(inside, mmap.PROT_READ)
    _protect(before, _NO_ACCESS)
    _protect(after, _NO_ACCESS)
    return data


def _protect(pages: Array, access: int) -> None:
    if LIBC.mprotect(ctypes.c_void_p(get_address(pages)), ctypes.c_size_t(pages.nbytes), access):
        raise MemoryError("the system allows no more guard pages")


class SanitizedExecutable:
    def __init__(self, isolated: NativeExecutable, planned: NativeExecutable, updated_inputs: Collection[int]) -> None:
        self._isolated, self._planned, self._updated_inputs = isolated, planned, updated_inputs

    def run(self, inputs: Sequence[Array]) -> tuple[Array, ...]:
        configurations = zip(
            (self._isolated, self._isolated, self._planned), _POISONS, (True, False, True), strict=True
        )
        runs = [self._run_once(inputs, *configuration) for configuration in configurations]
        for index, versions in enumerate(zip(*runs, strict=True)):
            if any(x.shape != versions[0].shape or x.tobytes() != versions[0].tobytes() for x in versions):
                raise AssertionError(f"result {index} depends on the buffers' addresses or on uninitialised memory")
        output_count = len(self._planned.artifact.outputs)
        for index, contents in zip(self._updated_inputs, runs[0][output_count:], strict=True):
            inputs[index][...] = contents
        return tuple(runs[0][:output_count])

    def _run_once(
        self, inputs: Sequence[Array], executable: NativeExecutable, poison: int, at_end: bool
    ) -> list[Array]:
        """Return copies of the outputs, then of the updated inputs."""
        artifact, blocks = executable.artifact, {}

        def allocate(nbytes: int) -> int:
            block = allocate_with_guard_pages(nbytes, poison, at_end)
            blocks[get_address(block)] = block
            return get_address(block)

        def release(address: int) -> int:
            blocks.pop(address, None)
            return 0

        def isolate(array: Array, is_writable: bool = False) -> Array:
            memory = allocate_with_guard_pages(array.nbytes, poison, at_end, array, is_writable)
            return np.ndarray(array.shape, array.dtype, memory)

        callbacks = _Callback(allocate), _Callback(release)
        context = executable.create_context([isolate(segment.memory) for segment in artifact.segments])
        context.fields.allocate, context.fields.release = (
            ctypes.cast(x, ctypes.c_void_p).value or 0 for x in callbacks
        )
        context.fields.allocates_exactly = True
        try:
            arrays = executable.normalize_inputs([isolate(x, n in self._updated_inputs) for n, x in enumerate(inputs)])
            shapes = executable.infer_output_shapes(context, [x.shape for x in inputs])
            outputs = tuple(
                isolate(
                    np.full((*shape, tensor.dtype.itemsize), poison, UINT8).view(tensor.dtype)[..., 0], is_writable=True
                )
                for shape, tensor in zip(shapes, artifact.outputs, strict=True)
                if shape is not None
            )
            results = context.run(arrays, outputs if len(outputs) == len(shapes) else None)
        finally:
            context.close()
        return [x.copy() for x in (*results, *(arrays[index] for index in self._updated_inputs))]
