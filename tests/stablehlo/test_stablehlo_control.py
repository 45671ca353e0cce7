"""STABLEHLO_CASE and STABLEHLO_WHILE."""

import numpy as np
import pytest
from stablehlo_models import apply, check_stablehlo, compare, make_model, make_subgraph

import nnjit
from support import Constant, Input, Output, Subgraph, assert_same, operator, random, run_litert


def make_scaling_branch(factor, shape):
    x = Input(random(shape))
    return Subgraph([x], [operator("MUL", [x, Constant(float(factor))], Output("float32", shape))])


@pytest.fixture
def forbid_host_calls(monkeypatch):
    monkeypatch.setattr("nnjit.tflite.node.HostNode.__init__", None)


@pytest.mark.usefixtures("forbid_host_calls")
@pytest.mark.parametrize("count", [1, 2, 5])
def test_case_is_compiled(backend, count):
    x, branches = random((2, 3)), [make_scaling_branch(factor, (2, 3)) for factor in range(2, count + 2)]
    model, _ = make_model("CASE", [np.int32(0), x], [x], branch_subgraph_indices=branches)
    compiled = nnjit.load(model).compile(threads=1, backend=backend)
    for index in [*range(count + 1), -1, -(2**31)]:
        expected = [x * (2 + (index if 0 <= index < count else count - 1))]
        assert_same(compiled.run(np.int32(index), x), expected)
        assert_same(run_litert(model, [np.array(index, "i"), x]), expected)


@pytest.mark.usefixtures("forbid_host_calls")
def test_case_with_a_constant_index(backend):
    x, branches = random((4,)), [make_scaling_branch(factor, (4,)) for factor in (2, 3, 4)]
    check_stablehlo("CASE", [Constant(1), x], [x * 3], backend, branch_subgraph_indices=branches)


@pytest.mark.parametrize(("index", "expected"), [(0, [1]), (7, [2, 3])])
def test_case_with_branches_of_different_shapes(backend, index, expected):
    branches = [Subgraph([], [Constant([1])]), Subgraph([], [Constant([2, 3])])]
    check_stablehlo("CASE", [np.int32(index)], [np.array(expected, "i")], backend, branch_subgraph_indices=branches)


@pytest.mark.usefixtures("forbid_host_calls")
def test_while_is_compiled(backend):
    condition = make_subgraph(lambda _, x: compare("LT", x, Constant(100.0)), "if")
    body = make_subgraph(lambda n, x: (apply("STABLEHLO_ADD", Constant(1), n), apply("STABLEHLO_ADD", x, x)), "if")
    options = {"cond_subgraph_index": condition, "body_subgraph_index": body}
    check_stablehlo("WHILE", [np.int32(0), np.float32(3)], [np.int32(6), np.float32(192)], backend, **options)
