"""C programs, in processes that have no Python of their own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import nnjit
from nnjit.capi.build import build
from nnjit.cli.app import run_command

TEST_DIRECTORY = Path(__file__).resolve().parent


def run_program(*command):
    environment = {"NNJIT_CACHE_DIR": os.environ["NNJIT_CACHE_DIR"]}  # and no other variable
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stderr) == (0, ""), result.stdout
    return result.stdout


def test_example(compile_c):
    assert run_program(compile_c(TEST_DIRECTORY.parents[1] / "examples/c/add.c")) == "11 22 0 44\n"


def test_execution_paths(compile_c, backend, tmp_path):
    assert run_program(compile_c(TEST_DIRECTORY / "execution_paths.c"), f"nnjit-{backend}", tmp_path) == "ok\n"
    assert any(tmp_path.glob("nnjit/*")) == (backend == "native"), "setCaching selects the cache directory"


def test_dlopen_and_dlclose(prefix, tmp_path):
    subprocess.run(["cc", TEST_DIRECTORY / "dlopen_client.c", "-ldl", "-o", tmp_path / "program"], check=True)
    assert run_program(tmp_path / "program", prefix / "lib/libneuralnetworks.so") == "code 0, 2 devices\n" * 2


@pytest.mark.parametrize(
    ("preamble", "code"),
    [
        pytest.param("import datetime; datetime.datetime_CAPI.__class__", 0, id="capsule type initialized"),
        pytest.param("sys.modules['nnjit'] = None", 5, id="nnjit not importable"),
    ],
)
def test_loading_into_running_python(prefix, preamble, code):
    script = (
        f"import ctypes, sys; {preamble};"
        "print(ctypes.CDLL(sys.argv[1]).ANeuralNetworksModel_create(ctypes.byref(ctypes.c_void_p())))"
    )
    result = subprocess.run([sys.executable, "-c", script, prefix / "lib/libneuralnetworks.so"], capture_output=True)
    assert int(result.stdout) == code


def test_soname(prefix):
    dynamic_section = subprocess.check_output(["readelf", "-d", prefix / "lib/libneuralnetworks.so"], text=True)
    assert "soname: [libneuralnetworks.so]" in dynamic_section


def test_capi_command(tmp_path, capsys):
    assert run_command(["capi", str(tmp_path / "directory with spaces")]) == 0
    written_paths = [Path(line) for line in capsys.readouterr().out.splitlines()]
    names = ["libneuralnetworks.so", "libnnjit_delegate.so", "NeuralNetworks.h", "neuralnetworks.pc"]
    assert [path.name for path in written_paths if path.is_file()] == names


def test_missing_compiler_error_names_package(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", str(tmp_path / "absent"))
    with pytest.raises(nnjit.Error, match="apt install gcc"):
        build(tmp_path)
