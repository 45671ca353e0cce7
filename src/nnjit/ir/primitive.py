"""The base class of primitives, and the few that the IR itself needs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, ClassVar

import numpy as np

from nnjit.ir.expr import Expr
from nnjit.ir.packed import PackedIntegers
from nnjit.ir.symbolic import Dim, is_provably_equal, is_static
from nnjit.ir.types import Array, Shape, TensorType
from nnjit.support.errors import InvalidModelError

STEP_WORK = 1 << 12
"""The work that one loop iteration in a primitive's definition counts as, however small its arrays are."""


class Primitive:
    """An operation on whole tensors. Subclasses are frozen dataclasses, whose fields are its attributes."""

    has_effect: ClassVar[bool] = False
    """A primitive with an effect is listed in `Graph.effects`, and is never folded, merged or removed."""

    result_type: Callable[..., TensorType]
    """Takes the operands' types. Raises InvalidModelError if they are incompatible."""

    evaluate: Callable[..., Any]
    """Takes the operands as arrays. This is the primitive's definition: kernels are tested against it."""

    def estimate_work(self, result: TensorType, /, *operands: TensorType) -> int:
        """Return the approximate number of scalar operations, for the limits."""
        return result.size + sum(x.size for x in operands)

    def find_row_operands(self, result: TensorType, /, *operands: TensorType) -> Sequence[bool] | None:
        """If `evaluate_rows` can compute a range of axis 0 alone, return which operands it takes that range of."""
        return None

    def evaluate_rows(self, *operands: Array) -> Any:
        return self.evaluate(*operands)


@dataclass(frozen=True)
class Input(Primitive):
    """A parameter of a graph."""


@dataclass(frozen=True, eq=False)
class Constant(Primitive):
    data: Array | PackedIntegers = field(repr=False)

    def evaluate(self) -> Array:
        return np.asarray(self.data)


@dataclass(frozen=True)
class Sizes(Primitive):
    """An int64 tensor whose flattened elements are `dims`, some of which are symbolic."""

    dims: tuple[Dim, ...]
    type: TensorType

    def result_type(self) -> TensorType:
        return self.type

    def evaluate(self) -> Array:
        return np.array(self.dims, self.type.dtype).reshape(self.type.shape)


@dataclass(frozen=True)
class Elementwise(Primitive):
    """A scalar expression of operands that broadcast as in NumPy."""

    expr: Expr

    def result_type(self, *operands: TensorType) -> TensorType:
        return TensorType(self.expr.dtype, broadcast_shapes(*[x.shape for x in operands]))

    def evaluate(self, *operands: Array) -> Array:
        return np.broadcast_to(self.expr.evaluate(operands), broadcast_shapes(*(x.shape for x in operands)))

    def find_row_operands(self, result: TensorType, /, *operands: TensorType) -> Sequence[bool] | None:
        return [len(x.shape) == len(result.shape) and x.shape[0] > 1 for x in operands]


@lru_cache(maxsize=1024)
def broadcast_shapes(*shapes: Shape) -> Shape:
    result = shapes[0]
    for shape in shapes[1:]:
        left, right = (1,) * (len(shape) - len(result)) + result, (1,) * (len(result) - len(shape)) + shape
        sizes = [size for size in map(_broadcast_sizes, left, right) if size is not None]
        if len(sizes) != len(left):
            raise InvalidModelError(f"shapes {' and '.join(str(list(s)) for s in shapes)} do not broadcast")
        result = tuple(sizes)
    return result


def _broadcast_sizes(a: Dim, b: Dim) -> Dim | None:
    """The provable cases come first, so that a symbolic size gets no guard for being 1."""
    if is_provably_equal(a, 1) or is_provably_equal(b, 1):
        return b if is_provably_equal(a, 1) else a
    if a == b:
        return b if is_static(b) else a
    return b if a == 1 else a if b == 1 else None
