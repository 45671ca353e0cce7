"""FarmHash's Fingerprint64, vectorised over byte strings of equal length."""

from collections.abc import Callable

from nnjit import prims
from nnjit.ir import UINT32, UINT64, DType, Value
from nnjit.ops.reshaping import unstack
from nnjit.prims import X

_K0, _K1, _K2 = 0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F
_BLOCK_BYTES = 64
type _WordReader = Callable[[int], Value]


def fingerprint64(strings: Value) -> Value:
    """Return the uint64 hash of each row of a uint8 matrix with at least 4 columns."""
    length = strings.shape[1]
    multiplier = (_K2 + 2 * length) % 2**64

    def read_word(offset: int, dtype: DType = UINT64) -> Value:
        start = offset % length
        sliced = prims.slice_axis(strings, 1, start, start + dtype.itemsize)
        return prims.reinterpret(sliced, dtype, strings.shape[:1]).cast(UINT64)

    if length < 8:
        return _hash_pair((read_word(0, UINT32) << 3) + length, read_word(-4, UINT32), multiplier)
    if length <= 16:
        head, tail = read_word(0) + _K2, read_word(-8)
        return _hash_pair(
            _rotate_right(tail, 37) * multiplier + head, (_rotate_right(head, 25) + tail) * multiplier, multiplier
        )
    return _hash_short(read_word, length, multiplier) if length <= _BLOCK_BYTES else _hash_long(strings)


def _hash_short(read_word: _WordReader, length: int, multiplier: int) -> Value:
    def mix(a: Value, b: Value, c: Value, d: Value, salt: Value | int) -> tuple[Value, Value]:
        total = _rotate_right(a + b, 43) + _rotate_right(c, 30) + d
        return total, _hash_pair(total, a + _rotate_right(b + salt, 18) + c, multiplier)

    head = read_word(0) * (_K1 if length <= 32 else _K2)
    total, outer = mix(head, read_word(8), read_word(-8) * multiplier, read_word(-16) * _K2, _K2)
    if length <= 32:
        return outer
    ends = (total + read_word(-32)) * multiplier, (outer + read_word(-24)) * multiplier
    return mix(read_word(16) * multiplier, read_word(24), *ends, head)[1]


def _hash_long(strings: Value) -> Value:
    """Hash strings of over 64 bytes: each leading block updates seven state words, and then the last 64 bytes do."""
    string_count, length = strings.shape
    leading_block_count = (length - 1) // _BLOCK_BYTES

    def read_blocks(start: int, blocks: int) -> Value:
        sliced = prims.slice_axis(strings, 1, start, start + blocks * _BLOCK_BYTES)
        return prims.move_axis(prims.reinterpret(sliced, UINT64, (string_count, blocks, 8)), 0, 2)

    def step(state: list[Value], elements: list[Value]) -> tuple[list[Value], list[Value]]:
        return _process_block(state, elements[0], _K1, 1), []

    blocks, zero = read_blocks(0, leading_block_count), prims.full([string_count], 0, UINT64)
    first_word = prims.reshape(prims.slice_axes(blocks, slice(1), slice(1)), [string_count])
    y = zero + (81 * _K1 + 113) % 2**64
    x, z = first_word + 81 * _K2 % 2**64, _xor_shift(y * _K2 + 113) * _K2
    state, _ = prims.loop(step, [x, y, z, zero, zero, zero, zero], [blocks])

    x, y, z, v0, v1, w0, w1 = state
    multiplier = ((z & 0xFF) << 1) + _K1
    w0 = w0 + (length - 1) % _BLOCK_BYTES
    v0 = v0 + w0
    last = prims.reshape(read_blocks(length - _BLOCK_BYTES, 1), (8, string_count))
    x, y, z, v0, v1, w0, w1 = _process_block([x, y, z, v0, v1, w0 + v0, w1], last, multiplier, 9)
    return _hash_pair(
        _hash_pair(v0, w0, multiplier) + _xor_shift(y) * _K0 + z, _hash_pair(v1, w1, multiplier) + x, multiplier
    )


def _process_block(state: list[Value], block: Value, multiplier: Value | int, weight: int) -> list[Value]:
    x, y, z, v0, v1, w0, w1 = state
    words = unstack(block, 0, 8)
    x = (_rotate_right(x + y + v0 + words[1], 37) * multiplier) ^ (w1 * weight)
    y = _rotate_right(y + v1 + words[6], 42) * multiplier + v0 * weight + words[5]
    z = _rotate_right(z + w0, 33) * multiplier
    return [z, y, x, *_mix_words(words[:4], v1 * multiplier, x + w0), *_mix_words(words[4:], z + w1, y + words[2])]


def _mix_words(words: list[Value], a: Value, b: Value) -> tuple[Value, Value]:
    first = a + words[0]
    total = first + words[1] + words[2]
    return total + words[3], _rotate_right(b + first + words[3], 21) + _rotate_right(total, 44) + first


@prims.fused
def _hash_pair(u: X, v: X, multiplier: X | int) -> X:
    return _xor_shift((v ^ _xor_shift((u ^ v) * multiplier)) * multiplier) * multiplier


@prims.fused
def _rotate_right(x: X, count: int) -> X:
    return x >> count | x << (64 - count)


@prims.fused
def _xor_shift(x: X) -> X:
    return x ^ x >> 47
