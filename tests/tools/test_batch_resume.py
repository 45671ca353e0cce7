"""Resuming a batch after its inputs have changed, and from the rows of nnjit 0.1.0."""

import hashlib
import json
import os
import subprocess
import sys
import time
from functools import partial

import numpy as np
import pytest
import soundfile
from PIL import Image
from tool_models import (
    COLORS,
    make_bare_color_model,
    make_detector_model,
    make_difference_model,
    make_echo_model,
    make_model_with_metadata,
    write_file,
)

import nnjit
from nnjit.tools import DEMO_MODEL, Options, run_batch

ECHO_MODEL = make_echo_model((2,))


@pytest.fixture
def inputs(tmp_path):
    (directory := tmp_path / "inputs").mkdir()
    for name in "abc":
        write_file(directory / f"{name}.txt", b"1 2")
    return directory


@pytest.fixture
def output(tmp_path):
    return tmp_path / "rows.jsonl"


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def read_results(path):
    return [(os.path.basename(row["file"]), *row["outputs"].values()) for row in read_rows(path)]


def wait_for_clock_tick():
    time.sleep(0.02)  # file timestamps have the resolution of the kernel's timer


def test_changed_file_replaces_its_row_even_with_the_same_size_and_mtime(inputs, output):
    run_batch(ECHO_MODEL, inputs, output)
    status = (inputs / "b.txt").stat()
    wait_for_clock_tick()
    os.utime(write_file(inputs / "b.txt", b"3 4"), ns=(status.st_atime_ns, status.st_mtime_ns))
    report = run_batch(ECHO_MODEL, inputs, output)
    assert (report.resumed, report.written) == (2, 1)
    assert read_results(output) == [("a.txt", [1, 2]), ("c.txt", [1, 2]), ("b.txt", [3, 4])]
    assert run_batch(ECHO_MODEL, inputs, output).written == 0


def test_rows_of_touched_and_deleted_files_are_kept(inputs, output):
    run_batch(ECHO_MODEL, inputs, output)
    content = output.read_bytes()
    os.utime(inputs / "a.txt", (0, 0))
    (inputs / "b.txt").unlink()
    assert run_batch(ECHO_MODEL, inputs, output).written == 0
    assert output.read_bytes() == content


def test_unchanged_files_are_not_read(inputs, output, monkeypatch):
    run_batch(ECHO_MODEL, inputs, output)
    monkeypatch.setattr("nnjit.tools.batch.fingerprints._hash_content", pytest.fail)
    assert run_batch(ECHO_MODEL, inputs, output).resumed == 3


def test_repaired_files_replace_their_error_rows(inputs, output):
    write_file(inputs / "a.txt", b"1 x")
    (inputs / "link.txt").symlink_to("../target")
    assert run_batch(ECHO_MODEL, inputs, output).failed == 2
    assert run_batch(ECHO_MODEL, inputs, output).written == 0
    for path in (inputs / "a.txt", inputs.parent / "target"):
        write_file(path, b"5 66")
    assert run_batch(ECHO_MODEL, inputs, output).failed == 0
    assert read_results(output)[2:] == [("a.txt", [5, 66]), ("link.txt", [5, 66])]


def test_file_that_exceeded_a_limit_is_retried(tmp_path, output, monkeypatch):
    soundfile.write(path := tmp_path / "a.wav", np.zeros(1000), 8000)
    model = make_echo_model((None,))
    with monkeypatch.context() as patch:
        patch.setenv("NNJIT_MAX_TENSOR_BYTES", "1000")
        assert run_batch(model, path, output).failed == 1
    assert run_batch(model, path, output).failed == 0
    assert read_results(output) == [("a.wav", [0] * 1000)]


def test_replacing_rows_preserves_the_link_the_mode_and_the_lock(inputs, output, tmp_path):
    model, link = write_file(tmp_path / "model", ECHO_MODEL), inputs / "link.jsonl"
    link.symlink_to(output)
    run_batch(model, inputs, link)
    output.chmod(0o640)
    write_file(inputs / "a.txt", b"30 4")
    second_jobs = []

    def start_second_job(row, report):
        arguments = [sys.executable, "-m", "nnjit", "run", model, inputs, "--output", output]
        second_jobs.append(subprocess.run(arguments, capture_output=True, text=True))

    assert run_batch(model, inputs, link, on_row=start_second_job).written == 1
    assert "being written by another job" in second_jobs[0].stderr
    assert link.is_symlink() and output.stat().st_mode & 0o777 == 0o640
    assert sorted(read_results(output)) == [("a.txt", [30, 4]), ("b.txt", [1, 2]), ("c.txt", [1, 2])]


def test_failure_to_replace_rows_loses_none(inputs, output, tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError("No space left on device")

    run_batch(ECHO_MODEL, inputs, output)
    content = output.read_bytes()
    write_file(inputs / "a.txt", b"30 4")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        run_batch(ECHO_MODEL, inputs, output)
    assert output.read_bytes() == content and sorted(tmp_path.iterdir()) == [inputs, output]


def test_changed_shared_input_is_another_job(inputs, output, tmp_path):
    shared = write_file(tmp_path / "b.txt", b"1 1")
    run_batch(make_difference_model(), [inputs, f"b={shared}"], output)
    content = output.read_bytes()
    assert run_batch(make_difference_model(), [inputs, f"b={shared}"], output).resumed == 3
    write_file(shared, b"2 2")
    with pytest.raises(nnjit.InputError, match="other shared inputs"):
        run_batch(make_difference_model(), [inputs, f"b={shared}"], output)
    assert output.read_bytes() == content


def test_shared_input_is_read_once(inputs, output, tmp_path):
    shared = write_file(tmp_path / "b.txt", b"1 1")
    run_batch(make_difference_model(), [inputs, f"b={shared}"], output, on_row=lambda *_: write_file(shared, b"9 9"))
    assert [difference for _, difference in read_results(output)] == [[0, 1]] * 3


def test_unknown_normalization_stops_the_job(inputs, output, tmp_path):
    np.save(inputs / "a.npy", np.zeros((4, 4, 3), np.float32))
    Image.new("RGB", (4, 4)).save(inputs / "b.png")
    with pytest.raises(nnjit.InputError, match="--std 255"):
        run_batch(make_bare_color_model(), [inputs / "a.npy", inputs / "b.png"], output)
    assert [os.path.basename(row["file"]) for row in read_rows(output)] == ["a.npy"]


def test_label_mismatch_with_dynamic_shapes_stops_the_job_unless_a_file_succeeded(inputs, output, tmp_path):
    model, options = make_echo_model((1, None)), Options(labels=write_file(tmp_path / "labels", b"x\ny\nz"))
    with pytest.raises(nnjit.InputError, match="fit no output"):
        run_batch(model, inputs, output, options)
    assert not output.read_bytes()
    write_file(inputs / "a.txt", b"1 2 3")
    report = run_batch(model, inputs, output, options)
    assert (report.written, report.failed) == (3, 2)


def write_legacy_rows(output, model, paths, labels=None, shared=()):
    """Write rows as 0.1.0 did with the default options."""
    options = {"threads": None, "backend": "native", "cache": True, "signature": None, "shapes": {}}
    options |= {"mean": None, "std": None, "sample_rate": None, "quantize": False, "seed": 0, "task": "auto"}
    options |= {"labels": None, "top": 5, "threshold": None, "landmark_values": 3, "layers": False, "raw": False}
    settings = json.dumps([hashlib.sha256(model).hexdigest(), options, labels, list(shared)])
    job_id = hashlib.sha256(settings.encode()).hexdigest()[:8]
    rows = [{"file": str(path), "job": job_id, "outputs": {"y": "legacy"}} for path in paths]
    output.write_text("".join(json.dumps(row) + "\n" for row in rows))
    wait_for_clock_tick()
    return job_id


def test_job_id_is_the_one_that_the_first_release_wrote(inputs, output):
    assert write_legacy_rows(output, DEMO_MODEL.read_bytes(), []) == "0d4eef35"
    run_batch(DEMO_MODEL, inputs, output)
    assert {row["job"] for row in read_rows(output)} == {"0d4eef35"}


def test_legacy_rows_are_kept_unless_their_file_is_newer(inputs, output):
    write_legacy_rows(output, ECHO_MODEL, [inputs / "a.txt", inputs / "b.txt"])
    first_line = output.read_bytes().splitlines(keepends=True)[0]
    os.utime(write_file(inputs / "b.txt", b"3 4"), (0, 0))
    run_batch(ECHO_MODEL, inputs, output)
    assert output.read_bytes().startswith(first_line)
    assert read_results(output) == [("a.txt", "legacy"), ("b.txt", [3, 4]), ("c.txt", [1, 2])]
    assert run_batch(ECHO_MODEL, inputs, output).written == 0


def test_legacy_rows_with_a_shared_input(inputs, output, tmp_path):
    model, shared = make_difference_model(), write_file(tmp_path / "b.txt", b"1 1")
    for is_changed, expected in ((False, "legacy"), (True, [-1, 0])):
        write_legacy_rows(output, model, [inputs / "a.txt"], shared=[f"b={shared}"])
        if is_changed:
            write_file(shared, b"2 2")
        run_batch(model, [inputs, f"b={shared}"], output)
        assert read_results(output)[0] == ("a.txt", expected)


def test_legacy_rows_of_the_default_normalization_resume_with_the_equivalent_flags(tmp_path, output):
    Image.new("RGB", (4, 4)).save(photo := tmp_path / "a.png")
    write_legacy_rows(output, model := make_bare_color_model(), [photo])
    assert run_batch(model, photo, output, Options(mean=0, std=255)).resumed == 1
    with pytest.raises(nnjit.InputError, match="other options"):
        run_batch(model, photo, output, Options(mean=127.5, std=127.5))
    write_legacy_rows(
        output, model := make_model_with_metadata(make_bare_color_model, [{"mean": [9], "std": [9]}]), [photo]
    )
    with pytest.raises(nnjit.InputError, match="other options"):
        run_batch(model, photo, output, Options(mean=0, std=255))


def test_legacy_rows_of_recordings_are_recomputed(tmp_path, output):
    soundfile.write(path := tmp_path / "a.wav", np.zeros(8), 8000)
    write_legacy_rows(output, model := make_echo_model((4,)), [path])
    run_batch(model, path, output, Options(sample_rate=8000))
    assert read_results(output) == [("a.wav", [[0] * 4] * 2)]


@pytest.mark.parametrize(
    ("metadata", "legacy_labels", "is_kept"),
    [
        ({"labels": ["a", "b"]}, {0: "a", 1: "b"}, True),
        ({"labels": ["1 star", "2 stars"]}, {1: "star", 2: "stars"}, False),
        ({"calibration": (0, 0, "1,1,0\n1,1,0")}, None, False),
    ],
)
def test_legacy_rows_are_recomputed_if_the_metadata_is_now_read_differently(
    inputs, output, metadata, legacy_labels, is_kept
):
    model = make_model_with_metadata(partial(make_echo_model, (2,)), outputs=[metadata])
    write_legacy_rows(output, model, [inputs / "a.txt"], legacy_labels)
    assert run_batch(model, inputs, output).resumed == is_kept
    assert len(read_rows(output)) == 3


@pytest.mark.parametrize(("first_line", "is_kept"), [("???", True), ("unlabeled", False), ("name", False)])
def test_legacy_rows_with_shifted_detector_labels_are_recomputed(tmp_path, output, first_line, is_kept):
    path, lines = write_file(tmp_path / "a.txt", b"0 0 0.9 0"), [first_line, *COLORS]
    options = Options(labels=write_file(tmp_path / "labels.txt", "\n".join(lines).encode()))
    write_legacy_rows(output, model := make_detector_model(), [path], dict(enumerate(lines)))
    assert run_batch(model, path, output, options).resumed == is_kept
