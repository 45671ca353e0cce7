"""Packs constant weights into panels, a few rows at a time."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from nnjit import prims
from nnjit.compiler.cpu.kernels.gemm.microkernel import Microkernel
from nnjit.compiler.cpu.kernels.gemm.selection import PanelLayout
from nnjit.compiler.cpu.lowering import LoweringContext
from nnjit.compiler.cpu.memref import Buffer, MemRef
from nnjit.compiler.weight_format import WeightFormat, find_stored_format, find_stored_rows
from nnjit.ir import FLOAT32, INT8, INT16, UINT8, Array, Value
from nnjit.ir.evaluation import RowReader
from nnjit.support.memory import round_up

_MIN_NARROW_BYTES = 128 << 10  # smaller weights are stored ready to multiply


class PanelShape(NamedTuple):
    width: int  # nr
    padded_width: int
    kr: int

    @classmethod
    def from_layout(cls, layout: PanelLayout) -> PanelShape:
        return cls(layout.width, layout.vector_count * layout.microkernel.channels_per_vector, layout.microkernel.kr)


def list_panel_starts(channel_count: int, width: int) -> Array:
    """Return `get_panel_start` of each panel."""
    return np.minimum(np.arange(0, channel_count, width), channel_count - width)


def list_channel_groups(weights: Value, group_count: int) -> list[range]:
    channel_count = weights.shape[0] // group_count
    return [range(start, start + channel_count) for start in range(0, weights.shape[0], channel_count)]


def iterate_panels(weights: Value, channels: range, run_length: int, shape: PanelShape) -> Iterator[Array]:
    """Yield some of [channels, ...] as [panels, steps, padded width, kr]. Each run is padded to whole steps."""
    reader, (width, padded_width, kr) = RowReader(find_stored_rows(weights)), shape
    aligned_stop, chunk_rows = channels.stop - len(channels) % width, max(1, reader.chunk_rows // width) * width
    spans = [
        (start, min(start + chunk_rows, aligned_stop)) for start in range(channels.start, aligned_stop, chunk_rows)
    ]
    for start, stop in spans + [(channels.stop - width, channels.stop)] * (aligned_stop < channels.stop):
        runs = reader.read_rows(start, stop).reshape((stop - start) // width, width, -1, run_length)
        if padded_width > width or run_length % kr:
            runs = np.pad(runs, [(0, 0), (0, padded_width - width), (0, 0), (0, -run_length % kr)])
        # NumPy transposes whole words much faster than their elements.
        word_bytes = kr * runs.itemsize
        words = (
            np.ascontiguousarray(runs)
            .reshape(len(runs), padded_width, -1)
            .view(f"u{word_bytes}" if word_bytes <= 8 else f"V{word_bytes}")
        )
        yield np.ascontiguousarray(words.swapaxes(1, 2)).view(runs.dtype).reshape(len(runs), -1, padded_width, kr)


def pack_panels(
    weights: Value, channels: range, run_length: int, shape: PanelShape, format: WeightFormat
) -> Iterator[Array]:
    return map(format.encode, iterate_panels(weights, channels, run_length, shape))


def count_panel_bytes(depth: int, run_length: int, shape: PanelShape, format: WeightFormat) -> int:
    return format.count_bytes(depth // run_length * round_up(run_length, shape.kr) * shape.padded_width)


def split_residuals(panels: Array, clip_weights: Callable[[Array, bool], Array]) -> Iterator[tuple[Array, Array]]:
    """Yield each of [panels, steps, ...] as int8, followed by its residual steps, and the indices that those repeat.

    `clip_weights` is as in `Microkernel`.
    """
    remainder = panels.reshape(-1, *panels.shape[2:]).astype(INT16, copy=False)
    parts, positions = [clip_weights(remainder, False)], [np.arange(len(remainder))]
    while (is_left := (remainder := remainder - parts[-1]).reshape(len(remainder), -1).any(1)).any():
        remainder = remainder[is_left]
        parts.append(clip_weights(remainder, True))
        positions.append(positions[-1][is_left])
    panel_indices, step_indices = np.divmod(np.concatenate(positions), panels.shape[1])
    steps = np.concatenate(parts, dtype=INT8, casting="unsafe")
    for rows in np.split(np.argsort(panel_indices, stable=True), np.bincount(panel_indices).cumsum()[:-1]):
        yield steps[rows], step_indices[rows[panels.shape[1] :]]


def may_need_residuals(weights: Value, microkernel: Microkernel) -> bool:
    return (microkernel.weight_type == INT8 and weights.dtype != INT8) or microkernel.needs_clipped_weights


def select_weight_format(weights: Value, layout: PanelLayout, step_count: int) -> WeightFormat:
    """`step_count` is that of a segment or a block."""
    wide, stored = WeightFormat.from_dtype(layout.microkernel.weight_type), find_stored_format(weights)
    is_small = wide.count_bytes(weights.size) < _MIN_NARROW_BYTES
    if stored.bits >= wide.bits or is_small or may_need_residuals(weights, layout.microkernel):
        return wide
    return WeightFormat.from_dtype(stored.dtype) if step_count % stored.steps_per_group else stored


def pack_weights(
    context: LoweringContext,
    weights: Value,
    group_count: int,
    run_length: int,
    shape: PanelShape,
    format: WeightFormat,
) -> Buffer:
    groups = list_channel_groups(weights, group_count)
    return context.constants.add_chunks(
        ("panels", find_stored_rows(weights).constant_key, group_count, run_length, shape, format),
        format.count_bytes(weights.size),
        lambda: (chunk for group in groups for chunk in pack_panels(weights, group, run_length, shape, format)),
    )


def pack_block_scales(
    context: LoweringContext, scales: Value, layout: PanelLayout, repeat_count: int
) -> tuple[MemRef, int]:
    """Return the panels of [channels, blocks] scales, each repeated `repeat_count` times, and the bytes of a panel."""
    channel_count, block_count = scales.shape
    format = find_stored_format(scales)
    repeated = prims.broadcast_to(prims.reshape(scales, (*scales.shape, 1)), (channel_count, block_count, repeat_count))
    shape = PanelShape(layout.width, round_up(layout.width, context.isa.lanes(FLOAT32)), 1)
    packed = pack_weights(context, repeated, 1, block_count * repeat_count, shape, format)
    return MemRef(packed, UINT8, (), ()), format.count_bytes(block_count * repeat_count * shape.padded_width)
