"""Runs into arrays that the caller owns, of which an output may be an input's own."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.array_utils import byte_bounds

from nnjit.ir import Array
from nnjit.runtime.context import RunContext, ShapeMismatchError
from nnjit.runtime.executable import Executable, NativeExecutable
from nnjit.support.errors import InputError
from nnjit.support.memory import get_address


class Destinations:
    """The output arrays of one run, which overlap nothing but an input that is the same array."""

    def __init__(self, inputs: Sequence[Array | None], outputs: Sequence[Array]) -> None:
        self._outputs = outputs
        positions = [position for position, x in enumerate(inputs) if x is not None]
        indices = {position: index for index, position in enumerate(positions)}  # a stage has no omitted inputs
        self._aliases = [(indices[input], output) for input, output in find_aliases(inputs, outputs)]

    def run_natively(self, executable: NativeExecutable, context: RunContext, inputs: tuple[Array, ...]) -> None:
        """Kernels write each output directly, unless it is strided or would overwrite an input too early."""
        artifact, outputs = executable.artifact, self._outputs
        staged = {output for input, output in self._aliases if not artifact.may_alias(input, output)}
        arrays = list(outputs)
        for index, (x, tensor) in enumerate(zip(outputs, artifact.outputs, strict=True)):
            if index in staged or not (x.flags.c_contiguous and x.flags.aligned):
                staged.add(index)
                arrays[index] = context.get_staging_array(index, x.shape)
            elif x.dtype is not tensor.dtype or type(x) is not np.ndarray:
                arrays[index] = x.view(tensor.dtype, np.ndarray)
        try:
            context.run(inputs, tuple(arrays))
        except ShapeMismatchError:
            # If the mismatch is in the inputs, this raises the same error again.
            self._check_shapes(executable.infer_output_shapes(context, [x.shape for x in inputs]))
            raise
        for index in staged:
            np.copyto(np.asarray(outputs[index]), arrays[index])
        for input, output in self._aliases:
            context.allow_alias(input, output, is_staged=not artifact.may_alias(input, output))

    def copy_results(self, results: Sequence[Array]) -> tuple[Array, ...]:
        self._check_shapes([x.shape for x in results])
        for result, output in zip(results, self._outputs, strict=True):
            np.copyto(np.asarray(output), result)
        return ()

    def _check_shapes(self, expected_shapes: Sequence[Sequence[int] | None]) -> None:
        for index, (expected, output) in enumerate(zip(expected_shapes, self._outputs, strict=True)):
            if expected is not None and output.shape != tuple(expected):
                raise InputError(f"output {index} must have shape {list(expected)}, not {list(output.shape)}")


def can_write_directly(executable: Executable) -> bool:
    """Return whether the outputs' shapes can be checked before the run, as `Destinations.run_natively` requires."""
    return isinstance(executable, NativeExecutable) and not executable.has_data_dependent_outputs


def find_aliases(inputs: Sequence[Array | None], outputs: Sequence[Array]) -> list[tuple[int, int]]:
    """Return the positions of each input and output that are the same array. Any other overlap is an error."""
    arrays = {index: x for index, x in enumerate([*inputs, *outputs]) if x is not None and x.size}
    aliases, open_ranges = [], list[tuple[int, int]]()
    for start, stop, index in sorted([(*_get_byte_range(x), index) for index, x in arrays.items()]):
        open_ranges = [(other_stop, other) for other_stop, other in open_ranges if other_stop > start]
        for _, other in open_ranges:
            first, second = sorted((index, other))
            if (output := second - len(inputs)) < 0:
                continue
            if first < len(inputs) and _is_same_array(arrays[first], arrays[second]):
                aliases.append((first, output))
            elif np.shares_memory(arrays[first], arrays[second]):
                subject = f"input {first}" if first < len(inputs) else f"output {first - len(inputs)}"
                raise InputError(f"output {output} overlaps {subject}; it may only be the same array as an input")
        open_ranges.append((stop, index))
    return aliases


def _get_byte_range(array: Array) -> tuple[int, int]:
    if not array.flags.c_contiguous:
        return byte_bounds(array)
    start = get_address(array)
    return start, start + array.nbytes


def _is_same_array(first: Array, second: Array) -> bool:
    if (get_address(first), first.dtype, first.shape) != (get_address(second), second.dtype, second.shape):
        return False
    return all(size == 1 or a == b for size, a, b in zip(first.shape, first.strides, second.strides, strict=True))
