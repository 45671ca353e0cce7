"""What the lowerings of convolutions, matrix products and pools share: a sliding window, and an epilogue."""

from collections.abc import Sequence

from nnjit.compiler.cpu.kernels.epilogue import create_epilogue
from nnjit.compiler.cpu.kernels.expressions import extract_tables
from nnjit.compiler.cpu.lowering import LoweringContext, OpLowering
from nnjit.compiler.cpu.memref import MemRef, slice_unless_broadcast
from nnjit.ir import Dim, Value
from nnjit.prims.lowered import Fused
from nnjit.prims.windows import Window


class WindowedOpLowering(OpLowering):
    """The operands are the input, the weights unless they are packed beforehand, and then the epilogue's."""

    split_axes: Sequence[int] = (0, 1, 2)

    def __init__(
        self, value: Value, context: LoweringContext, window: Window, weights: Sequence[Value], extracts_bias: bool
    ) -> None:
        super().__init__(value, context)
        fused: Fused = self.primitive
        self.window, self.first_epilogue_operand = window, 1 + len(weights)
        self.operands = [value.operands[0], *weights, *value.operands[fused.arity :]]
        expr, self.tables = extract_tables(fused.epilogue, context)
        self.epilogue = create_epilogue(expr, value.operands[fused.arity :], extracts_bias)

    def supports_input_layout(self, operand_index: int, operand: MemRef) -> bool:
        return operand.has_contiguous_rows and operand.index_maps is None

    def supports_output_layout(self, result: MemRef) -> bool:
        return result.has_contiguous_rows

    def slice_operands(self, operands: Sequence[MemRef], axis: int, start: Dim, count: Dim) -> list[MemRef]:
        stride, extent = (self.window.strides[axis - 1], self.window.extent[axis - 1]) if axis else (1, 1)
        return [
            operands[0].slice(axis, start * stride, (count - 1) * stride + extent),
            *operands[1 : self.first_epilogue_operand],
            *(slice_unless_broadcast(x, 4, axis, start, count) for x in operands[self.first_epilogue_operand :]),
        ]

    def get_window_origins(self, x: MemRef, result: MemRef) -> MemRef:
        """Return the first pixel of the window of each pixel of the result."""
        image, row, column, channel = x.strides
        strides = image, row * self.window.strides[0], column * self.window.strides[1], channel
        return MemRef(x.buffer, x.dtype, result.shape, strides, x.offset)

    def list_epilogue_arguments(self, pixel_tensors: Sequence[MemRef], operands: Sequence[MemRef]) -> list[MemRef]:
        """Return what `EpilogueWriter` reads. `pixel_tensors` replace those of `Epilogue.list_pixel_tensors`."""
        remaining = iter(pixel_tensors)
        result = next(remaining)
        pairs = zip(operands, self.epilogue.operands, strict=True)
        return [result, *(next(remaining) if kind.varies_by_pixel else x for x, kind in pairs), *self.tables]
