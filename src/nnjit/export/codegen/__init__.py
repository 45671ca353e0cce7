"""Generates the `NAME_*` functions of an exported library, in one object file with the runtime library."""

from nnjit.compiler.llvm.emission import emit_object, format_module
from nnjit.compiler.runtime_library import define_runtime_functions
from nnjit.export.codegen import errors, lifecycle, running, shapes
from nnjit.export.codegen.module import LibraryModule
from nnjit.export.elf import Member, Rope, create_archive, create_object
from nnjit.export.layout import Layout


def create_static_library(layout: Layout) -> Rope:
    module, functions = LibraryModule(layout), Rope()
    define_runtime_functions(module)
    for part in (errors, lifecycle, shapes, running):
        part.define_functions(module)
    functions.append(emit_object(format_module(module.functions), module.target, removes_unused_functions=True))
    model = create_object(module.target.architecture, module.code_symbol, layout.code, module.data_symbol, layout.data)
    return create_archive(
        {
            "functions.o": Member(functions, module.public_symbols),
            "model.o": Member(model, [module.code_symbol, module.data_symbol]),
        }
    )
