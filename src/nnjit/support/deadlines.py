"""Time limits on runs and on the control flow in them. Time spent compiling does not count."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Real
from typing import NamedTuple

from nnjit.support import limits
from nnjit.support.errors import DeadlineError, InputError

DEFAULT_LOOP_TIMEOUT = 2.0  # seconds; NNAPI's


class _ControlFlowClock:
    finished_seconds = 0.0
    start_time: float | None = None  # of the outermost IF or WHILE that Python is running

    def read(self) -> float:
        return self.finished_seconds + (0 if self.start_time is None else read_clock() - self.start_time)


class _TimeLimits(NamedTuple):
    deadline: float = math.inf
    loop_timeout: float = DEFAULT_LOOP_TIMEOUT
    control_flow: _ControlFlowClock | None = None


class _ExcludedTime(threading.local):
    seconds = 0.0


_NO_LIMITS = _TimeLimits()
_current_limits = ContextVar("time_limits", default=_NO_LIMITS)
_excluded = _ExcludedTime()


def read_clock() -> float:
    """Return monotonic seconds, minus the time that this thread has spent in `exclude_from_timeouts`."""
    return time.monotonic() - _excluded.seconds


@contextmanager
def exclude_from_timeouts() -> Iterator[None]:
    start = read_clock()
    try:
        yield
    finally:
        _excluded.seconds = time.monotonic() - start


@contextmanager
def time_limits(timeout: float | None = None, loop_timeout: float | None = None) -> Iterator[None]:
    """Limit the block to `timeout` seconds, and each NNAPI WHILE in it to `loop_timeout`, or raise DeadlineError.

    Kernels are not interrupted: `timeout` is checked between loop iterations, and when the block ends.
    """
    for name, seconds in (("timeout", timeout), ("loop_timeout", loop_timeout)):
        if seconds is not None and not (isinstance(seconds, Real) and seconds >= 0):
            raise InputError(f"{name} must be a non-negative number of seconds, not {seconds!r}")
    current = _current_limits.get()
    if timeout is not None:
        current = current._replace(deadline=min(current.deadline, read_clock() + timeout))
    if loop_timeout is not None:
        current = current._replace(loop_timeout=loop_timeout)
    with _current_limits.set(current):
        yield
        check_deadlines()


@contextmanager
def run_scope() -> Iterator[None]:
    """Give the control flow in the block one limit in total, since repeating or nesting it would multiply the limit."""
    current = _current_limits.get()
    with _current_limits.set(current._replace(control_flow=current.control_flow or _ControlFlowClock())):
        yield


@contextmanager
def control_flow_scope() -> Iterator[None]:
    """Count the block as control flow. Use it for an operator that Python runs, and that calls subgraphs."""
    with run_scope():
        clock = _current_limits.get().control_flow
        assert clock is not None
        is_outermost = clock.start_time is None
        clock.start_time = read_clock() if is_outermost else clock.start_time
        try:
            yield
        finally:
            if is_outermost:
                clock.finished_seconds, clock.start_time = clock.read(), None


def check_deadlines(loop_seconds: float = 0, has_loop_timeout: bool = False, native_seconds: float = 0) -> None:
    """Raise DeadlineError if a limit has passed.

    The current loop has run for `loop_seconds`, and all loops of the current native run for `native_seconds`.
    """
    current = _current_limits.get()
    if read_clock() > current.deadline:
        raise DeadlineError("the run did not finish within its timeout")
    if has_loop_timeout and loop_seconds > current.loop_timeout:
        raise DeadlineError(f"the loop ran for over {current.loop_timeout:g} seconds, which is the loop timeout")
    limit = limits.LOOP_SECONDS
    if max(native_seconds, current.control_flow.read() if current.control_flow else 0) > limit.value:
        raise DeadlineError(f"control flow ran for over {limit.value} seconds; set {limit.variable} to allow more")
