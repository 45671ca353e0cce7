"""Kernels prefetch the inputs that exceed the cache, and constants lie in the order in which they are read."""

import numpy as np
import pytest

from nnjit import prims
from nnjit.artifact.target import Target
from nnjit.compiler.pipeline import compile_graph
from nnjit.ir import FLOAT32, Graph, TensorType, constant, placeholder
from support import random
from support.native import create_model


@pytest.mark.parametrize("isa", ["avx2"], indirect=True)
@pytest.mark.parametrize("window_size", [1, 3])
@pytest.mark.parametrize(
    ("shape", "is_prefetched"),
    [((20, 20, 64), False), ((80, 80, 64), True), ((80, 80, 192), False), ((80, 240, 64), False)],
)
def test_only_a_large_dense_input_is_prefetched(isa, window_size, shape, is_prefetched):
    def function(x):
        return [prims.convolution(prims.slice_axes(x, slice(None), slice(None), slice(80), slice(64)), weights)]

    x, weights = random((1, *shape)), constant(random((48, window_size, window_size, 64)))
    (step,) = create_model(function, x).compile(threads=1).explain(x).steps
    assert any(getattr(kernel, "prefetches_range", False) for kernel in step.code[0]) == is_prefetched


def test_weights_are_stored_in_execution_order():
    y = x = placeholder(TensorType(FLOAT32, (8, 96)))
    for number in (1, 2, 3):
        y = prims.matmul(y, constant(np.full((96, 96), number, FLOAT32)))
    *_, weights = compile_graph(Graph((x,), (y,), ()), Target("x86_64", "avx2")).segments
    np.testing.assert_array_equal(weights.memory.view(FLOAT32), np.repeat([1, 2, 3], 96 * 96))
