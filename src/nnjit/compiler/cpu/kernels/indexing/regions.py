"""Sums and maxima over the points of each bin of a region, with a run of channels held in registers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, NamedTuple

from nnjit.compiler.cpu.lowering import LoweringContext, OpLowering, register_lowering
from nnjit.compiler.cpu.memref import MemRef
from nnjit.compiler.cpu.plan_ir import Kernel, PlanBuilder
from nnjit.compiler.llvm.builder import FunctionBuilder, Pointer, Variable, Vector
from nnjit.ir import FLOAT32, INT32, Dim, DType, Value
from nnjit.ir.symbolic import estimate_dim
from nnjit.prims import clamp, maximum, minimum, round_away, select
from nnjit.prims.reductions import get_identity_element
from nnjit.prims.regions import WEIGHT_STEP, RegionReduce

_ACCUMULATORS = 8  # with the four weights, these fit in 16 registers
_WORD = 4  # bytes in an element of any operand


class _Point(NamedTuple):
    """Along one axis: the byte offsets of the pixels on either side, and the weight of the second."""

    lower: Vector
    upper: Vector
    fraction: Vector


class _Bin(NamedTuple):
    """The sample points of a bin along one axis."""

    first: Vector
    spacing: Vector
    sample_count: Vector
    last_pixel: Vector
    pitch: Vector

    @contextmanager
    def iterate_points(self) -> Iterator[_Point]:
        f = self.first.f
        with f.loop(f.to_index(self.sample_count)) as k:
            position = self.first + self.spacing * k.cast(INT32).cast(FLOAT32)
            inside = select(position > 0, minimum(position, self.last_pixel.cast(FLOAT32)), 0)
            lower = minimum(f.isa.convert(inside, self.last_pixel.dtype), self.last_pixel)
            upper = minimum(lower + 1, self.last_pixel)
            yield _Point(lower * self.pitch, upper * self.pitch, inside - lower.cast(FLOAT32))


class _Axis:
    """Takes its arguments: the three parts of `Points`, the number of bins, and the image's size and pitch."""

    def __init__(self, f: FunctionBuilder) -> None:
        self._first, self._spacing, self._number = f.read_pointer(), f.read_pointer(), f.read_pointer()
        self.bins, self.size, self.pitch = f.read_integer(), f.read_integer(), f.read_integer()

    @contextmanager
    def iterate_bins(self, region: Vector) -> Iterator[_Bin]:
        with region.f.loop((region + 1) * self.bins, start=region * self.bins) as index:
            first, spacing = ((part + index * _WORD).load(FLOAT32) for part in (self._first, self._spacing))
            yield _Bin(first, spacing, (self._number + index * _WORD).load(INT32), self.size - 1, self.pitch)


@dataclass(frozen=True)
class RegionKernel(Kernel):
    combine: Literal["add", "max"]
    dtype: DType
    channels: int

    def emit(self, f: FunctionBuilder) -> None:
        result, x, batches = Variable(f.read_pointer()), f.read_pointer(), f.read_pointer()
        regions, images = f.read_integer(), f.read_integer()
        rows, columns = _Axis(f), _Axis(f)
        run = _ACCUMULATORS * f.isa.lanes(self.dtype)
        tail_channels = self.channels % run
        with f.loop(regions) as region:
            batch = clamp(f.to_index((batches + region * _WORD).load(INT32)), 0, images - 1)
            image = x + batch * rows.size * rows.pitch
            with rows.iterate_bins(region) as row, columns.iterate_bins(region) as column:
                aligned_bytes = (self.channels - tail_channels) * _WORD
                if aligned_bytes:
                    with f.loop(aligned_bytes, step=run * _WORD) as offset:
                        self._reduce(f, result.value + offset, image + offset, row, column, run)
                if tail_channels:
                    self._reduce(f, result.value + aligned_bytes, image + aligned_bytes, row, column, tail_channels)
                result.value += self.channels * _WORD

    def _reduce(
        self, f: FunctionBuilder, result: Pointer, image: Pointer, row: _Bin, column: _Bin, channels: int
    ) -> None:
        lanes = f.isa.lanes(self.dtype)
        initial = f.constant(get_identity_element(self.combine, self.dtype), self.dtype, lanes)
        totals = {start: Variable(initial) for start in range(0, channels, lanes)}
        with row.iterate_points() as y, column.iterate_points() as x:
            corners = [image + (row_offset + column_offset) for row_offset in y[:2] for column_offset in x[:2]]
            weights = self._compute_weights(y, x, lanes) if self.combine == "add" else []
            for start, total in totals.items():
                pixels = [(corner + start * _WORD).load(self.dtype, lanes, channels - start) for corner in corners]
                if self.combine == "add":
                    products = [weight * pixel for weight, pixel in zip(weights, pixels, strict=True)]
                    total.value += sum(products[1:], products[0])
                else:
                    total.value = maximum(total.value, pixels[0])
        for start, total in totals.items():
            (result + start * _WORD).store(total.value, channels - start)

    def _compute_weights(self, y: _Point, x: _Point, lanes: int) -> list[Vector]:
        """Return the weights of the four corners, computed in one vector."""
        vertical, horizontal = ((1 - point.fraction).splat(2).with_lane(1, point.fraction) for point in (y, x))
        weights = vertical.shuffle([0, 0, 1, 1]) * horizontal.shuffle([0, 1, 0, 1])
        if self.dtype == INT32:
            weights = weights.f.isa.convert(round_away(weights / WEIGHT_STEP), INT32)
        return [weights.shuffle([corner] * lanes) for corner in range(4)]


@register_lowering(RegionReduce)
class RegionLowering(OpLowering):
    split_axes = (0,)

    def __init__(self, value: Value, context: LoweringContext) -> None:
        super().__init__(value, context)
        self.cycles = estimate_dim(value.size) * 16 / context.isa.lanes(value.dtype)  # at about four points to a bin

    def slice_operands(self, operands: Sequence[MemRef], axis: int, start: Dim, count: Dim) -> list[MemRef]:
        return [operands[0], *super().slice_operands(operands[1:], axis, start, count)]

    def emit(self, plan: PlanBuilder, result: MemRef, operands: Sequence[MemRef]) -> None:
        x, batches, *points = operands
        images, height, width, channels = x.shape
        rows: list[MemRef | int] = [*points[:3], result.shape[1], height, width * channels * _WORD]
        columns: list[MemRef | int] = [*points[3:], result.shape[2], width, channels * _WORD]
        kernel = RegionKernel(self.primitive.combine, x.dtype, int(channels))
        plan.call(kernel, [result, x, batches, result.shape[0], images, *rows, *columns])
