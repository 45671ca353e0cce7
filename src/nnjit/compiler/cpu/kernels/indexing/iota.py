"""Consecutive integers, of a length that is known only at run time."""

from collections.abc import Sequence
from dataclasses import dataclass

from nnjit.compiler.cpu.lowering import OpLowering, register_lowering
from nnjit.compiler.cpu.memref import MemRef
from nnjit.compiler.cpu.plan_ir import Kernel, PlanBuilder
from nnjit.compiler.llvm.builder import FunctionBuilder, Vector
from nnjit.ir import INT32
from nnjit.prims.sizes import Iota


@dataclass(frozen=True)
class IotaKernel(Kernel):
    def emit(self, f: FunctionBuilder) -> None:
        result, length = f.read_pointer(), f.read_integer()
        start: Vector | int = 0
        for lanes in (f.isa.lanes(INT32), 1):
            stop = length & -lanes
            with f.loop(stop, start, lanes) as index:
                (result + index * INT32.itemsize).store(f.constants(range(lanes), INT32) + index.cast(INT32))
            start = stop


@register_lowering(Iota)
class IotaLowering(OpLowering):
    def emit(self, plan: PlanBuilder, result: MemRef, operands: Sequence[MemRef]) -> None:
        plan.call(IotaKernel(), [result, result.size])
