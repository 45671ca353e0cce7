"""Access to shared structures, and atomic operations, in generated code."""

import ctypes

from nnjit.compiler.llvm.builder import Pointer, Vector
from nnjit.ir import BOOL, INT64


class RecordPointer:
    """A pointer to a ctypes structure. Each attribute is the address of that field."""

    def __init__(self, base: Pointer, layout: type[ctypes.Structure]) -> None:
        self.base, self._layout = base, layout

    def __getattr__(self, name: str) -> Pointer:
        offset: int = getattr(self._layout, name).offset
        return self.base + offset

    def get_trailing_record(self, layout: type[ctypes.Structure], index: Vector | int) -> RecordPointer:
        """Return an element of the array of `layout` that follows this structure."""
        return RecordPointer(self.base + ctypes.sizeof(self._layout) + index * ctypes.sizeof(layout), layout)


def load_acquire(word: Pointer) -> Vector:
    return word.f.emit_value(f"load atomic i64, {word} acquire, align 8", INT64)


def store_release(word: Pointer, value: int) -> None:
    word.f.emit(f"store atomic i64 {value}, {word} release, align 8")


def add_atomically(word: Pointer, amount: int) -> None:
    word.f.emit_instruction(f"atomicrmw add {word}, i64 {amount} seq_cst")


def compare_exchange(word: Pointer, expected: int, desired: int) -> Vector:
    """Return whether `word` held `expected`, and so now holds `desired`."""
    outcome = word.f.emit_instruction(f"cmpxchg {word}, i64 {expected}, i64 {desired} acq_rel acquire")
    return word.f.emit_value(f"extractvalue {{ i64, i1 }} {outcome}, 1", BOOL)
