"""Convolutions and matrix multiplications."""

import struct
from typing import Any

from nnjit import prims
from nnjit.ir import FLOAT16, FLOAT32, INT8, INT16, INT32, UINT8, Shape, Value
from nnjit.ir.program import Quantization
from nnjit.ops import blockwise, convolution, matmul
from nnjit.ops.layers import Layer, Rescaling
from nnjit.ops.quantization import Tensor
from nnjit.ops.transposed_convolution import transposed_convolution
from nnjit.ops.validation import check_rank
from nnjit.ops.windows import Padding, WindowParameters
from nnjit.support.errors import InvalidModelError, UnsupportedError
from nnjit.tflite import flexbuffer
from nnjit.tflite.node import Node
from nnjit.tflite.registry import register_operator

_INPUT_TYPES = "float32 int8 uint8 int16"
_DYNAMIC_RANGE_NOTE = (
    "Float inputs with quantised weights are [quantised on each run](exactness.md#dynamic-range-models)."
)
_INT32_BIAS_NOTE = "With int16 inputs, an int32 bias is read as int32 even if the options omit its type."
_MICROSCALING_SPEC = "cint2_fp32_int4_e8m0_drq"
_MEDIAPIPE_OPTIONS = struct.Struct("<3i")  # padding, stride_width, stride_height
MEDIAPIPE_PADDINGS: dict[int, Padding] = {1: "SAME", 2: "VALID"}


@register_operator(
    "CONV_2D",
    max_version=8,
    inputs=(2, 3),
    types={0: _INPUT_TYPES, 1: "float32 int8 uint8 int4"},
    note=f"{_DYNAMIC_RANGE_NOTE} {_INT32_BIAS_NOTE}",
)
def conv_2d(node: Node) -> Value:
    x, window = node.get_input(0), _get_window_parameters(node, "hw")
    layer = _make_convolution_layer(node, x, bias_position=2)
    # XNNPACK runs a pointwise convolution as a fully connected layer, in which each pixel is a row.
    is_pointwise = layer.weights.shape[1:] == (1, 1, *x.shape[-1:]) and window.strides == (1, 1)
    return convolution.convolution(x, layer._replace(quantizes_per_pixel=is_pointwise), window)


@register_operator(
    "DEPTHWISE_CONV_2D",
    max_version=7,
    inputs=(2, 3),
    types={0: _INPUT_TYPES, 1: "float32 int8 uint8 int4"},
    note=f"{_DYNAMIC_RANGE_NOTE} int4 weights are unpacked for int16 inputs too; LiteRT reads them as int8.",
)
def depthwise_conv_2d(node: Node) -> Value:
    x = node.get_input(0)
    return convolution.depthwise_convolution(
        x, _make_convolution_layer(node, x, bias_position=2), _get_window_parameters(node, "hw")
    )


@register_operator("CONV_3D", inputs=(2, 3), types={0: "float32", 1: "float32"})
def conv_3d(node: Node) -> Value:
    x = node.get_input(0)
    layer = _make_convolution_layer(node, x, bias_position=2)
    check_rank(layer.weights, "filter", 5)
    if x.shape[-1:] != layer.weights.shape[3:4]:
        raise InvalidModelError(
            f"filter shape {list(layer.weights.shape)} is incompatible with input shape {list(x.shape)}"
        )
    filters = prims.move_axis(layer.weights.value, 4, 0)
    return convolution.convolution(x, layer.with_weights(filters), _get_window_parameters(node, "dhw"))


@register_operator(
    "TRANSPOSE_CONV",
    max_version=5,
    inputs=(3, 4),
    types={2: _INPUT_TYPES, 1: "float32 int8 uint8"},
    note=f"{_DYNAMIC_RANGE_NOTE} {_INT32_BIAS_NOTE}",
)
def transpose_conv(node: Node) -> Value:
    x, options = node.get_input(2), node.options
    window = WindowParameters(options.padding, (options.stride_h, options.stride_w))
    return _lower_transposed_convolution(
        x, _make_convolution_layer(node, x, bias_position=3), window, node.read_sizes(0)
    )


@register_operator("CONV_3D_TRANSPOSE", inputs=(3, 4), types={2: "float32", 1: "float32"})
def conv_3d_transpose(node: Node) -> Value:
    x = node.get_input(2)
    layer = _make_convolution_layer(node, x, bias_position=3)
    check_rank(layer.weights, "filter", 5)
    filters = prims.move_axis(layer.weights.value, 3, 0)
    return _lower_transposed_convolution(
        x, layer.with_weights(filters), _get_window_parameters(node, "dhw"), node.read_sizes(0)
    )


@register_operator(
    "Convolution2DTransposeBias", inputs=3, types={0: "float32", 1: "float32"}, note="MediaPipe's custom operator."
)
def convolution_2d_transpose_bias(node: Node) -> Value:
    if len(node.custom_bytes) < _MEDIAPIPE_OPTIONS.size:
        raise InvalidModelError(
            f"custom options must have {_MEDIAPIPE_OPTIONS.size} bytes, not {len(node.custom_bytes)}"
        )
    padding, stride_width, stride_height = _MEDIAPIPE_OPTIONS.unpack_from(node.custom_bytes)
    if padding not in MEDIAPIPE_PADDINGS:
        raise InvalidModelError(f"padding must be 1 (SAME) or 2 (VALID), not {padding}")
    x, weights, bias = node.inputs
    window = WindowParameters(MEDIAPIPE_PADDINGS[padding], (stride_height, stride_width))
    size = _infer_mediapipe_output_size(x.value, weights.value, window, node.get_saved_output_shape()[1:3])
    return transposed_convolution(x, Layer(weights, bias.value, node.output), window, size)


@register_operator(
    "FULLY_CONNECTED",
    max_version=18,
    inputs=(2, 3),
    outputs=(1, 2),
    types={
        0: f"float16 {_INPUT_TYPES}",
        1: "float32 int8 uint8 int16 int4 uint4 int2",
        "output": f"float16 {_INPUT_TYPES}",
    },
    note=f"{_DYNAMIC_RANGE_NOTE} {_INT32_BIAS_NOTE} Weights may be shuffled or blockwise; float16 inputs and uint4 "
    f"weights require blockwise. `quant_spec` may be `{_MICROSCALING_SPEC}`. The output may have another integer "
    "type than the input; LiteRT's reference kernel then crashes or reinterprets the bytes.",
)
def fully_connected(node: Node) -> Value | list[Value]:
    x, options = node.get_input(0), node.options
    if (spec := getattr(options, "quant_spec", None)) is not None and spec.size:
        return _lower_quant_spec_fully_connected(node, flexbuffer.read_map(spec.tobytes()))
    if blocks := node.get_blocks(1):
        return _lower_blockwise_fully_connected(node, blocks)
    if node.get_input_type(1) == "uint4" or x.dtype == FLOAT16:
        raise UnsupportedError("float16 inputs and uint4 weights need blockwise quantisation")
    layer = _make_layer(node, x, bias_position=2)
    if options.weights_format != "DEFAULT":
        return _lower_shuffled_fully_connected(x, layer, options.keep_num_dims)
    if layer.weights.dtype != INT16:
        layer = layer._replace(rescaling=Rescaling.DOUBLE)
    result = matmul.fully_connected(x, layer, options.keep_num_dims)
    return _apply_non_clamp_activation(result, options.fused_activation_function) if x.dtype == FLOAT32 else result


@register_operator(
    "BATCH_MATMUL",
    max_version=6,
    inputs=2,
    types={0: "float32 int8 int16", 1: "float32 int8 int16", "output": "float16 float32 int8 int16 int32"},
    note=f"{_DYNAMIC_RANGE_NOTE} Integer operands may have a scale for each column, which LiteRT reads as 0.",
)
def batch_matmul(node: Node) -> Value:
    (x, right), options = node.inputs, node.options
    _check_types(x, right)
    zero_points = [tensor.quantization.zero_point for tensor in (x, right) if tensor.quantization]
    if node.output.dtype == INT32 and any(zero_points):
        raise InvalidModelError(f"an int32 result needs operands with zero point 0, not {zero_points}")
    layer = Layer(right, None, node.output)
    return matmul.batch_matmul(x, layer, options.adj_x, options.adj_y)


def _get_window_parameters(node: Node, axes: str) -> WindowParameters:
    """Read the window options. `axes` has the letter that the option names use for each spatial axis."""
    strides = tuple(getattr(node.options, f"stride_{axis}") for axis in axes)
    dilations = tuple(getattr(node.options, f"dilation_{axis}_factor") for axis in axes)
    return WindowParameters(node.options.padding, strides, dilations)


def _check_types(x: Tensor, weights: Tensor) -> None:
    allowed = {FLOAT32: (FLOAT32, INT8, UINT8), INT16: (INT8, INT16)}.get(x.dtype, (x.dtype,))
    if weights.dtype not in allowed:
        raise InvalidModelError(f"cannot multiply {x.dtype} inputs by {weights.dtype} weights")


def _make_layer(node: Node, x: Tensor, bias_position: int) -> Layer:
    weights, bias = node.get_input(1), node.get_optional_input(bias_position)
    _check_types(x, weights)
    return Layer(weights, None if bias is None else bias.value, node.output, node.activation)


def _make_convolution_layer(node: Node, x: Tensor, bias_position: int) -> Layer:
    layer = _make_layer(node, x, bias_position)
    if layer.output.dtype != x.dtype:
        raise InvalidModelError(f"output must have the input's type {x.dtype}, not {layer.output.dtype}")
    if x.dtype == UINT8:
        return layer
    if layer.bias is None and x.dtype == INT16 and getattr(node.options, "quantized_bias_type", None) == "int32":
        layer = layer._replace(bias=prims.full(layer.weights.shape[:1], 0, INT32))  # Selects int32 accumulators.
    filters, quantization = layer.weights
    # LiteRT reads the zero point of uint8 filters only.
    symmetric = quantization and Quantization(quantization.scales, (0,) * len(quantization.scales), quantization.axis)
    return layer._replace(weights=Tensor(filters, symmetric))


def _lower_transposed_convolution(x: Tensor, layer: Layer, window: WindowParameters, shape: list[int]) -> Value:
    check_rank(x, "input", len(window.strides) + 2)
    check_rank(layer.weights, "filter", x.rank)
    if len(shape) != x.rank or (shape[0], shape[-1]) != (x.shape[0], layer.weights.shape[0]):
        raise InvalidModelError(
            f"output_shape {shape} is incompatible with batch size {x.shape[0]} and {layer.weights.shape[0]} filters"
        )
    return transposed_convolution(x, layer, window, tuple(shape[1:-1]))


def _infer_mediapipe_output_size(x: Value, weights: Value, window: WindowParameters, saved_size: Shape) -> Shape:
    """Return the output size stored in the file, unless the input was resized. No input specifies the size."""
    check_rank(x, "input", 4)
    check_rank(weights, "filter", 4)
    input_size, window_shape = x.shape[1:3], weights.shape[1:3]
    last_extent = window.strides if window.padding == "SAME" else window_shape
    computed_size = tuple((input_size[axis] - 1) * window.strides[axis] + last_extent[axis] for axis in (0, 1))
    if not any(
        map(lambda saved, extent, stride: (saved - extent) % max(stride, 1), saved_size, last_extent, window.strides)
    ):
        return computed_size  # It equals the saved size wherever that is valid, so symbolic sizes need no guard.
    is_saved_size_valid = len(saved_size) == 2 and all(
        0 <= (computed_size[axis] - saved_size[axis]) * (1 if window.padding == "SAME" else -1) < window.strides[axis]
        for axis in (0, 1)
    )
    return saved_size if is_saved_size_valid else computed_size


def _lower_blockwise_fully_connected(node: Node, blocks: blockwise.Blocks) -> Value:
    x, weights, bias, options = node.get_input(0), node.get_input(1), node.get_optional_input(2), node.options
    if weights.dtype.kind == "f" or (x.dtype.kind != "f" and x.dtype != INT8):
        raise InvalidModelError(f"cannot multiply {x.dtype} inputs by blockwise {weights.dtype} weights")
    bias_value = None if bias is None else bias.value
    layer = Layer(weights, bias_value, node.output, node.activation)

    def multiply(rows: Tensor) -> Value:
        if rows.dtype == INT8:
            return blockwise.apply_integer_layer(rows, layer, blocks, bias)
        return blockwise.apply_dynamic_range_layer(rows.value, layer, blocks)

    return matmul.apply_to_rows(x, layer, options.keep_num_dims, multiply)


def _lower_quant_spec_fully_connected(node: Node, spec: dict[str, Any]) -> Value:
    name, dilation = spec.get("spec"), spec.get("act_dilation")
    if name != _MICROSCALING_SPEC:
        raise UnsupportedError(f"quant_spec is {name!r}, but only {_MICROSCALING_SPEC!r} is supported")
    if not isinstance(dilation, int | float) or not 0 <= dilation < 2**31:
        raise InvalidModelError(f"act_dilation must be a non-negative number, not {dilation!r}")
    x = node.get_input(0)
    if (x.dtype, node.get_input_type(1)) != (FLOAT32, "int2"):
        raise InvalidModelError(
            f"quant_spec requires float32 inputs and int2 weights, not {x.dtype} and {node.get_input_type(1)}"
        )
    layer = _make_layer(node, x, bias_position=2)
    return matmul.apply_to_rows(
        x,
        layer,
        node.options.keep_num_dims,
        lambda rows: blockwise.apply_microscaled_layer(rows.value, layer, dilation),
    )


def _lower_shuffled_fully_connected(x: Tensor, layer: Layer, keep_axes: bool) -> list[Value]:
    """Lower for int8 weights stored in 4x16 tiles. The second output is LiteRT's scratch buffer."""
    stored = layer.weights.value
    check_rank(stored, "weights", 2)
    units, depth = stored.shape
    if x.dtype != UINT8 or units % 4 or depth % 16:
        raise InvalidModelError(f"shuffled weights must be uint8 in tiles of 4 by 16, not {stored.type}")
    tiles = prims.reshape(stored.bitcast(INT8), (units // 4, depth // 16, 4, 16))
    rows = prims.reshape(prims.transpose(tiles, (0, 2, 1, 3)), (units, depth))
    weights = Tensor(rows, Quantization((layer.weights.scale,), (0,)))
    return [matmul.fully_connected(x, layer._replace(weights=weights), keep_axes), x.value ^ 128]


def _apply_non_clamp_activation(x: Value, name: str) -> Value:
    """Apply TANH or SIGN_BIT, which LiteRT supports on dynamic-range layers."""
    if name == "SIGN_BIT":
        return (x < 0).cast(FLOAT32)
    return prims.tanh(x) if name == "TANH" else x
