"""The errors and warnings of nnjit's Interpreter, compared with LiteRT's."""

import pickle

import litert_models as models
import numpy as np
import pytest

import nnjit
from nnjit.litert import Interpreter, load_delegate
from support import (
    Constant,
    Input,
    Output,
    assert_same,
    random,
    write_operator_model,
)
from support.compare import invoke

X = random((1, 6), "int8")


def resize_input(interpreter, shape):
    interpreter.resize_tensor_input(0, shape)
    return interpreter


@pytest.mark.parametrize(
    ("invalid_call", "allocate"),
    [
        (lambda interpreter: interpreter.invoke(), False),
        (lambda interpreter: interpreter.set_tensor(0, X), False),
        (lambda interpreter: interpreter.get_tensor(3), False),
        (lambda interpreter: interpreter.set_tensor(0, X.astype(np.float32)), True),
        (lambda interpreter: interpreter.set_tensor(0, X.tolist()), True),
        (lambda interpreter: interpreter.set_tensor(0, X[0]), True),
        (lambda interpreter: interpreter.set_tensor(0, [[1], [2, 3]]), True),
        (lambda interpreter: interpreter._get_op_details(99), True),
        (lambda interpreter: type(interpreter)(models.build_classifier()), False),
        (lambda interpreter: interpreter.set_tensor(0, X[:, :1]), True),
        (lambda interpreter: interpreter.set_tensor(99, X), True),
        (lambda interpreter: interpreter.get_tensor(-1), True),
        (lambda interpreter: interpreter.get_tensor(0, 4), True),
        (lambda interpreter: interpreter.get_tensor_details(4), True),
        (lambda interpreter: interpreter.resize_tensor_input(0, [1, 7], strict=True), True),
        (lambda interpreter: interpreter.resize_tensor_input(0, [[1, 6]]), True),
        (lambda interpreter: interpreter.resize_tensor_input(99, [1]), True),
        (lambda interpreter: interpreter.resize_tensor_input(1, [4, 7]), True),
        (lambda interpreter: interpreter.resize_tensor_input(3, [1, 5], strict=True), True),
        (lambda interpreter: interpreter.resize_tensor_input(0, [-1, 6]), True),
        (lambda interpreter: interpreter.get_tensor("0"), True),
        (lambda interpreter: interpreter.set_tensor([0], X), True),
        (lambda interpreter: type(interpreter)(5), False),
        (lambda interpreter: type(interpreter.get_signature_runner())(interpreter, "other"), False),
        (lambda interpreter: type(interpreter.get_signature_runner())(), False),
        (lambda interpreter: resize_input(interpreter, [2, 6]).invoke(), True),
        (lambda interpreter: interpreter.get_signature_runner("other"), True),
        (lambda interpreter: interpreter.get_signature_runner()(z=X), True),
        (lambda interpreter: interpreter.get_signature_runner()(), True),
        (lambda interpreter: type(interpreter)(), False),
        (lambda interpreter: type(interpreter)("no such file"), False),
        (lambda interpreter: type(interpreter)(model_content=b"not a model"), False),
        (lambda interpreter: type(interpreter)("both", models.build_classifier()), False),
        (lambda interpreter: type(interpreter)(model_content=models.build_classifier(), num_threads=0), False),
    ],
)
def test_exception_class_matches_litert(compare_with_litert, invalid_call, allocate):
    def run_scenario(interpreter):
        with pytest.raises((ValueError, RuntimeError, TypeError)) as error_info:
            invalid_call(interpreter)
        assert isinstance(error_info.value, nnjit.Error) == isinstance(interpreter, Interpreter)
        return next(base for base in (TypeError, ValueError, RuntimeError) if isinstance(error_info.value, base))

    compare_with_litert(models.build_classifier(), run_scenario, allocate)


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda interpreter: interpreter.set_tensor(3, X), r"tensor 3 \('y'\) is float32\[1, 4\], not int8\[1, 6\]"),
        (lambda interpreter: interpreter.get_tensor(1.0), "tensor_index must be an integer, not 1.0"),
        (
            lambda interpreter: interpreter.resize_tensor_input(0, [None, 6]),
            "tensor_size must be a sequence of integers",
        ),
        (
            lambda interpreter: interpreter.resize_tensor_input(0, np.array([2**32 + 1, 6])),
            "tensor_size must be a sequence of integers",
        ),
        (lambda interpreter: interpreter.get_signature_runner()(x=[[1], [2, 3]]), "cannot convert a list to an array"),
        (lambda interpreter: Interpreter(models.build_classifier()), "pass a model's bytes as model_content"),
        (lambda interpreter: Interpreter(model_content="model.tflite"), "must be bytes"),
    ],
)
def test_error_message_names_invalid_argument(invalid_call, message):
    interpreter = Interpreter(model_content=models.build_classifier())
    interpreter.allocate_tensors()
    with pytest.raises(nnjit.InputError, match=message):
        invalid_call(interpreter)


def test_interpreter_is_usable_after_interrupt():
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    interpreter = Interpreter(model_content=models.build_classifier())
    interpreter.allocate_tensors()
    expected = invoke(interpreter, [X])
    interpreter._nnjit_session.main.fast_path = raise_interrupt
    with pytest.raises(KeyboardInterrupt):
        interpreter.invoke()
    assert interpreter.get_output_details()[0]["shape"].tolist() == [1, 4]
    assert_same(invoke(interpreter, [X]), expected)


def test_incompatible_resize_fails_on_allocation(compare_with_litert):
    def run_scenario(interpreter):
        with pytest.raises(RuntimeError):
            resize_input(interpreter, [5]).allocate_tensors()
        resize_input(interpreter, [2, 6]).allocate_tensors()
        return invoke(interpreter, [random((2, 6))])

    compare_with_litert(
        write_operator_model("ADD", [Input(random((6,))), random((6,))], Output("float32"))[0], run_scenario
    )


def test_unknown_custom_operator_fails_on_allocation(compare_with_litert):
    def run_scenario(interpreter):
        with pytest.raises(RuntimeError, match="Mystery"):
            interpreter.allocate_tensors()
        return interpreter.get_input_details()

    compare_with_litert(write_operator_model("Mystery", [Input(X)], Output("int8"))[0], run_scenario, allocate=False)


@pytest.mark.parametrize("base", [OSError, ValueError, nnjit.UnsupportedError])
def test_load_delegate_error_is_caught_by_cpu_fallbacks(base):
    with pytest.raises(base, match=r"^cannot load the delegate library 'libedgetpu\.so\.1'") as error_info:
        load_delegate("libedgetpu.so.1")
    error, unpickled = error_info.value, pickle.loads(pickle.dumps(error_info.value))
    assert (type(unpickled), str(unpickled), unpickled.code) == (type(error), str(error), error.code)


def test_foreign_delegate_is_ignored_with_warning():
    with pytest.warns(UserWarning, match="ignores experimental_delegates"):
        Interpreter(model_content=models.build_classifier(), experimental_delegates=[object()])


def test_packed_constant_cannot_be_set():
    packed = Constant(random((4,), "int8", -8, 7), "int4", scale=0.5)
    interpreter = Interpreter(model_content=write_operator_model("DEQUANTIZE", [packed], Output("float32"))[0])
    with pytest.raises(ValueError, match="int4 constants are read-only"):
        interpreter.set_tensor(0, interpreter.get_tensor(0))


def test_resized_output_cannot_be_read_before_allocation(compare_with_litert):
    def run_scenario(interpreter):
        interpreter.resize_tensor_input(3, [5, 4])
        with pytest.raises(ValueError, match="allocate_tensors"):
            interpreter.get_tensor(3)

    compare_with_litert(models.build_classifier(), run_scenario)


def test_failure_after_first_run_is_a_runtime_error(compare_with_litert):
    def run_scenario(interpreter):
        invoke(interpreter, [np.int32([1])])
        with pytest.raises(RuntimeError):
            invoke(interpreter, [np.int32([7])])
        return invoke(interpreter, [np.int32([0])])

    compare_with_litert(
        write_operator_model("GATHER", [random((2, 3)), Input([0])], Output("float32"))[0], run_scenario
    )
