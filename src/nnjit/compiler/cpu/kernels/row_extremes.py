"""Finds the minimum and the maximum of each row in one pass, and stores expressions of them."""

from collections.abc import Sequence
from dataclasses import dataclass

from nnjit.compiler.cpu.kernels.indirection import PixelLocator, iterate_pixel_ranges
from nnjit.compiler.cpu.lowering import LoweringContext, OpLowering, register_lowering
from nnjit.compiler.cpu.memref import MemRef
from nnjit.compiler.cpu.plan_ir import Kernel, PlanBuilder
from nnjit.compiler.llvm.builder import FunctionBuilder, Pointer, Variable, Vector, reduce_rows
from nnjit.ir import FLOAT32, Expr, Value
from nnjit.ir.symbolic import estimate_dim
from nnjit.prims.lowered import RowExtremes


@dataclass(frozen=True)
class RowExtremesKernel(Kernel):
    results: tuple[Expr, ...]
    is_indirect: tuple[bool, ...]  # for the result and the input

    def emit(self, f: FunctionBuilder) -> None:
        result, x, row_count, row_bytes = f.read_pointer(), f.read_pointer(), f.read_integer(), f.read_integer()
        result_locator, x_locator = (PixelLocator(f, is_indirect) for is_indirect in self.is_indirect)
        with f.loop(row_count, nonempty=True) as row:
            extremes = _find_extremes(x + x_locator.get_offset(row), row_bytes)
            destination = result + result_locator.get_offset(row)
            for index, expr in enumerate(self.results):
                (destination + index * FLOAT32.itemsize).store(f.isa.emit(expr, extremes))


def _find_extremes(row: Pointer, row_bytes: Vector) -> list[Vector]:
    """The end of the row is loaded first, and may overlap the last step."""
    f = row.f
    step_bytes = RowExtremes.MIN_VECTORS * f.isa.vector_bytes

    def load(position: Vector) -> list[Vector]:
        return [
            (row + position + n).load(FLOAT32, f.isa.lanes(FLOAT32)) for n in range(0, step_bytes, f.isa.vector_bytes)
        ]

    tail = load(last := row_bytes - step_bytes)
    totals = {combine: list(map(Variable, tail)) for combine in ("min", "max")}
    with f.loop(last, step=step_bytes) as position:
        vectors = load(position)
        for combine, variables in totals.items():
            for total, vector in zip(variables, vectors, strict=True):
                total.value = vector.operate(combine, total.value, vector)
    return [reduce_rows([x.value for x in variables], 1, combine) for combine, variables in totals.items()]


@register_lowering(RowExtremes)
class RowExtremesLowering(OpLowering):
    split_axes = (0, 1, 2)

    def __init__(self, value: Value, context: LoweringContext) -> None:
        super().__init__(value, context)
        self.name, self.work_size = "reduce", value.operands[0].size
        self.cycles = estimate_dim(self.work_size) / 5 + 10 * estimate_dim(value.size)

    def supports_input_layout(self, operand_index: int, operand: MemRef) -> bool:
        return operand.has_contiguous_rows and operand.index_maps is None

    def emit(self, plan: PlanBuilder, result: MemRef, operands: Sequence[MemRef]) -> None:
        with iterate_pixel_ranges(plan, [result, *operands]) as rows:
            sizes = rows.pixel_count, operands[0].shape[3] * FLOAT32.itemsize
            plan.call(
                RowExtremesKernel(self.primitive.results, rows.is_indirect), [*rows.tensors, *sizes, *rows.locators]
            )
