"""Asynchronous execution."""

import contextvars
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

from nnjit.api.compiled import CompiledModel
from nnjit.ir import Array
from nnjit.support.deadlines import time_limits


def start(
    compiled: CompiledModel,
    /,
    *arrays: Array | None,
    after: Iterable[Future[Any]] = (),
    timeout: float | None = None,
    loop_timeout: float | None = None,
) -> Future[tuple[Array, ...]]:
    """Start `compiled.run(*arrays)` on another thread. The arrays must not change until the future is done.

    The run waits for the futures in `after`, and fails if one of them fails. `timeout` starts when they are done.
    """
    dependencies = list(after)

    def run() -> tuple[Array, ...]:
        for dependency in dependencies:
            dependency.result()
        with time_limits(timeout, loop_timeout):
            return compiled.run(*arrays)

    return run_in_background(run)


def run_in_background[Outcome](function: Callable[[], Outcome]) -> Future[Outcome]:
    """Call `function` on a new thread. In a pool, tasks that wait on others could deadlock it."""
    future: Future[Outcome] = Future()
    future.set_running_or_notify_cancel()

    def run_and_set_result() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(run_and_set_result,), name="nnjit-run").start()
    return future
