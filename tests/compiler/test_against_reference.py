"""Each kind of layer gives exactly the reference's results: on odd sizes, on every instruction set, in guard mode."""

import zlib

import numpy as np
import pytest

from fuzzing import layers
from fuzzing.expressions import SCALAR_TYPES, create_exact_operations
from fuzzing.networks import DTYPES, draw_network
from fuzzing.sampler import Sampler
from nnjit import prims
from support import random
from support.native import check_function, force_tiling_and_threading


@pytest.fixture(autouse=True)
def _force_tiling_and_threading(isa):
    with force_tiling_and_threading():
        yield


@pytest.fixture
def sampler(request):
    """Each instruction set gets other cases, which widens the sample."""
    return Sampler.from_seed(zlib.crc32(request.node.name.encode()))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layer", dict.fromkeys(layers.ALL_LAYERS))
def test_each_layer(layer, dtype, sampler):
    draw_network(sampler, [layer], 1, dtype, is_dynamic=sampler.draw_flag(0.4), run_count=2).check(
        sampler.draw_integer(1, 3)
    )


@pytest.mark.parametrize("layer", [layers.add_convolution, layers.add_depthwise_convolution, layers.add_pool])
def test_nan_and_infinity_reach_only_the_windows_that_hold_them(layer, sampler):
    for special in (np.nan, np.inf, -np.inf):
        case = draw_network(sampler, [layer], 1, "float32")
        image = case.input_sets[0][0]
        image.flat[sampler.draw_integer(0, image.size - 1)] = special
        case.check()


@pytest.mark.parametrize("dtype", SCALAR_TYPES)
def test_scalar_operations(dtype, sampler):
    create_exact_operations(sampler, dtype, 259).check()


def test_threads_divide_a_pool_whose_pixels_are_not_adjacent():
    """One thread gets a single column, whose stride says nothing of the others'."""
    x = random((1, 1, 3, 40), "int8")
    check_function(lambda x: [prims.window_reduce(prims.slice_axis(x + 1, 3, 0, 9), "max", (1, 1))], x, threads=2)
