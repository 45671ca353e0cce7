"""Lowers a convolution to two transforms and a batch of matrix products, for one chunk of tiles at a time."""

import itertools
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np

from nnjit import prims
from nnjit.compiler.cpu.kernels.epilogue import Epilogue
from nnjit.compiler.cpu.kernels.gemm.kernel import MAX_PREFETCH_TILES, MIN_PREFETCHED_BYTES, SEGMENT_BYTES, GemmKernel
from nnjit.compiler.cpu.kernels.gemm.packing import PanelShape, count_panel_bytes, pack_weights
from nnjit.compiler.cpu.kernels.indirection import Span, count_partitions, select_span
from nnjit.compiler.cpu.kernels.prefetching import PrefetchRange, prefers_range_prefetch
from nnjit.compiler.cpu.kernels.widths import round_down_to_power_of_two
from nnjit.compiler.cpu.kernels.windowed import WindowedOpLowering
from nnjit.compiler.cpu.kernels.winograd.algorithms import TransformWeights, list_planes
from nnjit.compiler.cpu.kernels.winograd.selection import WinogradPlan
from nnjit.compiler.cpu.kernels.winograd.transforms import InputTransformKernel, OutputTransformKernel
from nnjit.compiler.cpu.lowering import LoweringContext
from nnjit.compiler.cpu.memref import MemRef, allocate_temporary
from nnjit.compiler.cpu.plan_ir import PlanBuilder
from nnjit.compiler.weight_format import WeightFormat
from nnjit.ir import FLOAT32, INT16, INT64, UINT8, Dim, DType, TensorType, Value, apply, argument
from nnjit.ir.symbolic import estimate_dim, get_upper_bound, max_dim, min_dim
from nnjit.prims.contractions import Convolution
from nnjit.support.memory import ALIGNMENT, divide_rounding_up, round_up

_CYCLES_PER_INPUT_VECTOR = 4


class Chunk(NamedTuple):
    """The products of some tiles by some panels."""

    products: MemRef  # the transformed inputs
    sums: MemRef
    row_count: Dim
    panels: tuple[Dim, Dim]
    next_input: PrefetchRange | None  # an online transform has one chunk for each image, and ignores it


class WinogradLowering(WindowedOpLowering):
    def __init__(self, value: Value, anchor: Convolution, context: LoweringContext, winograd: WinogradPlan) -> None:
        super().__init__(value, context, anchor.window, [], extracts_bias=False)
        self._winograd, (algorithm, layout, *_) = winograd, winograd
        self._sum_type, self._operand_type = anchor.dtype, FLOAT32 if anchor.dtype == FLOAT32 else INT16
        weights = value.operands[1]
        self._output_count, self._channel_count = weights.shape[0], weights.shape[3]
        self._shape, self._format = (
            PanelShape.from_layout(layout),
            WeightFormat.from_dtype(layout.microkernel.weight_type),
        )
        self.name, self.weight_bytes = "winograd", self.store_weights(weights)
        self._plain_weights = (
            context.constants.add_value(prims.move_axis(weights, 0, 3)) if anchor.dtype == FLOAT32 else None
        )
        self.work_size = self.multiply_adds = (
            self._count_tiles(value.shape) * algorithm.product_count * self._output_count * self._channel_count
        )
        self.cycles = winograd.cycles + estimate_dim(value.size) / context.isa.lanes(FLOAT32) * self.epilogue.cost / 3
        input_vectors = estimate_dim(self.work_size) / self._output_count / context.isa.lanes(self._operand_type)
        self.input_cycles = _CYCLES_PER_INPUT_VECTOR * input_vectors
        self.channel_partition_count = divide_rounding_up(self._output_count, layout.width)

    def store_weights(self, weights: Value) -> int:
        """Return their size in bytes."""
        self._weights = self.pack_products(apply(TransformWeights(self._winograd.algorithm), weights))
        return int(self._weights.buffer.nbytes)

    def pack_products(self, weights: Value) -> MemRef:
        """`weights` is [outputs, products, depth]."""
        return MemRef(
            pack_weights(self.context, weights, 1, weights.shape[2], self._shape, self._format), UINT8, (), ()
        )

    def count_prefetch_tiles(self, products: MemRef) -> int:
        tile_count = divide_rounding_up(estimate_dim(products.shape[1]), self._winograd.tile.row_count)
        return min(tile_count, MAX_PREFETCH_TILES) if self.weight_bytes >= MIN_PREFETCHED_BYTES else 0

    def get_slice_alignment(self, axis: int) -> int:
        return self._winograd.algorithm[axis - 1].output_count if axis else 1

    def emit(self, plan: PlanBuilder, result: MemRef, operands: Sequence[MemRef]) -> None:
        self.emit_channel_partition(plan, result, operands, 0, self.channel_partition_count)

    def emit_channel_partition(
        self, plan: PlanBuilder, result: MemRef, operands: Sequence[MemRef], start: Dim, stop: Dim
    ) -> None:
        self._emit_tiles(plan, result, operands, (0, self._count_tiles(result.shape)), (start, stop))

    def count_pixel_partitions(self, result: MemRef) -> int:
        return count_partitions(self._count_tiles(result.shape), self._winograd.tile.row_count)

    def emit_pixel_partition(
        self, plan: PlanBuilder, result: MemRef, operands: Sequence[MemRef], start: Dim, stop: Dim
    ) -> None:
        span = select_span(plan, self._count_tiles(result.shape), self._winograd.tile.row_count, start, stop)
        self._emit_tiles(plan, result, operands, span, (0, self.channel_partition_count))

    def _emit_tiles(
        self, plan: PlanBuilder, result: MemRef, operands: Sequence[MemRef], span: Span, panels: tuple[Dim, Dim]
    ) -> None:
        algorithm, layout, tile, max_tiles, *_ = self._winograd
        (x, *extras), isa, (first_tile, tile_count) = operands, self.context.isa, span
        chunk_size = int(min(max_tiles, get_upper_bound(tile_count)))
        capacity = round_up(chunk_size, tile.row_count)
        if get_upper_bound(tile_count) > max_tiles:
            chunk_count = max_dim(divide_rounding_up(tile_count, max_tiles), 1)
            chunk_size = plan.assign(
                round_up(divide_rounding_up(tile_count, chunk_count), tile.row_count), 1, max_tiles
            )
        products = _allocate_planes(algorithm.product_count, capacity, self._channel_count, self._operand_type)
        all_sums = _allocate_planes(len(list_planes(algorithm)), capacity, self.count_group_channels(), self._sum_type)
        input_lanes = round_down_to_power_of_two(self._channel_count, isa.lanes(self._operand_type))
        output_lanes = round_down_to_power_of_two(layout.width, isa.lanes(self._sum_type))
        tensors = self.epilogue.list_pixel_tensors(result, extras)
        with plan.loop(tile_count, step=chunk_size) as first:
            count = min_dim(chunk_size, tile_count - first)
            tiles: list[MemRef | Dim] = [first_tile + first, count, *result.shape[1:3]]
            image: list[MemRef | Dim] = [x, *x.strides[:3]]
            plan.call(
                InputTransformKernel(algorithm, x.dtype, input_lanes),
                [*tiles, *image, products, products.strides[0], self._channel_count],
            )
            next_input = self._find_new_rows(x, result, first_tile + first + count, chunk_size)
            with self.iterate_panel_groups(plan, all_sums, panels) as (sums, (start, stop)):
                # Surplus rows hold stale values, and their sums are not read.
                row_count = max_dim(count, tile.row_count)
                self.emit_products(plan, Chunk(products, sums, row_count, (start, stop), next_input))
                arguments = [*tiles, sums, sums.strides[0], sums.shape[2]]
                arguments += [start * layout.width, min_dim(stop * layout.width, self._output_count)]
                if self._plain_weights:
                    arguments += [*image, self._channel_count, self._output_count, self._plain_weights]
                arguments += [stride for tensor in tensors for stride in tensor.strides[:3]]
                plan.call(
                    OutputTransformKernel(algorithm, self._sum_type, output_lanes, self.epilogue),
                    [*arguments, *self.list_epilogue_arguments(tensors, extras)],
                )

    def _find_new_rows(self, x: MemRef, result: MemRef, first_tile: Dim, tile_count: Dim) -> PrefetchRange | None:
        """Return the rows of `x` that these tiles are the first to read, or None if they need no prefetch."""
        if not prefers_range_prefetch(x, self.context.isa):
            return None
        vertical, horizontal = self._winograd.algorithm
        tile_columns = max_dim(divide_rounding_up(result.shape[2], horizontal.output_count), 1)
        start, stop = (divide_rounding_up(index, tile_columns) for index in (first_tile, first_tile + tile_count))
        row_step = vertical.output_count * vertical.stride
        rows = x.slice(1, (start - 1) * row_step + vertical.input_count, (stop - start) * row_step)
        return PrefetchRange(rows, rows.shape[1] * x.strides[1])

    def count_group_channels(self) -> int:
        """Return how many channels of sums are held until their transform."""
        return self._output_count

    def iterate_panel_groups(
        self, plan: PlanBuilder, sums: MemRef, panels: tuple[Dim, Dim]
    ) -> AbstractContextManager[tuple[MemRef, tuple[Dim, Dim]]]:
        """Yield the address that each group's sums would have at channel 0, and its first and stop panel."""
        return nullcontext((sums, panels))

    def emit_products(self, plan: PlanBuilder, chunk: Chunk) -> None:
        products, sums, row_count, panels, next_input = chunk
        algorithm, layout, tile, *_ = self._winograd
        row_bytes, depth = products.strides[1], self._channel_count
        run_bytes = count_panel_bytes(depth, depth, self._shape, self._format)
        step_count = depth // self._shape.kr
        unroll = layout.microkernel.select_unroll(step_count, tile.row_count, layout.vector_count)
        tile_count = self.count_product_tiles(row_count, panels)
        plane_sizes, first_product, first_plane = [len(plane.products) for plane in list_planes(algorithm)], 0, 0
        for size, planes in itertools.groupby(plane_sizes):
            plane_count, has_segments = len(list(planes)), max(plane_sizes) > 1
            kernel = GemmKernel(
                layout,
                tile,
                unroll,
                Epilogue(argument(0, self._sum_type), ()),
                (False, False),
                self._format,
                has_segments=has_segments,
                prefetch_tiles=self.count_prefetch_tiles(products),
                is_batched=True,
                prefetches_range=next_input is not None,
            )
            arguments: list[MemRef | Dim] = [row_count, row_count, self._output_count, *panels]
            arguments += [products.select(0, first_product), self._weights._replace(offset=first_product * run_bytes)]
            arguments += [algorithm.product_count * run_bytes, size * SEGMENT_BYTES if has_segments else row_bytes]
            arguments += [row_bytes, sums.strides[1]]
            if has_segments:
                segments = np.array([(index, 0, row_bytes) for index in range(size)], INT64)
                arguments += [self.context.constants.add_array(segments), products.strides[0]]
            if next_input:
                arguments += next_input.list_arguments(first_plane, len(plane_sizes), tile_count)
            arguments += [
                sums.select(0, first_plane),
                plane_count,
                size * products.strides[0],
                size * run_bytes,
                sums.strides[0],
            ]
            plan.call(kernel, arguments)
            first_product, first_plane = first_product + size * plane_count, first_plane + plane_count

    def count_product_tiles(self, row_count: Dim, panels: tuple[Dim, Dim]) -> Dim:
        """Return the number of register tiles in one plane's matrix product."""
        return divide_rounding_up(row_count, self._winograd.tile.row_count) * (panels[1] - panels[0])

    def _count_tiles(self, shape: Sequence[Dim]) -> Dim:
        sizes = [x.output_count for x in self._winograd.algorithm]
        return shape[0] * math.prod(map(divide_rounding_up, shape[1:3], sizes))


def _allocate_planes(plane_count: int, row_count: int, column_count: int, dtype: DType) -> MemRef:
    """Planes are an odd number of cache lines apart, so that they do not compete for one set of the cache."""
    row_bytes = column_count * dtype.itemsize
    plane_bytes = round_up(row_count * row_bytes) | ALIGNMENT
    buffer = allocate_temporary(TensorType(UINT8, (plane_count * plane_bytes,))).buffer
    return MemRef(buffer, dtype, (plane_count, row_count, column_count), (plane_bytes, row_bytes, dtype.itemsize))
