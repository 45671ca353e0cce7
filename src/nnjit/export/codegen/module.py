"""What the generated functions of a library share: its symbols, its tables, and the reporting of errors."""

import ctypes
import enum
from collections.abc import Iterator
from contextlib import contextmanager

from nnjit.compiler.llvm.builder import FunctionBuilder, Pointer, Vector
from nnjit.compiler.llvm.isa import Isa
from nnjit.compiler.llvm.records import RecordPointer
from nnjit.compiler.runtime_library.contexts import ContextPointer
from nnjit.compiler.runtime_library.module import Argument, RuntimeModule, emit_return, return_if
from nnjit.export.layout import (
    ERROR_BYTES,
    ContextRecord,
    Layout,
    SignatureRecord,
    TensorSlot,
    VariableRecord,
    VariantRecord,
)
from nnjit.ir import INT32, INT64, UINT8


class ResultCode(enum.IntEnum):
    """The codes of NNAPI that a library returns."""

    NO_ERROR = 0
    OUT_OF_MEMORY = 1
    UNEXPECTED_NULL = 3
    BAD_DATA = 4
    BAD_STATE = 6
    MISSED_DEADLINE_TRANSIENT = 10


class _LinkedFunctionBuilder(FunctionBuilder):
    """A system linker resolves its imports, so they need no slots in writable memory."""

    def import_symbol(self, name: str) -> Pointer:
        self.declarations[name] = f"declare void @{name}()"
        return Pointer(self, f"@{name}")


class LibraryModule(RuntimeModule):
    """Only the `NAME_*` functions are global, so any number of libraries can be linked together."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout.library.targets[0])
        self.layout, self.library = layout, layout.library
        # No C identifier has a dot, so these cannot collide with a program's symbols.
        self.code_symbol, self.data_symbol = f"{self.library.name}.code", f"{self.library.name}.data"
        self.public_symbols: list[str] = []

    def define(self, name: str, parameters: str, result: str = "i64") -> FunctionBuilder:
        self.functions[name] = f = _LinkedFunctionBuilder(Isa(), parameters, result)
        f.linkage = "internal"
        return f

    def define_public(self, suffix: str, parameters: str) -> FunctionBuilder:
        self.public_symbols.append(name := f"{self.library.name}_{suffix}")
        (f := self.define(name, parameters)).linkage = "dso_local"
        return f

    def define_method(self, suffix: str, parameters: str = "") -> LibraryContext:
        """Define a function that takes a context, then `parameters`, and returns a result code."""
        f = self.define_public(suffix, f"p{parameters}")
        return_if(f.parameters[0].is_null(), ResultCode.UNEXPECTED_NULL)
        context = LibraryContext(self, f.parameters[0])
        context.error_message.store(f.constant(0, UINT8))
        return context

    def get_section(self, f: FunctionBuilder, symbol: str) -> Pointer:
        f.declarations[symbol] = f"@{symbol} = external hidden constant [0 x i8]"
        return Pointer(f, f"@{symbol}")


class LibraryContext(RecordPointer):
    """A `NAME_context *`."""

    def __init__(self, module: LibraryModule, base: Pointer) -> None:
        super().__init__(base, ContextRecord)
        self.f, self._module = base.f, module

    @property
    def error_message(self) -> Pointer:
        return self.base + self.error.load()

    def locate_data(self, offset: Pointer) -> Pointer:
        """Return the address in the read-only data whose offset is stored at `offset`."""
        return self._module.get_section(self.f, self._module.data_symbol) + offset.load()

    def get_signature(self) -> RecordPointer:
        return RecordPointer(self.base + self.signature.load(), SignatureRecord)

    def get_variant(self) -> RecordPointer:
        return RecordPointer(self.base + self.get_signature().variant.load(), VariantRecord)

    def get_run_context(self) -> ContextPointer:
        return ContextPointer(self.get_variant().context.load_pointer())

    def get_input(self, index: Vector) -> RecordPointer:
        return index_table(self.base + self.get_signature().tensors.load(), TensorSlot, index)

    def get_output(self, index: Vector) -> RecordPointer:
        return self.get_input(self.get_signature().input_count.load() + index)

    def get_variable(self, index: Vector) -> RecordPointer:
        return index_table(self.base + self.variables.load(), VariableRecord, index)

    def may_alias(self, input_index: Vector, output_index: Vector) -> Vector:
        row = self.locate_data(self.get_variant().may_alias) + output_index * self.get_signature().input_count.load()
        return (row + input_index).load(UINT8) > 0

    @contextmanager
    def loop_over_variants(self) -> Iterator[RecordPointer]:
        """Those of every signature."""
        with self.f.loop(len(self._module.library.variants)) as index:
            yield index_table(self.base + self.variants.load(), VariantRecord, index)

    def fail_if(self, condition: Vector, code: ResultCode, message: str, *arguments: Argument) -> None:
        with self.f.if_then(condition):
            self.fail(code, message, *arguments)

    def fail(self, code: ResultCode, message: str, *arguments: Argument) -> None:
        """Return `code`. `message` is a format for `printf`, in which an integer is `%ld`."""
        format_text(self.error_message, self.f.constant(ERROR_BYTES), message, *arguments)
        emit_return(self.f, code)

    def check_index(self, argument: Vector, count: Vector | int, kind: str) -> Vector:
        """Return a C `int` argument as an int64."""
        index = read_int(argument)
        message = f"{kind} index %ld is out of range [0, %ld)"
        self.fail_if((index < 0) | (index >= count), ResultCode.BAD_DATA, message, index, count)
        return index


def read_int(argument: Vector) -> Vector:
    """The upper half of the register that passes a C `int` is undefined."""
    return argument.cast(INT32).cast(INT64)


def index_table(table: Pointer, layout: type[ctypes.Structure], index: Vector) -> RecordPointer:
    return RecordPointer(table + index * ctypes.sizeof(layout), layout)


def add_text(f: FunctionBuilder, text: str) -> Pointer:
    return f.add_data(text.encode() + b"\0")


def format_text(destination: Pointer, capacity: Vector, template: str, *arguments: Argument) -> Vector:
    """Call `snprintf`, and return the length that the text would have without truncation."""
    f = destination.f
    values = [
        destination,
        capacity,
        add_text(f, template),
        *(f.constant(x) if type(x) is int else x for x in arguments),
    ]
    call = f"call i32 (ptr, i64, ptr, ...) {f.import_symbol('snprintf').name}({', '.join(map(str, values))})"
    return f.emit_value(call, INT32).cast(INT64)
