"""Writes an ELF object file, and a static archive. Both are lists of buffers, so that no weights are copied."""

import struct
from collections.abc import Buffer, Mapping, Sequence
from typing import NamedTuple

from nnjit.compiler.llvm.linker import SECTION_HEADER, SHF_ALLOC, SHT_SYMTAB, STB_GLOBAL, SYMBOL
from nnjit.support.memory import ALIGNMENT, round_up

ELF_MAGIC, ARCHIVE_MAGIC = b"\x7fELF\x02\x01\x01", b"!<arch>\n"  # ELF64, little-endian, version 1
CODE_ALIGNMENT = 4096

_FILE_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
_MACHINES = {"x86_64": 62, "aarch64": 183}
_ET_REL = 1
_SHT_PROGBITS, _SHT_STRTAB = 1, 3
_SHF_EXECINSTR = 4
_STT_OBJECT, _STT_FUNC = 1, 2
_STV_HIDDEN = 2
_MEMBER_HEADER_BYTES = 60


class Rope:
    """Bytes that are held as a list of buffers."""

    def __init__(self) -> None:
        self.pieces: list[Buffer] = []
        self.nbytes = 0

    def append(self, content: Buffer | Rope, alignment: int = 8) -> int:
        """Return the offset of `content`, which is not copied."""
        offset = round_up(self.nbytes, alignment)
        self.pieces.append(bytes(offset - self.nbytes))
        self.pieces += content.pieces if isinstance(content, Rope) else [content]
        self.nbytes = offset + (content if isinstance(content, Rope) else memoryview(content)).nbytes
        return offset

    def append_text(self, text: str) -> int:
        return self.append(encode_text(text) + b"\0", 1)


def encode_text(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def create_object(architecture: str, code_symbol: str, code: Rope, data_symbol: str, data: Rope) -> Rope:
    """Return an object that has no relocations, with one hidden symbol at the start of each of its two sections."""
    file, names, symbols, sections = Rope(), Rope(), Rope(), [bytes(SECTION_HEADER.size)]
    file.append(header := bytearray(_FILE_HEADER.size))
    names.append_text("")
    symbols.append(bytes(SYMBOL.size))

    def add_section(name: str, kind: int, content: Rope, flags: int = 0, alignment: int = 1, **table: int) -> int:
        name_offset = names.append_text(name)
        link, info, entry_size = (table.get(field, 0) for field in ("link", "info", "entry_size"))
        offset = file.append(content, alignment)
        sections.append(
            SECTION_HEADER.pack(name_offset, kind, flags, 0, offset, content.nbytes, link, info, alignment, entry_size)
        )
        return len(sections) - 1

    for section_name, symbol, kind, content, flags, alignment in (
        (".text", code_symbol, _STT_FUNC, code, SHF_ALLOC | _SHF_EXECINSTR, CODE_ALIGNMENT),
        (".rodata", data_symbol, _STT_OBJECT, data, SHF_ALLOC, ALIGNMENT),
    ):
        index = add_section(section_name, _SHT_PROGBITS, content, flags, alignment)
        info = STB_GLOBAL << 4 | kind
        symbols.append(SYMBOL.pack(names.append_text(symbol), info, _STV_HIDDEN, index, 0, content.nbytes))
    add_section(".note.GNU-stack", _SHT_PROGBITS, Rope())  # without it, a linker makes the stack executable
    add_section(".symtab", SHT_SYMTAB, symbols, alignment=8, link=len(sections) + 1, info=1, entry_size=SYMBOL.size)
    names_index = add_section(".strtab", _SHT_STRTAB, names)
    table_offset = file.append(b"".join(sections))
    sizes = _FILE_HEADER.size, 0, 0, SECTION_HEADER.size, len(sections)
    header[:] = _FILE_HEADER.pack(
        ELF_MAGIC, _ET_REL, _MACHINES[architecture], 1, 0, 0, table_offset, 0, *sizes, names_index
    )
    return file


class Member(NamedTuple):
    content: Rope
    symbols: Sequence[str]  # the global ones that it defines


def create_archive(members: Mapping[str, Member]) -> Rope:
    """Return an archive in the System V format, with a symbol index and no timestamps. Names have under 16 bytes."""
    archive, symbols = Rope(), [symbol for member in members.values() for symbol in member.symbols]
    names = b"".join(symbol.encode() + b"\0" for symbol in symbols)
    index = bytearray(round_up(4 + 4 * len(symbols) + len(names), 2))
    archive.append(ARCHIVE_MAGIC + _format_member_header("/", len(index)))
    archive.append(index, 1)
    offsets = []
    for name, (content, member_symbols) in members.items():
        offsets += [archive.append(_format_member_header(f"{name}/", content.nbytes), 1)] * len(member_symbols)
        archive.append(content, 1)
        archive.append(b"\n" * (content.nbytes % 2), 1)
    index[: 4 + 4 * len(symbols) + len(names)] = struct.pack(f">{1 + len(offsets)}I", len(offsets), *offsets) + names
    return archive


def _format_member_header(name: str, nbytes: int) -> bytes:
    header = f"{name:<16}{0:<12}{0:<6}{0:<6}{644:<8}{nbytes:<10}`\n".encode()
    assert len(header) == _MEMBER_HEADER_BYTES
    return header
