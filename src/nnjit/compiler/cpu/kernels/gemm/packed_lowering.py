"""Lowers a convolution or a matrix product with constant weights, which are packed once."""

import math
from collections.abc import Sequence

import numpy as np

from nnjit.compiler.cpu.kernels.gemm import packing
from nnjit.compiler.cpu.kernels.gemm.avx2_bytes import Avx2ByteMicrokernel
from nnjit.compiler.cpu.kernels.gemm.kernel import RESIDUAL_RECORD_BYTES, BlockScaling
from nnjit.compiler.cpu.kernels.gemm.lowering import GemmLowering, WeightArguments
from nnjit.compiler.cpu.kernels.gemm.microkernel import Avx2Int4Microkernel
from nnjit.compiler.cpu.kernels.gemm.selection import PanelLayout, select_fastest_layout, select_panel_layout
from nnjit.compiler.cpu.kernels.indirection import count_partitions, select_span
from nnjit.compiler.cpu.lowering import LoweringContext
from nnjit.compiler.cpu.memref import MemRef
from nnjit.compiler.cpu.plan_ir import PlanBuilder
from nnjit.compiler.saturation import select_merged_steps
from nnjit.compiler.weight_format import are_symmetric, find_stored_format, select_activation_type
from nnjit.ir import INT8, INT16, INT64, UINT8, Dim, Primitive, Value
from nnjit.prims.contractions import BlockMatmul
from nnjit.support import limits
from nnjit.support.memory import divide_rounding_up


class PackedGemmLowering(GemmLowering):
    def __init__(self, value: Value, anchor: Primitive, context: LoweringContext) -> None:
        super().__init__(value, anchor, context)
        limits.MATRICES.check(self.group_count, "a grouped convolution")  # each group is packed on its own
        self._weights, self._shape = value.operands[1], packing.PanelShape.from_layout(self.layout)
        microkernel = self.layout.microkernel
        self.has_residuals = packing.may_need_residuals(self._weights, microkernel)
        self._residual_steps: list[int] = []
        self._scales: Sequence[MemRef | Dim] = ()
        if isinstance(anchor, BlockMatmul):
            step_count = anchor.block_size // microkernel.kr
            if step_count > microkernel.max_block_steps:
                step_count = math.gcd(step_count, microkernel.max_block_steps)
            self.block_scaling = BlockScaling(step_count, find_stored_format(value.operands[2]).dtype)
            self._scales = packing.pack_block_scales(
                context, value.operands[2], self.layout, anchor.block_size // (step_count * microkernel.kr)
            )
        elif isinstance(microkernel, Avx2Int4Microkernel):
            self.block_scaling = BlockScaling(math.gcd(self.depth // microkernel.kr, microkernel.max_block_steps), None)
        step_count = (
            self.block_scaling.step_count if self.block_scaling else divide_rounding_up(self.run_length, microkernel.kr)
        )
        self.weight_format = packing.select_weight_format(self._weights, self.layout, step_count)
        self._panel_bytes = packing.count_panel_bytes(self.depth, self.run_length, self._shape, self.weight_format)
        self.weight_bytes = self._panel_bytes * self.panel_count * self.group_count
        self._packed = self._pack_with_residuals() if self.has_residuals else self._pack()
        self.channel_partition_count = self.count_channel_partitions()

    def select_layout(self, value: Value, context: LoweringContext) -> PanelLayout:
        anchor, weights = value.primitive.anchor, value.operands[1]  # type: ignore[attr-defined]
        sizes = self.channel_count, self.run_length, self.depth
        if isinstance(anchor, BlockMatmul):  # the steps that share a byte must be in one block
            max_kr = anchor.block_size // find_stored_format(weights).steps_per_group
            layout = select_panel_layout(context.isa, value.operands[0].dtype, *sizes, False, max_kr)
        elif (value.operands[0].dtype, select_activation_type(context.isa, weights)) == (UINT8, INT16):
            candidate = Avx2ByteMicrokernel(context.isa, UINT8, 1, select_merged_steps(weights, context.weights))
            layout = select_fastest_layout([candidate], self.channel_count, self.depth)
        else:
            layout = select_panel_layout(context.isa, value.operands[0].dtype, *sizes)
        # The residual steps of wider weights also take what is below -127.
        microkernel = layout.microkernel
        if microkernel.has_symmetric_variant and (weights.dtype != INT8 or are_symmetric(weights, context.weights)):
            return layout._replace(microkernel=microkernel.get_symmetric_variant())
        return layout

    def _pack(self) -> WeightArguments:
        assert self.weight_format is not None
        packed = packing.pack_weights(
            self.context, self._weights, self.group_count, self.run_length, self._shape, self.weight_format
        )
        return WeightArguments(MemRef(packed, UINT8, (), ()), self._panel_bytes, None, self._scales)

    def _pack_with_residuals(self) -> WeightArguments:
        """Models with large weights rarely need residual steps, so these panels are packed in memory."""
        chunks = (
            chunk
            for group in packing.list_channel_groups(self._weights, self.group_count)
            for chunk in packing.iterate_panels(self._weights, group, self.run_length, self._shape)
        )
        microkernel = self.layout.microkernel
        split_panels = (panel for chunk in chunks for panel in packing.split_residuals(chunk, microkernel.clip_weights))
        panels, steps = zip(*split_panels, strict=True)
        self._residual_steps = np.concatenate(steps).tolist()
        self.has_residuals = bool(self._residual_steps)
        key = (
            "panels with residuals",
            self._weights.constant_key,
            self.group_count,
            self.run_length,
            self._shape,
            repr(microkernel),
        )
        packed = MemRef(self.context.constants.add_chunks(key, self.weight_bytes, lambda: panels), UINT8, (), ())
        if not self.has_residuals:
            return WeightArguments(packed, self._panel_bytes)
        offsets = np.cumsum([0, *(panel.nbytes for panel in panels)])
        positions = np.cumsum([0, *map(len, steps)]) * RESIDUAL_RECORD_BYTES
        records = np.stack([offsets[:-1], positions[:-1], positions[1:]], 1, dtype=INT64)
        return WeightArguments(packed, self._panel_bytes, self.context.constants.add_array(records))

    def list_residual_tables(self, x: MemRef, weights: WeightArguments) -> list[MemRef]:
        if not weights.panel_records:
            return []
        segments, step_bytes = self.build_segments(x), self.layout.microkernel.step_bytes
        regular = [(0, 0, self.padded_run_bytes)] if segments is None else segments
        steps = np.array(
            [(row, first) for row, start, stop in regular for first in range(start, stop, step_bytes)], INT64
        )
        return [weights.panel_records, self.context.constants.add_array(steps[self._residual_steps])]

    def emit_channel_partition(
        self, plan: PlanBuilder, result: MemRef, operands: Sequence[MemRef], start: Dim, stop: Dim
    ) -> None:
        self.emit_groups(plan, result, operands, self.select_panels(start, stop), self._locate_weights)

    def count_pixel_partitions(self, result: MemRef) -> int:
        return count_partitions(math.prod(result.shape[:3]), self.tiles[0][1].row_count)

    def emit_pixel_partition(
        self, plan: PlanBuilder, result: MemRef, operands: Sequence[MemRef], start: Dim, stop: Dim
    ) -> None:
        span = select_span(plan, math.prod(result.shape[:3]), self.tiles[0][1].row_count, start, stop)
        self.emit_groups(plan, result, operands, (0, self.panel_count), self._locate_weights, span)

    def _locate_weights(self, group: Dim) -> WeightArguments:
        packed, first_panel = self._packed, group * self.panel_count
        if packed.panel_records:
            return packed._replace(panel_records=packed.panel_records.slice(0, first_panel, self.panel_count))
        return packed._replace(address=packed.address._replace(offset=first_panel * self._panel_bytes))
