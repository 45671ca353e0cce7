"""The overhead of libneuralnetworks.so over `run`, and its memory growth. Exits 1 if either exceeds its limit."""

import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import numpy as np

from nnjit import nnapi
from nnjit.capi.build import build

BATCH_COUNT, BATCH_SIZE, CYCLE_COUNT = 200, 200, 100_000
MAX_OVERHEAD_SECONDS, MAX_GROWTH_BYTES = 10e-6, 2**20


def measure_c_api():
    """Return seconds per reused execution, seconds per create-compute-free cycle, and bytes of memory growth."""
    with tempfile.TemporaryDirectory() as prefix:
        build(prefix)
        program = f"{prefix}/benchmark"
        flags = [f"-I{prefix}/include/android", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lneuralnetworks"]
        subprocess.run(["cc", "-O2", Path(__file__).with_suffix(".c"), "-o", program, *flags], check=True)
        return map(
            float, subprocess.check_output([program, str(BATCH_COUNT), str(BATCH_SIZE), str(CYCLE_COUNT)]).split()
        )


def measure_python_api():
    """Return seconds per `run` of the same model."""
    model = nnapi.Model()
    x, y = (model.add_operand("TENSOR_FLOAT32", [4]) for _ in range(2))
    activation = model.add_operand("INT32")
    model.set_operand_value(activation, nnapi.FuseCode.NONE)
    model.add_operation("ADD", [x, x, activation], [y])
    model.identify_inputs_and_outputs([x], [y])
    model.finish()
    namespace = {"run": model.compile().run, "x": np.zeros(4, np.float32)}
    return min(timeit.repeat("run(x)", globals=namespace, repeat=BATCH_COUNT, number=BATCH_SIZE)) / BATCH_SIZE


if __name__ == "__main__":
    reused, cycle, growth = measure_c_api()
    direct = measure_python_api()
    print(f"run in Python             {direct * 1e6:6.1f} µs")
    print(f"reused execution in C     {reused * 1e6:6.1f} µs ({(reused - direct) * 1e6:.1f} µs more)")
    print(f"create, compute and free  {cycle * 1e6:6.1f} µs")
    print(f"memory growth             {growth / 1024:6.0f} KiB over {CYCLE_COUNT:,} cycles")
    sys.exit(reused - direct > MAX_OVERHEAD_SECONDS or growth > MAX_GROWTH_BYTES)
