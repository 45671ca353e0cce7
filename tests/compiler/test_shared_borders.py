"""A tensor that is concatenated, and also padded, is computed once inside a buffer that has the border."""

import pytest

from nnjit import prims
from nnjit.ir import constant
from support import random
from support.native import check_function, create_model, force_tiling_and_threading

SAME = [(0, 0), (1, 1), (1, 1), (0, 0)]


def convolve(x, output_count, size=1):
    """The weights are small whole numbers, so that float sums are exact in any order."""
    weights = random((output_count, size, size, x.shape[3]), "int8", -1, 1, seed=size + output_count)
    sums = prims.convolution(x, constant(weights.astype(x.dtype)))
    return prims.clamp(sums, -3, 3).cast(x.dtype)


def create_image(shape, dtype="float32"):
    return random(shape, "int8", -3, 3).astype(dtype)


def explain_function(function, x, dynamic_axes=()):
    return create_model(function, x, dynamic_axes=dynamic_axes).compile(threads=1).explain(x)


def count_copies(function, x, dynamic_axes=()):
    return [step.kernel for step in explain_function(function, x, dynamic_axes).steps].count("copy")


def create_block(channels=slice(16, 32), position=0, widths=SAME):
    """YOLO's block: some channels of a result pass a padded convolution, and are concatenated with it."""

    def function(x):
        source = convolve(x, 32)
        branch = convolve(prims.pad(prims.slice_axes(source, *[slice(None)] * 3, channels), widths, 2), 8, 3)
        return [convolve(prims.concatenate([branch, source] if position else [source, branch], 3), 24)]

    return function


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"position": 1},
        {"channels": slice(3, 19)},
        {"channels": slice(None)},
        {"widths": [(0, 0), (0, 2), (2, 0), (0, 0)]},
    ],
)
@pytest.mark.parametrize(("batch_size", "dynamic_axes"), [(1, ()), (1, (1, 2)), (2, (0,))])
def test_padded_channels_are_not_copied(options, batch_size, dynamic_axes):
    function, x = create_block(**options), create_image((batch_size, 23, 18, 16))
    with force_tiling_and_threading():
        check_function(function, x, threads=3, dynamic_axes=dynamic_axes)
    assert count_copies(function, x, dynamic_axes) == 0


@pytest.mark.usefixtures("isa")
def test_padded_integer_channels():
    with force_tiling_and_threading():
        check_function(create_block(), create_image((1, 23, 18, 16), "int8"), threads=3)


@pytest.mark.parametrize("channels", [slice(0, 32, 2), slice(31, 15, -1)])
def test_channels_that_are_not_consecutive_are_copied(channels):
    function, x = create_block(channels), create_image((1, 23, 18, 16))
    check_function(function, x)
    assert count_copies(function, x) == 1


def test_a_second_fill_value_gets_its_own_border():
    def function(x):
        source = convolve(x, 32)
        parts = [prims.pad(prims.slice_axis(source, 3, start, start + 16), SAME, start) for start in (1, 2)]
        return [convolve(prims.concatenate([source, *(convolve(part, 8, 3) for part in parts)], 3), 8)]

    x = create_image((1, 23, 18, 16))
    check_function(function, x)
    assert count_copies(function, x) == 1


def test_a_wide_border_does_not_enlarge_the_other_channels():
    def function(x):
        source = convolve(x, 256)
        padded = prims.pad(prims.slice_axis(source, 3, 0, 1), [(0, 0), (0, 0), (999, 999), (0, 0)])
        return [padded + 1, -prims.concatenate([source, -x], 3)]

    x = create_image((1, 4, 4, 16))
    assert explain_function(function, x).arena_bytes < 256 << 10


def test_wide_rows_keep_their_tiles():
    x = create_image((1, 320, 384, 16))
    assert explain_function(create_block(), x).arena_bytes < x.nbytes // 2
