"""Lowers convolutions and matrix products to `GemmKernel`. Subclasses provide the weights."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from nnjit.compiler.cpu.kernels.gemm.kernel import (
    MAX_PREFETCH_TILES,
    MIN_PREFETCHED_BYTES,
    SEGMENT_BYTES,
    BlockScaling,
    GemmKernel,
)
from nnjit.compiler.cpu.kernels.gemm.selection import (
    CACHED_WEIGHT_BYTES,
    STREAM_COUNT,
    TYPICAL_ROW_COUNT,
    PanelLayout,
    Tile,
    select_tile,
)
from nnjit.compiler.cpu.kernels.indirection import PixelRange, Span, iterate_pixel_ranges
from nnjit.compiler.cpu.kernels.prefetching import needs_prefetching, prefers_range_prefetch
from nnjit.compiler.cpu.kernels.widths import round_down_to_power_of_two
from nnjit.compiler.cpu.kernels.windowed import WindowedOpLowering
from nnjit.compiler.cpu.lowering import LoweringContext
from nnjit.compiler.cpu.memref import MemRef, allocate_temporary, slice_unless_broadcast
from nnjit.compiler.cpu.plan_ir import Overread, PlanBuilder
from nnjit.compiler.weight_format import WeightFormat
from nnjit.ir import FLOAT32, INT8, INT64, UINT8, Array, Dim, Primitive, TensorType, Value
from nnjit.ir.symbolic import estimate_dim, get_min_nonzero, get_upper_bound, is_static, max_dim
from nnjit.prims.contractions import BatchMatmul, Convolution
from nnjit.prims.windows import Window
from nnjit.support.memory import divide_rounding_up, round_up

_L1_BYTES = 24 << 10  # the bytes that are assumed to stay in the L1 cache
_MAX_SINGLE_ROWS = 2  # more rows are faster as one tile, even if it is mostly idle
_MIN_TILES_PER_WIDENING = 3
_MAX_SCALED_DEPTH = 1 << 17  # int32 holds fewer products of two bytes


class WeightArguments(NamedTuple):
    address: MemRef
    stride: Dim  # from one panel to the next, or from one step to the next if they are not packed
    panel_records: MemRef | None = None
    scales: Sequence[MemRef | Dim] = ()


class GemmLowering(WindowedOpLowering):
    """A convolution is one matrix product for each group."""

    weight_format: WeightFormat | None = None
    block_scaling: BlockScaling | None = None
    has_residuals = False

    def __init__(self, value: Value, anchor: Primitive, context: LoweringContext) -> None:
        x, is_convolution = value.operands[0], isinstance(anchor, Convolution)
        window, self.group_count = (
            (anchor.window, anchor.groups) if isinstance(anchor, Convolution) else (Window((1, 1)), 1)
        )
        self.group_depth, self.channel_count = value.operands[1].shape[-1], value.shape[3] // self.group_count
        # Few channels would leave a step or a vector half empty, so a run then spans the pixels of a window's row.
        self.joins_pixels = window.size[1] > 1 and self.group_count == window.dilations[1] == 1
        if self.joins_pixels:
            lanes_per_channel = round_down_to_power_of_two(max(1, context.isa.lanes(FLOAT32) // self.channel_count), 16)
            self.joins_pixels = bool(self.group_depth % (4 // x.dtype.itemsize * lanes_per_channel))
        self.run_length = self.group_depth * (window.size[1] if self.joins_pixels else 1)
        self.depth = math.prod(window.size) * self.group_depth
        self.layout = self.select_layout(value, context)
        super().__init__(value, context, window, self.list_run_time_weights(value), extracts_bias=True)
        self.name = "convolution" if is_convolution and (value.shape[1] != 1 or window.size != (1, 1)) else "product"
        self.row_count = value.shape[2] if isinstance(anchor, BatchMatmul) else math.prod(value.shape[:3])
        self.panel_count = divide_rounding_up(self.channel_count, self.layout.width)
        self.work_size = self.multiply_adds = value.size * self.depth
        self.padded_run_bytes = round_up(self.run_length, self.layout.microkernel.kr) * x.dtype.itemsize
        self.weight_bytes = estimate_dim(value.shape[3] * self.depth) * self.layout.microkernel.weight_type.itemsize
        vectors = (
            estimate_dim(math.prod(value.shape[:3]) * self.panel_count) * self.group_count * self.layout.vector_count
        )
        steps = estimate_dim(self.depth) / self.layout.microkernel.kr
        self.cycles = max(vectors * (steps / 2 + self.epilogue.cost / 3), self.weight_bytes / 24)

    def select_layout(self, value: Value, context: LoweringContext) -> PanelLayout:
        raise NotImplementedError

    def list_run_time_weights(self, value: Value) -> list[Value]:
        return []

    def supports_input_layout(self, operand_index: int, operand: MemRef) -> bool:
        if operand_index == 0:
            if self._overreads(operand) and not operand.buffer.is_temporary:
                return False
            if self.joins_pixels and operand.strides[2] != self.group_depth * operand.dtype.itemsize:
                return False
            if self.window.size[1] > 1 and not is_static(operand.strides[2]):
                return False
        return super().supports_input_layout(operand_index, operand)

    def _overreads(self, x: MemRef) -> bool:
        """The last step of a run reads past it, and multiplies that by 0."""
        return self.padded_run_bytes != self.run_length * x.dtype.itemsize

    def emit(self, plan: PlanBuilder, result: MemRef, operands: Sequence[MemRef]) -> None:
        self.emit_channel_partition(plan, result, operands, 0, self.channel_partition_count)

    def count_channel_partitions(self) -> int:
        """Call this once `has_residuals` is final, since the tiles depend on it."""
        if not is_static(self.panel_count):
            return 1
        return max(1, self.panel_count // max(tile.panel_count for _, tile in self.tiles))

    def select_panels(self, start: Dim, stop: Dim) -> tuple[Dim, Dim]:
        """Return the first and the stop panel of a range of channel partitions."""
        first, last = (index * self.panel_count // self.channel_partition_count for index in (start, stop))
        return first, last

    def emit_groups(
        self,
        plan: PlanBuilder,
        result: MemRef,
        operands: Sequence[MemRef],
        panels: tuple[Dim, Dim],
        locate_weights: Callable[[Dim], WeightArguments],
        span: Span | None = None,
    ) -> None:
        x, extras = operands[0], operands[self.first_epilogue_operand :]
        with plan.loop(self.group_count) as group:
            if self.group_count > 1:
                x = x.slice(3, group * self.group_depth, self.group_depth)
                result, *extras = (
                    slice_unless_broadcast(ref, 4, 3, group * self.channel_count, self.channel_count)
                    for ref in (result, *extras)
                )
            tensors = [self.get_window_origins(x, result), *self.epilogue.list_pixel_tensors(result, extras)]
            weights = locate_weights(group)
            with iterate_pixel_ranges(plan, tensors, span) as pixels:
                self.emit_product(plan, pixels, x, extras, panels, weights)

    def emit_product(
        self,
        plan: PlanBuilder,
        pixels: PixelRange,
        x: MemRef,
        extras: Sequence[MemRef],
        panels: tuple[Dim, Dim],
        weights: WeightArguments,
    ) -> None:
        segments = self.build_segments(x)
        overread = Overread(x.buffer, self.layout.microkernel.kr * x.dtype.itemsize) if self._overreads(x) else None

        def emit_call(tile: Tile, min_rows: int) -> None:
            kernel = self._create_kernel(tile, x, pixels, min_rows, segments)
            chunk_rows = self._get_chunk_rows(pixels.pixel_count, tile, x, pixels.tensors[1])
            arguments: list[MemRef | Dim] = [pixels.pixel_count, chunk_rows, self.channel_count]
            arguments += [*panels, pixels.tensors[0]]
            arguments += [
                weights.address,
                weights.stride,
                self.padded_run_bytes if segments is None else len(segments) * SEGMENT_BYTES,
            ]
            arguments += pixels.locators
            if segments is not None:
                arguments += [self.context.constants.add_array(segments), x.strides[1] * self.window.dilations[0]]
            arguments += self.list_residual_tables(x, weights)
            if kernel.widens_panel and self.weight_format:
                wide_bits = 8 * self.layout.microkernel.weight_type.itemsize
                arguments.append(
                    allocate_temporary(TensorType(UINT8, (weights.stride * wide_bits // self.weight_format.bits,)))
                )
            arguments += weights.scales
            if kernel.prefetches_range:
                arguments += self._list_prefetch_arguments(plan, pixels, tile, chunk_rows)
            plan.call(kernel, [*arguments, *self.list_epilogue_arguments(pixels.tensors[1:], extras)], overread)

        min_rows = get_min_nonzero(pixels.pixel_count)
        variants = [(low, functools.partial(emit_call, tile, max(low, min_rows))) for low, tile in self.tiles]
        plan.emit_by_size(pixels.pixel_count, variants)

    @functools.cached_property
    def tiles(self) -> list[tuple[int, Tile]]:
        """Each tile with the least number of rows that it is used for, in descending order."""

        def select(row_count: int, max_panels: int) -> Tile:
            sizes = estimate_dim(self.channel_count), estimate_dim(self.depth)
            return select_tile(
                self.layout,
                row_count,
                *sizes,
                1 if self.has_residuals else max_panels,
            )

        if is_static(self.row_count):
            return [(1, select(self.row_count, STREAM_COUNT if self.row_count <= 8 else 1))]
        # A batch that is usually 1 leaves the rows of one image.
        typical_count = estimate_dim(self.row_count) if get_min_nonzero(self.row_count) > 8 else TYPICAL_ROW_COUNT
        if get_min_nonzero(self.row_count) > _MAX_SINGLE_ROWS or self.name == "convolution":
            return [(1, select(typical_count, 1))]
        return [(_MAX_SINGLE_ROWS + 1, select(typical_count, 1)), (1, select(1, STREAM_COUNT))]

    def _create_kernel(
        self, tile: Tile, x: MemRef, pixels: PixelRange, min_rows: int, segments: Array | None
    ) -> GemmKernel:
        microkernel, format, isa = self.layout.microkernel, self.weight_format, self.context.isa
        is_narrow = format is not None and format != WeightFormat.from_dtype(microkernel.weight_type)
        has_many_tiles = (
            tile.panel_count == 1
            and tile.row_count > 1
            and get_upper_bound(self.row_count) >= _MIN_TILES_PER_WIDENING * tile.row_count
        )
        widens_panel = is_narrow and has_many_tiles
        segment_bytes = self.padded_run_bytes if segments is None else int(segments[0, 2] - segments[0, 1])
        unroll, tail_steps = self._split_steps(segment_bytes, tile, None if widens_panel else format)
        field_shift = 0
        if format and format.bits < 8 and microkernel.weight_type == INT8 and not widens_panel:
            field_shift = (8 - format.bits) * (microkernel.accepts_scaled_fields and self.depth < _MAX_SCALED_DEPTH)
        prefetches = format is not None and has_many_tiles and self.weight_bytes >= MIN_PREFETCHED_BYTES
        is_pointwise = self.window.size == self.window.strides == (1, 1)
        flags = min_rows < tile.row_count, segments is not None, self.has_residuals, widens_panel
        return GemmKernel(
            self.layout,
            tile,
            unroll,
            self.epilogue,
            pixels.is_indirect,
            format,
            *flags,
            MAX_PREFETCH_TILES if prefetches else 0,
            self.block_scaling,
            tail_steps=tail_steps,
            field_shift=field_shift,
            prefetches_pixels=has_many_tiles and any(needs_prefetching(ref, isa) for ref in pixels.tensors[1:]),
            prefetches_range=has_many_tiles and is_pointwise and prefers_range_prefetch(x, isa),
        )

    def _list_prefetch_arguments(
        self, plan: PlanBuilder, pixels: PixelRange, tile: Tile, chunk_rows: Dim
    ) -> list[MemRef | Dim]:
        """The tiles of each chunk of rows prefetch the next chunk."""
        x, locator = pixels.tensors[0], pixels.locators[0]
        offset = x.offset + (plan.load(locator.select(0, 0)) if isinstance(locator, MemRef) else 0)
        step_bytes = tile.row_count * x.strides[2] // max_dim(self.panel_count, 1)
        return [x._replace(offset=offset + chunk_rows * x.strides[2]), step_bytes]

    def _split_steps(self, segment_bytes: Dim, tile: Tile, format: WeightFormat | None) -> tuple[int, int]:
        """Return the kernel's `unroll` and `tail_steps`. `format` is that of the weights that the tile loads."""
        if not is_static(segment_bytes):
            return 1, 0
        microkernel, group_steps = self.layout.microkernel, format.steps_per_group if format else 1
        sizes = tile.row_count, tile.panel_count * self.layout.vector_count
        if self.block_scaling:
            step_count = self.block_scaling.step_count
            unroll = math.lcm(microkernel.select_unroll(step_count, *sizes), group_steps)
            return (0, step_count) if unroll == step_count else (unroll, 0)
        step_count = segment_bytes // microkernel.step_bytes
        unroll = math.lcm(microkernel.select_loop_steps(step_count, *sizes), group_steps)
        return unroll * (step_count >= unroll), step_count % unroll

    def list_residual_tables(self, x: MemRef, weights: WeightArguments) -> list[MemRef]:
        return []

    def build_segments(self, x: MemRef) -> Array | None:
        """Return the table of a window's segments, or None if it is a single one."""
        row_count, column_count = self.window.size[0], 1 if self.joins_pixels else self.window.size[1]
        if row_count == column_count == 1:
            return None
        starts = [column * self.window.dilations[1] * x.strides[2] if column else 0 for column in range(column_count)]
        length = int(self.padded_run_bytes)
        if starts[-1] == (column_count - 1) * length:  # adjacent segments merge
            starts, length = [0], length * column_count
        return np.array([(row, start, start + length) for row in range(row_count) for start in starts], INT64)

    def _get_chunk_rows(self, row_count: Dim, tile: Tile, x: MemRef, result: MemRef) -> Dim:
        """Return how many rows to take through all panels before the next ones."""
        row_bytes, capacity = estimate_dim(self.group_depth) * x.dtype.itemsize, 8 * _L1_BYTES
        if self.weight_bytes <= _L1_BYTES:
            row_bytes, capacity = row_bytes + estimate_dim(self.channel_count) * result.dtype.itemsize, _L1_BYTES // 2
        max_tiles = max(4 if self.weight_bytes < CACHED_WEIGHT_BYTES else 16, capacity // (row_bytes * tile.row_count))
        tile_count = divide_rounding_up(row_count, tile.row_count)
        if get_upper_bound(tile_count) <= max_tiles:
            return max_tiles * tile.row_count
        return divide_rounding_up(tile_count, max_dim(divide_rounding_up(tile_count, max_tiles), 1)) * tile.row_count
