"""Pixels that only a strided 1x1 convolution receives, and skips, are not computed."""

import math

import pytest

from nnjit import prims
from nnjit.ir import constant
from support import random
from support.compare import assert_same
from support.native import check_function, create_model, force_tiling_and_threading

CHANNELS = 4
WEIGHT_COUNT = CHANNELS * CHANNELS


def convolve(x, seed, size=1, strides=(1, 1)):
    weights = constant(random((CHANNELS, size, size, CHANNELS), x.dtype.name, seed=seed))
    padded = prims.pad(x, [(0, 0), *[(size // 2, size // 2)] * 2, (0, 0)])
    return prims.maximum(prims.convolution(padded, weights, strides), 0).cast(x.dtype)


def run_block(x):
    return convolve(convolve(x, 1, size=3), 2) + x


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("strides", [(2, 2), (1, 3)])
@pytest.mark.parametrize("dynamic_axes", [(), (0, 1, 2)])
def test_a_residual_block_computes_only_the_pixels_that_are_read(dtype, strides, dynamic_axes):
    def build(x):
        y = run_block(x)
        return [convolve(y, seed, strides=strides) for seed in (3, 4)]

    shapes = [(2, 7, 8, CHANNELS)] + [(1, 4, 13, CHANNELS), (3, 2, 2, CHANNELS)] * bool(dynamic_axes)
    model = create_model(build, random(shapes[0], dtype), dynamic_axes=dynamic_axes)
    compiled = model.compile(threads=1)
    for x in (random(shape, dtype) for shape in shapes):
        results = compiled.run(x)
        assert_same(results, model.compile(backend="reference").run(x), tolerance=1e-5 * (dtype == "float32"))
        multiply_adds = sum(step.macs for step in compiled.explain(x).steps)
        assert multiply_adds == math.prod(results[0].shape[:3]) * WEIGHT_COUNT * (9 + 1 + 2)


OTHER_USERS = {
    "an output": lambda y: y,
    "another stride": lambda y: convolve(y, 4, strides=(3, 2)),
    "a larger window": lambda y: convolve(y, 4, size=3, strides=(2, 2)),
    "a reduction": lambda y: prims.reduce(y, "add", (1, 2)),
}


@pytest.mark.parametrize("name", OTHER_USERS)
def test_another_user_receives_all_pixels(name):
    def build(x):
        y = run_block(x)
        return [convolve(y, 3, strides=(2, 2)), OTHER_USERS[name](y)]

    check_function(build, random((1, 7, 8, CHANNELS)), tolerance=1e-5)


@pytest.mark.parametrize("shape", [(), (8, 1), (7, 1, CHANNELS), (7, 8, 1), (2, 1, 1, CHANNELS), (1, 7, 8, CHANNELS)])
def test_a_broadcast_operand_is_subsampled_where_it_varies(shape):
    def build(x, factor):
        return [convolve(run_block(x) * (factor + 1) + constant(random(shape, seed=2)), 3, strides=(2, 2))]

    with force_tiling_and_threading():
        check_function(build, random((2, 7, 8, CHANNELS)), random(shape, seed=1), tolerance=1e-5)


def test_consecutive_strides_keep_their_pixels():
    def build(x):
        return [convolve(convolve(run_block(x), 3, strides=(2, 2)), 4, strides=(2, 3))]

    check_function(build, random((1, 11, 14, CHANNELS)), tolerance=1e-5)
