"""NNAPI's own rules for the operations that move data. AOSP's vectors cover the ordinary cases."""

import numpy as np
import pytest

import nnjit
from support import Constant, Input, Output
from support.operations import TypedOperand, compile_operation, get_initial_values, run_operation

X = np.arange(6, dtype=np.float32).reshape(2, 3)
OMITTED = TypedOperand("TENSOR_INT32", None)


def make_int32(*numbers):
    return np.array(numbers, np.int32)


def run_with_output_types(operation, inputs, backend, outputs=("float32",)):
    return run_operation(operation, inputs, [Output(dtype) for dtype in outputs], backend)


@pytest.mark.parametrize(
    ("operation", "inputs", "expected"),
    [
        ("STRIDED_SLICE", [X, make_int32(1, 2), make_int32(2, 3), make_int32(1, 1), 0, 0, 3], [5]),
        ("STRIDED_SLICE", [X, make_int32(1, 2), make_int32(1, 9), make_int32(1, 1), 1, 0, 3], [2]),
        ("SQUEEZE", [X[1:, :1].copy(), OMITTED], [3]),
        ("TRANSPOSE", [X, OMITTED], X.T),
        ("CHANNEL_SHUFFLE", [X.ravel(), 2, -1], [0, 3, 1, 4, 2, 5]),
        ("MIRROR_PAD", [X[0], make_int32([2, 1]), 1], [1, 0, 0, 1, 2, 2]),
        ("GATHER", [X, -1, make_int32([2, 0])], [[[2, 0]], [[5, 3]]]),
    ],
)
def test_results(operation, inputs, expected, backend):
    np.testing.assert_array_equal(
        run_with_output_types(operation, inputs, backend)[0], np.float32(expected), strict=True
    )


def test_top_k_of_float16(backend):
    x = np.array([1, np.nan, 3, -2, 3], np.float16)
    values, indices = run_with_output_types("TOPK_V2", [x, 4], backend, ["float16", "int32"])
    assert (values.tolist(), indices.tolist()) == ([3, 3, 1, -2], [2, 4, 0, 3])


def test_signed_concatenation_rounds_as_unsigned_does(backend):
    def concatenate(dtype):
        type_min = np.iinfo(dtype).min
        x = Input(np.arange(256) + type_min, dtype, scale=0.3, zero_point=type_min + 77)
        output = Output(dtype, scale=0.2, zero_point=type_min + 100)
        return run_operation("CONCATENATION", [x, 0], [output], backend)[0].astype(int) - type_min

    unsigned = concatenate("uint8")
    np.testing.assert_allclose(unsigned, np.clip((np.arange(256) - 77) * 1.5 + 100, 0, 255), atol=0.5)
    np.testing.assert_array_equal(concatenate("int8"), unsigned)


def test_samples_follow_the_logits_and_the_seeds(backend):
    probabilities = np.array([0.1, 0.6, 0.3])

    def sample(*seeds):
        logits = np.log(probabilities, dtype=np.float32)[None]
        return run_with_output_types("RANDOM_MULTINOMIAL", [logits, 4000, make_int32(*seeds)], backend, ["int32"])[0][0]

    samples = sample(0, 7)
    np.testing.assert_allclose(np.bincount(samples) / samples.size, probabilities, atol=0.03)
    assert (samples == sample(0, 7)).all()
    assert (samples != sample(0, -1)).any()


@pytest.mark.parametrize(
    ("operation", "inputs"),
    [
        ("GATHER", [X, 0, make_int32(0, 2)]),
        ("EMBEDDING_LOOKUP", [make_int32(-1), X]),
        ("SLICE", [X, make_int32(1, 1), make_int32(1, 3)]),
    ],
)
def test_indices_out_of_range_are_input_errors(operation, inputs, backend):
    with pytest.raises(nnjit.InputError, match=operation):
        run_with_output_types(operation, inputs, backend)


def test_axis_shrinks_only_from_one_element(backend):
    with pytest.raises(nnjit.InputError, match="must cover one element, not 2"):
        run_with_output_types("STRIDED_SLICE", [X[0], make_int32(-3), make_int32(2), make_int32(1), 0, 0, 1], backend)


@pytest.mark.parametrize(
    ("operation", "inputs", "message"),
    [
        ("CONCATENATION", [X, X, -1], "must not be negative"),
        ("TRANSPOSE", [X, make_int32(-1, 0)], "must not be negative"),
        ("SPLIT", [X, 0, 2], "number of outputs, 1, not 2"),
        ("MIRROR_PAD", [X, make_int32([0, 0], [0, 0]), 2], "mode must be"),
        ("CHANNEL_SHUFFLE", [X, 0, 1], "into 0 equal parts"),
        ("STRIDED_SLICE", [X, make_int32(0), make_int32(1), make_int32(1), 0, 0, 0], "strides has 1 entries"),
        ("STRIDED_SLICE", [X[0], make_int32(1), make_int32(0), make_int32(-1), 0, 0, 1], "stride must be positive"),
        ("SPACE_TO_DEPTH", [X, 1], "rank 4"),
    ],
)
def test_invalid_parameters_are_rejected(operation, inputs, message, backend):
    with pytest.raises(nnjit.InvalidModelError, match=message):
        run_with_output_types(operation, inputs, backend)


@pytest.mark.parametrize("make_seeds", [Constant, Input])
def test_two_seeds_of_zero_give_new_samples_on_every_run(make_seeds, backend):
    inputs = [Input(np.zeros((1, 100), np.float32)), 50, make_seeds([0, 0])]
    compiled_models = [compile_operation("RANDOM_MULTINOMIAL", inputs, [Output("int32")], backend) for _ in range(2)]
    samples = {model.run(*get_initial_values(inputs))[0].tobytes() for model in compiled_models for _ in range(3)}
    assert len(samples) == 6


def test_lsh_projection_without_weights(backend):
    seeds, x = np.float32([[0.1, 0.2], [0.3, 0.4]]), np.arange(6, dtype=np.int32).reshape(3, 2)
    results = [
        run_with_output_types("LSH_PROJECTION", [seeds, x, weights, 2], backend, ["int32"])[0]
        for weights in (None, np.ones(3, np.float32))
    ]
    np.testing.assert_array_equal(*results)
