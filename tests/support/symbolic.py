"""An evaluator of symbolic dimensions that is independent of the compiler's."""

import math

from nnjit.ir.symbolic import Symbol, SymbolicDim

_OPERATIONS = {"floordiv": lambda a, b: a // b if b > 0 else 0, "min": min, "max": max}


def evaluate_dim(dim, values):
    """`values` maps each Symbol to an int."""
    atom_values = {}

    def evaluate_atom(atom):
        if isinstance(atom, Symbol):
            return values[atom]
        if atom not in atom_values:
            atom_values[atom] = _OPERATIONS[atom.operation](*map(evaluate, atom.operands))
        return atom_values[atom]

    def evaluate(dim):
        if not isinstance(dim, SymbolicDim):
            return dim
        atoms = dim.scope.atoms
        return dim.constant + sum(c * math.prod(evaluate_atom(atoms[n]) for n in term) for term, c in dim.terms)

    return evaluate(dim)
