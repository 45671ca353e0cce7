"""The contract of load, compile and run."""

import pickle

import numpy as np
import pytest

import nnjit
from support import Input, Output, operator, random, write_model

A, B = random((2, 3)), random((2, 3)) + np.float32(1)


@pytest.fixture(scope="module")
def data():
    a, b = Input(A, name="a"), Input(B, name="b")
    return write_model(
        [a, b], [operator("RESHAPE", [operator("SUB", [a, b], Output("float32")), [6]], Output("float32"))]
    )


def test_inputs_are_passed_by_position_or_name_in_any_layout(data, backend):
    compiled, expected = nnjit.load(data).compile(backend=backend), (A - B).ravel()
    unaligned = np.frombuffer(b"\0" + B.tobytes(), np.float32, offset=1).reshape(B.shape)
    for results in (compiled.run(A, B), compiled.run(b=B, a=A), compiled.run(np.asfortranarray(A), unaligned)):
        np.testing.assert_array_equal(results[0], expected)


def test_results_belong_to_the_caller(data, backend):
    compiled = nnjit.load(data).compile(backend=backend)
    results = [compiled.run(*pair)[0] for pair in [(A, B), (A, B), (B, A)]]
    np.testing.assert_array_equal(results[1], -results[2])
    assert all(x.flags.owndata and x.flags.writeable for x in results)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ((A, B.astype(np.float64)), "input 1 .'b'. must have dtype float32, not float64"),
        ((A[:1], B), r"input 0 .'a'. must have shape \[2, 3\], not \[1, 3\]"),
        ((A, B.tolist()), "must be a NumPy array"),
        ((A,), "no array was given for input 1"),
        ((A, B, B), "has 2 input"),
    ],
)
def test_an_invalid_input_is_named_after_a_valid_run(data, arrays, message):
    compiled = nnjit.load(data).compile()
    compiled.run(A, B)
    with pytest.raises(nnjit.InputError, match=message):
        compiled.run(*arrays)


def test_shapes_can_be_changed_unless_a_reshape_prevents_it(data):
    model = nnjit.load(data)
    (result,) = model.compile(shapes={"a": (None, 2), "b": (3, 2)}).run(A.T, B.T)
    np.testing.assert_array_equal(result, (A - B).T.ravel())
    with pytest.raises(nnjit.InputError, match=r"RESHAPE \(operator 1\)"):
        model.compile(shapes={"a": (4, 3), "b": (4, 3)})


@pytest.mark.parametrize("options", [{"threads": 0}, {"backend": "gpu"}, {"shapes": {"c": (1,)}}, {"shapes": {"a": 5}}])
def test_invalid_options_are_rejected(data, options):
    with pytest.raises(nnjit.InputError):
        nnjit.load(data).compile(**options)


def test_a_source_that_is_not_a_model_is_rejected(data):
    with pytest.raises(nnjit.InvalidModelError, match="truncated"):
        nnjit.load(data[: len(data) // 2])
    with pytest.raises(nnjit.InvalidModelError, match=r"not a \.tflite model"):
        nnjit.load(b"just some text")
    with pytest.raises(nnjit.InputError, match="not from int"):
        nnjit.load(5)


def test_a_compiled_model_and_its_run_pickle(data):
    compiled = nnjit.load(data).compile()
    for run in (pickle.loads(pickle.dumps(compiled)).run, pickle.loads(pickle.dumps(compiled.run))):
        np.testing.assert_array_equal(run(A, B)[0], (A - B).ravel())
