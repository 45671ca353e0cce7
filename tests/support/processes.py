"""Runs scripts in new Python processes."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import nnjit

IMPORT_PATH = os.pathsep.join([str(Path(nnjit.__file__).parents[1]), str(Path(__file__).parents[1])])


def run_python(script, *arguments, python=sys.executable, **environment):
    """Return the script's output. It must exit with 0 and write nothing to stderr. None unsets a variable."""
    variables = {**os.environ, "PYTHONPATH": IMPORT_PATH, **environment}
    process = subprocess.run(
        [python, "-W", "ignore::DeprecationWarning", "-c", textwrap.dedent(script), *map(str, arguments)],
        env={name: str(value) for name, value in variables.items() if value is not None},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert (process.returncode, process.stderr) == (0, ""), f"exit status {process.returncode}: {process.stderr}"
    return process.stdout


def read_memory_status(field):
    """Return a field of this process's /proc status in bytes. Unlike `ru_maxrss`, VmHWM is not inherited."""
    return 1024 * int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1])


def count_mappings():
    return len(Path("/proc/self/maps").read_text().splitlines())
