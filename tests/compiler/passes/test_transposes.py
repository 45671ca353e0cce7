"""An activation between two transposes becomes the epilogue of the convolution before them."""

import pytest

from nnjit import prims
from nnjit.ir import constant
from support import random
from support.compare import assert_same
from support.native import check_function, create_model

TO_NCHW, TO_NHWC = (0, 3, 1, 2), (0, 2, 3, 1)


def convolve(x, seed):
    return prims.convolution(x, constant(random((6, 1, 1, 6), seed=seed)))


@pytest.mark.parametrize(("shape", "dynamic_axes"), [((2, 5, 7, 6), ()), ((1, 1, 7, 6), (2,)), ((2, 6, 6, 6), (0, 1))])
def test_a_round_trip_through_nchw_has_no_steps(shape, dynamic_axes):
    def build(x):
        first = prims.transpose(convolve(x, 1), TO_NCHW)
        scaled = prims.maximum(first, 0) * constant(random((6, 1, 1), seed=2)) + first
        second = prims.transpose(convolve(prims.transpose(scaled, TO_NHWC), 3), TO_NCHW)
        return [prims.transpose(second + scaled, TO_NHWC)]

    x = random(shape)
    model = create_model(build, x, dynamic_axes=dynamic_axes)
    compiled = model.compile()
    assert_same(compiled.run(x), model.compile(backend="reference").run(x), tolerance=1e-5)
    assert [bool(step.macs) for step in compiled.explain(x).steps] == [True, True]


def test_operands_in_different_orders_keep_their_positions():
    def build(x):
        y = convolve(x, 1)
        return [prims.transpose(y, TO_NCHW) * 2 + other for other in (y, x, prims.transpose(y, TO_NHWC))]

    check_function(build, random((1, 6, 6, 6)), tolerance=1e-5)


def test_overlapping_windows_of_a_transposed_result_keep_their_elements():
    def build(x):
        return [prims.as_strided(prims.transpose(convolve(x, 1), TO_NCHW) * 2, (7, 7), (1, 1))]

    check_function(build, random((1, 5, 7, 6)), tolerance=1e-5)


def flatten_pixels(x):
    return prims.reshape(prims.transpose(x, TO_NCHW), (x.shape[0], 1, x.shape[3], -1))


@pytest.mark.parametrize("dynamic_axes", [(), (1, 2)])
def test_a_detection_head_is_transposed_once_by_its_last_step(dynamic_axes):
    def build(*images):
        heads = [flatten_pixels(convolve(x, seed)) * 2 for seed, x in enumerate(images)]
        return [prims.maximum(prims.concatenate(heads, 3), 0)]

    images = random((1, 5, 7, 6)), random((1, 3, 4, 6), seed=1)
    model = create_model(build, *images, dynamic_axes=dynamic_axes)
    compiled = model.compile()
    assert_same(compiled.run(*images), model.compile(backend="reference").run(*images), tolerance=1e-5)
    assert [bool(step.macs) for step in compiled.explain(*images).steps] == [True, True, False]


@pytest.mark.parametrize("axis", range(4))
@pytest.mark.parametrize("second_order", [TO_NCHW, TO_NHWC])
def test_concatenated_transposes_keep_their_positions(axis, second_order):
    def build(x):
        parts = prims.transpose(convolve(x, 1), TO_NCHW), prims.transpose(convolve(x, 2), second_order)
        return [prims.concatenate(parts, axis)]

    check_function(build, random((2, 6, 6, 6)), tolerance=1e-5)


def test_an_operand_that_varies_is_not_moved_before_a_reshape():
    def build(x):
        return [flatten_pixels(convolve(x, 1)) * constant(random((35,), seed=2))]

    check_function(build, random((1, 5, 7, 6)), tolerance=1e-5)
