"""Lists the coordinates of the true elements of a mask, in one pass."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from nnjit.compiler.cpu.lowering import LoweringContext, OpLowering, register_lowering
from nnjit.compiler.cpu.memref import MemRef
from nnjit.compiler.cpu.plan_ir import Kernel, PlanBuilder
from nnjit.compiler.llvm.builder import FunctionBuilder, Variable, Vector
from nnjit.ir import BOOL, INT64, Value
from nnjit.ir.symbolic import estimate_dim
from nnjit.prims.nonzero import Nonzero

_BLOCK_LENGTH = 16  # elements that are skipped together if all are false


@dataclass(frozen=True)
class NonzeroKernel(Kernel):
    """Every element writes its coordinates, and only a true one advances. That avoids an unpredictable branch."""

    rank: int

    def emit(self, f: FunctionBuilder) -> None:
        result, count_address, mask = f.read_pointer(), f.read_pointer(), f.read_pointer()
        element_count = f.read_integer()
        *outer_sizes, row_length = [f.read_integer() for _ in range(self.rank)] or [f.constant(1)]
        count, row_start = Variable(f.constant(0)), Variable(mask)
        with f.if_then(element_count > 0), ExitStack() as loops:
            outer_indices = [loops.enter_context(f.loop(size, nonempty=True)) for size in outer_sizes]
            row, aligned_length = row_start.value, row_length & -_BLOCK_LENGTH

            def append_element(column: Vector) -> None:
                if self.rank:
                    (result + count.value * (self.rank * INT64.itemsize)).store_vectors([*outer_indices, column])
                count.value += (row + column).load(BOOL).cast(INT64)

            with (
                f.loop(aligned_length, step=_BLOCK_LENGTH) as left,
                f.if_then((row + left).load(BOOL, _BLOCK_LENGTH).any()),
            ):
                for offset in range(_BLOCK_LENGTH):
                    append_element(left + offset)
            with f.loop(row_length, aligned_length) as column:
                append_element(column)
            row_start.value = row + row_length
        count_address.store(count.value)


@register_lowering(Nonzero)
class NonzeroLowering(OpLowering):
    def __init__(self, value: Value, context: LoweringContext) -> None:
        super().__init__(value, context)
        self.cycles = estimate_dim(value.operands[0].size) * (1 + value.operands[0].rank)

    def emit(self, plan: PlanBuilder, result: MemRef, operands: Sequence[MemRef]) -> None:
        mask, count = operands
        plan.call(NonzeroKernel(len(mask.shape)), [result, count, mask, mask.size, *mask.shape])
