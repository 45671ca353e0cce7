"""Reads input files, and keeps output files from overwriting them."""

import io
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nnjit import InputError
from nnjit.ir import Array
from nnjit.tools.options import FilePath


class InMemoryFile(NamedTuple):
    """A file's path and contents. Unlike a path, it can be sent to another machine and cannot change."""

    path: str
    content: bytes


def read_file(path: FilePath) -> InMemoryFile:
    try:
        return InMemoryFile(os.fspath(path), Path(path).read_bytes())
    except OSError as error:
        raise InputError(f"{os.fspath(path)}: {error.strerror}") from error


@contextmanager
def add_error_context(context: str) -> Iterator[None]:
    """Prefix the message of any InputError raised in the block with `context`."""
    try:
        yield
    except InputError as error:
        error.add_context(context)
        raise


def read_arrays(file: InMemoryFile) -> Mapping[str, Array]:
    """Return the arrays of a .npz file by name, or the array of a .npy file under the name arr_0."""
    if not file.content.startswith((b"\x93NUMPY", b"PK")):
        raise InputError("not a NumPy file")
    try:
        loaded = np.load(io.BytesIO(file.content), allow_pickle=False)
        return {"arr_0": loaded} if isinstance(loaded, np.ndarray) else {key: np.asarray(loaded[key]) for key in loaded}
    except Exception as error:  # a corrupt header or archive raises many exception types
        raise InputError(f"NumPy cannot read the file: {error}") from error


def decode_text(content: bytes) -> str:
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"byte {error.start} is not UTF-8; save the file as UTF-8") from None


def split_lines(text: str) -> list[str]:
    """Split at LF, CRLF and CR only. `str.splitlines` also splits at characters that may occur inside a string."""
    lines = re.split(r"\r\n|\r|\n", text)
    return lines if lines[-1] else lines[:-1]


def get_suffix(source: object) -> str:
    """Return the lower-case file suffix, or an empty string if `source` is not a file."""
    path = source.path if isinstance(source, InMemoryFile) else source
    return Path(path).suffix.lower() if isinstance(path, str | os.PathLike) else ""


def check_output_paths(output_paths: Iterable[FilePath | None], input_paths: Iterable[FilePath]) -> None:
    """Raise InputError if an output is the same file as an input or as another output. None is skipped."""
    roles = {identify_file(path): f"the input {os.fspath(path)}" for path in input_paths}
    for path in filter(None, output_paths):
        if os.path.exists(path) and not os.path.isfile(path):  # a device or a pipe has no contents to lose
            continue
        identity = identify_file(path)
        if identity in roles:
            raise InputError(f"writing {os.fspath(path)} would overwrite {roles[identity]}; choose another output path")
        roles[identity] = f"the output {os.fspath(path)}"


def identify_file(path: FilePath) -> tuple[int, int] | str:
    """Return a key that is equal for all symbolic and hard links to one file, which need not exist yet."""
    try:
        status = os.stat(path)
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino
