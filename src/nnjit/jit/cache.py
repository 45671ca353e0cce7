"""The disk cache of compiled code and packed weights. It is disposable: damage to it only costs time.

An entry is one file: its content, then a checksum of that content and of the entry's key.

A directory with many entries also has a *ledger*, so that `trim` rarely needs to list them. It is an array of int64:
the time of the last listing, the size of each entry that remained, and that of each entry written since.
"""

import contextlib
import hashlib
import os
import stat
import sys
import tempfile
import time
from collections.abc import Buffer, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import platformdirs
import xxhash
from numpy.typing import NDArray

from nnjit.support import limits
from nnjit.support.mapping import FileMapping, map_with_lease
from nnjit.support.memory import allocate_aligned

_SUFFIX = ".nnjit"
_CHECKSUM_BYTES = 16
_MIN_MAPPED_BYTES = 2 << 20  # smaller entries are faster to read
_MIN_COUNTED_BYTES = 256 << 10  # bounds the number of entries too
_LEDGER_NAME = "sizes.nnjit-ledger"
_MIN_LEDGER_ENTRIES = 256  # fewer are listed in 2 ms
_MAX_LEDGER_SECONDS = 24 * 3600  # a ledger omits the partial files of killed processes
_RETAINED_SHARE = 0.9  # of the limit, so that a full cache with a ledger is not listed after each write


def _compute_fingerprint() -> str:
    """Return a hash that changes with nnjit's code, with NumPy's version and with the Python ABI."""
    root = os.path.dirname(os.path.dirname(__file__))  # pathlib would add a tenth to the time of an import
    if archive := getattr(__spec__.loader, "archive", None):
        root = os.path.dirname(archive)
    paths = [archive] if archive else [f"{path}/{name}" for path, _, names in os.walk(root) for name in names]
    files = [
        (path.removeprefix(root), (status := os.stat(path)).st_size, status.st_mtime_ns)
        for path in sorted(paths)
        if "__pycache__" not in path
    ]
    return xxhash.xxh3_128_hexdigest(repr((files, np.__version__, sys.version, sys.abiflags, sys.platform)).encode())


_FINGERPRINT = _compute_fingerprint()


class Usage(NamedTuple):
    directory: Path | None  # None if the user has no home directory
    entries: int
    bytes: int
    limit: int


def get_default_directory() -> Path | None:
    try:
        directory = Path(os.environ.get("NNJIT_CACHE_DIR") or platformdirs.user_cache_path("nnjit"))
    except RuntimeError, KeyError:
        return None
    return None if directory.parts[0].startswith("~") and "NNJIT_CACHE_DIR" not in os.environ else directory


def open_cache(option: bool | str | os.PathLike[str]) -> Cache:
    """Interpret the `cache` argument of `Model.compile`."""
    return Cache(get_default_directory() if option is True else None if option is False else Path(option))


def make_key(*parts: object) -> str:
    return hashlib.sha256(repr((_FINGERPRINT, parts)).encode()).hexdigest()[:40]


class Entry:
    """An open entry. Replacing, truncating or removing its file does not affect it."""

    def __init__(self, key: str, stored: NDArray[np.uint8], mapping: FileMapping | None) -> None:
        self.content, self.mapping = stored[:-_CHECKSUM_BYTES], mapping
        self._key, self._checksum = key, stored[-_CHECKSUM_BYTES:]

    def is_intact(self) -> bool:
        checksum = xxhash.xxh3_128()
        for chunk in self.mapping.iterate_chunks(len(self.content)) if self.mapping else [self.content.data]:
            checksum.update(chunk)
        checksum.update(self._key.encode())
        return checksum.digest() == self._checksum.tobytes()


class Cache:
    """A directory of entries. If `directory` is None, nothing is stored."""

    def __init__(self, directory: Path | None) -> None:
        self.directory = directory

    def open_entry(self, key: str) -> Entry | None:
        """Return an entry whose checksum has not been verified."""
        if self.directory is None:
            return None
        try:
            with open(f"{self.directory}/{key}{_SUFFIX}", "rb", buffering=0) as file:
                status = os.fstat(file.fileno())
                if not _is_private(status) or status.st_size < _CHECKSUM_BYTES:
                    return None
                with contextlib.suppress(OSError):  # a read-only cache is still readable
                    os.utime(file.fileno())
                if status.st_size >= _MIN_MAPPED_BYTES and (mapping := map_with_lease(file.fileno())):
                    return Entry(key, mapping.to_array(), mapping)
                stored, position = allocate_aligned(status.st_size), 0
                while count := file.readinto(stored[position:].data):
                    position += count
                return Entry(key, stored, None) if position == len(stored) else None
        except OSError:
            return None

    def read(self, key: str) -> NDArray[np.uint8] | None:
        """Return the verified content, aligned to a cache line."""
        entry = self.open_entry(key)
        return entry.content if entry and entry.is_intact() else None

    def write(self, key: str, pieces: Iterable[Buffer]) -> None:
        """Store the concatenation of `pieces`. Readers see all of it or none. Call `trim` after a series of writes."""
        with contextlib.suppress(OSError), contextlib.closing(EntryWriter(self)) as writer:
            for piece in pieces:
                writer.append(piece)
            writer.commit(key)

    def trim(self, limit: int | None = None) -> None:
        """Remove the least recently used entries, and any single one that exceeds the limit."""
        if self.directory is None:
            return
        capacity, ledger = limits.CACHE_BYTES.value if limit is None else limit, self.directory / _LEDGER_NAME
        min_bytes = max(min(_MIN_COUNTED_BYTES, capacity // 1024), 1)
        if limit is None and (sizes := _read_ledger(ledger)) is not None and sizes.clip(min_bytes).sum() <= capacity:
            return
        entries = sorted(_list_entries(self.directory), reverse=True)
        remaining_bytes, retained_sizes = capacity, list[int]()
        for _, nbytes, path in entries:
            counted_bytes = max(nbytes, min_bytes)
            if counted_bytes <= capacity:
                remaining_bytes -= counted_bytes
            reserve = capacity * (1 - _RETAINED_SHARE) if len(retained_sizes) >= _MIN_LEDGER_ENTRIES else 0
            if counted_bytes > capacity or remaining_bytes < reserve:
                with contextlib.suppress(OSError):
                    os.unlink(path)
            else:
                retained_sizes.append(nbytes)
        with contextlib.suppress(OSError):
            ledger.unlink(missing_ok=True)
            if len(retained_sizes) >= _MIN_LEDGER_ENTRIES:
                _append_to_ledger(ledger, [int(time.time()), *retained_sizes], os.O_CREAT | os.O_EXCL)


class EntryWriter:
    """Streams an entry to a temporary file. Every method may raise OSError."""

    def __init__(self, cache: Cache) -> None:
        if cache.directory is None:
            raise FileNotFoundError("there is no cache directory")
        cache.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._directory = cache.directory
        descriptor, self.path = tempfile.mkstemp(_SUFFIX, "partial-", cache.directory)
        self.file = open(descriptor, "r+b", buffering=0)  # noqa: SIM115 - `close` closes it
        self.checksum = xxhash.xxh3_128()
        self.nbytes = 0

    def append(self, piece: Buffer) -> None:
        """If this fails, the first `nbytes` of the file are still valid."""
        self._write(piece)
        self.checksum.update(memoryview(piece))
        self.nbytes += memoryview(piece).nbytes

    def commit(self, key: str) -> None:
        checksum = self.checksum.copy()
        checksum.update(key.encode())
        self._write(checksum.digest())
        self.file.truncate()
        os.replace(self.path, f"{self._directory}/{key}{_SUFFIX}")
        with contextlib.suppress(OSError):  # a small cache has no ledger
            _append_to_ledger(self._directory / _LEDGER_NAME, [self.nbytes + _CHECKSUM_BYTES])

    def close(self) -> None:
        self.file.close()
        Path(self.path).unlink(missing_ok=True)

    def _write(self, piece: Buffer) -> None:
        self.file.seek(self.nbytes)
        remaining = memoryview(piece).cast("B")
        while remaining:
            remaining = remaining[self.file.write(remaining) :]


def info() -> Usage:
    """Return the size of the default cache."""
    entries = _list_entries(directory := get_default_directory())
    return Usage(directory, len(entries), sum(nbytes for _, nbytes, _ in entries), limits.CACHE_BYTES.value)


def clear() -> None:
    """Remove nnjit's entries from the default cache, and no other files."""
    Cache(get_default_directory()).trim(0)


def _is_private(status: os.stat_result) -> bool:
    """Entries are run as machine code, so one that another user could have written is ignored."""
    return status.st_uid == os.geteuid() and stat.S_ISREG(status.st_mode) and not status.st_mode & 0o022


def _read_ledger(path: Path) -> NDArray[np.float64] | None:
    """Return the sizes, unless the ledger is missing, damaged or expired. As floats, their sum cannot wrap."""
    try:
        numbers = np.frombuffer(path.read_bytes(), np.int64).astype(np.float64)
    except OSError, ValueError:
        return None
    is_valid = len(numbers) > _MIN_LEDGER_ENTRIES and 0 <= time.time() - numbers[0] < _MAX_LEDGER_SECONDS
    return numbers[1:] if is_valid else None


def _append_to_ledger(path: Path, numbers: list[int], flags: int = 0) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW | flags, 0o600)
    with open(descriptor, "wb", buffering=0) as file:
        file.write(np.array(numbers, np.int64).data)


def _list_entries(directory: Path | None) -> list[tuple[float, int, str]]:
    """Return each entry's modification time, size and path."""
    entries = []
    with contextlib.suppress(OSError):
        for entry in list(os.scandir(directory)) if directory else ():
            with contextlib.suppress(FileNotFoundError):  # another process may be trimming too
                if entry.name.endswith(_SUFFIX):
                    entries.append(((status := entry.stat()).st_mtime, status.st_size, entry.path))
    return entries
