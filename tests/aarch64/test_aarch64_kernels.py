"""The AArch64 kernels' results, under emulation."""

import pytest

import nnjit
from fuzzing.expressions import create_exact_operations
from fuzzing.models import draw_model
from fuzzing.networks import DTYPES, draw_network
from fuzzing.sampler import Sampler
from support import Constant, Input, Output, assert_same, operator, random, run_nnjit, write_model


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("seed", range(3))
def test_networks(dtype, seed):
    draw_network(Sampler.from_seed(seed), dtype=dtype, is_dynamic=seed == 1, run_count=2).check(thread_count=1 + seed)


@pytest.mark.parametrize("dtype", ["int8", "int32", "uint64", "float16", "float32", "float64"])
def test_scalar_operations(dtype):
    create_exact_operations(Sampler.from_seed(0), dtype, 67).check()


@pytest.mark.parametrize("front_end", ["tflite", "nnapi"])
def test_random_models(front_end):
    draw_model(Sampler.from_seed(0), [front_end], 40, 40).check(thread_count=2, cache=False)


def test_functions_searches_and_suppression():
    x, boxes = Input(random((3, 37), low=-9, high=9)), Input(random((37, 4), low=0))
    outputs = [operator(kind, [x], Output("float32")) for kind in ("EXP", "TANH", "GELU", "SIN", "LOG_SOFTMAX")]
    outputs += operator("TOPK_V2", [x, 5], [Output("float32"), Output("int32")])
    outputs.append(operator("CUMSUM", [x, 1], Output("float32")))
    outputs.append(operator("UNSORTED_SEGMENT_SUM", [x, [1, 0, 1], 2], Output("float32")))
    selection = [boxes, Constant(random((37,))), 9, 0.3, -1.0]
    outputs += operator("NON_MAX_SUPPRESSION_V4", selection, [Output("int32"), Output("int32")])
    model, inputs = write_model([x, boxes], outputs), [x.value, boxes.value]
    assert_same(nnjit.load(model).compile(cache=False).run(*inputs), run_nnjit(model, inputs, "reference"))
