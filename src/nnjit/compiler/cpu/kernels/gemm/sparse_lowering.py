"""Lowers a float matrix product whose input comes from a ReLU. A sample of the input selects the kernel at run time."""

import math
from collections.abc import Sequence

from nnjit.compiler.cpu.kernels.gemm.lowering import WeightArguments
from nnjit.compiler.cpu.kernels.gemm.packed_lowering import PackedGemmLowering
from nnjit.compiler.cpu.kernels.gemm.sparse_kernel import (
    BLOCK_BYTES,
    BLOCK_DEPTH,
    LANES,
    MASK_BYTES,
    CountNonzerosKernel,
    PackBlocksKernel,
    SparseGemmKernel,
    StoreSumsKernel,
    count_step_bytes,
)
from nnjit.compiler.cpu.kernels.indirection import PixelRange
from nnjit.compiler.cpu.lowering import LoweringContext
from nnjit.compiler.cpu.memref import MemRef, allocate_temporary
from nnjit.compiler.cpu.plan_ir import If, PlanBuilder
from nnjit.compiler.weight_format import measure_magnitudes
from nnjit.ir import FLOAT32, INT64, UINT8, Dim, Elementwise, Expr, Primitive, TensorType, Value
from nnjit.ir.symbolic import estimate_dim, max_dim, min_dim
from nnjit.prims.contractions import Convolution
from nnjit.prims.lowered import Fused, count_moved_operands
from nnjit.prims.reductions import WindowReduce
from nnjit.support.memory import ALIGNMENT, divide_rounding_up

_MIN_TILE_VECTORS = 8  # fewer sums do not hide the latency of the multiply-add
_MAX_TILE_VECTORS = 12  # a block of weights stays in the first-level cache
_MIN_ROWS = 16
_MIN_MULTIPLY_ADDS = 1 << 21  # fewer do not amortise the compile time
_MIN_BREAK_EVEN_DENSITY = 0.5
_SAMPLED_ROWS = 5
_MIN_CHUNK_ROWS, _MAX_CHUNK_ROWS = 64, 256
_CHUNK_BYTES = 192 << 10  # of the input, which stays in the second-level cache


class SparseGemmLowering(PackedGemmLowering):
    """Selects the sparse or the dense kernel at run time. Both read the same packed weights, and round alike."""

    def __init__(self, value: Value, anchor: Primitive, context: LoweringContext) -> None:
        super().__init__(value, anchor, context)
        vector_count = self.layout.vector_count
        max_panels = min(self.panel_count, _MAX_TILE_VECTORS // vector_count)
        counts = range(divide_rounding_up(_MIN_TILE_VECTORS, vector_count), max_panels + 1)
        self._tile_panels = max(counts, key=self._estimate_break_even, default=0)
        self._may_skip_zeros = (
            bool(counts)
            and self._estimate_break_even(self._tile_panels) >= _MIN_BREAK_EVEN_DENSITY
            and self.layout.microkernel.k_split == 1
            and math.isfinite(measure_magnitudes(value.operands[1], context.weights)[0])  # 0 * inf is NaN
        )

    def _estimate_break_even(self, tile_panels: int) -> float:
        """Return the share of nonzero inputs at which both kernels take the same time."""
        tile_count = divide_rounding_up(self.panel_count, tile_panels)
        tile_vectors, block_count = tile_panels * self.layout.vector_count, divide_rounding_up(self.depth, BLOCK_DEPTH)
        dense_cycles = 0.54 * self.depth * self.panel_count * self.layout.vector_count
        # Each block is packed once. In each tile, its sums are reloaded and its last branch is mispredicted.
        fixed_cycles = block_count * (25 + tile_count * (tile_vectors + 25))
        return float((dense_cycles - fixed_cycles) / (0.6 * self.depth * tile_count * (tile_vectors + 1)))

    def emit_product(
        self,
        plan: PlanBuilder,
        pixels: PixelRange,
        x: MemRef,
        extras: Sequence[MemRef],
        panels: tuple[Dim, Dim],
        weights: WeightArguments,
    ) -> None:
        if not self._may_skip_zeros:
            return super().emit_product(plan, pixels, x, extras, panels, weights)
        nonzero_count, step = allocate_temporary(TensorType(INT64, ())), max_dim(pixels.pixel_count // _SAMPLED_ROWS, 1)
        sample = min_dim(pixels.pixel_count, step * _SAMPLED_ROWS), step, self.depth * FLOAT32.itemsize
        plan.call(
            CountNonzerosKernel(pixels.is_indirect[0]), [nonzero_count, pixels.tensors[0], *sample, pixels.locators[0]]
        )
        # A thread's share of the panels may fill its tiles less well than all of them do.
        own_panels, all_tiles = panels[1] - panels[0], divide_rounding_up(self.panel_count, self._tile_panels)
        max_count = int(self._estimate_break_even(self._tile_panels) * self.depth) * all_tiles * own_panels
        max_count *= min_dim(pixels.pixel_count, _SAMPLED_ROWS)
        scale = self.panel_count * divide_rounding_up(own_panels, self._tile_panels)
        plan.append(node := If(max_count - plan.load(nonzero_count) * scale))
        with plan.enter(node.if_true):
            self._emit_sparse_product(plan, pixels, extras, panels, weights)
        with plan.enter(node.if_false):
            return super().emit_product(plan, pixels, x, extras, panels, weights)

    def _emit_sparse_product(
        self,
        plan: PlanBuilder,
        pixels: PixelRange,
        extras: Sequence[MemRef],
        panels: tuple[Dim, Dim],
        weights: WeightArguments,
    ) -> None:
        assert self.weight_format is not None
        weight_type, pixel_count, bias = self.weight_format.dtype, pixels.pixel_count, self.epilogue.bias
        max_rows = min(max(_CHUNK_BYTES // (self.depth * FLOAT32.itemsize), _MIN_CHUNK_ROWS), _MAX_CHUNK_ROWS)
        chunk_count = max_dim(divide_rounding_up(pixel_count, max_rows), 1)
        chunk_rows = plan.assign(max_dim(divide_rounding_up(pixel_count, chunk_count), 1), 1, max_rows)
        prefetch_bytes = min_dim(weights.stride // self.depth * BLOCK_DEPTH // chunk_rows, ALIGNMENT)
        block_count = divide_rounding_up(self.depth, BLOCK_DEPTH)
        tile_bytes = self._tile_panels * count_step_bytes(self.layout)
        packed, masks, sums = (
            allocate_temporary(TensorType(UINT8, (max_rows, row_bytes)))
            for row_bytes in (block_count * BLOCK_BYTES, block_count * MASK_BYTES, tile_bytes)
        )
        tensors = [packed, masks, weights.address]
        tensors += [allocate_temporary(TensorType(UINT8, (BLOCK_DEPTH, tile_bytes)))] * (weight_type != FLOAT32)
        tensors += [sums] if bias is None else [sums, extras[bias]]
        bias_kind = None if bias is None else self.epilogue.operands[bias]
        with plan.loop(pixel_count, step=chunk_rows) as first_row:
            row_count = plan.assign(min_dim(chunk_rows, pixel_count - first_row), 1, max_rows)
            plan.call(
                PackBlocksKernel(pixels.is_indirect[0]),
                [packed, masks, pixels.tensors[0], first_row, row_count, self.depth, pixels.locators[0]],
            )
            with plan.loop(panels[1], panels[0], self._tile_panels) as first_panel:
                stop_panel = plan.assign(min_dim(first_panel + self._tile_panels, panels[1]))
                sizes = row_count, self.channel_count, first_panel, stop_panel
                plan.call(
                    SparseGemmKernel(self.layout, self._tile_panels, bias_kind, weight_type),
                    [*sizes, self.depth, weights.stride, prefetch_bytes, *tensors],
                )
                epilogue_arguments = self.list_epilogue_arguments(pixels.tensors[1:], extras)
                plan.call(
                    StoreSumsKernel(self.layout, self.epilogue, pixels.is_indirect[1:]),
                    [*sizes, first_row, tile_bytes, sums, *pixels.locators[1:], *epilogue_arguments],
                )


def has_sparse_input(value: Value, anchor: Convolution, context: LoweringContext) -> bool:
    """Return whether `SparseGemmLowering` applies. Its cost model is that of AVX2."""
    x, row_count = value.operands[0], estimate_dim(math.prod(value.shape[:3]))
    if (anchor.dtype, anchor.groups, anchor.window.size, context.isa.lanes(FLOAT32)) != (FLOAT32, 1, (1, 1), LANES):
        return False
    is_large = row_count >= _MIN_ROWS and row_count * value.operands[1].size >= _MIN_MULTIPLY_ADDS
    return is_large and not x.shape[3] % LANES and _is_rectified(x)


def _is_rectified(value: Value) -> bool:
    """Return whether a ReLU produced `value`, or one of the tensors that it is assembled from."""
    pending, visited = [value], {value}
    while pending:
        source = pending.pop()
        match source.primitive:
            case Fused(epilogue=expr) | Elementwise(expr=expr) if _ends_in_relu(expr):
                return True
            case Fused(anchor=WindowReduce(combine="max"), epilogue=expr) if expr.op == "argument":
                operand_count = 1
            case _:
                operand_count = count_moved_operands(source)
        operands = set(source.operands[:operand_count]) - visited
        pending += operands
        visited |= operands
    return False


def _ends_in_relu(expr: Expr) -> bool:
    if expr.op == "min":
        return any(map(_ends_in_relu, expr.operands))
    return expr.op == "max" and any(x.op == "literal" and x.number == 0 for x in expr.operands)
