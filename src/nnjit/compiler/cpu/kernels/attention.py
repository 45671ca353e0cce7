"""Fused attention with an online softmax.

Each lane holds one query. Keys and values are then only broadcast, so they need no packing and may have any layout, and
the softmax needs no horizontal operation. Keys are processed in chunks whose scores stay in the first-level cache.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from nnjit.compiler.cpu.kernels.attention_neon import LANES, multiply_adjacent_rows, multiply_contiguous_steps
from nnjit.compiler.cpu.kernels.gemm.microkernel import create_variables, modify_accumulators, read_variables
from nnjit.compiler.cpu.kernels.gemm.neon import LaneMicrokernel
from nnjit.compiler.cpu.kernels.transpose import load_columns, store_columns
from nnjit.compiler.cpu.lowering import LoweringContext, OpLowering, register_lowering
from nnjit.compiler.cpu.memref import MemRef, allocate_temporary, slice_unless_broadcast
from nnjit.compiler.cpu.plan_ir import Kernel, PlanBuilder
from nnjit.compiler.llvm.builder import FunctionBuilder, Pointer, Variable, Vector, divide_unsigned
from nnjit.compiler.llvm.isa import Isa
from nnjit.compiler.llvm.isa.arm import Neon
from nnjit.compiler.llvm.isa.transcendental import exp_of_non_positive
from nnjit.ir import BOOL, FLOAT32, INT32, INT64, UINT8, Dim, DType, Expr, TensorType, Value, argument
from nnjit.ir.symbolic import estimate_dim, is_static
from nnjit.prims import maximum, minimum, select
from nnjit.prims.attention import CHUNK_KEYS, Attention
from nnjit.support.memory import ALIGNMENT, divide_rounding_up, round_up

_MAX_TILE_ROWS = 8  # each needs a general-purpose register
_TRANSPOSED_COLUMNS = 4
_PREFETCH_DISTANCE = 16  # keys


class ScoreOperand(NamedTuple):
    dtype: DType
    varies_by_query: bool
    varies_by_key: bool


class Tile(NamedTuple):
    """The accumulators: `row_count` keys or features, by `vector_count` vectors of queries."""

    row_count: int
    vector_count: int


@dataclass(frozen=True)
class AttentionKernel(Kernel):
    """Computes one head. `AttentionEmitter` reads the arguments."""

    depths: tuple[int, int]  # of the keys and of the values
    has_contiguous_rows: tuple[bool, bool]  # the keys and the values
    tile: Tile
    score: Expr
    operands: tuple[ScoreOperand, ...]
    has_contiguous_value_columns: bool = False

    def list_scratch_rows(self) -> list[int]:
        """Return the rows of the transposed queries, of the sums, of the scores and of each operand."""
        operand_rows = [CHUNK_KEYS if operand.varies_by_query else 0 for operand in self.operands]
        return [self.depths[0], round_up(self.depths[1], self.tile.row_count), CHUNK_KEYS, *operand_rows]

    def get_row_bytes(self, isa: Isa) -> int:
        return self.tile.vector_count * isa.vector_bytes

    def emit(self, f: FunctionBuilder) -> None:
        AttentionEmitter(f, self).emit()


class _Matrix(NamedTuple):
    address: Pointer
    row_stride: Vector
    column_stride: Vector


class AttentionEmitter:
    _unroll = 2  # steps of a product
    _exp_tolerance = 0.0  # that of float32
    _prefetches_once = False  # for the first block of queries alone

    def __init__(self, f: FunctionBuilder, kernel: AttentionKernel) -> None:
        self._f, self._kernel, self._lanes = f, kernel, f.isa.lanes(FLOAT32)
        self._query_count, scratch = f.read_integer(), f.read_pointer()
        matrices = [
            _Matrix(f.read_pointer(), f.read_integer(), f.read_integer()) for _ in range(5 + len(kernel.operands))
        ]
        self._result, self._queries, self._keys, self._values, self._ranges, *self._operands = matrices
        self._row_bytes, self._vectors = kernel.get_row_bytes(f.isa), range(kernel.tile.vector_count)
        panels = []
        for row_count in kernel.list_scratch_rows():
            panels.append(scratch)
            scratch += row_count * self._row_bytes
        self._query_panel, self._sum_panel, self._score_panel, *self._operand_panels = panels
        self._first_query: Vector
        self._is_neon = isinstance(f.isa, Neon)

    def emit(self) -> None:
        f, (key_depth, value_depth) = self._f, self._kernel.depths
        with f.loop(self._query_count, step=len(self._vectors) * self._lanes, nonempty=True) as self._first_query:
            start, stop = self._find_key_range()
            self._transpose_into(self._query_panel, self._queries, FLOAT32, key_depth)
            with f.loop(self._kernel.list_scratch_rows()[1], nonempty=True) as feature:
                self._store_row(self._sum_panel, feature, self._fill(0))
            maxima, totals = (list(map(Variable, self._fill(initial))) for initial in (-math.inf, 0))
            # Chunks are aligned, so that a query's result does not depend on the other queries of its block.
            aligned_start = divide_unsigned(start, CHUNK_KEYS) * CHUNK_KEYS
            with f.loop(stop, aligned_start, CHUNK_KEYS) as chunk:
                first_key = maximum(chunk, start)
                key_count = minimum(chunk + CHUNK_KEYS, stop) - first_key
                with self._guard_prefetch(self._prefetches_once):
                    self._prefetch_columns(first_key, key_count)
                old_maxima = [variable.value for variable in maxima]
                self._compute_scores(first_key, key_count, maxima)
                new_maxima = [variable.value for variable in maxima]
                corrections = self._compute_weights(key_count, old_maxima, new_maxima, totals)
                self._accumulate_values(first_key, key_count, corrections)
            factors = [select(stop > start, 1 / total.value, 0) for total in totals]
            self._store_results(factors, value_depth)

    def _find_key_range(self) -> tuple[Vector, Vector]:
        f, ranges = self._f, self._ranges
        start, stop = Variable(f.constant(2**31)), Variable(f.constant(0))
        last = minimum(self._first_query + len(self._vectors) * self._lanes, self._query_count)
        with f.loop(last, self._first_query, nonempty=True) as query:
            pair = ranges.address + query * ranges.row_stride
            start.value = minimum(start.value, pair.load(INT32).cast(INT64))
            stop.value = maximum(stop.value, (pair + ranges.column_stride).load(INT32).cast(INT64))
        return start.value, stop.value

    def _compute_scores(self, first_key: Vector, key_count: Vector, maxima: Sequence[Variable]) -> None:
        f, kernel, keys, row_count = self._f, self._kernel, self._keys, self._kernel.tile.row_count
        sources = [
            matrix._replace(address=matrix.address + first_key * matrix.column_stride) for matrix in self._operands
        ]
        for operand, source, panel in zip(kernel.operands, sources, self._operand_panels, strict=True):
            if operand.varies_by_query:
                self._transpose_into(panel, source, operand.dtype, key_count if operand.varies_by_key else 1)
        with self._f.loop(key_count, step=row_count, nonempty=True) as top:
            # For later blocks of queries the rows are cached, and Arm cores prefetch from there by themselves.
            with self._guard_prefetch(self._prefetches_once or self._is_neon):
                self._prefetch_rows(first_key + top)
            indices = [minimum(top + n, key_count - 1) for n in range(row_count)]
            rows = [keys.address + (first_key + index) * keys.row_stride for index in indices]
            stride = FLOAT32.itemsize if self._kernel.has_contiguous_rows[0] else keys.column_stride
            products = self._multiply(
                [self._fill(0)] * row_count, rows, stride, self._query_panel, self._kernel.depths[0]
            )
            for n, (key, vectors) in enumerate(zip(indices, products, strict=True)):
                columns = map(self._load_operand, kernel.operands, sources, self._operand_panels, [key] * len(sources))
                arguments = list(zip(vectors, *columns, strict=True))
                scores = f.isa.emit_interleaved(kernel.score, arguments, f, self._lanes).split()
                self._store_row(self._score_panel + n * self._row_bytes, top, scores)
                for variable, score in zip(maxima, scores, strict=True):  # a NaN reaches the total anyway
                    variable.value = select(variable.value < score, score, variable.value)

    def _guard_prefetch(self, is_first_block_only: bool) -> AbstractContextManager[None]:
        return self._f.if_then(self._first_query.equal(0)) if is_first_block_only else nullcontext()

    def _prefetch_rows(self, key: Vector) -> None:
        """Fetch later keys, and this chunk's values. A row is too short for the processor to detect a stream."""
        kernel, matrices = self._kernel, ((self._keys, _PREFETCH_DISTANCE), (self._values, 0))
        with self._f.loop(kernel.tile.row_count, nonempty=True) as n:
            for (matrix, distance), depth, is_contiguous in zip(
                matrices, kernel.depths, kernel.has_contiguous_rows, strict=True
            ):
                row = matrix.address + (key + n + distance) * matrix.row_stride
                row.prefetch(depth * FLOAT32.itemsize * is_contiguous)

    def _prefetch_columns(self, first_key: Vector, key_count: Vector) -> None:
        """Fetch the chunk of a cache that is stored transposed."""
        kernel = self._kernel
        for matrix, depth, is_contiguous in zip(
            (self._keys, self._values), kernel.depths, kernel.has_contiguous_rows, strict=True
        ):
            if not is_contiguous:
                with self._f.loop(depth, nonempty=True) as feature:
                    column = matrix.address + (first_key * matrix.row_stride + feature * matrix.column_stride)
                    with self._f.loop(
                        key_count * FLOAT32.itemsize + (ALIGNMENT - 1), step=ALIGNMENT, nonempty=True
                    ) as offset:
                        (column + offset).prefetch()

    def _compute_weights(
        self, key_count: Vector, old_maxima: Sequence[Vector], maxima: Sequence[Vector], totals: Sequence[Variable]
    ) -> list[Vector]:
        """Convert the scores to weights. Return the factors that rescale earlier sums to the new maxima."""
        f, shifts = self._f, [select(x.equal(-math.inf), 0, x) for x in maxima]
        corrections = self._exponentiate(old_maxima, shifts)
        for total, correction in zip(totals, corrections, strict=True):
            total.value *= correction
        with f.loop(key_count & 1):
            self._store_row(self._score_panel, key_count, self._fill(-math.inf))  # completes the last pair
        with f.loop(key_count, step=2, nonempty=True) as key:  # two at a time hide the polynomial's latency
            scores = [x for n in range(2) for x in self._load_row(self._score_panel, key + n)]
            weights = self._exponentiate(scores, shifts * 2, self._exp_tolerance)
            for n, row in enumerate(itertools.batched(weights, len(shifts), strict=True)):
                self._store_row(self._score_panel, key + n, row)
                self._add_weights(totals, row)
        return list(corrections)

    def _add_weights(self, totals: Sequence[Variable], weights: Sequence[Vector]) -> None:
        for total, weight in zip(totals, weights, strict=True):
            total.value += weight

    def _load_operand(self, operand: ScoreOperand, source: _Matrix, panel: Pointer, key: Vector) -> list[Vector]:
        if operand.varies_by_query:
            return self._load_row(panel, key if operand.varies_by_key else 0, operand.dtype)
        return [(source.address + key * source.column_stride).load(operand.dtype).splat(self._lanes)] * len(
            self._vectors
        )

    def _exponentiate(
        self, scores: Sequence[Vector], shifts: Sequence[Vector], tolerance: float = 0
    ) -> Sequence[Vector]:
        arguments = [[score - shift] for score, shift in zip(scores, shifts, strict=True)]
        weights: Sequence[Vector] = self._f.isa.emit_interleaved(
            _get_exp(tolerance), arguments, self._f, self._lanes
        ).split()
        return weights

    def _accumulate_values(self, first_key: Vector, key_count: Vector, corrections: Sequence[Vector]) -> None:
        values, depth, row_count = self._values, self._kernel.depths[1], self._kernel.tile.row_count
        corner = values.address + first_key * values.row_stride
        stride = FLOAT32.itemsize if self._kernel.has_contiguous_rows[1] else values.column_stride
        with self._f.loop(depth, step=row_count, nonempty=True) as top:
            features = [minimum(top + n, depth - 1) if depth % row_count else top + n for n in range(row_count)]
            panels = [self._sum_panel + n * self._row_bytes for n in range(row_count)]
            initial = [
                [x * factor for x, factor in zip(self._load_row(panel, top), corrections, strict=True)]
                for panel in panels
            ]
            rows = [corner + feature * stride for feature in features]
            key_stride = FLOAT32.itemsize if self._kernel.has_contiguous_value_columns else values.row_stride
            if self._is_neon and self._kernel.has_contiguous_rows[1] and not depth % row_count:
                totals = create_variables(initial)
                multiply_adjacent_rows(totals, rows[0], key_stride, self._score_panel, key_count)
                sums = read_variables(totals)
            else:
                sums = self._multiply(initial, rows, key_stride, self._score_panel, key_count)
            for panel, vectors in zip(panels, sums, strict=True):
                self._store_row(panel, top, vectors)

    def _multiply(
        self,
        initial: Sequence[Sequence[Vector]],
        rows: Sequence[Pointer],
        stride: Vector | int,
        panel: Pointer,
        step_count: Vector | int,
    ) -> list[list[Vector]]:
        """Add the product of some rows, whose elements are `stride` apart, and `step_count` rows of a panel."""
        totals, offset = create_variables(initial), Variable(self._f.constant(0))
        if self._is_neon and isinstance(stride, int):
            multiply_contiguous_steps(totals, rows, panel, step_count)
            return read_variables(totals)
        cursor, rows = Variable(panel), [row.apply_register_barrier() for row in rows]
        for count, start, stop in _list_loop_parts(step_count, self._unroll):
            with self._f.loop(stop, start, count):
                with modify_accumulators(totals) as sums:
                    for step in range(count):
                        sources = [row + offset.value + stride * step for row in rows]
                        self._add_step(sums, sources, self._load_row(cursor.value, step))
                offset.value += stride * count
                cursor.value += count * self._row_bytes
        return read_variables(totals)

    def _add_step(self, sums: list[list[Vector]], sources: Sequence[Pointer], factors: Sequence[Vector]) -> None:
        for index, source in enumerate(sources):
            sums[index] = self._multiply_add(sums[index], source.load(FLOAT32).splat(self._lanes), factors)
        self._f.emit_barrier()

    def _multiply_add(self, totals: Sequence[Vector], x: Vector, factors: Sequence[Vector]) -> list[Vector]:
        return [x.operate("fma", x, factor, total) for total, factor in zip(totals, factors, strict=True)]

    def _store_results(self, factors: Sequence[Vector], depth: int) -> None:
        self._store_row(self._score_panel, 0, factors)
        for position, rows, columns, column in self._iterate_transposed_tiles(self._result, FLOAT32, depth):
            factor = (self._score_panel + position).load(FLOAT32, self._lanes)
            addresses = (self._sum_panel + position + (column + n) * self._row_bytes for n in range(columns))
            store_columns(rows, [address.load(FLOAT32, self._lanes) * factor for address in addresses])

    def _transpose_into(self, panel: Pointer, source: _Matrix, dtype: DType, column_count: Vector | int) -> None:
        for position, rows, columns, column in self._iterate_transposed_tiles(source, dtype, column_count):
            for n, vector in enumerate(load_columns(rows, UINT8 if dtype == BOOL else dtype, columns)):
                (panel + position + (column + n) * self._row_bytes).store(vector)

    def _iterate_transposed_tiles(
        self, matrix: _Matrix, dtype: DType, column_count: Vector | int
    ) -> Iterator[tuple[Vector, list[Pointer], int, Vector]]:
        """Yield in loops over the block's rows of `matrix`, of which the last query stands for any beyond it.

        Each item has a vector's offset in a panel's row, the tile's rows, its width, and its first column.
        """
        f = self._f
        with self._loop_over_vectors() as vector:
            first = self._first_query + vector * self._lanes
            rows = [
                matrix.address + minimum(first + n, self._query_count - 1) * matrix.row_stride
                for n in range(self._lanes)
            ]
            for width, start, stop in _list_loop_parts(column_count, _TRANSPOSED_COLUMNS):
                with f.loop(stop, start, width) as column:
                    offset = column * dtype.itemsize
                    yield vector * f.isa.vector_bytes, [row + offset for row in rows], width, column

    @contextmanager
    def _loop_over_vectors(self) -> Iterator[Vector]:
        """Iterate in reverse, so that the last query's results are stored after those of the padding lanes."""
        with self._f.loop(len(self._vectors), nonempty=True) as position:
            yield len(self._vectors) - 1 - position

    def _fill(self, number: float) -> list[Vector]:
        return [self._f.constant(number, FLOAT32, self._lanes)] * len(self._vectors)

    def _load_row(self, panel: Pointer, index: Vector | int, dtype: DType = FLOAT32) -> list[Vector]:
        row = panel + index * self._row_bytes
        return [(row + n * self._f.isa.vector_bytes).load(dtype, self._lanes) for n in self._vectors]

    def _store_row(self, panel: Pointer, index: Vector | int, vectors: Sequence[Vector]) -> None:
        row = panel + index * self._row_bytes
        for n, vector in enumerate(vectors):
            (row + n * self._f.isa.vector_bytes).store(vector)


def _list_loop_parts(count: Vector | int, unroll: int) -> list[tuple[int, Vector | int, Vector | int]]:
    """Return the step, the start and the stop of an unrolled loop, and of one for the rest, if they may run."""
    parts = (unroll, 0, aligned_count := count & -unroll), (1, aligned_count, count)
    return [(step, start, stop) for step, start, stop in parts if isinstance(count, Vector) or start < stop]


@cache
def _get_exp(tolerance: float) -> Expr:
    return exp_of_non_positive(argument(0, FLOAT32), tolerance)


def _select_tile(isa: Isa, query_count: Dim, value_depth: int, register_count: int) -> Tile:
    lanes = isa.lanes(FLOAT32)

    def estimate_cycles(tile: Tile) -> float:
        rows, vectors = tile
        block_count = divide_rounding_up(estimate_dim(query_count), vectors * lanes) + 0.5 * (
            not is_static(query_count)
        )
        step = max(rows * vectors, rows + vectors + 1, 8) + 0.1 * (rows + vectors)
        step += 0.2 * rows * isinstance(isa, Neon)  # a tile is short, so its rows' addresses count
        return block_count * step / rows * (1 + round_up(value_depth, rows) / value_depth)

    heights = [rows for rows in range(1, _MAX_TILE_ROWS + 1) if not CHUNK_KEYS % rows]
    tiles = [
        Tile(rows, vectors) for vectors in range(1, 5) for rows in heights if (rows + 1) * vectors < register_count
    ]
    if isinstance(isa, Neon):
        max_rows = LaneMicrokernel(isa, FLOAT32).get_max_rows
        tiles = [tile for tile in tiles if not tile.row_count % LANES and tile.row_count <= max_rows(tile.vector_count)]
    return min(tiles, key=estimate_cycles)


@register_lowering(Attention)
class AttentionLowering(OpLowering):
    split_axes = (0, 1, 2)
    kernel_class = AttentionKernel

    def __init__(self, value: Value, context: LoweringContext) -> None:
        super().__init__(value, context)
        queries, keys, _, _, *operands = value.operands
        self._depths = queries.shape[3], value.shape[3]
        register_count = context.isa.registers - context.isa.dot_temporaries * (queries.dtype != FLOAT32)
        self._tile = _select_tile(context.isa, value.shape[2], value.shape[3], register_count)
        self._score_operands = tuple(ScoreOperand(x.dtype, x.shape[2] != 1, x.shape[3] != 1) for x in operands)
        self.work_size = self.multiply_adds = math.prod(value.shape[:3]) * keys.shape[2] * sum(self._depths)
        padding = round_up(estimate_dim(value.shape[2]), self.get_slice_alignment(2)) / estimate_dim(value.shape[2])
        self.cycles = estimate_dim(self.work_size) * padding / (2 * context.isa.lanes(FLOAT32))

    def supports_input_layout(self, operand_index: int, operand: MemRef) -> bool:
        return operand.index_maps is None and (operand_index in (1, 2, 3) or operand.has_contiguous_rows)

    def supports_output_layout(self, result: MemRef) -> bool:
        return result.has_contiguous_rows

    def get_slice_alignment(self, axis: int) -> int:
        return self._tile.vector_count * self.context.isa.lanes(FLOAT32) if axis == 2 else 1

    def slice_operands(self, operands: Sequence[MemRef], axis: int, start: Dim, count: Dim) -> list[MemRef]:
        parts = [slice_unless_broadcast(x, 4, axis, start, count) for x in operands]
        return [parts[0], *operands[1:3], *parts[3:]] if axis == 2 else parts

    def emit(self, plan: PlanBuilder, result: MemRef, operands: Sequence[MemRef]) -> None:
        layouts = operands[1].has_contiguous_rows, operands[2].has_contiguous_rows
        has_columns = operands[2].strides[2] == FLOAT32.itemsize
        kernel = self.kernel_class(
            self._depths, layouts, self._tile, self.primitive.score, self._score_operands, has_columns
        )
        scratch_bytes = sum(kernel.list_scratch_rows()) * kernel.get_row_bytes(self.context.isa)
        with plan.loop(result.shape[0]) as batch, plan.loop(result.shape[1]) as head:
            arguments: list[MemRef | Dim] = [result.shape[2], allocate_temporary(TensorType(UINT8, (scratch_bytes,)))]
            for tensor in (result, *operands):
                matrix = tensor.broadcast(tensor.shape).select(0, batch).select(0, head)
                arguments += [matrix, *matrix.strides]
            plan.call(kernel, arguments)
