"""Operators that copy a tensor in slices, with paddings and crops that end anywhere within a block."""

import itertools

import pytest

from support import Input, Output, check_model, operator, random, write_model


@pytest.mark.parametrize("blocks", [(2, 3), (4, 1), (5, 4)])
@pytest.mark.parametrize("size", [1, 7])
def test_all_paddings(backend, blocks, size):
    x, outputs = Input(random((2, size, size, 3))), []
    for before in itertools.product((0, 1, 3, 5), (0, 2, 4)):
        paddings = [[first, -(first + size) % block] for first, block in zip(before, blocks, strict=True)]
        batches = operator("SPACE_TO_BATCH_ND", [x, list(blocks), paddings], Output("float32"))
        outputs += [batches, operator("BATCH_TO_SPACE_ND", [batches, list(blocks), paddings], Output("float32"))]
    check_model(write_model([x], outputs), [x.value], backend)


def test_dilation_of_many_axes(backend):
    x = Input(random((2, 3, 2, 2, 3, 2)))
    outputs = [
        operator("DILATE", [x, dilations, 1.5], Output("float32")) for dilations in ([2] * 6, [1, 3, 1, 2, 1, 2])
    ]
    check_model(write_model([x], outputs), [x.value], backend)
