"""The peak memory of a process that runs a model, with nnjit and with LiteRT. Linux only. Exits 1 above the limit."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import targets
from benchmarks.samples import MODEL_DIRECTORY

# Each program prints its peak after its imports and after its runs.
PRELUDE = """
import re, sys, numpy
def print_peak():
    print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
NNJIT_PROGRAM = """
import nnjit
print_peak()
compiled = nnjit.load(sys.argv[1]).compile(threads=1)
for _ in range(20):
    compiled.run(*[numpy.ones(info.default_shape, info.dtype) for info in compiled.inputs])
print_peak()
"""
LITERT_PROGRAM = """
from ai_edge_litert.interpreter import Interpreter
print_peak()
interpreter = Interpreter(sys.argv[1], num_threads=1)
interpreter.allocate_tensors()
for _ in range(20):
    for detail in interpreter.get_input_details():
        interpreter.set_tensor(detail["index"], numpy.ones(detail["shape"], detail["dtype"]))
    interpreter.invoke()
print_peak()
"""


def measure_peak_megabytes(name, program, model, cache):
    environment = os.environ | {"NNJIT_CACHE_DIR": cache}
    output = subprocess.check_output([sys.executable, "-c", PRELUDE + program, model], env=environment)
    imported, total = (int(kibibytes) * 1024 / 1e6 for kibibytes in output.split())
    print(f"{name}: {total:.0f} MB, of which {imported:.0f} for Python and the imports")
    return total


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", type=Path, default=MODEL_DIRECTORY / "mobilenet_v2_224_f32.tflite")
    parser.add_argument("--against-litert", action="store_true", help="limit the warm-cache peak to LiteRT's peak")
    arguments = parser.parse_args()
    model = arguments.model
    with tempfile.TemporaryDirectory() as cache:
        litert_peak = measure_peak_megabytes("LiteRT", LITERT_PROGRAM, model, cache)
        cold_peak = measure_peak_megabytes("nnjit, cold cache", NNJIT_PROGRAM, model, cache)
        warm_peak = measure_peak_megabytes("nnjit, warm cache", NNJIT_PROGRAM, model, cache)
    if arguments.against_litert:
        peak, limit = warm_peak, litert_peak
    else:
        peak, limit = max(cold_peak, warm_peak), targets.MAX_PEAK_MEGABYTES
    print(f"nnjit's peak of {peak:.0f} MB {'is within' if peak <= limit else 'EXCEEDS'} the limit of {limit:.0f} MB")
    return 0 if peak <= limit else 1


if __name__ == "__main__":
    raise SystemExit(main())
