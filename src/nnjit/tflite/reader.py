"""Parses a .tflite file into records, and checks that all their indices are in range."""

from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from nnjit.support.errors import InvalidModelError, UnsupportedError
from nnjit.support.flatbuffer import Decoder
from nnjit.support.snapshot import FileContents
from nnjit.tflite import codes, schema
from nnjit.tflite.records import (
    OMITTED,
    AffineRecord,
    BlockwiseRecord,
    DimensionRecord,
    ModelRecord,
    OperatorRecord,
    SignatureRecord,
    SparsityRecord,
    SubgraphRecord,
    TensorRecord,
)

IDENTIFIER = b"TFL3"
SCHEMA_VERSION = 3

Fields = dict[str, Any]


def read_model(data: FileContents) -> ModelRecord:
    """Parse `data`. The constants in the result are views of it."""
    if (identifier := bytes(data[4:8])) != IDENTIFIER:
        raise InvalidModelError(f"this is not a .tflite model: bytes 4 to 7 are {identifier!r}, not {IDENTIFIER!r}")
    return _ModelReader(data).read_model()


class _ModelReader:
    def __init__(self, data: FileContents) -> None:
        self._bytes = np.frombuffer(data, np.uint8)
        self._decoder = Decoder(data)
        self._root = self._decoder.read_root(schema.MODEL)
        self._buffers = [self._read_buffer(index, fields) for index, fields in enumerate(self._root["buffers"])]

    def read_model(self) -> ModelRecord:
        root = self._root
        if root["version"] != SCHEMA_VERSION:
            raise UnsupportedError(f"the model has schema version {root['version']}; nnjit reads {SCHEMA_VERSION}")
        if not root["subgraphs"]:
            raise InvalidModelError("the model has no subgraph")
        subgraphs = [self._read_subgraph(index, fields) for index, fields in enumerate(root["subgraphs"])]
        # Tools that edit graphs leave dangling signatures and metadata behind. LiteRT still runs such a model.
        signatures = {fields["signature_key"]: _read_signature(fields) for fields in root["signature_defs"]}
        signatures = {key: signature for key, signature in signatures.items() if _is_in_range(signature, subgraphs)}
        metadata = {}
        for fields in root["metadata"]:
            content = self._buffers[fields["buffer"]] if fields["buffer"] < len(self._buffers) else None
            if content is not None:
                self._decoder.count_decoded_bytes(content.size)
                metadata[fields["name"]] = content
        return ModelRecord(subgraphs, signatures, metadata, root["description"])

    def _read_buffer(self, index: int, fields: Fields) -> np.ndarray | None:
        content = self._get_stored_bytes(fields["data"], fields["offset"], fields["size"], f"buffer {index}")
        return content if content is not None and content.size else None

    def _get_stored_bytes(self, inline: np.ndarray | None, offset: int, size: int, owner: str) -> np.ndarray | None:
        """Return bytes stored inline or, in large models, after the FlatBuffer. An `offset` of 1 is a placeholder."""
        if inline is not None or offset <= 1:
            return inline
        if offset + size > self._bytes.size:
            raise InvalidModelError(
                f"the file is truncated or damaged: {owner} has {size} bytes at offset {offset}, but the file size is "
                f"{self._bytes.size}"
            )
        return self._bytes[offset : offset + size]

    def _read_subgraph(self, index: int, fields: Fields) -> SubgraphRecord:
        count = len(fields["tensors"])
        _check_tensor_indices(fields["inputs"] + fields["outputs"], count, f"subgraph {index}")
        return SubgraphRecord(
            [self._read_tensor(position, tensor, count) for position, tensor in enumerate(fields["tensors"])],
            [self._read_operator(position, operator, count) for position, operator in enumerate(fields["operators"])],
            fields["inputs"],
            fields["outputs"],
            fields["name"],
        )

    def _read_tensor(self, index: int, fields: Fields, tensor_count: int) -> TensorRecord:
        owner = f"tensor {index} ({fields['name']!r})"
        shape, signature = fields["shape"], fields["shape_signature"]
        if shape and min(shape) < 0:
            raise InvalidModelError(f"{owner} has a negative size in its shape {list(shape)}")
        tensor = TensorRecord(fields["name"], codes.get_type_name(fields["type"]), shape, signature)
        tensor.is_variable = fields["is_variable"]
        if fields["buffer"]:  # Buffer 0 is always empty.
            tensor.data = _get_by_index(self._buffers, fields["buffer"], owner, "buffer")
        if tensor.is_variable and tensor.data is not None:
            raise InvalidModelError(f"{owner} is a variable, so it cannot have constant data")
        if fields["external_buffer"]:
            tensor.unsupported = "weights in another file"
        if fields["sparsity"] and tensor.data is not None:
            tensor.sparsity = self._read_sparsity(fields["sparsity"], owner)
        if quantization := fields["quantization"]:
            self._read_quantization(tensor, quantization, tensor_count, owner)
        return tensor

    def _read_quantization(self, tensor: TensorRecord, fields: Fields, tensor_count: int, owner: str) -> None:
        kind = schema.QUANTIZATION_DETAILS.get(fields["details_type"], "unknown") if fields["details"] else None
        if kind == "blockwise":
            blocks = self._decoder.read_table(fields["details"], schema.BLOCKWISE)
            _check_tensor_indices([blocks["scales"]], tensor_count, owner)
            _check_tensor_indices([blocks["zero_points"]], tensor_count, owner, allow_omitted=True)
            tensor.quantization = BlockwiseRecord(**blocks)
        elif kind not in (None, "custom"):
            tensor.unsupported = f"{kind} quantisation"
        elif fields["scale"] is not None and fields["scale"].size:
            tensor.quantization = _read_affine_quantization(fields, tensor.shape, owner)

    def _read_sparsity(self, fields: Fields, owner: str) -> SparsityRecord:
        dimensions = [
            DimensionRecord(level["dense_size"])
            if level["format"] == "DENSE"
            else DimensionRecord(
                segments=self._read_index_vector(level, "array_segments", owner),
                indices=self._read_index_vector(level, "array_indices", owner),
            )
            for level in fields["dim_metadata"]
        ]
        return SparsityRecord(fields["traversal_order"], fields["block_map"], dimensions)

    def _read_index_vector(self, fields: Fields, key: str, owner: str) -> np.ndarray:
        layout = schema.INDEX_VECTORS.get(fields[f"{key}_type"])
        values: np.ndarray | None = None
        if layout and fields[key]:
            values = self._decoder.read_table(fields[key], layout)["values"]
        if values is None:
            raise InvalidModelError(f"{owner} has a sparse dimension without {key}")
        return values

    def _read_operator(self, index: int, fields: Fields, tensor_count: int) -> OperatorRecord:
        code = _get_by_index(self._root["operator_codes"], fields["opcode_index"], f"operator {index}", "operator code")
        # Old files have only the deprecated field, which new files clamp to 127.
        name = codes.get_operator_name(max(code["deprecated_builtin_code"], code["builtin_code"]))
        owner = f"operator {index} ({name})"
        _check_tensor_indices(fields["inputs"], tensor_count, owner, allow_omitted=True)
        _check_tensor_indices(fields["outputs"] + fields["intermediates"], tensor_count, owner)
        operator = OperatorRecord(
            name, fields["inputs"], fields["outputs"], self._read_options(name, fields), fields["intermediates"]
        )
        operator.version = code["version"]
        if name == "CUSTOM":
            offset, size = fields["large_custom_options_offset"], fields["large_custom_options_size"]
            options = self._get_stored_bytes(fields["custom_options"], offset, size, owner)
            operator.name, operator.is_custom = code["custom_code"], True
            if options is not None:
                self._decoder.count_decoded_bytes(options.size)
                operator.custom_options = options.tobytes()
        return operator

    def _read_options(self, name: str, fields: Fields) -> SimpleNamespace:
        if name not in schema.OPTIONS:
            return SimpleNamespace()
        kind, layout = schema.OPTIONS[name]
        stored = {
            fields["builtin_options_type"]: fields["builtin_options"],
            fields["builtin_options_2_type"] + schema.SECOND_UNION: fields["builtin_options_2"],
        }
        if position := stored.get(kind):
            return SimpleNamespace(**self._decoder.read_table(position, layout))
        # Without an options table, LiteRT zero-initialises the options instead of using the schema's defaults.
        flags = {key: False for key, default in layout.defaults.items() if default is True}
        return SimpleNamespace(**layout.defaults | flags)


def _read_affine_quantization(fields: Fields, shape: tuple[int, ...], owner: str) -> AffineRecord:
    scales, zero_points, axis = fields["scale"], fields["zero_point"], fields["quantized_dimension"]
    count = 0 if zero_points is None else zero_points.size
    if count != scales.size:
        raise InvalidModelError(f"{owner} has {scales.size} scales but {count} zero points")
    if count > 1 and not (0 <= axis < len(shape) and shape[axis] == count):
        raise InvalidModelError(f"{owner} has {count} scales for dimension {axis} of its shape {list(shape)}")
    return AffineRecord(scales, zero_points, axis)


def _read_signature(fields: Fields) -> SignatureRecord:
    inputs, outputs = ({item["name"]: item["tensor_index"] for item in fields[side]} for side in ("inputs", "outputs"))
    return SignatureRecord(fields["subgraph_index"], inputs, outputs)


def _is_in_range(signature: SignatureRecord, subgraphs: Sequence[SubgraphRecord]) -> bool:
    indices = [*signature.inputs.values(), *signature.outputs.values()]
    return signature.subgraph < len(subgraphs) and max(indices, default=-1) < len(subgraphs[signature.subgraph].tensors)


def _get_by_index[T](items: Sequence[T], index: int, owner: str, kind: str) -> T:
    if index >= len(items):
        raise InvalidModelError(f"{owner} refers to {kind} {index}, but the model has {len(items)}")
    return items[index]


def _check_tensor_indices(indices: Iterable[int], count: int, owner: str, allow_omitted: bool = False) -> None:
    min_index = OMITTED if allow_omitted else 0
    for index in indices:
        if not min_index <= index < count:
            raise InvalidModelError(f"{owner} refers to tensor {index}, but its subgraph has {count}")
