"""Pooling, local response normalisation and resizing."""

from nnjit.ir import UINT8, Shape, Value
from nnjit.ops import pooling, resizing
from nnjit.ops.quantization import Activation
from nnjit.ops.resizing import CoordinateMapping, Interpolation
from nnjit.ops.windows import WindowParameters
from nnjit.support.errors import InvalidModelError
from nnjit.tflite.node import Node
from nnjit.tflite.registry import register_operator

_POOL_FUNCTIONS = {
    "AVERAGE_POOL_2D": pooling.average_pool,
    "MAX_POOL_2D": pooling.max_pool,
    "L2_POOL_2D": pooling.l2_pool,
    "AveragePool3D": pooling.average_pool,
    "MaxPool3D": pooling.max_pool,
}
_NAN_NOTE = "NaN propagates; LiteRT's reference kernel ignores it."


@register_operator("AVERAGE_POOL_2D", max_version=3, inputs=1, types="float32 int8 uint8 int16")
@register_operator("MAX_POOL_2D", max_version=3, inputs=1, types="float32 int8 uint8 int16", note=_NAN_NOTE)
@register_operator("L2_POOL_2D", inputs=1, types="float32")
def pool_2d(node: Node) -> Value:
    options = node.options
    window_shape = (options.filter_height, options.filter_width)
    window = WindowParameters(options.padding, (options.stride_h, options.stride_w), accepts_oversized_window=True)
    x = node.get_input(0).value
    return _POOL_FUNCTIONS[node.name](x, window_shape, window, node.output, node.activation)


@register_operator("AveragePool3D", inputs=1, types="float32 int8 int16")
@register_operator("MaxPool3D", inputs=1, types="float32 int8 int16", note=_NAN_NOTE)
def pool_3d(node: Node) -> Value:
    layout, padding = node.custom_options.get("data_format"), node.custom_options.get("padding")
    if layout != "NDHWC" or padding not in ("SAME", "VALID"):
        raise InvalidModelError(f"data_format must be NDHWC and padding SAME or VALID, not {layout!r} and {padding!r}")
    window = WindowParameters(padding, _get_spatial_option(node, "strides"), (1, 1, 1))
    return _POOL_FUNCTIONS[node.name](
        node.get_input(0).value, _get_spatial_option(node, "ksize"), window, node.output, Activation.NONE
    )


@register_operator(
    "LOCAL_RESPONSE_NORMALIZATION",
    inputs=1,
    types="float32",
    note="The window extends `radius` to each side, as in LiteRT's default kernel; its reference kernel omits one "
    "element.",
)
def local_response_normalization(node: Node) -> Value:
    x, options = node.get_input(0).value, node.options
    return pooling.local_response_normalization(x, -1, options.radius, options.bias, options.alpha, options.beta)


@register_operator(
    "RESIZE_BILINEAR",
    max_version=4,
    inputs=2,
    types="float32 int8 uint8 int16",
    note="Fixed-point coordinates past the edge of the image are clamped; LiteRT reads out of bounds.",
)
def resize_bilinear(node: Node) -> Value:
    x = node.get_input(0).value
    interpolation = Interpolation.FLOAT32 if x.dtype == UINT8 else Interpolation.FIXED_POINT
    return resizing.resize_bilinear(x, tuple(node.read_sizes(1)), _get_coordinate_mapping(node), interpolation)


@register_operator(
    "RESIZE_NEAREST_NEIGHBOR",
    max_version=4,
    inputs=2,
    types="bool float16 float32 int8 int16 int32 uint8 uint16 uint32",
)
def resize_nearest_neighbor(node: Node) -> Value:
    x, size = node.get_input(0).value, tuple(node.read_sizes(1))
    return resizing.resize_nearest(x, size, _get_coordinate_mapping(node), accepts_empty_result=True)


def _get_coordinate_mapping(node: Node) -> CoordinateMapping:
    return CoordinateMapping(node.options.align_corners, node.options.half_pixel_centers)


def _get_spatial_option(node: Node, key: str) -> Shape:
    match node.custom_options.get(key):
        case [1, int(depth), int(height), int(width), 1] if max(depth, height, width) < 2**31:
            return depth, height, width
        case other:
            raise InvalidModelError(f"option {key!r} must be [1, depth, height, width, 1], not {other!r}")
