"""The `custom_call.*` operators, for which LiteRT has only GPU kernels. Channels are the last axis."""

import math

from nnjit import prims
from nnjit.ir import Value
from nnjit.ops import blocks
from nnjit.ops.layers import reshape_bias
from nnjit.ops.reduction import reduce_mean_float
from nnjit.ops.unary import reciprocal_sqrt
from nnjit.prims.views import is_empty
from nnjit.support.errors import InvalidModelError
from nnjit.tflite.node import Node
from nnjit.tflite.registry import TensorPosition, register_operator

_FLOATS: dict[TensorPosition, str] = {0: "float32", 1: "float32", 2: "float32"}
_NOTE = "LiteRT has only a GPU kernel."


@register_operator("custom_call.GroupNorm", inputs=(1, 3), types=_FLOATS, note=_NOTE)
def group_norm(node: Node) -> Value:
    x, group_count = node.get_input(0).value, node.get_custom_size("num_groups", 32)
    if x.rank < 2 or x.shape[-1] % group_count:
        raise InvalidModelError(f"num_groups {group_count} does not divide the channels of shape {list(x.shape)}")
    grouped = prims.reshape(x, (x.shape[0], math.prod(x.shape[1:-1]), group_count, x.shape[-1] // group_count))
    return _normalize(node, grouped - reduce_mean_float(grouped, (1, 3)), (1, 3))


@register_operator("custom_call.LayerNorm", inputs=(1, 3), types=_FLOATS, note=_NOTE)
def layer_norm(node: Node) -> Value:
    x = node.get_input(0).value
    axes = (prims.normalize_axis(-1, x.rank),)
    return _normalize(node, x - reduce_mean_float(x, axes), axes)


@register_operator("custom_call.RmsNorm", inputs=(1, 2), types={0: "float32", 1: "float32"}, note=_NOTE)
def rms_norm(node: Node) -> Value:
    x = node.get_input(0).value
    return _normalize(node, x, (prims.normalize_axis(-1, x.rank),))


@register_operator("custom_call.PixelShuffle", inputs=1, types="float32", note=f"As `DEPTH_TO_SPACE`. {_NOTE}")
def pixel_shuffle(node: Node) -> Value:
    return blocks.depth_to_space(node.get_input(0).value, node.get_custom_size("block_size"))


def _normalize(node: Node, x: Value, axes: tuple[int, ...]) -> Value:
    """Divide by the root mean square over `axes`, then apply the optional scale and bias of each channel."""
    mean_square = reduce_mean_float(x * x, axes)
    shape = node.get_input(0).shape
    result = prims.reshape(x * reciprocal_sqrt(mean_square + node.get_custom_number("epsilon", 1e-6)), shape)
    for index, combine in [(1, "mul"), (2, "add")]:
        if (parameter := node.get_optional_input(index)) and not is_empty(parameter.value):
            result = Value.operate(combine, result, reshape_bias(parameter.value, shape[-1]))
    return result
