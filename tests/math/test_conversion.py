"""Changes of type and complex numbers in .tflite models."""

import numpy as np
import pytest

import nnjit
from support import (
    Constant,
    Input,
    Output,
    check_model,
    check_operator,
    operator,
    random,
    run_nnjit,
    write_model,
    write_operator_model,
)

CAST_TYPES = [
    "float16",
    "float32",
    "float64",
    "int8",
    "uint8",
    "int16",
    "uint16",
    "int32",
    "uint32",
    "int64",
    "bool",
    "complex64",
]
CHANNELS = {"scale": [0.01, 0.02, 0.3], "axis": 1}


@pytest.mark.parametrize(("dtype", "zero_point"), [("int8", -3), ("uint8", 131), ("int16", 0)])
def test_quantize_and_dequantize(dtype, zero_point, backend):
    halves = np.arange(-300, 300, dtype="float32") / 8
    for values, scale in ((halves, 0.25), (random((999,)), 0.0123), (random((999,)), 5e-5)):
        check_operator("QUANTIZE", [Input(values)], Output(dtype, scale=scale, zero_point=zero_point), backend)
    x = Input(random((999,), dtype), scale=0.0123, zero_point=zero_point)
    check_operator("DEQUANTIZE", [x], Output("float32"), backend, tolerance=0)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_per_channel(dtype, backend):
    shape, details = (2, 3, 11), {**CHANNELS, "zero_point": [1, 20, 3]}
    check_operator("QUANTIZE", [Input(random(shape))], Output(dtype, shape, **details), backend)
    check_operator("DEQUANTIZE", [Input(random(shape, dtype), **details)], Output("float32"), backend, tolerance=0)


def test_quantize_saturates(backend):
    x = Input(np.float32([np.inf, -np.inf, 1e30, -1e30, np.nan]))
    (result,) = run_nnjit(*write_operator_model("QUANTIZE", [x], Output("int8", scale=0.1, zero_point=5)), backend)
    assert result.tolist() == [127, -128, 127, -128, 5]


@pytest.mark.parametrize("dtype", ["int4", "uint4"])
def test_four_bits(dtype, backend):
    x = Input(random((3, 7)))
    y = operator("DEQUANTIZE", [operator("QUANTIZE", [x], Output(dtype, scale=0.2, zero_point=2))], Output("float32"))
    check_model(write_model([x], [y]), [x.value], backend)


@pytest.mark.parametrize(
    "weights",
    [
        Constant(random((2, 3, 5), "int8", -8, 7), "int4", **CHANNELS),
        Constant(random((2, 3, 5), "int8", -2, 1), "int2", scale=0.5),
        Constant(random((9,), "float16")),
    ],
)
def test_dequantize_constants(weights, backend):
    check_operator("DEQUANTIZE", [weights], Output("float32"), backend, tolerance=0)


@pytest.mark.parametrize(
    ("source", "targets"),
    [
        ("int8", "int8 uint8 int16"),
        ("uint8", "int8 uint8 int16"),
        ("int16", "int8 int16 int32"),
        ("int32", "int8 int16"),
    ],
)
@pytest.mark.parametrize("scale", [0.02, 0.0071, 0.31])
def test_requantize(source, targets, scale, backend):
    zero_points = {"int8": -5, "uint8": 123}
    x = Input(random((999,), source), scale=0.02, zero_point=zero_points.get(source, 0))
    for target in targets.split():
        check_operator("QUANTIZE", [x], Output(target, scale=scale, zero_point=zero_points.get(target, 0)), backend)


@pytest.mark.parametrize(("low", "high", "bits"), [(-1.0, 1.0, 8), (0.1, 1.7, 4), (-1.9, -0.2, 16), (-0.3, 1.1, 2)])
def test_fake_quant(low, high, bits, backend):
    options = {"min": low, "max": high, "num_bits": bits}
    check_operator("FAKE_QUANT", [Input(random((999,)))], Output("float32"), backend, tolerance=0, **options)


@pytest.mark.parametrize("source", CAST_TYPES)
def test_cast(source, backend):
    values = random((21,), source, -300, 300) if np.dtype(source).kind in "fc" else random((21,), source)
    values[0] = 0
    if values.dtype.kind == "f":
        values[1:4] = np.nan, np.inf, -np.inf
    x = Input(values)
    check_model(write_model([x], [operator("CAST", [x], Output(target)) for target in CAST_TYPES]), [values], backend)


@pytest.mark.parametrize("kind", ["REAL", "IMAG", "COMPLEX_ABS"])
@pytest.mark.parametrize(("dtype", "real"), [("complex64", "float32"), ("complex128", "float64")])
def test_parts_of_complex_numbers(kind, dtype, real, backend):
    values = np.append(random((30,), dtype), np.array([0, 1e30 + 1e30j, complex(np.inf, np.nan)], dtype))
    check_operator(kind, [Input(values.reshape(3, 11))], Output(real), backend)


@pytest.mark.parametrize(
    ("shape", "lengths"),
    [
        ((4, 4), [4, 4]),
        ((2, 64), [2, 64]),
        ((3, 1, 400), [1, 512]),
        ((2, 5, 9), [8, 4]),
        ((70, 3), [128, 2]),
        ((1, 4096), [1, 4096]),
    ],
)
def test_rfft2d(shape, lengths, backend):
    check_operator("RFFT2D", [Input(random(shape)), lengths], Output("complex64"), backend, tolerance=1e-4)


@pytest.mark.parametrize("lengths", [[4, 6], [0, 4], [-4, 4], [4], [2**30, 2**30]])
def test_rfft2d_rejects_lengths(lengths, backend):
    with pytest.raises(nnjit.Error, match="RFFT2D"):
        run_nnjit(*write_operator_model("RFFT2D", [Input(random((4, 4))), lengths], Output("complex64")), backend)
