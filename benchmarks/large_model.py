"""Start-up time and peak memory for a synthetic int4 decoder with a billion parameters. Linux only.

It writes the model and its cache, about 1.3 GB, to a temporary directory. Exits 1 above the memory limit.
"""

import argparse
import math
import tempfile
from pathlib import Path

from benchmarks import targets
from benchmarks.language_models import measure_in_subprocess
from benchmarks.report import LITERT, format_table
from benchmarks.synthetic_decoder import Architecture, write_decoder


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=Architecture().layer_count)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--against-litert", action="store_true", help="also measure LiteRT")
    arguments = parser.parse_args()
    architecture = Architecture(layer_count=arguments.layers)
    runtimes = {"nnjit, cold cache": "nnjit", "nnjit, warm cache": "nnjit"}
    if arguments.against_litert:
        runtimes[LITERT] = LITERT
    with tempfile.TemporaryDirectory() as directory:
        path, cache_directory = Path(directory, "decoder.tflite"), Path(directory, "cache")
        parameter_count, file_bytes = write_decoder(path, architecture), path.stat().st_size
        runs = {
            label: measure_in_subprocess(runtime, path, arguments.threads, cache_directory=cache_directory)
            for label, runtime in runtimes.items()
        }
    if not all(math.isfinite(logit) for run in runs.values() for logit in run["logits"]):
        raise SystemExit("the model's logits are not finite")
    sizes = f"{file_bytes / 1e6:.0f} MB in the file and {architecture.cache_bytes / 1e6:.0f} MB of KV cache"
    print(f"{parameter_count:,} parameters, {sizes}\n")
    headings = ["Run", "Load and compile, s", "First token, s", "Prefill, tokens/s", "Decode, tokens/s", "Peak, MB"]
    rows = [
        [
            label,
            *(f"{x:.1f}" for x in (run["load"], run["first_token"], 1 / run["prefill"], 1 / run["decode"])),
            f"{run['memory'] / 1e6:.0f}",
        ]
        for label, run in runs.items()
    ]
    print(format_table(headings, rows))
    peak = max(run["memory"] for label, run in runs.items() if label != LITERT) / 1e6
    limit = (file_bytes + architecture.cache_bytes) / 1e6 + targets.MAX_LARGE_MODEL_OVERHEAD_MEGABYTES
    print(f"nnjit's peak of {peak:.0f} MB {'is within' if peak <= limit else 'EXCEEDS'} the limit of {limit:.0f} MB")
    return 0 if peak <= limit else 1


if __name__ == "__main__":
    raise SystemExit(main())
