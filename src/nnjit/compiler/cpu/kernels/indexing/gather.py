"""Gather: copies rows, selected by indices that are known only at run time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from nnjit.compiler.cpu.kernels.elementwise.lowering import emit_fill
from nnjit.compiler.cpu.kernels.gemm.lookup import PanelLookupLowering
from nnjit.compiler.cpu.kernels.indexing.memcpy import InlineMemcpy
from nnjit.compiler.cpu.lowering import LoweringContext, OpLowering, register_lowering
from nnjit.compiler.cpu.memref import MemRef
from nnjit.compiler.cpu.plan_ir import Kernel, PlanBuilder
from nnjit.compiler.llvm.builder import FunctionBuilder
from nnjit.ir import INT64, Dim, DType, Value
from nnjit.ir.symbolic import estimate_dim
from nnjit.prims import clamp
from nnjit.prims.movement import Gather


@dataclass(frozen=True)
class GatherRowsKernel(Kernel):
    """Takes the same rows from each of several tables."""

    index_type: DType
    copy: InlineMemcpy

    def emit(self, f: FunctionBuilder) -> None:
        result, x, indices = f.read_pointer(), f.read_pointer(), f.read_pointer()
        tables, rows, count, row_bytes = f.read_integer(), f.read_integer(), f.read_integer(), f.read_integer()
        step, last_row = self.copy.get_length(row_bytes), rows - 1
        with f.loop(tables, nonempty=True) as table:
            source, target = x + table * rows * step, result + table * count * step
            with f.loop(count, nonempty=True) as n:
                index = (indices + n * self.index_type.itemsize).load(self.index_type).cast(INT64)
                self.copy.emit(target + n * step, source + clamp(index, 0, last_row) * step, row_bytes)


class GatherLowering(OpLowering):
    def __init__(self, value: Value, context: LoweringContext) -> None:
        super().__init__(value, context)
        first_row_axis = self.primitive.axis + value.operands[1].rank
        # Only slices of the first axis that has any are contiguous.
        self.split_axes = [axis for axis in range(first_row_axis) if value.shape[axis] != 1][:1]
        self.cycles = 2 * estimate_dim(math.prod(value.shape[:first_row_axis])) + estimate_dim(value.type.nbytes) / 16

    def slice_operands(self, operands: Sequence[MemRef], axis: int, start: Dim, count: Dim) -> list[MemRef]:
        x, indices = operands
        if axis < self.primitive.axis:
            return [x.slice(axis, start, count), indices]
        return [x, indices.slice(axis - self.primitive.axis, start, count)]

    def emit(self, plan: PlanBuilder, result: MemRef, operands: Sequence[MemRef]) -> None:
        (x, indices), axis = operands, self.primitive.axis
        row_bytes = math.prod(x.shape[axis + 1 :]) * x.dtype.itemsize
        kernel = GatherRowsKernel(indices.dtype, InlineMemcpy.select(row_bytes, self.context.isa))
        sizes = math.prod(x.shape[:axis]), x.shape[axis], indices.size, row_bytes

        variants = [
            (1, lambda: plan.call(kernel, [result, x, indices, *sizes])),
            (0, lambda: emit_fill(plan, self.context, result, 0)),
        ]
        plan.emit_by_size(x.shape[axis], variants, may_be_zero=True)


@register_lowering(Gather)
def select_gather_lowering(value: Value, context: LoweringContext) -> OpLowering:
    return (PanelLookupLowering if PanelLookupLowering.accepts(value) else GatherLowering)(value, context)
