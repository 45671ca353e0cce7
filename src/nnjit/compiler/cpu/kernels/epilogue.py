"""The elementwise arithmetic that ends a convolution or a pool, done while the sums are still in registers."""

import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Self

from nnjit.compiler.cpu.kernels.expressions import (
    count_operations,
    get_interleave_count,
    read_table_arguments,
    set_rounding_mode,
    store_runs,
)
from nnjit.compiler.cpu.kernels.widths import round_down_to_power_of_two
from nnjit.compiler.cpu.memref import MemRef
from nnjit.compiler.llvm.builder import FunctionBuilder, Pointer, Vector
from nnjit.compiler.llvm.isa.arm import Neon
from nnjit.ir import DType, Expr, Value, argument
from nnjit.prims import minimum

_MAX_UNROLLED_OPERATIONS = 14

type PixelOffsets = Sequence[Vector | int]
"""The byte offset of a pixel in the result, and in each operand that varies by pixel."""


class Operand(NamedTuple):
    dtype: DType
    varies_by_pixel: bool
    varies_by_channel: bool


@dataclass(frozen=True)
class Epilogue:
    """Argument 0 of the expression is the sum, and the operands are the arguments after it."""

    expr: Expr
    operands: tuple[Operand, ...]
    bias: int | None = None  # the operand that the sums start from, which the expression then does not add

    @property
    def cost(self) -> int:
        return count_operations(self.expr)

    @property
    def is_long(self) -> bool:
        """A long one is emitted in a loop, since a copy for each register would be slow to compile."""
        return self.cost > _MAX_UNROLLED_OPERATIONS

    @property
    def pixel_tensor_count(self) -> int:
        return 1 + sum(operand.varies_by_pixel for operand in self.operands)

    def list_pixel_tensors(self, result: MemRef, operands: Sequence[MemRef]) -> list[MemRef]:
        """Return the tensors of `PixelOffsets`, broadcast to the result's pixels."""
        pairs = zip(operands, self.operands, strict=True)
        return [
            result,
            *(x.broadcast((*result.shape[:3], *(x.shape[-1:] or (1,)))) for x, kind in pairs if kind.varies_by_pixel),
        ]


def create_epilogue(expr: Expr, operands: Sequence[Value], extracts_bias: bool = False) -> Epilogue:
    kinds = tuple(
        Operand(x.dtype, any(size != 1 for size in x.shape[:-1]), (x.shape or (1,))[-1] != 1) for x in operands
    )
    return _extract_bias(expr, kinds) if extracts_bias else Epilogue(expr, kinds)


@lru_cache(maxsize=1024)
def _extract_bias(expr: Expr, operands: tuple[Operand, ...]) -> Epilogue:
    readers = [
        node for node in expr.list_nodes() if any(x.op == "argument" and x.attribute == 0 for x in node.operands)
    ]
    if len(readers) == 1 and readers[0].op == "add":
        other = readers[0].operands[1]
        if other.op == "argument" and other.attribute and not operands[other.attribute - 1].varies_by_pixel:
            remaining_expr = expr.transform(lambda node: argument(0, node.dtype) if node is readers[0] else node)
            return Epilogue(remaining_expr, operands, other.attribute - 1)
    return Epilogue(expr, operands)


class EpilogueWriter:
    """Reads the next arguments of the kernel: the result, each operand, and each table."""

    def __init__(self, f: FunctionBuilder, epilogue: Epilogue, width: int, lanes: int) -> None:
        """A block has `width` channels."""
        self._f, self._epilogue, self._width, self._lanes = f, epilogue, width, lanes
        self.result, *self._operands = [f.read_pointer() for _ in range(1 + len(epilogue.operands))]
        read_table_arguments(f, epilogue.expr)
        self._pointers = [self.result, *self._operands]
        self._preloaded: dict[tuple[int, int], Vector] = {}
        self.vector_count = -(-width // lanes)
        nodes = epilogue.expr.list_nodes()
        self._used_operands = {node.attribute - 1 for node in nodes if node.op == "argument"} - {-1}
        self.pixel_group_size = max(1, get_interleave_count(epilogue.expr) // self.vector_count)

    def set_rounding_mode(self) -> AbstractContextManager[None]:
        """Emit the whole kernel inside this."""
        return set_rounding_mode(self._f, self._epilogue.expr)

    def advance(self, offsets: PixelOffsets) -> Self:
        """Return a writer whose offsets count from that pixel. Every operand must vary by pixel."""
        writer, starts = copy.copy(self), zip([self.result, *self._operands], offsets, strict=True)
        writer._pointers = [(start + offset).apply_register_barrier() for start, offset in starts]
        writer.result, *writer._operands = writer._pointers
        return writer

    def seek(self, channel: Vector) -> None:
        """Move to the block that starts at this channel."""
        kinds = [Operand(self._epilogue.expr.dtype, True, True), *self._epilogue.operands]
        self._pointers = [
            start + channel * kind.dtype.itemsize if kind.varies_by_channel else start
            for start, kind in zip([self.result, *self._operands], kinds, strict=True)
        ]
        self._preloaded = {}

    def preload(self, register_count: int) -> None:
        """Load the operands that are the same for every pixel, as far as they fit, for all that follows."""
        kinds = self._epilogue.operands
        keys = [
            (index, vector)
            for index in sorted(self._used_operands)
            if not kinds[index].varies_by_pixel
            for vector in range(self.vector_count if kinds[index].varies_by_channel else 1)
        ]
        self._preloaded = {(n, v): self._load(n, self._pointers[1 + n], v) for n, v in keys[: max(0, register_count)]}

    def prefetch_pixel(self, offsets: PixelOffsets) -> None:
        """Fetch the block's part of one pixel of the result, and of each operand that varies by pixel."""
        pairs = zip(self._pointers[1:], self._epilogue.operands, strict=True)
        operands = [(pointer, kind.varies_by_channel) for pointer, kind in pairs if kind.varies_by_pixel]
        for (pointer, has_channels), offset in zip([(self._pointers[0], True), *operands], offsets, strict=True):
            if has_channels:
                (pointer + offset).prefetch()

    def load_initial_sums(self, dtype: DType, identity: float = 0) -> list[Vector]:
        bias = self._epilogue.bias
        if bias is None:
            return [self._f.constant(identity, dtype, self._lanes)] * self.vector_count
        return [self._load(bias, self._pointers[1 + bias], vector) for vector in range(self.vector_count)]

    def store_pixels(self, pixels: Sequence[tuple[PixelOffsets, Sequence[Vector]]], group_size: int = 0) -> None:
        """Take each pixel's offsets and sums. The pixels are stored in this order, `group_size` at a time."""
        f, group_size = self._f, group_size or self.pixel_group_size
        for first in range(0, len(pixels), group_size):
            group = pixels[first : first + group_size]
            arguments = [entry for offsets, sums in group for entry in self._list_arguments(offsets, sums)]
            results = f.isa.emit_interleaved(self._epilogue.expr, arguments, f, self._lanes)
            store_runs(results, [self._pointers[0] + offsets[0] for offsets, _ in group], self._width)

    def store_tile(
        self,
        get_offsets: Callable[[Vector | int], PixelOffsets],
        sums: Sequence[Sequence[Vector]],
        is_reversed: bool = False,
        is_rolled: bool = False,
    ) -> None:
        """Store pixel i at `get_offsets(i)`. Pixels with equal offsets need equal sums, unless `is_reversed`.

        `is_rolled` asks for a loop even if the epilogue is short.
        """
        f, group_size, order = self._f, self.pixel_group_size, -1 if is_reversed else 1
        if not (is_rolled or self._epilogue.is_long) or len(sums) <= group_size:
            if isinstance(f.isa, Neon) and self._epilogue.pixel_tensor_count == 1 and not self.vector_count % 2:
                group_size = len(sums)  # NEON then loads a lookup table once, and the offsets in pairs
            for first in range(0, len(sums), group_size)[::order]:
                indices = range(first, min(first + group_size, len(sums)))[::order]
                self.store_pixels([(get_offsets(index), sums[index]) for index in indices], group_size)
            return
        vectors = [vector for pixel_sums in sums for vector in pixel_sums]
        spilled = f.allocate_stack(len(vectors) * self._lanes * vectors[0].dtype.itemsize)
        spilled.store_vectors(vectors)
        self.store_spilled_tile(get_offsets, spilled, len(sums), vectors[0].dtype, is_reversed)

    def store_spilled_tile(
        self,
        get_offsets: Callable[[Vector | int], PixelOffsets],
        spilled: Pointer,
        pixel_count: int,
        dtype: DType,
        is_reversed: bool = False,
    ) -> None:
        """Like `store_tile`, in a loop over [pixels, vectors] of sums in memory."""
        f, group_size, vector_bytes = self._f, min(self.pixel_group_size, pixel_count), self._lanes * dtype.itemsize
        self.preload(f.isa.registers - 4 * self.vector_count * group_size - 4)
        with f.loop(pixel_count, step=group_size, nonempty=True) as position:
            start = minimum(position, pixel_count - group_size) if pixel_count % group_size else position
            pixels = []
            for member in range(group_size):
                pixel = pixel_count - 1 - (start + member) if is_reversed else start + member
                entry = spilled + pixel * (self.vector_count * vector_bytes)
                vectors = [(entry + v * vector_bytes).load(dtype, self._lanes) for v in range(self.vector_count)]
                pixels.append((get_offsets(pixel), vectors))
            self.store_pixels(pixels)
        self._preloaded = {}

    def _list_arguments(self, offsets: PixelOffsets, sums: Sequence[Vector]) -> list[list[Vector]]:
        remaining_offsets = iter(offsets[1:])
        addresses = [
            pointer + next(remaining_offsets) if kind.varies_by_pixel else pointer
            for pointer, kind in zip(self._pointers[1:], self._epilogue.operands, strict=True)
        ]
        return [
            [
                total,
                *(
                    self._load(n, address, vector) if n in self._used_operands else total
                    for n, address in enumerate(addresses)
                ),
            ]
            for vector, total in enumerate(sums)
        ]

    def _load(self, operand_index: int, pointer: Pointer, vector: int) -> Vector:
        dtype, _, varies_by_channel = self._epilogue.operands[operand_index]
        if (preloaded := self._preloaded.get((operand_index, vector if varies_by_channel else 0))) is not None:
            return preloaded
        if not varies_by_channel:
            return pointer.load(dtype).splat(self._lanes)
        isa, lanes = self._f.isa, self._lanes
        if isa.widens_halves and dtype.kind in "iu":  # LLVM merges the equal loads of a register's vectors
            lanes = max(lanes, round_down_to_power_of_two(self._width, isa.lanes(dtype)))
        start = vector * self._lanes // lanes * lanes
        loaded = (pointer + start * dtype.itemsize).load(dtype, lanes, self._width - start)
        return loaded.part(vector * self._lanes - start, self._lanes)
