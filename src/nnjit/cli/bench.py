"""nnjit bench"""

from typing import Annotated

import typer

from nnjit import Error, tools
from nnjit.cli import flags
from nnjit.cli.terminal import print_json, print_line, print_notes, print_table
from nnjit.tools.analysis.benchmark import Benchmark
from nnjit.tools.io.formatting import format_count, format_duration
from nnjit.tools.options import Options


@flags.add_option_flags("threads", "backend", "precision", "cache")
def bench(
    options: Options,
    model: flags.Model,
    inputs: flags.Inputs = None,
    seconds: flags.Seconds = 2.0,
    limit: Annotated[
        float | None, typer.Option(min=0, metavar="MS", help="Exit with status 1 if the median exceeds this.")
    ] = None,
    json: flags.Json = False,
) -> None:
    """Time a model with nnjit and, if it is installed, with LiteRT.

    Both use one thread by default.
    """
    report = tools.bench(model, inputs or (), options, seconds=seconds)
    if json:
        print_json(report)
    else:
        _print_report(report)
    median = report.timings["nnjit"].median
    if limit is not None and median > limit / 1e3:
        raise Error(f"the median run time {format_duration(median)} exceeds --limit {limit:g} ms")


def _print_report(report: Benchmark) -> None:
    print_notes(report.assumptions)
    print_table(
        ["runtime", ">median", ">fastest", ">p90", ">start-up", ">runs"],
        [
            [
                name,
                *map(format_duration, (timing.median, timing.fastest, timing.percentile_90, timing.start_up)),
                timing.runs,
            ]
            for name, timing in report.timings.items()
        ],
    )
    if report.speed_up is not None:
        print_line(
            f"nnjit is {report.speed_up:.2f} times as fast as LiteRT on {format_count(report.threads, 'thread')}.",
            "bold",
        )
