"""Links the shared library with the tools that are installed."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

from nnjit.artifact.target import Target
from nnjit.export.elf import Rope, create_object
from nnjit.export.files import write_file
from nnjit.export.targets import format_triple
from nnjit.support.errors import Error

_ANDROID_PAGE_BYTES = 16 << 10


def list_linkers(target: Target) -> list[str]:
    """Return the programs that can link for `target`, best first.

    For glibc, the C compiler's driver knows the library, and so its symbol versions. Android needs only a linker.
    """
    is_native = sys.platform == "linux" and platform.machine() == target.architecture
    if target.system == "linux-android":
        return ["ld.lld", "aarch64-linux-gnu-ld", *["ld"] * is_native]
    return [f"{format_triple(target)}-gcc", *["cc"] * is_native]


def find_linker(target: Target) -> str | None:
    path = next(filter(None, map(shutil.which, list_linkers(target))), None)
    return path and os.path.abspath(path)


def link_shared_library(linker: str, target: Target, archive: Path, library: Path) -> None:
    """Both files are in one temporary directory."""
    flags = ["-soname", library.name, "-z", "text", "-z", "noexecstack", "-z", "relro", "-z", "now", "--build-id"]
    flags += ["--whole-archive", archive.name, "--no-whole-archive"]
    if target.system == "linux-android":
        flags += ["-z", f"max-page-size={_ANDROID_PAGE_BYTES}", "--hash-style=both"]
        flags += ["--no-as-needed", _link_libc_stub(linker, target, library.parent)]
    else:
        flags = ["-nostartfiles", "-pthread", f"-Wl,{','.join(flags)},--no-undefined"]
    _run_linker([linker, "-shared", "-o", library.name, *flags], library.parent)


def _link_libc_stub(linker: str, target: Target, directory: Path) -> str:
    """Return an empty library, whose only effect is that the dynamic section names Android's C library."""
    write_file(
        directory / "stub.o", create_object(target.architecture, "stub.code", Rope(), "stub.data", Rope()).pieces
    )
    _run_linker([linker, "-shared", "-soname", "libc.so", "-o", "stub.so", "stub.o"], directory)
    return "stub.so"


def _run_linker(command: list[str], directory: Path) -> None:
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True, errors="replace")
    if process.returncode:
        raise Error(
            f"{command[0]} exited with status {process.returncode}; the static library needs no linker, so pass "
            f"shared=False or --no-shared to export only that:\n{process.stderr}"
        )
