"""Runs a model on many files, and writes one row of JSON for each."""

import dataclasses
import os
import sys
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial

from nnjit import InputError
from nnjit.tools.batch.file_queue import PendingFiles, find_files, is_pattern
from nnjit.tools.batch.job import Job, Row
from nnjit.tools.batch.journal import Journal
from nnjit.tools.batch.workers import run_in_process_pool, run_in_this_process, run_on_cluster
from nnjit.tools.inference.model_context import ModelSource, NamedSource, list_input_paths, parse_source
from nnjit.tools.inference.prediction import Predictor
from nnjit.tools.io.files import check_output_paths, get_suffix, identify_file, read_file
from nnjit.tools.io.inputs import get_source_path, is_literal
from nnjit.tools.options import FilePath, Options

_MIN_FILES_PER_PROCESS = 64
_MAX_ASSUMPTIONS = 20
_NON_JSONL_SUFFIXES = (".npz", ".npy", ".bin", ".json", ".csv", ".tsv")


@dataclass
class BatchReport:
    files: int
    resumed: int = 0  # files that already had a valid row
    failed: int = 0  # files whose row is an error, from this run or an earlier one
    written: int = 0
    seconds: float = 0.0
    assumptions: list[str] = field(default_factory=list)

    def record_row(self, row: Row) -> None:
        self.written += 1
        self.failed += row.error is not None
        if len(self.assumptions) < _MAX_ASSUMPTIONS:
            self.assumptions += [note for note in row.assumptions if note not in self.assumptions]


def run_batch(
    model: ModelSource,
    inputs: FilePath | Iterable[FilePath],
    output: FilePath | None = None,
    options: Options | None = None,
    *,
    workers: int = 1,
    scheduler: str | None = None,
    on_row: Callable[[Row, BatchReport], None] = lambda row, report: None,
) -> BatchReport:
    """Run `model` on each file in `inputs`, and write the rows to `output`, or to standard output.

    `inputs` are files, directories and glob patterns, and "NAME=SOURCE" for each other input of the model. A file is
    skipped if `output` already has a row for its current contents.
    """
    options = options or Options()
    if get_suffix(output) in _NON_JSONL_SUFFIXES:
        raise InputError(f"{output}: a batch writes JSON Lines, so name a .jsonl file")
    sources, shared_sources = _split_inputs(inputs)
    check_output_paths([output], list_input_paths(model, shared_sources, options))
    start_time = time.perf_counter()
    with ExitStack() as stack:
        pending = stack.enter_context(closing(PendingFiles(_find_input_files(sources, output))))
        report = BatchReport(len(pending))
        if not report.files:
            raise InputError(f"no files were found in {', '.join(map(str, sources)) or 'the inputs'}")
        if options.threads is None and (scheduler or _limit_worker_count(workers, report.files) > 1):
            options = dataclasses.replace(options, threads=1)
        job = Job(Predictor(model, options), shared_sources)
        job.predictor.validate_with_zeros(shared_sources)
        write_row: Callable[[str], None]
        if output and (os.path.isfile(output) or not os.path.exists(output)):
            journal = stack.enter_context(closing(Journal(output)))
            report.failed, write_row = journal.resume(job, pending), journal.append
            report.resumed = report.files - len(pending)
        else:  # standard output, a pipe or a device has no earlier rows
            write_row = partial(
                print, file=stack.enter_context(open(output, "w")) if output else sys.stdout, flush=True
            )
        for row in stack.enter_context(closing(_start_job(job, pending, workers, scheduler))):
            # `validate_with_zeros` cannot check dynamic shapes. After one success, a mismatch is caused by the file.
            if row.is_output_mismatch and report.failed == report.resumed + report.written:
                raise InputError(f"{row.path}: {row.error}")
            write_row(row.json)
            report.record_row(row)
            on_row(row, report)
    report.seconds = time.perf_counter() - start_time
    return report


def is_batch(input_count: int, arguments: Sequence[str]) -> bool:
    """Return whether `arguments` name many files for one input: a directory, a pattern or its expansion."""
    positional = [argument for argument in arguments if parse_source(argument).name is None]
    free_input_count = input_count - (len(arguments) - len(positional))
    if free_input_count == 1 and len(positional) > 1:
        return True
    return any(os.path.isdir(source) or (is_pattern(source) and not is_literal(source)) for source in positional)


def _split_inputs(inputs: FilePath | Iterable[FilePath]) -> tuple[list[FilePath], list[NamedSource]]:
    """Return the sources of the batch's files, and the shared inputs.

    Shared files are read now, so that every row uses the same contents, on whichever machine.
    """
    sources, shared_sources = [], []
    for argument in [inputs] if isinstance(inputs, str | os.PathLike) else inputs:
        name, source = parse_source(argument)
        if name is None:
            sources.append(argument)
        else:
            path = get_source_path(source)
            shared_sources.append(NamedSource(name, source if path is None else read_file(path)))
    return sources, shared_sources


def _find_input_files(sources: Iterable[FilePath], output: FilePath | None) -> Iterator[str]:
    """Yield the files in `sources` other than `output`, which may be in an input directory."""
    paths = (path for source in sources for path in find_files(source))
    if output is None:
        return paths
    output_identity = identify_file(output)
    return (path for path in paths if identify_file(path) != output_identity)


def _limit_worker_count(worker_count: int, file_count: int) -> int:
    return min(worker_count, file_count // _MIN_FILES_PER_PROCESS)


def _start_job(job: Job, pending: PendingFiles, worker_count: int, scheduler: str | None) -> Generator[Row]:
    if scheduler:
        return run_on_cluster(job, pending, scheduler)
    worker_count = _limit_worker_count(worker_count, len(pending))
    return run_in_process_pool(job, pending, worker_count) if worker_count > 1 else run_in_this_process(job, pending)
