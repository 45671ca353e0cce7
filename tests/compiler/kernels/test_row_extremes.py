"""A row's minimum and maximum, and the arithmetic on them, are one step."""

import numpy as np
import pytest

from nnjit import prims
from nnjit.ops.dynamic_range import quantize_rows
from support import random
from support.native import check_function, create_model, force_tiling_and_threading


def list_reductions(function, x):
    steps = create_model(function, x).compile(threads=1).explain(x).steps
    return [step.shape for step in steps if step.kernel == "reduce"]


@pytest.mark.parametrize("length", [32, 75])
def test_quantization_parameters_take_one_step(length, isa):
    def function(x):
        return list(quantize_rows(x))

    x = random((2, 3, 4, length))
    x[0, 0, 0], x[0, 0, 1, 0], x[0, 0, 2, -1] = 0, -9, 9
    check_function(function, x)
    assert list_reductions(function, x) == [(2, 3, 4, 3)]


def test_non_finite_elements_reach_both_extremes(isa):
    def function(x):
        low, high = prims.reduce(x, "min", 3), prims.reduce(x, "max", 3)
        return [low, high, high - low]

    x = random((1, 1, 42, 40))
    x[0, 0, range(40), range(40)], x[0, 0, 40, 3], x[0, 0, 41, 39] = np.nan, np.inf, -np.inf
    low, high, _ = check_function(function, x)
    assert np.isnan(low[0, 0, :40]).all()
    assert np.isnan(high[0, 0, :40]).all()
    assert len(list_reductions(function, x)) == 1


def test_strided_rows_of_dynamic_sizes_in_tiles():
    def function(x):
        rows = prims.slice_axes(x * x, slice(None), slice(None), slice(1, None, 2), slice(3, 51))
        return [rows * (prims.reduce(rows, "max", 3) - prims.reduce(rows, "min", 3))]

    with force_tiling_and_threading():
        check_function(function, random((1, 9, 7, 64)), threads=3, dynamic_axes=(1, 2))
