"""Generates the runtime library: the native code that is the same for every model."""

from nnjit.artifact.target import Target
from nnjit.compiler.llvm.builder import FunctionBuilder
from nnjit.compiler.llvm.emission import emit_object, format_module
from nnjit.compiler.llvm.linker import Linker
from nnjit.compiler.runtime_library import (
    contexts,
    interpreter,
    processor,
    python_copies,
    python_entry,
    python_run_into,
    thread_pool,
)
from nnjit.compiler.runtime_library.module import RuntimeModule
from nnjit.jit.loader import CodeImage

__all__ = [
    "RuntimeModule",
    "compile_runtime_library",
    "create_runtime_module",
    "define_runtime_functions",
    "link_functions",
]


def define_runtime_functions(module: RuntimeModule) -> None:
    """Define the functions that run a plan. They need only the C library, and only the baseline instruction set."""
    for part in (processor, thread_pool, interpreter, contexts):
        part.define_functions(module)


def create_runtime_module(target: Target) -> RuntimeModule:
    define_runtime_functions(module := RuntimeModule(target))
    return module


def compile_runtime_library(target: Target) -> CodeImage:
    """Return the runtime library with its entry points for this build of Python."""
    module = create_runtime_module(target)
    for part in (python_entry, python_run_into, python_copies):
        part.define_functions(module)
    return link_functions(module.functions, module.target)


def link_functions(functions: dict[str, FunctionBuilder], target: Target) -> CodeImage:
    linker = Linker()
    return linker.finish(linker.add_object(emit_object(format_module(functions), target, optimization_level=1)))
