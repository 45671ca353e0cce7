"""Measures language models against LiteRT's CompiledModel, each run in a fresh process. Linux only."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import targets
from benchmarks.report import LITERT, ModelResult, format_table
from benchmarks.samples import get_relative_error

ROUND_COUNT = 3
# Relative to the spread of LiteRT's logits. On random tokens, quantising activations moves either runtime's by 0.16.
MAX_LOGIT_ERROR = 0.3


class LanguageModelResult(NamedTuple):
    """Each cost is by measure: seconds per token for prefill and decode, seconds to the first token, and peak bytes."""

    name: str
    litert_costs: dict[str, float]
    nnjit_costs: dict[str, float]

    def get_ratio(self, measure):
        return self.litert_costs[measure] / self.nnjit_costs[measure]

    def split_phases(self, interface):
        """Return a row of the chart for prefill, and one for decode."""
        return [
            ModelResult(f"{self.name}, {x}", False, {LITERT: self.litert_costs[x], interface: self.nnjit_costs[x]}, {})
            for x in ("prefill", "decode")
        ]


def measure_in_subprocess(runtime, path, threads, cache_directory=None):
    script, request = Path(__file__).with_name("decoder.py"), json.dumps([runtime, str(path), threads])
    environment = os.environ | ({"NNJIT_CACHE_DIR": str(cache_directory)} if cache_directory else {})
    process = subprocess.run([sys.executable, "-P", script, request], env=environment, capture_output=True, text=True)
    if process.returncode:
        raise SystemExit(f"{runtime} fails on {path.name}:\n{process.stderr}")
    return json.loads(process.stdout.splitlines()[-1])


def measure_language_model(path, threads, round_count=ROUND_COUNT):
    """The runtimes alternate, and each counts with its best round. nnjit's cache is filled beforehand."""
    measure_in_subprocess("nnjit", path, threads)
    rounds = [
        [measure_in_subprocess(runtime, path, threads) for runtime in (LITERT, "nnjit")] for _ in range(round_count)
    ]
    expected, actual = ([np.array(run["logits"])] for run in rounds[0])
    if not (error := get_relative_error(actual, expected)) <= MAX_LOGIT_ERROR:
        raise SystemExit(f"{path.stem}: the logits differ from LiteRT's by {error:.2f}; does it have trained weights?")
    costs = (
        {measure: min(run[measure] for run in runs) for measure in targets.MIN_LANGUAGE_MODEL_RATIOS}
        for runs in zip(*rounds, strict=True)
    )
    return LanguageModelResult(path.stem, *costs)


def render_language_model_table(results):
    columns = {
        "prefill": ("Prefill, tokens/s", lambda seconds: f"{1 / seconds:.0f}"),
        "decode": ("Decode, tokens/s", lambda seconds: f"{1 / seconds:.1f}"),
        "first_token": ("First token, s", "{:.2f}".format),
        "memory": ("Peak memory, MB", lambda nbytes: f"{nbytes / 1e6:.0f}"),
    }
    rows = []
    for result in results:
        litert_cells = [format_cost(result.litert_costs[x]) for x, (_, format_cost) in columns.items()]
        nnjit_cells = [
            f"{format_cost(result.nnjit_costs[x])} ({result.get_ratio(x):.2f}x)"
            for x, (_, format_cost) in columns.items()
        ]
        rows += [[f"{result.name}, {LITERT}", *litert_cells], [f"{result.name}, nnjit", *nnjit_cells]]
    return format_table(["Model", *(heading for heading, _ in columns.values())], rows)


def summarize_language_models(results, threads):
    """Yield a label, a measured ratio and its target, for each target."""
    for result in results:
        minimums = dict(targets.MIN_LANGUAGE_MODEL_RATIOS)
        if threads > 1:
            minimums["decode"] = targets.MIN_THREADED_DECODE_SPEEDUP
        elif "int4" in result.name:
            minimums["decode"] = targets.MIN_INT4_DECODE_SPEEDUP
        for measure, minimum in minimums.items():
            yield f"{result.name}, {measure.replace('_', ' ')}", result.get_ratio(measure), minimum
