"""A mixture-of-experts feed-forward layer, in which each token runs only the experts that it is routed to."""

import math
from collections.abc import Callable
from typing import NamedTuple

from nnjit import prims
from nnjit.ir import FLOAT32, INT32, Value
from nnjit.ir.symbolic import is_provably_equal, min_dim
from nnjit.ops.indexing import take
from nnjit.ops.ranges import iota
from nnjit.ops.reshaping import expand_dims, flatten

_MIN_BLOCK_TOKENS = 4  # fewer tokens are faster without grouping
_MAX_BLOCK_TOKENS = 128
_MAX_TILE_ROWS = 32  # of weights, so that their dequantized copy stays in the cache


class ExpertWeights(NamedTuple):
    """One projection of every expert. Weights stay as stored, and only a selected expert's are dequantized."""

    values: Value  # [outputs, experts, inputs]
    scales: Value | None = None  # [outputs, experts, blocks]
    zero_point: float = 0

    def project(self, x: Value, expert: Value) -> Value:
        """Multiply `x`, of shape [tokens, inputs], by the weights of the `expert` with this scalar index."""
        output_count, _, input_count = self.values.shape
        block_count = 1 if self.scales is None else self.scales.shape[2]
        tile_size = math.gcd(output_count, _MAX_TILE_ROWS)

        def project_tile(_: list[Value], tiles: list[Value]) -> tuple[list[Value], list[Value]]:
            values, *scales = (prims.reshape(prims.gather(y, expert, 1), (tile_size, block_count, -1)) for y in tiles)
            weights = (values.cast(FLOAT32) - self.zero_point) * scales[0].cast(FLOAT32) if scales else values
            if is_provably_equal(x.shape[0], 1):
                return [], [prims.reduce(weights * prims.reshape(x, weights.shape[1:]), "add", (1, 2))]
            # The tokens are the operand that gets packed, since they are the same for every tile.
            return [], [prims.matmul(prims.reshape(weights, (tile_size, input_count)), x)]

        stored = [self.values] if self.scales is None else [self.values, self.scales]
        _, (sums,) = prims.loop(project_tile, [], [prims.reshape(y, (-1, tile_size, *y.shape[1:])) for y in stored])
        return prims.transpose(prims.reshape(sums, (output_count, x.shape[0])), (1, 0))


def apply_experts(
    tokens: Value, experts: Value, route_weights: Value, expert_count: int, run_expert: Callable[[Value, Value], Value]
) -> Value:
    """Return, for each token, the weighted sum of `run_expert(token, expert)` over its routes.

    `tokens` is [tokens, features]. `experts` and `route_weights` are [tokens, routes]. The routes are grouped into
    blocks of equal size that each have one expert, and a loop runs one block in each iteration.
    """
    (token_count, route_count), features = experts.shape, tokens.shape[1]
    routes = flatten(experts)
    rows = prims.broadcast_to(expand_dims(tokens, 1), (token_count, route_count, features))
    rows = prims.reshape(rows, (routes.size, features))
    mean_load = routes.size // expert_count
    # The two cases need different kernels, so a dynamic token count is compiled once for each.
    block_size = min_dim(mean_load, _MAX_BLOCK_TOKENS) if mean_load >= _MIN_BLOCK_TOKENS else 1
    block_count = min_dim(routes.size, (routes.size + expert_count * (block_size - 1)) // block_size)
    slots = _assign_slots(routes, expert_count, block_size)
    padded = prims.scatter(prims.full((block_count * block_size, features), 0, tokens.dtype), slots, rows)
    block_experts = prims.scatter(prims.full([block_count], 0, INT32), slots / block_size, routes)
    _, (results,) = prims.loop(
        lambda _, block: ([], [run_expert(*block)]),
        [],
        [prims.reshape(padded, (block_count, block_size, features)), block_experts],
    )
    routed = prims.gather(prims.reshape(results, padded.shape), prims.reshape(slots, experts.shape))
    return prims.reduce(routed * expand_dims(route_weights, -1), "add", 1, keep_axes=False)


def _assign_slots(routes: Value, expert_count: int, block_size: int) -> Value:
    """Return a distinct row for each route, such that the rows of one expert start at a block boundary."""
    running_counts = prims.cumulative_sum(expand_dims(routes, 1).equal(iota(expert_count)).cast(INT32), 0)
    counts = flatten(prims.slice_axis(running_counts, 0, -1, None))
    padded_counts = (counts + (block_size - 1)) / block_size * block_size
    first_slots = prims.cumulative_sum(padded_counts, 0) - padded_counts
    return prims.gather(first_slots, routes) + take(running_counts, routes, 1, batch_axes=1) - 1
