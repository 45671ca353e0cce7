"""Registers the commands, and reports errors as one line."""

from collections.abc import Sequence
from importlib import metadata
from typing import Annotated

import typer

from nnjit import Error
from nnjit.cli import cache
from nnjit.cli.bench import bench
from nnjit.cli.capi import capi
from nnjit.cli.compare import compare
from nnjit.cli.demo import demo
from nnjit.cli.export import export
from nnjit.cli.generate import generate
from nnjit.cli.inspect import inspect
from nnjit.cli.profile import profile
from nnjit.cli.run import run
from nnjit.cli.terminal import print_error
from nnjit.tools.io.inputs import is_literal

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (demo, run, generate, inspect, profile, compare, bench, export, capi):
    app.command(no_args_is_help=command is not demo)(command)
app.add_typer(cache.app, name="cache")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"nnjit {metadata.version('nnjit')}")
        raise typer.Exit


@app.callback()
def _handle_global_flags(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Compile .tflite models to machine code, run them, and analyse them."""


def run_command(arguments: Sequence[str]) -> int:
    """Run the command line `arguments`, and return the exit status."""
    # A leading space keeps a literal such as -1,2 from being parsed as a flag.
    tokens = [f" {token}" if token.startswith("-") and is_literal(token) else token for token in arguments]
    try:
        app(tokens, prog_name="nnjit")
    except SystemExit as exit:
        return int(exit.code or 0)
    except Error as error:
        print_error(str(error))
    except OSError as error:
        print_error(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    return 1
