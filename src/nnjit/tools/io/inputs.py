"""Converts files, arrays, literals and keywords into a model's input arrays."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image

from nnjit import InputError, TensorInfo
from nnjit.ir import Array, get_value_range
from nnjit.tools.io.arrays import (
    cast_exactly,
    check_size_limits,
    get_default_shape,
    is_quantized,
    quantize,
    reshape_to_tensor,
)
from nnjit.tools.io.audio import AUDIO_SUFFIXES, AudioReader, AudioWindow
from nnjit.tools.io.files import (
    InMemoryFile,
    add_error_context,
    decode_text,
    get_suffix,
    read_arrays,
    read_file,
    split_lines,
)
from nnjit.tools.io.formatting import format_shape
from nnjit.tools.io.image_tensors import convert_image_to_tensor
from nnjit.tools.io.images import convert_to_display_form, decode_image
from nnjit.tools.io.metadata import TensorMetadata
from nnjit.tools.io.text_tensors import convert_json_to_array, parse_json, parse_numbers, parse_table
from nnjit.tools.options import FilePath, Options

_TEXT_SUFFIXES = (".txt", ".csv", ".tsv")
_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_RAW_SUFFIXES = (".bin", ".raw", ".dat")
_KEYWORDS = ("random", "zeros")
_LITERAL = re.compile(r"[-+\[\s]*\.?\d[-+\d.,eE\[\]\s]*")


type Source = FilePath | InMemoryFile | Array | np.generic | Image.Image
"""A file, an array, an image, a string of numbers, "random" or "zeros"."""


@dataclass
class InputValue:
    """The data for one input of a model."""

    array: Array  # for a recording, the first window
    description: str = ""  # of the conversions and assumptions that were applied
    image: Image.Image | None = None  # at its original size
    window: AudioWindow | None = None
    later_windows: Iterator[AudioWindow] = field(default_factory=lambda: iter(()))


def is_literal(source: str) -> bool:
    """Return whether `source` is a string of numbers and not the name of a file."""
    return bool(_LITERAL.fullmatch(source)) and not os.path.exists(source)


def get_source_path(source: object) -> str | None:
    """Return the path of the file that `source` names, or None for any other kind of source."""
    if isinstance(source, InMemoryFile):
        return source.path
    if isinstance(source, str) and (source in _KEYWORDS or is_literal(source)):
        return None
    return os.fspath(source) if isinstance(source, str | os.PathLike) else None


@dataclass(frozen=True)
class InputReader:
    """Reads sources for the model's input at `index`."""

    index: int
    info: TensorInfo
    names: Sequence[str]  # the tensor's name, and its aliases in a signature
    metadata: TensorMetadata
    options: Options
    allow_defaults: bool = False  # for an unknown normalisation or sample rate

    def read(self, source: Source, *, require_name: bool = False) -> InputValue:
        """`require_name` means that `source` serves several inputs, so it must have an entry for this one."""
        path = get_source_path(source)
        context = f"input {self.info.name!r}" if path is None else f"{path}, for input {self.info.name!r}"
        if path is None:
            with add_error_context(context):
                return self._read_object(source)
        if get_suffix(source) in AUDIO_SUFFIXES and self.info.dtype.kind != "O":
            return self._read_audio(source if isinstance(source, InMemoryFile) else path, context)
        file = source if isinstance(source, InMemoryFile) else read_file(path)
        with add_error_context(context):
            return self._read_file(file, require_name)

    def _read_object(self, source: Source) -> InputValue:
        if isinstance(source, np.ndarray | np.generic):
            return self._convert_array(np.asarray(source))
        if isinstance(source, Image.Image):
            return self._convert_image(convert_to_display_form(source))
        if not isinstance(source, str):
            raise InputError(f"expected a path, a NumPy array or a Pillow image, not a {type(source).__name__}")
        return self._generate(is_random=source == "random") if source in _KEYWORDS else self._parse_text(source)

    def _read_file(self, file: InMemoryFile, require_name: bool) -> InputValue:
        suffix, info = get_suffix(file), self.info
        if suffix in (".npy", ".npz"):
            return self._convert_array(self._select_entry(read_arrays(file), require_name))
        if suffix == ".json":
            return self._convert_json(parse_json(decode_text(file.content)), require_name)
        if suffix in _TEXT_SUFFIXES:
            return self._parse_text(decode_text(file.content), _DELIMITERS.get(suffix))
        if info.dtype.kind == "O":
            string = np.array([file.content], object)
            return InputValue(reshape_to_tensor(string, info), "the file's bytes, as one string")
        if suffix in _RAW_SUFFIXES:
            if len(file.content) % info.dtype.itemsize:
                raise InputError(f"{len(file.content)} bytes are not a whole number of {info.dtype} values")
            return InputValue(reshape_to_tensor(np.frombuffer(file.content, info.dtype), info))
        return self._convert_image(decode_image(file.content))

    def _read_audio(self, source: FilePath | InMemoryFile, context: str) -> InputValue:
        sample_rate = self.options.sample_rate or self.metadata.sample_rate
        if not isinstance(source, InMemoryFile) and not (os.path.isfile(source) and os.access(source, os.R_OK)):
            source = read_file(source)  # reads a pipe, or raises the operating system's error
        with add_error_context(context):
            reader = AudioReader(source, self.info, sample_rate, self.metadata.channel_count, self.allow_defaults)

        def read_windows() -> Iterator[AudioWindow]:
            with add_error_context(context):
                yield from reader.read_windows()

        windows = read_windows()
        first = next(windows)
        return InputValue(first.tensor, reader.description, window=first, later_windows=windows)

    def _convert_image(self, image: Image.Image) -> InputValue:
        array, description = convert_image_to_tensor(image, self.info, self.metadata, self.options, self.allow_defaults)
        return InputValue(array, description, image)

    def _select_entry[Entry](self, entries: Mapping[str, Entry], require_name: bool) -> Entry:
        for key in (*self.names, f"arr_{self.index}"):
            if key in entries:
                return entries[key]
        if require_name or len(entries) != 1:
            raise InputError(f"none of the file's arrays {list(entries)} has the input's name")
        return next(iter(entries.values()))

    def _convert_array(self, array: Array) -> InputValue:
        info = self.info
        if info.shape and array.ndim == len(info.shape) - 1 and info.shape[0] in (None, 1):
            array = array[None]
        if array.dtype == info.dtype or info.dtype.kind == "O":
            return InputValue(array)
        if is_quantized(info) and array.dtype.kind == "f":
            return InputValue(quantize(array, info), f"{array.dtype} values were quantised to {info.dtype}")
        return InputValue(cast_exactly(array, info), f"{array.dtype} values were converted to {info.dtype}")

    def _parse_text(self, text: str, delimiter: str | None = None) -> InputValue:
        if self.info.dtype.kind == "O":
            return InputValue(reshape_to_tensor(np.array(split_lines(text), object), self.info), "one string per line")
        return self._convert_numbers(parse_table(text, delimiter) if delimiter else parse_numbers(text))

    def _convert_json(self, document: Any, require_name: bool) -> InputValue:
        if isinstance(document, dict):
            document = self._select_entry(document, require_name)
        elif require_name:
            raise InputError("a JSON file for several inputs must be an object with an entry for each input's name")
        if self.info.dtype.kind == "O":
            return InputValue(reshape_to_tensor(np.array(document, object), self.info))
        return self._convert_numbers(convert_json_to_array(document))

    def _convert_numbers(self, numbers: Array) -> InputValue:
        info, values = self.info, reshape_to_tensor(numbers, self.info)
        if not is_quantized(info):
            return InputValue(cast_exactly(values, info))
        if self.options.quantize:
            return InputValue(quantize(values, info))
        return InputValue(cast_exactly(values, info), "the numbers are stored integers; --quantize takes real values")

    def _generate(self, is_random: bool) -> InputValue:
        info, seed = self.info, self.options.seed
        dtype, shape = info.dtype, get_default_shape(info)
        check_size_limits(dtype, shape)
        shape_notes = (
            [] if shape == info.shape else [f"{format_shape(info.shape)} as {list(shape)}; --shape changes it"]
        )
        if dtype.kind == "O":
            return InputValue(np.full(shape, b"", object), "empty strings")
        if not is_random:
            return InputValue(quantize(np.zeros(shape), info), "".join(shape_notes))
        generator = np.random.default_rng([seed, self.index])
        values: Array
        if dtype.kind in "fc":
            values = generator.uniform(-1, 1, shape)
        elif is_quantized(info) or dtype.itemsize == 1:
            values = generator.integers(*get_value_range(dtype), shape, dtype, endpoint=True)
        else:  # probably indices, sizes or masks, for which larger values may be out of range
            values = generator.integers(0, 1, shape, endpoint=True)
        return InputValue(np.asarray(values, dtype), "; ".join([f"random values with seed {seed}", *shape_notes]))
