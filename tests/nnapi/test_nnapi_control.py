"""IF, WHILE, time limits and futures."""

from concurrent.futures import Future

import numpy as np
import pytest

import nnjit
from nnjit import nnapi
from support.nnapi_graphs import (
    add_constant,
    add_model_reference,
    build_binary_model,
    build_counting_loop,
    finish_model,
    make_float_inputs,
)

X, Y = np.float32([1, 2, 3, 4]), np.float32([10, 10, 10, 10])
ENDLESS = make_float_inputs(0, 0, 1)


def build_add_or_subtract(dims=(4,), branch_dims=(4,), omit=False):
    model = nnapi.Model()
    condition = model.add_operand("TENSOR_BOOL8", [1])
    x, result = (model.add_operand("TENSOR_FLOAT32", dims) for _ in range(2))
    y = add_constant(model, "TENSOR_FLOAT32", None if omit else Y, [4])
    branches = [add_model_reference(model, build_binary_model(operation, branch_dims)) for operation in ("ADD", "SUB")]
    model.add_operation("IF", [condition, *branches, x, y], [result])
    return finish_model(model, [condition, x], [result])


def test_if_takes_either_branch(backend):
    compiled = build_add_or_subtract().compile(backend=backend)
    np.testing.assert_array_equal(compiled.run(np.array([True]), X)[0], X + Y)
    np.testing.assert_array_equal(compiled.run(np.array([False]), X)[0], X - Y)


def test_branches_must_match_the_operation():
    with pytest.raises(nnjit.InvalidModelError, match="among the then model's inputs"):
        build_add_or_subtract(branch_dims=[3])


def test_argument_shape_must_match_the_branch(backend):
    with pytest.raises(nnjit.InputError, match=r"shape \[1\] does not fit the then_model's operand 0"):
        build_add_or_subtract(dims=[0]).compile(backend=backend).run(np.array([True]), X[:1])


def test_if_fails_on_an_operand_with_no_value(backend):
    with pytest.raises(nnjit.InvalidModelError, match="has no value"):
        build_add_or_subtract(omit=True).compile(backend=backend)
    with pytest.raises(nnjit.InputError, match="was omitted"):
        build_add_or_subtract().compile(backend=backend).run(np.array([True]), None)


@pytest.mark.parametrize(("start", "expected"), [(0, 12), (9, 12), (50, 50)])
def test_while(start, expected, backend):
    inputs = make_float_inputs(start, 3, 10)
    (result,) = build_counting_loop().compile(backend=backend).run(*inputs)
    assert result.tolist() == [expected]
    assert not np.shares_memory(result, inputs[0])


def test_small_branches_and_loops_run_without_python():
    for model, inputs in [
        (build_add_or_subtract(), [np.array([True]), X]),
        (build_counting_loop(), make_float_inputs(0, 3, 10)),
    ]:
        assert not any(step.in_python for step in model.compile().explain(*inputs).steps)


def test_loop_may_exceed_its_iteration_budget(backend):
    compiled = build_counting_loop().compile(backend=backend)
    for end in (5, 100_000 if backend == "native" else 200, 5):
        assert compiled.run(*make_float_inputs(0, 1, end))[0].tolist() == [end]


@pytest.mark.parametrize("limit", ["timeout", "loop_timeout"])
def test_infinite_loop_is_stopped_and_the_model_stays_usable(limit, backend):
    compiled = build_counting_loop().compile(backend=backend)
    with (
        pytest.raises(nnjit.DeadlineError, match=r"WHILE \(operator 0\)") as raised,
        nnapi.time_limits(**{limit: 0.02}),
    ):
        compiled.run(*ENDLESS)
    assert raised.value.code == nnapi.ResultCode.MISSED_DEADLINE_TRANSIENT
    assert compiled.run(*make_float_inputs(0, 1, 3))[0].tolist() == [3]


def test_loop_timeout_has_a_maximum(monkeypatch, backend):
    monkeypatch.setenv("NNJIT_MAX_LOOP_SECONDS", "0")
    with pytest.raises(nnjit.DeadlineError, match="over 0 seconds"), nnapi.time_limits(loop_timeout=1000):
        build_counting_loop().compile(backend=backend).run(*ENDLESS)


def test_nested_branches_share_the_timeout(monkeypatch):
    inner = None
    for _ in range(30):  # Each level calls the one below twice.
        model = nnapi.Model()
        x, y, z = (model.add_operand("TENSOR_BOOL8", [1]) for _ in range(3))
        for source, target in ((x, y), (y, z)):
            if inner is None:
                model.add_operation("LOGICAL_NOT", [source], [target])
            else:
                model.add_operation("IF", [source, *[add_model_reference(model, inner)] * 2, source], [target])
        inner = finish_model(model, [x], [z])
    monkeypatch.setenv("NNJIT_MAX_LOOP_SECONDS", "1")
    with pytest.raises(nnjit.DeadlineError, match="NNJIT_MAX_LOOP_SECONDS"):
        inner.compile(backend="reference").run(np.array([True]))


@pytest.mark.parametrize("seconds", [-1, float("nan"), "1"])
def test_invalid_timeouts(seconds):
    with pytest.raises(nnjit.InputError, match="number of seconds"), nnapi.time_limits(seconds):
        pass


def test_started_run_waits_for_its_dependencies(backend):
    dependency, x = Future(), X.copy()
    future = nnapi.start(build_binary_model().compile(backend=backend), x, Y, after=[dependency])
    with pytest.raises(TimeoutError):
        future.result(timeout=0.02)
    x += 1
    dependency.set_result(None)
    np.testing.assert_array_equal(future.result()[0], X + 1 + Y)


def test_failure_propagates_to_dependent_futures(backend):
    compiled = build_binary_model().compile(backend=backend)
    timed_out = nnapi.start(compiled, X, Y, timeout=0)
    assert isinstance(nnapi.start(compiled, X, Y, after=[timed_out]).exception(), nnjit.DeadlineError)


def test_started_run_inherits_time_limits(backend):
    with nnapi.time_limits(loop_timeout=0.01):
        future = nnapi.start(build_counting_loop().compile(backend=backend), *ENDLESS)
    assert "over 0.01 seconds" in str(future.exception())


def test_each_device_names_a_backend(backend):
    assert [device.backend for device in nnapi.DEVICES].count(backend) == 1
