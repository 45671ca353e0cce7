"""STABLEHLO_DOT_GENERAL and STABLEHLO_CONVOLUTION."""

import numpy as np
import pytest
import specification
from stablehlo_models import check_stablehlo, make_model

import nnjit
from support import Constant, Input, Output, random, run_nnjit

TYPES = [
    ("float32", "float32"),
    ("float16", "float16"),
    ("float64", "float64"),
    ("int8", "int32"),
    ("uint8", "uint8"),
    ("int16", "int64"),
    ("int32", "int32"),
    ("bool", "bool"),
]
SIZES = {"a": 2, "b": 3, "i": 4, "j": 1, "k": 5, "l": 6, "m": 7, "z": 0}


def get_wide_type(type):
    return np.dtype("d" if np.dtype(type).kind == "f" else "int64")


def make_dot_options(equation):
    lhs, rhs, result = equation.replace("->", ",").split(",")
    shared = [letter for letter in lhs if letter in rhs]
    groups = {"batching": [x for x in result if x in shared], "contracting": [x for x in shared if x not in result]}
    sides = {"lhs": lhs, "rhs": rhs}
    options = {
        f"{side}_{kind}_dimensions": [sides[side].index(x) for x in groups[kind]] for side in sides for kind in groups
    }
    return [tuple(SIZES[letter] for letter in letters) for letters in sides.values()], options


@pytest.mark.parametrize(("type", "result_type"), TYPES)
@pytest.mark.parametrize("equation", ["ik,km->im", "kbial,lamkb->abim", "k,k->", "i,jm->ijm", "iz,zm->im"])
def test_dot_general(backend, equation, type, result_type):
    shapes, options = make_dot_options(equation)
    lhs, rhs = (random(shape, type, seed=seed) for seed, shape in enumerate(shapes))
    expected = np.einsum(equation, lhs, rhs, dtype=get_wide_type(type)).astype(result_type)
    check_stablehlo("DOT_GENERAL", [lhs, Constant(rhs) if rhs.ndim == 2 else rhs], [expected], backend, **options)


def test_quantized_dot_general(backend):
    (lhs_shape, rhs_shape), options = make_dot_options("ik,km->im")
    lhs, rhs, scales = random(lhs_shape, "int8"), random(rhs_shape, "int8"), 2.0 ** -np.arange(7)
    weights, real = Constant(rhs, scale=scales.tolist(), axis=1), (lhs - 3.0) * 0.5
    check_stablehlo(
        "DOT_GENERAL", [real.astype("f"), weights], [(real @ (rhs * scales)).astype("f")], backend, **options
    )
    inputs, output = [Input(lhs, scale=0.5, zero_point=3), weights], Output("int8", scale=16, zero_point=-5)
    (result,) = run_nnjit(*make_model("DOT_GENERAL", inputs, [output], **options), backend)
    np.testing.assert_array_equal(result, np.rint(real @ (rhs * scales) / 16 - 5).clip(-128, 127))


def make_random_convolution(seed, type, **overrides):
    generator, spatial_rank = np.random.default_rng(seed), seed % 5

    def draw(low, high, count=spatial_rank):
        return generator.integers(low, high + 1, count).tolist()

    feature_groups, batch_groups = [(1, 1), (3, 1), (1, 2)][seed % 3]
    options = {name: draw(1, 2) for name in ("window_strides", "lhs_dilation", "rhs_dilation")}
    options |= {"padding": draw(-1, 3, 2 * spatial_rank), "window_reversal": [bool(x) for x in draw(0, 1)]}
    options |= {"feature_group_count": feature_groups, "batch_group_count": batch_groups}
    depth, outputs = draw(1, 3, 2)
    shapes = {
        "input": (2 * batch_groups, *draw(3, 5), depth * feature_groups),
        "kernel": (outputs * feature_groups * batch_groups, *draw(1, 3), depth),
    }
    operands = []
    for tensor, first, last in [
        ("input", "batch", "feature"),
        ("kernel", "output_feature", "input_feature"),
        ("output", "batch", "feature"),
    ]:
        axes = generator.permutation(spatial_rank + 2).tolist()
        options |= {f"{tensor}_{first}_dimension": axes[0], f"{tensor}_{last}_dimension": axes[-1]}
        options[f"{tensor}_spatial_dimensions"] = axes[1:-1]
        if tensor in shapes:
            operands.append(random(shapes[tensor], type).transpose(np.argsort(axes)).copy())
    return *operands, options | overrides


def check_convolution(lhs, rhs, options, result_type, backend, tensor=Constant):
    expected = specification.convolution(lhs, rhs, get_wide_type(lhs.dtype), **options).astype(result_type)
    check_stablehlo("CONVOLUTION", [lhs, tensor(rhs)], [expected], backend, **options)


@pytest.mark.parametrize("seed", range(45))
def test_convolution(backend, seed):
    type, result_type = TYPES[0 if seed < 15 else seed % len(TYPES)]
    check_convolution(*make_random_convolution(seed, type), result_type, backend, [Constant, Input][seed % 2])


@pytest.mark.parametrize("seed", [3, 6, 12, 18, 21, 27, 28, 32])
def test_transposed_convolution(backend, seed):
    rank = seed % 5
    overrides = {"window_strides": [1] * rank, "rhs_dilation": [1] * rank, "lhs_dilation": [2, 3, 1][:rank]}
    check_convolution(*make_random_convolution(seed, "float32", **overrides), "float32", backend)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"feature_group_count": 0}, "feature_group_count 0"),
        ({"batch_group_count": 5}, "batch_group_count 5"),
        ({"window_strides": [1, 0]}, r"window_strides must be 2 positive integers, not \[1, 0\]"),
        ({"padding": [1, 1]}, "padding must have 4 entries"),
        ({"kernel_spatial_dimensions": [7, 8]}, "the kernel dimensions"),
    ],
)
def test_an_invalid_convolution_is_named(overrides, message):
    lhs, rhs, options = make_random_convolution(12, "float32", **overrides)
    with pytest.raises(nnjit.InvalidModelError, match=f"STABLEHLO_CONVOLUTION.*{message}"):
        run_nnjit(*make_model("CONVOLUTION", [lhs, rhs], [lhs], **options), "reference")
