"""A product of one row by any int8 weights is exact, though AVX2's `vpmaddubsw` saturates."""

import numpy as np
import pytest

from nnjit import prims
from nnjit.compiler.cpu.kernels.gemm.matvec_kernel import MatvecKernel
from nnjit.compiler.passes import contractions
from nnjit.ir import INT32, constant
from support import random
from support.compare import assert_same
from support.native import create_model, force_tiling_and_threading
from support.x86_emulation import list_runnable_isas

pytestmark = [
    pytest.mark.usefixtures("isa"),
    pytest.mark.parametrize("isa", [name for name in list_runnable_isas() if name == "avx2"], indirect=True),
]


def create_layer(x, weights, dilations=(1, 1)):
    bias, residual = (random(weights.shape[:1], "int32", -999, 999, seed=seed) for seed in (2, 3))

    def build(x, residual):
        sums = prims.convolution(x, constant(weights), dilations=dilations, zero_point=-3)
        return [(sums + constant(bias)) ^ residual.cast(INT32)]

    return create_model(build, x, residual), residual


def has_matvec_kernel(compiled, *inputs):
    steps = compiled.explain(*inputs).steps
    return any(isinstance(kernel, MatvecKernel) for step in steps for kernel in step.code[0])


@pytest.mark.parametrize(
    ("input_shape", "weight_shape", "dilations"),
    [
        ((1, 1, 1, 4), (8, 1, 1, 4), (1, 1)),
        ((1, 1, 1, 64), (13, 1, 1, 64), (1, 1)),
        ((1, 1, 1, 300), (157, 1, 1, 300), (1, 1)),
        ((1, 3, 5, 40), (48, 2, 3, 40), (2, 2)),
    ],
)
def test_results_are_exact_for_extreme_and_random_operands(input_shape, weight_shape, dilations):
    weights = random(weight_shape, "int8", -128, 127, seed=1)
    weights[0], weights[-1] = -128, 127
    inputs = [random(input_shape, "int8", -128, 127), *(np.full(input_shape, n, "int8") for n in (-128, 127))]
    model, residual = create_layer(inputs[0], weights, dilations)
    reference = model.compile(backend="reference")
    with force_tiling_and_threading():
        compiled = model.compile(threads=3)
        assert has_matvec_kernel(compiled, inputs[0], residual)
        for x in inputs:
            assert_same(compiled.run(x, residual), reference.run(x, residual))


def test_a_graph_with_many_weights_keeps_the_panels_that_other_row_counts_share(monkeypatch):
    x, weights = random((1, 1, 1, 64), "int8"), random((16, 1, 1, 64), "int8", -128, 127)
    monkeypatch.setattr(contractions, "_MAX_MATVEC_WEIGHT_COUNT", weights.size - 1)
    model, residual = create_layer(x, weights)
    assert not has_matvec_kernel(model.compile(cache=False), x, residual)
