"""AVX2 multiplies bytes by small weights with a saturating instruction, and must still be exact."""

import numpy as np
import pytest

from nnjit import prims
from nnjit.compiler.cpu.kernels.gemm.avx2_bytes import Avx2ByteMicrokernel
from nnjit.compiler.cpu.kernels.gemm.kernel import GemmKernel
from nnjit.ir import constant
from support import random
from support.native import create_model, force_tiling_and_threading
from support.x86_emulation import list_runnable_isas

pytestmark = [
    pytest.mark.parametrize("isa", [name for name in list_runnable_isas() if name == "avx2"], indirect=True),
    pytest.mark.usefixtures("isa"),
]


def create_weights(shape, limit, dtype):
    """Weights up to `limit`, except in the first step and the last, where their sums saturate."""
    weights = np.random.default_rng(1).integers(-limit, limit + 1, (shape[0], 1, 1, shape[1])).astype(dtype)
    low, high = (-128, 127) if dtype == "int8" else (-255, 255)
    weights[1, ..., :4], weights[-1, ..., -4:] = high, low
    return weights


def list_merged_steps(compiled, x):
    kernels = [kernel for step in compiled.explain(x).steps for kernel in step.code[0]]
    microkernels = [kernel.layout.microkernel for kernel in kernels if isinstance(kernel, GemmKernel)]
    return {x.merged_steps for x in microkernels if isinstance(x, Avx2ByteMicrokernel)}


@pytest.mark.parametrize(
    ("input_type", "weight_type", "shape", "limit", "dynamic_axes", "merged_steps"),
    [
        ("uint8", "int16", (40, 96), 32, (), {2}),
        ("int8", "int8", (37, 128), 32, (1,), {2}),
        ("uint8", "int8", (24, 100), 32, (), {1}),  # an odd number of steps
        ("int8", "int16", (5, 160), 64, (), {1}),
        ("uint8", "int8", (32, 64), 127, (), set()),
    ],
)
def test_products_are_exact(input_type, weight_type, shape, limit, dynamic_axes, merged_steps):
    weights, x = create_weights(shape, limit, weight_type), random((1, 5, 7, shape[1]), input_type)
    x[0, 0], x[0, 1] = np.iinfo(input_type).max, np.iinfo(input_type).min
    expected = (x.astype(int) - 3) @ weights[:, 0, 0].T.astype(int)
    model = create_model(
        lambda x: [prims.convolution(x, constant(weights), zero_point=3)], x, dynamic_axes=dynamic_axes
    )
    compiled = model.compile(threads=1)
    assert list_merged_steps(compiled, x) == merged_steps
    np.testing.assert_array_equal(compiled.run(x)[0], expected)
    with force_tiling_and_threading():
        np.testing.assert_array_equal(model.compile(threads=2).run(x)[0], expected)
