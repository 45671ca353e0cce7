"""Sums and maxima over grids of sample points, whose image coordinates are computed at run time."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from nnjit.ir import FLOAT32, INT32, Array, Primitive, TensorType, Value, apply
from nnjit.ir.scalar import OPERATIONS, convert
from nnjit.prims.reductions import get_identity_element
from nnjit.prims.views import broadcast_to
from nnjit.support.errors import InvalidModelError

WEIGHT_STEP = np.float32(1) / np.float32(255)
"""Integers are interpolated with weights that are rounded to whole multiples of this."""


class Points(NamedTuple):
    """A bin is sampled along one axis at `first + spacing * k`, for k below `sample_count`. All are [region, bin]."""

    first: Value
    spacing: Value
    sample_count: Value


@dataclass(frozen=True)
class RegionReduce(Primitive):
    """Takes NHWC images, the image of each region, then the `Points` of the rows and those of the columns.

    The result is [region, row bin, column bin, channel]. "add" sums bilinear interpolations at a bin's points, and
    "max" takes the maximum of the pixels that contain them. Image indices and coordinates are clamped.
    """

    combine: Literal["add", "max"]

    def result_type(self, x: TensorType, batches: TensorType, *points: TensorType) -> TensorType:
        rows, columns = ((*batches.shape, axis.shape[-1]) for axis in points[::3])
        expected = tuple(TensorType(dtype, shape) for shape in (rows, columns) for dtype in (FLOAT32, FLOAT32, INT32))
        has_pixels = len(x.shape) == 4 and 0 not in x.shape and x.dtype in (FLOAT32, INT32)
        if not has_pixels or batches.dtype != INT32 or len(batches.shape) != 1 or points != expected:
            raise InvalidModelError(f"cannot sample {x} in regions {batches} at {list(map(str, points))}")
        return TensorType(x.dtype, (*rows, columns[1], x.shape[3]))

    def evaluate(self, x: Array, batches: Array, *points: Array) -> Array:
        row_first, row_spacing, row_count = (part[:, :, None] for part in points[:3])
        column_first, column_spacing, column_count = (part[:, None, :] for part in points[3:])
        bins = np.broadcast_shapes(row_count.shape, column_count.shape)
        result = np.full((*bins, x.shape[3]), get_identity_element(self.combine, x.dtype), x.dtype)
        images = np.broadcast_to(batches.clip(0, len(x) - 1)[:, None, None], bins)
        for row_index, column_index in np.ndindex(row_count.max(initial=0), column_count.max(initial=0)):
            is_active = (row_index < row_count) & (column_index < column_count)
            rows = np.broadcast_to(row_first + row_spacing * np.float32(row_index), bins)[is_active]
            columns = np.broadcast_to(column_first + column_spacing * np.float32(column_index), bins)[is_active]
            sampled = self._sample(x, images[is_active], rows, columns)
            result[is_active] = OPERATIONS[self.combine].evaluate(result[is_active], sampled)
        return result

    def _sample(self, x: Array, images: Array, rows: Array, columns: Array) -> Array:
        vertical, horizontal = _find_neighbours(rows, x.shape[1]), _find_neighbours(columns, x.shape[2])
        if self.combine == "max":
            return np.asarray(x[images, vertical[0][0], horizontal[0][0]])
        total = np.zeros((len(images), x.shape[3]), x.dtype)
        for row, row_weight in vertical:
            for column, column_weight in horizontal:
                weight = row_weight * column_weight
                if x.dtype == INT32:
                    weight = OPERATIONS["round_away"].evaluate(weight / WEIGHT_STEP).astype(INT32)
                total += weight[:, None] * x[images, row, column]
        return total


def _find_neighbours(position: Array, size: int) -> list[tuple[Array, Array]]:
    """Return the pixel indices on either side of each position, with their weights."""
    clamped = np.where(position > 0, np.minimum(position, np.float32(size - 1)), 0)
    lower_index = np.minimum(convert(clamped, INT32), size - 1)
    fraction = clamped - lower_index.astype(FLOAT32)
    return [(lower_index, 1 - fraction), (np.minimum(lower_index + 1, size - 1), fraction)]


def region_reduce(x: Value, combine: Literal["add", "max"], batches: Value, rows: Points, columns: Points) -> Value:
    """Spacings and sample counts broadcast. The work grows with the counts, so bound those that come from data."""
    points = [broadcast_to(part, axis.first.shape) for axis in (rows, columns) for part in axis]
    return apply(RegionReduce(combine), x, batches, *points)
