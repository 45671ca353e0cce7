"""The `nnjit` command. It parses flags and prints reports; `nnjit.tools` does the work."""

import sys


def main() -> None:
    # Imported here, because each worker process of a batch imports this module again.
    from nnjit.cli.app import run_command

    sys.exit(run_command(sys.argv[1:]))
