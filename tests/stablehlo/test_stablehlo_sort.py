"""STABLEHLO_SORT."""

import numpy as np
import pytest
import specification
from stablehlo_models import apply, check_stablehlo, compare, make_model, make_subgraph

import nnjit
from support import Constant, random, run_nnjit

SPECIAL_FLOATS = np.array([1, np.nan, -0.0, -np.inf, 0, -np.nan, np.inf, -0.0, -2, np.nan, 0, 1], "f")


def canonicalize(x, zero, nan):
    unsigned_zero = apply("SELECT", apply("EQUAL", x, zero, type="bool"), zero, x)
    return apply("SELECT", apply("NOT_EQUAL", x, x, type="bool"), nan, unsigned_zero)


def compare_canonical(a, b, zero, nan):
    return compare("LT", canonicalize(a, zero, nan), canonicalize(b, zero, nan), "FLOAT_TOTAL_ORDER")


def break_tie(a, b, tie_break, direction="LT"):
    return apply("LOGICAL_OR", compare(direction, a, b), apply("LOGICAL_AND", compare("EQ", a, b), tie_break))


COMPARATORS = {
    "ascending": (lambda a, b, i, j: compare("LT", a, b), lambda a, b, i, j: a < b),
    "descending": (lambda a, b, i, j: apply("GREATER", a, b, type="bool"), lambda a, b, i, j: a > b),
    "not strict": (lambda a, b, i, j: compare("GE", a, b), lambda a, b, i, j: a > b),
    "second input": (lambda a, b, i, j: compare("LT", i, j), lambda a, b, i, j: i < j),
    "magnitude": (
        lambda a, b, i, j: compare("LT", apply("ABS", a), apply("ABS", b)),
        lambda a, b, i, j: abs(a) < abs(b),
    ),
    "lexicographic": (lambda a, b, i, j: break_tie(a, b, compare("GT", i, j)), lambda a, b, i, j: (a, j) < (b, i)),
    "no key": (lambda a, b, i, j: compare("LT", apply("SUB", a, b), Constant(0.0)), lambda a, b, i, j: a < b),
    "no key, both inputs": (
        lambda a, b, i, j: apply("SELECT", compare("EQ", a, b), compare("LT", i, j), compare("GT", a, b)),
        lambda a, b, i, j: (b, i) < (a, j),
    ),
    "constant": (lambda a, b, i, j: Constant(False), lambda a, b, i, j: False),
}


@pytest.mark.parametrize(("shape", "dimension"), [((2,), 0), ((3, 37), -1), ((2, 16, 3), 1), ((300,), 0), ((0, 3), 1)])
@pytest.mark.parametrize("name", COMPARATORS)
def test_sort_is_stable(backend, name, shape, dimension):
    inputs, (body, function) = [random(shape, "int8", -4, 4).astype("f"), random(shape, "int32")], COMPARATORS[name]
    options = {"dimension": dimension, "comparator_subgraph_index": make_subgraph(body, "ffii")}
    check_stablehlo("SORT", inputs, specification.sort(inputs, function, dimension), backend, **options)


@pytest.mark.parametrize("type", ["float16", "float64", "int8", "int64", "uint8", "uint64", "bool"])
def test_key_types(backend, type):
    x, comparator = random((2, 200), type), make_subgraph(lambda a, b: compare("LT", a, b), [type] * 2)
    check_stablehlo("SORT", [x], [np.sort(x)], backend, dimension=1, comparator_subgraph_index=comparator)


def argsort(keys, comparator, backend):
    inputs = [*keys, np.arange(keys[0].size, dtype="i")]
    subgraph = make_subgraph(comparator, [x.dtype for x in inputs for _ in "ab"])
    return run_nnjit(*make_model("SORT", inputs, inputs, dimension=0, comparator_subgraph_index=subgraph), backend)[-1]


def test_total_order(backend):
    order = argsort([SPECIAL_FLOATS], lambda a, b, *_: compare("LT", a, b, "FLOAT_TOTAL_ORDER"), backend)
    assert order.tolist() == [5, 3, 8, 2, 7, 4, 10, 0, 11, 6, 1, 9]


@pytest.mark.parametrize("is_exported", [False, True])
def test_the_comparator_of_jax_and_pytorch_ties_zeros_and_puts_nan_last(backend, is_exported):
    """LiteRT's converter writes the first argument in place of each constant."""

    def comparator(a, b, *_):
        return compare_canonical(a, b, *([a, a] if is_exported else [Constant(0.0), Constant(np.nan)]))

    np.testing.assert_array_equal(
        argsort([SPECIAL_FLOATS], comparator, backend), np.argsort(SPECIAL_FLOATS, stable=True)
    )


def test_an_exported_lexicographic_comparator_of_mixed_types(backend):
    major = random(SPECIAL_FLOATS.shape, "int32", 0, 1)
    order = argsort(
        [major, SPECIAL_FLOATS], lambda i, j, a, b, *_: break_tie(i, j, compare_canonical(a, b, i, i)), backend
    )
    np.testing.assert_array_equal(order, np.lexsort((SPECIAL_FLOATS, major)))


def test_an_inconsistent_comparator_gives_a_permutation(backend):
    order = argsort([random((41,))], lambda a, b, *_: compare("LT", apply("MUL", a, a), b), backend)
    assert sorted(order.tolist()) == list(range(41))


def test_a_comparator_must_return_bool():
    with pytest.raises(nnjit.InvalidModelError, match=r"STABLEHLO_SORT.*to one bool"):
        argsort([random((4,))], lambda a, *_: a, "reference")
