"""Copies and arithmetic on tensors of every layout, against the reference, in guard mode."""

import itertools

import numpy as np
import pytest

from nnjit import prims
from nnjit.ir import FLOAT32, INT8, INT32, constant
from support import random
from support.native import check_function, create_model

pytestmark = pytest.mark.usefixtures("isa")


@pytest.fixture(params=[(), (0,)], ids=["static sizes", "dynamic sizes"])
def check(request, monkeypatch):
    """Takes pairs of a function of values and its arguments, and compiles them as one graph."""
    monkeypatch.setenv("NNJIT_GUARD", "1")

    def check_cases(cases):
        def apply_all(*values):
            remaining = iter(values)
            return [function(*itertools.islice(remaining, len(arrays))) for function, arrays in cases]

        check_function(apply_all, *(x for _, arrays in cases for x in arrays), dynamic_axes=request.param)

    return check_cases


def make_transpose(*order):
    return lambda x: prims.transpose(x, order)


def make_last_axis_slice(*arguments):
    return lambda x: prims.slice_axis(x, -1, *arguments)


MOVES = [
    (make_transpose(1, 0), (37, 70)),
    (make_transpose(1, 0), (6, 5)),
    (make_transpose(0, 2, 1), (2, 67, 3)),
    (make_transpose(0, 2, 1), (2, 3, 67)),
    (make_transpose(0, 2, 1), (9, 2, 2)),
    (make_transpose(1, 0, 2), (19, 7, 2)),
    (make_transpose(6, 4, 2, 0, 5, 3, 1), (2, 3, 2, 5, 2, 2, 3)),
    (make_last_axis_slice(None, None, -1), (3, 70)),
    (make_last_axis_slice(None, None, -1), (70, 3)),
    (make_last_axis_slice(1, None, 2), (2, 141)),
    (make_last_axis_slice(2, 3), (70, 3)),
    (make_last_axis_slice(0, 3), (70, 4)),
    (make_last_axis_slice(4, 5), (21, 11)),
    (make_last_axis_slice(1, 8), (5, 9)),
    (lambda x: prims.broadcast_to(x, (70, 3)), (70, 1)),
    (lambda x: prims.broadcast_to(x, (70, 3)), (3,)),
    (lambda x: prims.concatenate([x, x, x], 1), (35, 1)),
    (lambda x: prims.pad(x, [(1, 0), (0, 1)]), (35, 3)),
]


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "int64"])
def test_copies(check, dtype):
    check([(move, [random(shape, dtype)]) for move, shape in MOVES])


def compute_cheap_expression(x, y):
    return x * y


def compute_comparison(x, y):
    return prims.select(x > 0, y, 0) < x


def compute_narrowing(x, y):
    return prims.clamp((x * y * 50).cast(INT32), -100, 127).cast(INT8)


def compute_costly_expression(x, y):
    for _ in range(14):
        x = abs(x) - y
    return x


@pytest.mark.parametrize(
    "function", [compute_cheap_expression, compute_comparison, compute_narrowing, compute_costly_expression]
)
def test_broadcast_operands(check, function):
    shapes = [((70, 3), (3,)), ((70, 2), (70, 1)), ((3, 3), (3,)), ((9, 17), (9, 1)), ((2, 300), (300,)), ((3,), (3,))]
    check([(function, [random(a), random(b, seed=1)]) for a, b in shapes])


@pytest.mark.parametrize("function", [compute_cheap_expression, compute_narrowing, compute_costly_expression])
def test_strided_operands_and_results(check, function):
    def compute_in_concatenation(x, y):
        result = function(x, y)
        return prims.concatenate([result, constant(np.ones((40, 5), result.dtype))], 1)

    check(
        [
            (lambda x, y: function(prims.transpose(x, (1, 0)), y), [random((20, 33)), random((33, 20))]),
            (
                lambda x, y: function(make_last_axis_slice(0, None, 7)(x), make_last_axis_slice(None, None, -1)(y)),
                [random(70), random(10)],
            ),
            (compute_in_concatenation, [random((40, 3)), random(3)]),
            (compute_in_concatenation, [random((40, 1)), random((40, 1), seed=1)]),
        ]
    )


def test_bool_operands(check):
    check([(prims.select, [random(shape, "bool"), random((37, 3)), random(3)]) for shape in [(37, 1), (37, 3), (3,)]])


def test_many_operands_with_many_axes(check):
    shapes = [tuple(1 + (n * 37 >> axis & 1) for axis in range(8)) for n in range(22)]
    check([(lambda *operands: sum(operands[1:], operands[0]), [random(shape) for shape in [(2,) * 8, *shapes]])])


def test_kernels_do_not_depend_on_outer_sizes():
    def compute(x):
        return [x * constant([1, 2, 3], FLOAT32), prims.transpose(x, (2, 0, 1)), x + 1]

    def list_kernels(row_count, column_count):
        x = random((row_count, column_count, 3))
        report = create_model(compute, x, dynamic_axes=(0, 1)).compile().explain(x)
        return {kernel for step in report.steps for kernel in step.code[0]}

    assert list_kernels(50, 70) == list_kernels(2, 5) == list_kernels(300, 16) != set()
