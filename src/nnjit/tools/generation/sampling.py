"""Draws tokens from logits. It is exact, though it sorts and exponentiates only a few of them in a typical step."""

import math

import numpy as np

from nnjit import Error
from nnjit.ir import Array

_GROUPS_PER_CANDIDATE = 32
_MAX_FLOAT32 = float(np.finfo(np.float32).max)


class Sampler:
    """Applies `temperature`, then `top_k`, then `top_p`. Tokens that tie at the edge of `top_p` are all kept."""

    def __init__(self, temperature: float, top_k: int = 0, top_p: float = 1, seed: int | None = None) -> None:
        self._temperature, self._top_k, self._top_p = temperature, top_k, top_p
        self._generator = np.random.default_rng(seed)

    def sample_token(self, logits: Array) -> int:
        best = int(logits.argmax())  # the first NaN, if there is one
        if not math.isfinite(maximum := float(logits[best])):
            raise Error(f"the model's largest logit is {maximum}")
        if self._temperature < 1 / _MAX_FLOAT32 or self._top_k == 1 or self._top_p == 0:
            return best
        if not 0 < self._top_k < len(logits):
            return self._sample_nucleus(logits, maximum)
        candidates = find_largest(logits, self._top_k)
        return int(candidates[self._sample_nucleus(logits[candidates], maximum)])

    def _sample_nucleus(self, logits: Array, maximum: float) -> int:
        """The head is the tokens that weigh at least 1 / len(logits), so that all others together weigh under 1."""
        threshold = np.float32(max(maximum - self._temperature * math.log(len(logits)), -_MAX_FLOAT32))
        head = np.flatnonzero(logits >= threshold)
        head_weights = self._compute_weights(logits[head], maximum)
        cumulative = np.cumsum(head_weights, dtype=np.float64)
        while True:  # rejection sampling, with a uniform proposal of total weight 1 for the tail
            if (point := self._generator.random() * (cumulative[-1] + 1)) < cumulative[-1]:
                position = np.searchsorted(cumulative, point, side="right")
                token, weight = int(head[position]), head_weights[position]
                if self._top_p == 1 or head_weights[head_weights > weight].sum() < self._top_p * cumulative[-1]:
                    return token  # the tail's weight could only make the nucleus larger
                break
            token = int(self._generator.integers(len(logits)))
            acceptance = math.exp((float(logits[token]) - maximum) / self._temperature) * len(logits)
            if logits[token] < threshold and self._generator.random() < acceptance:
                break
        return token if self._top_p == 1 else self._restrict_to_nucleus(token, logits, maximum, head_weights)

    def _restrict_to_nucleus(self, token: int, logits: Array, maximum: float, head_weights: Array) -> int:
        """Return `token`, a sample of the whole distribution, if it is in the nucleus, or else a sample of that."""
        weights = self._compute_weights(logits, maximum)
        mass = self._top_p * weights.sum()
        descending = np.sort(head_weights if head_weights.sum() >= mass else weights)[::-1]
        min_weight = descending[np.searchsorted(np.cumsum(descending[:-1], dtype=np.float64), mass)]
        if weights[token] >= min_weight:
            return token
        nucleus = np.flatnonzero(weights >= min_weight)
        cumulative = np.cumsum(weights[nucleus], dtype=np.float64)
        return int(nucleus[np.searchsorted(cumulative[:-1], self._generator.random() * cumulative[-1], side="right")])

    def _compute_weights(self, logits: Array, maximum: float) -> Array:
        """Return probabilities, scaled so that the largest is 1."""
        with np.errstate(over="ignore"):
            weights: Array = logits - maximum
            weights /= min(self._temperature, _MAX_FLOAT32)
        return np.exp(weights, out=weights)


def find_largest(values: Array, count: int) -> Array:
    """Return the indices of the `count` largest values, in no particular order.

    The `count` largest maxima of disjoint groups bound them from below, which leaves few values to partition.
    """
    group_count = min(count * _GROUPS_PER_CANDIDATE + 1024, len(values))
    maxima = values[: len(values) // group_count * group_count].reshape(-1, group_count).max(axis=0)
    candidates = np.flatnonzero(values >= np.partition(maxima, -count)[-count])
    return candidates[np.argpartition(values[candidates], -count)[-count:]]
