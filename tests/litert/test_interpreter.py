"""nnjit's Interpreter, compared with LiteRT's."""

import os
import subprocess
import sys
import tracemalloc

import litert_models as models
import numpy as np
import pytest

import nnjit
from nnjit.litert import Interpreter, InterpreterWithCustomOps, shapes
from nnjit.tflite import custom_operator
from support import (
    Constant,
    Input,
    Output,
    Subgraph,
    assert_same,
    create_litert_interpreter,
    operator,
    random,
    write_model,
    write_operator_model,
)
from support.compare import invoke
from support.sparse import make_sparse_constant

X = random((1, 6), "int8")


@pytest.mark.parametrize("allocate", [False, True])
@pytest.mark.parametrize("model", [models.build_classifier, models.build_rnn, models.build_shared_variable_model])
def test_details(compare_with_litert, model, allocate):
    def get_all_details(interpreter):
        subgraphs = range(interpreter.num_subgraphs())
        tensors = [[x for x in interpreter.get_tensor_details(n) if x["name"][:1].islower()] for n in subgraphs]
        io_details = interpreter.get_input_details(), interpreter.get_output_details()
        return tensors, io_details, interpreter.get_signature_list(), interpreter._get_ops_details()

    compare_with_litert(model(), get_all_details, allocate)


def test_details_of_sparse_and_blockwise_constants(compare_with_litert):
    blockwise = Constant(random((2, 8), "int8", -8, 7), "int4", scale=random((2, 2), "float16"), block_size=4)
    sparse = make_sparse_constant(np.eye(4, dtype=np.float32), (1, 2))
    compare_with_litert(write_model([], [blockwise, sparse]), lambda interpreter: interpreter.get_tensor_details())


def test_resize(compare_with_litert):
    def run_scenario(interpreter):
        observed = []
        for batch in (3, 1, 5):
            interpreter.resize_tensor_input(0, [batch, 6], strict=True)
            observed.append(interpreter.get_input_details())
            interpreter.allocate_tensors()
            observed += [interpreter.get_output_details(), invoke(interpreter, [random((batch, 6), "int8")])]
        return observed, invoke(interpreter, [random((2, 2, 6), "int8")])

    compare_with_litert(models.build_classifier(), run_scenario)


@pytest.mark.parametrize("output_shape", [(3, 4), (7, 7)], ids=["consistent", "inconsistent"])
def test_resize_output(compare_with_litert, output_shape):
    def run_scenario(interpreter):
        invoke(interpreter, [X])
        interpreter.resize_tensor_input(1, [4, 6])  # a constant, to the shape that it has
        interpreter.resize_tensor_input(3, output_shape)
        observed = [interpreter.get_output_details()]
        with pytest.raises(RuntimeError, match="not ready"):
            interpreter.invoke()
        interpreter.resize_tensor_input(0, [3, 6])
        interpreter.allocate_tensors()
        return observed, interpreter.get_output_details(), invoke(interpreter, [random((3, 6), "int8")])

    compare_with_litert(models.build_classifier(), run_scenario)


@pytest.mark.parametrize("convert_index", [np.array, np.int32, np.uint8])
def test_numpy_indices(compare_with_litert, convert_index):
    def run_scenario(interpreter):
        input_index, output_index = convert_index(0), convert_index(3)
        interpreter.resize_tensor_input(input_index, np.array([2, 6], object))
        interpreter.allocate_tensors()
        interpreter.set_tensor(input_index, random((2, 6), "int8"))
        interpreter.invoke()
        return (
            interpreter.get_tensor(output_index, convert_index(0)),
            interpreter.tensor(output_index)().copy(),
            interpreter._get_op_details(convert_index(1)),
            interpreter._get_tensor_details(output_index, convert_index(0)),
        )

    compare_with_litert(models.build_classifier(), run_scenario)


@pytest.mark.parametrize("run_count", [0, 1, 2])
def test_written_output_persists_until_next_run(compare_with_litert, run_count):
    def run_scenario(interpreter):
        for _ in range(run_count):
            invoke(interpreter, [X])
        interpreter.set_tensor(2, random((1, 4), "int8"))
        observed = [interpreter.get_tensor(2)]
        interpreter.set_tensor(3, random((1, 4)))
        observed.append(interpreter.get_tensor(3))
        interpreter.tensor(3)()[0, 1] = 9
        return observed, interpreter.get_tensor(3), invoke(interpreter, [X])

    compare_with_litert(models.build_classifier(), run_scenario)


def test_compressed_zero_points(compare_with_litert):
    details = compare_with_litert(
        models.build_classifier(),
        lambda interpreter: interpreter._get_tensor_details(1, 0),
        experimental_compress_quantization_zero_points=True,
    )
    assert details["quantization_parameters"]["zero_points"].tolist() == [0]


def test_data_dependent_output_shape(compare_with_litert):
    def run_scenario(interpreter):
        return [(invoke(interpreter, [random((7,), seed=n)]), interpreter.get_output_details()) for n in range(3)]

    compare_with_litert(models.build_where_model(), run_scenario)


def test_set_tensor_and_get_tensor_copy(compare_with_litert):
    def run_scenario(interpreter):
        x = X.copy()
        interpreter.set_tensor(0, x)
        x[:] = 0
        interpreter.invoke()
        interpreter.get_tensor(3)[:] = 0
        return [interpreter.get_tensor(index) for index in (1, 3)]

    compare_with_litert(models.build_classifier(), run_scenario)


def test_live_view_blocks_invoke(compare_with_litert):
    def run_scenario(interpreter):
        x, y = interpreter.tensor(0), interpreter.tensor(3)
        x()[0] = X[0]
        interpreter.invoke()
        row = y()[0]
        assert not interpreter._safe_to_run()
        with pytest.raises(RuntimeError):
            interpreter.invoke()
        result = row.copy()
        del row
        assert interpreter._safe_to_run()
        interpreter.invoke()
        return result

    assert compare_with_litert(models.build_classifier(), run_scenario).any()


def test_preserve_all_tensors(compare_with_litert):
    def run_scenario(interpreter):
        invoke(interpreter, [X])
        return [interpreter.get_tensor(index) for index in range(4)]

    compare_with_litert(models.build_classifier(), run_scenario, experimental_preserve_all_tensors=True)


def test_intermediate_tensors_are_recomputed_on_demand(backend):
    actual = Interpreter(model_content=models.build_classifier(), backend=backend)
    expected = create_litert_interpreter(models.build_classifier(), experimental_preserve_all_tensors=True)
    for interpreter in (actual, expected):
        interpreter.allocate_tensors()
    for x in (X, X[:, ::-1], random((3, 6), "int8")):
        assert_same(invoke(actual, [x]), invoke(expected, [x]))
        assert_same([actual.get_tensor(2)], [expected.get_tensor(2)])


def test_intermediate_tensors_of_stateful_model_are_rejected(backend):
    interpreter = Interpreter(model_content=models.build_accumulator("ADD"), backend=backend)
    interpreter.allocate_tensors()
    interpreter.invoke()
    with pytest.raises(ValueError, match="experimental_preserve_all_tensors"):
        interpreter.get_tensor(2)


def test_intermediate_tensors_of_random_model_are_rejected(backend):
    noise = operator("RANDOM_UNIFORM", [[8]], Output("float32", (8,), name="noise"))
    model = write_model([], [operator("NEG", [noise], Output("float32", (8,)))])
    interpreter = Interpreter(model_content=model, backend=backend)
    interpreter.allocate_tensors()
    interpreter.invoke()
    (index,) = [details["index"] for details in interpreter.get_tensor_details() if details["name"] == "noise"]
    with pytest.raises(ValueError, match="experimental_preserve_all_tensors"):
        interpreter.get_tensor(index)


@pytest.mark.parametrize("convert_input", [np.asarray, memoryview])
def test_intermediate_tensors_are_not_recomputed_from_newer_inputs(backend, convert_input):
    interpreter = Interpreter(model_content=models.build_classifier(), backend=backend)
    interpreter.allocate_tensors()
    invoke(interpreter, [X])
    expected = interpreter.get_tensor(2)
    interpreter.set_tensor(0, convert_input(-X))
    assert_same([interpreter.get_tensor(2)], [expected])
    interpreter.invoke()
    interpreter.set_tensor(0, convert_input(X))
    with pytest.raises(ValueError, match="an input has changed since invoke"):
        interpreter.get_tensor(2)


def test_set_constant(compare_with_litert):
    def run_scenario(interpreter):
        x = [random((2, 3))]
        observed = [invoke(interpreter, x), invoke(interpreter, x)]
        interpreter.set_tensor(1, random((4, 3), seed=1))
        with pytest.raises(ValueError, match="tensor"):
            interpreter.set_tensor(1, random((3, 4)))
        return observed, interpreter.get_tensor(1), invoke(interpreter, x), invoke(interpreter, x)

    compare_with_litert(models.build_rnn(), run_scenario)


def test_model_with_modified_constant_is_not_cached(backend):
    model, _ = write_operator_model("MUL", [Input([1.0]), [2.5]], Output("float32"))
    for factor in (7.0, None, 9.0):
        interpreter = Interpreter(model_content=model, backend=backend)
        if factor:
            interpreter.set_tensor(1, np.float32([factor]))
        interpreter.allocate_tensors()
        assert invoke(interpreter, [np.float32([1])]) == [factor or 2.5]


def test_scalars_and_strings(compare_with_litert):
    x = Input(np.float32(2))
    compare_with_litert(
        write_model([x], [operator("NEG", [x], Output("float32"))]), lambda interpreter: invoke(interpreter, [x.value])
    )
    model, _ = write_operator_model("GATHER", [Input(np.array([b"", b""], object)), [1]], Output("string"))
    compare_with_litert(
        model, lambda interpreter: (invoke(interpreter, [np.array(["a", "né"])]), interpreter.get_input_details())
    )


STRING_IDENTITY = write_model([text := Input(np.array(b"", object), name="text")], [text], signatures={"echo": None})


@pytest.mark.parametrize("allocate", [False, True])
def test_scalar_string_keeps_trailing_nuls(compare_with_litert, allocate):
    def run_scenario(interpreter):
        interpreter.set_tensor(0, np.array(b"ab\0\0"))
        return interpreter.get_tensor(0), interpreter.get_signature_runner()(text=np.array(b"\0c\0"))

    stored, outputs = compare_with_litert(STRING_IDENTITY, run_scenario, allocate)
    assert [array.item() for array in (stored, *outputs.values())] == [b"ab\0\0", b"\0c\0"]


@pytest.mark.parametrize("value", [b"ab\0", [b"a\0", b""]])
def test_python_bytes_keep_trailing_nuls(value):
    (output,) = Interpreter(model_content=STRING_IDENTITY).get_signature_runner()(text=value).values()
    assert output.tolist() == value


def test_repeated_shape_is_not_traced_again(compare_with_litert, backend, monkeypatch, tmp_path):
    monkeypatch.setenv("NNJIT_CACHE_DIR", str(tmp_path))
    traced_shapes, trace_shapes = [], shapes.trace_shapes
    monkeypatch.setattr(
        shapes, "trace_shapes", lambda *arguments: traced_shapes.append(arguments[1]) or trace_shapes(*arguments)
    )

    def run_scenario(interpreter):
        runner = interpreter.get_signature_runner()
        return [(runner(x=random((rows, 6), "int8")), runner.get_output_details()) for rows in (2, 3, 2, 3)]

    compare_with_litert(models.build_classifier(), run_scenario, allocate=False)
    # The native back end has a plan that computes the shapes, once it has run.
    assert traced_shapes == [[(2, 6)], [(3, 6)]][: 1 if backend == "native" else 2]


@pytest.mark.parametrize("convert_path", [os.fsencode, os.fspath, lambda path: path])
def test_model_path_types(convert_path, tmp_path):
    path = tmp_path / "modèle.tflite"
    path.write_bytes(models.build_classifier())
    assert list(Interpreter(convert_path(path)).get_signature_list()) == ["serve"]


def test_subclass_may_use_any_private_name_that_litert_does_not():
    model = models.build_classifier()
    reference = create_litert_interpreter(model)
    reference.allocate_tensors()
    interpreter = Interpreter(model_content=model)
    private_names = set(dir(interpreter)) - set(dir(reference))
    assert private_names == {"_nnjit_session"}

    class Classifier(Interpreter):
        def __init__(self):
            super().__init__(model_content=model)
            self._model = self._session = self._state = self._threads = "application data"

    classifier = Classifier()
    classifier.allocate_tensors()
    assert_same(invoke(classifier, [X]), invoke(reference, [X]))
    assert_same([classifier.get_signature_runner()(x=X)["y"]], invoke(reference, [X]))


def test_interpreter_with_custom_ops_uses_registered_operators(backend, monkeypatch):
    model, _ = write_operator_model("Double", [Input(X)], Output("int8"))
    options = {"custom_op_registerers": ["RegisterDouble"], "model_content": model, "backend": backend}
    with pytest.raises(RuntimeError, match="Double"):
        InterpreterWithCustomOps(**options).allocate_tensors()
    monkeypatch.setattr("nnjit.frontend.overrides.CUSTOM_OPERATORS", {})
    custom_operator("Double")(lambda _, x: x + x)
    interpreter = InterpreterWithCustomOps(**options)
    interpreter.allocate_tensors()
    assert_same(invoke(interpreter, [X]), [X + X])


def test_interpreter_does_not_import_litert(tmp_path):
    (tmp_path / "model.tflite").write_bytes(models.build_classifier())
    script = """
import sys
sys.modules["ai_edge_litert"] = None
from nnjit.litert import Interpreter
interpreter = Interpreter("model.tflite", backend="reference")
interpreter.allocate_tensors()
interpreter.invoke()
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_get_tensor_copies_large_result():
    model, (x,) = write_operator_model("NEG", [Input(random((64, 256)))], Output("float32"))
    interpreter = Interpreter(model_content=model)
    interpreter.allocate_tensors()
    (first,) = invoke(interpreter, [x])
    assert_same([first], [-x])
    assert first.flags.c_contiguous
    first[:] = 0
    assert_same([interpreter.get_tensor(interpreter.get_output_details()[0]["index"])], [-x])


def test_get_tensor_of_other_subgraph(compare_with_litert):
    x, y = Input(random((3,)), name="x"), Input(random((3,)), name="y")
    negate = Subgraph([y], [operator("NEG", [y], Output("float32", (3,), name="negated"))])
    model = write_model([x], [operator("ABS", [x], Output("float32", (3,)))], signatures={"abs": None, "neg": negate})

    def run_scenario(interpreter):
        invoke(interpreter, [x.value])
        runner = interpreter.get_signature_runner("neg")
        runner(y=y.value)
        return interpreter.get_tensor(runner.get_output_details()["negated"]["index"], runner._subgraph_index)

    assert_same([compare_with_litert(model, run_scenario)], [-y.value])


@pytest.mark.parametrize(("num_threads", "expected"), [(None, 1), (3, 3)])
def test_num_threads(num_threads, expected):
    interpreter = Interpreter(model_content=models.build_classifier(), num_threads=num_threads)
    interpreter.allocate_tensors()
    assert interpreter._nnjit_session.main.compiled.threads == expected


def test_shape_inference_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(shapes, "_MAX_CACHED_RESULTS", 2)
    inference = shapes.ShapeInference(nnjit.load(models.build_classifier()).program)
    first, second, _ = (inference.infer([(rows, 6)], {}) for rows in (1, 2, 3))
    assert inference.infer([(2, 6)], {}) is second
    assert inference.infer([(1, 6)], {}) is not first


def build_large_sum():
    a, b = (Input(random((1, 1 << 16)), name=name, signature=[-1, 1 << 16]) for name in "ab")
    total = operator("ADD", [a, b], Output("float32", (1, 1 << 16), name="total"))
    return write_model([a, b], [total], signatures={"add": None}), a.value, b.value


def test_signature_runner_copies_no_large_tensor():
    data, a, b = build_large_sum()
    runner = Interpreter(model_content=data).get_signature_runner()
    runner(a=a, b=b)
    tracemalloc.start()
    total = runner(a=a, b=b)["total"]
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert a.nbytes <= peak_bytes < 1.1 * a.nbytes
    assert all(x is y for x, y in zip(runner._subgraph.input_buffers, (a, b), strict=True))
    np.testing.assert_array_equal(runner(a=total, b=b)["total"], a + b + b)
    np.testing.assert_array_equal(total, a + b)


def test_interpreter_never_writes_to_the_arrays_of_a_signature_runner(backend):
    data, a, b = build_large_sum()
    interpreter, expected_a = Interpreter(model_content=data, backend=backend), a.copy()
    total = interpreter.get_signature_runner()(a=a, b=b)["total"]
    assert_same([interpreter.get_tensor(index) for index in (1, 2)], [b, total])
    interpreter.set_tensor(0, b)
    interpreter.invoke()
    assert_same([interpreter.get_tensor(2), a, total], [b + b, expected_a, a + b])
    rows = np.concatenate([a, b])
    assert_same([interpreter.get_signature_runner()(a=rows, b=b)["total"]], [rows + b])
    interpreter.resize_tensor_input(0, a.shape)
    interpreter.allocate_tensors()
    interpreter.tensor(0)()[...] = 0
    interpreter.invoke()
    assert_same([interpreter.get_tensor(2), rows[:1]], [b, expected_a])
    with pytest.raises(ValueError, match=r"is float32\[1, 65536\], not float64"):
        interpreter.get_signature_runner()(a=a.astype(np.float64), b=b)


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_tensors_are_copied_whole_at_any_relative_address_and_layout(backend):
    shape = (3, 2500)
    model, _ = write_operator_model("NEG", [Input(random(shape))], [Output("float32")])
    interpreter = Interpreter(model_content=model, backend=backend)
    interpreter.allocate_tensors()
    (source,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()
    address, memory = interpreter.tensor(source["index"])().ctypes.data, random((20_000,))
    starts = [(address - distance - memory.ctypes.data) % 4096 // 4 for distance in (0, 4, 16, 60, 64)]
    values = [memory[start:][:7500].reshape(shape) for start in starts]
    for value in [*values, memory[:15_000:2].reshape(shape), np.asfortranarray(values[0])]:
        interpreter.set_tensor(source["index"], value)
        interpreter.invoke()
        interpreter.get_tensor(result["index"]).fill(0)
        assert_same([interpreter.get_tensor(x["index"]) for x in (source, result)], [value, -value])
    for invalid in (values[0].reshape(2500, 3), values[0].ravel(), values[0].view(np.int32), None):
        with pytest.raises(ValueError, match="float32"):
            interpreter.set_tensor(source["index"], invalid)


def test_the_native_copy_takes_a_source_that_overlaps_its_destination():
    model, _ = write_operator_model("NEG", [Input(random((1,)))], [Output("float32")])
    memory = random((3000,))
    expected = memory[:-4].copy()
    assert nnjit.load(model).compile().runtime_library.try_copy_into(memory[4:], memory[:-4])
    assert_same([memory[4:]], [expected])
