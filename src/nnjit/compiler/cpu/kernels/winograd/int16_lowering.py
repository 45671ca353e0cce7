"""Relaxed precision: Winograd's transforms stay in float32, and the products between them become int16 ones."""

from nnjit import prims
from nnjit.compiler.cpu.kernels.epilogue import Epilogue, Operand
from nnjit.compiler.cpu.kernels.gemm.kernel import GemmKernel
from nnjit.compiler.cpu.kernels.gemm.packing import count_panel_bytes
from nnjit.compiler.cpu.kernels.indirection import PixelRange
from nnjit.compiler.cpu.kernels.int16_rows import emit_quantize_rows
from nnjit.compiler.cpu.kernels.winograd.int16_weights import quantize_transformed_weights
from nnjit.compiler.cpu.kernels.winograd.lowering import Chunk, WinogradLowering
from nnjit.compiler.cpu.memref import MemRef, allocate_temporary
from nnjit.compiler.cpu.plan_ir import PlanBuilder
from nnjit.ir import FLOAT32, INT16, INT32, Dim, TensorType, Value, argument
from nnjit.prims.int16_rows import count_row_elements


def _create_epilogue(adds_previous_block: bool) -> Epilogue:
    """The operands are each channel's scale, each row's scale, and the sums of the previous blocks."""
    scaled = argument(0, INT32).cast(FLOAT32) * argument(1, FLOAT32) * argument(2, FLOAT32)
    scales = Operand(FLOAT32, False, True), Operand(FLOAT32, True, False)
    if adds_previous_block:
        return Epilogue(scaled + argument(3, FLOAT32), (*scales, Operand(FLOAT32, True, True)))
    return Epilogue(scaled, scales)


class Int16WinogradLowering(WinogradLowering):
    def store_weights(self, weights: Value) -> int:
        shape, add_array = (
            (self._output_count, self._winograd.algorithm.product_count),
            self.context.constants.add_array,
        )
        self._blocks = [
            (
                block.start,
                self.pack_products(prims.reshape(block.integers, (*shape, -1))),
                add_array(block.by_input),
                add_array(block.by_output.reshape(shape).T.copy()),
            )
            for block in quantize_transformed_weights(weights, self.context) or ()
        ]
        return sum(packed.buffer.nbytes for _, packed, *_ in self._blocks)

    def emit_products(self, plan: PlanBuilder, chunk: Chunk) -> None:
        products, sums, row_count, panels, next_input = chunk
        algorithm, layout, tile, *_ = self._winograd
        with plan.loop(algorithm.product_count) as plane:
            previous: list[MemRef] = []
            for index, (start, weights, by_input, by_output) in enumerate(self._blocks, 1):
                depth = by_input.shape[0]
                rows = allocate_temporary(TensorType(INT16, (products.shape[1], count_row_elements(depth))))
                x = products.select(0, plane).slice(1, start, depth)
                strides: list[MemRef | Dim] = [rows.strides[0], x.strides[0]]
                emit_quantize_rows(
                    plan, self.context.isa, PixelRange(row_count, [rows, x], (False, False), strides), by_input
                )
                is_last = index == len(self._blocks)
                result = sums.select(0, plane) if is_last else allocate_temporary(TensorType(FLOAT32, sums.shape[1:]))
                epilogue = _create_epilogue(bool(previous))
                kernel = GemmKernel(
                    layout,
                    tile,
                    layout.microkernel.select_unroll(depth // self._shape.kr, tile.row_count, layout.vector_count),
                    epilogue,
                    (False,) * (1 + epilogue.pixel_tensor_count),
                    self._format,
                    prefetch_tiles=self.count_prefetch_tiles(products),
                    prefetches_range=is_last and next_input is not None,
                )
                run_bytes = count_panel_bytes(depth, depth, self._shape, self._format)
                pixel_tensors = [result, rows.slice(1, rows.shape[1] - 2, 2), *previous]
                arguments: list[MemRef | Dim] = [row_count, row_count, self._output_count, *panels, rows]
                arguments += [weights._replace(offset=plane * run_bytes), algorithm.product_count * run_bytes]
                arguments += [depth * INT16.itemsize, *(tensor.strides[0] for tensor in (rows, *pixel_tensors))]
                if is_last and next_input:
                    tile_count = self.count_product_tiles(row_count, panels)
                    arguments += next_input.list_arguments(plane, algorithm.product_count, tile_count)
                plan.call(kernel, [*arguments, result, by_output.select(0, plane), *pixel_tensors[1:]])
                previous = [result]
