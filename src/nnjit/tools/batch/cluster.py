"""Submits chunks of files to a Dask cluster, and submits them again if the cluster loses the job that they share."""

import pickle
from collections.abc import Sequence
from typing import Any

from nnjit.tools.batch.job import BatchItem, Job, Row

_FIRST_TIMEOUT_SECONDS = 1.0


class RemoteJob:
    """A task, and not scattered data, which would be lost with the worker that holds it."""

    def __init__(self, client: Any, job: Job) -> None:
        self._client, self._job = client, job
        self._future: Any = None

    def submit_task(self, task: ClusterTask) -> tuple[Any, Any]:
        """Return the futures of the task's rows, and of the job that it depends on."""
        if self._future is None or self._future.status == "lost":
            self._future = self._client.submit(pickle.loads, pickle.dumps(self._job), pure=False)
        return self._client.submit(ClusterTask.run, task, self._future, pure=False), self._future


class ChunkFuture:
    """Dask may never recompute a lost job, if a worker was fetching it from the one that died."""

    def __init__(self, job: RemoteJob, paths: Sequence[str]) -> None:
        self._job, self._task = job, ClusterTask(paths)
        self._rows_future, self._job_future = job.submit_task(self._task)

    def result(self) -> list[Row]:
        """The timeout doubles, so that a long transfer finishes, and Dask can detect a task that kills its workers."""
        timeout = _FIRST_TIMEOUT_SECONDS
        while True:
            try:
                rows: list[Row] = self._rows_future.result(timeout)
            except TimeoutError:
                if self._rows_future.status == "error":
                    raise
                if self._job_future.status == "lost":
                    self._rows_future, self._job_future = self._job.submit_task(self._task)
                timeout *= 2
            else:
                return rows


class ClusterTask:
    """Files with their contents, in an opaque object: Dask would search a list for nested tasks."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._items = [BatchItem.load(path) for path in paths]

    def run(self, job: Job) -> list[Row]:
        return [job.process(item) for item in self._items]
