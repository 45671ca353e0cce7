"""Runs the small int8 model that ships in the package on a held-out set of handwritten digits."""

import statistics
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from nnjit import load
from nnjit.ir import Array
from nnjit.tools.analysis.benchmark import time_interleaved
from nnjit.tools.io.arrays import dequantize, quantize

DEMO_MODEL = Path(__file__).parent / "demo_data" / "digits_int8.tflite"
DEMO_DIGITS = DEMO_MODEL.with_name("unseen_digits.npz")

_SAMPLE_COUNT = 4
_TIMING_SECONDS = 0.2


@dataclass(frozen=True)
class Sample:
    digit: int
    prediction: int
    score: float
    image: Array = field(repr=False)


@dataclass(frozen=True)
class Demo:
    model: str
    samples: list[Sample]
    digits: int
    correct: int
    equals_reference: bool  # the outputs are bit-identical to the reference back end's
    start_up_seconds: float
    seconds_per_digit: float


def demo() -> Demo:
    """Classify the digits, and check the outputs against the reference back end."""
    with np.load(DEMO_DIGITS) as data:
        images, digits = data["images"], data["digits"]
    start_time = time.perf_counter()
    model = load(DEMO_MODEL)
    compiled = model.compile(threads=1)
    batch = quantize(images, model.inputs[0])
    (stored,) = compiled.run(batch)
    start_up = time.perf_counter() - start_time

    scores = dequantize(stored, model.outputs[0])
    predictions = scores.argmax(axis=1)
    samples = [
        Sample(int(digits[n]), int(predictions[n]), float(scores[n].max()), images[n]) for n in range(_SAMPLE_COUNT)
    ]
    (expected,) = model.compile(backend="reference").run(batch)
    single = batch[:1]
    times = time_interleaved({"run": lambda: compiled.run(single)}, _TIMING_SECONDS)["run"]
    return Demo(
        str(DEMO_MODEL),
        samples,
        len(digits),
        int(np.sum(predictions == digits)),
        np.array_equal(stored, expected),
        start_up,
        statistics.median(times),
    )
