"""Weights keep their stored width, in products and in embedding lookups."""

import numpy as np
import pytest

import nnjit
from support import Constant, Input, Output, operator, random, write_model
from support.compare import assert_same
from support.native import force_tiling_and_threading

pytestmark = pytest.mark.usefixtures("isa")

ROW_COUNT, DEPTH = 1030, 256
RANGES = {"int2": (-2, 1), "int4": (-8, 7), "uint4": (0, 15), "int8": (-127, 127)}
BITS = {"int2": 2, "int4": 4, "uint4": 4, "int8": 8}


def make_weights(weight_type, block_size):
    integers = random((ROW_COUNT, DEPTH), "uint8" if weight_type == "uint4" else "int8", *RANGES[weight_type])
    integers[:2] = np.array(RANGES[weight_type])[:, None]  # the rows with the largest sums
    if not block_size:
        return Constant(integers, weight_type, scale=random((ROW_COUNT,), low=0.01, high=0.02))
    scales = random((ROW_COUNT, DEPTH // block_size), "float16", 0.01, 0.02)
    zero_points = random(scales.shape, "int32", 5, 10) if weight_type == "uint4" else 0
    return Constant(integers, weight_type, scale=scales, zero_point=zero_points, block_size=block_size)


def multiply(x, weights):
    return operator("FULLY_CONNECTED", [x, weights, None], Output("float32"))


def look_up(ids, table):
    return operator("EMBEDDING_LOOKUP", [ids, table], Output("float32"))


def check_and_count_weight_bytes(model_bytes, arrays, compilations):
    model = nnjit.load(model_bytes)
    expected = model.compile(backend="reference").run(*arrays)
    with force_tiling_and_threading():
        results = model.compile(threads=3, cache=False).run(*arrays)
    assert_same(results, expected, tolerance=1e-5 * max(abs(x).max() for x in expected))
    return sum(segment.memory.nbytes for segment in compilations[0].artifact.segments)


def get_max_bytes(weight_type, block_size):
    """The stored size, with a tenth for the last panel and for vectors of one number for each row."""
    scale_bytes = (6 if weight_type == "uint4" else 4) / block_size if block_size else 0
    return 1.1 * ROW_COUNT * (DEPTH * (BITS[weight_type] / 8 + scale_bytes) + 12)


@pytest.mark.parametrize("row_count", [1, 3, 29])
@pytest.mark.parametrize(
    ("weight_type", "block_size"),
    [("int8", 0), ("int4", 0), ("int2", 0), ("int8", 32), ("int4", 32), ("int4", 128), ("int2", 16), ("uint4", 32)],
)
def test_products(weight_type, block_size, row_count, compilations):
    x = Input(random((row_count, DEPTH)))
    x.value[0] = 3  # every quantised element is the greatest
    model = write_model([x], [multiply(x, make_weights(weight_type, block_size))])
    assert check_and_count_weight_bytes(model, [x.value], compilations) < get_max_bytes(weight_type, block_size)


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize(("weight_type", "block_size"), [("int8", 0), ("int4", 0), ("int2", 0), ("int4", 32)])
def test_an_embedding_is_stored_once(weight_type, block_size, is_tied, compilations):
    ids, table = (
        Input(np.array([0, ROW_COUNT - 1, 17, ROW_COUNT - 7, 1], "int32")),
        make_weights(weight_type, block_size),
    )
    rows = look_up(ids, table)
    model = write_model([ids], [rows, multiply(rows, table)] if is_tied else [rows])
    assert check_and_count_weight_bytes(model, [ids.value], compilations) < get_max_bytes(weight_type, block_size)
