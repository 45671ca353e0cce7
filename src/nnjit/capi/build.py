"""Builds the shared libraries, with their header and pkg-config file."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import redirect_stdout
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from io import StringIO
from pathlib import Path

from nnjit.capi.header import read_c_source, render_header
from nnjit.nnapi import ResultCode
from nnjit.support.errors import Error


@dataclass(frozen=True)
class _Library:
    name: str
    declarations: str
    """The file that declares its functions."""
    module: str
    """The module whose `install(ffi)` supplies their implementations."""


_NNAPI = _Library("neuralnetworks", "neuralnetworks.h", "nnjit.capi.functions")
_DELEGATE = _Library("nnjit_delegate", "delegate.h", "nnjit.capi.delegate")

_PROTOTYPE = re.compile(r"^(?!typedef)(?P<result>\w[\w *]*?) (?P<name>\w+)\((?P<parameters>[^)]*)\);", re.MULTILINE)

# When Python fails to start, cffi makes every function return 0, which NNAPI's callers would read as NO_ERROR.
_RESULT_WITHOUT_PYTHON = {
    "int": str(ResultCode.OP_FAILED.value),
    "void": "",
    "const char*": '"nnjit could not start Python or import itself; see standard error for the reason"',
}

_PKG_CONFIG = """\
prefix={prefix}
libdir=${{prefix}}/lib
includedir=${{prefix}}/include

Name: neuralnetworks
Description: NNAPI's C interface, run on the CPU by nnjit
Version: {version}
Cflags: -I${{includedir}} -I${{includedir}}/android
Libs: -L${{libdir}} -Wl,-rpath,${{libdir}} -lneuralnetworks
"""


def build(directory: str | os.PathLike[str]) -> list[Path]:
    """Write the libraries, the header and the pkg-config file under `directory`, and return their paths."""
    compiler = _find_toolchain()
    prefix = Path(directory).resolve()
    pkg_config = _PKG_CONFIG.format(prefix=str(prefix).replace(" ", "\\ "), version=version("nnjit"))
    return [
        _compile_library(_NNAPI, compiler, prefix / "lib"),
        _compile_library(_DELEGATE, compiler, prefix / "lib"),
        _write_file(prefix / "include" / "android" / "NeuralNetworks.h", render_header()),
        _write_file(prefix / "lib" / "pkgconfig" / "neuralnetworks.pc", pkg_config),
    ]


def _find_toolchain() -> list[str]:
    """Return the C compiler's command line, or raise an error that says what to install."""
    compiler = shlex.split(os.environ.get("CC") or "cc")
    if sys.platform != "linux":
        raise Error("the C libraries can be built only on Linux")
    if find_spec("cffi") is None:
        raise Error("building the C libraries needs cffi: run pip install cffi")
    if shutil.which(compiler[0]) is None:
        raise Error(f"C compiler {compiler[0]!r} not found: install one (apt install gcc, dnf install gcc) or set CC")
    if not (Path(sysconfig.get_path("include")) / "Python.h").exists():
        raise Error("Python's headers are missing: install them (apt install python3-dev, dnf install python3-devel)")
    if not _get_libpython_path().exists():
        raise Error(
            f"{_get_libpython_path()} is missing: install it (apt install python3-dev, conda install libpython)"
        )
    return compiler


def _get_libpython_path() -> Path:
    return Path(sysconfig.get_config_var("LIBDIR")) / f"libpython{sysconfig.get_config_var('LDVERSION')}.so"


def _compile_library(library: _Library, compiler: list[str], directory: Path) -> Path:
    directory.mkdir(parents=True, exist_ok=True)
    target = directory / f"lib{library.name}.so"
    with tempfile.TemporaryDirectory(dir=directory) as temporary_directory:
        source, built_path = Path(temporary_directory) / "library.c", Path(temporary_directory) / target.name
        _write_source(library, source)
        command = [
            *compiler,
            *("-shared", "-fPIC", "-O1", "-pthread", "-o", str(built_path), str(source)),
            *("-I", sysconfig.get_path("include"), str(_get_libpython_path()), "-ldl"),
            *("-Xlinker", f"-rpath={_get_libpython_path().parent}", f"-Wl,-soname,{target.name}"),
            "-Wl,-z,nodelete",  # An interpreter cannot be unloaded, so dlclose must leave the library in place.
        ]
        process = subprocess.run(command, capture_output=True, text=True)
        if process.returncode:
            raise Error(f"compiling {target.name} failed:\n{process.stderr}")
        built_path.replace(target)  # A new inode, because running programs have the old one mapped.
    return target


def _write_source(library: _Library, path: Path) -> None:
    """Write the C file in which each function calls a Python function of the same name."""
    import cffi

    declarations = read_c_source(library.declarations)
    prototypes = list(_PROTOTYPE.finditer(declarations))
    callbacks = [f"{match['result']} py_{match['name']}({match['parameters']});" for match in prototypes]
    module_name = f"_{library.name}_embedded"
    ffi = cffi.FFI()
    ffi.cdef(_PROTOTYPE.sub("", declarations) + 'extern "Python" {' + "\n".join(callbacks) + "}")
    ffi.embedding_init_code(f"import {module_name}, {library.module}\n{library.module}.install({module_name}.ffi)")
    parts = [
        "#include <stdbool.h>",
        f"#define NNJIT_PYTHON {_render_c_string(sys.executable)}",
        read_c_source("start_python.c"),
        declarations,
        *(f"static {callback}" for callback in callbacks),
        *(_render_forwarder(**match.groupdict()) for match in prototypes),
    ]
    ffi.set_source(module_name, "\n".join(parts))
    with redirect_stdout(StringIO()):
        ffi.emit_c_code(str(path))


def _render_forwarder(result: str, name: str, parameters: str) -> str:
    arguments = [] if parameters == "void" else [parameter.split()[-1] for parameter in parameters.split(",")]
    return (
        f"{result} {name}({parameters}) {{\n"
        f"    if (cffi_start_python() != 0) return {_RESULT_WITHOUT_PYTHON.get(result, '0')};\n"
        f"    {'' if result == 'void' else 'return '}py_{name}({', '.join(arguments)});\n"
        "}"
    )


def _render_c_string(path: str) -> str:
    return '"' + "".join(f"\\{byte:03o}" for byte in os.fsencode(path)) + '"'


def _write_file(path: Path, text: str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path
