"""The `moe` custom operator, against the kernel in LiteRT's XNNPACK delegate."""

import numpy as np
import pytest

import nnjit
from support import Constant, Input, Output, check_model, random, run_nnjit, write_operator_model

EXPERTS, ROUTES, FEATURES, HIDDEN = 6, 2, 16, 24
OPTIONS = {"num_experts": EXPERTS, "num_active_experts": ROUTES, "model_dim": FEATURES, "hidden_dim": HIDDEN}


def make_weights(shape, seed, weight_type, block_count, is_packed, zero_point):
    if weight_type == "fp32":
        return [Constant(random(shape, "float32", -0.4, 0.4, seed))]
    bits = int(weight_type[3:])
    scale_type = "float16" if block_count > 1 else "float32"
    scales = random((*shape[:-1], block_count), scale_type, 2.0**-bits / 4, 2.0**-bits, seed)
    if is_packed:
        return [Constant(random((*shape[:-1], shape[-1] * bits // 8), "int8", seed=seed)), Constant(scales)]
    values, blocks = random(shape, "int8", -(2 ** (bits - 1)), 2 ** (bits - 1) - 1, seed), {}
    if zero_point:
        blocks = {"scale": scales, "zero_point": [zero_point], "block_shape": [1, 1, 1, shape[-1] // block_count]}
    return [Constant(values, weight_type, **blocks), Constant(scales)]


def make_model(
    token_count, weight_type="fp32", block_count=1, is_packed=False, zero_point=0, extra_inputs=(), **options
):
    x, routes = random((1, token_count, FEATURES)), (1, token_count, ROUTES)
    inputs = [Input(x), Input(random(routes, "float32", 0, 1)), Input(random(routes, "int32", -EXPERTS, EXPERTS - 1))]
    for seed, shape in enumerate([(HIDDEN, EXPERTS, 1, FEATURES)] * 2 + [(FEATURES, EXPERTS, 1, HIDDEN)]):
        inputs += make_weights(shape, seed, weight_type, block_count, is_packed, zero_point)
    inputs += [Constant(random((1, 1, 1, EXPERTS), "float32", 0.5, 1.5)), *extra_inputs]
    return write_operator_model("moe", inputs, Output("float32", x.shape), weight_type=weight_type, **OPTIONS | options)


def check_experts(model, arrays, backend):
    check_model(model, arrays, backend, kernels="AUTO", tolerance=3e-5)


@pytest.mark.parametrize("token_count", [1, 5, 41])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"activation": "gelu_tanh", "weight_type": "int8"},
        {"activation": "silu", "weight_type": "int4", "block_count": 2},
        {"activation": "silu", "gate_softcap": 1.5, "up_softcap": 0.5, "weight_type": "int4", "is_packed": True},
        {"activation": "swiglu_oai", "swiglu_limit": 0.75, "weight_type": "int2", "is_packed": True},
        {"activation": "swiglu_oai", "swiglu_alpha": 1.25, "weight_type": "int2", "block_count": 2, "zero_point": -0.5},
    ],
    ids=lambda options: " ".join(map(str, options.values())),
)
def test_experts(backend, token_count, options):
    check_experts(*make_model(token_count, **options), backend)


@pytest.mark.parametrize("options", [{}, {"hidden_rot_q1_input_index": 8}])
def test_hidden_rotations(backend, options):
    rotations = [Constant(random((8, 8), "float16", -0.5, 0.5)), Constant(random((3, 3)))][: 1 + len(options)]
    check_experts(*make_model(7, extra_inputs=rotations, hidden_rot_q2_input_index=7, **options), backend)


@pytest.mark.parametrize("routed_count", [1, 11, 40])
def test_unbalanced_routing(backend, routed_count):
    model, (x, weights, indices) = make_model(40)
    indices[0, :routed_count] = 3
    check_experts(model, [x, weights, indices], backend)


def test_an_expert_out_of_range_is_named(backend):
    model, (x, weights, indices) = make_model(3)
    with pytest.raises(nnjit.InputError, match=r"moe.*expert -7 is out of range"):
        run_nnjit(model, [x, weights, np.full_like(indices, -7)], backend)


def test_weights_of_another_size_are_invalid():
    with pytest.raises(nnjit.InvalidModelError, match=r"moe.*cannot reshape \[24, 6, 1, 16\]"):
        run_nnjit(*make_model(3, hidden_dim=25), "reference")
