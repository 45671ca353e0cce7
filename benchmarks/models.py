"""Times real models against LiteRT and, where it is installed, OpenVINO. Exits 1 if a target is missed.

The small models, the large models and the language models among those are reported apart.
"""

import argparse
import statistics
from pathlib import Path

import nnjit
from benchmarks import targets
from benchmarks.language_models import measure_language_model, render_language_model_table, summarize_language_models
from benchmarks.report import LITERT, OPENVINO, ModelResult, get_processor_name, render_chart, render_table
from benchmarks.runtimes import (
    INTERFACES,
    create_litert_runner,
    create_openvino_runner,
    has_openvino,
    measure_median_seconds,
)
from benchmarks.samples import MODEL_DIRECTORY, Sample, add_modern_argument, find_models


def measure_model(sample, interfaces, threads, seconds, is_large=False, precision="full"):
    is_correct, inputs = sample.create_result_check(is_large, precision), sample.inputs
    runs = {LITERT: create_litert_runner(sample.model, inputs, threads)}
    for interface in interfaces:
        runs[interface] = INTERFACES[interface](sample.model, inputs, threads, precision)
        if not is_correct(runs[interface](*inputs)):
            raise SystemExit(f"{sample.name} returns incorrect results through the {interface}")
    failures = {}
    if has_openvino():
        try:
            run = create_openvino_runner(sample.path, inputs, threads)
            if is_correct(run(*inputs)):
                runs[OPENVINO] = run
            else:
                failures[OPENVINO] = "incorrect results"
        except RuntimeError:
            failures[OPENVINO] = "does not run"
    return ModelResult(
        sample.name, sample.is_quantised, measure_median_seconds(runs, inputs, seconds * len(runs)), failures
    )


def get_minimum_speedups(set_name, interface, precision):
    if precision == "relaxed":
        return targets.MIN_RELAXED_SPEEDUPS[set_name]
    return targets.MIN_LARGE_MODEL_SPEEDUPS if set_name == "large" else targets.MIN_SPEEDUPS[interface]


def summarize_speedups(results, interfaces, set_name="small", precision="full"):
    """Yield a label, a measured speedup and its target, for each target."""
    for interface in interfaces:
        minimum = get_minimum_speedups(set_name, interface, precision)
        for kind, is_quantised, target in [("quantised", True, minimum.quantised), ("other", False, minimum.other)]:
            ratios = [
                result.get_speedup(LITERT, interface) for result in results if result.is_quantised == is_quantised
            ]
            if ratios:
                mean = statistics.geometric_mean(min(ratio, targets.SPEEDUP_CAP) for ratio in ratios)
                yield f"{interface}, mean of the {kind} models", mean, target
        worst, name = min((result.get_speedup(LITERT, interface), result.name) for result in results)
        yield f"{interface}, worst model ({name})", worst, minimum.worst
    if openvino_speedups := [
        (result.get_speedup(OPENVINO, "api"), result.name)
        for result in results
        if {OPENVINO, "api"} <= result.seconds.keys()
    ]:
        worst, name = min(openvino_speedups)
        yield f"api against OpenVINO, worst model ({name})", worst, targets.MIN_OPENVINO_SPEEDUP


def measure_set(paths, set_name, arguments):
    """Relaxed precision is measured only on the models with float weights."""
    results = []
    for sample in map(Sample, paths):
        if arguments.precision == "full" or not (sample.is_quantised or sample.has_integer_weights):
            options = arguments.through, arguments.threads, arguments.seconds, set_name == "large", arguments.precision
            results.append(measure_model(sample, *options))
    return sorted(results, key=lambda result: not result.is_quantised)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="file name patterns, such as 'mobilenet*'")
    parser.add_argument("--models", type=Path, default=MODEL_DIRECTORY, help="the directory of small models")
    add_modern_argument(parser)
    parser.add_argument("--precision", choices=["full", "relaxed"], default="full", help="nnjit's precision")
    parser.add_argument("--through", nargs="+", choices=INTERFACES, default=list(INTERFACES))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=0.3, help="measurement time per model and runtime")
    parser.add_argument("--table", type=Path, help="write the tables here too, as Markdown")
    parser.add_argument("--chart", type=Path, help="write a chart of the first interface here, as SVG")
    arguments = parser.parse_args()
    if arguments.modern and not arguments.modern.is_dir():
        parser.error(f"{arguments.modern} is not a directory")
    return arguments


def main():
    arguments = parse_arguments()
    interfaces, threads, precision = arguments.through, arguments.threads, arguments.precision
    modern_paths = find_models(arguments.modern, arguments.patterns) if arguments.modern else []
    decoder_paths = [path for path in modern_paths if "decode" in nnjit.load(path).signatures]
    paths_by_set = {
        "small": find_models(arguments.models, arguments.patterns),
        "large": [path for path in modern_paths if path not in decoder_paths],
    }
    tables, chart_sections, summary = {}, {}, []
    for set_name, paths in paths_by_set.items():
        if results := measure_set(paths, set_name, arguments):
            heading = f"{set_name.title()} models"
            tables[heading], chart_sections[heading] = render_table(results, interfaces), results
            ratios = summarize_speedups(results, interfaces, set_name, precision)
            summary += [(f"{set_name} models, {label}", *figures) for label, *figures in ratios]
    if decoder_paths and precision == "full":  # their weights are integers
        results = [measure_language_model(path, threads) for path in decoder_paths]
        tables["Language models"] = render_language_model_table(results)
        chart_sections["Language models"] = [row for result in results for row in result.split_phases(interfaces[0])]
        summary += summarize_language_models(results, threads)
    if not tables:
        raise SystemExit(f"no model for {precision} precision matches {arguments.patterns}")
    conditions = f"{precision} precision, {threads} thread{'s' * (threads > 1)}, {get_processor_name()}"
    print(text := "\n".join(f"{heading} ({conditions})\n\n{table}" for heading, table in tables.items()))
    if arguments.table:
        arguments.table.write_text(text)
    if arguments.chart:
        arguments.chart.write_text(
            render_chart(chart_sections, interfaces[0], threads, get_processor_name(), precision)
        )
    for label, ratio, target in summary:
        print(f"{label}: {ratio:.2f}x, {'meets' if ratio >= target else 'MISSES'} {target}x")
    return 0 if all(ratio >= target for _, ratio, target in summary) else 1


if __name__ == "__main__":
    raise SystemExit(main())
