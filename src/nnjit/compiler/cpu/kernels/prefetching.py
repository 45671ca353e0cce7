"""Prefetches the next part of a large input, while the arithmetic on the current part leaves the memory bus idle.

The hardware fetches ahead only while an input is read for the first time, which is a small share of a product's time.
"""

from typing import NamedTuple

from nnjit.compiler.cpu.memref import MemRef
from nnjit.compiler.llvm.builder import FunctionBuilder, Variable
from nnjit.compiler.llvm.isa import Isa
from nnjit.ir import Dim
from nnjit.ir.symbolic import estimate_dim, estimate_offset, max_dim
from nnjit.support.memory import ALIGNMENT

_MIN_UNCACHED_BYTES = 700 << 10
_MAX_FETCH_RATIO = 2  # of the prefetched bytes to the used ones


class PrefetchRange(NamedTuple):
    """The bytes that some calls prefetch. They may lie past the end of the buffer."""

    start: MemRef
    nbytes: Dim

    def list_arguments(self, first_part: Dim, part_count: int, step_count: Dim) -> list[MemRef | Dim]:
        """Return the arguments of a `RangePrefetcher` that takes `step_count` steps for each of `part_count` parts."""
        part_bytes = self.nbytes // part_count
        start = self.start._replace(offset=self.start.offset + first_part * part_bytes)
        return [start, part_bytes // max_dim(step_count, 1)]


def needs_prefetching(tensor: MemRef, isa: Isa) -> bool:
    """Return whether a kernel would wait for memory to access `tensor`. That is measured only on x86-64."""
    return estimate_dim(tensor.buffer.nbytes) >= _MIN_UNCACHED_BYTES and isa.has_pair_products


def prefers_range_prefetch(image: MemRef, isa: Isa) -> bool:
    """A range includes the gaps between the pixels and the rows of an NHWC `image`, so those must be small."""
    pixel_bytes = estimate_dim(image.shape[3]) * image.dtype.itemsize
    sizes = zip(image.strides[1:3], (estimate_dim(image.shape[2]) * pixel_bytes, pixel_bytes), strict=True)
    is_dense = all(0 < estimate_offset(stride) <= _MAX_FETCH_RATIO * nbytes for stride, nbytes in sizes)
    return is_dense and needs_prefetching(image, isa)


class RangePrefetcher:
    """Reads the next arguments of a kernel: an address, and the byte count of each `emit_next`."""

    def __init__(self, f: FunctionBuilder) -> None:
        self._f, self._cursor, self._step_bytes = f, Variable(f.read_pointer()), f.read_integer()

    def emit_next(self) -> None:
        with self._f.loop(self._step_bytes, step=ALIGNMENT, nonempty=True) as offset:
            (self._cursor.value + offset).prefetch(cache_level=2)
        self._cursor.value += self._step_bytes
