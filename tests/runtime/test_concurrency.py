"""Threads, processes and signals."""

import contextlib
import gc
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nnjit
from support import assert_same, run_nnjit
from support.native import force_tiling_and_threading
from support.processes import run_python
from support.small_models import make_image, make_index, write_doubling_loop, write_quantized_network, write_running_sum


@pytest.fixture(autouse=True)
def _shorten_switch_interval():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with force_tiling_and_threading(is_guarded=False, tile_bytes=4096):
        yield
    sys.setswitchinterval(interval)


def run_in_threads(*functions):
    with ThreadPoolExecutor(len(functions)) as pool:
        return [future.result() for future in [pool.submit(function) for function in functions]]


@pytest.mark.parametrize("threads", [1, 3])
def test_eight_threads_share_one_compiled_model(threads):
    model = write_quantized_network()
    compiled = nnjit.load(model).compile(threads=threads)
    inputs = [make_image(1 + seed % 2, 5 + seed % 5 * 3, seed=seed) for seed in range(20)]
    expected = [run_nnjit(model, [x], "reference")[0] for x in inputs]

    def count_mismatches(thread):
        order = np.random.default_rng(thread).integers(0, len(inputs), 100).repeat(5)
        return sum(not np.array_equal(compiled.run(inputs[n])[0], expected[n]) for n in order)

    assert run_in_threads(*(lambda thread=thread: count_mismatches(thread) for thread in range(8))) == [0] * 8


def test_runs_of_a_stateful_model_are_serialised():
    compiled = nnjit.load(write_running_sum()).compile()

    def add_ones():
        return [compiled.run(make_index(0))[0].item() for _ in range(500)]

    def add_ones_by_name():
        return [compiled.run(index=make_index(0))[0].item() for _ in range(500)]

    totals = run_in_threads(*[add_ones, add_ones_by_name] * 4)
    assert sorted(np.concatenate(totals)) == list(range(1, 4001))


def test_models_are_compiled_and_freed_while_another_runs():
    x, model = make_image(), write_quantized_network()
    compiled, expected, finished = (
        nnjit.load(model).compile(threads=2),
        run_nnjit(model, [x], "reference"),
        threading.Barrier(3),
    )

    def run_until_finished():
        while finished.n_waiting < 2 and not finished.broken:
            assert_same(compiled.run(x), expected)
        finished.abort()

    def compile_and_free_models(seeds):
        try:
            for seed in seeds:
                other = write_quantized_network(seed)
                assert_same(nnjit.load(other).compile(threads=2).run(x), run_nnjit(other, [x], "reference"))
                gc.collect(1)
        finally:
            with contextlib.suppress(threading.BrokenBarrierError):
                finished.wait()

    run_in_threads(
        run_until_finished,
        lambda: compile_and_free_models(range(1, 4)),
        lambda: compile_and_free_models(range(3, 0, -1)),
    )


def test_ctrl_c_ends_a_long_loop_and_leaves_the_model_usable():
    compiled = nnjit.load(write_doubling_loop()).compile()
    quarter = np.array([0.25], np.float32)
    compiled.run(quarter)
    timer = threading.Timer(0.1, signal.raise_signal, [signal.SIGINT])
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            compiled.run(quarter * 0)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert compiled.run(quarter)[0] == 1


def test_a_fork_runs_and_compiles_whatever_other_threads_were_doing():
    output = run_python("""
        import os, signal, threading
        import nnjit, numpy as np
        from support.native import force_tiling_and_threading
        from support.small_models import *

        def run_and_compile():
            for seed in range(1, 10**6):
                compiled.run(make_image(1, 3 + seed % 90))
                if seed % 8 == 0:
                    nnjit.load(write_quantized_network(seed)).compile(cache=False).run(x)

        def run_stateful_model():
            while True:
                stateful.run(make_index(0))
                stateful.run(index=make_index(0))

        with force_tiling_and_threading(is_guarded=False, tile_bytes=0):
            x, model = make_image(), write_quantized_network()
            compiled, stateful = nnjit.load(model).compile(threads=3), nnjit.load(write_running_sum()).compile()
            (expected,) = compiled.run(x)
            for target in (run_and_compile, run_stateful_model):
                threading.Thread(target=target, daemon=True).start()
            for n in range(5):
                if os.fork() == 0:
                    signal.alarm(20)
                    stateful.reset()
                    nnjit.load(write_quantized_network(-n % 9999)).compile(cache=False).run(x)
                    batch = compiled.run(np.concatenate([x, x]))[0]
                    os._exit(int((batch != expected).any() or stateful.run(make_index(1))[0].item() != 2))
                print(os.wait()[1], end=" ")
                threading.Event().wait(0.013 * n)
    """)
    assert output.split() == ["0"] * 5


def test_the_process_exits_with_live_workers_and_a_run_in_progress():
    output = run_python("""
        import threading
        import nnjit
        from support.native import force_tiling_and_threading
        from support.small_models import *

        def run_forever(compiled, x):
            while True:
                compiled.run(x)
                started.set()

        started = threading.Event()
        with force_tiling_and_threading(is_guarded=False, tile_bytes=0):
            model = nnjit.load(write_quantized_network())
            arguments = model.compile(threads=3), make_image(4, 300)
            threading.Thread(target=run_forever, args=arguments, daemon=True).start()
            print(started.wait())
    """)
    assert output == "True\n"
