"""Sliding windows over NHWC tensors, shared by convolutions and pools."""

import math
from typing import NamedTuple

import numpy as np

from nnjit.ir import Array, TensorType
from nnjit.ir.primitive import STEP_WORK
from nnjit.ir.symbolic import max_dim
from nnjit.support.errors import InvalidModelError

type Pair = tuple[int, int]  # height, width
_LANES = 16


class Window(NamedTuple):
    size: Pair
    strides: Pair = (1, 1)
    dilations: Pair = (1, 1)

    @property
    def extent(self) -> Pair:
        """The rows and columns that one window spans."""
        return (self.size[0] - 1) * self.dilations[0] + 1, (self.size[1] - 1) * self.dilations[1] + 1

    def get_output_size(self, x: TensorType) -> tuple[int, int, int]:
        """Return the batch, height and width of the result."""
        if min(*self.size, *self.strides, *self.dilations) < 1:
            raise InvalidModelError(
                f"window size {list(self.size)}, strides {list(self.strides)} "
                f"and dilations {list(self.dilations)} must be positive"
            )
        if len(x.shape) != 4:
            raise InvalidModelError(f"the input of a sliding window must have rank 4, not type {x}")
        height, width = (max_dim(0, (x.shape[1 + i] - self.extent[i]) // self.strides[i] + 1) for i in (0, 1))
        return x.shape[0], height, width

    def estimate_work(self, result: TensorType, depth: int = 1) -> int:
        """A pixel costs at least a vector of channels, and each tap at least a step in Python."""
        pixels, channels = math.prod(result.shape[:3]), max_dim(result.shape[3], _LANES)
        return math.prod(self.size) * max_dim(pixels * channels * depth, STEP_WORK)

    def extract_patches(self, x: Array) -> Array:
        """Return a view with axes batch, row, column, window row, window column, channel."""
        dense_patches = np.lib.stride_tricks.sliding_window_view(x, self.extent, (1, 2))
        patches = dense_patches[
            :, :: self.strides[0], :: self.strides[1], :, :: self.dilations[0], :: self.dilations[1]
        ]
        return np.moveaxis(patches, 3, 5)
