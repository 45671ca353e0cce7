"""nnjit profile"""

from pathlib import Path
from typing import Annotated

import typer

from nnjit import tools
from nnjit.cli import flags
from nnjit.cli.terminal import NAME_WIDTH, print_json, print_line, print_notes, print_table
from nnjit.tools.analysis.profiling import Profile, TimedStep
from nnjit.tools.inference.model_context import list_input_paths
from nnjit.tools.io.files import check_output_paths
from nnjit.tools.io.formatting import abbreviate_name, format_duration, format_percent, format_quantity, format_rate
from nnjit.tools.options import Options

_BAR_WIDTH = 10


@flags.add_option_flags("precision")
def profile(
    options: Options,
    model: flags.Model,
    inputs: flags.Inputs = None,
    top: Annotated[int | None, typer.Option(min=1, metavar="N", help="Show the slowest layers only.")] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write an HTML report.")] = None,
    trace: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a trace for Perfetto.")] = None,
    seconds: flags.Seconds = 1.0,
    json: flags.Json = False,
) -> None:
    """Time each step, and compare its rate with this machine's measured peak."""
    check_output_paths([html, trace], list_input_paths(model, inputs or (), options))
    report = tools.profile(model, inputs or (), options, seconds=seconds)
    if html:
        html.write_text(tools.to_html(report), encoding="utf-8")
    if trace:
        trace.write_text(tools.to_trace(report), encoding="utf-8")
    if json:
        print_json(report)
    else:
        _print_report(report, top)


def _print_report(report: Profile, top: int | None) -> None:
    print_notes(report.assumptions)
    ranked = report.slowest_first()
    print_table(
        [">step", "operators", ">time", ">share", "", ">MACs", ">GMAC/s", ">of peak", ">GB/s", "kernels"],
        [_format_row(timed, ranked[0]) for timed in (ranked[:top] if top else report.steps)],
    )
    print_line()
    setting = f"on one thread, with {report.instruction_set} kernels"
    work = format_quantity(report.macs, "MAC")
    print_line(f"A run takes {format_duration(report.run_seconds)} {setting}. As compiled, it does {work}.")
    for operand_type, peak in report.peak_gmacs_per_second.items():
        print_line(f"One core's measured {operand_type} peak is {peak:.0f} GMAC/s.")
    if ranked:
        step, cost = ranked[0].step, f"{format_duration(ranked[0].seconds)}, {format_percent(ranked[0].share)}"
        tensor = abbreviate_name(step.tensor, 2 * NAME_WIDTH)
        print_line(f"The slowest layer is {step.title} ({cost}), which produces {tensor!r}.", "bold")


def _format_row(timed: TimedStep, slowest: TimedStep) -> list[object]:
    return [
        timed.step.index,
        timed.step.title,
        format_duration(timed.seconds),
        format_percent(timed.share),
        "#" * round(_BAR_WIDTH * timed.seconds / (slowest.seconds or 1)),
        format_quantity(timed.step.macs),
        format_rate(timed.gmacs_per_second),
        format_percent(timed.share_of_peak),
        format_rate(timed.gigabytes_per_second),
        timed.step.kernel,
    ]
