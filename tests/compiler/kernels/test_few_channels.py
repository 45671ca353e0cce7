"""A float convolution whose output channels fill one vector runs as one depthwise pass for each input channel."""

import numpy as np
import pytest

from nnjit import prims
from nnjit.compiler.cpu.kernels.conv.depthwise_kernel import DepthwiseKernel
from nnjit.ir import constant
from support import random
from support.compare import assert_same
from support.native import create_model, force_tiling_and_threading
from support.x86_emulation import list_runnable_isas

pytestmark = [
    pytest.mark.usefixtures("isa"),
    pytest.mark.parametrize("isa", [name for name in list_runnable_isas() if name == "avx2"], indirect=True),
]


@pytest.mark.parametrize(
    ("weight_shape", "strides", "dynamic_axes"),
    [
        ((8, 3, 3, 3), (2, 2), ()),
        ((5, 7, 7, 2), (1, 1), ()),
        ((7, 1, 12, 1), (1, 3), ()),
        ((8, 3, 3, 3), (1, 1), (0, 1, 2)),
    ],
)
def test_results_match_the_reference(weight_shape, strides, dynamic_axes):
    weights, bias = constant(random(weight_shape, seed=1)), constant(random(weight_shape[:1], seed=2))
    inputs = [random((*size, weight_shape[3])) for size in [(1, 19, 45), (2, 3, 3)][: 1 + bool(dynamic_axes)]]
    inputs[0][0, 9, 20, -1] = np.inf
    model = create_model(
        lambda x: [abs(prims.convolution(x, weights, strides) + bias)], inputs[0], dynamic_axes=dynamic_axes
    )
    with force_tiling_and_threading():
        compiled = model.compile(threads=3)
        steps = compiled.explain(inputs[0]).steps
        assert any(isinstance(kernel, DepthwiseKernel) for step in steps for kernel in step.code[0])
        for x in inputs:
            assert_same(compiled.run(x), model.compile(backend="reference").run(x), tolerance=1e-4)
