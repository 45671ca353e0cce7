"""The micro-kernels of AArch64.

NEON multiplies by any lane of a register, so one load of each row serves several steps, and nothing is broadcast.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace

from nnjit.compiler.cpu.kernels.gemm.microkernel import (
    Accumulators,
    ByteSpan,
    InitialSumLoader,
    Microkernel,
    RowLocator,
    WeightLoader,
)
from nnjit.compiler.llvm.builder import FunctionBuilder, Pointer, Variable, Vector
from nnjit.compiler.llvm.isa import Isa
from nnjit.compiler.llvm.isa.arm import (
    NeonDotProduct,
    NeonInt8Matrix,
    call_neon,
    emit_fence,
    load_broadcast_pair,
    multiply_half,
    pin_address,
)
from nnjit.ir import FLOAT32, INT8, INT16, INT32, INT64, DType
from nnjit.support.memory import divide_rounding_up

_VECTOR_BYTES = 16
_MAX_ROWS = 10
_LOOP_INSTRUCTIONS = 3
_WEIGHT_REGISTERS = 4  # a pair in use, and the next


def list_neon_microkernels(isa: Isa, activation_type: DType) -> Iterator[Microkernel]:
    if activation_type == INT16:
        yield Int16Microkernel(isa, activation_type)
    elif activation_type == INT8 and not isinstance(isa, NeonDotProduct):
        yield Int8PairMicrokernel(isa, activation_type)
    else:
        yield LaneMicrokernel(isa, activation_type)
        if activation_type == INT8 and isinstance(isa, NeonInt8Matrix):
            yield Int8MatrixMicrokernel(isa, activation_type, k_split=2)


def count_peak_products(isa: Isa, dtype: DType) -> int:
    """Return the number of products in `multiply_at_peak_rate`."""
    return 4 if dtype == INT16 else 32 if isinstance(isa, NeonInt8Matrix) else 16


def multiply_at_peak_rate(total: Vector, x: Vector, weights: Vector) -> Vector:
    """Apply the fastest micro-kernel's instructions for integer `x` once."""
    isa, weights = x.f.isa, weights.view(x.dtype)
    if x.dtype == INT16:
        return total + multiply_half(x, weights, 0)
    if isinstance(isa, NeonInt8Matrix):
        return call_neon("smmla.*.v16i8", INT32, 4, total, x, weights)
    if isinstance(isa, NeonDotProduct):
        return isa.dot(total, x, weights)
    return total + call_neon("saddlp.*.v8i16", INT32, 4, multiply_half(x, weights, 0) + multiply_half(x, weights, 1))


@dataclass(frozen=True)
class NeonMicrokernel(Microkernel):
    """The base class's broadcast, which serves a `k_split`, with NEON's addressing modes and costs."""

    weight_cursor_lag = 2 * _VECTOR_BYTES  # the last `ldp` of a loop body then advances it, by pre-indexing

    @property
    def steps_per_load(self) -> int:
        return 1

    def count_instructions(self, row_count: int, vector_count: int) -> tuple[float, float]:
        """Return the vector arithmetic and the loads of rows in one step."""
        has_dot = self.sum_type == FLOAT32 or (self.activation_type == INT8 and not self.isa.dot_temporaries)
        return row_count * vector_count * (1 if has_dot else 6), 2 * row_count

    def estimate_cycles(self, step_count: float, row_count: int, vector_count: int) -> float:
        """Two vector instructions or loads in a cycle, as on a Cortex-A76. Smaller cores also pay for issue slots."""
        arithmetic, row_loads = self.count_instructions(row_count, vector_count)
        others = row_loads + vector_count / 2 + _LOOP_INSTRUCTIONS / self.steps_per_load
        step = max(arithmetic / 2, (row_loads + vector_count) / 2, 2 if self.sum_type == INT32 else 4, vector_count)
        # A panel of an odd size needs taller tiles for the same rate, and those fit fewer numbers of rows.
        penalty = 1.03 if vector_count * self.channels_per_vector % 8 else 1
        return step_count * (step + others / 4) * penalty + row_count * vector_count * (self.k_split > 1) / 2

    def estimate_epilogue_cycles(self, row_count: int, panel_count: int, width: int) -> float:
        """Results are narrowed and stored in pairs of vectors, and a part of a vector costs more than a whole one."""
        pair_count = divide_rounding_up(width, 8) + bool(width % 8) / 2 + bool(width % 4) / 2
        is_spilling = (row_count * panel_count + 2) * divide_rounding_up(width, 4) + 2 > self.isa.registers
        return panel_count * (row_count * ((4 + 2 * is_spilling) * pair_count + 1) + pair_count) + 6

    @contextmanager
    def iterate_rows(
        self, origin: Pointer, row_offsets: Sequence[Vector | int], span: ByteSpan, step_count: int, nonempty: bool
    ) -> Iterator[RowLocator]:
        """One address advances, and each load adds its row's offset from a register."""
        f, cursor, stop = origin.f, Variable(origin + span[0]), (origin + span[0] + (span[1] - span[0])).address()
        with nullcontext() if nonempty else f.if_then(span[1] > span[0]), f.infinite_loop() as exit_label:
            address = cursor.value
            yield functools.partial(_locate_rows, address, row_offsets)
            cursor.value = following = pin_address(address + step_count * self.step_bytes)
            f.branch(following.address().equal(stop), exit_label)

    def advance_weights(self, cursor: Pointer, byte_count: int | Vector) -> Pointer:
        return pin_address(cursor + byte_count)

    def create_row_locator(
        self, origin: Pointer, row_offsets: Sequence[Vector | int], position: Vector | int
    ) -> RowLocator:
        return functools.partial(_locate_rows, pin_address(origin + position), row_offsets)


def _locate_rows(origin: Pointer, row_offsets: Sequence[Vector | int], position: int) -> list[Pointer]:
    address = pin_address(origin + position) if position and len(row_offsets) > 1 else origin + position
    return [address + offset for offset in row_offsets]


@dataclass(frozen=True)
class LaneMicrokernel(NeonMicrokernel):
    """`fmla` on float32, or `sdot` on int8."""

    sums_per_vector = 1
    """Accumulators of one row for each vector of weights."""

    max_panel_vectors = 6
    accepts_scaled_fields = True

    @property
    def steps_per_load(self) -> int:
        return _VECTOR_BYTES // self.step_bytes

    def get_max_rows(self, vector_count: int) -> int:
        return min(_MAX_ROWS, (self.isa.registers - _WEIGHT_REGISTERS) // (vector_count * self.sums_per_vector + 1))

    def select_unroll(self, step_count: int, row_count: int, vector_count: int) -> int:
        return step_count if step_count <= 2 * self.steps_per_load else math.gcd(step_count, self.steps_per_load)

    def select_loop_steps(self, step_count: int, row_count: int, vector_count: int) -> int:
        return self.steps_per_load

    def count_instructions(self, row_count: int, vector_count: int) -> tuple[float, float]:
        return row_count * vector_count * self.sums_per_vector, row_count / self.steps_per_load

    def create_accumulators(
        self, f: FunctionBuilder, row_count: int, vector_count: int, load_initial: InitialSumLoader | None
    ) -> Accumulators:
        """A paired load initialises two accumulators, where a copy would initialise one and occupy a vector pipe."""
        rows, zeros = [], [f.constant(0, self.sum_type, 4)] * (vector_count * self.sums_per_vector)
        for _ in range(row_count):
            f.emit_barrier()
            initial = load_initial() if load_initial else []
            rows.append([*initial, *zeros[len(initial) :]])
        return rows

    def emit_steps(
        self, accumulators: Accumulators, locate_rows: RowLocator, load_weights: WeightLoader, step_count: int
    ) -> None:
        for steps in _split_into_loads(step_count, self.steps_per_load):
            words = self._load_rows(locate_rows(steps.start * self.step_bytes), len(steps))
            if len(accumulators) == 1:
                self._multiply_single_row(accumulators, words, list(map(load_weights, steps)))
                continue
            vectors = ((lane, *item) for lane, step in enumerate(steps) for item in enumerate(load_weights(step)))
            results: dict[int, list[Vector]] = {}  # by the index of the weights
            for pair in _read_ahead(itertools.batched(vectors, 2, strict=False)):
                fenced = emit_fence(_flatten(results), [weights for *_, weights in pair])
                results = {
                    index: self._multiply(accumulators, index, weights, words, lane)
                    for (lane, index, _), weights in zip(pair, fenced, strict=True)
                }
            emit_fence(_flatten(results))

    def _multiply_single_row(
        self, accumulators: Accumulators, words: Sequence[Vector], weights_by_step: Sequence[Iterator[Vector]]
    ) -> None:
        """Take a few vectors through all steps, so that few bytes whose fields the steps share wait in registers."""
        for indices in itertools.batched(range(len(accumulators[0]) // self.sums_per_vector), 4, strict=False):
            results = {
                index: self._multiply(accumulators, index, next(vectors), words, lane)
                for lane, vectors in enumerate(weights_by_step)
                for index in indices
            }
            emit_fence(_flatten(results))

    def _load_rows(self, rows: Sequence[Pointer], step_count: int) -> list[Vector]:
        """Return vectors with one step in each lane."""
        return _load_first_row_last(rows, INT32 if self.activation_type == INT8 else self.activation_type, step_count)

    def _multiply(
        self, accumulators: Accumulators, index: int, weights: Vector, words: Sequence[Vector], lane: int
    ) -> list[Vector]:
        """Add the products of vector `index` of a step's weights, and return the accumulators that changed."""
        for totals, word in zip(accumulators, words, strict=True):
            totals[index] = self.multiply_add(totals[index], weights, word.shuffle([lane] * 4).view(weights.dtype))
        return [totals[index] for totals in accumulators]

    def extract_sums(self, accumulators: Accumulators, first_vector: int, vector_count: int) -> list[list[Vector]]:
        start, stop = (self.sums_per_vector * index for index in (first_vector, first_vector + vector_count))
        return [totals[start:stop] for totals in accumulators]


def _flatten(vectors_by_index: dict[int, list[Vector]]) -> list[Vector]:
    return [vector for vectors in vectors_by_index.values() for vector in vectors]


def _read_ahead[Item](loads: Iterator[Item]) -> Iterator[Item]:
    """Emit each load before the previous one is used, so that an in-order core does not wait for it."""
    return (current for current, _ in itertools.pairwise(itertools.chain(loads, [None])) if current is not None)


def _load_first_row_last(rows: Sequence[Pointer], dtype: DType, lanes: int) -> list[Vector]:
    """The first row often has no offset, and its load can then advance the address."""
    others = [row.load(dtype, lanes) for row in rows[1:]]
    if others:
        rows[0].f.emit_barrier()
    words = [rows[0].load(dtype, lanes), *others]
    if lanes > 1 or dtype.itemsize != 4:
        return words
    # LLVM would broadcast these with `ld1r`, which takes no offset.
    return emit_fence([], [word.f.undefined(dtype, 2).with_lane(0, word) for word in words])


def _split_into_loads(step_count: int, max_steps: int) -> Iterator[range]:
    """Yield ranges of steps whose lengths are powers of two."""
    start = 0
    while start < step_count:
        length = min(max_steps, 1 << (step_count - start).bit_length() - 1)
        yield range(start, start := start + length)


@dataclass(frozen=True)
class Int16Microkernel(LaneMicrokernel):
    """`smlal` and `smlal2`."""

    sums_per_vector = 2

    @property
    def kr(self) -> int:
        return 1

    def _multiply(
        self, accumulators: Accumulators, index: int, weights: Vector, words: Sequence[Vector], lane: int
    ) -> list[Vector]:
        for totals, word in zip(accumulators, words, strict=True):
            x = word.shuffle([lane] * 4)
            for half in (0, 1):
                totals[2 * index + half] += call_neon("smull.*", INT32, 4, weights.part(4 * half, 4), x)
        return [total for totals in accumulators for total in totals[2 * index : 2 * index + 2]]


@dataclass(frozen=True)
class Int8PairMicrokernel(LaneMicrokernel):
    """int8 on Armv8.0: `smull` gives eight int16 products, twice as many as from int16, and `sadalp` sums pairs.

    Unless a weight is -128, int16 also holds the sum of two products, so `smlal` adds the next step's first.
    """

    chains_steps: bool = False
    sums_per_vector = 2
    has_symmetric_variant = True
    max_panel_vectors = 2
    accepts_scaled_fields = False  # they could be -128

    @property
    def kr(self) -> int:
        return 2

    def get_symmetric_variant(self) -> Microkernel:
        return replace(self, chains_steps=True)

    def get_max_rows(self, vector_count: int) -> int:
        temporaries = 8  # four products, and two broadcasts of this row and of the next
        return min(_MAX_ROWS, (self.isa.registers - 2 * vector_count - temporaries) // (2 * vector_count))

    def count_instructions(self, row_count: int, vector_count: int) -> tuple[float, float]:
        """Return the instruction count with chained steps, which nearly all weights allow."""
        return 3 * row_count * vector_count, row_count / 2

    def emit_steps(
        self, accumulators: Accumulators, locate_rows: RowLocator, load_weights: WeightLoader, step_count: int
    ) -> None:
        cursors = locate_rows(0)

        def load_rows(count: int) -> Iterator[list[Vector]]:
            for index, cursor in enumerate(cursors):
                words, cursors[index] = load_broadcast_pair(cursor, count)
                yield [word.view(INT8) for word in words]

        for steps in _split_into_loads(step_count, 2):
            weights, previous = [vector for step in steps for vector in load_weights(step)], list[Vector]()
            vector_count = len(weights) // len(steps)
            for totals, words in zip(accumulators, _read_ahead(load_rows(len(steps))), strict=True):
                if len(accumulators) > 1:
                    weights, previous = emit_fence(previous, weights), totals
                for index, half in itertools.product(range(vector_count), (0, 1)):
                    products = [
                        multiply_half(w, x, half) for w, x in zip(weights[index::vector_count], words, strict=True)
                    ]
                    for total in [sum(products[1:], products[0])] if self.chains_steps else products:
                        totals[2 * index + half] += call_neon("saddlp.*.v8i16", INT32, 4, total)
            emit_fence(accumulators[-1])


@dataclass(frozen=True)
class Int8MatrixMicrokernel(LaneMicrokernel):
    """`smmla`: two rows by two channels, over 8 inputs. The first row of each pair holds both rows' accumulators.

    An odd last row, such as that of decoding, multiplies the same panels with `sdot`.
    """

    max_panel_vectors = 8
    max_tile_vectors = 16

    @property
    def accepts_initial_sums(self) -> bool:
        return True

    def get_max_rows(self, vector_count: int) -> int:
        return max(1, min(_MAX_ROWS, (self.isa.registers - _WEIGHT_REGISTERS) // (vector_count + 2) * 2))

    def count_instructions(self, row_count: int, vector_count: int) -> tuple[float, float]:
        pair_count, odd_count = divmod(row_count, 2)
        return (pair_count + odd_count) * vector_count + pair_count, pair_count + odd_count

    def create_accumulators(
        self, f: FunctionBuilder, row_count: int, vector_count: int, load_initial: InitialSumLoader | None
    ) -> Accumulators:
        zeros = f.constant(0, INT32, 4)
        pairs = singles = [zeros] * vector_count
        if load_initial:
            initial = load_initial()
            halves = [(initial[index // 2], index % 2 * 2) for index in range(vector_count)]
            pairs = [sums.shuffle([lane, lane, lane + 1, lane + 1]) for sums, lane in halves]
            singles = [sums.shuffle([lane, 4, lane + 1, 4], zeros) for sums, lane in halves]
        return [[] if row % 2 else list(pairs if row + 1 < row_count else singles) for row in range(row_count)]

    def _load_rows(self, rows: Sequence[Pointer], step_count: int) -> list[Vector]:
        """Return a vector for each step and pair of rows. An odd last row is paired with itself."""
        words = _load_first_row_last(rows, INT64, step_count)
        pairs = list(zip(words[::2], [*words[1::2], words[-1]], strict=False))
        zipped = [a.shuffle([lane, lane + step_count], b).view(INT8) for lane in range(step_count) for a, b in pairs]
        return emit_fence([], zipped)

    def _multiply(
        self, accumulators: Accumulators, index: int, weights: Vector, words: Sequence[Vector], lane: int
    ) -> list[Vector]:
        owners = accumulators[::2]
        for position, (totals, pair) in enumerate(zip(owners, words[lane * len(owners) :], strict=False)):
            name = "smmla.*.v16i8" if 2 * position + 1 < len(accumulators) else "sdot.*.v16i8"
            totals[index] = call_neon(name, INT32, 4, totals[index], weights, pair)
        return [totals[index] for totals in owners]

    def extract_sums(self, accumulators: Accumulators, first_vector: int, vector_count: int) -> list[list[Vector]]:
        """Pairs of rows stay interleaved, so that a product with block scales separates them once, not per block."""
        rows: list[list[Vector]] = []
        for row in range(0, len(accumulators), 2):
            totals = accumulators[row][first_vector : first_vector + vector_count]
            pair = [totals[::2], [*totals[1::2], totals[-1]][: len(totals[::2])]]
            rows += pair if row + 1 < len(accumulators) else [list(map(operator.add, *self.separate_rows(pair)))]
        return rows

    def arrange_scales(self, scales: list[Vector], row_count: int) -> list[list[Vector]]:
        pair = [[x.shuffle([lane, lane, lane + 1, lane + 1]) for x in scales] for lane in (0, 2)]
        return pair * (row_count // 2) + [scales] * (row_count % 2)

    def separate_rows(self, sums: list[list[Vector]]) -> list[list[Vector]]:
        rows = list(sums)
        for row in range(0, len(sums) - 1, 2):
            neighbours = list(zip(sums[row], sums[row + 1], strict=True))
            rows[row : row + 2] = (
                [low.shuffle(range(lane, 8, 2), high) for low, high in neighbours] for lane in (0, 1)
            )
        return rows
