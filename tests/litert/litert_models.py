"""Small models for the tests of the Interpreter and the delegate."""

import numpy as np

from support import Constant, Input, Output, Subgraph, Variable, make_variable_handle, operator, random, write_model


def build_classifier():
    """An int8 model with a dynamic batch and a signature. Tensors: 0 input, 1 weights, 2 intermediate, 3 output."""
    x = Input(random((1, 6), "int8"), scale=0.05, zero_point=-3, name="x", signature=[-1, 6])
    weights = Constant(random((4, 6), "int8", -127), scale=[0.01, 0.02, 0.03, 0.04])
    hidden = operator("FULLY_CONNECTED", [x, weights, None], Output("int8", (1, 4), scale=0.2, signature=[-1, 4]))
    y = operator("DEQUANTIZE", [hidden], Output("float32", (1, 4), name="y", signature=[-1, 4]))
    return write_model([x], [y], signatures={"serve": None})


def build_rnn():
    """An RNN whose state is tensor 4."""
    x = Input(random((2, 3)))
    inputs = [x, random((4, 3)), random((4, 4)), random((4,)), Variable("float32", (2, 4))]
    return write_model([x], [operator("RNN", inputs, Output("float32", (2, 4)), fused_activation_function="TANH")])


def build_shared_variable_model():
    """Two signatures that share a resource variable: `add` adds to it, and `scaled` returns it times a factor."""

    def read_total():
        return operator("READ_VARIABLE", [make_variable_handle()], Output("float32", (2,)))

    initializer = Subgraph([], [], [operator("ASSIGN_VARIABLE", [make_variable_handle(), np.zeros(2, np.float32)], [])])
    call_once = operator("CALL_ONCE", [], [], init_subgraph_index=initializer)
    amount, factor = Input([0.0, 0.0], name="amount"), Input([0.0], name="factor")
    total = operator("ADD", [read_total(), amount], Output("float32", (2,), name="total"))
    scaled = Subgraph([factor], [operator("MUL", [read_total(), factor], Output("float32", (2,), name="product"))])
    effects = [call_once, operator("ASSIGN_VARIABLE", [make_variable_handle(), total], [])]
    return write_model([amount], [total], effects, signatures={"add": None, "scaled": scaled})


def build_accumulator(operator_name, declared_shape=()):
    """Combines its input with a resource variable, which starts as a row of ones, and keeps the result there.

    LiteRT lets the variable change shape only if none is declared.
    """

    def add_handle():
        return operator("VAR_HANDLE", [], Output("resource"), container="box", shared_name="total")

    initializer = Subgraph([], [], [operator("ASSIGN_VARIABLE", [add_handle(), np.ones((1, 3), np.float32)], [])])
    call_once = operator("CALL_ONCE", [], [], init_subgraph_index=initializer)
    x, variable = Input(random((1, 3))), add_handle()
    stored = operator("READ_VARIABLE", [variable], Output("float32", declared_shape))
    total = operator(operator_name, [stored, x], Output("float32", (1, 3)))
    return write_model([x], [total], [call_once, operator("ASSIGN_VARIABLE", [variable, total], [])])


def build_where_model():
    """Twice the indices of the positive elements, so its output's length depends on the data."""
    x = Input(random((7,)))
    indices = operator("WHERE", [operator("GREATER", [x, [0.0]], Output("bool", (7,)))], Output("int64", (1, 1)))
    return write_model([x], [operator("ADD", [indices, indices], Output("int64", (1, 1)))])
