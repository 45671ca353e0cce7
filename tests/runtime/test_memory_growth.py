"""Freed models and past input sizes leak no memory, code, mapping, thread or file descriptor."""

import ast

import pytest

from support.processes import run_python

MEASUREMENT = """
import gc, os, sys
import numpy as np
import nnjit
from support import Input, Output, operator, write_model
from support.processes import count_mappings, read_memory_status
from support.small_models import *

def measure():
    gc.collect()
    counts = [len(os.listdir(f"/proc/self/{{name}}")) for name in ("fd", "task")]
    return np.array([read_memory_status("RssAnon"), count_mappings(), *counts])

{setup}
for cycle in range({warm_up_count} + {count}):
    if cycle == {warm_up_count}:
        before = measure()
    {cycle}
print((measure() - before).tolist())
"""
RELOAD = "nnjit.load(model).compile().run(x)"
CENTERING = """
x = Input(np.zeros(9, np.float32), signature=[-1])
centered = operator("SUB", [x, operator("MEAN", [x, [0]], Output("float32"))], Output("float32"))
run, samples = nnjit.load(write_model([x], [centered])).compile().run, np.ones(40_000, np.float32)
"""


def measure_growth(setup, cycle, count, warm_up_count=10):
    """Return the growth in anonymous bytes, and whether mappings, descriptors or threads have accumulated."""
    script = MEASUREMENT.format(setup=setup, cycle=cycle, count=count, warm_up_count=warm_up_count)
    nbytes, mapping_count, *other_counts = ast.literal_eval(run_python(script))
    return nbytes, mapping_count > 10 or max(other_counts) > 0


@pytest.mark.parametrize(
    ("setup", "cycle", "count", "max_bytes"),
    [
        pytest.param("model, x = write_quantized_network(), make_image()", RELOAD, 1000, 1 << 20, id="a cached model"),
        pytest.param(
            "model, x = write_dense_layers(768), np.ones((1, 768), 'f4')", RELOAD, 50, 8 << 20, id="mapped weights"
        ),
        pytest.param(
            "x = make_image(channels=64)",
            f"model = write_quantized_network(cycle, channels=64); {RELOAD}",
            40,
            6 << 20,
            id="new models",
        ),
        pytest.param(CENTERING, "run(samples[: len(samples) - cycle])", 35_000, 1 << 20, id="new lengths"),
    ],
)
def test_no_resource_leaks(setup, cycle, count, max_bytes):
    nbytes, has_leaked_resources = measure_growth(setup, cycle, count)
    assert nbytes < max_bytes and not has_leaked_resources


def test_a_leak_is_detected_in_a_large_parent_process():
    nbytes, has_leaked_resources = measure_growth("kept = []", "kept += [os.urandom(18_000), open(os.devnull)]", 100)
    assert nbytes > 1 << 20 and has_leaked_resources
