"""Elementwise expressions of operands that have index maps, as in a resize. The kernel is an epilogue alone."""

import functools
import itertools
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

from nnjit.compiler.cpu.kernels.epilogue import Epilogue, EpilogueWriter, Operand
from nnjit.compiler.cpu.kernels.expressions import count_operations
from nnjit.compiler.cpu.kernels.loop_nest import emit_overlapping_steps
from nnjit.compiler.cpu.kernels.widths import list_widths, round_up_to_power_of_two
from nnjit.compiler.cpu.memref import MemRef
from nnjit.compiler.cpu.plan_ir import Kernel, PlanBuilder
from nnjit.compiler.llvm.builder import FunctionBuilder, Vector
from nnjit.compiler.llvm.isa import Isa
from nnjit.ir import INT32, INT64, Dim, Expr, argument
from nnjit.ir.symbolic import estimate_dim, is_static

_MAX_UNROLLED_OPERATIONS = 24
_MAX_VECTORS = 4


@dataclass(frozen=True)
class MappedElementwiseKernel(Kernel):
    epilogue: Epilogue
    has_maps: tuple[tuple[bool, bool], ...]  # of each tensor's rows and columns
    width: int  # channels in a block
    lanes: int
    is_one_block: bool
    column_layouts: tuple[int, ...]  # for each tensor, the first that has the same column stride and column map
    column_strides: tuple[int | None, ...]  # in bytes. One that is None is read from the arguments.

    def emit(self, f: FunctionBuilder) -> None:
        image_count, height, width, channel_count = (f.read_integer() for _ in range(4))
        image_axes, row_axes, column_axes = zip(
            *([_MappedAxis(f, has_map) for has_map in (False, *own)] for own in self.has_maps), strict=True
        )
        writer = EpilogueWriter(f, self.epilogue, self.width, self.lanes)
        unused_sums = [f.undefined(INT32, self.lanes)] * writer.vector_count
        with (
            writer.set_rounding_mode(),
            f.loop(image_count, nonempty=True) as image,
            f.loop(height, nonempty=True) as row,
        ):
            starts = [a.get_offset(image) + b.get_offset(row) for a, b in zip(image_axes, row_axes, strict=True)]
            row_writer = writer.advance(starts)
            with f.loop(width, nonempty=True) as column:
                shared = {n: column_axes[n].get_offset(column, self.column_strides[n]) for n in self.column_layouts}
                blocks = nullcontext() if self.is_one_block else emit_overlapping_steps(channel_count, self.width)
                with blocks as channel:
                    if channel is not None:
                        row_writer.seek(channel)
                    row_writer.store_pixels([([shared[n] for n in self.column_layouts], unused_sums)])


class _MappedAxis:
    """Reads a stride, and the indices of an index map if there is one."""

    def __init__(self, f: FunctionBuilder, has_map: bool) -> None:
        self._stride, self._indices = f.read_integer(), f.read_pointer() if has_map else None

    def get_offset(self, index: Vector, static_stride: int | None = None) -> Vector:
        mapped = index if self._indices is None else (self._indices + index * 4).load(INT32).cast(INT64)
        return mapped * (self._stride if static_stride is None else static_stride)


def emit_mapped_elementwise(
    plan: PlanBuilder, isa: Isa, expr: Expr, tables: Sequence[MemRef], result: MemRef, operands: Sequence[MemRef]
) -> None:
    """All tensors have rank 4 or broadcast to it, and have contiguous rows."""
    lanes = min(isa.lanes(node.dtype) for node in expr.list_nodes())
    vector_counts = (1,) if count_operations(expr) > _MAX_UNROLLED_OPERATIONS else range(_MAX_VECTORS, 0, -1)
    tensors = [result, *(x.broadcast((*result.shape[:3], *(x.shape[-1:] or (1,)))) for x in operands)]
    rows = [_view_row_as_pixel(x.broadcast(result.shape)) for x in tensors]
    is_row_long = estimate_dim(result.shape[2] * result.shape[3]) >= vector_counts[0] * lanes
    if merges_rows := all(rows) and result.shape[2] != 1 and is_row_long:
        tensors = list(filter(None, rows))
    channel_count = tensors[0].shape[3]
    kinds = tuple(Operand(x.dtype, True, x.shape[3] != 1) for x in tensors[1:])
    epilogue = Epilogue(_shift_arguments(expr), kinds)
    if is_static(channel_count) and not merges_rows:
        lanes = min(lanes, round_up_to_power_of_two(channel_count))
        widths = [
            min(channel_count, lanes * min(vector_counts, key=lambda n: -(-channel_count // (n * lanes)) * (n + 0.5)))
        ]
    else:
        widths = list_widths(channel_count, vector_counts[0] * lanes)
    has_maps = tuple((bool(x.get_index_map(1)), bool(x.get_index_map(2))) for x in tensors)
    arguments: list[MemRef | Dim] = [*tensors[0].shape]
    for tensor, axis in itertools.product(tensors, range(3)):
        index_map = tensor.get_index_map(axis)
        arguments += [tensor.strides[axis], *([index_map.indices] if index_map else [])]

    columns = [(x.strides[2], x.get_index_map(2)) for x in tensors]

    def emit_call(width: int) -> None:
        block_lanes = min(lanes, round_up_to_power_of_two(width))
        # The address arithmetic takes longer than a pixel of one block, whose kernel is specialised anyway.
        is_one_block = width == channel_count
        strides = tuple(stride if is_one_block and is_static(stride) else None for stride, _ in columns)
        layouts = tuple(map(columns.index, columns)) if is_one_block else tuple(range(len(columns)))
        kernel = MappedElementwiseKernel(epilogue, has_maps, width, block_lanes, is_one_block, layouts, strides)
        plan.call(kernel, [*arguments, *tensors, *tables])

    plan.emit_by_size(channel_count, [(width, functools.partial(emit_call, width)) for width in widths])


def _view_row_as_pixel(tensor: MemRef) -> MemRef | None:
    """Return each row of the image as one pixel, if the row is contiguous or repeats one number."""
    (*outer, columns, channels), (*outer_strides, by_column, by_channel) = tensor.shape, tensor.strides
    item_size = tensor.dtype.itemsize
    if tensor.get_index_map(2):
        return None
    if by_column == 0 and (by_channel == 0 or channels == 1):
        return tensor._replace(shape=(*outer, 1, 1))
    if by_column == channels * item_size and (by_channel == item_size or channels == 1):
        return tensor._replace(shape=(*outer, 1, columns * channels), strides=(*outer_strides, 0, item_size))
    return None


@functools.lru_cache(maxsize=256)
def _shift_arguments(expr: Expr) -> Expr:
    """An epilogue's operands start at argument 1."""
    return expr.transform(lambda node: argument(node.attribute + 1, node.dtype) if node.op == "argument" else node)
