"""Events: the completion of a computation, or a fence backed by a file descriptor."""

import os
import select
import weakref
from collections.abc import Callable
from concurrent import futures
from functools import partial

from nnjit.capi.errors import BadDataError, OpFailedError


class Event:
    def __init__(self, wait_for_signal: Callable[[], None]) -> None:
        self._wait_for_signal = wait_for_signal
        self.has_failed = False  # whether a wait has ended in an error

    def wait(self) -> None:
        """Block until the event is signalled, and raise the error that it signals, if any."""
        try:
            self._wait_for_signal()
        except Exception:
            self.has_failed = True
            raise


class Completion(Event):
    def __init__(self, future: futures.Future[None]) -> None:
        super().__init__(future.result)
        self._future = future

    def wait_without_raising(self) -> None:
        """Block until the computation has stopped accessing the caller's memory."""
        futures.wait([self._future])


class Fence(Event):
    """Signalled once its descriptor is readable, which is true of sync files, and of eventfds and pipes too."""

    def __init__(self, fd: int) -> None:
        try:
            self.fd = os.dup(fd)
        except OSError as error:
            raise BadDataError(f"cannot use file descriptor {fd} as a fence: {error}") from error
        weakref.finalize(self, os.close, self.fd)
        super().__init__(partial(_wait_until_readable, self.fd))


def _wait_until_readable(fd: int) -> None:
    poller = select.poll()
    poller.register(fd, select.POLLIN)
    ((_, poll_events),) = poller.poll()
    if not poll_events & select.POLLIN:
        raise OpFailedError(f"the fence was closed or failed before being signalled (poll events {poll_events:#x})")
