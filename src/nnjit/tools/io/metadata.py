"""Reads a .tflite model's TFLITE_METADATA buffer, and the associated files in the ZIP archive appended to the model."""

import io
import struct
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

from nnjit import InputError, InvalidModelError, Model
from nnjit.support.flatbuffer import (
    BYTE,
    FLOAT,
    STRING,
    UINT,
    UNION,
    UNION_KIND,
    Decoder,
    Table,
    numbers,
    table,
    tables,
)
from nnjit.support.snapshot import FileContents
from nnjit.tools.io.calibration import ScoreCalibration, ScoreTransformation, parse_calibration_parameters
from nnjit.tools.io.labels import Labels, parse_plain_labels

_IMAGE, _BOX, _AUDIO = 2, 3, 4  # the union ContentProperties
_NORMALIZATION, _CALIBRATION, _THRESHOLDING = 1, 2, 3  # the union ProcessUnitOptions
_LABEL_FILE_TYPES, _CALIBRATION_FILE_TYPES = (2, 3), (4,)  # the enum AssociatedFileType
_PIXEL_COORDINATES = 1  # the enum CoordinateType
_MAX_ASSOCIATED_FILE_BYTES = 2**24

_BOX_PROPERTIES = Table("BoundingBoxProperties", index=numbers("I"), type=BYTE, coordinate_type=BYTE)
_AUDIO_PROPERTIES = Table("AudioProperties", sample_rate=UINT, channels=UINT)
_NORMALIZATION_OPTIONS = Table("NormalizationOptions", mean=numbers("f"), std=numbers("f"))
_CALIBRATION_OPTIONS = Table("ScoreCalibrationOptions", transformation=BYTE, default_score=FLOAT)
_THRESHOLDING_OPTIONS = Table("ScoreThresholdingOptions", threshold=FLOAT)
_TENSOR = Table(
    "TensorMetadata",
    name=STRING,
    description=None,
    dimension_names=None,
    content=table(Table("Content", kind=UNION_KIND, properties=UNION)),
    process_units=tables(Table("ProcessUnit", kind=UNION_KIND, options=UNION)),
    stats=None,
    associated_files=tables(Table("AssociatedFile", name=STRING, description=None, type=BYTE)),
)
_SUBGRAPH = Table("SubGraphMetadata", name=None, description=None, inputs=tables(_TENSOR), outputs=tables(_TENSOR))
_MODEL = Table("ModelMetadata", name=None, description=None, version=None, subgraphs=tables(_SUBGRAPH))


class BoxEncoding(IntEnum):
    BOUNDARIES = 1  # left, top, right, bottom
    UPPER_LEFT = 2  # left, top, width, height
    CENTER = 3  # centre x, centre y, width, height


class BoxFormat(NamedTuple):
    encoding: BoxEncoding
    order: tuple[int, ...]  # the index in the tensor of each of the encoding's four values
    is_in_pixels: bool = False


@dataclass
class TensorMetadata:
    name: str = ""
    is_image: bool = False
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    sample_rate: int | None = None
    channel_count: int | None = None  # of audio
    box_format: BoxFormat | None = None
    threshold: float | None = None
    labels: Labels | None = None
    calibration: ScoreCalibration | None = None


@dataclass
class ModelMetadata:
    """`inputs` and `outputs` have an entry for every tensor, which is empty if the model does not describe it."""

    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]
    warnings: list[str] = field(default_factory=list)  # about parts that could not be read


def read_metadata(model: Model, model_bytes: FileContents) -> ModelMetadata:
    """Read the metadata of `model`, whose file is `model_bytes`. Corrupt metadata produces a warning, not an error."""
    empty = ModelMetadata([TensorMetadata() for _ in model.inputs], [TensorMetadata() for _ in model.outputs])
    if "TFLITE_METADATA" not in model.program.metadata:
        return empty
    reader = _MetadataReader(bytes(model.program.metadata["TFLITE_METADATA"]), model_bytes)
    try:
        inputs, outputs = reader.read_main_subgraph()
    except (InvalidModelError, struct.error) as error:
        reason = error if isinstance(error, InvalidModelError) else "the buffer is truncated"
        empty.warnings.append(f"the model's metadata is ignored: {reason}")
        return empty
    return ModelMetadata(
        inputs if len(inputs) == len(empty.inputs) else empty.inputs,
        outputs if len(outputs) == len(empty.outputs) else empty.outputs,
        reader.warnings,
    )


class _MetadataReader:
    def __init__(self, buffer: bytes, model_bytes: FileContents) -> None:
        self._decoder, self._model_bytes = Decoder(buffer), model_bytes
        self.warnings: list[str] = []

    def read_main_subgraph(self) -> tuple[list[TensorMetadata], list[TensorMetadata]]:
        for subgraph in self._decoder.read_root(_MODEL)["subgraphs"]:
            return list(map(self._read_tensor, subgraph["inputs"])), list(map(self._read_tensor, subgraph["outputs"]))
        return [], []

    def _read_tensor(self, fields: dict[str, Any]) -> TensorMetadata:
        metadata, files = TensorMetadata(fields["name"]), fields["associated_files"]
        if content := fields["content"]:
            metadata.is_image = content["kind"] == _IMAGE
            if content["kind"] == _AUDIO and content["properties"]:
                audio = self._decoder.read_table(content["properties"], _AUDIO_PROPERTIES)
                metadata.sample_rate, metadata.channel_count = audio["sample_rate"] or None, audio["channels"] or None
            if content["kind"] == _BOX and content["properties"]:
                metadata.box_format = self._read_box_format(content["properties"])
        option_offsets = {unit["kind"]: unit["options"] for unit in fields["process_units"]}
        if offset := option_offsets.get(_NORMALIZATION):
            normalization = self._decoder.read_table(offset, _NORMALIZATION_OPTIONS)
            metadata.mean, metadata.std = normalization["mean"], normalization["std"]
        if offset := option_offsets.get(_THRESHOLDING):
            metadata.threshold = self._decoder.read_table(offset, _THRESHOLDING_OPTIONS)["threshold"]
        if offset := option_offsets.get(_CALIBRATION):
            metadata.calibration = self._read_calibration(offset, files)
        metadata.labels = self._read_associated_file(files, _LABEL_FILE_TYPES, parse_plain_labels)
        return metadata

    def _read_box_format(self, offset: int) -> BoxFormat | None:
        box = self._decoder.read_table(offset, _BOX_PROPERTIES)
        order = box["index"] or (0, 1, 2, 3)
        if box["type"] not in BoxEncoding or sorted(order) != [0, 1, 2, 3]:
            return None
        return BoxFormat(BoxEncoding(box["type"]), order, box["coordinate_type"] == _PIXEL_COORDINATES)

    def _read_calibration(self, offset: int, files: Sequence[dict[str, Any]]) -> ScoreCalibration | None:
        options = self._decoder.read_table(offset, _CALIBRATION_OPTIONS)
        if options["transformation"] not in ScoreTransformation:
            raise InvalidModelError(f"unknown score transformation {options['transformation']}")
        parameters = self._read_associated_file(files, _CALIBRATION_FILE_TYPES, parse_calibration_parameters)
        if parameters is None:
            return None
        return ScoreCalibration(parameters, ScoreTransformation(options["transformation"]), options["default_score"])

    def _read_associated_file[Parsed](
        self, files: Sequence[dict[str, Any]], file_types: Sequence[int], parse: Callable[[bytes], Parsed]
    ) -> Parsed | None:
        """Parse the first of `files` with one of `file_types`. Later ones are translations."""
        name = next((file["name"] for file in files if file["type"] in file_types), None)
        if name is None:
            return None
        try:
            return parse(self._extract(name))
        except InputError as error:
            self.warnings.append(f"the metadata's associated file {name!r} is ignored: {error}")
            return None

    def _extract(self, name: str) -> bytes:
        try:
            with zipfile.ZipFile(io.BytesIO(self._model_bytes)) as archive, archive.open(name) as member:
                content = member.read(_MAX_ASSOCIATED_FILE_BYTES + 1)
        except Exception:  # zipfile raises many exception types on a corrupt archive
            # Tools that edit a model often drop the archive and keep the metadata.
            raise InputError("the model file has no readable copy of it") from None
        if len(content) > _MAX_ASSOCIATED_FILE_BYTES:
            raise InputError(f"the file is larger than {_MAX_ASSOCIATED_FILE_BYTES:,} bytes")
        return content
