"""Operators that rearrange, join, split and pad, against LiteRT's reference kernels."""

import numpy as np
import pytest

import nnjit
from support import Constant, Input, Output, check_operator, random, run_nnjit, write_operator_model

TYPES = ["float32", "int8", "uint8", "int32", "int64"]


def check_exact(kind, x, parameters, backend, /, **options):
    return check_operator(kind, [Input(x), *parameters], Output(x.dtype), backend, tolerance=0, **options)


@pytest.mark.parametrize("dtype", [*TYPES, "int16"])
@pytest.mark.parametrize(
    ("kind", "shape", "parameters", "options"),
    [
        ("RESHAPE", (2, 3, 4), [[4, -1]], {}),
        ("TRANSPOSE", (2, 3, 5, 7), [[3, 1, 0, 2]], {}),
        ("REVERSE_V2", (2, 3, 5), [[1, 2]], {}),
        ("TILE", (2, 1, 3), [[2, 3, 2]], {}),
        ("TILE", (2, 3, 2, 2, 3, 65), [[2, 2, 1, 3, 1, 2]], {}),
        ("BROADCAST_TO", (3, 1), [[2, 3, 4]], {"version": 2}),
        ("PAD", (1, 3, 5, 2), [[[0, 0], [1, 2], [0, 3], [1, 0]]], {}),
        ("MIRROR_PAD", (3, 4), [[[2, 1], [0, 3]]], {"mode": "REFLECT"}),
        ("SPACE_TO_BATCH_ND", (2, 5, 4, 3), [[3, 2], [[1, 0], [1, 1]]], {}),
        ("BATCH_TO_SPACE_ND", (12, 2, 3, 2), [[3, 2], [[1, 0], [2, 1]]], {}),
    ],
)
def test_types(kind, shape, parameters, options, dtype, backend):
    check_exact(kind, random(shape, dtype), parameters, backend, **options)


@pytest.mark.parametrize(
    ("kind", "shape", "parameters", "options"),
    [
        ("RESHAPE", (2, 6), [], {"new_shape": [3, 4]}),
        ("RESHAPE", (1, 1), [], {"new_shape": [0]}),
        ("RESHAPE", (1,), [], {}),
        ("RESHAPE", (2, 6), [Input([-1, 2])], {}),
        ("RESHAPE", (0, 6), [[3, 0]], {}),
        ("RESHAPE", (0, 6), [[-1, 3]], {}),
        ("RESHAPE", (0, 2, 3), [[0, -1]], {}),
        ("RESHAPE", (0, 6), [[-1, 0, 2]], {}),
        ("SQUEEZE", (1, 3, 1, 2), [], {}),
        ("SQUEEZE", (1, 3, 1, 1), [], {"squeeze_dims": [-1, 0, 3]}),
        ("SQUEEZE", (1, 1), [], {}),
        ("EXPAND_DIMS", (2, 3), [-1], {}),
        ("EXPAND_DIMS", (), [Input([0])], {}),
        ("TRANSPOSE", (2, 3, 1, 2, 3, 2), [[5, -2, 0, 2, 1, 3]], {}),
        ("TRANSPOSE", (17, 33), [Input([1, 0])], {}),
        ("REVERSE_V2", (4, 3), [[-1]], {}),
        ("TILE", (2, 3), [np.array([1, 2], np.int64)], {}),
        ("TILE", (2, 3), [[0, 2]], {}),
        ("TILE", (1, 1), [[1, 1]], {}),
        ("PAD", (2, 1, 3, 1, 2), [np.array([[1, 0], [0, 1], [2, 2], [0, 0], [1, 1]], np.int64)], {}),
        ("PAD", (3,), [Input([[2, 1]])], {}),
        ("PAD", (0, 2), [[[1, 1], [0, 1]]], {}),
        ("PADV2", (2, 3), [[[1, 0], [0, 2]], Input([7.5])], {}),
        ("MIRROR_PAD", (2, 3, 1), [[[2, 2], [3, 1], [1, 0]]], {"mode": "SYMMETRIC"}),
        ("MIRROR_PAD", (1, 3), [[[0, 0], [2, 2]]], {"mode": "REFLECT"}),
        ("DILATE", (3, 1, 4), [[2, 5, 3], Input(-1.0)], {}),
        ("SPACE_TO_DEPTH", (2, 6, 3, 2), [], {"block_size": 3}),
        ("DEPTH_TO_SPACE", (2, 3, 1, 12), [], {"block_size": 2}),
        ("SPACE_TO_BATCH_ND", (2, 5, 3), [[2], [[0, 1]]], {}),
        ("BATCH_TO_SPACE_ND", (4, 3, 2), [[2], [[1, 2]]], {}),
    ],
)
def test_options_and_odd_shapes(kind, shape, parameters, options, backend):
    check_exact(kind, random(shape), parameters, backend, **options)


@pytest.mark.parametrize("dtype", ["bool", "float16", "float64", "complex64"])
def test_rare_types_are_moved(dtype, backend):
    x = random((3, 5), dtype)
    check_exact("RESHAPE", x, [[5, 3]], backend)
    for kind, parameter, expected in [("TRANSPOSE", [1, 0], x.T), ("GATHER", [2, 0, 0], x[[2, 0, 0]])]:
        model, values = write_operator_model(kind, [Input(x), parameter], Output(dtype))
        np.testing.assert_array_equal(run_nnjit(model, values, backend)[0], expected, strict=True)


@pytest.mark.parametrize(("dtype", "zero_point"), [("uint8", 131), ("int8", -7), ("int16", 0)])
@pytest.mark.parametrize(
    ("kind", "parameters"),
    [("PAD", [[[0, 0], [1, 2], [2, 0], [0, 1]]]), ("SPACE_TO_BATCH_ND", [[2, 2], [[1, 0], [0, 1]]])],
)
def test_quantized_padding_is_the_zero_point(kind, parameters, dtype, zero_point, backend):
    quantization = {"scale": 0.5, "zero_point": zero_point}
    x = Input(random((1, 3, 3, 2), dtype), **quantization)
    check_operator(kind, [x, *parameters], Output(dtype, **quantization), backend)


@pytest.mark.parametrize("dtype", [*TYPES, "int16", "bool", "float16"])
def test_concatenation(dtype, backend):
    parts = [Input(random((2, 3, 2), dtype)), Input(random((2, 0, 2), dtype)), Constant(random((2, 1, 2), dtype))]
    check_operator("CONCATENATION", parts, Output(dtype), backend, axis=-2, tolerance=0)


def test_concatenation_of_constant_scalars(backend):
    check_operator("CONCATENATION", [Constant(3), Constant(4)], Output("int32"), backend)


@pytest.mark.parametrize("scale", [0.02, 0.1, 0.37])
def test_concatenation_rescales_uint8(scale, backend):
    values = np.arange(256, dtype=np.uint8)
    parts = [Input(values, scale=s, zero_point=z) for s, z in [(0.05, 3), (0.1, 128), (0.0123, 255), (0.1, 100)]]
    check_operator("CONCATENATION", parts, Output("uint8", scale=scale, zero_point=100), backend)


@pytest.mark.parametrize(("shape", "axis"), [((), 0), ((2, 3), 1), ((2, 3), -1)])
@pytest.mark.parametrize("dtype", ["float32", "int8", "int32"])
def test_pack_and_unpack(shape, axis, dtype, backend):
    parts = [Input(random(shape, dtype, seed=seed)) for seed in range(3)]
    (packed,) = check_operator("PACK", parts, Output(dtype), backend, values_count=3, axis=axis)
    check_operator("UNPACK", [Input(packed)], [Output(dtype) for _ in parts], backend, num=3, axis=axis)


@pytest.mark.parametrize("dtype", TYPES)
def test_split(dtype, backend):
    x = random((2, 6, 3), dtype)
    check_operator("SPLIT", [-2, Input(x)], [Output(dtype) for _ in range(3)], backend, num_splits=3)
    check_operator("SPLIT_V", [Input(x), [1, -1, 0, 2], 1], [Output(dtype) for _ in range(4)], backend, num_splits=4)


@pytest.mark.parametrize(
    ("source", "target", "shape"),
    [("float32", "int32", (2, 3)), ("int32", "uint8", (3,)), ("int16", "int64", (3, 4)), ("uint8", "int8", ())],
)
def test_bitcast(source, target, shape, backend):
    check_operator("BITCAST", [Input(random(shape, source))], Output(target), backend)


@pytest.mark.parametrize(
    ("kind", "shape", "parameters", "options", "message"),
    [
        ("RESHAPE", (2, 3), [[4, -1]], {}, r"cannot reshape \[2, 3\]"),
        ("SQUEEZE", (2, 1), [], {"squeeze_dims": [0]}, "its size is not 1"),
        ("EXPAND_DIMS", (2,), [2], {}, "axis 2 is out of range"),
        ("TRANSPOSE", (2, 3), [[0, 0]], {}, "not a permutation"),
        ("REVERSE_V2", (2, 3), [[1, -1]], {}, "contain a duplicate"),
        ("TILE", (2, 3), [[2]], {}, "multiples has 1 entries"),
        ("TILE", (2, 3), [[2, -1]], {}, "must not be negative"),
        ("BROADCAST_TO", (1,), [[-2]], {}, "negative size"),
        ("PAD", (2,), [[[-1, 0]]], {}, "cannot pad"),
        ("PAD", (2,), [[1, 0]], {}, r"shape \[axes, 2\]"),
        ("MIRROR_PAD", (2,), [[[2, 0]]], {}, r"must be in \[0, 1\]"),
        ("DILATE", (2,), [[0], 0.0], {}, "must be positive"),
        ("SPACE_TO_DEPTH", (1, 3, 2, 1), [], {"block_size": 2}, "not divisible"),
        ("DEPTH_TO_SPACE", (1, 1, 1, 4), [], {"block_size": 0}, "must be positive"),
        ("BATCH_TO_SPACE_ND", (2, 1, 1), [[2], [[2, 1]]], {}, "are larger than"),
        ("CONCATENATION", (2,), [[[1.0]]], {}, "cannot concatenate"),
        ("PACK", (2,), [[1.0]], {"values_count": 2}, "cannot stack"),
        ("UNPACK", (2,), [], {"num": 2**30}, "num is 1073741824"),
    ],
)
def test_invalid_models_are_rejected(kind, shape, parameters, options, message, backend):
    model, values = write_operator_model(kind, [Input(random(shape)), *parameters], Output("float32"), **options)
    with pytest.raises(nnjit.InvalidModelError, match=f"{kind} .*{message}"):
        run_nnjit(model, values, backend)


@pytest.mark.parametrize(("kind", "parameter"), [("TILE", [2**31 - 1] * 2), ("PAD", [[2**31 - 1] * 2] * 2)])
def test_huge_results_exceed_the_tensor_limit(kind, parameter, backend):
    model, values = write_operator_model(kind, [Input(random((2, 3))), parameter], Output("float32"))
    with pytest.raises(nnjit.Error, match="NNJIT_MAX_TENSOR_BYTES"):
        run_nnjit(model, values, backend)


@pytest.mark.parametrize(
    ("dtype", "quantization", "expected"),
    [
        ("float32", {}, [0, 4, 6]),
        ("int32", {}, [0, 4, 6]),
        ("int8", {"scale": 0.5, "zero_point": 1}, [1, 4, 13]),
    ],
)
def test_concatenation_applies_a_fused_activation(dtype, quantization, expected, backend):
    parts = [Input(np.array(values, dtype), **quantization) for values in ([-3, 4], [50])]
    model = write_operator_model(
        "CONCATENATION", parts, Output(dtype, **quantization), fused_activation_function="RELU6"
    )
    assert run_nnjit(*model, backend)[0].tolist() == expected


def test_concatenation_rescales_int8(backend):
    parts = [Input(np.int8([-100, 4]), scale=1.0, zero_point=2), Input(np.int8([7]), scale=0.5)]
    model = write_operator_model("CONCATENATION", parts, Output("int8", scale=0.5))
    assert run_nnjit(*model, backend)[0].tolist() == [-128, 4, 7]


def test_reshape_with_a_shape_input_of_rank_2(backend):
    check_operator("RESHAPE", [Input(random((2, 6))), [[3, 4]]], Output("float32", (3, 4)), backend, kernels="AUTO")
