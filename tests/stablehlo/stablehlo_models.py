"""Helpers that build and run models of one StableHLO operator."""

import numpy as np

from support import Input, Output, Subgraph, assert_same, operator, run_litert, run_nnjit, write_operator_model


def apply(kind, *inputs, type=None, **options):
    """Apply an operator inside a subgraph. The result has the type of the last input, unless `type` is given."""
    return operator(kind, list(inputs), Output(type or inputs[-1].type), **options)


def compare(direction, left, right, compare_type="NOTYPE"):
    options = {"comparison_direction": direction, "compare_type": compare_type}
    return apply("STABLEHLO_COMPARE", left, right, type="bool", **options)


def make_subgraph(function, types):
    """Trace `function` on scalars of the given types."""
    parameters = [Input(np.zeros((), type)) for type in types]
    results = function(*parameters)
    return Subgraph(parameters, list(results) if isinstance(results, tuple) else [results])


def make_binary_body(kind, type):
    return make_subgraph(lambda a, b: apply(kind, a, b), [type, type])


def make_model(name, inputs, outputs, **options):
    """Return the model and its input arrays. An array in `inputs` is an Input, and one in `outputs` gives the type."""
    inputs = [Input(x) if isinstance(x, np.ndarray | np.generic) else x for x in inputs]
    outputs = [x if isinstance(x, Output) else Output(x.dtype, x.shape) for x in outputs]
    return write_operator_model(f"STABLEHLO_{name}", inputs, outputs, **options)


def check_stablehlo(name, inputs, expected, backend, *, should_check_litert=False, tolerance=None, **options):
    """Assert that nnjit returns `expected`. `should_check_litert` validates `expected` against LiteRT too."""
    expected = [np.asarray(x) for x in expected]
    model, arrays = make_model(name, inputs, expected, **options)
    results = run_nnjit(model, arrays, backend)
    assert_same(results, expected, tolerance=tolerance)
    if should_check_litert:
        assert_same(run_litert(model, arrays), expected, tolerance=tolerance)
    return results
