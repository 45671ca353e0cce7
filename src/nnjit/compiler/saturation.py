"""Keeps `vpmaddubsw` exact. It multiplies twice as many bytes as `vpmaddwd` does, but saturates at 16 bits.

A sum of products of uint8 fits int16 if the positive weights add up to at most 128, and so do the negative ones.
Weights with one scale for a whole tensor are mostly that small. What exceeds the limit goes into *residual* steps.
"""

import numpy as np

from nnjit.artifact.weights import WeightStore
from nnjit.compiler.weight_format import find_stored_rows
from nnjit.ir import INT16, Array, Value

_STEP_DEPTH, _PANEL_WIDTH = 4, 16
_MAX_WEIGHT_SUM = 128
_MAX_WEIGHT_COUNT = 1 << 21  # residual steps are packed in memory, and not in chunks
_SAMPLED_PANELS = 8

# Relative to the int16 products of the same inputs.
_STEP_COSTS = {1: 0.8, 2: 0.68}
_RESIDUAL_STEP_COST = 1.0


def clip_weight_sums(steps: Array, merged_steps: int) -> Array:
    """Reduce int16 [steps, channels, 4] so that int16 holds a pair's sum over each `merged_steps` consecutive steps."""
    clipped = steps.clip(-128, 127)
    members = [clipped[step::merged_steps, :, index::2] for step in range(merged_steps) for index in range(2)]
    low, high = (np.full(members[0].shape, limit, INT16) for limit in (-_MAX_WEIGHT_SUM, _MAX_WEIGHT_SUM))
    for member in members:
        member[:] = weights = np.minimum(np.maximum(member, low), high)
        low -= np.minimum(weights, 0)
        high -= np.maximum(weights, 0)
    return clipped


def select_merged_steps(weights: Value, store: WeightStore) -> int:
    """Return how many steps to sum in int16, or 0 if `vpmaddwd` is faster. `weights` is [channels, 1, 1, depth]."""
    if weights.shape[3] % _STEP_DEPTH or weights.size > _MAX_WEIGHT_COUNT:
        return 0
    return store.get_or_compute(("merged steps", weights.constant_key), lambda: _compare_costs(weights))


def _compare_costs(weights: Value) -> int:
    channel_count, step_count = weights.shape[0], weights.shape[3] // _STEP_DEPTH
    width = min(channel_count, _PANEL_WIDTH)
    starts = np.linspace(0, channel_count - width, min(channel_count // width, _SAMPLED_PANELS), dtype=int)
    panels = find_stored_rows(weights).read()[starts[:, None] + np.arange(width)].astype(INT16)
    steps = panels.reshape(len(starts), width, step_count, _STEP_DEPTH).swapaxes(1, 2).reshape(-1, width, _STEP_DEPTH)
    costs = {0: 1.0}
    for merged_steps, step_cost in _STEP_COSTS.items():
        if not step_count % merged_steps:
            residual_share = (clip_weight_sums(steps, merged_steps) != steps).any((1, 2)).mean()
            costs[merged_steps] = step_cost + residual_share * _RESIDUAL_STEP_COST
    return min(costs, key=costs.__getitem__)
