"""Finds the pads that can add their border around a whole concatenation, which saves the copy of their operand.

A network often concatenates a result with others, and also pads some of its channels for a convolution. Without the
concatenation, the copy is as fast as a border around all the channels, and lets the steps after it run in tiles.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nnjit.compiler.cpu import tiling
from nnjit.ir import Dim, Elementwise, Value
from nnjit.ir.symbolic import estimate_dim
from nnjit.prims.lowered import Fused
from nnjit.prims.movement import Concatenate, Pad
from nnjit.prims.views import View

CHANNEL_AXIS = 3


class SharedBorder(NamedTuple):
    """`pad` reads some channels of `source`, which is an operand of the concatenation `container`."""

    pad: Value
    source: Value
    container: Value
    pad_channel: Dim  # this and the next are the indices of their first channels in `container`
    source_channel: Dim


def find_shared_borders(values: Sequence[Value]) -> Iterator[SharedBorder]:
    """Yield at most one for each container."""
    users: dict[Value, list[Value]] = defaultdict(list)
    for value in values:
        for operand in value.operands:
            users[operand].append(value)
    concatenations = {
        x: value for value in values if value.primitive == Concatenate(CHANNEL_AXIS) for x in value.operands
    }
    visited: set[Value] = set()
    for pad in values:
        if not isinstance(pad.primitive, Pad) or pad.rank != 4 or pad.primitive.widths[CHANNEL_AXIS] != (0, 0):
            continue
        x = pad.operands[0]
        first_channel = _find_first_channel(x)
        source = x if first_channel is None else x.operands[0]
        container = concatenations.get(source)
        if container is None or container in visited or not isinstance(source.primitive, Fused | Elementwise):
            continue
        visited.add(container)
        if _is_profitable(pad, container) and all(map(_accepts_strides, users[container])):
            parts = container.operands[: container.operands.index(source)]
            source_channel = sum(part.shape[CHANNEL_AXIS] for part in parts)
            yield SharedBorder(pad, source, container, source_channel + (first_channel or 0), source_channel)


def _is_profitable(pad: Value, container: Value) -> bool:
    """All channels get the border. It must be smaller than the copy, and the wider rows must still allow tiles."""
    x, channel_count = pad.operands[0], container.shape[CHANNEL_AXIS]
    border_size = math.prod(pad.shape[:CHANNEL_AXIS]) * channel_count - container.size
    halo_bytes = (pad.shape[1] - x.shape[1]) * pad.shape[2] * channel_count * pad.dtype.itemsize
    return estimate_dim(border_size) <= estimate_dim(x.size) and estimate_dim(halo_bytes) <= tiling.MAX_HALO_BYTES


def _accepts_strides(user: Value) -> bool:
    return isinstance(user.primitive, Fused | Elementwise) or _find_first_channel(user) is not None


def _find_first_channel(value: Value) -> int | None:
    return value.primitive.find_first_channel(value.operands[0].shape) if isinstance(value.primitive, View) else None
