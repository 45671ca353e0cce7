"""Cases of branches, loops and sizes from data that the property tests found."""

import numpy as np

import nnjit
from support import Input, Output, Subgraph, Variable, check_model, operator, random, write_model


def test_a_variable_that_is_first_read_in_a_branch(backend):
    def create_branch(kind):
        x, variable = Input(np.float32([[1]])), Variable("float32", (1, 1))
        return Subgraph([x], [operator("RNN", [x, [[kind]], [[1.0]], [0.0], variable], Output("float32", (1, 1)))])

    condition, x = Input([True]), Input(np.float32([[3]]))
    branches = {"then_subgraph_index": create_branch(1.0), "else_subgraph_index": create_branch(2.0)}
    model = write_model([condition, x], [operator("IF", [condition, x], Output("float32"), **branches)])
    compiled = nnjit.load(model).compile(backend=backend)
    assert [compiled.run(np.array([flag]), x.value)[0].item() for flag in (True, False, True)] == [3, 6, 6]


def test_an_offset_that_arithmetic_computes_from_an_input(backend):
    x, start = Input(random((9,))), Input([2])
    shifted = operator("ADD", [start, [1]], Output("int32"))
    model = write_model([x, start], [operator("STRIDED_SLICE", [x, shifted, [9], [1]], Output("float32"))])
    check_model(model, [x.value, start.value], backend)


def test_an_empty_tensor_whose_other_size_depends_on_data(backend):
    flag = Input(np.array(True))
    indices = operator("WHERE", [flag], Output("int64"))
    model = write_model([flag], [operator("CONCATENATION", [indices, indices], Output("int64"), axis=0)])
    run = nnjit.load(model).compile(backend=backend).run
    assert [run(np.array(value))[0].shape for value in (True, False)] == [(2, 0), (0, 0)]
