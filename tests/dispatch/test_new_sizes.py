"""One compilation serves every size of a dynamic dimension."""

import gc
import itertools

import numpy as np
import pytest

from nnjit import nnapi
from support.nnapi_graphs import add_constant, finish_model

SAME = 1
SCALAR_TYPES = {bool: "BOOL", int: "INT32", float: "FLOAT32"}


def make_floats(*shape):
    return np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)


def add_scalars(model, numbers):
    return [add_constant(model, SCALAR_TYPES[type(x)], np.array(x, SCALAR_TYPES[type(x)].lower())) for x in numbers]


def add(model, operation, operands, parameters, rank):
    result = model.add_operand("TENSOR_FLOAT32", [0] * rank)
    model.add_operation(operation, [*operands, *add_scalars(model, parameters)], [result])
    return result


def add_convolution(model, x, *shape):
    weights, bias = (add_constant(model, "TENSOR_FLOAT32", make_floats(*dims), dims) for dims in (shape, shape[:1]))
    return add(model, "CONV_2D", [x, weights, bias], [SAME, 1, 1, 1], 4)


def build_bottleneck():
    model = nnapi.Model()
    x = model.add_operand("TENSOR_FLOAT32", [0, 0, 0, 4])
    return finish_model(model, [x], [add_convolution(model, add_convolution(model, x, 96, 3, 3, 4), 4, 3, 3, 96)])


def build_attention():
    model = nnapi.Model()
    x = model.add_operand("TENSOR_FLOAT32", [2, 0, 16])
    scores = add(model, "BATCH_MATMUL", [x, x], [False, True], 3)
    weights = add(model, "SOFTMAX", [scores], [1.0], 3)
    return finish_model(model, [x], [add(model, "BATCH_MATMUL", [weights, x], [False, False], 3)])


def build_region_head():
    """The boxes that survive suppression are pooled from an image, and convolved."""
    model = nnapi.Model()
    dims = [1, 0, 0, 4], [0, 2], [0, 8]
    image, scores, boxes = (model.add_operand("TENSOR_FLOAT32", sizes) for sizes in dims)
    batches = model.add_operand("TENSOR_INT32", [0])
    selections = [model.add_operand("TENSOR_FLOAT32", sizes) for sizes in ([0], [0, 4])]
    selections += [model.add_operand("TENSOR_INT32", [0]) for _ in range(2)]
    options = add_scalars(model, [0.0, -1, 0, 0.9, 1.0, 0.0])
    model.add_operation("BOX_WITH_NMS_LIMIT", [scores, boxes, batches, *options], selections)
    pooled = add(model, "ROI_ALIGN", [image, selections[1], selections[3]], [3, 3, 1.0, 1.0, 2, 2, False], 4)
    return finish_model(model, [image, scores, boxes, batches], [add_convolution(model, pooled, 8, 1, 1, 4)])


def make_region_inputs(size, count):
    corners = np.arange(count, dtype=np.float32)[:, None] + np.array([0, 0, 1, 1] * 2, np.float32)
    return make_floats(1, size, size, 4), np.ones((count, 2), np.float32), corners, np.zeros(count, np.int32)


def run_and_compare(model, compiled, *inputs):
    expected = model.compile(backend="reference").run(*inputs)[0]
    np.testing.assert_allclose(compiled.run(*inputs)[0], expected, rtol=1e-4, atol=1e-4, strict=True)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(
    ("small", "large"), [((23, 8, 8), (91, 8, 8)), ((1, 123, 120), (1, 491, 120)), ((3, 41, 100), (7, 41, 100))]
)
def test_one_plan_serves_every_batch_and_image_size(compilations, threads, small, large):
    model = build_bottleneck()
    compiled = model.compile(threads=threads)
    for shape in (small, large):
        run_and_compare(model, compiled, make_floats(*shape, 4))
    assert len(compilations) == 1


def test_a_new_sequence_length_compiles_nothing(compilations):
    model = build_attention()
    compiled = model.compile(threads=1)
    for length in (24, 5, 9, 16, 33, 600):
        run_and_compare(model, compiled, make_floats(2, length, 16))
    assert len(compilations) == 1


def test_few_regions_compile_nothing(compilations):
    model = build_region_head()
    compiled = model.compile(threads=1)
    compiled.run(*make_region_inputs(24, 20))
    compilations.clear()
    for count in (2, 3, 4, 5, 9):
        run_and_compare(model, compiled, *make_region_inputs(24, count))
    assert not compilations


@pytest.mark.parametrize("first", [(40, 3), (3, 40), (40, 40)])
def test_kernels_stay_in_bounds_at_other_sizes(isa, monkeypatch, first):
    monkeypatch.setenv("NNJIT_GUARD", "1")
    model = nnapi.Model()
    x, y = (model.add_operand("TENSOR_FLOAT32", [0, 0]) for _ in range(2))
    transposed = add(model, "TRANSPOSE", [x, add_constant(model, "TENSOR_INT32", np.int32([1, 0]), [2])], [], 2)
    compiled = finish_model(model, [x, y], [add(model, "SUB", [transposed, y], [0], 2)]).compile(threads=1)
    for rows, columns in [first, *itertools.product((1, 2, 3, 7), repeat=2)]:
        left, right = make_floats(rows, columns), make_floats(columns, 1)
        np.testing.assert_array_equal(compiled.run(left, right)[0], left.T - right)


def test_the_layers_after_a_region_operator_serve_every_image_size(compilations):
    model = build_region_head()
    compiled = model.compile(threads=1)
    compiled.run(*make_region_inputs(24, 6))
    compilations.clear()
    run_and_compare(model, compiled, *make_region_inputs(31, 6))
    assert not compilations


@pytest.mark.parametrize("is_enabled", [True, False])
def test_compilation_restores_the_garbage_collector_state(is_enabled):
    (gc.enable if is_enabled else gc.disable)()
    try:
        build_attention().compile().run(make_floats(2, 24, 16))
        assert gc.isenabled() == is_enabled
    finally:
        gc.enable()
