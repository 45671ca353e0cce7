"""Read-only file mappings that stay valid when the file is truncated or overwritten.

A plain mapping would raise SIGBUS. So the process holds a Linux read lease on the file. The kernel then delays any
writer and signals a watcher thread, which replaces the mapping by a private copy and releases the lease.
"""

import contextlib
import ctypes
import fcntl
import mmap
import os
import signal
import struct
import sys
import threading
import weakref
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from nnjit.support.libc import LIBC
from nnjit.support.locks import COMPILE_LOCK, create_fork_safe_lock
from nnjit.support.memory import get_address

_LEASE_SIGNAL = signal.SIGURG  # ignored by default, and only ever sent to the watcher
_F_SETOWN_EX, _F_OWNER_TID = 15, 0
_MREMAP_MAYMOVE_AND_FIXED = 3
_CHUNK_BYTES = 4 << 20


class FileMapping(mmap.mmap):
    lease_descriptor: int | None = None
    is_file_backed = True

    def __del__(self) -> None:
        if self.lease_descriptor is not None:
            os.close(self.lease_descriptor)

    def to_array(self) -> NDArray[np.uint8]:
        return np.frombuffer(self, np.uint8)

    def evict_pages(self, start: int = 0, nbytes: int | None = None) -> None:
        """Take pages out of this process's resident set. The next access maps them again."""
        with _lock:
            if self.is_file_backed:
                self.madvise(mmap.MADV_DONTNEED, start, len(self) if nbytes is None else nbytes)

    def iterate_chunks(self, stop: int, start: int = 0) -> Iterator[memoryview]:
        """Yield the bytes from `start` to `stop` in pieces, without keeping them resident."""
        for chunk_start in range(start - start % _CHUNK_BYTES, stop, _CHUNK_BYTES):
            yield memoryview(self)[max(chunk_start, start) : min(chunk_start + _CHUNK_BYTES, stop)]
            self.evict_pages(chunk_start, _CHUNK_BYTES)


_lock = create_fork_safe_lock()
_leased_mappings: weakref.WeakValueDictionary[int, FileMapping] = weakref.WeakValueDictionary()
_watchers: list[threading.Thread] = []
_fork_pipe: list[int] = []  # during a fork: the read end and the write end


def map_private_file(descriptor: int) -> FileMapping:
    """Map a file that no other code can reach, such as an unlinked temporary one."""
    return FileMapping(descriptor, 0, prot=mmap.PROT_READ, trackfd=False)


def map_with_lease(descriptor: int) -> FileMapping | None:
    """Return None if the system grants no lease on the file, which must be open for reading only."""
    if sys.platform != "linux":
        return None
    with _lock:
        try:
            mapping = map_private_file(descriptor)
            mapping.lease_descriptor = os.dup(descriptor)
            _acquire_lease(mapping.lease_descriptor)
        except OSError, RuntimeError, ValueError:  # no lease, no thread, or an empty file
            return None
        if os.fstat(descriptor).st_size != len(mapping):
            return None
        _leased_mappings[id(mapping)] = mapping
        return mapping


def _acquire_lease(descriptor: int) -> None:
    if not _watchers:
        watcher = threading.Thread(target=_watch_leases, name="nnjit-lease-watcher", daemon=True)
        signal_mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # the watcher inherits it
        try:
            watcher.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, signal_mask)
        _watchers.append(watcher)
    fcntl.fcntl(descriptor, fcntl.F_SETSIG, _LEASE_SIGNAL)
    fcntl.fcntl(descriptor, _F_SETOWN_EX, struct.pack("ii", _F_OWNER_TID, _watchers[0].native_id))
    fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)


def _watch_leases() -> None:
    while True:
        signal.sigwait([_LEASE_SIGNAL])
        _release_broken_leases()


def _release_broken_leases() -> None:
    with _lock:
        for mapping in list(_leased_mappings.values()):
            assert mapping.lease_descriptor is not None
            if fcntl.fcntl(mapping.lease_descriptor, fcntl.F_GETLEASE) != fcntl.F_RDLCK:
                _replace_with_private_copy(mapping)
                with contextlib.suppress(OSError):  # the lease has expired
                    fcntl.fcntl(mapping.lease_descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)


def _replace_with_private_copy(mapping: FileMapping) -> None:
    copy = _map_raw(len(mapping), mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
    ctypes.memmove(copy, get_address(mapping.to_array()), len(mapping))
    _move_pages(copy, mapping)
    mapping.is_file_backed = False
    del _leased_mappings[id(mapping)]


def _map_raw(nbytes: int, protection: int, flags: int, descriptor: int) -> int:
    function = LIBC["mmap"]
    function.restype = ctypes.c_ssize_t
    address: int = function(None, ctypes.c_size_t(nbytes), protection, flags, descriptor, ctypes.c_long(0))
    if address == -1:
        raise MemoryError(f"cannot map {nbytes} bytes")
    return address


def _move_pages(source_address: int, mapping: FileMapping) -> None:
    """Replace the pages of `mapping` atomically, so that running kernels are not disturbed."""
    nbytes, destination = ctypes.c_size_t(len(mapping)), ctypes.c_void_p(get_address(mapping.to_array()))
    LIBC.mremap(ctypes.c_void_p(source_address), nbytes, nbytes, _MREMAP_MAYMOVE_AND_FIXED, destination)


def _prepare_fork() -> None:
    """Keep the watcher from releasing a lease until the child no longer depends on it."""
    COMPILE_LOCK.acquire()  # first, because a thread that holds it may take `_lock`
    _lock.acquire()
    if _leased_mappings:
        _fork_pipe.extend(os.pipe())


def _wait_for_child_leases() -> None:
    try:
        if _fork_pipe:
            os.close(_fork_pipe.pop())
            os.read(_fork_pipe[0], 1)  # returns when the child closes its write end, or exits
    finally:
        _finish_fork()


def _finish_fork() -> None:
    while _fork_pipe:
        os.close(_fork_pipe.pop())
    _lock.release()
    COMPILE_LOCK.release()


def _renew_leases_in_child() -> None:
    """A lease belongs to an open file description, which the child shares with its parent. So it needs its own."""
    _watchers.clear()
    for mapping in list(_leased_mappings.values()):
        inherited = mapping.lease_descriptor
        assert inherited is not None
        try:
            mapping.lease_descriptor = descriptor = os.open(f"/proc/self/fd/{inherited}", os.O_RDONLY)
            os.close(inherited)
            _acquire_lease(descriptor)
            _move_pages(_map_raw(len(mapping), mmap.PROT_READ, mmap.MAP_SHARED, descriptor), mapping)
        except OSError, RuntimeError:
            _replace_with_private_copy(mapping)


os.register_at_fork(before=_prepare_fork, after_in_parent=_wait_for_child_leases, after_in_child=_renew_leases_in_child)
os.register_at_fork(after_in_child=_finish_fork)
