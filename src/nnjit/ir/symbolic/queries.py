"""Functions of dimensions. Each accepts plain integers too, and adds no guard unless it says so."""

import dataclasses
import math
from collections.abc import Iterable
from typing import cast

from nnjit.ir.symbolic.atoms import Operation, Symbol
from nnjit.ir.symbolic.bounds import Bound
from nnjit.ir.symbolic.dim import Dim, SymbolicDim, divide_polynomials
from nnjit.ir.symbolic.scope import SymbolScope


def _get_scope(dim: SymbolicDim) -> SymbolScope:
    return cast(SymbolScope, dim.scope)


def is_static(dim: Dim) -> bool:
    return type(dim) is not SymbolicDim


def are_static(dims: Iterable[Dim]) -> bool:
    return SymbolicDim not in map(type, dims)


def get_hint(dim: Dim) -> int:
    return _get_scope(dim).evaluate(dim, "hint") if isinstance(dim, SymbolicDim) else dim


def estimate_dim(dim: Dim) -> int:
    """Return a typical value of a size, for cost models. It is positive unless the size is a constant."""
    return max(1, _get_scope(dim).evaluate(dim, "estimate")) if isinstance(dim, SymbolicDim) else dim


def estimate_offset(dim: Dim) -> int:
    """Return a typical value of a stride or an offset, which may be negative."""
    return _get_scope(dim).evaluate(dim, "estimate") if isinstance(dim, SymbolicDim) else dim


def get_lower_bound(dim: Dim) -> Bound:
    return _get_scope(dim).get_lower_bound(dim) if isinstance(dim, SymbolicDim) else dim


def get_upper_bound(dim: Dim) -> Bound:
    return -get_lower_bound(-dim)


def get_min_nonzero(dim: Dim) -> int:
    """Return a lower bound of a size that is known not to be 0."""
    if not isinstance(dim, SymbolicDim):
        return dim
    return int(max(get_lower_bound(dim), math.gcd(dim.constant, *[coefficient for _, coefficient in dim.terms])))


def is_provably_at_least(a: Dim, b: Dim) -> bool:
    return get_lower_bound(a - b) >= 0


def is_provably_equal(a: Dim, b: Dim) -> bool:
    difference = a - b
    return (
        _get_scope(difference).is_provably_zero(difference) if isinstance(difference, SymbolicDim) else not difference
    )


def is_expected_at_least(a: Dim, b: Dim) -> bool:
    """Return `a >= b`, with a guard. Where the hints are only predictions, that is assumed unless it is impossible."""
    if any(symbol.is_predicted for symbol in find_symbols(a - b)) and not is_provably_at_least(b - 1, a):
        _get_scope(cast(SymbolicDim, a - b)).add_guard(a - b)
    return a >= b


def min_dim(a: Dim, b: Dim) -> Dim:
    return _select_extreme("min", a, b)


def max_dim(a: Dim, b: Dim) -> Dim:
    return _select_extreme("max", a, b)


def indicate_less(a: Dim, b: Dim) -> Dim:
    """Return 1 if `a < b`, and otherwise 0."""
    return min_dim(max_dim(b - a, 0), 1)


def _select_extreme(operation: Operation, a: Dim, b: Dim) -> Dim:
    for dim in (a, b):
        if isinstance(dim, SymbolicDim):
            return _get_scope(dim).select_extreme(operation, a, b)
    return min(a, b) if operation == "min" else max(a, b)


def divide_exactly(dividend: Dim, divisor: Dim) -> Dim | None:
    """Return the polynomial whose product with `divisor` is `dividend`, or None."""
    if isinstance(divisor, SymbolicDim):
        quotient, remainder = divide_polynomials(dividend, divisor)
        return quotient if is_provably_equal(remainder, 0) else None
    coefficients = [dividend.constant, *(c for _, c in dividend.terms)] if type(dividend) is SymbolicDim else [dividend]
    return dividend // divisor if divisor and not any(c % divisor for c in coefficients) else None


def floor_divide_provably(dividend: Dim, divisor: Dim) -> Dim | None:
    """Return `dividend // divisor` without a quotient of two symbolic values, or None. The divisor is positive."""
    if not isinstance(divisor, SymbolicDim):
        return dividend // divisor
    quotient, remainder = divide_polynomials(dividend, divisor)
    carry = estimate_offset(remainder) // estimate_dim(divisor)
    remainder -= carry * divisor
    is_below = is_provably_at_least(divisor - 1, remainder) or get_upper_bound(remainder) < get_min_nonzero(divisor)
    return quotient + carry if is_below and is_provably_at_least(remainder, 0) else None


def find_symbols(structure: object) -> frozenset[Symbol]:
    """Return the symbols of a dimension, or of those in nested tuples and dataclass fields."""
    if isinstance(structure, SymbolicDim):
        return _get_scope(structure).find_symbols(structure)
    if dataclasses.is_dataclass(structure):
        structure = tuple([getattr(structure, name) for name in structure.__dataclass_fields__])
    if isinstance(structure, tuple):
        return frozenset().union(*[find_symbols(item) for item in structure if type(item) is not int])
    return frozenset()
