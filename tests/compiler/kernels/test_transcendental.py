"""The approximations of transcendental functions, against NumPy's in double."""

import numpy as np
import pytest

from nnjit import prims
from nnjit.compiler.llvm.isa.transcendental import MAX_SMALL_ANGLE, approximate
from nnjit.ir import FLOAT32, FLOAT64, Expr, argument
from support.native import create_model

MAX_ULPS = {"exp": 2, "log": 2, "tanh": 6, "logistic": 6, "erf": 7, "sin": 2, "cos": 2, "pow": 2, "atan2": 3}
MAX_ULPS_IN_DOUBLE = {**MAX_ULPS, "tanh": 4, "erf": 32, "sin": 8, "cos": 8, "pow": 2048}
SPECIAL = [0, 0.5, 1, 2, 3, 2.5, 88.7, 89, 103, 104, 709.7, 745, 2**24 + 2, 2**53, np.pi, np.pi / 2, np.inf, np.nan]
HARD_TO_REDUCE = {FLOAT32: 16367173 * 2.0**72, FLOAT64: 6381956970095103 * 2.0**797}


def create_samples(dtype, seed):
    generator = np.random.default_rng(seed)
    info = np.finfo(dtype)
    any_bits = generator.integers(0, 256, 20_000 * dtype.itemsize, np.uint8).view(dtype)
    ordinary = [generator.uniform(-limit, limit, 10_000).astype(dtype) for limit in (1, 6, 110, 750)]
    edges = np.array([*SPECIAL, HARD_TO_REDUCE[dtype], info.max, info.tiny, info.smallest_subnormal], dtype)
    grid = np.meshgrid(*[np.append(edges, -edges)] * 2)[seed]
    return np.concatenate([any_bits, *ordinary, grid.ravel()])


def unfuse(node):
    return node.operands[0] * node.operands[1] + node.operands[2] if node.op == "fma" else node


@pytest.mark.parametrize(("dtype", "has_fma"), [(FLOAT32, True), (FLOAT32, False), (FLOAT64, False)])
@pytest.mark.parametrize("op", MAX_ULPS)
def test_accuracy_and_special_values(op, dtype, has_fma):
    check_accuracy(op, op, dtype, has_fma)


@pytest.mark.parametrize(
    ("form", "op"), [("piecewise_erf", "erf"), ("scaled_exp", "exp"), ("fma_logistic", "logistic")]
)
def test_variants_that_need_an_fma(form, op):
    check_accuracy(form, op, FLOAT32, has_fma=True)


def check_accuracy(form, op, dtype, has_fma):
    arguments = [argument(n, dtype) for n in range(2 if op in ("pow", "atan2") else 1)]
    values = [create_samples(dtype, n) for n in range(len(arguments))]
    approximation = approximate(form, *arguments)
    result = (approximation if has_fma else approximation.transform(unfuse)).evaluate(values)
    exact = Expr.operate(op, *arguments).evaluate(values)
    if op == "logistic":  # a denormal result may be flushed to 0
        exact = np.where((exact < np.finfo(dtype).tiny) & (result == 0), 0, exact)

    finite = np.isfinite(exact)
    np.testing.assert_array_equal(result[~finite], exact[~finite])
    np.testing.assert_array_equal(np.signbit(result[finite]), np.signbit(exact[finite]))
    spacing = np.spacing(np.minimum(np.abs(exact[finite]), np.finfo(dtype).max / 2))
    ulps = np.abs(result[finite] - exact[finite]) / spacing
    assert ulps.max() <= (MAX_ULPS if dtype == FLOAT32 else MAX_ULPS_IN_DOUBLE)[op], values[0][finite][ulps.argmax()]


@pytest.mark.parametrize("has_fma", [True, False])
@pytest.mark.parametrize("op", ["sin", "cos"])
def test_small_angles(op, has_fma):
    quarter_turns = (np.arange(1, 1300) * np.pi / 2).astype(FLOAT32)
    values = np.concatenate([create_samples(FLOAT32, 0), quarter_turns, -np.nextafter(quarter_turns, np.float32(0))])
    values = values[np.abs(values) <= MAX_SMALL_ANGLE]
    approximation = approximate(f"{'fma_' * has_fma}small_angle_{op}", argument(0, FLOAT32))
    result = (approximation if has_fma else approximation.transform(unfuse)).evaluate([values])
    exact = Expr.operate(op, argument(0, FLOAT32)).evaluate([values])
    np.testing.assert_array_equal(np.signbit(result), np.signbit(exact))
    np.testing.assert_array_max_ulp(result, exact, 2 if has_fma else 3)


@pytest.mark.filterwarnings("ignore:invalid value")  # the samples include signalling NaNs
@pytest.mark.parametrize("op", ["rsqrt", "log", "sin", "cos"])
def test_kernels_correct_the_arguments_outside_the_fast_range(op, isa):
    values = np.random.default_rng(0).permutation(create_samples(FLOAT32, 0))
    (result,) = create_model(lambda x: [getattr(prims, op)(x)], values).compile().run(values)
    exact = Expr.operate(op, argument(0, FLOAT64)).evaluate([values.astype(FLOAT64)]).astype(FLOAT32)
    np.testing.assert_array_equal(np.isnan(result), np.isnan(exact))
    np.testing.assert_array_max_ulp(result[~np.isnan(exact)], exact[~np.isnan(exact)], 3 if op in ("sin", "cos") else 2)


@pytest.mark.parametrize(("op", "low"), [("tanh", -1), ("erf", -1), ("logistic", 0)])
def test_sigmoids_saturate_exactly(op, low, isa):
    large = np.array([90, 1e4, 1e19, 3e38, np.inf], FLOAT32)
    values = np.concatenate([-large, np.linspace(-20, 20, 100_001, dtype=FLOAT32), large])
    (result,) = create_model(lambda x: [getattr(prims, op)(x)], values).compile().run(values)
    assert (result[:5] == low).all() and (result[-5:] == 1).all()
    assert low <= result.min() and result.max() <= 1
