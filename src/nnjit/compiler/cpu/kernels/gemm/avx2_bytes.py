"""The AVX2 micro-kernel for uint8 activations and small weights. `compiler/saturation.py` keeps it exact."""

from dataclasses import dataclass

from nnjit.compiler.cpu.kernels.gemm.microkernel import (
    Accumulators,
    Microkernel,
    RowLocator,
    WeightLoader,
    add_byte_products,
)
from nnjit.compiler.saturation import clip_weight_sums
from nnjit.ir import Array


@dataclass(frozen=True)
class Avx2ByteMicrokernel(Microkernel):
    """Adds the `vpmaddubsw` products of `merged_steps` steps in int16, and then widens their sum."""

    merged_steps: int = 1

    needs_clipped_weights = True

    def clip_weights(self, steps: Array, is_residual: bool) -> Array:
        return clip_weight_sums(steps, 1 if is_residual else self.merged_steps)

    def get_max_rows(self, vector_count: int) -> int:
        spare_registers = self.merged_steps * (vector_count + 2) + 1
        return min(super().get_max_rows(vector_count), (self.isa.registers - spare_registers) // vector_count)

    def select_unroll(self, step_count: int, row_count: int, vector_count: int) -> int:
        return max(self.merged_steps, super().select_unroll(step_count, row_count, vector_count))

    def estimate_cycles(self, step_count: float, row_count: int, vector_count: int) -> float:
        return step_count * max(
            0.9 * row_count * vector_count + 0.3 * (row_count + vector_count) + 0.5, 2 * vector_count
        )

    def emit_steps(
        self, accumulators: Accumulators, locate_rows: RowLocator, load_weights: WeightLoader, step_count: int
    ) -> None:
        f = accumulators[0][0].f
        for first in range(0, step_count, self.merged_steps):
            if first:
                f.emit_barrier()
            steps = range(first, min(first + self.merged_steps, step_count))
            weights = [list(load_weights(step)) for step in steps]
            for totals, *rows in zip(accumulators, *(locate_rows(n * self.step_bytes) for n in steps), strict=True):
                inputs = list(map(self._broadcast, rows))
                for index, factors in enumerate(zip(*weights, strict=True)):
                    totals[index] = add_byte_products(totals[index], inputs, factors).apply_register_barrier()
