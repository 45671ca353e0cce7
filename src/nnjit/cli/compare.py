"""nnjit compare"""

from typing import Annotated

import typer

from nnjit import tools
from nnjit.cli import flags
from nnjit.cli.terminal import NAME_WIDTH, print_json, print_line, print_notes, print_table
from nnjit.tools.analysis.comparison import DEFAULT_TOLERANCE, Comparison, Difference, LayerComparison
from nnjit.tools.io.formatting import abbreviate_name, format_count
from nnjit.tools.options import Options


@flags.add_option_flags("threads", "backend", "precision")
def compare(
    options: Options,
    model: flags.Model,
    inputs: flags.Inputs = None,
    against: Annotated[
        str,
        typer.Option(
            metavar="reference|litert|litert-reference|FILE",
            help="nnjit's NumPy back end, LiteRT's default kernels (XNNPACK), LiteRT's reference kernels, "
            "another .tflite file such as the float original, or a .npz or .npy file that run wrote.",
        ),
    ] = "reference",
    tolerance: Annotated[
        float,
        typer.Option(min=0, metavar="T", help="The allowed float error, as a fraction of a layer's largest value."),
    ] = DEFAULT_TOLERANCE,
    check: Annotated[bool, typer.Option("--check", help="Exit with status 1 if anything differs.")] = False,
    json: flags.Json = False,
) -> None:
    """Find the first layer that differs, and each layer's error.

    "Accumulated" is the error in a complete run. "Isolated" is the error when the layer reads the baseline's inputs.
    An LSB is one quantisation step.
    """
    report = tools.compare(model, inputs or (), options, against=against, tolerance=tolerance)
    if json:
        print_json(report)
    else:
        _print_report(report)
    if check and (report.first_difference or any(output.differs for output in report.outputs.values())):
        raise typer.Exit(1)


def _print_report(report: Comparison) -> None:
    print_notes(report.assumptions)
    print_table(
        [">#", "operator", ">accumulated", ">unequal", ">SQNR", ">isolated", ">unequal", ">SQNR", "tensor"],
        [
            [
                x.index,
                x.operator,
                *_format_cells(x.accumulated),
                *_format_cells(x.isolated),
                abbreviate_name(x.tensor, NAME_WIDTH),
            ]
            for x in report.layers
        ],
    )
    print_line()
    if report.unmatched_layers:
        print_line(
            f"Not compared, with no match in {report.against}: {format_count(report.unmatched_layers, 'layer')}."
        )
    for name, difference in report.outputs.items():
        print_line(f"Output {name!r}: {_describe_difference(difference)}.")
    if report.first_difference is None:
        print_line(f"No {'other ' if report.unmatched_layers else ''}layer differs from {report.against}.", "bold")
        return
    worst, first = min(report.layers, key=lambda layer: layer.isolated.sqnr_db), report.first_difference
    if not any(layer.isolated.differs for layer in report.layers):
        print_line("No layer differs in isolation: errors within the tolerance accumulate.")
    print_line(
        f"The layer that adds the most error is {_format_location(worst)}: {_describe_difference(worst.isolated)}."
    )
    details = f"{_format_location(first)}: {_describe_difference(first.accumulated)}"
    print_line(f"The first layer that differs from {report.against} is {details}.", "bold")


def _format_cells(difference: Difference) -> list[str]:
    if not difference.share_unequal:
        return ["equal", "", ""]
    error = f"{difference.max_error:.2g}" if difference.max_steps is None else f"{difference.max_steps} LSB"
    return [error, f"{100 * difference.share_unequal:.3g}%", f"{difference.sqnr_db:.1f} dB"]


def _describe_difference(difference: Difference) -> str:
    error, share, sqnr = _format_cells(difference)
    return f"{share} of its values differ, by up to {error}; SQNR {sqnr}" if share else error


def _format_location(layer: LayerComparison) -> str:
    return f"{layer.operator} (operator {layer.index})"
