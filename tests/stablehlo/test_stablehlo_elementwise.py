"""StableHLO's elementwise operators."""

import ml_dtypes
import numpy as np
import pytest
from stablehlo_models import check_stablehlo, make_model

import nnjit
from support import Input, Output, random, run_nnjit

SPECIAL_FLOATS = np.array([-np.nan, -np.inf, -3e38, -2.5, -1e-30, -0.0, 0.0, 1e-30, 1, 27, 3e38, np.inf, np.nan], "f")
UNARY = {
    "ABS": np.abs,
    "CBRT": np.cbrt,
    "COSINE": np.cos,
    "EXPONENTIAL": np.exp,
    "FLOOR": np.floor,
    "LOG": np.log,
    "LOGISTIC": lambda x: 1 / (1 + np.exp(-x)),
    "NEGATE": np.negative,
    "RSQRT": lambda x: 1 / np.sqrt(x),
    "TANH": np.tanh,
}
BINARY = {
    "ADD": (np.add, "float16 float32 float64 int8 int32 uint64 bool"),
    "AND": (np.bitwise_and, "int8 int32 uint16 bool"),
    "DIVIDE": (lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b, "float32 int32 int64 uint8"),
    "MAXIMUM": (np.maximum, "float16 float32 int16 int32 uint32 bool"),
    "MINIMUM": (np.minimum, "float32 int32 int64 bool"),
    "MULTIPLY": (np.multiply, "float16 float32 int8 int32 uint32 bool"),
    "OR": (np.bitwise_or, "int64 uint8 bool"),
    "REMAINDER": (np.fmod, "float16 float32 int8 int32 uint64"),
    "SUBTRACT": (np.subtract, "float32 float64 int16 uint32"),
}
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def make_all_pairs(values):
    return [np.ascontiguousarray(x) for x in np.meshgrid(values, values)]


@pytest.mark.parametrize("type", ["float16", "float32", "float64"])
@pytest.mark.parametrize("name", UNARY)
def test_unary(backend, name, type):
    x = np.concatenate([random((40,), type, -9, 9), np.array([0, np.inf, -np.inf, np.nan], type)])
    expected = UNARY[name](x.astype("d")).astype(type)
    check_stablehlo(name, [x], [expected], backend, tolerance=1e-12 if type == "float64" else None)


def test_cube_root_is_accurate_over_the_whole_range(backend):
    x = np.concatenate([SPECIAL_FLOATS, np.geomspace(1e-37, 1e38, 200, dtype="f")])
    (result,) = check_stablehlo("CBRT", [x], [np.cbrt(x)], backend)
    np.testing.assert_allclose(result, np.cbrt(x.astype("d")), rtol=2e-7)


@pytest.mark.parametrize("type", ["int8", "int64", "uint16"])
@pytest.mark.parametrize("name", ["ABS", "NEGATE"])
def test_unary_on_integers(backend, name, type):
    x = random((40,), type)
    check_stablehlo(name, [x], [UNARY[name](x)], backend)


@pytest.mark.parametrize(("name", "type"), [(name, type) for name in BINARY for type in BINARY[name][1].split()])
def test_binary(backend, name, type):
    a, b = random((3, 13), type), random((3, 13), type, seed=1)
    if name in ("DIVIDE", "REMAINDER"):
        b[b == 0] = 1
    has_kernel = name in ("ADD", "AND", "MAXIMUM", "MINIMUM", "MULTIPLY") and type in ("float32", "int32")
    check_stablehlo(name, [a, b], [BINARY[name][0](a, b)], backend, should_check_litert=has_kernel)


@pytest.mark.parametrize("name", ["MAXIMUM", "MINIMUM", "REMAINDER"])
def test_binary_on_special_floats(backend, name):
    a, b = make_all_pairs(SPECIAL_FLOATS)
    expected = BINARY[name][0](a, b)
    (result,) = check_stablehlo(name, [a, b], [expected], backend, tolerance=0)
    if name == "REMAINDER":
        np.testing.assert_array_equal(np.signbit(result[expected == 0]), np.signbit(a[expected == 0]))


def test_integer_division_by_zero_does_not_fail(backend):
    a, b = np.array([7, -(2**31)], "i"), np.array([0, -1], "i")
    check_stablehlo("DIVIDE", [a, b], [np.array([0, -(2**31)], "i")], backend)
    check_stablehlo("REMAINDER", [a, b], [np.array([7, 0], "i")], backend)


def test_bfloat16_results_are_rounded(backend):
    a, b = (random((20,), seed=seed).astype(ml_dtypes.bfloat16) for seed in range(2))
    (result,) = run_nnjit(*make_model("ADD", [a, b], [a]), backend)
    np.testing.assert_array_equal(result.astype("f"), (a + b).astype("f"))


@pytest.mark.parametrize("type", ["int8", "uint8", "int32"])
def test_integer_power(backend, type):
    base, exponent = make_all_pairs(np.array([-128, -3, -2, -1, 0, 1, 2, 3, 7, 127]).astype(type))
    modulus = 2 ** (8 * base.itemsize)
    expected = [
        pow(a, b, modulus) if b >= 0 else int(a**b) if a else 0
        for a, b in zip(base.ravel().tolist(), exponent.ravel().tolist(), strict=True)
    ]
    check_stablehlo("POWER", [base, exponent], [np.reshape(expected, base.shape).astype(type)], backend)


def test_float_power(backend):
    base, exponent = make_all_pairs(np.array([-2, -0.5, 0, 1, 2.5, 3], "f"))
    check_stablehlo("POWER", [base, exponent], [base**exponent], backend)


@pytest.mark.parametrize("type", ["int8", "int32", "uint64"])
def test_shift_left(backend, type):
    x, count = random((70,), type), np.arange(-2, 68).astype(type)
    expected = np.where((count >= 0) & (count < 8 * x.itemsize), x << count, 0).astype(type)
    check_stablehlo("SHIFT_LEFT", [x, count], [expected], backend)


@pytest.mark.parametrize(
    ("direction", "relation"),
    {
        "EQ": np.equal,
        "NE": np.not_equal,
        "GE": np.greater_equal,
        "GT": np.greater,
        "LE": np.less_equal,
        "LT": np.less,
    }.items(),
)
def test_compare(backend, direction, relation):
    floats, ranks = make_all_pairs(SPECIAL_FLOATS), make_all_pairs(np.arange(SPECIAL_FLOATS.size))
    unsigned, flags = make_all_pairs(np.array([0, 1, 2**32 - 1], "uint32")), make_all_pairs([False, True])
    for compare_type, inputs, expected in [
        ("FLOAT", floats, relation(*floats)),
        ("FLOAT_TOTAL_ORDER", floats, relation(*ranks)),
        ("UNSIGNED", unsigned, relation(*unsigned)),
        ("NOTYPE", flags, relation(*flags)),
    ]:
        check_stablehlo(
            "COMPARE", inputs, [expected], backend, comparison_direction=direction, compare_type=compare_type
        )


@pytest.mark.parametrize("shape", [(), (4, 5)])
def test_select_and_clamp_broadcast_scalars(backend, shape):
    x, y, condition = random((4, 5)), random((4, 5), seed=1), random(shape, "bool")
    check_stablehlo("SELECT", [condition, x, y], [np.where(condition, x, y)], backend)
    low, high = random(shape, "float32", -1, 0.5), random(shape, "float32", -0.5, 1)
    check_stablehlo("CLAMP", [low, x, high], [np.minimum(np.maximum(x, low), high)], backend)


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("float32", "int32"),
        ("float32", "float16"),
        ("int64", "float64"),
        ("int32", "int8"),
        ("bool", "float32"),
        ("float32", "bool"),
    ],
)
def test_convert(backend, source, target):
    x = random((30,), source, -300, 300)
    x[0] = 0
    check_stablehlo("CONVERT", [x], [x.astype(target)], backend)


def test_quantized_operands_are_dequantized_and_ties_round_to_even(backend):
    a, b = random((99,), "int8"), random((99,), "int8", seed=1)
    inputs = [Input(a, scale=0.5, zero_point=3), Input(b, scale=0.25, zero_point=-1)]
    (result,) = run_nnjit(*make_model("ADD", inputs, [Output("int8", scale=0.5, zero_point=7)]), backend)
    np.testing.assert_array_equal(result, np.rint(((a - 3.0) * 0.5 + (b + 1.0) * 0.25) / 0.5 + 7).clip(-128, 127))


def test_a_transcendental_function_of_plain_integers_is_invalid():
    x = random((3,), "int8")
    with pytest.raises(nnjit.InvalidModelError, match=r"STABLEHLO_TANH.*int8"):
        run_nnjit(*make_model("TANH", [x], [x]), "reference")
