"""Greedy selection. The remaining candidates are packed once; then each selection is one vector sweep over them.

If rescoring can only suppress, an old score is an upper bound. A sweep then rescores only the vectors that may hold the
best candidate, by all the selections that they have missed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from nnjit.compiler.cpu.lowering import LoweringContext, OpLowering, register_lowering
from nnjit.compiler.cpu.memref import MemRef, allocate_temporary
from nnjit.compiler.cpu.plan_ir import Kernel, PlanBuilder
from nnjit.compiler.llvm.builder import FunctionBuilder, Pointer, Variable, Vector
from nnjit.ir import FLOAT32, INT32, Expr, TensorType, Value, argument, get_value_range
from nnjit.ir.symbolic import estimate_dim
from nnjit.prims import maximum, minimum, select
from nnjit.prims.suppression import SUPPRESSED_SCORE, NonMaxSuppression

_WORD = 4  # bytes in a score, an index or a feature
_FIXED_PLANE_COUNT = 4  # in scratch memory, before those of the features

type _Rescorer = Callable[[Vector, list[Vector]], Vector]
"""Takes scores, and the features of their candidates and then of a selection."""


class _Candidates:
    """The candidates of one list, in scratch memory. Each plane has room for one more vector than the list fills."""

    def __init__(self, f: FunctionBuilder, scratch: Pointer, length: Vector, features: int) -> None:
        self._f, self._lanes = f, f.isa.lanes(FLOAT32)
        pitch = (length + self._lanes) * _WORD
        self.scores, self.indices, *planes = (scratch + pitch * n for n in range(_FIXED_PLANE_COUNT + features))
        # The position of each selection in the planes, and for each vector how many selections have rescored it.
        self.selected_positions, self._applied_counts, *self.features = planes
        self._count = Variable(f.constant(0))
        self.best_score = Variable(f.constant(SUPPRESSED_SCORE, FLOAT32))
        self.best_position = Variable(f.constant(0))

    def pack(self, scores: Pointer, features: list[Pointer], length: Vector) -> None:
        f = self._f
        with f.loop(length) as index:
            score = (scores + index * _WORD).load(FLOAT32)
            with f.if_then(score > SUPPRESSED_SCORE):
                offset = self._count.value * _WORD
                (self.scores + offset).store(score)
                (self.indices + offset).store(index.cast(INT32))
                for plane, source in zip(self.features, features, strict=True):
                    (plane + offset).store((source + index * _WORD).load(FLOAT32))
                (self._applied_counts + offset).store(f.constant(0, INT32))
                self._count.value += 1
        for plane in (self.scores, *self.features):
            (plane + self._count.value * _WORD).store(f.constant(SUPPRESSED_SCORE, FLOAT32, self._lanes))

    def sweep(self, selected_count: Vector, rescore: _Rescorer, is_lazy: bool) -> None:
        """Rescore the remaining candidates, and find the best."""
        f, lanes = self._f, self._lanes
        highest, starts = Variable(f.constant(SUPPRESSED_SCORE, FLOAT32, lanes)), Variable(f.constant(0, INT32, lanes))
        threshold = Variable(highest.value)
        with f.loop(self._count.value, step=lanes) as start:
            offset = start * _WORD
            scores = Variable((self.scores + offset).load(FLOAT32, lanes))
            with f.if_then((scores.value > threshold.value).any()):
                features = [(plane + offset).load(FLOAT32, lanes) for plane in self.features]
                with f.loop(selected_count, f.to_index((self._applied_counts + offset).load(INT32))) as rank:
                    selected = f.to_index((self.selected_positions + rank * _WORD).load(INT32)) * _WORD
                    selected_features = [(plane + selected).load(FLOAT32).splat(lanes) for plane in self.features]
                    old = scores.value
                    scores.value = select(old > SUPPRESSED_SCORE, rescore(old, [*features, *selected_features]), old)
                (self._applied_counts + offset).store(selected_count.cast(INT32))
                (self.scores + offset).store(scores.value)
                is_higher = scores.value > highest.value
                highest.value = select(is_higher, scores.value, highest.value)
                starts.value = select(is_higher, start.cast(INT32), starts.value)
                if is_lazy:
                    threshold.value = _reduce_lanes(maximum, highest.value).splat(lanes)
        self.best_score.value = best = _reduce_lanes(maximum, highest.value)
        slots = starts.value + f.constants(range(lanes), INT32)
        first = _reduce_lanes(minimum, select(highest.value.equal(best), slots, get_value_range(INT32)[1]))
        self.best_position.value = f.to_index(first)


def _only_suppresses(rescore: Expr) -> bool:
    """Return whether every new score is the old one or `SUPPRESSED_SCORE`."""
    if rescore.op == "select":
        return all(map(_only_suppresses, rescore.operands[1:]))
    return rescore is argument(0, FLOAT32) or (rescore.op == "literal" and rescore.number == SUPPRESSED_SCORE)


def _reduce_lanes(combine: Callable[[Vector, Vector], Vector], x: Vector) -> Vector:
    while (half := x.lanes // 2) > 0:
        x = combine(x.part(0, half), x.part(half, half))
    return x


@dataclass(frozen=True)
class SuppressionKernel(Kernel):
    rescore: Expr
    features: int
    scalars: int

    def emit(self, f: FunctionBuilder) -> None:
        indices, final, counts, scores, features, scratch = (f.read_pointer() for _ in range(6))
        scalars = [f.read_pointer() for _ in range(self.scalars)]
        batches, lists, length, limit = (f.read_integer() for _ in range(4))
        parameters = [scalar.load(FLOAT32) for scalar in scalars]
        with f.loop(batches) as batch, f.loop((batch + 1) * lists, start=batch * lists) as row:
            candidates = _Candidates(f, scratch, length, self.features)
            planes = [features + (batches * n + batch) * length * _WORD for n in range(self.features)]
            candidates.pack(scores + row * length * _WORD, planes, length)
            written = row * limit * _WORD
            count = self._choose(f, candidates, parameters, indices + written, final + written, limit)
            (counts + row * _WORD).store(count.cast(INT32))
            with f.loop(limit, start=count) as rank:
                (indices + (written + rank * _WORD)).store(f.constant(-1, INT32))
                (final + (written + rank * _WORD)).store(f.constant(SUPPRESSED_SCORE, FLOAT32))

    def _choose(
        self,
        f: FunctionBuilder,
        candidates: _Candidates,
        parameters: list[Vector],
        indices: Pointer,
        final: Pointer,
        limit: Vector,
    ) -> Vector:
        """Return the number of selected candidates."""
        rank, lanes = Variable(f.constant(0)), f.isa.lanes(FLOAT32)
        splats = [x.splat(lanes) for x in parameters]

        def rescore(scores: Vector, features: list[Vector]) -> Vector:
            new_scores: Vector = f.isa.emit(self.rescore, [scores, *features, *splats])
            return new_scores

        with f.infinite_loop() as exit_label:
            f.branch(rank.value >= limit, exit_label)
            candidates.sweep(rank.value, rescore, _only_suppresses(self.rescore))
            f.branch(candidates.best_score.value.equal(SUPPRESSED_SCORE), exit_label)
            position, slot = candidates.best_position.value, rank.value * _WORD
            (indices + slot).store((candidates.indices + position * _WORD).load(INT32))
            (final + slot).store((candidates.scores + position * _WORD).load(FLOAT32))
            (candidates.selected_positions + slot).store(position.cast(INT32))
            (candidates.scores + position * _WORD).store(f.constant(SUPPRESSED_SCORE, FLOAT32))
            rank.value += 1
        count: Vector = rank.value
        return count


@register_lowering(NonMaxSuppression)
class SuppressionLowering(OpLowering):
    def __init__(self, value: Value, context: LoweringContext) -> None:
        super().__init__(value, context)
        self.cycles = estimate_dim(value.operands[0].size) * (
            2 + estimate_dim(self.primitive.limit) / context.isa.lanes(FLOAT32)
        )

    def emit(self, plan: PlanBuilder, result: MemRef, operands: Sequence[MemRef]) -> None:
        scores, features, *scalars, final, counts = operands
        planes = (_FIXED_PLANE_COUNT + features.shape[0], scores.shape[2] + self.context.isa.lanes(FLOAT32))
        scratch = allocate_temporary(TensorType(FLOAT32, planes))
        kernel = SuppressionKernel(self.primitive.rescore, features.shape[0], len(scalars))
        pointers = [result, final, counts, scores, features, scratch, *scalars]
        plan.call(kernel, [*pointers, *scores.shape, self.primitive.limit])
