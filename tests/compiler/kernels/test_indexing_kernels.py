"""The kernels of gather, scatter and top indices, against their primitives' definitions, on every instruction set."""

import numpy as np
import pytest

from nnjit import prims
from support import random
from support.native import check_function

pytestmark = pytest.mark.usefixtures("isa")

ROW_LENGTHS = [1, 3, 16, 37]


def check_single_result(function, *arrays, threads=1):
    """`function` maps values to one value."""
    check_function(lambda *values: [function(*values)], *arrays, threads=threads)


@pytest.mark.parametrize(("dtype", "index_type"), [("uint8", "int32"), ("float16", "int64"), ("float64", "int32")])
@pytest.mark.parametrize("length", ROW_LENGTHS)
def test_gather_clamps_its_indices(dtype, index_type, length):
    extremes = np.iinfo(index_type)
    indices = np.array([[3, 0, extremes.max], [-1, 4, extremes.min]], index_type)
    check_single_result(lambda x, indices: prims.gather(x, indices, 1), random((2, 5, length), dtype), indices)


@pytest.mark.parametrize(
    ("combine", "dtype"), [("set", "int16"), ("add", "float32"), ("mul", "int64"), ("min", "int8"), ("max", "bool")]
)
@pytest.mark.parametrize("length", ROW_LENGTHS)
def test_scatter_updates_in_order_and_skips_out_of_range_indices(combine, dtype, length):
    indices = np.array([3, 0, 3, -1, 5, 2**32, 3, 4], np.int64)
    target, updates = random((5, length), dtype), random((8, length), dtype)
    check_single_result(lambda *operands: prims.scatter(*operands, combine), target, indices, updates)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "int64", "float32", "float64"])
def test_top_indices_by_insertion_and_by_sorting(dtype):
    x = random((2, 333), dtype)
    x[:, 100:200] = x[:, :100]
    if x.dtype.kind == "f":
        x[:, ::50] = [np.nan, -0.0, 0.0, np.inf, -np.inf, -np.nan, -0.0]
    check_single_result(lambda x: prims.concatenate([prims.top_indices(x, count) for count in (1, 7, 200, 333)], 1), x)


@pytest.mark.parametrize("shape", [(1, 50, 9), (3, 50, 9)])
def test_threads_share_the_work(shape):
    check_single_result(
        lambda x, indices: prims.gather(x, indices, 1), random(shape), random((1, 4001), "int32", 0, 49), threads=2
    )
    check_single_result(lambda x: prims.top_indices(x, 300), random((*shape[:2], 300), "uint8"), threads=2)
