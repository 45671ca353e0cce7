"""Reads a .litertlm file: a fixed preamble, a FlatBuffer that lists the sections, and the sections."""

import struct
import zlib
from collections.abc import Iterator
from functools import partial
from typing import Any

from nnjit.bundles.members import Member, MemberKind, create_damage_error
from nnjit.support import limits
from nnjit.support.errors import UnsupportedError
from nnjit.support.flatbuffer import BYTE, STRING, ULONG, UNION, UNION_KIND, Decoder, Table, table, tables
from nnjit.support.snapshot import Snapshot

MAGIC = b"LITERTLM"
_MAJOR_VERSION = 1
_PREAMBLE = struct.Struct("<8sI12xQ")  # the magic, the major version, and the offset of the header's end
_DECOMPRESSED_SIZE_BYTES = 8
_DEFAULT_MODEL_TYPE = "tf_lite_prefill_decode"  # files from before sections had types hold only this model
_KINDS = {  # by the enum AnySectionDataType
    3: MemberKind.MODEL,
    4: MemberKind.SENTENCEPIECE_TOKENIZER,
    5: MemberKind.LLM_METADATA,
    6: MemberKind.HUGGING_FACE_TOKENIZER,
}

_STRING_VALUE_KIND = 9  # in the union VData
_STRING_VALUE = Table("StringValue", value=STRING)
_ITEM = Table("KeyValuePair", key=STRING, kind=UNION_KIND, value=UNION)
_SECTION = Table("SectionObject", items=tables(_ITEM), start=ULONG, stop=ULONG, data_type=BYTE)
_HEADER = Table("LiteRTLMMetaData", system=None, sections=table(Table("SectionMetadata", objects=tables(_SECTION))))


def read_members(snapshot: Snapshot) -> Iterator[Member]:
    """Yield the sections of known kinds, each named by its `model_type`."""
    file_size = len(snapshot.data)
    if file_size < _PREAMBLE.size:
        raise create_damage_error(f"the file size is {file_size} bytes")
    _, version, header_end = _PREAMBLE.unpack_from(snapshot.data)
    if version != _MAJOR_VERSION:
        raise UnsupportedError(f"the bundle has LiteRT-LM format version {version}; nnjit reads {_MAJOR_VERSION}")
    if not _PREAMBLE.size + 4 <= header_end <= file_size:
        raise create_damage_error(f"the header ends at byte {header_end}, but the file size is {file_size}")
    decoder = Decoder(snapshot.slice(_PREAMBLE.size, header_end).data)
    sections = decoder.read_root(_HEADER)["sections"]
    for index, section in enumerate(sections["objects"] if sections else ()):
        start, stop = section["start"], section["stop"]
        if not header_end <= start <= stop <= file_size:
            raise create_damage_error(f"section {index} has bytes {start} to {stop}, but the file size is {file_size}")
        if kind := _KINDS.get(section["data_type"]):
            read = _decompress_section if kind is MemberKind.HUGGING_FACE_TOKENIZER else Snapshot.slice
            yield Member(_read_model_type(decoder, section["items"]), kind, partial(read, snapshot, start, stop))


def _read_model_type(decoder: Decoder, items: list[dict[str, Any]]) -> str:
    for item in items:
        if item["key"].lower() == "model_type" and item["kind"] == _STRING_VALUE_KIND and item["value"]:
            return str(decoder.read_table(item["value"], _STRING_VALUE)["value"]).lower()
    return _DEFAULT_MODEL_TYPE


def _decompress_section(snapshot: Snapshot, start: int, stop: int) -> Snapshot:
    """The section has the decompressed size, and then a zlib stream."""
    data, decompressor = snapshot.slice(start, stop).data, zlib.decompressobj()
    size = int.from_bytes(data[:_DECOMPRESSED_SIZE_BYTES], "little")
    limits.DECOMPRESSED_BYTES.check(size, "the bundle's tokenizer")
    try:
        content = decompressor.decompress(data[_DECOMPRESSED_SIZE_BYTES:], size + 1)
    except zlib.error as error:
        raise create_damage_error(f"the tokenizer cannot be decompressed ({error})") from None
    if len(content) > size or not decompressor.eof:
        raise create_damage_error(f"the tokenizer does not decompress to its stated {size} bytes")
    return Snapshot(content)
