"""Buffers, and strided references to the tensors in them."""

import enum
import math
from typing import NamedTuple

from nnjit.ir import Dim, DType, Shape, TensorType, get_contiguous_strides
from nnjit.ir.symbolic import estimate_dim, estimate_offset, floor_divide_provably, is_provably_at_least
from nnjit.prims.views import View, reshape_strides


class BufferKind(enum.Enum):
    TEMPORARY = enum.auto()  # the memory planner places it in an arena
    CONSTANT = enum.auto()
    EXTERNAL = enum.auto()  # a caller's array, or a block that the plan reserves explicitly


class Buffer:
    __slots__ = ("address", "kind", "nbytes")

    def __init__(self, nbytes: Dim, kind: BufferKind = BufferKind.TEMPORARY, address: Dim | None = None) -> None:
        self.nbytes, self.kind = nbytes, kind
        self.address = address  # assigned late, except for an external buffer

    @property
    def is_temporary(self) -> bool:
        return self.kind is BufferKind.TEMPORARY


class AxisMap(NamedTuple):
    """Element i of an axis is `indices[i]` strides from the start, so a gather costs no copy."""

    indices: MemRef  # a contiguous int32 vector
    source_size: Dim  # every index is below it


class MemRef(NamedTuple):
    """A tensor in a buffer. The offset and the strides count bytes. `==` on its dimensions means provable equality."""

    buffer: Buffer
    dtype: DType
    shape: Shape
    strides: Shape
    offset: Dim = 0
    index_maps: tuple[AxisMap | None, ...] | None = None

    @property
    def size(self) -> Dim:
        return math.prod(self.shape)

    @property
    def estimated_bytes(self) -> int:
        return math.prod(map(estimate_dim, self.shape)) * self.dtype.itemsize

    @property
    def is_contiguous(self) -> bool:
        expected_stride = self.dtype.itemsize
        for size, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if size != 1 and stride != expected_stride:
                return False
            expected_stride *= size
        return self.index_maps is None

    @property
    def has_contiguous_rows(self) -> bool:
        return not self.shape or self.shape[-1] == 1 or self.strides[-1] == self.dtype.itemsize

    def get_index_map(self, axis: int) -> AxisMap | None:
        return self.index_maps[axis] if self.index_maps else None

    def get_extent(self) -> tuple[Dim, Dim]:
        """Return a range of the buffer's bytes that contains the tensor, which must not be empty."""
        low, high = self.offset, self.offset + self.dtype.itemsize
        for axis, (size, stride) in enumerate(zip(self.shape, self.strides, strict=True)):
            distance = ((index_map.source_size if (index_map := self.get_index_map(axis)) else size) - 1) * stride
            low, high = (low, high + distance) if estimate_offset(stride) >= 0 else (low + distance, high)
        return low, high

    def slice(self, axis: int, start: Dim, count: Dim) -> MemRef:
        buffer, dtype, shape, strides, offset, maps = self
        shape = (*shape[:axis], count, *shape[axis + 1 :])
        if maps and (index_map := maps[axis]):
            sliced_map = index_map._replace(indices=index_map.indices.slice(0, start, count))
            return MemRef(buffer, dtype, shape, strides, offset, (*maps[:axis], sliced_map, *maps[axis + 1 :]))
        return MemRef(buffer, dtype, shape, strides, offset + start * strides[axis], maps)

    def select(self, axis: int, index: Dim) -> MemRef:
        """Return one slice along `axis`, without that axis. The tensor has no index maps."""
        shape, strides = (sizes[:axis] + sizes[axis + 1 :] for sizes in (self.shape, self.strides))
        return MemRef(self.buffer, self.dtype, shape, strides, self.offset + index * self.strides[axis])

    def transpose(self, order: Shape) -> MemRef:
        shape, strides = (tuple([sizes[axis] for axis in order]) for sizes in (self.shape, self.strides))
        return MemRef(self.buffer, self.dtype, shape, strides, self.offset)

    def broadcast(self, shape: Shape) -> MemRef:
        added = len(shape) - len(self.shape)
        is_repeated = [size == 1 and not self.get_index_map(axis) for axis, size in enumerate(self.shape)]
        strides = (0,) * added + tuple([0 if flag else x for flag, x in zip(is_repeated, self.strides, strict=True)])
        return MemRef(
            self.buffer, self.dtype, shape, strides, self.offset, self.index_maps and (None,) * added + self.index_maps
        )

    def reshape(self, shape: Shape) -> MemRef | None:
        """Return None if strides cannot express the new shape."""
        if shape == self.shape:
            return self
        if self.is_contiguous:
            return make_contiguous_ref(self.buffer, TensorType(self.dtype, shape), self.offset)
        strides = None if self.index_maps else reshape_strides(self.shape, self.strides, shape)
        return None if strides is None else MemRef(self.buffer, self.dtype, shape, strides, self.offset)

    def gather(self, axis: int, indices: MemRef) -> MemRef:
        """`axis` has no map yet, and every index is in range."""
        maps = list(self.index_maps or [None] * len(self.shape))
        maps[axis] = AxisMap(indices, self.shape[axis])
        return self._replace(
            shape=(*self.shape[:axis], *indices.shape, *self.shape[axis + 1 :]), index_maps=tuple(maps)
        )

    def apply_view(self, view: View) -> MemRef | None:
        """Return None if strides cannot express the view."""
        if self.is_contiguous:
            strides = tuple([stride * self.dtype.itemsize for stride in view.strides])
            return MemRef(self.buffer, self.dtype, view.shape, strides, self.offset + view.offset * self.dtype.itemsize)
        if view.is_contiguous and math.prod(view.shape) == self.size:
            return self.reshape(view.shape)
        if self.index_maps:
            return None
        if (first_channel := view.find_first_channel(self.shape)) is not None:  # `_unravel` may fail on symbols
            return self.slice(len(self.shape) - 1, first_channel, view.shape[-1])
        if (first := self._unravel(view.offset)) is None:
            return None
        # Each axis of the view must move along this tensor's axes without a carry from one into the next.
        low, high, view_strides = list(first), list(first), []
        for size, stride in zip(view.shape, view.strides, strict=True):
            sign = -1 if estimate_offset(stride) < 0 else 1
            if (steps := self._unravel(0 if size == 1 else stride * sign)) is None:
                return None
            for axis, step in enumerate(steps):
                (high if sign > 0 else low)[axis] += sign * step * (size - 1)
            view_strides.append(sign * self._get_offset(steps))
        bounds = zip(low, high, self.shape, strict=True)
        if not all(
            is_provably_at_least(lowest, 0) and (highest == 0 or is_provably_at_least(size - 1, highest))
            for lowest, highest, size in bounds
        ):
            return None
        return MemRef(self.buffer, self.dtype, view.shape, tuple(view_strides), self.offset + self._get_offset(first))

    def _get_offset(self, indices: list[Dim]) -> Dim:
        return sum(index * stride for index, stride in zip(indices, self.strides, strict=True))

    def _unravel(self, flat_index: Dim) -> list[Dim] | None:
        indices = []
        for unit in get_contiguous_strides(self.shape):
            if (index := floor_divide_provably(flat_index, unit)) is None:
                return None
            indices.append(index)
            flat_index -= index * unit
        return indices


def slice_unless_broadcast(operand: MemRef, rank: int, axis: int, start: Dim, count: Dim) -> MemRef:
    """`axis` is an axis of the result, which has this rank."""
    operand_axis = axis - rank + len(operand.shape)
    return (
        operand if operand_axis < 0 or operand.shape[operand_axis] == 1 else operand.slice(operand_axis, start, count)
    )


def make_contiguous_ref(buffer: Buffer, type: TensorType, offset: Dim = 0) -> MemRef:
    strides = tuple([stride * type.dtype.itemsize for stride in get_contiguous_strides(type.shape)])
    return MemRef(buffer, type.dtype, type.shape, strides, offset)


def allocate_temporary(type: TensorType) -> MemRef:
    return make_contiguous_ref(Buffer(type.nbytes), type)
