"""libnnjit_delegate.so, loaded with LiteRT's `load_delegate`."""

import subprocess
import sys

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, load_delegate

from support import Input, Output, random, write_operator_model

X = Input(random((2, 3)))
MODEL, _ = write_operator_model("MUL", [X, X], Output("float32"))


@pytest.fixture
def library(prefix):
    return str(prefix / "lib/libnnjit_delegate.so")


def test_runs_model_and_prints_report_on_destruction(library, backend, capsys):
    delegate = load_delegate(library, {"backend": backend, "threads": 1, "profile": True, "fallback": "false"})
    interpreter = Interpreter(model_content=MODEL, experimental_delegates=[delegate])
    interpreter.allocate_tensors()
    for detail in interpreter.get_input_details():
        interpreter.set_tensor(detail["index"], X.value)
    interpreter.invoke()
    np.testing.assert_array_equal(interpreter.get_tensor(interpreter.get_output_details()[0]["index"]), X.value**2)
    del interpreter, delegate
    report = capsys.readouterr().err
    assert "took 1 of 1 nodes" in report
    assert "1 runs" in report


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backends": "CpuAcc"}, "unknown delegate option 'backends'; the options are threads, backend"),
        ({"threads": "many"}, "threads must be a number or auto"),
        ({"threads": 0}, "positive integer"),
        ({"profile": "perhaps"}, "true or false"),
        ({"backend": "gpu"}, "'native' or 'reference'"),
    ],
)
def test_invalid_options(library, options, message):
    with pytest.raises(ValueError, match=message):
        load_delegate(library, options)


def test_exit_with_live_delegate(library, backend):
    script = f"""
import sys
from ai_edge_litert.interpreter import Interpreter, load_delegate
delegate = load_delegate({library!r}, {{"backend": {backend!r}}})
interpreter = Interpreter(model_content=sys.stdin.buffer.read(), experimental_delegates=[delegate])
interpreter.allocate_tensors()
interpreter.invoke()
"""
    result = subprocess.run([sys.executable, "-c", script], input=MODEL, capture_output=True)
    assert result.returncode == 0
    assert b"extern" not in result.stderr
    assert b"Traceback" not in result.stderr


@pytest.mark.parametrize(("value", "expected"), [("false", []), ("compiled", ["compiled"])])
def test_cache_option(library, value, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NNJIT_CACHE_DIR", str(tmp_path / "default"))
    interpreter = Interpreter(model_content=MODEL, experimental_delegates=[load_delegate(library, {"cache": value})])
    interpreter.allocate_tensors()
    interpreter.invoke()
    assert [path.name for path in tmp_path.iterdir()] == expected
