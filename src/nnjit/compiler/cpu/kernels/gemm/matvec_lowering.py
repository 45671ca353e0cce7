"""Lowers a product of one row of int8 to `MatvecKernel`."""

from collections.abc import Sequence

import numpy as np

from nnjit.compiler.cpu.kernels.gemm.lowering import WeightArguments
from nnjit.compiler.cpu.kernels.gemm.matvec_kernel import MatvecKernel
from nnjit.compiler.cpu.kernels.gemm.microkernel import Microkernel
from nnjit.compiler.cpu.kernels.gemm.packed_lowering import PackedGemmLowering
from nnjit.compiler.cpu.kernels.gemm.selection import STREAM_COUNT, PanelLayout
from nnjit.compiler.cpu.kernels.indirection import PixelRange
from nnjit.compiler.cpu.lowering import LoweringContext
from nnjit.compiler.cpu.memref import MemRef, allocate_temporary
from nnjit.compiler.cpu.plan_ir import PlanBuilder
from nnjit.ir import INT8, INT16, INT64, Dim, TensorType, Value

_PANEL_WIDTH = 16


def is_matvec(value: Value, context: LoweringContext) -> bool:
    """Where the dot product takes int16, legalisation leaves int8 only for `MatvecKernel`."""
    return value.operands[0].dtype == INT8 and context.isa.dot_input == INT16


class MatvecLowering(PackedGemmLowering):
    def select_layout(self, value: Value, context: LoweringContext) -> PanelLayout:
        return PanelLayout(Microkernel(context.isa, INT8), min(self.channel_count, _PANEL_WIDTH))

    def emit_product(
        self,
        plan: PlanBuilder,
        pixels: PixelRange,
        x: MemRef,
        extras: Sequence[MemRef],
        panels: tuple[Dim, Dim],
        weights: WeightArguments,
    ) -> None:
        if (segments := self.build_segments(x)) is None:
            segments = np.array([(0, 0, self.depth)], INT64)
        arguments: list[MemRef | Dim] = [self.channel_count, *panels, self.depth, weights.stride, weights.address]
        arguments += [allocate_temporary(TensorType(INT8, (2, self.depth))), pixels.tensors[0]]
        arguments += [self.context.constants.add_array(segments), segments.nbytes]
        arguments += [
            x.strides[1] * self.window.dilations[0],
            *self.list_epilogue_arguments(pixels.tensors[1:], extras),
        ]
        plan.call(MatvecKernel(self.layout.width, min(self.panel_count, STREAM_COUNT), self.epilogue), arguments)
