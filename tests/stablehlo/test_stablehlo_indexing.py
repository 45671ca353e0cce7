"""STABLEHLO_GATHER and STABLEHLO_SCATTER, on random dimension numbers."""

import numpy as np
import pytest
import specification
from stablehlo_models import apply, check_stablehlo, make_binary_body, make_model, make_subgraph

import nnjit
from support import Constant, Input, Output, random, run_nnjit, write_operator_model

ROWS = {
    "update_window_dims": [1],
    "inserted_window_dims": [0],
    "scatter_dims_to_operand_dims": [0],
    "index_vector_dim": 1,
}
BODIES = {
    "set": (lambda _, b: b, lambda _, b: b),
    "add": (lambda a, b: apply("STABLEHLO_ADD", a, b), np.add),
    "builtin add": (lambda a, b: apply("ADD", b, a), np.add),
    "multiply": (lambda a, b: apply("STABLEHLO_MULTIPLY", a, b), np.multiply),
    "builtin maximum": (lambda a, b: apply("MAXIMUM", a, b), np.maximum),
    "minimum": (lambda a, b: apply("STABLEHLO_MINIMUM", a, b), np.minimum),
    "keep": (lambda a, _: a, lambda a, _: a),
    "order dependent": (lambda a, b: apply("SUB", b, apply("MUL", Constant(2, a.type), a)), lambda a, b: b - 2 * a),
}


def make_random_addressing(seed):
    """Return an operand shape, slice sizes, indices, the shape of the slices, and the dimension numbers."""
    generator = np.random.default_rng(seed)
    shape = generator.integers(1, 6, generator.integers(1, 5)).tolist()
    rank = len(shape)
    dropped = np.flatnonzero(generator.random(rank) < 0.4).tolist()
    sizes = [
        1 if axis in dropped else int(generator.choice([n, generator.integers(1, n + 1)]))
        for axis, n in enumerate(shape)
    ]
    index_map = generator.permutation(rank)[: generator.integers(1, rank + 1)].tolist()
    batch = generator.integers(1, 5, generator.integers(0, 3)).tolist()
    index_vector_dim, index_shape = int(generator.integers(len(batch) + 1)), list(batch)
    if len(index_map) > 1 or index_vector_dim < len(batch) or seed % 2:
        index_shape.insert(index_vector_dim, len(index_map))
    indices = np.asarray(generator.choice([-1, 0, 0, 0, 1, 1, 2, 4], index_shape), ["int32", "int64"][seed % 2])
    window_sizes = [size for axis, size in enumerate(sizes) if axis not in dropped]
    window_dims = sorted(generator.permutation(len(batch) + len(window_sizes))[: len(window_sizes)].tolist())
    for axis, size in zip(window_dims, window_sizes, strict=True):
        batch.insert(axis, size)
    return tuple(shape), sizes, indices, tuple(batch), (window_dims, dropped, index_map, index_vector_dim)


@pytest.mark.parametrize("seed", range(40))
def test_gather(backend, seed):
    shape, sizes, indices, _, dimensions = make_random_addressing(seed)
    names = "offset_dims", "collapsed_slice_dims", "start_index_map", "index_vector_dim"
    options = dict(zip(names, dimensions, strict=True), slice_sizes=sizes)
    x = random(shape, ["float32", "int8", "float64"][seed % 3])
    inputs = [x, Constant(indices) if seed % 5 == 0 else indices]
    check_stablehlo("GATHER", inputs, [specification.gather(x, indices, **options)], backend, **options)


def test_gather_agrees_with_litert(backend):
    x, indices = random((3, 4, 2)), np.array([[[0, 0], [1, 0], [2, 1]], [[0, 1], [1, 1], [0, 9]]])
    options = {"offset_dims": [2, 3], "collapsed_slice_dims": [0], "start_index_map": [1, 0], "index_vector_dim": 2}
    options["slice_sizes"] = [1, 2, 2]
    expected = specification.gather(x, indices, **options)
    check_stablehlo("GATHER", [x, indices], [expected], backend, should_check_litert=True, **options)


def check_scatter(inputs, indices, updates, body, function, backend, should_check_litert=False, **options):
    expected = specification.scatter(inputs, getattr(indices, "value", indices), updates, function, **options)
    operands = [*inputs, indices, *updates]
    options["update_computation_subgraph_index"] = body
    check_stablehlo("SCATTER", operands, expected, backend, should_check_litert=should_check_litert, **options)


@pytest.mark.parametrize("seed", range(64))
def test_scatter(backend, seed):
    shape, _, indices, update_shape, dimensions = make_random_addressing(seed)
    type, (body, function) = ["float32", "int32", "int64"][seed % 3], list(BODIES.values())[seed % len(BODIES)]
    check_scatter(
        [random(shape, type, -3, 3)],
        Constant(indices) if seed % 5 == 0 else indices,
        [random(update_shape, type, -3, 3, seed=1)],
        make_subgraph(body, [type, type]),
        lambda a, b: [function(a, b)],
        backend,
        **dict(zip(ROWS, dimensions, strict=True)),
    )


@pytest.mark.parametrize("name", BODIES)
def test_scatter_with_many_repeated_indices(backend, name):
    (body, function), indices = BODIES[name], random((30, 1), "int32", -1, 5)
    inputs, updates, body = [random((5, 3))], [random((30, 3), "float32", -1.2, 1.2)], make_subgraph(body, ["f", "f"])
    has_kernel = name in ("set", "add", "multiply", "minimum")
    check_scatter(inputs, indices, updates, body, lambda a, b: [function(a, b)], backend, has_kernel, **ROWS)


@pytest.mark.parametrize(
    ("kind", "type", "function"),
    [
        ("STABLEHLO_ADD", "bool", np.add),
        ("LOGICAL_AND", "bool", np.multiply),
        ("STABLEHLO_ADD", "float16", np.add),
        ("STABLEHLO_OR", "uint8", np.bitwise_or),
    ],
)
def test_scatter_of_other_types(backend, kind, type, function):
    inputs, indices, updates = [random((9, 3), type)], random((7, 1), "uint8", 0, 8), [random((7, 3), type)]
    check_scatter(
        inputs, indices, updates, make_binary_body(kind, type), lambda a, b: [function(a, b)], backend, **ROWS
    )


def test_scatter_of_several_inputs(backend):
    def keep_greater(value, label, new_value, new_label):
        is_greater = apply("GREATER", new_value, value, type="bool")
        return apply("SELECT", is_greater, new_value, value), apply("SELECT", is_greater, new_label, label)

    inputs, updates = ([random(shape), random(shape, "int32")] for shape in [(4, 2), (20, 2)])
    body, indices = make_subgraph(keep_greater, ["f", "i"] * 2), random((20, 1), "int32", 0, 3)
    check_scatter(inputs, indices, updates, body, lambda a, i, b, j: (b, j) if b > a else (a, i), backend, **ROWS)


def test_extreme_indices_are_skipped(backend):
    indices = np.array([[2**63 - 1], [-(2**63)], [2**62], [2**32], [-1]])
    options = ROWS | {"update_window_dims": [1, 2], "inserted_window_dims": []}
    body = make_subgraph(lambda _, b: b, ["f", "f"])
    check_scatter([random((4, 4))], indices, [random((5, 2, 3))], body, lambda _, b: [b], backend, **options)


def test_a_zero_divisor_in_a_computation_does_not_fail(backend):
    inputs, indices, updates = [np.array([[8, 9]], "i")], np.zeros((1, 1), "i"), [np.array([[2, 0]], "i")]
    body = make_binary_body("DIV", "int32")
    check_scatter(inputs, indices, updates, body, lambda a, b: [a // b if b else 0], backend, **ROWS)


def test_a_kv_cache_update_moves_whole_rows_and_equals_dynamic_update_slice():
    cache, update = random((1, 3, 16, 8)), random((1, 3, 2, 8))
    options = ROWS | {"update_window_dims": [0, 1, 2, 3], "inserted_window_dims": [], "index_vector_dim": 0}
    options |= {
        "scatter_dims_to_operand_dims": [2],
        "update_computation_subgraph_index": make_subgraph(lambda _, b: b, "ff"),
    }
    scatter = make_model("SCATTER", [cache, np.array([5], "i"), update], [cache], **options)
    inputs = [Input(cache), Input(update), Input([0, 0, 5, 0])]
    update_slice = write_operator_model("DYNAMIC_UPDATE_SLICE", inputs, Output("float32"))

    (model, (_, *others)), updated = scatter, cache.copy()
    compiled = nnjit.load(model).compile(threads=1)
    compiled.run_into([updated, *others], [updated])
    steps = compiled.explain(updated, *others).steps
    assert [step.kernel for step in steps if step.shape == (48, 8)] == ["copy", "scatter"]
    np.testing.assert_array_equal([updated], run_nnjit(*update_slice, "native"))
    np.testing.assert_array_equal(run_nnjit(*scatter, "native"), run_nnjit(*update_slice, "native"))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"index_vector_dim": 3}, nnjit.InvalidModelError, "index_vector_dim 3"),
        ({"inserted_window_dims": [2]}, nnjit.InvalidModelError, r"inserted_window_dims \[2\]"),
        ({"update_window_dims": [0]}, nnjit.InvalidModelError, r"cannot scatter updates of shape \[2, 3\]"),
        ({"scatter_dims_to_operand_dims": [0, 1]}, nnjit.InvalidModelError, "must have 1 entries"),
        (
            {"update_computation_subgraph_index": make_binary_body("ADD", "int32")},
            nnjit.InvalidModelError,
            "cannot combine inputs",
        ),
        (
            {
                "update_computation_subgraph_index": make_subgraph(
                    lambda a, b: apply("PACK", a, b, values_count=2), "ff"
                )
            },
            nnjit.UnsupportedError,
            "must be elementwise",
        ),
    ],
)
def test_a_faulty_scatter_is_named(options, error, message):
    x, defaults = random((4, 3)), ROWS | {"update_computation_subgraph_index": make_binary_body("ADD", "float32")}
    with pytest.raises(error, match=f"STABLEHLO_SCATTER.*{message}"):
        run_nnjit(*make_model("SCATTER", [x, np.zeros((2, 1), "i"), x[:2]], [x], **defaults | options), "reference")
