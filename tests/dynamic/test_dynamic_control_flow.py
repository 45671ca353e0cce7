"""Loops, branches and variables run in machine code, whatever their sizes and trip counts."""

import signal
import time

import dynamic_loops
import numpy as np
import pytest
from dynamic_models import SIZES, DynamicModel, apply, forbid_python_runs, make_floats, pack, repeat_while, sweep_sizes

import nnjit
from nnjit import nnapi
from nnjit.compiler.pipeline import Compilation
from support import Input, assert_same, run_litert
from support.nnapi_graphs import add_arithmetic, add_constant, add_model_reference, finish_model

STATELESS = "tensor_list reversed_tensor_list nested_loops growing_tensor stablehlo_loop prefix_attention"
STATELESS += " sliding_window shrinking_selection branches"


@pytest.mark.parametrize("name", STATELESS.split())
def test_one_compilation_serves_every_size(name, compilations, monkeypatch):
    model = DynamicModel(getattr(dynamic_loops, f"build_{name}"))
    compiled = model.compile()
    sweep_sizes(compiled, model.compile(backend="reference"), model.create_inputs)
    assert len(compilations) == 1
    forbid_python_runs(monkeypatch)
    compiled.run(*model.create_inputs(40, 3))


@pytest.mark.parametrize("name", ["tensor_list", "nested_loops", "growing_tensor", "sliding_window"])
def test_loops_agree_with_litert(name):
    model = DynamicModel(getattr(dynamic_loops, f"build_{name}"))
    inputs = model.create_inputs(9, 3)
    assert_same(model.compile().run(*inputs), run_litert(model.content, inputs), tolerance=1e-4)


@pytest.mark.parametrize("name", ["loop_with_variable", "growing_variable", "variable_growing_in_a_loop"])
def test_one_compilation_serves_every_size_of_a_variable(name, compilations):
    model = DynamicModel(getattr(dynamic_loops, f"build_{name}"))
    sweep_sizes(model.compile(), model.compile(backend="reference"), model.create_inputs)
    assert len(compilations) == 2  # the other one initializes the variable


def test_nnapi_loop_and_branch_with_unspecified_dimensions(compilations):
    def create_model():
        model = nnapi.Model()
        return model, [model.add_operand("TENSOR_FLOAT32", dims) for dims in ([0], [1])]

    def add_operation(model, name, operands, dims, dtype="TENSOR_FLOAT32"):
        model.add_operation(name, operands, [result := model.add_operand(dtype, dims)])
        return result

    condition, (x, count) = create_model()
    zero = add_constant(condition, "TENSOR_FLOAT32", np.zeros(1, np.float32), [1])
    finish_model(condition, [x, count], [add_operation(condition, "LESS", [zero, count], [1], "TENSOR_BOOL8")])
    body, (x, count) = create_model()
    longer = add_operation(body, "CONCATENATION", [x, count, add_constant(body, "INT32", np.int32(0))], [0])
    one = add_constant(body, "TENSOR_FLOAT32", np.ones(1, np.float32), [1])
    finish_model(body, [x, count], [longer, add_arithmetic(body, "SUB", count, one, [1])])
    branch, (x, count) = create_model()
    references = [add_model_reference(branch, other) for other in (condition, body)]
    finish_model(branch, [x, count], [add_operation(branch, "WHILE", [*references, x, count], [0])])
    model, (x, count) = create_model()
    flag = model.add_operand("TENSOR_BOOL8", [1])
    result = add_operation(model, "IF", [flag, *(add_model_reference(model, branch) for _ in range(2)), x, count], [0])
    rank = add_operation(model, "RANK", [x], [], "INT32")
    compiled = finish_model(model, [flag, x, count], [result, rank]).compile(threads=1, cache=False)
    for n, m in SIZES:
        values, _ = compiled.run(np.array([n > m]), np.zeros(n, np.float32), np.array([m], np.float32))
        assert values.tolist() == [0] * n + list(range(m, 0, -1))
    assert len(compilations) == 1


@pytest.mark.parametrize("name", ["tensor_list", "reversed_tensor_list"])
def test_a_tensor_list_is_written_in_place(name):
    model = DynamicModel(getattr(dynamic_loops, f"build_{name}"))
    compiled = model.compile()
    reports = [compiled.explain(*model.create_inputs(n, 2)) for n in (100, 1000)]
    short, long = (sum(step.bytes for step in report.steps if step.kernel == "copy") for report in reports)
    assert 5 * short < long < 11 * short


def test_a_size_for_which_a_branch_is_invalid_does_not_slow_the_others(monkeypatch):
    model = DynamicModel(dynamic_loops.build_branch_that_needs_rows)
    compiled = model.compile()
    sweep_sizes(compiled, model.compile(backend="reference"), model.create_inputs, [*SIZES, (0, 0), (3, 0)])
    forbid_python_runs(monkeypatch)
    compiled.run(*model.create_inputs(40, 0))


def build_overrunning_loop(n, m):
    def clear_item(index, count, items):
        return (
            dynamic_loops.increment(index),
            count,
            dynamic_loops.set_list_item(items, index, dynamic_loops.create_zeros(1, 4)),
        )

    return repeat_while(dynamic_loops.is_less, clear_item, 0, Input(m), make_floats(n, 1, 4))[2]


def test_an_invalid_size_in_a_late_iteration_is_named_and_leaves_the_loop_native(compilations, monkeypatch):
    model = DynamicModel(build_overrunning_loop)
    compiled = model.compile()
    with pytest.raises(nnjit.InputError, match=r"WHILE.*SLICE.*begin \[201, 0, 0\].*float32\[200, 1, 4\]"):
        compiled.run(*model.create_inputs(200, 300))
    assert len(compilations) < 10  # not one for each iteration
    compiled.run(*model.create_inputs(20, 10))
    forbid_python_runs(monkeypatch)
    compiled.run(*model.create_inputs(300, 200))


def build_long_loop(n, m):
    def keep_first_rows(index, count, rows):
        doubled = apply("CONCATENATION", rows, rows, axis=0)
        size = apply("ADD", apply("FLOOR_MOD", index, 2), 1)
        return dynamic_loops.increment(index), count, apply("SLICE", doubled, [0, 0], pack(size, -1))

    return repeat_while(dynamic_loops.is_less, keep_first_rows, 0, Input(n), make_floats(m + 1, 4))[2]


def test_a_timeout_ends_a_loop_whose_sizes_change_but_does_not_count_compiling(monkeypatch):
    initialize = Compilation.__init__
    monkeypatch.setattr(Compilation, "__init__", lambda *arguments: (time.sleep(1), initialize(*arguments))[1])
    model = DynamicModel(build_long_loop)
    compiled = model.compile()
    with nnapi.time_limits(timeout=0.9):
        assert compiled.run(*model.create_inputs(4, 0))[0].shape == (2, 4)
    with pytest.raises(nnjit.DeadlineError, match=r"WHILE.*timeout"), nnapi.time_limits(timeout=0.05):
        compiled.run(*model.create_inputs(2**31 - 1, 0))
    assert compiled.run(*model.create_inputs(5, 0))[0].shape == (1, 4)


def test_ctrl_c_ends_a_loop_whose_sizes_change():
    model = DynamicModel(build_long_loop)
    compiled = model.compile()
    compiled.run(*model.create_inputs(4, 0))
    previous_handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            compiled.run(*model.create_inputs(2**31 - 1, 0))
    finally:
        signal.signal(signal.SIGALRM, previous_handler)
    assert compiled.run(*model.create_inputs(5, 0))[0].shape == (1, 4)
