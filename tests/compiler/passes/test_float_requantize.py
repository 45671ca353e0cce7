"""Requantisation is exact for every accumulator, whether it is computed in floats or in integers."""

import numpy as np
import pytest

from nnjit import prims
from nnjit.compiler.llvm.isa import select_isa
from nnjit.compiler.passes.float_requantize import fit_floor_fma
from nnjit.dispatch import host
from nnjit.ir import FLOAT64, INT8, INT32, UINT8, constant, get_value_range
from nnjit.ops.quantization import quantize_multipliers
from nnjit.prims.rescaling import Requantize, RequantizeInDouble, Rounding, requantize_in_double
from support import random
from support.native import check_function

CHANNEL_COUNT = 19
FORMS = [*Rounding, "in double"]


def requantize(sums, factors, form, bounds):
    """`bounds` are the dtype, the zero point, the minimum and the maximum of the result."""
    if form == "in double":
        return requantize_in_double(sums, constant(factors), RequantizeInDouble(*bounds))
    return prims.requantize(sums, *map(constant, quantize_multipliers(factors)), Requantize(*bounds, form))


def generate_factors(min_exponent, max_exponent):
    factors = 2.0 ** random(CHANNEL_COUNT, "float64", min_exponent, max_exponent)
    factors[0] = 2.0**min_exponent  # which has exact ties
    return factors


def list_accumulators_at_steps(factors):
    """Return [accumulator, channel], with those on both sides of each step of the result."""
    steps = np.rint((np.arange(-256, 256)[:, None] + 0.5) / factors)
    return np.concatenate([steps + distance for distance in range(-2, 3)])


def assert_uses_floats_where_possible(compilations):
    assert ("FloorFma" in str(compilations[0].graph)) == select_isa(host.select_host_target()).has_floor_fma


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("dtype", "zero_point"), [(INT8, -128), (INT8, 5), (UINT8, 201)])
@pytest.mark.parametrize("exponents", [(-7, 1), (-13, -8)])
def test_both_sides_of_every_step_in_floats(form, dtype, zero_point, exponents, compilations, isa):
    """The product sums the digits of each accumulator, since the rewrite needs bounds that the weights give."""
    factors, bounds = generate_factors(*exponents), (dtype, zero_point, *get_value_range(dtype))
    accumulators = np.unique(list_accumulators_at_steps(factors)).astype(int)
    quotients, remainders = np.divmod(accumulators - accumulators[0], 127)
    digits = np.column_stack([remainders, (quotients[:, None] - np.arange(0, quotients[-1], 255)).clip(0, 255)])
    weights = constant(np.tile([1, *[127] * (digits.shape[1] - 1)], (CHANNEL_COUNT, 1, 1, 1)), INT8)
    bias = constant(accumulators[0], INT32)
    check_function(
        lambda x: [requantize(prims.convolution(x, weights) + bias, factors, form, bounds)],
        digits.astype(UINT8)[None, None],
    )
    assert_uses_floats_where_possible(compilations)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("bounds", [(INT8, -128, -128, 127), (INT8, 5, -128, 127), (UINT8, 120, 120, 230)])
def test_every_accumulator_of_a_range_in_floats(form, bounds, compilations, isa):
    factors, bias = generate_factors(-9, 1), random(CHANNEL_COUNT, INT32, -20000, -12000)
    factors[1:4], bias[3] = (2.0**-1, 1 / 10, 2.0**-28), 2**30  # exact halves, and a channel that hardly changes
    weights = constant(np.tile(np.array([1, 127], INT8), (CHANNEL_COUNT, 1, 1, 1)))
    digits = np.stack(np.meshgrid(np.arange(127), np.arange(256)), -1).astype(UINT8)[None]
    check_function(
        lambda x: [requantize(prims.convolution(x, weights) + constant(bias), factors, form, bounds)], digits
    )
    assert_uses_floats_where_possible(compilations)


@pytest.mark.parametrize("rounding", Rounding)
@pytest.mark.parametrize(("dtype", "exponents"), [(INT8, (-7, -1)), (UINT8, (-16, -9)), (INT8, (-31, 2))])
def test_every_step_and_both_ends_of_int32_in_integers(rounding, dtype, exponents, isa):
    """The product is 0, so the bias is the accumulator: once as an input, and once as a constant."""
    factors, bounds = generate_factors(*exponents), (dtype, 36, *get_value_range(dtype))
    ends = np.array([-(2**31), -(2**31) + 99, 2**31 - 99, 2**31 - 1])
    accumulators = np.concatenate([list_accumulators_at_steps(factors), ends[:, None].repeat(CHANNEL_COUNT, 1)])
    accumulators = accumulators.clip(*get_value_range(INT32)).astype(INT32)[None, None]

    def compute(x, bias):
        products = (prims.convolution(x + n, constant(np.zeros((CHANNEL_COUNT, 1, 1, 4), INT8))) for n in (0, 1))
        terms = bias, constant(np.resize(ends, CHANNEL_COUNT), INT32)
        return [requantize(sums + term, factors, rounding, bounds) for sums, term in zip(products, terms, strict=True)]

    check_function(compute, np.zeros((*accumulators.shape[:3], 4), dtype), accumulators)


def test_after_a_pool_whose_lanes_are_bytes(isa):
    def compute(x):
        pooled = prims.window_reduce(x, "max", (2, 2)).cast(INT32) * constant(np.arange(70), INT32)
        return [prims.requantize(pooled, 2**30 + 5, -4, Requantize(INT8, 3, -128, 127, Rounding.DOUBLE))]

    check_function(compute, random((1, 4, 4, 70), INT8))


@pytest.mark.parametrize("rounding", Rounding)
@pytest.mark.parametrize("addend", [-200, 200])
def test_a_later_sum_does_not_move_where_the_zero_point_wraps(rounding, addend, isa):
    check_function(
        lambda x: [prims.requantize(x, 2**31 - 1, 0, Requantize(UINT8, 36, 0, 255, rounding)).cast(INT32) + addend],
        np.arange(2**31 - 300, 2**31 + 300).astype(INT32),
    )


@pytest.mark.parametrize("rounding", prims.Rounding)
@pytest.mark.parametrize("seed", range(12))
def test_fit_equals_the_definition_on_every_accumulator_within_its_bounds(seed, rounding):
    generator = np.random.default_rng(seed)
    parameters = quantize_multipliers(2.0 ** generator.uniform(*[(-12, 3), (-28, -8)][seed % 2], 40))
    first = np.rint(generator.uniform(-200, 200, 40) / np.ldexp(parameters[0], parameters[1] - 31)).clip(-1e8, 1e8)
    accumulators = (first + np.arange(-5000, 5000)[:, None]).astype(INT32)
    macro = prims.Requantize(INT32, int(generator.integers(-128, 128)), -128 + seed, 127, rounding)
    fit = fit_floor_fma(macro, parameters, *accumulators[[0, -1]].astype(FLOAT64))
    x = (accumulators + fit.origin).astype(np.float32).astype(FLOAT64)
    total = np.where(accumulators < 0, fit.offset if fit.negative_offset is None else fit.negative_offset, fit.offset)
    for factor in reversed(fit.factors):
        total = x * factor + total
    expected = prims.requantize(*map(constant, (accumulators, *parameters)), macro).read()
    np.testing.assert_array_equal(np.floor(total).clip(macro.low, macro.high), expected)
