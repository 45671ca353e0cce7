"""Slices, with constant starts and with starts that come from data."""

import numpy as np
import pytest

import nnjit
from support import Constant, Input, Output, check_operator, random, run_nnjit, write_operator_model

X = random((4, 5, 6))


@pytest.mark.parametrize("start", [Constant, Input])
@pytest.mark.parametrize(
    ("begin", "size"),
    [([1, 2, 3], [2, 3, 1]), ([1, 0, 0], [3, 5, 6]), ([0, 1, 2], [-1, 2, -1])],
)
@pytest.mark.parametrize("index_type", ["int32", "int64"])
def test_slice(start, begin, size, index_type, backend):
    inputs = [Input(X), start(begin, index_type), Constant(size, index_type)]
    check_operator("SLICE", inputs, Output("float32"), backend, tolerance=0)


@pytest.mark.parametrize("start", [Constant, Input])
@pytest.mark.parametrize(
    ("begin", "end", "strides", "options"),
    [
        ([0, 1, -5], [4, -1, 99], [2, 1, 3], {}),
        ([-1, 99, 3], [-99, 0, 4], [-1, -2, 1], {}),
        ([1, 2, 3], [2, 3, 4], [1, -1, 2], {"begin_mask": 3, "end_mask": 6}),
        ([1], [3], [1], {}),
        ([-1, 0, 2], [0, 0, 3], [1, 1, 1], {"shrink_axis_mask": 5, "end_mask": 2}),
        ([1, 2, 3], [2, 3, 4], [1, 1, 1], {"shrink_axis_mask": 7}),
        ([2], [3], [1], {"shrink_axis_mask": 1, "begin_mask": 1}),
        ([0, 2], [0, 5], [1, 2], {"ellipsis_mask": 1}),
        ([1, 0, 0, 2], [3, 0, 0, 3], [1, 1, 1, 1], {"ellipsis_mask": 2, "new_axis_mask": 4, "shrink_axis_mask": 8}),
        ([0, 1, 0], [0, 3, 0], [1, 1, 1], {"new_axis_mask": 5}),
    ],
)
def test_strided_slice(start, begin, end, strides, options, backend):
    inputs = [Input(X), start(begin), start(end), strides]
    check_operator("STRIDED_SLICE", inputs, Output("float32"), backend, tolerance=0, **options)


@pytest.mark.parametrize("start", [Constant, Input])
def test_strided_slice_with_relative_ends(start, backend):
    inputs = [Input(X), start([1, 0, -2]), [2, 4, -3], [1, 2, -1]]
    check_operator("STRIDED_SLICE", inputs, Output("float32"), backend, tolerance=0, offset=True)


@pytest.mark.parametrize("start", [Constant, Input])
def test_empty_slices(start, backend):
    for kind, parameters in [("SLICE", [start([4, 0, 0]), [0, 5, 6]]), ("STRIDED_SLICE", [start([1]), [1], [-1]])]:
        model, values = write_operator_model(kind, [Input(X), *parameters], Output("float32"))
        assert run_nnjit(model, values, backend)[0].shape == (0, 5, 6)


@pytest.mark.parametrize("dtype", ["int8", "int16", "int64", "bool"])
def test_slice_types(dtype, backend):
    x = random((5, 7), dtype)
    check_operator("SLICE", [Input(x), [1, 2], [3, 4]], Output(dtype), backend)
    check_operator("STRIDED_SLICE", [Input(x), [4, 1], [0, 7], [-2, 2]], Output(dtype), backend)


@pytest.mark.parametrize("dtype", ["float32", "int8", "bool"])
@pytest.mark.parametrize(
    ("size", "begin"),
    [((2, 3, 2), [1, 1, 3]), ((1, 5, 6), [2, 9, -9]), ((4, 1, 6), [7, 99, 0]), ((4, 5, 6), [1, 1, 1])],
)
def test_dynamic_update_slice(dtype, size, begin, backend):
    inputs = [Input(random(X.shape, dtype)), Input(random(size, dtype, seed=1)), Input(begin)]
    check_operator("DYNAMIC_UPDATE_SLICE", inputs, Output(dtype), backend, tolerance=0)


def test_dynamic_begin_is_checked_on_each_run(backend):
    model, _ = write_operator_model("SLICE", [Input(X), Input([0, 0, 0]), [2, 5, 3]], Output("float32"))
    compiled = nnjit.load(model).compile(backend=backend)
    for invalid_begin in ([3, 0, 0], [0, 0, -1], [2**31 - 1, 0, 0]):
        with pytest.raises(nnjit.InputError, match=r"SLICE .*out of bounds"):
            compiled.run(X, np.array(invalid_begin, np.int32))
    np.testing.assert_array_equal(compiled.run(X, np.array([2, 0, 1], np.int32))[0], X[2:, :, 1:4])


def test_dynamic_shrink_index_is_checked_on_each_run(backend):
    inputs = [Input(X), Input([0]), [1], [1]]
    model, _ = write_operator_model("STRIDED_SLICE", inputs, Output("float32"), shrink_axis_mask=1)
    compiled = nnjit.load(model).compile(backend=backend)
    for index in range(-4, 4):
        np.testing.assert_array_equal(compiled.run(X, np.array([index], np.int32))[0], X[index])
    for index in (-5, 4):
        with pytest.raises(nnjit.InputError, match=f"index {index} is out of range"):
            compiled.run(X, np.array([index], np.int32))


@pytest.mark.parametrize(
    ("kind", "parameters", "options", "message"),
    [
        ("SLICE", [[0, 0, 5], [1, 1, 2]], {}, "out of bounds"),
        ("SLICE", [[-1, 0, 0], [1, 1, 1]], {}, "out of bounds"),
        ("SLICE", [[0, 0], [1, 1, 1]], {}, r"begin must have shape \[3\]"),
        ("STRIDED_SLICE", [[0], [1], [0]], {}, "must not be 0"),
        ("STRIDED_SLICE", [[0] * 4, [1] * 4, [1] * 4], {}, "cannot slice 4 axes"),
        ("STRIDED_SLICE", [[4], [5], [1]], {"shrink_axis_mask": 1}, "index 4 is out of range"),
        ("STRIDED_SLICE", [[0, 0], [1, 1], [1, 1]], {"ellipsis_mask": 3}, "more than one ellipsis"),
        ("DYNAMIC_UPDATE_SLICE", [random((5, 1, 1)), [0, 0, 0]], {}, "out of bounds"),
    ],
)
def test_invalid_slices_are_rejected(kind, parameters, options, message, backend):
    model, values = write_operator_model(kind, [Input(X), *parameters], Output("float32"), **options)
    with pytest.raises(nnjit.InvalidModelError, match=message):
        run_nnjit(model, values, backend)


def test_masked_shrink_with_a_negative_stride_takes_the_last_element(backend):
    """LiteRT leaves the output uninitialised here."""
    inputs = [Input(X), [2], [1], [-1]]
    model = write_operator_model("STRIDED_SLICE", inputs, Output("float32"), shrink_axis_mask=1, begin_mask=1)
    np.testing.assert_array_equal(run_nnjit(*model, backend)[0], X[-1])
