"""StableHLO's operators that take a scalar computation as a subgraph."""

from nnjit.ir import Value
from nnjit.ops.stablehlo import indexing, reduction, sorting
from nnjit.ops.stablehlo.windows import make_window
from nnjit.support.errors import InvalidModelError
from nnjit.tflite.node import Node
from nnjit.tflite.operators.stablehlo.computations import restore_sort_constants, trace_subgraph
from nnjit.tflite.registry import NUMBERS, register_operator

_TYPES = f"{NUMBERS} bool"


@register_operator(
    "STABLEHLO_SCATTER",
    inputs=(3, None),
    outputs=(1, None),
    types=_TYPES,
    note="Updates apply in row-major order. An element that is out of bounds is skipped.",
)
def scatter(node: Node) -> list[Value]:
    options, count = node.options, len(node.outputs)
    operands = _get_operands(node, 2 * count + 1)
    dimensions = indexing.ScatterDimensions(
        options.update_window_dims,
        options.inserted_window_dims,
        options.scatter_dims_to_operand_dims,
        options.index_vector_dim,
    )
    body = trace_subgraph(node.tracer, node.context.programs[options.update_computation_subgraph_index])
    return indexing.scatter(operands[:count], operands[count], operands[count + 1 :], dimensions, body)


@register_operator("STABLEHLO_SORT", inputs=(1, None), outputs=(1, None), types=_TYPES, note="Always stable.")
def sort(node: Node) -> list[Value]:
    program = restore_sort_constants(node.context.programs[node.options.comparator_subgraph_index])
    operands = _get_operands(node, len(node.outputs))
    return sorting.sort(operands, node.options.dimension, trace_subgraph(node.tracer, program))


@register_operator("STABLEHLO_REDUCE", inputs=(2, None), outputs=(1, None), types=_TYPES)
def reduce(node: Node) -> list[Value]:
    count = len(node.outputs)
    operands = _get_operands(node, 2 * count)
    body = trace_subgraph(node.tracer, node.context.programs[node.options.body_subgraph_index])
    return reduction.reduce(operands[:count], operands[count:], node.options.dimensions, body)


@register_operator("STABLEHLO_REDUCE_WINDOW", inputs=(2, None), outputs=(1, None), types=_TYPES)
def reduce_window(node: Node) -> list[Value]:
    options, count = node.options, len(node.outputs)
    operands = _get_operands(node, 2 * count)
    window = make_window(
        options.window_dimensions,
        options.padding,
        window_strides=options.window_strides,
        base_dilations=options.base_dilations,
        window_dilations=options.window_dilations,
    )
    body = trace_subgraph(node.tracer, node.context.programs[options.body_subgraph_index])
    return reduction.reduce_window(operands[:count], operands[count:], window, body)


def _get_operands(node: Node, expected_count: int) -> list[Value]:
    if node.input_count != expected_count:
        raise InvalidModelError(f"{len(node.outputs)} output(s) need {expected_count} inputs, not {node.input_count}")
    return [x.value for x in node.inputs]
