"""Random numbers from Philox4x32-10 (Salmon et al., 2011), in the same sequence as LiteRT and AOSP.

The generator is a pure function of its seeds and a counter, so each element is computed independently.
"""

import math
import secrets
from collections.abc import Sequence
from typing import NamedTuple

from nnjit import prims
from nnjit.ir import FLOAT32, FLOAT64, UINT64, Value
from nnjit.ir.symbolic import is_static
from nnjit.ops.ranges import iota
from nnjit.ops.reshaping import as_shape, flatten
from nnjit.ops.searching import search_sorted
from nnjit.prims import X
from nnjit.support.errors import InvalidModelError

_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_INCREMENTS = 0x9E3779B9, 0xBB67AE85
_ROUND_COUNT = 10
_WORD_MASK = 2**32 - 1
_WORDS_PER_BLOCK = 4


class Generator(NamedTuple):
    """The state of a Philox generator, as three uint64 scalars."""

    seed: Value
    stream: Value
    counter: Value  # In blocks of four 32-bit words.

    def skip(self, block_count: int) -> Generator:
        return self._replace(counter=self.counter + (block_count % 2**64 if is_static(block_count) else block_count))

    def generate_word_pairs(self, count: int) -> Value:
        """Return the next `count` pairs of words, each as a uint64 with the earlier word in its upper half."""
        return _philox(iota(count, UINT64), *self)


def make_random_seeds() -> list[int]:
    """Return two 64-bit seeds from the operating system, for a model that gives none."""
    return [secrets.randbits(64) for _ in range(2)]


@prims.fused
def _philox(index: X, seed: X, stream: X, counter: X) -> X:
    block = counter + (index >> 1)
    a, b, c, d = block & _WORD_MASK, block >> 32, stream & _WORD_MASK, stream >> 32
    for round_index in range(_ROUND_COUNT):
        first, second = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
        a = ((second >> 32) ^ b ^ (seed + round_index * _KEY_INCREMENTS[0])) & _WORD_MASK
        c = ((first >> 32) ^ d ^ ((seed >> 32) + round_index * _KEY_INCREMENTS[1])) & _WORD_MASK
        b, d = second & _WORD_MASK, first & _WORD_MASK
    return prims.select((index & 1).equal(0), a << 32 | b, c << 32 | d)


@prims.fused
def _to_unit_float(word: X) -> X:
    return (word & (2**23 - 1)).cast(FLOAT32) * 2.0**-23


def _generate_uniform_pairs(generator: Generator, shape: Sequence[int]) -> tuple[Value, Value]:
    pairs = prims.reshape(generator.generate_word_pairs(-(-math.prod(as_shape(shape)) // 2)), (-1, 1))
    return _to_unit_float(pairs >> 32), _to_unit_float(pairs)


def _interleave_pairs(generator: Generator, even: Value, odd: Value, shape: Sequence[int]) -> tuple[Value, Generator]:
    count = math.prod(shape)
    values = prims.slice_in_bounds(flatten(prims.concatenate([even, odd], 1)), 0, 0, count)
    return prims.reshape(values, shape), generator.skip(-(-count // _WORDS_PER_BLOCK))


def uniform(generator: Generator, shape: Sequence[int]) -> tuple[Value, Generator]:
    """Return float32 samples in [0, 1), and the advanced generator."""
    return _interleave_pairs(generator, *_generate_uniform_pairs(generator, shape), shape)


def standard_normal(generator: Generator, shape: Sequence[int]) -> tuple[Value, Generator]:
    """Return normal samples by the Box-Muller transform, and the advanced generator."""
    first, second = _generate_uniform_pairs(generator, shape)
    radius = prims.sqrt(-2.0 * prims.log(prims.maximum(first, 1e-7)))
    angle = (second.cast(FLOAT64) * math.tau).cast(FLOAT32)
    return _interleave_pairs(generator, prims.sin(angle) * radius, prims.cos(angle) * radius, shape)


def multinomial(generator: Generator, logits: Value, sample_count: int) -> tuple[Value, Generator]:
    """Sample classes for each row of `logits`. A class whose logit is not finite is never sampled."""
    if logits.rank != 2 or not logits.shape[1] or sample_count < 0:
        raise InvalidModelError(
            f"logits must be a matrix with at least one class and the sample count must not be negative, "
            f"but they are {logits.type} and {sample_count}"
        )
    batch = logits.shape[0]
    float64_logits = logits.cast(FLOAT64)
    is_finite = abs(float64_logits) < math.inf
    max_logit = prims.reduce(prims.select(is_finite, float64_logits, -math.inf), "max", 1)
    cumulative = prims.cumulative_sum(prims.select(is_finite, prims.exp(float64_logits - max_logit), 0.0), 1)
    fractions = (generator.generate_word_pairs(batch * sample_count) & (2**52 - 1)).cast(FLOAT64) * 2.0**-52
    targets = prims.reshape(fractions, (batch, sample_count)) * prims.slice_axis(cumulative, 1, -1, None)
    # LiteRT reserves this many blocks for a call, far more than it uses.
    reserved_block_count = batch * -(-sample_count // 4) * 2048
    return search_sorted(cumulative, targets), generator.skip(reserved_block_count)
