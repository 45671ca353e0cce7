"""Winograd convolution is exact in integers, and in floats each output depends only on its own window."""

from dataclasses import replace

import numpy as np
import pytest

from nnjit import prims
from nnjit.compiler.cpu.kernels.winograd import selection
from nnjit.compiler.cpu.kernels.winograd.algorithms import F2, F4, STRIDED_F2
from nnjit.ir import constant
from support import random
from support.compare import assert_same
from support.native import create_model, force_tiling_and_threading

pytestmark = pytest.mark.usefixtures("isa")


@pytest.fixture(autouse=True)
def _prefer_winograd(monkeypatch):
    """Use it for small tensors too, on every instruction set."""
    monkeypatch.setattr(selection, "_MIN_SPEEDUP", 1e-3)
    monkeypatch.setattr(selection, "_MIN_SAVED_CYCLES", -1e12)


@pytest.fixture
def _prefer_online_transform(monkeypatch):
    monkeypatch.setattr(selection, "_create_plan", selection._create_plan.__wrapped__)  # without its cache
    monkeypatch.setattr(selection, "_MIN_ONLINE_WEIGHT_COUNT", 0)
    monkeypatch.setattr(selection, "_OPERATIONS_PER_WEIGHT_VECTOR", 1e-3)
    monkeypatch.setattr(selection, "quantize_transformed_weights", lambda *_: None)


def create_convolution(x, weights, strides=(1, 1), dynamic_axes=()):
    bias = constant(random(weights.shape[:1], "float32" if x.dtype.kind == "f" else "int32", -9, 9))
    return create_model(
        lambda x: [prims.convolution(x, constant(weights), strides) + bias], x, dynamic_axes=dynamic_axes
    )


def get_algorithm(compiled, x):
    """Return the algorithm along each axis, or None for a direct convolution."""
    kernels = [kernel for step in compiled.explain(x).steps for kernel in step.code[0]]
    return next((tuple(kernel.algorithm) for kernel in kernels if hasattr(kernel, "algorithm")), None)


@pytest.mark.parametrize("algorithm", [F2, F4, STRIDED_F2, *(replace(x, scales_planes=True) for x in (F2, F4))])
def test_each_algorithm_is_a_convolution(algorithm):
    x, weights = random((algorithm.input_count,), "int64", -99, 99), random((3,), "int64", -99, 99, seed=1)
    products = np.multiply(algorithm.transform_input(*x), algorithm.transform_weights(*weights))
    planes = np.add.reduceat(products, np.cumsum([0, *algorithm.plane_sizes[:-1]]))
    expected = np.correlate(x, weights)[:: algorithm.stride] * algorithm.divisor
    np.testing.assert_array_equal(algorithm.transform_output(*planes), expected)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "float32"])
@pytest.mark.parametrize(
    ("shape", "window", "strides"),
    [
        ((1, 19, 15, 10), (3, 3), (1, 1)),
        ((2, 3, 4, 34), (3, 3), (1, 1)),
        ((3, 16, 21, 16), (3, 3), (2, 2)),
        ((1, 9, 30, 8), (1, 3), (1, 2)),
        ((1, 12, 9, 12), (3, 2), (1, 2)),
    ],
)
def test_against_the_reference(shape, window, strides, dtype):
    x, weights = random(shape, dtype), random((21, *window, shape[3]), dtype.replace("uint", "int"), seed=1)
    model = create_convolution(x, weights, strides)
    with force_tiling_and_threading():
        compiled = model.compile(threads=3)
        results = compiled.run(x)
        assert get_algorithm(compiled, x)
    assert_same(results, model.compile(backend="reference").run(x), tolerance=1e-3)
    assert_same(results, model.compile(threads=1).run(x), tolerance=0)


@pytest.mark.usefixtures("_prefer_online_transform")
@pytest.mark.parametrize("weight_type", ["int8", "int16"])
@pytest.mark.parametrize(
    ("shape", "output_count"), [((1, 9, 9, 208), 44), ((2, 12, 7, 128), 96), ((1, 16, 16, 80), 72)]
)
def test_large_weights_for_few_pixels_are_transformed_online(shape, output_count, weight_type):
    x, weights = random(shape, "int8"), random((output_count, 3, 3, shape[3]), weight_type, -128, 127, seed=1)
    model = create_convolution(x, weights)
    with force_tiling_and_threading():
        compiled = model.compile(threads=3)
        assert_same(compiled.run(x), model.compile(backend="reference").run(x))
    assert all(algorithm.scales_planes for algorithm in get_algorithm(compiled, x))


@pytest.mark.usefixtures("_prefer_online_transform")
@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_online_transform_serves_every_batch_size(dtype):
    x = random((1, 14, 14, 64), dtype)
    model = create_convolution(x, random((64, 3, 3, 64), dtype), dynamic_axes=[0])
    compiled = model.compile(precision="relaxed")
    for batch_size in [1, 9, 2]:
        x = random((batch_size, *x.shape[1:]), dtype)
        assert_same(compiled.run(x), model.compile(backend="reference").run(x), tolerance=2e-2)
    assert all(algorithm.scales_planes for algorithm in get_algorithm(compiled, x))


@pytest.mark.parametrize("isa", ["generic"], indirect=True)
@pytest.mark.parametrize(("output_count", "is_online"), [(256, False), (1024, True)])
def test_weights_that_stay_in_the_cache_are_transformed_once(output_count, is_online):
    x, weights = random((1, 10, 10, 256), "int8"), random((output_count, 3, 3, 256), "int8", -50, 50)
    assert get_algorithm(create_convolution(x, weights).compile(threads=1), x)[1].scales_planes == is_online


@pytest.mark.parametrize("channel_count", [64, 600])
@pytest.mark.parametrize("weight_range", [(-128, 127), (-255, 255)])
def test_extreme_integers_do_not_overflow(channel_count, weight_range):
    """The transforms' gains are greatest on these patterns of signs, and the sums are on constant tensors."""
    signs = np.outer(*[[1, 1, -1, -1, 1, 1, 1, -1, -1, 1]] * 2) > 0
    x = np.stack([np.where(signs, 127, -128), np.where(signs, -128, 127), np.full((10, 10), -128)]).astype("int8")
    x = x[..., None].repeat(channel_count, 3)
    weights = np.resize(weight_range, (16, 1, 1, 1)) + np.zeros((3, 3, channel_count), int)
    model = create_convolution(x, weights.astype("int8" if weight_range[1] == 127 else "int16"))
    assert_same(model.compile().run(x), model.compile(backend="reference").run(x))


def test_16_bit_inputs_are_convolved_directly():
    x = random((1, 10, 10, 16), "int16")
    model = create_model(lambda x: [prims.convolution(x, constant(random((16, 3, 3, 16), "int8")))], x)
    assert get_algorithm(model.compile(), x) is None


@pytest.mark.parametrize("strides", [(1, 1), (2, 2)])
@pytest.mark.parametrize("outlier", [-1e9, np.inf, -np.inf, np.nan])
def test_an_outlier_affects_only_its_own_windows(outlier, strides):
    x, weights = random((1, 23, 23, 16)), random((16, 3, 3, 16), seed=1)
    model = create_convolution(x, weights, strides)
    compiled, changed = model.compile(), x.copy()
    changed[0, 10, 13, 5] = outlier
    (before,), (after,), (expected,) = (
        compiled.run(x),
        compiled.run(changed),
        model.compile(backend="reference").run(changed),
    )
    is_affected = ~(abs(expected) < 1e4)
    is_in_window = is_affected.any(3, keepdims=True).repeat(16, 3)
    assert get_algorithm(compiled, x) and 0 < is_in_window.sum() <= 9 * 16
    np.testing.assert_array_equal(after[~is_in_window], before[~is_in_window])
    np.testing.assert_allclose(after[is_affected], expected[is_affected], rtol=1e-4)


def test_only_relaxed_precision_uses_larger_float_tiles():
    x, weights = random((1, 26, 26, 64)), random((64, 3, 3, 64), seed=1)
    model = create_convolution(x, weights)
    assert get_algorithm(model.compile(), x) == (F2, F2)
    relaxed = model.compile(precision="relaxed")
    assert get_algorithm(relaxed, x) == (F4, F4)
    x[0, 7, 7, 0] = np.inf
    assert_same(relaxed.run(x), model.compile(backend="reference").run(x), tolerance=2e-2)


@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_one_compilation_serves_every_size(dtype, compilations):
    model = create_convolution(random((2, 9, 9, 16), dtype), random((24, 3, 3, 16), dtype), dynamic_axes=[0, 1, 2])
    with force_tiling_and_threading():
        compiled = model.compile(threads=3)
        for size in [(2, 9, 11), (1, 3, 3), (3, 40, 5), (1, 4, 70)]:
            x = random((*size, 16), dtype)
            assert_same(compiled.run(x), model.compile(backend="reference").run(x), tolerance=1e-3)
    assert len(compilations) == 2  # guard mode compiles twice
