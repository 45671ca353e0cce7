"""Runs whose time is mostly overhead: small models against LiteRT, and runs during a compilation in another thread.

Exits 1 if any misses its target.
"""

import argparse
import itertools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import nnjit
from benchmarks import targets
from benchmarks.runtimes import INTERFACES, create_litert_runner, measure_median_seconds
from benchmarks.samples import MODEL_DIRECTORY
from benchmarks.waveform import create_resizing_runner
from support import Constant, Input, Output, Subgraph, Variable, operator, random, write_model

SHAPE = 1, 16
SMALL_MODEL_INTERFACES = "api", "interpreter"


def apply(kind, *inputs):
    return operator(kind, inputs, Output("float32", SHAPE))


def write_resource_variable_model(x):
    def get_handle():
        return operator("VAR_HANDLE", [], Output("resource"), shared_name="mean")

    initializer = Subgraph([], [], [operator("ASSIGN_VARIABLE", [get_handle(), np.zeros(SHAPE, np.float32)], [])])
    setup = operator("CALL_ONCE", [], [], init_subgraph_index=initializer)
    mean = apply("MUL", apply("ADD", apply("READ_VARIABLE", get_handle()), x), [0.5])
    return write_model([x], [mean], [setup, operator("ASSIGN_VARIABLE", [get_handle(), mean], [])])


def write_small_models():
    x = Input(random(SHAPE))
    cell = random((16, 16)), random((16, 16), "float32", -0.05, 0.05), random((16,)), Variable("float32", SHAPE)
    return {
        "resource variable": write_resource_variable_model(x),
        "variable tensor": write_model([x], [apply("RNN", x, *cell)]),
        "constant output": write_model([x], [apply("NEG", x), Constant(random(SHAPE))]),
        "input passed through": write_model([x], [apply("NEG", x), x]),
    }


def measure_small_model(model, seconds):
    inputs = [random(SHAPE)]
    runs = {"litert": create_litert_runner(model, inputs)}
    runs |= {name: INTERFACES[name](model, inputs) for name in SMALL_MODEL_INTERFACES}
    return measure_median_seconds(runs, inputs, seconds)


def measure_new_lengths(seconds):
    samples = random((1, 48_000))
    lengths = np.random.default_rng(0).permutation(np.arange(8_000, 48_000)).tolist()

    def bind_lengths(run):
        next_lengths = itertools.cycle(lengths)
        return lambda: run(samples[:, : next(next_lengths)])

    runs = {name: bind_lengths(create_resizing_runner(name)) for name in ("litert", *SMALL_MODEL_INTERFACES)}
    return measure_median_seconds(runs, (), seconds)


def measure_during_compilation(path):
    """Return a ready model's median time alone, and while another thread compiles the same file."""

    def start_model():
        compiled = nnjit.load(path).compile(threads=1, cache=False)
        inputs = [np.ones(info.default_shape, info.dtype) for info in compiled.inputs]
        compiled.run(*inputs)
        return compiled, inputs

    def time_run():
        start_time = time.perf_counter()
        compiled.run(*inputs)
        return time.perf_counter() - start_time

    def compile_repeatedly():
        for _ in range(3):
            start_model()

    compiled, inputs = start_model()
    idle_seconds, contended_seconds = [time_run() for _ in range(200)], []
    with ThreadPoolExecutor() as executor:
        compilation = executor.submit(compile_repeatedly)
        while not contended_seconds or not compilation.done():
            contended_seconds.append(time_run())
        compilation.result()
    return statistics.median(idle_seconds), statistics.median(contended_seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1.0, help="for each small model")
    parser.add_argument("--model", default=MODEL_DIRECTORY / "mobilenet_v2_224_f32.tflite", help="the one to compile")
    arguments = parser.parse_args()

    rows = {name: measure_small_model(model, arguments.seconds) for name, model in write_small_models().items()}
    rows["new waveform length"] = measure_new_lengths(arguments.seconds)
    speedups = []
    for name, seconds in rows.items():
        litert_seconds = seconds.pop("litert")
        speedups += [litert_seconds / x for x in seconds.values()]
        cells = [f"{key} {x * 1e6:.1f} us ({litert_seconds / x:.2f}x)" for key, x in seconds.items()]
        print(f"{name}: LiteRT {litert_seconds * 1e6:.1f} us, {', '.join(cells)}")
    idle_seconds, contended_seconds = measure_during_compilation(arguments.model)
    print(f"a ready model: {idle_seconds * 1e3:.1f} ms alone, {contended_seconds * 1e3:.1f} ms during a compilation")
    return int(
        min(speedups) < targets.MIN_SMALL_MODEL_SPEEDUP
        or contended_seconds - idle_seconds > targets.MAX_COMPILE_DELAY_SECONDS
    )


if __name__ == "__main__":
    raise SystemExit(main())
