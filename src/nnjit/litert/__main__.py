"""Run a Python script or module with its TFLite interpreter replaced by nnjit's."""

import argparse
import runpy
import sys
from pathlib import Path

from nnjit.litert import install


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m nnjit.litert", description=__doc__)
    parser.add_argument("-m", dest="is_module", action="store_true", help="TARGET is a module name, as with python -m")
    parser.add_argument("command", metavar="TARGET [ARGUMENT ...]", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    if not arguments.command:
        parser.error("a script or a module is required")
    sys.argv[:] = arguments.command
    target = sys.argv[0]
    if arguments.is_module:
        install()
        runpy.run_module(target, run_name="__main__", alter_sys=True)
        return
    if not Path(target).exists():
        parser.error(f"script {target!r} does not exist")
    if not sys.flags.safe_path:
        sys.path[0] = str(Path(target).resolve().parent)  # as `python SCRIPT` sets it
    install()
    runpy.run_path(str(Path(target).absolute()), run_name="__main__")


if __name__ == "__main__":
    main()
