"""RNG_BIT_GENERATOR. The specification leaves the variants open, so these produce the same bits as LiteRT's."""

import math

from nnjit import prims
from nnjit.ir import UINT8, UINT32, UINT64, DType, Shape, Value
from nnjit.ops.ranges import iota
from nnjit.ops.reshaping import stack, unstack
from nnjit.ops.sampling import Generator
from nnjit.prims import X
from nnjit.support.errors import InvalidModelError

# Threefry2x32-20, from Salmon et al., 2011
_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_KEY_PARITY = 0x1BD11BDA
_ROUND_COUNT = 20
_ROUNDS_PER_INJECTION = 4


def generate_bits(state: Value, algorithm: str, shape: Shape, dtype: DType) -> tuple[Value, Value]:
    """Return the next state and the random tensor. `state` is the key, the counter and, for Philox, a stream."""
    state_sizes = (2,) if algorithm == "THREEFRY" else (2, 3)
    if state.dtype != UINT64 or state.rank != 1 or state.size not in state_sizes:
        expected = " or ".join(f"uint64[{size}]" for size in state_sizes)
        raise InvalidModelError(f"the state of algorithm {algorithm} must be {expected}, not {state.type}")
    key, counter, *stream = unstack(state, 0, state.size)
    byte_count = math.prod(shape) * dtype.itemsize
    word_count = -(-byte_count // UINT64.itemsize)
    if algorithm == "THREEFRY":
        words, block_count = _threefry(iota(word_count, UINT64) + counter, key), word_count
    else:
        pairs = Generator(key, stream[0] if stream else key, counter).generate_word_pairs(word_count)
        words, block_count = _rotate_left(pairs, 32), -(-word_count // 2)
    data = prims.slice_axis(prims.reinterpret(words, UINT8, [word_count * UINT64.itemsize]), 0, 0, byte_count)
    return stack([key, counter + block_count, *stream], 0), prims.reinterpret(data, dtype, shape)


@prims.fused
def _threefry(counter: X, key: X) -> X:
    keys = [key.cast(UINT32), (key >> 32).cast(UINT32)]
    keys.append(keys[0] ^ keys[1] ^ _KEY_PARITY)
    low, high = counter.cast(UINT32) + keys[0], (counter >> 32).cast(UINT32) + keys[1]
    for index in range(_ROUND_COUNT):
        low += high
        high = _rotate_left(high, _ROTATIONS[index % len(_ROTATIONS)]) ^ low
        injection, remainder = divmod(index + 1, _ROUNDS_PER_INJECTION)
        if not remainder:
            low, high = low + keys[injection % 3], high + keys[(injection + 1) % 3] + injection
    return high.cast(UINT64) << 32 | low.cast(UINT64)


def _rotate_left(x: X, count: int) -> X:
    return x << count | x >> (8 * x.dtype.itemsize - count)
