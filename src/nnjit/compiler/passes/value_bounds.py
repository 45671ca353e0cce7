"""Bounds of integer tensors that are tighter than their dtypes."""

import math

from nnjit.compiler.passes.algebra import Bounds, get_bounds
from nnjit.ir import Elementwise, Value, get_value_range
from nnjit.ir.symbolic import get_upper_bound
from nnjit.prims.lowered import count_moved_operands
from nnjit.prims.reductions import Reduce


class ValueBounds:
    """A forward analysis: `infer` each value after its operands, or `set` its bounds."""

    def __init__(self) -> None:
        self._bounds: dict[Value, Bounds | None] = {}

    def get(self, value: Value) -> Bounds | None:
        if not value.is_constant or value.dtype.kind not in "iu":
            return self._bounds.get(value)
        if value.size == 1:
            return (number := int(value.read().item()), number)
        return get_bounds(value.primitive.expr) if isinstance(value.primitive, Elementwise) else None

    def set(self, value: Value, bounds: Bounds | None) -> None:
        self._bounds[value] = bounds

    def infer(self, value: Value) -> None:
        if value.dtype.kind not in "iu":
            return
        if isinstance(value.primitive, Reduce):  # an empty one returns the identity element, so only sums are bounded
            (x,), combine = value.operands, value.primitive.combine
            count = get_upper_bound(math.prod(x.shape[axis] for axis in value.primitive.axes))
            low, high = self.get(x) or get_value_range(x.dtype)
            if combine == "add" and max(-low, high) * count <= get_value_range(value.dtype)[1]:
                self._bounds[value] = int(min(low, 0) * count), int(max(high, 0) * count)
        elif count := count_moved_operands(value):
            parts = [bounds for x in value.operands[:count] if (bounds := self.get(x))]
            if len(parts) == count:
                self._bounds[value] = min(low for low, _ in parts), max(high for _, high in parts)
