"""Channels-last convolutions: standard, grouped, depthwise and 3-D."""

from collections.abc import Sequence

from nnjit import prims
from nnjit.ir import FLOAT32, Value, get_contiguous_strides
from nnjit.ops import dynamic_range
from nnjit.ops.layers import Layer, apply_layer
from nnjit.ops.quantization import Tensor, check_zero_point
from nnjit.ops.validation import check_rank
from nnjit.ops.windows import WindowParameters, pad_spatial
from nnjit.support.errors import InvalidModelError


def convolution(x: Tensor, layer: Layer, window: WindowParameters, margins: Sequence[tuple[int, int]] = ()) -> Value:
    """Convolve `x` with [outputs, *window, inputs] weights. The group count is the channel count over `inputs`.

    `margins` are cropped from each spatial axis of the padded input. They count for its dynamic range.
    """
    weights = layer.weights.value
    check_operands(x.value, weights, window)
    groups, remainder = divmod(int(x.shape[-1]), int(weights.shape[-1]))
    if remainder or weights.shape[0] % groups:
        raise InvalidModelError(f"filter shape {list(weights.shape)} is incompatible with {x.shape[-1]} input channels")
    window_axes = window.resolve_axes(x.shape[1:-1], weights.shape[1:-1])
    # A float input is padded before dynamic-range quantisation, so that the padding becomes its zero point.
    image = pad_spatial(x.value, window_axes, 0 if x.dtype == FLOAT32 else check_zero_point(x.zero_point, x.dtype))

    def contract(values: Value, filters: Value, zero_point: int) -> Value:
        for axis, (before, after) in enumerate(margins, 1):
            values = prims.slice_in_bounds(values, axis, before, values.shape[axis] - before - after)
        if values.rank == 5:
            return _convolve_3d(values, filters, window)
        (stride_height, stride_width), (dilation_height, dilation_width) = window.strides, window.dilations
        return prims.convolution(
            values, filters, (stride_height, stride_width), (dilation_height, dilation_width), groups, zero_point
        )

    def contract_dynamic_range() -> Value:
        non_batch_axes = range(1, image.rank)
        rows = dynamic_range.quantize_rows(image, (-1,) if layer.quantizes_per_pixel else non_batch_axes)
        integer_weights = dynamic_range.as_signed_weights(layer.weights)
        weight_sums = prims.reduce(integer_weights, "add", non_batch_axes, keep_axes=False)
        return dynamic_range.dequantize_accumulators(
            contract(rows.values, integer_weights, 0), rows, layer.weights, weight_sums
        )

    return apply_layer(Tensor(image, x.quantization), layer, contract, contract_dynamic_range)


def depthwise_convolution(x: Tensor, layer: Layer, window: WindowParameters) -> Value:
    """Convolve with [1, height, width, outputs] weights. Each input channel yields consecutive output channels."""
    weights = layer.weights.value
    check_operands(x.value, weights, window)
    multiplier, remainder = divmod(int(weights.shape[3]), int(x.shape[3]))
    if remainder or weights.shape[0] != 1:
        raise InvalidModelError(f"filter shape {list(weights.shape)} is incompatible with {x.shape[3]} input channels")
    image = x.value
    if multiplier > 1 and x.shape[3] > 1:  # With one input channel, this is a standard convolution.
        repeated = prims.broadcast_to(prims.reshape(image, (*x.shape, 1)), (*x.shape, multiplier))
        image = prims.reshape(repeated, (*x.shape[:3], weights.shape[3]))
    filters = prims.transpose(weights, (3, 1, 2, 0))
    return convolution(Tensor(image, x.quantization), layer.with_weights(filters), window)


def check_operands(x: Value, weights: Value, window: WindowParameters) -> None:
    check_rank(x, "input", len(window.strides) + 2)
    check_rank(weights, "filter", x.rank)
    if 0 in x.shape[1:] or not weights.size:
        raise InvalidModelError(
            f"only the batch size may be 0, but input shape is {list(x.shape)} and filter shape is "
            f"{list(weights.shape)}"
        )


def _convolve_3d(x: Value, weights: Value, window: WindowParameters) -> Value:
    """Lower to a 2-D convolution, by folding the filter taps along the depth axis into the channels."""
    batch, _, height, width, channels = x.shape
    depth = window._replace(padding="VALID").resolve_axes(x.shape[1:2], weights.shape[1:2])[0]
    strides, taps = get_contiguous_strides(x.shape), weights.shape[1]
    stacked = prims.as_strided(
        x,
        (batch, depth.output_size, height, width, taps, channels),
        (strides[0], strides[1] * depth.stride, strides[2], strides[3], strides[1] * window.dilations[0], 1),
    )
    images = prims.reshape(stacked, (batch * depth.output_size, height, width, taps * channels))
    filters = prims.reshape(prims.move_axis(weights, 1, 3), (weights.shape[0], *weights.shape[2:4], taps * channels))
    (_, stride_height, stride_width), (_, dilation_height, dilation_width) = window.strides, window.dilations
    accumulators = prims.convolution(images, filters, (stride_height, stride_width), (dilation_height, dilation_width))
    return prims.reshape(accumulators, (batch, depth.output_size, *accumulators.shape[1:]))
