"""Hard and soft non-maximum suppression: a greedy selection, in which each step rescores the other candidates."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from nnjit.ir import FLOAT32, INT32, Array, Expr, TensorType, Value, argument, constant
from nnjit.ir.primitive import STEP_WORK
from nnjit.ir.symbolic import is_provably_equal, max_dim, min_dim
from nnjit.prims.multi_result import MultiResultPrimitive, apply_multi_result
from nnjit.prims.views import full
from nnjit.support.errors import InvalidModelError

SUPPRESSED_SCORE = -np.inf
"""The score of a candidate that cannot be selected. NaN has the same effect."""

type RescoringRule = Callable[..., Expr]
"""Takes a candidate's score, its features, those of the last selection, and parameters. Returns its new score."""


class NmsResult(NamedTuple):
    indices: Value  # [batch, list, limit], in selection order, padded with -1
    scores: Value  # [batch, list, limit], at the time of selection, padded with SUPPRESSED_SCORE
    counts: Value  # [batch, list]


@dataclass(frozen=True)
class NonMaxSuppression(MultiResultPrimitive):
    """Takes scores [batch, list, candidate], features [feature, batch, candidate] and scalars, all float32.

    In each list, `limit` steps each select the highest score, at the lowest index, and rescore the other candidates.
    The arguments of `rescore` are those of a `RescoringRule`, and the results are those of `NmsResult`.
    """

    rescore: Expr
    limit: int

    def result_types(self, scores: TensorType, features: TensorType, *scalars: TensorType) -> tuple[TensorType, ...]:
        is_compatible = len(scores.shape) == 3 and features.shape[1:] == scores.shape[::2] and self.limit >= 0
        if (
            not is_compatible
            or any(x.shape for x in scalars)
            or any(x.dtype != FLOAT32 for x in (scores, features, *scalars))
        ):
            raise InvalidModelError(f"scores {scores}, features {features} and limit {self.limit} are incompatible")
        shape = (*scores.shape[:2], self.limit)
        return TensorType(INT32, shape), TensorType(FLOAT32, shape), TensorType(INT32, shape[:2])

    def estimate_work(self, result: TensorType, /, *operands: TensorType) -> int:
        *lists, candidates = operands[0].shape
        return math.prod(lists) * min_dim(self.limit, candidates) * max_dim(candidates, STEP_WORK)

    def evaluate(self, scores: Array, features: Array, *scalars: Array) -> list[Array]:
        indices = np.full((*scores.shape[:2], self.limit), -1, INT32)
        selected_scores = np.full(indices.shape, SUPPRESSED_SCORE, FLOAT32)
        for batch, row in np.ndindex(*scores.shape[:2]):
            candidates, candidate_scores = np.arange(scores.shape[2]), scores[batch, row]
            for rank in range(self.limit):
                is_selectable = candidate_scores > SUPPRESSED_SCORE
                candidates, candidate_scores = candidates[is_selectable], candidate_scores[is_selectable]
                if not candidates.size:
                    break
                selected = indices[batch, row, rank] = candidates[candidate_scores.argmax()]
                selected_scores[batch, row, rank] = candidate_scores[candidate_scores.argmax()]
                arguments = [candidate_scores, *features[:, batch, candidates], *features[:, batch, selected], *scalars]
                candidate_scores = np.where(candidates == selected, SUPPRESSED_SCORE, self.rescore.evaluate(arguments))
        return [indices, selected_scores, (indices >= 0).sum(2, INT32)]


def select_candidates(
    scores: Value, features: Value, limit: int, rule: RescoringRule, parameters: Sequence[Value | float]
) -> NmsResult:
    scalars = [x if isinstance(x, Value) else constant(x, FLOAT32) for x in parameters]
    primitive = NonMaxSuppression(_trace_rule(rule, features.shape[0], len(scalars)), limit)
    if not is_provably_equal(scores.size * limit, 0):
        return NmsResult(*apply_multi_result(primitive, scores, features, *scalars))
    types = primitive.result_types(scores.type, features.type)
    return NmsResult(
        *(full(type.shape, fill, type.dtype) for type, fill in zip(types, (-1, SUPPRESSED_SCORE, 0), strict=True))
    )


@lru_cache(maxsize=64)
def _trace_rule(rule: RescoringRule, feature_count: int, parameter_count: int) -> Expr:
    score, *arguments = (argument(index, FLOAT32) for index in range(1 + 2 * feature_count + parameter_count))
    features, parameters = arguments[: 2 * feature_count], arguments[2 * feature_count :]
    return rule(score, features[:feature_count], features[feature_count:], *parameters)
