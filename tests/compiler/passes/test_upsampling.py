"""A 1x1 convolution moves before the upsampling that it reads, and keeps its results."""

import numpy as np
import pytest

from nnjit import prims
from nnjit.ir import FLOAT32, INT8, INT32, constant
from nnjit.ir.program import Quantization
from nnjit.ops.quantization import QuantizedType, requantize_accumulator
from nnjit.ops.resizing import CoordinateMapping, Interpolation, resize_bilinear, resize_nearest
from support import random
from support.native import check_function, create_model, force_tiling_and_threading

MAPPING = CoordinateMapping(align_corners=False, half_pixel_centers=True)
CHANNELS, OUTPUTS = 64, 12
UPSAMPLINGS = {
    "nearest": lambda x, size: resize_nearest(x, size, MAPPING),
    "bilinear": lambda x, size: resize_bilinear(x, size, MAPPING, Interpolation.FIXED_POINT),
    "broadcast": lambda x, size: prims.broadcast_to(prims.reduce(x, "max", (1, 2)), (x.shape[0], *size, x.shape[3])),
}


def convolve(x, size=1):
    weights = constant(random((OUTPUTS, size, size, x.shape[3]), x.dtype.name, seed=1))
    if x.dtype == FLOAT32:
        return prims.convolution(x, weights) + constant(random((OUTPUTS,)))
    sums = prims.convolution(x, weights, zero_point=-5) + constant(np.arange(OUTPUTS) * 99, INT32)
    return requantize_accumulator(sums, 1 / 1500, QuantizedType(INT8, Quantization((1,), (3,))))


def count_products(function, *arrays):
    return sum(step.macs for step in create_model(function, *arrays).compile(threads=1).explain(*arrays).steps)


@prims.fused
def interpolate(lower, upper, lower_weight, upper_weight):
    return lower * lower_weight + upper * upper_weight


@pytest.mark.parametrize(("weight_channel_count", "pixel_count"), [(1, 16), (CHANNELS, 32)])
def test_an_interpolation_commutes_only_if_all_channels_share_its_weights(weight_channel_count, pixel_count):
    def function(x):
        neighbors = (prims.gather(x, constant(np.arange(start, start + 8) // 3, INT32), 2) for start in (0, 3))
        weights = (constant(random((8, weight_channel_count), seed=seed)) for seed in (2, 3))
        return [convolve(interpolate(*neighbors, *weights))]

    x = random((1, 4, 4, CHANNELS))
    check_function(function, x, tolerance=1e-4)
    assert count_products(function, x) == pixel_count * CHANNELS * OUTPUTS


@pytest.mark.parametrize("is_concatenated", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("kind", UPSAMPLINGS)
def test_products_are_computed_for_the_source_pixels(kind, dtype, is_concatenated):
    def function(x, y):
        upsampled = UPSAMPLINGS[kind](x, y.shape[1:3])
        return (
            [convolve(prims.concatenate([y, upsampled, y ^ 1 if dtype == "int8" else -y], 3))]
            if is_concatenated
            else [convolve(upsampled)]
        )

    x, y = random((2, 3, 4, CHANNELS), dtype), random((2, 7, 8, 5), dtype, seed=2)
    tolerance = 1e-4 if dtype == "float32" else 0
    check_function(function, x, y, tolerance=tolerance)
    with force_tiling_and_threading():
        check_function(function, x[:1], y[:1], threads=3, dynamic_axes=(1, 2), tolerance=tolerance)
    # Integer interpolation rounds, so it is not linear.
    pixel_count = 56 if (kind, dtype) == ("bilinear", "int8") else 1 if kind == "broadcast" else 12
    assert count_products(function, x, y) == 2 * OUTPUTS * (pixel_count * CHANNELS + 56 * 10 * is_concatenated)


@pytest.mark.parametrize(
    ("function", "product_count"),
    [
        (lambda x: convolve(UPSAMPLINGS["nearest"](x, (8, 8)), size=2), 49 * 4),
        (lambda x: convolve(UPSAMPLINGS["nearest"](x, (2, 2))), 4),
        (lambda x: convolve(abs(UPSAMPLINGS["bilinear"](x, (8, 8)))), 64),
        (lambda x: convolve(prims.broadcast_to(prims.reduce(x, "max", 3), x.shape)), 16),
        (lambda x: convolve(prims.gather(prims.reduce(x, "max", 3), constant([0] * CHANNELS, INT32), 3)), 16),
    ],
)
def test_other_convolutions_stay(function, product_count):
    x = random((1, 4, 4, CHANNELS))
    check_function(lambda x: [function(x)], x, tolerance=1e-4)
    assert count_products(lambda x: [function(x)], x) == product_count * CHANNELS * OUTPUTS


def test_an_interpolation_that_an_epilogue_reads_needs_no_copy():
    def function(x, y):
        return [convolve(y) + UPSAMPLINGS["bilinear"](x, y.shape[1:3])]

    arrays = random((1, 3, 4, OUTPUTS)), random((1, 6, 8, 5))
    check_function(function, *arrays, tolerance=1e-5)
    assert "copy" not in [step.kernel for step in create_model(function, *arrays).compile().explain(*arrays).steps]
