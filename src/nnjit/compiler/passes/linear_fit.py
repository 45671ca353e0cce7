"""Finds integers for which `clamp((a * p + b * q + r) >> shift)` equals a given function for all a and b."""

import itertools
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from nnjit.ir import FLOAT32, FLOAT64, INT32, INT64, Array

FINE_BITS = 8
_MAX_DEVIATION = 2.0**-9  # of a candidate from the ideal plane; points with more slack cannot decide between them


class LinearFit(NamedTuple):
    coarse: Array  # [inputs + 1, channels]: the slopes and the offset, as int32 that may wrap
    fine: Array | None  # FINE_BITS more bits of each, if int32 has too few
    shift: int


def fit_linear(axes: Sequence[Array], results: Array, slopes: Array, low: int, high: int) -> LinearFit | None:
    """Take each input's values, `results` [channels, *values of each input], and ideal `slopes` [channels, inputs]."""
    grid_axes = tuple(range(1, results.ndim))
    # The sum must reach each result and stay below the next integer, except where the clamp applies.
    has_floor, has_ceiling = results > low, results < high
    half_spans = np.abs(slopes) @ [np.ptp(x) / 2 for x in axes]
    residuals = results.astype(FLOAT32 if max(-low, high) + half_spans.max() <= 2048 else FLOAT64)
    for term in _list_terms(slopes.T, [x - x.mean() for x in axes]):
        residuals -= term.astype(residuals.dtype)
    min_offsets = residuals.max(grid_axes, keepdims=True, where=has_floor, initial=-np.inf)
    max_offsets = residuals.min(grid_axes, keepdims=True, where=has_ceiling, initial=np.inf) + 1
    if not (min_offsets < max_offsets + _MAX_DEVIATION).all():
        return None
    centers = np.where(np.isfinite(min_offsets), min_offsets, max_offsets - 1).ravel()
    magnitude = (np.abs(centers) + half_spans).max()
    if not magnitude < 2**29:
        return None
    shift = int(np.log2(2**31 / (magnitude + 2)))
    is_tight = has_floor & (residuals > min_offsets - _MAX_DEVIATION)
    is_tight |= has_ceiling & (residuals < max_offsets - 1 + _MAX_DEVIATION)
    tight_points = np.flatnonzero(is_tight.any(0))
    indices = np.unravel_index(tight_points, results.shape[1:])
    inputs, levels = (
        np.array([x[index] for x, index in zip(axes, indices, strict=True)], FLOAT64),
        results.reshape(len(slopes), -1)[:, tight_points],
    )
    floors, ceilings = np.where(levels > low, levels, -np.inf), np.where(levels < high, levels + 1.0, np.inf)
    if (solution := _search_coefficients(inputs, floors, ceilings, slopes, shift)) is None:
        return None
    bits, coefficients = solution
    fine = (coefficients & (2**FINE_BITS - 1)).astype(INT32) if bits > shift else None
    fit = LinearFit((coefficients >> (bits - shift)).astype(INT32), fine, shift)
    return fit if np.array_equal(_evaluate(fit, axes, low, high), results) else None


def _list_terms(slopes: Array, axes: Sequence[Array]) -> list[Array]:
    """Return each input times its slopes, in shapes that broadcast to [channels, *values of each input]."""
    return [np.multiply.outer(slope, x) for slope, x in zip(slopes, np.ix_(*axes), strict=False)]


def _evaluate(fit: LinearFit, axes: Sequence[Array], low: int, high: int) -> Array:
    """Compute in wrapping int32, as the kernel does."""

    def multiply_add(coefficients: Array) -> Array:
        return sum(_list_terms(coefficients, axes), coefficients[-1].reshape(-1, *[1] * len(axes)))

    totals = multiply_add(fit.coarse)
    if fit.fine is not None:
        totals += multiply_add(fit.fine) >> FINE_BITS
    totals >>= fit.shift
    return totals.clip(low, high, out=totals)


def _search_coefficients(
    inputs: Array, floors: Array, ceilings: Array, slopes: Array, shift: int
) -> tuple[int, Array] | None:
    """Return a number of fraction bits, and the fixed-point slopes and offset that satisfy the constraints.

    Each further bit starts from the slopes that left the widest interval of offsets.
    """
    channels = np.arange(len(slopes))
    for bits in range(shift, shift + FINE_BITS + 1):
        scale = 2.0**bits
        candidates = np.rint(slopes * scale)[:, None] + _list_perturbations(len(inputs))
        planes = np.einsum("cki,ip->ckp", candidates, inputs)
        min_offsets = (floors[:, None] * scale - planes).max(2, initial=-np.inf)
        max_offsets = (ceilings[:, None] * scale - planes).min(2, initial=np.inf)
        best = np.argmax(max_offsets - min_offsets, 1)
        slopes, start, stop = (x[channels, best] for x in (candidates / scale, min_offsets, max_offsets))
        if bits in (shift, shift + FINE_BITS) and (start < stop).all():
            offsets = np.where(np.isfinite(start), start, stop - 1)
            return bits, np.vstack([slopes.T * scale, offsets]).astype(INT64)
    return None


@cache
def _list_perturbations(input_count: int) -> Array:
    return np.array(list(itertools.product((0, 1, -1, 2, -2), repeat=input_count)), FLOAT64)
