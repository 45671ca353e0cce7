"""Runs AArch64 artifacts under qemu-user, with the runtime library and its threads, from an x86-64 Python."""

import mmap
import subprocess
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np

from nnjit.artifact.plan import Status
from nnjit.artifact.target import Target
from nnjit.compiler.llvm.emission import emit_object, format_module
from nnjit.compiler.runtime_library import create_runtime_module
from nnjit.dispatch import host
from nnjit.dispatch.backends import NativeBackend
from nnjit.runtime.context import MispredictionError, ShapeMismatchError

TRIPLE = "aarch64-linux-gnu"
PROGRAMS = ["qemu-aarch64", f"{TRIPLE}-gcc"]
PROCESSORS = {"generic": "cortex-a53", "neon": "cortex-a53", "dotprod": "neoverse-n1", "i8mm": "max"}
"""For each instruction set, a processor with few other features, on which any further instruction would trap."""


class Emulator:
    def __init__(self, directory):
        self._directory, target = directory, Target("aarch64")
        library = directory / "runtime.o"
        library.write_bytes(emit_object(format_module(create_runtime_module(target).functions), target))
        source = Path(__file__).with_name("run_artifact.c")
        subprocess.run([f"{TRIPLE}-gcc", "-static", "-pthread", source, library, "-o", directory / "run"], check=True)

    @contextmanager
    def replace_host(self, isa):
        """Make the native back end compile for `isa`. It serves graphs without state or assertions."""

        def load_artifact(backend, artifact, _):
            return mock.Mock(spec=["run"], run=lambda inputs: self._run(artifact, inputs, backend.thread_count))

        with (
            mock.patch.object(host, "select_host_target", lambda: Target("aarch64", isa)),
            mock.patch.object(NativeBackend, "load_artifact", load_artifact),
        ):
            yield

    def _run(self, artifact, inputs, thread_count):
        assert not artifact.code.imports, "kernels link against nothing"
        code = artifact.code.content
        files = {"plan0": artifact.plan.tobytes(), "code0": code + bytes(-len(code) % mmap.PAGESIZE)}
        files |= {f"segment{n}": segment.memory.tobytes() for n, segment in enumerate(artifact.segments)}
        for n, array in enumerate(inputs):
            files |= {f"input{n}": array.tobytes(), f"input_shape{n}": np.array(array.shape, np.int64).tobytes()}
        for name, content in files.items():
            (self._directory / name).write_bytes(content)
        records = artifact.read_tensor_records()[len(inputs) :]
        arguments = len(artifact.segments), len(inputs), thread_count, "".join(str(x.is_owned_by_plan) for x in records)
        command = ["qemu-aarch64", "-cpu", PROCESSORS[artifact.target.isa], "-E", "MALLOC_PERTURB_=1", "run"]
        status = subprocess.run([*command, *map(str, arguments)], cwd=self._directory, timeout=300).returncode
        if status in (Status.MISMATCH, Status.GUARD_FAILED):
            raise ShapeMismatchError if status == Status.MISMATCH else MispredictionError
        assert status == Status.OK, f"the emulated run ended with status {status}"
        return tuple(
            np.fromfile(self._directory / f"output{n}", tensor.dtype).reshape(
                np.fromfile(self._directory / f"output_shape{n}", np.int64, record.rank)
            )
            for n, (tensor, record) in enumerate(zip(artifact.outputs, records, strict=True))
        )
