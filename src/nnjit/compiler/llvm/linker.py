"""Links ELF objects from `emission` into one position-independent image.

An image needs no LLVM to load, which keeps a warm start fast and small, and it can be embedded in an exported library.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from nnjit.jit.loader import CodeImage

SECTION_HEADER, SYMBOL, _RELOCATION = struct.Struct("<IIQQQQIIQQ"), struct.Struct("<IBBHQQ"), struct.Struct("<QIIq")
SHT_SYMTAB, _SHT_RELA, _SHT_NOBITS = 2, 4, 8
SHF_ALLOC = 2
STB_GLOBAL = 1

_ABSOLUTE_64 = {1, 257}  # R_X86_64_64, R_AARCH64_ABS64
_RELATIVE_32 = {2, 4, 261}  # R_X86_64_PC32, R_X86_64_PLT32, R_AARCH64_PREL32
_AARCH64_PAGE = 275  # R_AARCH64_ADR_PREL_PG_HI21
_ADRP_BIT = 1 << 31
_AARCH64_BRANCH = {282, 283}  # R_AARCH64_JUMP26, R_AARCH64_CALL26
_AARCH64_PAGE_OFFSET_SHIFTS = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}  # ADD_ABS_LO12_NC, LDST*_ABS_LO12_NC


class _Section(NamedTuple):
    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


class Linker:
    """Objects do not refer to each other. They reach external symbols only through `import_symbol`."""

    def __init__(self) -> None:
        self._content = bytearray()
        self._imports: list[tuple[str, int]] = []

    def add_object(self, elf: bytes) -> dict[str, int]:
        """Return the offsets in the image of the object's global symbols."""
        sections = list(_read_sections(elf))
        offsets = {index: self._append(elf, x) for index, x in enumerate(sections) if x.flags & SHF_ALLOC}
        (symbol_table,) = (section for section in sections if section.type == SHT_SYMTAB)
        names = _read_content(elf, sections[symbol_table.link])
        symbols = [
            (
                names[name : names.index(0, name)].decode(),
                offsets[index] + value if index in offsets else None,
                info >> 4,
            )
            for name, info, _, index, value, _ in SYMBOL.iter_unpack(_read_content(elf, symbol_table))
        ]
        for section in sections:
            if section.type == _SHT_RELA and section.info in offsets:
                for offset, kind, symbol_index, addend in _RELOCATION.iter_unpack(_read_content(elf, section)):
                    name, address, _ = symbols[symbol_index]
                    if address is None:
                        assert kind in _ABSOLUTE_64, f"generated code refers to the external symbol {name}"
                        self._imports.append((name, offsets[section.info] + offset))
                    else:
                        self._relocate(offsets[section.info] + offset, kind, address + addend)
        return {name: address for name, address, binding in symbols if binding == STB_GLOBAL and address is not None}

    def finish(self, exports: dict[str, int]) -> CodeImage:
        return CodeImage(bytes(self._content), exports, self._imports)

    def _append(self, elf: bytes, section: _Section) -> int:
        self._content += bytes(-len(self._content) % max(section.alignment, 64))
        offset = len(self._content)
        self._content += bytes(section.size) if section.type == _SHT_NOBITS else _read_content(elf, section)
        return offset

    def _relocate(self, position: int, kind: int, address: int) -> None:
        (word,) = struct.unpack_from("<I", self._content, position)
        if kind in _RELATIVE_32:
            word = (address - position) % 2**32
        elif kind == _AARCH64_PAGE:
            distance = (address & ~0xFFF) - position
            if position & 0xFFF >= 0xFF8 and abs(distance) < 2**20:
                word &= ~_ADRP_BIT  # Cortex-A53 erratum 843419 affects an ADRP here, so reach the page with ADR
            else:
                distance = (address >> 12) - (position >> 12)
            word |= (distance & 3) << 29 | (distance >> 2 & 0x7FFFF) << 5
        elif kind in _AARCH64_BRANCH:
            word |= (address - position) >> 2 & 0x3FFFFFF
        else:
            word |= (address & 0xFFF) >> _AARCH64_PAGE_OFFSET_SHIFTS[kind] << 10
        struct.pack_into("<I", self._content, position, word)


def _read_sections(elf: bytes) -> Iterator[_Section]:
    (table_offset,), (count,) = struct.unpack_from("<Q", elf, 0x28), struct.unpack_from("<H", elf, 0x3C)
    return map(_Section._make, SECTION_HEADER.iter_unpack(elf[table_offset:][: count * SECTION_HEADER.size]))


def _read_content(elf: bytes, section: _Section) -> bytes:
    return elf[section.offset : section.offset + section.size]
