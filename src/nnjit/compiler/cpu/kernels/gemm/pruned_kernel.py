"""A float matrix product that skips zero weights.

A tile of rows is transposed into scratch memory, so that a vector holds one input channel of several rows. Each nonzero
weight then multiplies whole vectors. The sums are transposed back on their way to the epilogue.

The depth goes in blocks, whose transposed inputs stay in the first-level cache. The packed weights are pairs of 32-bit
words. For each block and each output channel, they have a header, and then an entry for each nonzero weight:

    header: the byte offset of the channel's sums, and the bytes of its entries
    entry:  the byte offset of the transposed input, in ascending order, and the weight
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from nnjit.compiler.cpu.kernels.epilogue import Epilogue, EpilogueWriter, PixelOffsets
from nnjit.compiler.cpu.kernels.gemm.microkernel import multiply_add
from nnjit.compiler.cpu.kernels.indirection import PixelLocator, get_tile_offsets
from nnjit.compiler.cpu.kernels.transpose import PIECE_BYTES, load_columns
from nnjit.compiler.cpu.plan_ir import Kernel
from nnjit.compiler.llvm.builder import FunctionBuilder, Pointer, Variable, Vector
from nnjit.ir import FLOAT32, INT32, INT64
from nnjit.prims import minimum, select

RECORD_BYTES = 8
PIECE_LENGTH = PIECE_BYTES // FLOAT32.itemsize  # a transpose takes this many channels in, or this many rows out


@dataclass(frozen=True)
class PrunedGemmKernel(Kernel):
    vector_count: int  # of one channel, in a tile
    width: int  # the channels that the epilogue takes at a time
    epilogue: Epilogue
    is_indirect: tuple[bool, ...]  # for the input, then for each of the epilogue's pixel tensors
    has_few_rows: bool  # there may be fewer than a vector has lanes

    def emit(self, f: FunctionBuilder) -> None:
        _PrunedGemmEmitter(f, self).emit()


class _PrunedGemmEmitter:
    def __init__(self, f: FunctionBuilder, kernel: PrunedGemmKernel) -> None:
        self._f, self._kernel, self._lanes = f, kernel, f.isa.lanes(FLOAT32)
        self._row_count, self._channel_count, self._depth, self._block_depth = (f.read_integer() for _ in range(4))
        self._x, self._weights, self._inputs, self._sums = (f.read_pointer() for _ in range(4))
        self._locators = [PixelLocator(f, is_indirect) for is_indirect in kernel.is_indirect]
        self._writer = EpilogueWriter(f, kernel.epilogue, kernel.width, self._lanes)
        self._channel_bytes = kernel.vector_count * f.isa.vector_bytes

    def emit(self) -> None:
        f = self._f
        with f.loop(self._row_count, step=self._kernel.vector_count * self._lanes, nonempty=True) as first_row:
            cursor = Variable(self._weights)
            with f.loop(self._depth, step=self._block_depth, nonempty=True) as start:
                depth, block_weights = minimum(self._depth - start, self._block_depth), cursor.value
                has_non_finite = self._transpose_inputs(first_row, start, depth)
                with f.if_then(start.equal(0)):
                    self._accumulate(cursor, is_first=True)
                with f.if_then(start > 0):
                    self._accumulate(cursor, is_first=False)
                with f.if_then(has_non_finite):
                    self._add_zero_products(Variable(block_weights), depth)
            with self._writer.set_rounding_mode():
                self._store_results(first_row)

    def _get_vector_start(self, row: Vector) -> Vector:
        """The last vector overlaps the previous one."""
        start: Vector = row if self._kernel.has_few_rows else minimum(row, self._row_count - self._lanes)
        return start

    def _get_offsets(self, locators: Sequence[PixelLocator], first_row: Vector, index: Vector | int) -> PixelOffsets:
        return get_tile_offsets(locators, first_row, index, self._row_count if self._kernel.has_few_rows else None)

    def _transpose_inputs(self, first_row: Vector, start: Vector, depth: Vector) -> Vector:
        """Return whether an input may be infinite or NaN."""
        f, source = self._f, self._x + start * FLOAT32.itemsize
        total = Variable(f.constant(0, FLOAT32, self._lanes))
        with f.loop(self._kernel.vector_count, nonempty=True) as index:
            row, destination = (
                self._get_vector_start(first_row + index * self._lanes),
                self._inputs + index * f.isa.vector_bytes,
            )
            rows = [source + self._get_offsets(self._locators[:1], row, lane)[0] for lane in range(self._lanes)]
            rows = [address.apply_register_barrier() for address in rows]
            with f.loop(depth, step=PIECE_LENGTH, nonempty=True) as channel:
                a, b, c, d = vectors = load_columns(
                    [row + channel * FLOAT32.itemsize for row in rows], FLOAT32, PIECE_LENGTH
                )
                for n, vector in enumerate(vectors):
                    (destination + channel * self._channel_bytes + n * self._channel_bytes).store(vector)
                total.value += multiply_add(a, b, c) + d  # not finite if one of them is not
        zeros = total.value * 0
        is_nan: Vector = ~zeros.equal(zeros)
        return is_nan.any()

    @contextmanager
    def _iterate_channels(self, cursor: Variable) -> Iterator[tuple[Pointer, Pointer, Vector]]:
        """Yield the address of each channel's sums, that of its entries, and their bytes."""
        with self._f.loop(self._channel_count, nonempty=True):
            header = cursor.value
            entries, entry_bytes = header + RECORD_BYTES, (header + 4).load(INT32).cast(INT64)
            cursor.value = entries + entry_bytes
            yield self._sums + header.load(INT32), entries, entry_bytes

    def _accumulate(self, cursor: Variable, is_first: bool) -> None:
        f, vector_count = self._f, self._kernel.vector_count
        with self._iterate_channels(cursor) as (sums, entries, entry_bytes):
            zeros = [f.constant(0, FLOAT32, self._lanes)] * vector_count
            totals = list(map(Variable, zeros if is_first else sums.iterate_vectors(FLOAT32, vector_count)))
            with f.loop(entry_bytes, step=RECORD_BYTES) as position:
                # Intel processors split a multiply-add whose address has an index register.
                inputs = (self._inputs + (entries + position).load(INT32)).apply_register_barrier()
                weight = (entries + position + 4).load(FLOAT32).splat(self._lanes)
                for total, x in zip(totals, inputs.iterate_vectors(FLOAT32, vector_count), strict=True):
                    total.value = multiply_add(total.value, x, weight)
            sums.store_vectors([total.value for total in totals])

    def _add_zero_products(self, cursor: Variable, depth: Vector) -> None:
        """Add the products that `_accumulate` skipped, since zero times infinity or NaN is NaN."""
        f = self._f
        with self._iterate_channels(cursor) as (sums, entries, entry_bytes):
            position = Variable(f.constant(0))
            with f.loop(depth * self._channel_bytes, step=self._channel_bytes, nonempty=True) as offset:
                is_listed = (position.value < entry_bytes) & (entries + position.value).load(INT32).cast(INT64).equal(
                    offset
                )
                position.value += select(is_listed, f.constant(RECORD_BYTES), 0)
                with f.if_then(~is_listed), f.loop(self._channel_bytes, step=f.isa.vector_bytes, nonempty=True) as part:
                    x, total = (
                        (address + part).load(FLOAT32, self._lanes) for address in (self._inputs + offset, sums)
                    )
                    (sums + part).store(total + x * 0)

    def _store_results(self, first_row: Vector) -> None:
        f, width, lanes = self._f, self._kernel.width, self._lanes
        row_count = minimum((self._row_count - first_row + (lanes - 1)) & -lanes, self._kernel.vector_count * lanes)
        with f.loop(row_count, step=PIECE_LENGTH, nonempty=True) as index:
            row = self._get_vector_start(first_row + (index & -lanes)) + (index & (lanes - 1))
            with f.loop(self._channel_count, step=width, nonempty=True) as position:
                self._writer.seek(channel := minimum(position, self._channel_count - width))
                corner = self._sums + index * FLOAT32.itemsize + channel * self._channel_bytes
                channels = [
                    corner + min(n, width - 1) * self._channel_bytes for n in range(self._writer.vector_count * lanes)
                ]
                columns = [load_columns(channels[n : n + lanes], FLOAT32, PIECE_LENGTH) for n in range(0, width, lanes)]
                self._writer.preload(f.isa.registers // 4)
                self._writer.store_tile(
                    partial(self._get_offsets, self._locators[1:], row), list(zip(*columns, strict=True))
                )
