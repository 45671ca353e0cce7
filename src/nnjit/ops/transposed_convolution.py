"""Transposed convolution, as polyphase filters: neither the input nor the filter gets inserted zeros.

Along an axis, filter tap t takes input pixel i to output pixel i * stride + t * dilation. Output pixels that are equal
modulo the stride form a phase, and use the same taps. So a phase is a convolution with stride 1.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nnjit import prims
from nnjit.ir import FLOAT32, INT32, Dim, Shape, Value, constant
from nnjit.ir.symbolic import max_dim, min_dim
from nnjit.ops.convolution import check_operands, convolution
from nnjit.ops.layers import Layer, reshape_bias
from nnjit.ops.quantization import Tensor
from nnjit.ops.weights import get_weight_zero_point
from nnjit.ops.windows import WindowParameters
from nnjit.support.errors import InvalidModelError, UnsupportedError

_MAX_CONVOLUTIONS = 512  # Without dilation, there are at most 2 for each axis.


class _PhaseGroup(NamedTuple):
    """Consecutive phases of one axis that read the same input pixels. One convolution computes them as channels."""

    phase_count: int
    distances: tuple[int, ...] = ()  # from the output's position, over the stride, back to each input pixel
    taps: tuple[tuple[int, ...], ...] = ()  # by phase, then by distance


def transposed_convolution(x: Tensor, layer: Layer, window: WindowParameters, size: Shape) -> Value:
    """Compute the input gradient of the convolution that `window` describes on an image of spatial shape `size`.

    The weights are [outputs, *window, inputs].
    """
    weights = layer.weights.value
    check_operands(x.value, weights, window)
    if any(length < 1 for length in size):
        raise InvalidModelError(f"output size {list(size)} must be positive")
    window_axes = window.resolve_axes(size, weights.shape[1:-1])
    if weights.shape[-1] != x.shape[-1] or tuple(axis.output_size for axis in window_axes) != x.shape[1:-1]:
        raise InvalidModelError(
            f"output size {list(size)} is incompatible with input shape {list(x.shape)}, filter shape "
            f"{list(weights.shape)}, strides {list(window.strides)} and padding {window.padding}"
        )
    groups_by_axis = list(map(_group_phases, weights.shape[1:-1], window.strides, window.dilations))
    if math.prod(map(len, groups_by_axis)) > _MAX_CONVOLUTIONS:
        raise UnsupportedError(
            f"strides {list(window.strides)} and dilations {list(window.dilations)} split the filter into more than "
            f"{_MAX_CONVOLUTIONS} parts"
        )
    overlaps = [(axis.extent - 1) // axis.stride for axis in window_axes]  # the largest distance
    paddings, crop_starts, phase_shape = [], [], [x.shape[0]]
    for axis, overlap in zip(window_axes, overlaps, strict=True):
        first = min_dim(overlap, axis.before // axis.stride)
        stop = max_dim((axis.before + axis.length - 1) // axis.stride + 1, axis.output_size)
        paddings.append((overlap - first, stop - axis.output_size))
        crop_starts.append(axis.before - first * axis.stride)
        phase_shape.append(stop - first)

    def compute_phases(groups: Sequence[_PhaseGroup]) -> Value:
        """Return [batch, height, phases, width, phases, ..., outputs], for all phases of the axes after `groups`."""
        if len(groups) < len(window_axes):
            parts = [compute_phases([*groups, group]) for group in groups_by_axis[len(groups)]]
            return prims.concatenate(parts, 2 * len(groups) + 2)
        shape = (*phase_shape, *(group.phase_count for group in groups), weights.shape[0])
        if all(group.taps for group in groups):
            phases = prims.reshape(_convolve_phases(x, layer, groups, paddings, overlaps), shape)
        else:
            phases = prims.broadcast_to(_compute_bias_only(x, layer), shape)
        paired = [axis + offset for axis in range(1, len(groups) + 1) for offset in (0, len(groups))]
        return prims.transpose(phases, (0, *paired, -1))

    lengths = [length * stride for length, stride in zip(phase_shape[1:], window.strides, strict=True)]
    result = prims.reshape(compute_phases([]), (x.shape[0], *lengths, weights.shape[0]))
    for axis_index, (start, length) in enumerate(zip(crop_starts, size, strict=True), 1):
        result = prims.slice_in_bounds(result, axis_index, start, length)
    return result


def _group_phases(tap_count: int, stride: int, dilation: int) -> list[_PhaseGroup]:
    taps_by_phase: dict[int, list[int]] = defaultdict(list)
    for tap in reversed(range(tap_count)):
        taps_by_phase[tap * dilation % stride].append(tap)
    groups: list[_PhaseGroup] = []
    for phase, next_phase in itertools.pairwise([*sorted(taps_by_phase), stride]):
        taps = tuple(taps_by_phase[phase])
        distances = tuple(tap * dilation // stride for tap in taps)
        previous = groups.pop() if groups and groups[-1].distances == distances else _PhaseGroup(0)
        groups.append(_PhaseGroup(previous.phase_count + 1, distances, (*previous.taps, taps)))
        if next_phase > phase + 1:
            groups.append(_PhaseGroup(next_phase - phase - 1))
    return groups


def _convolve_phases(
    x: Tensor, layer: Layer, groups: Sequence[_PhaseGroup], paddings: Sequence[tuple[Dim, Dim]], overlaps: Sequence[int]
) -> Value:
    """Return a convolution whose output channels are [*phases, outputs]."""
    weights, quantization = layer.weights
    output_channels, phase_count = weights.shape[0], math.prod(group.phase_count for group in groups)
    # Each spatial axis becomes (phase, tap). The reverse order keeps the remaining axis indices valid.
    for axis in range(len(groups), 0, -1):
        weights = prims.gather(weights, constant(np.array(groups[axis - 1].taps, INT32)), axis)
    phase_axes, tap_axes = range(1, weights.rank - 1, 2), range(2, weights.rank - 1, 2)
    weights = prims.transpose(weights, (*phase_axes, 0, *tap_axes, -1))
    weights = prims.reshape(weights, (phase_count * output_channels, *weights.shape[len(groups) + 1 :]))
    if quantization and quantization.per_channel:
        quantization = replace(quantization, scales=quantization.scales * phase_count)
    bias = layer.bias
    if bias is not None:
        bias = prims.broadcast_to(reshape_bias(bias, output_channels), (phase_count, output_channels))
        bias = prims.reshape(bias, (-1,))
    dilations = tuple(group.distances[0] - group.distances[1] if group.distances[1:] else 1 for group in groups)
    margins = [
        (overlap - group.distances[0], group.distances[-1]) for group, overlap in zip(groups, overlaps, strict=True)
    ]
    window = WindowParameters(tuple(paddings), (1,) * len(groups), dilations)
    return convolution(x, layer._replace(weights=Tensor(weights, quantization), bias=bias), window, margins)


def _compute_bias_only(x: Tensor, layer: Layer) -> Value:
    """Return the [outputs] of a pixel that no tap reaches."""
    weights = layer.weights.value
    zero_point = get_weight_zero_point(layer.weights) if layer.output.dtype != FLOAT32 else 0
    pixel = Tensor(prims.full((1, 1, 1, 1), 0, x.dtype), x.quantization)
    zeros = prims.full((weights.shape[0], 1, 1, 1), zero_point, weights.dtype)
    return prims.reshape(convolution(pixel, layer.with_weights(zeros), WindowParameters("VALID", (1, 1))), (-1,))
