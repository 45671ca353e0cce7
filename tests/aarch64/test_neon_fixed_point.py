"""Requantisation with NEON's rounding and narrowing instructions, on every accumulator of a long range."""

import numpy as np
import pytest

from nnjit import prims
from nnjit.ir import INT8, INT16, INT32, UINT8, constant
from nnjit.ops.quantization import quantize_multipliers
from nnjit.prims.rescaling import Requantize, Rounding, high_product, rescale
from support import random
from support.native import check_function

pytestmark = pytest.mark.parametrize("isa", ["neon"], indirect=True)  # the later levels add no such instruction

CHANNEL_COUNT = 20
EVERY_PAIR = np.stack(np.meshgrid(np.arange(127), np.arange(256)), -1).astype(UINT8)[None]
EXTREMES = np.array([-(2**31), 1 - 2**31, -(2**30), -3, -2, -1, 0, 1, 2, 3, 2**30, 2**31 - 1], INT32)


@pytest.mark.parametrize("max_exponent", [-2, 2])  # with factors from 0.5 up, nothing is shifted right
@pytest.mark.parametrize(
    "output",
    [
        (INT8, -128, -128, 127),
        (INT8, -128, -128, 90),
        (INT8, 5, -128, 127),
        (UINT8, 0, 0, 255),
        (UINT8, 120, 119, 230),
        (INT16, 0, -32768, 32767),
    ],
)
def test_every_accumulator_gives_the_defined_result(output, max_exponent, compilations):
    generator = np.random.default_rng(0)
    factors = 2.0 ** generator.uniform(-9, max_exponent, CHANNEL_COUNT)
    factors[:5] = 2.0**-7, 2.0**-2, 2.0**max_exponent, 1 / 10, 2.0**-28  # exact halves, and a nearly constant channel
    bias = generator.integers(-20000, -12000, CHANNEL_COUNT)
    bias[4] = 2**30
    weights = np.tile(np.array([1, 127], INT8), (CHANNEL_COUNT, 1, 1, 1))

    def convolve(x):
        sums = prims.convolution(x, constant(weights)) + constant(bias, INT32)
        scaling = map(constant, quantize_multipliers(factors))
        return [prims.requantize(sums, *scaling, Requantize(*output, Rounding.DOUBLE))]

    check_function(convolve, EVERY_PAIR)
    assert "RoundingShift" in str(compilations[0].graph)


@pytest.mark.parametrize("shift", [-31, -24, -9, -1, 0, 3])
def test_rescaling_by_literals(shift):
    x = np.concatenate([EXTREMES, np.arange(-2000, 2000, dtype=INT32), random((500,), "int32")])
    check_function(lambda x: [rescale(x, multiplier, shift) for multiplier in (2**30, 2**31 - 1, 1518500250)], x)


def test_the_high_product_wraps_where_the_instruction_saturates():
    check_function(lambda x, y: [high_product(x, y)], *np.meshgrid(EXTREMES, EXTREMES))


@pytest.mark.parametrize("shift", [0, 15, 16, 21, 24, 25])
def test_shifts_before_saturation(shift):
    x = np.concatenate([EXTREMES, random((500,), "int32") >> random((500,), "int32", 0, 31)])
    check_function(
        lambda x: [prims.clamp(x >> shift, 0, 255).cast(UINT8), prims.clamp(x >> shift, -99, 127).cast(INT8)], x
    )
