"""With relaxed precision, a layer's error is no greater than with float16 operands."""

import math

import numpy as np
import pytest

from nnjit import prims
from nnjit.compiler.cpu.kernels.int16_rows import QuantizeRowsKernel
from nnjit.compiler.llvm.isa import select_isa
from nnjit.dispatch.host import select_host_target
from nnjit.ir import constant
from nnjit.prims.windows import Window
from support import random
from support.compare import assert_same
from support.native import create_model, force_tiling_and_threading

pytestmark = pytest.mark.usefixtures("isa")

ROW_COUNT, OUTPUT_COUNT = 37, 200


def make_operands(distribution, depth, row_count=ROW_COUNT, output_count=OUTPUT_COUNT):
    generator = np.random.default_rng(0)
    x, weights = generator.normal(size=(row_count, depth)), generator.normal(size=(output_count, depth))
    match distribution:
        case "positive":
            x, weights = abs(x) + 3, abs(weights)
        case "smooth":
            x, weights = x / 10 + x[0], weights / 10 + weights[::9].repeat(9, 0)
        case "partly smooth":
            x, weights = x / 10 + x[0], weights + 0.8 * weights[::9].repeat(9, 0)
        case "heavy tails":
            x, weights = x**3, weights**3
        case "row scales":
            x, weights = (
                x * np.geomspace(1e-2, 1e3, row_count)[:, None],
                weights * np.geomspace(1e-2, 1e3, output_count)[:, None],
            )
        case "one large element":
            x[np.arange(row_count), generator.integers(depth, size=row_count)] *= 100
        case "outlier channels":
            x[:, ::50], weights[:, ::50] = x[:, ::50] * 1e3, weights[:, ::50] * 1e-3
    return x.astype("float32"), weights.astype("float32")


def compile_product(x, weights, precision="relaxed"):
    return create_model(lambda x: [prims.matmul(x, constant(weights))], x).compile(precision=precision)


def get_product_types(compiled, *inputs):
    return {step.dtype for step in compiled.explain(*inputs).steps if step.macs}


def assert_error_within_float16(result, x, weights):
    exact = x.astype(float) @ weights.T.astype(float)
    with_halves = x.astype("float16").astype(float) @ weights.T.astype("float16").astype(float)
    for axis in (0, 1):  # of each row, and of each channel, on average
        errors = [np.linalg.norm(y - exact, axis=axis) for y in (result, with_halves)]
        assert np.mean(errors[0] / errors[1]) <= 1


@pytest.mark.parametrize("depth", [70, 512, 1300])
@pytest.mark.parametrize(
    "distribution", ["normal", "positive", "heavy tails", "row scales", "outlier channels", "one large element"]
)
def test_error_is_within_that_of_float16_operands(distribution, depth):
    x, weights = make_operands(distribution, depth)
    compiled = compile_product(x, weights)
    assert_error_within_float16(compiled.run(x)[0], x, weights)
    if select_isa(select_host_target()).has_pair_products:
        assert get_product_types(compiled, x) == {"int16"}


@pytest.mark.parametrize(("size", "strides"), [((1, 3), (1, 2)), ((1, 5), (2, 1)), ((4, 4), (4, 4)), ((2, 3), (3, 3))])
def test_windows_are_quantised_as_rows(size, strides):
    x, weights = random((2, 9, 13, 50)), random((OUTPUT_COUNT, *size, 50), seed=1)
    model = create_model(lambda x: [prims.convolution(x, constant(weights), strides)], x, dynamic_axes=[0, 2])
    compiled = model.compile(precision="relaxed")
    for image in (x, random((1, 9, 22, 50), seed=2)):
        windows = Window(size, strides).extract_patches(image).reshape(-1, weights[0].size)
        result = compiled.run(image)[0].reshape(-1, OUTPUT_COUNT)
        assert_error_within_float16(result, windows, weights.reshape(OUTPUT_COUNT, -1))
    if select_isa(select_host_target()).has_pair_products:
        assert get_product_types(compiled, x) == {"int16"}


@pytest.mark.parametrize("depth", [256, 300])
@pytest.mark.parametrize(
    "distribution", ["normal", "positive", "heavy tails", "outlier channels", "smooth", "partly smooth"]
)
def test_int16_winograd_error_is_within_that_of_float16_operands(distribution, depth):
    x, weights = make_operands(distribution, depth, 9 * 9, OUTPUT_COUNT * 9)
    x, weights = x.reshape(1, 9, 9, depth), weights.reshape(OUTPUT_COUNT, 3, 3, depth)
    model = create_model(lambda x: [prims.convolution(x, constant(weights))], x)
    compiled = model.compile(precision="relaxed", threads=1)
    (result,), windows = compiled.run(x), Window((3, 3)).extract_patches(x).reshape(7 * 7, -1)
    assert_error_within_float16(result.reshape(7 * 7, -1), windows, weights.reshape(OUTPUT_COUNT, -1))
    if select_isa(select_host_target()).name == "avx2" and distribution not in ("positive", "smooth"):
        assert any(isinstance(kernel, QuantizeRowsKernel) for kernel in compiled.explain(x).steps[-1].code[0])
    with force_tiling_and_threading():
        assert_same(model.compile(precision="relaxed", threads=2).run(x), [result], tolerance=0)
    x[0, 0, 0, 5] = np.inf
    np.testing.assert_array_equal(compiled.run(x)[0][0, 0, 0], weights[:, 0, 0, 5] * np.inf)


def test_erf_is_far_more_accurate_than_float16():
    x = np.array([*np.linspace(-6, 6, 4001), 1e-30, 3e38, np.inf, -np.inf, np.nan], "float32")
    (result,) = create_model(lambda x: [prims.erf(x)], x).compile(precision="relaxed").run(x)
    np.testing.assert_allclose(result, list(map(math.erf, x)), rtol=4e-6)


def test_pruned_weights_stay_in_float32_where_a_kernel_skips_their_zeros():
    if select_isa(select_host_target()).name == "i8mm":
        pytest.skip("AArch64 has no kernel for pruned weights")
    x, weights = make_operands("normal", 256)
    weights[abs(weights) < 1] = 0
    assert get_product_types(compile_product(x, weights), x) == {"float32"}


def test_the_default_is_full_precision():
    x, weights = make_operands("normal", 128)
    assert get_product_types(compile_product(x, weights, None), x) == {"float32"}


def test_rows_that_are_parallel_to_the_weights_do_not_overflow():
    _, weights = make_operands("normal", 512)
    weights[:2] = [[1], [-1]]
    x = np.concatenate([weights[:30], np.eye(7, 512, dtype="float32")])
    np.testing.assert_allclose(compile_product(x, weights).run(x)[0], x @ weights.T, rtol=1e-3, atol=0.05)


def test_non_finite_inputs_propagate_to_their_rows_only():
    x, weights = make_operands("positive", 128)
    weights = (weights + 0.1) * np.resize([1, -1], (OUTPUT_COUNT, 1)).astype("float32")
    x[1, 5], x[2, 9], x[3, 100], x[4] = np.inf, -np.inf, np.nan, 0
    assert_same(compile_product(x, weights).run(x), [x @ weights.T], tolerance=1e-3)


def test_non_finite_weights_stay_in_float32():
    x, weights = make_operands("normal", 128)
    weights[3, 3] = np.inf
    assert_same(compile_product(x, weights).run(x), [x @ weights.T], tolerance=1e-3)


def attend_in_numpy(queries, keys, values, mask, operand_type):
    queries, keys, values = (x.astype(operand_type).astype("float64") for x in (queries, keys, values))
    scores = queries @ keys.mT / 8 + mask
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True)).astype(operand_type) @ values


def compile_attention(*arrays, **options):
    def attend(queries, keys, values, mask):
        weights = prims.softmax(prims.matmul(queries, keys) / 8 + mask)
        return [prims.matmul(weights, prims.move_axis(values, -1, -2))]

    return create_model(attend, *arrays).compile(precision="relaxed", **options)


def make_attention_inputs(position_count, window=None):
    generator = np.random.default_rng(0)
    distances = np.arange(position_count)[:, None] - np.arange(position_count)
    mask = np.where((distances >= 0) & (distances < window), 0, -1e30) if window else np.zeros(distances.shape)
    return [x.astype("float32") for x in (*generator.normal(size=(3, 1, 2, position_count, 64)), mask)]


@pytest.mark.parametrize(("position_count", "window"), [(257, None), (240, None), (301, 44)])
@pytest.mark.parametrize("distribution", ["normal", "peaked", "outlier channels", "constant values"])
def test_attention_error_is_within_that_of_float16_operands(distribution, position_count, window):
    queries, keys, values, _ = arrays = make_attention_inputs(position_count, window)
    if distribution == "peaked":
        queries *= 5
    elif distribution == "outlier channels":
        queries[..., ::20], keys[..., ::20], values[..., 3] = queries[..., ::20] / 99, keys[..., ::20] * 99, 1e3 / 3
    elif distribution == "constant values":  # the largest sums
        queries[...], values[...] = 0, 1 / 3
    with force_tiling_and_threading():
        compiled = compile_attention(*arrays, threads=3)
        (result,) = compiled.run(*arrays)
    exact, coarse = (attend_in_numpy(*arrays, operand_type) for operand_type in ("float64", "float16"))
    assert np.linalg.norm(result - exact) <= np.linalg.norm(coarse - exact)
    is_integer = "float32" not in get_product_types(compiled, *arrays)
    assert is_integer == select_isa(select_host_target()).has_pair_products


def test_a_non_finite_query_or_value_reaches_only_its_row_or_column():
    queries, _, values, _ = arrays = make_attention_inputs(200)
    queries[0, 0, 7, 1], values[0, 1, 9, 5] = np.nan, np.inf
    expected = np.ones(values.shape, bool)
    expected[0, 0, 7], expected[0, 1, :, 5] = False, False
    np.testing.assert_array_equal(np.isfinite(compile_attention(*arrays).run(*arrays)[0]), expected)
