import os
import subprocess

import pytest
from c_client import Client

from nnjit.capi.build import build


@pytest.fixture(scope="session")
def prefix(tmp_path_factory):
    """The directory that holds the libraries and the header."""
    directory = tmp_path_factory.mktemp("capi")
    build(directory)
    return directory


@pytest.fixture(scope="session")
def nn(prefix):
    """The library, loaded into this process."""
    return Client(prefix / "lib/libneuralnetworks.so")


@pytest.fixture
def compile_c(prefix, tmp_path):
    """Compile a C file with pkg-config's flags, and return the executable's path."""

    def compile(source):
        environment = {**os.environ, "PKG_CONFIG_PATH": str(prefix / "lib/pkgconfig")}
        flags = subprocess.check_output(["pkg-config", "--cflags", "--libs", "neuralnetworks"], env=environment)
        program = tmp_path / source.stem
        subprocess.run(["cc", "-Wall", "-Wextra", "-Werror", source, "-o", program, *flags.split()], check=True)
        return program

    return compile
