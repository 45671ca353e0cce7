"""The kernel of depthwise convolutions and pools: each channel is combined over a window on its own."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from nnjit.compiler.cpu.kernels.conv.depthwise_neon import NeonSweep, has_neon_sweep
from nnjit.compiler.cpu.kernels.conv.depthwise_stencil import Stencil
from nnjit.compiler.cpu.kernels.epilogue import Epilogue, EpilogueWriter, PixelOffsets
from nnjit.compiler.cpu.kernels.gemm.microkernel import multiply_add
from nnjit.compiler.cpu.plan_ir import Kernel
from nnjit.compiler.llvm.builder import FunctionBuilder, Pointer, Variable, Vector, concatenate_vectors
from nnjit.ir import INT16, DType
from nnjit.prims import minimum
from nnjit.prims.reductions import Combine, get_identity_element
from nnjit.prims.windows import Pair

BLOCK_RECORD_BYTES, PASS_RECORD_BYTES = 32, 16


@dataclass(frozen=True)
class DepthwiseKernel(Kernel):
    """A tile at the edge reads past it. Its surplus results are stored first, and valid results overwrite them.

    A block record has the first channel, the byte offset of the weights, and a range of pass records. A pass record has
    the row and the byte offset of a part of the window.
    """

    dtype: DType
    sum_type: DType
    combine: Combine | None  # None multiplies by weights
    weight_type: DType
    stencil: Stencil
    pixel_bytes: int
    width: int  # channels in a block
    epilogue: Epilogue
    column_strides: tuple[int, ...]  # of the epilogue's pixel tensors
    has_few_columns: bool  # there may be fewer than a tile has; otherwise the last tile overlaps the previous one
    is_one_pass: bool
    broadcasts_input: bool  # every channel of the result reads the one input channel that a pass selects

    def emit(self, f: FunctionBuilder) -> None:
        x, image_count, height, width = f.read_pointer(), *(f.read_integer() for _ in range(3))
        x_image_stride, x_row_stride, window_row_stride = (f.read_integer() for _ in range(3))
        strides = [(f.read_integer(), f.read_integer()) for _ in self.column_strides]
        weights, passes, blocks, block_count = f.read_pointer(), f.read_pointer(), f.read_pointer(), f.read_integer()
        writer = EpilogueWriter(f, self.epilogue, self.width, f.isa.lanes(self.sum_type))
        (tile_height, tile_width), (row_step, column_step) = self.stencil.tile, self.stencil.window.strides
        with (
            writer.set_rounding_mode(),
            f.loop(image_count, nonempty=True) as image,
            f.loop(height, step=tile_height, nonempty=True) as top,
            f.loop(width, step=tile_width, nonempty=True) as position,
        ):
            left = position if self.has_few_columns or tile_width == 1 else minimum(position, width - tile_width)
            corner = x + (
                image * x_image_stride + top * x_row_stride * row_step + left * (self.pixel_bytes * column_step)
            )

            def locate_row(index: Vector | int) -> list[Vector]:
                row = top if tile_height == 1 else minimum(top + index, height - 1)
                pairs = zip(strides, self.column_strides, strict=True)
                return [image * by_image + row * by_row + left * by_column for (by_image, by_row), by_column in pairs]

            row_offsets = list(map(locate_row, range(tile_height)))

            def get_offsets(index: Vector | int) -> PixelOffsets:
                """The pixels are numbered column by column."""
                column, row = index >> (tile_height - 1), index & (tile_height - 1)
                column = minimum(width - 1 - left, column) if self.has_few_columns else column
                starts = row_offsets[row] if isinstance(row, int) else locate_row(row)
                return [start + column * stride for start, stride in zip(starts, self.column_strides, strict=True)]

            with f.loop(block_count, nonempty=True) as block_index:
                block = blocks + block_index * BLOCK_RECORD_BYTES
                writer.seek(channel := block.load())
                source = corner if self.broadcasts_input else corner + channel * self.dtype.itemsize
                block_weights = weights + (block + 8).load()
                sweep = self._create_sweep(f, writer, x_row_stride)
                if self.is_one_pass and not self.epilogue.is_long and sweep.can_stream:
                    sweep.stream_tile(source, block_weights, get_offsets)
                    return
                sums = {
                    (x, y): list(map(Variable, sweep.load_initial_sums()))
                    for x in range(tile_width)
                    for y in range(tile_height)
                }
                cursor = Variable(block_weights)
                with f.loop((block + 24).load(), (block + 16).load(), nonempty=True) as pass_index:
                    record = passes + pass_index * PASS_RECORD_BYTES
                    totals = {pixel: [variable.value for variable in pixel_sums] for pixel, pixel_sums in sums.items()}
                    sweep.accumulate_pass(
                        source + (record.load() * window_row_stride + (record + 8).load()), cursor.value, totals
                    )
                    for pixel, pixel_sums in sums.items():
                        for variable, total in zip(pixel_sums, totals[pixel], strict=True):
                            variable.value = total
                    cursor.value += sweep.pass_bytes
                writer.store_tile(
                    get_offsets,
                    [[variable.value for variable in pixel_sums] for pixel_sums in sums.values()],
                    is_reversed=True,
                )

    def _create_sweep(self, f: FunctionBuilder, writer: EpilogueWriter, row_bytes: Vector) -> _Sweep | NeonSweep:
        if has_neon_sweep(f.isa, self.weight_type):
            return NeonSweep(self.stencil, writer, (self.dtype, self.weight_type), (row_bytes, self.pixel_bytes))
        return _Sweep(f, self, writer, row_bytes)


class _Sweep:
    """One pass over a tile's input, from its last column to its first."""

    can_stream = True

    def __init__(self, f: FunctionBuilder, kernel: DepthwiseKernel, writer: EpilogueWriter, row_bytes: Vector) -> None:
        self._f, self._kernel, self._writer, self._row_bytes = f, kernel, writer, row_bytes
        self._stencil = stencil = kernel.stencil
        self._lanes = f.isa.lanes(kernel.sum_type)
        # On AVX2, the long dependency chains of an integer epilogue would fill the scheduler and stall the products.
        self._defers_epilogue = kernel.weight_type == INT16 and f.isa.has_pair_products and f.isa.dot_temporaries > 0
        self._weight_count = len(stencil.patterns) * stencil.window.size[1] * writer.vector_count
        self.pass_bytes = self._weight_count * f.isa.vector_bytes
        self._columns: dict[int, list[tuple[int, int]]] = {}  # for each of the input: the results and taps that use it
        for x in range(stencil.tile[1]):
            for tap in range(stencil.window.size[1]):
                self._columns.setdefault(stencil.get_input_column(x, tap), []).append((x, tap))

    def load_initial_sums(self) -> list[Vector]:
        return self._writer.load_initial_sums(
            self._kernel.sum_type, get_identity_element(self._kernel.combine or "add", self._kernel.sum_type)
        )

    def accumulate_pass(self, source: Pointer, weights: Pointer, sums: dict[Pair, list[Vector]]) -> None:
        """Band by band, so that only the weights of one band need registers."""
        for band in self._stencil.bands:
            rows = self._locate_rows(source)
            loaded_weights: dict[int, Vector] = {}
            for column in sorted(self._columns, reverse=True):
                self._accumulate(rows, band, column, weights, loaded_weights, sums)
            self._f.emit_barrier()

    def stream_tile(self, source: Pointer, weights: Pointer, get_offsets: Callable[[int], PixelOffsets]) -> None:
        """Each result is stored or spilled as soon as it is complete, so that few sums need registers."""
        stencil, rows = self._stencil, self._locate_rows(source)
        height = stencil.tile[0]
        open_sums = height * self._writer.vector_count * -(-stencil.window.extent[1] // stencil.window.strides[1])
        free_registers = self._f.isa.registers - open_sums - self._weight_count - 2 * self._writer.vector_count - 1
        self._writer.preload(0 if self._defers_epilogue else free_registers)
        loaded_weights: dict[int, Vector] = {}
        sums: dict[Pair, list[Vector]] = {}
        completed_pixels: list[tuple[PixelOffsets, list[Vector]]] = []
        for column in sorted(self._columns, reverse=True):
            for x, _ in self._columns[column]:
                if (x, 0) not in sums:
                    start = self.load_initial_sums()
                    sums.update({(x, y): list(start) for y in range(height)})
            for band in stencil.bands:
                self._accumulate(rows, band, column, weights, loaded_weights, sums)
            for x, tap in self._columns[column]:
                if tap == 0:
                    completed_pixels += [(get_offsets(x * height + y), sums[x, y]) for y in reversed(range(height))]
            group_size = math.prod(stencil.tile) if self._defers_epilogue else self._writer.pixel_group_size
            if len(completed_pixels) >= group_size or column == 0:
                self._writer.store_pixels(completed_pixels, group_size)
                completed_pixels = []
            for index in list(loaded_weights)[: max(0, -free_registers)]:
                del loaded_weights[index]
            self._f.emit_barrier()

    def _locate_rows(self, source: Pointer) -> dict[int, Pointer]:
        return {row: source + self._row_bytes * row for row in self._stencil.rows}

    def _accumulate(
        self,
        rows: dict[int, Pointer],
        band: list[int],
        column: int,
        weights: Pointer,
        loaded_weights: dict[int, Vector],
        sums: dict[Pair, list[Vector]],
    ) -> None:
        stencil, kernel, patterns = self._stencil, self._kernel, self._stencil.patterns
        inputs = self._load([rows[row] + column * kernel.pixel_bytes for row in band])
        for y in range(stencil.tile[0]):
            if (taps := stencil.get_taps(y, band)) not in patterns:
                continue
            for x, tap in self._columns[column]:
                for v, vector in enumerate(inputs):
                    total = sums[x, y][v]
                    if kernel.combine:
                        sums[x, y][v] = total.operate(kernel.combine, total, vector.cast(total.dtype))
                        continue
                    index = (patterns.index(taps) * stencil.window.size[1] + tap) * len(inputs) + v
                    if index not in loaded_weights:
                        loaded_weights[index] = (weights + index * self._f.isa.vector_bytes).load(
                            total.dtype, self._lanes
                        )
                    sums[x, y][v] = multiply_add(total, vector, loaded_weights[index])
                    if self._defers_epilogue:  # each weight is a memory operand, and LLVM may not reassociate the sums
                        sums[x, y][v] = sums[x, y][v].apply_register_barrier()
                        del loaded_weights[index]

    def _load(self, rows: list[Pointer]) -> list[Vector]:
        """Return the block's vectors, with a band's rows side by side in each lane."""
        dtype, lanes, vectors, band = self._kernel.dtype, self._lanes, self._writer.vector_count, self._stencil.band
        if self._kernel.broadcasts_input:
            return [rows[0].load(dtype).splat(lanes)] * vectors
        if band == 1:
            return [(rows[0] + v * lanes * dtype.itemsize).load(dtype, lanes) for v in range(vectors)]
        loaded = [row.load(dtype, vectors * lanes) for row in rows]
        loaded += [self._f.undefined(dtype, vectors * lanes)] * (band - len(rows))
        low, high = concatenate_vectors(loaded[: band // 2]), concatenate_vectors(loaded[band // 2 :])
        mixed = [
            low.shuffle(
                [row * vectors * lanes + v * lanes + lane for lane in range(lanes) for row in range(band)], high
            )
            for v in range(vectors)
        ]
        return mixed if band == 4 else [vector.cast(INT16) for vector in mixed]
