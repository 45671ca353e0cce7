"""ROI align and ROI pooling: each region of an NHWC feature map is pooled into a fixed grid of bins."""

import math
from typing import NamedTuple

import numpy as np

from nnjit import prims
from nnjit.ir import FLOAT32, INT32, TensorType, Value, constant, get_value_range
from nnjit.ir.program import Tracer
from nnjit.ir.symbolic import get_upper_bound
from nnjit.ir.value import check_tensor_limits
from nnjit.ops.detection.boxes import reshape_tensor, to_planar, unstack_pair
from nnjit.ops.indexing import require_in_range
from nnjit.ops.quantization import QuantizedType, Tensor
from nnjit.ops.validation import check_shape
from nnjit.prims import Requantize, Rounding, X
from nnjit.prims.regions import WEIGHT_STEP, Points, region_reduce
from nnjit.support import limits
from nnjit.support.errors import InvalidModelError
from nnjit.support.memory import divide_rounding_up

_MAX_INT32_SAMPLES = 2**15  # The sum of this many weighted 8-bit values fits in int32.
_MAX_FACTOR = 2**14  # Rescaling that sum by a larger factor could overflow.


class RoiGrid(NamedTuple):
    bins: tuple[int, int]  # The output's (height, width).
    strides: tuple[float, float]  # Image pixels for each feature map pixel, as (height, width).


class _RoiAxis(NamedTuple):
    """The regions along one axis of the feature map."""

    start: Value  # [region, 1]
    end: Value
    bins: int
    size: Value  # The feature map's size, as a float32 scalar.

    @property
    def bin_indices(self) -> Value:
        return constant(np.arange(self.bins), FLOAT32)


def _resolve_roi_axes(tracer: Tracer, x: Tensor, boxes: Tensor, batch_indices: Value, grid: RoiGrid) -> list[_RoiAxis]:
    """Validate the operands, and return the regions along the height axis and along the width axis."""
    check_shape(x, "input", None, None, None, None)
    if not x.value.size:
        raise InvalidModelError(f"input must have elements, but has shape {list(x.shape)}")
    check_shape(boxes, "boxes", None, 4)
    region_count = boxes.shape[0]
    check_shape(batch_indices, "batch indices", region_count)
    if min(grid.bins) < 1 or not all(0 < stride < math.inf for stride in grid.strides):
        raise InvalidModelError(f"output size {list(grid.bins)} and strides {list(grid.strides)} must be positive")
    check_tensor_limits(TensorType(FLOAT32, (region_count, *grid.bins, x.shape[3])))
    require_in_range(tracer, batch_indices, x.shape[0], "batch index")

    corners = to_planar(reshape_tensor(boxes, region_count, 1, 4))
    sizes = prims.reshape(constant(x.shape[2:0:-1], FLOAT32), (2, 1, 1))
    starts, ends = unstack_pair(
        _scale_to_feature_map(corners, constant(np.reshape(grid.strides[::-1], (2, 1, 1)), FLOAT32))
    )
    message = f"a region with end coordinate {{}} is inverted or outside the {x.shape[1]}x{x.shape[2]} feature map"
    tracer.require(_is_in_bounds(starts, ends, sizes), message, ends)
    return list(
        map(_RoiAxis, unstack_pair(starts), unstack_pair(ends), grid.bins[::-1], unstack_pair(sizes), strict=True)
    )[::-1]


@prims.fused
def _scale_to_feature_map(coordinate: X, stride: X) -> X:
    return coordinate * (1 / stride)


@prims.fused
def _is_in_bounds(start: X, end: X, size: X) -> X:
    return (start >= 0) & (start <= end) & (end <= size)


def roi_align(
    tracer: Tracer,
    x: Tensor,
    boxes: Tensor,
    batch_indices: Value,
    grid: RoiGrid,
    samples: tuple[int, int],
    output: QuantizedType,
) -> Value:
    """Average bilinear samples in each bin. A sample count of 0 along an axis means one sample for each pixel."""
    if min(samples) < 0:
        raise InvalidModelError(f"sample counts must not be negative, but are {list(samples)}")
    roi_axes = _resolve_roi_axes(tracer, x, boxes, batch_indices, grid)
    _check_work(x, boxes.shape[0], grid, samples)
    rows, columns = map(_compute_sample_points, roi_axes, samples, strict=True)
    row_samples, column_samples = (
        prims.reshape(points.sample_count, (boxes.shape[0], 1, 1, 1)) for points in (rows, columns)
    )
    counts = row_samples * column_samples
    if not x.is_quantized:
        return _divide_by_count(region_reduce(x.value, "add", batch_indices, rows, columns), counts)

    with np.errstate(over="ignore"):
        factor = float(np.float32(x.scale) * WEIGHT_STEP / np.float32(output.scale))
    if factor >= _MAX_FACTOR:
        raise InvalidModelError(f"output scale {output.scale:g} is too small for input scale {x.scale:g}")
    if get_upper_bound((samples[0] or x.shape[1]) * (samples[1] or x.shape[2])) > _MAX_INT32_SAMPLES:
        tracer.require(counts <= _MAX_INT32_SAMPLES, "{} samples in a bin would overflow the int32 accumulator", counts)
    sums = region_reduce(x.subtract_zero_point(), "add", batch_indices, rows, columns)
    requantize = Requantize(output.dtype, output.zero_point, *get_value_range(output.dtype), Rounding.DOUBLE)
    factors = _divide_by_count(constant(factor, FLOAT32), counts)
    return prims.requantize(sums, _get_multiplier(factors), _get_shift(factors), requantize)


def _check_work(x: Tensor, region_count: int, grid: RoiGrid, samples: tuple[int, int]) -> None:
    """Check the work limits for the worst case, in which every region covers the whole feature map."""
    along_axes = zip(samples, x.shape[1:3], grid.bins, strict=True)
    per_bin = math.prod(count or divide_rounding_up(size, bins) for count, size, bins in along_axes)
    if any(samples):  # Otherwise the size of the feature map bounds the sample count.
        limits.BIN_SAMPLES.check(per_bin, "each bin")
    limits.WORK.check(region_count * math.prod(grid.bins) * per_bin * x.shape[3], "sampling the regions")


def _compute_sample_points(axis: _RoiAxis, samples: int) -> Points:
    step = _compute_bin_size(axis.start, axis.end, axis.bins)
    count = prims.full(step.shape, samples, INT32) if samples else _count_covered_pixels(step, axis.size)
    spacing = _divide_by_count(step, count)
    return Points(_compute_first_sample(axis.start, step, spacing, axis.bin_indices), spacing, count)


@prims.fused
def _divide_by_count(x: X, count: X) -> X:
    return x / count.cast(FLOAT32)


@prims.fused
def _compute_bin_size(start: X, end: X, bins: int) -> X:
    return prims.maximum(end - start, 1) / bins


@prims.fused
def _count_covered_pixels(step: X, size: X) -> X:
    """Return the pixel count of a bin. `size` bounds it for invalid regions, since a failed run completes first."""
    return prims.minimum(prims.ceil(step), size).cast(INT32)


@prims.fused
def _compute_first_sample(start: X, step: X, spacing: X, bin_index: X) -> X:
    return step * bin_index + start + spacing * 0.5


@prims.fused
def _get_exponent(factor: X) -> X:
    """With `_get_multiplier`, compute `quantize_multiplier` for a float32 factor that is known only at run time."""
    return (factor.bitcast(INT32) >> 23) - 126


@prims.fused
def _get_shift(factor: X) -> X:
    return prims.clamp(_get_exponent(factor), -31, 30)


@prims.fused
def _get_multiplier(factor: X) -> X:
    significand = factor.bitcast(INT32) & (2**23 - 1) | 2**23
    return prims.select(_get_exponent(factor) < -31, 0, significand << 7)


def roi_pool(tracer: Tracer, x: Tensor, boxes: Tensor, batch_indices: Value, grid: RoiGrid) -> Value:
    """Return the maximum of each bin, or zero for a bin outside the feature map."""
    rows, columns = map(_compute_pixel_points, _resolve_roi_axes(tracer, x, boxes, batch_indices, grid))
    maximum = region_reduce(x.value.cast(INT32 if x.is_quantized else FLOAT32), "max", batch_indices, rows, columns)
    heights = prims.reshape(rows.sample_count, (*rows.sample_count.shape, 1, 1))
    widths = prims.reshape(columns.sample_count, (boxes.shape[0], 1, grid.bins[1], 1))
    return _zero_if_empty(maximum, heights, widths, x.zero_point if x.is_quantized else 0).cast(x.dtype)


def _compute_pixel_points(axis: _RoiAxis) -> Points:
    bin_indices = axis.bin_indices
    first = prims.floor(_compute_bin_edge(axis.start, axis.end, bin_indices, axis.size, axis.bins))
    last = prims.ceil(_compute_bin_edge(axis.start, axis.end, bin_indices + 1, axis.size, axis.bins))
    return Points(first, constant(1, FLOAT32), (last - first).cast(INT32))


@prims.fused
def _compute_bin_edge(start: X, end: X, bin_index: X, size: X, bins: int) -> X:
    """Return a bin's start. The region is rounded to whole pixels, and includes the pixel that it ends in."""
    first = prims.round_away(start)
    step = prims.maximum(prims.round_away(end) - first + 1, 1) / bins
    return prims.clamp(step * bin_index + first, 0, size)


@prims.fused
def _zero_if_empty(maximum: X, height: X, width: X, zero_point: int) -> X:
    return prims.select((height > 0) & (width > 0), maximum, zero_point)
