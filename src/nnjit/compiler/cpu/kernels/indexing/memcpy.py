"""Copies of a number of bytes that is known only at run time."""

from dataclasses import dataclass
from typing import NamedTuple

from nnjit.compiler.cpu.kernels.widths import round_down_to_power_of_two
from nnjit.compiler.cpu.plan_ir import Kernel
from nnjit.compiler.llvm.builder import FunctionBuilder, Pointer, Vector
from nnjit.compiler.llvm.isa import Isa
from nnjit.ir import UINT8, Dim
from nnjit.ir.symbolic import get_min_nonzero


class InlineMemcpy(NamedTuple):
    """Copies in moves of one width, the last of which overlaps the one before. So it needs no masks and no tail."""

    width: int
    is_one_move: bool

    @classmethod
    def select(cls, nbytes: Dim, isa: Isa) -> InlineMemcpy:
        width = round_down_to_power_of_two(get_min_nonzero(nbytes), isa.vector_bytes)
        return cls(width, width == nbytes)

    def get_length(self, nbytes: Vector) -> Vector | int:
        """Return `nbytes`, as a constant if it is one."""
        return self.width if self.is_one_move else nbytes

    def emit(self, destination: Pointer, source: Pointer, nbytes: Vector) -> None:
        def move(offset: Vector | int) -> None:
            (destination + offset).store((source + offset).load(UINT8, self.width))

        last = self.get_length(nbytes) - self.width
        if not self.is_one_move:
            with destination.f.loop(last, step=self.width, nonempty=True) as offset:
                move(offset)
        move(last)


@dataclass(frozen=True)
class MoveUpKernel(Kernel):
    """Takes an address, a positive distance and a byte count. Moves the bytes at that distance to the address."""

    def emit(self, f: FunctionBuilder) -> None:
        destination, distance, nbytes = f.read_pointer(), f.read_integer(), f.read_integer()
        position: Vector | int = 0
        for width in (4 * f.isa.vector_bytes, 16, 1):
            stop = nbytes & -width
            with f.loop(stop, position, width) as offset:
                (destination + offset).store((destination + (offset + distance)).load(UINT8, width))
            position = stop
