"""Lowers a large int16 matrix product to Strassen's algorithm."""

import functools
import math
from collections.abc import Sequence

from nnjit.compiler import strassen_sizes
from nnjit.compiler.cpu.kernels.gemm.lowering import WeightArguments
from nnjit.compiler.cpu.kernels.gemm.packed_lowering import PackedGemmLowering
from nnjit.compiler.cpu.kernels.gemm.strassen_kernel import PRODUCT_COUNT, PackInputSumsKernel, StrassenKernel
from nnjit.compiler.cpu.kernels.indirection import PixelRange
from nnjit.compiler.cpu.lowering import LoweringContext
from nnjit.compiler.cpu.memref import MemRef, allocate_temporary
from nnjit.compiler.cpu.plan_ir import PlanBuilder
from nnjit.compiler.weight_format import measure_magnitudes
from nnjit.ir import INT16, INT32, INT64, UINT8, Dim, TensorType, Value
from nnjit.ir.symbolic import estimate_dim, is_static, max_dim, min_dim
from nnjit.prims.contractions import Convolution
from nnjit.prims.int16_rows import MAX_ADDEND
from nnjit.support.memory import divide_rounding_up, round_up

_MIN_CHUNK_ROWS, _CHUNK_BYTES = 128, 400 << 10  # of the sums of inputs
_CYCLES_PER_SUMMED_ELEMENT = 0.25  # to form the sums of inputs, or those of weights


class StrassenLowering(PackedGemmLowering):
    """The plain kernel takes few rows, and rows whose sums exceed int16. Both give the same results."""

    def __init__(self, value: Value, anchor: Convolution, context: LoweringContext) -> None:
        super().__init__(value, anchor, context)
        assert self.weight_format is not None
        microkernel, weight_bits = self.layout.microkernel, self.weight_format.bits
        self._may_overflow = anchor.max_input is None
        self._is_applicable = (
            microkernel.k_split == 1
            and not self.depth % (2 * microkernel.kr)
            and not self.panel_count % 2
            and weight_bits >= 8
            and (weight_bits == 8 or measure_magnitudes(value.operands[1], context.weights)[0] <= MAX_ADDEND)
        )
        if self._is_applicable:
            self.channel_partition_count = min(self.channel_partition_count, self.panel_count // 2)
            self.weight_cycles = value.operands[1].size * _CYCLES_PER_SUMMED_ELEMENT
            self.input_cycles = estimate_dim(value.operands[0].size) * _CYCLES_PER_SUMMED_ELEMENT

    def emit_product(
        self,
        plan: PlanBuilder,
        pixels: PixelRange,
        x: MemRef,
        extras: Sequence[MemRef],
        panels: tuple[Dim, Dim],
        weights: WeightArguments,
    ) -> None:
        emit_plain = functools.partial(super().emit_product, plan, x=x, extras=extras, panels=panels, weights=weights)

        def emit_chunks() -> None:
            chunk_rows = self._select_chunk_rows(plan, pixels.pixel_count)
            with plan.loop(pixels.pixel_count, step=chunk_rows) as first_row:
                row_count = plan.assign(min_dim(chunk_rows, pixels.pixel_count - first_row), 1, self._max_chunk_rows)
                chunk = pixels.slice(first_row, row_count)
                input_sums, status = self._pack_input_sums(plan, chunk)
                with plan.if_non_negative(status):
                    self._emit_blocks(plan, chunk, input_sums, extras, panels, weights)
                if self._may_overflow:
                    with plan.if_non_negative(-1 - status):
                        emit_plain(chunk)

        variants = [(strassen_sizes.MIN_ROWS, emit_chunks)] * self._is_applicable + [
            (1, functools.partial(emit_plain, pixels))
        ]
        plan.emit_by_size(pixels.pixel_count, variants)

    @functools.cached_property
    def _tile_rows(self) -> int:
        max_rows = self.layout.microkernel.get_max_rows(self.layout.vector_count)
        heights = [max_rows, max_rows - 1] if is_static(self.row_count) else [max_rows]
        return min(heights, key=lambda rows: round_up(estimate_dim(self.row_count), 2 * rows) * (1 + 0.3 / rows))

    @property
    def _max_chunk_rows(self) -> int:
        row_bytes = PRODUCT_COUNT * self.depth * INT16.itemsize // 4
        return round_up(max(_CHUNK_BYTES // row_bytes, _MIN_CHUNK_ROWS), 2 * self._tile_rows)

    def _select_chunk_rows(self, plan: PlanBuilder, row_count: Dim) -> Dim:
        chunk_count = max_dim(divide_rounding_up(row_count, self._max_chunk_rows), 1)
        chunk_rows = round_up(max_dim(divide_rounding_up(row_count, chunk_count), 1), 2 * self._tile_rows)
        return plan.assign(chunk_rows, 1, self._max_chunk_rows)

    def _pack_input_sums(self, plan: PlanBuilder, chunk: PixelRange) -> tuple[MemRef, Dim]:
        """Return the sums, and a status that is negative if one has overflowed."""
        sums = allocate_temporary(TensorType(INT16, (self._max_chunk_rows // 2, PRODUCT_COUNT, self.depth // 2)))
        statuses = [allocate_temporary(TensorType(INT64, ()))] * self._may_overflow
        sizes = chunk.pixel_count, self._tile_rows, self.depth // 2 * INT16.itemsize
        kernel = PackInputSumsKernel(chunk.is_indirect[0], self._may_overflow)
        plan.call(kernel, [sums, chunk.tensors[0], *sizes, chunk.locators[0], *statuses])
        return sums, plan.load(statuses[0]) if statuses else 0

    def _emit_blocks(
        self,
        plan: PlanBuilder,
        chunk: PixelRange,
        input_sums: MemRef,
        extras: Sequence[MemRef],
        panels: tuple[Dim, Dim],
        weights: WeightArguments,
    ) -> None:
        assert self.weight_format is not None
        kernel = StrassenKernel(
            self.layout, self._tile_rows, self.depth, self.weight_format, self.epilogue, chunk.is_indirect[1:]
        )
        weight_sums = allocate_temporary(TensorType(UINT8, (kernel.count_scratch_bytes(),)))
        product_count = PRODUCT_COUNT * divide_rounding_up(chunk.pixel_count, 2 * self._tile_rows)
        sizes = chunk.pixel_count, self.channel_count, *panels, divide_rounding_up(2 * weights.stride, product_count)
        epilogue_arguments = self.list_epilogue_arguments(chunk.tensors[1:], extras)
        plan.call(kernel, [*sizes, input_sums, weights.address, weight_sums, *chunk.locators[1:], *epilogue_arguments])


def is_large_int16_product(value: Value, anchor: Convolution, context: LoweringContext) -> bool:
    x, row_count = value.operands[0], math.prod(value.shape[:3])
    is_matmul = (x.dtype, anchor.dtype, anchor.groups, anchor.window.size) == (INT16, INT32, 1, (1, 1))
    return is_matmul and strassen_sizes.has_strassen_size(context.isa, row_count, x.shape[3], value.shape[3])
