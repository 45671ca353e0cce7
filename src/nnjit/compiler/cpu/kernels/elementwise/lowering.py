"""Lowers elementwise expressions, and with them every copy, fill and transposition."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from nnjit.compiler.cpu.kernels.elementwise.mapped import emit_mapped_elementwise
from nnjit.compiler.cpu.kernels.elementwise.traversal import Schedule, Traversal
from nnjit.compiler.cpu.kernels.expressions import count_operations, extract_tables
from nnjit.compiler.cpu.kernels.loop_nest import Axis, merge_axes
from nnjit.compiler.cpu.lowering import LoweringContext, OpLowering, register_lowering
from nnjit.compiler.cpu.memref import MemRef, allocate_temporary, slice_unless_broadcast
from nnjit.compiler.cpu.plan_ir import PlanBuilder
from nnjit.compiler.llvm.isa import Isa
from nnjit.ir import UINT8, Dim, DType, Elementwise, Expr, Shape, TensorType, Value, argument
from nnjit.ir.symbolic import estimate_dim


@register_lowering(Elementwise)
class ElementwiseLowering(OpLowering):
    def __init__(self, value: Value, context: LoweringContext) -> None:
        super().__init__(value, context)
        self.split_axes, self._rank = range(value.rank), value.rank
        item_size = max(x.dtype.itemsize for x in (value, *value.operands))
        vector_count = estimate_dim(value.size) * item_size / context.isa.vector_bytes
        self.cycles = vector_count * (2 + len(value.operands) + count_operations(self.primitive.expr))

    def supports_input_layout(self, operand_index: int, operand: MemRef) -> bool:
        return True

    def supports_output_layout(self, result: MemRef) -> bool:
        return True

    def slice_operands(self, operands: Sequence[MemRef], axis: int, start: Dim, count: Dim) -> list[MemRef]:
        return [slice_unless_broadcast(x, self._rank, axis, start, count) for x in operands]

    def emit(self, plan: PlanBuilder, result: MemRef, operands: Sequence[MemRef]) -> None:
        emit_elementwise(plan, self.context, self.primitive.expr, result, operands)


def emit_elementwise(
    plan: PlanBuilder, context: LoweringContext, expr: Expr, result: MemRef, operands: Sequence[MemRef]
) -> None:
    expr, tables = extract_tables(expr, context)
    if any(x.index_maps for x in operands):
        return emit_mapped_elementwise(plan, context.isa, expr, tables, result, operands)
    strides = (result.strides, *[x.broadcast(result.shape).strides for x in operands])
    schedule = _create_schedule(expr, tuple([x.dtype for x in (result, *operands)]), result.shape, strides, context.isa)
    tensors = [result, *operands, *[allocate_temporary(TensorType(UINT8, (nbytes,))) for nbytes in schedule.scratch]]
    for kernel, tensor_indices, integers in schedule.passes:
        kernel_tables = tables if getattr(kernel, "expr", None) is expr else []
        plan.call(kernel, [*[tensors[index] for index in tensor_indices], *kernel_tables, *integers])
    return None


def emit_copy(plan: PlanBuilder, context: LoweringContext, destination: MemRef, source: MemRef) -> None:
    emit_elementwise(plan, context, argument(0, source.dtype), destination, [source])


def emit_fill(plan: PlanBuilder, context: LoweringContext, destination: MemRef, fill_value: Any) -> None:
    emit_copy(plan, context, destination, context.constants.add_array(np.array(fill_value, destination.dtype)))


@lru_cache(maxsize=2048)
def _create_schedule(
    expr: Expr, dtypes: tuple[DType, ...], shape: Shape, strides: tuple[Shape, ...], isa: Isa
) -> Schedule:
    single_element = Axis(1, tuple(dtype.itemsize for dtype in dtypes))
    return Traversal(expr, dtypes, merge_axes(shape, strides) or [single_element], isa).create_schedule()
