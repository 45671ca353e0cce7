"""Multiplies one row of int8 by any int8 weights on AVX2, without widening either.

`vpmaddubsw` multiplies unsigned by signed bytes, and saturates the sum of each pair of products at int16. Here it takes
`|x|`, and `w` or, where `x` is negative, `~w`. A pair then lies in [-32768, 32512]. Since `|x| * ~w = x * w + x` for a
negative `x`, every channel's sum is off by the sum of the row's negative elements, which the kernel subtracts.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from nnjit.compiler.cpu.kernels.epilogue import Epilogue, EpilogueWriter
from nnjit.compiler.cpu.kernels.gemm.kernel import SEGMENT_BYTES, iterate_panel_groups
from nnjit.compiler.cpu.kernels.gemm.microkernel import add_byte_products, create_variables, read_variables
from nnjit.compiler.cpu.kernels.gemm.selection import get_panel_start
from nnjit.compiler.cpu.plan_ir import Kernel
from nnjit.compiler.llvm.builder import FunctionBuilder, Pointer, Variable, Vector
from nnjit.ir import FLOAT32, INT8, INT32

_STEP_DEPTH, _LANES, _VECTOR_BYTES = 4, 8, 32


@dataclass(frozen=True)
class MatvecKernel(Kernel):
    """The panels and the table of segments are those of `GemmKernel`. Scratch memory has twice the row's bytes."""

    width: int  # of a panel
    panel_count: int  # in a tile
    epilogue: Epilogue

    def emit(self, f: FunctionBuilder) -> None:
        channel_count, first_panel, stop_panel, depth, panel_bytes = (f.read_integer() for _ in range(5))
        weights, magnitudes, x, segments = (f.read_pointer() for _ in range(4))
        table_bytes, window_row_stride = f.read_integer(), f.read_integer()
        writer = EpilogueWriter(f, self.epilogue, self.width, _LANES)
        output, negative_sums = Variable(magnitudes), Variable(f.constant(0, INT32, _LANES))
        with f.loop(table_bytes, step=SEGMENT_BYTES, nonempty=True) as position:
            window_row, start, stop = ((segments + position + offset).load() for offset in (0, 8, 16))
            _split_signs(x + (window_row * window_row_stride + start), stop - start, output, depth, negative_sums)
        error = negative_sums.value
        for distance in (4, 2, 1):
            error += error.shuffle([lane ^ distance for lane in range(_LANES)])

        with writer.set_rounding_mode(), iterate_panel_groups(first_panel, stop_panel, self.panel_count) as panels:
            channels, biases = [get_panel_start(panel, self.width, channel_count) for panel in panels], []
            for channel in channels:
                writer.seek(channel)
                biases.append(writer.load_initial_sums(INT32))
            sums = _accumulate(biases, magnitudes, depth, [weights + panel * panel_bytes for panel in panels])
            for channel, totals in zip(channels, sums, strict=True):
                writer.seek(channel)
                writer.store_pixels([([0] * self.epilogue.pixel_tensor_count, [total - error for total in totals])])


def _split_signs(source: Pointer, length: Vector, output: Variable, depth: Vector, negative_sums: Variable) -> None:
    """Append the elements' magnitudes to `output`, and their sign masks `depth` bytes after that."""
    start: Vector | int = 0
    for width in (_VECTOR_BYTES, _STEP_DEPTH):
        stop = length & -width
        with source.f.loop(stop, start, width) as position:
            x = (source + position).load(INT32, _LANES, width // _STEP_DEPTH).view(INT8)
            magnitudes, masks = abs(x), x >> 7
            negative_sums.value = add_byte_products(negative_sums.value, [magnitudes], [masks])
            output.value.store(magnitudes.part(0, width))
            (output.value + depth).store(masks.part(0, width))
            output.value += width
        start = stop


def _accumulate(
    initial: Sequence[Sequence[Vector]], magnitudes: Pointer, depth: Vector, panels: Sequence[Pointer]
) -> list[list[Vector]]:
    sums, cursors, rows = create_variables(initial), list(map(Variable, panels)), (magnitudes, magnitudes + depth)
    with depth.f.loop(depth, step=_STEP_DEPTH, nonempty=True) as position:
        # As a float, each broadcast is a single load.
        x, masks = ((row + position).load(FLOAT32).splat(_LANES).view(INT8) for row in rows)
        for cursor, totals in zip(cursors, sums, strict=True):
            for total in totals:
                total.value = add_byte_products(total.value, [x], [cursor.value.load(INT8, _VECTOR_BYTES) ^ masks])
                cursor.value += _VECTOR_BYTES
    return read_variables(sums)
