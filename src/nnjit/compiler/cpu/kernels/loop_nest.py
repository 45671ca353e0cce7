"""Loops that visit several strided tensors in step."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from nnjit.compiler.llvm.builder import FunctionBuilder, Pointer, Vector
from nnjit.ir import Dim, Shape
from nnjit.ir.symbolic import estimate_offset
from nnjit.prims import minimum


class Axis(NamedTuple):
    size: Dim
    strides: Shape  # of each tensor, in bytes


def merge_axes(shape: Shape, strides: Sequence[Shape]) -> list[Axis]:
    """Return the fewest axes that visit the tensors, in the order of the first one's memory."""
    input_axes = [Axis(size, steps) for size, steps in zip(shape, zip(*strides, strict=True), strict=True) if size != 1]
    axes: list[Axis] = []
    for size, steps in sorted(input_axes, key=lambda axis: -abs(estimate_offset(axis.strides[0]))):
        if axes and all(outer == step * size for outer, step in zip(axes[-1].strides, steps, strict=True)):
            size *= axes.pop().size
        axes.append(Axis(size, steps))
    return axes


def list_nest_arguments(axes: Sequence[Axis]) -> list[Dim]:
    """Return the arguments that `emit_loop_nest` reads."""
    return [number for axis in axes for number in (axis.size, *axis.strides)]


@contextmanager
def emit_loop_nest(f: FunctionBuilder, depth: int, starts: Sequence[Pointer]) -> Iterator[Sequence[Pointer]]:
    """Read the kernel's last arguments, loop over the axes that they describe, and yield each tensor's address."""
    axes = [(f.read_integer(), [f.read_integer() for _ in starts]) for _ in range(depth)]
    with ExitStack() as loops:
        for size, strides in axes:
            index = loops.enter_context(f.loop(size, nonempty=True))
            starts = [start + index * stride for start, stride in zip(starts, strides, strict=True)]
        yield starts


@contextmanager
def emit_overlapping_steps(length: Vector, step: int) -> Iterator[Vector]:
    """Loop over a length of at least one step. The last step overlaps the previous one, so there is no tail."""
    last = length - step
    with length.f.loop(length, step=step, nonempty=True) as start:
        yield start if step == 1 else minimum(start, last)
