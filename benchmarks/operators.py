"""Times every numeric operator against LiteRT, on small and large tensors, and lists the lowest speedups first.

Exits 1 if any is below the target.
"""

import argparse
import fnmatch
import math
import time
from typing import NamedTuple

import numpy as np

from benchmarks import targets
from benchmarks.cases import SIZES, get_all_cases
from benchmarks.runtimes import INTERFACES, create_litert_runner
from support import write_operator_model

ROUND_COUNT = 40
MIN_ROUND_COUNT = 5
REPETITION_COUNT = 10  # of a case below the target; all its rounds count


class CaseResult(NamedTuple):
    case: str
    litert_seconds: float
    nnjit_seconds: dict[str, float]  # by interface

    @property
    def min_speedup(self):
        return self.litert_seconds / max(self.nnjit_seconds.values())

    def __str__(self):
        times = "".join(
            f"{seconds * 1e6:11.1f} {self.litert_seconds / seconds:6.2f}x" for seconds in self.nnjit_seconds.values()
        )
        return f"{self.case:58}{self.litert_seconds * 1e6:10.1f}{times}"


def build_case_model(case, size):
    """Declare the output shapes, as a converter does. Without them, XNNPACK does not delegate some operators."""
    inputs, outputs, options = case.build(size)
    outputs = outputs if isinstance(outputs, list) else [outputs]
    model, arrays = write_operator_model(case.operator, inputs, outputs, **options)
    results = create_litert_runner(model, arrays, kernels="BUILTIN_WITHOUT_DEFAULT_DELEGATES")(*arrays)
    for output, result in zip(outputs, results, strict=True):
        output.shape = result.shape
    return write_operator_model(case.operator, inputs, outputs, **options)


def time_calls(run, arrays, call_count):
    """Return seconds per call. Calls are timed in a batch, because many are shorter than reading the clock."""
    start_time = time.perf_counter()
    for _ in range(call_count):
        run(*arrays)
    return (time.perf_counter() - start_time) / call_count


def time_rounds(model, arrays, interfaces, seconds):
    """Return each round's seconds per call, of LiteRT and then of each interface."""
    creators = create_litert_runner, *(INTERFACES[interface] for interface in interfaces)
    runs = [create_runner(model, arrays) for create_runner in creators]
    for run in runs:
        time_calls(run, arrays, 2)
    call_counts = [math.ceil(seconds / ROUND_COUNT / len(runs) / time_calls(run, arrays, 2)) for run in runs]
    rounds, deadline = [], time.perf_counter() + seconds
    while len(rounds) < MIN_ROUND_COUNT or time.perf_counter() < deadline:
        rounds.append([time_calls(run, arrays, n) for run, n in zip(runs, call_counts, strict=True)])
    return rounds


def summarize_rounds(name, interfaces, rounds):
    """A shared core's speed changes between rounds, so a ratio is the median of those within each round."""
    times = np.array(rounds)
    litert_seconds = np.median(times[:, 0])
    nnjit_seconds = litert_seconds * np.median(times[:, 1:] / times[:, :1], axis=0)
    return CaseResult(name, litert_seconds, dict(zip(interfaces, nnjit_seconds, strict=True)))


def measure_case(name, model, arrays, interfaces, seconds):
    rounds = time_rounds(model, arrays, interfaces, seconds)
    if summarize_rounds(name, interfaces, rounds).min_speedup < targets.MIN_OPERATOR_SPEEDUP:
        # The speed of a copy depends on both addresses, so each repetition has new buffers.
        for copies in [[array.copy() for array in arrays] for _ in range(REPETITION_COUNT)]:
            rounds += time_rounds(model, copies, interfaces, seconds)
    return summarize_rounds(name, interfaces, rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'RESIZE_*' or '* int8 * large'")
    parser.add_argument("--through", nargs="+", choices=INTERFACES, default=list(INTERFACES))
    parser.add_argument("--seconds", type=float, default=0.06, help="measurement time per case")
    parser.add_argument("--show", type=int, default=40, help="number of cases to list")
    arguments = parser.parse_args()
    results = [
        measure_case(name, *build_case_model(case, size), arguments.through, arguments.seconds)
        for case in get_all_cases()
        for size in SIZES
        for name in [f"{case} {size.name}"]
        if any(fnmatch.fnmatchcase(name, pattern) for pattern in arguments.patterns)
    ]
    if not results:
        parser.error("no case matches")
    results.sort(key=lambda result: result.min_speedup)
    print(f"{'microseconds':58}{'LiteRT':>10}" + "".join(f"{interface:>19}" for interface in arguments.through))
    print(*results[: arguments.show], sep="\n")
    slow_count = sum(result.min_speedup < targets.MIN_OPERATOR_SPEEDUP for result in results)
    print(f"{slow_count} of {len(results)} cases are below {targets.MIN_OPERATOR_SPEEDUP} times LiteRT")
    return 1 if slow_count else 0


if __name__ == "__main__":
    raise SystemExit(main())
