"""NNAPI's memories: mapped files, and tensors allocated from a descriptor."""

import mmap
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import NamedTuple

from nnjit.capi.compilation import Compilation, Direction
from nnjit.capi.errors import BadDataError, BadStateError, OpFailedError
from nnjit.ir import Array
from nnjit.nnapi.graph import Operand, are_dims_compatible
from nnjit.nnapi.validation.operands import check_operand, make_constant_value
from nnjit.support.errors import Error


class Role(NamedTuple):
    """One input or output of one compilation."""

    compilation: Compilation
    direction: Direction
    operand_index: int


def merge_dimensions(dims: tuple[int, ...], other_dims: tuple[int, ...]) -> tuple[int, ...]:
    """Return the most specific dimensions that two partially specified shapes imply."""
    if not are_dims_compatible(dims, other_dims):
        raise BadDataError(f"dimensions {list(other_dims)} are incompatible with {list(dims)}")
    if not dims or not other_dims:
        return dims or other_dims
    return tuple(size or other_size for size, other_size in zip(dims, other_dims, strict=True))


def refine_operand(operand: Operand, dims: tuple[int, ...]) -> Operand:
    """Return `operand` with its unspecified dimensions filled in from `dims`."""
    result = replace(operand, dims=merge_dimensions(operand.dims, dims))
    check_operand(result)
    return result


class Memory(ABC):
    """The object behind an `ANeuralNetworksMemory` handle."""

    @abstractmethod
    def get_region(self, offset: int, length: int, access: int) -> memoryview:
        """Return a view of `length` bytes at `offset`. `access` is PROT_READ or PROT_WRITE."""

    @abstractmethod
    def get_contents(self) -> memoryview: ...

    @abstractmethod
    def copy_from(self, source: Memory) -> None: ...


class FileMemory(Memory):
    def __init__(self, size: int, protection: int, fd: int, offset: int) -> None:
        if size == 0 or fd < 0:
            raise BadDataError(f"cannot map {size} bytes of file descriptor {fd}")
        if protection & ~(mmap.PROT_READ | mmap.PROT_WRITE):
            raise BadDataError(f"protect must be a combination of PROT_READ and PROT_WRITE, not {protection}")
        if offset % mmap.PAGESIZE:
            raise BadDataError(f"offset {offset} is not a multiple of the page size, {mmap.PAGESIZE}")
        try:
            self._bytes = memoryview(mmap.mmap(fd, size, prot=protection, offset=offset))
        except (OSError, ValueError, OverflowError) as error:
            raise BadDataError(f"cannot map {size} bytes at {offset} of file descriptor {fd}: {error}") from error
        self._protection = protection

    def get_region(self, offset: int, length: int, access: int) -> memoryview:
        if length == 0 or offset + length > len(self._bytes):
            raise BadDataError(
                f"offset {offset} and length {length} are invalid for a memory of {len(self._bytes)} bytes"
            )
        if not self._protection & access:
            raise BadDataError(f"the memory was mapped without PROT_{'READ' if access == mmap.PROT_READ else 'WRITE'}")
        return self._bytes[offset : offset + length]

    def get_contents(self) -> memoryview:
        return self.get_region(0, len(self._bytes), mmap.PROT_READ)

    def copy_from(self, source: Memory) -> None:
        contents = source.get_contents()
        if len(contents) != len(self._bytes):
            raise BadDataError(f"the source has {len(contents)} bytes, but the destination has {len(self._bytes)}")
        self.get_region(0, len(contents), mmap.PROT_WRITE)[:] = contents


@dataclass(eq=False)
class TensorMemory(Memory):
    """A runtime-owned tensor, usable only in its descriptor's roles. Its size may change."""

    operand: Operand
    roles: frozenset[Role]
    value: Array | None = None
    """None until written, and again after a failed attempt to write it."""

    def get_region(self, offset: int, length: int, access: int) -> memoryview:
        raise BadDataError("a memory created from a descriptor can be used only in the descriptor's roles")

    def get_contents(self) -> memoryview:
        if self.value is None:
            raise BadDataError("the source memory is uninitialized")
        return memoryview(self.value.tobytes())

    def copy_from(self, source: Memory) -> None:
        self.value = None
        if isinstance(source, TensorMemory) and source.value is not None:
            shape = source.value.shape
            if source.operand.element_type != self.operand.element_type or not self.operand.accepts_shape(shape):
                raise BadDataError(f"cannot copy {source.operand} with shape {list(shape)} to {self.operand}")
            self.value = source.value
        else:
            self.value = make_constant_value(self.operand, source.get_contents())

    def read(self, operand: Operand) -> Array:
        """Return the value for the execution input `operand`."""
        if self.value is None or not operand.accepts_shape(self.value.shape):
            description = "is uninitialized" if self.value is None else f"has shape {list(self.value.shape)}"
            raise OpFailedError(f"the memory for {operand} {description}")
        return self.value


class MemoryDesc:
    def __init__(self) -> None:
        self._roles: set[Role] = set()
        self._operand: Operand | None = None
        self._dims: tuple[int, ...] = ()
        self._is_finished = False

    def add_role(self, role: Role, frequency: float) -> None:
        self._require_unfinished()
        try:
            role.compilation.get_compiled_model()
        except Error as error:
            raise BadDataError(str(error)) from error
        operand = role.compilation.get_operand(role.direction, role.operand_index)
        if role in self._roles:
            raise BadDataError(f"{role.direction.value} {role.operand_index} of this compilation is already a role")
        if not 0 < frequency <= 1:
            raise BadDataError(f"frequency must be in (0, 1], not {frequency}")
        if self._operand and self._operand.element_type != operand.element_type:
            raise BadDataError(f"{operand} differs in type from an earlier role, {self._operand}")
        self._operand = refine_operand(operand, self._dims)
        self._dims = self._operand.dims
        self._roles.add(role)

    def set_dimensions(self, dims: tuple[int, ...]) -> None:
        self._require_unfinished()
        if self._operand:
            self._operand = refine_operand(self._operand, dims)
        self._dims = merge_dimensions(self._dims, dims)

    def finish(self) -> None:
        self._require_unfinished()
        if not self._roles:
            raise BadDataError("a memory descriptor needs at least one role")
        self._is_finished = True

    def allocate(self) -> TensorMemory:
        if not self._is_finished or self._operand is None:
            raise BadStateError("the memory descriptor is not finished")
        return TensorMemory(self._operand, frozenset(self._roles))

    def _require_unfinished(self) -> None:
        if self._is_finished:
            raise BadStateError("the memory descriptor is already finished")
