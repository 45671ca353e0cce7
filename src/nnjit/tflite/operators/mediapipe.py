"""MediaPipe's custom operators, other than Convolution2DTransposeBias."""

import struct

from nnjit.ir import INT32, Shape, Value
from nnjit.ops import argmax_pooling, warping
from nnjit.ops.quantization import Activation, apply_activation
from nnjit.ops.windows import WindowParameters
from nnjit.support.errors import InvalidModelError, UnsupportedError
from nnjit.tflite.node import Node
from nnjit.tflite.operators.layers import MEDIAPIPE_PADDINGS
from nnjit.tflite.registry import TensorPosition, register_operator

_POOL_OPTIONS = struct.Struct("<6i")  # the leading fields of TfLitePoolParams
_ACTIVATIONS = dict(enumerate([Activation.NONE, Activation.RELU, Activation.RELU1, Activation.RELU6]))
_TWO_FLOATS: dict[TensorPosition, str] = {0: "float32", 1: "float32"}
_NO_CPU_KERNEL = "MediaPipe's, by its CPU kernel. LiteRT has only a GPU kernel."
_VERSION_2 = f"Version 2. {_NO_CPU_KERNEL}"


@register_operator(
    "MaxPoolingWithArgmax2D",
    inputs=1,
    outputs=2,
    types="float32",
    note="MediaPipe's. As in LiteRT, an index is the bits of an int32, and counts a window in column-major order.",
)
def max_pooling_with_argmax(node: Node) -> tuple[Value, Value]:
    window, parameters, activation = _read_pool_options(node)
    maxima, indices = argmax_pooling.max_pool_with_argmax(node.get_input(0).value, window, parameters)
    return apply_activation(maxima, activation), indices.bitcast(node.outputs[1].dtype)


@register_operator(
    "MaxUnpooling2D",
    inputs=2,
    types={0: "float32", 1: "float32 int32"},
    note="MediaPipe's. Indices are as in `MaxPoolingWithArgmax2D`, and strides must equal the window.",
)
def max_unpooling(node: Node) -> Value:
    window, parameters, _ = _read_pool_options(node)
    if parameters.strides != window:
        raise UnsupportedError(f"strides {list(parameters.strides)} must equal the window {list(window)}")
    x, indices = node.inputs
    return argmax_pooling.max_unpool(x.value, indices.value.bitcast(INT32), window)


@register_operator("Resampler", inputs=2, types=_TWO_FLOATS, note=_NO_CPU_KERNEL)
def resampler(node: Node) -> Value:
    return warping.resample(*(x.value for x in node.inputs))


@register_operator("TransformTensorBilinear", max_version=2, inputs=2, types=_TWO_FLOATS, note=_VERSION_2)
def transform_tensor_bilinear(node: Node) -> Value:
    _reject_version_1(node, "output_size")
    image, transform = node.inputs
    size = node.get_custom_size("output_height"), node.get_custom_size("output_width")
    return warping.warp_affine(image.value, transform.value, size)


@register_operator("TransformLandmarks", max_version=2, inputs=2, types=_TWO_FLOATS, note=_VERSION_2)
def transform_landmarks(node: Node) -> Value:
    _reject_version_1(node, "dimensions")
    return warping.transform_landmarks(*(x.value for x in node.inputs))


@register_operator("Landmarks2TransformMatrix", max_version=2, inputs=1, types="float32", note=_VERSION_2)
def landmarks_to_transform_matrix(node: Node) -> Value:
    _reject_version_1(node, "subset")
    subset = node.custom_options.get("subset_idxs")
    if not isinstance(subset, list) or not all(isinstance(index, int) for index in subset):
        raise InvalidModelError(f"option 'subset_idxs' must be a list of integers, not {subset!r}")
    return warping.fit_crop_transform(
        node.get_input(0).value,
        subset,
        (int(node.get_custom_number("left_rotation_idx")), int(node.get_custom_number("right_rotation_idx"))),
        node.get_custom_number("target_rotation_radians"),
        (node.get_custom_size("output_width"), node.get_custom_size("output_height")),
        (node.get_custom_number("scale_x"), node.get_custom_number("scale_y")),
    )


def _read_pool_options(node: Node) -> tuple[Shape, WindowParameters, Activation]:
    if len(node.custom_bytes) < _POOL_OPTIONS.size:
        raise InvalidModelError(f"custom options must have {_POOL_OPTIONS.size} bytes, not {len(node.custom_bytes)}")
    padding, stride_w, stride_h, width, height, activation = _POOL_OPTIONS.unpack_from(node.custom_bytes)
    if padding not in MEDIAPIPE_PADDINGS or activation not in _ACTIVATIONS or min(width, height) < 1:
        raise InvalidModelError(f"invalid padding {padding}, activation {activation} or window {[height, width]}")
    parameters = WindowParameters(MEDIAPIPE_PADDINGS[padding], (stride_h, stride_w))
    return (height, width), parameters, _ACTIVATIONS[activation]


def _reject_version_1(node: Node, version_1_option: str) -> None:
    if version_1_option in node.custom_options:
        raise UnsupportedError(f"option {version_1_option!r} belongs to version 1, and only version 2 is supported")
