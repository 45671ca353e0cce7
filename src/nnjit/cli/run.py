"""nnjit run"""

import math
import sys
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from nnjit import InputError, tools
from nnjit.cli import flags
from nnjit.cli.terminal import print_error, print_json, print_line, print_notes, print_table
from nnjit.ir import Array
from nnjit.support.cores import count_usable_cores
from nnjit.tools.batch.job import Row
from nnjit.tools.batch.runner import BatchReport, is_batch
from nnjit.tools.inference.decoded_outputs import RowClassification
from nnjit.tools.inference.model_context import ModelContext, list_input_paths
from nnjit.tools.inference.prediction import Prediction, Window
from nnjit.tools.io.files import check_output_paths, get_suffix
from nnjit.tools.io.formatting import format_count, format_duration, format_tensor_type
from nnjit.tools.options import Options

_MAX_PRINTED_VALUES = 64


@flags.add_option_flags(
    "labels", "top", "task", "threshold", "landmark_values", "layers", "raw", "threads", "backend", "precision", "cache"
)
def run(
    options: Options,
    model: flags.Model,
    inputs: flags.Inputs = None,
    draw: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the annotated input image.")] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="Write the outputs as .npz, .npy, .json, .txt or .bin; or a batch's rows as .jsonl.",
        ),
    ] = None,
    workers: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Processes for a batch. The default is one per core.")
    ] = None,
    scheduler: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run a batch on a Dask cluster.")] = None,
    json: flags.Json = False,
) -> None:
    """Run a model on one set of inputs, or on many files.

    A directory, a glob pattern or a list of files is a batch, which writes one line of JSON for each file. With
    --output, running the same command again resumes the batch.
    """
    sources = inputs or []
    is_batch_requested = scheduler is not None or get_suffix(output) == ".jsonl"
    if is_batch_requested or is_batch(len(ModelContext(model, options).model.inputs), sources):
        if draw:
            raise InputError("--draw takes one image, not a batch")
        _run_batch(model, sources, output, options, workers or count_usable_cores(), scheduler, json)
        return
    check_output_paths([output, draw], list_input_paths(model, sources, options))
    prediction = tools.predict(model, sources, options)
    if output:
        prediction.save(output)
    if draw:
        prediction.draw(draw)
    if json:
        print_json(prediction.to_dict() | {"assumptions": prediction.assumptions})
    else:
        print_notes(prediction.assumptions)
        _print_report(prediction)


def _print_report(prediction: Prediction) -> None:
    findings = prediction.findings
    if findings.classes is not None:
        if rows := [
            [x.row, f"{x.score:.3f}", x.index, x.label] for x in findings.classes if isinstance(x, RowClassification)
        ]:
            print_table([">row", ">score", ">class", "label"], rows)
        else:
            print_table([">score", ">class", "label"], [[f"{x.score:.3f}", x.index, x.label] for x in findings.classes])
    elif findings.boxes is not None:
        print_table(
            [">score", ">class", "label", ">left", ">top", ">right", ">bottom"],
            [
                [f"{x.score:.3f}", x.index, x.label, *(f"{edge:.3f}" for edge in (x.left, x.top, x.right, x.bottom))]
                for x in findings.boxes
            ],
        )
    elif findings.points is not None:
        print_table(
            [">score", "point", ">x", ">y"],
            [
                ["" if p.score is None else f"{p.score:.3f}", p.label, f"{p.x:.3f}", f"{p.y:.3f}"]
                for p in findings.points
            ],
        )
    elif findings.regions is not None:
        print_table([">pixels", ">class", "label"], [[f"{x.share:.1%}", x.index, x.label] for x in findings.regions])
    else:
        for name, array in prediction.outputs.items():
            _print_array(name, array)
    if len(prediction.windows) > 1 and findings.classes:
        print_line()
        _print_windows(prediction.windows)


def _print_windows(windows: list[Window]) -> None:
    """Print the top class of each window of a recording."""
    rows = []
    for window in windows:
        assert window.findings.class_scores
        (top_class,) = window.findings.class_scores.select_top(1)
        rows.append(
            [f"{window.start:.3f}", f"{window.end:.3f}", f"{top_class.score:.3f}", top_class.index, top_class.label]
        )
    print_table([">start (s)", ">end (s)", ">score", ">class", "label"], rows)


def _print_array(name: str, array: Array) -> None:
    heading = f"{name}: {format_tensor_type(array.dtype, array.shape)}"
    if array.size > _MAX_PRINTED_VALUES and array.dtype.kind in "iuf":
        with np.errstate(all="ignore"):
            heading += f", from {array.min():.6g} to {array.max():.6g}, mean {array.mean(dtype=np.float64):.6g}"
    print_line(heading, "bold")
    squeezed = array.squeeze()
    values = squeezed if squeezed.ndim <= 2 else squeezed.reshape(math.prod(squeezed.shape[:-1]), squeezed.shape[-1])
    for line in np.array2string(values, max_line_width=110, precision=6, threshold=_MAX_PRINTED_VALUES).splitlines():
        print_line(f"  {line}")


def _run_batch(
    model: Path,
    sources: list[str],
    output: Path | None,
    options: Options,
    workers: int,
    scheduler: str | None,
    json: bool,
) -> None:
    is_printing_to_terminal = output is None and sys.stdout.isatty()
    with Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=Console(stderr=True),
        redirect_stdout=False,
        transient=True,
        disable=is_printing_to_terminal or not sys.stderr.isatty(),
    ) as progress:
        bar = progress.add_task("", total=None)

        def on_row(row: Row, partial_report: BatchReport) -> None:
            progress.update(bar, total=partial_report.files, completed=partial_report.resumed + partial_report.written)
            if row.error:
                print_error(row.error if row.path in row.error else f"{row.path}: {row.error}")

        try:
            report = tools.run_batch(
                model, sources, output, options, workers=workers, scheduler=scheduler, on_row=on_row
            )
        except KeyboardInterrupt:
            print_error("interrupted; run the same command again to resume" if output else "interrupted")
            raise
    if json and output:
        print_json(report)
    else:
        counts = f"{format_count(report.written, 'file')} in {format_duration(report.seconds)}"
        if report.resumed:
            counts += f", and {report.resumed:,} resumed"
        print_notes([*report.assumptions, counts])
    if report.failed:
        raise InputError(
            f"{report.failed:,} of {format_count(report.files, 'file')} failed; their rows have an 'error'"
        )
