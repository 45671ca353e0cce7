"""The machine that this process runs on: its runtime library and its targets."""

import importlib
import os
import platform
import sys
from collections.abc import Callable
from functools import cache

from nnjit.artifact.serialization import ArchiveReader, ArchiveWriter
from nnjit.artifact.target import ISA_LEVELS, Target
from nnjit.ir import Array
from nnjit.jit.cache import Cache, make_key
from nnjit.jit.loader import CodeImage
from nnjit.runtime.library import RuntimeLibrary
from nnjit.support.compiling import enter_compiler
from nnjit.support.cores import start_thread
from nnjit.support.errors import InputError, UnsupportedError

_COMPILER_MODULES = "nnjit.compiler.stages", "nnjit.compiler.pipeline"

_libraries: list[RuntimeLibrary] = []
_stored_directories: set[object] = set()
_images: dict[str, CodeImage] = {}


def get_baseline_target() -> Target:
    architecture = {"arm64": "aarch64"}.get(machine := platform.machine(), machine)
    if architecture not in ISA_LEVELS:
        raise UnsupportedError(f"nnjit generates no code for the architecture {machine!r}; use backend='reference'")
    return Target(architecture, system="darwin" if sys.platform == "darwin" else "linux-gnu")


def get_runtime_library(disk_cache: Cache = Cache(None)) -> RuntimeLibrary:  # noqa: B008
    if not _libraries or disk_cache.directory not in _stored_directories:
        image = load_or_compile_image("runtime library", disk_cache, _compile_runtime_library)
        if not _libraries:
            _libraries.append(RuntimeLibrary(image))  # if threads race, all use the first
        _stored_directories.add(disk_cache.directory)
    return _libraries[0]


def copy_array(array: Array) -> Array:
    """Use the runtime library's faster copy if a model has loaded it. A copy alone does not repay loading it."""
    copy: Array = _libraries[0].copy_array(array) if _libraries else array.copy()
    return copy


def _compile_runtime_library(target: Target) -> CodeImage:
    from nnjit.compiler.runtime_library import compile_runtime_library

    # The cache is cold, so the rest of the compiler is about to be needed. Import it while LLVM works.
    importer = start_thread(lambda: list(map(importlib.import_module, _COMPILER_MODULES)), "nnjit-import")
    try:
        return compile_runtime_library(target)
    finally:
        if importer:
            importer.join()


def load_or_compile_image(name: str, disk_cache: Cache, compile_image: Callable[[Target], CodeImage]) -> CodeImage:
    """Return code that is the same for every model, and make sure that `disk_cache` has it."""
    target = get_baseline_target()
    if (content := disk_cache.read(key := make_key(name, target))) is not None:
        return _images.setdefault(name, (reader := ArchiveReader(content)).read_code(reader.header))
    if name not in _images:
        with enter_compiler():
            _images[name] = _images.get(name) or compile_image(target)
    writer = ArchiveWriter()
    disk_cache.write(key, writer.finish(writer.add_code(_images[name])))
    return _images[name]


@cache
def detect_supported_targets() -> dict[str, Target]:
    """Return the targets that this processor runs, by the name of their instruction set, best first."""
    return get_baseline_target().list_supported_targets(get_runtime_library().read_cpu_words())


def select_host_target() -> Target:
    """Return the best target, unless NNJIT_ISA names a lower one."""
    targets = detect_supported_targets()
    name = os.environ.get("NNJIT_ISA") or next(iter(targets))
    if name not in targets:
        raise InputError(f"NNJIT_ISA is {name!r}, but this processor runs only {', '.join(targets)}")
    return targets[name]
