"""Copies a matrix into its transpose, by tiles that are transposed in registers."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

from nnjit.compiler.cpu.kernels.loop_nest import emit_loop_nest, emit_overlapping_steps
from nnjit.compiler.cpu.plan_ir import Kernel
from nnjit.compiler.llvm.builder import FunctionBuilder, Pointer, Vector, concatenate_vectors
from nnjit.ir import DType

PIECE_BYTES = 16  # shuffles within this many are the cheapest on every processor


@dataclass(frozen=True)
class TransposeKernel(Kernel):
    """Arguments: the result, the source, the source's rows and columns, each one's row stride, and the outer axes."""

    dtype: DType
    tiles: tuple[tuple[int, int], ...]  # rows and columns, powers of two; a matrix takes the first that it can fill
    depth: int

    def emit(self, f: FunctionBuilder) -> None:
        starts = [f.read_pointer(), f.read_pointer()]
        rows, columns, result_stride, source_stride = (f.read_integer() for _ in range(4))
        size = self.dtype.itemsize
        with emit_loop_nest(f, self.depth, starts) as (result, source):
            exit_label = f.create_label()
            for tile in self.tiles:
                with nullcontext() if tile == self.tiles[-1] else f.if_then((rows >= tile[0]) & (columns >= tile[1])):
                    with (
                        emit_overlapping_steps(rows, tile[0]) as row,
                        emit_overlapping_steps(columns, tile[1]) as column,
                    ):
                        corner = source + row * source_stride + column * size
                        target = result + column * result_stride + row * size
                        for n, vector in enumerate(
                            load_columns(list_rows(corner, source_stride, tile[0]), self.dtype, tile[1])
                        ):
                            (target + result_stride * n).store(vector)
                    f.jump(exit_label)
            f.begin_block(exit_label)


def list_rows(corner: Pointer, stride: Vector, row_count: int) -> list[Pointer]:
    return [corner + stride * row for row in range(row_count)]


def load_columns(rows: Sequence[Pointer], dtype: DType, columns: int) -> list[Vector]:
    """The tile is square blocks, one above the other. A vector holds a row of each, and all are transposed at once."""
    pieces = [row.load(dtype, columns) for row in rows]
    return _transpose_blocks([concatenate_vectors(pieces[row::columns]) for row in range(columns)])


def store_columns(rows: Sequence[Pointer], columns: list[Vector]) -> None:
    """The rows are stored last to first, so the first of several with the same address wins."""
    vectors, width = _transpose_blocks(columns), len(columns)
    for index, row in reversed(list(enumerate(rows))):
        row.store(vectors[index % width].part(index - index % width, width))


def _transpose_blocks(vectors: list[Vector]) -> list[Vector]:
    rows, columns = vectors[0].lanes, len(vectors)
    half = columns // 2
    low = [lane - lane % columns + lane % columns // 2 + rows * (lane % 2) for lane in range(rows)]
    high = [index + half for index in low]
    for _ in range(half.bit_length()):
        vectors = [vectors[n].shuffle(indices, vectors[n + half]) for n in range(half) for indices in (low, high)]
    return vectors
