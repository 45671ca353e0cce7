"""The variables that a model carries from run to run."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from nnjit.runtime.entry import NativeEntry
from nnjit.support.locks import create_fork_safe_lock

type StateEntries = dict[Hashable, Any]


class State:
    """It owns its arrays, which compiled code updates in place. Hold `lock` to use them."""

    def __init__(self) -> None:
        self.lock = create_fork_safe_lock()
        self.active_fast_path: NativeEntry | None = None  # it may update the arrays without the lock
        self._entries: StateEntries | None = None

    def get_entries(self, create_initial_entries: Callable[[], StateEntries]) -> StateEntries:
        """Return the live entries, once any run through the native entry has ended."""
        self._invalidate_fast_path()
        if self._entries is None:
            self._entries = copy_entries(create_initial_entries())
        return self._entries

    def replace_entries(self, entries: Mapping[Hashable, Any] | None) -> None:
        """None returns to the initial values."""
        with self.lock:
            self._invalidate_fast_path()
            self._entries = None if entries is None else copy_entries(entries)

    def _invalidate_fast_path(self) -> None:
        if self.active_fast_path:
            self.active_fast_path.invalidate_fast_path(should_wait=True)
            self.active_fast_path = None


def copy_entries(entries: Mapping[Hashable, Any]) -> StateEntries:
    return {key: x.copy() if isinstance(x, np.ndarray) else x for key, x in entries.items()}
