"""Sums, products and extremes along axes.

Each run of neighbouring reduced axes is one pass over a tensor seen as [outer, length, inner]. The order in which
a pass combines elements depends on nothing but that length and layout, so threads do not change a result.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from nnjit.compiler.cpu.kernels.elementwise.lowering import emit_fill
from nnjit.compiler.cpu.kernels.widths import list_widths
from nnjit.compiler.cpu.lowering import LoweringContext, OpLowering, register_lowering
from nnjit.compiler.cpu.memref import MemRef, allocate_temporary, slice_unless_broadcast
from nnjit.compiler.cpu.plan_ir import Kernel, PlanBuilder
from nnjit.compiler.llvm.builder import FunctionBuilder, Pointer, Variable, Vector, reduce_rows
from nnjit.ir import BOOL, INT32, UINT8, Dim, DType, Expr, Shape, TensorType, Value, broadcast_shapes
from nnjit.ir.symbolic import estimate_dim, is_static
from nnjit.prims import minimum, select
from nnjit.prims.lowered import FusedReduce
from nnjit.prims.reductions import Combine, Reduce, get_accumulator_type, get_identity_element

_CHUNK = 256  # 8-bit terms that cannot overflow 16 bits; summing floats in chunks also keeps their error small
_MAX_COLUMN_VECTORS = 8
_ROW_ACCUMULATORS = 4
_MAX_SHORT_ROW_VECTORS = 32  # vectors


@dataclass(frozen=True)
class _ReduceKernel(Kernel):
    combine: Combine
    dtype: DType
    lanes: int
    vectors: int

    @property
    def loaded_type(self) -> DType:
        return UINT8 if self.dtype == BOOL else self.dtype

    @property
    def total_type(self) -> DType:
        return get_accumulator_type(self.combine, self.loaded_type)

    @property
    def result_type(self) -> DType:
        return get_accumulator_type(self.combine, self.dtype)

    def merge(self, a: Vector, b: Vector) -> Vector:
        return a.operate(self.combine, a, b.cast(a.dtype))

    def create_identity(self, f: FunctionBuilder, dtype: DType) -> Vector:
        return f.constant(get_identity_element(self.combine, dtype), dtype, self.lanes)

    def accumulate(
        self, initial: Sequence[Vector], count: Vector, load: Callable[[Vector], Sequence[Vector]], in_chunks: bool
    ) -> list[Vector]:
        """Merges `load(i)` into the initial vectors, for each i below `count`."""
        f = count.f

        def run(starts: Sequence[Vector], first: Vector | int, stop: Vector) -> list[Vector]:
            totals = [Variable(start) for start in starts]
            with f.loop(stop, first) as index:
                merge_into(totals, load(index))
            return [total.value for total in totals]

        def merge_into(totals: Sequence[Variable], terms: Sequence[Vector]) -> None:
            for total, term in zip(totals, terms, strict=True):
                total.value = self.merge(total.value, term)

        if not in_chunks or self.combine != "add":
            return run(initial, 0, count)
        totals = [Variable(start) for start in initial]
        zeros = [self.create_identity(f, _get_partial_type(self.combine, self.dtype))] * len(totals)
        with f.loop(count, step=_CHUNK) as first:
            merge_into(totals, run(zeros, first, minimum(first + _CHUNK, count)))
        return [total.value for total in totals]


@dataclass(frozen=True)
class ReduceColumnsKernel(_ReduceKernel):
    """Each lane follows one column. The last vectors overlap earlier ones, so there is no tail."""

    prologue: Expr | None = None  # computes the terms from the sources
    source_count: int = 1

    def emit(self, f: FunctionBuilder) -> None:
        result, outer, length, inner = f.read_pointer(), f.read_integer(), f.read_integer(), f.read_integer()
        sources = [(f.read_pointer(), f.read_integer(), f.read_integer()) for _ in range(self.source_count)]
        with (
            f.loop(outer, nonempty=True) as block,
            f.loop(inner, step=self.vectors * self.lanes, nonempty=True) as left,
        ):
            columns = [minimum(left + n * self.lanes, inner - self.lanes) for n in range(self.vectors)]
            size = self.dtype.itemsize
            tops = [
                [x + (block * outer_stride + column * size) for x, outer_stride, _ in sources] for column in columns
            ]

            def load(row: Vector) -> list[Vector]:
                offsets = [row * stride for _, _, stride in sources]
                addresses = [map(operator.add, own, offsets) for own in tops]
                vectors = [[x.load(self.loaded_type, self.lanes) for x in own] for own in addresses]
                return [own[0] if self.prologue is None else f.isa.emit(self.prologue, own) for own in vectors]

            totals = self.accumulate(
                [self.create_identity(f, self.total_type)] * self.vectors, length, load, in_chunks=True
            )
            for column, total in zip(columns, totals, strict=True):
                (result + (block * inner + column) * self.result_type.itemsize).store(total.cast(self.result_type))


@dataclass(frozen=True)
class ReduceRowsKernel(_ReduceKernel):
    """Reduces contiguous rows, which have at least as many elements as the vectors hold.

    Short rows are processed in groups, and share the work of merging their lanes.
    """

    rows: int
    prologue: Expr | None = None  # computes the terms from the sources
    varies_along_rows: tuple[bool, ...] = (True,)  # for each source

    def emit(self, f: FunctionBuilder) -> None:
        result, outer, length = f.read_pointer(), f.read_integer(), f.read_integer()
        sources = [(f.read_pointer(), f.read_integer()) for _ in self.varies_along_rows]
        width, size = self.vectors * self.lanes, self.dtype.itemsize
        steps = (length - 1) >> (width.bit_length() - 1)
        # The end of a row is loaded whole, and may overlap the last step.
        overlap = ((steps + 1) * width - length).cast(INT32)
        is_new = [f.constants(range(n, n + self.lanes), INT32) >= overlap for n in range(0, width, self.lanes)]

        with f.loop(outer, step=self.rows, nonempty=True) as first:
            rows = [minimum(first + n, outer - 1) for n in range(self.rows)]
            row_starts = [[source + row * stride for source, stride in sources] for row in rows]

            def load(position: Vector) -> list[Vector]:
                offsets = [position * size + n * size for n in range(0, width, self.lanes)]
                return [self._load_terms(starts, offset) for starts in row_starts for offset in offsets]

            tails = load(length - width)
            if self.combine in ("add", "mul"):
                neutral = self.create_identity(f, self.loaded_type)
                tails = [select(new, tail, neutral) for new, tail in zip(is_new * self.rows, tails, strict=True)]
            initial = [tail.cast(self.total_type) for tail in tails]
            vectors = self.accumulate(initial, steps, lambda step: load(step * width), self.vectors > 1)
            totals = reduce_rows(vectors, self.rows, self.combine)
            for n, row in enumerate(rows):
                (result + row * self.result_type.itemsize).store(totals.lane(n).cast(self.result_type))

    def _load_terms(self, starts: Sequence[Pointer], offset: Vector) -> Vector:
        vectors = [
            (start + offset).load(self.loaded_type, self.lanes) if varies else start.load(self.dtype).splat(self.lanes)
            for start, varies in zip(starts, self.varies_along_rows, strict=True)
        ]
        terms: Vector = vectors[0] if self.prologue is None else offset.f.isa.emit(self.prologue, vectors)
        return terms


def _get_partial_type(combine: Combine, dtype: DType) -> DType:
    if combine == "add" and dtype.itemsize == 1:
        return np.dtype(f"{dtype.kind}2")
    return get_accumulator_type(combine, dtype)


def collapse_to_three_axes(tensor: MemRef, first: int, stop: int) -> MemRef | None:
    """Return the tensor as [before, axes `first` to `stop`, after], if its strides allow that, with contiguous rows."""
    shape = tensor.shape
    merged = tensor.reshape((math.prod(shape[:first]), math.prod(shape[first:stop]), math.prod(shape[stop:])))
    return merged if merged is not None and merged.index_maps is None and merged.has_contiguous_rows else None


def find_first_free_axis(shape: Shape, runs: Sequence[tuple[int, int]]) -> list[int]:
    """Return the outermost axis outside the runs, if its slices keep the form that `collapse_to_three_axes` needs."""
    free = [axis for axis, size in enumerate(shape) if size != 1 and not any(a <= axis < b for a, b in runs)]
    return free[:1] if free and (len(runs) == 1 or free[0] < min(runs)[0]) else []


@register_lowering(Reduce)
class ReduceLowering(OpLowering):
    def __init__(self, value: Value, context: LoweringContext) -> None:
        super().__init__(value, context)
        shape, self._prologue = value.operands[0].shape, None
        if isinstance(fused := self.primitive, FusedReduce):
            self.name, self.primitive, self._prologue = "reduce", fused.reduce, fused.prologue
        self._runs = _find_runs(shape, self.primitive.axes)
        self.split_axes = sorted({*find_first_free_axis(shape, self._runs), *range(min(self._runs[-1][0], 3))})
        self._is_along_rows = math.prod(shape[self._runs[0][1] :]) == 1
        self.work_size = math.prod(shape)
        self.cycles = estimate_dim(self.work_size) / 8 + (6 * estimate_dim(value.size) if self._is_along_rows else 0)

    def supports_input_layout(self, operand_index: int, operand: MemRef) -> bool:
        merged = collapse_to_three_axes(operand, *self._runs[0])
        return merged is not None and (not self._is_along_rows or merged.strides[1] == merged.dtype.itemsize)

    def emit(self, plan: PlanBuilder, result: MemRef, operands: Sequence[MemRef]) -> None:
        if not result.is_contiguous or not all(collapse_to_three_axes(x, *self._runs[0]) for x in operands):
            axis = next(axis for axis, size in enumerate(result.shape) if size != 1)  # as in a slice of an inner axis
            with plan.loop(result.shape[axis]) as index:
                return self.emit(plan, result.slice(axis, index, 1), self.slice_operands(operands, axis, index, 1))
        for first, stop in self._runs:
            shape = (*operands[0].shape[:first], *[1] * (stop - first), *operands[0].shape[stop:])
            is_last = first == self._runs[-1][0]
            destination = result if is_last else allocate_temporary(TensorType(result.dtype, shape))
            merged = list(filter(None, (collapse_to_three_axes(x, first, stop) for x in operands)))
            assert len(merged) == len(operands)
            with plan.loop(1) if is_last else plan.if_non_negative(destination.size - 1):
                is_along_rows = self._is_along_rows and first == self._runs[0][0]
                if is_along_rows:
                    _emit_rows(plan, self.context, self.primitive.combine, destination, merged, self._prologue)
                else:
                    self._emit_columns(plan, destination, merged)
            operands = [destination]
        return None

    def _emit_columns(self, plan: PlanBuilder, destination: MemRef, sources: Sequence[MemRef]) -> None:
        combine, source, inner = self.primitive.combine, sources[0], sources[0].shape[2]

        def emit_call(lanes: int) -> None:
            vector_count = math.ceil(estimate_dim(inner) / lanes) if is_static(inner) or lanes == widths[0] else 1
            vector_count = math.ceil(vector_count / math.ceil(vector_count / _MAX_COLUMN_VECTORS))
            kernel = ReduceColumnsKernel(combine, source.dtype, lanes, vector_count, self._prologue, len(sources))
            plan.call(kernel, [destination, *source.shape, *(entry for x in sources for entry in (x, *x.strides[:2]))])

        widths = list_widths(inner, self.context.isa.lanes(_get_partial_type(combine, source.dtype)))
        plan.emit_by_size(inner, [(lanes, functools.partial(emit_call, lanes)) for lanes in widths])


@register_lowering(FusedReduce)
def select_fused_reduce_lowering(value: Value, context: LoweringContext) -> OpLowering:
    assert isinstance(value.primitive, FusedReduce)
    is_along_rows = value.rank - 1 in value.primitive.reduce.axes
    return (FusedRowReduceLowering if is_along_rows else ReduceLowering)(value, context)


class FusedRowReduceLowering(OpLowering):
    split_axes = (0, 1, 2)

    def __init__(self, value: Value, context: LoweringContext) -> None:
        super().__init__(value, context)
        self.name, self.work_size = "reduce", math.prod(broadcast_shapes(*(x.shape for x in value.operands)))
        self.cycles = estimate_dim(self.work_size) * len(value.operands) / 8 + 6 * estimate_dim(value.size)

    def supports_input_layout(self, operand_index: int, operand: MemRef) -> bool:
        return operand.has_contiguous_rows and collapse_to_three_axes(operand, 3, 4) is not None

    def slice_operands(self, operands: Sequence[MemRef], axis: int, start: Dim, count: Dim) -> list[MemRef]:
        return [slice_unless_broadcast(x, 4, axis, start, count) for x in operands]

    def emit(self, plan: PlanBuilder, result: MemRef, operands: Sequence[MemRef]) -> None:
        sources = list(filter(None, (collapse_to_three_axes(x, 3, 4) for x in operands)))
        if result.is_contiguous and len(sources) == len(operands):
            fused: FusedReduce = self.primitive
            return _emit_rows(plan, self.context, fused.reduce.combine, result, sources, fused.prologue)
        axis = next(axis for axis, size in enumerate(result.shape) if size != 1)  # as in a slice of an inner axis
        with plan.loop(result.shape[axis]) as index:
            return self.emit(plan, result.slice(axis, index, 1), self.slice_operands(operands, axis, index, 1))


def _emit_rows(
    plan: PlanBuilder,
    context: LoweringContext,
    combine: Combine,
    destination: MemRef,
    sources: Sequence[MemRef],
    prologue: Expr | None = None,
) -> None:
    """The sources are [outer, length, 1], or broadcast to it."""
    dtype, length = sources[0].dtype, next((x.shape[1] for x in sources if x.shape[1] != 1), 1)
    create_kernel = functools.partial(
        ReduceRowsKernel,
        combine,
        dtype,
        prologue=prologue,
        varies_along_rows=tuple(x.shape[1] != 1 or length == 1 for x in sources),
    )
    lanes = context.isa.lanes(_get_partial_type(combine, dtype))
    min_long_length = (2 * _ROW_ACCUMULATORS if dtype.itemsize == 1 else _MAX_SHORT_ROW_VECTORS) * lanes
    kernels = [(min_long_length, create_kernel(lanes, _ROW_ACCUMULATORS, 1))]
    widths = list_widths(length, context.isa.lanes(destination.dtype))
    kernels += [(width, create_kernel(width, 1, _ROW_ACCUMULATORS)) for width in widths]
    arguments: list[MemRef | Dim] = [destination, destination.size, length]
    for source in sources:
        arguments += [source, 0 if source.shape[0] == 1 else source.strides[0]]
    variants = [(minimum, functools.partial(plan.call, kernel, arguments)) for minimum, kernel in kernels]
    fill = functools.partial(emit_fill, plan, context, destination, get_identity_element(combine, destination.dtype))
    plan.emit_by_size(length, [*variants, (0, fill)], may_be_zero=True)


def _find_runs(shape: Shape, axes: Sequence[int]) -> list[tuple[int, int]]:
    """Return the ranges of adjacent reduced axes, the last first. Axes of size 1 do not separate them."""
    runs: list[tuple[int, int]] = []
    for axis in axes:
        if shape[axis] != 1:
            is_adjacent = runs and math.prod(shape[runs[-1][1] : axis]) == 1
            runs.append((runs.pop()[0] if is_adjacent else axis, axis + 1))
    return runs[::-1] or [(axes[0], axes[0] + 1)]
