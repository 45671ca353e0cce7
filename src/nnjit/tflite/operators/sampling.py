"""Random number operators."""

from collections.abc import Callable

import numpy as np

from nnjit.ir import INT32, UINT64, Value
from nnjit.ir.program import RANDOM_SEEDS
from nnjit.ops import reshaping, sampling
from nnjit.tflite.node import Node
from nnjit.tflite.registry import register_operator

_SEED_NOTE = "With a seed, the sequence equals LiteRT's. `reset` restarts it; a resize does not."


@register_operator("RANDOM_UNIFORM", inputs=1, types={"output": "float32"}, note=_SEED_NOTE, has_state=True)
def random_uniform(node: Node) -> Value:
    return _sample(node, lambda generator: sampling.uniform(generator, node.read_sizes(0)))


@register_operator("RANDOM_STANDARD_NORMAL", inputs=1, types={"output": "float32"}, note=_SEED_NOTE, has_state=True)
def random_standard_normal(node: Node) -> Value:
    return _sample(node, lambda generator: sampling.standard_normal(generator, node.read_sizes(0)))


@register_operator(
    "MULTINOMIAL", inputs=2, types={0: "float32", "output": "int32 int64"}, note=_SEED_NOTE, has_state=True
)
def multinomial(node: Node) -> Value:
    classes = _sample(
        node, lambda generator: sampling.multinomial(generator, node.get_input(0).value, node.read_size(1))
    )
    return classes.cast(node.output.dtype)


def _sample(node: Node, sample_function: Callable[[sampling.Generator], tuple[Value, sampling.Generator]]) -> Value:
    """Call `sample_function` with the operator's generator, which is kept in the state. Seeds 0 and 0 mean random."""
    option_seeds = np.array([node.options.seed, node.options.seed2])
    seeds = option_seeds.astype(INT32).astype(UINT64).tolist()  # LiteRT keeps 32 bits of each
    key = ("generator" if any(seeds) else RANDOM_SEEDS, node.context.subgraph, node.context.operator.outputs)
    state = node.tracer.get_state(key, np.array([*(seeds if any(seeds) else sampling.make_random_seeds()), 0], UINT64))
    samples, advanced = sample_function(sampling.Generator(*reshaping.unstack(state, 0, 3)))
    node.tracer.set_state(key, reshaping.stack(advanced, 0))
    return samples
