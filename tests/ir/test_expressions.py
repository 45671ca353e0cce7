"""Edge cases of the scalar operations, against explicit expected values."""

import numpy as np
import pytest

from nnjit import InvalidModelError, prims
from nnjit.ir import FLOAT32, INT8, INT32, Expr, argument, constant, literal

INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1


@pytest.mark.parametrize(
    ("op", "dtype", "operands", "expected"),
    [
        ("add", "int8", ([127], [1]), [-128]),
        ("div", "int32", ([7, -7, 7, INT32_MIN], [2, 2, 0, -1]), [3, -3, 0, INT32_MIN]),
        ("abs", "int8", ([-128, -3],), [-128, 3]),
        ("shift_left", "int32", ([1, 1], [33, -1]), [2, INT32_MIN]),
        ("shift_right", "int8", ([-7], [1]), [-4]),
        ("leading_zeros", "int32", ([0, 1, -1],), [32, 31, 0]),
        ("high_product", "int32", ([1, -1, INT32_MIN], [2**30, 2**30, INT32_MIN]), [1, 0, INT32_MIN]),
        ("round_away", "float32", ([0.5, -2.5, 0.49999997],), [1, -3, 0]),
        ("round_even", "float32", ([0.5, -2.5, 1.5],), [0, -2, 2]),
        ("max", "float32", ([np.nan, 1], [1, np.nan]), [np.nan, np.nan]),
    ],
)
def test_operations(op, dtype, operands, expected):
    arrays = [np.array(x, dtype) for x in operands]
    expr = Expr.operate(op, *(argument(n, x.dtype) for n, x in enumerate(arrays)))
    np.testing.assert_array_equal(expr.evaluate(arrays), np.array(expected, dtype), strict=True)


def test_floats_become_integers_by_truncation_and_saturation():
    x = constant([np.nan, np.inf, -np.inf, 2.0**31, -1.9, 300], FLOAT32)
    assert x.cast(INT32).read().tolist() == [0, INT32_MAX, INT32_MIN, INT32_MAX, -1, 300]
    assert x.cast("uint8").read().tolist() == [0, 255, 0, 255, 0, 255]


def test_single_and_double_rounding_differ_near_ties():
    x = constant([5, -6, 6], INT32)  # times a quarter
    assert prims.rescale(x, 2**30, -1, prims.Rounding.SINGLE).read().tolist() == [1, -1, 2]
    assert prims.rescale(x, 2**30, -1, prims.Rounding.DOUBLE).read().tolist() == [2, -2, 2]


def test_equal_expressions_are_one_object_but_signed_zeros_differ():
    x = argument(0, FLOAT32)
    assert x * 2 + 1 is argument(0, FLOAT32) * 2 + 1
    assert x * 0.0 is not x * -0.0
    assert np.signbit([(constant(1, FLOAT32) * zero).read() for zero in (0.0, -0.0)]).tolist() == [False, True]


@pytest.mark.parametrize(
    "build",
    [
        lambda: argument(0, INT8) + argument(1, INT32),
        lambda: argument(0, FLOAT32) >> 1,
        lambda: argument(0, INT8).bitcast(INT32),
        lambda: literal(128, INT8),
        lambda: literal(0.5, INT32),
    ],
)
def test_nothing_is_promoted_or_rounded_silently(build):
    with pytest.raises(InvalidModelError):
        build()
