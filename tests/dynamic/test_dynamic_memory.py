"""A process that sees many sizes keeps nothing for each."""

import sys

import pytest

from support.processes import run_python

RUN_LENGTHS = """
    import gc, sys
    import numpy as np
    from benchmarks.waveform import create_resizing_runner, read_memory_usage

    run, samples = create_resizing_runner(sys.argv[1]), np.ones((1, 6000), np.float32)
    usages = []
    for lengths in (range(5900, 6000), range(1, 5900)):
        for length in lengths:
            run(samples[:, :length])
        gc.collect()
        usages.append((sys.getallocatedblocks(), *read_memory_usage()))
    print(*np.subtract(usages[1], usages[0]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("interface", ["api", "interpreter", "delegate"])
def test_memory_and_mappings_are_flat(interface, monkeypatch, pytestconfig):
    monkeypatch.chdir(pytestconfig.rootpath)
    block_count, peak_bytes, mapping_count = map(int, run_python(RUN_LENGTHS, interface).split())
    assert block_count < 2000
    assert peak_bytes < 2**21
    assert mapping_count < 5
