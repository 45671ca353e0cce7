"""Shapes, fills, ranges and random numbers, against LiteRT's reference kernels."""

import numpy as np
import pytest

import nnjit
from support import Constant, Input, Output, check_operator, random, run_nnjit, write_operator_model


@pytest.mark.parametrize("shape", [(1,), (2, 0, 3)])
def test_shape_and_rank(shape, backend):
    for dtype in ("int32", "int64"):
        check_operator("SHAPE", [Input(random(shape))], Output(dtype), backend, out_type=dtype)
    check_operator("RANK", [Input(random(shape))], Output("int32"), backend)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_broadcast_args(dtype, backend):
    check_operator("BROADCAST_ARGS", [Input([2, 1, 3], dtype), Input([4, 1], dtype)], Output(dtype), backend)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8", "int64", "bool"])
def test_fill(dtype, backend):
    check_operator("FILL", [Input([2, 3]), Input(1, dtype)], Output(dtype), backend)


@pytest.mark.parametrize("dtype", ["float32", "int32", "int64"])
def test_zeros_like(dtype, backend):
    check_operator("ZEROS_LIKE", [Input(random((2, 3), dtype))], Output(dtype), backend)


@pytest.mark.parametrize(
    ("bounds", "dtype"),
    [((2, 11, 3), "int32"), ((5, -4, -2), "int64"), ((3, 4, 9), "int32"), ((0.1, 30, 0.1), "float32")],
)
@pytest.mark.parametrize("kind", [Constant, Input])
def test_range(bounds, dtype, kind, backend):
    check_operator("RANGE", [kind(number, dtype) for number in bounds], Output(dtype), backend, tolerance=0)


def test_empty_results(backend):
    for kind, inputs in [("RANGE", [Input(3), 3, 1]), ("SHAPE", [Input(1.0)])]:
        model, values = write_operator_model(kind, inputs, Output("int32"))
        assert run_nnjit(model, values, backend)[0].shape == (0,)


@pytest.mark.parametrize("bounds", [(0, 1, 0), (1, 0, 1), (0, np.inf, 1), (0, 1, np.nan), (0, 1e30, 1)])
def test_infinite_ranges_are_rejected(bounds, backend):
    model, values = write_operator_model("RANGE", [Input(number, "float32") for number in bounds], Output("float32"))
    with pytest.raises(nnjit.Error, match="RANGE"):
        run_nnjit(model, values, backend)


@pytest.mark.parametrize(("kind", "shape"), [("RANDOM_UNIFORM", [3, 7]), ("RANDOM_STANDARD_NORMAL", [3, 6])])
@pytest.mark.parametrize(("seed", "seed2"), [(1, 0), (-5, 2**40 + 3)])
def test_seeded_numbers_match_litert(kind, shape, seed, seed2, backend):
    check_operator(kind, [shape], Output("float32"), backend, runs=3, seed=seed, seed2=seed2)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_seeded_samples_match_litert(dtype, backend):
    logits = random((3, 6))
    logits[1, [0, 3]] = -np.inf, np.nan
    check_operator("MULTINOMIAL", [Input(logits), 21], Output(dtype), backend, runs=3, seed=7, seed2=9)


def test_reset_restarts_a_seeded_generator(backend):
    model, _ = write_operator_model("RANDOM_UNIFORM", [[8]], Output("float32"), seed=3)
    compiled = nnjit.load(model).compile(backend=backend)
    first, second = compiled.run()[0], compiled.run()[0]
    compiled.reset()
    assert (first != second).all()
    np.testing.assert_array_equal(compiled.run()[0], first)


def test_numbers_without_a_seed_differ(backend):
    model, _ = write_operator_model("RANDOM_UNIFORM", [[8]], Output("float32"))
    assert (run_nnjit(model, [], backend)[0] != run_nnjit(model, [], backend)[0]).any()


def test_multinomial_with_large_logits(backend):
    check_operator("MULTINOMIAL", [Input(random((2, 6)) + 900), 21], Output("int32"), backend, seed=7, seed2=9)
