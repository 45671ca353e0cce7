"""Arithmetic that has a fast path for some values or on some processors, against the reference."""

import numpy as np
import pytest

import nnjit
from nnjit import prims
from nnjit.ir import INT8, INT32, UINT8
from support import (
    Constant,
    Input,
    Output,
    check_model,
    operator,
    random,
    write_model,
    write_operator_model,
)
from support.native import check_function

pytestmark = pytest.mark.usefixtures("isa")

EVERY_PAIR = np.meshgrid(*[np.arange(-128, 128, dtype=np.int8)] * 2)


def format_optimized_graph(model, inputs):
    return str(nnjit.load(model).compile(threads=1).explain(*inputs).graphs[0])


@pytest.mark.parametrize("dtype", ["float32", "int16"])
@pytest.mark.parametrize("count", [3, 6, 300])
def test_small_tables_of_wide_entries(dtype, count):
    tables = [random((length,), dtype) for length in (1, 17, 33, 96, 200, 256, 257)]
    check_function(
        lambda index: [prims.lookup(table, index) for table in tables], np.linspace(-9, 290, count).astype(INT32)
    )


def test_an_angle_is_independent_of_large_angles_in_its_vector():
    near = random((200,), low=-2000, high=2000)
    mixed = np.where(np.arange(200) % 7, near, np.resize([1e9, np.inf, -2049, np.nan, 3e38], 200).astype(near.dtype))
    near_results, mixed_results = (
        check_function(lambda x: [prims.sin(x), prims.cos(x)], x, tolerance=2e-7) for x in (near, mixed)
    )
    np.testing.assert_array_equal(np.array(near_results)[:, near == mixed], np.array(mixed_results)[:, near == mixed])


@pytest.mark.parametrize("scale", [0.0625, 0.125, 0.115625, 0.031])
def test_a_sum_of_equal_scales_is_a_linear_form(scale):
    inputs = [Input(x, scale=0.0625, zero_point=-3) for x in EVERY_PAIR]
    model, arrays = write_operator_model("ADD", inputs, Output("int8", scale=scale, zero_point=5))
    check_model(model, arrays, "native")
    assert "high_product" not in format_optimized_graph(model, arrays)


@pytest.mark.parametrize("colours", [[90, 90, 90], [90, 91, 90]])
def test_per_channel_constants_need_no_fixed_point_multiplication(colours):
    x = Input(np.arange(768).astype(UINT8).reshape(256, 3), scale=1.0)
    centred = operator("SUB", [x, Constant(colours, "uint8", scale=1.3)], Output("uint8", scale=1.1, zero_point=120))
    y = operator("MUL", [centred, Constant([77] * 3, "uint8", scale=1e-4)], Output("uint8", scale=0.01, zero_point=99))
    model = write_model([x], [y])
    check_model(model, [x.value], "native")
    assert "high_product" not in format_optimized_graph(model, [x.value])


@pytest.mark.parametrize("dtype", ["float32", "uint8", "int8"])
@pytest.mark.parametrize("channels", [1, 3, 21])
def test_resizing_by_whole_rows(dtype, channels, monkeypatch):
    monkeypatch.setenv("NNJIT_GUARD", "1")
    scale = None if dtype == "float32" else 0.1
    x = Input(random((2, 5, 90, channels), dtype), scale=scale)
    outputs = [
        operator(kind, [x, size], Output(dtype, scale=scale))
        for kind in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
        for size in ([9, 90], [3, 101])
    ]
    check_model(write_model([x], outputs), [x.value], "native")


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("shape", [(1, 6, 130, 131), (3, 10, 70, 67), (3, 4, 300, 150), (9, 130, 131)])
def test_reductions_of_row_tiles(shape, threads):
    def normalize(x):
        shifted = abs(x) - prims.reduce(abs(x), "max", -1)
        return [shifted * prims.reduce(shifted, "add", -1), prims.reduce(x, "min", -1)]

    check_function(normalize, random(shape, "int32"), threads=threads)


@pytest.mark.parametrize("count", [5, 400])
def test_floats_become_narrow_integers(count):
    edges = [np.nan, np.inf, -np.inf, 3e9, -3e9, 127.9, -128.9, 255.5, -0.9, 2.0**31]
    x = np.concatenate([edges, random((390,), low=-300, high=300)]).astype(np.float32)[:count]

    def narrow(x):
        clamped = [prims.clamp(x.cast(INT32), low, high) for low, high in [(-125, 130), (3, 9), (-(2**30), 2**30 + 1)]]
        return [x.cast(UINT8), x.cast(INT8).bitcast(UINT8) ^ 128, (clamped[0] - 3).cast(INT8), *clamped]

    check_function(narrow, x)


@pytest.mark.parametrize("rows", [1, 2, 13])
@pytest.mark.parametrize(("channels", "depth"), [(3, 64), (37, 21), (130, 50)])
@pytest.mark.parametrize("greatest", [127, 128])
def test_few_rows_times_weights_that_may_fit_a_byte(rows, channels, depth, greatest):
    weights = np.resize(np.arange(-128, greatest + 1, dtype=np.int16)[::-1], (channels, depth))
    weights[-1, -1] = -128
    x = Input(random((rows, depth), "int16"), scale=2**-12)
    model, arrays = write_operator_model(
        "FULLY_CONNECTED", [x, Constant(weights, scale=2**-9)], Output("int16", scale=2**-9)
    )
    check_model(model, arrays, "native")


@pytest.mark.parametrize("scale", [0.003, 0.02, 0.031, 0.0625, 0.11, 0.4])
@pytest.mark.parametrize(("source", "target"), [("int8", "int8"), ("uint8", "int8"), ("int8", "uint8")])
def test_every_byte_is_requantised_exactly(source, target, scale):
    x = Input(np.arange(512).astype(source), scale=0.05, zero_point=9)
    check_model(*write_operator_model("QUANTIZE", [x], Output(target, scale=scale, zero_point=21)), "native")


def test_every_entry_of_a_byte_table():
    table = random((256,), "uint8")
    check_function(lambda index: [prims.lookup(table, index)], np.arange(777).astype(UINT8))
