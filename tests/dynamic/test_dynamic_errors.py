"""The rules of operators and the limits hold for sizes that are known only at run time."""

import dynamic_loops
import numpy as np
import pytest
from dynamic_models import DynamicModel, apply, forbid_python_runs, get_size, make_floats, pack, repeat_while

import nnjit
from support import Input, Output, assert_same

INVALID_SIZES = {  # each is valid for (6, 6), and the error names the sizes (5, 7)
    r"ADD \(operator 0\).*5.*7": lambda n, m: apply("ADD", make_floats(n), make_floats(m)),
    r"RESHAPE \(operator 0\).*5, 7": lambda n, m: apply("RESHAPE", make_floats(n, m), [-1, 2]),
    r"CONCATENATION \(operator 0\).*5.*7": lambda n, m: apply(
        "CONCATENATION", make_floats(n, 1), make_floats(m, 1), axis=1
    ),
    r"BATCH_MATMUL \(operator 0\).*5.*7": lambda n, m: apply("BATCH_MATMUL", make_floats(2, n), make_floats(m, 2)),
    r"SLICE \(operator 0\).*7.*5": lambda n, m: apply("SLICE", make_floats(n), [0], Input([m])),
}


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("message", INVALID_SIZES)
def test_an_invalid_size_is_named_and_the_model_stays_native(message, is_compiled, monkeypatch):
    model = DynamicModel(INVALID_SIZES[message])
    compiled = model.compile()
    if is_compiled:
        compiled.run(*model.create_inputs(6, 6))
    with pytest.raises(nnjit.InputError, match=message):
        compiled.run(*model.create_inputs(5, 7))
    expected = model.compile(backend="reference").run(*model.create_inputs(8, 8))
    compiled.run(*model.create_inputs(6, 6))
    forbid_python_runs(monkeypatch)
    assert_same(compiled.run(*model.create_inputs(8, 8)), expected, tolerance=1e-4)


def multiply_outer(n, m):
    return apply("MUL", make_floats(n, 1), make_floats(1, n))


def multiply_and_reduce(n, m):
    x = make_floats(n, 8)
    return apply("TOPK_V2", apply("BATCH_MATMUL", x, x, adj_y=True), 1, output=[Output("float32"), Output("int32")])


def reduce_a_broadcast(n, m):
    x = make_floats(n)
    return apply("REDUCE_MAX", apply("BROADCAST_TO", x, pack(get_size(x, 0), get_size(x, 0))), [0])


def fill_from_data(n, m):
    return apply("FILL", Input([n, n]), 1.0, output="float32")


def double_in_a_loop(n, m):
    def double(index, count, x):
        return dynamic_loops.increment(index), count, apply("CONCATENATION", x, x, axis=0)

    return get_size(repeat_while(dynamic_loops.is_less, double, 0, Input(n), make_floats(1))[2], 0)


@pytest.mark.parametrize(
    ("variable", "build"),
    [
        ("NNJIT_MAX_TENSOR_BYTES", multiply_outer),
        ("NNJIT_MAX_TENSOR_BYTES", fill_from_data),
        ("NNJIT_MAX_TENSOR_BYTES", double_in_a_loop),
        ("NNJIT_MAX_ARENA_BYTES", multiply_and_reduce),
        ("NNJIT_MAX_WORK", multiply_and_reduce),
        ("NNJIT_MAX_WORK", reduce_a_broadcast),
    ],
)
def test_a_limit_holds_at_run_time(variable, build, monkeypatch):
    monkeypatch.setenv(variable, str(2**20))
    model = DynamicModel(build)
    compiled = model.compile()
    expected = compiled.run(*model.create_inputs(4, 0))
    with pytest.raises(nnjit.LimitError, match=variable):
        compiled.run(*model.create_inputs(2000, 0))
    assert_same(compiled.run(*model.create_inputs(4, 0)), expected)


def test_a_size_that_overflows_is_over_the_limit():
    compiled = DynamicModel(lambda n, m: apply("FILL", Input([n] * 4), 1.0, output="float32")).compile()
    compiled.run(np.int32([2] * 4))
    with pytest.raises(nnjit.LimitError, match="NNJIT_MAX_"):
        compiled.run(np.int32([2**16] * 4))
