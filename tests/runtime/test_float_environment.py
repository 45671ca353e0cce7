"""A caller's rounding mode and flush-to-zero flags neither change a result nor are changed."""

import pickle
import platform

import numpy as np
import pytest

import nnjit
from support import Constant, Input, Output, assert_same, operator, random, write_model
from support.processes import run_python
from support.small_models import make_image, write_doubling_loop, write_quantized_network

# The offset of the control register in glibc's fenv_t, and its bits.
REGISTER_OFFSET, MODES = {
    "x86_64": (28, {"down": 0x2000, "up": 0x4000, "towards zero, flushing": 0xE040}),
    "aarch64": (0, {"down": 2 << 22, "up": 1 << 22, "towards zero, flushing": 7 << 22}),
}[platform.machine()]

SCRIPT = """
    import ctypes, pickle, sys
    import nnjit, nnjit.litert
    from support.compare import invoke
    from support.native import force_tiling_and_threading

    path, offset, bits = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    cases, results = pickle.loads(open(path, "rb").read()), []
    libc, environment = ctypes.CDLL(None), ctypes.create_string_buffer(64)
    register = ctypes.c_uint32.from_buffer(environment, offset)

    def read_control_bits():
        libc.fegetenv(environment)
        return register.value & ~0x3F  # without x86's exception flags

    register.value = expected_bits = read_control_bits() | bits
    libc.fesetenv(environment)
    with force_tiling_and_threading(tile_bytes=0, is_guarded=False):  # the workers are created in this mode
        for model, inputs in cases:
            runs = [nnjit.load(model).compile(3, backend).run for backend in ("native", "reference")]
            interpreter = nnjit.litert.Interpreter(model_content=model, num_threads=3)
            interpreter.allocate_tensors()
            results.append([])
            for run in [*[runs[0]] * 30, runs[1], *[lambda *inputs: invoke(interpreter, inputs)] * 2]:
                results[-1].append(run(*inputs))
                assert read_control_bits() == expected_bits
    open(path, "wb").write(pickle.dumps(results))
"""


def create_float_case():
    """Inexact and subnormal results, both at run time and in constant folding."""
    x = Input(np.concatenate([random((20_000,)), random((20_000,)) * np.float32(1e-38)]))
    stored = Constant(x.value[::100].copy())
    outputs = [operator("MUL", [y, [1 / 3]], Output("float32")) for y in (x, stored)]
    outputs.append(operator("QUANTIZE", [x], Output("int8", scale=0.0171)))
    return write_model([x], outputs), [x.value]


@pytest.mark.parametrize("mode", MODES)
def test_results_do_not_depend_on_the_callers_mode(mode, tmp_path):
    loop_case = write_doubling_loop(), [np.float32([1e-44])]  # it would never end if the input were flushed
    cases = [create_float_case(), (write_quantized_network(), [make_image()]), loop_case]
    path = tmp_path / "cases"
    path.write_bytes(pickle.dumps(cases))
    run_python(SCRIPT, path, REGISTER_OFFSET, MODES[mode], NNJIT_CACHE_DIR=tmp_path / "cache")
    for (model, inputs), result_sets in zip(cases, pickle.loads(path.read_bytes()), strict=True):
        expected = nnjit.load(model).compile(backend="reference").run(*inputs)
        for results in result_sets:
            assert_same(results, expected, tolerance=0)
