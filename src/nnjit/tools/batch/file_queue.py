"""Finds a batch's input files, and tracks those that are still to be processed."""

import fnmatch
import glob
import os
import sqlite3
from collections.abc import Iterable, Iterator

from nnjit.tools.options import FilePath


def is_pattern(source: FilePath) -> bool:
    return glob.has_magic(os.fspath(source)) and not os.path.exists(source)


def find_files(source: FilePath) -> Iterator[str]:
    """Yield the file `source`, the files under that directory, or those that match that pattern, except hidden ones."""
    if is_pattern(source):
        directory_pattern, name_pattern = os.path.split(source)
        if name_pattern == "**":
            directory_pattern, name_pattern = os.path.join(directory_pattern, name_pattern), "*"
        for directory in glob.iglob(os.path.join(directory_pattern or os.curdir, ""), recursive=True):
            for entry in _scan_visible_entries(directory):
                if fnmatch.fnmatch(entry.name, name_pattern) and os.path.isfile(entry):
                    yield entry.path
    elif os.path.isdir(source):
        for entry in _scan_visible_entries(source):
            if entry.is_dir(follow_symlinks=False):
                yield from find_files(entry.path)
            elif os.path.isfile(entry) or not os.path.exists(entry):  # a broken link is reported; a pipe would block
                yield entry.path
    else:
        yield os.fspath(source)


def _scan_visible_entries(directory: FilePath) -> Iterator[os.DirEntry[str]]:
    with os.scandir(directory) as entries:  # glob and os.walk would hold all of a directory's names in memory
        yield from (entry for entry in entries if not entry.name.startswith("."))


class PendingFiles:
    """A sorted set of absolute paths. It is stored in a temporary database, so that its memory use is constant."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._database = sqlite3.connect("")
        self._database.execute("CREATE TABLE files (path BLOB PRIMARY KEY) WITHOUT ROWID")
        self._database.executemany("INSERT OR IGNORE INTO files VALUES (?)", map(_encode_path, paths))

    def discard(self, path: FilePath) -> None:
        self._database.execute("DELETE FROM files WHERE path = ?", _encode_path(path))

    def __contains__(self, path: FilePath) -> bool:
        return self._database.execute("SELECT 1 FROM files WHERE path = ?", _encode_path(path)).fetchone() is not None

    def __len__(self) -> int:
        return int(self._database.execute("SELECT count(*) FROM files").fetchone()[0])

    def __iter__(self) -> Iterator[str]:
        return (os.fsdecode(path) for (path,) in self._database.execute("SELECT path FROM files ORDER BY path"))

    def close(self) -> None:
        self._database.close()


def _encode_path(path: FilePath) -> tuple[bytes]:
    return (os.fsencode(os.path.abspath(path)),)
