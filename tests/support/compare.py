"""Runs a model with nnjit and with LiteRT, and compares the results."""

import zlib

import numpy as np
from ai_edge_litert import interpreter as litert

import nnjit
from support.writer import write_operator_model


def random(shape, dtype="float32", low=None, high=None, seed=0):
    """Return values that depend only on the arguments. Vary `seed` for another array of the same kind.

    By default, floats are in [-2, 2], 8- and 16-bit integers cover their range, and wider ones are in [-1000, 1000].
    """
    dtype = np.dtype(dtype)
    generator = np.random.default_rng([seed, zlib.crc32(repr((shape, dtype, low, high)).encode())])
    if dtype.kind == "b":
        return np.asarray(generator.random(shape) < 0.5)
    if dtype.kind in "iu":
        info, max_magnitude = np.iinfo(dtype), np.inf if dtype.itemsize <= 2 else 1000
        low, high = (
            max(info.min, -max_magnitude) if low is None else low,
            min(info.max, max_magnitude) if high is None else high,
        )
        return np.asarray(generator.integers(low, high, shape, dtype, endpoint=True))
    real, imaginary = (generator.uniform(-2 if low is None else low, 2 if high is None else high, shape) for _ in "ri")
    return np.asarray(real + 1j * imaginary if dtype.kind == "c" else real, dtype)


def create_litert_interpreter(model, kernels="BUILTIN_REF", **arguments):
    """`kernels` may be BUILTIN_WITHOUT_DEFAULT_DELEGATES, for operators that have no reference kernel."""
    resolver = getattr(litert.OpResolverType, kernels)
    return litert.Interpreter(model_content=model, experimental_op_resolver_type=resolver, **arguments)


def invoke(interpreter, inputs):
    """Run a LiteRT-style interpreter once, resizing its inputs if necessary."""
    details = interpreter.get_input_details()
    for detail, value in zip(details, inputs, strict=True):
        if tuple(detail["shape"]) != value.shape:
            interpreter.resize_tensor_input(detail["index"], value.shape)
            interpreter.allocate_tensors()
    for detail, value in zip(details, inputs, strict=True):
        interpreter.set_tensor(detail["index"], value)
    interpreter.invoke()
    return [interpreter.get_tensor(detail["index"]) for detail in interpreter.get_output_details()]


def run_litert(model, inputs, kernels="BUILTIN_REF"):
    interpreter = create_litert_interpreter(model, kernels)
    interpreter.allocate_tensors()
    return invoke(interpreter, inputs)


def run_operator(kind, inputs, output, backend, **options):
    """Return nnjit's first result for a model of one operator. The arguments are those of `check_operator`."""
    return run_nnjit(*write_operator_model(kind, inputs, output, **options), backend)[0]


def run_nnjit(model, inputs, backend):
    return nnjit.load(model).compile(threads=1, backend=backend).run(*inputs)


def assert_same(results, expected, *, tolerance=None, steps=0):
    """Compare floats within `tolerance` (relative and absolute), integers within `steps`, and all else exactly."""
    for index, (result, expected_array) in enumerate(zip(results, expected, strict=True)):
        message = f"output {index}"
        assert (result.dtype, result.shape) == (expected_array.dtype, expected_array.shape), message
        if expected_array.dtype.kind in "fc":
            max_error = (2e-3 if expected_array.dtype == np.float16 else 1e-5) if tolerance is None else tolerance
            np.testing.assert_allclose(result, expected_array, rtol=max_error, atol=max_error, err_msg=message)
        elif steps:
            np.testing.assert_allclose(result.astype(np.int64), expected_array, rtol=0, atol=steps, err_msg=message)
        else:
            np.testing.assert_array_equal(result, expected_array, err_msg=message)


def check_model(model, inputs, backend, *, runs=1, kernels="BUILTIN_REF", tolerance=None, steps=0):
    """Compare nnjit with LiteRT over `runs` consecutive runs, so that state is tested. Return the last results."""
    interpreter = create_litert_interpreter(model, kernels)
    interpreter.allocate_tensors()
    compiled = nnjit.load(model).compile(threads=1, backend=backend)
    for _ in range(runs):
        results = compiled.run(*inputs)
        assert_same(results, invoke(interpreter, inputs), tolerance=tolerance, steps=steps)
    return results


def check_operator(
    kind, inputs, outputs, backend, /, *, runs=1, kernels="BUILTIN_REF", tolerance=None, steps=0, **options
):
    """Call `check_model` on a model of one operator. The arguments are those of `operator`."""
    model, values = write_operator_model(kind, inputs, outputs, **options)
    return check_model(model, values, backend, runs=runs, kernels=kernels, tolerance=tolerance, steps=steps)


def assert_deep_equal(actual, expected):
    """Compare nested dictionaries, lists and arrays, with their types."""
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert_deep_equal(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_deep_equal(*pair)
    elif isinstance(expected, np.ndarray | np.generic):
        assert_same([actual], [expected])
    else:
        assert actual == expected
