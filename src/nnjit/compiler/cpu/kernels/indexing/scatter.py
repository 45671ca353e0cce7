"""Scatter: writes or combines rows in order, so that repeated indices are well defined."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from nnjit.compiler.cpu.kernels.indexing.memcpy import InlineMemcpy
from nnjit.compiler.cpu.lowering import LoweringContext, OpLowering, register_lowering
from nnjit.compiler.cpu.memref import MemRef
from nnjit.compiler.cpu.plan_ir import Kernel, PlanBuilder
from nnjit.compiler.llvm.builder import FunctionBuilder, Pointer, Vector
from nnjit.ir import INT64, UINT64, DType, Value
from nnjit.ir.symbolic import estimate_dim
from nnjit.prims.movement import Scatter


@dataclass(frozen=True)
class RowCombination:
    """Replaces an `InlineMemcpy` where rows are combined with the target's."""

    op: str
    dtype: DType
    lanes: int

    def emit(self, target: Pointer, source: Pointer, nbytes: Vector) -> None:
        aligned_bytes = nbytes & -(self.lanes * self.dtype.itemsize)
        self._combine(target, source, 0, aligned_bytes, self.lanes)
        if self.lanes > 1:
            self._combine(target, source, aligned_bytes, nbytes, 1)

    def _combine(self, target: Pointer, source: Pointer, start: Vector | int, stop: Vector, lanes: int) -> None:
        with target.f.loop(stop, start, lanes * self.dtype.itemsize) as offset:
            old, new = (target + offset).load(self.dtype, lanes), (source + offset).load(self.dtype, lanes)
            (target + offset).store(Vector.operate(self.op, old, new))


@dataclass(frozen=True)
class ScatterRowsKernel(Kernel):
    index_type: DType
    write_row: InlineMemcpy | RowCombination

    def emit(self, f: FunctionBuilder) -> None:
        result, indices, updates = f.read_pointer(), f.read_pointer(), f.read_pointer()
        rows, count, row_bytes = f.read_integer(), f.read_integer(), f.read_integer()
        with f.loop(count) as n:
            index = (indices + n * self.index_type.itemsize).load(self.index_type).cast(INT64)
            with f.if_then(index.cast(UINT64) < rows.cast(UINT64)):  # a negative index becomes a huge one
                self.write_row.emit(result + index * row_bytes, updates + n * row_bytes, row_bytes)


@register_lowering(Scatter)
class ScatterLowering(OpLowering):
    def __init__(self, value: Value, context: LoweringContext) -> None:
        super().__init__(value, context)
        _, indices, updates = value.operands
        self.operands = [indices, updates]  # bufferization puts the target in the result's memory
        self.cycles = 4 * estimate_dim(indices.size) + estimate_dim(updates.type.nbytes) / 16

    def emit(self, plan: PlanBuilder, result: MemRef, operands: Sequence[MemRef]) -> None:
        indices, updates = operands
        dtype, combine = result.dtype, self.primitive.combine
        row_bytes = math.prod(result.shape[1:]) * dtype.itemsize
        copy_row = InlineMemcpy.select(row_bytes, self.context.isa)
        write_row = copy_row if combine == "set" else RowCombination(combine, dtype, copy_row.width // dtype.itemsize)
        plan.call(
            ScatterRowsKernel(indices.dtype, write_row),
            [result, indices, updates, result.shape[0], indices.size, row_bytes],
        )
