"""Lowers a product whose weights the graph computes, or a batch of products."""

from collections.abc import Sequence

from nnjit import prims
from nnjit.compiler.cpu.kernels.gemm.lowering import GemmLowering, WeightArguments
from nnjit.compiler.cpu.kernels.gemm.selection import PanelLayout, select_panel_layout
from nnjit.compiler.cpu.lowering import LoweringContext
from nnjit.compiler.cpu.memref import MemRef
from nnjit.compiler.cpu.plan_ir import PlanBuilder
from nnjit.ir import Dim, Primitive, Value
from nnjit.ir.symbolic import estimate_dim, get_min_nonzero
from nnjit.prims.contractions import BatchMatmul
from nnjit.support.memory import divide_rounding_up


class BatchMatmulLowering(GemmLowering):
    """Ordinary steps rearrange the weights."""

    def __init__(self, value: Value, anchor: Primitive, context: LoweringContext) -> None:
        self._is_batched = isinstance(anchor, BatchMatmul)
        super().__init__(value, anchor, context)
        self.channel_partition_count = self.count_channel_partitions()

    def select_layout(self, value: Value, context: LoweringContext) -> PanelLayout:
        """A pass has padded a symbolic number of channels to whole panels."""
        sizes = get_min_nonzero(self.channel_count), 1, estimate_dim(self.depth)
        return select_panel_layout(context.isa, value.operands[0].dtype, *sizes, allows_k_split=False)

    def list_run_time_weights(self, value: Value) -> list[Value]:
        """Return the weights as [..., steps, channels, kr]."""
        microkernel, weights = self.layout.microkernel, value.operands[1]
        leading = weights.shape[:3] if self._is_batched else weights.shape[:1]
        run_count, step_count = (
            1 if self._is_batched else self.depth // self.run_length,
            divide_rounding_up(self.run_length, microkernel.kr),
        )
        runs = prims.reshape(weights.cast(microkernel.weight_type), (*leading, run_count, self.run_length))
        runs = prims.pad(runs, [(0, 0)] * (runs.rank - 1) + [(0, step_count * microkernel.kr - self.run_length)])
        return [prims.move_axis(prims.reshape(runs, (*leading, run_count * step_count, microkernel.kr)), -3, -2)]

    def supports_input_layout(self, operand_index: int, operand: MemRef) -> bool:
        if (
            operand_index == 1
            and operand.shape[-2] != 1
            and operand.strides[-2] != operand.shape[-1] * operand.dtype.itemsize
        ):
            return False
        return super().supports_input_layout(operand_index, operand)

    def slice_operands(self, operands: Sequence[MemRef], axis: int, start: Dim, count: Dim) -> list[MemRef]:
        parts = super().slice_operands(operands, axis, start, count)
        if self._is_batched and axis < 2:
            parts[1] = parts[1].slice(axis, start, count)
        return parts

    def emit_channel_partition(
        self, plan: PlanBuilder, result: MemRef, operands: Sequence[MemRef], start: Dim, stop: Dim
    ) -> None:
        with (
            plan.loop(result.shape[0] if self._is_batched else 1) as outer,
            plan.loop(result.shape[1] if self._is_batched else 1) as inner,
        ):
            if self._is_batched:
                result = result.slice(0, outer, 1).slice(1, inner, 1)
                operands = self.slice_operands(self.slice_operands(operands, 0, outer, 1), 1, inner, 1)
            weights = operands[1]

            def locate_weights(group: Dim) -> WeightArguments:
                part = weights.slice(len(weights.shape) - 2, group * self.channel_count, self.channel_count)
                return WeightArguments(part, weights.strides[-3])

            self.emit_groups(plan, result, operands, self.select_panels(start, stop), locate_weights)
