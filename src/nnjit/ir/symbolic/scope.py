"""The symbols of one compilation, and the guards under which it is valid."""

import functools
import math
import operator
from collections.abc import Callable, Container, Mapping

from nnjit.ir.symbolic.atoms import Atom, DerivedAtom, Operation, Symbol, SymbolKind
from nnjit.ir.symbolic.bounds import Bound, BoundSolver
from nnjit.ir.symbolic.dim import Dim, SymbolicDim, divide_polynomials, make_dim, split_by_atom, split_content

__all__ = ["DataDependentSizeError", "Symbol", "SymbolKind", "SymbolScope"]

_FUNCTIONS: dict[str, Callable[[int, int], int]] = {
    "floordiv": lambda a, b: a // b if b > 0 else 0,
    "min": min,
    "max": max,
}
_MARKER = "\uf8ff"  # a private-use character


class DataDependentSizeError(Exception):
    """The exact value of a size that depends on tensor contents was needed at compile time."""


class SymbolScope:
    def __init__(self, reversed_predictions: Container[int] = ()) -> None:
        """`reversed_predictions` has the indices of those predictions that take the opposite of the hints' outcome."""
        self._reversed_predictions = reversed_predictions
        self.atoms: list[Atom] = []
        self.guards: list[SymbolicDim] = []
        """The compiled code is valid only if each of these is non-negative."""
        self.prediction_count = 0
        """How many decisions have relied on a predicted hint."""
        self.is_tracing = True
        """After tracing, `==` means provable equality and adds no guard, and dimensions print as expressions."""
        self._solver = BoundSolver(self.atoms)
        self._derived_atoms: dict[object, SymbolicDim] = {}
        self._printed_dims: list[Dim] = []
        self._replacements: dict[int, Dim] = {}  # for atoms that an equality guard determines

    def create_symbol(
        self, kind: SymbolKind, estimate: int, hint: int = 0, low: int | None = 0, high: Dim | None = None
    ) -> Symbol:
        """`low` and `high` are inclusive bounds that hold by construction, so no guard checks them."""
        symbol = Symbol(self._get_next_atom_dim(), kind, hint, estimate, low, high, kind is SymbolKind.DATA)
        self.atoms.append(symbol)
        return symbol

    # Queries. These add no guard.

    @property
    def has_data_symbols(self) -> bool:
        return any(isinstance(atom, Symbol) and atom.kind is SymbolKind.DATA for atom in self.atoms)

    def evaluate(self, dim: Dim, field: str) -> int:
        """Return the value of `dim` for each atom's `hint` or `estimate`."""
        if not isinstance(dim, SymbolicDim):
            return dim
        get_value, atoms = operator.attrgetter(field), self.atoms
        return dim.constant + sum([c * math.prod([get_value(atoms[n]) for n in monomial]) for monomial, c in dim.terms])

    def substitute(self, dim: Dim, values: Mapping[Symbol, int]) -> int:
        """Return the value of `dim` for these values of its symbols."""

        @functools.cache
        def evaluate_atom(index: int) -> int:
            atom = self.atoms[index]
            return (
                values[atom] if isinstance(atom, Symbol) else _FUNCTIONS[atom.operation](*map(evaluate, atom.operands))
            )

        def evaluate(x: Dim) -> int:
            if not isinstance(x, SymbolicDim):
                return x
            return x.constant + sum([c * math.prod(map(evaluate_atom, monomial)) for monomial, c in x.terms])

        return evaluate(dim)

    def find_symbols(self, dim: Dim) -> frozenset[Symbol]:
        if not isinstance(dim, SymbolicDim):
            return frozenset()
        return frozenset().union(*[self.atoms[index].symbols for monomial, _ in dim.terms for index in monomial])

    def simplify(self, dim: Dim) -> Dim:
        """Apply the equalities that guards have established."""
        for index, replacement in self._replacements.items():
            while isinstance(dim, SymbolicDim) and any(index in monomial for monomial, _ in dim.terms):
                factor, rest = split_by_atom(dim, index)
                dim = factor * replacement + rest
        return dim

    def get_lower_bound(self, dim: Dim) -> Bound:
        bound = self._solver.get_lower_bound(dim)
        return max(bound, self._solver.get_lower_bound(self.simplify(dim))) if self._replacements else bound

    def is_provably_zero(self, dim: Dim) -> bool:
        if not isinstance(simplified := self.simplify(dim), SymbolicDim):
            return simplified == 0
        if self.evaluate(dim, "estimate") and not self.guards:  # the estimates are a counterexample
            return False
        return self.get_lower_bound(dim) >= 0 and self.get_lower_bound(-dim) >= 0

    # Derived atoms.

    def floor_divide(self, dividend: Dim, divisor: Dim) -> Dim:
        if isinstance(divisor, SymbolicDim):
            quotient, remainder = divide_polynomials(dividend, divisor)
            if self.is_provably_zero(remainder):
                return quotient
            if not isinstance(simplified := self.simplify(divisor), SymbolicDim):
                return dividend // simplified
            if divisor >= 1:
                return self.intern_atom("floordiv", dividend, divisor)
            return -dividend // -divisor if divisor else 1 // 0
        assert isinstance(dividend, SymbolicDim)
        if divisor <= 1:
            return -dividend // -divisor if divisor < 0 else dividend * (1 // int(divisor))
        quotient = make_dim(self, {m: c // divisor for m, c in dividend.terms}, dividend.constant // divisor)
        remainder = dividend - quotient * divisor
        if not isinstance(remainder, SymbolicDim):
            return quotient
        if (common := math.gcd(split_content(remainder)[0], divisor)) > 1:
            reduced = make_dim(self, {m: c // common for m, c in remainder.terms}, remainder.constant // common)
            return quotient + reduced // (divisor // common)
        (monomial, coefficient), *others = remainder.terms
        inner = self.atoms[monomial[0]]
        is_one_atom = not others and coefficient == len(monomial) == 1
        if is_one_atom and isinstance(inner, DerivedAtom) and inner.operation == "floordiv":
            numerator, denominator = inner.operands
            if not isinstance(denominator, SymbolicDim):
                return quotient + (numerator + remainder.constant * denominator) // (denominator * divisor)
        low, high = self.get_lower_bound(remainder), -self.get_lower_bound(-remainder)
        if isinstance(low, int) and isinstance(high, int) and low // divisor == high // divisor:
            return quotient + low // divisor
        return quotient + self.intern_atom("floordiv", remainder, divisor)  # type: ignore[no-any-return]

    def select_extreme(self, operation: Operation, a: Dim, b: Dim) -> Dim:
        if self.get_lower_bound(a - b) >= 0:
            return a if operation == "max" else b
        if self.get_lower_bound(b - a) >= 0:
            return b if operation == "max" else a
        return self.intern_atom(operation, *sorted((a, b), key=_get_structure))

    def intern_atom(self, operation: Operation, a: Dim, b: Dim) -> SymbolicDim:
        """Return the atom for `operation`, without any simplification."""
        key = operation, _get_structure(a), _get_structure(b)
        if (dim := self._derived_atoms.get(key)) is None:
            dim = self._derived_atoms[key] = self._get_next_atom_dim()
            hint, estimate = (
                _FUNCTIONS[operation](self.evaluate(a, field), self.evaluate(b, field))
                for field in ("hint", "estimate")
            )
            symbols = self.find_symbols(a) | self.find_symbols(b)
            self.atoms.append(DerivedAtom(dim, operation, (a, b), hint, estimate, symbols))
        return dim

    def _get_next_atom_dim(self) -> SymbolicDim:
        return SymbolicDim(self, (((len(self.atoms),), 1),), 0)

    # Decisions. These add a guard unless the outcome is provable.

    def decide_non_negative(self, dim: Dim) -> bool:
        if self.get_lower_bound(dim) >= 0:
            return True
        if self.get_lower_bound(-dim - 1) >= 0:
            return False
        outcome = self._decide(dim, operator.ge)
        self.add_guard(dim if outcome else -dim - 1)
        return outcome

    def decide_zero(self, dim: Dim) -> bool:
        if self.is_provably_zero(dim):
            return True
        if not self.is_tracing or self.get_lower_bound(dim) > 0 or self.get_lower_bound(-dim) > 0:
            return False
        if not self._decide(dim, operator.eq):
            self.add_guard(self.select_extreme("max", dim, -dim) - 1)
            return False
        self._add_equality_guard(dim)
        return True

    def specialize(self, dim: Dim) -> int:
        dim = self.simplify(dim)
        if not isinstance(dim, SymbolicDim):
            return dim
        if any(symbol.kind is SymbolKind.DATA for symbol in self.find_symbols(dim)):
            raise DataDependentSizeError
        value = self._read_hint(dim)
        self._add_equality_guard(dim - value)
        return value

    def add_guard(self, dim: Dim) -> None:
        """Require `dim >= 0` at run time, whatever the hints are."""
        if isinstance(dim, SymbolicDim) and self._solver.get_lower_bound(dim) < 0:
            self.guards.append(dim)
            self._solver.assume_non_negative(dim)
            # A positive product of non-negative factors has only positive factors.
            (monomial, coefficient), *others = dim.terms
            factors = [self.atoms[index].dim for index in monomial]
            if dim.constant < 0 < coefficient and not others and all(self.get_lower_bound(x) >= 0 for x in factors):
                for factor in factors:
                    self.add_guard(factor - 1)

    def _add_equality_guard(self, dim: Dim) -> None:
        self.add_guard(dim)
        self.add_guard(-dim)
        if not isinstance(dim := self.simplify(dim), SymbolicDim):
            return
        # Only the last symbol to be defined may be replaced: the others also exist where it does not, unless all are
        # sizes of inputs.
        last_symbol = max(self.find_symbols(dim), key=lambda symbol: symbol.index)
        content, terms = split_content(dim)
        indices = [monomial[0] for monomial, _ in reversed(terms)]
        last_indices = [index for index in indices if last_symbol in self.atoms[index].symbols]
        for index in last_indices + indices * (last_symbol.kind is SymbolKind.INPUT):
            factor, rest = split_by_atom(SymbolicDim(self, terms, dim.constant // content), index)
            if type(factor) is int and abs(factor) == 1:
                self._replacements[index] = rest * -factor
                return

    def _decide(self, dim: Dim, compare: Callable[[int, int], bool]) -> bool:
        """Return `compare(dim, 0)` for the hints, unless the prediction is reversed."""
        outcome = compare(self._read_hint(dim), 0)
        if not any(symbol.is_predicted for symbol in self.find_symbols(dim)):
            return outcome
        self.prediction_count += 1
        return outcome != (self.prediction_count - 1 in self._reversed_predictions)

    def _read_hint(self, dim: Dim) -> int:
        if any(symbol.kind is SymbolKind.PLAN for symbol in self.find_symbols(dim)):
            raise AssertionError(f"a compile-time decision depends on the run-time value {self.describe(dim)}")
        return self.evaluate(dim, "hint")

    # Printing.

    def format_dim(self, dim: Dim, format_spec: str) -> str:
        """While tracing, return a marker that `split_message` finds, so that a message can show run-time sizes."""
        if format_spec:
            return format(self.evaluate(dim, "hint"), format_spec)
        if not self.is_tracing:
            return self.describe(dim)
        self._printed_dims.append(dim)
        return f"{_MARKER}{len(self._printed_dims) - 1}{_MARKER}"

    def split_message(self, message: str) -> list[str | Dim]:
        """Return the text of a message that was formatted while tracing, with the dimensions in between."""
        dims = {str(index): dim for index, dim in enumerate(self._printed_dims)}
        return [dims.get(part, part) if index % 2 else part for index, part in enumerate(message.split(_MARKER))]

    def describe(self, dim: Dim) -> str:
        if not isinstance(dim, SymbolicDim):
            return str(dim)
        products = [
            "*".join([*[str(coefficient)] * (coefficient != 1), *map(self._describe_atom, monomial)])
            for monomial, coefficient in dim.terms
        ]
        return "+".join([*products, *[str(dim.constant)] * (dim.constant != 0)]).replace("+-", "-")

    def _describe_atom(self, index: int) -> str:
        atom = self.atoms[index]
        if isinstance(atom, Symbol):
            return f"s{index}"
        return f"{atom.operation}({', '.join(map(self.describe, atom.operands))})"


def _get_structure(dim: Dim) -> tuple[tuple[object, ...], int]:
    return (dim.terms, dim.constant) if isinstance(dim, SymbolicDim) else ((), dim)
