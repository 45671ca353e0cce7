"""The products of attention on AArch64, where one load of keys or values serves four multiplications by lane."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from nnjit.compiler.cpu.kernels.gemm.microkernel import Accumulators, modify_accumulators, multiply_add
from nnjit.compiler.cpu.kernels.gemm.neon import LaneMicrokernel
from nnjit.compiler.llvm.builder import Pointer, Variable, Vector
from nnjit.compiler.llvm.isa.arm import pin_address
from nnjit.ir import FLOAT32

LANES = 4
_VECTOR_BYTES = 16

type Totals = Sequence[Sequence[Variable]]


def multiply_contiguous_steps(
    totals: Totals, rows: Sequence[Pointer], panel: Pointer, step_count: Vector | int
) -> None:
    """Add the product of rows whose elements are contiguous, and `step_count` rows of a panel."""
    microkernel, cursors = LaneMicrokernel(panel.f.isa, FLOAT32), list(map(Variable, rows))
    for count, accumulators, panel_rows in _iterate_steps(totals, panel, step_count):
        addresses = [cursor.value for cursor in cursors]
        load_weights = functools.partial(_load_vectors, panel_rows, len(totals[0]))
        microkernel.emit_steps(accumulators, functools.partial(_displace, addresses), load_weights, count)
        for cursor, address in zip(cursors, _displace(addresses, count * FLOAT32.itemsize), strict=True):
            cursor.value = pin_address(address)


def multiply_adjacent_rows(
    totals: Totals, corner: Pointer, stride: Vector | int, panel: Pointer, step_count: Vector | int
) -> None:
    """Add the product of a panel and a multiple of four adjacent rows, whose elements are `stride` bytes apart."""
    cursor = Variable(corner)
    for count, accumulators, panel_rows in _iterate_steps(totals, panel, step_count):
        for step in range(count):
            factors, address = list(_load_vectors(panel_rows, len(totals[0]), step)), cursor.value
            words = list(_load_vectors(address, len(totals) // LANES))
            cursor.value = pin_address(address + stride)
            for row, row_accumulators in enumerate(accumulators):
                x = words[row // LANES].shuffle([row % LANES] * LANES)
                row_accumulators[:] = [
                    multiply_add(total, factor, x) for total, factor in zip(row_accumulators, factors, strict=True)
                ]


def _displace(addresses: Sequence[Pointer], offset: int) -> list[Pointer]:
    return [address + offset for address in addresses]


def _load_vectors(panel: Pointer, vector_count: int, row: int = 0) -> Iterator[Vector]:
    return ((panel + (row * vector_count + n) * _VECTOR_BYTES).load(FLOAT32, LANES) for n in range(vector_count))


def _iterate_steps(
    totals: Totals, panel: Pointer, step_count: Vector | int
) -> Iterator[tuple[int, Accumulators, Pointer]]:
    """Yield inside a loop over four steps at a time, and then inside one over the remaining single steps."""
    row_bytes, aligned_count = len(totals[0]) * _VECTOR_BYTES, step_count & -LANES
    for count, start, stop in ((LANES, 0, aligned_count), (1, aligned_count, step_count)):
        if isinstance(start, Vector) or isinstance(stop, Vector) or start < stop:
            with (
                _iterate_addresses(panel + start * row_bytes, panel + stop * row_bytes, count * row_bytes) as address,
                modify_accumulators(totals) as accumulators,
            ):
                yield count, accumulators, address


@contextmanager
def _iterate_addresses(start: Pointer, stop: Pointer, step: int) -> Iterator[Pointer]:
    with start.f.loop(stop.address(), start.address(), step) as address:
        yield address.to_pointer()
