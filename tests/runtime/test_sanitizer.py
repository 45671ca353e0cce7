"""Guard mode detects out-of-bounds accesses and uninitialised reads, and the real models pass it."""

import signal
import subprocess
import sys

import numpy as np
import pytest

import nnjit
from nnjit import prims
from nnjit.compiler.cpu.kernels.cumulative_sum import CumulativeSumLowering
from nnjit.ir import INT32
from support import assert_same, random
from support.native import check_function, force_tiling_and_threading

ACCESS_SCRIPT = """
import ctypes, sys
import numpy as np
from nnjit.support.memory import get_address
from nnjit.runtime.sanitizer import allocate_with_guard_pages

memory = allocate_with_guard_pages(100, 0, at_end={at_end}, content={content})
ctypes.{access}
"""


@pytest.mark.parametrize(
    ("at_end", "content", "access", "status"),
    [
        (True, None, "memset(get_address(memory), 0, 100)", 0),
        (True, None, "string_at(get_address(memory), 101)", -signal.SIGSEGV),
        (False, None, "string_at(get_address(memory) - 1, 2)", -signal.SIGSEGV),
        (True, "np.zeros(25, 'f4')", "memset(get_address(memory), 0, 1)", -signal.SIGSEGV),
    ],
)
def test_an_access_one_byte_out_of_bounds_ends_the_process(at_end, content, access, status, tmp_path):
    script = ACCESS_SCRIPT.format(at_end=at_end, content=content, access=access)
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == status


def test_a_result_that_is_not_written_fails_the_run(monkeypatch):
    monkeypatch.setattr(CumulativeSumLowering, "emit", lambda *_: None)
    with force_tiling_and_threading(), pytest.raises(AssertionError, match="uninitialised memory"):
        check_function(lambda x: [prims.cumulative_sum(x + 1, 0) + 1], np.zeros(9, INT32))


@pytest.mark.parametrize("pattern", ["mobilenet_v2*int8*", "resnet8*f32*", "ssd*", "*lstm*"])
def test_real_models_return_equal_results_in_guard_mode(shared, pattern):
    paths = sorted(shared.glob(f"models/{pattern}.tflite"))
    assert paths
    for path in paths:
        model = nnjit.load(path)
        inputs = [random(info.default_shape or info.shape, info.dtype) for info in model.inputs]
        expected = model.compile(threads=2).run(*inputs)
        with force_tiling_and_threading(tile_bytes=0):
            assert_same(model.compile(threads=3).run(*inputs), expected)
