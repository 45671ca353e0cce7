"""Times a model with nnjit and, if it is installed, with LiteRT."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from nnjit import Error
from nnjit.api.loading import load_snapshot
from nnjit.tools.analysis.host import get_instruction_set_name
from nnjit.tools.analysis.litert_runner import LiteRTRunner, import_litert
from nnjit.tools.inference.model_context import ModelContext, ModelSource, Sources
from nnjit.tools.options import Options

_ROUND_COUNT = 7
_COOLDOWN_SECONDS = 0.01  # for the other runtime's threads to stop spinning


@dataclass(frozen=True)
class Timing:
    """Times in seconds. A run includes passing the input and output arrays."""

    start_up: float  # to load, compile and run once
    median: float
    fastest: float
    percentile_90: float
    runs: int


@dataclass(frozen=True)
class Benchmark:
    model: str
    instruction_set: str
    threads: int
    timings: dict[str, Timing]
    speed_up: float | None  # LiteRT's median divided by nnjit's
    assumptions: list[str]


def bench(
    model: ModelSource, inputs: Sources = (), options: Options | None = None, *, seconds: float = 2.0
) -> Benchmark:
    """Time `model` for about `seconds`. Both runtimes use `options.threads` threads, or one by default."""
    options = options or Options()
    thread_count = options.threads or 1
    context = ModelContext(model, dataclasses.replace(options, threads=thread_count))
    model_inputs = context.read_single_run_inputs(inputs)
    arrays, assumptions = model_inputs.arrays, model_inputs.assumptions
    runs: dict[str, Callable[[], object]] = {}
    start_up_seconds: dict[str, float] = {}

    def start_runtime(name: str, prepare: Callable[[], Callable[..., object]]) -> None:
        start_time = time.perf_counter()
        run = partial(prepare(), *arrays)
        run()
        runs[name], start_up_seconds[name] = run, time.perf_counter() - start_time

    can_reload = context.snapshot.data and options.signature is None
    start_runtime("nnjit", lambda: context.compile(load_snapshot(context.snapshot) if can_reload else None).run)
    try:
        import_litert()  # beforehand, so that the import does not count as start-up
        start_runtime("LiteRT", lambda: LiteRTRunner(context, arrays, thread_count=thread_count).run)
    except Error as error:
        assumptions.append(f"LiteRT is not timed: {error}")
    timings = {
        name: Timing(
            start_up_seconds[name], statistics.median(times), times[0], times[len(times) * 9 // 10], len(times)
        )
        for name, times in time_interleaved(runs, seconds).items()
    }
    speed_up = timings["LiteRT"].median / timings["nnjit"].median if "LiteRT" in timings else None
    return Benchmark(context.name, get_instruction_set_name(), thread_count, timings, speed_up, assumptions)


def time_interleaved(runs: Mapping[str, Callable[[], object]], seconds: float) -> dict[str, list[float]]:
    """Return the sorted call times of each function. They alternate, so that background load affects them equally."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(_ROUND_COUNT):
        for name, run in runs.items():
            time.sleep(_COOLDOWN_SECONDS)
            run()
            times[name] += _time_calls(run, seconds / _ROUND_COUNT / len(runs))
    return {name: sorted(samples) for name, samples in times.items()}


def _time_calls(run: Callable[[], object], seconds: float) -> list[float]:
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while not times or time.perf_counter() < deadline:
        start_time = time.perf_counter()
        run()
        times.append(time.perf_counter() - start_time)
    return times
