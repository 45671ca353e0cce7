"""Small models need no Python to run again, whatever their outputs are."""

import numpy as np
import pytest
from dynamic_loops import assign_variable, initialize_variable, read_variable
from dynamic_models import DynamicModel, apply, forbid_python_runs, get_shape, make_floats, sweep_sizes

import nnjit.litert
from support import Constant, Output, Variable, assert_same, random
from support.compare import invoke


def accumulate_in_a_variable(n, m):
    setup, total = initialize_variable(4), apply("ADD", read_variable(), apply("SUM", make_floats(n, 4), [0]))
    return [setup, assign_variable(total), total]


def keep_recurrent_state(n, m):
    operands = apply("SUM", make_floats(n, 2, 3), [0]), random((4, 3)), random((4, 4)), random((4,))
    return apply("RNN", *operands, Variable("float32", (2, 4)), output=Output("float32"))


def return_constants(n, m):
    x = make_floats(n, 4)
    return [apply("NEG", x), Constant(random((3,))), apply("NEG", Constant(random((2,)))), get_shape(x)]


def return_the_input(n, m):
    x = make_floats(n, 4)
    return [x, apply("RESHAPE", x, [-1]), apply("NEG", x)]


def return_only_the_input(n, m):
    return make_floats(n, 4)


BUILDERS = [accumulate_in_a_variable, keep_recurrent_state, return_constants, return_the_input, return_only_the_input]


@pytest.mark.parametrize("build", BUILDERS)
def test_new_sizes_use_the_native_entry(build, monkeypatch):
    model = DynamicModel(build)
    compiled, reference = model.compile(), model.compile(backend="reference")
    sweep_sizes(compiled, reference, model.create_inputs, [(6, 0)])
    runs = [model.create_inputs(n, 0) for n in (6, 0, 1, 9, 9)]
    expected = [reference.run(*inputs) for inputs in runs]
    forbid_python_runs(monkeypatch)
    for inputs, expected_results in zip(runs, expected, strict=True):
        results = compiled.run(*inputs)
        assert_same(results, expected_results, tolerance=1e-4)
        assert not np.shares_memory(results[0], inputs[0])
        for result in results:
            result[...] = 0  # a constant output must not be the model's own copy


@pytest.mark.parametrize("build", BUILDERS)
def test_the_interpreter_uses_the_native_entry(build, monkeypatch):
    model = DynamicModel(build)
    reference, inputs = model.compile(backend="reference"), model.create_inputs(5, 0)
    expected = [reference.run(*inputs) for _ in range(3)]
    interpreter = nnjit.litert.Interpreter(model_content=model.content)
    interpreter.allocate_tensors()
    invoke(interpreter, inputs)
    forbid_python_runs(monkeypatch)
    for expected_results in expected[1:]:
        assert_same(invoke(interpreter, inputs), expected_results, tolerance=1e-4)
