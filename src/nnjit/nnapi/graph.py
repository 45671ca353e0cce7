"""The data model of an NNAPI graph."""

import enum
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnjit.nnapi.enums import OperandType, OperationType

_DTYPE_NAMES = {
    OperandType.FLOAT32: "float32",
    OperandType.FLOAT16: "float16",
    OperandType.INT32: "int32",
    OperandType.UINT32: "uint32",
    OperandType.BOOL: "bool",
    OperandType.MODEL: "uint32",
    OperandType.TENSOR_FLOAT32: "float32",
    OperandType.TENSOR_FLOAT16: "float16",
    OperandType.TENSOR_INT32: "int32",
    OperandType.TENSOR_BOOL8: "bool",
    OperandType.TENSOR_QUANT8_ASYMM: "uint8",
    OperandType.TENSOR_QUANT8_ASYMM_SIGNED: "int8",
    OperandType.TENSOR_QUANT8_SYMM: "int8",
    OperandType.TENSOR_QUANT8_SYMM_PER_CHANNEL: "int8",
    OperandType.TENSOR_QUANT16_ASYMM: "uint16",
    OperandType.TENSOR_QUANT16_SYMM: "int16",
}
DTYPES: dict[OperandType, np.dtype[Any]] = {operand_type: np.dtype(name) for operand_type, name in _DTYPE_NAMES.items()}
TENSOR_TYPES = frozenset(kind for kind in OperandType if kind.name.startswith("TENSOR_"))


def are_dims_compatible(left: tuple[int, ...], right: tuple[int, ...]) -> bool:
    """Return whether two partly unknown dimension lists can describe the same shape."""
    if not left or not right:
        return True
    return len(left) == len(right) and all(a == b or 0 in (a, b) for a, b in zip(left, right, strict=True))


class Lifetime(enum.Enum):
    """The source of an operand's value. Each value is a noun phrase for error messages."""

    TEMPORARY = "an intermediate result"
    INPUT = "an input of the model"
    OUTPUT = "an output of the model"
    CONSTANT = "a constant"
    NO_VALUE = "an operand with no value"
    MODEL = "a reference to a model"


@dataclass(frozen=True)
class ChannelScales:
    """One scale for each index along dimension `dim`."""

    dim: int
    scales: tuple[float, ...]


@dataclass(frozen=True, eq=False)
class Operand:
    """A scalar, a tensor or a reference to a model. In `dims`, 0 is an unknown size and `()` an unknown rank."""

    index: int
    type: OperandType
    dims: tuple[int, ...] = ()
    scale: float = 0.0
    zero_point: int = 0
    channels: ChannelScales | None = None
    lifetime: Lifetime = Lifetime.TEMPORARY
    value: NDArray[Any] | None = None
    model: Graph | None = None

    @property
    def dtype(self) -> np.dtype[Any]:
        return DTYPES[self.type]

    @property
    def is_tensor(self) -> bool:
        return self.type in TENSOR_TYPES

    @property
    def has_known_shape(self) -> bool:
        return not self.is_tensor or (bool(self.dims) and all(self.dims))

    @property
    def nbytes(self) -> int:
        """The size of the value in bytes. It is valid only if the shape is known."""
        return math.prod(self.dims) * self.dtype.itemsize

    @property
    def element_type(self) -> tuple[object, ...]:
        """The type and quantisation. Operands with equal element types interpret bytes identically."""
        return self.type, self.scale, self.zero_point, self.channels

    def accepts_shape(self, shape: tuple[int, ...]) -> bool:
        """Return whether a value may have `shape`, in which 0 is an actual size and not an unknown one."""
        if not self.dims:
            return self.is_tensor or not shape
        if len(self.dims) != len(shape):
            return False
        return all(declared in (0, size) for declared, size in zip(self.dims, shape, strict=True))

    def __str__(self) -> str:
        dims = list(self.dims) if self.dims else ""
        quantization = f", scale {self.scale:g}, zero point {self.zero_point}" if self.scale else ""
        return f"operand {self.index} ({self.type.name}{dims}{quantization})"


@dataclass(frozen=True)
class Operation:
    """An operation. `index` is its position in the order of adding."""

    index: int
    type: OperationType
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.type.name} (operation {self.index})"


@dataclass(frozen=True, eq=False)
class Graph:
    """A finished, valid model, with its operations in topological order."""

    operands: tuple[Operand, ...]
    operations: tuple[Operation, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    depth: int
    """The nesting depth of the models that it refers to."""
    is_relaxed: bool = False

    @property
    def input_operands(self) -> list[Operand]:
        return [self.operands[index] for index in self.inputs]

    @property
    def output_operands(self) -> list[Operand]:
        return [self.operands[index] for index in self.outputs]
