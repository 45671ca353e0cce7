"""A batch job: its identifier, and the conversion of one file to one row."""

import dataclasses
import hashlib
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from nnjit import Error, InputError
from nnjit.tools.batch.fingerprints import compute_fingerprint
from nnjit.tools.inference.model_context import ModelContext, NamedSource
from nnjit.tools.inference.prediction import Predictor
from nnjit.tools.io.errors import OutputMismatchError, PreprocessingError
from nnjit.tools.io.extras import MissingPackageError
from nnjit.tools.io.files import InMemoryFile, read_file
from nnjit.tools.io.labels import Labels
from nnjit.tools.io.serialization import to_json
from nnjit.tools.options import Options


class Row(NamedTuple):
    path: str
    json: str
    error: str | None = None
    assumptions: Sequence[str] = ()
    is_output_mismatch: bool = False  # the error is that the labels or the task do not match the outputs


@dataclass(frozen=True)
class BatchItem:
    """One input file. The fingerprint is taken before the file is read, so a concurrent change invalidates the row."""

    path: str
    fingerprint: str | None
    source: Path | InMemoryFile | InputError

    @classmethod
    def from_path(cls, path: str) -> BatchItem:
        return cls(path, compute_fingerprint(path), Path(path))

    @classmethod
    def load(cls, path: str) -> BatchItem:
        """Return an item that holds the file's contents, or the error from reading it, for another machine."""
        fingerprint = compute_fingerprint(path)
        try:
            return cls(path, fingerprint, read_file(path))
        except InputError as error:
            return cls(path, fingerprint, error)


class Job:
    def __init__(self, predictor: Predictor, shared_sources: Sequence[NamedSource]) -> None:
        """`shared_sources` are the inputs that are the same for every file. Those that are files are in memory."""
        self.predictor, self.shared_sources = predictor, shared_sources
        shared = [describe_shared_source(source) for source in shared_sources]
        shared += [
            hashlib.sha256(source.content).hexdigest()
            for _, source in shared_sources
            if isinstance(source, InMemoryFile)
        ]
        self.id = compute_job_id(predictor.context, predictor.context.options, predictor.decoder.labels.default, shared)

    def process(self, item: BatchItem) -> Row:
        fields: dict[str, Any] = {"file": item.path, "job": self.id, "fingerprint": item.fingerprint}
        try:
            if isinstance(item.source, InputError):
                raise item.source
            prediction = self.predictor([item.source, *self.shared_sources])
        except MissingPackageError, PreprocessingError:  # independent of the file, so the job stops with no row for it
            raise
        except Exception as error:  # decoders raise many exception types, and one file must not stop the others
            message = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
            if not isinstance(error, InputError):
                fields["fingerprint"] = None  # a limit or a lack of memory may be temporary, so resuming retries it
            is_output_mismatch = isinstance(error, OutputMismatchError)
            return Row(item.path, to_json(fields | {"error": message}), message, (), is_output_mismatch)
        return Row(item.path, to_json(fields | prediction.to_dict()), None, prediction.assumptions)


def describe_shared_source(named: NamedSource) -> str:
    return f"{named.name}={named.source.path if isinstance(named.source, InMemoryFile) else named.source}"


def compute_job_id(context: ModelContext, options: Options, labels: Labels | None, shared: Sequence[str]) -> str:
    """Hash everything but the input file that determines a row, so that a job never resumes another job's output.

    Existing batch files hold these IDs, so the serialised form must not change: a new field of Options must be left
    out while it has its default value.
    """
    model_digest = hashlib.sha256(context.snapshot.data or pickle.dumps(context.model)).hexdigest()
    fields = vars(dataclasses.replace(options, threads=None, cache=True, labels=None))
    del fields["member"]  # the digest is that of the member
    if options.precision is None:
        del fields["precision"]
    settings = to_json([model_digest, fields, labels, shared])
    return hashlib.sha256(settings.encode()).hexdigest()[:8]
