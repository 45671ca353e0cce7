"""Skips the pixels that only strided 1x1 convolutions would receive, and never read.

A ResNet's stage begins with two such convolutions, so the previous block needs only a quarter of its results.
"""

import dataclasses
from typing import NamedTuple

from nnjit.compiler.passes.manager import PassContext
from nnjit.ir import Elementwise, Graph, Shape, Value, apply
from nnjit.ir.symbolic import is_provably_equal
from nnjit.prims.contractions import Convolution
from nnjit.prims.views import are_same_shape, reshape_to_rank_4, slice_in_bounds
from nnjit.prims.windows import Pair


class _Grid(NamedTuple):
    """Evenly spaced pixels, from the first one."""

    strides: Pair
    size: Shape  # height, width


def hoist_strides(graph: Graph, context: PassContext) -> Graph:
    grids = _find_subsampled_values(graph)

    def rule(value: Value, operands: tuple[Value, ...]) -> Value | None:
        primitive, grid = value.primitive, grids.get(value)
        if isinstance(primitive, Convolution) and value.operands[0] in grids:
            return apply(_replace_strides(primitive, (1, 1)), *operands)
        if grid is None:
            return None
        if isinstance(primitive, Convolution):
            return apply(_replace_strides(primitive, grid.strides), *operands)
        pairs = zip(value.operands, operands, strict=True)
        return apply(primitive, *(new if old in grids else _subsample(new, grid) for old, new in pairs))

    return graph.rewrite(rule) if grids else graph


def _find_subsampled_values(graph: Graph) -> dict[Value, _Grid]:
    """Return the values of which all users read the same grid, and which can be computed for that grid alone."""
    read_grids: dict[Value, _Grid | None] = dict.fromkeys(graph.outputs)  # None for all pixels
    grids = {}
    for value in reversed(graph.values):
        if (grid := read_grids.get(value)) and _can_subsample(value, grid):
            grids[value] = grid
        for index, operand in enumerate(value.operands):
            grid = _find_read_grid(value, index, grids.get(value))
            read_grids[operand] = grid if read_grids.get(operand, grid) == grid else None
    return grids


def _can_subsample(value: Value, grid: _Grid) -> bool:
    if not isinstance(product := value.primitive, Convolution):
        return isinstance(product, Elementwise)
    size = product.window._replace(strides=grid.strides).get_output_size(value.operands[0].type)[1:]
    return product.window.strides == (1, 1) and are_same_shape(size, grid.size)


def _find_read_grid(user: Value, operand_index: int, user_grid: _Grid | None) -> _Grid | None:
    if isinstance(user.primitive, Elementwise):
        return user_grid if are_same_shape(user.operands[operand_index].shape, user.shape) else None
    if not isinstance(user.primitive, Convolution) or operand_index or user.primitive.window.size != (1, 1):
        return None
    strides = user.primitive.window.strides
    return user_grid if strides == (1, 1) else _Grid(strides, user.shape[1:3])


def _replace_strides(product: Convolution, strides: Pair) -> Convolution:
    return dataclasses.replace(product, window=product.window._replace(strides=strides))


def _subsample(x: Value, grid: _Grid) -> Value:
    """An axis that is broadcast stays as it is."""
    for axis, stride, size in zip((-3, -2), *grid, strict=True):
        if x.rank >= -axis and not is_provably_equal(x.shape[axis], 1):
            x = slice_in_bounds(reshape_to_rank_4(x), 4 + axis, 0, size, stride)
    return x
