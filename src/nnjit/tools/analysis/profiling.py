"""Times each step of a compiled model, and compares its rate with this machine's peak."""

import dataclasses
import statistics
import time
from dataclasses import dataclass

from nnjit.tools.analysis.benchmark import time_interleaved
from nnjit.tools.analysis.host import get_instruction_set_name, measure_peak_gmacs_per_second
from nnjit.tools.analysis.steps import Step, build_plan
from nnjit.tools.inference.model_context import ModelContext, ModelSource, Sources
from nnjit.tools.io.serialization import to_json
from nnjit.tools.options import Options

_MIN_RUN_COUNT = 5


@dataclass(frozen=True)
class TimedStep:
    step: Step
    seconds: float  # the median
    share: float  # the fraction of the total over all steps
    gmacs_per_second: float | None
    share_of_peak: float | None
    gigabytes_per_second: float | None


@dataclass(frozen=True)
class Profile:
    model: str
    instruction_set: str
    runs: int
    run_seconds: float  # of an uninstrumented run, including passing the arrays
    macs: int  # as compiled
    peak_gmacs_per_second: dict[str, float]  # of one core, by operand type
    steps: list[TimedStep]
    assumptions: list[str]

    def slowest_first(self) -> list[TimedStep]:
        return sorted(self.steps, key=lambda timed: -timed.seconds)


def profile(
    model: ModelSource, inputs: Sources = (), options: Options | None = None, *, seconds: float = 1.0
) -> Profile:
    """Profile `model` for about `seconds`. It runs on one thread, so that steps do not overlap."""
    context = ModelContext(model, dataclasses.replace(options or Options(), threads=1, backend="native"))
    model_inputs, compiled = context.read_single_run_inputs(inputs), context.compile()
    arrays = model_inputs.arrays
    steps = build_plan(compiled, arrays).steps
    run_times = time_interleaved({"run": lambda: compiled.run(*arrays)}, seconds / 4)["run"]
    samples: list[list[float]] = []  # for each run, the time of each kernel call
    deadline = time.perf_counter() + seconds * 3 / 4
    while len(samples) < _MIN_RUN_COUNT or time.perf_counter() < deadline:
        samples.append(compiled.profile(*arrays))
    medians = [statistics.median(sum(sample[call] for call in step.calls) for sample in samples) for step in steps]
    peaks = {step.product: measure_peak_gmacs_per_second(step.product) for step in steps if step.product}
    total_seconds = sum(medians)
    return Profile(
        context.name,
        get_instruction_set_name(),
        len(samples),
        statistics.median(run_times),
        sum(step.macs for step in steps),
        peaks,
        [_make_timed_step(step, median, total_seconds, peaks) for step, median in zip(steps, medians, strict=True)],
        model_inputs.assumptions,
    )


def _make_timed_step(step: Step, seconds: float, total_seconds: float, peaks: dict[str, float]) -> TimedStep:
    if not seconds:
        return TimedStep(step, 0.0, 0.0, None, None, None)
    rate = step.macs / seconds / 1e9 if step.macs else None
    share_of_peak = rate / peaks[step.product] if rate and step.product else None
    return TimedStep(step, seconds, seconds / total_seconds, rate, share_of_peak, step.bytes / seconds / 1e9 or None)


def to_trace(report: Profile) -> str:
    """Return the steps' median times as consecutive spans in the Trace Event format, which Perfetto opens."""
    events: list[dict[str, object]] = [{"ph": "M", "pid": 1, "name": "process_name", "args": {"name": report.model}}]
    start_ns = 0
    for timed in report.steps:
        step, duration_ns = timed.step, round(timed.seconds * 1e9)
        details = {
            "kernel": step.kernel,
            "tensor": step.tensor,
            "MACs": step.macs,
            "GMAC/s": timed.gmacs_per_second,
            "share of peak": timed.share_of_peak,
        }
        span = {"ph": "X", "pid": 1, "tid": 1, "ts": start_ns / 1e3, "dur": duration_ns / 1e3}
        events.append(span | {"name": step.title, "cat": step.kernel, "args": details})
        start_ns += duration_ns
    return to_json({"traceEvents": events, "displayTimeUnit": "ns"})
