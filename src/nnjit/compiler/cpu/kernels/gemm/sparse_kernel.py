"""A float matrix product that skips the zeros of its input, which are about half of what a ReLU leaves.

A tile is one row by several panels. Each nonzero element is broadcast and multiplied by weights in the first-level
cache, so the depth goes in blocks of 64, with a bit mask for each. Sums have the same order as in `GemmKernel`.
Packing, summing and the epilogue are separate kernels, so that layers share them and they compile quickly.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from nnjit.compiler.cpu.kernels.epilogue import Epilogue, EpilogueWriter, Operand
from nnjit.compiler.cpu.kernels.gemm.microkernel import multiply_add
from nnjit.compiler.cpu.kernels.gemm.selection import PanelLayout, get_panel_start
from nnjit.compiler.cpu.kernels.indirection import PixelLocator
from nnjit.compiler.cpu.plan_ir import Kernel
from nnjit.compiler.llvm.builder import FunctionBuilder, Pointer, Variable, Vector
from nnjit.ir import FLOAT32, INT32, INT64, UINT8, DType, argument
from nnjit.prims import minimum, select

BLOCK_DEPTH = 64
LANES = 8  # so each vector of the input has one byte of a mask
MASK_BYTES = BLOCK_DEPTH // 8
BLOCK_BYTES = BLOCK_DEPTH * FLOAT32.itemsize


@dataclass(frozen=True)
class CountNonzerosKernel(Kernel):
    """Samples every `step`-th row, and stores the count as an int64."""

    is_indirect: bool

    def emit(self, f: FunctionBuilder) -> None:
        result, x = f.read_pointer(), f.read_pointer()
        row_count, step, row_bytes = (f.read_integer() for _ in range(3))
        locator, counts = PixelLocator(f, self.is_indirect), Variable(f.constant(0, INT32, LANES))
        with f.loop(row_count, step >> 1, step) as row:
            start = x + locator.get_offset(row)
            with f.loop(row_bytes, step=LANES * FLOAT32.itemsize, nonempty=True) as offset:
                counts.value += (~(start + offset).load(FLOAT32, LANES).equal(0)).cast(INT32)
        result.store(f.call("llvm.vector.reduce.add.v8i32", INT32, 1, counts.value).cast(INT64))


@dataclass(frozen=True)
class PackBlocksKernel(Kernel):
    """Writes some rows as [blocks, rows, BLOCK_DEPTH], and their masks as [blocks, rows]."""

    is_indirect: bool

    def emit(self, f: FunctionBuilder) -> None:
        packed, masks, x = (f.read_pointer() for _ in range(3))
        first_row, row_count, depth = (f.read_integer() for _ in range(3))
        locator, whole_depth = PixelLocator(f, self.is_indirect), depth & -BLOCK_DEPTH

        def pack_vector(source: Pointer, slot: Vector, index: Vector | int) -> None:
            elements = (source + index * FLOAT32.itemsize).load(FLOAT32, LANES)
            (packed + slot * BLOCK_BYTES + index * FLOAT32.itemsize).store(elements)
            is_nonzero = ~elements.equal(0)  # which a NaN is
            (masks + slot * MASK_BYTES + (index >> 3)).store(f.emit_value(f"bitcast {is_nonzero} to i8", UINT8))

        with f.loop(row_count, nonempty=True) as row:
            source, slot = Variable(x + locator.get_offset(first_row + row)), Variable(row)
            with f.loop(whole_depth, step=BLOCK_DEPTH):
                for index in range(0, BLOCK_DEPTH, LANES):
                    pack_vector(source.value, slot.value, index)
                source.value += BLOCK_BYTES
                slot.value += row_count
            with f.if_then(whole_depth < depth):
                (masks + slot.value * MASK_BYTES).store(f.constant(0))
                with f.loop(depth - whole_depth, step=LANES, nonempty=True) as position:
                    pack_vector(source.value, slot.value, position)


@dataclass(frozen=True)
class SparseGemmKernel(Kernel):
    """Writes [rows, panels, padded width] of sums. Panels past the last one repeat it."""

    layout: PanelLayout
    panel_count: int
    bias: Operand | None
    weight_type: DType  # a narrower one is widened into scratch memory, one block at a time

    def emit(self, f: FunctionBuilder) -> None:
        _SparseGemmEmitter(f, self).emit()


def count_step_bytes(layout: PanelLayout) -> int:
    """Return the size of one row of a panel of float32."""
    return layout.vector_count * LANES * FLOAT32.itemsize


class _SparseGemmEmitter:
    def __init__(self, f: FunctionBuilder, kernel: SparseGemmKernel) -> None:
        self._f, self._kernel, self._step_bytes = f, kernel, count_step_bytes(kernel.layout)
        self._row_count, self._channel_count, self._first_panel, self._stop_panel = (f.read_integer() for _ in range(4))
        self._depth, self._panel_bytes = f.read_integer(), f.read_integer()
        self._prefetch_bytes = f.read_integer()  # of each panel's next block, for each row
        self._packed, self._masks, self._weights = (f.read_pointer() for _ in range(3))
        self._widened = f.read_pointer() if kernel.weight_type != FLOAT32 else None
        total = argument(0, FLOAT32)
        epilogue = Epilogue(total, (kernel.bias,), 0) if kernel.bias else Epilogue(total, ())
        self._writer = EpilogueWriter(f, epilogue, kernel.layout.width, LANES)  # its result is the sums
        self._stored_step_bytes = self._step_bytes // FLOAT32.itemsize * kernel.weight_type.itemsize
        self._tile_bytes = kernel.panel_count * self._step_bytes

    def emit(self) -> None:
        f, writer, width = self._f, self._writer, self._kernel.layout.width
        panels = [minimum(self._first_panel + n, self._stop_panel - 1) for n in range(self._kernel.panel_count)]
        biases = f.allocate_stack(self._tile_bytes)
        for n, panel in enumerate(panels):
            writer.seek(get_panel_start(panel, width, self._channel_count))
            (biases + n * self._step_bytes).store_vectors(writer.load_initial_sums(FLOAT32))
        initial_sums, sum_stride = Variable(biases), Variable(f.constant(0))
        elements, masks = Variable(self._packed), Variable(self._masks)
        with f.loop(self._depth, step=BLOCK_DEPTH, nonempty=True) as block:
            block_offset = block * self._stored_step_bytes
            stored = [self._weights + (panel * self._panel_bytes + block_offset) for panel in panels]
            weights = stored if self._widened is None else self._widen_block(stored, self._widened, block)
            next_tile, is_last = self._panel_bytes * len(panels) - block_offset, block + BLOCK_DEPTH >= self._depth
            prefetch_offset = Variable(select(is_last, next_tile, BLOCK_DEPTH * self._stored_step_bytes))
            with f.loop(self._row_count, nonempty=True) as row:
                for address in stored:
                    (address + prefetch_offset.value).prefetch()
                sums = self._accumulate(initial_sums.value, elements.value, masks.value.load(), weights)
                (writer.result + row * self._tile_bytes).store_vectors(sums)
                elements.value += BLOCK_BYTES
                masks.value += MASK_BYTES
                initial_sums.value += sum_stride.value
                prefetch_offset.value += self._prefetch_bytes
            initial_sums.value, sum_stride.value = writer.result, f.constant(self._tile_bytes)

    def _accumulate(self, initial: Pointer, elements: Pointer, mask: Vector, panels: Sequence[Pointer]) -> list[Vector]:
        vector_count = self._kernel.layout.vector_count
        totals = list(map(Variable, initial.iterate_vectors(FLOAT32, len(panels) * vector_count)))
        with _iterate_set_bits(mask) as index:
            element, step = (elements + index * FLOAT32.itemsize).load(FLOAT32).splat(LANES), index * self._step_bytes
            weights = (vector for panel in panels for vector in (panel + step).iterate_vectors(FLOAT32, vector_count))
            for total, vector in zip(totals, weights, strict=True):
                total.value = multiply_add(total.value, element, vector)
        return [total.value for total in totals]

    def _widen_block(self, panels: Sequence[Pointer], destination: Pointer, block: Vector) -> list[Pointer]:
        weight_type = self._kernel.weight_type
        widened = [destination + n * BLOCK_DEPTH * self._step_bytes for n in range(len(panels))]
        element_count = minimum(self._depth - block, BLOCK_DEPTH) * (self._step_bytes // FLOAT32.itemsize)
        with self._f.loop(element_count, step=LANES, nonempty=True) as index:
            for source, panel in zip(panels, widened, strict=True):
                stored = (source + index * weight_type.itemsize).load(weight_type, LANES)
                (panel + index * FLOAT32.itemsize).store(stored.cast(FLOAT32))
        return widened


@dataclass(frozen=True)
class StoreSumsKernel(Kernel):
    """Applies the epilogue to the sums of `SparseGemmKernel`."""

    layout: PanelLayout
    epilogue: Epilogue
    is_indirect: tuple[bool, ...]  # for each of the epilogue's pixel tensors

    def emit(self, f: FunctionBuilder) -> None:
        row_count, channel_count, first_panel, stop_panel, first_row, tile_bytes = (f.read_integer() for _ in range(6))
        sums, width, step_bytes = f.read_pointer(), self.layout.width, count_step_bytes(self.layout)
        locators = [PixelLocator(f, is_indirect) for is_indirect in self.is_indirect]
        writer = EpilogueWriter(f, self.epilogue, width, LANES)
        with writer.set_rounding_mode(), f.loop(row_count, nonempty=True) as row:
            offsets = [locator.get_offset(first_row + row) for locator in locators]
            with f.loop(stop_panel, first_panel, nonempty=True) as panel:
                writer.seek(get_panel_start(panel, width, channel_count))
                source = sums + (row * tile_bytes + (panel - first_panel) * step_bytes)
                writer.store_pixels([(offsets, list(source.iterate_vectors(FLOAT32, self.layout.vector_count)))])


@contextmanager
def _iterate_set_bits(mask: Vector) -> Iterator[Vector]:
    f, remaining = mask.f, Variable(mask)
    with f.if_then(~mask.equal(0)), f.infinite_loop() as exit_label:
        bits = remaining.value
        yield f.call("llvm.cttz.*", INT64, 1, bits, "i1 true")
        remaining.value = bits & (bits - 1)
        f.branch(remaining.value.equal(0), exit_label)
