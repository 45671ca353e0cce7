"""Bounds of the sums that an integer contraction or pool can produce."""

import math
from functools import cached_property

import numpy as np

from nnjit.compiler.passes.algebra import Bounds
from nnjit.compiler.passes.contractions import get_depth
from nnjit.ir import INT32, INT64, Array, Value, get_value_range
from nnjit.ir.evaluation import iterate_row_chunks
from nnjit.ir.symbolic import get_upper_bound
from nnjit.prims.contractions import Convolution
from nnjit.prims.reductions import WindowReduce

_MAX_TERM_COUNT = 2**32


class SumBounds:
    def __init__(self, anchor: Value, operand_bounds: list[Bounds | None]) -> None:
        """`operand_bounds` has what is known about each operand of `anchor`, beyond its dtype."""
        self._anchor = anchor
        pairs = zip(operand_bounds, anchor.operands, strict=True)
        self._operand_bounds = [bounds or get_value_range(x.dtype) for bounds, x in pairs]
        if isinstance(anchor.primitive, WindowReduce):
            term_count = math.prod(anchor.primitive.window.size) if anchor.primitive.combine == "add" else 1
        else:
            term_count = get_depth(anchor.primitive, anchor.operands[1]) if anchor.dtype.kind != "f" else 0
        self._term_count = min(get_upper_bound(term_count), _MAX_TERM_COUNT)
        self.key = (
            anchor.primitive,
            self._term_count,
            *self._operand_bounds,
            *(x.constant_key for x in anchor.operands),
        )
        """Everything that the bounds depend on."""

    def get_common_bounds(self) -> tuple[Array, Array]:
        """Return bounds for all channels, without reading the weights."""
        magnitude = np.array(self._term_count * math.prod(max(-low, high) for low, high in self._operand_bounds), float)
        return -magnitude, magnitude

    def get_channel_bounds(self) -> tuple[Array, Array]:
        if not isinstance(self._anchor.primitive, Convolution) or not self._anchor.operands[1].is_constant:
            return self.get_common_bounds()
        (low, high), (positive, negative) = self._operand_bounds[0], self._weight_sums
        return low * positive + high * negative, high * positive + low * negative

    @cached_property
    def _weight_sums(self) -> tuple[Array, Array]:
        """The sum of each channel's positive weights, and that of its negative ones."""
        chunks = (chunk.reshape(len(chunk), -1) for chunk in iterate_row_chunks(self._anchor.operands[1]))
        sums = [(rows.sum(1, INT64), np.abs(rows, dtype=INT32).sum(1, INT64)) for rows in chunks]
        total, magnitude = np.concatenate(sums, 1)
        return (total + magnitude) / 2, (total - magnitude) / 2
