"""Quantises float32 weights to int16 for relaxed precision, to match the rows of `prims/int16_rows.py`.

Rows and weights are scaled by their Euclidean norms, so the rounding error grows with the depth, which is therefore
split into blocks. With 512 elements in a block, the error is 3/4 to 7/8 of that of float16 operands.
"""

import functools
import itertools
from typing import NamedTuple

import numpy as np

from nnjit import prims
from nnjit.artifact.weights import WeightStore
from nnjit.ir import FLOAT32, Array, Value, constant
from nnjit.ir.evaluation import iterate_row_chunks
from nnjit.prims import X
from nnjit.prims.int16_rows import round_to_int16
from nnjit.support.memory import divide_rounding_up

_BLOCK_ALIGNMENT = 16
_WEIGHT_NORM = 65400


class WeightBlock(NamedTuple):
    """weights[..., start:] = integers * by_output[:, None] * by_input. An input's factor moves to the activations."""

    start: int
    integers: Value
    by_input: Array
    by_output: Array


def quantize_weights(weights: Value, max_depth: int, max_weight: int, store: WeightStore) -> list[WeightBlock] | None:
    """Split [outputs, 1, 1, depth] into blocks of about equal depth. Return None if a block cannot be quantised."""
    unit_count, block_count = (divide_rounding_up(weights.shape[3], size) for size in (_BLOCK_ALIGNMENT, max_depth))
    bounds = [unit_count * index // block_count * _BLOCK_ALIGNMENT for index in range(block_count + 1)]
    blocks = []
    for start, stop in itertools.pairwise(bounds):
        part = prims.slice_axis(weights, 3, start, stop)
        key = "int16 scales", part.constant_key, max_weight
        if (scales := store.get_or_compute(key, functools.partial(_compute_scales, part, max_weight))) is None:
            return None
        column_factors, row_factors = map(_invert, scales)
        integers = _quantize(part, constant(column_factors), constant(row_factors.reshape(-1, 1, 1, 1)))
        blocks.append(WeightBlock(start, integers, *scales))
    return blocks


def _compute_scales(weights: Value, max_weight: int) -> tuple[Array, Array] | None:
    """Scaling each input by the norm of its weights keeps an outlier that matters little from coarsening the others.

    Return None if a weight is not finite, or is too large or too small to be squared.
    """
    importance = np.zeros(weights.shape[3], FLOAT32)
    with np.errstate(all="ignore"):
        for chunk in iterate_row_chunks(weights):
            squares = np.square(chunk.reshape(len(chunk), -1))
            importance += _invert(squares.sum(1)) @ squares
        by_input = np.sqrt(importance * _invert(importance.max()))
        by_output = []
        for chunk in iterate_row_chunks(weights):
            rows = chunk.reshape(len(chunk), -1) * _invert(by_input)
            by_output.append(
                np.maximum(np.sqrt(np.vecdot(rows, rows)) / _WEIGHT_NORM, np.abs(rows).max(1) / max_weight)
            )
        scales = by_input, np.concatenate(by_output)
        is_valid = all(np.isfinite(x).all() and np.isfinite(_invert(x)).all() for x in scales)
    return scales if is_valid and by_input.any() else None


def _invert(x: Array) -> Array:
    return np.asarray(np.divide(1, x, np.zeros_like(x), where=x != 0))


@prims.fused
def _quantize(x: X, column_factor: X, row_factor: X) -> X:
    return round_to_int16(x * column_factor * row_factor)
