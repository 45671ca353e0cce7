"""The StableHLO operators that converters emit and LiteRT has kernels for."""

from benchmarks.cases.indexing import make_index_input
from benchmarks.cases.registry import make_input, make_output, register_case
from support import Constant, Input, Output, Subgraph, operator


def make_body(operator_name):
    parameters = [Input(0.0), Input(0.0)]
    return Subgraph(parameters, [operator(operator_name, parameters, Output("float32"))])


@register_case("STABLEHLO_GATHER", "float32")
def build_row_gather(type, size):
    options = {"offset_dims": [1], "collapsed_slice_dims": [0], "start_index_map": [0], "index_vector_dim": 1}
    inputs = [make_input(type, size.matrix), make_index_input((size.pixels, 1), size.pixels)]
    return inputs, Output(type, size.matrix), options | {"slice_sizes": [1, size.channels]}


@register_case("STABLEHLO_SCATTER", "float32")
def build_index_add(type, size):
    inputs = [
        make_input(type, size.matrix),
        make_index_input((size.pixels, 1), size.pixels),
        make_input(type, size.matrix, seed=1),
    ]
    options = {"update_window_dims": [1], "inserted_window_dims": [0], "scatter_dims_to_operand_dims": [0]}
    options |= {"index_vector_dim": 1, "update_computation_subgraph_index": make_body("STABLEHLO_ADD")}
    return inputs, make_output(type), options


@register_case("STABLEHLO_PAD", "float32")
def build_interleave(type, size):
    options = {"edge_padding_low": [0, 0], "edge_padding_high": [0, 1], "interior_padding": [0, 1]}
    return [make_input(type, size.matrix), Constant(0.0)], make_output(type), options


@register_case("STABLEHLO_REDUCE_WINDOW", "float32")
def build_max_pool_3d(type, size):
    options = dict.fromkeys(["base_dilations", "window_dilations"], [1] * 5)
    options |= {"window_dimensions": [1, 1, 3, 3, 3], "window_strides": [1, 1, 2, 2, 2], "padding": [0] * 4 + [1] * 6}
    inputs = [make_input(type, (1, size.channels // 8, 8, size.side, size.side)), Constant(float("-inf"))]
    return inputs, make_output(type), options | {"body_subgraph_index": make_body("STABLEHLO_MAXIMUM")}
