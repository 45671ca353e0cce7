"""NHWC image resizing. The source coordinates are computed one axis at a time, and are constants for static sizes."""

import enum
from typing import NamedTuple

import numpy as np

from nnjit import prims
from nnjit.ir import FLOAT32, FLOAT64, INT8, INT32, INT64, Dim, DType, Shape, TensorType, Value, constant
from nnjit.ir.symbolic import indicate_less, is_provably_at_least, is_provably_equal, is_static, max_dim
from nnjit.ir.value import check_tensor_limits
from nnjit.ops.validation import check_rank
from nnjit.prims import X
from nnjit.support.errors import InvalidModelError

_FRACTION_BITS = 10
_FIXED_POINT_ONE = 1 << _FRACTION_BITS


class CoordinateMapping(NamedTuple):
    """The mapping from output pixels to input coordinates."""

    align_corners: bool
    half_pixel_centers: bool

    def check_alignment(self) -> None:
        if self.align_corners and self.half_pixel_centers:
            raise InvalidModelError("align_corners and half_pixel_centers cannot both be set")

    def get_ratio(self, input_size: Dim, size: Dim) -> tuple[Dim, Dim]:
        """Return the scale of the mapping as (input extent, output extent)."""
        margin = indicate_less(1, size) if self.align_corners else 0
        return input_size - margin, size - margin

    def compute_coordinates(self, input_size: Dim, size: Dim) -> Value:
        """Return each output pixel's input coordinate, in float32, whose rounding determines which pixels are read."""
        input_extent, output_extent = (constant(extent, FLOAT32) for extent in self.get_ratio(input_size, size))
        return (prims.iota(size).cast(FLOAT32) + (0.5 if self.half_pixel_centers else 0)) * (
            input_extent / output_extent
        )


class Interpolation(enum.Enum):
    """The arithmetic in which integer images are interpolated."""

    FLOAT32 = enum.auto()
    FIXED_POINT = enum.auto()


class _Neighbors(NamedTuple):
    """The two nearest input indices and their weights, for each output pixel along `axis`."""

    axis: int
    lower: Value
    upper: Value
    lower_weight: Value
    upper_weight: Value

    def gather_pixels(self, x: Value) -> tuple[Value, Value]:
        return prims.gather(x, self.lower, self.axis), prims.gather(x, self.upper, self.axis)

    def interpolate(self, x: Value, dtype: DType) -> Value:
        return _weighted_sum(*self.gather_pixels(x), self.lower_weight, self.upper_weight, dtype)


def resize_nearest(x: Value, size: Shape, mapping: CoordinateMapping, accepts_empty_result: bool = False) -> Value:
    if accepts_empty_result and x.rank == 4 and len(size) == 2 and 0 in x.shape[1:3] and 0 in size:
        return prims.full((x.shape[0], *size, x.shape[3]), 0, x.dtype)
    _check_sizes(x, size, min_size=0 if accepts_empty_result else 1)
    for axis in (2, 1):
        input_size, output_size = x.shape[axis], size[axis - 1]
        coordinates = mapping.compute_coordinates(input_size, output_size).cast(FLOAT64)
        nearest = prims.minimum((coordinates + (0.5 if mapping.align_corners else 0)).cast(INT32), input_size - 1)
        if not (
            is_static(input_size) and nearest.is_constant and np.array_equal(nearest.read(), np.arange(input_size))
        ):
            x = prims.gather(x, nearest, axis)
    return x


def resize_bilinear(x: Value, size: Shape, mapping: CoordinateMapping, interpolation: Interpolation) -> Value:
    _check_sizes(x, size)
    mapping.check_alignment()
    if x.dtype == FLOAT32:
        return _resize_float(x, size, mapping)
    if interpolation is Interpolation.FLOAT32:
        return _resize_integers_in_float(x, size, mapping)
    rows, columns = (_compute_fixed_point_neighbors(axis, x.shape[axis], size[axis - 1], mapping) for axis in (1, 2))
    interpolated = rows.interpolate(columns.interpolate(x, INT32), INT32 if x.dtype == INT8 else INT64)
    return prims.rounding_shift(interpolated, 2 * _FRACTION_BITS).cast(x.dtype)


def _check_sizes(x: Value, size: Shape, min_size: int = 1) -> None:
    check_rank(x, "input", 4)
    if len(size) != 2 or any(length < min_size for length in size) or 0 in x.shape[1:3]:
        raise InvalidModelError(f"cannot resize an image of size {list(x.shape[1:3])} to {list(size)}")
    check_tensor_limits(TensorType(x.dtype, (x.shape[0], *size, x.shape[3])))
    check_tensor_limits(TensorType(FLOAT64, (8, max_dim(*size))))  # The index and weight tables.


def _resize_float(x: Value, size: Shape, mapping: CoordinateMapping) -> Value:
    # Columns are resized one pixel at a time, and rows whole, so the columns go where there are fewer rows.
    for axis in (1, 2) if is_provably_at_least(x.shape[1], size[0]) else (2, 1):
        if not (is_provably_equal(x.shape[axis], 1) or is_provably_equal(x.shape[axis], size[axis - 1])):
            x = _compute_float_neighbors(axis, x.shape[axis], size[axis - 1], mapping).interpolate(x, FLOAT32)
    return prims.broadcast_to(x, (x.shape[0], *size, x.shape[3]))


def _resize_integers_in_float(x: Value, size: Shape, mapping: CoordinateMapping) -> Value:
    """Interpolate both axes at once, since the order of the products and sums determines how ties round."""
    rows, columns = (_compute_float_neighbors(axis, x.shape[axis], size[axis - 1], mapping) for axis in (1, 2))
    top, bottom = rows.gather_pixels(x)
    top_left, top_right = columns.gather_pixels(top.cast(FLOAT32) * rows.lower_weight)
    bottom_left, bottom_right = columns.gather_pixels(bottom.cast(FLOAT32) * rows.upper_weight)
    left, right = columns.lower_weight, columns.upper_weight
    return (top_left * left + bottom_left * left + top_right * right + bottom_right * right + 0.5).cast(x.dtype)


def _compute_float_neighbors(axis: int, input_size: int, size: int, mapping: CoordinateMapping) -> _Neighbors:
    positions = mapping.compute_coordinates(input_size, size) - (0.5 if mapping.half_pixel_centers else 0.0)
    return _compute_neighbors(axis, input_size, positions, (prims.floor(positions), prims.ceil(positions)), 1)


def _compute_fixed_point_neighbors(axis: int, input_size: int, size: int, mapping: CoordinateMapping) -> _Neighbors:
    input_extent, output_extent = mapping.get_ratio(input_size, size)
    step = (_FIXED_POINT_ONE * input_extent + output_extent // 2) // output_extent
    start = step // 2 - _FIXED_POINT_ONE // 2 if mapping.half_pixel_centers else 0
    positions = prims.iota(size, INT64) * step + start
    nearest = positions >> _FRACTION_BITS, -(-positions >> _FRACTION_BITS)
    return _compute_neighbors(axis, input_size, positions, nearest, _FIXED_POINT_ONE)


def _compute_neighbors(
    axis: int, input_size: Dim, positions: Value, nearest: tuple[Value, Value], pixel_spacing: int
) -> _Neighbors:
    """`nearest` are `positions` rounded down and up to pixels. `pixel_spacing` is one pixel in their units."""
    lower, upper = (prims.minimum(prims.maximum(index, 0), input_size - 1) for index in nearest)
    fraction = prims.reshape(positions - lower * pixel_spacing, (positions.size, *[1] * (3 - axis)))
    fraction = fraction if fraction.dtype == FLOAT32 else fraction.cast(INT32)
    return _Neighbors(axis, lower.cast(INT32), upper.cast(INT32), pixel_spacing - fraction, fraction)


@prims.fused
def _weighted_sum(lower: X, upper: X, lower_weight: X, upper_weight: X, dtype: DType) -> X:
    return lower.cast(dtype) * lower_weight.cast(dtype) + upper.cast(dtype) * upper_weight.cast(dtype)
