"""Integer depthwise convolution on AArch64, eight channels at a time.

With `sdot`, two rounds of `zip` put four rows of a channel in each lane, and those vectors serve every result that
overlaps them. Without it, `smull` and `smlal` multiply a pixel's eight channels.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache

from nnjit.compiler.cpu.kernels.conv.depthwise_stencil import Stencil
from nnjit.compiler.cpu.kernels.epilogue import EpilogueWriter, PixelOffsets
from nnjit.compiler.llvm.builder import Pointer, Vector
from nnjit.compiler.llvm.isa import Isa
from nnjit.compiler.llvm.isa.arm import Neon, call_neon, emit_fence, multiply_half, pin_address
from nnjit.ir import INT8, INT16, INT32, DType
from nnjit.prims.windows import Pair, Window
from nnjit.support.memory import divide_rounding_up

NEON_BLOCK_WIDTH = 8
_MAX_STREAMED_COLUMNS = 16
_MAX_ROWS = 8  # each needs a general-purpose register
_EPILOGUE_REGISTERS = 5  # a multiplier and a shift for each vector, and a zero point
_TEMPORARIES = 4

type Operand = Sequence[Vector]
"""The registers of a block's inputs or weights, for one band of rows in one column."""


def has_neon_sweep(isa: Isa, weight_type: DType) -> bool:
    return isinstance(isa, Neon) and weight_type.kind == "i"


def _count_operand_registers(stencil: Stencil) -> int:
    return 2 if stencil.band > 1 else 1


def _count_streaming_registers(stencil: Stencil) -> int:
    """All weights and one window of inputs stay in registers."""
    operand_count = len(stencil.patterns) * stencil.window.size[1] + len(stencil.bands) * stencil.window.extent[1]
    return operand_count * _count_operand_registers(stencil) + _EPILOGUE_REGISTERS + _TEMPORARIES + 2


@lru_cache(maxsize=1024)
def select_neon_stencil(window: Window, band: int, size: Pair, may_stream: bool, height: int | None = None) -> Stencil:
    """Return the stencil with the fewest instructions for a result of about `size`."""

    def count_instructions(stencil: Stencil) -> float:
        (rows, columns), taps, registers = stencil.tile, window.size[1], _count_operand_registers(stencil)
        if not may_stream or _count_streaming_registers(stencil) > Neon.registers:
            required_registers = 2 * rows * columns + registers * (columns + rows) + _TEMPORARIES
            if required_registers > Neon.registers:
                return math.inf
        if len(stencil.rows) > _MAX_ROWS and rows > 1:
            return math.inf
        uses = sum(
            stencil.get_taps(y, band_rows) in stencil.patterns for band_rows in stencil.bands for y in range(rows)
        )
        inputs = len({stencil.get_input_column(x, tap) for x in range(columns) for tap in range(taps)})
        shuffles = sum(divide_rounding_up(len(band_rows), 2) + 2 for band_rows in stencil.bands) if band > 1 else 0
        tile = inputs * (len(stencil.rows) + shuffles) + columns * (2 * uses * taps + 10 * rows)
        tile += len(stencil.patterns) * taps + 25
        return divide_rounding_up(size[0], rows) * divide_rounding_up(size[1], columns) * tile

    heights, widths = (1, 2) if height is None else (height,), range(1, _MAX_STREAMED_COLUMNS + 1)
    return min((Stencil(window, tile, band) for tile in itertools.product(heights, widths)), key=count_instructions)


class NeonSweep:
    """One pass over a tile's input."""

    def __init__(
        self, stencil: Stencil, writer: EpilogueWriter, types: tuple[DType, DType], strides: tuple[Vector, int]
    ) -> None:
        """`types` are those of the input and of the weights. `strides` are the input's, by row and by column."""
        self._stencil, self._writer = stencil, writer
        (self._dtype, self._weight_type), (self._row_bytes, self._pixel_bytes) = types, strides
        self._operand_bytes = 4 * writer.vector_count * stencil.band * self._weight_type.itemsize
        self.pass_bytes = len(stencil.patterns) * stencil.window.size[1] * self._operand_bytes
        self.can_stream = _count_streaming_registers(stencil) <= Neon.registers

    def load_initial_sums(self) -> list[Vector]:
        return self._writer.load_initial_sums(INT32)

    def stream_tile(self, source: Pointer, weights: Pointer, get_offsets: Callable[[int], PixelOffsets]) -> None:
        """Compute and store one column after another, last to first, with the weights in registers."""
        stencil, rows, taps = self._stencil, self._locate_rows(source), range(self._stencil.window.size[1])
        (height, width), adds_pairs = stencil.tile, stencil.band == 1 and self._weight_type == INT8
        factors = {
            key: self._load_weights(weights, *key, adds_pairs) for key in itertools.product(stencil.patterns, taps)
        }
        self._writer.preload(Neon.registers - _count_streaming_registers(stencil) + _EPILOGUE_REGISTERS - 1)
        inputs: dict[Pair, Operand] = {}
        for x in reversed(range(width)):
            terms: list[list[tuple[Operand, Operand]]] = [[] for _ in range(height)]
            for tap, (index, band) in itertools.product(reversed(taps), enumerate(stencil.bands)):
                if (key := (index, column := stencil.get_input_column(x, tap))) not in inputs:
                    inputs[key] = self._load_inputs(rows, band, column, adds_pairs)
                for y, pattern in self._list_uses(band):
                    terms[y].append((inputs[key], factors[pattern, tap]))
            pixels = []
            for y in reversed(range(height)):
                source.f.emit_barrier()
                totals = (_add_pairs if adds_pairs else _add_products)(self.load_initial_sums(), terms[y])
                pixels.append((get_offsets(x * height + y), totals))
            self._writer.store_pixels(pixels)
            source.f.emit_barrier()

    def accumulate_pass(self, source: Pointer, weights: Pointer, sums: dict[Pair, list[Vector]]) -> None:
        """Iterate over the taps, with the whole tile's sums in registers. Taps that share inputs are consecutive."""
        stencil, rows, window = self._stencil, self._locate_rows(source), self._stencil.window
        taps = sorted(range(window.size[1]), key=lambda tap: stencil.get_input_column(0, tap) % window.strides[1])
        for band in stencil.bands:
            inputs: dict[int, Operand] = {}
            for tap in taps:
                factors = {y: self._load_weights(weights, pattern, tap) for y, pattern in self._list_uses(band)}
                columns = [stencil.get_input_column(x, tap) for x in range(stencil.tile[1])]
                inputs = {column: inputs.get(column) or self._load_inputs(rows, band, column) for column in columns}
                for (x, column), (y, factor) in itertools.product(enumerate(columns), factors.items()):
                    sums[x, y] = _add_products(sums[x, y], [(inputs[column], factor)])
                emit_fence([total for totals in sums.values() for total in totals])

    def _locate_rows(self, source: Pointer) -> dict[int, Pointer]:
        return {row: pin_address(source + self._row_bytes * row) for row in self._stencil.rows}

    def _list_uses(self, band: list[int]) -> Iterator[tuple[int, tuple[int | None, ...]]]:
        """Yield the rows of the tile that depend on `band`, each with its pattern of weights."""
        patterns = ((y, self._stencil.get_taps(y, band)) for y in range(self._stencil.tile[0]))
        return ((y, pattern) for y, pattern in patterns if pattern in self._stencil.patterns)

    def _load_weights(
        self, weights: Pointer, pattern: tuple[int | None, ...], tap: int, keeps_bytes: bool = False
    ) -> Operand:
        stencil, vector_count = self._stencil, self._writer.vector_count
        address = weights + (stencil.patterns.index(pattern) * stencil.window.size[1] + tap) * self._operand_bytes
        if stencil.band > 1:
            return [(address + 16 * index).load(INT8, 16) for index in range(vector_count)]
        loaded = address.load(self._weight_type, 4 * vector_count).part(0, NEON_BLOCK_WIDTH)
        return [loaded if keeps_bytes else loaded.cast(INT16)]

    def _load_inputs(
        self, rows: dict[int, Pointer], band: list[int], column: int, keeps_bytes: bool = False
    ) -> Operand:
        loaded = [(rows[row] + column * self._pixel_bytes).load(self._dtype, NEON_BLOCK_WIDTH) for row in band]
        if self._stencil.band == 1:
            return [loaded[0] if keeps_bytes else loaded[0].cast(INT16)]
        # A missing row has weights of 0. Without the barrier, LLVM merges the two rounds into a slower `tbl`.
        pairs = [
            _zip(pair[0], pair[-1], 0, 16).view(INT16).apply_register_barrier()
            for pair in itertools.batched(loaded, 2, strict=False)
        ]
        return [_zip(pairs[0], pairs[-1], 4 * index, 8).view(INT8) for index in range(self._writer.vector_count)]


def _zip(a: Vector, b: Vector, start: int, lanes: int) -> Vector:
    return a.shuffle([start + lane // 2 + a.lanes * (lane % 2) for lane in range(lanes)], b)


def _add_products(totals: Sequence[Vector], terms: Sequence[tuple[Operand, Operand]]) -> list[Vector]:
    results = list(totals)
    for (x, weights), index in itertools.product(terms, range(len(totals))):
        if x[0].dtype == INT8:
            results[index] = call_neon("sdot.*.v16i8", INT32, 4, results[index], x[index], weights[index])
        else:
            results[index] += multiply_half(x[0], weights[0], index)
    return results


def _add_pairs(totals: Sequence[Vector], terms: Sequence[tuple[Operand, Operand]]) -> list[Vector]:
    """Multiply bytes, at twice the rate of int16. No weight is -128, so int16 holds the sum of two products."""
    results = list(totals)
    for pair in itertools.batched(terms, 2, strict=False):
        first, *others = (call_neon("smull.*", INT16, 8, x[0], weights[0]) for x, weights in pair)
        wide = sum(others, first).cast(INT32)
        results = [(total + wide.part(4 * index, 4)).apply_register_barrier() for index, total in enumerate(results)]
    return results
