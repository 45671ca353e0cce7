"""Writes the files of an export: all of them or none, and never over a file that is not from an export."""

import contextlib
import mmap
import os
import tempfile
from collections.abc import Buffer, Iterable, Iterator
from pathlib import Path

from nnjit.export.elf import ARCHIVE_MAGIC, ELF_MAGIC
from nnjit.export.layout import MARKER
from nnjit.support.errors import InputError

_PREFIXES = {".h": f"/* {MARKER}".encode(), ".py": f"# {MARKER}".encode(), ".a": ARCHIVE_MAGIC, ".so": ELF_MAGIC}


def check_replaceable(path: Path) -> None:
    if os.path.lexists(path) and not (path.is_file() and _is_exported(path)):
        raise InputError(
            f"{path} exists and is not from nnjit export; remove it, or choose another directory or library name"
        )


def _is_exported(path: Path) -> bool:
    with path.open("rb") as file:
        if file.read(len(prefix := _PREFIXES[path.suffix])) != prefix:
            return False
        with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
            return content.find(MARKER.encode()) >= 0


def write_file(path: Path, pieces: Iterable[Buffer]) -> None:
    with path.open("wb") as file:
        file.writelines(pieces)


@contextlib.contextmanager
def stage_files(directory: Path, names: Iterable[str]) -> Iterator[Path]:
    """Yield a temporary directory. If the block succeeds, its files with these names replace those in `directory`.

    A file that the block did not write is removed, since it would belong to an earlier export.
    """
    missing_directories = [path for path in (directory, *directory.parents) if not path.exists()]
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".nnjit-export-", dir=directory) as temporary_directory:
            yield (staging := Path(temporary_directory))
            for name in names:
                if (staging / name).exists():
                    (staging / name).replace(
                        directory / name
                    )  # a new inode, since programs may have the old one mapped
                else:
                    (directory / name).unlink(missing_ok=True)
    except BaseException:
        for path in missing_directories:
            with contextlib.suppress(OSError):
                path.rmdir()
        raise
