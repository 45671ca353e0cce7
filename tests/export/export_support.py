"""Small models for the export tests, and ways to load and run an exported library."""

import ctypes
import importlib.util
import io
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import nnjit
from support import Constant, Input, Output, Subgraph, make_variable_handle, operator, random, write_model

SOURCES = Path(__file__).parent
STRICT_FLAGS = ["-Wall", "-Wextra", "-pedantic", "-Werror"]
AARCH64 = "aarch64-linux-gnu"


def require_programs(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {' and '.join(missing)}")


def run_program(*command, **options):
    require_programs(str(command[0]))
    process = subprocess.run(list(map(str, command)), capture_output=True, timeout=600, **options)
    assert process.returncode == 0, f"{command[0]} exited with {process.returncode}: {process.stderr.decode()}"
    return process.stdout


def export_model(model, directory, name="model", **options):
    return (nnjit.load(model) if isinstance(model, bytes | Path) else model).export(directory, name, **options)


def import_module(directory, name="model"):
    require_programs("cc")
    specification = importlib.util.spec_from_file_location(name, directory / f"{name}.py")
    specification.loader.exec_module(module := importlib.util.module_from_spec(specification))
    return module


class RawContext:
    """Calls the C functions without the checks of the Python module. An array argument is passed as its address."""

    def __init__(self, directory):
        require_programs("cc")
        self.library = ctypes.CDLL(str(directory / "libmodel.so"))
        self.library.model_create.restype, self.library.model_get_error.restype = ctypes.c_void_p, ctypes.c_char_p
        self.address = ctypes.c_void_p(self.library.model_create())

    def call(self, suffix, *arguments):
        """Return the result code and the message."""
        arguments = [ctypes.c_void_p(x.ctypes.data) if isinstance(x, np.ndarray) else x for x in arguments]
        code = self.library[f"model_{suffix}"](self.address, *arguments)
        return code, self.library.model_get_error(self.address).decode()

    def run(self, inputs, outputs):
        addresses = [
            np.array([0 if x is None else x.ctypes.data for x in side], np.uintp) for side in (inputs, outputs)
        ]
        return self.call("run", *addresses)


def build_client(directory, source="client.c", is_aarch64=False, flags=()):
    compiler = f"{AARCH64}-gcc" if is_aarch64 else "cc"
    program, library = directory / "client", directory / "libmodel.a"
    flags = [*STRICT_FLAGS, "-O1", "-static", "-pthread", *flags]
    run_program(compiler, *flags, "-I", directory, SOURCES / source, library, "-o", program)
    return program


def run_client(program, requests, dtypes, qemu_cpu=None):
    """Return the outputs of client.c for each list of input arrays."""
    request = b"".join(np.int64([x.nbytes, *x.shape]).tobytes() + x.tobytes() for arrays in requests for x in arrays)
    stream = io.BytesIO(run_program(*["qemu-aarch64", "-cpu", qemu_cpu] * bool(qemu_cpu), program, input=request))

    def read_array(dtype):
        nbytes, rank = np.frombuffer(stream.read(16), np.int64)
        shape = np.frombuffer(stream.read(8 * rank), np.int64)
        return np.frombuffer(stream.read(nbytes), dtype).reshape(shape)

    return [list(map(read_array, dtypes)) for _ in requests]


def assert_equal_arrays(actual, expected):
    for actual_array, expected_array in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(actual_array, expected_array, strict=True)


def write_convolution_model(side=48, is_dynamic=False):
    """Two int8 convolutions, with enough work for threads."""
    signature = [1, -1, -1, 16] if is_dynamic else None
    x = result = Input(random((1, side, side, 16), "int8"), scale=0.1, zero_point=3, name="image", signature=signature)
    for seed, (input_count, output_count) in enumerate([(16, 64), (64, 48)]):
        weights = Constant(random((output_count, 3, 3, input_count), "int8", -127, 127, seed), scale=0.002)
        bias = Constant(random((output_count,), "int32"), scale=result.scale * 0.002)
        output = Output("int8", scale=0.5 * (seed + 1), zero_point=-2, name=f"features_{seed}")
        result = operator("CONV_2D", [result, weights, bias], output, stride_w=1, stride_h=1, padding="VALID")
    return write_model([x], [result])


def write_accumulator_model(has_setup=True):
    """The signature `add` adds x[index] to a total that starts at 100. `read` returns it, and `assign` replaces it."""
    x, index, handle = Input(random((4,), "int32"), name="x"), Input([0], name="index"), make_variable_handle()
    setup = Subgraph([], [], [operator("ASSIGN_VARIABLE", [make_variable_handle(), [100]], [])])
    effects = [operator("CALL_ONCE", [], [], init_subgraph_index=setup)] * has_setup
    operands = [operator("READ_VARIABLE", [handle], Output("int32")), operator("GATHER", [x, index], Output("int32"))]
    total = operator("ADD", operands, Output("int32", name="total"))
    effects.append(operator("ASSIGN_VARIABLE", [handle, total], []))
    value = Input([0], name="value")
    signatures = {
        "read": Subgraph([], [operator("READ_VARIABLE", [make_variable_handle()], Output("int32", name="total"))]),
        "add": None,
        "assign": Subgraph([value], [], [operator("ASSIGN_VARIABLE", [make_variable_handle(), value], [])]),
    }
    return write_model([x, index], [total], effects, signatures=signatures)


def write_where_model(is_dynamic=False):
    """The outputs are the indices of the positive elements, and the negated input."""
    x = Input(random((6,)), name="x", signature=[-1] if is_dynamic else None)
    indices = operator("WHERE", [operator("GREATER", [x, 0.0], Output("bool"))], Output("int64", name="indices"))
    return write_model([x], [indices, operator("NEG", [x], Output("float32"))])
