"""Bilinear sampling at computed coordinates, and the affine transforms of MediaPipe's landmark models.

A transform is a row-major 4x4 matrix, which applies to the column (x, y, 0, 1).
"""

from collections.abc import Sequence

from nnjit import prims
from nnjit.ir import FLOAT32, INT32, Shape, Value, constant
from nnjit.ops.indexing import take
from nnjit.ops.ranges import iota
from nnjit.ops.reshaping import expand_dims, flatten, stack, unstack
from nnjit.ops.validation import check_rank, check_shape
from nnjit.support.errors import InvalidModelError

_MATRIX_SIZE = 16


def resample(image: Value, coordinates: Value) -> Value:
    """Sample an NHWC `image` at [batch, height, width, (x, y)] pixel `coordinates`. Beyond its edges it is 0."""
    check_rank(image, "image", 4)
    check_shape(coordinates, "coordinates", image.shape[0], None, None, 2)
    return _sample_bilinear(image, *unstack(coordinates, -1, 2))


def warp_affine(image: Value, transform: Value, size: Shape) -> Value:
    """Sample `image` where `transform` maps each output pixel's centre. A sample outside the pixel centres is 0."""
    check_shape(image, "image", 1, None, None, None)
    rows, columns = iota(size[0], FLOAT32, trailing_axes=1), iota(size[1], FLOAT32)
    x, y = (expand_dims(centres - 0.5, 0) for centres in _transform_points(transform, columns + 0.5, rows + 0.5))
    is_inside = (x >= 0) & (x <= image.shape[2] - 1) & (y >= 0) & (y <= image.shape[1] - 1)
    return prims.select(expand_dims(is_inside, -1), _sample_bilinear(image, x, y), 0)


def transform_landmarks(landmarks: Value, transform: Value) -> Value:
    """Transform x and y of [1, count, 2 or 3] `landmarks`. z is unchanged."""
    check_shape(landmarks, "landmarks", 1, None, 2 if landmarks.shape[-1:] == (2,) else 3)
    x, y, *z = unstack(landmarks, -1, landmarks.shape[-1])
    return stack([*_transform_points(transform, x, y), *z], -1)


def fit_crop_transform(
    landmarks: Value,
    subset: Sequence[int],
    direction: tuple[int, int],
    target_angle: float,
    size: tuple[float, float],
    scale: tuple[float, float],
) -> Value:
    """Return the transform from a crop of `size` (width, height) to the rotated bounding box of a landmark `subset`.

    The box is scaled by `scale`. In the crop, the line between the two `direction` landmarks has `target_angle`.
    """
    check_shape(landmarks, "landmarks", 1, None, 3)
    if not subset or not all(0 <= index < landmarks.shape[1] for index in (*subset, *direction)):
        raise InvalidModelError(
            f"subset {list(subset)} and rotation landmarks {list(direction)} must index {landmarks.shape[1]} landmarks"
        )
    xs, ys, _ = map(flatten, unstack(landmarks, -1, 3))
    dx, dy = (take(x, constant(direction[1]), 0) - take(x, constant(direction[0]), 0) for x in (xs, ys))
    angle = target_angle - prims.atan2(dy, dx)
    cos, sin = prims.cos(angle), prims.sin(angle)
    xs, ys = (take(x, constant(subset), 0) for x in (xs, ys))
    steps, origin = [], []
    for rotated, length, factor in zip((cos * xs - sin * ys, sin * xs + cos * ys), size, scale, strict=True):
        low, high = (prims.reduce(rotated, combine, keep_axes=False) for combine in ("min", "max"))
        steps.append((high - low) * factor / length)
        origin.append((low + high - (high - low) * factor) / 2)
    zero = constant(0, FLOAT32)
    first_rows = [
        *(cos * steps[0], sin * steps[1], zero, cos * origin[0] + sin * origin[1]),
        *(-sin * steps[0], cos * steps[1], zero, cos * origin[1] - sin * origin[0]),
    ]
    return prims.reshape(
        prims.concatenate([stack(first_rows, 0), constant([0, 0, 1, 0, 0, 0, 0, 1], FLOAT32)], 0), (1, 4, 4)
    )


def _transform_points(transform: Value, x: Value, y: Value) -> list[Value]:
    if transform.size != _MATRIX_SIZE:
        raise InvalidModelError(f"the transform must have {_MATRIX_SIZE} elements, not shape {list(transform.shape)}")
    entries = unstack(flatten(transform), 0, _MATRIX_SIZE)
    return [entries[row] * x + entries[row + 1] * y + entries[row + 3] for row in (0, 4)]


def _sample_bilinear(image: Value, x: Value, y: Value) -> Value:
    """`x` and `y` are [batch, height, width]."""
    batch, height, width, channels = image.shape
    pixels = prims.reshape(image, (batch, height * width, channels))
    left, top = prims.floor(x), prims.floor(y)
    terms = []
    for row, row_weight in [(top, 1 - (y - top)), (top + 1, y - top)]:
        for column, column_weight in [(left, 1 - (x - left)), (left + 1, x - left)]:
            is_inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
            corners = take(pixels, prims.select(is_inside, row.cast(INT32) * width + column.cast(INT32), 0), 1, 1)
            terms.append(
                prims.select(expand_dims(is_inside, -1), corners * expand_dims(row_weight * column_weight, -1), 0)
            )
    return sum(terms[1:], terms[0])
