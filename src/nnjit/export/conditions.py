"""Describes the guards of a compiled graph to the user, since an exported library cannot compile another variant."""

import re
from collections.abc import Mapping

from nnjit.ir.symbolic import Dim, Symbol, SymbolicDim, SymbolScope, is_static
from nnjit.ir.symbolic.atoms import DerivedAtom
from nnjit.ir.symbolic.bounds import BoundSolver

_MIN_LIMIT = 2**24  # a guard with a constant this large is one of the limits on memory and work
_MAX_SEARCHED_SIZE = 2048


def describe_guards(scope: SymbolScope, names: Mapping[Symbol, str]) -> list[tuple[str, frozenset[Symbol]]]:
    """Return conditions on the symbols in `names`, each with its symbols. None is implied by the earlier ones."""
    guards = [x for x in dict.fromkeys(scope.guards) if x.constant < _MIN_LIMIT and scope.find_symbols(x) <= set(names)]
    retained_guards = _remove_implied(scope, [*_find_ranges(scope, guards), *sorted(guards, key=_get_complexity)])
    names_by_index = {str(symbol.index): name for symbol, name in names.items()}
    conditions = {}
    for guard in retained_guards:
        text = re.sub(r"(?<!\d)1\*", "", _format_guard(scope, guard, retained_guards))
        conditions[re.sub(r"\bs(\d+)", lambda match: names_by_index[match[1]], text)] = scope.find_symbols(guard)
    return list(conditions.items())


def _format_guard(scope: SymbolScope, guard: SymbolicDim, guards: list[SymbolicDim]) -> str:
    """A scope holds `x == 0` as `x >= 0` and `-x >= 0`, and `x != 0` as `max(x, -x) >= 1`."""
    side: Dim = guard
    operator, atom = ">=", scope.atoms[guard.terms[0][0][0]]
    if any(_is_zero(guard + other) for other in guards):
        operator = "=="
    elif (
        isinstance(atom, DerivedAtom)
        and atom.operation == "max"
        and _is_zero(guard - atom.dim + 1)
        and _is_zero(sum(atom.operands))
    ):
        side, operator = atom.operands[0], "!="
    assert isinstance(side, SymbolicDim)
    sign = 1 if side.terms[0][1] > 0 else -1
    operator = "<=" if (operator, sign) == (">=", -1) else operator
    return f"{scope.describe((side - side.constant) * sign)} {operator} {-side.constant * sign}"


def _is_zero(dim: Dim) -> bool:
    """Unlike `==`, this does not assume the guards."""
    return is_static(dim) and dim == 0


def _get_complexity(guard: SymbolicDim) -> tuple[int, int]:
    """Of two guards with the same terms, the stricter one comes first."""
    return len(repr(guard - guard.constant)), guard.constant


def _remove_implied(scope: SymbolScope, guards: list[SymbolicDim]) -> list[SymbolicDim]:
    solver, retained_guards = BoundSolver(scope.atoms), []
    for guard in guards:
        if solver.get_lower_bound(guard) < 0:
            solver.assume_non_negative(guard)
            retained_guards.append(guard)
    return retained_guards


def _find_ranges(scope: SymbolScope, guards: list[SymbolicDim]) -> list[SymbolicDim]:
    """Return bounds on each symbol, found by trying small sizes. They imply most guards on that symbol alone."""
    guards_by_symbol: dict[Symbol, list[SymbolicDim]] = {}
    for guard in _remove_implied(scope, sorted(guards, key=_get_complexity)):
        if len(symbols := scope.find_symbols(guard)) == 1:
            guards_by_symbol.setdefault(next(iter(symbols)), []).append(guard)
    bounds: list[Dim] = []
    for symbol, symbol_guards in guards_by_symbol.items():
        sizes = range(_MAX_SEARCHED_SIZE + 1) if symbol.low == 0 else ()
        accepted = [n for n in sizes if all(scope.substitute(guard, {symbol: n}) >= 0 for guard in symbol_guards)]
        if accepted:
            bounds.append(symbol.dim - accepted[0])
        if accepted and accepted[-1] <= _MAX_SEARCHED_SIZE // 2:
            bounds.append(accepted[-1] - symbol.dim)
    return [bound for bound in bounds if isinstance(bound, SymbolicDim)]
