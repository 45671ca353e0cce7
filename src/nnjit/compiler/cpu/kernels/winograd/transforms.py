"""The kernels that transform tiles of the input to products' operands, and planes of sums to the result.

Tiles are numbered consecutively across rows and images. One at an edge repeats the last row or column.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nnjit.compiler.cpu.kernels.epilogue import Epilogue, EpilogueWriter, PixelOffsets
from nnjit.compiler.cpu.kernels.loop_nest import emit_overlapping_steps
from nnjit.compiler.cpu.kernels.winograd.algorithms import Algorithm2d, list_planes
from nnjit.compiler.cpu.plan_ir import Kernel
from nnjit.compiler.llvm.builder import FunctionBuilder, Pointer, Variable, Vector, divide_unsigned
from nnjit.ir import FLOAT32, INT16, DType
from nnjit.prims import minimum, select

_MAX_UNROLLED_PIXELS = 4


class _Tile(NamedTuple):
    position: Vector  # in this call
    image: Vector
    top: Vector  # of its outputs
    left: Vector


class _TileRange:
    """Reads the first tile's number, the count of tiles, and the result's height and width."""

    def __init__(self, f: FunctionBuilder, algorithm: Algorithm2d) -> None:
        self._f, self._steps = f, [x.output_count for x in algorithm]
        self._first, self._count, self.height, self.width = (f.read_integer() for _ in range(4))

    @contextmanager
    def iterate(self) -> Iterator[_Tile]:
        f, (tile_height, tile_width) = self._f, self._steps

        tile_rows, tile_columns = (
            divide_unsigned(self.height + (tile_height - 1), tile_height),
            divide_unsigned(self.width + (tile_width - 1), tile_width),
        )
        line = divide_unsigned(self._first, tile_columns)
        image = Variable(divide_unsigned(line, tile_rows))
        top, left = (
            Variable((line - image.value * tile_rows) * tile_height),
            Variable((self._first - line * tile_columns) * tile_width),
        )
        with f.loop(self._count, nonempty=True) as position:
            yield _Tile(position, image.value, top.value, left.value)
            left.value += tile_width
            with f.if_then(left.value >= self.width):
                left.value, top.value = f.constant(0), top.value + tile_height
                with f.if_then(top.value >= self.height):
                    top.value, image.value = f.constant(0), image.value + 1


class _Image(NamedTuple):
    address: Pointer
    image_stride: Vector
    row_stride: Vector
    column_stride: Vector

    @classmethod
    def read(cls, f: FunctionBuilder) -> _Image:
        return cls(f.read_pointer(), f.read_integer(), f.read_integer(), f.read_integer())


@dataclass(frozen=True)
class InputTransformKernel(Kernel):
    """Writes [products, tiles, channels]."""

    algorithm: Algorithm2d
    dtype: DType
    lanes: int

    def emit(self, f: FunctionBuilder) -> None:
        tiles, x = _TileRange(f, self.algorithm), _Image.read(f)
        destination, product_stride, channel_count = f.read_pointer(), f.read_integer(), f.read_integer()
        operand_type = FLOAT32 if self.dtype == FLOAT32 else INT16
        with tiles.iterate() as tile:
            indices = []
            for axis, start, size in zip(self.algorithm, tile[2:], (tiles.height, tiles.width), strict=True):
                last = (size - 1) * axis.stride + (axis.tap_count - 1)
                first = start * axis.stride
                indices.append(
                    [first + n if n < axis.tap_count else minimum(first + n, last) for n in range(axis.input_count)]
                )
            rows = [x.address + (tile.image * x.image_stride + row * x.row_stride) for row in indices[0]]
            columns = [column * x.column_stride for column in indices[1]]
            with emit_overlapping_steps(channel_count, self.lanes) as channel:
                offsets = [column + channel * self.dtype.itemsize for column in columns]
                pixels = [[(row + n).load(self.dtype, self.lanes).cast(operand_type) for n in offsets] for row in rows]
                grid = self.algorithm.apply("transform_input", pixels)
                address = destination + (tile.position * channel_count + channel) * operand_type.itemsize
                for i, j in (product for plane in list_planes(self.algorithm) for product in plane.products):
                    address.store(grid[i][j])
                    address += product_stride


@dataclass(frozen=True)
class OutputTransformKernel(Kernel):
    """Reads a range of channels of [planes, tiles, channels], and applies the epilogue."""

    algorithm: Algorithm2d
    dtype: DType
    lanes: int
    epilogue: Epilogue

    def emit(self, f: FunctionBuilder) -> None:
        tiles, (tile_height, tile_width) = _TileRange(f, self.algorithm), (x.output_count for x in self.algorithm)
        source, plane_stride = f.read_pointer(), f.read_integer()
        channel_count, first_channel, stop_channel = (f.read_integer() for _ in range(3))
        direct = _DirectConvolution(f, self, tiles) if self.dtype == FLOAT32 else None
        strides = [[f.read_integer() for _ in range(3)] for _ in range(self.epilogue.pixel_tensor_count)]
        writer = EpilogueWriter(f, self.epilogue, self.lanes, self.lanes)
        pixel_count = tile_height * tile_width
        table = f.allocate_stack(8 * pixel_count * len(strides))

        def get_offsets(pixel: Vector | int) -> PixelOffsets:
            return [(table + (pixel + n * pixel_count) * 8).load() for n in range(len(strides))]

        with writer.set_rounding_mode(), tiles.iterate() as tile:
            for n, (by_image, by_row, by_column) in enumerate(strides):
                row_offsets = [
                    tile.image * by_image + minimum(tile.top + i, tiles.height - 1) * by_row for i in range(tile_height)
                ]
                column_offsets = [minimum(tile.left + j, tiles.width - 1) * by_column for j in range(tile_width)]
                for pixel, (i, j) in enumerate(np.ndindex(tile_height, tile_width)):
                    (table + (pixel + n * pixel_count) * 8).store(row_offsets[i] + column_offsets[j])
            with f.loop(stop_channel, first_channel, self.lanes, nonempty=True) as position:
                channel = minimum(position, stop_channel - self.lanes)
                sums = self._load_sums(
                    source + (tile.position * channel_count + channel) * self.dtype.itemsize, plane_stride
                )
                sums = direct.replace_non_finite(sums, tile, channel) if direct else sums
                writer.seek(channel)
                is_rolled = pixel_count > _MAX_UNROLLED_PIXELS
                writer.store_tile(get_offsets, [[total] for total in sums], is_reversed=True, is_rolled=is_rolled)

    def _load_sums(self, address: Pointer, plane_stride: Vector) -> list[Vector]:
        planes = {}
        for plane in list_planes(self.algorithm):
            planes[plane.position] = address.load(self.dtype, self.lanes)
            address += plane_stride
        row_count, column_count = (len(x.plane_sizes) for x in self.algorithm)
        grid = [[planes[i, j] for j in range(column_count)] for i in range(row_count)]
        sums = [total for row in self.algorithm.apply("transform_output", grid) for total in row]
        if self.dtype == FLOAT32:
            return sums
        # The sums are exact modulo 2**32, so the divisor's odd part has an inverse.
        shift = count_lost_bits(self.algorithm)
        inverse = np.uint32(pow(self.algorithm.divisor >> shift, -1, 2**32)).view(np.int32)
        return [(total * int(inverse) if inverse != 1 else total) >> shift for total in sums]


def count_lost_bits(algorithm: Algorithm2d) -> int:
    """Return how many high bits of int32 the sums must leave free."""
    return (algorithm.divisor & -algorithm.divisor).bit_length() - 1


class _DirectConvolution:
    """Differences of infinities are NaN, so a sum that is not finite is computed again from its own window.

    Reads the input, the counts of its channels and of outputs, and the weights as [height, width, channels, outputs].
    """

    def __init__(self, f: FunctionBuilder, kernel: OutputTransformKernel, tiles: _TileRange) -> None:
        self._f, self._kernel, self._tiles, self._x = f, kernel, tiles, _Image.read(f)
        self._channel_count, self._output_count, self._weights = f.read_integer(), f.read_integer(), f.read_pointer()

    def replace_non_finite(self, sums: Sequence[Vector], tile: _Tile, channel: Vector) -> list[Vector]:
        f, lanes, (vertical, horizontal) = self._f, self._kernel.lanes, self._kernel.algorithm
        results, vector_bytes = list(map(Variable, sums)), lanes * FLOAT32.itemsize
        with f.if_then((~(abs(sum(sums[1:], sums[0])) < math.inf)).any()):
            spilled = f.allocate_stack(len(sums) * vector_bytes)
            for n, total in enumerate(sums):
                (spilled + n * vector_bytes).store(total)
            with f.loop(vertical.output_count, nonempty=True) as i, f.loop(horizontal.output_count, nonempty=True) as j:
                row, column = (
                    minimum(tile.top + i, self._tiles.height - 1),
                    minimum(tile.left + j, self._tiles.width - 1),
                )
                slot = spilled + (i * horizontal.output_count + j) * vector_bytes
                fast, exact = slot.load(FLOAT32, lanes), self._convolve(tile.image, row, column, channel)
                slot.store(select(abs(fast) < math.inf, fast, exact))
            for n, result in enumerate(results):
                result.value = (spilled + n * vector_bytes).load(FLOAT32, lanes)
        return [result.value for result in results]

    def _convolve(self, image: Vector, row: Vector, column: Vector, channel: Vector) -> Vector:
        f, x, lanes, (vertical, horizontal) = self._f, self._x, self._kernel.lanes, self._kernel.algorithm
        total, weights = Variable(f.constant(0, FLOAT32, lanes)), Variable(self._weights + channel * FLOAT32.itemsize)
        with f.loop(vertical.tap_count, nonempty=True) as i, f.loop(horizontal.tap_count, nonempty=True) as j:
            offset = (row * vertical.stride + i) * x.row_stride + (column * horizontal.stride + j) * x.column_stride
            pixel = x.address + (image * x.image_stride + offset)
            with f.loop(self._channel_count, nonempty=True) as index:
                total.value += (pixel + index * FLOAT32.itemsize).load(FLOAT32) * weights.value.load(FLOAT32, lanes)
                weights.value += self._output_count * FLOAT32.itemsize
        result: Vector = total.value
        return result
