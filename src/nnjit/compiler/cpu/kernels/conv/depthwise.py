"""Lowers depthwise convolutions, pools and some convolutions of few channels to `DepthwiseKernel`."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from nnjit import prims
from nnjit.compiler.cpu.kernels.conv.depthwise_kernel import DepthwiseKernel
from nnjit.compiler.cpu.kernels.conv.depthwise_neon import NEON_BLOCK_WIDTH, has_neon_sweep, select_neon_stencil
from nnjit.compiler.cpu.kernels.conv.depthwise_stencil import Stencil
from nnjit.compiler.cpu.kernels.gemm.microkernel import Microkernel
from nnjit.compiler.cpu.kernels.gemm.packing import list_panel_starts, split_residuals
from nnjit.compiler.cpu.kernels.windowed import WindowedOpLowering
from nnjit.compiler.cpu.lowering import LoweringContext
from nnjit.compiler.cpu.memref import MemRef
from nnjit.compiler.cpu.plan_ir import Overread, PlanBuilder
from nnjit.compiler.llvm.isa import Isa
from nnjit.compiler.weight_format import are_symmetric
from nnjit.ir import FLOAT32, INT8, INT16, INT64, UINT8, Dim, DType, Primitive, Value, constant
from nnjit.ir.symbolic import estimate_dim, get_min_nonzero, is_provably_at_least, is_static
from nnjit.prims.contractions import Convolution, is_depthwise
from nnjit.prims.reductions import WindowReduce, get_accumulator_type
from nnjit.prims.windows import Pair, Window
from nnjit.support.memory import divide_rounding_up, round_up

_MAX_TAPS = 25  # in one pass
_MAX_COLUMNS = 11
_MAX_DENSE_DEPTH = 3
_MAX_TILE_COLUMNS = 8  # wider tiles gain too little to repay the compile time
_MAX_SINGLE_TILE_COLUMNS = 9  # for a tile that spans a whole row


def prefers_channel_passes(value: Value, anchor: Convolution, isa: Isa) -> bool:
    """Return whether `DepthwiseLowering` is faster than a matrix product for a dense convolution, on AVX2.

    If the output channels fill one vector, the matrix product loads an input for each multiplication.
    """
    weights, window, lanes = value.operands[1], anchor.window, isa.lanes(FLOAT32)
    if (anchor.dtype, anchor.groups, window.dilations, lanes) != (FLOAT32, 1, (1, 1), 8):
        return False
    shares_inputs = window.strides[1] < window.size[1] and estimate_dim(value.shape[2]) >= _MAX_TILE_COLUMNS
    return shares_inputs and lanes // 2 < weights.shape[0] <= lanes and weights.shape[3] <= _MAX_DENSE_DEPTH


class DepthwiseLowering(WindowedOpLowering):
    """It also takes a dense convolution, with passes for each input channel, which is broadcast to all the lanes."""

    def __init__(self, value: Value, anchor: Primitive, context: LoweringContext) -> None:
        x, isa = value.operands[0], context.isa
        if isinstance(anchor, WindowReduce):
            weights, self._combine, self._sum_type = None, anchor.combine, get_accumulator_type(anchor.combine, x.dtype)
        else:
            assert isinstance(anchor, Convolution)
            weights, self._combine, self._sum_type = value.operands[1], None, anchor.dtype  # type: ignore[assignment]
        self._is_dense = isinstance(anchor, Convolution) and not is_depthwise(anchor, value.operands[1].shape)
        self._depth = int(x.shape[3]) if self._is_dense else 1
        self._weight_type = _select_weight_type(context, x.dtype, weights)
        self._lanes, self._channel_count = isa.lanes(self._sum_type), int(value.shape[3])
        band = 4 // self._weight_type.itemsize
        self._width = min(self._channel_count, self._lanes * (2 if band == 4 else 1))
        self._is_neon = has_neon_sweep(isa, self._weight_type)
        if self._is_neon:  # without `sdot`, products widen, so each lane has one row
            band, self._width = (
                4 if band == 4 and not isa.dot_temporaries else 1,
                min(self._channel_count, NEON_BLOCK_WIDTH),
            )

        # With a dilation, the results that share inputs are that far apart, so each phase is convolved on its own.
        window = anchor.window._replace(size=(int(anchor.window.size[0]), int(anchor.window.size[1])))
        self._phases: Pair = window.dilations if window.strides == (1, 1) else (1, 1)
        height, width = map(estimate_dim, value.shape[1:3])
        # The height of a typical phase, and the width of the widest.
        self._size = max(1, round(height / self._phases[0])), divide_rounding_up(width, self._phases[1])
        phase_window = window._replace(dilations=(1, 1)) if self._phases != (1, 1) else window
        part = _select_pass_window(phase_window, band)
        if self._is_neon:
            self._stencil = select_neon_stencil(part, band, self._size, may_stream=part == phase_window)
        else:
            vectors = divide_rounding_up(self._width, self._lanes)
            self._stencil = _select_stencil(
                isa, part, band, vectors, self._size, streams=part == phase_window and self._depth == 1
            )
        self._pass_grid = [
            window_size // part for window_size, part in zip(window.size, self._stencil.window.size, strict=True)
        ]

        blocks = None if weights is None else self._arrange_weights(weights)
        is_packed = blocks is not None and blocks.is_constant
        run_time_weights = [] if blocks is None or is_packed else [blocks.cast(self._weight_type)]
        super().__init__(value, context, window, run_time_weights, extracts_bias=self._combine in (None, "add"))
        starts, pass_count = (
            list_panel_starts(self._channel_count, self._width),
            self._depth * math.prod(self._pass_grid),
        )
        self._pass_order, self._packed = list(range(pass_count)), None
        block_bytes = 0 if blocks is None else blocks.size // len(starts) * self._weight_type.itemsize
        self._blocks = np.array([(start, n * block_bytes, 0, pass_count) for n, start in enumerate(starts)], INT64)
        if blocks is not None and is_packed:
            self._packed = self._pack(blocks)
        self.name = "pool" if self._combine else "convolution" if self._is_dense else "depthwise"
        taps = self._depth * math.prod(window.size)
        self.multiply_adds = 0 if self._combine else value.size * taps
        vector_count = estimate_dim(value.size) / min(self._width, self._lanes)
        self.cycles = vector_count * (taps / (2 * min(band, 3)) + 1 + self.epilogue.cost / 3)

    def _arrange_weights(self, weights: Value) -> Value:
        """Return the weights as [blocks, passes, patterns and columns, channels in a block, rows in a band]."""
        (pass_rows, pass_columns), (rows, columns) = self._pass_grid, self._stencil.window.size
        pass_rows *= self._depth
        parts = prims.reshape(prims.move_axis(weights, 3, 1), (-1, pass_rows, rows, pass_columns, columns))
        parts = prims.pad(parts, [(0, 0), (0, 0), (0, 1), (0, 0), (0, 0)])  # zeros, for the rows outside the window
        taps = constant([[rows if tap is None else tap for tap in taps] for taps in self._stencil.patterns], INT64)
        ordered = prims.transpose(prims.gather(parts, taps, 2), (1, 4, 2, 5, 0, 3))
        by_pass = prims.reshape(ordered, (pass_rows * pass_columns, -1, self._channel_count, self._stencil.band))
        channels = list_panel_starts(self._channel_count, self._width)[:, None] + np.arange(
            round_up(self._width, self._lanes)
        )
        return prims.move_axis(prims.gather(by_pass, constant(channels), 2), 2, 0)

    def _pack(self, blocks: Value) -> MemRef:
        """Weights that exceed int8 get further passes in their blocks."""
        if self._weight_type != INT8 or blocks.dtype == INT8:
            return self.context.constants.add_value(blocks.cast(self._weight_type))
        parts, offset = [], 0
        split_blocks = split_residuals(blocks.read(), Microkernel(self.context.isa, INT8).clip_weights)
        for record, (packed, repeated) in zip(self._blocks, split_blocks, strict=True):
            order = [*range(blocks.shape[1]), *repeated.tolist()]
            first = len(self._pass_order) if len(repeated) else 0
            self._pass_order += order if first else []
            record[1:], offset = (offset, first, first + len(order)), offset + packed.nbytes
            parts.append(packed)
        key = "depthwise blocks", blocks.constant_key
        return MemRef(self.context.constants.add_chunks(key, offset, lambda: parts), UINT8, (), ())

    def get_slice_alignment(self, axis: int) -> int:
        return self._stencil.tile[0] * self._phases[0] if axis == 1 and self._phases[0] <= 2 else 1

    def supports_input_layout(self, operand_index: int, operand: MemRef) -> bool:
        if 0 < operand_index < self.first_epilogue_operand:
            return operand.is_contiguous
        if operand_index == 0:  # tiles read past its end
            is_forward = all(is_provably_at_least(stride, 0) for stride in operand.strides)
            if not operand.buffer.is_temporary or not is_forward:
                return False
        return _has_static_column_stride(operand) and super().supports_input_layout(operand_index, operand)

    def supports_output_layout(self, result: MemRef) -> bool:
        return _has_static_column_stride(result) and result.has_contiguous_rows

    def emit(self, plan: PlanBuilder, result: MemRef, operands: Sequence[MemRef]) -> None:
        x, extras = operands[0], operands[self.first_epilogue_operand :]
        if x.shape[2] == 1:  # then its stride is arbitrary, and must not select another kernel
            x = x._replace(strides=(*x.strides[:2], x.shape[3] * x.dtype.itemsize, x.strides[3]))
        with plan.loop(self._phases[0]) as row_phase, plan.loop(self._phases[1]) as column_phase:
            phase = row_phase, column_phase
            tensors = [self._select_phase(tensor, phase) for tensor in self.epilogue.list_pixel_tensors(result, extras)]
            with (
                plan.if_non_negative(result.shape[1] - 1 - row_phase if self._phases[0] > 1 else 0),
                plan.if_non_negative(result.shape[2] - 1 - column_phase if self._phases[1] > 1 else 0),
            ):
                min_columns = get_min_nonzero(result.shape[2]) // self._phases[1]
                self._emit_phase(plan, self._select_phase(x, phase), x, tensors, operands, min_columns)

    def _select_phase(self, tensor: MemRef, phase: tuple[Dim, Dim]) -> MemRef:
        (images, height, width, channels), (by_image, by_row, by_column, by_channel) = tensor.shape, tensor.strides
        by_column = 0 if width == 1 and not is_static(by_column) else by_column
        sizes = [
            divide_rounding_up(size - start, count)
            for size, start, count in zip((height, width), phase, self._phases, strict=True)
        ]
        strides = by_image, by_row * self._phases[0], by_column * self._phases[1], by_channel
        offset = tensor.offset + phase[0] * by_row + phase[1] * by_column
        return MemRef(tensor.buffer, tensor.dtype, (images, *sizes, channels), strides, offset)

    def _emit_phase(
        self,
        plan: PlanBuilder,
        x: MemRef,
        unsliced_x: MemRef,
        tensors: Sequence[MemRef],
        operands: Sequence[MemRef],
        min_columns: int,
    ) -> None:
        constants, stencil, extras = self.context.constants, self._stencil, operands[self.first_epilogue_operand :]
        (rows, columns), (row_gap, column_gap) = stencil.window.size, self.window.dilations
        passes = [
            (y * rows * row_gap, z * columns * column_gap * unsliced_x.strides[2] + channel * x.dtype.itemsize)
            for channel, y, z in np.ndindex(self._depth, *self._pass_grid)
        ]
        arguments: list[MemRef | Dim] = [x, *tensors[0].shape[:3], *x.strides[:2], unsliced_x.strides[1]]
        arguments += [stride for tensor in tensors for stride in tensor.strides[:2]]
        arguments += [
            self._packed or operands[self.first_epilogue_operand - 1],
            constants.add_array(np.array(passes, INT64)[self._pass_order]),
        ]
        has_one_pass = self._blocks[:, 3] - self._blocks[:, 2] == 1
        column_strides = tuple(tensor.strides[2] for tensor in tensors)
        for is_one_pass in sorted(set(has_one_pass.tolist())):
            blocks = self._blocks[has_one_pass == is_one_pass]
            tile_stencil = stencil
            if self._is_neon and (self.epilogue.is_long or not is_one_pass):  # every sum then needs a register
                tile_stencil = select_neon_stencil(stencil.window, stencil.band, self._size, False, stencil.tile[0])
            tile_span_bytes = sum(
                (tile_stencil.tile[n] - 1) * tile_stencil.window.strides[n] * x.strides[1 + n] for n in (0, 1)
            )
            overread = Overread(x.buffer, tile_span_bytes + 2 * self.context.isa.vector_bytes)
            layout = x.strides[2], self._width, self.epilogue, column_strides, min_columns < tile_stencil.tile[1]
            kernel = DepthwiseKernel(
                x.dtype,
                self._sum_type,
                self._combine,
                self._weight_type,
                tile_stencil,
                *layout,
                is_one_pass,
                self._is_dense,
            )
            plan.call(
                kernel,
                [*arguments, constants.add_array(blocks), len(blocks), *self.list_epilogue_arguments(tensors, extras)],
                overread,
            )


def _has_static_column_stride(tensor: MemRef) -> bool:
    return len(tensor.shape) < 2 or tensor.shape[-2] == 1 or is_static(tensor.strides[-2])


def _select_weight_type(context: LoweringContext, dtype: DType, weights: Value | None) -> DType:
    if weights is None or dtype == FLOAT32:
        return FLOAT32
    if dtype != context.isa.dot_input or dtype == INT16:
        return INT16
    if context.isa.dot_temporaries:  # pairs of int8 products are then summed in int16
        return INT8 if weights.is_constant and are_symmetric(weights, context.weights) else INT16
    return INT8 if weights.dtype == INT8 or weights.is_constant else INT16


def _select_pass_window(window: Window, band: int) -> Window:
    """Return the part of `window` that one pass covers."""
    rows, columns = window.size
    columns = columns if columns <= _MAX_COLUMNS else max(n for n in range(1, _MAX_COLUMNS + 1) if columns % n == 0)
    rows = max(
        n for n in range(1, rows + 1) if rows % n == 0 and (n * columns <= _MAX_TAPS * (1 + (band > 1)) or n == 1)
    )
    return window._replace(size=(rows, columns))


@lru_cache(maxsize=1024)
def _select_stencil(isa: Isa, part: Window, band: int, vectors: int, size: Pair, streams: bool) -> Stencil:
    columns = part.size[1]

    def estimate_cycles(stencil: Stencil) -> float:
        height, width = stencil.tile
        uses = sum(stencil.get_taps(y, band) in stencil.patterns for band in stencil.bands for y in range(height))
        weights = len(stencil.patterns) * columns * vectors
        open_columns = min(width, -(-part.extent[1] // part.strides[1])) if streams else width
        free_registers = isa.registers - height * open_columns * vectors - 2 * vectors - 1
        if free_registers < 0 or len(stencil.rows) > 8:
            return math.inf
        inputs = len({stencil.get_input_column(x, tap) for x in range(width) for tap in range(columns)})
        products = uses * width * columns * vectors
        loads = (
            inputs * len(stencil.rows) * (vectors if band == 1 else 1)
            + weights
            + max(0, weights - free_registers) * width
        )
        shuffles = inputs * len(stencil.bands) * vectors * 2 * (band > 1)
        tile = (
            max(products / 2, loads / 2, (products + shuffles) / 3) + 0.15 * loads + 1.2 * height * width * vectors + 10
        )
        return -(-size[0] // height) * -(-size[1] // width) * tile

    widths = [*range(1, _MAX_TILE_COLUMNS + 1), *([size[1]] if size[1] <= _MAX_SINGLE_TILE_COLUMNS else [])]
    return min((Stencil(part, (height, width), band) for height in (1, 2) for width in widths), key=estimate_cycles)
