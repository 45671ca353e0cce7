"""A float product that skips the zeros of its input has the results of the dense one, bit for bit."""

import numpy as np
import pytest

from nnjit import prims
from nnjit.compiler.cpu.kernels.gemm import sparse_lowering
from nnjit.compiler.cpu.kernels.gemm.sparse_kernel import SparseGemmKernel
from nnjit.ir import FLOAT32, constant
from support import random
from support.compare import assert_same
from support.native import create_model, force_tiling_and_threading
from support.x86_emulation import list_runnable_isas

pytestmark = pytest.mark.parametrize("isa", [name for name in list_runnable_isas() if name == "avx2"], indirect=True)


@pytest.fixture(autouse=True)
def _allow_small_products(isa, monkeypatch):
    monkeypatch.setattr(sparse_lowering, "_MIN_MULTIPLY_ADDS", 0)
    monkeypatch.setattr(sparse_lowering, "_MIN_ROWS", 0)
    monkeypatch.setattr(sparse_lowering, "_MIN_BREAK_EVEN_DENSITY", 0)


def create_layer(x, weights, strides=(1, 1), dynamic_axes=(), has_relu=True):
    """A convolution with a bias, a residual operand and an activation."""
    bias = constant(random(weights.shape[:1], seed=2))

    def build(x):
        rectified = prims.maximum(x, 0) if has_relu else x
        sums = prims.convolution(rectified, constant(weights).cast(FLOAT32), strides) + bias
        residual = prims.convolution(x, constant(random((1, 1, 1, weights.shape[3]), seed=3)), strides)
        return [prims.minimum(sums + residual * 0.5, 1000)]

    return create_model(build, x, dynamic_axes=dynamic_axes)


def create_input(shape, density):
    signs = np.where(np.random.default_rng(4).random(shape) < density, 1, -1).astype("float32")
    return abs(random(shape)) * signs


def has_sparse_kernel(compiled, x):
    return any(isinstance(kernel, SparseGemmKernel) for step in compiled.explain(x).steps for kernel in step.code[0])


def run_dense(model, x, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sparse_lowering, "_MIN_BREAK_EVEN_DENSITY", 2)
        compiled = model.compile(threads=1)
        assert not has_sparse_kernel(compiled, x)
        return compiled.run(x)


@pytest.mark.parametrize(
    ("shape", "output_count", "strides", "weight_type"),
    [
        ((1, 9, 7, 64), 64, (1, 1), "float32"),
        ((1, 23, 13, 200), 157, (1, 1), "float32"),
        ((2, 9, 11, 136), 96, (2, 2), "float32"),
        ((1, 2, 2, 40), 72, (1, 1), "float32"),
        ((1, 5, 5, 264), 256, (1, 1), "float16"),
    ],
)
def test_results_equal_those_of_the_dense_kernel(shape, output_count, strides, weight_type, monkeypatch):
    weights = random((output_count, 1, 1, shape[3]), seed=1).astype(weight_type)
    inputs = [create_input(shape, density) for density in (0, 0.05, 0.3, 1)]
    expected = [run_dense(create_layer(x, weights, strides), x, monkeypatch) for x in inputs]
    model = create_layer(inputs[0], weights, strides)
    assert_same(expected[2], model.compile(backend="reference").run(inputs[2]), tolerance=1e-3)
    compiled = model.compile(threads=1)
    assert has_sparse_kernel(compiled, inputs[0])
    with force_tiling_and_threading():
        threaded = create_layer(inputs[0], weights, strides).compile(threads=3)
        for x, own_expected in zip(inputs, expected, strict=True):
            assert_same(compiled.run(x), own_expected, tolerance=0)
            assert_same(threaded.run(x), own_expected, tolerance=0)


def test_dynamic_sizes():
    model = create_layer(create_input((1, 6, 6, 72), 0.2), random((64, 1, 1, 72), seed=1), dynamic_axes=(0, 1, 2))
    compiled, reference = model.compile(threads=2), model.compile(backend="reference")
    for shape in [(1, 6, 6), (1, 1, 1), (3, 2, 1), (2, 19, 17)]:
        x = create_input((*shape, 72), 0.2)
        assert has_sparse_kernel(compiled, x)
        assert_same(compiled.run(x), reference.run(x), tolerance=1e-3)


@pytest.mark.parametrize("number", [np.inf, np.nan])
def test_a_non_finite_input_is_not_skipped(number):
    x, weights = create_input((1, 4, 4, 64), 0.1), random((64, 1, 1, 64), seed=1)
    x[0, 1, 2, 63] = number
    model = create_model(lambda x: [prims.convolution(prims.maximum(x, 0), constant(weights))], x)
    assert has_sparse_kernel(compiled := model.compile(), x)
    assert np.argwhere(~np.isfinite(compiled.run(x)[0]).any(3)).tolist() == [[0, 1, 2]]


@pytest.mark.parametrize("number", [-np.inf, np.nan])
def test_zero_times_a_non_finite_weight_is_nan(number):
    x, weights = create_input((1, 4, 4, 64), 0), random((64, 1, 1, 64), seed=1)
    weights[5, 0, 0, 9] = number
    assert np.isnan(create_layer(x, weights).compile().run(x)[0][..., 5]).all()


def test_an_input_without_a_relu_gets_only_the_dense_kernel():
    x = create_input((1, 4, 4, 64), 0.1)
    assert not has_sparse_kernel(create_layer(x, random((64, 1, 1, 64)), has_relu=False).compile(), x)
