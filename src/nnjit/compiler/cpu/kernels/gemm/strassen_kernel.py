"""One level of Strassen's algorithm on int16 products: seven products of half the size replace eight.

A *block* is two tiles of rows by two panels, over both halves of the depth. Sums wrap, so they are exact. The sums of
weights are formed for each pair of panels as it is used, so the packed weights are those of `GemmKernel`.
"""

import enum
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from nnjit.compiler.cpu.kernels.epilogue import Epilogue, EpilogueWriter, PixelOffsets
from nnjit.compiler.cpu.kernels.gemm.microkernel import (
    Accumulators,
    create_variables,
    read_variables,
)
from nnjit.compiler.cpu.kernels.gemm.selection import PanelLayout, get_panel_start
from nnjit.compiler.cpu.kernels.gemm.tile_product import multiply_tile
from nnjit.compiler.cpu.kernels.indirection import PixelLocator, get_tile_offsets
from nnjit.compiler.cpu.plan_ir import Kernel
from nnjit.compiler.llvm.builder import FunctionBuilder, Pointer, Variable, Vector
from nnjit.compiler.weight_format import WeightFormat
from nnjit.ir import INT16, INT32, INT64, UINT8
from nnjit.prims import minimum
from nnjit.support.memory import ALIGNMENT

PRODUCT_COUNT = 7
_WEIGHT_PADDING_BYTES = 320  # moves each sum of weights to other cache sets

type _Operation = Callable[[Vector, Vector], Vector]


def _combine_inputs(inputs: Sequence[Vector], add: _Operation, subtract: _Operation) -> list[Vector]:
    a11, a12, a21, a22 = inputs
    return [a22, add(a21, a22), add(a11, a12), a11, add(a11, a22), subtract(a12, a22), subtract(a21, a11)]


def _combine_weights(b11: Vector, b21: Vector, b12: Vector, b22: Vector) -> list[Vector]:
    return [b21 - b11, b11, b22, b12 - b22, b11 + b22, b21 + b22, b11 + b12]


class _Slot(enum.IntEnum):
    """A tile of sums in memory. The results are the upper and the lower tile of each panel."""

    C11, C21, C12, C22, M4, M5, C11_PART = range(PRODUCT_COUNT)


# The products are Strassen's M4, M2, M5, M3, M1, M7 and M6. Each odd one continues the sums of the previous one, which
# leaves three additions of tiles instead of eight.
_DESTINATIONS = _Slot.M4, _Slot.C21, _Slot.M5, _Slot.C12, _Slot.C11_PART, _Slot.C11, _Slot.C22


@dataclass(frozen=True)
class PackInputSumsKernel(Kernel):
    """Writes [blocks, products, tile rows, depth / 2]. Rows past the last one repeat it."""

    is_indirect: bool
    detects_overflow: bool  # stores an int64 that is negative if a sum has wrapped

    def emit(self, f: FunctionBuilder) -> None:
        packed, x = Variable(f.read_pointer()), f.read_pointer()
        row_count, tile_rows, half_bytes = (f.read_integer() for _ in range(3))
        locator, lanes, tile_bytes = PixelLocator(f, self.is_indirect), f.isa.lanes(INT16), tile_rows * half_bytes
        saturating = [functools.partial(f.call, f"llvm.{name}.sat.*", INT16, lanes) for name in ("sadd", "ssub")]
        wrapped = Variable(f.constant(0, INT16, lanes))
        with f.loop(row_count, step=2 * tile_rows, nonempty=True) as first_row:
            with f.loop(first_row + tile_rows, first_row, nonempty=True) as row:
                rows = [x + locator.get_offset(minimum(index, row_count - 1)) for index in (row, row + tile_rows)]
                sources = [source for start in rows for source in (start, start + half_bytes)]
                destinations = [packed.value + tile_bytes * index for index in range(PRODUCT_COUNT)]
                with f.loop(half_bytes, step=f.isa.vector_bytes, nonempty=True) as position:
                    offset = minimum(position, half_bytes - f.isa.vector_bytes)
                    inputs = [(source + offset).load(INT16, lanes) for source in sources]
                    sums = _combine_inputs(inputs, operator.add, operator.sub)
                    for destination, total in zip(destinations, sums, strict=True):
                        (destination + offset).store(total)
                    if self.detects_overflow:  # a saturated sum differs in sign from one that has wrapped
                        for total, saturated in zip(sums, _combine_inputs(inputs, *saturating), strict=True):
                            wrapped.value |= total ^ saturated
                packed.value += half_bytes
            packed.value += tile_bytes * (PRODUCT_COUNT - 1)
        if self.detects_overflow:
            f.read_pointer().store(-(wrapped.value < 0).any().cast(INT64))


@dataclass(frozen=True)
class StrassenKernel(Kernel):
    """Reads what `PackInputSumsKernel` wrote. An odd last panel is paired with itself."""

    layout: PanelLayout
    tile_rows: int
    depth: int
    weight_format: WeightFormat
    epilogue: Epilogue
    is_indirect: tuple[bool, ...]  # for each of the epilogue's pixel tensors

    def count_scratch_bytes(self) -> int:
        """Return the size of the sums of weights."""
        step_count = self.depth // 2 // self.layout.microkernel.kr
        return PRODUCT_COUNT * (step_count * self.layout.step_bytes + _WEIGHT_PADDING_BYTES)

    def emit(self, f: FunctionBuilder) -> None:
        _StrassenEmitter(f, self).emit()


class _StrassenEmitter:
    def __init__(self, f: FunctionBuilder, kernel: StrassenKernel) -> None:
        self._f, self._kernel, self._microkernel = f, kernel, kernel.layout.microkernel
        self._row_count, self._channel_count, self._first_panel, self._stop_panel = (f.read_integer() for _ in range(4))
        self._prefetch_bytes = f.read_integer()  # of the next two panels, for each product
        self._packed, self._weights, self._weight_sums = (f.read_pointer() for _ in range(3))
        self._locators = [PixelLocator(f, is_indirect) for is_indirect in kernel.is_indirect]
        self._writer = EpilogueWriter(f, kernel.epilogue, kernel.layout.width, f.isa.lanes(INT32))
        self._row_bytes = kernel.layout.step_bytes  # of a tile of sums, or of a panel
        self._tile_bytes = kernel.tile_rows * self._row_bytes
        self._step_count = kernel.depth // 2 // self._microkernel.kr  # of each product
        self._stored_half_bytes = kernel.weight_format.count_bytes(self._step_count * self._row_bytes // INT16.itemsize)

    def emit(self) -> None:
        f, kernel, width = self._f, self._kernel, self._kernel.layout.width
        sums, biases = f.allocate_stack(PRODUCT_COUNT * self._tile_bytes), f.allocate_stack(2 * self._row_bytes)
        destinations = f.add_data(bytes(_DESTINATIONS))
        panel_bytes = 2 * self._stored_half_bytes
        with self._writer.set_rounding_mode(), f.loop(self._stop_panel, self._first_panel, 2, nonempty=True) as first:
            panels = first, minimum(first + 1, self._stop_panel - 1)
            channels = [get_panel_start(panel, width, self._channel_count) for panel in panels]
            self._store_weight_sums([self._weights + panel * panel_bytes for panel in panels])
            with self._iterate_panels(channels) as index:
                (biases + index * self._row_bytes).store_vectors(self._writer.load_initial_sums(INT32))
            inputs, prefetch_address = Variable(self._packed), Variable(self._weights + (first + 2) * panel_bytes)
            with f.loop(self._row_count, step=2 * kernel.tile_rows, nonempty=True) as first_row:
                get_offsets = functools.partial(self._get_offsets, first_row)
                with self._iterate_panels(channels), f.loop(2 * kernel.tile_rows, nonempty=True) as row:
                    self._writer.prefetch_pixel(get_offsets(row))
                weights = Variable(self._weight_sums)
                totals = create_variables(self._load_rows(biases, 0))
                with f.loop(PRODUCT_COUNT, nonempty=True) as product:
                    with f.loop(self._prefetch_bytes, step=ALIGNMENT, nonempty=True) as position:
                        (prefetch_address.value + position).prefetch()
                    prefetch_address.value += self._prefetch_bytes
                    self._multiply_tile(inputs, weights, totals)
                    destination = sums + (destinations + product).load(UINT8).cast(INT64) * self._tile_bytes
                    destination.store_vectors([total for row in read_variables(totals) for total in row])
                    self._start_next_product(product, totals, sums, biases + self._row_bytes)
                with self._iterate_panels(channels) as index:
                    panel_sums = sums + index * (2 * self._tile_bytes)
                    self._writer.store_spilled_tile(get_offsets, panel_sums, 2 * kernel.tile_rows, INT32)

    def _store_weight_sums(self, panels: Sequence[Pointer]) -> None:
        f, format, lanes = self._f, self._kernel.weight_format, self._f.isa.lanes(INT16)
        sources = [panel + offset for panel in panels for offset in (0, self._stored_half_bytes)]
        destination, stride = Variable(self._weight_sums), self._kernel.count_scratch_bytes() // PRODUCT_COUNT
        with f.loop(self._stored_half_bytes, step=format.count_bytes(lanes), nonempty=True) as offset:
            for index, total in enumerate(_combine_weights(*(format.load(x + offset, lanes, INT16) for x in sources))):
                (destination.value + index * stride).store(total)
            destination.value += f.isa.vector_bytes

    def _multiply_tile(self, inputs: Variable, weights: Variable, totals: Sequence[Sequence[Variable]]) -> None:
        """Advance `inputs` and `weights` to the next product's."""
        half_bytes = self._step_count * self._microkernel.step_bytes
        row_offsets = range(0, self._kernel.tile_rows * half_bytes, half_bytes)
        next_inputs = inputs.value + row_offsets.stop
        multiply_tile(
            self._kernel.layout, totals, inputs.value, row_offsets, weights.value, self._step_count, next_inputs
        )
        inputs.value = next_inputs
        weights.value += self._step_count * self._row_bytes + _WEIGHT_PADDING_BYTES

    def _get_offsets(self, first_row: Vector, index: Vector | int) -> PixelOffsets:
        return get_tile_offsets(self._locators, first_row, index, self._row_count)

    @contextmanager
    def _iterate_panels(self, channels: Sequence[Vector]) -> Iterator[Vector]:
        """Move the epilogue to each panel of the pair in a loop, and yield its index."""
        with self._f.loop(2, nonempty=True) as index:
            self._writer.seek(channels[0] + (channels[1] - channels[0]) * index)
            yield index

    def _start_next_product(
        self, product: Vector, totals: Sequence[Sequence[Variable]], sums: Pointer, second_bias: Pointer
    ) -> None:
        """Set `totals` to `a + b - c`, or to a single term. M4 has started from the first panel's bias."""
        f, tiles = self._f, [(sums + slot * self._tile_bytes, self._row_bytes) for slot in _Slot]
        bias, (m4, m5) = (second_bias, 0), (tiles[_Slot.M4], tiles[_Slot.M5])
        terms_after = {
            _Slot.C21: [bias],  # C12 = M5 + M3
            _Slot.C12: [bias, m4, m5],  # C11 = M4 - M5 + M1 + M7, in which this bias cancels that of M5
            _Slot.C11: [tiles[_Slot.C12], tiles[_Slot.C11_PART], tiles[_Slot.C21]],  # C22 = M3 + M1 - M2 + M6
        }
        for slot, terms in terms_after.items():
            with f.if_then(product.equal(_DESTINATIONS.index(slot))):
                vectors = [itertools.chain(*self._load_rows(*term)) for term in terms]
                for total, first, *others in zip(itertools.chain(*totals), *vectors, strict=True):
                    total.value = first + others[0] - others[1] if others else first

    def _load_rows(self, address: Pointer, row_stride: int) -> Accumulators:
        rows = [address + row * row_stride for row in range(self._kernel.tile_rows)]
        return [list(row.iterate_vectors(INT32, self._kernel.layout.vector_count)) for row in rows]
