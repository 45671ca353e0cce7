"""Locks that survive a fork, which copies a lock's state but not the thread that holds it."""

import os
import threading
import weakref
from typing import Any

COMPILE_LOCK = threading.RLock()
"""Held while a model is parsed or compiled, and never by a run of compiled code. A fork waits for it."""

_fork_safe_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def create_fork_safe_lock() -> threading.RLock:
    """Return a lock that a fork does not wait for, and that is free in the child.

    The data that it guards must therefore be consistent between any two statements.
    """
    lock = threading.RLock()
    _fork_safe_locks.add(lock)
    return lock


def _release_locks_in_child() -> None:
    COMPILE_LOCK.release()
    for lock in _fork_safe_locks:
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()


os.register_at_fork(
    before=COMPILE_LOCK.acquire, after_in_parent=COMPILE_LOCK.release, after_in_child=_release_locks_in_child
)
