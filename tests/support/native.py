"""Compiles functions of values, which is how tests reach primitives that no single operator produces."""

import os
from contextlib import ExitStack, contextmanager
from unittest import mock

import nnjit
from nnjit.compiler.cpu import partitioning, scheduling, tiling
from nnjit.compiler.cpu.kernels import prefetching
from nnjit.dispatch import backends
from nnjit.ir import TensorType, placeholder
from nnjit.ir.program import Operator, Program, TensorInfo
from support.compare import assert_same

CORE_COUNT = 3


@contextmanager
def force_tiling_and_threading(tile_bytes=1024, is_guarded=True):
    """Make small graphs use tiles, prefetches and three threads as large ones would, whatever the core count."""
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, NNJIT_GUARD=str(int(is_guarded))))
        for name in ("count_usable_cores", "count_default_threads"):
            stack.enter_context(mock.patch.object(backends, name, lambda: CORE_COUNT))
        stack.enter_context(mock.patch.multiple(scheduling, MIN_TASK_CYCLES=0.01, select_thread_count=lambda _, n: n))
        thresholds = ["MIN_TASK_CYCLES", "_MIN_FOLLOWING_TASK_CYCLES", "_BARRIER_CYCLES_PER_TASK"]
        stack.enter_context(mock.patch.multiple(partitioning, **dict.fromkeys(thresholds, 0)))
        if tile_bytes:
            sizes = {"LARGE_BYTES": tile_bytes // 4, "TILE_BYTES": tile_bytes, "_BREAK_EVEN_BYTES_PER_CYCLE": 0}
            stack.enter_context(mock.patch.multiple(tiling, **sizes))
            stack.enter_context(mock.patch.object(prefetching, "_MIN_UNCACHED_BYTES", tile_bytes))
        yield


def create_model(function, *examples, dynamic_axes=()):
    """`function` maps values of the types of `examples` to a list of values. `dynamic_axes` apply to every input."""
    tensors = [
        TensorInfo(
            f"input{n}", x.dtype, tuple(None if axis in dynamic_axes else size for axis, size in enumerate(x.shape))
        )
        for n, x in enumerate(examples)
    ]
    results = function(*(placeholder(TensorType(x.dtype, x.shape)) for x in examples))
    tensors += [TensorInfo(f"output{n}", x.dtype, None) for n, x in enumerate(results)]
    inputs, outputs = tuple(range(len(examples))), tuple(range(len(examples), len(tensors)))
    operator = Operator("TEST", 0, inputs, outputs, lambda _, values: function(*values))
    return nnjit.Model(Program(tensors, [operator], inputs, outputs))


def check_function(function, *arrays, threads=1, dynamic_axes=(), tolerance=0):
    """Compare the native results of `function` with the reference's, and return them."""
    model = create_model(function, *arrays, dynamic_axes=dynamic_axes)
    results = model.compile(threads=threads).run(*arrays)
    assert_same(results, model.compile(backend="reference").run(*arrays), tolerance=tolerance)
    return results
