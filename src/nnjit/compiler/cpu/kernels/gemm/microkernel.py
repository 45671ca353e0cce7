"""The micro-kernel descriptor: the innermost step of a matrix product, with its weight layout and its cost.

A tile is `mr` rows by some *panels* of `nr` channels. A panel of packed weights is [depth / kr, nr, kr], so each *step*
multiplies `kr` elements of each row by one row of the panel. To add an instruction, subclass `Microkernel` and list it
in `selection.py`.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from nnjit.compiler.llvm.builder import FunctionBuilder, Pointer, Variable, Vector
from nnjit.compiler.llvm.isa import Isa
from nnjit.ir import FLOAT32, FLOAT64, INT8, INT16, INT32, Array, DType
from nnjit.support.memory import divide_rounding_up

type Accumulators = list[list[Vector]]
"""The registers of a tile, in an arrangement that only the micro-kernel knows."""

type WeightLoader = Callable[[int], Iterator[Vector]]
"""Returns the tile's vectors of weights for one step of the loop body, panel after panel."""

type ByteSpan = tuple[Vector | int, Vector]

type RowLocator = Callable[[int], list[Pointer]]
"""Returns the address of each of the tile's rows, this many bytes after the start of the loop body's steps."""

type InitialSumLoader = Callable[[], list[Vector]]
"""Loads the sums that a row of one panel starts from, with one channel in each lane."""

_MAX_SMALL_TILE_SUMS, _MIN_DEEP_STEPS = 12, 256
_MAX_ROWS = 10  # each needs a general-purpose register
_MAX_ROWS_WITH_FEW_REGISTERS = 8  # with more, LLVM may schedule all the broadcasts first, and spill the sums


@dataclass(frozen=True)
class Microkernel:
    """This base class broadcasts a row's `kr` elements, and multiplies them lane by lane with `Isa.dot` or an FMA."""

    isa: Isa
    activation_type: DType
    k_split: int = 1
    """Lanes that share a channel, each for other inputs. This fills vectors where channels are few."""

    max_block_steps = 1 << 30
    """The accumulators may overflow after this many steps."""

    max_panel_vectors, max_tile_vectors = 4, 12

    weight_cursor_lag = 0
    """The address that advances through a panel is this many bytes before the next weights."""

    accepts_scaled_fields = False
    """Whether weights of fewer than 8 bits are best loaded with `WeightFormat.load_scaled`."""

    has_symmetric_variant = False
    """Whether `get_symmetric_variant` returns a faster micro-kernel."""

    needs_clipped_weights = False
    """Whether `clip_weights` may change even int8 weights."""

    def clip_weights(self, steps: Array, is_residual: bool) -> Array:
        """Return the part of 9-bit [steps, channels, kr] that the steps can take. Residual steps take the rest."""
        return steps.clip(-127 if self.has_symmetric_variant else -128, 127)

    def get_symmetric_variant(self) -> Microkernel:
        """Return a micro-kernel with the same panels, for int8 weights of which none is -128."""
        return self

    @property
    def weight_type(self) -> DType:
        return INT8 if self.activation_type.itemsize == 1 else self.activation_type

    @property
    def sum_type(self) -> DType:
        return FLOAT32 if self.activation_type.kind == "f" else INT32

    @property
    def kr(self) -> int:
        return 4 // self.activation_type.itemsize * self.k_split

    @property
    def step_bytes(self) -> int:
        return self.kr * self.activation_type.itemsize

    @property
    def channels_per_vector(self) -> int:
        """The channels in one vector of packed weights."""
        return self.isa.lanes(self.weight_type) // self.kr

    def get_max_rows(self, vector_count: int) -> int:
        """Return the largest `mr` whose registers fit, for this many vectors of weights in a step."""
        max_rows = _MAX_ROWS if self.isa.registers > 16 else _MAX_ROWS_WITH_FEW_REGISTERS
        return min(max_rows, self._count_spare_registers(0, vector_count) // vector_count)

    def _count_spare_registers(self, row_count: int, vector_count: int) -> int:
        """A tile has its sums, one step's weights, a broadcast input, and the temporaries of a dot product."""
        temporaries = self.isa.dot_temporaries if self.sum_type == INT32 else 0
        return self.isa.registers - (row_count + 1) * vector_count - 1 - temporaries

    def select_unroll(self, step_count: int, row_count: int, vector_count: int) -> int:
        """Return the steps in the loop body. It must divide `step_count`.

        The loop's own instructions compete with the arithmetic for issue slots, most of all on a core with two threads.
        """
        if row_count == 1:
            return 1
        if self.sum_type == INT32:  # in a long body, LLVM spills unless a register is spare
            max_unroll = 4 if self._count_spare_registers(row_count, vector_count) > 0 else 2
            return math.gcd(step_count, max_unroll if self.isa.dot_temporaries else 1)
        if row_count * vector_count > _MAX_SMALL_TILE_SUMS and step_count < _MIN_DEEP_STEPS:
            return math.gcd(step_count, 2)  # more would not repay the compile time
        return max(math.gcd(step_count, 4), math.gcd(step_count, 3))  # 3 suits the channels of an image

    def select_loop_steps(self, step_count: int, row_count: int, vector_count: int) -> int:
        """Like `select_unroll`, for a loop that the remaining steps may follow."""
        return self.select_unroll(step_count, row_count, vector_count)

    def estimate_cycles(self, step_count: float, row_count: int, vector_count: int) -> float:
        """Return the time of a tile, without its epilogue."""
        # Two multiplications or loads in a cycle; a sum has a latency of 4; weights arrive at half a vector in a cycle.
        step = max(row_count * vector_count / 2, (row_count + vector_count) / 2 + 0.5, 4, 2 * vector_count)
        step += 0.05 * (row_count + 3 * vector_count)
        reduction = 1.5 * sum(-(-vector_count // 2**level) for level in range(1, self.k_split.bit_length()))
        return step_count * step + row_count * (reduction + 0.5 * (self.k_split > 1))

    def estimate_epilogue_cycles(self, row_count: int, panel_count: int, width: int) -> float:
        """Return the time of the rest of a tile, with a typical epilogue."""
        return row_count * (1.5 * divide_rounding_up(width, self.isa.lanes(INT32)) * panel_count + 1) + 12

    def create_accumulators(
        self, f: FunctionBuilder, row_count: int, vector_count: int, load_initial: InitialSumLoader | None
    ) -> Accumulators:
        """Return those of one panel. `load_initial` is None for zeros, and always unless `accepts_initial_sums`."""
        zeros = [f.constant(0, self.sum_type, self.isa.lanes(self.sum_type))] * vector_count
        initial = load_initial() if load_initial else zeros
        return [list(initial) for _ in range(row_count)]

    @property
    def accepts_initial_sums(self) -> bool:
        return self.k_split == 1

    @contextmanager
    def iterate_rows(
        self, origin: Pointer, row_offsets: Sequence[Vector | int], span: ByteSpan, step_count: int, nonempty: bool
    ) -> Iterator[RowLocator]:
        """Loop over a span of every row, `step_count` steps at a time, and yield the rows' addresses."""
        rows = [origin + offset for offset in row_offsets]
        if isinstance(row_offsets[-1], Vector):  # LLVM would add the stride to each row's address in each iteration
            rows = [row.apply_register_barrier() for row in rows]
        with origin.f.loop(span[1], span[0], step_count * self.step_bytes, nonempty) as position:
            yield lambda displacement: [row + position + displacement for row in rows]

    def advance_weights(self, cursor: Pointer, byte_count: int | Vector) -> Pointer:
        return cursor + byte_count

    def create_row_locator(
        self, origin: Pointer, row_offsets: Sequence[Vector | int], position: Vector | int
    ) -> RowLocator:
        return lambda displacement: [origin + offset + position + displacement for offset in row_offsets]

    def emit_steps(
        self, accumulators: Accumulators, locate_rows: RowLocator, load_weights: WeightLoader, step_count: int
    ) -> None:
        """Add `step_count` steps to the accumulators, in place."""
        for step in range(step_count):
            if step:
                accumulators[0][0].f.emit_barrier()
            rows = locate_rows(step * self.step_bytes)
            weights = (
                load_weights(step) if len(rows) == 1 else list(load_weights(step))
            )  # a single row keeps none in registers
            for row, totals in zip(rows, accumulators, strict=True):
                x = self._broadcast(row)
                if len(rows) > 1 and self.activation_type == INT16:
                    totals[:] = self.isa.dot_row(totals, x, list(weights))
                else:
                    totals[:] = [
                        self.multiply_add(total, x, factor) for total, factor in zip(totals, weights, strict=True)
                    ]
                if step_count > 1 and self.isa.register_constraint and self.sum_type == INT32:
                    totals[:] = [total.apply_register_barrier() for total in totals]

    def multiply_add(self, total: Vector, x: Vector, weights: Vector) -> Vector:
        return multiply_add(total, x, weights)

    def extract_sums(self, accumulators: Accumulators, first_vector: int, vector_count: int) -> list[list[Vector]]:
        """Return one panel's sums, with one in each lane. Their order is that of `arrange_scales`."""
        rows = [totals[first_vector : first_vector + vector_count] for totals in accumulators]
        for _ in range(self.k_split.bit_length() - 1):
            rows = [list(map(_add_adjacent_lanes, sums[::2], [*sums[1::2], sums[-1]])) for sums in rows]
        return rows

    def arrange_scales(self, scales: list[Vector], row_count: int) -> list[list[Vector]]:
        """Return the scale of each sum of `extract_sums`, from vectors with one channel in each lane."""
        return [scales] * row_count

    def separate_rows(self, sums: list[list[Vector]]) -> list[list[Vector]]:
        """Return each row's sums with one channel in each lane, from sums in the order of `extract_sums`."""
        return sums

    def _broadcast(self, source: Pointer) -> Vector:
        word = FLOAT64 if self.k_split > 1 else self.sum_type  # as these types, each broadcast is a single load
        word_count, lanes = max(1, self.k_split // 2), self.isa.lanes(word)
        return (
            source.load(word, word_count)
            .shuffle([lane % word_count for lane in range(lanes)])
            .view(self.activation_type)
        )


def multiply_add(total: Vector, x: Vector, weights: Vector) -> Vector:
    """Add to each lane of `total` the products of the elements of `x` and `weights` that share its bits."""
    result: Vector = x.operate("fma", x, weights, total) if x.dtype == FLOAT32 else x.f.isa.dot(total, x, weights)
    return result


def multiply_byte_pairs(x: Vector, weights: Vector) -> Vector:
    """AVX2's `vpmaddubsw`, of uint8 by int8. The sum of each pair of products saturates at int16."""
    return x.f.call("llvm.x86.avx2.pmadd.ub.sw", INT16, 16, x, weights)


def add_byte_products(total: Vector, inputs: Sequence[Vector], weights: Sequence[Vector]) -> Vector:
    """Add the results of `multiply_byte_pairs` to each other in int16, and then to the int32 lanes of `total`."""
    sums = functools.reduce(operator.add, map(multiply_byte_pairs, inputs, weights))
    result: Vector = total.f.isa.dot(total, sums, total.f.constant(1, INT16, sums.lanes))
    return result


def create_variables(rows: Sequence[Sequence[Vector]]) -> list[list[Variable]]:
    return [list(map(Variable, row)) for row in rows]


def read_variables(rows: Sequence[Sequence[Variable]]) -> Accumulators:
    return [[variable.value for variable in row] for row in rows]


@contextmanager
def modify_accumulators(rows: Sequence[Sequence[Variable]]) -> Iterator[Accumulators]:
    """Yield the variables' values, and then store the list's new contents."""
    values = read_variables(rows)
    yield values
    for row, row_values in zip(rows, values, strict=True):
        for variable, value in zip(row, row_values, strict=True):
            variable.value = value


def _add_adjacent_lanes(a: Vector, b: Vector) -> Vector:
    return a.shuffle(range(0, 2 * a.lanes, 2), b) + a.shuffle(range(1, 2 * a.lanes, 2), b)


@dataclass(frozen=True)
class Avx2Int4Microkernel(Microkernel):
    """uint8 by weights in [-8, 7] with `vpmaddubsw`, in 16-bit accumulators: twice the rate of the int16 products."""

    max_block_steps = 8

    @property
    def accepts_initial_sums(self) -> bool:
        return False

    def select_unroll(self, step_count: int, row_count: int, vector_count: int) -> int:
        return step_count if row_count > 1 else 1

    def multiply_add(self, total: Vector, x: Vector, weights: Vector) -> Vector:
        return (total.view(INT16) + multiply_byte_pairs(x, weights)).view(INT32)

    def extract_sums(self, accumulators: Accumulators, first_vector: int, vector_count: int) -> list[list[Vector]]:
        f = accumulators[0][0].f
        zeros, ones = f.constant(0, INT32, 8), f.constant(1, INT16, 16)
        rows = super().extract_sums(accumulators, first_vector, vector_count)
        return [[self.isa.dot(zeros, total, ones) for total in sums] for sums in rows]
