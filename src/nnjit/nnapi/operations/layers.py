"""Convolutions, matrix multiplications, pooling and resizing."""

import math

from nnjit import prims
from nnjit.ir import FLOAT32, INT64, Dim, Shape, Value, constant
from nnjit.nnapi.node import Node
from nnjit.nnapi.registry import register_operator
from nnjit.ops import convolution, matmul, pooling, resizing
from nnjit.ops.layers import Layer, Rescaling
from nnjit.ops.quantization import Tensor
from nnjit.ops.resizing import CoordinateMapping, Interpolation
from nnjit.ops.transposed_convolution import transposed_convolution
from nnjit.ops.validation import check_rank
from nnjit.ops.windows import ExplicitPadding, Padding, WindowParameters
from nnjit.support.errors import InvalidModelError

_PADDING_SCHEMES: dict[int, Padding] = {1: "SAME", 2: "VALID"}
_MAX_EXACT_NUMERATOR = 64
_POOL_FUNCTIONS = {
    "AVERAGE_POOL_2D": pooling.average_pool,
    "MAX_POOL_2D": pooling.max_pool,
    "L2_POOL_2D": pooling.l2_pool,
}


@register_operator("CONV_2D", "GROUPED_CONV_2D")
def conv_2d(node: Node) -> Value:
    x, layer = _get_image(node), _make_layer(node, "filter", rank=4)
    groups = node.read_integer("groups") if node.has_input("groups") else 1
    if layer.weights.shape[3] * groups != x.shape[3]:
        raise InvalidModelError(
            f"filter shape {list(layer.weights.shape)} with {groups} group(s) is incompatible with {x.shape[3]} input "
            "channels"
        )
    dilations = _read_height_and_width(node, "dilation") if node.name == "CONV_2D" else (1, 1)
    return node.restore_layout(
        convolution.convolution(x, layer, _read_window_parameters(node, layer.weights.shape[1:3], dilations))
    )


@register_operator("DEPTHWISE_CONV_2D")
def depthwise_conv_2d(node: Node) -> Value:
    x, layer, multiplier = _get_image(node), _make_layer(node, "filter", rank=4), node.read_integer("multiplier")
    if x.shape[3] * multiplier != layer.weights.shape[3]:
        raise InvalidModelError(
            f"filter shape {list(layer.weights.shape)} is incompatible with {x.shape[3]} input channels and "
            f"multiplier {multiplier}"
        )
    window = _read_window_parameters(node, layer.weights.shape[1:3], _read_height_and_width(node, "dilation"))
    return node.restore_layout(convolution.depthwise_convolution(x, layer, window))


@register_operator("TRANSPOSE_CONV_2D")
def transpose_conv_2d(node: Node) -> Value:
    x, layer, strides = _get_image(node), _make_layer(node, "filter", rank=4), _read_height_and_width(node, "stride")
    size: Shape
    if node.has_input("output_shape"):
        shape = tuple(node.read_sizes("output_shape"))
        if len(shape) != 4:
            raise InvalidModelError(f"output_shape must have 4 elements, not {list(shape)}")
        window, size = (
            WindowParameters(_read_padding_scheme(node), strides),
            shape[2:] if node.read_bool("nchw") else shape[1:3],
        )
    else:
        padding = _read_explicit_padding(node)
        if min(before for before, _ in padding) < 0:
            raise InvalidModelError(f"padding_top and padding_left must not be negative, but the padding is {padding}")
        unpadded_size = [(x.shape[1 + axis] - 1) * strides[axis] + layer.weights.shape[1 + axis] for axis in (0, 1)]
        window, size = (
            WindowParameters(padding, strides),
            tuple(unpadded_size[axis] - sum(padding[axis]) for axis in (0, 1)),
        )
    return node.restore_layout(transposed_convolution(x, layer, window, size))


@register_operator("FULLY_CONNECTED")
def fully_connected(node: Node) -> Value:
    x, layer = node.get_input("input"), _make_layer(node, "weights", rank=2)
    if not 2 <= x.rank <= 4 or not layer.weights.value.size:
        raise InvalidModelError(
            f"input must have rank 2 to 4 and weights must not be empty, but their shapes are {list(x.shape)} and "
            f"{list(layer.weights.shape)}"
        )
    return matmul.fully_connected(x, layer)


@register_operator("BATCH_MATMUL")
def batch_matmul(node: Node) -> Value:
    left, right = node.get_input("left"), node.get_input("right")
    if left.rank != right.rank or left.rank > 4:
        raise InvalidModelError(
            f"inputs must have the same rank, 2 to 4, not shapes {list(left.shape)} and {list(right.shape)}"
        )
    layer = Layer(right, None, node.output, rescaling=Rescaling.FIXED_POINT_FROM_FLOAT32)
    return matmul.batch_matmul(left, layer, node.read_bool("adjoint_left"), node.read_bool("adjoint_right"))


@register_operator(*_POOL_FUNCTIONS)
def pool_2d(node: Node) -> Value:
    x, window_shape = _get_image(node).value, _read_height_and_width(node, "filter")
    return node.restore_layout(
        _POOL_FUNCTIONS[node.name](
            x, window_shape, _read_window_parameters(node, window_shape), node.output, node.activation
        )
    )


@register_operator("LOCAL_RESPONSE_NORMALIZATION")
def local_response_normalization(node: Node) -> Value:
    axis, radius = node.read_integer("axis"), node.read_integer("radius")
    bias, alpha, beta = map(node.read_float, ("bias", "alpha", "beta"))
    return pooling.local_response_normalization(node.get_input("input").value, axis, radius, bias, alpha, beta)


@register_operator("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def resize(node: Node) -> Value:
    x = _get_image(node).value
    mapping = CoordinateMapping(node.read_bool("align_corners"), node.read_bool("half_pixel_centers"))
    mapping.check_alignment()
    if node.has_input("height"):
        size = node.read_size("height"), node.read_size("width")
    else:
        size = (
            _scale_size(node, x.shape[1], node.read_float("height_scale")),
            _scale_size(node, x.shape[2], node.read_float("width_scale")),
        )
    if node.name == "RESIZE_BILINEAR":
        return node.restore_layout(resizing.resize_bilinear(x, size, mapping, Interpolation.FLOAT32))
    return node.restore_layout(resizing.resize_nearest(x, size, mapping))


def _get_image(node: Node) -> Tensor:
    x = node.get_nhwc_input()
    if 0 in x.shape[1:]:
        raise InvalidModelError(f"only the batch size may be 0, but input shape is {list(node.get_input(0).shape)}")
    return x


def _make_layer(node: Node, name: str, rank: int) -> Layer:
    x, weights, bias = node.get_input("input"), node.get_input(name), node.get_input("bias")
    check_rank(weights, name, rank)
    check_rank(bias, "bias", 1)
    if weights.quantization and not node.get_operand(name).channels:
        expected, scale = x.scale * weights.scale, node.get_operand("bias").scale
        if not math.isclose(scale, expected, rel_tol=1.1e-6):  # AOSP's 1e-6, and the rounding of its product
            raise InvalidModelError(f"bias scale must equal input scale * {name} scale = {expected}, not {scale}")
    return Layer(weights, bias.value, node.output, node.activation, Rescaling.FIXED_POINT_FROM_FLOAT32)


def _read_height_and_width(node: Node, name: str) -> tuple[int, int]:
    return node.read_integer(f"{name}_height"), node.read_integer(f"{name}_width")


def _read_padding_scheme(node: Node) -> Padding:
    code = node.read_integer("padding_scheme")
    if code not in _PADDING_SCHEMES:
        raise InvalidModelError(f"padding_scheme must be 1 (SAME) or 2 (VALID), not {code}")
    return _PADDING_SCHEMES[code]


def _read_explicit_padding(node: Node) -> ExplicitPadding:
    top, bottom, left, right = (node.read_integer(f"padding_{side}") for side in ("top", "bottom", "left", "right"))
    return (top, bottom), (left, right)


def _read_window_parameters(node: Node, window_shape: Shape, dilations: Shape = (1, 1)) -> WindowParameters:
    strides = _read_height_and_width(node, "stride")
    if node.has_input("padding_scheme"):
        return WindowParameters(_read_padding_scheme(node), strides, dilations)
    padding = _read_explicit_padding(node)
    for pair, size, dilation in zip(padding, window_shape, dilations, strict=True):
        if not all(0 <= amount <= (size - 1) * dilation for amount in pair):
            raise InvalidModelError(f"padding {padding} must be 0 or more and less than the window size {window_shape}")
    return WindowParameters(padding, strides, dilations)


def _scale_size(node: Node, length: Dim, factor: float) -> Dim:
    """Return `length * factor`, rounded to float32 and then down."""
    size = constant(length, FLOAT32) * factor
    if not math.isfinite(float(size.read()) if size.is_constant else factor):
        raise InvalidModelError(f"cannot scale a size of {length} by {factor}")
    if size.is_constant:
        return math.floor(size.read())
    numerator, denominator = factor.as_integer_ratio()
    if 0 < numerator <= _MAX_EXACT_NUMERATOR and length * numerator <= 2**24:  # float32 holds the product exactly
        return length * numerator // denominator
    return node.tracer.read_sizes(prims.floor(size).cast(INT64))[0]
