"""The commands on a bundle with several models."""

import json

import numpy as np
import pytest
from tool_models import run_cli, run_cli_expecting_error, run_cli_json

from support import Input, Output, operator, write_model
from support.bundles import write_task


def build_unary_model(kind):
    x = Input([[1.0, -2.0]])
    return write_model([x], [operator(kind, [x], Output("float32", (1, 2), name="y"))])


@pytest.fixture(autouse=True)
def _write_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    models = {f"{kind.lower()}.tflite": build_unary_model(kind) for kind in ("ABS", "NEG")}
    (tmp_path / "pair.task").write_bytes(write_task(models, prefix=bytes(2)))
    (tmp_path / "neg.tflite").write_bytes(models["neg.tflite"])


@pytest.mark.parametrize(
    "command", ["run", "inspect", "profile --seconds 0", "bench --seconds 0", "compare", "compare --against litert"]
)
def test_command_lists_the_models_and_takes_a_member(command):
    assert "--member: ['abs.tflite', 'neg.tflite']" in run_cli_expecting_error(*command.split(), "pair.task")
    result = run_cli(*command.split(), "pair.task", "--member", "neg.tflite")
    assert result.status == 0, result.err


def test_member_is_the_model_that_is_used():
    assert run_cli_json("inspect", "pair.task", "--member", "abs.tflite")["operator_counts"] == {"ABS": 1}
    assert run_cli("run", "pair.task", "--member", "neg.tflite", "1,2", "--output", "y.npy").status == 0
    assert np.load("y.npy").tolist() == [[-1, -2]]
    assert run_cli("compare", "pair.task", "--member", "neg.tflite", "--against", "neg.tflite").status == 0


def test_batch_of_a_member_resumes_that_of_the_same_model(tmp_path):
    (tmp_path / "inputs").mkdir()
    for index in range(3):
        np.save(f"inputs/{index}.npy", np.float32([[index, 1]]))
    arguments = "inputs", "--output", "rows.jsonl", "--workers", 2
    assert run_cli("run", "pair.task", "--member", "neg.tflite", *arguments).status == 0
    text = (tmp_path / "rows.jsonl").read_text()
    assert [("error" in json.loads(line)) for line in text.splitlines()] == [False] * 3
    assert run_cli("run", "neg.tflite", *arguments).status == 0
    assert run_cli("run", "pair.task", "--member", "abs.tflite", *arguments).status == 1
    assert (tmp_path / "rows.jsonl").read_text() == text


def test_damaged_bundle_is_named(tmp_path):
    (tmp_path / "cut.task").write_bytes((tmp_path / "pair.task").read_bytes()[:-10])
    assert "cut.task: the bundle is truncated or damaged" in run_cli_expecting_error("inspect", "cut.task")
