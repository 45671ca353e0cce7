"""The loop over one tile, for kernels that prepare both of its operands in scratch memory."""

from collections.abc import Sequence

from nnjit.compiler.cpu.kernels.gemm.microkernel import modify_accumulators
from nnjit.compiler.cpu.kernels.gemm.selection import PanelLayout
from nnjit.compiler.llvm.builder import Pointer, Variable


def multiply_tile(
    layout: PanelLayout,
    totals: Sequence[Sequence[Variable]],
    inputs: Pointer,
    row_offsets: Sequence[int],
    weights: Pointer,
    step_count: int,
    next_inputs: Pointer | None = None,
) -> None:
    """Add `step_count` steps to `totals`. `next_inputs` is a contiguous tile of the same size, to prefetch."""
    f, microkernel, vector_count = inputs.f, layout.microkernel, layout.vector_count
    unroll = microkernel.select_unroll(step_count, len(row_offsets), vector_count)
    step_bytes, lag = layout.step_bytes, microkernel.weight_cursor_lag
    cursor, prefetch_address = Variable(weights + -lag), next_inputs and Variable(next_inputs)
    span = 0, f.constant(step_count * microkernel.step_bytes)
    with (
        microkernel.iterate_rows(inputs, row_offsets, span, unroll, nonempty=True) as rows,
        modify_accumulators(totals) as accumulators,
    ):
        if prefetch_address:
            prefetch_bytes = unroll * len(row_offsets) * microkernel.step_bytes
            prefetch_address.value.prefetch(prefetch_bytes)
            prefetch_address.value += prefetch_bytes
        address = cursor.value
        microkernel.emit_steps(
            accumulators,
            rows,
            lambda step: (address + (lag + step * step_bytes)).iterate_vectors(microkernel.weight_type, vector_count),
            unroll,
        )
        cursor.value = microkernel.advance_weights(address, unroll * step_bytes)
