"""Models in .tflite files, and in bundles."""

import json
import os
from collections.abc import Buffer
from typing import Any

import numpy as np

from nnjit.api.compiled import CompiledModel, Precision
from nnjit.api.fingerprint import Fingerprint
from nnjit.api.model import Interface, Model, create_signature_program, describe_interface
from nnjit.artifact.weights import WeightStores
from nnjit.bundles import select_model
from nnjit.frontend import overrides
from nnjit.ir.program import Program, Quantization, TensorInfo
from nnjit.jit.cache import make_key, open_cache
from nnjit.support.compiling import enter_compiler
from nnjit.support.errors import InputError
from nnjit.support.snapshot import Snapshot


class ModelFile:
    """The contents of a file, which are parsed only when its operators are needed.

    A file that has been compiled before was valid then, and the cache has its interface.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self._fingerprint = Fingerprint(snapshot)
        self.cache_id = self._fingerprint.cache_id
        self.weight_stores = WeightStores(self.cache_id, snapshot.evict_pages)
        self._programs: dict[str | None, Program] = {}
        self._interface_key = make_key("interface", self.cache_id)
        stored = None if overrides.CUSTOM_OPERATORS else open_cache(True).read(self._interface_key)
        self._is_interface_stored = stored is not None
        self.interfaces: dict[str | None, Interface]  # by signature key; None is the main subgraph
        if stored is None:
            self.interfaces = {
                key: describe_interface(self.get_program(key)) for key in (None, *self.get_program(None).signatures)
            }
        else:
            self.interfaces = {key: _decode_interface(fields) for key, fields in json.loads(stored.tobytes())}

    def get_program(self, signature_key: str | None) -> Program:
        if signature_key not in self._programs:
            with enter_compiler():
                from nnjit.tflite import read_program  # a start from the cache needs none of it

                if signature_key is None:
                    self._programs.setdefault(None, self._programs.get(None) or read_program(self.snapshot.data))
                else:
                    signature = self.get_program(None).signatures[signature_key]
                    self._programs.setdefault(signature_key, create_signature_program(signature))
        return self._programs[signature_key]

    def store_interface(self) -> None:
        self._fingerprint.store()
        tensors = [info for x in self.interfaces.values() for info in (*x.inputs, *x.outputs)]
        # NumPy cannot recreate an extension dtype, such as bfloat16, from its name.
        if not self._is_interface_stored and all(info.dtype.kind != "V" for info in tensors):
            fields = [(key, _encode_interface(x)) for key, x in self.interfaces.items()]
            open_cache(True).write(self._interface_key, [json.dumps(fields).encode()])
            self._is_interface_stored = True

    def __reduce__(self) -> tuple[Any, ...]:
        return ModelFile, (self.snapshot,)


class FileModel(Model):
    """The main subgraph of a file, or one of its signatures."""

    def __init__(self, file: ModelFile, signature_key: str | None = None) -> None:
        self.file, self.signature_key = file, signature_key
        self.cache_id, self.weight_stores = f"{file.cache_id} {signature_key!r}", file.weight_stores

    @property
    def program(self) -> Program:
        return self.file.get_program(self.signature_key)

    @property
    def interface(self) -> Interface:
        return self.file.interfaces[self.signature_key]

    @property
    def signatures(self) -> tuple[str, ...]:
        return tuple(key for key in self.file.interfaces if key is not None)

    @property
    def default_precision(self) -> Precision:
        return "full"

    def _create_signature_model(self, key: str) -> Model:
        return FileModel(self.file, key)

    def _finish_compilation(self, compiled: CompiledModel, uses_default_cache: bool) -> None:
        compiled.prepare()
        if compiled.backend == "native" and uses_default_cache:
            self.store_interface()

    def store_interface(self) -> None:
        self.file.store_interface()

    def __reduce__(self) -> tuple[Any, ...]:
        return FileModel, (self.file, self.signature_key)


def load(source: str | os.PathLike[str] | Buffer, member: str | None = None) -> Model:
    """Read and validate a .tflite model, or one in a .litertlm or .task bundle, from a file or from its bytes.

    `member` names the model if the bundle has several.
    """
    if isinstance(source, str | os.PathLike):
        snapshot = Snapshot.from_file(source)
    elif isinstance(source, bytes | bytearray | memoryview):
        snapshot = Snapshot(bytes(source))
    else:
        raise InputError(f"a model is loaded from a path or from bytes, not from {type(source).__name__}")
    return load_snapshot(select_model(snapshot, member))


def load_snapshot(snapshot: Snapshot) -> Model:
    return FileModel(ModelFile(snapshot))


def _encode_interface(interface: Interface) -> list[Any]:
    inputs, outputs, *indices = interface
    return [list(map(_encode_tensor, inputs)), list(map(_encode_tensor, outputs)), *indices]


def _decode_interface(fields: list[Any]) -> Interface:
    inputs, outputs = (tuple(map(_decode_tensor, side)) for side in fields[:2])
    return Interface(inputs, outputs, tuple(fields[2]), tuple(fields[3]))


def _encode_tensor(info: TensorInfo) -> list[Any]:
    scales = info.quantization and [info.quantization.scales, info.quantization.zero_points, info.quantization.axis]
    return [info.name, info.dtype.str, info.shape, scales, info.default_shape, info.alias]


def _decode_tensor(fields: list[Any]) -> TensorInfo:
    name, dtype, shape, scales, default_shape, alias = fields
    quantization = scales and Quantization(tuple(scales[0]), tuple(scales[1]), scales[2])
    shape, default_shape = (None if sizes is None else tuple(sizes) for sizes in (shape, default_shape))
    return TensorInfo(name, np.dtype(dtype), shape, quantization, default_shape, alias=alias)
