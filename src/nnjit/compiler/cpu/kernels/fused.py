"""Selects the lowering of a contraction or a pool with its epilogue."""

from nnjit.compiler.cpu.kernels.conv.depthwise import DepthwiseLowering, prefers_channel_passes
from nnjit.compiler.cpu.kernels.gemm.batch_lowering import BatchMatmulLowering
from nnjit.compiler.cpu.kernels.gemm.matvec_lowering import MatvecLowering, is_matvec
from nnjit.compiler.cpu.kernels.gemm.packed_lowering import PackedGemmLowering
from nnjit.compiler.cpu.kernels.gemm.pruned_lowering import PrunedGemmLowering, select_pruned_tile
from nnjit.compiler.cpu.kernels.gemm.sparse_lowering import SparseGemmLowering, has_sparse_input
from nnjit.compiler.cpu.kernels.gemm.strassen_lowering import StrassenLowering, is_large_int16_product
from nnjit.compiler.cpu.kernels.winograd.int16_lowering import Int16WinogradLowering
from nnjit.compiler.cpu.kernels.winograd.lowering import WinogradLowering
from nnjit.compiler.cpu.kernels.winograd.online_lowering import OnlineWinogradLowering
from nnjit.compiler.cpu.kernels.winograd.selection import select_plan
from nnjit.compiler.cpu.lowering import LoweringContext, OpLowering, register_lowering
from nnjit.ir import Value
from nnjit.prims.contractions import BatchMatmul, Convolution, is_depthwise
from nnjit.prims.lowered import Fused
from nnjit.prims.reductions import WindowReduce


@register_lowering(Fused)
def select_fused_lowering(value: Value, context: LoweringContext) -> OpLowering:
    assert isinstance(value.primitive, Fused)
    anchor = value.primitive.anchor
    if isinstance(anchor, WindowReduce) or is_depthwise(anchor, value.operands[1].shape):
        return DepthwiseLowering(value, anchor, context)
    if isinstance(anchor, BatchMatmul) or not value.operands[1].is_constant:
        return BatchMatmulLowering(value, anchor, context)
    if isinstance(anchor, Convolution) and prefers_channel_passes(value, anchor, context.isa):
        return DepthwiseLowering(value, anchor, context)
    if isinstance(anchor, Convolution) and (winograd := select_plan(value, anchor, context)):
        if winograd.is_online:
            return OnlineWinogradLowering(value, anchor, context, winograd)
        is_relaxed = winograd.has_relaxed_operands(value.operands[0].dtype)
        return (Int16WinogradLowering if is_relaxed else WinogradLowering)(value, anchor, context, winograd)
    if isinstance(anchor, Convolution) and (vector_count := select_pruned_tile(value, anchor, context)):
        return PrunedGemmLowering(value, anchor, context, vector_count)
    if isinstance(anchor, Convolution) and has_sparse_input(value, anchor, context):
        return SparseGemmLowering(value, anchor, context)
    if is_matvec(value, context):
        return MatvecLowering(value, anchor, context)
    if isinstance(anchor, Convolution) and is_large_int16_product(value, anchor, context):
        return StrassenLowering(value, anchor, context)
    return PackedGemmLowering(value, anchor, context)
