"""Strings, and custom operators written in Python."""

import tracemalloc

import numpy as np
import pytest

import nnjit
from nnjit.tflite import custom_operator
from support import Input, Output, check_operator, random, run_nnjit, write_operator_model

WORDS = np.array([[b"a", b"", b"ccc"], [b"dd", b"a", b"\xff"]], object)


@pytest.mark.parametrize("size", [1, 2, 3, 9])
@pytest.mark.parametrize("skip", [0, 2])
@pytest.mark.parametrize("include_all", [False, True])
def test_skip_gram(backend, size, skip, include_all):
    text = Input(np.array([b"the quick  brown\tfox jumps over "], object))
    options = {"ngram_size": size, "max_skip_size": skip, "include_all_ngrams": include_all}
    check_operator("SKIP_GRAM", [text], Output("string"), backend, **options)


def test_strings_are_moved_and_compared(backend):
    check_operator("GATHER", [Input(WORDS[0]), Input([2, 2, 1])], Output("string"), backend)
    check_operator("EQUAL", [Input(WORDS), WORDS[:1, :1]], Output("bool"), backend)


def test_strings_have_a_shape(backend):
    check_operator("SHAPE", [Input(WORDS)], Output("int64"), backend, out_type="int64")
    check_operator("RANK", [Input(WORDS)], Output("int32"), backend)


def test_constant_and_input_strings_together(backend):
    model, _ = write_operator_model("CONCATENATION", [WORDS[0], Input(WORDS[1])], Output("string"))
    compiled = nnjit.load(model).compile(backend=backend)
    for words in ([b"new", b"a", b"new"], [b"other", b"", b"new"]):
        assert compiled.run(np.array(words, object))[0].tolist() == [*WORDS[0], *words]


def test_lookup_does_not_process_the_whole_vocabulary(backend):
    vocabulary = np.array([b"%d" % index for index in range(50_000)], object)
    model, inputs = write_operator_model("GATHER", [vocabulary, Input([3, 1])], Output("string"))
    compiled = nnjit.load(model).compile(backend=backend)
    compiled.run(*inputs)
    tracemalloc.start()
    try:
        assert compiled.run(*inputs)[0].tolist() == [b"3", b"1"]
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < vocabulary.size


def test_error_on_strings_names_its_operator_once(backend):
    with pytest.raises(nnjit.InputError, match=r"^GATHER \(operator 0\): index 3"):
        run_nnjit(*write_operator_model("GATHER", [WORDS[0], Input([3])], Output("string")), backend)


@pytest.fixture(autouse=True)
def _clear_custom_operators(monkeypatch):
    monkeypatch.setattr("nnjit.frontend.overrides.CUSTOM_OPERATORS", {})


def write_scale_model():
    return write_operator_model("Scale", [Input(random((2, 3))), None], Output("float32"), factor=2.5)


def test_custom_operator(backend):
    @custom_operator("Scale")
    def scale(operator, x, omitted):
        assert operator.inputs[1] is None
        assert omitted is None and not x.flags.writeable
        return (x * operator.options["factor"]).astype(operator.outputs[0].dtype)

    model, (x,) = write_scale_model()
    np.testing.assert_array_equal(run_nnjit(model, [x], backend)[0], x * np.float32(2.5))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda _, x, __: x.astype(np.float64), "result type float64 does not match output 't1' of type float32"),
        (lambda _, x, __: (x, x), r"the operator has 2 result\(s\), but the model expects 1"),
        (lambda _, x, __: x[9], "the registered function raised IndexError"),
    ],
)
def test_faulty_custom_operator_is_named(backend, function, message):
    custom_operator("Scale")(function)
    with pytest.raises(nnjit.Error, match=rf"Scale \(operator 0\): {message}"):
        run_nnjit(*write_scale_model(), backend)


def test_builtin_operator_cannot_be_replaced():
    with pytest.raises(nnjit.InputError, match="cannot be replaced"):
        custom_operator("ADD")


def test_registered_function_replaces_a_bundled_custom_operator(backend):
    custom_operator("Resampler")(lambda _, x: -x)
    (result,) = run_nnjit(*write_operator_model("Resampler", [Input([1.0])], Output("float32")), backend)
    assert result.tolist() == [-1]
