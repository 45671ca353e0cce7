"""How run time scales with batch size, and start-up time with layer count. Exits 1 if either exceeds its target."""

import argparse
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import nnjit
from benchmarks import targets
from benchmarks.runtimes import measure_median_seconds
from benchmarks.samples import MODEL_DIRECTORY, Sample, find_models
from support import Constant, Input, Output, operator, random, write_model

BATCH_SIZES, LAYER_COUNTS = (10, 100), (40, 400)
IMAGE_SHAPE = 1, 16, 16, 32
STARTUP_PROGRAM = f"""
import sys, time, numpy, nnjit
started = time.perf_counter()
nnjit.load(sys.argv[1]).compile(threads=1).run(numpy.zeros({IMAGE_SHAPE}, "float32"))
print(time.perf_counter() - started)
"""


def measure_batch_seconds(sample):
    (image,), model = sample.inputs, nnjit.load(sample.model)
    compiled_models = [
        model.compile(threads=1, shapes={model.inputs[0].name: (n, *image.shape[1:])}) for n in BATCH_SIZES
    ]
    runs = {
        n: partial(compiled_model.run, image.repeat(n, 0))
        for n, compiled_model in zip(BATCH_SIZES, compiled_models, strict=True)
    }
    return list(measure_median_seconds(runs, (), 2).values())


def build_deep_model(layer_count):
    """Return a model of alternating pointwise and depthwise convolutions, each with distinct weights."""
    model_input = x = Input(random(IMAGE_SHAPE))
    channels = IMAGE_SHAPE[3]
    for layer in range(layer_count):
        operator_name, shape, options = [
            ("CONV_2D", (channels, 1, 1, channels), {}),
            ("DEPTHWISE_CONV_2D", (1, 3, 3, channels), {"depth_multiplier": 1}),
        ][layer % 2]
        inputs = [x, Constant(random(shape, seed=layer)), Constant(random((channels,), seed=layer))]
        options |= {"stride_w": 1, "stride_h": 1, "fused_activation_function": "RELU6"}
        x = operator(operator_name, inputs, Output("float32", IMAGE_SHAPE), **options)
    return write_model([model_input], [x])


def measure_startup_seconds(layer_count):
    """Time loading, compiling and the first run, in a new process with an empty cache."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "deep.tflite")
        path.write_bytes(build_deep_model(layer_count))
        environment = os.environ | {"NNJIT_CACHE_DIR": str(Path(directory, "cache"))}
        return float(subprocess.check_output([sys.executable, "-c", STARTUP_PROGRAM, path], env=environment))


def check_growth(label, sizes, seconds, target):
    growth = seconds[1] / seconds[0]
    times = ", ".join(f"{time * 1e3:.1f} ms for {size}" for size, time in zip(sizes, seconds, strict=True))
    print(f"{label}: {times}: {growth:.1f} times, {'within' if growth <= target else 'EXCEEDS'} {target:g}")
    return growth <= target


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["resnet8*"], help="file name patterns for the batch test")
    parser.add_argument("--models", type=Path, default=MODEL_DIRECTORY, help="a directory of .tflite files")
    arguments = parser.parse_args()
    selected_samples = list(map(Sample, find_models(arguments.models, arguments.patterns)))
    if not selected_samples:
        parser.error(f"no model in {arguments.models} matches")
    results = [
        check_growth(f"{sample.name}, by images", BATCH_SIZES, measure_batch_seconds(sample), targets.MAX_BATCH_GROWTH)
        for sample in selected_samples
    ]
    startup_seconds = [min(measure_startup_seconds(layer_count) for _ in range(3)) for layer_count in LAYER_COUNTS]
    results.append(check_growth("start-up, by layers", LAYER_COUNTS, startup_seconds, targets.MAX_LAYER_GROWTH))
    return 0 if all(results) else 1


if __name__ == "__main__":
    raise SystemExit(main())
