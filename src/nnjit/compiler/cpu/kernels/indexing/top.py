"""TopIndices: insertion into a short list where few elements are needed, and otherwise a radix sort.

Both are stable, and both work on *keys*: unsigned integers that increase as the elements decrease.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nnjit.compiler.cpu.kernels.indexing.memcpy import InlineMemcpy
from nnjit.compiler.cpu.lowering import LoweringContext, OpLowering, register_lowering
from nnjit.compiler.cpu.memref import MemRef, allocate_temporary
from nnjit.compiler.cpu.plan_ir import Kernel, PlanBuilder
from nnjit.compiler.llvm.builder import FunctionBuilder, Pointer, Variable, Vector, get_unsigned_type
from nnjit.ir import BOOL, INT32, INT64, UINT8, DType, TensorType, Value, get_value_range
from nnjit.ir.symbolic import estimate_dim, get_upper_bound
from nnjit.prims import minimum, select
from nnjit.prims.reductions import TopIndices

_MAX_LIST_LENGTH = 128
_DIGITS = 256  # the radix: a key is sorted byte by byte


@dataclass(frozen=True)
class Elements:
    """An array of one type, indexed by element."""

    start: Pointer
    dtype: DType

    def get_address(self, index: Vector | int) -> Pointer:
        return self.start + self.start.f.to_index(index) * self.dtype.itemsize

    def skip(self, count: Vector | int) -> Elements:
        return Elements(self.get_address(count), self.dtype)

    def __getitem__(self, index: Vector) -> Vector:
        return self.get_address(index).load(self.dtype)

    def __setitem__(self, index: Vector, value: Vector) -> None:
        self.get_address(index).store(value.cast(self.dtype))


def _compute_key(x: Vector) -> Vector:
    if x.dtype.kind == "f":
        bits = x.view(np.dtype(f"i{x.dtype.itemsize}"))
        greatest = get_value_range(bits.dtype)[1]
        magnitude = bits & greatest
        x = select(x.equal(x), select(bits < 0, -magnitude, magnitude), greatest)
    return x.view(get_unsigned_type(x.dtype)) ^ int(get_value_range(x.dtype)[1])


@dataclass(frozen=True)
class TopByInsertion(Kernel):
    """Most vectors of a long row have no element that enters the list, and are skipped."""

    dtype: DType

    def emit(self, f: FunctionBuilder) -> None:
        result, x = Elements(f.read_pointer(), INT32), Elements(f.read_pointer(), self.dtype)
        rows, length, count = f.read_integer(), f.read_integer(), f.read_integer()
        best = Elements(f.allocate_stack(_MAX_LIST_LENGTH * self.dtype.itemsize), get_unsigned_type(self.dtype))
        lanes, last = f.isa.lanes(self.dtype), count - 1
        with f.loop(rows, nonempty=True) as row:
            elements, indices = x.skip(row * length), result.skip(row * count)
            with f.loop(count, nonempty=True) as n:
                _insert(best, indices, _compute_key(elements[n]), n, n)
            with f.loop(length, count, lanes) as start:
                passed = f.create_label()
                with f.if_then(start + lanes <= length):
                    enters = _compute_key(elements.get_address(start).load(self.dtype, lanes)) < best[last]
                    f.branch(~f.call(f"llvm.vector.reduce.or.v{lanes}i1", BOOL, 1, enters), passed)
                with f.loop(minimum(start + lanes, length), start, nonempty=True) as n:
                    key = _compute_key(elements[n])
                    with f.if_then(key < best[last]):
                        _insert(best, indices, key, n, last)
                f.begin_block(passed)


def _insert(keys: Elements, indices: Elements, key: Vector, index: Vector, free_slot: Vector) -> None:
    f, slot = key.f, Variable(free_slot)
    with f.infinite_loop() as exit_label:
        current = slot.value
        f.branch(current.equal(0), exit_label)
        previous = current - 1
        f.branch(keys[previous] <= key, exit_label)
        keys[current], indices[current] = keys[previous], indices[previous]
        slot.value = previous
    keys[slot.value], indices[slot.value] = key, index


@dataclass(frozen=True)
class TopByRadixSort(Kernel):
    """The scratch memory holds a histogram for each byte of a key, two rows of indices and two rows of keys."""

    dtype: DType
    copy: InlineMemcpy

    def emit(self, f: FunctionBuilder) -> None:
        result, x = Elements(f.read_pointer(), INT32), Elements(f.read_pointer(), self.dtype)
        scratch = Elements(f.read_pointer(), INT32)
        rows, length, count = f.read_integer(), f.read_integer(), f.read_integer()
        passes = self.dtype.itemsize
        histograms = [scratch.skip(byte * _DIGITS) for byte in range(passes)]
        orders = [scratch.skip(length * half + passes * _DIGITS) for half in (0, 1)]
        first_keys = Elements(orders[1].get_address(length), get_unsigned_type(self.dtype))
        keys = [first_keys, first_keys.skip(length)]
        with f.loop(rows, nonempty=True) as row:
            self._count_digits(x.skip(row * length), length, keys[0], histograms)
            for byte, offsets in enumerate(histograms):
                source, target = byte % 2, 1 - byte % 2
                _convert_counts_to_offsets(offsets)
                with f.loop(length, nonempty=True) as n:
                    key = keys[source][n]
                    position = _post_increment(offsets, key, byte)
                    orders[target][position] = orders[source][n] if byte else n
                    if byte < passes - 1:
                        keys[target][position] = key
            self.copy.emit(result.get_address(row * count), orders[passes % 2].start, count * INT32.itemsize)

    def count_scratch_bytes(self, length: int) -> int:
        return (self.dtype.itemsize * _DIGITS + 2 * length) * INT32.itemsize + 2 * length * self.dtype.itemsize

    @staticmethod
    def _count_digits(elements: Elements, length: Vector, keys: Elements, histograms: list[Elements]) -> None:
        f = length.f
        lanes = f.isa.lanes(INT32)
        with f.loop(len(histograms) * _DIGITS, step=lanes, nonempty=True) as n:
            histograms[0].get_address(n).store(f.constant(0, INT32, lanes))
        with f.loop(length, nonempty=True) as n:
            keys[n] = key = _compute_key(elements[n])
            for byte, histogram in enumerate(histograms):
                _post_increment(histogram, key, byte)


def _post_increment(counters: Elements, key: Vector, byte: int) -> Vector:
    digit = (key >> 8 * byte).cast(UINT8).cast(INT64)
    previous = counters[digit]
    counters[digit] = previous + 1
    return previous


def _convert_counts_to_offsets(histogram: Elements) -> None:
    f = histogram.start.f
    total = Variable(f.constant(0, INT32))
    with f.loop(_DIGITS, nonempty=True) as digit:
        count = histogram[digit]
        histogram[digit] = total.value
        total.value += count


@register_lowering(TopIndices)
class TopLowering(OpLowering):
    def __init__(self, value: Value, context: LoweringContext) -> None:
        super().__init__(value, context)
        (x,), count = value.operands, self.primitive.count
        self.split_axes = [axis for axis in range(x.rank - 1) if x.shape[axis] != 1][:1]
        # The list takes about count**2 moves; the sort, a few for each element and each digit.
        is_short = get_upper_bound(count) <= _MAX_LIST_LENGTH
        self._inserts = (
            is_short and estimate_dim(count) ** 2 <= x.dtype.itemsize * (estimate_dim(x.shape[-1]) + _DIGITS) // 4
        )
        self.cycles = estimate_dim(x.size // 2 + 40 * value.size if self._inserts else 4 * x.type.nbytes)

    def emit(self, plan: PlanBuilder, result: MemRef, operands: Sequence[MemRef]) -> None:
        (x,) = operands
        dtype, length, count = UINT8 if x.dtype == BOOL else x.dtype, x.shape[-1], self.primitive.count
        sizes = [math.prod(x.shape[:-1]), length, count]
        if self._inserts:
            return plan.call(TopByInsertion(dtype), [result, x, *sizes])
        kernel = TopByRadixSort(dtype, InlineMemcpy.select(count * INT32.itemsize, self.context.isa))
        scratch = allocate_temporary(TensorType(UINT8, (kernel.count_scratch_bytes(length),)))
        return plan.call(kernel, [result, x, scratch, *sizes])
