"""Finds consecutive steps to run tile by tile, so that the tensors between them stay in cache."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nnjit.compiler.cpu.lowering import Step
from nnjit.compiler.cpu.memref import Buffer, MemRef
from nnjit.ir import Dim
from nnjit.ir.symbolic import (
    divide_exactly,
    estimate_dim,
    floor_divide_provably,
    get_upper_bound,
    is_static,
    max_dim,
    min_dim,
)
from nnjit.support.memory import divide_rounding_up, round_up

# Shares of a second-level cache, which has 512 KiB or more on current processors.
LARGE_BYTES = 300 << 10
TILE_BYTES = 384 << 10
MAX_HALO_BYTES = 96 << 10  # read again by the next tile, and moved first if they are in a line buffer
_MAX_WEIGHT_BYTES = 600 << 10
_TILE_BYTES_PER_MOVED_BYTE, _MAX_TILE_GROWTH = 8, 3
_MAX_STEPS = 64
_BREAK_EVEN_BYTES_PER_CYCLE = 20  # keeping this many bytes in the cache repays one cycle of repeated work
_MIN_ROWS_PER_THREAD = 2
_MIN_PIXELS_PER_WEIGHT_READ = 32

type UseCounts = Mapping[Buffer, int]
"""How many references the whole plan has to each buffer."""


class RowAccess(NamedTuple):
    """Slice i of a step accesses `span` rows of a buffer, from row `scale * i + first`."""

    scale: int
    first: Dim
    span: Dim


def find_row_accesses(step: Step, axis: int, pitches: Mapping[Buffer, Dim]) -> list[tuple[Buffer, RowAccess]] | None:
    """Describe the step's accesses to the buffers in `pitches`, which gives the bytes of a row. None if irregular."""
    accesses = []
    for ref, next_ref in zip(step.slice_refs(axis, 0, 1), step.slice_refs(axis, 1, 1), strict=True):
        if any(index_map and index_map.indices.buffer in pitches for index_map in ref.index_maps or ()):
            return None
        if (pitch := pitches.get(ref.buffer)) is not None:
            low, high = ref.get_extent()
            scale = divide_exactly(next_ref.offset - ref.offset, pitch)
            first, last = floor_divide_provably(low, pitch), floor_divide_provably(high - 1, pitch)
            if scale is None or first is None or last is None or not is_static(scale) or scale < 1:
                return None
            accesses.append((ref.buffer, RowAccess(scale, first, last + 1 - first)))
    return accesses


def _can_tile(step: Step, axis: int) -> bool:
    return len(step.result.shape) == 4 and axis in step.lowering.split_axes and not step.is_overwrite


def _count_uses(steps: Sequence[Step]) -> dict[Buffer, int]:
    counts: dict[Buffer, int] = {}
    for step in steps:
        for ref in step.list_refs():
            counts[ref.buffer] = counts.get(ref.buffer, 0) + 1
    return counts


@dataclass(frozen=True)
class BatchGroup:
    """Steps that run for a few images at a time. `pitches` has the bytes per image of their private buffers."""

    steps: Sequence[Step]
    pitches: Mapping[Buffer, Dim]
    tile_size: int


def find_batch_group(steps: Sequence[Step], use_counts: UseCounts) -> BatchGroup | None:
    """Return the longest group that starts at the first step."""
    batch_size = steps[0].result.shape[0] if steps[0].result.shape else 1
    if batch_size == 1:
        return None
    members: list[Step] = []
    pitches: dict[Buffer, Dim] = {}
    read_buffers: set[Buffer] = set()
    for step in steps:
        if not _can_tile(step, 0) or step.result.shape[0] != batch_size:
            break
        pixel_count = estimate_dim(step.result.shape[1] * step.result.shape[2])
        if step.lowering.weight_bytes > _MAX_WEIGHT_BYTES and pixel_count < _MIN_PIXELS_PER_WEIGHT_READ:
            break
        extended = {step.result.buffer: step.result.strides[0]} | pitches
        accesses = find_row_accesses(step, 0, extended) if estimate_dim(step.result.strides[0]) > 0 else None
        if accesses is None or any(access != (1, 0, 1) for _, access in accesses):
            break
        members.append(step)
        pitches = extended
        read_buffers.update(x.buffer for x in step.operands)
    counts = _count_uses(members)
    inner = {
        x: pitch for x, pitch in pitches.items() if x.is_temporary and counts[x] == use_counts[x] and x in read_buffers
    }
    if not inner:
        return None
    image_bytes = max(sum(estimate_dim(pitches.get(x.buffer, 0)) for x in step.list_refs()) for step in members)
    tile_size = max(1, TILE_BYTES // image_bytes) if all(map(is_static, inner.values())) else 1
    return None if get_upper_bound(batch_size) <= tile_size else BatchGroup(members, inner, tile_size)


class RowRange(NamedTuple):
    """For the last step's rows from `start` to `stop`: the rows from `scale * start + low` to `scale * stop + high`."""

    scale: int
    low: Dim
    high: Dim


class LineBuffer(NamedTuple):
    """For the tile at `row`, it holds a buffer's rows from `scale * row + top`. The last `kept_rows` then move up."""

    pitch: Dim
    scale: int
    top: Dim
    kept_rows: Dim


@dataclass(frozen=True)
class RowGroup:
    """A software pipeline over the rows of one image, or of a matrix. Only the last step's result outlives it."""

    steps: Sequence[Step]
    axis: int
    ranges: Sequence[RowRange]  # of each step
    line_buffers: Mapping[Buffer, LineBuffer]
    alignment: int  # of the last step's tiles
    warm_up_rows: int  # the loop starts this many rows early, to fill the line buffers

    def is_profitable(self, thread_count: int) -> bool:
        """Compare the memory traffic that tiles save with the rows that neighbouring threads both compute."""
        recomputed_cycles = sum(
            step.lowering.cycles * estimate_dim(rows.high - rows.low) / estimate_dim(step.result.shape[self.axis])
            for step, rows in zip(self.steps, self.ranges, strict=True)
        )
        saved_bytes = sum(estimate_dim(buffer.nbytes) for buffer in self.line_buffers)
        return recomputed_cycles * (thread_count - 1) * _BREAK_EVEN_BYTES_PER_CYCLE <= saved_bytes

    @property
    def tile_bytes(self) -> int:
        """A long group outgrows the cache, rather than move most of its rows again after each tile."""
        moved_bytes = sum(estimate_dim(line.kept_rows * line.pitch) for line in self.line_buffers.values())
        return min(max(TILE_BYTES, _TILE_BYTES_PER_MOVED_BYTE * moved_bytes), _MAX_TILE_GROWTH * TILE_BYTES)


def find_row_group(steps: Sequence[Step], use_counts: UseCounts, thread_count: int) -> RowGroup | None:
    """The group ends at the first small result, or else at the smallest one that is the only live tensor."""
    first = steps[0].result
    if len(first.shape) != 4 or first.shape[0] != 1 or estimate_dim(first.buffer.nbytes) <= LARGE_BYTES:
        return None
    axis = 2 if first.shape[1] == 1 else 1
    if steps[0].name == "fill":
        return None
    counts: dict[Buffer, int] = {}
    inner: set[Buffer] = set()
    candidates: list[tuple[int, int]] = []  # the bytes of the result, and minus the number of steps
    weight_bytes = 0
    for index, step in enumerate(steps[:_MAX_STEPS]):
        result, weight_bytes = step.result, weight_bytes + step.lowering.weight_bytes
        if not _can_tile(step, axis) or math.prod(result.shape[:axis]) != 1 or weight_bytes > _MAX_WEIGHT_BYTES:
            break
        if _count_halo_bytes(step, axis) > MAX_HALO_BYTES:
            break
        for ref in step.list_refs():
            counts[ref.buffer] = counts.get(ref.buffer, 0) + 1
        is_end = inner and result.buffer not in inner and all(counts[x] == use_counts[x] for x in inner)
        if is_end and all(x.buffer is not result.buffer for member in steps[: index + 1] for x in member.operands):
            if estimate_dim(result.shape[axis]) >= _MIN_ROWS_PER_THREAD * thread_count:
                candidates.append((result.estimated_bytes, -index - 1))
            if result.estimated_bytes <= LARGE_BYTES:
                break
        if not result.buffer.is_temporary:
            break
        inner.add(result.buffer)
    groups = filter(None, (_plan_pipeline(steps[:-count], axis) for _, count in sorted(candidates)))
    return next((x for x in groups if x.is_profitable(thread_count)), None)


def _count_halo_bytes(step: Step, axis: int) -> int:
    """Return how much of the first operand two neighbouring tiles both read."""
    one, two = (step.slice_refs(axis, 0, count)[1] for count in (1, 2))
    if len(one.shape) != 4 or not is_static(one.shape[axis]) or one.shape[axis] == two.shape[axis]:
        return 0
    return max(0, 2 * one.shape[axis] - two.shape[axis]) * estimate_dim(one.strides[axis])


def _plan_pipeline(steps: Sequence[Step], axis: int) -> RowGroup | None:
    """Derive each step's rows from those of its readers, last step first."""
    pitches = {step.result.buffer: step.result.strides[axis] for step in reversed(steps[:-1]) if step.name != "fill"}
    if any(step.result.buffer not in pitches for step in steps[:-1]) or any(
        estimate_dim(x) <= 0 for x in pitches.values()
    ):
        return None
    required_rows: dict[Buffer, RowRange] = {}
    tops: dict[Buffer, Dim] = {}
    bottoms: dict[Buffer, Dim] = {}
    ranges, alignment = [], 1
    for step in reversed(steps):
        accesses, step_alignment = find_row_accesses(step, axis, pitches), step.lowering.get_slice_alignment(axis)
        if accesses is None:
            return None
        rows = RowRange(1, 0, 0)
        if step is not steps[-1]:
            (buffer, write), *accesses = accesses
            if buffer not in required_rows or (write.scale, write.span) != (1, 1):
                return None
            scale, low, high = required_rows[buffer]
            rows = RowRange(
                scale,
                (low - write.first) // step_alignment * step_alignment,
                round_up(high - write.first, step_alignment),
            )
            tops[buffer] = min_dim(tops[buffer], rows.high + write.first)
            bottoms[buffer] = max_dim(bottoms.get(buffer, high), rows.high + write.first)
        alignment = math.lcm(alignment, step_alignment // math.gcd(step_alignment, rows.scale))
        for buffer, (scale, first, span) in accesses:
            read = RowRange(scale * rows.scale, scale * rows.low + first, scale * (rows.high - 1) + first + span)
            previous = required_rows.get(buffer, read)
            if previous.scale != read.scale:
                return None
            required_rows[buffer] = RowRange(
                read.scale, min_dim(previous.low, read.low), max_dim(previous.high, read.high)
            )
            tops[buffer] = min_dim(tops.get(buffer, scale * rows.high + first), scale * rows.high + first)
        ranges.append(rows)
    lags = [(get_upper_bound(rows.high - rows.low), rows.scale) for rows in ranges]
    if not all(isinstance(lag, int) for lag, _ in lags):
        return None
    line_buffers = {
        x: LineBuffer(pitch, required_rows[x].scale, tops[x], max_dim(bottoms[x], required_rows[x].high) - tops[x])
        for x, pitch in pitches.items()
    }
    warm_up_rows = round_up(max(divide_rounding_up(int(lag), scale) for lag, scale in lags), alignment)
    return RowGroup(steps, axis, ranges[::-1], line_buffers, alignment, warm_up_rows)


def redirect_refs(refs: Sequence[MemRef], replacements: Mapping[Buffer, tuple[Buffer, Dim]]) -> list[MemRef]:
    """`replacements` has a new buffer for some, and the offset in the old one at which it starts."""
    return [
        ref._replace(buffer=new[0], offset=ref.offset - new[1]) if (new := replacements.get(ref.buffer)) else ref
        for ref in refs
    ]
