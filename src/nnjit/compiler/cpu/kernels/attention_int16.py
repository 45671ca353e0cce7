"""Fused attention with int16 products, for relaxed precision. A pair of int16 replaces each float."""

from collections.abc import Sequence
from dataclasses import dataclass

from nnjit.compiler.cpu.kernels.attention import AttentionEmitter, AttentionKernel, AttentionLowering
from nnjit.compiler.cpu.lowering import LoweringContext, register_lowering
from nnjit.compiler.llvm.builder import FunctionBuilder, Pointer, Variable, Vector
from nnjit.ir import FLOAT32, INT16, INT32, Value
from nnjit.prims.attention import Int16Attention
from nnjit.prims.int16_rows import ROUNDER, compute_row_scale


@dataclass(frozen=True)
class Int16AttentionKernel(AttentionKernel):
    def emit(self, f: FunctionBuilder) -> None:
        _Int16AttentionEmitter(f, self).emit()


class _Int16AttentionEmitter(AttentionEmitter):
    _unroll = 4
    _exp_tolerance = 5e-4  # gives a cubic, with a quarter of the RMS error of float16
    _prefetches_once = True  # a head's keys and values then fit the second-level cache

    # Of the weights of the current chunk.
    _weight_scales: Sequence[Vector] = ()
    _squared_norms: Sequence[Variable] = ()

    def _compute_weights(
        self, key_count: Vector, old_maxima: Sequence[Vector], maxima: Sequence[Vector], totals: Sequence[Variable]
    ) -> list[Vector]:
        self._squared_norms = list(map(Variable, self._fill(0)))
        return super()._compute_weights(key_count, old_maxima, maxima, totals)

    def _add_weights(self, totals: Sequence[Variable], weights: Sequence[Vector]) -> None:
        super()._add_weights(totals, weights)
        for total, weight in zip(self._squared_norms, weights, strict=True):
            total.value = weight.operate("fma", weight, weight, total.value)

    def _find_key_range(self) -> tuple[Vector, Vector]:
        start, stop = super()._find_key_range()
        return start & -2, stop

    def _prefetch_columns(self, first_key: Vector, key_count: Vector) -> None:
        super()._prefetch_columns(first_key >> 1, key_count >> 1)

    def _accumulate_values(self, first_key: Vector, key_count: Vector, corrections: Sequence[Vector]) -> None:
        pair_count = (key_count + 1) >> 1
        self._weight_scales = self._quantize_weights(pair_count)
        super()._accumulate_values(first_key >> 1, pair_count, corrections)

    def _quantize_weights(self, pair_count: Vector) -> list[Vector]:
        """Replace rows 2n and 2n + 1 of the score panel by one row n of pairs. Return each query's scale."""
        f, panel = self._f, self._score_panel
        scales = [compute_row_scale(total.value) for total in self._squared_norms]
        factors, rounder = [1 / scale for scale in scales], self._fill(ROUNDER)[0]
        with f.loop(pair_count, nonempty=True) as pair:
            evens, odds = (
                [
                    weight.operate("fma", weight, factor, rounder).bitcast(INT32)
                    for weight, factor in zip(self._load_row(panel, 2 * pair + n), factors, strict=True)
                ]
                for n in range(2)
            )
            self._store_row(panel, pair, [even & 0xFFFF | odd << 16 for even, odd in zip(evens, odds, strict=True)])
        return scales

    def _multiply(
        self,
        initial: Sequence[Sequence[Vector]],
        rows: Sequence[Pointer],
        stride: Vector | int,
        panel: Pointer,
        step_count: Vector | int,
    ) -> list[list[Vector]]:
        zeros = [[self._f.constant(0, INT32, self._lanes)] * len(self._vectors)] * len(rows)
        sums = [[x.cast(FLOAT32) for x in row] for row in super()._multiply(zeros, rows, stride, panel, step_count)]
        if panel is self._query_panel:
            return sums
        return [
            [x.operate("fma", x, *terms) for x, *terms in zip(row_sums, self._weight_scales, totals, strict=True)]
            for row_sums, totals in zip(sums, initial, strict=True)
        ]

    def _multiply_add(self, totals: Sequence[Vector], x: Vector, factors: Sequence[Vector]) -> list[Vector]:
        sums: list[Vector] = self._f.isa.dot_row(totals, x.view(INT16), [factor.view(INT16) for factor in factors])
        return [total.apply_register_barrier() for total in sums]


@register_lowering(Int16Attention)
class Int16AttentionLowering(AttentionLowering):
    kernel_class = Int16AttentionKernel

    def __init__(self, value: Value, context: LoweringContext) -> None:
        super().__init__(value, context)
        queries, keys = value.operands[:2]
        self.name = "attention"
        self.multiply_adds += queries.size * keys.shape[2]  # each element is two features
