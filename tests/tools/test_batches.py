import json
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import Future
from unittest import mock

import distributed
import psutil
import pytest
from PIL import Image
from tool_models import (
    COLORS,
    make_accumulator_model,
    make_color_model,
    make_difference_model,
    make_echo_model,
    run_cli,
    run_cli_expecting_error,
    write_file,
)

import nnjit
from nnjit.tools import Options, Predictor, run_batch
from nnjit.tools.batch.cluster import ChunkFuture, ClusterTask, RemoteJob
from nnjit.tools.batch.job import Job
from nnjit.tools.batch.workers import _collect_in_order

FILE_COUNT = 300


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    directory = tmp_path_factory.mktemp("photos")
    for number in range(FILE_COUNT):
        Image.new("RGB", (8, 8), COLORS[number % 3]).save(directory / f"{number:03}.png")
    return directory


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_file(tmp_path_factory.mktemp("model") / "colors.tflite", make_color_model())


@pytest.fixture(scope="module")
def expected(model, photos, tmp_path_factory):
    """The output of a batch that runs uninterrupted in this process."""
    output = tmp_path_factory.mktemp("expected") / "rows.jsonl"
    run_batch(model, photos, output)
    return output.read_bytes()


def parse_rows(text):
    return [json.loads(line) for line in text.splitlines()]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def test_rows_are_in_path_order(expected, photos):
    result = [(row["file"], row["classes"][0]["index"]) for row in parse_rows(expected)]
    assert result == [(str(photos / f"{number:03}.png"), number % 3) for number in range(FILE_COUNT)]


def test_pattern_equals_its_shell_expansion(model, photos):
    by_pattern = run_cli("run", model, photos / "00[0-2].png").out
    assert len(parse_rows(by_pattern)) == 3
    assert run_cli("run", model, *photos.glob("00[0-2].png")).out == by_pattern
    assert "no files were found" in run_cli_expecting_error("run", model, photos / "*.gif")


def test_invalid_files_get_error_rows(model, photos, tmp_path):
    valid_png = (photos / "001.png").read_bytes()
    (tmp_path / "inner").mkdir()
    for name, content in {"a.png": valid_png[:50], "inner/b\n\udcff.png": valid_png, ".hidden": b""}.items():
        write_file(tmp_path / name, content)
    (tmp_path / "broken.png").symlink_to("nowhere")
    for _ in range(2):
        result = run_cli("run", model, tmp_path, "--output", tmp_path / "rows.jsonl")
        rows = parse_rows((tmp_path / "rows.jsonl").read_text())
        assert [(os.path.relpath(row["file"], tmp_path), "error" in row) for row in rows] == [
            ("a.png", True),
            ("broken.png", True),
            ("inner/b\n\udcff.png", False),
        ]
        assert result.status == 1 and "2 of 3 files failed" in result.err


@pytest.mark.parametrize("bytes_into_row", [-1, 0, 3, 40])
def test_resume_after_truncation(model, photos, expected, tmp_path, bytes_into_row):
    length = len(b"".join(expected.splitlines(keepends=True)[:280])) + bytes_into_row
    output = write_file(tmp_path / "rows.jsonl", expected[:length])
    report = run_batch(model, photos, output)
    assert output.read_bytes() == expected
    assert report.resumed == FILE_COUNT - report.written == 280 - (bytes_into_row < 0)


def test_unrelated_output_file_is_rejected_unmodified(model, photos, expected, tmp_path):
    for content, message in ((b"notes", "line 1 is not a row"), (expected, "other options")):
        output = write_file(tmp_path / "rows.jsonl", content)
        assert message in run_cli_expecting_error("run", model, photos, "--top", 1, "--output", output)
        assert output.read_bytes() == content


def test_a_killed_job_leaves_no_workers_and_resumes(model, photos, expected, tmp_path):
    output = tmp_path / "rows.jsonl"
    job = subprocess.Popen([sys.executable, "-m", "nnjit", "run", model, photos, "--workers", "2", "--output", output])
    wait_until(lambda: output.exists() and output.stat().st_size)
    workers = psutil.Process(job.pid).children()
    job.kill()
    job.wait()
    assert len(workers) >= 2
    wait_until(lambda: not any(map(is_alive, workers)))
    run_batch(model, photos, output)
    assert output.read_bytes() == expected


def test_a_loaded_model_does_not_resume_the_rows_of_another(tmp_path):
    numbers, output = write_file(tmp_path / "x.txt", b"1 2"), tmp_path / "rows.jsonl"
    run_batch(nnjit.load(make_accumulator_model(2)), numbers, output)
    with pytest.raises(nnjit.InputError, match="another model"):
        run_batch(nnjit.load(make_echo_model((1, 2))), numbers, output)


def test_label_mismatch_stops_the_job_before_any_row(model, photos, tmp_path):
    labels, output = write_file(tmp_path / "labels.txt", b"red\ngreen"), tmp_path / "rows.jsonl"
    assert "fit no output" in run_cli_expecting_error("run", model, photos, "--labels", labels, "--output", output)
    assert not output.exists()


def test_concurrent_job_on_the_same_output_is_rejected(model, photos, expected, tmp_path):
    output, results = tmp_path / "rows.jsonl", []

    def start_second_job(row, report):
        if report.written == 1:
            arguments = [sys.executable, "-m", "nnjit", "run", model, photos, "--output", output]
            results.append(subprocess.run(arguments, capture_output=True, text=True))

    run_batch(model, photos, output, on_row=start_second_job)
    assert results[0].returncode == 1 and "another job" in results[0].stderr
    assert output.read_bytes() == expected


def test_sigint_during_worker_start_prints_one_line(model, photos, tmp_path):
    arguments = [sys.executable, "-m", "nnjit", "run", model, photos, "--workers", "2", "-o", tmp_path / "rows.jsonl"]
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would pass on "ignore"
    job = subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, start_new_session=True)
    signal.signal(signal.SIGINT, previous)
    wait_until(lambda: len(psutil.Process(job.pid).children()) >= 3)  # one is multiprocessing's own
    os.killpg(job.pid, signal.SIGINT)
    assert job.communicate()[1] == "nnjit: interrupted; run the same command again to resume\n"
    assert job.returncode == 130


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_process_pool_writes_the_same_rows(model, photos, expected, tmp_path):
    worker_counts = []

    def count_workers(row, report):
        worker_counts.append(len(multiprocessing.active_children()))

    other_child_count = len(multiprocessing.active_children())
    run_batch(model, photos, tmp_path / "rows.jsonl", workers=2, on_row=count_workers)
    assert max(worker_counts) == other_child_count + 2
    assert (tmp_path / "rows.jsonl").read_bytes() == expected


def test_cluster_writes_the_same_rows_when_a_worker_dies(model, photos, expected, tmp_path):
    with distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None, local_directory=tmp_path
    ) as cluster:
        pids_to_kill = [cluster.workers[0].pid]

        def kill_a_worker(row, report):
            if report.written == 40:
                os.kill(pids_to_kill.pop(), signal.SIGKILL)

        run_batch(model, photos, tmp_path / "rows.jsonl", scheduler=cluster.scheduler_address, on_row=kill_a_worker)
    assert not pids_to_kill
    assert (tmp_path / "rows.jsonl").read_bytes() == expected


def test_cluster_task_is_submitted_again_if_its_job_stays_lost():
    lost_job, new_job = mock.Mock(status="finished"), mock.Mock(status="finished")
    blocked_rows = mock.Mock(status="pending", **{"result.side_effect": [TimeoutError()] * 2})
    new_rows = mock.Mock(status="pending", **{"result.side_effect": [TimeoutError(), ["row"]]})
    client = mock.Mock(**{"submit.side_effect": [lost_job, blocked_rows, new_job, new_rows]})
    future = ChunkFuture(RemoteJob(client, "job"), [])
    lost_job.status = "lost"
    assert future.result() == ["row"]
    assert client.submit.call_args.args[-1] is new_job


def test_state_is_reset_for_each_file(tmp_path, backend, capsys):
    files = [write_file(tmp_path / f"{number}.txt", b"1 2") for number in range(2)]
    run_batch(make_accumulator_model(2), files, options=Options(backend=backend))
    assert [row["outputs"]["total"] for row in parse_rows(capsys.readouterr().out)] == [[[1, 2]], [[1, 2]]]


def test_named_inputs_are_shared_by_every_file(tmp_path):
    files = [write_file(tmp_path / f"{number}.txt", b"%d 0" % number) for number in range(2)]
    out = run_cli("run", write_file(tmp_path / "model", make_difference_model()), "a=5,5", *files).out
    assert [row["outputs"]["difference"] for row in parse_rows(out)] == [[5, 5], [4, 5]]


def test_memory_does_not_grow_with_the_number_of_files(tmp_path):
    def measure_peak_bytes(count):
        directory = tmp_path / str(count)
        directory.mkdir()
        for number in range(count):
            write_file(directory / f"{number:0200}.txt", b"1 2")
        tracemalloc.start()
        run_batch(echo, directory, tmp_path / f"{count}.jsonl")
        _, largest = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return largest

    echo = make_accumulator_model(2)
    measure_peak_bytes(1)
    path_bytes = 200 * 2000
    assert measure_peak_bytes(2100) - measure_peak_bytes(100) < path_bytes


def test_deleted_row_is_recomputed(model, photos, expected, tmp_path):
    first, *others = expected.splitlines(keepends=True)
    output = write_file(tmp_path / "rows.jsonl", b"".join([b"\r\n", *others]))
    assert run_batch(model, photos, output).written == 1
    assert output.read_bytes().endswith(first)


@pytest.mark.parametrize("name", ["rows.csv", "rows.json", "rows.NPZ"])
def test_output_suffix_of_another_format_is_rejected(model, photos, tmp_path, name):
    assert "name a .jsonl file" in run_cli_expecting_error("run", model, photos, "--output", tmp_path / name)
    assert not (tmp_path / name).exists()


def test_pattern_with_equals_sign_and_generator_of_paths(tmp_path):
    (directory := tmp_path / "year=2020").mkdir()
    write_file(directory / "a.txt", b"1 2")
    assert run_batch(make_echo_model((2,)), str(directory / "*.txt"), tmp_path / "first.jsonl").written == 1
    assert run_batch(make_echo_model((2,)), directory.glob("*.txt"), tmp_path / "second.jsonl").written == 1


def test_missing_extra_stops_the_job_before_any_row(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "soundfile", None)
    with pytest.raises(nnjit.UnsupportedError, match="needs soundfile"):
        run_batch(make_echo_model((1, 8)), write_file(tmp_path / "a.wav", b"RIFF"), tmp_path / "rows.jsonl")
    assert not (tmp_path / "rows.jsonl").read_bytes()


@pytest.mark.parametrize(("pattern", "expected_threads"), [("00?.png", None), ("*.png", 1)])
def test_threads_are_limited_only_with_a_process_pool(model, photos, tmp_path, monkeypatch, pattern, expected_threads):
    def report_threads(model, options):
        raise LookupError(options.threads)

    monkeypatch.setattr("nnjit.tools.batch.runner.Predictor", report_threads)
    with pytest.raises(LookupError, match=str(expected_threads)):
        run_batch(model, photos / pattern, tmp_path / "rows.jsonl", workers=2)


def test_cluster_task_needs_no_file_system(tmp_path):
    paths = [str(write_file(tmp_path / "a.txt", b"1 2")), str(tmp_path / "b.txt")]
    message = pickle.dumps(ClusterTask(paths))
    os.rename(*paths)  # the worker's file system has neither the client's file nor the client's error
    first, second = pickle.loads(message).run(Job(Predictor(make_echo_model((2,))), []))
    assert json.loads(first.json)["outputs"] == {"y": [1, 2]} and "No such file" in second.error


def test_tasks_in_flight_are_bounded():
    chunks = []

    def submit(chunk):
        chunks.append(chunk)
        (future := Future()).set_result(chunk)
        return future

    assert next(_collect_in_order(submit, range(10_000), lambda: 2)) == 0
    assert 2 <= len(chunks) < 10


def test_links_to_directories_are_not_followed(tmp_path):
    (directory := tmp_path / "inputs").mkdir()
    write_file(directory / "a.txt", b"1 2")
    (directory / "cycle").symlink_to(directory)
    assert run_batch(make_echo_model((2,)), directory, tmp_path / "rows.jsonl").files == 1
