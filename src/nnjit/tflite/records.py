"""A .tflite model as plain records, produced by the file reader and by the LiteRT delegate."""

from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np

OMITTED = -1
"""The index of an optional tensor that is omitted."""


@dataclass(slots=True)
class AffineRecord:
    """real = scale * (stored - zero_point), with one pair for the tensor or one for each index along `axis`."""

    scales: np.ndarray
    zero_points: np.ndarray
    axis: int = 0


@dataclass(slots=True)
class BlockwiseRecord:
    """One scale for each block of `block_size` elements along the last axis. Scales and zero points are tensors."""

    scales: int
    zero_points: int
    block_size: int
    block_shape: tuple[int, ...] = ()
    """If set, it replaces `block_size` with a size for every axis. Scales and zero points then broadcast."""


@dataclass(slots=True)
class DimensionRecord:
    """One level of a sparse tensor: dense, or compressed as in CSR where `segments` and `indices` are given."""

    dense_size: int = 0
    segments: np.ndarray | None = None
    indices: np.ndarray | None = None


@dataclass(slots=True)
class SparsityRecord:
    traversal_order: tuple[int, ...]
    block_map: tuple[int, ...]
    dimensions: list[DimensionRecord]


@dataclass(slots=True)
class TensorRecord:
    name: str
    type: str
    """One of `codes.TENSOR_TYPES`."""
    shape: tuple[int, ...]
    shape_signature: tuple[int, ...] = ()
    """The shape with -1 for each dynamic dimension; empty if there is none."""
    data: np.ndarray | None = None
    """A constant's bytes as stored; `constants.decode` returns its elements."""
    quantization: AffineRecord | BlockwiseRecord | None = None
    sparsity: SparsityRecord | None = None
    is_variable: bool = False
    unsupported: str = ""
    """The unsupported feature that the tensor uses, or "" if there is none."""


@dataclass(slots=True)
class OperatorRecord:
    name: str
    """A built-in operator's name, or a custom operator's code."""
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    options: SimpleNamespace = field(default_factory=SimpleNamespace)
    """The fields that `schema.OPTIONS` lists for the operator. An enumeration's value is its name."""
    intermediates: tuple[int, ...] = ()
    is_custom: bool = False
    custom_options: bytes = b""
    version: int = 1


@dataclass(slots=True)
class SubgraphRecord:
    tensors: list[TensorRecord]
    operators: list[OperatorRecord]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    name: str = ""


@dataclass(slots=True)
class SignatureRecord:
    """A named entry point. `inputs` and `outputs` map its argument and result names to tensor indices."""

    subgraph: int
    inputs: dict[str, int]
    outputs: dict[str, int]


@dataclass(slots=True)
class ModelRecord:
    subgraphs: list[SubgraphRecord]
    signatures: dict[str, SignatureRecord] = field(default_factory=dict)
    metadata: dict[str, np.ndarray] = field(default_factory=dict)
    description: str = ""
