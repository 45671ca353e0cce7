"""The NEON micro-kernels and depthwise sweeps, at the sizes and values where their variants differ."""

from unittest import mock

import numpy as np
import pytest

from nnjit import prims
from nnjit.compiler.cpu.kernels import fused
from nnjit.compiler.cpu.kernels.winograd import selection
from nnjit.ir import FLOAT32, INT8, INT16, INT32, UINT8, constant
from nnjit.ir.packed import PackedIntegers
from support import assert_same, random
from support.native import check_function, create_model

ROW_COUNTS = 1, 2, 7, 23  # a single row, a pair, and tiles with an odd last row


def create_operand(dtype, *shape):
    """Floats are whole numbers, so that sums are exact in any order."""
    return random(shape, "int8", -8, 8).astype(dtype) if dtype == "float32" else random(shape, dtype)


def create_weights(dtype, *shape):
    return constant(create_operand(dtype, *shape) if dtype == "float32" else random(shape, "int8", -127, 127))


def create_packed_weights(bits, *shape):
    packed = random((np.prod(shape) * bits // 8,), "uint8")
    packed[: shape[1] * bits // 8] = 0x88 if bits == 4 else 0xAA  # the first row has only the least value
    return constant(PackedIntegers(packed, bits, INT8, shape))


def requantize(sums):
    channel_count = sums.shape[-1]
    biased = sums + constant(random((channel_count,), "int32", -9999, 9999))
    multipliers = constant(random((channel_count,), "int32", 2**30, 2**31 - 1))
    return prims.requantize(biased, multipliers, -8, prims.Requantize(INT8, 3, -128, 127, prims.Rounding.DOUBLE))


@pytest.mark.parametrize("dtype", ["float32", "int8", "int16"])
def test_every_remainder_of_the_depth(dtype):
    depths = {"float32": (1, 2, 3, 6, 13), "int8": (3, 6, 12, 20, 24, 46), "int16": (1, 3, 12, 15, 18)}[dtype]

    def multiply(x):
        sizes = zip(depths, (16, 5, 27, 2, 40, 11), strict=False)
        return [prims.matmul(prims.slice_axis(x, 1, 0, depth), create_weights(dtype, n, depth)) for depth, n in sizes]

    check_function(multiply, create_operand(dtype, 11, max(depths)))


@pytest.mark.parametrize("row_count", ROW_COUNTS)
def test_sums_start_from_the_bias(row_count):
    weights = create_weights("int8", 70, 96)
    check_function(lambda x: [requantize(prims.matmul(x, weights, 5))], create_operand("int8", row_count, 96))


@pytest.mark.parametrize("lowest", [-127, -128])
def test_extreme_products_do_not_overflow_int16(lowest):
    weights = np.resize(np.array([lowest, 127], INT8), (16, 1, 1, 1))

    def convolve(x):
        dense, depthwise = (constant(np.tile(weights, shape)) for shape in ((1, 1, 1, 16), (1, 3, 3, 1)))
        return [prims.convolution(x, dense), prims.convolution(x, depthwise, groups=16)]

    check_function(convolve, np.full((1, 4, 5, 16), -128, INT8))


@pytest.mark.parametrize("zero_point", [0, 120, 255])
def test_weights_with_a_zero_point(zero_point):
    def convolve(x):
        results = []
        for shape, groups in (((20, 1, 1, 24), 1), ((20, 3, 2, 24), 1), ((24, 3, 3, 1), 24)):
            stored = random(shape, "uint8", 100, 127)
            stored.flat[[0, 1, 40, -1]] = 0, 255, 249, 0
            weights = constant(stored).cast(INT16) - zero_point
            results.append(prims.convolution(x, weights, groups=groups, zero_point=9))
        return results

    check_function(convolve, random((1, 5, 9, 24), UINT8))


@pytest.mark.parametrize("row_count", ROW_COUNTS)
@pytest.mark.parametrize("bits", [2, 4])
def test_narrow_weights(bits, row_count):
    weights, scales = create_packed_weights(bits, 520, 256), 2.0 ** random((520, 8), "int8", -2, 2)

    def multiply(x):
        biased = prims.matmul(x, weights) + constant(random((520,), INT32, -99, 99))
        return [biased, prims.block_matmul(x, weights, constant(scales, "float32"), 32)]

    x = create_operand("int8", row_count, 256)
    x[0] = -128
    check_function(multiply, x)


@pytest.mark.parametrize("dtype", ["int8", "int16"])
@pytest.mark.parametrize(
    ("size", "strides", "dilations"),
    [(3, (1, 1), (1, 1)), (3, (2, 2), (1, 1)), (5, (1, 1), (1, 1)), (5, (2, 2), (1, 1)), (3, (1, 2), (2, 3))],
)
def test_depthwise_windows(size, strides, dilations, dtype):
    def convolve(x):
        results = []
        for channel_count in (3, 21):
            weights = create_weights(dtype, channel_count, size, size, 1)
            part = prims.slice_axis(x, 3, 0, channel_count)
            sums = prims.convolution(part, weights, strides, dilations, channel_count)
            results.append(requantize(sums) if dtype == "int8" else sums)
        return results

    check_function(convolve, create_operand(dtype, 1, 9, 23, 21))


@pytest.mark.parametrize("channel_count", [2, 5, 14])
def test_block_scales_of_a_partial_panel(channel_count):
    weights, scales = create_packed_weights(4, channel_count, 96), 2.0 ** random((channel_count, 3), "int8", -2, 2)
    check_function(
        lambda x: [prims.block_matmul(x, weights, constant(scales, "float32"), 32)], create_operand("int8", 11, 96)
    )


@pytest.mark.parametrize(
    ("isa", "dtype"), [("neon", INT8), ("neon", FLOAT32), ("i8mm", FLOAT32)], indirect=["isa"]
)  # with dot products, int8 is faster without Winograd's method
def test_winograd_weights_that_are_transformed_in_each_run(dtype, monkeypatch):
    monkeypatch.setattr(selection, "_MIN_ONLINE_WEIGHT_COUNT", 0)
    x, weights = random((1, 16, 16, 96), dtype), constant(random((104, 3, 3, 96), dtype, seed=1))
    model = create_model(lambda x: [prims.convolution(x, weights)], x)
    with mock.patch.object(fused, "OnlineWinogradLowering", wraps=fused.OnlineWinogradLowering) as lowering:
        actual = model.compile(precision="relaxed").run(x)
    assert_same(actual, model.compile(backend="reference").run(x), tolerance=2e-2)
    lowering.assert_called()
