"""New sizes through the Interpreter and the delegate, after a warm start, and while another thread compiles."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import dynamic_loops
import dynamic_networks
import pytest
from dynamic_models import SIZES, DynamicModel, apply, make_floats, sweep_sizes

import nnjit
import nnjit.litert
from nnjit.compiler.pipeline import Compilation
from support import assert_same, create_litert_interpreter, random, run_litert, write_model
from support.compare import invoke

TIMEOUT_SECONDS = 60


def create_interpreter(content):
    return nnjit.litert.Interpreter(model_content=content, num_threads=1)


def create_delegated_interpreter(content):
    delegate = nnjit.litert.delegate(threads=1, fallback=False)
    return create_litert_interpreter(content, "BUILTIN_REF", experimental_delegates=[delegate])


@pytest.fixture(params=[create_interpreter, create_delegated_interpreter])
def create_runner(request, monkeypatch, tmp_path_factory):
    """A factory of functions that resize an interpreter's inputs and invoke it. Each has an empty cache."""

    def create(content):
        monkeypatch.setenv("NNJIT_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        interpreter = request.param(content)
        interpreter.allocate_tensors()
        return lambda *inputs: invoke(interpreter, inputs)

    return create


def build_normalization(n, m):
    x = make_floats(n + 1, m + 1)
    return apply("SUB", x, apply("MEAN", x, [1], keep_dims=True))


@pytest.mark.parametrize("build", [build_normalization, dynamic_networks.build_unet])
def test_resizing_compiles_once(create_runner, build, compilations):
    model = DynamicModel(build)
    run, compilation_counts = create_runner(model.content), set()
    for sizes in SIZES:
        inputs = model.create_inputs(*sizes)
        assert_same(run(*inputs), run_litert(model.content, inputs), tolerance=1e-4)
        compilation_counts.add(len(compilations))
    assert len(compilation_counts) == 1


def write_fixed_shape_model():
    x = make_floats(1, 8, 8, 8)
    features = dynamic_networks.convolve(dynamic_networks.convolve(x, (8, 32), stride=2), (32, 8))
    return write_model([x], [apply("MEAN", features, [1, 2])])


def test_resizing_a_fixed_shape_model_compiles_once_for_all_image_sizes(create_runner, compilations):
    content = write_fixed_shape_model()
    run = create_runner(content)
    run(random((1, 5, 8, 8)))
    compilations.clear()
    for height, width in itertools.product((8, 1, 2, 5, 20), repeat=2):
        image = random((1, height, width, 8))
        assert_same(run(image), run_litert(content, [image]), tolerance=1e-4)
    assert not compilations


def test_results_are_independent_of_earlier_sizes(create_runner):
    content = write_fixed_shape_model()
    images = [random((*sizes, 8)) for sizes in [(1, 8, 8), (1, 8, 3), (3, 8, 8), (1, 30, 8), (2, 1, 1), (1, 41, 41)]]
    run_forward = create_runner(content)
    expected = [run_forward(image) for image in images]
    run_backward = create_runner(content)
    for image, results in zip(images[::-1], expected[::-1], strict=True):
        assert_same(run_backward(image), results, tolerance=0)
        assert_same(run_forward(image), results, tolerance=0)


@pytest.mark.parametrize(
    "build", [dynamic_networks.build_unet, dynamic_loops.build_tensor_list, dynamic_loops.build_shrinking_selection]
)
def test_a_warm_start_serves_every_size(build, compilations, tmp_path):
    model = DynamicModel(build)
    model.compile(cache=tmp_path).run(*model.create_inputs(6, 6))
    compilations.clear()
    sweep_sizes(model.compile(cache=tmp_path), model.compile(backend="reference"), model.create_inputs)
    assert not compilations


def test_a_compiling_thread_does_not_block_a_new_size_of_ready_code(monkeypatch):
    model, other_model = DynamicModel(dynamic_loops.build_tensor_list), DynamicModel(build_normalization)
    ready, reference = model.compile(), model.compile(backend="reference")
    ready.run(*model.create_inputs(6, 6))
    expected = [reference.run(*model.create_inputs(*sizes)) for sizes in SIZES]
    is_compiling, may_finish, initialize = threading.Event(), threading.Event(), Compilation.__init__

    def compile_slowly(*arguments):
        is_compiling.set()
        assert may_finish.wait(TIMEOUT_SECONDS), "the thread with ready code was blocked"
        initialize(*arguments)

    monkeypatch.setattr(Compilation, "__init__", compile_slowly)
    with ThreadPoolExecutor() as executor:
        other_run = executor.submit(lambda: other_model.compile().run(*other_model.create_inputs(1, 1)))
        assert is_compiling.wait(TIMEOUT_SECONDS)
        results = [ready.run(*model.create_inputs(*sizes)) for sizes in SIZES]
        may_finish.set()
        other_run.result()
    for actual, expected_results in zip(results, expected, strict=True):
        assert_same(actual, expected_results, tolerance=1e-4)
