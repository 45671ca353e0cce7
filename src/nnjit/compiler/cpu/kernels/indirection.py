"""How a kernel finds the pixels of an NHWC tensor, which it numbers consecutively across rows and images.

Evenly spaced pixels need only a stride. Any others get an indirection buffer of byte offsets, which is filled just
before the kernel runs. So one kernel serves any image size, stride, batch or padded layout, with no border cases.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from nnjit.compiler.cpu.kernels.loop_nest import merge_axes
from nnjit.compiler.cpu.memref import MemRef, allocate_temporary
from nnjit.compiler.cpu.plan_ir import Kernel, PlanBuilder
from nnjit.compiler.llvm.builder import FunctionBuilder, Variable, Vector, divide_unsigned
from nnjit.ir import INT64, Dim, TensorType
from nnjit.ir.symbolic import estimate_dim, get_min_nonzero, get_upper_bound, is_static, max_dim, min_dim
from nnjit.prims import minimum, select
from nnjit.support.memory import divide_rounding_up

_MAX_PIXELS = 4096  # in an indirection buffer, so that it stays in cache
_SPARE_ENTRIES = 16  # the last store of a row may pass its end

type Span = tuple[Dim, Dim]
"""The first of some pixels or tiles, and their count."""


@dataclass(frozen=True)
class FillOffsetsKernel(Kernel):
    def emit(self, f: FunctionBuilder) -> None:
        table, first, count, height, width = f.read_pointer(), *(f.read_integer() for _ in range(4))
        image_stride, row_stride, column_stride = (f.read_integer() for _ in range(3))
        lanes, end = 2 * f.isa.lanes(INT64), table + count * 8
        row, column, image_offset, position = (*(Variable(f.constant(0)) for _ in range(3)), Variable(table))
        with f.if_then(first > 0):
            line = divide_unsigned(first, width)
            image = divide_unsigned(line, height)
            row.value, column.value, image_offset.value = (
                line - image * height,
                first - line * width,
                image * image_stride,
            )
        lane_offsets = column_stride * f.constants(range(lanes), INT64)
        with f.infinite_loop() as exit_label:
            row_offset, start = image_offset.value + row.value * row_stride, position.value
            length = minimum(width - column.value, (end.address() - start.address()) >> 3)
            offsets = Variable(lane_offsets + (row_offset + column.value * column_stride))
            with f.loop(length, step=lanes, nonempty=True) as index:
                (start + index * 8).store(offsets.value)
                offsets.value += column_stride * lanes
            position.value = start + length * 8
            f.branch(position.value.address().equal(end.address()), exit_label)
            is_last_row = (row.value + 1).equal(height)
            row.value, column.value = select(is_last_row, 0, row.value + 1), f.constant(0)
            image_offset.value += select(is_last_row, image_stride, 0)


class PixelRange(NamedTuple):
    """Some consecutive pixels of several tensors."""

    pixel_count: Dim
    tensors: list[MemRef]  # the address of each that the offsets are relative to
    is_indirect: tuple[bool, ...]
    locators: list[MemRef | Dim]  # the argument for each: an indirection buffer, or a stride

    def slice(self, start: Dim, count: Dim) -> PixelRange:
        tensors, locators = list(self.tensors), list(self.locators)
        for index, (tensor, locator) in enumerate(zip(self.tensors, self.locators, strict=True)):
            if isinstance(locator, MemRef):
                locators[index] = locator.slice(0, start, count)
            else:
                tensors[index] = tensor._replace(offset=tensor.offset + start * locator)
        return PixelRange(count, tensors, self.is_indirect, locators)


@contextmanager
def iterate_pixel_ranges(
    plan: PlanBuilder, tensors: Sequence[MemRef], span: Span | None = None
) -> Iterator[PixelRange]:
    """Emit the block for each of some ranges that cover `span`, or all pixels. The tensors share three sizes."""
    shape, strides = tensors[0].shape[:3], list(map(_find_pixel_stride, tensors))
    start, total = span or (0, math.prod(shape))
    is_indirect = tuple(stride is None for stride in strides)
    size = total
    if any(is_indirect) and get_upper_bound(total) > _MAX_PIXELS:
        size = divide_rounding_up(total, max_dim(divide_rounding_up(total, _MAX_PIXELS), 1))
        min_size = min(get_min_nonzero(total), _MAX_PIXELS // 2)
        size = plan.assign(size, min_size, _MAX_PIXELS, min(estimate_dim(total), _MAX_PIXELS))
    with plan.loop(1) if size is total else plan.loop(total, step=size) as position:
        first = start if size is total else start + min_dim(position, total - size)
        bases, locators = [], list[MemRef | Dim]()
        for tensor, stride in zip(tensors, strides, strict=True):
            bases.append(tensor if stride is None else tensor._replace(offset=tensor.offset + first * stride))
            if stride is not None:
                locators.append(stride)
                continue
            locators.append(table := allocate_temporary(TensorType(INT64, (size + _SPARE_ENTRIES,))))
            plan.call(FillOffsetsKernel(), [table, first, size, *shape[1:], *tensor.strides[:3]])
        yield PixelRange(size, bases, is_indirect, locators)


def count_partitions(item_count: Dim, partition_size: int) -> int:
    return max(1, item_count // partition_size) if is_static(item_count) else 1


def select_span(plan: PlanBuilder, item_count: Dim, partition_size: int, start: Dim, stop: Dim) -> Span:
    """Return the items of some of `count_partitions`. The last partition has the remainder, so that none is short."""
    remainder = stop // count_partitions(item_count, partition_size) * (item_count % partition_size)
    return start * partition_size, plan.assign((stop - start) * partition_size + remainder, partition_size, item_count)


def _find_pixel_stride(tensor: MemRef) -> Dim | None:
    axes = merge_axes(tensor.shape[:3], [get_unit_strides(tensor), tensor.strides[:3]])
    return None if len(axes) > 1 else axes[0].strides[1] if axes else 0


def get_unit_strides(tensor: MemRef) -> tuple[Dim, ...]:
    _, height, width = tensor.shape[:3]
    return height * width, width, 1


class PixelLocator:
    """Reads the next argument of a kernel, which is one of `PixelRange.locators`."""

    def __init__(self, f: FunctionBuilder, is_indirect: bool) -> None:
        self._table = f.read_pointer() if is_indirect else None
        self.stride = None if is_indirect else f.read_integer()

    def get_offset(self, pixel: Vector, displacement: int = 0) -> Vector:
        """Return the byte offset of pixel `pixel + displacement`."""
        if self._table is not None:
            return (self._table + pixel * 8 + displacement * 8).load()
        assert self.stride is not None
        return pixel * self.stride + self.stride * displacement


def get_tile_offsets(
    locators: Sequence[PixelLocator], first_pixel: Vector, index: Vector | int, pixel_count: Vector | None
) -> list[Vector]:
    """Return each tensor's offset of pixel `first_pixel + index`. A `pixel_count` clamps that to the last pixel."""
    if pixel_count is None and isinstance(index, int):
        return [locator.get_offset(first_pixel, index) for locator in locators]
    pixel = first_pixel + index if pixel_count is None else minimum(first_pixel + index, pixel_count - 1)
    return [locator.get_offset(pixel) for locator in locators]
