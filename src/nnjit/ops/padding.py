"""Mirror padding and interior padding (dilation)."""

import itertools
from collections.abc import Sequence

from nnjit import prims
from nnjit.ir import Dim, Value
from nnjit.ir.program import Tracer
from nnjit.ir.symbolic import get_upper_bound, max_dim
from nnjit.ops.reshaping import replace_axis
from nnjit.ops.validation import check_per_axis
from nnjit.support.errors import InvalidModelError

_MAX_SLICED_AXES = 3  # Each sliced axis doubles the number of slices.


def read_padding_pairs(tracer: Tracer, pairs: Value, name: str) -> list[tuple[Dim, ...]]:
    """Read an [axes, 2] parameter as a list of (before, after) pairs."""
    if pairs.shape[1:] != (2,) or pairs.dtype.kind not in "iub":
        raise InvalidModelError(f"{name} must be integers of shape [axes, 2], not {pairs.type}")
    return list(itertools.batched(tracer.read_sizes(pairs), 2, strict=True))


def mirror_pad(x: Value, paddings: Sequence[Sequence[int]], repeat_edge: bool) -> Value:
    check_per_axis(x, paddings=paddings)
    edge_offset = 0 if repeat_edge else 1
    for axis, (before, after) in enumerate(paddings):
        size = x.shape[axis]
        max_padding = max_dim(size - edge_offset, 0)
        if not (0 <= before <= max_padding and 0 <= after <= max_padding):
            raise InvalidModelError(
                f"paddings of axis {axis} with size {size} must be in [0, {max_padding}], not {[before, after]}"
            )
        head = prims.slice_in_bounds(x, axis, before - 1 + edge_offset, before, -1)
        tail = prims.slice_in_bounds(x, axis, size - 1 - edge_offset, after, -1)
        x = prims.concatenate([head, x, tail], axis)
    return x


def dilate(x: Value, dilations: Sequence[int], fill: Value) -> Value:
    """Insert `dilations[axis] - 1` copies of `fill` between adjacent elements along each axis."""
    check_per_axis(x, dilations=dilations)
    if any(dilation < 1 for dilation in dilations):
        raise InvalidModelError(f"dilations {list(dilations)} must be positive")
    axis = next(
        (axis for axis, dilation in enumerate(dilations) if min(dilation, get_upper_bound(x.shape[axis])) > 1), None
    )
    if axis is None:
        return x
    # Slicing before the remaining axes are dilated copies each element once, directly to its destination.
    remaining_dilations = [1] * (axis + 1) + list(dilations[axis + 1 :])
    if sum(dilation > 1 for dilation in remaining_dilations) > _MAX_SLICED_AXES:
        x, remaining_dilations = dilate(x, remaining_dilations, fill), [1] * x.rank
    rows, last = (
        dilate(prims.slice_axis(x, axis, *bounds), remaining_dilations, fill) for bounds in [(0, -1), (-1, None)]
    )
    paddings = [(0, dilations[axis] - 1 if other_axis == axis + 1 else 0) for other_axis in range(x.rank + 1)]
    padded = prims.pad(prims.reshape(rows, (*rows.shape[: axis + 1], 1, *rows.shape[axis + 1 :])), paddings, fill)
    merged = prims.reshape(padded, replace_axis(rows, axis, rows.shape[axis] * dilations[axis]))
    return prims.concatenate([merged, last], axis)
