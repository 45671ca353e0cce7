"""Winograd's products from untransformed weights, which are up to eight times smaller than transformed ones.

The kernel transforms the weights of one panel, one block of steps and one row of planes at a time, so that they stay in
the L1 cache.
"""

import math
from dataclasses import dataclass

from nnjit.compiler.cpu.kernels.gemm.microkernel import create_variables, read_variables
from nnjit.compiler.cpu.kernels.gemm.selection import PanelLayout, get_panel_start
from nnjit.compiler.cpu.kernels.gemm.tile_product import multiply_tile
from nnjit.compiler.cpu.kernels.winograd.algorithms import Algorithm2d
from nnjit.compiler.cpu.plan_ir import Kernel
from nnjit.compiler.llvm.builder import FunctionBuilder, Pointer, Variable, Vector
from nnjit.compiler.weight_format import WeightFormat
from nnjit.support.memory import divide_rounding_up, round_up


@dataclass(frozen=True)
class OnlineProductsKernel(Kernel):
    """A panel of weights is [steps, taps, width, kr]. Each plane has one product, and whole tiles of rows."""

    algorithm: Algorithm2d
    layout: PanelLayout
    tile_rows: int
    depth: int
    channel_count: int
    sum_row_bytes: int
    block_steps: int  # divides the steps of a row
    weight_format: WeightFormat

    def count_scratch_bytes(self) -> int:
        """Return the size of the transformed weights."""
        return len(self.algorithm.horizontal.plane_sizes) * self.block_steps * self.layout.step_bytes

    def emit(self, f: FunctionBuilder) -> None:
        _OnlineProductsEmitter(f, self).emit()


class _OnlineProductsEmitter:
    def __init__(self, f: FunctionBuilder, kernel: OnlineProductsKernel) -> None:
        self._f, self._kernel, self._microkernel = f, kernel, kernel.layout.microkernel
        self._row_count, self._first_panel, self._stop_panel = (f.read_integer() for _ in range(3))
        self._weights, self._scratch = f.read_pointer(), f.read_pointer()
        self._inputs, self._input_plane_bytes = f.read_pointer(), f.read_integer()
        self._sums, self._sum_plane_bytes = f.read_pointer(), f.read_integer()
        self._input_row_bytes = kernel.depth * self._microkernel.activation_type.itemsize
        self._lanes = f.isa.lanes(self._microkernel.weight_type)
        self._plane_weight_bytes = kernel.block_steps * kernel.layout.step_bytes
        self._tap_bytes = kernel.weight_format.count_bytes(kernel.layout.vector_count * self._lanes)
        self._stored_step_bytes = math.prod(x.tap_count for x in kernel.algorithm) * self._tap_bytes

    def emit(self) -> None:
        f, kernel, microkernel, width = self._f, self._kernel, self._microkernel, self._kernel.layout.width
        block_bytes, panel_steps = kernel.block_steps * microkernel.step_bytes, kernel.depth // microkernel.kr
        with f.loop(self._stop_panel, self._first_panel, nonempty=True) as panel:
            weights = Variable(self._weights + panel * (panel_steps * self._stored_step_bytes))
            sums = self._sums + get_panel_start(panel, width, kernel.channel_count) * microkernel.sum_type.itemsize
            with f.loop(self._input_row_bytes, step=block_bytes, nonempty=True) as offset:
                self._multiply_block(self._inputs + offset, weights.value, sums, adds_previous=offset > 0)
                weights.value += kernel.block_steps * self._stored_step_bytes

    def _multiply_block(self, inputs: Pointer, weights: Pointer, sums: Pointer, adds_previous: Vector) -> None:
        """Each plane prefetches a part of the next block's weights."""
        f, kernel = self._f, self._kernel
        stored_bytes = kernel.block_steps * self._stored_step_bytes
        plane_row_count = len(kernel.algorithm.vertical.plane_sizes)
        prefetch_bytes = round_up(divide_rounding_up(stored_bytes, kernel.algorithm.product_count))
        plane_inputs, plane_sums, prefetch_address = Variable(inputs), Variable(sums), Variable(weights + stored_bytes)
        with f.loop(plane_row_count, nonempty=True) as plane_row:
            for index in range(plane_row_count):
                with f.if_then(plane_row.equal(index)):
                    self._transform_weights(weights, index)
            with f.loop(kernel.count_scratch_bytes(), step=self._plane_weight_bytes, nonempty=True) as offset:
                prefetch_address.value.prefetch(prefetch_bytes)
                prefetch_address.value += prefetch_bytes
                with f.loop(self._row_count, step=kernel.tile_rows, nonempty=True) as row:
                    tile_inputs = plane_inputs.value + row * self._input_row_bytes
                    tile_sums = plane_sums.value + row * kernel.sum_row_bytes
                    self._add_tile(tile_inputs, self._scratch + offset, tile_sums, adds_previous)
                plane_inputs.value += self._input_plane_bytes
                plane_sums.value += self._sum_plane_bytes

    def _transform_weights(self, block: Pointer, plane_row: int) -> None:
        """LLVM removes the arithmetic of the other rows of planes."""
        f, kernel, (vertical, horizontal) = self._f, self._kernel, self._kernel.algorithm
        format, dtype = kernel.weight_format, self._microkernel.weight_type
        with f.loop(kernel.block_steps, nonempty=True) as step:
            for index in range(kernel.layout.vector_count):
                source = block + (step * self._stored_step_bytes + format.count_bytes(index * self._lanes))
                offsets = range(0, self._stored_step_bytes, self._tap_bytes)
                taps = [format.load(source + offset, self._lanes, dtype) for offset in offsets]
                columns = [taps[j :: horizontal.tap_count] for j in range(horizontal.tap_count)]
                row = [vertical.transform_weights(*column)[plane_row] for column in columns]
                destination = self._scratch + (step * kernel.layout.step_bytes + index * f.isa.vector_bytes)
                for j, vector in enumerate(horizontal.transform_weights(*row)):
                    (destination + j * self._plane_weight_bytes).store(vector)

    def _add_tile(self, inputs: Pointer, weights: Pointer, sums: Pointer, adds_previous: Vector) -> None:
        f, kernel, microkernel = self._f, self._kernel, self._microkernel
        vector_count = kernel.layout.vector_count
        row_offsets = [self._input_row_bytes * index for index in range(kernel.tile_rows)]
        for offset in row_offsets:
            (inputs + self._input_plane_bytes + offset).prefetch(kernel.block_steps * microkernel.step_bytes)
        totals = create_variables(microkernel.create_accumulators(f, kernel.tile_rows, vector_count, None))
        multiply_tile(kernel.layout, totals, inputs, row_offsets, weights, kernel.block_steps)
        block_sums = microkernel.separate_rows(microkernel.extract_sums(read_variables(totals), 0, vector_count))
        results = create_variables(block_sums)
        destinations = [sums + kernel.sum_row_bytes * index for index in range(kernel.tile_rows)]
        with f.if_then(adds_previous):
            for destination, row in zip(destinations, results, strict=True):
                previous_sums = destination.iterate_vectors(microkernel.sum_type, len(row))
                for total, previous in zip(row, previous_sums, strict=True):
                    total.value += previous
        for destination, row_sums in zip(destinations, read_variables(results), strict=True):
            destination.store_vectors(row_sums)
