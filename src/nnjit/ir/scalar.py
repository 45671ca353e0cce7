"""The scalar operations: the types that each takes, and its definition in NumPy.

Every operation is total: integers wrap, and nothing traps. Floats are never contracted or reordered,
so only the transcendental functions may differ between back ends, by a few units in the last place.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nnjit.ir.types import FLOAT64, INT32, INT64, Array, DType, get_value_range


class Operation(NamedTuple):
    kinds: str  # NumPy's kind letters of the operand types that it takes
    evaluate: Callable[..., Array]
    is_comparison: bool = False


def _divide(a: Array, b: Array) -> Array:
    """Integers round towards zero, and division by 0 returns 0."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _make_shift_function(direction: np.ufunc) -> Callable[[Array, Array], Array]:
    """The count is taken modulo the width."""
    return lambda a, count: direction(a, count & (8 * a.dtype.itemsize - 1))


def _round_away(x: Array) -> Array:
    integer_part = np.trunc(x)
    return np.where(np.abs(x - integer_part) >= 0.5, integer_part + np.sign(x), integer_part)


def _count_leading_zeros(x: Array) -> Array:
    bits = 8 * x.dtype.itemsize
    filled = x.view(f"u{x.dtype.itemsize}")
    for step in range(bits.bit_length() - 1):
        filled = filled | (filled >> (1 << step))
    return np.asarray(bits - np.bitwise_count(filled))


def _compute_high_product(a: Array, b: Array) -> Array:
    """round(a * b / 2**31) on int32, with halves rounded up. The one overflow, -2**31 squared, wraps."""
    return np.asarray((a.astype(INT64) * b + 2**30) >> 31).astype(INT32)


def _make_float64_operation(function: Callable[..., Array]) -> Operation:
    """A rounded float64 result matches an accurate C library's, independently of the NumPy version."""
    return Operation("f", lambda *operands: function(*(x.astype(FLOAT64) for x in operands)))


def convert(x: Array, dtype: DType) -> Array:
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        return x.astype(dtype)
    low, high = get_value_range(dtype)
    wide = np.nan_to_num(x.astype(FLOAT64), nan=0.0)
    overflows = wide >= float(high)
    converted = np.where(overflows, 0, np.maximum(wide, low)).astype(dtype)
    return np.asarray(np.where(overflows, dtype.type(high), converted))


OPERATIONS: dict[str, Operation] = {
    "add": Operation("iuf", np.add),
    "sub": Operation("iuf", np.subtract),
    "mul": Operation("iuf", np.multiply),
    "div": Operation("iuf", _divide),
    "fma": _make_float64_operation(lambda a, b, c: a * b + c),  # rounded twice on processors without the instruction
    "min": Operation("biuf", np.minimum),
    "max": Operation("biuf", np.maximum),
    "neg": Operation("if", np.negative),
    "abs": Operation("if", np.abs),
    "and": Operation("biu", np.bitwise_and),
    "or": Operation("biu", np.bitwise_or),
    "xor": Operation("biu", np.bitwise_xor),
    "not": Operation("biu", np.invert),
    "shift_left": Operation("iu", _make_shift_function(np.left_shift)),
    "shift_right": Operation("iu", _make_shift_function(np.right_shift)),
    "leading_zeros": Operation("iu", _count_leading_zeros),
    "high_product": Operation("i", _compute_high_product),
    "equal": Operation("biuf", np.equal, is_comparison=True),
    "less": Operation("biuf", np.less, is_comparison=True),
    "less_equal": Operation("biuf", np.less_equal, is_comparison=True),
    "floor": Operation("f", np.floor),
    "ceil": Operation("f", np.ceil),
    "trunc": Operation("f", np.trunc),
    "round_even": Operation("f", np.rint),
    "round_away": Operation("f", _round_away),
    "sqrt": Operation("f", np.sqrt),
    "rsqrt": Operation("f", lambda x: 1 / np.sqrt(x)),
    "exp": _make_float64_operation(np.exp),
    "log": _make_float64_operation(np.log),
    "tanh": _make_float64_operation(np.tanh),
    "logistic": _make_float64_operation(lambda x: 1 / (1 + np.exp(-x))),
    "erf": _make_float64_operation(np.vectorize(math.erf, otypes=[float])),
    "sin": _make_float64_operation(np.sin),
    "cos": _make_float64_operation(np.cos),
    "pow": _make_float64_operation(np.power),
    "atan2": _make_float64_operation(np.arctan2),
}
