"""Runs a job's files in this process, in a process pool or on a Dask cluster. Rows keep the order of the paths."""

import functools
import itertools
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

from nnjit import Error, InputError
from nnjit.tools.batch.cluster import ChunkFuture, RemoteJob
from nnjit.tools.batch.job import BatchItem, Job, Row
from nnjit.tools.io.extras import import_extra

_FILES_PER_TASK = 16
_TASKS_IN_FLIGHT_PER_WORKER = 3  # so that no worker waits for the client
_CONNECT_TIMEOUT_SECONDS = 10
_RESUME_HINT = "run the same command again to resume"


def run_in_this_process(job: Job, paths: Iterable[str]) -> Generator[Row]:
    for path in paths:
        yield job.process(BatchItem.from_path(path))


def run_in_process_pool(job: Job, paths: Iterable[str], worker_count: int) -> Generator[Row]:
    pool = ProcessPoolExecutor(worker_count, multiprocessing.get_context("spawn"), _initialize_worker, (job,))
    # Only this process handles Ctrl-C. Workers are spawned by a thread that blocks SIGINT, so spawning cannot be
    # interrupted, and they inherit that signal mask before they import anything.
    spawner = ThreadPoolExecutor(1, initializer=signal.pthread_sigmask, initargs=(signal.SIG_BLOCK, [signal.SIGINT]))

    def submit(chunk: Sequence[str]) -> Any:
        return spawner.submit(pool.submit, _process_in_worker, chunk).result()

    try:
        yield from _collect_in_order(submit, paths, lambda: worker_count)
    except BrokenExecutor as error:
        raise Error(f"a worker process died; {_RESUME_HINT}") from error
    finally:
        spawner.shutdown()
        pool.shutdown(cancel_futures=True)


def run_on_cluster(job: Job, paths: Iterable[str], scheduler: str) -> Generator[Row]:
    """Tasks carry the files' contents, so the workers need no shared file system."""
    distributed = import_extra("distributed", "cluster", "a batch on a cluster")
    try:
        client = distributed.Client(scheduler, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot connect to a Dask scheduler at {scheduler}: {error}") from error
    with client:
        submit = functools.partial(ChunkFuture, RemoteJob(client, job))
        try:
            yield from _collect_in_order(submit, paths, lambda: max(1, sum(client.nthreads().values())))
        except (distributed.KilledWorker, distributed.CancelledError, OSError) as error:
            raise Error(f"the cluster failed ({error}); {_RESUME_HINT}") from error


def _collect_in_order(
    submit: Callable[[Sequence[str]], Any], paths: Iterable[str], get_worker_count: Callable[[], int]
) -> Iterator[Row]:
    """The number of tasks in flight is bounded, so memory does not grow with the number of files."""
    futures: deque[Any] = deque()
    for chunk in itertools.batched(paths, _FILES_PER_TASK, strict=False):
        futures.append(submit(chunk))
        while len(futures) >= _TASKS_IN_FLIGHT_PER_WORKER * get_worker_count():
            yield from futures.popleft().result()
    while futures:
        yield from futures.popleft().result()


_worker_job: Job


def _initialize_worker(job: Job) -> None:
    global _worker_job
    _worker_job = job
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _process_in_worker(paths: Sequence[str]) -> list[Row]:
    return list(run_in_this_process(_worker_job, paths))
