"""Bounds-checked decoding of FlatBuffer tables, driven by a description of their fields."""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnjit.support.errors import InvalidModelError
from nnjit.support.snapshot import FileContents

# Offsets may alias, so a small file can describe a huge model. The decoded size is therefore limited to a multiple
# of the file size.
_MAX_EXPANSION = 8
_TABLE_COST_BYTES = 16

_unpack_offset = struct.Struct("<I").unpack_from
_unpack_signed_offset = struct.Struct("<i").unpack_from
_unpack_vtable_size = struct.Struct("<H").unpack_from


@dataclass(frozen=True)
class Field:
    """The encoding of one field: inline in the table, or behind an offset that `follow` dereferences."""

    code: str
    """The `struct` format code of the inline value."""
    default: Any = None
    follow: Callable[[Decoder, int], Any] | None = None
    names: tuple[str, ...] = ()
    """For an enumeration, the name of each value."""


class Table:
    """The leading fields of a table, in the order of their slots. `None` skips a slot."""

    def __init__(self, name: str, /, **fields: Field | None) -> None:
        self.name = name
        self.slots = list(fields.items())
        self.fields = {key: field for key, field in self.slots if field}
        self.defaults = {key: field.default for key, field in self.fields.items()}


def enum(*names: str, code: str = "b", default: int = 0) -> Field:
    return Field(code, names[default], names=names)


def numbers(code: str) -> Field:
    """Declare a vector field that is decoded as a tuple."""
    return Field("I", (), lambda decoder, position: decoder.read_numbers(position, code))


def array(dtype: str) -> Field:
    """Declare a vector field that is decoded as a NumPy view of the file."""
    element = np.dtype(dtype)
    return Field("I", None, lambda decoder, position: decoder.read_array(position, element))


def table(layout: Table) -> Field:
    return Field("I", None, lambda decoder, position: decoder.read_table(position, layout))


def tables(layout: Table) -> Field:
    return Field("I", (), lambda decoder, position: decoder.read_tables(position, layout))


BOOL = Field("?", False)
BYTE = Field("b", 0)
INT = Field("i", 0)
UINT = Field("I", 0)
LONG = Field("q", 0)
ULONG = Field("Q", 0)
FLOAT = Field("f", 0.0)
STRING = Field("I", "", lambda decoder, position: decoder.read_string(position))
UNION_KIND = Field("B", 0)
UNION = Field("I", None, lambda decoder, position: position)
"""The position of a union's table, to be decoded once its kind is known."""

_FieldReader = tuple[str, int, Callable[[FileContents, int], tuple[Any, ...]], Field]


class Decoder:
    """Decodes the tables of one buffer into dictionaries."""

    def __init__(self, data: FileContents) -> None:
        self._data = data
        self._budget = self._limit = _MAX_EXPANSION * len(data) + 2**16
        self._readers: dict[tuple[Table, int], list[_FieldReader]] = {}

    def read_root(self, layout: Table) -> dict[str, Any]:
        return self.read_table(_unpack_offset(self._data, 0)[0], layout)

    def read_table(self, position: int, layout: Table) -> dict[str, Any]:
        data = self._data
        self.count_decoded_bytes(_TABLE_COST_BYTES)
        values = layout.defaults.copy()
        try:
            vtable = position - _unpack_signed_offset(data, position)[0]
            readers = self._readers.get((layout, vtable)) or self._read_vtable(vtable, layout)
            for key, offset, unpack, field in readers:
                value = unpack(data, position + offset)[0]
                if field.follow:
                    value = field.follow(self, position + offset + value)
                elif field.names:
                    value = get_enum_name(field, value, f"{layout.name}.{key}")
                values[key] = value
        except struct.error:
            raise InvalidModelError(
                f"the file is truncated or damaged: {layout.name} table at byte {position} exceeds the file size of "
                f"{len(data)} bytes"
            ) from None
        return values

    def read_tables(self, position: int, layout: Table) -> list[dict[str, Any]]:
        offsets = self.read_numbers(position, "I")
        return [self.read_table(position + 4 + 4 * index + offset, layout) for index, offset in enumerate(offsets)]

    def read_numbers(self, position: int, code: str) -> tuple[Any, ...]:
        length = self._read_vector_length(position, struct.calcsize(code))
        self.count_decoded_bytes(4 * length)
        return struct.unpack_from(f"<{length}{code}", self._data, position + 4)

    def read_array(self, position: int, dtype: np.dtype[Any]) -> np.ndarray:
        length = self._read_vector_length(position, dtype.itemsize)
        self.count_decoded_bytes(length)
        return np.frombuffer(self._data, dtype, length, position + 4)

    def read_string(self, position: int) -> str:
        length = self._read_vector_length(position, 1)
        self.count_decoded_bytes(length)
        return str(self._data[position + 4 : position + 4 + length], "utf-8", "replace")

    def _read_vector_length(self, position: int, element_size: int) -> int:
        """Return the length of the vector at `position`, checking that the vector is in bounds."""
        length: int = _unpack_offset(self._data, position)[0]
        if position + 4 + length * element_size > len(self._data):
            raise struct.error
        return length

    def _read_vtable(self, vtable: int, layout: Table) -> list[_FieldReader]:
        if vtable < 0:  # `struct` would treat a negative offset as relative to the end.
            raise struct.error
        slot_count = max(_unpack_vtable_size(self._data, vtable)[0] // 2 - 2, 0)
        offsets = struct.unpack_from(f"<{min(slot_count, len(layout.slots))}H", self._data, vtable + 4)
        readers = self._readers[layout, vtable] = [
            (key, offset, struct.Struct("<" + field.code).unpack_from, field)
            for (key, field), offset in zip(layout.slots, offsets, strict=False)
            if field and offset
        ]
        return readers

    def count_decoded_bytes(self, cost: int) -> None:
        """Count `cost` bytes against the limit on the decoded size."""
        self._budget -= cost
        if self._budget < 0:
            raise InvalidModelError(
                f"decoded size exceeds {self._limit} bytes for a {len(self._data)}-byte FlatBuffer: offsets alias the "
                "same data"
            )


def get_enum_name(field: Field, value: int, field_name: str) -> str:
    if not 0 <= value < len(field.names):
        raise InvalidModelError(f"{field_name} is {value}, which is none of {', '.join(field.names)}")
    return field.names[value]
