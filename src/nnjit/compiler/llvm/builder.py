"""Writes LLVM functions as text, in terms of typed vectors, pointers, loops and variables.

Text is several times faster to generate than llvmlite's object model, and start-up time is mostly compile time.
"""

import hashlib
import itertools
import struct
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, Self

import numpy as np

from nnjit.ir import BOOL, FLOAT16, INT64, UINT8, Arithmetic, DType, Number
from nnjit.support.memory import ALIGNMENT


def format_element_type(dtype: DType) -> str:
    """float16 is held as its bits, since not every processor has the type."""
    if dtype.kind == "f" and dtype != FLOAT16:
        return "float" if dtype.itemsize == 4 else "double"
    return "i1" if dtype == BOOL else f"i{8 * dtype.itemsize}"


@cache
def format_vector_type(dtype: DType, lanes: int) -> str:
    return format_element_type(dtype) if lanes == 1 else f"<{lanes} x {format_element_type(dtype)}>"


def get_unsigned_type(dtype: DType) -> DType:
    """The unsigned type of the same size, for kernels that only move elements."""
    return np.dtype(f"u{dtype.itemsize}")


class Vector(Arithmetic):
    """A vector in a register, or a scalar if it has one lane.

    Python's operators and the functions of `prims.elementwise` work on it, and broadcast a scalar to all lanes.
    """

    __slots__ = ("dtype", "f", "lanes", "name", "number", "part_of")

    def __init__(self, f: FunctionBuilder, name: str, dtype: DType, lanes: int, number: Any = None) -> None:
        self.f, self.name, self.dtype, self.lanes = f, name, dtype, lanes
        self.number = number  # of every lane, if it is known now
        self.part_of: tuple[Vector, int] | None = None  # the vector that this is a `part` of, and its first lane there

    @classmethod
    def operate(cls, op: str, *operands: Any, attribute: Hashable = None) -> Self:
        vectors = [x for x in operands if isinstance(x, Vector)]
        f, lanes = vectors[0].f, max(x.lanes for x in vectors)
        dtype = vectors[-1].dtype if op != "select" or len(vectors) > 1 else np.asarray(operands[1]).dtype
        vectors = [x.splat(lanes) if isinstance(x, Vector) else f.constant(x, dtype, lanes) for x in operands]
        return f.isa.operate(op, vectors, attribute)  # type: ignore[no-any-return]

    @property
    def type(self) -> str:
        return format_vector_type(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def splat(self, lanes: int) -> Vector:
        if lanes == self.lanes:
            return self
        if self.number is not None:
            return self.f.constant(self.number, self.dtype, lanes)
        return self.f.undefined(self.dtype, lanes).with_lane(0, self).shuffle([0] * lanes)

    def shuffle(self, indices: Sequence[int | None], other: Vector | None = None) -> Vector:
        """Select lanes from this vector followed by `other`. A lane whose index is None is undefined."""
        if len(indices) == 1:
            return self.lane(indices[0] or 0)
        if self.lanes == 1:
            return self.splat(2).shuffle([i and 2 for i in indices], None if other is None else other.splat(2))
        mask = ", ".join(["i32 poison" if i is None else f"i32 {i}" for i in indices])
        second = f"{self.type} poison" if other is None else other
        return self.f.emit_value(
            f"shufflevector {self}, {second}, <{len(indices)} x i32> <{mask}>", self.dtype, len(indices)
        )

    def part(self, start: int, lanes: int) -> Vector:
        """Return a range of lanes. Any past the end are undefined."""
        if (start, lanes) == (0, self.lanes):
            return self
        result = self.shuffle([i if i < self.lanes else None for i in range(start, start + lanes)])
        result.part_of = (self, start) if 1 < lanes < self.lanes else None
        return result

    def lane(self, index: int | Vector) -> Vector:
        return (
            self
            if self.lanes == 1
            else self.f.emit_value(f"extractelement {self}, {self.f.to_index(index)}", self.dtype)
        )

    def with_lane(self, index: int, scalar: Vector) -> Vector:
        if self.lanes == 1:
            return scalar
        return self.f.emit_value(f"insertelement {self}, {scalar}, i32 {index}", self.dtype, self.lanes)

    def any(self) -> Vector:
        """Return whether any lane of a bool vector is true."""
        bits = self.f.emit_instruction(f"bitcast {self} to i{self.lanes}")
        return self.f.emit_value(f"icmp ne i{self.lanes} {bits}, 0", BOOL)

    def apply_register_barrier(self, *predecessors: Vector) -> Vector:
        """Return the same whole register, hidden from LLVM, which would reassociate integer sums and then spill.

        Its users are scheduled after the instructions that compute `predecessors`.
        """
        constraint, operands = self.f.isa.register_constraint, ", ".join(map(str, (self, *predecessors)))
        constraints = f"={constraint},0" + f",{constraint}" * len(predecessors)
        return self.f.emit_value(f'call {self.type} asm "", "{constraints}"({operands})', self.dtype, self.lanes)

    def to_pointer(self) -> Pointer:
        return Pointer(self.f, self.f.emit_instruction(f"inttoptr {self} to ptr"))

    def view(self, dtype: DType) -> Vector:
        """Reinterpret the bits as `dtype`, which may change the lane count."""
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        target = format_vector_type(dtype, lanes)
        name = self.name if target == self.type else self.f.emit_instruction(f"bitcast {self} to {target}")
        return Vector(self.f, name, dtype, lanes)


def concatenate_vectors(vectors: Sequence[Vector]) -> Vector:
    """Two, four or eight vectors of one type, end to end."""
    if len(vectors) == 1:
        return vectors[0]
    low, high = concatenate_vectors(vectors[: len(vectors) // 2]), concatenate_vectors(vectors[len(vectors) // 2 :])
    return low.shuffle(range(2 * low.lanes), high)


def reduce_rows(vectors: Sequence[Vector], row_count: int, op: str) -> Vector:
    """Return one lane for each of `row_count` equally long rows, which the vectors hold end to end."""
    rows = concatenate_vectors(vectors)
    while half := rows.lanes // row_count // 2:
        lower = [lane for lane in range(rows.lanes) if not lane & half]
        rows = rows.operate(op, rows.shuffle(lower), rows.shuffle([lane + half for lane in lower]))
    return rows


def divide_unsigned(dividend: Vector, divisor: Vector | int) -> Vector:
    """Divide int64 scalars without the checks of `/`. The dividend is not negative, and the divisor is positive."""
    return dividend.f.emit_value(f"udiv {dividend}, {dividend.f.to_index(divisor).name}", INT64)


class Pointer:
    """An address. Adding to it counts bytes."""

    __slots__ = ("f", "name")
    type = "ptr"

    def __init__(self, f: FunctionBuilder, name: str) -> None:
        self.f, self.name = f, name

    def __str__(self) -> str:
        return f"ptr {self.name}"

    def __add__(self, offset: int | Vector) -> Pointer:
        if isinstance(offset, int) and not offset:
            return self
        return Pointer(self.f, self.f.emit_instruction(f"getelementptr i8, {self}, {self.f.to_index(offset)}"))

    def apply_register_barrier(self) -> Pointer:
        """Return the same address, hidden from LLVM, which would derive it from another in each loop iteration."""
        return Pointer(self.f, self.f.emit_instruction(f'call ptr asm "", "=r,0"({self})'))

    def load(self, dtype: DType = INT64, lanes: int = 1, count: int | Vector | None = None) -> Vector:
        """Only the first `count` lanes access memory; the others are 0. A run-time count needs `isa.has_masks`."""
        if dtype == BOOL:
            return ~self.load(UINT8, lanes, count).equal(0)
        if count is None or (isinstance(count, int) and count >= lanes):
            return self.f.emit_value(f"load {format_vector_type(dtype, lanes)}, {self}, align 1", dtype, lanes)
        loaded: Vector = self.f.isa.load_first(self, dtype, lanes, count)
        return loaded

    def store(self, value: Vector | Pointer, count: int | Vector | None = None) -> None:
        if isinstance(value, Vector) and value.dtype == BOOL:
            value = value.cast(UINT8)
        if isinstance(value, Pointer) or count is None or (isinstance(count, int) and count >= value.lanes):
            self.f.emit(f"store {value}, {self}, align 1")
        else:
            self.f.isa.store_first(self, value, count)

    def iterate_vectors(self, dtype: DType, vector_count: int) -> Iterator[Vector]:
        """Load consecutive whole registers, each when it is requested."""
        isa = self.f.isa
        return ((self + index * isa.vector_bytes).load(dtype, isa.lanes(dtype)) for index in range(vector_count))

    def store_vectors(self, vectors: Sequence[Vector]) -> None:
        for index, vector in enumerate(vectors):
            (self + index * vector.lanes * vector.dtype.itemsize).store(vector)

    def load_pointer(self) -> Pointer:
        return Pointer(self.f, self.f.emit_instruction(f"load ptr, {self}"))

    def address(self) -> Vector:
        return self.f.emit_value(f"ptrtoint {self} to i64", INT64)

    def is_null(self) -> Vector:
        return self.address().equal(0)

    def prefetch(self, nbytes: int = 1, cache_level: int = 1) -> None:
        """Fetch one cache line for each ALIGNMENT bytes. The addresses need not be valid."""
        for offset in range(0, nbytes, ALIGNMENT):
            self.f.call_void("llvm.prefetch.p0", self + offset, "i32 0", f"i32 {4 - cache_level}", "i32 1")


class Variable:
    """A Vector or a Pointer that loops and branches may change. LLVM promotes it to a register."""

    def __init__(self, initial: Vector | Pointer) -> None:
        self._example = initial
        self._slot = initial.f.allocate(initial.type)
        self.value = initial

    @property
    def value(self) -> Any:
        example = self._example
        name = example.f.emit_instruction(f"load {example.type}, {self._slot}")
        return (
            Vector(example.f, name, example.dtype, example.lanes)
            if isinstance(example, Vector)
            else Pointer(example.f, name)
        )

    @value.setter
    def value(self, new: Vector | Pointer) -> None:
        new.f.emit(f"store {new}, {self._slot}")


class FunctionBuilder:
    """Builds one function. A kernel's only parameter points to its 8-byte arguments."""

    def __init__(self, isa: Any, parameters: str = "p", result: str = "void") -> None:
        """`isa` is an `isa.Isa`. `parameters` has a letter for each: p for a pointer, and i for an int64."""
        self.isa, self._result = isa, result
        self.parameters: list[Any] = [
            Pointer(self, f"%p{index}") if kind == "p" else Vector(self, f"%p{index}", INT64, 1)
            for index, kind in enumerate(parameters)
        ]
        self.linkage = "hidden"  # calls and addresses then need no global offset table
        self.declarations: dict[str, str] = {}
        self.table_addresses: list[Pointer] = []  # of each `TableParameter`
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._names = itertools.count()
        self._arguments = itertools.count(0, 8)

    def format_text(self, name: str) -> str:
        end = "ret void" if self._result == "void" else "unreachable"
        head = f"define {self.linkage} {self._result} @{name}({', '.join(map(str, self.parameters))}) #0 {{"
        return "\n".join([head, *self._entry, *self._lines, end, "}"])

    # Arguments, in the order of the Call's.

    def read_pointer(self) -> Pointer:
        return self._next_argument().load_pointer()

    def read_integer(self) -> Vector:
        return self._next_argument().load()

    def _next_argument(self) -> Pointer:
        address: Pointer = self.parameters[0] + next(self._arguments)
        return address

    # Instructions.

    def emit(self, text: str) -> None:
        self._lines.append(text)

    def emit_instruction(self, text: str) -> str:
        name = f"%v{next(self._names)}"
        self._lines.append(f"{name} = {text}")
        return name

    def emit_value(self, text: str, dtype: DType, lanes: int = 1) -> Vector:
        return Vector(self, self.emit_instruction(text), dtype, lanes)

    def call(self, function: str | Pointer, dtype: DType, lanes: int, *arguments: Vector | Pointer | str) -> Vector:
        """In an intrinsic's name, `*` stands for the result's type."""
        if isinstance(function, str):
            suffix = f"f{8 * dtype.itemsize}" if dtype.kind == "f" else format_element_type(dtype)
            function = function.replace("*", suffix if lanes == 1 else f"v{lanes}{suffix}")
        return self.emit_value(self._format_call(function, format_vector_type(dtype, lanes), arguments), dtype, lanes)

    def call_void(self, function: str | Pointer, *arguments: Vector | Pointer | str) -> None:
        self.emit(self._format_call(function, "void", arguments))

    def _format_call(self, function: str | Pointer, result: str, arguments: Sequence[Vector | Pointer | str]) -> str:
        if isinstance(function, str) and function not in self.declarations:
            types = [x.rsplit(" ", 1)[0] if isinstance(x, str) else x.type for x in arguments]
            self.declarations[function] = f"declare {result} @{function}({', '.join(types)})"
        callee = f"@{function}" if isinstance(function, str) else function.name
        return f"call {result} {callee}({', '.join(map(str, arguments))})"

    def import_symbol(self, name: str) -> Pointer:
        """Return the address of an external symbol. It is read from a slot, which a loader or a linker fills."""
        self.declarations[name] = f"@{name} = external global i8"
        self.declarations[f"import.{name}"] = f"@import.{name} = private global ptr @{name}"
        return Pointer(self, self.emit_instruction(f"load volatile ptr, ptr @import.{name}"))

    def emit_barrier(self) -> None:
        """Keeps LLVM from moving loads across this point, which makes it spill in long unrolled code."""
        self.emit('call void asm sideeffect "", "~{memory}"()')

    # Constants.

    def constant(self, number: Number, dtype: DType = INT64, lanes: int = 1) -> Vector:
        text = _format_literal(number, dtype)
        return Vector(
            self, text if lanes == 1 else f"splat ({format_element_type(dtype)} {text})", dtype, lanes, number
        )

    def constants(self, numbers: Sequence[Any], dtype: DType) -> Vector:
        """A vector with one number in each lane."""
        if len(numbers) == 1:
            return self.constant(numbers[0], dtype)
        element = format_element_type(dtype)
        return Vector(
            self, f"<{', '.join([f'{element} {_format_literal(n, dtype)}' for n in numbers])}>", dtype, len(numbers)
        )

    def undefined(self, dtype: DType, lanes: int) -> Vector:
        return Vector(self, "undef", dtype, lanes)

    def to_index(self, number: int | Vector) -> Vector:
        return number.cast(INT64) if isinstance(number, Vector) else self.constant(number)

    def add_data(self, content: bytes) -> Pointer:
        """Read-only bytes that go with the code."""
        name = f"@data.{hashlib.sha256(content).hexdigest()[:24]}"
        escaped = "\\" + content.hex("\\")
        self.declarations[name] = f'{name} = private constant [{len(content)} x i8] c"{escaped}", align 64'
        return Pointer(self, name)

    def allocate(self, type: str, alignment: int = 64) -> Pointer:
        name = f"%v{next(self._names)}"
        self._entry.append(f"{name} = alloca {type}, align {alignment}")
        return Pointer(self, name)

    def allocate_stack(self, nbytes: int) -> Pointer:
        """A few kilobytes at most."""
        return self.allocate(f"[{nbytes} x i8]")

    # Control flow. A Vector made inside a block cannot be used after it: pass it out in a Variable.

    def create_label(self) -> str:
        return f"b{next(self._names)}"

    def jump(self, label: str) -> None:
        """To exit a loop early, pass the label that `infinite_loop` yields."""
        self.emit(f"br label %{label}\n{self.create_label()}:")

    def branch(self, condition: Vector, label: str) -> None:
        """Jump if the condition holds."""
        otherwise = self.create_label()
        self.emit(f"br {condition}, label %{label}, label %{otherwise}\n{otherwise}:")

    def switch(self, selector: Vector, labels: Sequence[str]) -> None:
        """Jump to `labels[selector]`, which must exist."""
        cases = " ".join(f"i64 {index}, label %{label}" for index, label in enumerate(labels[:-1]))
        self.emit(f"switch {selector}, label %{labels[-1]} [{cases}]\n{self.create_label()}:")

    def begin_block(self, label: str) -> None:
        self.emit(f"br label %{label}\n{label}:")

    def emit_return(self, result: Vector | Pointer | None = None) -> None:
        self.emit(f"ret {'void' if result is None else result}\n{self.create_label()}:")

    @contextmanager
    def if_then(self, condition: Vector) -> Iterator[None]:
        inside, after = self.create_label(), self.create_label()
        self.emit(f"br {condition}, label %{inside}, label %{after}\n{inside}:")
        yield
        self.begin_block(after)

    @contextmanager
    def infinite_loop(self) -> Iterator[str]:
        """Yields the label after the loop, for `branch`."""
        top, after = self.create_label(), self.create_label()
        self.begin_block(top)
        yield after
        self.emit(f"br label %{top}\n{after}:")

    @contextmanager
    def loop(
        self, stop: int | Vector, start: int | Vector = 0, step: int | Vector = 1, nonempty: bool = False
    ) -> Iterator[Vector]:
        """`for i in range(start, stop, step)`, with a positive step. `nonempty` asserts that it runs at least once."""
        first, top, after = self.to_index(start), self.create_label(), self.create_label()
        counter = Variable(first)
        if not nonempty:
            self.branch(first >= stop, after)
        self.begin_block(top)
        current = counter.value
        yield current
        counter.value = following = current + step
        self.emit(f"br {following < stop}, label %{top}, label %{after}\n{after}:")


def _format_literal(number: Any, dtype: DType) -> str:
    if dtype == FLOAT16:
        return str(np.float16(number).view(np.int16))
    if dtype.kind == "f":
        return "0x" + struct.pack(">d", float(dtype.type(number))).hex()
    if dtype == BOOL:
        return "true" if number else "false"
    half = 1 << (8 * dtype.itemsize - 1)
    return str((int(number) + half) % (2 * half) - half)
