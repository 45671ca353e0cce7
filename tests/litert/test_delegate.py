"""The delegate inside LiteRT's Interpreter."""

import ctypes
import gc
import json

import litert_models as models
import numpy as np
import pytest

import nnjit
from nnjit.litert import delegate, delegation, host, host_options, kernel, partitioning, shapes
from nnjit.tflite import custom_operator, read_model, schema
from nnjit.tflite.registry import OPERATOR_REGISTRY
from support import (
    Constant,
    Input,
    Output,
    Subgraph,
    assert_same,
    create_litert_interpreter,
    operator,
    random,
    run_nnjit,
    write_model,
    write_operator_model,
)
from support.compare import invoke
from support.sparse import make_sparse_constant

X = random((2, 3))


@pytest.fixture
def unsupported_add(monkeypatch):
    """Make ADD an operator that LiteRT implements and nnjit does not."""
    monkeypatch.delitem(OPERATOR_REGISTRY, "ADD")


def create_delegated_interpreter(model, kernels="BUILTIN_REF", **options):
    nnjit_delegate = delegate(**options)
    interpreter = create_litert_interpreter(model, kernels, experimental_delegates=[nnjit_delegate])
    interpreter.allocate_tensors()
    return interpreter, nnjit_delegate


def compare_with_litert(model, runs, backend, kernels="BUILTIN_REF"):
    """Compare LiteRT with and without the delegate, and return the names of the operators left to LiteRT."""
    interpreter, nnjit_delegate = create_delegated_interpreter(model, kernels, backend=backend)
    reference = create_litert_interpreter(model, kernels)
    reference.allocate_tensors()
    for inputs in runs:
        assert_same(invoke(interpreter, inputs), invoke(reference, inputs))
    assert nnjit_delegate.report.taken
    return {decision.operator for decision in nnjit_delegate.report.left}


@pytest.mark.parametrize("kernels", ["BUILTIN_REF", "AUTO"])
def test_resize(backend, kernels):
    runs = [[random(shape, "int8")] for shape in [(1, 6), (4, 6), (1, 6), (2, 3, 6)]]
    interpreter, nnjit_delegate = create_delegated_interpreter(models.build_classifier(), kernels, backend=backend)
    reference = create_litert_interpreter(models.build_classifier())
    reference.allocate_tensors()
    for inputs in runs:
        assert_same(invoke(interpreter, inputs), invoke(reference, inputs))
    assert str(nnjit_delegate.report).startswith("nnjit took 2 of 2 nodes, in 1 partition")


def test_data_dependent_output_shape(backend):
    assert not compare_with_litert(models.build_where_model(), [[random((7,), seed=n)] for n in range(4)], backend)


def test_repeated_shape_is_not_traced_again(backend, monkeypatch, tmp_path):
    monkeypatch.setenv("NNJIT_CACHE_DIR", str(tmp_path))
    traced_shapes, trace_shapes = [], shapes.trace_shapes
    monkeypatch.setattr(
        shapes, "trace_shapes", lambda *arguments: traced_shapes.append(arguments[1]) or trace_shapes(*arguments)
    )
    assert not compare_with_litert(
        models.build_classifier(), [[random((rows, 6), "int8")] for rows in (2, 1, 2, 1)], backend
    )
    assert traced_shapes == [[(1, 6)], [(2, 6)]]


def test_variable_tensors_stay_in_litert_memory(backend):
    assert not compare_with_litert(models.build_rnn(), [[X]] * 3, backend)
    interpreter, _ = create_delegated_interpreter(models.build_rnn(), backend=backend)
    first_result = invoke(interpreter, [X])
    assert_same([interpreter.get_tensor(4)], first_result)
    interpreter.reset_all_variables()
    assert_same(invoke(interpreter, [X]), first_result)


def test_variables_shared_by_signatures_are_not_delegated(backend):
    left = compare_with_litert(models.build_shared_variable_model(), [[random((2,))]] * 3, backend)
    assert left == {"CALL_ONCE", "VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE"}


@pytest.mark.parametrize("operator_name", ["ADD", "CONCATENATION"])
def test_exclusive_variables_are_delegated(backend, operator_name):
    """A resize, or each concatenation, changes the variable's shape."""
    runs = [[random((rows, 3), seed=n)] for n, rows in enumerate([1, 1, 1, 4, 4, 4, 1, 1])]
    for _ in "compiled", "from the cache":
        assert not compare_with_litert(models.build_accumulator(operator_name), runs, backend)
    assert not compare_with_litert(models.build_accumulator(operator_name), runs[3:], backend)


@pytest.mark.usefixtures("unsupported_add")
def test_variables_are_not_delegated_in_partial_subgraph(backend):
    interpreter, nnjit_delegate = create_delegated_interpreter(models.build_accumulator("ADD"), "AUTO", backend=backend)
    assert_same([invoke(interpreter, [X[:1]])[0] for _ in range(2)], [1 + X[:1], 1 + 2 * X[:1]])
    assert "'READ_VARIABLE': resource variables stay in LiteRT because LiteRT also runs node" in str(
        nnjit_delegate.report
    )


def test_variables_when_each_node_is_a_partition(backend):
    nnjit_delegate = delegate(backend=backend)
    interpreter = create_litert_interpreter(
        models.build_accumulator("ADD"), experimental_delegates=[nnjit_delegate], experimental_preserve_all_tensors=True
    )
    interpreter.allocate_tensors()
    assert_same([invoke(interpreter, [X])[0] for _ in range(4)], [1 + n * X for n in range(1, 5)])
    assert len(nnjit_delegate.report.partitions) == len(nnjit_delegate.report.taken) > 1


def test_shared_delegate_keeps_variables_per_interpreter(backend):
    nnjit_delegate = delegate(backend=backend, fallback=False)
    for _ in range(4):  # each interpreter may reuse the address of the previous one
        interpreter = create_litert_interpreter(
            models.build_accumulator("ADD"), experimental_delegates=[nnjit_delegate]
        )
        interpreter.allocate_tensors()
        assert_same(invoke(interpreter, [X]), [1 + X])
        del interpreter


def test_variables_survive_delegate_reapplication(backend, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(host, "ALLOW_DYNAMIC_TENSORS", 0)
        interpreter, nnjit_delegate = create_delegated_interpreter(
            models.build_accumulator("ADD", (1, 3)), backend=backend
        )
    (original_partition,) = nnjit_delegate.report.partitions
    invoke(interpreter, [X[:1]])
    assert_same(invoke(interpreter, [X]), [1 + X[:1] + X])
    assert nnjit_delegate.report.partitions[0] is not original_partition


def test_counting_subgraphs_reports_no_error_to_litert(backend):
    interpreter, _ = create_delegated_interpreter(models.build_accumulator("ADD"), backend=backend)
    interpreter.resize_tensor_input(0, [2, 2])
    with pytest.raises(RuntimeError, match=r"^nnjit: ADD"):
        interpreter.allocate_tensors()


@pytest.mark.parametrize("model", [models.build_rnn(), models.build_accumulator("ADD")], ids=["tensor", "resource"])
def test_only_the_first_run_enters_python(model, monkeypatch):
    python_calls, original_invoke = [], kernel.DelegateKernel.invoke
    monkeypatch.setattr(
        kernel.DelegateKernel, "invoke", lambda *arguments: python_calls.append(original_invoke(*arguments))
    )
    shape = read_model(model).subgraphs[0].tensors[0].shape
    assert not compare_with_litert(model, [[random(shape, seed=n)] for n in range(5)], "native")
    assert len(python_calls) == 1


def test_failed_assertion_in_native_run_is_reported():
    model, _ = write_operator_model("GATHER", [X, Input([0])], Output("float32"))
    interpreter, _ = create_delegated_interpreter(model)
    for _ in range(2):
        assert_same(invoke(interpreter, [np.int32([1])]), [X[1:]])
        with pytest.raises(RuntimeError, match=r"GATHER \(operator 0\).*7"):
            invoke(interpreter, [np.int32([7])])


def test_loop_body_is_delegated(backend):
    x, y, z = Input(X), Input(X), Input(X)
    rows = operator("SLICE", [operator("SHAPE", [y], Output("int32"), out_type="int32"), [0], [1]], Output("int32"))
    is_short = operator("LESS", [rows, [9]], Output("bool", (1,)))
    body = Subgraph([z], [operator("CONCATENATION", [z, z], Output("float32"))])
    loop_output = operator(
        "WHILE", [x], Output("float32", (2, 3)), cond_subgraph_index=Subgraph([y], [is_short]), body_subgraph_index=body
    )
    model = write_model([x], [operator("NEG", [loop_output], Output("float32"))])
    assert compare_with_litert(model, [[X], [X[:1]]], backend) == {"WHILE"}


def test_sparse_and_packed_weights(backend):
    weights = make_sparse_constant(np.eye(4, dtype=np.float32), (1, 2))
    packed = Constant(random((3, 3), "int8", -8, 7), "int4", scale=0.5)
    outputs = [operator("DENSIFY", [weights], Output("float32")), operator("DEQUANTIZE", [packed], Output("float32"))]
    assert not compare_with_litert(write_model([], outputs), [[]], backend)


def test_weights_with_block_shape_are_not_delegated(backend):
    weights = Constant(random((4, 6), "int8"), scale=random((2, 2), "float32", 0.01, 0.1), block_shape=(2, 4))
    x = Input(random((3, 6)))
    y = operator("FULLY_CONNECTED", [operator("NEG", [x], Output("float32", (3, 6))), weights], Output("float32"))
    assert compare_with_litert(write_model([x], [y]), [[x.value]], backend) == {"FULLY_CONNECTED"}


def build_abs_add_neg_model():
    x = Input(X)
    doubled = operator("ADD", [operator("ABS", [x], Output("float32", X.shape)), x], Output("float32", X.shape))
    return write_model([x], [operator("NEG", [doubled], Output("float32"))])


@pytest.mark.parametrize("kernels", ["BUILTIN_WITHOUT_DEFAULT_DELEGATES", "AUTO"])
@pytest.mark.usefixtures("unsupported_add")
def test_unsupported_node_falls_back_to_litert(backend, kernels):
    assert compare_with_litert(build_abs_add_neg_model(), [[X], [random((5, 3))]], backend, kernels) == {"ADD"}


@pytest.mark.usefixtures("unsupported_add")
def test_report_profile_and_dump(backend, tmp_path):
    interpreter, nnjit_delegate = create_delegated_interpreter(
        build_abs_add_neg_model(), "AUTO", backend=backend, profile=True, dump=tmp_path
    )
    invoke(interpreter, [X])
    assert "left node 1, 'ADD': nnjit does not support ADD" in str(nnjit_delegate.report)
    assert [
        (partition.nodes, partition.runs, partition.seconds > 0) for partition in nnjit_delegate.report.partitions
    ] == [
        ((0,), 1, True),
        ((2,), 1, True),
    ]
    assert "neg" in (tmp_path / "partition-1.txt").read_text()


def test_dump_of_partition_with_variables(backend, tmp_path):
    create_delegated_interpreter(models.build_rnn(), backend=backend, dump=tmp_path)
    assert (tmp_path / "partition-0.txt").read_text().startswith("graph(%0: float32[2, 3], %1: float32[2, 4])")


@pytest.mark.usefixtures("unsupported_add")
def test_disabled_fallback_raises(backend):
    with pytest.raises(RuntimeError, match=r"(?s)fallback=False.*ADD"):
        create_delegated_interpreter(build_abs_add_neg_model(), "AUTO", backend=backend, fallback=False)


def test_node_that_fails_to_lower_is_not_delegated(backend):
    model, _ = write_operator_model("ADD", [Input(X), Input(X.T)], Output("float32"))
    nnjit_delegate = delegate(backend=backend)
    create_litert_interpreter(model, experimental_delegates=[nnjit_delegate])
    assert "do not broadcast" in nnjit_delegate.report.left[0].reason


def test_custom_operator_unknown_to_litert(backend, monkeypatch):
    monkeypatch.setattr("nnjit.frontend.overrides.CUSTOM_OPERATORS", {})
    custom_operator("Repeat")(lambda operator, x: np.repeat(x, operator.options["times"]))
    interpreter, _ = create_delegated_interpreter(
        write_operator_model("Repeat", [Input(X)], Output("float32"), times=2)[0], backend=backend
    )
    assert_same(invoke(interpreter, [X]), [np.repeat(X, 2)])


def test_error_message_is_not_a_format_string(backend, monkeypatch):
    monkeypatch.setattr("nnjit.frontend.overrides.CUSTOM_OPERATORS", {})
    custom_operator("100%s%n")(lambda _, x: x if x.any() else x[9])
    interpreter, _ = create_delegated_interpreter(
        write_operator_model("100%s%n", [Input(X)], Output("float32"))[0], backend=backend
    )
    with pytest.raises(RuntimeError, match=r"100%s%n \(operator 0\): the registered function raised IndexError"):
        invoke(interpreter, [0 * X])
    assert_same(invoke(interpreter, [X]), [X])


def test_kernels_are_freed_with_interpreter(backend):
    gc.collect()
    kernel_count = len(delegation._kernels)
    interpreter, _ = create_delegated_interpreter(models.build_classifier(), backend=backend)
    assert len(delegation._kernels) == kernel_count + 1
    del interpreter
    assert len(delegation._kernels) == kernel_count


def test_unexpected_struct_layout_is_rejected(backend, monkeypatch):
    fields = dict(host.Tensor._fields_)
    monkeypatch.setattr(host, "Tensor", host.define_struct("Longer", **fields, added=ctypes.c_void_p))
    with pytest.raises(RuntimeError, match=r"incompatible with LiteRT \d.*TfLiteTensor has an unexpected layout"):
        create_delegated_interpreter(models.build_classifier(), backend=backend)


def test_cache_directory_option(tmp_path):
    x = Input(random((3, 11)))
    model = write_model([x], [operator("LEAKY_RELU", [x], Output("float32"), alpha=0.4321)])
    interpreter, _ = create_delegated_interpreter(model, cache=tmp_path)
    invoke(interpreter, [x.value])
    assert list(tmp_path.iterdir())


def test_cache_key_distinguishes_models():
    for factor, activation in [(2.0, "NONE"), (3.0, "NONE"), (3.0, "RELU"), (2.0, "NONE")]:
        model, _ = write_operator_model(
            "MUL", [Input(X), [factor]], Output("float32"), fused_activation_function=activation
        )
        assert not compare_with_litert(model, [[X]], "native")


@pytest.mark.parametrize(
    "run",
    [lambda model: run_nnjit(model, [], "native"), lambda model: invoke(create_delegated_interpreter(model)[0], [])],
)
def test_random_seed_is_not_cached(run):
    model, _ = write_operator_model("RANDOM_UNIFORM", [[8]], Output("float32"))
    assert not np.array_equal(run(model), run(model))


def test_invalid_options():
    with pytest.raises(nnjit.InputError, match="threads"):
        delegate(threads=0)


def make_field_value(field, seed):
    """Return a valid value for `field` that depends on `seed`."""
    if field.names:
        names = ("int32", "int64") if "int32" in field.names else field.names
        return names[(seed + 1) % len(names)]
    return (3, 5) if field.follow else {"?": seed % 2 == 0, "f": seed + 0.5}.get(field.code, seed + 2)


@pytest.mark.parametrize(
    "name", sorted(schema.OPTIONS.keys() - partitioning._NEVER_DELEGATED.keys() - {"CALL_ONCE", "VAR_HANDLE"})
)
@pytest.mark.parametrize("start", [0, 1])
def test_options_from_litert_match_model_file(name, start, monkeypatch):
    fields = {key: field for key, field in schema.OPTIONS[name][1].fields.items() if key != "quant_spec"}
    options = {key: make_field_value(field, seed) for seed, (key, field) in enumerate(fields.items(), start)}
    model, _ = write_operator_model(name, [], Output("float32"), **options)
    observed_options = []

    def record_options(*arguments):
        observed_options.append(host_options.read_options(*arguments))
        raise nnjit.UnsupportedError("options recorded")

    monkeypatch.setattr(partitioning, "read_options", record_options)
    create_litert_interpreter(model, "AUTO", experimental_delegates=[delegate(backend="reference")])
    assert observed_options == [read_model(model).subgraphs[0].operators[0].options]


def test_arm_nn_operators_are_supported(shared):
    custom_names = {"AVERAGE_POOL_3D": "AveragePool3D", "MAX_POOL_3D": "MaxPool3D"}
    armnn_operators = json.loads((shared / "tflite/armnn_operators.json").read_text())["operators"]
    assert {
        custom_names.get(name, name) for name in armnn_operators
    } <= OPERATOR_REGISTRY.keys() - partitioning._NEVER_DELEGATED.keys()


def test_threads_option():
    interpreter, _ = create_delegated_interpreter(models.build_classifier(), threads=3)
    invoke(interpreter, [random((1, 6), "int8")])
    newest_kernel, _ = list(delegation._kernels.values())[-1]
    assert newest_kernel._compiled.threads == 3


def test_string_nodes_are_not_delegated(backend):
    words, x = Input(np.array([b"a", b"bc"], object)), Input(X)
    outputs = [operator("GATHER", [words, [1]], Output("string")), operator("NEG", [x], Output("float32"))]
    assert compare_with_litert(write_model([words, x], outputs), [[words.value, X]], backend) == {"GATHER"}


def test_int2_weights_are_not_delegated(backend):
    weights = Constant(random((4, 8), "int8", -2, 1), "int2", scale=0.5)
    model, _ = write_operator_model("FULLY_CONNECTED", [Input(random((1, 8))), weights, None], Output("float32"))
    nnjit_delegate = delegate(backend=backend)
    create_litert_interpreter(model, experimental_delegates=[nnjit_delegate])
    assert ["int2 weights" in decision.reason for decision in nnjit_delegate.report.left] == [True]


def test_variable_whose_handle_is_an_output_is_not_delegated(backend):
    x, handle = Input(X), operator("VAR_HANDLE", [], Output("resource"), shared_name="total")
    model = write_model([x], [handle], [operator("ASSIGN_VARIABLE", [handle, x], [])])
    nnjit_delegate = delegate(backend=backend)
    create_litert_interpreter(model, experimental_delegates=[nnjit_delegate])
    assert not nnjit_delegate.report.taken
    assert "a variable handle is passed between subgraphs" in str(nnjit_delegate.report)


def test_compressed_zero_points(backend):
    nnjit_delegate, inputs = delegate(backend=backend, fallback=False), [random((1, 6), "int8")]
    interpreter = create_litert_interpreter(
        models.build_classifier(),
        experimental_delegates=[nnjit_delegate],
        experimental_compress_quantization_zero_points=True,
    )
    interpreter.allocate_tensors()
    assert_same(invoke(interpreter, inputs), run_nnjit(models.build_classifier(), inputs, backend))


def test_untested_litert_version_warns(monkeypatch):
    monkeypatch.setattr("ai_edge_litert.__version__", "99.0")
    with pytest.warns(UserWarning, match=r"tested with LiteRT .*, not 99\.0"):
        host.load_api.__wrapped__()
