import pickle
import re

import numpy as np
import pytest

import nnjit
from nnjit import nnapi
from nnjit.nnapi import OperandType, OperationType, ResultCode
from nnjit.nnapi.registry import OPERATOR_REGISTRY
from nnjit.nnapi.validation.signatures import SIGNATURES
from support.nnapi_graphs import add_arithmetic, add_constant, add_model_reference, build_binary_model, finish_model


def expect_error(message, error=nnjit.InvalidModelError):
    return pytest.raises(error, match=re.escape(message))


def create_model_with_vectors(count):
    model = nnapi.Model()
    return model, [model.add_operand("TENSOR_FLOAT32", [2]) for _ in range(count)]


def test_every_operation_has_a_signature_and_a_registry_entry():
    assert set(SIGNATURES) == set(OperationType)
    assert set(OPERATOR_REGISTRY) == set(OperationType.__members__)
    assert len(OperationType) == 106


def test_types_and_operations_by_name_number_or_member(backend):
    model = nnapi.Model()
    x, y, z = (model.add_operand(kind, [2]) for kind in ("TENSOR_FLOAT32", 3, OperandType.TENSOR_FLOAT32))
    model.add_operation(67, [x], [y])
    model.add_operation(OperationType.RELU, [y], [z])
    (result,) = finish_model(model, [x], [z]).compile(backend=backend).run(np.float32([1, -2]))
    assert result.tolist() == [0, 2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("TENSOR_OEM_BYTE",), "'TENSOR_OEM_BYTE' is not an OperandType"),
        ((16,), "16 is not an OperandType"),
        (("INT32", [1]), "a scalar has no dimensions"),
        (("TENSOR_FLOAT32", [-1]), "cannot be negative"),
        (("TENSOR_FLOAT32", [1.5]), "expected integers for dimensions"),
        (("TENSOR_FLOAT32", 3), "expected integers for dimensions"),
        (("TENSOR_FLOAT32", [2**15, 0, 2**15]), "less than 4 GiB"),
        (("TENSOR_FLOAT32", [1], 0.5), "scale must be 0"),
        (("TENSOR_INT32", [1], -0.5), "not negative"),
        (("TENSOR_QUANT8_ASYMM", [1]), "scale must be positive"),
        (("TENSOR_QUANT8_ASYMM", [1], float("nan")), "scale must be positive"),
        (("TENSOR_QUANT8_ASYMM", [1], 1e39), "scale must be positive and finite"),
        (("TENSOR_QUANT8_ASYMM", [1], 1e-50), "scale must be positive"),
        (("TENSOR_QUANT8_ASYMM", [1], None), "expected real numbers"),
        (("TENSOR_QUANT8_ASYMM_SIGNED", [1], 1, 128), "must be in [-128, 127], not 128"),
        (("TENSOR_QUANT16_SYMM", [1], 1, 1), "must be in [0, 0]"),
    ],
)
def test_invalid_operands(arguments, message):
    with expect_error(message) as raised:
        nnapi.Model().add_operand(*arguments)
    assert raised.value.code == ResultCode.BAD_DATA


@pytest.mark.parametrize(
    ("kind", "dims", "value", "message"),
    [
        ("TENSOR_FLOAT32", [2], np.zeros(2), "must be float32, not float64"),
        ("TENSOR_FLOAT32", [2], bytes(4), "must have 8 bytes, not 4"),
        ("TENSOR_FLOAT32", [0], bytes(4), "must all be known"),
        ("TENSOR_FLOAT32", [], bytes(4), "must all be known"),
        ("TENSOR_INT32", [2], [[1], [2, 3]], "not convertible to int32"),
        ("INT32", [], 1.5, "not convertible to int32"),
        ("INT32", [], 2**31, "not convertible to int32"),
        ("INT32", [], "text", "not convertible to int32"),
        ("FLOAT16", [], 1e6, "not convertible to float16"),
        ("MODEL", [], bytes(4), "set_operand_model"),
    ],
)
def test_invalid_values(kind, dims, value, message):
    with expect_error(message):
        add_constant(nnapi.Model(), kind, value, dims)


@pytest.mark.parametrize(
    "value", [[1, 2], np.float32([[1], [2]]), np.float32([1, 9, 2])[::2], np.float32([1, 2]).tobytes()]
)
def test_operand_value_formats(value, backend):
    model, (x,) = create_model_with_vectors(1)
    total = add_arithmetic(model, "ADD", x, add_constant(model, "TENSOR_FLOAT32", value, [2]), [2])
    assert finish_model(model, [x], [total]).compile(backend=backend).run(np.float32([10, 20]))[0].tolist() == [11, 22]


def test_value_is_copied():
    model, value = nnapi.Model(), np.float32([1, 2])
    index = add_constant(model, "TENSOR_FLOAT32", value, [2])
    value[:] = 0
    assert model.get_operand(index).value.tolist() == [1, 2]


def test_any_nonzero_byte_is_true():
    model = nnapi.Model()
    index = add_constant(model, "TENSOR_BOOL8", b"\x00\x02", [2])
    assert model.get_operand(index).value.tobytes() == b"\x00\x01"


@pytest.mark.parametrize(
    ("dim", "scales", "message"),
    [
        (2, [1, 1], "dimension 2 is out of range"),
        (1, [1], "must be known"),
        (0, [1], "2 channels, but 1"),
        (0, [1, 0], "positive"),
    ],
)
def test_invalid_channel_scales(dim, scales, message):
    model = nnapi.Model()
    index = model.add_operand("TENSOR_QUANT8_SYMM_PER_CHANNEL", [2, 0])
    with expect_error(message):
        model.set_operand_channel_scales(index, dim, scales)


def test_error_names_the_operation_the_operand_and_the_rule():
    model, (x, y) = create_model_with_vectors(2)
    beta = model.add_operand("FLOAT16")
    with expect_error("SOFTMAX (operation 0): input 1 (beta) is operand 2 (FLOAT16), but must be FLOAT32"):
        model.add_operation("SOFTMAX", [x, beta], [y])
    with expect_error("SOFTMAX (operation 0): the number of inputs must be 2 or 3, not 1"):
        model.add_operation("SOFTMAX", [x], [y])
    for index in (3, -1):
        with expect_error(f"operand index {index} is out of range"):
            model.add_operation("NEG", [index], [y])


def test_operations_in_any_order(backend):
    model, (a, b, c, d) = create_model_with_vectors(4)
    model.add_operation("NEG", [c], [d])
    model.add_operation("RELU", [b], [c])
    model.add_operation("NEG", [a], [b])
    assert finish_model(model, [a], [d]).compile(backend=backend).run(np.float32([1, -2]))[0].tolist() == [0, -2]
    assert model.supported_operations() == [True] * 3


@pytest.mark.parametrize(
    ("edges", "message"),
    [
        ([], "at least one operation"),
        ([(0, 1), (0, 3)], "operand 2 (TENSOR_FLOAT32[2]) is an intermediate result, but no operation writes it"),
        ([(0, 1), (0, 2)], "operand 3 (TENSOR_FLOAT32[2]) is an output of the model, but no operation writes it"),
        ([(0, 1), (0, 1)], "is written twice: by NEG (operation 0) and by NEG (operation 1)"),
        ([(1, 0)], "which is an input of the model"),
        ([(2, 3), (1, 2), (2, 1)], "cycle: NEG (operation 1)"),
        ([(0, 1), (2, 2), (0, 3)], "cycle: NEG (operation 1)"),
    ],
)
def test_invalid_graphs(edges, message):
    model, _ = create_model_with_vectors(4)
    for source, target in edges:
        model.add_operation("NEG", [source], [target])
    with expect_error(message):
        finish_model(model, [0], [3])


def test_operand_has_one_role():
    model, (x, y) = create_model_with_vectors(2)
    model.add_operation("NEG", [x], [y])
    with expect_error("it is already an input of the model"):
        model.identify_inputs_and_outputs([x], [x])
    model.identify_inputs_and_outputs([x], [y])  # The failed call changed nothing.
    model.set_operand_value(x, [1, 2])
    with expect_error("is both an input of the model and a constant"):
        model.finish()


@pytest.mark.parametrize(("kind", "dims"), [("MODEL", []), ("TENSOR_QUANT8_SYMM_PER_CHANNEL", [2])])
def test_finish_needs_models_and_scales(kind, dims):
    model, (x, y) = create_model_with_vectors(2)
    model.add_operation("NEG", [x], [y])
    with expect_error("with set_operand_"):
        finish_model(model, [x, model.add_operand(kind, dims)], [y])


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.add_operand("INT32"),
        lambda model: model.set_operand_value(0, None),
        lambda model: model.set_operand_channel_scales(0, 0, [1]),
        lambda model: model.set_operand_model(0, model),
        lambda model: model.add_operation("NEG", [0], [1]),
        lambda model: model.identify_inputs_and_outputs([0], [1]),
        lambda model: model.relax_float32(True),
        lambda model: model.finish(),
        lambda model: nnapi.Model().compile(),
        lambda model: add_model_reference(nnapi.Model(), nnapi.Model()),
    ],
)
def test_calls_out_of_order(change):
    with expect_error("finish") as raised:
        change(build_binary_model())
    assert raised.value.code == ResultCode.BAD_STATE


def test_limits(monkeypatch):
    with expect_error("NNJIT_MAX_RANK", nnjit.LimitError):
        nnapi.Model().add_operand("TENSOR_FLOAT32", [1] * 17)
    inner = build_binary_model()
    monkeypatch.setenv("NNJIT_MAX_NESTING", "0")
    with expect_error("NNJIT_MAX_NESTING", nnjit.LimitError):
        add_model_reference(nnapi.Model(), inner)
    monkeypatch.setenv("NNJIT_MAX_OPERATORS", "0")
    with expect_error("NNJIT_MAX_OPERATORS", nnjit.LimitError):
        build_binary_model()


def test_unknown_sizes_and_ranks(backend):
    for dims, shapes in (([0, 2], [(1, 2), (5, 2), (0, 2)]), ([], [(3,), (2, 3, 4)])):
        compiled = build_binary_model(dims=dims).compile(backend=backend)
        for shape in shapes:
            x = np.ones(shape, np.float32)
            np.testing.assert_array_equal(compiled.run(x, x)[0], 2 * x, strict=True)


def test_result_must_match_its_declared_shape(backend):
    model, (x,) = create_model_with_vectors(1)
    finish_model(model, [x], [add_arithmetic(model, "ADD", x, x, [3])])
    with expect_error("result shape [2] does not match operand 1 (TENSOR_FLOAT32[3])"):
        model.compile(backend=backend).run(np.float32([1, 2]))


def test_required_input_cannot_be_omitted(backend):
    with expect_error("input 1 (right, operand 1 (TENSOR_FLOAT32[4])) is required", nnjit.InputError):
        build_binary_model().compile(backend=backend).run(np.zeros(4, np.float32), None)
    model, (x,) = create_model_with_vectors(1)
    finish_model(model, [x], [add_arithmetic(model, "ADD", x, add_constant(model, "TENSOR_FLOAT32", None, [2]), [2])])
    with expect_error("is required, but has no value"):
        model.compile(backend=backend)


def test_option_may_be_an_input(backend):
    model, (x, y) = create_model_with_vectors(2)
    activation = model.add_operand("INT32")
    model.add_operation("ADD", [x, x, activation], [y])
    compiled = finish_model(model, [x, activation], [y]).compile(backend=backend)
    for code, expected in ((0, [-8, 8]), (3, [0, 6]), (0, [-8, 8])):
        assert compiled.run(np.float32([-4, 4]), np.int32(code))[0].tolist() == expected
    with expect_error("must be a FuseCode", nnjit.Error):
        compiled.run(np.float32([-4, 4]), np.int32(4))


def test_compiled_model_pickles(backend):
    copy = pickle.loads(pickle.dumps(build_binary_model("MUL").compile(backend=backend)))
    assert copy.run(np.float32([1, 2, 3, 4]), np.float32([2, 2, 2, 2]))[0].tolist() == [2, 4, 6, 8]


def test_timeout_may_be_a_numpy_number():
    with pytest.raises(nnjit.DeadlineError), nnapi.time_limits(timeout=np.int64(0)):
        pass
