"""The values of one expression node for several sets of arguments."""

from collections.abc import Sequence
from typing import NamedTuple

from nnjit.compiler.llvm.builder import Vector, concatenate_vectors
from nnjit.ir import DType


class TableParameter(NamedTuple):
    """Stands for the 256-byte table of a `lookup`, so that layers with different tables share a kernel."""

    dtype: DType
    index: int  # type: ignore[assignment]


class VectorGroup:
    """`count` vectors of `lanes` lanes. Narrow integers may be *packed*, two or four vectors to a register."""

    def __init__(self, vectors: Sequence[Vector], count: int, lanes: int) -> None:
        self.vectors, self.count, self.lanes = vectors, count, lanes
        self.packing = vectors[0].lanes // lanes
        self._by_packing = {self.packing: vectors}

    def split(self) -> Sequence[Vector]:
        return self.repack(1)

    def repack(self, packing: int) -> Sequence[Vector]:
        """Return registers that hold `packing` vectors each."""
        if packing not in self._by_packing:
            if packing < self.packing:
                positions = (divmod(start, self.packing) for start in range(0, self.count, packing))
                registers = [self.vectors[n].part(slot * self.lanes, packing * self.lanes) for n, slot in positions]
            else:
                registers = list(map(_concatenate, self.list_batches(packing // self.packing, self.packing)))
            self._by_packing[packing] = registers
        return self._by_packing[packing]

    def list_batches(self, size: int, packing: int = 1) -> list[Sequence[Vector]]:
        """Return the registers of `repack(packing)` in batches of 2 or 4. Repeats pad the last, and cost nothing."""
        registers = self.repack(packing)
        batches = [registers[start : start + size] for start in range(0, len(registers), size)]
        return [*batches[:-1], ([*batches[-1]] * size)[:size]]


def _concatenate(vectors: Sequence[Vector]) -> Vector:
    first = vectors[0]
    if first.number is None:
        return concatenate_vectors(vectors)
    return first.f.constant(first.number, first.dtype, len(vectors) * first.lanes)
