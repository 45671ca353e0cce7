"""Polynomials and constants for the transcendental functions, derived from their series."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from nnjit.ir import Expr, Number, literal

FRACTION_BITS = 1280
"""The long constants are integers with this many bits after the binary point."""

_TERMS = 40


def _compute_arctangent_of_inverse(n: int, hyperbolic: bool = False) -> int:
    total, power, odd = 0, (1 << FRACTION_BITS) // n, 1
    while power:
        total += power // odd if hyperbolic or odd % 4 == 1 else -(power // odd)
        power, odd = power // (n * n), odd + 2
    return total


def compute_fixed_point_pi() -> int:
    """Machin's formula."""
    return 16 * _compute_arctangent_of_inverse(5) - 4 * _compute_arctangent_of_inverse(239)


def compute_fixed_point_log2() -> int:
    return 2 * _compute_arctangent_of_inverse(3, hyperbolic=True)


def economize(term: Callable[[int], float], low: float, high: float, tolerance: float) -> list[float]:
    """Chebyshev economization: return few coefficients within `tolerance` of a power series on [low, high].

    Subtracting a multiple of a Chebyshev polynomial removes the highest term with the least possible error.
    """
    max_magnitude = max(-low, high)
    count = max(n + 1 for n in range(_TERMS) if abs(term(n)) * max_magnitude**n > tolerance / 64)
    coefficients = np.array([term(n) for n in range(count)])
    unit = np.array([-(high + low), 2]) / (high - low)  # maps the interval to [-1, 1]
    chebyshev = [np.ones(1), unit]
    while len(chebyshev) < count:
        chebyshev.append(2 * np.convolve(unit, chebyshev[-1]) - np.append(chebyshev[-2], [0, 0]))
    for polynomial in chebyshev[count - 1 : 0 : -1]:
        error = coefficients[-1] / polynomial[-1]
        tolerance -= math.fabs(error)
        if tolerance < 0:
            break
        coefficients = (coefficients - error * polynomial)[:-1]
    return list(coefficients.tolist())


def fma(a: Expr, b: Expr | Number, c: Expr | Number) -> Expr:
    return a.operate("fma", a, b, c)


def horner(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The constant term comes first."""
    result = literal(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result
