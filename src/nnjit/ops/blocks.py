"""Rearrangements of pixel blocks between the spatial axes and the channel or batch axis, in channels-last layout."""

import itertools
import math
import operator
from collections.abc import Sequence

from nnjit import prims
from nnjit.ir import Number, Value
from nnjit.ir.symbolic import are_static, is_provably_equal
from nnjit.prims.views import is_empty
from nnjit.support.errors import InvalidModelError
from nnjit.support.memory import divide_rounding_up

_MAX_PHASE_COUNT = 16  # Each phase adds several steps to the plan.


def space_to_depth(x: Value, block_size: int) -> Value:
    _check_block_shape(x, (block_size, block_size))
    split = _split_spatial_axes(x, (block_size, block_size))
    batch, height, _, width, _, channels = split.shape
    transposed = prims.transpose(split, (0, 1, 3, 2, 4, 5))
    return prims.reshape(transposed, (batch, height, width, block_size * block_size * channels))


def depth_to_space(x: Value, block_size: int) -> Value:
    _check_block_shape(x, (block_size, block_size))
    batch, height, width, depth = x.shape
    channels, remainder = divmod(depth, block_size * block_size)
    if remainder:
        raise InvalidModelError(f"channel count {depth} is not divisible by the square of block_size {block_size}")
    split = prims.reshape(x, (batch, height, width, block_size, block_size, channels))
    return prims.reshape(
        prims.transpose(split, (0, 1, 3, 2, 4, 5)), (batch, height * block_size, width * block_size, channels)
    )


def space_to_batch(x: Value, block_shape: Sequence[int], paddings: Sequence[Sequence[int]], fill: Number) -> Value:
    _check_block_shape(x, block_shape)
    _check_padding_pairs("paddings", paddings, block_shape)
    split = _split_spatial_axes(prims.pad(x, [(0, 0), *paddings, (0, 0)], fill), block_shape)
    may_be_padded = not all(is_provably_equal(width, 0) for pair in paddings for width in pair)
    if may_be_padded and not is_empty(x) and math.prod(block_shape) <= _MAX_PHASE_COUNT:
        offsets = itertools.product(*map(range, block_shape))
        return prims.concatenate([_extract_phase(x, offset, block_shape, paddings, fill) for offset in offsets], 0)
    last = split.rank - 1
    transposed = prims.transpose(split, (*range(2, last, 2), 0, *range(1, last, 2), last))
    return prims.reshape(transposed, (math.prod(block_shape) * x.shape[0], *transposed.shape[len(block_shape) + 1 :]))


def _extract_phase(
    x: Value, offsets: Sequence[int], block_shape: Sequence[int], paddings: Sequence[Sequence[int]], fill: Number
) -> Value:
    """Return the pixels at `offsets` within every block. Padding each phase separately copies each element once."""
    widths = []
    for axis, (offset, block_size, (before, after)) in enumerate(zip(offsets, block_shape, paddings, strict=True), 1):
        size, first = x.shape[axis], (offset - before) % block_size
        leading, count = divide_rounding_up(before - offset, block_size), divide_rounding_up(size - first, block_size)
        x = prims.slice_in_bounds(x, axis, first, count, block_size)
        widths.append((leading, (before + size + after) // block_size - leading - count))
    return prims.pad(x, [(0, 0), *widths, (0, 0)], fill)


def batch_to_space(x: Value, block_shape: Sequence[int], crops: Sequence[Sequence[int]]) -> Value:
    _check_block_shape(x, block_shape)
    _check_padding_pairs("crops", crops, block_shape)
    batch, remainder = divmod(x.shape[0], math.prod(block_shape))
    if remainder:
        raise InvalidModelError(
            f"batch size {x.shape[0]} is not divisible by the product of block_shape {list(block_shape)}"
        )
    spatial_shape = [size * block_size for size, block_size in zip(x.shape[1:-1], block_shape, strict=True)]
    crop_slices = [slice(before, size - after) for size, (before, after) in zip(spatial_shape, crops, strict=True)]
    if any(part.start > part.stop for part in crop_slices):
        raise InvalidModelError(
            f"crops {[list(pair) for pair in crops]} are larger than the spatial shape {spatial_shape}"
        )
    spatial_rank = len(block_shape)
    split = prims.reshape(x, (*block_shape, batch, *x.shape[1:]))
    interleaved = [axis for block_axis in range(spatial_rank) for axis in (spatial_rank + 1 + block_axis, block_axis)]
    transposed = prims.transpose(split, (spatial_rank, *interleaved, split.rank - 1))
    has_static_crops = are_static(bound for part in crop_slices for bound in (part.start, part.stop))
    if spatial_rank > 2 or not has_static_crops or is_empty(x) or any(part.start == part.stop for part in crop_slices):
        result = prims.reshape(transposed, (batch, *spatial_shape, x.shape[-1]))
        for axis, part in enumerate(crop_slices, 1):
            result = prims.slice_in_bounds(result, axis, part.start, part.stop - part.start)
        return result
    return _merge_and_crop(transposed, crop_slices)


def _merge_and_crop(split: Value, crop_slices: Sequence[slice], axis: int = 0) -> Value:
    """Invert `_split_spatial_axes` and crop. Partial blocks are sliced separately, so each element is copied once."""
    if axis == len(crop_slices):
        spatial_shape = map(operator.mul, split.shape[1:-1:2], split.shape[2:-1:2], strict=True)
        return prims.reshape(split, (split.shape[0], *spatial_shape, split.shape[-1]))
    block_size, start, stop = split.shape[2 * axis + 2], crop_slices[axis].start, crop_slices[axis].stop
    boundaries = sorted({start, min(start + -start % block_size, stop), max(stop - stop % block_size, start), stop})
    parts = []
    for first, end in itertools.pairwise(boundaries):
        ranges = (
            slice(first // block_size, (end - 1) // block_size + 1),
            slice(first % block_size, (end - 1) % block_size + 1),
        )
        parts.append(
            _merge_and_crop(prims.slice_axes(split, *[slice(None)] * (2 * axis + 1), *ranges), crop_slices, axis + 1)
        )
    return prims.concatenate(parts, axis + 1)


def _split_spatial_axes(x: Value, block_shape: Sequence[int]) -> Value:
    """Split each spatial axis into a block index and an offset within the block."""
    spatial_shape: list[int] = []
    for size, block_size in zip(x.shape[1:-1], block_shape, strict=True):
        if size % block_size:
            raise InvalidModelError(
                f"spatial shape {list(x.shape[1:-1])} is not divisible by block shape {list(block_shape)}"
            )
        spatial_shape += [size // block_size, block_size]
    return prims.reshape(x, (x.shape[0], *spatial_shape, x.shape[-1]))


def _check_block_shape(x: Value, block_shape: Sequence[int]) -> None:
    if x.rank != len(block_shape) + 2:
        raise InvalidModelError(
            f"block shape {list(block_shape)} requires an input of rank {len(block_shape) + 2}, not {x.type}"
        )
    if any(block_size < 1 for block_size in block_shape):
        raise InvalidModelError(f"block shape {list(block_shape)} must be positive")


def _check_padding_pairs(name: str, pairs: Sequence[Sequence[int]], block_shape: Sequence[int]) -> None:
    if len(pairs) != len(block_shape) or any(width < 0 for pair in pairs for width in pair):
        raise InvalidModelError(
            f"{name} must be {len(block_shape)} non-negative pairs, not {[list(pair) for pair in pairs]}"
        )
