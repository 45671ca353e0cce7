"""A loaded model with its options, its metadata and a reader for each input."""

import dataclasses
import glob
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nnjit import CompiledModel, InputError, InvalidModelError, Model
from nnjit.api.binding import reshape_inputs
from nnjit.api.loading import FileModel, load_snapshot
from nnjit.bundles import select_model
from nnjit.support.snapshot import Snapshot
from nnjit.tools.inference.model_inputs import ModelInputs
from nnjit.tools.io.files import InMemoryFile, get_suffix
from nnjit.tools.io.formatting import format_count
from nnjit.tools.io.inputs import InputReader, Source, get_source_path
from nnjit.tools.io.metadata import read_metadata
from nnjit.tools.options import FilePath, Options


class NamedSource(NamedTuple):
    name: str | int | None  # an input's name or index; None for a positional source
    source: Source


type ModelSource = FilePath | bytes | Model
type Sources = Sequence[Source | NamedSource] | Mapping[str | int, Source] | Source
"""One source, or several by position or by name. In a sequence, the string "NAME=SOURCE" is a named source."""


class ModelContext:
    def __init__(self, model: ModelSource | Snapshot, options: Options | None = None) -> None:
        self.name, self.options = get_model_name(model), options or Options()
        with add_model_path_to_errors(model):
            self.snapshot = read_model_file(model, self.options.member)  # empty for a Model that has no file
            main_model = model if isinstance(model, Model) else load_snapshot(self.snapshot)
        self.model = _select_signature(main_model, self.options.signature)
        self.metadata = read_metadata(self.model, self.snapshot.data)
        self._input_names = [
            [info.name, *_get_input_aliases(main_model, self.options.signature, tensor)]
            for info, tensor in zip(self.model.inputs, self.model.program.inputs, strict=True)
        ]
        self.shapes: dict[str | int, Sequence[int]] = {
            self._find_input_index(key): shape for key, shape in self.options.shapes.items()
        }
        self.input_readers = [
            InputReader(index, info, self._input_names[index], self.metadata.inputs[index], self.options)
            for index, info in enumerate(reshape_inputs(self.model.inputs, self.shapes))
        ]

    def compile(self, variant: Model | None = None) -> CompiledModel:
        """Compile the model, or a `variant` of it whose leading inputs are the same."""
        options = self.options
        return (variant or self.model).compile(
            options.threads, options.backend, self.shapes, options.cache, precision=options.precision
        )

    def read_inputs(self, sources: Sources = (), *, allow_defaults: bool = False) -> ModelInputs:
        """Read a source for every input. With no `sources`, all inputs are random.

        With `allow_defaults`, an unknown normalisation or sample rate gets a default value instead of an error.
        """
        named, positional = self._split_sources(sources)
        free_indices = [reader.index for reader in self.input_readers if reader.index not in named]
        if len(positional) > len(free_indices):
            input_count = format_count(len(self.input_readers), "input")
            raise InputError(f"the model has {input_count}, but {len(named) + len(positional)} were given")
        is_archive = len(positional) == 1 < len(free_indices) and get_suffix(positional[0]) in (".npz", ".json")
        assigned = named | dict(zip(free_indices, positional * (len(free_indices) if is_archive else 1), strict=False))
        values, assumptions = [], list(self.metadata.warnings)
        for index, reader in enumerate(self.input_readers):
            if assigned and index not in assigned:
                raise InputError(f"input {index} ({reader.info.name!r}) needs a file, numbers, 'zeros' or 'random'")
            reader = dataclasses.replace(reader, allow_defaults=allow_defaults)
            value = reader.read(assigned.get(index, "random"), require_name=is_archive and index not in named)
            values.append(value)
            if value.description:
                assumptions.append(f"input {reader.info.name!r}: {value.description}")
        return ModelInputs(values, assumptions)

    def read_single_run_inputs(self, sources: Sources = ()) -> ModelInputs:
        """Read the inputs for a tool that analyses one run, and for which any plausible values will do."""
        inputs = self.read_inputs(sources, allow_defaults=True)
        if any(next(value.later_windows, None) for value in inputs.values):
            inputs.assumptions.append("only the first window of the recording is used")
        return inputs

    def _split_sources(self, sources: Sources) -> tuple[dict[int, Source], list[Source]]:
        """Return the named sources by input index, and the positional sources."""
        named: dict[int, Source] = {}
        positional = []
        for name, source in parse_sources(sources):
            if name is None:
                positional.append(source)
            elif (index := self._find_input_index(name)) in named:
                raise InputError(f"input {name!r} was given twice")
            else:
                named[index] = source
        return named, positional

    def _find_input_index(self, key: str | int) -> int:
        for index, names in enumerate(self._input_names):
            if key in names:
                return index
        if str(key).isdecimal() and int(key) < len(self._input_names):
            return int(key)
        known_names = ", ".join(" or ".join(map(repr, names)) for names in self._input_names)
        raise InputError(f"the model has no input {key!r}; its inputs are {known_names}")


def get_model_name(model: ModelSource | Snapshot) -> str:
    return Path(model).name if isinstance(model, str | os.PathLike) else "model"


def open_model_source(model: ModelSource | Snapshot) -> Snapshot:
    """Return the contents of the file, which may be a bundle, or no bytes for a Model that is not a whole file."""
    if isinstance(model, Model):
        return model.file.snapshot if isinstance(model, FileModel) and model.signature_key is None else Snapshot(b"")
    if not isinstance(model, str | os.PathLike):
        return model if isinstance(model, Snapshot) else Snapshot(bytes(model))
    try:
        return Snapshot.from_file(model)
    except OSError as error:
        raise InputError(f"{os.fspath(model)}: {error.strerror}") from error


def read_model_file(model: ModelSource | Snapshot, member: str | None) -> Snapshot:
    """Return the contents of the .tflite file, or of the bundle's `member`."""
    return select_model(open_model_source(model), member)


@contextmanager
def add_model_path_to_errors(model: ModelSource | Snapshot) -> Iterator[None]:
    """Prefix an InvalidModelError with the model's path, because a command may take several files."""
    try:
        yield
    except InvalidModelError as error:
        if isinstance(model, str | os.PathLike):
            error.add_context(os.fspath(model))
        raise


def parse_sources(sources: Sources) -> list[NamedSource]:
    if isinstance(sources, Mapping):
        return [NamedSource(name, source) for name, source in sources.items()]
    if isinstance(sources, str | bytes | InMemoryFile | np.ndarray) or not isinstance(sources, Iterable):
        return [parse_source(sources)]
    return [parse_source(source) for source in sources]


def parse_source(source: Source | NamedSource) -> NamedSource:
    """Split "NAME=SOURCE", unless the whole string is a file or a pattern with matches."""
    if isinstance(source, NamedSource):
        return source
    if (
        isinstance(source, str)
        and "=" in source
        and not os.path.exists(source)
        and not any(glob.iglob(source, recursive=True))
    ):
        return NamedSource(*source.split("=", 1))
    return NamedSource(None, source)


def list_input_paths(model: ModelSource, sources: Sources, options: Options) -> list[FilePath]:
    """Return every file that a tool reads: the model, the labels and the sources."""
    model_path = model if isinstance(model, str | os.PathLike) else None
    source_paths = (get_source_path(source) for _, source in parse_sources(sources))
    return [path for path in (model_path, options.labels, *source_paths) if path is not None]


def _select_signature(model: Model, key: str | None) -> Model:
    if key is None:
        return model
    signatures = model.program.signatures
    if key not in signatures:
        raise InputError(f"the model has no signature {key!r}; its signatures are {list(signatures)}")
    return model.derive(signatures[key].program, _select_signature, key)


def _get_input_aliases(model: Model, key: str | None, tensor: int) -> list[str]:
    """Return the names of `tensor` in the signature `key`, or in the only signature if `key` is None."""
    signatures = model.program.signatures
    if key is None and len(signatures) != 1:
        return []
    signature = signatures[key or next(iter(signatures))]
    return [name for name, index in signature.inputs.items() if index == tensor]
