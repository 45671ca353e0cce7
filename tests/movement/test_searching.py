"""TOPK_V2, UNIQUE, WHERE and BUCKETIZE, against LiteRT's reference kernels."""

import numpy as np
import pytest

from support import Input, Output, check_operator, random, run_nnjit, write_operator_model

SPECIAL = np.array([1, np.nan, -0.0, np.inf, 0.0, -np.inf, -1e-45, np.nan, 1, -3], np.float32)


@pytest.mark.parametrize("dtype", ["float32", "int8", "uint8", "int16", "int32", "int64"])
@pytest.mark.parametrize(("shape", "count"), [((40,), 40), ((2, 3, 37), 5), ((3, 4), 0)])
def test_top_k_puts_the_lower_index_first(dtype, shape, count, backend):
    x = random(shape, "int8", -6, 6).astype(dtype)
    check_operator("TOPK_V2", [Input(x), count], [Output(dtype), Output("int32")], backend)


def test_top_k_of_special_floats(backend):
    check_operator("TOPK_V2", [Input(SPECIAL), 8], [Output("float32"), Output("int16")], backend)


@pytest.mark.parametrize("dtype", ["float32", "int8", "uint8", "int16", "int32", "int64"])
@pytest.mark.parametrize(("size", "index_type"), [(1, "int32"), (50, "int64")])
def test_unique(dtype, size, index_type, backend):
    x = random((size,), "int8", -9, 9).astype(dtype)
    check_operator("UNIQUE", [Input(x)], [Output(dtype), Output(index_type)], backend, idx_out_type=index_type)


@pytest.mark.parametrize("dtype", ["bool", "float32", "int8", "int64"])
@pytest.mark.parametrize("shape", [(9,), (3, 1, 4)])
def test_where(dtype, shape, backend):
    check_operator("WHERE", [Input(random(shape, "int8", -1, 1).astype(dtype))], Output("int64"), backend)


@pytest.mark.parametrize("density", [0.02, 0.5, 1])
@pytest.mark.parametrize("shape", [(100,), (5, 32), (2, 1, 3, 2, 41)])
def test_where_on_long_rows(shape, density, backend):
    check_operator("WHERE", [Input(np.random.default_rng(0).random(shape) < density)], Output("int64"), backend)


@pytest.mark.parametrize("shape", [(0, 2), (5, 2), (5, 0), (2, 40)])
def test_where_on_all_false(shape, backend):
    model, values = write_operator_model("WHERE", [Input(np.zeros(shape, bool))], Output("int64"))
    assert run_nnjit(model, values, backend)[0].shape == (0, 2)


def test_where_on_a_scalar(backend):
    model, values = write_operator_model("WHERE", [Input(True)], Output("int64"))
    assert run_nnjit(model, values, backend)[0].shape == (1, 0)


def test_unique_of_empty_input(backend):
    model, values = write_operator_model("UNIQUE", [Input(np.zeros(0, np.int32))], [Output("int32"), Output("int32")])
    assert [result.shape for result in run_nnjit(model, values, backend)] == [(0,), (0,)]


def test_where_on_special_floats(backend):
    check_operator("WHERE", [Input(np.delete(SPECIAL, 6))], Output("int64"), backend)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64"])
@pytest.mark.parametrize("boundaries", [[0.0], [-3, -0.5, 2, 2, 4.5], [-2, -1, 0, 1]])
def test_bucketize(dtype, boundaries, backend):
    x = (np.arange(-12, 12) / 2).astype(dtype).reshape(4, 6)
    check_operator("BUCKETIZE", [Input(x)], Output("int32"), backend, boundaries=boundaries)


def test_bucketize_special_floats(backend):
    check_operator("BUCKETIZE", [Input(SPECIAL)], Output("int32"), backend, boundaries=[-1, 0.5, 1])
