"""Evaluates an expression along a row of pixels, a tile of them at a time.

A pixel has up to a few channels. A plain row is pixels of one channel. Strides that are small are constants of the
kernel, and become whole loads and shuffles: that is how rows are reversed, strided, repeated and interleaved.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

from nnjit.compiler.cpu.kernels.expressions import read_table_arguments, set_rounding_mode
from nnjit.compiler.cpu.kernels.loop_nest import emit_loop_nest, emit_overlapping_steps
from nnjit.compiler.cpu.kernels.widths import round_down_to_power_of_two, round_up_to_power_of_two
from nnjit.compiler.cpu.plan_ir import Kernel
from nnjit.compiler.llvm.builder import FunctionBuilder, Pointer, Vector
from nnjit.ir import BOOL, INT32, UINT8, DType, Expr

type Cell = tuple[int, int]
"""A pixel of a tile, and a channel."""


class Access(NamedTuple):
    """The strides count elements. One that is None is an argument."""

    dtype: DType
    by_pixel: int | None
    by_channel: int | None = 0


@dataclass(frozen=True)
class ElementwiseKernel(Kernel):
    """Arguments: the tensors, the tables, the pixels in a row, the run-time strides, and the outer axes."""

    expr: Expr
    tensors: tuple[Access, ...]  # the result, then the operands
    channels: int
    lanes: int
    tiles: tuple[int, ...]  # pixels; a row takes the first that it can fill
    masks_short_rows: bool  # those that fill no tile
    depth: int

    def emit(self, f: FunctionBuilder) -> None:
        starts = [f.read_pointer() for _ in self.tensors]
        read_table_arguments(f, self.expr)
        length = f.read_integer()
        strides = [
            [f.read_integer() if stride is None else stride * access.dtype.itemsize for stride in access[1:]]
            for access in self.tensors
        ]
        with set_rounding_mode(f, self.expr), emit_loop_nest(f, self.depth, starts) as addresses:
            rows = [_Row(*row) for row in zip(self.tensors, addresses, strides, strict=True)]
            exit_label = f.create_label()
            for pixels in self.tiles:
                is_last = pixels == self.tiles[-1] and not self.masks_short_rows
                with nullcontext() if is_last else f.if_then(length >= pixels):
                    self._emit_tiles(f, rows, length, pixels)
                    f.jump(exit_label)
            if self.masks_short_rows:
                self._emit_masked_row(f, rows, length)
            f.begin_block(exit_label)

    def _emit_tiles(self, f: FunctionBuilder, rows: Sequence[_Row], length: Vector, pixels: int) -> None:
        cells = [(pixel, channel) for pixel in range(pixels) for channel in range(self.channels)]
        if self.tensors[0].by_channel != 1:
            cells.sort(key=lambda cell: cell[1])
        lanes = min(self.lanes, round_up_to_power_of_two(len(cells)))
        vectors = [cells[start : start + lanes] for start in range(0, len(cells), lanes)]
        result, *operands = rows
        fixed = {row: _Tile(row, 0, cells).load_all(vectors, lanes) for row in operands if row.access.by_pixel == 0}
        with emit_overlapping_steps(length, pixels) as start:
            loaded = [fixed.get(row) or _Tile(row, start, cells).load_all(vectors, lanes) for row in operands]
            arguments = [[member[n] for member in loaded] for n in range(len(vectors))]
            results = f.isa.emit_interleaved(self.expr, arguments, f, lanes)
            tile, stored = _Tile(result, start, cells), 0
            for vector in results.vectors:
                tile.store(cells[stored : stored + vector.lanes], vector)
                stored += vector.lanes

    def _emit_masked_row(self, f: FunctionBuilder, rows: Sequence[_Row], length: Vector) -> None:
        lanes = self.lanes
        arguments = [
            row.address.load(row.access.dtype, lanes, length)
            if row.access.by_pixel
            else row.address.load(row.access.dtype).splat(lanes)
            for row in rows[1:]
        ]
        result = f.isa.emit(self.expr, arguments, f, lanes)
        rows[0].address.store(result, length)


@dataclass(eq=False)
class _Row:
    access: Access
    address: Pointer
    strides: Sequence[int | Vector]  # by pixel and by channel, in bytes


class _Tile:
    """A tensor's elements in one tile. Those whose distances are constants form a span, which may have gaps."""

    def __init__(self, row: _Row, start: int | Vector, cells: Sequence[Cell]) -> None:
        self._row, self._f = row, row.address.f
        self._dtype = UINT8 if row.access.dtype == BOOL else row.access.dtype
        self._origin = row.address + start * row.strides[0]
        self._last: dict[Cell, int] = {}  # of each span
        self._first: dict[Cell, int] = {}
        for span, position in map(self._locate, cells):
            self._first[span] = min(position, self._first.get(span, position))
            self._last[span] = max(position, self._last.get(span, position))

    def _locate(self, cell: Cell) -> tuple[Cell, int]:
        """The cell that starts its span, and how many elements from that it is."""
        (pixel, channel), (_, by_pixel, by_channel) = cell, self._row.access
        span = (pixel if by_pixel is None else 0, channel if by_channel is None else 0)
        return span, pixel * (by_pixel or 0) + channel * (by_channel or 0)

    def _get_address(self, span: Cell, position: int) -> Pointer:
        address = self._origin
        for count, stride in zip(span, self._row.strides, strict=True):
            address += stride * count if count else 0
        return address + position * self._dtype.itemsize

    def _iterate_runs(self, cells: Sequence[Cell]) -> Iterator[tuple[int, int]]:
        """The first lane and the length of each series of cells that are neighbours in memory."""
        locations, first = [*map(self._locate, cells), None], 0
        for lane, location in enumerate(locations):
            if location is not None and locations[lane + 1] != (location[0], location[1] + 1):
                yield first, lane + 1 - first
                first = lane + 1

    def store(self, cells: Sequence[Cell], vector: Vector) -> None:
        vector = vector.cast(UINT8) if vector.dtype == BOOL else vector
        for first, count in self._iterate_runs(cells):
            self._get_address(*self._locate(cells[first])).store(
                vector.part(first, round_up_to_power_of_two(count)), count
            )

    def load_all(self, vectors: Sequence[Sequence[Cell]], lanes: int) -> list[Vector]:
        """Where the instruction set widens halves of a register, one load serves adjacent vectors of integers."""
        isa, loaded = self._f.isa, list[Vector]()
        is_merged = isa.widens_halves and self._dtype.kind in "iu" and lanes >= isa.lanes(INT32)
        group_size = max(1, isa.lanes(self._dtype) // lanes) if is_merged else 1
        for group in itertools.batched(vectors, group_size, strict=False):
            cells = [cell for member in group for cell in member]
            if len(group) > 1 and len(cells) == isa.lanes(self._dtype) and len(list(self._iterate_runs(cells))) == 1:
                register = self._load(cells, len(cells))
                loaded += [register.part(start, lanes) for start in range(0, len(cells), lanes)]
            else:
                loaded += [self._load(member, lanes) for member in group]
        return [~vector.equal(0) for vector in loaded] if self._row.access.dtype == BOOL else loaded

    def _load(self, cells: Sequence[Cell], lanes: int) -> Vector:
        locations, dtype = list(map(self._locate, cells)), self._dtype
        if len(set(locations)) == 1:
            return self._get_address(*locations[0]).load(dtype).splat(lanes)
        if len(list(self._iterate_runs(cells))) == 1:
            return self._get_address(*locations[0]).load(dtype, lanes, len(cells))
        positions = [position for _, position in locations]
        preferred_width = min(round_up_to_power_of_two(max(positions) - min(positions) + 1), self._f.isa.lanes(dtype))
        sources: dict[tuple[Cell, int], tuple[Vector, int]] = {}
        for span, position in sorted(set(locations)):
            if (span, position) not in sources:
                width = round_down_to_power_of_two(self._last[span] - self._first[span] + 1, preferred_width)
                start = min(position, self._last[span] + 1 - width)  # never past the tile
                piece = self._get_address(span, start).load(dtype, width)
                sources |= {(span, start + lane): (piece, lane) for lane in range(position - start, width)}
        return _assemble_lanes([*(sources[location] for location in locations), *[None] * (lanes - len(locations))])


def _assemble_lanes(sources: Sequence[tuple[Vector, int] | None]) -> Vector:
    """A vector of these lanes of other vectors, which are equally wide."""
    pieces = list({id(source[0]): source[0] for source in sources if source}.values())
    first, lanes = pieces[0], len(sources)
    if first.lanes == 1 and len(pieces) == lanes:
        result = first.f.undefined(first.dtype, lanes)
        for lane, piece in enumerate(pieces):
            result = result.with_lane(lane, piece)
        return result
    if len(pieces) <= 2:
        indices = [source and source[1] + first.lanes * (source[0] is not first) for source in sources]
        return first.shuffle(indices, pieces[-1])
    early = {id(piece) for piece in pieces[: round_up_to_power_of_two(len(pieces)) // 2]}
    is_early = [source is not None and id(source[0]) in early for source in sources]
    low = _assemble_lanes(
        [source if is_selected else None for source, is_selected in zip(sources, is_early, strict=True)]
    )
    high = _assemble_lanes(
        [None if is_selected else source for source, is_selected in zip(sources, is_early, strict=True)]
    )
    return low.shuffle([lane if is_selected else lanes + lane for lane, is_selected in enumerate(is_early)], high)
