"""Cases of symbolic sizes and of scheduling that the property tests found."""

import pytest

from nnjit import prims
from support import random
from support.native import check_function, force_tiling_and_threading


@pytest.fixture(autouse=True)
def _force_tiling_and_threading():
    with force_tiling_and_threading():
        yield


@pytest.mark.parametrize("channel_count", [0, 2])
def test_a_pool_with_a_dynamic_channel_count(channel_count):
    x = random((1, 5, 4, channel_count), "int16")
    check_function(lambda x: [prims.window_reduce(x, "max", (2, 2))], x, dynamic_axes=[3])


def test_a_copy_whose_symbolic_row_length_guards_have_fixed():
    def copy_rows(x):
        rows = prims.reshape(x, (5, x.shape[1] * x.shape[2]))
        return [prims.pad(rows, [(0, 0), (0, int(rows.shape[1]))])]

    check_function(copy_rows, random((5, 2, 2), "int8"), dynamic_axes=[1, 2])


def test_each_thread_gets_one_column_of_a_cumulative_sum():
    check_function(lambda x: [prims.cumulative_sum(x, 1)], random((1, 4, 2, 3), "int32"), threads=3)
