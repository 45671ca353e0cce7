"""Elementwise functions. Each takes tensor values or scalar expressions alike."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

from nnjit.ir import INT32, Arithmetic, Array, Number, Table, Value
from nnjit.ir.value import trace

X = TypeVar("X", bound=Arithmetic)  # a Value or an Expr
TRANSCENDENTAL_OPERATIONS = frozenset(["rsqrt", "exp", "log", "tanh", "logistic", "erf", "sin", "cos", "pow", "atan2"])


def fused[**P, X: Arithmetic](function: Callable[P, X]) -> Callable[P, X]:
    """Make an elementwise function one primitive, traced once, in place of one for each of its operations.

    Values are passed by position. Every other argument must be hashable.
    """

    @wraps(function)
    def wrapper(*operands: Any, **options: Any) -> Any:
        if any(isinstance(x, Value) for x in operands):
            return trace(function, *operands, **options)
        return function(*operands, **options)

    return wrapper


def _operate[X: Arithmetic](op: str, *operands: X | Number) -> X:
    return next(x for x in operands if isinstance(x, Arithmetic)).operate(op, *operands)


def _make_unary_function(op: str) -> Callable[[X], X]:
    return lambda x: x.operate(op, x)


absolute = _make_unary_function("abs")  # as abs(), whose result type checkers cannot follow through X
floor = _make_unary_function("floor")
ceil = _make_unary_function("ceil")
trunc = _make_unary_function("trunc")
round_even = _make_unary_function("round_even")
round_away = _make_unary_function("round_away")  # rounds half away from zero, as in C's round()
sqrt = _make_unary_function("sqrt")
rsqrt = _make_unary_function("rsqrt")  # kernels approximate it, unlike 1 / sqrt(x)
exp = _make_unary_function("exp")
log = _make_unary_function("log")
tanh = _make_unary_function("tanh")
logistic = _make_unary_function("logistic")
erf = _make_unary_function("erf")
sin = _make_unary_function("sin")
cos = _make_unary_function("cos")
leading_zeros = _make_unary_function("leading_zeros")


def minimum[X: Arithmetic](a: X, b: X | Number) -> X:
    """The result is NaN if either operand is NaN."""
    return _operate("min", a, b)


def maximum[X: Arithmetic](a: X, b: X | Number) -> X:
    """The result is NaN if either operand is NaN."""
    return _operate("max", a, b)


@fused
def clamp[X: Arithmetic](x: X, low: X | Number, high: X | Number) -> X:
    return minimum(maximum(x, low), high)


def power[X: Arithmetic](base: X | Number, exponent: X | Number) -> X:
    return _operate("pow", base, exponent)


def atan2[X: Arithmetic](y: X, x: X) -> X:
    return _operate("atan2", y, x)


def select[X: Arithmetic](condition: X, if_true: X | Number, if_false: X | Number) -> X:
    """If `if_true` and `if_false` are both numbers, `if_true` must be a NumPy scalar, which sets the dtype."""
    return _operate("select", condition, if_true, if_false)


def lookup[X: Arithmetic](entries: Array, index: X) -> X:
    """Return `entries[index]`, for a small, fixed table. The index is clamped."""
    return index.operate("lookup", index.cast(INT32), attribute=Table(entries.dtype, entries.tobytes()))
