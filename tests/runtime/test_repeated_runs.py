"""Later runs take the native entry, or an earlier plan. They must behave just as the first does."""

import gc
import sys
import weakref

import numpy as np
import pytest

import nnjit
from nnjit.compiler.pipeline import Compilation
from nnjit.dispatch.dispatcher import Dispatcher
from support import Constant, Input, Output, assert_same, operator, random, run_nnjit, write_model
from support.small_models import make_image, make_index, write_quantized_network, write_running_sum


@pytest.fixture(scope="module")
def model():
    return write_quantized_network()


@pytest.fixture
def warm_compiled(model):
    compiled = nnjit.load(model).compile()
    compiled.run(make_image())
    return compiled


def test_a_repeated_call_runs_no_python(warm_compiled, model, monkeypatch):
    x = make_image(seed=1)
    expected = run_nnjit(model, [x], "reference")
    monkeypatch.setattr(Dispatcher, "run", lambda *_: pytest.fail("the call went through Python"))
    assert_same(warm_compiled.run(x), expected)


def make_read_only(x):
    x.flags.writeable = False
    return x


@pytest.mark.parametrize(
    "convert_layout",
    [
        np.asfortranarray,
        make_read_only,
        lambda x: x[:, ::-1],
        lambda x: np.broadcast_to(x[:, :1], x.shape),
        np.ma.array,
    ],
)
def test_any_input_layout_is_accepted(warm_compiled, model, convert_layout):
    x = convert_layout(make_image(seed=2))
    assert_same(warm_compiled.run(x), run_nnjit(model, [np.array(x)], "reference"))


@pytest.mark.parametrize(
    "arguments",
    [
        (),
        (None,),
        (make_image(), make_image()),
        (make_image().view(np.uint8),),
        (make_image()[0],),
        (make_image(channels=8),),
        ("image",),
    ],
)
def test_invalid_arguments_are_rejected_and_the_next_run_works(warm_compiled, model, arguments):
    with pytest.raises(nnjit.InputError):
        warm_compiled.run(*arguments)
    assert_same(warm_compiled.run(make_image()), run_nnjit(model, [make_image()], "reference"))


def test_results_belong_to_the_caller_and_no_reference_leaks(warm_compiled):
    x, other = make_image(), make_image(seed=1)
    (first,) = warm_compiled.run(x)
    first_copy, counts = first.copy(), (sys.getrefcount(x), sys.getrefcount(x.dtype))
    for _ in range(100):
        warm_compiled.run(other), warm_compiled.run(x)
    assert (sys.getrefcount(x), sys.getrefcount(x.dtype)) == counts
    assert first.flags.owndata and first.flags.writeable and np.array_equal(first, first_copy)


def test_run_outlives_its_model_and_then_frees_it(model):
    compiled = nnjit.load(model).compile()
    run, state, expected = compiled.run, weakref.ref(compiled.state), compiled.run(make_image())
    del compiled
    gc.collect()
    assert_same(run(make_image()), expected)
    del run
    gc.collect()
    assert state() is None


def test_a_failed_run_leaves_the_state_unchanged(backend):
    compiled = nnjit.load(write_running_sum()).compile(backend=backend)
    assert [compiled.run(make_index(n))[0].item() for n in (0, 1, 2)] == [1, 3, 6]
    for _ in range(2):
        with pytest.raises(nnjit.InputError, match=r"GATHER.*7"):
            compiled.run(make_index(7))
    assert compiled.run(make_index(0))[0] == 7


def test_state_is_saved_restored_and_reset_between_native_runs():
    compiled, other_compiled = (nnjit.load(write_running_sum()).compile() for _ in range(2))
    assert [compiled.run(make_index(2))[0].item() for _ in range(3)] == [3, 6, 9]
    saved = compiled.read_state()
    assert [compiled.run(make_index(0))[0].item() for _ in range(2)] == [10, 11]
    for _ in range(2):
        other_compiled.write_state(saved)
        assert [other_compiled.run(make_index(1))[0].item() for _ in range(2)] == [11, 13]
    compiled.reset()
    assert [compiled.run(make_index(0))[0].item() for _ in range(2)] == [1, 2]


def forbid_compiling(monkeypatch):
    monkeypatch.setattr(Compilation, "__init__", lambda *_: pytest.fail("the model was compiled again"))


def test_a_new_batch_or_image_size_compiles_nothing(isa, monkeypatch):
    model = write_quantized_network(seed=77, channels=24)
    compiled = nnjit.load(model).compile(threads=1, cache=False)
    compiled.run(make_image(1, 24, 24))
    forbid_compiling(monkeypatch)
    for x in (make_image(2, 24, 24), make_image(7, 24, 24), make_image(1, 37, 24), make_image(3, 9, 24)):
        assert_same(compiled.run(x), run_nnjit(model, [x], "reference"))


def test_a_new_batch_of_resnet_compiles_nothing(isa, shared, monkeypatch):
    model = nnjit.load(next(shared.glob("models/resnet8_cifar_int8*.tflite")))
    compiled = model.compile(cache=False, shapes={0: (None, 32, 32, 3)})
    images = random((10, 32, 32, 3), "int8")
    singly = np.concatenate([compiled.run(x[None])[0] for x in images])
    forbid_compiling(monkeypatch)
    for count in (2, 3, 10):
        assert_same(compiled.run(images[:count]), [singly[:count]])


@pytest.mark.parametrize(("kind", "length"), [("ADD", 60), ("NEG", 3000)])
def test_deep_constants_are_lowered_for_a_second_size(kind, length):
    x, folded = Input([1.0], signature=[-1]), Constant([2.0**-60 if kind == "ADD" else 1.0])
    for _ in range(length):
        folded = operator(kind, [folded, folded] if kind == "ADD" else [folded], Output("float32"))
    compiled = nnjit.load(write_model([x], [operator("ADD", [x, folded], Output("float32"))])).compile()
    assert [compiled.run(np.ones(size, np.float32))[0].tolist() for size in (1, 2)] == [[2], [2, 2]]
