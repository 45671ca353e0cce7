"""The primitives' definitions, against plain NumPy and plain loops."""

import numpy as np
import pytest

from fuzzing.sampler import Sampler
from nnjit import InvalidModelError, prims
from nnjit.ir import INT8, INT32, constant
from support import random

MATRIX = constant(np.arange(6).reshape(2, 3), INT32)


@pytest.mark.parametrize("seed", range(20))
def test_views_of_views(seed):
    sampler = Sampler.from_seed(seed)
    array = np.arange(720).reshape(2, 6, 4, 15)
    value = constant(array)
    for _ in range(6):
        order = sampler.draw_permutation(4)
        if sampler.draw_flag(0.3):
            array, value = array.transpose(order), prims.transpose(value, order)
        elif sampler.draw_flag():
            shape = [array.shape[axis] for axis in order]
            array, value = array.reshape(shape), prims.reshape(value, shape)
        else:
            ranges = [slice(None, None, sampler.draw_choice([1, 1, -1, 2])) for _ in order]
            array, value = array[tuple(ranges)], prims.slice_axes(value, *ranges)
        np.testing.assert_array_equal(value.read(), array, strict=True)


def test_a_convolution_with_every_option():
    x, weights = random((2, 6, 7, 4), INT8), random((6, 2, 3, 2), INT8)
    result = prims.convolution(constant(x), constant(weights), (2, 1), (1, 2), groups=2, zero_point=-5).read()
    assert (result.shape, result.dtype) == ((2, 3, 3, 6), INT32)
    for image, row, column, channel in np.ndindex(*result.shape):
        first = channel // 3 * 2
        patch = x[image, 2 * row : 2 * row + 2, column : column + 5 : 2, first : first + 2]
        assert result[image, row, column, channel] == ((patch.astype(int) + 5) * weights[channel]).sum()


def test_out_of_range_indices_stay_in_bounds():
    indices = constant([-1, 1, 9], INT32)
    assert prims.gather(MATRIX, indices, 1).read().tolist() == [[0, 1, 2], [3, 4, 5]]
    assert prims.scatter(MATRIX, indices, prims.full((3, 3), 10, INT32), "add").read().tolist() == [
        [0, 1, 2],
        [13, 14, 15],
    ]


def test_top_indices_put_nan_first_and_ties_in_order():
    assert prims.top_indices(constant([1, 3, np.nan, 3], "float32"), 3).read().tolist() == [2, 1, 3]


def test_an_empty_reduction_returns_the_identity():
    empty = constant(np.empty((0, 1), INT8))
    assert [prims.reduce(empty, combine).read().item() for combine in ("add", "mul", "min", "max")] == [0, 1, 127, -128]


def test_a_reversed_loop_keeps_the_order_of_its_results():
    def step(carried, rows):
        return [carried[0] + rows[0]], [carried[0]]

    (last,), (before,) = prims.loop(step, [prims.full((3,), 0, INT32)], [MATRIX], reverse=True)
    assert (last.read().tolist(), before.read().tolist()) == ([3, 5, 7], [[3, 4, 5], [0, 0, 0]])


@pytest.mark.parametrize(
    "build",
    [
        lambda: prims.as_strided(MATRIX, [3], [3]),
        lambda: prims.as_strided(MATRIX, [2], [-1]),
        lambda: prims.reshape(MATRIX, [4, -1]),
        lambda: prims.transpose(MATRIX, [0, 0]),
        lambda: prims.pad(MATRIX, [(0, 0), (-1, 0)]),
        lambda: prims.concatenate([MATRIX, prims.transpose(MATRIX, [1, 0])], 0),
        lambda: prims.reinterpret(MATRIX, INT8, [6]),
        lambda: prims.reduce(MATRIX, "add", 2),
        lambda: prims.window_reduce(prims.reshape(MATRIX, (1, 2, 3, 1)), "max", (1, 1), (0, 1)),
        lambda: MATRIX + constant([1, 2], INT32),
    ],
)
def test_incompatible_shapes_are_rejected(build):
    with pytest.raises(InvalidModelError):
        build()
