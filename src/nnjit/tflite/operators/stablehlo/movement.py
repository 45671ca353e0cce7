"""StableHLO's operators that move or create elements."""

from nnjit import prims
from nnjit.ir import Value
from nnjit.ops import reshaping, slicing
from nnjit.ops.stablehlo import indexing, movement, random_bits
from nnjit.ops.stablehlo.dimensions import check_permutation, get_remaining_axes
from nnjit.ops.stablehlo.elementwise import convert_result
from nnjit.tflite.node import Node
from nnjit.tflite.registry import NUMBERS, register_operator

MOVABLE_TYPES = f"{NUMBERS} bool complex64"


@register_operator("STABLEHLO_RESHAPE", inputs=1, types=MOVABLE_TYPES)
def reshape(node: Node) -> Value:
    declared = node.get_declared_output_shape()
    if declared.count(None) != 1:
        return prims.reshape(node.get_input(0).value, node.get_saved_output_shape())
    return reshaping.reshape(node.get_input(0).value, [-1 if size is None else size for size in declared])


@register_operator("STABLEHLO_BROADCAST_IN_DIM", inputs=1, types=MOVABLE_TYPES)
def broadcast_in_dim(node: Node) -> Value:
    x, axes, shape = node.get_input(0).value, node.options.broadcast_dimensions, list(node.get_saved_output_shape())
    for axis, size in enumerate(node.get_declared_output_shape()):
        if size is None and axis in axes[: x.rank]:
            shape[axis] = x.shape[axes.index(axis)]
    return movement.broadcast_in_dim(x, tuple(shape), axes)


@register_operator("STABLEHLO_TRANSPOSE", inputs=1, types=MOVABLE_TYPES)
def transpose(node: Node) -> Value:
    x = node.get_input(0).value
    check_permutation(x.rank, node.options.permutation, "permutation")
    return prims.transpose(x, node.options.permutation)


@register_operator("STABLEHLO_CONCATENATE", inputs=(1, None), types=MOVABLE_TYPES)
def concatenate(node: Node) -> Value:
    get_remaining_axes(node.get_input(0).rank, [node.options.dimension], "dimension")
    return prims.concatenate([x.value for x in node.inputs], node.options.dimension)


@register_operator("STABLEHLO_SLICE", inputs=1, types=MOVABLE_TYPES)
def slice_strided(node: Node) -> Value:
    options = node.options
    return movement.slice_strided(
        node.get_input(0).value, options.start_indices, options.limit_indices, options.strides
    )


@register_operator("STABLEHLO_PAD", inputs=2, types=MOVABLE_TYPES)
def pad(node: Node) -> Value:
    (x, fill), options = node.inputs, node.options
    low, high = options.edge_padding_low, options.edge_padding_high
    return movement.pad(x.value, fill.value, low, high, options.interior_padding)


@register_operator("STABLEHLO_DYNAMIC_SLICE", inputs=(1, None), types=MOVABLE_TYPES)
def dynamic_slice(node: Node) -> Value:
    x, *start_indices = (tensor.value for tensor in node.inputs)
    return indexing.dynamic_slice(x, start_indices, node.options.slice_sizes)


@register_operator("STABLEHLO_DYNAMIC_UPDATE_SLICE", inputs=(2, None), types=MOVABLE_TYPES)
def dynamic_update_slice(node: Node) -> Value:
    x, update, *start_indices = (tensor.value for tensor in node.inputs)
    return slicing.update_block(x, update, indexing.stack_start_indices(x, start_indices))


@register_operator("STABLEHLO_GATHER", inputs=2, types=MOVABLE_TYPES)
def gather(node: Node) -> Value:
    (x, indices), options = node.inputs, node.options
    dimensions = indexing.GatherDimensions(
        options.offset_dims, options.collapsed_slice_dims, options.start_index_map, options.index_vector_dim
    )
    return indexing.gather(x.value, indices.value, dimensions, options.slice_sizes)


@register_operator("STABLEHLO_IOTA", inputs=0, types={"output": NUMBERS})
def iota(node: Node) -> Value:
    shape = node.get_saved_output_shape()
    return prims.broadcast_to(convert_result(movement.iota(shape, node.options.iota_dimension), node.output), shape)


@register_operator(
    "STABLEHLO_RNG_BIT_GENERATOR", inputs=1, outputs=2, types="uint64", note="The same bits as LiteRT's."
)
def rng_bit_generator(node: Node) -> tuple[Value, Value]:
    state, shape = node.get_input(0).value, node.get_saved_output_shape(1)
    return random_bits.generate_bits(state, node.options.algorithm, shape, node.outputs[1].dtype)
