"""Suppress noise in 16 kHz audio, 8 ms at a time, with a stateful model.

The model takes the magnitudes of one 512-sample spectrum and returns a gain for each bin, as the DTLN example of
TensorFlow Lite Micro does. Its LSTM state summarises earlier frames, so the caller passes only the newest one.
"""

import argparse
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import soundfile

import nnjit
from nnjit.tools import dequantize, quantize

SAMPLE_RATE, FRAME_SIZE, HOP_SIZE = 16_000, 512, 128


def denoise(compiled: nnjit.CompiledModel, blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Yield one block of HOP_SIZE samples for each input block, with a latency of FRAME_SIZE - HOP_SIZE samples."""
    (spectrum_info,), (gain_info,) = compiled.inputs, compiled.outputs
    compiled.reset()  # clears the state that an earlier stream left
    frame, overlap_sum = np.zeros(FRAME_SIZE), np.zeros(FRAME_SIZE)
    for block in blocks:
        frame = np.concatenate([frame[HOP_SIZE:], block])
        spectrum = np.fft.rfft(frame)
        (gains,) = compiled.run(quantize(np.abs(spectrum).reshape(1, 1, -1), spectrum_info))
        overlap_sum += np.fft.irfft(spectrum * dequantize(gains, gain_info).ravel()) * HOP_SIZE / FRAME_SIZE
        yield overlap_sum[:HOP_SIZE]
        overlap_sum = np.concatenate([overlap_sum[HOP_SIZE:], np.zeros(HOP_SIZE)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("noisy", help="a mono audio file at 16 kHz")
    parser.add_argument("--output", default="denoised.wav", type=Path)
    arguments = parser.parse_args()
    if arguments.output.exists() and arguments.output.samefile(arguments.noisy):
        parser.error(f"--output {arguments.output} would overwrite the input")

    compiled = nnjit.load(arguments.model).compile(threads=1)
    with soundfile.SoundFile(arguments.noisy) as source:
        if (source.samplerate, source.channels) != (SAMPLE_RATE, 1):
            parser.error(f"{arguments.noisy} must be mono at {SAMPLE_RATE} Hz")
        with soundfile.SoundFile(arguments.output, "w", SAMPLE_RATE, 1) as destination:
            for block in denoise(compiled, source.blocks(HOP_SIZE, fill_value=0)):
                destination.write(block)
    print(f"wrote {arguments.output}")


if __name__ == "__main__":
    main()
