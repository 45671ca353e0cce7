"""Looks up rows of an embedding table in the panels that a matrix product by the same table uses."""

from collections.abc import Sequence
from dataclasses import dataclass

from nnjit.compiler.cpu.kernels.gemm.packing import PanelShape, count_panel_bytes, pack_weights, select_weight_format
from nnjit.compiler.cpu.kernels.gemm.selection import get_panel_start, select_panel_layout
from nnjit.compiler.cpu.lowering import LoweringContext, OpLowering
from nnjit.compiler.cpu.memref import MemRef
from nnjit.compiler.cpu.plan_ir import Kernel, PlanBuilder
from nnjit.compiler.llvm.builder import FunctionBuilder, divide_unsigned
from nnjit.compiler.weight_format import WeightFormat, select_activation_type
from nnjit.ir import FLOAT32, INT8, INT64, UINT8, DType, Value
from nnjit.ir.symbolic import estimate_dim
from nnjit.prims import clamp
from nnjit.prims.movement import Gather

_DEPTH_ALIGNMENT = 64  # a multiple of every micro-kernel's group of steps


@dataclass(frozen=True)
class PanelLookupKernel(Kernel):
    index_type: DType
    result_type: DType
    shape: PanelShape
    format: WeightFormat

    def emit(self, f: FunctionBuilder) -> None:
        result, panels, indices = f.read_pointer(), f.read_pointer(), f.read_pointer()
        index_count, row_count, row_bytes, panel_bytes = (f.read_integer() for _ in range(4))
        (width, padded_width, kr), format = self.shape, self.format
        step_bytes, stored_bytes = kr * self.result_type.itemsize, kr * format.dtype.itemsize
        with f.loop(index_count, nonempty=True) as position:
            index = (indices + position * self.index_type.itemsize).load(self.index_type).cast(INT64)
            row = clamp(index, 0, row_count - 1)
            panel = divide_unsigned(row, width)
            source = panels + (panel * panel_bytes + (row - get_panel_start(panel, width, row_count)) * stored_bytes)
            with f.loop(row_bytes, step=step_bytes * format.steps_per_group, nonempty=True) as offset:
                group = divide_unsigned(offset, step_bytes * format.steps_per_group)
                for field in range(format.steps_per_group):
                    elements = format.load(source + group * (padded_width * stored_bytes), kr, self.result_type, field)
                    (result + (position * row_bytes + offset + field * step_bytes)).store(elements)


class PanelLookupLowering(OpLowering):
    @staticmethod
    def accepts(value: Value) -> bool:
        gather, table = value.primitive, value.operands[0]
        is_matrix = table.is_constant and table.rank == 2 and not table.shape[1] % _DEPTH_ALIGNMENT
        return gather == Gather(0, is_tied=True) and is_matrix and table.dtype in (INT8, FLOAT32)

    def __init__(self, value: Value, context: LoweringContext) -> None:
        super().__init__(value, context)
        table, indices = value.operands
        self.operands, self.cycles = [indices], estimate_dim(value.size)
        self._row_count, depth = table.shape
        layout = select_panel_layout(context.isa, select_activation_type(context.isa, table), *table.shape, depth)
        shape = PanelShape.from_layout(layout)
        format = select_weight_format(table, layout, depth // shape.kr)
        self._kernel = PanelLookupKernel(indices.dtype, value.dtype, shape, format)
        self._panels = MemRef(pack_weights(context, table, 1, depth, shape, format), UINT8, (), ())
        self._sizes = depth * value.dtype.itemsize, count_panel_bytes(depth, depth, shape, format)

    def emit(self, plan: PlanBuilder, result: MemRef, operands: Sequence[MemRef]) -> None:
        plan.call(self._kernel, [result, self._panels, operands[0], operands[0].size, self._row_count, *self._sizes])
