"""Cumulative sums."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from nnjit.compiler.cpu.kernels.loop_nest import emit_overlapping_steps
from nnjit.compiler.cpu.kernels.reduce import collapse_to_three_axes, find_first_free_axis
from nnjit.compiler.cpu.kernels.transpose import PIECE_BYTES, list_rows, load_columns, store_columns
from nnjit.compiler.cpu.kernels.widths import list_widths
from nnjit.compiler.cpu.lowering import LoweringContext, OpLowering, register_lowering
from nnjit.compiler.cpu.memref import MemRef
from nnjit.compiler.cpu.plan_ir import Kernel, PlanBuilder
from nnjit.compiler.llvm.builder import FunctionBuilder, Variable, Vector
from nnjit.ir import FLOAT32, INT32, DType, Value
from nnjit.ir.symbolic import estimate_dim
from nnjit.prims import minimum
from nnjit.prims.reductions import CumulativeSum

_MAX_ROWS = 8  # each needs two general registers


@dataclass(frozen=True)
class CumulativeSumColumnsKernel(Kernel):
    """Sums along the middle axis of [outer, length, inner]. The last vector of columns overlaps the one before."""

    dtype: DType
    lanes: int

    def emit(self, f: FunctionBuilder) -> None:
        result, source = f.read_pointer(), f.read_pointer()
        outer, length, inner = (f.read_integer() for _ in range(3))
        result_outer, result_step, source_outer, source_step = (f.read_integer() for _ in range(4))
        with f.loop(outer, nonempty=True) as block, f.loop(inner, step=self.lanes, nonempty=True) as left:
            column = minimum(left, inner - self.lanes) * self.dtype.itemsize
            sums, terms = result + (block * result_outer + column), source + (block * source_outer + column)
            # -0.0 is the identity of addition, even for -0.0.
            total = Variable(f.constant(-0.0, self.dtype, self.lanes))
            with f.loop(length, nonempty=True) as row:
                total.value = total.value + (terms + row * source_step).load(self.dtype, self.lanes)
                (sums + row * result_step).store(total.value)


@dataclass(frozen=True)
class CumulativeSumRowsKernel(Kernel):
    """Sums along the rows of a matrix, with one row in each lane, so that each sum keeps its order."""

    dtype: DType
    lanes: int

    def emit(self, f: FunctionBuilder) -> None:
        result, source = f.read_pointer(), f.read_pointer()
        rows, length, result_stride, source_stride = (f.read_integer() for _ in range(4))
        size, width = self.dtype.itemsize, min(PIECE_BYTES // self.dtype.itemsize, self.lanes)
        with emit_overlapping_steps(rows, self.lanes) as row:
            sums, terms = result + row * result_stride, source + row * source_stride
            total, tiled = Variable(f.constant(-0.0, self.dtype, self.lanes)), length & -width
            with f.loop(tiled, step=width) as left:
                columns = load_columns(list_rows(terms + left * size, source_stride, self.lanes), self.dtype, width)
                _, *totals = accumulate(columns, initial=total.value)
                total.value = totals[-1]
                store_columns(list_rows(sums + left * size, result_stride, self.lanes), totals)
            with f.loop(length, tiled) as left:
                column = load_columns(list_rows(terms + left * size, source_stride, self.lanes), self.dtype, 1)[0]
                total.value = total.value + column
                store_columns(list_rows(sums + left * size, result_stride, self.lanes), [total.value])


@dataclass(frozen=True)
class CumulativeSumScanKernel(Kernel):
    """Sums a few float32 rows. A parallel scan runs for as long as it equals the sum in order, as for integers."""

    def emit(self, f: FunctionBuilder) -> None:
        result, source = f.read_pointer(), f.read_pointer()
        rows, length, result_stride, source_stride = (f.read_integer() for _ in range(4))
        lanes, size = f.isa.lanes(FLOAT32), FLOAT32.itemsize
        with f.loop(rows, nonempty=True) as row:
            sums, terms = result + row * result_stride, source + row * source_stride
            total = Variable(identity := f.constant(-0.0, FLOAT32))
            position = Variable(f.constant(0))
            with f.infinite_loop() as exit_label:
                f.branch(position.value + lanes > length, exit_label)
                scanned = x = (terms + position.value * size).load(FLOAT32, lanes)
                for level in range(lanes.bit_length() - 1):
                    scanned += _shift_lanes(scanned, 1 << level, identity)
                predicted = scanned + total.value
                in_order = _shift_lanes(predicted, 1, total.value) + x
                f.branch((~in_order.bitcast(INT32).equal(predicted.bitcast(INT32))).any(), exit_label)
                (sums + position.value * size).store(predicted)
                total.value += scanned.lane(lanes - 1)
                position.value += lanes
            with f.loop(length, position.value) as index:
                total.value += (terms + index * size).load(FLOAT32)
                (sums + index * size).store(total.value)


def _shift_lanes(x: Vector, distance: int, fill: Vector) -> Vector:
    return fill.splat(x.lanes).shuffle(
        [lane if lane < distance else x.lanes + lane - distance for lane in range(x.lanes)], x
    )


@register_lowering(CumulativeSum)
class CumulativeSumLowering(OpLowering):
    def __init__(self, value: Value, context: LoweringContext) -> None:
        super().__init__(value, context)
        self._run = self.primitive.axis, self.primitive.axis + 1
        self.split_axes = find_first_free_axis(value.shape, [self._run])
        self.cycles = estimate_dim(value.size)

    def supports_input_layout(self, operand_index: int, operand: MemRef) -> bool:
        return collapse_to_three_axes(operand, *self._run) is not None

    def supports_output_layout(self, result: MemRef) -> bool:
        return collapse_to_three_axes(result, *self._run) is not None

    def emit(self, plan: PlanBuilder, result: MemRef, operands: Sequence[MemRef]) -> None:
        sums, terms = collapse_to_three_axes(result, *self._run), collapse_to_three_axes(operands[0], *self._run)
        assert sums is not None and terms is not None
        (outer, length, inner), lanes = sums.shape, self.context.isa.lanes(sums.dtype)

        def emit_rows(kernel: Kernel) -> None:
            plan.call(kernel, [sums, terms, outer, length, sums.strides[0], terms.strides[0]])

        def emit_columns(width: int) -> None:
            plan.call(
                CumulativeSumColumnsKernel(sums.dtype, width),
                [sums, terms, *sums.shape, *sums.strides[:2], *terms.strides[:2]],
            )

        if inner == 1 and sums.strides[1] == terms.strides[1] == sums.dtype.itemsize:
            emit_many = functools.partial(emit_rows, CumulativeSumRowsKernel(sums.dtype, min(lanes, _MAX_ROWS)))
            emit_scan = functools.partial(emit_rows, CumulativeSumScanKernel())
            emit_few = emit_scan if sums.dtype == FLOAT32 else functools.partial(emit_columns, 1)
            plan.emit_by_size(outer, [(lanes, emit_many), (1, emit_few)])
        else:
            plan.emit_by_size(
                inner, [(width, functools.partial(emit_columns, width)) for width in list_widths(inner, lanes)]
            )
