"""What a process finds in the cache, and what it then need not import or compile."""

import os
import shutil
import zipfile
from pathlib import Path

import pytest

import nnjit
from nnjit.compiler.llvm import kernel_cache
from nnjit.support.lru import LruCache
from support import Input, Output, operator, random, write_model
from support.processes import run_python
from support.small_models import write_dense_layers, write_quantized_network

LIST_HEAVY_IMPORTS = 'print(sorted({x for x in sys.modules if x.startswith(("nnjit.compiler", "llvmlite"))})[:1])'
RUN_MODEL = f"""
    import sys
    import numpy as np
    import nnjit

    model = nnjit.load(sys.argv[1])
    for argument in sys.argv[2:]:
        signature, *sizes = argument.split(",")
        compiled = model.compile(signature=signature or None)
        x = np.arange(np.prod(shape := list(map(int, sizes)))).astype(compiled.inputs[0].dtype).reshape(shape)
        print(compiled.run(x)[0].sum(dtype=float))
    {LIST_HEAVY_IMPORTS}
"""


@pytest.fixture
def run_model(tmp_path):
    """Runs the model in a new process. Returns the sum of each result, and whether the compiler was imported."""

    def run(model, *arguments, **environment):
        (tmp_path / "model.tflite").write_bytes(model)
        environment.setdefault("NNJIT_CACHE_DIR", tmp_path / "cache")
        *sums, imports = run_python(RUN_MODEL, tmp_path / "model.tflite", *arguments, **environment).splitlines()
        return sums, imports != "[]"

    return run


def test_importing_nnjit_imports_no_compiler():
    assert run_python(f"import sys, nnjit; {LIST_HEAVY_IMPORTS}") == "[]\n"


def test_every_signature_starts_warm_on_its_own(run_model):
    model, one, many = write_dense_layers(), "one,1,512", "many,9,512"
    (first,), _ = run_model(model, many)
    (second, _), was_compiled = run_model(model, one, many)
    assert was_compiled and run_model(model, many, one) == ([first, second], False)


def test_a_warm_start_serves_sizes_that_no_process_has_seen(run_model):
    model, sizes = write_quantized_network(), [",2,5,40,16", ",1,1,1,16", ",0,3,3,16"]
    run_model(model, ",1,9,9,16")
    sums, was_compiled = run_model(model, *sizes)
    assert not was_compiled and sums == run_model(model, *sizes, NNJIT_CACHE_DIR=os.devnull)[0]


def test_every_kernel_is_cached_on_its_own(tmp_path, monkeypatch):
    emitted, emit_object = [], kernel_cache.emit_object
    monkeypatch.setattr(kernel_cache, "emit_object", lambda *arguments: emitted.append(1) or emit_object(*arguments))

    def count_compiled_kernels(*kinds):
        monkeypatch.setattr(kernel_cache, "_objects", LruCache(99))  # as in a new process
        emitted.clear()
        x = Input(random((99,)))
        nnjit.load(write_model([x], [operator(kind, [x], Output("float32")) for kind in kinds])).compile(cache=tmp_path)
        return len(emitted)

    assert [count_compiled_kernels(*kinds) for kinds in [("SIN", "EXP"), ("EXP", "LOG", "SIN"), ("LOG",)]] == [2, 1, 0]


def test_another_version_in_a_zip_archive_uses_no_earlier_entry(run_model, tmp_path):
    archive = shutil.make_archive(tmp_path / "package", "zip", Path(nnjit.__file__).parents[1], "nnjit")
    model, arguments = write_dense_layers(8), {"PYTHONPATH": archive}
    assert archive in run_python("import nnjit; print(nnjit.__file__)", **arguments)
    sums, _ = run_model(model, "one,1,8", **arguments)
    assert run_model(model, "one,1,8", **arguments) == (sums, False)
    with zipfile.ZipFile(archive, "a") as package:
        package.writestr("nnjit/new_module.py", "")
    assert run_model(model, "one,1,8", **arguments) == (sums, True)


def test_a_user_without_a_home_directory_can_run_models(tmp_path):
    script = """
        import os, pwd, sys
        pwd.getpwuid = {}.__getitem__  # as for a container's user, who is not in /etc/passwd
        os.chdir(sys.argv[1])
        import nnjit
        from nnjit.jit import cache
        from support.small_models import *

        print(nnjit.load(write_running_sum()).compile().run(make_index(1))[0].item(), cache.info().directory)
        cache.clear()
    """
    assert run_python(script, tmp_path, HOME=None, XDG_CACHE_HOME=None, NNJIT_CACHE_DIR=None) == "2.0 None\n"
    assert not list(tmp_path.iterdir())
