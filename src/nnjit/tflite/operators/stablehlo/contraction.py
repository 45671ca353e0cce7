"""STABLEHLO_DOT_GENERAL and STABLEHLO_CONVOLUTION."""

from nnjit.ir import FLOAT32, DType, Value
from nnjit.ops.conversion import has_quantized_arithmetic
from nnjit.ops.stablehlo import contraction
from nnjit.ops.stablehlo.elementwise import convert_result, get_real_value
from nnjit.ops.stablehlo.windows import make_window
from nnjit.tflite.node import Node
from nnjit.tflite.registry import NUMBERS, register_operator

_TYPES = f"{NUMBERS} bool"
_NOTE = "The output may have a wider type. `precision_config` is ignored: products have full precision."


@register_operator("STABLEHLO_DOT_GENERAL", inputs=2, types={0: _TYPES, 1: _TYPES, "output": _TYPES}, note=_NOTE)
def dot_general(node: Node) -> Value:
    (lhs, rhs), options = map(get_real_value, node.inputs), node.options
    lhs_axes = contraction.DotAxes(options.lhs_batching_dimensions, options.lhs_contracting_dimensions)
    rhs_axes = contraction.DotAxes(options.rhs_batching_dimensions, options.rhs_contracting_dimensions)
    return convert_result(contraction.dot_general(lhs, rhs, lhs_axes, rhs_axes, _get_sum_type(node)), node.output)


@register_operator("STABLEHLO_CONVOLUTION", inputs=2, types={0: _TYPES, 1: _TYPES, "output": _TYPES}, note=_NOTE)
def convolution(node: Node) -> Value:
    (lhs, rhs), options = map(get_real_value, node.inputs), node.options
    layouts = contraction.ConvolutionLayouts(
        (options.input_batch_dimension, *options.input_spatial_dimensions, options.input_feature_dimension),
        (
            options.kernel_output_feature_dimension,
            *options.kernel_spatial_dimensions,
            options.kernel_input_feature_dimension,
        ),
        (options.output_batch_dimension, *options.output_spatial_dimensions, options.output_feature_dimension),
    )
    contraction.check_layouts(lhs, rhs, layouts)
    window = make_window(
        tuple(rhs.shape[axis] for axis in options.kernel_spatial_dimensions),
        options.padding,
        window_strides=options.window_strides,
        lhs_dilation=options.lhs_dilation,
        rhs_dilation=options.rhs_dilation,
    )
    groups = options.feature_group_count, options.batch_group_count
    sums = contraction.convolution(lhs, rhs, layouts, window, options.window_reversal, *groups, _get_sum_type(node))
    return convert_result(sums, node.output)


def _get_sum_type(node: Node) -> DType:
    is_dequantized = any(map(has_quantized_arithmetic, node.inputs))
    return FLOAT32 if is_dequantized and node.output.dtype.kind != "f" else node.output.dtype
