"""`nnjit.litert.CompiledModel` and its companions. Most tests run on LiteRT's classes too, which validates them."""

import dataclasses
import inspect
import os
import subprocess
import sys
from types import SimpleNamespace

import ai_edge_litert.compiled_model
import ai_edge_litert.environment
import litert_models as models
import numpy as np
import pytest

import nnjit.litert
from support import Input, Output, operator, random, run_litert, write_model

LITERT = SimpleNamespace(**vars(ai_edge_litert.compiled_model), LogSeverity=ai_edge_litert.environment.LogSeverity)
DEFAULT_KEY = "<placeholder signature>"
CLASSIFIER = models.build_classifier()


@pytest.fixture(params=[LITERT, nnjit.litert], ids=["litert", "nnjit"])
def api(request):
    return request.param


@pytest.fixture(params=["litert", "native", "reference"])
def runtime(request):
    """`load` compiles a model's bytes, and `wrap` makes a buffer that holds an array's contents."""
    api = LITERT if request.param == "litert" else nnjit.litert
    fields = {"kernel_mode": api.CpuKernelMode.REFERENCE} if api is LITERT else {"backend": request.param}
    options = api.Options(cpu_options=api.CpuOptions(**fields))
    return SimpleNamespace(
        load=lambda data: api.CompiledModel.from_buffer(data, options=options),
        wrap=lambda array: api.TensorBuffer.create_from_host_memory(np.array(array)),
    )


def read_buffer(buffer):
    details = buffer.get_tensor_details()
    return buffer.read(int(np.prod(details["shape"])), details["dtype"]).reshape(details["shape"])


def classify(x):
    return np.concatenate([run_litert(CLASSIFIER, [row[None]])[0] for row in x])


def build_cache_model():
    """Writes `row` into `cache` at `position`."""
    cache, row = Input(random((4, 8)), name="cache"), Input(random((1, 8)), name="row")
    position = Input([0, 0], name="position")
    updated = operator("DYNAMIC_UPDATE_SLICE", [cache, row, position], Output("float32", (4, 8), name="updated"))
    return write_model([cache, row, position], [updated], signatures={"step": None})


@pytest.mark.parametrize("name", ["CompiledModel", "TensorBuffer", "Environment", "Options"])
def test_public_methods_have_litert_parameters(name):
    expected_class, actual_class = getattr(LITERT, name), getattr(nnjit.litert, name)
    for attribute, expected in inspect.getmembers(expected_class, inspect.isroutine):
        if not attribute.startswith("_"):
            expected, actual = (inspect.signature(x).parameters for x in (expected, getattr(actual_class, attribute)))
            assert [(x.name, x.default) for x in actual.values()] == [(x.name, x.default) for x in expected.values()]


def test_options_and_enumerations_have_litert_values():
    for name in ("CpuOptions", "GpuOptions", "EnvironmentOptions"):
        expected, actual = (list(dataclasses.asdict(getattr(x, name)()).items()) for x in (LITERT, nnjit.litert))
        assert actual[: len(expected)] == expected
    for name in ("HardwareAccelerator", "CpuKernelMode", "LogSeverity"):
        assert dict(getattr(nnjit.litert, name).__members__) == dict(getattr(LITERT, name).__members__)
    assert list(inspect.signature(nnjit.litert.Options).parameters) == list(
        inspect.signature(LITERT.Options).parameters
    )


def describe_model(model):
    description = [model.get_signature_list(), model.get_num_signatures(), model.get_signature_index("unknown")]
    for index, (key, names) in enumerate(model.get_signature_list().items()):
        inputs = [model.create_input_buffer_by_name(key, name) for name in names["inputs"]]
        outputs = [model.create_output_buffer_by_name(key, name) for name in names["outputs"]]
        buffers = [*inputs, *outputs, *model.create_input_buffers(index), *model.create_output_buffers(index)]
        description += [
            model.get_signature_by_index(index),
            (model.get_signature_index(key), model.get_signature_index("")),
            list(model.get_input_tensor_details(key).items()),
            list(model.get_output_tensor_details(key).items()),
            [model.get_input_buffer_requirements(n, index) for n in range(len(inputs))],
            [model.get_output_buffer_requirements(n, index) for n in range(len(outputs))],
            [buffer.get_tensor_details() for buffer in buffers],
        ]
    return description


def build_renamed_model():
    """Its signature lists the tensors in reverse order and under other names. Its outputs' shapes must be inferred."""

    def rename(model):
        for side in (model.signatureDefs[0].inputs, model.signatureDefs[0].outputs):
            side.reverse()
            for item in side:
                item.name = item.name.upper()

    a, b = Input(random((2, 3), "int32"), name="a"), Input(np.int32(1), name="b")
    difference = operator("SUB", [a, b], Output("int32", name="difference"))
    is_less = operator("LESS", [a, b], Output("bool", name="is_less"))
    return write_model([a, b], [difference, is_less], signatures={"serve": None}, edit=rename)


@pytest.mark.parametrize(
    "build_model",
    [
        models.build_classifier,
        models.build_shared_variable_model,
        models.build_where_model,
        lambda: models.build_accumulator("ADD", (1, 3)),
        build_renamed_model,
    ],
)
def test_model_descriptions_equal_litert(build_model):
    data = build_model()
    expected = describe_model(LITERT.CompiledModel.from_buffer(data))
    for _ in ("parsed", "from the cache"):
        assert describe_model(nnjit.litert.CompiledModel.from_buffer(data)) == expected


def test_delegation_metrics(api):
    model = api.CompiledModel.from_buffer(CLASSIFIER)
    assert model.is_fully_accelerated() is True
    assert model.is_non_cpu_fully_accelerated() is False
    metrics = {
        "accelerator_name": "CpuAccelerator",
        "hardware_type": 1,
        "delegated_node_count": 2,
        "partition_count": 1,
    }
    assert model.get_delegation_metrics() == {"total_node_count": 2, "accelerators": [metrics]}


def test_run_by_index_and_by_name(runtime):
    model = runtime.load(CLASSIFIER)
    inputs, outputs = model.create_input_buffers(0), model.create_output_buffers(0)
    runs = [
        lambda: model.run_by_index(0, inputs, outputs),
        lambda: model.run_by_index(np.int64(0), tuple(inputs), tuple(outputs)),
        lambda: model.run_by_name("serve", {"x": inputs[0]}, {"y": outputs[0]}),
        lambda: model.run_by_name("", {"x": inputs[0], "other": inputs[0]}, {"y": outputs[0], "other": outputs[0]}),
    ]
    for x, run in zip(random((4, 1, 6), "int8"), runs, strict=True):
        inputs[0].write(x)
        assert run() is None
        np.testing.assert_array_equal(read_buffer(outputs[0]), classify(x))


def test_omitted_input_is_zero_and_then_keeps_its_last_buffer(runtime):
    model, y, x = runtime.load(CLASSIFIER), runtime.wrap(np.ones((1, 4), np.float32)), random((1, 6), "int8")
    model.run_by_name("serve", {}, {"y": y})
    np.testing.assert_array_equal(read_buffer(y), classify(np.zeros_like(x)))
    model = runtime.load(CLASSIFIER)
    model.run_by_name("serve", {"x": (buffer := runtime.wrap(-x))}, {"y": y})
    buffer.write(x)
    model.run_by_name("serve", {}, {"y": y})
    np.testing.assert_array_equal(read_buffer(y), classify(x))


def test_one_buffer_as_input_and_output_is_updated_in_place(runtime):
    model, rows = runtime.load(build_cache_model()), random((4, 8))
    cache, row, position = model.create_input_buffers(0)
    for index in range(4):
        row.write(rows[index])
        position.write(np.int32([index, 0]))
        model.run_by_name("step", {"cache": cache, "row": row, "position": position}, {"updated": cache})
    np.testing.assert_array_equal(read_buffer(cache), rows)


def test_signatures_share_variables(runtime):
    model = runtime.load(models.build_shared_variable_model())
    amount, factor, result = (runtime.wrap(np.float32(x)) for x in ([1, 2], [10], [0, 0]))
    for count in (1, 2, 3):
        model.run_by_name("add", {"amount": amount}, {"total": result})
        model.run_by_name("scaled", {"factor": factor}, {"product": result})
        assert read_buffer(result).tolist() == [10 * count, 20 * count]


def test_resize_changes_details_buffers_and_results(runtime):
    model = runtime.load(CLASSIFIER)
    resizes = {
        5: lambda: model.resize_input_tensor(0, [5, 6]),
        2: lambda: model.resize_input_tensor_by_name("serve", "x", np.array([2, 6])),
    }
    for row_count, resize in resizes.items():
        resize()
        assert model.get_input_tensor_details("serve")["x"]["shape"] == [row_count, 6]
        assert model.get_output_tensor_details("serve")["y"]["shape"] == [row_count, 4]
        assert model.get_output_buffer_requirements(0)["buffer_size"] == row_count * 16
        inputs, outputs = model.create_input_buffers(0), model.create_output_buffers(0)
        inputs[0].write(x := random((row_count, 6), "int8"))
        model.run_by_index(0, inputs, outputs)
        np.testing.assert_array_equal(read_buffer(outputs[0]), classify(x))


def test_non_strict_resize_changes_static_sizes(runtime):
    model, x = runtime.load(CLASSIFIER), random((2, 3, 6), "int8")
    model.resize_input_tensor(0, x.shape, strict=False)
    model.run_by_index(0, [runtime.wrap(x)], outputs := model.create_output_buffers(0))
    np.testing.assert_array_equal(read_buffer(outputs[0]), classify(x.reshape(6, 6)))


def test_resize_that_an_operator_rejects_fails_when_outputs_are_needed(api):
    model = api.CompiledModel.from_buffer(CLASSIFIER)
    model.resize_input_tensor(0, [1, 7], strict=False)
    with pytest.raises(RuntimeError):
        model.create_output_buffers(0)


def test_input_buffer_sets_dynamic_sizes_and_output_buffer_may_be_larger(runtime):
    model = runtime.load(CLASSIFIER)
    for row_count in (3, 1, 1, 4):
        x, output = random((row_count, 6), "int8"), runtime.wrap(np.full(20, 7, np.float32))
        model.run_by_index(0, [runtime.wrap(x)], [output])
        assert read_buffer(output).tolist() == [*classify(x).ravel(), *[7] * (20 - 4 * row_count)]
        assert model.get_output_tensor_details("serve")["y"]["shape"] == [row_count, 4]


def test_run_reinterprets_buffers_of_another_dtype(runtime):
    model, x, output = runtime.load(CLASSIFIER), random((1, 6), "int8"), runtime.wrap(np.zeros((1, 4), np.int32))
    model.run_by_index(0, [runtime.wrap(x.view(np.uint8))], [output])
    np.testing.assert_array_equal(output.read(4, np.float32), classify(x)[0])


def test_output_whose_size_depends_on_data(runtime):
    model, output = runtime.load(models.build_where_model()), runtime.wrap(np.full((7, 1), -1, np.int64))
    model.run_by_index(0, [x := runtime.wrap(np.float32([0, 1, 0, 1, 1, 0, 0]))], [output])
    assert output.read(4, np.int64).tolist() == [2, 6, 8, -1]
    with pytest.raises(RuntimeError):
        model.run_by_index(0, [x], [runtime.wrap(np.zeros((2, 1), np.int64))])


def test_output_details_give_the_last_size_that_depends_on_data():
    model, wrap = nnjit.litert.CompiledModel.from_buffer(models.build_where_model()), nnjit.litert.TensorBuffer
    model.run_by_index(0, [wrap(np.float32([0, 1, 0, 1, 1, 0, 0]))], [wrap(np.zeros(7, np.int64))])
    assert [x["shape"] for x in model.get_output_tensor_details(DEFAULT_KEY).values()] == [[3, 1]]


INVALID_CALLS = [
    (TypeError, lambda m, **_: m.get_signature_by_index("serve")),
    (TypeError, lambda m, **_: m.get_signature_index(0)),
    (RuntimeError, lambda m, **_: m.get_input_tensor_details("other")),
    (RuntimeError, lambda m, **_: m.get_output_tensor_details("other")),
    (RuntimeError, lambda m, **_: m.get_input_buffer_requirements(1)),
    (RuntimeError, lambda m, **_: m.get_output_buffer_requirements(0, 1)),
    (RuntimeError, lambda m, **_: m.create_input_buffer_by_name("serve", "y")),
    (RuntimeError, lambda m, **_: m.create_output_buffer_by_name("serve", "x")),
    (RuntimeError, lambda m, **_: m.create_input_buffers(1)),
    (RuntimeError, lambda m, **_: m.create_output_buffers(-1)),
    (RuntimeError, lambda m, **_: m.resize_input_tensor(0, [5, 7])),
    (RuntimeError, lambda m, **_: m.resize_input_tensor(0, [6])),
    (RuntimeError, lambda m, **_: m.resize_input_tensor(0, [-1, 6])),
    (RuntimeError, lambda m, **_: m.resize_input_tensor(0, [], strict=False)),
    (RuntimeError, lambda m, **_: m.resize_input_tensor(1, [1, 6])),
    (RuntimeError, lambda m, **_: m.resize_input_tensor(0, [1, 6], 1)),
    (TypeError, lambda m, **_: m.resize_input_tensor(0, [1.5, 6])),
    (ValueError, lambda m, **_: m.resize_input_tensor_by_name("other", "x", [1, 6])),
    (ValueError, lambda m, **_: m.resize_input_tensor_by_name("serve", "y", [1, 6])),
    (RuntimeError, lambda m, x, y, **_: m.run_by_index(1, [x], [y])),
    (RuntimeError, lambda m, x, y, **_: m.run_by_index(0, [x, x], [y])),
    (RuntimeError, lambda m, x, **_: m.run_by_index(0, [x], [])),
    (RuntimeError, lambda m, x, y, **_: m.run_by_name("other", {"x": x}, {"y": y})),
    (RuntimeError, lambda m, x, **_: m.run_by_name("serve", {"x": x}, {})),
    (RuntimeError, lambda m, y, wrap, **_: m.run_by_index(0, [wrap(np.ones(6, np.int8))], [y])),
    (RuntimeError, lambda m, y, wrap, **_: m.run_by_index(0, [wrap(np.ones((1, 7), np.int8))], [y])),
    (RuntimeError, lambda m, y, wrap, **_: m.run_by_index(0, [wrap(np.ones((2, 6), np.int8))], [y])),
    (AttributeError, lambda m, y, **_: m.run_by_index(0, [np.ones((1, 6), np.int8)], [y])),
    (ValueError, lambda m, x, y, **_: (x.destroy(), m.run_by_index(0, [x], [y]))),
    (AttributeError, lambda m, **_: (m.close(), m.get_num_signatures())),
    (AttributeError, lambda m, x, y, **_: (m.close(), m.run_by_name("serve", {"x": x}, {"y": y}))),
    (ValueError, lambda x, **_: x.write([1, 2])),
    (ValueError, lambda y, **_: y.write(np.ones(2, np.float64))),
    (ValueError, lambda y, **_: y.write(np.ones(4, ">f4"))),
    (RuntimeError, lambda x, **_: x.write(np.ones(7, np.int8))),
    (RuntimeError, lambda x, **_: x.read(7, np.int8)),
    (ValueError, lambda x, **_: x.read(-1, np.int8)),
    (ValueError, lambda y, **_: y.read(1, np.float64)),
    (ValueError, lambda y, **_: y.read(1, "no dtype")),
    (RuntimeError, lambda x, **_: (x.destroy(), x.destroy(), x.read(0, np.uint8))),
    (RuntimeError, lambda x, **_: (x.destroy(), x.write(np.ones(1, np.int8)))),
    (RuntimeError, lambda x, **_: (x.destroy(), x.get_tensor_details())),
    (ValueError, lambda x, **_: (x.destroy(), x.capsule)),
    (ValueError, lambda wrap, **_: wrap([1.0])),
    (ValueError, lambda wrap, **_: wrap(np.ones((2, 3), np.float32).T)),
    (ValueError, lambda wrap, **_: wrap(np.array(["text"]))),
]


@pytest.mark.parametrize(("error_class", "call"), INVALID_CALLS)
def test_invalid_call_raises_litert_exception_class(api, error_class, call):
    model = api.CompiledModel.from_buffer(CLASSIFIER)
    (x,), (y,) = model.create_input_buffers(0), model.create_output_buffers(0)
    model.run_by_index(0, [x], [y])
    with pytest.raises(error_class) as raised:
        call(m=model, x=x, y=y, wrap=api.TensorBuffer.create_from_host_memory)
    assert api is LITERT or isinstance(raised.value, nnjit.Error)


@pytest.mark.parametrize(
    ("error_class", "create"),
    [
        (RuntimeError, lambda api: api.CompiledModel.from_buffer(b"not a model")),
        (TypeError, lambda api: api.CompiledModel.from_buffer("model.tflite")),
        (RuntimeError, lambda api: api.CompiledModel.from_file("missing.tflite")),
        (TypeError, lambda api: api.CompiledModel.from_file(5)),
        (RuntimeError, lambda api: api.CompiledModel.from_buffer(CLASSIFIER, api.HardwareAccelerator.NPU)),
        (ValueError, lambda api: api.CompiledModel.from_buffer(CLASSIFIER, 1, options=api.Options())),
        (TypeError, lambda api: api.CompiledModel.from_buffer(CLASSIFIER, options=api.Options(1, api.CpuOptions("2")))),
        (ValueError, lambda api: api.Environment.create("path", runtime_path="path")),
        (ValueError, lambda api: api.Environment.create(api.EnvironmentOptions(), compiler_cache_dir="path")),
    ],
)
def test_invalid_construction_raises_litert_exception_class(api, error_class, create):
    with pytest.raises(error_class):
        create(api)


def test_calls_that_crash_litert_or_that_it_lacks_raise():
    model = nnjit.litert.CompiledModel.from_buffer(CLASSIFIER)
    with pytest.raises(RuntimeError, match=r"signature_index 1 is out of range \[0, 1\)"):
        model.get_signature_by_index(1)
    model.resize_input_tensor(0, [2**40, 6])
    with pytest.raises(nnjit.LimitError):
        model.create_input_buffers(0)
    with pytest.raises(RuntimeError, match="precision must be 'full' or 'relaxed', not 'half'"):
        options = nnjit.litert.Options(cpu_options=nnjit.litert.CpuOptions(precision="half"))
        nnjit.litert.CompiledModel.from_buffer(CLASSIFIER, options=options)


def test_string_tensor_has_no_buffer(api):
    text = Input(np.array([b"a"]))
    model = api.CompiledModel.from_buffer(write_model([text], [operator("RESHAPE", [text, [1]], Output("string"))]))
    with pytest.raises(RuntimeError):
        model.create_input_buffers(0)


def test_buffer_copies_bytes_without_conversion(api):
    buffer = api.TensorBuffer.create_from_host_memory(np.zeros((2, 3), np.int32))
    buffer.write(np.arange(6, dtype=np.int32).reshape(3, 2).T)
    assert buffer.read((2, 3), "int32").tolist() == [[0, 2, 4], [1, 3, 5]]
    buffer.write(np.ones(1, np.float32))
    result = buffer.read(6, np.int32)
    assert result.tolist() == [0x3F800000, 2, 4, 1, 3, 5]
    result[:] = 0
    assert buffer.read(1, np.float32).tolist() == [1]
    assert buffer.get_tensor_details() == {"dtype": "int32", "shape": [2, 3]}


def test_host_memory_is_shared(api):
    memory = np.zeros(32, np.float32)
    array = memory[-memory.ctypes.data % 64 // 4 :][:4].reshape(1, 4)
    model, x = api.CompiledModel.from_buffer(CLASSIFIER), random((1, 6), "int8")
    model.run_by_index(0, *([api.TensorBuffer.create_from_host_memory(item)] for item in (x, array)))
    np.testing.assert_allclose(array, classify(x), atol=0.21)


@pytest.mark.parametrize("dtype", ["int16", "uint32", "float64"])
def test_buffer_accepts_its_own_dtype_where_litert_does_not(dtype):
    x = Input(random((2, 3), dtype))
    data = write_model([x], [operator("RESHAPE", [x, [6]], Output(dtype))])
    model = nnjit.litert.CompiledModel.from_buffer(data)
    inputs, outputs = model.create_input_buffers(0), model.create_output_buffers(0)
    inputs[0].write(x.value)
    model.run_by_index(0, inputs, outputs)
    np.testing.assert_array_equal(read_buffer(outputs[0]), x.value.ravel())


def test_environment_and_context_managers(api, tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(CLASSIFIER)
    with api.Environment.create(compiler_cache_dir=str(tmp_path / "cache")) as environment:
        with api.CompiledModel.from_file(str(path), environment=environment) as model:
            assert model.environment is environment
            assert environment.options.compiler_cache_dir == str(tmp_path / "cache")
            model.run_by_index(0, model.create_input_buffers(0), model.create_output_buffers(0))
        with pytest.raises(AttributeError):
            model.get_signature_list()
    assert api is LITERT or any((tmp_path / "cache").iterdir())
    with pytest.raises(ValueError):
        api.CompiledModel.from_file(str(path), environment=environment)


@pytest.mark.parametrize(
    ("cpu_options", "expected"),
    [
        (None, (1, "full")),
        (nnjit.litert.CpuOptions(num_threads=2, precision="relaxed"), (2, "relaxed")),
        (LITERT.CpuOptions(num_threads=-1, xnnpack_flags=0x7), (1, "relaxed")),
        (LITERT.CpuOptions(xnnpack_flags=0x3), (1, "full")),
    ],
)
def test_options_reach_the_compiled_signature(cpu_options, expected):
    accelerators = nnjit.litert.HardwareAccelerator.GPU | nnjit.litert.HardwareAccelerator.CPU
    options = nnjit.litert.Options(accelerators, cpu_options)
    options.gpu_options.enforce_f32, options.qualcomm_options.log_level = True, 1
    compiled = nnjit.litert.CompiledModel.from_buffer(CLASSIFIER, options=options)._signatures[0]._compiled
    assert (compiled.threads, compiled.precision) == expected


def test_warm_start_imports_neither_importer_nor_compiler(tmp_path):
    (tmp_path / "model.tflite").write_bytes(models.build_shared_variable_model())
    code = """if True:
        import sys
        import nnjit.litert
        nnjit.litert.install()
        from ai_edge_litert.compiled_model import CompiledModel
        model = CompiledModel.from_file("model.tflite")
        for index in range(model.get_num_signatures()):
            model.run_by_index(index, model.create_input_buffers(index), model.create_output_buffers(index))
        print(*[name for name in ("nnjit.tflite", "nnjit.compiler", "llvmlite") if name in sys.modules])
    """
    options = {"cwd": tmp_path, "env": os.environ | {"NNJIT_CACHE_DIR": str(tmp_path / "cache")}, "text": True}
    cold, warm = (subprocess.check_output([sys.executable, "-c", code], **options).split() for _ in range(2))
    assert (cold, warm) == (["nnjit.tflite", "nnjit.compiler", "llvmlite"], [])
