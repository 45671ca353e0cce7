"""A module of runtime functions under construction."""

import dataclasses

from nnjit.artifact.target import Target
from nnjit.compiler.llvm.builder import FunctionBuilder, Pointer, Vector
from nnjit.compiler.llvm.isa import Isa
from nnjit.ir import INT32, INT64

type Argument = Vector | Pointer | int


class RuntimeModule:
    def __init__(self, target: Target) -> None:
        self.target = dataclasses.replace(target, isa="generic", optional_features=())
        self.functions: dict[str, FunctionBuilder] = {}

    def define(self, name: str, parameters: str, result: str = "i64") -> FunctionBuilder:
        self.functions[name] = FunctionBuilder(Isa(), parameters, result)
        return self.functions[name]

    def read_clock(self, f: FunctionBuilder) -> Vector:
        """Return monotonic nanoseconds."""
        timespec = f.allocate_stack(16)
        call_external(f, "clock_gettime", 6 if self.target.system == "darwin" else 1, timespec)
        return timespec.load() * 10**9 + (timespec + 8).load()


def call(f: FunctionBuilder, function: str | Pointer, *arguments: Argument) -> Vector:
    """Call a function of the module. Both ABIs pass and return pointers and integers in the same registers."""
    return f.call(function, INT64, 1, *[f.constant(x) if isinstance(x, int) else x for x in arguments])


def call_external(f: FunctionBuilder, name: str, *arguments: Argument) -> Vector:
    return call(f, f.import_symbol(name), *arguments)


def has_failed(error_code: Vector) -> Vector:
    """Return whether the result of a C function that returns an `int` is non-zero."""
    return ~error_code.cast(INT32).equal(0)


def store_fields(*assignments: tuple[Pointer, Argument]) -> None:
    for field, value in assignments:
        field.store(field.f.constant(value) if isinstance(value, int) else value)


def return_if(condition: Vector, result: Argument) -> None:
    f = condition.f
    with f.if_then(condition):
        emit_return(f, result)


def emit_return(f: FunctionBuilder, result: Argument = 0) -> None:
    f.emit_return(
        f.constant(result) if isinstance(result, int) else result.address() if isinstance(result, Pointer) else result
    )
