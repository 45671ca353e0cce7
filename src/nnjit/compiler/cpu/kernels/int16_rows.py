"""Quantises rows to int16 for relaxed precision. Each row is read twice, the second time from the first-level cache."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from nnjit.compiler.cpu.kernels.indirection import PixelLocator, PixelRange, iterate_pixel_ranges
from nnjit.compiler.cpu.kernels.loop_nest import emit_overlapping_steps
from nnjit.compiler.cpu.kernels.widths import round_down_to_power_of_two
from nnjit.compiler.cpu.lowering import LoweringContext, OpLowering, register_lowering
from nnjit.compiler.cpu.memref import MemRef, slice_unless_broadcast
from nnjit.compiler.cpu.plan_ir import Kernel, PlanBuilder
from nnjit.compiler.llvm.builder import FunctionBuilder, Pointer, Variable, Vector, reduce_rows
from nnjit.compiler.llvm.isa import Isa
from nnjit.ir import FLOAT32, INT16, INT32, Dim, Value
from nnjit.ir.symbolic import estimate_dim
from nnjit.prims import minimum, select
from nnjit.prims.int16_rows import (
    MAX_ROW_NORM,
    ROUNDER,
    QuantizeRows,
    compute_row_factor,
    compute_row_scale,
    round_to_int16,
)

_GROUP_ROWS = 4  # share the work of adding their lanes, a square root and two divisions


@dataclass(frozen=True)
class QuantizeRowsKernel(Kernel):
    """A row has at least `2 * lanes` elements."""

    lanes: int
    is_indirect: tuple[bool, ...]  # for the result and for the input
    norm: int

    def emit(self, f: FunctionBuilder) -> None:
        row_count, depth, scale_offset = (f.read_integer() for _ in range(3))
        column_factors, *tensors = (f.read_pointer() for _ in range(3))
        locators = [PixelLocator(f, is_indirect) for is_indirect in self.is_indirect]
        spilled = f.allocate_stack(2 * _GROUP_ROWS * FLOAT32.itemsize)

        def locate_row(tensor_index: int, row: Vector) -> Pointer:
            return tensors[tensor_index] + locators[tensor_index].get_offset(minimum(row, row_count - 1))

        with f.loop(row_count, step=_GROUP_ROWS, nonempty=True) as first:
            rows = [locate_row(1, first + index) for index in range(_GROUP_ROWS)]
            scales = compute_row_scale(self._sum_squares(rows, column_factors, depth), self.norm)
            spilled.store_vectors([scales, compute_row_factor(scales)])
            with f.loop(_GROUP_ROWS, nonempty=True) as index:
                scale, factor = ((spilled + (index + n) * FLOAT32.itemsize).load(FLOAT32) for n in (0, _GROUP_ROWS))
                result, source = (locate_row(tensor_index, first + index) for tensor_index in range(2))
                (result + scale_offset).store(scale)
                next_source = locate_row(1, first + index + _GROUP_ROWS)
                for is_finite, condition in ((True, scale < math.inf), (False, ~(scale < math.inf))):
                    with f.if_then(condition), emit_overlapping_steps(depth, 2 * self.lanes) as column:
                        offset = column * FLOAT32.itemsize
                        (next_source + offset).prefetch()
                        x, factors = ((row + offset).load(FLOAT32, 2 * self.lanes) for row in (source, column_factors))
                        (result + column * INT16.itemsize).store(_quantize(x * factors, factor, is_finite))

    def _sum_squares(self, rows: Sequence[Pointer], column_factors: Pointer, depth: Vector) -> Vector:
        """Return one lane for each row."""
        f, width = depth.f, self.lanes

        def load_terms(column: Vector) -> list[Vector]:
            factors, *vectors = ((x + column * FLOAT32.itemsize).load(FLOAT32, width) for x in (column_factors, *rows))
            return [x * factors for x in vectors]

        # The end of a row is loaded whole, and may overlap the last step.
        stop = (depth - 1) & -width
        is_new = f.constants(range(width), INT32) >= (stop + width - depth).cast(INT32)
        totals = [Variable(select(is_new, x * x, 0)) for x in load_terms(depth - width)]
        with f.loop(stop, step=width) as column:
            for total, x in zip(totals, load_terms(column), strict=True):
                total.value = x.operate("fma", x, x, total.value)
        return reduce_rows([total.value for total in totals], len(rows), "add")


def _quantize(x: Vector, factor: Vector, is_finite: bool) -> Vector:
    """A finite norm bounds the elements, which then need no clamp."""
    if is_finite:
        return x.operate("fma", x, factor, ROUNDER).bitcast(INT32).cast(INT16)
    return round_to_int16(x * factor)


@register_lowering(QuantizeRows)
class QuantizeRowsLowering(OpLowering):
    split_axes = (0, 1, 2)

    def __init__(self, value: Value, context: LoweringContext) -> None:
        super().__init__(value, context)
        self.name = "quantize"
        self.cycles = estimate_dim(value.size) * (4 / context.isa.lanes(FLOAT32) + 10 / value.shape[3])

    def supports_input_layout(self, operand_index: int, operand: MemRef) -> bool:
        return operand.has_contiguous_rows and operand.index_maps is None

    def supports_output_layout(self, result: MemRef) -> bool:
        return result.has_contiguous_rows

    def slice_operands(self, operands: Sequence[MemRef], axis: int, start: Dim, count: Dim) -> list[MemRef]:
        return [slice_unless_broadcast(x, 4, axis, start, count) for x in operands]

    def emit(self, plan: PlanBuilder, result: MemRef, operands: Sequence[MemRef]) -> None:
        x, column_factors = operands
        if (axis := next((n for n in range(3) if column_factors.shape[n] != 1), None)) is not None:
            with plan.loop(result.shape[axis]) as index:
                return self.emit(plan, result.slice(axis, index, 1), self.slice_operands(operands, axis, index, 1))
        with iterate_pixel_ranges(plan, [result, x]) as pixels:
            return emit_quantize_rows(plan, self.context.isa, pixels, column_factors, self.primitive.norm)


def emit_quantize_rows(
    plan: PlanBuilder, isa: Isa, pixels: PixelRange, column_factors: MemRef, norm: int = MAX_ROW_NORM
) -> None:
    """The tensors of `pixels` are the result and the input."""
    row_length, depth = (tensor.shape[-1] for tensor in pixels.tensors)
    kernel = QuantizeRowsKernel(round_down_to_power_of_two(depth // 2, isa.lanes(FLOAT32)), pixels.is_indirect, norm)
    sizes = pixels.pixel_count, depth, row_length * INT16.itemsize - FLOAT32.itemsize
    plan.call(kernel, [*sizes, column_factors, *pixels.tensors, *pixels.locators])
