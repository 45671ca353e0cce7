"""The number of cores that this process may use."""

import contextlib
import functools
import math
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath

_CPU_ROOT = Path("/sys/devices/system/cpu")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")


def count_usable_cores() -> int:
    """Return the size of the affinity mask, limited by the CPU quota of every enclosing control group."""
    return min([os.process_cpu_count() or 1, *_read_quotas()])


def count_default_threads() -> int:
    """A step waits for its slowest thread, so slow cores count only if they add throughput with equal shares."""
    core_count = count_usable_cores()
    try:
        capacities = sorted(map(_read_capacity, os.sched_getaffinity(0)), reverse=True)[:core_count]
    except AttributeError, OSError, ValueError:  # only some Linux kernels report capacities
        return core_count
    if capacities[0] == capacities[-1]:
        return core_count
    return max(range(1, len(capacities) + 1), key=lambda thread_count: thread_count * capacities[thread_count - 1])


@functools.cache
def _read_capacity(core: int) -> int:
    return int((_CPU_ROOT / f"cpu{core}/cpu_capacity").read_bytes())


def _read_quotas() -> Iterator[int]:
    try:
        lines = _CGROUP_MEMBERSHIP.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # Version 2 lists no controllers. In a container, the mount's root can be any ancestor of the group.
        file_names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        parts = PurePosixPath(group).parts[1:]
        for depth in range(len(parts) + 1):
            directory = _CGROUP_ROOT.joinpath("cpu" if controllers else "", *parts[:depth])
            with contextlib.suppress(OSError, ValueError):  # a group without a quota has "max", or no such file
                quota, period = map(int, " ".join((directory / name).read_text() for name in file_names).split())
                if quota > 0:
                    yield math.ceil(quota / period)


def start_thread(function: Callable[[], object], name: str) -> threading.Thread | None:
    """Return None if the system cannot create a thread, or if the interpreter is shutting down."""
    thread = threading.Thread(target=function, name=name)
    try:
        thread.start()
    except RuntimeError:
        return None
    return thread
