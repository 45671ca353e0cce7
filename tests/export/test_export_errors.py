"""Errors of an export, and of the calls to an exported library."""

import ctypes
import os

import numpy as np
import pytest
from export_support import (
    RawContext,
    assert_equal_arrays,
    export_model,
    import_module,
    write_accumulator_model,
    write_convolution_model,
    write_where_model,
)

import nnjit
from nnjit.export import files
from nnjit.ir.program import Operator, Program, TensorInfo
from nnjit.nnapi import ResultCode
from nnjit.tflite import custom_operator
from support import Input, Output, Subgraph, make_variable_handle, operator, random, write_model, write_operator_model
from support.nnapi_graphs import build_binary_model, build_counting_loop, make_float_inputs

X = random((2, 3))


def create_model(lower, dtype="float32", shape=(None,)):
    tensors = [TensorInfo(name, np.dtype(dtype), shape) for name in "xy"]
    return nnjit.Model(Program(tensors, [Operator("SAMPLE", 0, (0,), (1,), lower)], (0,), (1,)))


# At run time.


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Has a library whose inputs have the shape [?, 3], and whose outputs are their sum and their difference."""
    a, b = (Input(X, name=name, signature=[-1, 3]) for name in "ab")
    outputs = [operator(kind, [a, b], Output("float32", name=kind)) for kind in ("ADD", "SUB")]
    export_model(write_model([a, b], outputs), path := tmp_path_factory.mktemp("library"))
    return path


def test_result_codes_are_those_of_nnapi(directory):
    module = import_module(directory)
    codes = {code.name: getattr(module, code.name) for code in ResultCode if hasattr(module, code.name)}
    assert len(codes) == 6
    assert codes == {name: ResultCode[name] for name in codes}


def test_null_context(directory):
    context = RawContext(directory)
    context.address = None
    for suffix in ("run", "select_signature", "set_input_shape", "get_output", "set_loop_timeout"):
        assert context.call(suffix, None, None, None) == (ResultCode.UNEXPECTED_NULL, "context is NULL")
    context.call("reset")
    context.call("destroy")


@pytest.mark.parametrize(
    ("call", "code", "message"),
    [
        (("run", None, np.zeros(2)), 3, "inputs is NULL"),
        (("run", np.zeros(2), None), 3, "outputs is NULL"),
        (("select_signature", 1), 4, "signature index 1 is out of range [0, 1)"),
        (("set_input_shape", -1, 2, np.int64([2, 3])), 4, "input index -1 is out of range [0, 2)"),
        (("set_input_shape", 1, 1, np.int64([2])), 4, "input 1 must have rank 2, not 1"),
        (("set_input_shape", 1, 2, None), 3, "shape is NULL"),
        (("set_input_shape", 1, 2, np.int64([-1, 3])), 4, "axis 0 of input 1 has the negative size -1"),
        (("set_input_shape", 0, 2, np.int64([7, 4])), 4, "axis 1 of input 0 must have size 3, not 4"),
        (("get_output", 2, np.zeros(9)), 4, "output index 2 is out of range [0, 2)"),
        (("get_output", 0, None), 3, "output is NULL"),
    ],
)
def test_invalid_argument_changes_nothing(directory, call, code, message):
    context, outputs = RawContext(directory), [np.empty_like(X), np.empty_like(X)]
    assert context.call(*call) == (code, message)
    assert context.run([X, X * 2], outputs) == (0, "")
    assert_equal_arrays(outputs, [X + X * 2, -X])


def test_null_and_overlapping_buffers(directory):
    context, memory = RawContext(directory), np.zeros(30, np.float32)
    assert context.run([X, None], [memory, memory[6:]]) == (3, "inputs[1] is NULL")
    assert context.run([X, X], [None, memory]) == (3, "outputs[0] is NULL")
    assert context.run([X, X], [memory[5:], memory]) == (4, "outputs[1] overlaps outputs[0]")
    overlap = "outputs[0] overlaps inputs[1], but has another address or size"
    assert context.run([X, memory[5:]], [memory, memory[20:]]) == (4, overlap)
    assert context.run([memory, memory], [memory[6:], memory[12:]]) == (0, "")


@pytest.mark.parametrize("row_count", [2**30, 2**62, 2**63 - 1])
def test_shape_past_the_limits(directory, row_count):
    context = RawContext(directory)
    for index in range(2):
        assert context.call("set_input_shape", index, 2, np.int64([row_count, 3])) == (0, "")
    code, message = context.run([X, X], [X.copy(), X.copy()])
    assert (code, "limits on memory and work" in message) == (4, True)


@pytest.mark.parametrize(
    ("arrays", "named", "message"),
    [
        ((X,), {}, r"no array was given for input 1 \('b'\)"),
        ((X, X, X), {}, "no input 2"),
        ((X,), {"c": X}, r"no input 'c', or several; its inputs are \['a', 'b'\]"),
        ((X, X), {"a": X}, "input 'a' was given twice"),
        ((X, X.astype(np.float64)), {}, r"input 1 \('b'\) must have dtype float32, not float64"),
        ((X, X.astype(">f4")), {}, "must have dtype float32, not >f4"),
        ((X, X.tolist()), {}, "must be a NumPy array, not a list"),
        ((X, X.T), {}, "axis 1 of input 1 must have size 3, not 2"),
        ((X, X[0]), {}, "input 1 must have rank 2, not 1"),
    ],
)
def test_python_module_checks_inputs(directory, arrays, named, message):
    module = import_module(directory)
    with pytest.raises(module.Error, match=message):
        module.Model().run(*arrays, **named)


def test_python_module_checks_outputs_and_closing(directory):
    module = import_module(directory)
    with module.Model() as model:
        assert_equal_arrays(model.run(np.asfortranarray(X), X[::-1]), [X + X[::-1], X - X[::-1]])
        with pytest.raises(module.Error, match=r"output 1 \('SUB'\) must have shape \(2, 3\), not \(1, 3\)"):
            model.run_into([X, X], [X.copy(), X[:1].copy()])
        with pytest.raises(module.Error, match="must be a contiguous, writeable array"):
            model.run_into([X, X], [X.copy(), np.asfortranarray(X)])
    with pytest.raises(module.Error, match="the model is closed"):
        model.run(X, X)


def test_failed_check_has_the_message_of_the_jit_and_keeps_the_state(tmp_path):
    data, inputs = write_accumulator_model(), (np.int32([1, 2, 3, 4]), np.int32([-9]))
    export_model(data, tmp_path)
    module = import_module(tmp_path)
    with pytest.raises(nnjit.InputError) as expected:
        nnjit.load(data).compile().run(*inputs)
    model = module.Model()
    with pytest.raises(module.Error, match=r"GATHER \(operator \d\).*-9") as actual:
        model.run(*inputs)
    assert (str(actual.value), actual.value.code) == (str(expected.value), expected.value.code)
    assert model.select_signature("read").run()[0].item() == 100


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("uint8", 200), ("int16", 300), ("uint64", 2**63 + 1), ("float32", 1e20), ("float64", 1e300)],
)
def test_message_of_a_check_has_its_values_and_is_no_format(tmp_path, dtype, value):
    def lower(tracer, inputs):
        (x,) = inputs
        tracer.require(x <= 1, f"100%s%n: {{}} is one of {x.shape[0]} values", x)
        return inputs

    export_model(create_model(lower, dtype), tmp_path)
    module = import_module(tmp_path)
    with pytest.raises(module.Error) as caught:
        module.Model().run(np.array([0, value, 1], dtype))
    assert str(caught.value) == f"SAMPLE (operator 0): 100%s%n: {value} is one of 3 values"


def test_long_message_is_truncated(tmp_path):
    def lower(tracer, inputs):
        tracer.require(inputs[0] <= 1, ("a" * 500 + "{}") * 5, inputs[0])
        return inputs

    export_model(create_model(lower, shape=(1,)), tmp_path)
    context = RawContext(tmp_path)
    code, message = context.run([np.float32([2])], [np.float32([0])])
    assert (code, len(message), context.run([np.float32([1])], [np.float32([0])])) == (4, 1023, (0, ""))


def test_guard_on_data_is_reported_at_export_and_at_run_time(tmp_path):
    def lower(tracer, inputs):
        (size,) = tracer.read_sizes(inputs[0])
        return [inputs[0] + 1 if size <= 5 else inputs[0]]

    condition = "<size 0 of SAMPLE (operator 0)> <= 5"
    assert f"a run fails unless {condition}" in export_model(create_model(lower, "int32", (1,)), tmp_path).notes
    context, result = RawContext(tmp_path), np.int32([0])
    assert (context.run([np.int32([5])], [result]), result.item()) == ((0, ""), 6)
    code, message = context.run([np.int32([6])], [result])
    assert (code, message.endswith(condition)) == (4, True)


def test_loop_timeout(tmp_path):
    export_model(build_counting_loop(), tmp_path)
    assert "The default is 2 seconds" in (tmp_path / "model.h").read_text()
    context, result = RawContext(tmp_path), np.float32([0])
    assert context.call("set_loop_timeout", ctypes.c_uint64(10**7)) == (0, "")
    message = "WHILE (operator 0): loops ran for over 10000000 ns, which is the loop timeout"
    assert context.run(make_float_inputs(0, 0, 1), [result]) == (ResultCode.MISSED_DEADLINE_TRANSIENT, message)
    assert context.call("set_loop_timeout", ctypes.c_uint64(2**64 - 1)) == (0, "")
    assert (context.run(make_float_inputs(0, 1, 2e6), [result]), result.item()) == ((0, ""), 2e6)


# At export time.


def assert_export_fails(model, directory, error, message, **options):
    with pytest.raises(error, match=message):
        export_model(model, directory / "new" / "library", **options)
    assert not list(directory.iterdir())


def test_operators_that_need_python_are_named(tmp_path, monkeypatch):
    monkeypatch.setattr("nnjit.frontend.overrides.CUSTOM_OPERATORS", {})
    custom_operator("Double")(lambda _, x: x * 2)
    words, x = Input(np.array([b"a", b"b"], object)), Input(X)
    doubled = operator("Double", [operator("Double", [x], Output("float32"))], Output("float32"))
    model = write_model([words, x], [doubled, operator("GATHER", [words, [0]], Output("string"))])
    message = r"run in Python .*: Double \(operator 0\) and 1 more, GATHER \(operator 2\)$"
    assert_export_fails(model, tmp_path, nnjit.UnsupportedError, message)
    assert_export_fails(write_model([words], [words]), tmp_path, nnjit.UnsupportedError, "'t0' holds strings")


def test_operator_that_reads_an_input_at_compile_time_is_named(tmp_path):
    model, _ = write_operator_model("TRANSPOSE", [Input(X), Input([1, 0])], Output("float32"))
    assert_export_fails(model, tmp_path, nnjit.UnsupportedError, r"contents of an input .*: TRANSPOSE \(operator 0\)")


def test_branches_of_different_rank_are_named(tmp_path):
    x, y = Input(X), Input(X)
    flattened = Subgraph([x], [operator("RESHAPE", [x, [6]], Output("float32"))])
    options = {"then_subgraph_index": flattened, "else_subgraph_index": Subgraph([y], [y])}
    model, _ = write_operator_model("IF", [Input([True]), Input(X)], Output("float32"), **options)
    assert_export_fails(model, tmp_path, nnjit.UnsupportedError, r"run in Python.*: IF \(operator 0\)")


def test_variable_that_changes_shape_is_rejected(tmp_path):
    setup = Subgraph([], [], [operator("ASSIGN_VARIABLE", [make_variable_handle(), [1]], [])])
    call_once, handle = operator("CALL_ONCE", [], [], init_subgraph_index=setup), make_variable_handle()
    longer = operator("CONCATENATION", [operator("READ_VARIABLE", [handle], Output("int32")), [2]], Output("int32"))
    model = write_model([], [longer], [call_once, operator("ASSIGN_VARIABLE", [handle, longer], [])])
    assert_export_fails(model, tmp_path, nnjit.UnsupportedError, r"shape of a variable: ASSIGN_VARIABLE \(operator 4\)")


def test_size_that_an_operator_needs_exactly(tmp_path):
    model = create_model(lambda tracer, inputs: [inputs[0] * float(int(inputs[0].shape[0]))])
    assert_export_fails(model, tmp_path, nnjit.UnsupportedError, "exact size of axis 0 of input 0")
    result = export_model(model, tmp_path, example_shapes={0: [3]})
    assert "the library accepts only shapes with input0.shape[0] == 3" in result.notes
    assert_equal_arrays(import_module(tmp_path).Model().run(X[0]), [X[0] * 3])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "my-model"}, "name must be .* not 'my-model'"),
        ({"name": "../model"}, "name must be"),
        ({"name": "model\n"}, "name must be"),
        ({"name": "pthread"}, "'pthread' is reserved"),
        ({"name": "json"}, "'json' is reserved"),
        ({"name": "class"}, "'class' is reserved"),
        ({"target": "riscv64-linux-gnu"}, "target must be one of x86_64-linux-gnu, .* not 'riscv64-linux-gnu'"),
        ({"target": "aarch64-linux-gnu", "cpu": "Cortex-A76"}, "not one of LLVM's names .* such as cortex-a76"),
        ({"target": "x86_64-linux-gnu", "cpu": "cortex-a76"}, "is an aarch64 processor, but the target is x86_64"),
        ({"cpu": []}, "cpu must be a string or a non-empty list"),
        ({"signature": "decode"}, "no signature 'decode'"),
        ({"threads": 0}, "threads must be"),
        ({"threads": 10**6}, "threads must be at most 256"),
        ({"precision": "half"}, "precision must be"),
        ({"shapes": {"photo": (1, 9, 9, 16)}}, "no input 'photo'"),
        ({"shapes": {0: (1, -9, 9, 16)}}, "must contain only sizes or None"),
        ({"shapes": {0: (1, 9, 9, 5)}}, r"CONV_2D \(operator 0\).*\[\[1, 9, 9, 5\]\]"),
        ({"example_shapes": {0: (2, 9, 9, 16)}}, r"must give every size of \[1, None, None, 16\]"),
        ({"example_shapes": {0: (1, 1, 1, 16)}}, r"CONV_2D \(operator 0\)"),
    ],
)
def test_invalid_options(tmp_path, options, message):
    assert_export_fails(write_convolution_model(12, is_dynamic=True), tmp_path, nnjit.InputError, message, **options)


@pytest.mark.parametrize("file_name", ["model.h", "model.py", "libmodel.a", "libmodel.so"])
def test_file_that_is_not_from_an_export_is_kept(tmp_path, file_name):
    (path := tmp_path / file_name).write_bytes(data := write_where_model())
    with pytest.raises(nnjit.InputError, match=f"{file_name} exists and is not from nnjit export"):
        export_model(path, tmp_path)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], data)


def test_output_directory_that_is_the_model(tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(write_where_model())
    with pytest.raises(nnjit.InputError, match="is a file"):
        export_model(path, path)


def test_failed_write_leaves_no_files(tmp_path, monkeypatch):
    def write_until_disk_is_full(path, pieces):
        write_file(path, pieces)
        if path.suffix == ".a":
            raise OSError("No space left on device")

    write_file = files.write_file
    monkeypatch.setattr(files, "write_file", write_until_disk_is_full)
    assert_export_fails(write_where_model(), tmp_path, OSError, "No space")


def test_failed_link_keeps_the_previous_export(tmp_path, monkeypatch):
    options = {"directory": tmp_path / "library", "target": "aarch64-linux-gnu"}
    contents = {path: path.read_bytes() for path in export_model(write_where_model(), **options).paths}
    (linker := tmp_path / "aarch64-linux-gnu-gcc").write_text("#!/bin/sh\necho cannot find -lc >&2\nexit 1\n")
    linker.chmod(0o755)
    monkeypatch.setenv("PATH", os.fspath(tmp_path))
    with pytest.raises(nnjit.Error, match=r"(?s)exited with status 1.*--no-shared.*cannot find -lc"):
        export_model(build_binary_model(), **options)
    assert {path: path.read_bytes() for path in options["directory"].iterdir()} == contents


def test_export_without_a_linker_removes_the_previous_shared_library(tmp_path, monkeypatch):
    export_model(write_where_model(), tmp_path)
    monkeypatch.setenv("PATH", "")
    result = export_model(build_binary_model(), tmp_path)
    assert sorted(tmp_path.iterdir()) == sorted(result.paths)
    assert [path.name for path in result.paths] == ["model.h", "libmodel.a", "model.py"]
    assert "libmodel.so, which model.py needs, was not written: install " in result.notes[-1]
