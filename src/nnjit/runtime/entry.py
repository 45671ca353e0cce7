"""The native entry of a compiled model: a built-in function that repeats the last kind of run without Python."""

import ctypes
import os
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nnjit.artifact.runtime_abi import EntrySlot
from nnjit.ir import Array, Shape
from nnjit.runtime.context import RunContext, ShapeMismatchError
from nnjit.runtime.executable import NativeExecutable
from nnjit.runtime.library import RuntimeLibrary, create_builtin
from nnjit.support.memory import get_address


class _EntrySelf(tuple[Any, ...]):
    """A built-in method pickles as an attribute of its `self`, so this pickles as the compiled model."""

    def __reduce__(self) -> Any:
        return self[2]


class _Installed(NamedTuple):
    executable: NativeExecutable
    context: RunContext
    state_arrays: Sequence[Array]  # the context has their addresses


class NativeEntry:
    def __init__(self, library: RuntimeLibrary) -> None:
        self.library = library
        self._memory = np.zeros(ctypes.sizeof(EntrySlot), np.uint8)
        self.slot_address = get_address(self._memory)
        self._slot = EntrySlot.from_address(self.slot_address)
        self._installed: _Installed | None = None
        # It takes a tuple of all inputs and one of all outputs. It returns False if Python must take the run.
        self.try_run_into: Callable[[tuple[object, ...], tuple[object, ...]], bool] = create_builtin(
            library.try_run_into_method, self._memory
        )
        # It takes the inputs, and returns whether the installed plan accepts them. It runs no kernel.
        self.try_prepare: Callable[..., bool] = create_builtin(library.try_prepare_method, self._memory)
        _entries.add(self)

    def create_function(self, fallback: Callable[..., Any], reduce_value: tuple[Any, ...]) -> Callable[..., Any]:
        """`fallback` must keep this entry alive. It gets each call that the installed context cannot complete."""
        entry_self = _EntrySelf((fallback, self._memory, reduce_value))
        return create_builtin(self.library.run_method, entry_self)

    def install_fast_path(
        self, executable: NativeExecutable, context: RunContext, state_arrays: Sequence[Array]
    ) -> None:
        """Take ownership of `context`, which has just run. If the entry is in use, release the context instead."""
        if self.library.try_lock(self.slot_address):
            self._replace_and_unlock(_Installed(executable, context, state_arrays))
        else:
            executable.release_context(context)

    def infer_output_shapes(self, input_shapes: Sequence[Shape]) -> list[Shape | None] | None:
        """Prepare the installed context for these shapes, and leave it installed. Return None if that fails."""
        if not self.library.try_lock(self.slot_address):
            return None
        try:
            if not self._installed or self._installed.executable.specialized_contents:
                return None
            return self._installed.executable.infer_output_shapes(self._installed.context, input_shapes)
        except ShapeMismatchError, MemoryError:
            return None
        finally:
            self.library.unlock(self.slot_address)

    def invalidate_fast_path(self, should_wait: bool) -> None:
        """Return the installed context to its executable. Without `should_wait`, do nothing if a run has it."""
        while self._installed:
            if self.library.try_lock(self.slot_address):
                self._replace_and_unlock(None)
            elif should_wait:
                time.sleep(0)
                continue
            return

    def _replace_and_unlock(self, new: _Installed | None) -> None:
        try:
            self._slot.binding = 0
            old, self._installed = self._installed, new
            if new:
                self._slot.argument_count = len(new.executable.artifact.inputs) - len(new.state_arrays)
                self._slot.binding = new.context.binding_address
        finally:
            self.library.unlock(self.slot_address)
        if old:
            old.executable.release_context(old.context)

    def _reset_in_child(self) -> None:
        """A run that another thread had started never ends in the child, so its context is abandoned."""
        if self._slot.lock:
            self._slot.binding, self._slot.lock, self._installed = 0, 0, None


_entries: weakref.WeakSet[NativeEntry] = weakref.WeakSet()


def _reset_entries_in_child() -> None:
    for entry in _entries:
        entry._reset_in_child()


os.register_at_fork(after_in_child=_reset_entries_in_child)
