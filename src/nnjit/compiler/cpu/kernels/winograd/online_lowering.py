"""Winograd's method for few pixels, where reading transformed weights is slower than transforming them in each run."""

from collections.abc import Iterator
from contextlib import contextmanager

from nnjit import prims
from nnjit.compiler.cpu.kernels.gemm.packing import pack_weights
from nnjit.compiler.cpu.kernels.winograd.lowering import Chunk, WinogradLowering
from nnjit.compiler.cpu.kernels.winograd.online_kernel import OnlineProductsKernel
from nnjit.compiler.cpu.kernels.winograd.selection import WinogradPlan
from nnjit.compiler.cpu.lowering import LoweringContext
from nnjit.compiler.cpu.memref import MemRef, allocate_temporary
from nnjit.compiler.cpu.plan_ir import PlanBuilder
from nnjit.compiler.weight_format import WeightFormat, find_stored_format
from nnjit.ir import FLOAT32, UINT8, Dim, TensorType, Value
from nnjit.ir.symbolic import min_dim
from nnjit.prims.contractions import Convolution

_MAX_BLOCK_STEPS = 32
_GROUP_PANEL_COUNT = 2  # the sums of all panels would evict the transformed inputs from the L2 cache


class OnlineWinogradLowering(WinogradLowering):
    def __init__(self, value: Value, anchor: Convolution, context: LoweringContext, winograd: WinogradPlan) -> None:
        super().__init__(value, anchor, context, winograd)
        self.split_axes = (0,)  # each slice of rows would transform the weights again
        self.weight_cycles = winograd.weight_cycles

    def store_weights(self, weights: Value) -> int:
        if weights.dtype == FLOAT32:
            weights = weights / self._winograd.algorithm.divisor
        self._format, kr = WeightFormat.from_dtype(find_stored_format(weights).dtype), self._shape.kr
        taps = prims.reshape(weights, (self._output_count, -1, self._channel_count // kr, kr))
        packed = pack_weights(self.context, prims.move_axis(taps, 1, 2), 1, kr, self._shape, self._format)
        self._weights = MemRef(packed, UINT8, (), ())
        return int(packed.nbytes)

    def count_group_channels(self) -> int:
        return _GROUP_PANEL_COUNT * self._shape.width

    @contextmanager
    def iterate_panel_groups(
        self, plan: PlanBuilder, sums: MemRef, panels: tuple[Dim, Dim]
    ) -> Iterator[tuple[MemRef, tuple[Dim, Dim]]]:
        with plan.loop(panels[1], panels[0], _GROUP_PANEL_COUNT) as start:
            first_channel = min_dim(start * self._shape.width, self._output_count - self._shape.width)
            stop = min_dim(start + _GROUP_PANEL_COUNT, panels[1])
            yield sums._replace(offset=-first_channel * sums.dtype.itemsize), (start, stop)

    def emit_products(self, plan: PlanBuilder, chunk: Chunk) -> None:
        products, sums, row_count, panels, _ = chunk
        algorithm, layout, tile, *_ = self._winograd
        step_count = self._channel_count // self._shape.kr
        block_steps = max(n for n in range(1, _MAX_BLOCK_STEPS + 1) if not step_count % n)
        sizes = tile.row_count, self._channel_count, self._output_count, sums.strides[1], block_steps
        kernel = OnlineProductsKernel(algorithm, layout, *sizes, self._format)
        scratch = allocate_temporary(TensorType(UINT8, (kernel.count_scratch_bytes(),)))
        plan.call(
            kernel, [row_count, *panels, self._weights, scratch, products, products.strides[0], sums, sums.strides[0]]
        )
