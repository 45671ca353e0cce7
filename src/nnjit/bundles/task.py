"""Reads a MediaPipe .task file: a ZIP archive, which may follow a prefix and may hold other archives."""

import contextlib
import errno
import io
import posixpath
import struct
import zipfile
import zlib
from collections.abc import Iterator
from functools import partial

from nnjit.bundles.members import Member, MemberKind, create_damage_error, is_model
from nnjit.support import limits
from nnjit.support.errors import UnsupportedError
from nnjit.support.snapshot import FileContents, Snapshot

_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and of the extra field
_LOCAL_HEADER_SIGNATURE = b"PK\x03\x04"
_SIGNATURE_SEARCH_BYTES = 20  # MediaPipe aligns its members with a prefix of a few bytes
_ENCRYPTED_FLAG = 1
_KINDS_BY_NAME = {"TOKENIZER_MODEL": MemberKind.SENTENCEPIECE_TOKENIZER, "METADATA": MemberKind.LLM_METADATA}


def is_archive(snapshot: Snapshot) -> bool:
    """An archive that has lost its end counts too, so that its error is about a bundle."""
    return _starts_like_archive(snapshot.data) or zipfile.is_zipfile(_MemoryReader(snapshot.data))


def read_members(snapshot: Snapshot) -> Iterator[Member]:
    """A member of a nested archive is named `ARCHIVE/MEMBER`."""
    return _ArchiveReader().read_members(snapshot, "", depth=0)


class _ArchiveReader:
    """Counts the decompressed bytes of all the archives in a file."""

    def __init__(self) -> None:
        self._decompressed_bytes = 0

    def read_members(self, snapshot: Snapshot, prefix: str, depth: int) -> Iterator[Member]:
        limits.NESTING.check(depth, f"the nested archive {prefix!r}")
        with _report_damage():
            archive = zipfile.ZipFile(_MemoryReader(snapshot.data))
        # Nested archives that share their bytes could list exponentially many members.
        infos = archive.infolist()
        member_bytes = sum(info.compress_size + _LOCAL_HEADER.size for info in infos)
        if member_bytes > len(snapshot.data) or len({info.header_offset for info in infos}) < len(infos):
            raise create_damage_error(f"members overlap: they need {member_bytes} of {len(snapshot.data)} bytes")
        for info in infos:
            name, base_name = prefix + info.filename, posixpath.basename(info.filename)
            if base_name.startswith("._"):  # the file attributes that macOS adds to an archive
                continue
            head, read = _read_head(archive, info), partial(self._read_member, snapshot, archive, info)
            # The name counts too, so that a damaged model does not make another one the only model.
            if is_model(head) or base_name.endswith(".tflite") or base_name.startswith("TF_LITE_"):
                yield Member(name, MemberKind.MODEL, read)
            elif _starts_like_archive(head) or base_name.endswith((".task", ".zip")):
                yield from self.read_members(read(), f"{name}/", depth + 1)
            elif base_name in _KINDS_BY_NAME:
                yield Member(name, _KINDS_BY_NAME[base_name], read)

    def _read_member(self, snapshot: Snapshot, archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> Snapshot:
        if info.compress_type == zipfile.ZIP_STORED:
            start = info.header_offset + _LOCAL_HEADER.size
            start += sum(_LOCAL_HEADER.unpack_from(snapshot.data, info.header_offset))
            content = snapshot.slice(start, start + info.compress_size)
            checksum = 0
            for chunk in content.iterate_chunks():
                checksum = zlib.crc32(chunk, checksum)
            if checksum != info.CRC:
                raise create_damage_error(f"member {info.filename!r} has a wrong CRC-32")
        else:
            self._decompressed_bytes += info.file_size
            limits.DECOMPRESSED_BYTES.check(self._decompressed_bytes, f"decompressing the member {info.filename!r}")
            with _report_damage(), archive.open(info) as file:
                content = Snapshot(file.read(info.file_size))  # without a size, zipfile's memory use has no bound
        if len(content.data) != info.file_size:
            raise create_damage_error(f"member {info.filename!r} has {len(content.data)} bytes, not {info.file_size}")
        return content


def _read_head(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> bytes:
    """Return the member's first bytes. This also validates its local header."""
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or info.flag_bits & _ENCRYPTED_FLAG:
        raise UnsupportedError(f"member {info.filename!r} of the bundle is encrypted, or neither stored nor deflated")
    with _report_damage(), archive.open(info) as file:
        return file.read(_SIGNATURE_SEARCH_BYTES)


def _starts_like_archive(data: FileContents) -> bool:
    return _LOCAL_HEADER_SIGNATURE in bytes(data[:_SIGNATURE_SEARCH_BYTES])


@contextlib.contextmanager
def _report_damage() -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, struct.error, EOFError, NotImplementedError, OSError, ValueError) as error:
        raise create_damage_error(str(error) or "a member ends early") from None


class _MemoryReader(io.RawIOBase):
    """A file for zipfile. Unlike `io.BytesIO`, it does not copy the data."""

    def __init__(self, data: FileContents) -> None:
        self._data, self._position = data, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, len(self._data))[whence]
        if position < 0:
            raise OSError(errno.EINVAL, f"offset {position} is before the start of the archive")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        content = bytes(self._data[self._position : None if size < 0 else self._position + size])
        self._position += len(content)
        return content
