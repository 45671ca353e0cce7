"""Spectrograms and mel-frequency cepstral coefficients (MFCC)."""

import math
from typing import NamedTuple

import numpy as np

from nnjit import prims
from nnjit.ir import FLOAT32, FLOAT64, Array, TensorType, Value, constant
from nnjit.ir.symbolic import is_provably_equal, max_dim
from nnjit.ir.value import check_tensor_limits
from nnjit.ops import complex_numbers
from nnjit.ops.validation import check_rank
from nnjit.prims.views import limit_step
from nnjit.support.errors import InvalidModelError

_MIN_ENERGY = 1e-12


class MelFilterBank(NamedTuple):
    """Triangular filters, evenly spaced in mels between two frequencies given in hertz."""

    channel_count: int
    lower_frequency: float
    upper_frequency: float


def power_spectrogram(samples: Value, window_size: int, stride: int) -> Value:
    """Convert [samples, channels] to [channels, frames, bins], using a periodic Hann window."""
    check_rank(samples, "input", 2)
    if not (2 <= window_size <= 2**30 and stride >= 1):
        raise InvalidModelError(
            f"window_size must be in [2, 2**30] and stride positive, not {window_size} and {stride}"
        )
    (length, channels), fft_length = samples.shape, 1 << (window_size - 1).bit_length()
    shape = channels, max_dim(0, (length - window_size) // stride + 1), fft_length // 2 + 1
    if is_provably_equal(math.prod(shape), 0):
        return prims.full(shape, 0, FLOAT32)
    by_channel = prims.transpose(samples, (1, 0))
    frames = prims.as_strided(by_channel, (*shape[:2], 1, window_size), (length, limit_step(stride, length), 0, 1))
    hann = constant(np.hanning(window_size + 1)[:-1], FLOAT32)
    real, imaginary = complex_numbers.split_complex(complex_numbers.rfft2d(frames * hann, 1, fft_length))
    return prims.reshape(real * real + imaginary * imaginary, shape)


def mfcc(power: Value, sample_rate: int, filter_bank: MelFilterBank, coefficient_count: int) -> Value:
    """Convert a [channels, frames, bins] power spectrogram to [channels, frames, coefficients]."""
    check_rank(power, "spectrogram", 3)
    bin_count = int(power.shape[2])
    if (
        bin_count < 2
        or sample_rate <= 0
        or not 0 <= filter_bank.lower_frequency < filter_bank.upper_frequency
        or not 1 <= coefficient_count <= filter_bank.channel_count
    ):
        raise InvalidModelError(
            f"cannot compute {coefficient_count} coefficients with {filter_bank} from {bin_count} bins at a sample "
            f"rate of {sample_rate} Hz"
        )
    check_tensor_limits(TensorType(FLOAT64, (filter_bank.channel_count, max(bin_count, coefficient_count))))
    bin_width = sample_rate / 2 / (bin_count - 1)
    used_bins = range(bin_count)[
        int(filter_bank.lower_frequency / bin_width + 1.5) : int(filter_bank.upper_frequency / bin_width) + 1
    ]
    magnitudes = prims.sqrt(prims.slice_axis(power, 2, used_bins.start, used_bins.stop))
    energies = prims.matmul(
        magnitudes, constant(_make_filter_weights(np.array(used_bins) * bin_width, filter_bank), FLOAT32)
    )
    angles = np.outer(np.arange(coefficient_count), np.arange(filter_bank.channel_count) + 0.5) * (
        np.pi / filter_bank.channel_count
    )
    cosines = constant(np.sqrt(2 / filter_bank.channel_count) * np.cos(angles), FLOAT32)
    return prims.matmul(prims.log(prims.maximum(energies, _MIN_ENERGY)), cosines)


def _make_filter_weights(frequencies: Array, filter_bank: MelFilterBank) -> Array:
    """Return the [channel, frequency] weights of the filter bank."""
    low, high = _hertz_to_mels(np.array([filter_bank.lower_frequency, filter_bank.upper_frequency], FLOAT64))
    edges, spacing = np.linspace(low, high, filter_bank.channel_count + 2, retstep=True)
    return np.asarray(np.maximum(0, 1 - abs(_hertz_to_mels(frequencies) - edges[1:-1, np.newaxis]) / spacing))


def _hertz_to_mels(hertz: Array) -> Array:
    return np.asarray(1127 * np.log1p(hertz / 700))
