"""A small file that exceeds a resource limit fails early, with an error that names the limit."""

import numpy as np
import pytest

import nnjit
from support import Input, Output, Subgraph, Variable, operator, write_model
from support.small_models import write_doubling_loop

WINDOW_OPTIONS = {"padding": "SAME", "stride_w": 1, "stride_h": 1}
ONE = np.ones(1, np.float32)


def apply(kind, *inputs, **options):
    return operator(kind, inputs, Output("float32"), **options)


def broadcast(x, *shape):
    return apply("BROADCAST_TO", x, shape)


def make_ones(*shape):
    return apply("FILL", shape, 1.0)


def convolve(x, weights):
    return apply("CONV_2D", x, weights, None, **WINDOW_OPTIONS)


def build_large_tensors(x):
    return apply("ADD_N", *(apply("CUMSUM", broadcast(apply("ADD", x, [float(n)]), 2**28), 0) for n in range(3)))


def build_large_constants(x):
    for _ in range(40):
        x = apply("SUM", apply("ADD", x, apply("SIN", make_ones(2**26))), [0])
    return x


def build_constant_chain(x):
    folded = make_ones(2**26)
    for _ in range(99):
        folded = apply("SIN", folded)
    return apply("ADD", x, folded)


def build_nested_branches(x, levels, calls):
    inner = Input(ONE)
    branch = leaf = Subgraph([inner], [apply("NEG", inner)])
    for _ in range(levels):
        inner = result = Input(ONE)
        for _ in range(calls):
            result = apply("IF", [True], result, then_subgraph_index=branch, else_subgraph_index=leaf)
        branch = Subgraph([inner], [result])
    return apply("IF", [True], x, then_subgraph_index=branch, else_subgraph_index=branch)


def build_long_recurrence(x):
    weights = make_ones(8192, 1), make_ones(8192, 8192), make_ones(8192)
    return apply("UNIDIRECTIONAL_SEQUENCE_RNN", broadcast(x, 1, 2**14, 1), *weights, Variable("float32", (1, 8192)))


def build_large_suppression(x):
    inputs = [broadcast(x, 2**21, 4), broadcast(x, 2**21), 2**21, 0.5, -1.0]
    return operator("NON_MAX_SUPPRESSION_V4", inputs, [Output("int32"), Output("int32")])[0]


@pytest.mark.parametrize(
    ("limit", "build"),
    [
        ("RANK", lambda x: apply("RESHAPE", x, [1] * 17)),
        ("TENSOR_BYTES", lambda x: broadcast(x, 2**28 + 1)),
        ("TENSOR_BYTES", lambda x: broadcast(x, *[2**16] * 4)),
        ("TENSOR_BYTES", lambda x: broadcast(x, 0, *[2**31 - 1] * 3)),
        ("TENSOR_BYTES", lambda x: apply("ADD", x, make_ones(2**30))),
        ("ARENA_BYTES", build_large_tensors),
        ("WORK", lambda x: convolve(broadcast(x, 1, 1000, 1000, 64), make_ones(64, 99, 99, 64))),
        (
            "WORK",
            lambda x: apply(
                "MAX_POOL_2D", broadcast(x, 1, 999, 999, 1), filter_width=999, filter_height=999, **WINDOW_OPTIONS
            ),
        ),
        ("WORK", lambda x: apply("BATCH_MATMUL", broadcast(x, 2, 9999, 9999), broadcast(x, 2, 9999, 9999))),
        ("WORK", build_long_recurrence),
        ("WORK", build_large_suppression),
        ("FOLDING", lambda x: apply("ADD", x, convolve(make_ones(1, 1000, 1000, 16), make_ones(16, 25, 25, 16)))),
        ("FOLDING", build_large_constants),
        ("FOLDING", build_constant_chain),
        ("MATRICES", lambda x: convolve(broadcast(x, 1, 1, 1, 2**21), make_ones(2**20, 1, 1, 2))),
        ("OPERATORS", lambda x: build_nested_branches(x, 28, calls=2)),
        ("NESTING", lambda x: build_nested_branches(x, 33, calls=1)),
    ],
)
def test_the_error_names_the_limit(limit, build):
    x = Input(ONE)
    with pytest.raises(nnjit.LimitError, match=f"set NNJIT_MAX_{limit} to raise it"):
        nnjit.load(write_model([x], [build(x)])).compile().run(ONE)


def test_a_limit_can_be_raised(monkeypatch):
    monkeypatch.setenv("NNJIT_MAX_RANK", "17")
    x = Input(ONE)
    (result,) = nnjit.load(write_model([x], [apply("RESHAPE", x, [1] * 17)])).compile().run(ONE)
    assert result.shape == (1,) * 17


def test_an_endless_loop_is_ended_and_the_model_stays_usable(monkeypatch, backend):
    compiled = nnjit.load(write_doubling_loop()).compile(backend=backend)
    with monkeypatch.context() as patch:
        patch.setenv("NNJIT_MAX_LOOP_SECONDS", "0")
        with pytest.raises(nnjit.DeadlineError, match="NNJIT_MAX_LOOP_SECONDS"):
            compiled.run(ONE * 0)
    assert compiled.run(ONE / 4)[0] == 1


def test_accumulators_that_are_never_stored_do_not_count(shared):
    """The int32 sums of MobileNetV2's widest layer would take 1.2 GB for a photo of 12 megapixels."""
    model = nnjit.load(shared / "models/mobilenet_v2_224_int8.tflite")
    photo = np.resize(np.arange(251).astype(model.inputs[0].dtype), (1, 3000, 4000, 3))
    (scores,) = model.compile(shapes={0: photo.shape}).run(photo)
    assert scores.shape[-1] >= 1000 and scores.min() < scores.max()
