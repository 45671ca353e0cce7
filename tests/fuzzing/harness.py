"""Runs each example of a property test in a child process, so that Hypothesis can also shrink a crash or a hang."""

import contextlib
import faulthandler
import functools
import os
import resource
import signal
import tempfile
import traceback
import warnings
from pathlib import Path
from typing import NamedTuple

import hypothesis

from fuzzing.sampler import make_strategy
from support.native import CORE_COUNT, force_tiling_and_threading
from support.x86_emulation import list_runnable_isas, use_isa

EXAMPLE_FACTOR = int(os.environ.get("NNJIT_FUZZ_FACTOR", 0))
"""If it is set, each test tries this many times its usual number of examples, with a new seed in each run."""

MAX_ADDED_BYTES = 4 << 30
MAX_CPU_SECONDS = 30  # not elapsed time, so that a busy machine fails nothing
_MAX_ELAPSED_SECONDS = 10 * MAX_CPU_SECONDS


class Configuration(NamedTuple):
    isa: str
    thread_count: int
    tile_bytes: int  # or 0, for the default

    @contextlib.contextmanager
    def apply(self, is_guarded=True):
        with use_isa(self.isa), force_tiling_and_threading(self.tile_bytes, is_guarded):
            yield


def draw_configuration(sampler):
    isa, thread_count = sampler.draw_choice(list_runnable_isas()), sampler.draw_integer(1, CORE_COUNT)
    return Configuration(isa, thread_count, sampler.draw_choice([0, 512, 2048, 8192]))


configurations = make_strategy(draw_configuration)


def fuzz(example_count, is_isolated=True, **strategies):
    """Decorate a property test. Without NNJIT_FUZZ_FACTOR, it tries the same `example_count` examples each time."""
    settings = hypothesis.settings(
        hypothesis.settings.get_profile("default"),
        max_examples=example_count * max(1, EXAMPLE_FACTOR),
        derandomize=not EXAMPLE_FACTOR,
        deadline=None,
        phases=set(hypothesis.Phase) - {hypothesis.Phase.explain},
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )

    def decorate(test):
        @functools.wraps(test)
        def run_example(**arguments):
            run_isolated(functools.partial(test, **arguments))

        return settings(hypothesis.given(**strategies)(run_example if is_isolated else test))

    return decorate


def run_isolated(function):
    """Raise AssertionError if `function` raises, crashes, or exceeds the limits on time and memory."""
    with tempfile.TemporaryFile("w+") as log:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of a fork with threads
            child = os.fork()
        if not child:
            _run_in_child(function, log)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        log.seek(0)
        assert status == 0, f"the example ended with status {status}:\n{log.read()}"


def _run_in_child(function, log):
    try:
        mapped_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (mapped_bytes + MAX_ADDED_BYTES,) * 2)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        faulthandler.enable(log)
        for alarm in (signal.SIGPROF, signal.SIGALRM):
            faulthandler.register(alarm, log, chain=True)  # prints the stack, and then ends the process
        signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)
        signal.alarm(_MAX_ELAPSED_SECONDS)
        function()
        os._exit(0)
    except BaseException:
        traceback.print_exc(limit=-12, file=log)
        log.flush()
    finally:
        os._exit(1)
