"""The kernel of convolutions and matrix products: tiles of rows by panels of channels, summed in registers."""

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from nnjit.compiler.cpu.kernels.epilogue import Epilogue, EpilogueWriter, PixelOffsets
from nnjit.compiler.cpu.kernels.gemm.microkernel import (
    Accumulators,
    RowLocator,
    create_variables,
    modify_accumulators,
    multiply_add,
    read_variables,
)
from nnjit.compiler.cpu.kernels.gemm.selection import PanelLayout, Tile, get_panel_start
from nnjit.compiler.cpu.kernels.indirection import PixelLocator, get_tile_offsets
from nnjit.compiler.cpu.kernels.loop_nest import emit_loop_nest
from nnjit.compiler.cpu.kernels.prefetching import RangePrefetcher
from nnjit.compiler.cpu.plan_ir import Kernel
from nnjit.compiler.llvm.builder import FunctionBuilder, Pointer, Variable, Vector, divide_unsigned
from nnjit.compiler.weight_format import WeightFormat
from nnjit.ir import FLOAT32, INT32, DType
from nnjit.prims import minimum

SEGMENT_BYTES = PANEL_RECORD_BYTES = 24
RESIDUAL_RECORD_BYTES = 16
MAX_PREFETCH_TILES = 4
MIN_PREFETCHED_BYTES = 32 << 10  # other layers evict even small weights between runs


@dataclass(frozen=True)
class BlockScaling:
    """Each block of steps is summed on its own, and may have a scale for each channel: [blocks, padded width]."""

    step_count: int
    dtype: DType | None  # of the scales, if there are any


@dataclass(frozen=True)
class GemmKernel(Kernel):
    """A row is a pixel's window, which consists of equally long *segments* that are contiguous in memory."""

    layout: PanelLayout
    tile: Tile
    unroll: int  # steps in the loop body, or 0 if a segment has only `tail_steps`
    epilogue: Epilogue
    is_indirect: tuple[bool, ...]  # for the input, then for each of the epilogue's pixel tensors
    weight_format: WeightFormat | None  # None for [steps, channels, kr] with a run-time stride, as a graph leaves them
    has_few_rows: bool = False  # there may be fewer than a tile has
    has_segments: bool = False  # a table of (window row, start byte, stop byte); otherwise a row is one segment
    has_residuals: bool = False  # each panel has a weight offset, and a range of further steps: (window row, byte)
    widens_panel: bool = False  # once for all rows, into scratch memory, and not in registers at each use
    prefetch_tiles: int = 0  # this many tiles of rows each fetch a part of the next panel
    block_scaling: BlockScaling | None = None
    is_batched: bool = False  # the last arguments are a count, and strides of the input, the weights and the result
    tail_steps: int = 0  # of each segment, after its loop
    field_shift: int = 0  # weights of fewer than 8 bits are loaded shifted left by this, and so are the sums
    prefetches_pixels: bool = False  # the epilogue's, while the tile is summed
    prefetches_range: bool = False  # each tile advances a `RangePrefetcher`, whose arguments precede the epilogue's

    def emit(self, f: FunctionBuilder) -> None:
        _GemmEmitter(f, self).emit()


@contextmanager
def iterate_panel_groups(start: Vector, stop: Vector, group_size: int) -> Iterator[list[Vector]]:
    """A group's panels are far apart, since a core reads several long streams 1.5 times as fast as one."""
    span = divide_unsigned(stop - start + (group_size - 1), group_size)
    with start.f.loop(start + span, start, nonempty=True) as first:
        yield [first, *(minimum(first + span * n, stop - 1) for n in range(1, group_size))]


class _GemmEmitter:
    def __init__(self, f: FunctionBuilder, kernel: GemmKernel) -> None:
        self._f, self._kernel, self._microkernel = f, kernel, kernel.layout.microkernel
        self._row_count, self._chunk_rows, self._channel_count = (f.read_integer() for _ in range(3))
        self._first_panel, self._stop_panel = f.read_integer(), f.read_integer()
        self._x, self._weights, self._weight_stride, self._row_bytes = (
            f.read_pointer(),
            f.read_pointer(),
            f.read_integer(),
            f.read_integer(),
        )
        self._locators = [PixelLocator(f, is_indirect) for is_indirect in kernel.is_indirect]
        if kernel.has_segments:  # `row_bytes` is then the size of the table
            self._segments, self._window_row_stride = f.read_pointer(), f.read_integer()
            self._segment_bytes = (self._segments + 16).load() - (self._segments + 8).load()
        if kernel.has_residuals:
            self._panel_records, self._residual_records = f.read_pointer(), f.read_pointer()
        self._scratch = f.read_pointer() if kernel.widens_panel else None
        has_scales = kernel.block_scaling and kernel.block_scaling.dtype
        self._scales = (f.read_pointer(), f.read_integer()) if has_scales else None
        self._prefetcher = RangePrefetcher(f) if kernel.prefetches_range else None
        self._lanes = f.isa.lanes(FLOAT32)
        self._writer = EpilogueWriter(f, kernel.epilogue, kernel.layout.width, self._lanes)
        self._weight_lanes = f.isa.lanes(self._microkernel.weight_type)
        self._wide_format = WeightFormat.from_dtype(self._microkernel.weight_type)
        can_start = self._microkernel.accepts_initial_sums and not (kernel.block_scaling or kernel.field_shift)
        self._starts_from_bias = can_start and kernel.epilogue.bias is not None

    def emit(self) -> None:
        if not self._kernel.is_batched:
            return self._emit_product()
        with emit_loop_nest(self._f, 1, [self._x, self._weights, self._writer.result]) as addresses:
            self._x, self._weights, self._writer.result = addresses
            return self._emit_product()

    def _emit_product(self) -> None:
        f, kernel, (tile_rows, tile_panels) = self._f, self._kernel, self._kernel.tile
        width, last_tile = kernel.layout.width, self._row_count - tile_rows
        with self._writer.set_rounding_mode(), f.loop(self._row_count, step=self._chunk_rows, nonempty=True) as chunk:
            chunk_stop = minimum(chunk + self._chunk_rows, self._row_count)
            with iterate_panel_groups(self._first_panel, self._stop_panel, tile_panels) as panels:
                channels = [get_panel_start(panel, width, self._channel_count) for panel in panels]
                weights = self._locate_weights(panels, channels)
                prefetch_address = Variable(weights[0] + self._weight_stride)
                if self._scratch is not None:
                    self._widen_panel(weights[0], self._scratch)
                    weights = [self._scratch]
                with f.loop(chunk_stop, chunk, tile_rows, nonempty=True) as row:
                    first_row = row if kernel.has_few_rows or tile_rows == 1 else minimum(row, last_tile)
                    self._emit_tile(first_row, panels, channels, weights, prefetch_address)

    def _locate_weights(self, panels: Sequence[Vector], channels: Sequence[Vector]) -> list[Pointer]:
        if self._kernel.has_residuals:
            return [self._weights + (self._panel_records + panels[0] * PANEL_RECORD_BYTES).load()]
        if self._kernel.weight_format is None:
            channel_bytes = self._wide_format.count_bytes(self._microkernel.kr)
            return [self._weights + channel * channel_bytes for channel in channels]
        return [self._weights + panel * self._weight_stride for panel in panels]

    def _widen_panel(self, source: Pointer, destination: Pointer) -> None:
        f, format, vector_count = self._f, self._kernel.weight_format, self._kernel.layout.vector_count
        assert format is not None
        output, group_bytes = (
            Variable(destination),
            format.count_bytes(self._weight_lanes * format.steps_per_group) * vector_count,
        )
        with f.loop(self._weight_stride, step=group_bytes, nonempty=True) as offset:
            vectors = [
                x for step in range(format.steps_per_group) for x in self._load_packed(source + offset, format, step)
            ]
            output.value.store_vectors(vectors)
            output.value += len(vectors) * f.isa.vector_bytes

    def _load_packed(self, address: Pointer, format: WeightFormat, step: int) -> Iterator[Vector]:
        group, field_index = divmod(step, format.steps_per_group)
        vector_bytes, vector_count = format.dtype.itemsize * self._weight_lanes, self._kernel.layout.vector_count
        for index in range(group * vector_count, (group + 1) * vector_count):
            source = address + index * vector_bytes
            if self._kernel.field_shift:
                yield format.load_scaled(source, self._weight_lanes, field_index)
            else:
                yield format.load(source, self._weight_lanes, self._wide_format.dtype, field_index)

    def _load_unpacked(self, address: Pointer, step: int) -> list[Vector]:
        dtype, element_count = self._wide_format.dtype, self._kernel.layout.width * self._microkernel.kr
        row = address + self._weight_stride * step if step else address
        starts = range(0, element_count, self._weight_lanes)
        return [
            (row + start * dtype.itemsize).load(dtype, self._weight_lanes, element_count - start) for start in starts
        ]

    def _get_offsets(self, locators: Sequence[PixelLocator], first_row: Vector, index: Vector | int) -> PixelOffsets:
        return get_tile_offsets(locators, first_row, index, self._row_count if self._kernel.has_few_rows else None)

    def _locate_rows(self, first_row: Vector) -> tuple[Pointer, list[Vector | int]]:
        """Return an address in the input, and the offset of each of the tile's rows from it."""
        locator, indices = self._locators[0], range(self._kernel.tile.row_count)
        if self._kernel.has_few_rows or locator.stride is None:
            return self._x, [self._get_offsets([locator], first_row, index)[0] for index in indices]
        return self._x + first_row * locator.stride, [locator.stride * index if index else 0 for index in indices]

    def _emit_tile(
        self,
        first_row: Vector,
        panels: Sequence[Vector],
        channels: Sequence[Vector],
        weights: Sequence[Pointer],
        prefetch_address: Variable,
    ) -> None:
        f, kernel, microkernel, writer = self._f, self._kernel, self._microkernel, self._writer
        tile_rows, tile_panels = kernel.tile
        origin, row_offsets = self._locate_rows(first_row)
        accumulators = self._create_accumulators(channels)
        for index in range(tile_rows if kernel.prefetches_pixels else 0):
            writer.prefetch_pixel(self._get_offsets(self._locators[1:], first_row, index))
        if self._prefetcher:
            self._prefetcher.emit_next()
        cursors = [Variable(address + -microkernel.weight_cursor_lag) for address in weights]
        step_bytes = microkernel.step_bytes

        def add_steps(rows: RowLocator, step_count: int, totals: Sequence[Sequence[Variable]]) -> None:
            with modify_accumulators(totals) as values:
                self._emit_steps(values, rows, cursors, prefetch_address, step_count)

        def accumulate(start: Vector | int, stop: Vector, totals: Sequence[Sequence[Variable]]) -> None:
            if kernel.unroll:
                span, is_nonempty = (start, stop - kernel.tail_steps * step_bytes), kernel.weight_format is not None
                with microkernel.iterate_rows(origin, row_offsets, span, kernel.unroll, is_nonempty) as rows:
                    add_steps(rows, kernel.unroll, totals)
                start = span[1]
            if kernel.tail_steps:
                add_steps(microkernel.create_row_locator(origin, row_offsets, start), kernel.tail_steps, totals)

        if scaling := kernel.block_scaling:
            sums = [
                create_variables(
                    [[f.constant(0, FLOAT32 if self._scales else INT32, self._lanes)] * writer.vector_count] * tile_rows
                )
                for _ in channels
            ]
            scales = [self._scales and Variable(self._scales[0] + panel * self._scales[1]) for panel in panels]
            block_bytes = scaling.step_count * step_bytes
            with f.loop(self._row_bytes, step=block_bytes, nonempty=True) as block:
                accumulate(block, block + block_bytes, totals := create_variables(accumulators))
                for index, (row_variables, row_scales) in enumerate(zip(sums, scales, strict=True)):
                    block_sums = self._extract_sums(totals, index)
                    self._add_scaled_block(row_variables, block_sums, row_scales, scaling.dtype)
            panel_sums = list(map(read_variables, sums))
        else:
            totals = create_variables(accumulators)
            with self._iterate_segments() as (start, stop):
                accumulate(start, stop, totals)
            if kernel.has_residuals:
                with self._iterate_residual_steps(panels[0]) as offset:
                    add_steps(microkernel.create_row_locator(origin, row_offsets, offset), 1, totals)
            panel_sums = [self._extract_sums(totals, index) for index in range(tile_panels)]
        for channel, row_sums in zip(channels, panel_sums, strict=True):
            self._store_panel(first_row, channel, microkernel.separate_rows(row_sums))

    def _create_accumulators(self, channels: Sequence[Vector]) -> Accumulators:
        microkernel, sizes = self._microkernel, (self._kernel.tile.row_count, self._kernel.layout.vector_count)
        load_bias = functools.partial(self._writer.load_initial_sums, microkernel.sum_type)
        panels = []
        for channel in channels:
            self._writer.seek(channel)
            panels.append(
                microkernel.create_accumulators(self._f, *sizes, load_bias if self._starts_from_bias else None)
            )
        return [[total for totals in row for total in totals] for row in zip(*panels, strict=True)]

    def _store_panel(self, first_row: Vector, channel: Vector, row_sums: Accumulators) -> None:
        kernel, writer = self._kernel, self._writer
        writer.seek(channel)
        if shift := kernel.field_shift:
            row_sums = [
                [x * 2.0**-shift if self._scales else x >> shift for x in channel_sums] for channel_sums in row_sums
            ]
        if kernel.epilogue.bias is not None and not self._starts_from_bias:
            biases = writer.load_initial_sums(row_sums[0][0].dtype)
            row_sums = [
                [total + bias for total, bias in zip(channel_sums, biases, strict=True)] for channel_sums in row_sums
            ]
        if not kernel.epilogue.is_long and kernel.tile.row_count > 1:
            writer.preload(self._f.isa.registers - math.prod(kernel.tile) * writer.vector_count - 3)
        writer.store_tile(functools.partial(self._get_offsets, self._locators[1:], first_row), row_sums)

    def _extract_sums(self, totals: Sequence[Sequence[Variable]], panel_index: int) -> list[list[Vector]]:
        vector_count = self._kernel.layout.vector_count
        rows = self._microkernel.extract_sums(read_variables(totals), panel_index * vector_count, vector_count)
        return [sums[: self._writer.vector_count] for sums in rows]

    @contextmanager
    def _iterate_segments(self) -> Iterator[tuple[Vector | int, Vector]]:
        """Yield the start and the stop of each segment, in bytes from the window's first pixel."""
        if not self._kernel.has_segments:
            yield 0, self._row_bytes
            return
        with self._f.loop(self._row_bytes, step=SEGMENT_BYTES, nonempty=True) as position:
            segment = self._segments + position
            start = segment.load() * self._window_row_stride + (segment + 8).load()
            yield start, start + self._segment_bytes

    @contextmanager
    def _iterate_residual_steps(self, panel: Vector) -> Iterator[Vector]:
        """Yield the start of each step that a panel repeats for the part of its weights that exceeds int8."""
        panel_record = self._panel_records + panel * PANEL_RECORD_BYTES
        with self._f.loop((panel_record + 16).load(), (panel_record + 8).load(), RESIDUAL_RECORD_BYTES) as position:
            record = self._residual_records + position
            start = (record + 8).load()
            yield start + record.load() * self._window_row_stride if self._kernel.has_segments else start

    def _emit_steps(
        self,
        accumulators: Accumulators,
        rows: RowLocator,
        cursors: Sequence[Variable],
        prefetch_address: Variable,
        step_count: int,
    ) -> None:
        kernel, addresses = self._kernel, [cursor.value for cursor in cursors]
        format = self._wide_format if kernel.widens_panel else kernel.weight_format

        def load_weights(step: int) -> Iterator[Vector]:
            for address in (cursor + self._microkernel.weight_cursor_lag for cursor in addresses):
                yield from self._load_packed(address, format, step) if format else self._load_unpacked(address, step)

        self._microkernel.emit_steps(accumulators, rows, load_weights, step_count)
        element_count = step_count * kernel.layout.vector_count * self._weight_lanes
        byte_count = format.count_bytes(element_count) if format else self._weight_stride * step_count
        for cursor, address in zip(cursors, addresses, strict=True):
            cursor.value = self._microkernel.advance_weights(address, byte_count)
        if kernel.prefetch_tiles and kernel.weight_format:
            stored_bytes = max(1, kernel.weight_format.count_bytes(element_count) // kernel.prefetch_tiles)
            prefetch_address.value.prefetch(stored_bytes)
            prefetch_address.value += stored_bytes

    def _add_scaled_block(
        self, sums: Sequence[Sequence[Variable]], block_sums: Accumulators, scales: Variable | None, dtype: DType | None
    ) -> None:
        vector_count = self._writer.vector_count
        factors: Sequence[Sequence[Vector | None]] = [[None] * vector_count] * len(sums)
        if scales and dtype:
            address, vector_bytes = scales.value, self._lanes * dtype.itemsize
            loaded = [(address + n * vector_bytes).load(dtype, self._lanes).cast(FLOAT32) for n in range(vector_count)]
            factors = self._microkernel.arrange_scales(loaded, len(sums))
            scales.value = address + vector_count * vector_bytes
        for row in zip(sums, block_sums, factors, strict=True):
            for total, block_sum, factor in zip(*row, strict=True):
                if factor is None:
                    total.value += block_sum
                else:
                    total.value = multiply_add(total.value, block_sum.cast(FLOAT32), factor)
