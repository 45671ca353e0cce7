"""Exported libraries: run time relative to the JIT, size and memory. Exits 1 if any misses its target."""

import argparse
import ctypes
import math
import statistics
import subprocess
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

import numpy as np

import nnjit
from benchmarks import targets
from benchmarks.samples import MODEL_DIRECTORY, Sample, find_models

SIZE_MODEL, MEMORY_MODEL = "kws_dscnn_int8", "mobilenet_v2_224_int8"
MIN_BATCH_SECONDS = 200e-6  # shorter runs are timed in batches


def build_client(directory, name, *flags):
    sources = Path(__file__).with_suffix(".c"), directory / "libmodel.a"
    subprocess.run(["cc", "-O2", *flags, "-I", directory, *sources, "-pthread", "-o", directory / name], check=True)
    return directory / name


def measure_seconds(sample, directory, thread_count, seconds):
    """Return the fastest run of the JIT and of the library. Both keep the model's dynamic sizes."""
    model = nnjit.load(sample.path)
    shapes = {index: array.shape for index, array in enumerate(sample.inputs)}
    model.export(directory, example_shapes=shapes, threads=thread_count)
    compiled = model.compile(threads=thread_count)
    expected = compiled.run(*sample.inputs)
    outputs = list(map(np.empty_like, expected))
    library = ctypes.CDLL(build_client(directory, "client.so", "-shared", "-fPIC"))
    library.model_create.restype = ctypes.c_void_p
    context = ctypes.c_void_p(library.model_create())
    addresses = [(ctypes.c_void_p * len(side))(*(x.ctypes.data for x in side)) for side in (sample.inputs, outputs)]
    run_library = partial(library.run_repeatedly, context, *addresses)
    if run_library(1) or not all(map(np.array_equal, outputs, expected)):
        raise SystemExit(f"{sample.name}: the library's results differ from the JIT's")
    # One thread's CPU time leaves out the time for which other processes had its core.
    clock = time.thread_time if thread_count == 1 else time.perf_counter
    timer = timeit.Timer(partial(compiled.run, *sample.inputs), timer=clock)
    run_count = math.ceil(MIN_BATCH_SECONDS / min(timer.repeat(5, 1)))
    times, deadline = [], clock() + seconds
    while not times or clock() < deadline:
        # The first batch of each fills the caches.
        library_times = timeit.repeat(partial(run_library, run_count), timer=clock, repeat=3, number=1)
        times.append((min(timer.repeat(3, run_count)), min(library_times)))
    library.model_destroy(context)
    return np.min(times, axis=0) / run_count


def measure_stripped_bytes(directory):
    subprocess.run(["strip", directory / "libmodel.so", "-o", directory / "stripped.so"], check=True)
    return (directory / "stripped.so").stat().st_size


def measure_peak_megabytes(directory):
    return int(subprocess.check_output([build_client(directory, "client")])) * 1024 / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="file name patterns, such as 'mobilenet*'")
    parser.add_argument("--models", type=Path, default=MODEL_DIRECTORY, help="model directory")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=2.0, help="measurement time for each model")
    arguments = parser.parse_args()
    misses, ratios = [], []
    print(f"{'model':36}{'JIT, ms':>10}{'library, ms':>13}{'ratio':>7}{'stripped, KB':>14}")
    for sample in map(Sample, find_models(arguments.models, arguments.patterns)):
        with tempfile.TemporaryDirectory() as name:
            jit, library = measure_seconds(sample, directory := Path(name), arguments.threads, arguments.seconds)
            ratios.append(ratio := library / jit)
            nbytes = measure_stripped_bytes(directory)
            print(f"{sample.name:36}{jit * 1e3:10.4f}{library * 1e3:13.4f}{ratio:7.3f}{nbytes / 1e3:14.0f}", flush=True)
            if ratio > targets.MAX_EXPORT_SLOWDOWN:
                misses.append(f"the time of {sample.name}")
            if sample.name == SIZE_MODEL and nbytes > targets.MAX_EXPORT_LIBRARY_BYTES:
                misses.append(f"the size of {sample.name}")
            if sample.name == MEMORY_MODEL:
                print(f"  a C program that runs it peaks at {(peak := measure_peak_megabytes(directory)):.1f} MB")
                if peak > targets.MAX_EXPORT_PEAK_MEGABYTES:
                    misses.append(f"the memory of {sample.name}")
    if not ratios:
        raise SystemExit(f"no model in {arguments.models} matches {arguments.patterns}")
    print(f"time ratio: geometric mean {statistics.geometric_mean(ratios):.3f}, worst {max(ratios):.3f}")
    print(f"MISSED: {', '.join(misses)}" if misses else "every target is met")
    return bool(misses)


if __name__ == "__main__":
    raise SystemExit(main())
