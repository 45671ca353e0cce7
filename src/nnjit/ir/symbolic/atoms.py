"""The variables of a polynomial: symbols, and the operations that polynomials cannot express."""

import enum
from dataclasses import dataclass
from typing import Literal

from nnjit.ir.symbolic.dim import Dim, SymbolicDim


class SymbolKind(enum.Enum):
    INPUT = enum.auto()  # a size of an input. Its hint is the size that is being compiled for.
    DATA = enum.auto()  # computed during the run
    PLAN = enum.auto()  # a loop variable or an address in a plan. It has no hint, so nothing can guard on it.


@dataclass(eq=False, slots=True)
class Symbol:
    dim: SymbolicDim
    kind: SymbolKind
    hint: int
    estimate: int
    """A typical value for cost models. It is independent of the hint, so results do not depend on the first run."""
    low: int | None
    high: Dim | None
    is_predicted: bool = False
    """Whether the hint may differ from the value in the run that is being compiled for."""

    @property
    def index(self) -> int:
        return self.dim.terms[0][0][0]

    @property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset([self])


type Operation = Literal["floordiv", "min", "max"]


@dataclass(eq=False, slots=True)
class DerivedAtom:
    dim: SymbolicDim
    operation: Operation
    operands: tuple[Dim, Dim]
    hint: int
    estimate: int
    symbols: frozenset[Symbol]


type Atom = Symbol | DerivedAtom
