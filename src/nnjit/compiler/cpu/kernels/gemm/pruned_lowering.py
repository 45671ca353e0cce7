"""Lowers a float matrix product whose constant weights are mostly zero to `PrunedGemmKernel`."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from nnjit.compiler.cpu import tiling
from nnjit.compiler.cpu.kernels.gemm.pruned_kernel import PIECE_LENGTH, RECORD_BYTES, PrunedGemmKernel
from nnjit.compiler.cpu.kernels.indirection import iterate_pixel_ranges
from nnjit.compiler.cpu.kernels.windowed import WindowedOpLowering
from nnjit.compiler.cpu.lowering import LoweringContext
from nnjit.compiler.cpu.memref import MemRef, allocate_temporary
from nnjit.compiler.cpu.plan_ir import PlanBuilder
from nnjit.compiler.llvm.isa import Isa
from nnjit.compiler.weight_format import estimate_density
from nnjit.ir import FLOAT32, INT32, UINT8, Array, Dim, TensorType, Value
from nnjit.ir.symbolic import estimate_dim, get_min_nonzero
from nnjit.prims.contractions import Convolution
from nnjit.support.memory import divide_rounding_up, round_up

_BLOCK_BYTES = 20 << 10  # of transposed inputs
_MAX_VECTORS = 12
_MAX_WEIGHT_COUNT = 1 << 22  # they are packed in memory, and not in chunks
_MAX_DENSITY = 0.7
_MIN_ROWS = 16
_TYPICAL_TILE_HEIGHT = 4  # of a row group


def select_pruned_tile(value: Value, anchor: Convolution, context: LoweringContext) -> int:
    """Return the kernel's `vector_count`, or 0 if a dense product is faster. The cost model is that of x86."""
    isa, weights = context.isa, value.operands[1]
    if (anchor.dtype, anchor.groups, anchor.window.size) != (FLOAT32, 1, (1, 1)) or isa.vector_bytes < 32:
        return 0
    channel_count, depth, lanes = weights.shape[0], weights.shape[3], isa.lanes(FLOAT32)
    is_image, row_count = value.shape[1] != 1, math.prod(value.shape[:3])
    row_count = estimate_dim(row_count) if is_image else get_min_nonzero(row_count)
    if row_count < _MIN_ROWS or depth % PIECE_LENGTH or weights.size > _MAX_WEIGHT_COUNT:
        return 0
    if is_image and row_count * max(depth, channel_count) * FLOAT32.itemsize > tiling.LARGE_BYTES:
        row_count = min(row_count, _TYPICAL_TILE_HEIGHT * estimate_dim(value.shape[2]))
    nonzero_count = estimate_density(weights, context.weights) * weights.size
    if nonzero_count > _MAX_DENSITY * weights.size:
        return 0

    def estimate_cycles(vector_count: int) -> float:
        block_count = divide_rounding_up(depth, _select_block_depth(isa, depth, vector_count))
        products = nonzero_count * max(0.55 * (vector_count + 1), 4) + block_count * channel_count * (
            1.3 * vector_count + 4
        )
        transposes = vector_count * (depth + channel_count) * lanes / 3.7
        return float(divide_rounding_up(row_count, vector_count * lanes) * (products + transposes))

    best = min(range(1, _MAX_VECTORS + 1), key=estimate_cycles)
    return best if estimate_cycles(best) < 0.5 * row_count * weights.size / lanes else 0


def _select_block_depth(isa: Isa, depth: int, vector_count: int) -> int:
    block_count = divide_rounding_up(depth * vector_count * isa.vector_bytes, _BLOCK_BYTES)
    return round_up(divide_rounding_up(depth, block_count), PIECE_LENGTH)


class PrunedGemmLowering(WindowedOpLowering):
    def __init__(self, value: Value, anchor: Convolution, context: LoweringContext, vector_count: int) -> None:
        super().__init__(value, context, anchor.window, [], extracts_bias=False)
        isa, weights = context.isa, value.operands[1]
        self._channel_count, self._depth, self._vector_count = weights.shape[0], weights.shape[3], vector_count
        self._block_depth = _select_block_depth(isa, self._depth, vector_count)
        self._channel_bytes = vector_count * isa.vector_bytes
        self.name = "convolution" if value.shape[1] != 1 else "product"
        self.work_size = self.multiply_adds = value.size * self._depth
        density = estimate_density(weights, context.weights)
        self.weight_bytes = int(density * weights.size) * RECORD_BYTES
        vectors = estimate_dim(value.size) / isa.lanes(FLOAT32)
        self.cycles = vectors * (0.6 * density * self._depth + 3 + self.epilogue.cost / 3)
        key = "pruned", weights.constant_key, vector_count, isa.vector_bytes, self._block_depth
        packed = context.constants.add_chunks(key, self.weight_bytes, lambda: self._pack_blocks(weights))
        self._packed = MemRef(packed, UINT8, (), ())

    def _pack_blocks(self, weights: Value) -> Iterator[Array]:
        """A block's channels are sorted by their number of entries, so that the loop over those is predictable."""
        matrix = weights.read().reshape(self._channel_count, self._depth)
        for start in range(0, self._depth, self._block_depth):
            block = matrix[:, start : start + self._block_depth]
            channels = np.argsort(counts := np.count_nonzero(block, axis=1), stable=True)
            rows, columns = np.nonzero(block := block[channels])
            headers = np.stack([channels * self._channel_bytes, counts[channels] * RECORD_BYTES], 1)
            entries = np.stack([columns * self._channel_bytes, block[rows, columns].view(INT32)], 1, dtype=INT32)
            yield np.insert(entries, np.searchsorted(rows, range(len(channels))), headers, axis=0)
        yield np.zeros(RECORD_BYTES, UINT8)  # the kernel may load the record after the last

    def emit(self, plan: PlanBuilder, result: MemRef, operands: Sequence[MemRef]) -> None:
        extras, lanes = operands[self.first_epilogue_operand :], self.context.isa.lanes(FLOAT32)
        tensors = [self.get_window_origins(operands[0], result), *self.epilogue.list_pixel_tensors(result, extras)]
        width = min(self._channel_count, lanes if self._channel_count % (2 * lanes) else 2 * lanes)
        with iterate_pixel_ranges(plan, tensors) as pixels:
            has_few_rows = get_min_nonzero(pixels.pixel_count) < lanes
            arguments: list[MemRef | Dim] = [pixels.pixel_count, self._channel_count, self._depth, self._block_depth]
            arguments += [pixels.tensors[0], self._packed]
            arguments += [
                allocate_temporary(TensorType(UINT8, (count, self._channel_bytes)))
                for count in (self._block_depth, self._channel_count)
            ]
            plan.call(
                PrunedGemmKernel(self._vector_count, width, self.epilogue, pixels.is_indirect, has_few_rows),
                [*arguments, *pixels.locators, *self.list_epilogue_arguments(pixels.tensors[1:], extras)],
            )
