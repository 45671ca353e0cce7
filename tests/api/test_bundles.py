"""`nnjit.load` on .litertlm and .task bundles."""

import contextlib
import pickle
import re
import struct
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nnjit
from nnjit.bundles import open_bundle
from nnjit.support.snapshot import Snapshot
from support import Input, Output, operator, random, write_model
from support.bundles import HUGGING_FACE_TOKENIZER, LLM_METADATA, MODEL, WEIGHTS, write_litertlm, write_task

X, MATRIX = random((2, 8)), random((4, 8))
DEFLATED = zipfile.ZIP_DEFLATED


def build_product(weights):
    x = Input(random((2, weights.shape[1])))
    return write_model([x], [operator("FULLY_CONNECTED", [x, weights, None], Output("float32"))])


FIRST, SECOND = build_product(MATRIX), build_product(-MATRIX)
SINGLE_MODEL_BUNDLES = {
    "litertlm": write_litertlm([(LLM_METADATA, b""), (HUGGING_FACE_TOKENIZER, b"{}"), (MODEL, FIRST), (WEIGHTS, b"")]),
    "task": write_task({"METADATA": b"", "TF_LITE_PREFILL_DECODE": FIRST}, prefix=bytes(2)),
    "unaligned": write_task({"odd": FIRST}),
    "deflated": write_task({"a/": b"", "a/m.tflite": FIRST, "__MACOSX/a/._m.tflite": b"attributes"}, b"", DEFLATED),
    "concatenated": b"#!/bin/sh\n" * 10 + write_task({"m.tflite": FIRST}),
    "nested": write_task({"inner": write_task({"m.tflite": FIRST}, bytes(3), DEFLATED), "notes.txt": b"notes"}),
}
HAND_TASK = write_task({"detector.tflite": FIRST, "landmarks.tflite": SECOND}, bytes(2))


def assert_multiplies(model, matrix, **options):
    np.testing.assert_allclose(model.compile(**options).run(X)[0], X @ matrix.T, atol=1e-4)


@pytest.mark.parametrize("name", SINGLE_MODEL_BUNDLES)
def test_only_model_needs_no_member(name, backend, tmp_path):
    (path := tmp_path / "bundle").write_bytes(SINGLE_MODEL_BUNDLES[name])
    model = nnjit.load(path)
    assert_multiplies(model, MATRIX, backend=backend, cache=False)
    assert_multiplies(pickle.loads(pickle.dumps(model)), MATRIX)


@pytest.mark.parametrize(
    ("bundle", "names"),
    [
        (HAND_TASK, ["detector.tflite", "landmarks.tflite"]),
        (write_task({"hand.task": HAND_TASK}), ["hand.task/detector.tflite", "hand.task/landmarks.tflite"]),
        (
            write_litertlm([(MODEL, FIRST), (MODEL, SECOND, "TF_LITE_EMBEDDER")]),
            ["tf_lite_prefill_decode", "tf_lite_embedder"],
        ),
        (write_litertlm([(MODEL, FIRST, "same"), (MODEL, SECOND, "same")]), ["same", "same#2"]),
    ],
    ids=["task", "nested", "litertlm", "duplicate"],
)
def test_member_selects_one_of_several_models(bundle, names):
    for member in (None, "other"):
        with pytest.raises(nnjit.InputError, match=re.escape(str(names))):
            nnjit.load(bundle, member)
    assert_multiplies(nnjit.load(bundle, member=names[0]), MATRIX)
    assert_multiplies(nnjit.load(bundle, member=names[1]), -MATRIX)


def test_model_with_an_appended_archive_is_no_bundle():
    data = FIRST + write_task({"other.tflite": SECOND})
    assert_multiplies(nnjit.load(data), MATRIX)
    with pytest.raises(nnjit.InputError, match=r"member is 'other\.tflite', but the model is not a"):
        nnjit.load(data, "other.tflite")


def measure_mapped_bytes(path):
    """Return how much of the file is in the resident set."""
    regions = re.findall(
        rf"{re.escape(str(path))}\n.*?^Rss: *(\d+) kB", Path("/proc/self/smaps").read_text(), re.S | re.M
    )
    assert regions
    return sum(map(int, regions)) << 10


@pytest.mark.skipif(not Path("/proc/self/smaps").exists(), reason="needs Linux")
@pytest.mark.parametrize("write", [lambda x: write_litertlm([(MODEL, x)]), lambda x: write_task({"m": x}, bytes(2))])
def test_large_member_is_neither_copied_nor_kept_resident(write, tmp_path):
    weights, x = random((2048, 3072)), random((2, 3072))
    (path := tmp_path / "bundle").write_bytes(write(build_product(weights)))
    tracemalloc.start()
    model = nnjit.load(path)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    compiled = model.compile()
    assert max(peak_bytes, measure_mapped_bytes(path)) < weights.nbytes / 4
    path.write_bytes(b"")
    for run in (compiled.run, model.compile(backend="reference").run):
        np.testing.assert_allclose(run(x)[0], x @ weights.T, atol=0.05)


def replace_bytes(data, offset, replacement):
    return data[:offset] + replacement + data[offset + len(replacement) :]


LITERTLM, TASK = SINGLE_MODEL_BUNDLES["litertlm"], SINGLE_MODEL_BUNDLES["task"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (LITERTLM[:20], "the file size is 20 bytes"),
        (LITERTLM[:100], r"the header ends at byte \d+, but the file size is 100"),
        (LITERTLM[:2200], r"section 2 has bytes 2048 to \d+, but the file size is 2200"),
        (replace_bytes(LITERTLM, 32, b"\xff\xff"), "LiteRTLMMetaData table at byte 65535"),
        (write_litertlm([(LLM_METADATA, b"")]), "the bundle contains no .tflite model"),
        (write_litertlm([(MODEL, b"some text")]), "not a .tflite model"),
        (TASK[:-30], "truncated or damaged: File is not a zip file"),
        (replace_bytes(TASK, TASK.index(MATRIX.tobytes()), b"flip"), "CRC-32"),
        (write_task({"m": FIRST + bytes(9000)}).replace(MATRIX.tobytes()[:4], b"flip"), "wrong CRC-32"),
        (write_task({"a.tflite": b"some text"}), "not a .tflite model"),
        (write_task({"a.tflite": FIRST, "b.task": b"some text"}), "File is not a zip file"),
        (write_task({}), "the bundle contains no .tflite model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damaged_bundle_is_invalid(data, message):
    with pytest.raises(nnjit.InvalidModelError, match=message):
        nnjit.load(data)


def test_other_versions_and_compression_methods_are_unsupported():
    with pytest.raises(nnjit.UnsupportedError, match="format version 2"):
        nnjit.load(replace_bytes(LITERTLM, 8, b"\2"))
    with pytest.raises(nnjit.UnsupportedError, match="neither stored nor deflated"):
        nnjit.load(write_task({"m.tflite": FIRST}, b"", zipfile.ZIP_BZIP2))


def read_all_members(data):
    bundle = open_bundle(Snapshot(data))
    return [bytes(member.read().data) for member in bundle.members] if bundle else []


def test_decompression_and_nesting_are_limited(monkeypatch):
    monkeypatch.setenv("NNJIT_MAX_DECOMPRESSED_BYTES", "100000")
    archive = write_task({"padding": bytes(60_000)})
    for data in (
        write_task({"m.tflite": bytes(100_001)}, b"", DEFLATED),
        write_task({"a.task": archive, "b.task": archive}, b"", DEFLATED),
        write_litertlm([(HUGGING_FACE_TOKENIZER, bytes(100_001))]),
    ):
        with pytest.raises(nnjit.LimitError, match="NNJIT_MAX_DECOMPRESSED_BYTES"):
            read_all_members(data)
    for _ in range(40):
        archive = write_task({"inner.task": archive})
    with pytest.raises(nnjit.LimitError, match="NNJIT_MAX_NESTING"):
        nnjit.load(archive)


@pytest.mark.parametrize("format_name", ["task", "litertlm"])
def test_understated_size_does_not_decompress_more(format_name):
    size = 30_000_000
    if format_name == "task":
        data = write_task({"m.tflite": bytes(size)}, b"", DEFLATED)
    else:
        data = write_litertlm([(HUGGING_FACE_TOKENIZER, bytes(size))])
    data = data.replace(struct.pack("<I", size), struct.pack("<I", 10_000))
    tracemalloc.start()
    with pytest.raises(nnjit.InvalidModelError, match="damaged"):
        read_all_members(data)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < size / 10


def test_members_that_share_their_bytes_are_rejected():
    data = write_task({"inner.task": HAND_TASK})
    start, stop = data.rindex(b"PK\1\2"), data.rindex(b"PK\5\6")
    end_record = struct.pack("<4s4H2IH", b"PK\5\6", 0, 0, 9, 9, 9 * (stop - start), start, 0)
    with pytest.raises(nnjit.InvalidModelError, match="members overlap"):
        nnjit.load(data[:start] + data[start:stop] * 9 + end_record)


@st.composite
def damage_bundle(draw):
    """Overwrites fields of the headers, which are at both ends of a bundle, and may cut off either end."""
    data = draw(st.sampled_from([*SINGLE_MODEL_BUNDLES.values(), HAND_TASK]))
    offsets = st.integers(0, 300) | st.integers(len(data) - 250, len(data) - 1) | st.integers(0, len(data) - 1)
    values = st.binary(min_size=1, max_size=4) | st.sampled_from([bytes(4), b"\xff" * 4, b"\xff" * 8, b"\x01", b"\x80"])
    for offset, value in draw(st.lists(st.tuples(offsets, values), min_size=1, max_size=3)):
        data = replace_bytes(data, offset, value)
    return data[draw(st.sampled_from([0, 0, 0, 1, 40])) : draw(st.none() | st.none() | offsets)]


@settings(max_examples=600, derandomize=True, database=None, deadline=None)
@given(damage_bundle())
def test_random_damage_raises_only_nnjit_errors(data):
    with contextlib.suppress(nnjit.Error):
        assert sum(map(len, read_all_members(data))) < 10 * len(data) + 1
    with contextlib.suppress(nnjit.Error):
        nnjit.load(data)
