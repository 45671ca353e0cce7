"""Products that NEON computes from the bytes of int16 operands."""

import numpy as np
import pytest

import nnjit
from compiler.passes.test_relaxed import assert_error_within_float16, compile_product, make_operands
from nnjit import prims
from nnjit.ir import INT8, INT16, constant
from nnjit.ir.order import topological_sort
from nnjit.prims.contractions import Contraction
from support import Input, Output, assert_same, random, run_litert, write_operator_model
from support.native import check_function

only_i8mm = pytest.mark.parametrize("isa", ["i8mm"], indirect=True)


def get_operand_types(compilation):
    values = topological_sort(compilation.graph.outputs, lambda value: value.operands)
    products = [
        value for value in values if isinstance(getattr(value.primitive, "anchor", value.primitive), Contraction)
    ]
    return {operand.dtype for value in products for operand in value.operands[:2]}


@pytest.mark.parametrize("depth", [40, 600])  # only the smaller one has sums that fit int32
def test_int16_activations(depth, isa, compilations):
    x, weights = random((9, depth), "int16"), random((21, depth), "int8")
    x[:4], weights[:2] = [[-32768], [32767], [-1], [128]], [[-128], [127]]
    check_function(lambda x: [prims.matmul(x, constant(weights), zero_point=-3)], x)
    assert (get_operand_types(compilations[0]) == {INT8}) == (isa != "neon")


def test_padded_int16_convolution():
    weights = constant(random((10, 3, 3, 7), "int8"))

    def convolve(x):
        return [prims.convolution(prims.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)), -300), weights, (2, 1))]

    check_function(convolve, random((1, 7, 6, 7), "int16"))


@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize(("dtype", "zero_point"), [("int8", -128), ("int8", 127), ("uint8", 9)])
def test_run_time_weights_with_a_zero_point_stay_bytes(dtype, zero_point, batch_size, compilations):
    def multiply(x, weights):
        return [prims.matmul(x, prims.move_axis(weights.cast(INT16) - zero_point, 1, 2), zero_point=5)]

    check_function(multiply, random((batch_size, 11, 37), dtype), random((batch_size, 37, 19), dtype))
    assert get_operand_types(compilations[0]) == {INT8}


@only_i8mm
@pytest.mark.parametrize("depth", [256, 1000])
@pytest.mark.parametrize("distribution", ["normal", "positive", "heavy tails", "row scales", "outlier channels"])
def test_relaxed_error_is_within_that_of_float16_operands(distribution, depth, compilations):
    x, weights = make_operands(distribution, depth)
    assert_error_within_float16(compile_product(x, weights).run(x)[0], x, weights)
    assert get_operand_types(compilations[0]) == {INT8}


@only_i8mm
def test_relaxed_extreme_operands_do_not_overflow(compilations):
    _, weights = make_operands("normal", 512)
    weights[:2], weights[2:6] = [[1], [-1]], np.eye(4, 512) * [[9], [-9], [9], [-9]]
    x = np.concatenate([weights[:30], np.eye(7, 512, dtype="float32")])
    x[33, 5], x[34, 9] = np.nan, np.inf
    (result,), is_finite = compile_product(x, weights).run(x), np.isfinite(x).all(1)
    np.testing.assert_allclose(result[is_finite], x[is_finite] @ weights.T, rtol=1e-3, atol=0.05)
    assert not np.isfinite(result[~is_finite]).any()
    assert get_operand_types(compilations[0]) == {INT8}


def test_run_time_weights_that_are_no_offset_of_bytes():
    check_function(lambda x, y: [prims.matmul(x, y.cast(INT16) * 3 - 1)], *random((2, 2, 11, 37), "int8"))


def test_quantized_batch_matmul_multiplies_bytes(compilations):
    inputs = [
        Input(random(shape, "int8"), scale=0.01, zero_point=n) for shape, n in (((2, 9, 40), 3), ((2, 40, 17), -7))
    ]
    model, arrays = write_operator_model("BATCH_MATMUL", inputs, Output("int8", scale=0.2))
    assert_same(nnjit.load(model).compile(cache=False).run(*arrays), run_litert(model, arrays))
    assert get_operand_types(compilations[0]) == {INT8}
