"""Fused attention, in the forms that converters emit, against the plain primitives on the reference back end."""

import numpy as np
import pytest

from nnjit import prims
from nnjit.ir import constant
from support import random
from support.compare import assert_same
from support.native import create_model, force_tiling_and_threading

pytestmark = pytest.mark.usefixtures("isa")


def attend(queries, keys, values, transform=lambda scores: scores):
    """Tensors are [..., position, feature]."""
    return prims.matmul(prims.softmax(transform(prims.matmul(queries, keys))), prims.move_axis(values, -1, -2))


def check_fused(function, *arrays, dynamic_axes=(), threads=1):
    """Return the step of the attention."""
    model = create_model(lambda *values: [function(*values)], *arrays, dynamic_axes=dynamic_axes)
    compiled = model.compile(threads=threads)
    assert_same(compiled.run(*arrays), model.compile(backend="reference").run(*arrays), tolerance=2e-5)
    (step,) = (step for step in compiled.explain(*arrays).steps if step.macs)
    assert step.kernel == "attention"
    return step


def make_inputs(query_count, key_count, depth=8, value_depth=8, leading=(1, 2)):
    shapes = (query_count, depth), (key_count, depth), (key_count, value_depth)
    return [random((*leading, *shape), low=-1, high=1, seed=seed) for seed, shape in enumerate(shapes)]


def make_causal_mask(query_count, key_count, first_position, hidden_value):
    is_visible = np.arange(key_count) <= np.arange(query_count)[:, None] + first_position
    return np.where(is_visible, 0, hidden_value).astype("float32")


@pytest.mark.parametrize("sizes", [(1, 5, 1, 1), (3, 130, 7, 5), (25, 4, 16, 13), (70, 250, 6, 32)])
def test_sizes_with_tails(sizes):
    with force_tiling_and_threading():
        check_fused(attend, *make_inputs(*sizes), threads=3)


@pytest.mark.parametrize("leading", [(1, 2), (1, 1), (2,), ()])
def test_a_transposed_second_product(leading):
    def function(queries, keys, values):
        return prims.matmul(prims.move_axis(values, -1, -2), prims.softmax(prims.matmul(queries, keys)))

    check_fused(function, *make_inputs(21, 13, depth=4, value_depth=6, leading=leading))


def test_values_that_are_a_softmax():
    def function(queries, keys, values):
        return prims.matmul(prims.softmax(prims.matmul(queries, keys)), prims.softmax(prims.move_axis(values, 2, 3)))

    check_fused(function, *make_inputs(21, 13))


def test_one_compilation_serves_every_length(compilations):
    model = create_model(lambda *values: [attend(*values)], *make_inputs(9, 9), dynamic_axes=[2])
    compiled, reference = model.compile(threads=1), model.compile(backend="reference")
    for query_count, key_count in [(9, 11), (1, 40), (33, 4), (17, 241)]:
        arrays = make_inputs(query_count, key_count)
        assert_same(compiled.run(*arrays), reference.run(*arrays), tolerance=2e-5)
    assert len(compilations) == 1


@pytest.mark.parametrize("mask_shape", [(1, 1, 1, 50), (2, 1, 19, 50), (3, 19, 1), (19, 50), (2, 3, 1, 1)])
@pytest.mark.parametrize("is_boolean", [False, True])
def test_masks_broadcast_across_a_reshape(mask_shape, is_boolean):
    def function(queries, keys, values, mask):
        def apply_mask(scores):
            scores = prims.tanh(prims.reshape(scores, (2, 3, 19, 50)) * 0.5) * 3
            return prims.reshape(prims.select(mask, scores, -1e30) if is_boolean else scores + mask, (6, 19, 50))

        return attend(queries, keys, values, apply_mask)

    mask = random(mask_shape, "bool" if is_boolean else "float32")
    check_fused(function, *make_inputs(19, 50, leading=(6,)), mask)


@pytest.mark.parametrize("hidden_value", [-np.inf, -1e30, -1e9])
def test_hidden_keys_are_not_read(hidden_value):
    queries, keys, values = make_inputs(5, 400)
    mask = make_causal_mask(5, 400, 280, hidden_value)
    mask[:, :130] = hidden_value
    model = create_model(lambda q, k, v, m: [attend(q, k, v, lambda x: x + m)], queries, keys, values, mask)
    expected = model.compile(backend="reference").run(queries, keys, values, mask)
    for array in (keys, values):
        array[:, :, :130] = array[:, :, 285:] = np.nan
    assert_same(model.compile().run(queries, keys, values, mask), expected, tolerance=2e-5)


@pytest.mark.parametrize("hidden_value", [-np.inf, -1e30, -50, np.nan])
def test_rows_with_no_visible_key_match_the_plain_operators(hidden_value):
    mask = make_causal_mask(30, 64, -9, hidden_value)
    check_fused(lambda q, k, v, m: attend(q, k, v, lambda x: x + m), *make_inputs(30, 64), mask)


def test_a_mask_that_scales_the_scores_hides_nothing():
    queries, keys, values = make_inputs(4, 64)
    factors = np.where(np.arange(64) < 40, 1, -1e30).astype("float32")
    check_fused(lambda q, k, v: attend(q, k, v, lambda x: x * constant(factors)), queries, keys, values)


def test_large_scores_do_not_overflow():
    queries, keys, values = make_inputs(9, 300)
    keys[:, :, 250] *= 1e4
    check_fused(attend, queries * np.float32(20), keys, values)


@pytest.mark.parametrize("group_count", [1, 2])
def test_repeated_heads_are_read_in_place(group_count):
    """As in PyTorch: a [batch, position, head, feature] cache, repeated for each query head, and scaled."""

    def function(queries, keys, values, mask):
        def repeat(cache):
            repeated = prims.broadcast_to(prims.reshape(cache, (1, 90, group_count, 1, 8)), (1, 90, group_count, 3, 8))
            return prims.transpose(prims.reshape(repeated, (1, 90, 3 * group_count, 8)), (0, 2, 1, 3))

        return attend(queries, repeat(keys) * constant(np.float32(0.6)), repeat(values), lambda x: x + mask)

    caches = [random((1, 90, group_count, 8), seed=seed) for seed in (1, 2)]
    arrays = random((1, 3 * group_count, 2, 8), low=-0.2, high=0.2), *caches, make_causal_mask(2, 90, 70, -np.inf)
    assert check_fused(function, *arrays).shape == (1, group_count, 6, 8)
    report = create_model(lambda *values: [function(*values)], *arrays).compile().explain(*arrays)
    assert max(np.prod(step.shape) for step in report.steps) < caches[0].size


def test_transposed_caches():
    queries, keys, values = make_inputs(3, 150)
    arrays = queries, keys.mT.copy(), values.mT.copy()
    with force_tiling_and_threading():
        check_fused(lambda q, k, v: attend(q, prims.move_axis(k, 2, 3), prims.move_axis(v, 2, 3)), *arrays)


def test_probabilities_that_are_an_output_are_not_fused():
    def function(queries, keys, values):
        probabilities = prims.softmax(prims.matmul(queries, keys))
        return [probabilities, prims.matmul(probabilities, prims.move_axis(values, 2, 3))]

    model = create_model(function, *(arrays := make_inputs(5, 9)))
    assert_same(model.compile().run(*arrays), model.compile(backend="reference").run(*arrays))
    assert "attention" not in {step.kernel for step in model.compile().explain(*arrays).steps}


@pytest.mark.parametrize(("number", "score"), [(0, "argument"), (-3, "add")])
def test_a_uniform_mask_is_not_an_operand(number, score):
    mask = constant(np.full((19, 50), number, "float32"))
    step = check_fused(lambda *values: attend(*values, lambda scores: scores + mask), *make_inputs(19, 50))
    (kernel,) = step.code[0]
    assert (kernel.operands, kernel.score.op) == ((), score)
