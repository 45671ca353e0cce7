"""The contents of a file, which later changes to that file do not affect."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Buffer, Iterator
from typing import BinaryIO

from nnjit.support.mapping import FileMapping, map_private_file, map_with_lease

_MIN_MAPPED_BYTES = 16 << 20

type FileContents = bytes | FileMapping | memoryview


class Snapshot:
    """A large file is mapped, so that its pages need not stay in the resident set."""

    def __init__(
        self, source: bytes | FileMapping, start: int = 0, stop: int | None = None, file_version: tuple[int, ...] = ()
    ) -> None:
        """`file_version` identifies a large file, its last change and this range of it."""
        self._source, self._start, self.file_version = source, start, file_version
        self.data: FileContents = source if (start, stop) == (0, None) else memoryview(source)[start:stop]

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Snapshot:
        with open(path, "rb") as file:
            is_large = (status := os.fstat(file.fileno())).st_size >= _MIN_MAPPED_BYTES
            mapping = (map_with_lease(file.fileno()) or _map_copy(file)) if is_large else None
            version = (status.st_dev, status.st_ino, status.st_ctime_ns) if is_large else ()
            return cls(file.read() if mapping is None else mapping, file_version=version)

    def slice(self, start: int, stop: int) -> Snapshot:
        """Return a range of the contents, without a copy."""
        start, stop = (self._start + min(offset, len(self.data)) for offset in (start, stop))
        return Snapshot(self._source, start, stop, self.file_version and (*self.file_version, start, stop))

    def iterate_chunks(self) -> Iterator[Buffer]:
        if isinstance(self._source, bytes):
            return iter([self.data])
        return self._source.iterate_chunks(self._start + len(self.data), self._start)

    def evict_pages(self) -> None:
        if not isinstance(self._source, bytes):
            self._source.evict_pages()

    def __reduce__(self) -> tuple[type[Snapshot], tuple[bytes]]:
        return Snapshot, (bytes(self.data),)


def _map_copy(file: BinaryIO) -> FileMapping | None:
    """Only a file's owner can get a lease. Return None if there is no room for a copy."""
    with contextlib.suppress(OSError, ValueError), tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(file, copy)
        copy.flush()
        return map_private_file(copy.fileno())
    file.seek(0)
    return None
