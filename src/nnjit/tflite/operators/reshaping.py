"""Operators that rearrange, join, split, slice or pad a tensor."""

from nnjit import prims
from nnjit.ir import INT8, INT32, UINT8, Value
from nnjit.ops import blocks, padding, reshaping, slicing
from nnjit.ops.conversion import cast_to_compute_type
from nnjit.ops.quantization import Activation, Tensor, apply_activation, check_zero_point, get_activation_range
from nnjit.support.errors import InvalidModelError
from nnjit.tflite.node import Node
from nnjit.tflite.registry import ANY_TYPE, NUMBERS, register_operator

_PADDED_TYPES = f"{NUMBERS} bool"
_BOUNDS_NOTE = "A start outside the input is an error; LiteRT does not always check it."


@register_operator("RESHAPE", inputs=(1, 2), types=f"{ANY_TYPE} complex128")
def reshape(node: Node) -> Value:
    x, shape = node.get_input(0), node.get_optional_input(1)
    # XNNPACK also accepts a shape input with leading axes of size 1, such as [1, rank].
    is_vector = shape and (shape.rank == 1 or (shape.shape[-1:] == (shape.value.size,) and not node.options.new_shape))
    if shape and is_vector and shape.dtype == INT32:
        return reshaping.reshape(x.value, node.read_sizes(1))
    sizes = list(node.options.new_shape or ())
    return reshaping.reshape(x.value, [] if sizes == [0] else sizes)  # Early converters wrote a scalar's shape as [0].


@register_operator("SQUEEZE", max_version=2, inputs=1, types=f"{ANY_TYPE} complex128")
def squeeze(node: Node) -> Value:
    return reshaping.squeeze(node.get_input(0).value, node.options.squeeze_dims or ())


@register_operator("EXPAND_DIMS", inputs=2, types=f"{ANY_TYPE} complex128")
def expand_dims(node: Node) -> Value:
    return reshaping.expand_dims(node.get_input(0).value, node.read_integer(1))


@register_operator("TRANSPOSE", max_version=9, inputs=2, types=ANY_TYPE)
def transpose(node: Node) -> Value:
    return prims.transpose(node.get_input(0).value, node.read_integers(1))


@register_operator("REVERSE_V2", max_version=4, inputs=2, types=ANY_TYPE, note="The axes need not be contiguous.")
def reverse(node: Node) -> Value:
    return reshaping.reverse(node.get_input(0).value, node.read_integers(1))


@register_operator("TILE", max_version=3, inputs=2, types=ANY_TYPE)
def tile(node: Node) -> Value:
    return reshaping.tile(node.get_input(0).value, node.read_sizes(1))


@register_operator("BROADCAST_TO", max_version=5, inputs=2, types=ANY_TYPE)
def broadcast_to(node: Node) -> Value:
    return prims.broadcast_to(node.get_input(0).value, reshaping.as_shape(node.read_sizes(1)))


@register_operator("BITCAST", inputs=1, types=dict.fromkeys([0, "output"], f"{NUMBERS} bool complex64"))
def bitcast(node: Node) -> Value:
    return reshaping.bitcast(node.get_input(0).value, node.output.dtype)


@register_operator(
    "CONCATENATION",
    max_version=7,
    inputs=(1, None),
    types=ANY_TYPE,
    note="8-bit inputs are requantised to the output's scale. A fused activation is applied; LiteRT's reference "
    "kernel rejects it, and XNNPACK ignores it.",
)
def concatenation(node: Node) -> Value:
    parts = [part if part.rank else Tensor(reshaping.flatten(part.value), part.quantization) for part in node.inputs]
    output, activation = node.output, node.activation
    if output.dtype in (INT8, UINT8) and all(part.dtype == output.dtype for part in parts):
        result = reshaping.concatenate_rescaled(parts, node.options.axis, output)
    else:
        result = prims.concatenate([part.value for part in parts], node.options.axis)
    if activation is Activation.NONE:
        return result
    if result.dtype.kind not in "iuf" or node.get_output_type() == "string":
        raise InvalidModelError(f"fused activation {activation.name} cannot apply to {node.get_output_type()}")
    if result.dtype.kind != "f" and result.dtype == output.dtype:
        return prims.clamp(result, *get_activation_range(activation, output))
    return apply_activation(cast_to_compute_type(result), activation).cast(result.dtype)


@register_operator("PACK", max_version=5, inputs=(1, None), types=ANY_TYPE)
def pack(node: Node) -> Value:
    _check_count("values_count", node.options.values_count, node.input_count)
    _check_same_quantization(node, node.inputs)
    return reshaping.stack([part.value for part in node.inputs], node.options.axis)


@register_operator("UNPACK", max_version=6, inputs=1, outputs=(1, None), types=ANY_TYPE)
def unpack(node: Node) -> list[Value]:
    _check_count("num", node.options.num, len(node.outputs))
    return reshaping.unstack(node.get_input(0).value, node.options.axis, node.options.num)


@register_operator("SPLIT", max_version=5, inputs=2, outputs=(1, None), types={1: ANY_TYPE})
def split(node: Node) -> list[Value]:
    _check_count("num_splits", node.options.num_splits, len(node.outputs))
    return reshaping.split_evenly(node.get_input(1).value, node.read_integer(0), node.options.num_splits)


@register_operator("SPLIT_V", max_version=3, inputs=3, outputs=(1, None), types=ANY_TYPE)
def split_v(node: Node) -> list[Value]:
    _check_count("the number of sizes", node.get_input(1).value.size, len(node.outputs))
    return reshaping.split(node.get_input(0).value, node.read_integer(2), node.read_sizes(1))


@register_operator("SLICE", max_version=8, inputs=3, types=ANY_TYPE, note=_BOUNDS_NOTE)
def slice_block(node: Node) -> Value:
    return slicing.slice_block(node.tracer, node.get_input(0).value, node.get_input(1).value, node.read_sizes(2))


@register_operator(
    "STRIDED_SLICE",
    max_version=8,
    inputs=4,
    types={0: ANY_TYPE, 1: "int32", 2: "int32", 3: "int32"},
    note="An out-of-range index on a shrunk axis is an error.",
)
def strided_slice(node: Node) -> Value:
    x, begin, end, _ = (tensor.value for tensor in node.inputs)
    options = node.options
    masks = slicing.SliceMasks(
        options.begin_mask, options.end_mask, options.shrink_axis_mask, options.new_axis_mask, options.ellipsis_mask
    )
    return slicing.strided_slice(node.tracer, x, begin, end, node.read_integers(3), masks, options.offset)


@register_operator("DYNAMIC_UPDATE_SLICE", max_version=6, inputs=3, types=ANY_TYPE)
def dynamic_update_slice(node: Node) -> Value:
    return slicing.update_block(*(tensor.value for tensor in node.inputs))


@register_operator("PAD", max_version=6, inputs=(2, 3), types=_PADDED_TYPES)
@register_operator("PADV2", max_version=6, inputs=(2, 3), types=_PADDED_TYPES)
def pad(node: Node) -> Value:
    x, fill = node.get_input(0).value, node.get_optional_input(2)
    paddings = padding.read_padding_pairs(node.tracer, node.get_input(1).value, "paddings")
    if fill is None:
        return prims.pad(x, paddings, _get_padding_value(node))
    if x.dtype.itemsize <= 2:
        _check_same_quantization(node, [fill])
    return prims.pad(x, paddings, fill.value)


@register_operator("MIRROR_PAD", max_version=3, inputs=2, types=ANY_TYPE)
def mirror_pad(node: Node) -> Value:
    paddings = padding.read_padding_pairs(node.tracer, node.get_input(1).value, "paddings")
    return padding.mirror_pad(node.get_input(0).value, paddings, repeat_edge=node.options.mode == "SYMMETRIC")


@register_operator("DILATE", inputs=3, types=_PADDED_TYPES)
def dilate(node: Node) -> Value:
    return padding.dilate(node.get_input(0).value, node.read_integers(1), node.get_input(2).value)


@register_operator("SPACE_TO_DEPTH", max_version=2, inputs=1, types=ANY_TYPE)
def space_to_depth(node: Node) -> Value:
    return blocks.space_to_depth(node.get_input(0).value, node.options.block_size)


@register_operator("DEPTH_TO_SPACE", max_version=2, inputs=1, types=ANY_TYPE)
def depth_to_space(node: Node) -> Value:
    return blocks.depth_to_space(node.get_input(0).value, node.options.block_size)


@register_operator("SPACE_TO_BATCH_ND", max_version=4, inputs=3, types=_PADDED_TYPES)
def space_to_batch(node: Node) -> Value:
    paddings = padding.read_padding_pairs(node.tracer, node.get_input(2).value, "paddings")
    return blocks.space_to_batch(node.get_input(0).value, node.read_integers(1), paddings, _get_padding_value(node))


@register_operator("BATCH_TO_SPACE_ND", max_version=4, inputs=3, types=ANY_TYPE)
def batch_to_space(node: Node) -> Value:
    crops = padding.read_padding_pairs(node.tracer, node.get_input(2).value, "crops")
    return blocks.batch_to_space(node.get_input(0).value, node.read_integers(1), crops)


def _get_padding_value(node: Node) -> int:
    """Return the stored value of real 0. LiteRT uses the zero point of 8-bit and 16-bit types only."""
    output = node.output
    if output.quantization and output.dtype.itemsize <= 2 and output.dtype == node.get_input(0).dtype:
        return check_zero_point(output.quantization.zero_point, output.dtype)
    return 0


def _check_count(name: str, declared: int, actual: int) -> None:
    if declared != actual:
        raise InvalidModelError(f"{name} is {declared}, but the tensor count is {actual}")


def _check_same_quantization(node: Node, parts: list[Tensor]) -> None:
    for part in parts:
        if part.quantization != node.output.quantization:
            raise InvalidModelError(
                f"input quantisation {part.quantization} must equal output quantisation {node.output.quantization}"
            )
