"""Symbolic dimensions: sizes that are known only at run time.

A `Dim` is an `int` or a `SymbolicDim`, a polynomial over symbols and their quotients, minima and maxima. Code written
for integers is correct on both: a comparison that cannot be proved takes the outcome that it has for the symbols'
*hints*, and records a *guard*, which the compiled code checks. `int(dim)` guards on the exact value. A failed guard
costs another compilation, so code that should support every size uses the functions here, which add no guard.
"""

from nnjit.ir.symbolic.dim import Dim, ExpressionTooLargeError, SymbolicDim
from nnjit.ir.symbolic.queries import (
    are_static,
    divide_exactly,
    estimate_dim,
    estimate_offset,
    find_symbols,
    floor_divide_provably,
    get_hint,
    get_lower_bound,
    get_min_nonzero,
    get_upper_bound,
    indicate_less,
    is_expected_at_least,
    is_provably_at_least,
    is_provably_equal,
    is_static,
    max_dim,
    min_dim,
)
from nnjit.ir.symbolic.scope import DataDependentSizeError, Symbol, SymbolKind, SymbolScope

__all__ = [
    "DataDependentSizeError",
    "Dim",
    "ExpressionTooLargeError",
    "Symbol",
    "SymbolKind",
    "SymbolScope",
    "SymbolicDim",
    "are_static",
    "divide_exactly",
    "estimate_dim",
    "estimate_offset",
    "find_symbols",
    "floor_divide_provably",
    "get_hint",
    "get_lower_bound",
    "get_min_nonzero",
    "get_upper_bound",
    "indicate_less",
    "is_expected_at_least",
    "is_provably_at_least",
    "is_provably_equal",
    "is_static",
    "max_dim",
    "min_dim",
]
