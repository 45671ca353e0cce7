"""Sliding window geometry over the spatial axes of a channels-last tensor."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from nnjit import prims
from nnjit.ir import Dim, Number, Shape, Value
from nnjit.ir.symbolic import is_provably_equal, max_dim
from nnjit.support.errors import InvalidModelError

type ExplicitPadding = tuple[tuple[int, int], ...]  # (before, after) for each spatial axis.
type Padding = Literal["SAME", "VALID"] | ExplicitPadding


class WindowAxis(NamedTuple):
    """The geometry of a sliding window along one axis."""

    length: Dim  # The input size, without padding.
    extent: int  # The window size, including dilation.
    stride: int
    before: Dim
    after: Dim

    @property
    def max_offset(self) -> int:
        """The largest start offset of the window in the padded input. It is negative if the window does not fit."""
        return self.before + self.length + self.after - self.extent

    @property
    def may_be_padded(self) -> bool:
        return not (is_provably_equal(self.before, 0) and is_provably_equal(self.after, 0))

    @property
    def output_size(self) -> int:
        return max_dim(0, self.max_offset // self.stride + 1)


class WindowParameters(NamedTuple):
    padding: Padding
    strides: Shape
    dilations: Shape = (1, 1)
    accepts_oversized_window: bool = False  # The result is then empty.

    def resolve_axes(self, input_shape: Shape, window_shape: Shape) -> list[WindowAxis]:
        if min(*window_shape, *self.strides, *self.dilations) < 1:
            raise InvalidModelError(
                f"window size {list(window_shape)}, strides {list(self.strides)} "
                f"and dilations {list(self.dilations)} must be positive"
            )
        window_axes = [self._resolve_axis(axis, length, window_shape[axis]) for axis, length in enumerate(input_shape)]
        # Both formats return an empty result for a window that is only slightly too large.
        if not self.accepts_oversized_window and any(axis.max_offset <= -2 * axis.stride for axis in window_axes):
            extents = [window_axis.extent for window_axis in window_axes]
            raise InvalidModelError(f"dilated window size {extents} exceeds input size {list(input_shape)}")
        return window_axes

    def _resolve_axis(self, axis: int, length: int, size: int) -> WindowAxis:
        extent, stride = (size - 1) * self.dilations[axis] + 1, self.strides[axis]
        if not isinstance(self.padding, str):
            return WindowAxis(length, extent, stride, *self.padding[axis])
        last_start = (length - 1) // stride * stride
        total_padding = max_dim(0, last_start + extent - length) if self.padding == "SAME" else 0
        return WindowAxis(length, extent, stride, total_padding // 2, total_padding - total_padding // 2)


def pad_spatial(x: Value, window_axes: Sequence[WindowAxis], fill: Number) -> Value:
    return prims.pad(
        x, [(0, 0), *((window_axis.before, window_axis.after) for window_axis in window_axes), (0, 0)], fill
    )
