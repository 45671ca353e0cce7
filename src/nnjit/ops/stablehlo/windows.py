"""The sliding window that CONVOLUTION and REDUCE_WINDOW share."""

from collections.abc import Sequence
from typing import NamedTuple

from nnjit import prims
from nnjit.ir import Shape, Value, get_contiguous_strides
from nnjit.ir.symbolic import max_dim
from nnjit.ops.reshaping import replace_axis
from nnjit.ops.stablehlo import movement
from nnjit.prims.views import limit_step
from nnjit.support.errors import InvalidModelError


class WindowDimension(NamedTuple):
    """The window along one axis. The default leaves the axis unchanged."""

    size: int = 1
    stride: int = 1
    base_dilation: int = 1
    window_dilation: int = 1
    low: int = 0
    high: int = 0

    @property
    def extent(self) -> int:
        return (self.size - 1) * self.window_dilation + 1 if self.size else 0

    def count_windows(self, input_size: int) -> int:
        """Return the output size along this axis, given the size before padding and base dilation."""
        return self.count_windows_in_padded(
            movement.get_padded_size(input_size, self.low, self.high, self.base_dilation - 1)
        )

    def count_windows_in_padded(self, padded_size: int) -> int:
        return max_dim(0, (padded_size - self.extent) // self.stride + 1) if self.extent or padded_size > 0 else 0


def make_window(sizes: Shape, padding: Sequence[int], **factors: Sequence[int]) -> list[WindowDimension]:
    """`factors` are the strides, base dilations and window dilations, in that order. An empty list is the default.

    `padding` is a flat list of (low, high) pairs.
    """
    rank = len(sizes)
    for name, entries in factors.items():
        if len(entries) not in (0, rank) or min(entries, default=1) < 1:
            raise InvalidModelError(f"{name} must be {rank} positive integers, not {list(entries)}")
    if len(padding) not in (0, 2 * rank):
        raise InvalidModelError(f"padding must have {2 * rank} entries, not {list(padding)}")
    pairs = padding or [0] * (2 * rank)
    columns = [entries or [1] * rank for entries in factors.values()]
    return [WindowDimension(*entries) for entries in zip(sizes, *columns, pairs[::2], pairs[1::2], strict=True)]


def pad_base(x: Value, fill: Value, window: Sequence[WindowDimension]) -> Value:
    """Apply the padding and base dilation of `window`, which has an entry for every axis."""
    low, high = [axis.low for axis in window], [axis.high for axis in window]
    return movement.pad(x, fill, low, high, [axis.base_dilation - 1 for axis in window])


def view_windows(padded: Value, axis: int, dimension: WindowDimension) -> Value:
    """Replace `axis` by two: the window, and the element within it."""
    length, strides = padded.shape[axis], get_contiguous_strides(padded.shape)
    steps = [limit_step(step, length) * strides[axis] for step in (dimension.stride, dimension.window_dilation)]
    shape = replace_axis(padded, axis, dimension.count_windows_in_padded(length), dimension.size)
    return prims.as_strided(padded, shape, (*strides[:axis], *steps, *strides[axis + 1 :]))
