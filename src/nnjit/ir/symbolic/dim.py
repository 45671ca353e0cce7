"""Polynomial arithmetic on symbolic dimensions."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

type Dim = int
"""An int or a SymbolicDim. Type checkers treat both as int, since they support the same operations."""

type Monomial = tuple[int, ...]
"""Indices of atoms in their scope, in descending order."""

type Terms = tuple[tuple[Monomial, int], ...]
"""Monomials with their non-zero coefficients, in descending order."""

_INTEGER_TYPES = (int, np.integer)
_MAX_PRODUCT_TERMS = 256


class ExpressionTooLargeError(Exception):
    """A product of sums has too many terms. They grow exponentially with the number of symbolic axes."""


class Scope(Protocol):
    """The part of `SymbolScope` that a dimension needs."""

    def floor_divide(self, dividend: Dim, divisor: Dim) -> Dim: ...
    def decide_non_negative(self, dim: Dim) -> bool: ...
    def decide_zero(self, dim: Dim) -> bool: ...
    def specialize(self, dim: Dim) -> int: ...
    def format_dim(self, dim: Dim, format_spec: str) -> str: ...
    def describe(self, dim: Dim) -> str: ...


def _make_specializing_method(function: Callable[..., Any], is_reflected: bool = False) -> Any:
    """Return a method that applies `function` to the exact value, for operations that have no symbolic form."""

    def method(self: SymbolicDim, other: Any) -> Any:
        if not isinstance(other, int | float | np.generic | np.ndarray | SymbolicDim):
            return NotImplemented
        other = int(other) if isinstance(other, SymbolicDim) else other
        return function(other, int(self)) if is_reflected else function(int(self), other)

    return method


def _make_symbolic_method(
    compute: Callable[[Any, Any], Any], function: Callable[..., Any], is_reflected: bool = False
) -> Any:
    """Return a method that calls `compute` on integer operands, and specialises for any others."""
    fallback = _make_specializing_method(function, is_reflected)

    def method(self: SymbolicDim, other: Any) -> Any:
        if type(other) is not int and type(other) is not SymbolicDim:
            if not isinstance(other, _INTEGER_TYPES):
                return fallback(self, other)
            other = int(other)
        return compute(other, self) if is_reflected else compute(self, other)

    return method


def _add(a: SymbolicDim, b: Dim) -> Dim:
    if not isinstance(b, SymbolicDim):
        return SymbolicDim(a.scope, a.terms, a.constant + b) if b else a
    coefficients = dict(a.terms)
    for monomial, coefficient in b.terms:
        coefficients[monomial] = coefficients.get(monomial, 0) + coefficient
    return make_dim(a.scope, coefficients, a.constant + b.constant)


def _multiply(a: SymbolicDim, b: Dim) -> Dim:
    if not isinstance(b, SymbolicDim):
        if b in (0, 1):
            return a if b else 0
        return SymbolicDim(a.scope, tuple([(monomial, factor * b) for monomial, factor in a.terms]), a.constant * b)
    coefficients: dict[Monomial, int] = {}
    for left, left_factor in (*a.terms, ((), a.constant)):
        for right, right_factor in (*b.terms, ((), b.constant)):
            monomial = tuple(sorted(left + right, reverse=True))
            coefficients[monomial] = coefficients.get(monomial, 0) + left_factor * right_factor
    constant = coefficients.pop(())
    if len(coefficients) > _MAX_PRODUCT_TERMS and sum(map(bool, coefficients.values())) > _MAX_PRODUCT_TERMS:
        raise ExpressionTooLargeError
    return make_dim(a.scope, coefficients, constant)


def _floor_divide(a: Any, b: Any) -> Dim:
    return (a if isinstance(a, SymbolicDim) else b).scope.floor_divide(a, b)


def _is_non_negative(difference: Dim) -> bool:
    return difference.scope.decide_non_negative(difference) if isinstance(difference, SymbolicDim) else difference >= 0


def _is_zero(difference: Dim) -> bool:
    return difference.scope.decide_zero(difference) if isinstance(difference, SymbolicDim) else difference == 0


if TYPE_CHECKING:
    _Base = int
else:
    _Base = object


class SymbolicDim(_Base):
    """An immutable polynomial with at least one non-constant term. The hash is structural."""

    if not TYPE_CHECKING:
        __slots__ = ("constant", "scope", "terms")
    __array_ufunc__ = None  # makes NumPy scalars defer to the reflected methods

    if TYPE_CHECKING:

        def __new__(cls, scope: Any, terms: Terms, constant: int) -> SymbolicDim: ...

    def __init__(self, scope: Any, terms: Terms, constant: int) -> None:
        self.scope: Scope = scope
        self.terms, self.constant = terms, constant

    __add__ = __radd__ = _make_symbolic_method(_add, operator.add)
    __mul__ = __rmul__ = _make_symbolic_method(_multiply, operator.mul)
    __sub__ = _make_symbolic_method(lambda a, b: a + b * -1, operator.sub)
    __rsub__ = _make_symbolic_method(lambda a, b: a + b * -1, operator.sub, is_reflected=True)
    __floordiv__ = _make_symbolic_method(_floor_divide, operator.floordiv)
    __rfloordiv__ = _make_symbolic_method(_floor_divide, operator.floordiv, is_reflected=True)
    __mod__ = _make_symbolic_method(lambda a, b: a - a // b * b, operator.mod)
    __rmod__ = _make_symbolic_method(lambda a, b: a - a // b * b, operator.mod, is_reflected=True)
    __divmod__ = _make_symbolic_method(lambda a, b: (a // b, a % b), divmod)
    __rdivmod__ = _make_symbolic_method(lambda a, b: (a // b, a % b), divmod, is_reflected=True)
    __lshift__ = _make_symbolic_method(lambda a, b: a * 2 ** int(b), operator.lshift)
    __rshift__ = _make_symbolic_method(lambda a, b: a // 2 ** int(b), operator.rshift)
    __ge__ = _make_symbolic_method(lambda a, b: _is_non_negative(a - b), operator.ge)
    __gt__ = _make_symbolic_method(lambda a, b: _is_non_negative(a - b - 1), operator.gt)
    __le__ = _make_symbolic_method(lambda a, b: _is_non_negative(b - a), operator.le)
    __lt__ = _make_symbolic_method(lambda a, b: _is_non_negative(b - a - 1), operator.lt)
    __eq__ = _make_symbolic_method(lambda a, b: _is_zero(a - b), operator.eq)
    __truediv__, __rtruediv__ = (
        _make_specializing_method(operator.truediv),
        _make_specializing_method(operator.truediv, is_reflected=True),
    )
    __pow__, __rpow__ = (
        _make_specializing_method(operator.pow),
        _make_specializing_method(operator.pow, is_reflected=True),
    )
    __and__ = __rand__ = _make_specializing_method(operator.and_)
    __rlshift__ = _make_specializing_method(operator.lshift, is_reflected=True)

    def __neg__(self) -> Dim:
        return _multiply(self, -1)

    def __abs__(self) -> Dim:
        return self if self >= 0 else -self

    def __bool__(self) -> bool:
        return not _is_zero(self)

    def __index__(self) -> int:
        return self.scope.specialize(self)

    def bit_length(self) -> int:
        return int(self).bit_length()

    def bit_count(self) -> int:
        return int(self).bit_count()

    def __hash__(self) -> int:
        return hash((self.terms, self.constant, id(self.scope)))

    def __format__(self, format_spec: str) -> str:
        return self.scope.format_dim(self, format_spec)

    def __repr__(self) -> str:
        return self.scope.format_dim(self, "")


def make_dim(scope: Scope, coefficients: Mapping[Monomial, int], constant: int) -> Dim:
    terms = tuple(sorted([term for term in coefficients.items() if term[1]], reverse=True))
    return SymbolicDim(scope, terms, constant) if terms else constant


def split_content(dim: SymbolicDim) -> tuple[int, Terms]:
    """Return the positive gcd of the non-constant coefficients, and the terms divided by it."""
    content = math.gcd(*[coefficient for _, coefficient in dim.terms])
    return content, dim.terms if content == 1 else tuple([(monomial, c // content) for monomial, c in dim.terms])


def split_by_atom(dim: SymbolicDim, atom_index: int) -> tuple[Dim, Dim]:
    """Return `(factor, rest)` such that `dim == factor * atom + rest`, where `rest` is free of the atom."""
    factor: dict[Monomial, int] = {}
    rest: dict[Monomial, int] = {}
    for monomial, coefficient in dim.terms:
        if atom_index in monomial:
            position = monomial.index(atom_index)
            factor[monomial[:position] + monomial[position + 1 :]] = coefficient
        else:
            rest[monomial] = coefficient
    factor_constant = factor.pop((), 0)
    return make_dim(dim.scope, factor, factor_constant), make_dim(dim.scope, rest, dim.constant)


def divide_polynomials(dividend: Dim, divisor: SymbolicDim) -> tuple[Dim, Dim]:
    """Return `(quotient, remainder)` of multivariate long division by the leading term of `divisor`."""
    leading_monomial, leading_coefficient = divisor.terms[0]
    quotient: Dim = 0
    while isinstance(dividend, SymbolicDim):
        for monomial, coefficient in dividend.terms:
            cofactor = list(monomial)
            for atom_index in leading_monomial:
                if atom_index in cofactor:
                    cofactor.remove(atom_index)
            if len(cofactor) + len(leading_monomial) == len(monomial) and not coefficient % leading_coefficient:
                break
        else:
            break
        term = coefficient // leading_coefficient
        term = SymbolicDim(divisor.scope, ((tuple(cofactor), term),), 0) if cofactor else term
        quotient, dividend = quotient + term, dividend - term * divisor
    return quotient, dividend
