"""Selects the traversal of strided tensors for an expression: the axis order, the tiles and the staging copies."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nnjit.compiler.cpu.kernels.elementwise.kernel import Access, ElementwiseKernel
from nnjit.compiler.cpu.kernels.expressions import count_operations, get_interleave_count, is_byte_lookup
from nnjit.compiler.cpu.kernels.loop_nest import Axis, list_nest_arguments, merge_axes
from nnjit.compiler.cpu.kernels.transpose import PIECE_BYTES, TransposeKernel
from nnjit.compiler.cpu.kernels.widths import list_widths, round_down_to_power_of_two
from nnjit.compiler.cpu.plan_ir import Kernel
from nnjit.compiler.llvm.isa import Isa
from nnjit.ir import Dim, DType, Expr, argument
from nnjit.ir.symbolic import estimate_dim, estimate_offset, get_min_nonzero, is_static

_FEW_CHANNELS = 4
_MAX_UNROLLED_OPERATIONS = 24
_MAX_PACKED_OPERATIONS = 128
_MIN_UNROLLED_VECTORS = 1024
_COPY_COST = 8  # of a vector, in operations
_LOOKUP_COST = 28  # that a vector saves by sharing a slow lookup with three others
_MAX_SCATTERED_LANES = 8  # that are loaded or stored one by one
_MAX_TRANSPOSED_ROWS = 32
_MAX_STRIDES = 200  # arguments of a call


class KernelPass(NamedTuple):
    """A call, whose arguments are the tensors of these numbers and then the integers."""

    kernel: Kernel
    tensors: Sequence[int]
    integers: Sequence[Dim]


class Schedule(NamedTuple):
    passes: Sequence[KernelPass]
    scratch: Sequence[Dim] = ()  # the bytes of more tensors, numbered after the given ones


@dataclass(frozen=True)
class Traversal:
    """Tensor 0 is the result, and the others are the arguments of the expression. There is at least one axis."""

    expr: Expr
    dtypes: tuple[DType, ...]
    axes: Sequence[Axis]
    isa: Isa

    def create_schedule(self) -> Schedule:
        if self._is_copy:
            return Schedule([self._convert_to_words()._select_pass()])
        staged = self._find_staged_tensors()
        return self._stage_tensors(staged) if staged else Schedule([self._select_pass()])

    @property
    def _is_copy(self) -> bool:
        return self.expr.op == "argument" and len(self.dtypes) == 2

    @property
    def _lanes(self) -> int:
        return min(self.isa.lanes(node.dtype) for node in self.expr.list_nodes())

    def _count_packed_lookups(self) -> int:
        """A slow lookup costs as much for one vector as for a register of bytes, so large tensors take that tile."""
        is_large = math.prod(estimate_dim(axis.size) for axis in self.axes) >= _MIN_UNROLLED_VECTORS * self._lanes
        if self.isa.has_fast_tables or not is_large or count_operations(self.expr) > _MAX_PACKED_OPERATIONS:
            return 0
        return sum(map(is_byte_lookup, self.expr.list_nodes()))

    def _convert_to_words(self) -> Traversal:
        """A copy moves bits, so one kernel serves all types of a size, and a short run of elements is one word."""
        size, axes = self.dtypes[0].itemsize, self.axes
        if len(axes) > 1 and axes[-1].strides == (size, size) and size * axes[-1].size in (2, 4, 8):
            size, axes = size * int(axes[-1].size), axes[:-1]
        word = np.dtype(f"u{size}")
        return dataclasses.replace(self, expr=argument(0, word), dtypes=(word, word), axes=axes)

    def _find_crossing_axis(self, tensor: int) -> Axis | None:
        """The outer axis along which a tensor is contiguous, if it is not so along the result's rows."""
        size, (*outer, inner) = self.dtypes[tensor].itemsize, self.axes
        if abs(estimate_offset(inner.strides[tensor])) <= size or inner.strides[0] != self.dtypes[0].itemsize:
            return None
        return next((axis for axis in outer if axis.strides[tensor] == size), None)

    def _get_contiguous_strides(self, tensor: int) -> list[int]:
        sizes = [axis.size for axis in self.axes]
        return [self.dtypes[tensor].itemsize * math.prod(sizes[n + 1 :]) for n in range(len(sizes))]

    def _find_staged_tensors(self) -> list[int]:
        """The tensors that are better copied to or from a contiguous one, so that the arithmetic fills its vectors."""
        if len(self.axes) == 1:
            return []
        length, cost, lanes = self.axes[-1].size, count_operations(self.expr), self._lanes
        strides = list(zip(*(axis.strides for axis in self.axes), strict=True))
        uneven = [
            n
            for n, tensor_strides in enumerate(strides)
            if any(stride != 0 for stride in tensor_strides) and list(tensor_strides) != self._get_contiguous_strides(n)
        ]
        if len(self.axes) * len(strides) > _MAX_STRIDES:
            return uneven
        if _is_short(length):
            return uneven if cost > _MAX_UNROLLED_OPERATIONS else []
        if is_static(length):
            vectors = math.ceil(length / round_down_to_power_of_two(length, lanes))
            unpacked_cost = _LOOKUP_COST * self._count_packed_lookups() * vectors * (length < self.isa.vector_bytes)
            if cost * (vectors - length / lanes) + unpacked_cost > _COPY_COST * vectors * len(uneven):
                return uneven
        return [n for n in uneven if self._find_crossing_axis(n)]

    def _stage_tensors(self, staged: Sequence[int]) -> Schedule:
        shape = tuple(axis.size for axis in self.axes)
        strides = list(zip(*(axis.strides for axis in self.axes), strict=True))
        numbers = list(range(len(strides)))
        before: list[KernelPass] = []
        after: list[KernelPass] = []
        for number, tensor in enumerate(staged, len(strides)):
            dtype, dense = self.dtypes[tensor], tuple(self._get_contiguous_strides(tensor))
            strides_by_tensor = (
                {number: dense, tensor: strides[tensor]} if tensor else {tensor: strides[tensor], number: dense}
            )
            axes = merge_axes(shape, list(strides_by_tensor.values()))
            (copy,) = Traversal(argument(0, dtype), (dtype, dtype), axes, self.isa).create_schedule().passes
            (before if tensor else after).append(copy._replace(tensors=list(strides_by_tensor)))
            numbers[tensor], strides[tensor] = number, dense
        main = dataclasses.replace(self, axes=merge_axes(shape, strides))._select_pass()._replace(tensors=numbers)
        return Schedule([*before, main, *after], [math.prod(shape) * self.dtypes[n].itemsize for n in staged])

    def _select_pass(self) -> KernelPass:
        *outer, inner = self.axes
        if outer and _is_short(inner.size):
            is_long = estimate_dim(outer[-1].size) > _FEW_CHANNELS
            return self._create_tiled_pass(
                outer[-1] if is_long else max(outer, key=lambda axis: estimate_dim(axis.size)), inner
            )
        if self._is_copy and (crossing := self._find_crossing_axis(1)):
            return (
                self._create_tiled_pass(inner, crossing)
                if _is_short(crossing.size)
                else self._create_transpose_pass(crossing)
            )
        return self._create_tiled_pass(inner, Axis(1, (0,) * len(self.dtypes)))

    def _list_outer_axes(self, *inner: Axis) -> list[Axis]:
        """The other axes, padded with axes of size 1 so that more calls share a kernel."""
        outer = [axis for axis in self.axes if all(axis is not other for other in inner)]
        depth = 2 if outer else 0
        return [Axis(1, (0,) * len(self.dtypes))] * (depth - len(outer)) + outer

    def _create_transpose_pass(self, columns: Axis) -> KernelPass:
        dtype, rows = self.dtypes[0], self.axes[-1]
        height, width = min(self._lanes, _MAX_TRANSPOSED_ROWS), PIECE_BYTES // dtype.itemsize
        heights = list_widths(rows.size, height)
        tiles = dict.fromkeys((tile, list_widths(columns.size, min(width, tile))[0]) for tile in heights)
        tiles[heights[-1], list_widths(columns.size, min(width, heights[-1]))[-1]] = None
        outer = self._list_outer_axes(rows, columns)
        integers = [rows.size, columns.size, columns.strides[0], rows.strides[1], *list_nest_arguments(outer)]
        return KernelPass(TransposeKernel(dtype, tuple(tiles), len(outer)), (0, 1), integers)

    def _create_tiled_pass(self, pixels: Axis, channels: Axis) -> KernelPass:
        strides = list(zip(pixels.strides, channels.strides, strict=True))
        tensors = tuple(
            _describe_access(dtype, *tensor_strides, channels.size)
            for dtype, tensor_strides in zip(self.dtypes, strides, strict=True)
        )
        lanes = self._lanes
        if any(access.by_pixel is None for access in tensors) or tensors[0].by_pixel not in (1, channels.size):
            lanes = min(lanes, _MAX_SCATTERED_LANES)
        can_mask = not is_static(pixels.size) and self.isa.has_masks and channels.size == 1 == tensors[0].by_pixel
        can_mask = can_mask and all(access.by_pixel in (0, 1) for access in tensors)
        tiles = self._select_tiles(tensors, pixels.size, channels.size, lanes, can_mask)
        masks = can_mask and tiles[-1] > get_min_nonzero(pixels.size)
        outer = self._list_outer_axes(pixels, channels)
        kernel = ElementwiseKernel(self.expr, tensors, channels.size, lanes, tiles, masks, len(outer))
        return _create_pass(kernel, pixels, channels, outer)

    def _select_tiles(
        self, tensors: Sequence[Access], length: Dim, channels: int, lanes: int, can_mask: bool
    ) -> tuple[int, ...]:
        result, cost = tensors[0], count_operations(self.expr)
        has_gaps = result.by_pixel != channels or any(access.by_pixel is None for access in tensors)
        if result.by_channel == 1 and has_gaps and cost <= _COPY_COST:
            return (1,)  # to gather pixels into vectors would cost more than it saves
        pixels = lanes // math.gcd(lanes, channels) if result.by_channel == 1 else lanes
        widths = [pixels]
        is_interleaved = get_interleave_count(self.expr) > 1
        is_plain_row = channels == 1 and not has_gaps
        if is_plain_row and self._count_packed_lookups():
            widths.append(self.isa.vector_bytes)  # for any more, LLVM spills the tables
        elif is_plain_row and cost <= _MAX_UNROLLED_OPERATIONS * (1 + is_interleaved):
            # Four vectors at once hide each other's latency, but only a long row amortises their compile time.
            typical_length = estimate_dim(length)
            is_long = typical_length >= _MIN_UNROLLED_VECTORS * pixels or not is_static(length)
            is_cheap = (is_interleaved and cost <= _MAX_UNROLLED_OPERATIONS) or cost <= 2
            if is_long or (is_cheap and (typical_length % (4 * pixels) == 0 or typical_length >= 16 * pixels)):
                widths.append(4 * pixels)
        tiles = list_widths(length, *widths)
        if can_mask and tiles[0] >= pixels:
            return tuple(width for width in tiles if width >= pixels)
        return tuple(
            width for width in tiles if width != 4 or width in (tiles[0], tiles[-1]) or cost <= _MAX_UNROLLED_OPERATIONS
        )


def _create_pass(kernel: ElementwiseKernel, pixels: Axis, channels: Axis, outer: Sequence[Axis]) -> KernelPass:
    open_strides = [
        stride
        for access, *tensor_strides in zip(kernel.tensors, pixels.strides, channels.strides, strict=True)
        for static_stride, stride in zip(access[1:], tensor_strides, strict=True)
        if static_stride is None
    ]
    return KernelPass(kernel, range(len(kernel.tensors)), [pixels.size, *open_strides, *list_nest_arguments(outer)])


def _is_short(size: Dim) -> bool:
    return is_static(size) and size <= _FEW_CHANNELS


def _describe_access(dtype: DType, by_pixel: int, by_channel: int, channels: int) -> Access:
    """Take strides in bytes, and keep those that are small enough for whole loads and shuffles."""

    def to_elements(stride: Dim, limit: int) -> int | None:
        if not is_static(stride):
            return None
        elements, remainder = divmod(stride, dtype.itemsize)
        return elements if not remainder and abs(elements) <= limit else None

    return Access(dtype, to_elements(by_pixel, max(_FEW_CHANNELS, 2 * channels)), to_elements(by_channel, 1))
