"""A float product that skips its zero weights has the results of the dense one."""

import numpy as np
import pytest

from nnjit import prims
from nnjit.compiler.cpu.kernels.gemm.pruned_kernel import PrunedGemmKernel
from nnjit.ir import FLOAT32, constant
from support import random
from support.compare import assert_same
from support.native import create_model, force_tiling_and_threading
from support.x86_emulation import list_runnable_isas

pytestmark = [
    pytest.mark.usefixtures("isa"),
    pytest.mark.parametrize(
        "isa", [name for name in list_runnable_isas() if name.endswith(("avx2", "avx512"))], indirect=True
    ),
]


def create_weights(channel_count, depth, density=0.1, dtype="float32"):
    weights = random((channel_count, 1, 1, depth), seed=1)
    weights[np.random.default_rng(2).random(weights.shape) > density] = 0
    weights[1] = 0
    return weights.astype(dtype)


def create_layer(x, weights, strides=(1, 1), activation=prims.tanh, dynamic_axes=()):
    """A convolution with a bias, an operand that varies by pixel, and an activation."""
    bias = constant(random(weights.shape[:1], seed=3))

    def build(x):
        sums = prims.convolution(x, constant(weights).cast(FLOAT32), strides) + bias
        return [activation(sums + prims.convolution(x, constant(random((1, 1, 1, x.shape[3]), seed=4)), strides))]

    return create_model(build, x, dynamic_axes=dynamic_axes)


def has_pruned_kernel(compiled, x):
    return any(isinstance(kernel, PrunedGemmKernel) for step in compiled.explain(x).steps for kernel in step.code[0])


@pytest.mark.parametrize(
    ("shape", "channel_count", "strides", "weight_type", "activation"),
    [
        ((1, 9, 7, 64), 64, (1, 1), "float32", abs),
        ((1, 13, 11, 412), 29, (1, 1), "float16", prims.tanh),
        ((2, 13, 15, 68), 43, (2, 2), "float32", abs),
    ],
)
def test_results_match_the_reference(shape, channel_count, strides, weight_type, activation):
    x, weights = random(shape), create_weights(channel_count, shape[3], dtype=weight_type)
    model = create_layer(x, weights, strides, activation)
    with force_tiling_and_threading(tile_bytes=0):
        compiled = model.compile(threads=3)
        assert has_pruned_kernel(compiled, x)
        assert_same(compiled.run(x), model.compile(backend="reference").run(x), tolerance=1e-4)


def test_dynamic_sizes():
    model = create_layer(random((1, 8, 8, 72)), create_weights(64, 72), activation=abs, dynamic_axes=(0, 1, 2))
    with force_tiling_and_threading(tile_bytes=0):
        compiled, reference = model.compile(threads=2), model.compile(backend="reference")
        for shape in [(1, 8, 8), (1, 2, 2), (3, 2, 1), (2, 19, 17)]:
            x = random((*shape, 72))
            assert has_pruned_kernel(compiled, x)
            assert_same(compiled.run(x), reference.run(x), tolerance=1e-4)


def test_zero_weights_times_non_finite_inputs_are_nan():
    x, weights = random((1, 9, 15, 200)), create_weights(48, 200)
    for pixel, channel, number in [(0, 0, np.inf), (40, 101, -np.inf), (77, 198, np.nan), (134, 199, np.inf)]:
        x.reshape(-1, 200)[pixel, channel] = number
    compiled = create_model(lambda x: [prims.convolution(x, constant(weights))], x).compile()
    assert has_pruned_kernel(compiled, x)
    with np.errstate(invalid="ignore"):
        expected = (x[..., None, :] * weights[:, 0, 0]).sum(-1)
    assert np.isinf(expected).any()
    np.testing.assert_allclose(compiled.run(x)[0], expected, atol=1e-4)


def test_mostly_nonzero_weights_get_the_dense_kernel():
    x = random((1, 8, 8, 64))
    assert not has_pruned_kernel(create_layer(x, create_weights(64, 64, density=0.7), activation=abs).compile(), x)
