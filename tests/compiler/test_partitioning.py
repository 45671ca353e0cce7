"""How a convolution is divided among threads, and that the division does not change its results."""

from unittest import mock

import pytest

from nnjit import prims
from nnjit.compiler.cpu import partitioning, tiling
from nnjit.compiler.cpu.kernels.winograd import selection
from nnjit.ir import constant
from support import random
from support.compare import assert_same
from support.native import create_model, force_tiling_and_threading
from support.x86_emulation import list_runnable_isas


@pytest.fixture
def convolution_axes(monkeypatch):
    """Collects the axis along which each convolution is divided."""
    axes, select_partition = [], partitioning._select_partition

    def record_axis(step, thread_count):
        partition = select_partition(step, thread_count)
        if step.lowering.multiply_adds != 0:
            axes.append(partition.axis)
        return partition

    monkeypatch.setattr(partitioning, "_select_partition", record_axis)
    return axes


def run_on_three_threads(x, weights):
    with force_tiling_and_threading(tile_bytes=0), mock.patch.object(tiling, "LARGE_BYTES", 2**40):
        create_model(lambda x: [prims.convolution(x, constant(weights))], x).compile(threads=3, cache=False).run(x)


@pytest.mark.parametrize("isa", ["generic"], indirect=True)
@pytest.mark.parametrize(
    ("size", "depth", "output_count", "expected"), [(15, 64, 96, 1), (13, 64, 96, "pixels"), (3, 512, 384, "channels")]
)
def test_the_division_follows_the_sizes(size, depth, output_count, expected, isa, convolution_axes):
    x, weights = random((1, size, size, depth)), random((output_count, 1, 1, depth), seed=1)
    run_on_three_threads(x, weights)
    assert set(convolution_axes) == {expected}


@pytest.mark.parametrize("isa", ["generic"], indirect=True)
@pytest.mark.parametrize(("column_count", "expected"), [(60, 1), (1500, 2)])
def test_a_long_step_is_divided_into_many_parts(column_count, expected, isa, convolution_axes):
    x, weights = random((1, 6, column_count, 64)), random((64, 1, 1, 64), seed=1)
    run_on_three_threads(x, weights)
    assert set(convolution_axes) == {expected}


@pytest.mark.parametrize("isa", [name for name in list_runnable_isas() if name == "avx2"], indirect=True)
@pytest.mark.parametrize(("row_count", "expected"), [(129, "channels"), (2000, 2)])
def test_threads_do_not_repeat_the_larger_sums_of_strassen(row_count, expected, isa, convolution_axes):
    x, weights = random((1, 1, row_count, 768), "int8"), random((768, 1, 1, 768), "int8", seed=1)
    run_on_three_threads(x, weights)
    assert set(convolution_axes) == {expected}


@pytest.mark.parametrize("dtype", ["int8", "float32"])
@pytest.mark.parametrize(
    ("shape", "weight_shape", "stride"),
    [
        ((2, 7, 13, 24), (40, 1, 1, 24), 1),
        ((1, 125, 405, 16), (32, 1, 1, 8), 2),  # a share has more pixels than an indirection buffer
        ((1, 21, 23, 16), (24, 3, 3, 16), 1),
    ],
)
def test_shares_of_pixels_give_the_results_of_one_thread(
    shape, weight_shape, stride, dtype, monkeypatch, convolution_axes
):
    monkeypatch.setattr(partitioning, "_estimate_cycles", lambda partition, _: partition.axis != "pixels")
    monkeypatch.setattr(tiling, "LARGE_BYTES", 2**40)
    monkeypatch.setattr(selection, "_MIN_SPEEDUP", 1e-3)
    monkeypatch.setattr(selection, "_MIN_SAVED_CYCLES", -1e12)
    x, weights = random(shape, dtype), random(weight_shape, dtype, seed=1)

    def build(x):
        sums = prims.convolution(x, constant(weights), (stride, stride), groups=shape[3] // weight_shape[3])
        addend = constant(random(sums.shape, sums.dtype.name, -9, 9))
        return [prims.pad(sums + addend, [(0, 0), (1, 1), (2, 1), (0, 0)])]

    model = create_model(build, x)
    with force_tiling_and_threading(tile_bytes=0):
        results = model.compile(threads=3, cache=False).run(x)
    assert set(convolution_axes) == {"pixels"}
    assert_same(results, model.compile(threads=1).run(x), tolerance=0)
    assert_same(results, model.compile(backend="reference").run(x), tolerance=1e-3)
