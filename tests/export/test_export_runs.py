"""What an exported library computes: state, signatures, threads, shapes and aliasing."""

import os
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from export_support import (
    SOURCES,
    RawContext,
    assert_equal_arrays,
    export_model,
    import_module,
    run_program,
    write_accumulator_model,
    write_convolution_model,
    write_where_model,
)

import nnjit
from nnjit import nnapi
from nnjit.dispatch.host import detect_supported_targets
from nnjit.ir.program import Operator, Program, TensorInfo
from nnjit.support.cores import count_usable_cores
from support import (
    Constant,
    Input,
    Output,
    Subgraph,
    Variable,
    make_variable_handle,
    operator,
    random,
    write_model,
    write_operator_model,
)
from support.nnapi_graphs import add_constant, build_binary_model, finish_model

NUMBERS = np.int32([1, 20, 300, 4000])


@pytest.fixture
def load(tmp_path):
    """Export a model, and return its Python module."""

    def export_and_import(model, **options):
        export_model(model, tmp_path, **options)
        return import_module(tmp_path)

    return export_and_import


def run_reference(model, *inputs, **options):
    return nnjit.load(model).compile(backend="reference", **options).run(*inputs)


@pytest.mark.parametrize("isa_name", detect_supported_targets())
def test_results_equal_the_reference_on_each_instruction_set(load, monkeypatch, isa_name):
    monkeypatch.setenv("NNJIT_ISA", isa_name)
    model, x = write_convolution_model(12), random((1, 12, 12, 16), "int8")
    assert_equal_arrays(load(model).Model().run(x), run_reference(model, x))


def test_nnapi_graph(load):
    a, b = random((4,)), random((4,), seed=1)
    assert_equal_arrays(load(build_binary_model("SUB")).Model().run(a, b), [a - b])


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "int64", "float16", "float64", "complex64"])
@pytest.mark.parametrize("shape", [(), (0, 2), (3, 2)])
def test_output_that_is_an_input(load, dtype, shape):
    x = Input(random(shape, dtype))
    assert_equal_arrays(load(write_model([x], [x, x])).Model().run(x.value), [x.value, x.value])


def test_constant_output(load):
    constant = Constant(random((70, 70)))
    assert_equal_arrays(load(write_model([], [constant])).Model().run(), [constant.value])


def test_signatures_share_state_and_contexts_do_not(load):
    module = load(write_accumulator_model())
    first, second = module.Model(), module.Model()
    assert first.signatures == ("add", "read", "assign")
    assert [first.run(NUMBERS, np.int32([n]))[0].item() for n in (0, 1)] == [101, 121]
    assert second.run(x=NUMBERS, index=np.int32([2]))[0].item() == 400
    assert first.select_signature("read").run()[0].item() == 121
    first.select_signature("assign").run(np.int32([7]))
    assert first.run(NUMBERS, np.int32([3]))[0].item() == 4007
    first.reset()
    assert [model.select_signature("read").run()[0].item() for model in (first, second)] == [100, 400]


def test_selected_signatures_keep_their_order(load):
    model = load(write_accumulator_model(), signature=["read", "add"]).Model()
    assert (model.signatures, model.run()[0].item()) == (("read", "add"), 100)


def test_variable_without_setup_must_be_assigned_first(load):
    module = load(write_accumulator_model(has_setup=False))
    model = module.Model()
    for _ in range(2):
        with pytest.raises(module.Error, match="no signature has assigned") as caught:
            model.run(NUMBERS, np.int32([0]))
        assert caught.value.code == nnapi.ResultCode.BAD_STATE
        model.select_signature("assign").run(np.int32([7]))
        assert model.run(NUMBERS, np.int32([0]))[0].item() == 8
        model.reset()


def test_variable_that_nothing_assigns_is_rejected(tmp_path):
    with pytest.raises(nnjit.InputError, match=r"READ_VARIABLE.*read before initialization"):
        export_model(write_accumulator_model(has_setup=False), tmp_path, signature=["add", "read"])


def test_variable_that_is_declared_dynamic_keeps_its_initial_shape(tmp_path):
    setup = Subgraph([], [], [operator("ASSIGN_VARIABLE", [make_variable_handle(), np.ones((1, 3), np.float32)], [])])
    call_once, handle = operator("CALL_ONCE", [], [], init_subgraph_index=setup), make_variable_handle()
    x = Input(random((1, 3)), signature=[-1, 3])
    previous = operator("READ_VARIABLE", [handle], Output("float32", (1, 3), signature=[-1, 3]))
    data = write_model([x], [previous], [call_once, operator("ASSIGN_VARIABLE", [handle, x], [])])
    assert export_model(data, tmp_path).notes[-1] == "the library accepts only shapes with input0.shape[0] == 1"
    model = import_module(tmp_path).Model()
    assert_equal_arrays([model.run(x.value)[0] for _ in range(2)], [np.ones((1, 3), np.float32), x.value])


def test_recurrent_state(load):
    operands = [Input(random((2, 3))), random((4, 3)), random((4, 4)), random((4,)), Variable("float32", (2, 4))]
    data, (x,) = write_operator_model("RNN", operands, Output("float32"), fused_activation_function="RELU")
    compiled, model = nnjit.load(data).compile(threads=1), load(data).Model()
    expected = [compiled.run(x)[0] for _ in range(3)]
    assert not np.array_equal(expected[0], expected[1])
    for _ in range(2):
        assert_equal_arrays([model.run(x)[0] for _ in range(3)], expected)
        model.reset()


def test_signatures_share_weights(tmp_path):
    weights = random((512, 512))

    def create_subgraph(row_count):
        x = Input(random((row_count, 512)), name="x")
        return Subgraph([x], [operator("FULLY_CONNECTED", [x, weights, None], Output("float32", name="y"))])

    main, other = create_subgraph(24), create_subgraph(48)
    export_model(write_model(main.inputs, main.outputs, signatures={"short": None, "long": other}), tmp_path)
    assert weights.nbytes < (tmp_path / "libmodel.a").stat().st_size < 1.2 * weights.nbytes
    x = other.inputs[0].value
    (result,) = import_module(tmp_path).Model().select_signature("long").run(x)
    np.testing.assert_allclose(result, x @ weights.T, atol=1e-3)


@pytest.mark.parametrize("seed", [0, 5])
def test_unseeded_generators_are_seeded_at_run_time(tmp_path, seed):
    data, _ = write_operator_model("RANDOM_UNIFORM", [[16]], Output("float32"), seed=seed, seed2=seed)
    for name in "ab":
        export_model(data, tmp_path / name)
    assert (tmp_path / "a/libmodel.a").read_bytes() == (tmp_path / "b/libmodel.a").read_bytes()
    module = import_module(tmp_path / "a")
    first, second = module.Model().run(), module.Model().run()
    assert np.array_equal(first, second) == np.array_equal(first, run_reference(data)) == bool(seed)


# Threads.


def test_threads_start_and_stop_with_the_context(load):
    data, x = write_convolution_model(), random((1, 48, 48, 16), "int8")
    module, expected = load(data, threads=3), nnjit.load(data).compile(threads=1).run(x)
    tasks = set(os.listdir("/proc/self/task"))
    with module.Model() as model:
        workers = set(os.listdir("/proc/self/task")) - tasks
        assert min(3, count_usable_cores()) <= 1 + len(workers) <= 3
        for _ in range(5):
            assert_equal_arrays(model.run(x), expected)
    for _ in range(1000):  # the kernel lists a thread for a moment after it is joined
        if not (remaining := workers & set(os.listdir("/proc/self/task"))):
            break
        threading.Event().wait(0.005)
    assert not remaining


def test_contexts_run_concurrently(load):
    data, inputs = write_convolution_model(), [random((1, 48, 48, 16), "int8", seed=seed) for seed in range(4)]
    module, compiled = load(data, threads=2), nnjit.load(data).compile(threads=1)

    def run_repeatedly(x):
        with module.Model() as model:
            return [model.run(x)[0] for _ in range(10)]

    with ThreadPoolExecutor(4) as executor:
        for x, results in zip(inputs, executor.map(run_repeatedly, inputs), strict=True):
            assert_equal_arrays(results, compiled.run(x) * 10)


@pytest.mark.parametrize("runs_in_child", [False, True])
def test_context_with_threads_survives_a_fork(load, runs_in_child):
    model, x = load(write_convolution_model(), threads=2).Model(), random((1, 48, 48, 16), "int8")
    expected = model.run(x)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        process_id = os.fork()
    if not process_id:
        is_equal = False
        try:
            is_equal = not runs_in_child or np.array_equal(model.run(x), expected)
            model.close()
        finally:
            os._exit(not is_equal)
    assert os.waitpid(process_id, 0)[1] == 0


# Shapes.


def test_fixed_shape_replaces_the_declared_one(load):
    data, x = write_convolution_model(12), random((2, 7, 9, 16), "int8")
    expected = run_reference(data, x, shapes={0: x.shape})
    assert_equal_arrays(load(data, shapes={"image": x.shape}).Model().run(x), expected)


def test_dynamic_sizes_and_the_sizes_that_are_rejected(tmp_path):
    data = write_convolution_model(12, is_dynamic=True)
    notes = export_model(data, tmp_path).notes
    assert "input 0 is int8[1, ?, ?, 16], and its shape is [1, 12, 12, 16] by default" in notes
    module = import_module(tmp_path)
    model = module.Model()
    for height, width in [(12, 12), (30, 7), (6, 41), (5, 5), (5, 9), (12, 12)]:
        x = random((1, height, width, 16), "int8")
        assert_equal_arrays(model.run(x), run_reference(data, x))
    with pytest.raises(module.Error, match=r"shapes must meet .*input0\.shape\[1\] >= \d"):
        model.run(random((1, 1, 9, 16), "int8"))
    assert any("accepts only shapes with input0.shape[1] >= " in note for note in notes)
    assert_equal_arrays(model.run(x), run_reference(data, x))


def test_sizes_that_must_be_equal(tmp_path):
    result = export_model(build_binary_model("MUL", dims=(0, 0)), tmp_path)
    assert any("input1.shape[0] == input0.shape[0]" in note for note in result.notes)
    module = import_module(tmp_path)
    model = module.Model()
    for shape in [(3, 5), (1, 9), (200, 1), (1, 1), (4, 4)]:
        a, b = random(shape), random(shape, seed=1)
        assert_equal_arrays(model.run(a, b), [a * b])
    with pytest.raises(module.Error, match="shapes must meet"):
        model.run(random((3, 5)), random((4, 5)))


def test_example_shapes_add_a_variant(load):
    a, b = random((6, 5)), random((1, 5))
    model = load(build_binary_model(dims=(0, 5)), example_shapes={0: a.shape, 1: b.shape}).Model()
    for left, right in [(a, b), (a, a), (a[:3], b), (b, b)]:
        assert_equal_arrays(model.run(left, right), [left + right])


def create_branching_model():
    """Return a model that is traced differently for one row, and so needs two variants."""

    def lower(tracer, inputs):
        (x,) = inputs
        rows = nnjit.prims.reduce(x, "max", (1,), keep_axes=True) - x
        return [-rows if x.shape[0] == 1 else nnjit.prims.reduce(rows, "max", (0,), keep_axes=True) + rows]

    tensors = [TensorInfo(name, np.dtype("float32"), (None, 64), default_shape=(8, 64)) for name in "xy"]
    return nnjit.Model(Program(tensors, [Operator("BRANCH", 0, (0,), (1,), lower)], (0,), (1,)))


def test_variant_is_selected_by_its_guards(tmp_path):
    source = create_branching_model()
    assert export_model(source, tmp_path).notes[-1].endswith("input0.shape[0] != 1; or input0.shape[0] == 1")
    model = import_module(tmp_path).Model()
    for row_count in (3, 1, 40, 1, 2):
        x = random((row_count, 64))
        assert_equal_arrays(model.run(x), source.compile(backend="reference").run(x))


def test_memory_is_allocated_only_at_creation_and_for_a_larger_size(tmp_path):
    export_model(create_branching_model(), tmp_path, cpu=["generic", "native"], shared=False)
    flags = [f"-Wl,--wrap={function}" for function in ("malloc", "calloc", "posix_memalign", "free")]
    program = tmp_path / "allocations"
    run_program(
        "cc", "-pthread", *flags, "-I", tmp_path, SOURCES / "allocations.c", tmp_path / "libmodel.a", "-o", program
    )
    run_program(program)


def test_unknown_rank_needs_a_shape(load, tmp_path):
    with pytest.raises(nnjit.InputError, match=r"input 0 \('operand_0'\) has an unknown rank"):
        export_model(build_binary_model(dims=()), tmp_path)
    model = load(build_binary_model(dims=()), shapes={0: (None, 2), 1: (2,)}).Model()
    assert_equal_arrays(model.run(x := random((3, 2)), x[0]), [x + x[0]])


def test_shape_without_a_default_must_be_set(tmp_path):
    export_model(build_binary_model(dims=(0,)), tmp_path)
    x = random((3,))
    code, message = RawContext(tmp_path).run([x, x], [x.copy()])
    assert (code, message) == (6, "input 0 has no default shape; call model_set_input_shape first")


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_output_size_that_depends_on_data(load, is_dynamic):
    model = load(write_where_model(is_dynamic)).Model()
    inputs = [random((6,)), -np.ones(6, np.float32), np.ones(6, np.float32), *[random((300,))] * is_dynamic]
    for x in inputs:
        assert_equal_arrays(model.run(x), [np.argwhere(x > 0), -x])


def test_bounded_output_fits_a_buffer(tmp_path):
    export_model(write_where_model(), tmp_path)
    assert "#define MODEL_OUTPUT_0_MAX_BYTES 48\n" in (tmp_path / "model.h").read_text()
    context, x, indices = RawContext(tmp_path), np.float32([1, 0, 0, 2, 3, 0]), np.full(6, -1)
    description = np.zeros(5, np.int64)
    assert context.call("get_output", 0, description)[0] == nnapi.ResultCode.BAD_STATE
    assert context.run([x], [indices, x.copy()]) == context.call("get_output", 0, description) == (0, "")
    assert (indices.tolist(), description[1:].tolist()) == ([0, 3, 4, -1, -1, -1], [24, 2, 3, 1])


def test_unbounded_output_takes_no_buffer(tmp_path):
    export_model(write_where_model(is_dynamic=True), tmp_path)
    x = random((6,))
    code, message = RawContext(tmp_path).run([x], [np.zeros(6, np.int64), x.copy()])
    assert (code, "outputs[0] must be NULL" in message) == (4, True)


# Aliasing.


def test_cache_is_updated_in_place(load):
    cache, row, start = Input(random((50, 8)), name="cache"), Input(random((1, 8))), Input([0, 0])
    updated = operator("DYNAMIC_UPDATE_SLICE", [cache, row, start], Output("float32", name="cache_out"))
    total = operator("REDUCE_MAX", [updated, [0]], Output("float32"))
    model = load(write_model([cache, row, start], [total, updated])).Model()
    actual, expected, maxima = cache.value.copy(), cache.value.copy(), np.empty(8, np.float32)
    for position in (3, 49, 0):
        expected[position] = new_row = random((1, 8), seed=position) * 2
        model.run_into([actual, new_row, np.int32([position, 0])], {"cache_out": actual, 0: maxima})
        assert_equal_arrays([actual, maxima], [expected, expected.max(0)])


def test_outputs_that_cannot_be_computed_in_place_are_staged(load):
    a, b = Input(random((40, 40))), Input(random((40, 40), seed=1))
    results = [operator("TRANSPOSE", [a, [1, 0]], Output("float32")), operator("SUB", [a, b], Output("float32"))]
    model = load(write_model([a, b], results)).Model()
    for order in (1, -1):
        arrays = [a.value.copy(), b.value.copy()]
        model.run_into(arrays, arrays[::order])
        assert_equal_arrays(arrays[::order], [a.value.T, a.value - b.value])


def test_buffers_need_no_alignment(tmp_path):
    x = Input(random((9, 33)))
    data, _ = write_operator_model("FULLY_CONNECTED", [x, random((17, 33)), None], Output("float32"))
    export_model(data, tmp_path)
    source, result = (np.zeros(count * 4 + 1, np.uint8)[1:].view(np.float32) for count in (9 * 33, 9 * 17))
    source[:] = x.value.ravel()
    assert RawContext(tmp_path).run([source], [result]) == (0, "")
    assert_equal_arrays([result.reshape(9, 17)], nnjit.load(data).compile(threads=1).run(x.value))


# Precision.


@pytest.mark.parametrize(("is_relaxed", "precision"), [(True, None), (True, "full"), (False, "relaxed"), (False, None)])
def test_precision_is_that_of_compile(load, compilations, is_relaxed, precision):
    model = nnapi.Model()
    x, y = (model.add_operand("TENSOR_FLOAT32", [64, 256]) for _ in range(2))
    weights = add_constant(model, "TENSOR_FLOAT32", random((256, 256)), [256, 256])
    bias = add_constant(model, "TENSOR_FLOAT32", random((256,)), [256])
    model.add_operation("FULLY_CONNECTED", [x, weights, bias, add_constant(model, "INT32", 0)], [y])
    model.relax_float32(is_relaxed)
    exported, rows = load(finish_model(model, [x], [y]), precision=precision).Model(), random((64, 256))
    compiled = model.compile(threads=1, precision=precision)
    assert compilations[0]._options.is_relaxed == (compiled.precision == "relaxed")
    assert_equal_arrays(exported.run(rows), compiled.run(rows))
