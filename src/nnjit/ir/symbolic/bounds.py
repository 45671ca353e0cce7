"""Lower bounds of polynomials, by eliminating one atom at a time."""

import math
from collections.abc import Iterator, Sequence

from nnjit.ir.symbolic.atoms import Atom, Symbol
from nnjit.ir.symbolic.dim import Dim, SymbolicDim, Terms, split_by_atom, split_content

_MAX_DEPTH = 12

type Bound = int | float
"""An int, or an infinity where no bound is known."""


class BoundSolver:
    """Sound but incomplete: a bound always holds, and may not be tight."""

    def __init__(self, atoms: Sequence[Atom]) -> None:
        self._atoms = atoms
        self._facts: dict[Terms, int] = {}
        self._bounds: dict[Terms, Bound] = {}

    def assume_non_negative(self, dim: SymbolicDim) -> None:
        content, terms = split_content(dim)
        low = -(dim.constant // content)
        self._facts[terms] = max(low, self._facts.get(terms, low))
        self._bounds.clear()

    def get_lower_bound(self, dim: Dim, depth: int = _MAX_DEPTH) -> Bound:
        if not isinstance(dim, SymbolicDim):
            return dim
        content, terms = split_content(dim)
        bound = self._bounds.get(terms)
        if bound is None:
            if not depth:
                return -math.inf
            candidates = self._eliminate_leading_atom(SymbolicDim(dim.scope, terms, 0), depth - 1)
            bound = self._bounds[terms] = max([self._facts.get(terms, -math.inf), *candidates])
        return bound * content + dim.constant

    def _eliminate_leading_atom(self, dim: SymbolicDim, depth: int) -> Iterator[Bound]:
        """Yield lower bounds of `dim = factor * atom + rest`, which is monotonic where `factor` has a known sign."""
        index = dim.terms[0][0][0]
        atom, (factor, rest) = self._atoms[index], split_by_atom(dim, index)
        if self.get_lower_bound(factor, depth) >= 0:
            sign = 1
        elif self.get_lower_bound(-factor, depth) >= 0:
            sign = -1
        else:
            return

        def substitute(replacement: Dim) -> Bound:
            return self.get_lower_bound(factor * replacement + rest, depth)

        if len(dim.terms) > 1 or len(dim.terms[0][0]) > 1:
            extreme = sign * self.get_lower_bound(atom.dim * sign, depth)
            if isinstance(extreme, int):
                yield substitute(extreme)
        if isinstance(atom, Symbol):
            if (limit := atom.low if sign > 0 else atom.high) is not None:
                yield substitute(limit)
            return
        left, right = atom.operands
        if atom.operation != "floordiv":
            holds_for_either = (atom.operation == "max") == (sign > 0)
            yield (max if holds_for_either else min)(substitute(left), substitute(right))
        elif not isinstance(right, SymbolicDim):
            scaled = self.get_lower_bound(factor * (left - (right - 1) * (sign > 0)) + rest * right, depth)
            yield -(-scaled // right) if isinstance(scaled, int) else scaled
        elif self.get_lower_bound(left, depth) >= 0:
            yield substitute(0 if sign > 0 else left)
