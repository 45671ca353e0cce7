"""Compiles LLVM IR to an ELF object file."""

import ctypes
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import llvmlite.binding as llvm
from llvmlite.binding import ffi

from nnjit.artifact.target import Target
from nnjit.compiler.llvm.builder import FunctionBuilder

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
llvm.initialize_native_asmparser()

LLVM_VERSION = llvm.llvm_version_info


# llvmlite serialises its calls by one lock. Code generation needs none, given a context and a machine of its own.
_emit_to_memory = getattr(locked := ffi.lib.LLVMPY_TargetMachineEmitToMemory, "_cfn", locked)
_idle_machines: dict[tuple[Target, int], list[Any]] = {}


def format_module(functions: Mapping[str, FunctionBuilder]) -> str:
    declarations = {
        name: text for f in functions.values() for name, text in f.declarations.items() if name not in functions
    }
    bodies = [f.format_text(name) for name, f in functions.items()]
    return "\n".join([*declarations.values(), *bodies, 'attributes #0 = { nounwind "no-builtins" }\n'])


def emit_object(
    source: str, target: Target, optimization_level: int = 2, removes_unused_functions: bool = False
) -> bytes:
    """Threads run it in parallel."""
    with (
        _borrow_target_machine(target, optimization_level) as machine,
        _parse_module(source, machine, removes_unused_functions) as module,
        ffi.OutputString() as message,
    ):
        if not (buffer := _emit_to_memory(machine, module, True, message)):
            raise RuntimeError(str(message))
    code = ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
    ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
    return code


def emit_assembly(source: str, target: Target) -> str:
    with _borrow_target_machine(target, 2) as machine, _parse_module(source, machine) as module:
        return str(machine.emit_assembly(module))


@contextmanager
def _parse_module(source: str, machine: Any, removes_unused_functions: bool = False) -> Iterator[Any]:
    """Each module has its own context, since LLVM frees constants only with their context."""
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        # Kernels are written as they should run, so the only pass needed promotes their variables to registers.
        with llvm.create_new_module_pass_manager() as passes, llvm.create_pipeline_tuning_options() as options:
            passes.add_sroa_pass()
            if removes_unused_functions:
                passes.add_global_dead_code_eliminate_pass()
            with llvm.create_pass_builder(machine, options) as builder:
                passes.run(module, builder)
        yield module


@contextmanager
def _borrow_target_machine(target: Target, optimization_level: int) -> Iterator[Any]:
    idle = _idle_machines.setdefault((target, optimization_level), [])
    try:
        machine = idle.pop()
    except IndexError:
        # The loader reads only ELF. Such code also runs on macOS, which reserves x18.
        system = "linux-gnu" if target.system == "darwin" else target.system
        reserved = ["reserve-x18"] if (target.architecture, target.system) == ("aarch64", "darwin") else []
        machine = llvm.Target.from_triple(f"{target.architecture}-unknown-{system}").create_target_machine(
            features=",".join(f"+{feature}" for feature in [*target.features, *reserved]),
            opt=optimization_level,
            reloc="pic",
            codemodel="small",
        )
    yield machine
    idle.append(machine)
