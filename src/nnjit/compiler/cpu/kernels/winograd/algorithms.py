"""The one-dimensional algorithms. A two-dimensional one applies one along each axis.

Each transform takes and returns a list of NumPy arrays or of vectors. All coefficients are integers, so that integer
convolutions stay exact.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from nnjit.ir import FLOAT32, INT16, Array, Primitive, TensorType

type Transform = Callable[..., Sequence[Any]]


@dataclass(frozen=True)
class Algorithm:
    """Product i is transformed input i times transformed weight i. Consecutive products are summed into *planes*."""

    name: str
    tap_count: int
    stride: int
    output_count: int
    plane_sizes: tuple[int, ...]
    transform_input: Transform
    combine_weights: Transform
    combine_planes: Transform
    scales: tuple[int, ...] = ()  # of each product, unless all are 1
    divisor: int = 1  # the outputs are this many times too large
    is_local: bool = True  # each output is computed from its own window alone
    scales_planes: bool = False  # and not the weights

    def __repr__(self) -> str:
        return self.name + " with scaled planes" * self.scales_planes

    def transform_weights(self, *weights: Any) -> Sequence[Any]:
        combined = self.combine_weights(*weights)
        return combined if self.scales_planes else self._scale(combined)

    def transform_output(self, *planes: Any) -> Sequence[Any]:
        return self.combine_planes(*(self._scale(planes) if self.scales_planes else planes))

    def _scale(self, items: Sequence[Any]) -> Sequence[Any]:
        return [x if scale == 1 else x * scale for x, scale in zip_longest(items, self.scales, fillvalue=1)]

    @property
    def input_count(self) -> int:
        return (self.output_count - 1) * self.stride + self.tap_count


def _transform_input_4(d0: Any, d1: Any, d2: Any, d3: Any, d4: Any, d5: Any) -> Sequence[Any]:
    even_1, odd_1, even_2, odd_2 = d4 - d2 * 4, d3 - d1 * 4, d4 - d2, (d1 - d3) * 2
    first, last = (d0 - d2) * 4 + even_2, odd_2 * 2 + (d5 - d3)
    return first, even_1 + odd_1, even_1 - odd_1, even_2 - odd_2, even_2 + odd_2, last


def _combine_weights_4(g0: Any, g1: Any, g2: Any) -> Sequence[Any]:
    even_1, even_2, odd_2 = g0 + g2, g0 + g2 * 4, g1 * 2
    return g0, even_1 + g1, even_1 - g1, even_2 + odd_2, even_2 - odd_2, g2


def _combine_planes_4(m0: Any, m1: Any, m2: Any, m3: Any, m4: Any, m5: Any) -> Sequence[Any]:
    """The last plane gets its last factor of 4 here, since the weights would overflow int16."""
    sum_1, difference_1, sum_2, difference_2 = m1 + m2, m1 - m2, m3 + m4, (m3 - m4) * 2
    return m0 + sum_1 + sum_2, difference_1 + difference_2, sum_1 + sum_2 * 4, difference_1 + (difference_2 + m5) * 4


F2 = Algorithm(
    "F(2, 3)",
    tap_count=3,
    stride=1,
    output_count=2,
    plane_sizes=(1, 1, 1, 1),
    transform_input=lambda d0, d1, d2, d3: (d0 - d2, d1 + d2, d2 - d1, d1 - d3),
    combine_weights=lambda g0, g1, g2: (g0, g0 + g1 + g2, g0 - g1 + g2, g2),
    combine_planes=lambda m0, m1, m2, m3: (m0 + m1 + m2, m1 - m2 - m3),
    scales=(2, 1, 1, 2),
    divisor=2,
)
F4 = Algorithm(
    "F(4, 3)",
    tap_count=3,
    stride=1,
    output_count=4,
    plane_sizes=(1,) * 6,
    transform_input=_transform_input_4,
    combine_weights=_combine_weights_4,
    combine_planes=_combine_planes_4,
    scales=(6, -4, -4, 1, 1, 6),
    divisor=24,
    is_local=False,
)
STRIDED_F2 = Algorithm(
    "F(2, 3) with stride 2",
    tap_count=3,
    stride=2,
    output_count=2,
    plane_sizes=(2, 2, 1),
    transform_input=lambda d0, d1, d2, d3, d4: (d0 - d2, d1, d4 - d2, d3, d2),
    combine_weights=lambda g0, g1, g2: (g0, g1, g2, g1, g0 + g2),
    combine_planes=lambda first, second, shared: (first + shared, second + shared),
)


def _keep(*items: Any) -> Sequence[Any]:
    return items


def list_algorithms(tap_count: int, stride: int) -> list[Algorithm]:
    """The first is direct convolution."""
    direct = Algorithm("direct", tap_count, stride, 1, (tap_count,), _keep, _keep, _keep)
    return [direct, *(x for x in (F2, F4, STRIDED_F2) if (x.tap_count, x.stride) == (tap_count, stride))]


class Algorithm2d(NamedTuple):
    vertical: Algorithm
    horizontal: Algorithm

    @property
    def divisor(self) -> int:
        return self.vertical.divisor * self.horizontal.divisor

    @property
    def product_count(self) -> int:
        return sum(self.vertical.plane_sizes) * sum(self.horizontal.plane_sizes)

    def apply(self, transform: str, grid: Sequence[Sequence[Any]]) -> list[list[Any]]:
        """Apply the transform of this name along both axes."""
        rows = [getattr(self.horizontal, transform)(*row) for row in grid]
        columns = [getattr(self.vertical, transform)(*column) for column in zip(*rows, strict=True)]
        return [list(row) for row in zip(*columns, strict=True)]


class Plane(NamedTuple):
    position: tuple[int, int]  # in the grid of planes
    products: Sequence[tuple[int, int]]  # positions in the grid of products


@cache
def list_planes(algorithm: Algorithm2d) -> list[Plane]:
    """Return the planes in their order in memory, in which those with equally many products are adjacent."""
    rows, columns = (np.split(np.arange(sum(x.plane_sizes)), np.cumsum(x.plane_sizes)[:-1]) for x in algorithm)
    planes = [
        Plane((i, j), [(int(row), int(column)) for row in rows[i] for column in columns[j]])
        for i, j in np.ndindex(len(rows), len(columns))
    ]
    return sorted(planes, key=lambda plane: len(plane.products))


@cache
def compute_gain(algorithm: Algorithm2d, transform: str) -> int:
    """Return the greatest factor by which a transform of the inputs or of the weights can grow magnitudes."""
    sizes = [x.input_count if transform == "transform_input" else x.tap_count for x in algorithm]
    matrices = (
        np.array(getattr(x, transform)(*np.eye(size, dtype=int))) for x, size in zip(algorithm, sizes, strict=True)
    )
    return math.prod(int(np.abs(matrix).sum(1).max()) for matrix in matrices)


@dataclass(frozen=True)
class TransformWeights(Primitive):
    """From [outputs, height, width, channels] to [outputs, products, channels]. Float weights absorb the divisor."""

    algorithm: Algorithm2d

    def result_type(self, weights: TensorType) -> TensorType:
        shape = weights.shape[0], self.algorithm.product_count, weights.shape[3]
        return TensorType(FLOAT32 if weights.dtype == FLOAT32 else INT16, shape)

    def evaluate(self, weights: Array) -> Array:
        is_float = weights.dtype == FLOAT32
        taps = np.moveaxis(weights / np.float32(self.algorithm.divisor) if is_float else weights.astype(INT16), 0, 2)
        grid = self.algorithm.apply("transform_weights", list(map(list, taps)))
        return np.stack([grid[i][j] for plane in list_planes(self.algorithm) for i, j in plane.products], 1)

    def find_row_operands(self, result: TensorType, /, *operands: TensorType) -> Sequence[bool] | None:
        return (True,)
