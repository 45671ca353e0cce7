"""Models with control flow or variables, as functions of two sizes."""

import numpy as np
from dynamic_models import apply, get_size, make_floats, pack, repeat_while, trace_subgraph

from support import Constant, Input, Output, Subgraph, make_output_like, make_variable_handle, operator, random

WEIGHTS = random((4, 4), "float32", -0.5, 0.5)


def is_less(a, b, *_):
    return apply("LESS", a, b, output="bool")


def increment(index):
    return apply("ADD", index, 1)


def set_list_item(items, index, item):
    """TensorListSetItem, as the converter writes it."""
    head = apply("SLICE", items, [0, 0, 0], pack(index, -1, -1))
    tail = apply("SLICE", items, pack(increment(index), 0, 0), [-1, -1, -1])
    return apply("CONCATENATION", head, apply("EXPAND_DIMS", item, 0), tail, axis=0)


def create_zeros(*sizes):
    return apply("FILL", pack(*sizes), 0.0, output="float32")


def run_recurrence(x, order=lambda index, _: index):
    def run_step(index, count, x, state, items):
        step = order(index, count)
        state = apply("TANH", apply("ADD", apply("FULLY_CONNECTED", state, WEIGHTS), apply("GATHER", x, step)))
        return increment(index), count, x, state, set_list_item(items, step, state)

    count, batch = get_size(x, 0), get_size(x, 1)
    return repeat_while(is_less, run_step, 0, count, x, create_zeros(batch, 4), create_zeros(count, batch, 4))[4]


def build_tensor_list(n, m):
    return run_recurrence(make_floats(n, m, 4))


def build_reversed_tensor_list(n, m):
    return run_recurrence(make_floats(n, m, 4), lambda index, count: apply("SUB", count, increment(index)))


def build_nested_loops(n, m):
    def run_layer(index, count, x):
        return increment(index), count, run_recurrence(x)

    return repeat_while(is_less, run_layer, 0, Input(m % 4), make_floats(n, 2, 4))[2]


def build_growing_tensor(n, m, kind="WHILE"):
    def append_row(index, count, rows):
        row = apply("TANH", apply("FULLY_CONNECTED", apply("MEAN", rows, [0], keep_dims=True), WEIGHTS))
        return increment(index), count, apply("CONCATENATION", rows, row, axis=0)

    return repeat_while(is_less, append_row, 0, Input(n), make_floats(m + 1, 4), kind=kind)[2]


def build_stablehlo_loop(n, m):
    return build_growing_tensor(n, m, "STABLEHLO_WHILE")


def build_prefix_attention(n, m):
    """Each step reads all earlier rows of a buffer, and writes the next one."""

    def run_step(index, count, rows):
        prefix = apply("STRIDED_SLICE", rows, [0], pack(index), [1])
        row = apply(
            "MEAN",
            apply("BATCH_MATMUL", apply("BATCH_MATMUL", prefix, prefix, adj_y=True), prefix),
            [0],
            keep_dims=True,
        )
        return increment(index), count, apply("DYNAMIC_UPDATE_SLICE", rows, apply("TANH", row), pack(index, 0))

    x = make_floats(n + 1, 4)
    return repeat_while(is_less, run_step, 1, get_size(x, 0), x)[2]


def build_sliding_window(n, m):
    """The body is invalid for its first index if the loop has no iterations."""

    def add_window(index, count, x, total):
        window = apply("SLICE", x, pack(index, 0), [3, -1])
        return increment(index), count, x, apply("ADD", total, apply("REDUCE_MAX", window, [0]))

    x = make_floats(n, m)
    return repeat_while(is_less, add_window, 0, apply("SUB", get_size(x, 0), 2), x, create_zeros(get_size(x, 1)))[3]


def build_shrinking_selection(n, m):
    def drop_small(x):
        is_large = apply("GREATER", x, apply("MEAN", x, [0]), output="bool")
        return apply("GATHER_ND", x, apply("WHERE", is_large, output="int64"))

    return repeat_while(lambda x: apply("GREATER", get_size(x, 0), 2, output="bool"), drop_small, make_floats(n * m))


def read_variable():
    return operator("READ_VARIABLE", [make_variable_handle()], Output("float32"))


def assign_variable(value):
    return operator("ASSIGN_VARIABLE", [make_variable_handle(), value], [])


def initialize_variable(*shape):
    initializer = Subgraph([], [], [assign_variable(np.ones(shape, np.float32))])
    return operator("CALL_ONCE", [], [], init_subgraph_index=initializer)


def build_loop_with_variable(n, m):
    def accumulate(index, count, x):
        return increment(index), count, x, assign_variable(apply("ADD", read_variable(), apply("GATHER", x, index)))

    setup, x = initialize_variable(4), make_floats(n, 4)
    return [setup, repeat_while(is_less, accumulate, 0, get_size(x, 0), x)[0], read_variable()]


def build_growing_variable(n, m):
    setup = initialize_variable(1, 4)
    rows = apply("CONCATENATION", read_variable(), make_floats(n, 4), axis=0)
    return [setup, assign_variable(rows), apply("MEAN", rows, [0])]


def build_variable_growing_in_a_loop(n, m):
    def append_row(index, count, row):
        return increment(index), count, row, assign_variable(apply("CONCATENATION", read_variable(), row, axis=0))

    return [
        initialize_variable(1, 4),
        repeat_while(is_less, append_row, 0, Input(n), make_floats(1, 4))[0],
        read_variable(),
    ]


def build_branches(n, m):
    x = make_floats(n, m)
    doubled, unchanged = (
        trace_subgraph(f, [x]) for f in (lambda y: apply("TILE", y, [2, 1]), lambda y: apply("NEG", y))
    )
    return [
        apply(
            "IF",
            Input(n % 2 == 0),
            x,
            output=make_output_like(x),
            then_subgraph_index=doubled,
            else_subgraph_index=unchanged,
        ),
        apply(
            "STABLEHLO_CASE",
            Input(m % 3),
            x,
            output=make_output_like(x),
            branch_subgraph_indices=[doubled, unchanged, doubled],
        ),
        apply("STABLEHLO_COMPOSITE", x, name="example.tile", decomposition_subgraph_index=doubled),
    ]


def build_branch_that_needs_rows(n, m):
    x = make_floats(n, 4)
    last_row = trace_subgraph(lambda y: apply("STRIDED_SLICE", y, [-1], [0], [1], shrink_axis_mask=1), [x])
    default = trace_subgraph(lambda _: apply("NEG", Constant(WEIGHTS[0])), [x])
    has_rows = apply("GREATER", get_size(x, 0), 0, output="bool")
    return apply(
        "IF", has_rows, x, output=make_output_like(x), then_subgraph_index=last_row, else_subgraph_index=default
    )
