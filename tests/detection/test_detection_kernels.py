"""The NMS and ROI kernels match their primitives on every instruction set, including on non-finite values."""

import numpy as np
import pytest

import nnjit
from nnjit.ir import FLOAT32, INT32
from nnjit.ir.program import Operator, Program, TensorInfo
from nnjit.ops.detection.suppression import SuppressionKernel, apply_hard_suppression
from nnjit.prims.regions import Points, region_reduce
from nnjit.prims.suppression import select_candidates
from support import assert_same, random


def compare_backends(function, result_types, *arrays):
    """Run a function of values on both back ends, and compare the results."""
    tensors = [TensorInfo("", x.dtype, x.shape) for x in arrays] + [TensorInfo("", t, None) for t in result_types]
    inputs, outputs = tuple(range(len(arrays))), tuple(range(len(arrays), len(tensors)))
    operator = Operator("test", 0, inputs, outputs, lower=lambda _, values: function(*values))
    model = nnjit.Model(Program(tensors, [operator], inputs, outputs))
    assert_same(*(model.compile(threads=1, backend=backend).run(*arrays) for backend in ("native", "reference")))


def insert_extreme_values(x):
    mask = random(x.shape, low=0, high=1, seed=1) < 0.1
    x[mask] = np.resize([np.nan, np.inf, -np.inf, -0.0, 3e38, -3e38], mask.sum())
    return x


@pytest.mark.parametrize(("length", "limit"), [(1, 1), (15, 20), (16, 3), (17, 17), (200, 150)])
@pytest.mark.parametrize(
    ("rule", "parameters"), [(apply_hard_suppression, [0.2]), (SuppressionKernel.LINEAR.update_score, [0.1, 0.5, -1])]
)
def test_suppress(length, limit, rule, parameters, isa):
    scores = insert_extreme_values(np.float32(random((2, 3, length), "int8", -3, 3)))
    features = np.float32(random((5, 2, length), "uint8", 0, 2))
    features[2:4] += 2
    compare_backends(
        lambda *values: select_candidates(*values, limit, rule, parameters),
        [INT32, FLOAT32, INT32],
        scores,
        insert_extreme_values(features),
    )


@pytest.mark.parametrize("combine", ["add", "max"])
@pytest.mark.parametrize(("dtype", "channels"), [("float32", 3), ("int32", 1), ("int32", 149)])
def test_region_reduce(combine, dtype, channels, isa):
    def make_points(bins):
        first, spacing = random((6, bins), low=-2, high=7), random((6, bins), low=-1, high=2)
        return insert_extreme_values(first), insert_extreme_values(spacing), random((6, bins), "int32", -1, 3)

    def reduce_regions(x, batches, *parts):
        return [region_reduce(x, combine, batches, Points(*parts[:3]), Points(*parts[3:]))]

    x, batches = random((2, 5, 4, channels), dtype), np.int32([0, 1, 1, -5, 2**31 - 1, 0])
    compare_backends(reduce_regions, [x.dtype], x, batches, *make_points(3), *make_points(4))
