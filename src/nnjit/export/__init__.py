"""Compiles a model ahead of time to a C library that needs neither Python nor LLVM."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from nnjit.artifact.weights import WeightStores
from nnjit.compiler.options import CompileOptions
from nnjit.export import files, linking, sources
from nnjit.export.codegen import create_static_library
from nnjit.export.layout import Layout
from nnjit.export.library import Library, ShapeMapping, compile_library, resolve_input_shapes
from nnjit.export.targets import select_targets
from nnjit.ir.program import Program
from nnjit.jit.cache import Cache
from nnjit.support.errors import InputError

__all__ = ["ExportResult", "export_library"]

_MAX_THREADS = 256


class ExportResult(NamedTuple):
    paths: tuple[Path, ...]
    notes: tuple[str, ...]
    """The processor that the library needs, the sizes that it accepts, and why a file was left out."""


def export_library(
    programs: Mapping[str, Program],
    weight_stores: WeightStores,
    directory: str | os.PathLike[str],
    name: str,
    *,
    triple: str | None,
    cpus: Sequence[str],
    shapes: ShapeMapping,
    example_shapes: ShapeMapping,
    options: CompileOptions,
    links_shared_library: bool,
) -> ExportResult:
    """Export `programs`, by signature key."""
    sources.check_name(name)
    if options.thread_count > _MAX_THREADS:
        raise InputError(f"threads must be at most {_MAX_THREADS}, not {options.thread_count}")
    targets, input_shapes = select_targets(triple, cpus), resolve_input_shapes(programs, shapes, example_shapes)
    output_directory, names = Path(directory), [f"{name}.h", f"lib{name}.a", f"lib{name}.so", f"{name}.py"]
    if output_directory.exists() and not output_directory.is_dir():
        raise InputError(f"the output directory {output_directory} is a file")
    for file_name in names:
        files.check_replaceable(output_directory / file_name)
    with files.stage_files(output_directory, names) as staging:
        # The store is new, so that no earlier compilation affects the files. It packs to disk, not to memory.
        weights = weight_stores.create_store(Cache(staging / "weights"))
        layout = Layout(compile_library(name, programs, input_shapes, weights, targets, options))
        notes = list(_describe_restrictions(layout.library))
        header, archive, shared_library, module = (staging / file_name for file_name in names)
        files.write_file(header, [sources.render_source("header.h.jinja", layout)])
        files.write_file(module, [sources.render_source("module.py.jinja", layout)])
        files.write_file(archive, create_static_library(layout).pieces)
        if links_shared_library and (linker := linking.find_linker(targets[0])):
            linking.link_shared_library(linker, targets[0], archive, shared_library)
        elif links_shared_library:
            linkers = " or ".join(linking.list_linkers(targets[0]))
            notes.append(f"{shared_library.name}, which {module.name} needs, was not written: install {linkers}")
    return ExportResult(tuple(path for x in names if (path := output_directory / x).exists()), tuple(notes))


def _describe_restrictions(library: Library) -> Iterator[str]:
    yield f"the library runs on {sources.describe_processor(library)}"
    for signature in library.signatures:
        prefix = f"signature {signature.key!r}: " if len(library.signatures) > 1 else ""
        for index, tensor in enumerate(signature.inputs):
            if tensor.shape != tensor.default_shape:
                default = (
                    "has no default" if tensor.default_shape is None else f"is {list(tensor.default_shape)} by default"
                )
                yield f"{prefix}input {index} is {sources.format_tensor_type(tensor)}, and its shape {default}"
        if signature.shape_conditions:
            yield f"{prefix}the library accepts only shapes with {signature.shape_conditions}"
        if signature.data_conditions:
            yield f"{prefix}a run fails unless {signature.data_conditions}"
