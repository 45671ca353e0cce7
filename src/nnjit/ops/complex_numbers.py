"""Complex arithmetic and the FFT. Primitives operate on a complex tensor as pairs of floats."""

from functools import lru_cache

import numpy as np

from nnjit import prims
from nnjit.ir import FLOAT32, FLOAT64, Array, Value, constant
from nnjit.prims import X
from nnjit.prims.views import is_empty
from nnjit.support.errors import InvalidModelError

COMPLEX64 = np.dtype(np.complex64)

_MAX_RADIX = 32  # A transform up to this length is one matrix multiplication.


def split_complex(z: Value) -> tuple[Value, Value]:
    """Return the real and imaginary parts of `z`."""
    pairs = prims.reinterpret(z, FLOAT32 if z.dtype == COMPLEX64 else FLOAT64, (z.size, 2))
    real, imaginary = (prims.reshape(prims.slice_axis(pairs, 1, index, index + 1), z.shape) for index in (0, 1))
    return real, imaginary


def make_complex(real: Value, imaginary: Value) -> Value:
    pairs = prims.concatenate([prims.reshape(part, (part.size, 1)) for part in (real, imaginary)], 1)
    return prims.reinterpret(pairs, np.result_type(real.dtype, COMPLEX64), real.shape)


def multiply(a: Value, b: Value) -> Value:
    (a_real, a_imaginary), (b_real, b_imaginary) = split_complex(a), split_complex(b)
    return make_complex(a_real * b_real - a_imaginary * b_imaginary, a_real * b_imaginary + a_imaginary * b_real)


def absolute(z: Value) -> Value:
    return _hypot(*split_complex(z))


@prims.fused
def _hypot(a: X, b: X) -> X:
    """Compute sqrt(a**2 + b**2) without intermediate overflow or underflow. Infinity takes precedence over NaN."""
    a, b = prims.absolute(a), prims.absolute(b)
    larger, smaller = prims.maximum(a, b), prims.minimum(a, b)
    ratio = prims.select(larger.equal(0), 0, smaller / larger)
    is_infinite = a.equal(np.inf) | b.equal(np.inf)
    return prims.select(is_infinite, np.inf, larger * prims.sqrt(1 + ratio * ratio))


def rfft2d(x: Value, height: int, width: int) -> Value:
    """Compute the real FFT of the last two axes, cropped or zero-padded to `height` and `width`."""
    if x.rank < 2 or any(size < 1 or size.bit_count() != 1 for size in (height, width)):
        raise InvalidModelError(
            f"input must have rank 2 or more and fft_length must be powers of two, not shape {list(x.shape)} and "
            f"{[height, width]}"
        )
    batch, columns = x.shape[:-2], width // 2 + 1
    cropped = prims.slice_axis(prims.slice_axis(x, -2, 0, height), -1, 0, width)
    padded = prims.pad(
        cropped, [*[(0, 0)] * len(batch), (0, height - cropped.shape[-2]), (0, width - cropped.shape[-1])]
    )
    if is_empty(padded):
        return prims.full((*batch, height, columns), 0, COMPLEX64)
    rows = _rfft(prims.reshape(padded, (-1, width)))
    spectrum = prims.reshape(rows, (-1, height, 2, columns))
    if height > 1:
        by_column = prims.reshape(prims.transpose(spectrum, (0, 3, 2, 1)), (-1, 2, height))
        spectrum = prims.transpose(prims.reshape(_fft(by_column), (-1, columns, 2, height)), (0, 3, 2, 1))
    return prims.reinterpret(prims.transpose(spectrum, (0, 1, 3, 2)), COMPLEX64, (*batch, height, columns))


def _rfft(x: Value) -> Value:
    """Transform real [signals, length] into [signals, 2, length / 2 + 1]."""
    signal_count, length = x.shape
    if length <= _MAX_RADIX:
        return prims.slice_axis(_fft(prims.reshape(x, (signal_count, 1, length))), 2, 0, length // 2 + 1)
    # Pack the even and odd samples as the real and imaginary parts of a signal of half the length.
    half_spectrum = _fft(prims.transpose(prims.reshape(x, (signal_count, length // 2, 2)), (0, 2, 1)))
    forwards = prims.concatenate([half_spectrum, prims.slice_axis(half_spectrum, 2, 0, 1)], 2)
    backwards = prims.slice_axis(forwards, 2, None, None, -1)
    a, b, c, d = map(constant, _make_rfft_split_factors(length))
    return (forwards * a + backwards * b) + (_swap_parts(forwards) * c + _swap_parts(backwards) * d)


def _swap_parts(z: Value) -> Value:
    return prims.slice_axis(z, -2, None, None, -1)


def _fft(x: Value) -> Value:
    """Transform [signals, parts, length] into [signals, 2, length]. `parts` is 1 for real input and 2 for complex."""
    signal_count, part_count, length = x.shape
    if length <= _MAX_RADIX:
        flat = prims.reshape(x, (signal_count, part_count * length))
        return prims.reshape(
            prims.matmul(flat, constant(_make_dft_matrix(length, part_count))), (signal_count, 2, length)
        )
    # Cooley-Tukey: view each signal as a matrix, transform its columns, apply twiddles, and transform its rows.
    radix = min(_MAX_RADIX, 1 << (length.bit_length() // 2))
    remaining_length = length // radix
    columns = prims.transpose(prims.reshape(x, (signal_count, part_count, radix, remaining_length)), (0, 3, 1, 2))
    partial = prims.reshape(
        _fft(prims.reshape(columns, (-1, part_count, radix))), (signal_count, remaining_length, 2, radix)
    )
    cosines, sines = _make_twiddle_factors(length, radix)
    rotated = partial * constant(cosines) + _swap_parts(partial) * constant(sines)
    rows = _fft(prims.reshape(prims.transpose(rotated, (0, 3, 2, 1)), (-1, 2, remaining_length)))
    ordered = prims.transpose(prims.reshape(rows, (signal_count, radix, 2, remaining_length)), (0, 2, 3, 1))
    return prims.reshape(ordered, (signal_count, 2, length))


def _compute_angles(rows: int, columns: int, length: int) -> Array:
    return np.asarray(np.outer(np.arange(rows), np.arange(columns)) % length * (2 * np.pi / length))


@lru_cache(maxsize=16)
def _make_dft_matrix(length: int, part_count: int) -> Array:
    angles = _compute_angles(length, length, length)
    cosines, sines = np.cos(angles), np.sin(angles)
    return np.block([[cosines, sines], [-sines, cosines]])[:, : part_count * length].astype(FLOAT32)


@lru_cache(maxsize=16)
def _make_twiddle_factors(length: int, radix: int) -> tuple[Array, Array]:
    """Return the multipliers of (real, imaginary) and of (imaginary, real) that apply each twiddle factor."""
    angles = _compute_angles(length // radix, radix, length)[:, np.newaxis]
    return np.cos(angles).astype(FLOAT32), (np.sin(angles) * [[1], [-1]]).astype(FLOAT32)


@lru_cache(maxsize=16)
def _make_rfft_split_factors(length: int) -> Array:
    """Return the multipliers of the half-length spectrum, of its reverse, and of both with their parts swapped."""
    angles = _compute_angles(2, length // 2 + 1, length)[1]
    cosines, sines = np.cos(angles), np.sin(angles)
    factors = [[1 - sines, 1 - sines], [1 + sines, -1 - sines], [cosines, -cosines], [cosines, cosines]]
    return np.asarray((np.array(factors) / 2).astype(FLOAT32))
