"""Box layout conversion, validation and decoding, shared by the detection operators."""

import numpy as np

from nnjit import prims
from nnjit.ir import FLOAT32, FLOAT64, DType, Value, constant, get_value_range
from nnjit.ir.program import Tracer
from nnjit.ir.symbolic import is_provably_equal
from nnjit.ops.conversion import dequantize
from nnjit.ops.indexing import require_in_range
from nnjit.ops.quantization import QuantizedType, Tensor
from nnjit.ops.ranges import iota
from nnjit.ops.reshaping import unstack
from nnjit.ops.validation import check_shape
from nnjit.prims import X
from nnjit.support.errors import InvalidModelError


def require_ordered_corners(tracer: Tracer, low: Value, high: Value) -> None:
    tracer.require(low <= high, "box start coordinate {} exceeds its end coordinate", low)


def quantize_output(x: Value, output: QuantizedType) -> Value:
    """Like `conversion.quantize`, but add the zero point before rounding."""
    if output.dtype.kind == "f":
        return x
    return _quantize(x, output.scale, output.zero_point, output.dtype)


@prims.fused
def _quantize(x: X, scale: float, zero_point: int, dtype: DType) -> X:
    return prims.clamp(prims.round_away(x / scale + zero_point), *get_value_range(dtype)).cast(dtype)


def to_planar(x: Tensor) -> Value:
    """Convert [..., 4] boxes to float32 [2, 2, ...]."""
    planes = prims.reshape(prims.move_axis(x.value, -1, 0), (2, 2, *x.shape[:-1]))
    return dequantize(Tensor(planes, x.quantization))


def to_interleaved(boxes: Value) -> Value:
    """Convert [2, 2, ...] boxes to [..., 4]."""
    return prims.move_axis(prims.reshape(boxes, (4, *boxes.shape[2:])), 0, -1)


def unstack_pair(x: Value) -> tuple[Value, Value]:
    """Split `x` along its first axis, which has size 2."""
    first, second = unstack(x, 0, 2)
    return first, second


def make_corner_offsets(rank: int) -> Value:
    """Return each corner's offset from the box centre, in box sizes. It broadcasts against planar boxes of `rank`."""
    return constant(np.array([-0.5, 0.5], FLOAT32).reshape(2, *[1] * (rank - 1)))


def get_image_extents(image_info: Tensor) -> Value:
    """Convert [image, (height, width)] to [(width, height), image], the order of box coordinates."""
    return prims.slice_axis(prims.transpose(dequantize(image_info), (1, 0)), 0, None, None, -1)


def flatten_indices(indices: Value, length: int) -> Value:
    """Convert [batch, ...] indices into lists of `length` to indices into the concatenation of those lists."""
    if is_provably_equal(indices.shape[0], 1):
        return indices
    return indices + iota(indices.shape[0], trailing_axes=indices.rank - 1) * length


def batch_gather(x: Value, indices: Value) -> Value:
    """Return `x[b, indices[b]]` for each batch entry b. The result for a negative index is unspecified."""
    rows = prims.reshape(x, (x.shape[0] * x.shape[1], *x.shape[2:]))
    return prims.gather(rows, flatten_indices(indices, x.shape[1]))


def apply_box_deltas(low: Value, high: Value, deltas: Value, extents: Value) -> Value:
    """Shift planar boxes by `deltas[0]` times their size, scale them by `exp(deltas[1])`, and clip to `extents`."""
    return _decode_corner(low, high, *unstack_pair(deltas), extents, make_corner_offsets(deltas.rank))


@prims.fused
def _decode_corner(low: X, high: X, shift: X, log_scale: X, extent: X, corner_offset: X) -> X:
    size = high - low
    center = (low + high) * 0.5 + shift * size
    # One ULP can change a quantised box, and a float64 exp rounds identically on every back end.
    scaled_size = prims.exp(log_scale.cast(FLOAT64)).cast(FLOAT32) * size
    return prims.clamp(center + scaled_size * corner_offset, 0, extent)


def transform_boxes(
    tracer: Tracer, boxes: Tensor, deltas: Tensor, batch_indices: Value, image_info: Tensor, output: QuantizedType
) -> Value:
    """Apply the [region, class * 4] `deltas` to the [region, 4] `boxes`."""
    check_shape(boxes, "boxes", None, 4)
    region_count = boxes.shape[0]
    check_shape(deltas, "deltas", region_count, None)
    check_shape(batch_indices, "batch indices", region_count)
    check_shape(image_info, "image_info", None, 2)
    class_count, remainder = divmod(deltas.shape[1], 4)
    if remainder or not class_count:
        raise InvalidModelError(f"deltas must have 4 columns for each class, not {deltas.shape[1]} in total")
    require_in_range(tracer, batch_indices, image_info.shape[0], "batch index")
    low, high = unstack_pair(to_planar(reshape_tensor(boxes, region_count, 1, 4)))
    require_ordered_corners(tracer, low, high)
    extents = prims.gather(get_image_extents(image_info), prims.reshape(batch_indices, (region_count, 1)), axis=1)
    result = apply_box_deltas(low, high, to_planar(reshape_tensor(deltas, region_count, class_count, 4)), extents)
    return prims.reshape(to_interleaved(quantize_output(result, output)), deltas.shape)


def reshape_tensor(x: Tensor, *shape: int) -> Tensor:
    return Tensor(prims.reshape(x.value, shape), x.quantization)
