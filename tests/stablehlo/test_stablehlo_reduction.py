"""STABLEHLO_REDUCE and STABLEHLO_REDUCE_WINDOW."""

import numpy as np
import pytest
import specification
from stablehlo_models import apply, check_stablehlo, compare, make_binary_body, make_subgraph

from support import Constant, random

pytestmark = pytest.mark.filterwarnings("ignore:overflow")


def select_first_maximum(value, index, other_value, other_index):
    is_earlier_tie = apply("STABLEHLO_AND", compare("EQ", value, other_value), compare("LT", index, other_index))
    is_selected = apply("STABLEHLO_OR", compare("GT", value, other_value), is_earlier_tie)
    return apply("STABLEHLO_SELECT", is_selected, value, other_value), apply(
        "STABLEHLO_SELECT", is_selected, index, other_index
    )


def compose_affine_maps(scale, offset, next_scale, next_offset):
    return apply("MUL", scale, next_scale), apply("ADD", apply("MUL", offset, next_scale), next_offset)


def make_monoid(name, shape):
    """Return inputs of the given shape, init values, the body, and the body in NumPy."""
    if name == "arg max":
        inputs = [random(shape, "int8", -4, 4).astype("f"), np.arange(np.prod(shape), dtype="i").reshape(shape)]
        body = make_subgraph(select_first_maximum, "fifi")
        return (
            inputs,
            [np.float32(-np.inf), np.int32(0)],
            body,
            lambda a, i, b, j: max((a, i), (b, j), key=lambda x: (x[0], -x[1])),
        )
    if name == "not commutative":
        inputs = [random(shape, "int32") | 1, random(shape, "int32", seed=1)]
        body = make_subgraph(compose_affine_maps, "iiii")
        return inputs, [np.int32(1), np.int32(0)], body, lambda a, b, c, d: (a * c, b * c + d)
    kind, init_value, function = {
        "add": ("STABLEHLO_ADD", np.float32(0), np.add),
        "add int8": ("STABLEHLO_ADD", np.int8(3), np.add),
        "multiply": ("STABLEHLO_MULTIPLY", np.int32(1), np.multiply),
        "maximum": ("STABLEHLO_MAXIMUM", np.float32(-np.inf), np.maximum),
        "builtin minimum": ("MINIMUM", np.float32(0.5), np.minimum),
        "any": ("STABLEHLO_OR", np.False_, np.bitwise_or),
        "bitwise and": ("STABLEHLO_AND", np.uint16(0xFFFF), np.bitwise_and),
    }[name]
    type = init_value.dtype
    return [random(shape, type)], [init_value], make_binary_body(kind, type), lambda a, b: [function(a, b)]


MONOIDS = [
    "add",
    "add int8",
    "multiply",
    "maximum",
    "builtin minimum",
    "any",
    "bitwise and",
    "arg max",
    "not commutative",
]


@pytest.mark.parametrize(("shape", "dimensions"), [((3, 37), [1]), ((5, 2, 3), [2, 0]), ((4,), []), ((0, 3), [0])])
@pytest.mark.parametrize("name", MONOIDS)
def test_reduce(backend, name, shape, dimensions):
    inputs, init_values, body, function = make_monoid(name, shape)
    expected = specification.reduce(inputs, init_values, function, dimensions)
    check_stablehlo("REDUCE", inputs + init_values, expected, backend, dimensions=dimensions, body_subgraph_index=body)


def test_reduce_promotes_its_inputs(backend):
    x, body = random((4, 50), "int8"), make_binary_body("STABLEHLO_ADD", "int32")
    check_stablehlo("REDUCE", [x, np.int8(0)], [x.sum(1, "i")], backend, dimensions=[1], body_subgraph_index=body)


def check_reduce_window(name, shape, backend, should_check_litert=False, **options):
    options = dict.fromkeys(["window_strides", "base_dilations", "window_dilations"], [1] * len(shape)) | options
    inputs, init_values, body, function = make_monoid(name, shape)
    expected = specification.reduce_window(inputs, init_values, function, **options)
    operands = inputs + [Constant(x) for x in init_values]
    check_stablehlo(
        "REDUCE_WINDOW",
        operands,
        expected,
        backend,
        should_check_litert=should_check_litert,
        body_subgraph_index=body,
        **options,
    )


@pytest.mark.parametrize("seed", range(36))
def test_reduce_window(backend, seed):
    generator, rank = np.random.default_rng(seed), 1 + seed % 4

    def draw(low, high, count=rank):
        return generator.integers(low, high + 1, count).tolist()

    options = {name: draw(1, 2) for name in ("window_strides", "base_dilations", "window_dilations")}
    options |= {"window_dimensions": draw(1, 3), "padding": draw(-1, 2, 2 * rank)}
    check_reduce_window(MONOIDS[seed % len(MONOIDS)], tuple(draw(3, 5)), backend, **options)


@pytest.mark.parametrize("name", ["add", "maximum", "arg max", "not commutative"])
@pytest.mark.parametrize(
    "options",
    [
        {"window_dimensions": [1, 45], "padding": [0, 0, 44, 0]},
        {"window_dimensions": [1, 45], "padding": [0, 0, 0, 44]},
        {"window_dimensions": [2, 11], "padding": [0, 0, 0, 0], "window_strides": [1, 11]},
        {"window_dimensions": [1, 16], "padding": [0, 0, 30, 30], "window_dilations": [1, 2]},
        {"window_dimensions": [4, 1], "padding": [0, 0, 0, 0]},
    ],
    ids=["cumulative", "reverse cumulative", "disjoint", "dilated", "empty"],
)
def test_large_windows(backend, name, options):
    check_reduce_window(name, (3, 45), backend, **options)


@pytest.mark.parametrize("name", ["add", "maximum"])
def test_three_dimensional_pools_agree_with_litert(backend, name):
    options = {"window_dimensions": [1, 1, 3, 3, 3], "window_strides": [1, 1, 2, 2, 2], "padding": [0] * 4 + [1] * 6}
    check_reduce_window(name, (1, 2, 4, 5, 6), backend, should_check_litert=True, **options)
