"""The cost of new sizes: time, compilations and memory on Mask R-CNN2Go, and memory over many waveform lengths.

Linux only. Exits 1 if any misses its target.
"""

import argparse
import gc
import itertools
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from benchmarks import targets
from benchmarks.runtimes import INTERFACES
from benchmarks.samples import MODEL_DIRECTORY
from benchmarks.waveform import create_resizing_runner, read_memory_usage
from nnjit import nnapi
from nnjit.nnapi.graph import DTYPES

FIRST_SIZE = (462, 320)
MIN_SIZE, MAX_SIZE = (49, 66), (500, 500)
MEGABYTE = 1 << 20


class SizeResult(NamedTuple):
    detection_count: int
    first_seconds: float
    second_seconds: float
    compiled: bool
    peak_bytes: int


def load_graph(directory):
    """Build the model from `graph.json` (operands and operations) and `weights.npz` (arrays by operand index)."""
    graph, weights = json.loads((directory / "graph.json").read_text()), np.load(directory / "weights.npz")
    model = nnapi.Model()
    for operand in graph["operands"]:
        index = model.add_operand(
            operand["type"], operand["dims"], scale=operand["scale"], zero_point=operand["zero_point"]
        )
        if operand["lifetime"].startswith("CONSTANT"):
            dtype = DTYPES[nnapi.OperandType[operand["type"]]]
            value = np.array(operand["value"], dtype) if "value" in operand else weights[str(index)]
            model.set_operand_value(index, value)
    for operation in graph["operations"]:
        model.add_operation(operation["type"], operation["inputs"], operation["outputs"])
    model.identify_inputs_and_outputs(graph["inputs"], graph["outputs"])
    model.finish()
    return model


def make_inputs(photo, size):
    height, width = size
    pixels = np.asarray(photo.resize((width, height)), np.float32)
    return (
        pixels.transpose(2, 0, 1)[None].copy(),
        np.array([[height, width, height / photo.height]], np.float32),
        np.array([size], np.float32),
        8 * np.array([size], np.uint16),
    )


def generate_sizes(count):
    """Return both extremes, then log-uniform random sizes, so that small images with few regions are covered."""
    random, sizes = np.random.default_rng(0), dict.fromkeys([FIRST_SIZE, MAX_SIZE, MIN_SIZE])
    while len(sizes) <= count:
        height, width = np.exp(random.uniform(np.log(MIN_SIZE), np.log(MAX_SIZE)))
        sizes[int(height), int(width)] = None
    return list(sizes)[1:]


def time_run(compiled, inputs):
    """Use the calling thread's CPU time, which other processes disturb less. It works or spins throughout a run."""
    start_time = time.thread_time()
    scores, *_ = compiled.run(*inputs)
    return time.thread_time() - start_time, len(scores)


def measure_size(compiled, photo, size, cache):
    """A compilation is detected as a new file in the cache."""
    inputs, cache_files = make_inputs(photo, size), set(cache.rglob("*"))
    first_seconds, detection_count = time_run(compiled, inputs)
    second_seconds, _ = time_run(compiled, inputs)
    has_compiled = set(cache.rglob("*")) != cache_files
    return SizeResult(detection_count, first_seconds, second_seconds, has_compiled, read_memory_usage()[0])


def measure_sizes(model, photos, sizes, threads, cache):
    compiled = model.compile(threads=threads, cache=cache)
    compiled.run(*make_inputs(photos[0], FIRST_SIZE))
    gc.collect()  # otherwise the full collection pending from loading would be timed with some size
    return [measure_size(compiled, photo, size, cache) for photo, size in zip(itertools.cycle(photos), sizes)]


def check_image_sizes(arguments):
    """Each repeat compiles the model anew, so each has a first run of every size. The fastest times count."""
    photos = [Image.open(path).convert("RGB") for path in arguments.photos]
    model, sizes = load_graph(arguments.graph), generate_sizes(arguments.sizes)
    with tempfile.TemporaryDirectory() as cache:
        repeats = [
            measure_sizes(model, photos, sizes, arguments.threads, Path(cache)) for _ in range(arguments.repeats)
        ]
    results = dict(zip(sizes, zip(*repeats, strict=True), strict=True))
    extra_seconds = {
        size: min(x.first_seconds for x in runs) - min(x.second_seconds for x in runs) for size, runs in results.items()
    }
    median, worst_size = statistics.median(extra_seconds.values()), max(sizes, key=extra_seconds.get)
    compiled_sizes = [size for size, runs in results.items() if any(x.compiled for x in runs)]
    halfway_peak, end = repeats[0][len(sizes) // 2].peak_bytes, repeats[0][-1].peak_bytes
    counts = [x.detection_count for x in repeats[0]]
    print(f"{len(sizes)} image sizes, with {min(counts)} to {max(counts)} detections")
    print(
        f"first run over second: median {median * 1e3:.2f} ms, "
        f"worst {extra_seconds[worst_size] * 1e3:.2f} ms at {worst_size}"
    )
    print(f"sizes that compiled: {compiled_sizes or 'none'}")
    print(f"peak memory: {halfway_peak / MEGABYTE:.0f} MB halfway, {end / MEGABYTE:.0f} MB at the end")
    return (
        extra_seconds[worst_size] <= targets.MAX_NEW_SIZE_SECONDS
        and not compiled_sizes
        and end <= halfway_peak * targets.MAX_MEMORY_GROWTH
    )


def check_waveform_lengths(interface, length_count):
    run, samples = create_resizing_runner(interface), np.ones((1, length_count), np.float32)
    usages = []
    for lengths in np.array_split(np.random.default_rng(0).permutation(length_count) + 1, 2):
        for length in lengths:
            run(samples[:, :length])
        usages.append(read_memory_usage())
    (halfway_bytes, halfway_mappings), (end_bytes, end_mappings) = usages
    print(
        f"{length_count:,} waveform lengths, {interface}: peak {halfway_bytes / MEGABYTE:.1f} MB and "
        f"{halfway_mappings} mappings halfway, {end_bytes / MEGABYTE:.1f} MB and {end_mappings} at the end"
    )
    return max(end_bytes / halfway_bytes, end_mappings / halfway_mappings) <= targets.MAX_MEMORY_GROWTH


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--graph", type=Path, default=MODEL_DIRECTORY.parent / "nnapi/maskrcnn2go", help="model directory"
    )
    parser.add_argument("--photos", type=Path, nargs="+", default=sorted(MODEL_DIRECTORY.glob("images/*")))
    parser.add_argument("--sizes", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--lengths", type=int, default=100_000)
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()

    # The waveforms go first, since the larger model's peak would hide their growth.
    outcomes = [check_waveform_lengths(interface, arguments.lengths) for interface in INTERFACES]
    if not all([*outcomes, check_image_sizes(arguments)]):
        sys.exit("a target is missed")


if __name__ == "__main__":
    main()
