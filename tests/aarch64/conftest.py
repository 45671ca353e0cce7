"""Every test here compiles for each AArch64 instruction set, and runs the code under emulation."""

import os
import shutil

import pytest
from emulator import PROGRAMS, Emulator

from support.native import force_tiling_and_threading


@pytest.fixture(scope="session")
def emulator(tmp_path_factory):
    if not all(map(shutil.which, PROGRAMS)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {' and '.join(PROGRAMS)}")
    return Emulator(tmp_path_factory.mktemp("aarch64"))


@pytest.fixture(autouse=True, params=["neon", "dotprod", "i8mm"])
def isa(emulator, request):
    with force_tiling_and_threading(tile_bytes=4096, is_guarded=False), emulator.replace_host(request.param):
        yield request.param
