"""IF, WHILE and STABLEHLO_COMPOSITE."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

import nnjit
from nnjit.support import deadlines
from support import (
    Input,
    Output,
    Subgraph,
    check_model,
    check_operator,
    make_variable_handle,
    operator,
    random,
    run_nnjit,
    write_model,
    write_operator_model,
)

X = random((2, 3))


def make_unary_subgraph(kind, result="float32"):
    x = Input(X)
    return Subgraph([x], [operator(kind, [x], Output(result))])


def make_loop_options(grow, effects=()):
    """Return the options of a WHILE over (count, x) that applies `grow` to x until the count is 0."""
    count, x = Input([0]), Input(X)
    condition = Subgraph([count, x], [operator("GREATER", [count, [0]], Output("bool"))])
    count, x = Input([0]), Input(X)
    body = Subgraph([count, x], [operator("SUB", [count, [1]], Output("int32")), grow(x)], effects)
    return {"cond_subgraph_index": condition, "body_subgraph_index": body}


@pytest.mark.parametrize("condition", [True, False])
def test_if(backend, condition):
    branches = {"then_subgraph_index": make_unary_subgraph("NEG"), "else_subgraph_index": make_unary_subgraph("ABS")}
    check_operator("IF", [Input([condition]), Input(X)], Output("float32"), backend, **branches)


def test_small_if_runs_without_python_and_follows_each_condition():
    branches = {"then_subgraph_index": make_unary_subgraph("NEG"), "else_subgraph_index": make_unary_subgraph("ABS")}
    model, _ = write_operator_model("IF", [Input([True]), Input(X)], Output("float32"), **branches)
    compiled = nnjit.load(model).compile()
    for condition in (True, False, False, True):
        np.testing.assert_array_equal(compiled.run(np.array([condition]), X)[0], -X if condition else abs(X))
    assert not any(step.in_python for step in compiled.explain(np.array([True]), X).steps)


@pytest.mark.parametrize("count", [0, 1, 3])
@pytest.mark.parametrize(
    "grow",
    [
        lambda x: operator("ADD", [x, x], Output("float32")),
        lambda x: operator("CONCATENATION", [x, x], Output("float32")),
    ],
    ids=["same shape", "growing"],
)
def test_while(backend, count, grow):
    outputs = [Output("int32"), Output("float32")]
    check_operator("WHILE", [Input([count]), Input(X)], outputs, backend, **make_loop_options(grow))


def halve(x):
    return operator("MUL", [x, [0.5]], Output("float32"))


def apply_loop(count, x, grow=halve):
    return operator("WHILE", [count, x], [Output("int32"), Output("float32")], **make_loop_options(grow))[1]


def check_and_detect_host_steps(model, inputs, backend):
    check_model(model, inputs, backend, runs=2)
    return any(step.in_python for step in nnjit.load(model).compile().explain(*inputs).steps)


@pytest.mark.parametrize("grow", [halve, lambda x: apply_loop([2], x)], ids=["plain", "nested"])
@pytest.mark.parametrize("count", [0, 3])
def test_counted_loop_runs_without_python(backend, count, grow):
    x = Input(X)
    assert not check_and_detect_host_steps(write_model([x], [apply_loop([count], x, grow)]), [X], backend)


def test_loop_over_an_axis_serves_each_shape(backend):
    x = Input(X, signature=[-1, 3])
    rows = operator("SLICE", [operator("SHAPE", [x], Output("int32"), out_type="int32"), [0], [1]], Output("int32"))
    model = write_model([x], [apply_loop(rows, x)])
    assert not check_and_detect_host_steps(model, [X], backend)
    compiled = nnjit.load(model).compile(backend=backend)
    for array in (X, random((5, 3)), X):
        np.testing.assert_array_equal(compiled.run(array)[0], array / 2 ** len(array))


@pytest.mark.parametrize("grow", [halve, lambda x: apply_loop([9], x)], ids=["plain", "nested"])
def test_plan_size_is_independent_of_the_trip_count(backend, grow, monkeypatch, tmp_path):
    monkeypatch.setenv("NNJIT_CACHE_DIR", str(tmp_path))
    steps = set()
    for count in (11, 15):
        x = Input(X)
        y = apply_loop([count], operator("NEG", [x], Output("float32")), grow)
        model = write_model([x], [operator("ABS", [y], Output("float32"))])
        check_model(model, [X], backend, runs=2)
        steps.add(len(nnjit.load(model).compile().explain(X).steps))
    assert len(steps) == 1


def write_loop_model(*carried, body, count=3):
    """Return a model and its inputs, for a WHILE over a count and `carried` with `body(count, *carried)`."""

    def make_inputs():
        return [Input([count]), *map(Input, carried)]

    condition_inputs, body_inputs, inputs = make_inputs(), make_inputs(), make_inputs()
    results = body(*body_inputs)
    options = {
        "cond_subgraph_index": Subgraph(
            condition_inputs, [operator("GREATER", [condition_inputs[0], [0]], Output("bool"))]
        ),
        "body_subgraph_index": Subgraph(
            body_inputs, [operator("SUB", [body_inputs[0], [1]], Output("int32")), *results]
        ),
    }
    return write_operator_model("WHILE", inputs, [Output(x.type) for x in inputs], **options)


def add(x, y):
    return operator("ADD", [x, y], Output(x.type))


def write_row_sum_model(count):
    def body(count, total, rows):
        return add(total, operator("GATHER", [rows, count], Output("float32"))), rows

    return write_loop_model(X[:1], random((5, 3)), body=body, count=count)


@pytest.mark.parametrize("count", [0, 1, 4])
@pytest.mark.parametrize(
    "make",
    [
        lambda count: write_loop_model([0], [1], body=lambda _, a, b: (b, add(a, b)), count=count),
        lambda count: write_loop_model(X, -X, body=lambda _, a, b: (add(b, b), b), count=count),
        lambda count: write_loop_model(X, X[:0], body=lambda _, a, b: (halve(a), halve(b)), count=count),
        write_row_sum_model,
    ],
    ids=["fibonacci", "unread", "empty", "indexed"],
)
def test_data_dependent_loop_runs_without_python(backend, make, count):
    assert not check_and_detect_host_steps(*make(count), backend)


@pytest.mark.parametrize("count", [1, 4])
def test_loop_may_swap_its_values(backend, count):
    """LiteRT cannot be the oracle: it overwrites the first value before it reads it."""
    _, *results = run_nnjit(*write_loop_model(X, -X, body=lambda _, a, b: (b, a), count=count), backend)
    np.testing.assert_array_equal(results, [X, -X][:: (-1) ** count])


def test_invalid_index_ends_a_loop_and_leaves_the_model_usable(backend):
    model, inputs = write_row_sum_model(4)
    compiled = nnjit.load(model).compile(backend=backend)
    for _ in range(2):
        with pytest.raises(nnjit.InputError, match=r"GATHER \(operator \d\).*\b7\b"):
            compiled.run(np.int32([7]), *inputs[1:])
        np.testing.assert_allclose(compiled.run(*inputs)[1][0], X[0] + inputs[2][1:].sum(0), rtol=1e-5)


def test_index_is_checked_only_in_the_branch_taken(backend):
    def branch(offset):
        x, index = Input(X), Input([0])
        return Subgraph([x, index], [operator("GATHER", [x, add(index, [offset])], Output("float32"))])

    options = {"then_subgraph_index": branch(0), "else_subgraph_index": branch(-5)}
    model, inputs = write_operator_model("IF", [Input([True]), Input(X), Input([1])], Output("float32"), **options)
    assert not check_and_detect_host_steps(model, inputs, backend)
    compiled = nnjit.load(model).compile(backend=backend)
    np.testing.assert_array_equal(compiled.run(np.array([False]), X, np.int32([5]))[0], X[:1])
    with pytest.raises(nnjit.InputError, match=r"GATHER.*\b5\b"):
        compiled.run(np.array([True]), X, np.int32([5]))


def test_loop_may_exceed_its_iteration_budget(backend):
    """The second compiled model starts from the cache, which holds the plan for short loops."""
    model, _ = write_loop_model([0], body=lambda count, total: [add(total, count)])
    long_count = 30_000 if backend == "native" else 300
    for _ in range(2):
        compiled = nnjit.load(model).compile(backend=backend)
        for count in (3, 3, long_count, 3, 0, long_count):
            assert compiled.run(np.int32([count]), np.int32([0]))[1].tolist() == [count * (count + 1) // 2]


def test_state_changes_once_in_a_run_whose_loop_is_long(backend):
    count, x = Input([1]), Input(X)
    start = Subgraph([], [], [operator("ASSIGN_VARIABLE", [make_variable_handle(), [0]], [])])
    call_once = operator("CALL_ONCE", [], [], init_subgraph_index=start)
    total = add(operator("READ_VARIABLE", [make_variable_handle()], Output("int32", (1,))), count)
    effects = [call_once, operator("ASSIGN_VARIABLE", [make_variable_handle(), total], [])]
    compiled = nnjit.load(write_model([count, x], [total, apply_loop(count, x)], effects)).compile(backend=backend)
    counts = [1, 2, 30_000 if backend == "native" else 300, 4]
    assert [compiled.run(np.int32([n]), X)[0].item() for n in counts] == np.cumsum(counts).tolist()


def test_data_dependent_loops_may_be_nested(backend):
    check_model(*write_loop_model(X, body=lambda count, x: [apply_loop(count, x)]), backend, runs=2)


def test_loop_in_a_composite_may_need_python(backend):
    count, x, inner_count, inner_x = Input([2]), Input(X), Input([2]), Input(X)
    options = {
        "name": "test.op",
        "decomposition_subgraph_index": Subgraph([inner_count, inner_x], [apply_loop(inner_count, inner_x)]),
    }
    (result,) = run_nnjit(
        *write_operator_model("STABLEHLO_COMPOSITE", [count, x], Output("float32"), **options), backend
    )
    np.testing.assert_array_equal(result, X / 4)


@pytest.mark.parametrize("condition", [True, False])
def test_constant_condition_is_folded(backend, condition):
    branches = {"then_subgraph_index": make_unary_subgraph("NEG"), "else_subgraph_index": make_unary_subgraph("ABS")}
    assert not check_and_detect_host_steps(
        *write_operator_model("IF", [[condition], Input(X)], Output("float32"), **branches), backend
    )


@pytest.mark.parametrize("count", [Input([2**31 - 1]), [2**31 - 1]], ids=["input", "constant"])
def test_infinite_loop_is_stopped(backend, count, monkeypatch):
    monkeypatch.setenv("NNJIT_MAX_LOOP_SECONDS", "0")
    outputs = [Output("int32"), Output("float32")]
    model, inputs = write_operator_model("WHILE", [count, Input(X)], outputs, **make_loop_options(lambda x: x))
    with pytest.raises(nnjit.DeadlineError, match=r"WHILE \(operator 0\).*NNJIT_MAX_LOOP_SECONDS"):
        nnjit.load(model).compile(backend=backend).run(*inputs)


@pytest.mark.parametrize("caller", ["WHILE", "IF", "STABLEHLO_COMPOSITE"])
def test_nested_loops_share_the_timeout(caller, monkeypatch):
    def model(loops):
        def body(x):
            for _ in range(loops):
                count = operator("CAST", [operator("REDUCE_MAX", [x, [0, 1]], Output("float32"))], Output("int32"))
                x = apply_loop(count, x, lambda x: operator("CONCATENATION", [x, x], Output("float32")))
            return x

        x, inner = Input(np.full_like(X, 2)), Input(X)
        callee = Subgraph([inner], [body(inner)])
        if caller == "WHILE":
            return write_model([x], [apply_loop([1], x, body)]), [x.value]
        if caller == "IF":
            options = {"then_subgraph_index": callee, "else_subgraph_index": callee}
            return write_operator_model(caller, [Input([True]), x], Output("float32"), **options)
        return write_operator_model(caller, [x], Output("float32"), name="test.op", decomposition_subgraph_index=callee)

    # Each reading of the clock advances it by one second.
    monkeypatch.setenv("NNJIT_MAX_LOOP_SECONDS", "30")
    monkeypatch.setattr(deadlines, "time", SimpleNamespace(monotonic=itertools.count().__next__))
    assert run_nnjit(*model(1), "reference")[0].shape == (8, 3)
    with pytest.raises(nnjit.DeadlineError, match="NNJIT_MAX_LOOP_SECONDS"):
        run_nnjit(*model(6), "reference")


@pytest.mark.parametrize("is_counted", [False, True])
def test_loop_updates_a_variable(backend, is_counted):
    def accumulate(x):
        before = operator("READ_VARIABLE", [make_variable_handle()], Output("float32", X.shape))
        effects.append(
            operator("ASSIGN_VARIABLE", [make_variable_handle(), operator("ADD", [before, x], Output("float32"))], [])
        )
        return x

    effects = []
    loop = make_loop_options(accumulate, effects)
    count, x = Input([3]), Input(X)
    start = operator("ASSIGN_VARIABLE", [make_variable_handle(), x], [])
    final_count, _ = operator("WHILE", [[3] if is_counted else count, x], [Output("int32"), Output("float32")], **loop)
    total = operator("READ_VARIABLE", [make_variable_handle()], Output("float32", X.shape))
    (_, result) = check_model(
        write_model([count, x], [final_count, total], [start]), [count.value, X], backend, kernels="BUILTIN"
    )
    np.testing.assert_allclose(result, 4 * X, rtol=1e-6)


@pytest.mark.parametrize(("kind", "result"), [("NEG", "float32"), ("WHERE", "int64")])
def test_composite_is_inlined(backend, kind, result):
    options = {"name": "test.op", "decomposition_subgraph_index": make_unary_subgraph(kind, result)}
    model, inputs = write_operator_model("STABLEHLO_COMPOSITE", [Input(X)], Output(result), **options)
    check_model(model, inputs, backend, kernels="BUILTIN_WITHOUT_DEFAULT_DELEGATES")
    assert not any(step.in_python for step in nnjit.load(model).compile().explain(*inputs).steps)


@pytest.mark.parametrize(
    ("callee", "message"), [(0, "calls itself"), (5, "calls subgraph 5"), (-1, "calls subgraph -1")]
)
def test_invalid_calls(callee, message):
    branches = {"then_subgraph_index": callee, "else_subgraph_index": callee}
    model, _ = write_operator_model("IF", [Input([True]), Input(X)], Output("float32"), **branches)
    with pytest.raises(nnjit.InvalidModelError, match=message):
        nnjit.load(model)


@pytest.mark.parametrize(("calls", "variable"), [(1, "NNJIT_MAX_NESTING"), (2, "NNJIT_MAX_OPERATORS")])
def test_nested_calls_count_against_the_limits(calls, variable):
    subgraph = make_unary_subgraph("NEG")
    for _ in range(40):
        x = y = Input(X)
        for _ in range(calls):
            y = operator("STABLEHLO_COMPOSITE", [y], Output("float32"), decomposition_subgraph_index=subgraph)
        subgraph = Subgraph([x], [y])
    with pytest.raises(nnjit.LimitError, match=variable):
        nnjit.load(write_model(subgraph.inputs, subgraph.outputs))


def test_arguments_of_the_wrong_type(backend):
    branches = {"then_subgraph_index": make_unary_subgraph("NEG"), "else_subgraph_index": make_unary_subgraph("ABS")}
    model, inputs = write_operator_model("IF", [Input([True]), Input([1])], Output("float32"), **branches)
    with pytest.raises(nnjit.InvalidModelError, match=r"takes \['float32'\], but is given \['int32'\]"):
        nnjit.load(model).compile(backend=backend).run(*inputs)


@pytest.mark.parametrize(("kind", "dtype"), [("NEG", "float32"), ("WHERE", "int64")])
def test_composite_with_an_omitted_input(backend, kind, dtype):
    unused, x = Input(X), Input(X)
    decomposition = Subgraph([unused, x], [operator(kind, [x], Output(dtype))])
    options = {"name": "test.op", "decomposition_subgraph_index": decomposition}
    result = run_nnjit(
        *write_operator_model("STABLEHLO_COMPOSITE", [None, Input(X)], Output(dtype), **options), backend
    )
    np.testing.assert_array_equal(result[0], -X if kind == "NEG" else np.argwhere(X))


def test_composite_whose_shape_comes_from_state(backend):
    make_variable_handle = operator("VAR_HANDLE", [], Output("resource"), shared_name="shape")
    shape = Input([3, 2])
    assign = operator("ASSIGN_VARIABLE", [make_variable_handle, shape], [])
    x = Input(X)
    inner_handle = operator("VAR_HANDLE", [], Output("resource"), shared_name="shape")
    reshaped = operator("RESHAPE", [x, operator("READ_VARIABLE", [inner_handle], Output("int32"))], Output("float32"))
    options = {"name": "test.op", "decomposition_subgraph_index": Subgraph([x], [reshaped])}
    outer = Input(X)
    y = operator("STABLEHLO_COMPOSITE", [outer], Output("float32"), **options)
    (result,) = run_nnjit(write_model([shape, outer], [y], [assign]), [shape.value, X], backend)
    np.testing.assert_array_equal(result, X.reshape(3, 2))
