"""Writes .litertlm and .task bundles, independently of nnjit's readers."""

import io
import struct
import zipfile
import zlib

import flatbuffers

MODEL, SENTENCEPIECE_TOKENIZER, LLM_METADATA, HUGGING_FACE_TOKENIZER, WEIGHTS = range(3, 8)
_STRING_VALUE = 9


def write_litertlm(sections, block_size=1024):
    """Each section is a data type, its bytes and, optionally, its model type."""
    builder, body, objects = flatbuffers.Builder(), b"", []
    for data_type, content, *model_types in sections:
        if data_type == HUGGING_FACE_TOKENIZER:
            content = struct.pack("<Q", len(content)) + zlib.compress(content)
        body += bytes(-len(body) % block_size)
        items = _add_vector(builder, [_add_item(builder, "model_type", text) for text in model_types])
        builder.StartObject(4)
        builder.PrependUOffsetTRelativeSlot(0, items, 0)
        builder.PrependUint64Slot(1, block_size + len(body), 0)
        builder.PrependUint64Slot(2, block_size + len(body) + len(content), 0)
        builder.PrependUint8Slot(3, data_type, 0)
        objects.append(builder.EndObject())
        body += content
    builder.Finish(_add_table(builder, 1, _add_table(builder, 0, _add_vector(builder, objects))))
    header = struct.pack("<8s4IQ", b"LITERTLM", 1, 5, 0, 0, 32 + len(builder.Output())) + builder.Output()
    assert len(header) <= block_size
    return header.ljust(block_size, b"\0") + body


def write_task(members, prefix=b"", compression=zipfile.ZIP_STORED):
    """`members` maps names to bytes. As in MediaPipe's files, the archive's offsets count the prefix."""
    file = io.BytesIO()
    file.write(prefix)
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, compression)
    return file.getvalue()


def _add_table(builder, slot, offset):
    builder.StartObject(slot + 1)
    builder.PrependUOffsetTRelativeSlot(slot, offset, 0)
    return builder.EndObject()


def _add_vector(builder, offsets):
    builder.StartVector(4, len(offsets), 4)
    for offset in reversed(offsets):
        builder.PrependUOffsetTRelative(offset)
    return builder.EndVector()


def _add_item(builder, key, text):
    key, value = builder.CreateString(key), _add_table(builder, 0, builder.CreateString(text))
    builder.StartObject(3)
    builder.PrependUOffsetTRelativeSlot(0, key, 0)
    builder.PrependUint8Slot(1, _STRING_VALUE, 0)
    builder.PrependUOffsetTRelativeSlot(2, value, 0)
    return builder.EndObject()
