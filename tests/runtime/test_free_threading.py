"""Free-threaded Python, which NNJIT_FREE_THREADED_PYTHON names. It has no LiteRT, so this process writes the models."""

import os
import pickle
import sys

import pytest

from support import run_nnjit
from support.processes import run_python
from support.small_models import make_image, write_quantized_network, write_running_sum

PYTHON = os.environ.get("NNJIT_FREE_THREADED_PYTHON")
pytestmark = pytest.mark.skipif(not PYTHON, reason="needs NNJIT_FREE_THREADED_PYTHON; see `make test-free-threaded`")

PRELUDE = """
    import pickle, sys
    from concurrent.futures import ThreadPoolExecutor
    import numpy as np
    import nnjit

    network, running_sum, cases = pickle.loads(open(sys.argv[1], "rb").read())

    def map_in_threads(function):
        with ThreadPoolExecutor(8) as pool:
            results = list(pool.map(function, range(8)))
        assert not sys._is_gil_enabled()
        return results
"""


@pytest.fixture
def run_script(tmp_path):
    network, images = write_quantized_network(), [make_image(1 + n % 2, 3 + n % 3, seed=n) for n in range(12)]
    cases = [(x, run_nnjit(network, [x], "reference")[0]) for x in images]
    (tmp_path / "models").write_bytes(pickle.dumps((network, write_running_sum(), cases)))
    return lambda script, python=PYTHON: run_python(
        PRELUDE + script, tmp_path / "models", python=python, NNJIT_CACHE_DIR=tmp_path / "cache"
    )


@pytest.mark.parametrize("thread_count", [1, 2])
def test_each_thread_gets_its_own_results(run_script, thread_count):
    script = f"""
    compiled = nnjit.load(network).compile(threads={thread_count})

    def count_wrong_results(thread):
        count = 0
        for index in np.random.default_rng(thread).integers(0, len(cases), 1000).repeat(4):
            x, expected = cases[index]
            if thread % 4:
                (result,) = compiled.run(x)
            else:
                compiled.run_into([x], [result := np.empty_like(expected)])
            count += not np.array_equal(result, expected)
        return count

    print(sum(map_in_threads(count_wrong_results)))
    """
    assert run_script(script) == "0\n"


def test_runs_with_state_are_serialised(run_script):
    script = """
    compiled, index = nnjit.load(running_sum).compile(), np.zeros(1, np.int32)

    def add_ones(thread):
        return [(compiled.run(index) if n % 50 else compiled.run(index=index))[0].item() for n in range(3000)]

    print(sorted(np.concatenate(map_in_threads(add_ones))) == list(range(1, 24_001)))
    """
    assert run_script(script) == "True\n"


def test_threads_load_and_compile_at_once(run_script):
    script = """
    def is_right(thread):
        x, expected = cases[thread]
        compiled = nnjit.load(network).compile(backend="reference" if thread == 3 else "native", cache=thread > 4)
        return np.array_equal(compiled.run(x)[0], expected)

    print(all(map_in_threads(is_right)))
    """
    assert run_script(script) == "True\n"


def test_the_two_builds_share_a_cache_directory(run_script):
    script = """
    (x, expected), run = cases[0], nnjit.load(network).compile().run
    print(all(np.array_equal(run(x)[0], expected) for _ in range(3)), "llvmlite" in sys.modules)
    """
    outputs = [run_script(script, python).split() for python in (sys.executable, PYTHON) * 2]
    assert outputs == [["True", "True"]] * 2 + [["True", "False"]] * 2
