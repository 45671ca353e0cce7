"""The sampler's distribution, against the definition of temperature, top-k and top-p."""

import numpy as np
import pytest

import nnjit
from nnjit.tools.generation.sampling import Sampler, find_largest

SAMPLE_COUNT = 6000
# The 37 small values are in the sampler's tail at temperature 1, and have about a quarter of the probability.
LOGITS = np.random.default_rng(0).permutation(np.float32([5, 4.5, 3, -np.inf, *np.linspace(0.5, 1.2, 37)]))


def compute_probabilities(temperature, top_k, top_p):
    order = np.argsort(-LOGITS)[: top_k or None]
    weights = np.exp(LOGITS[order].astype(np.float64) / temperature)
    weights *= np.cumsum(weights) - weights < top_p * weights.sum()
    return np.bincount(order, weights / weights.sum(), len(LOGITS))


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(1, 0, 1), (0.3, 0, 1), (50, 0, 1), (1, 5, 1), (1, 99, 1), (1, 0, 0.4), (1, 0, 0.65), (1, 0, 0.9), (2, 20, 0.7)],
)
def test_frequencies_match_the_probabilities(temperature, top_k, top_p):
    sampler = Sampler(temperature, top_k, top_p, seed=0)
    counts = np.bincount([sampler.sample_token(LOGITS) for _ in range(SAMPLE_COUNT)], minlength=len(LOGITS))
    expected = compute_probabilities(temperature, top_k, top_p) * SAMPLE_COUNT
    assert not counts[expected == 0].any()
    assert (abs(counts - expected) <= 4 * np.sqrt(expected) + 1).all()
    assert abs((counts - expected)[LOGITS < 2].sum()) <= 4 * np.sqrt(expected[LOGITS < 2].sum()) + 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("temperature", [0, 1e-300, 1e-38, 1e-9, 1e300])
def test_extreme_temperatures(temperature):
    sampler = Sampler(temperature, top_p=0.99, seed=0)
    tokens = {sampler.sample_token(LOGITS) for _ in range(500)}
    assert tokens == ({LOGITS.argmax()} if temperature < 1 else set(np.flatnonzero(-np.inf < LOGITS)))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_logit_is_an_error(value):
    with pytest.raises(nnjit.Error, match=f"largest logit is {value}"):
        Sampler(0).sample_token(np.float32([0, value, 1]))


@pytest.mark.parametrize("size", [50, 3000, 49_152])
@pytest.mark.parametrize("count", [1, 40, 49])
def test_find_largest(size, count):
    generator = np.random.default_rng(size)
    for values in (generator.standard_normal(size), np.arange(size), generator.integers(3, size=size)):
        indices = find_largest(values, count)
        assert len(set(indices)) == count
        np.testing.assert_array_equal(np.sort(values[indices]), np.sort(values)[-count:])
