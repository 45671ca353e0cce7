"""Finds the keys that an attention mask hides."""

from collections.abc import Sequence

import numpy as np

from nnjit import prims
from nnjit.ir import FLOAT32, INT32, Dim, Elementwise, Expr, Value, apply, argument, constant, literal
from nnjit.ir.symbolic import estimate_dim

_MIN_HIDDEN_DISTANCE = 9e8
"""A key is hidden if its mask value is this far below the row's greatest. Scores this large have no fractional bits."""

_MIN_SKIPPED_KEYS = 32


def compute_key_ranges(score: Expr, operands: Sequence[Value], key_count: Dim) -> Value:
    """Return the `key_ranges` of `prims.attention.Attention`. Argument 0 of `score` is the product."""
    offset = _find_offset(score)
    used = (
        sorted({node.attribute for node in offset.list_nodes() if node.op == "argument"}) if offset is not None else []
    )
    masks = [operands[index - 1] for index in used]
    if offset is None or all(x.shape[3] == 1 for x in masks) or estimate_dim(key_count) < _MIN_SKIPPED_KEYS:
        return prims.reshape(constant([0, key_count], INT32), (1, 1, 1, 2))
    arguments = {index: argument(n, x.dtype) for n, (index, x) in enumerate(zip(used, masks, strict=True))}
    mask = apply(Elementwise(offset.substitute(arguments)), *masks)
    is_hidden = mask < prims.reduce(mask, "max", 3) - _MIN_HIDDEN_DISTANCE
    positions = prims.iota(key_count)
    starts = prims.reduce(prims.select(is_hidden, np.iinfo(INT32).max, positions), "min", 3)
    return prims.concatenate([starts, prims.reduce(prims.select(is_hidden, 0, positions + 1), "max", 3)], 3)


def _find_offset(score: Expr) -> Expr | None:
    """Write `score` as a function of the product alone plus an offset that is independent of it. Return the offset."""
    indices = {node.attribute for node in score.list_nodes() if node.op == "argument"}
    if 0 not in indices or indices == {0}:
        return literal(0, FLOAT32) if 0 in indices else score
    is_linear = score.op in ("add", "sub") or (score.op == "mul" and any(x.op == "literal" for x in score.operands))
    if not is_linear and (score.op != "select" or _find_offset(score.operands[0]) is not score.operands[0]):
        return None
    offsets = [offset for x in score.operands if (offset := _find_offset(x)) is not None]
    return score.rebuild(offsets) if len(offsets) == len(score.operands) else None
