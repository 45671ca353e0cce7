"""`nnjit.litert.install` and `python -m nnjit.litert`. Each test runs in a subprocess, since both are irreversible."""

import os
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import ai_edge_litert
import litert_models as models
import pytest

import nnjit
from support import random, run_litert

X = random((1, 6), "int8")
EXPECTED = run_litert(models.build_classifier(), [X])[0].tolist()
PRELUDE = f"""
import sys
import numpy as np

def predict(interpreter_class, **options):
    interpreter = interpreter_class("model.tflite", **options)
    return interpreter.get_signature_runner()(x=np.int8({X.tolist()}))["y"].tolist()
"""


@pytest.fixture(scope="module")
def packages_without_litert(tmp_path_factory):
    """A directory that links to nnjit and to every installed package but LiteRT."""
    directory = tmp_path_factory.mktemp("site-packages")
    (directory / "nnjit").symlink_to(Path(nnjit.__file__).parent)
    for entry in Path(ai_edge_litert.__file__).parents[1].iterdir():
        if not entry.name.startswith("ai_edge_litert") and entry.name != "nnjit":
            (directory / entry.name).symlink_to(entry)
    return directory


@pytest.fixture
def run_python(tmp_path, packages_without_litert):
    (tmp_path / "model.tflite").write_bytes(models.build_classifier())

    def run(*arguments, has_litert=True):
        flags, environment = [], dict(os.environ)
        if not has_litert:
            flags, environment["PYTHONPATH"] = ["-S"], str(packages_without_litert)
        command = [sys.executable, *flags, *arguments]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120)

    return run


@pytest.fixture
def run_code(run_python):
    """Run `code` after PRELUDE, and return the lines that it prints."""

    def run(code, **options):
        process = run_python("-c", PRELUDE + dedent(code), **options)
        assert process.returncode == 0, process.stderr
        return process.stdout.splitlines()

    return run


@pytest.mark.parametrize("has_litert", [True, False])
@pytest.mark.parametrize("package", ["tflite_runtime", "ai_edge_litert"])
def test_later_imports_get_nnjit(run_code, package, has_litert):
    code = f"""
        import importlib.metadata, nnjit.litert
        first_path_entry = sys.path[0]
        nnjit.litert.install()
        nnjit.litert.install()
        import {package}.interpreter as tflite
        for name in ("Interpreter", "InterpreterWithCustomOps", "OpResolverType", "load_delegate"):
            assert getattr(tflite, name) is getattr(nnjit.litert, name), name
        assert sys.path[0] == first_path_entry
        assert importlib.metadata.version("{package}".replace("_", "-")) == sys.modules["{package}"].__version__
        print(sys.modules["{package}"].__version__.endswith("+nnjit"))
        print(predict(tflite.Interpreter))
    """
    is_emulated = package == "tflite_runtime" or not has_litert
    assert run_code(code, has_litert=has_litert) == [str(is_emulated), str(EXPECTED)]


@pytest.mark.parametrize("first_import", ["pass", "import ai_edge_litert", "import ai_edge_litert.interpreter"])
def test_rest_of_litert_stays_usable(run_code, first_import):
    code = f"""
        {first_import}
        import nnjit.litert
        nnjit.litert.install()
        import ai_edge_litert.interpreter
        from ai_edge_litert import schema_py_generated as schema
        print(ai_edge_litert.interpreter.Interpreter is nnjit.litert.Interpreter)
        print(ai_edge_litert.__file__)
        print(schema.Model.GetRootAs(open("model.tflite", "rb").read()).SubgraphsLength())
    """
    assert run_code(code) == ["True", ai_edge_litert.__file__, "1"]


def test_delegate_still_runs_inside_litert(run_code):
    code = """
        import nnjit.litert
        nnjit.litert.install()
        from ai_edge_litert.interpreter import Interpreter, OpResolverType
        delegate = nnjit.litert.delegate()
        resolver = OpResolverType.BUILTIN_REF
        print(predict(Interpreter, experimental_delegates=[delegate], experimental_op_resolver_type=resolver))
        print(len(delegate.report.taken))
    """
    assert run_code(code) == [str(EXPECTED), "2"]


def test_comparison_tools_still_use_litert(run_code):
    code = """
        import nnjit.litert
        from nnjit.tools.analysis.litert_runner import import_litert
        nnjit.litert.install()
        print(import_litert().__file__)
        print(predict(import_litert().Interpreter, experimental_op_resolver_type=import_litert().OpResolverType(2)))
    """
    assert run_code(code) == [str(Path(ai_edge_litert.__file__).with_name("interpreter.py")), str(EXPECTED)]


def test_shims_are_not_mistaken_for_litert(run_code):
    code = """
        import nnjit.litert
        from nnjit.tools.analysis.litert_runner import import_litert
        nnjit.litert.install()
        for function in (nnjit.litert.delegate, import_litert):
            try:
                function()
            except nnjit.UnsupportedError as error:
                print(error)
    """
    purposes = ["the delegate", "comparing with LiteRT"]
    expected = [f"{purpose} requires LiteRT: run pip install ai-edge-litert" for purpose in purposes]
    assert run_code(code, has_litert=False) == expected


@pytest.mark.parametrize("first_import", ["pass", "import tensorflow"])
def test_tensorflow_is_patched(run_code, tmp_path, first_import):
    stub_modules = {  # laid out like TensorFlow 2
        "__init__.py": "from tensorflow._api.v2 import lite",
        "_api/v2/lite/__init__.py": "from tensorflow.lite.python.lite import *\nfrom . import experimental",
        "_api/v2/lite/experimental.py": "from tensorflow.lite.python.lite import load_delegate",
        "lite/python/lite.py": "from tensorflow.lite.python.interpreter import *",
        "lite/python/interpreter.py": "Interpreter = load_delegate = 'original'",
    }
    for name, source in stub_modules.items():
        path = tmp_path / "tensorflow" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)
    code = f"""
        {first_import}
        import nnjit.litert
        nnjit.litert.install()
        import tensorflow as tf
        from tensorflow.lite.python.interpreter import Interpreter
        assert tf.lite.Interpreter is Interpreter is nnjit.litert.Interpreter
        assert tf.lite.experimental.load_delegate is nnjit.litert.load_delegate
        print(sys.modules["tensorflow.lite.python.lite"].Interpreter)
    """
    assert run_code(code) == ["original"]


def test_missing_tensorflow_stays_missing(run_code):
    code = """
        import importlib.util, nnjit.litert
        is_missing = importlib.util.find_spec("tensorflow") is None
        nnjit.litert.install()
        print(is_missing == (importlib.util.find_spec("tensorflow") is None))
    """
    assert run_code(code) == ["True"]


@pytest.mark.parametrize("target", [["application/main.py"], ["-m", "application.main"]], ids=["script", "module"])
def test_command_runs_target_as_python_would(run_python, tmp_path, target):
    (tmp_path / "application").mkdir()
    source = (
        "import os, sys; print(__name__, __file__, os.path.abspath(sys.argv[0]), sys.argv[1:], sys.path[0]); exit(7)"
    )
    (tmp_path / "application/main.py").write_text(source)
    arguments = [*target, "--help", "-m", "--", "two words"]
    actual, expected = run_python("-m", "nnjit.litert", *arguments), run_python(*arguments)
    assert (actual.returncode, actual.stdout) == (7, expected.stdout)


@pytest.mark.parametrize("start_method", ["spawn", "forkserver"])
@pytest.mark.parametrize("has_litert", [True, False])
def test_command_applies_to_worker_processes(run_python, tmp_path, start_method, has_litert):
    source = f"""
        import multiprocessing
        from ai_edge_litert.interpreter import Interpreter

        def predict_in_worker():
            return Interpreter.__module__, predict(Interpreter)

        if __name__ == "__main__":
            with multiprocessing.get_context({start_method!r}).Pool(1) as pool:
                print(*pool.apply_async(predict_in_worker).get(60))
    """
    (tmp_path / "main.py").write_text(PRELUDE + dedent(source))
    process = run_python("-m", "nnjit.litert", "main.py", has_litert=has_litert)
    assert process.stdout == f"nnjit.litert.interpreter {EXPECTED}\n", process.stderr


@pytest.mark.parametrize(("arguments", "message"), [([], "is required"), (["absent.py"], "'absent.py' does not exist")])
def test_command_usage_errors(run_python, arguments, message):
    process = run_python("-m", "nnjit.litert", *arguments)
    assert process.returncode == 2
    assert message in process.stderr


@pytest.mark.parametrize("has_litert", [True, False])
def test_compiled_model_classes_are_redirected(run_code, has_litert):
    code = """
        import nnjit.litert
        nnjit.litert.install()
        from ai_edge_litert.compiled_model import CompiledModel
        from ai_edge_litert.cpu_kernel_mode import CpuKernelMode
        from ai_edge_litert.cpu_options import CpuOptions
        from ai_edge_litert.environment import Environment
        from ai_edge_litert.gpu_options import GpuOptions
        from ai_edge_litert.hardware_accelerator import HardwareAccelerator
        from ai_edge_litert.options import Options
        from ai_edge_litert.tensor_buffer import TensorBuffer
        import ai_edge_litert.options

        classes = CompiledModel, CpuKernelMode, CpuOptions, Environment, GpuOptions, HardwareAccelerator, Options
        print(all(x is getattr(nnjit.litert, x.__name__) for x in classes))
        print(hasattr(ai_edge_litert.options, "QualcommOptions"))
        model = CompiledModel.from_file("model.tflite", HardwareAccelerator.CPU)
        outputs = model.create_output_buffers(0)
        model.run_by_index(0, [TensorBuffer.create_from_host_memory(np.int8(%s))], outputs)
        print(outputs[0].read((1, 4), np.float32).tolist())
    """
    assert run_code(code % X.tolist(), has_litert=has_litert) == ["True", str(has_litert), str(EXPECTED)]
