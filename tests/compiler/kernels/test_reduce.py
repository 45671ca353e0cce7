"""The kernels of reductions and cumulative sums, against NumPy, on every instruction set."""

import numpy as np
import pytest

import nnjit
from nnjit import prims
from support import Input, Output, assert_same, operator, random, run_nnjit, write_model
from support.native import check_function, create_model

pytestmark = pytest.mark.usefixtures("isa")

# Lengths around one vector and several, rows longer than a chunk, and more than one run of axes.
LAYOUTS = [
    ((5, 2), [1]),
    ((5, 21), [1]),
    ((3, 128), [1]),
    ((2, 70_001), [1]),
    ((2, 600, 3), [1]),
    ((1, 7, 7, 300), [1, 2]),
    ((3, 4, 1, 5, 6), [0, 3]),
    ((3, 4, 5), [0, 2]),
]


def write_reductions_model(kind, inputs, dtype, **quantization):
    outputs = [
        operator(kind, [x, axes], Output(dtype, **quantization)) for x, (_, axes) in zip(inputs, LAYOUTS, strict=True)
    ]
    return write_model(inputs, outputs), [x.value for x in inputs]


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        ("MEAN", "float32"),
        ("MEAN", "int8"),
        ("MEAN", "int16"),
        ("SUM", "int64"),
        ("REDUCE_PROD", "int32"),
        ("REDUCE_MAX", "uint8"),
        ("REDUCE_MIN", "float32"),
        ("REDUCE_ANY", "bool"),
    ],
)
def test_layouts(kind, dtype):
    quantization = {"scale": 0.5} if dtype in ("int8", "int16") else {}
    arrays = [random(shape) > 1.9 if dtype == "bool" else random(shape, dtype) for shape, _ in LAYOUTS]
    inputs = [Input(array | 1 if kind == "REDUCE_PROD" else array, **quantization) for array in arrays]
    model, values = write_reductions_model(kind, inputs, dtype, **quantization)
    assert_same(run_nnjit(model, values, "native"), run_nnjit(model, values, "reference"))


@pytest.mark.parametrize(("dtype", "extreme"), [("uint8", 255), ("int8", -128)])
def test_partial_sums_do_not_overflow(dtype, extreme):
    inputs = [Input(np.full(shape, extreme, dtype), scale=1.0) for shape, _ in LAYOUTS]
    for result in run_nnjit(*write_reductions_model("MEAN", inputs, dtype, scale=1.0), "native"):
        assert set(result.flat) == {extreme}


def test_nan_at_any_position_reaches_the_maximum():
    x = Input(np.where(np.eye(150, dtype=bool), np.nan, random((150, 150))))
    model = write_model([x], [operator("REDUCE_MAX", [x, [axis]], Output("float32")) for axis in (0, 1)])
    assert np.isnan(run_nnjit(model, [x.value], "native")).all()


def test_rows_with_gaps():
    x = Input(random((9, 91), "uint8"))
    inner = operator("SLICE", [x, [1, 1], [7, 90]], Output("uint8"))
    model = write_model([x], [operator("REDUCE_MAX", [inner, [axis]], Output("uint8")) for axis in (0, 1)])
    assert_same(run_nnjit(model, [x.value], "native"), [x.value[1:8, 1:].max(axis) for axis in (0, 1)])


@pytest.mark.parametrize("dtype", ["float32", "int64"])
@pytest.mark.parametrize("shape", [(3, 5, 19), (3, 7, 3), (4, 8, 64), (5, 7, 18)])
def test_cumulative_sums_are_in_order(dtype, shape):
    x = Input(random(shape, dtype))
    outputs = [operator("CUMSUM", [x, np.int32(axis)], Output(dtype), reverse=axis == 1) for axis in range(3)]
    expected = [x.value.cumsum(0), x.value[:, ::-1].cumsum(1)[:, ::-1], x.value.cumsum(2)]
    assert_same(run_nnjit(write_model([x], outputs), [x.value], "native"), expected, tolerance=0)


def test_a_scan_of_few_rows_rounds_as_the_sum_in_order():
    x = np.stack([np.full(203, 0.5), random((203,)), np.full(203, -0.0)]).astype("float32")
    x[0, [60, 90, 180]] = 2**23, -(2**23), np.inf  # exact sums, then rounded ones
    (result,) = create_model(lambda x: [prims.cumulative_sum(x, 1)], x).compile().run(x)
    assert result.tobytes() == x.cumsum(1).tobytes()


@pytest.mark.parametrize(("shape", "axis"), [((3, 400_000), 1), ((400_000, 3), 0), ((1, 2000, 600), 1)])
def test_threads_do_not_change_a_sum(shape, axis):
    x = Input(random(shape))
    model = nnjit.load(write_model([x], [operator("SUM", [x, [axis]], Output("float32"))]))
    assert_same(model.compile(threads=3).run(x.value), model.compile(threads=1).run(x.value), tolerance=0)


@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_cumulative_sums_along_many_rows_of_narrow_integers(dtype):
    check_function(lambda x: [prims.cumulative_sum(x, 1)], random((70, 37), dtype))


@pytest.mark.parametrize(("shape", "axis"), [((2, 3, 300, 21), 2), ((5, 2, 3, 7, 8), 0), ((4, 37, 1), 1)])
def test_squares_are_computed_inside_a_reduction_of_columns(shape, axis):
    x = random(shape)
    compiled = create_model(lambda x: [prims.reduce(x * x, "add", axis)], x).compile()
    np.testing.assert_allclose(compiled.run(x)[0], np.square(x).sum(axis, keepdims=True), rtol=1e-5)
    assert [step.kernel for step in compiled.explain(x).steps] == ["reduce"]
