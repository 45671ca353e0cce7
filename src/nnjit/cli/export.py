"""nnjit export"""

from pathlib import Path
from typing import Annotated, Any

import typer

import nnjit
from nnjit.cli import flags
from nnjit.cli.terminal import print_line, print_notes


def export(
    model: flags.Model,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The directory for the files.")],
    name: Annotated[str, typer.Option("--name", metavar="NAME", help="The prefix of files and functions.")] = "model",
    target: Annotated[
        str | None,
        typer.Option(
            metavar="TRIPLE",
            help="x86_64-linux-gnu, aarch64-linux-gnu or aarch64-linux-android. The default is this machine.",
        ),
    ] = None,
    cpus: Annotated[
        list[str] | None,
        typer.Option(
            "--cpu",
            metavar="CPU",
            help="LLVM's name of a processor, such as cortex-a76. With several, the library chooses at run time.",
        ),
    ] = None,
    shapes: Annotated[
        list[str] | None,
        typer.Option(
            "--shape",
            metavar="[NAME=]1,-1,-1,3",
            help="An input's shape, with -1 for a size that varies. Without names, the nth flag is for the nth input.",
        ),
    ] = None,
    example_shapes: Annotated[
        list[str] | None,
        typer.Option(
            "--example-shape",
            metavar="[NAME=]1,224,224,3",
            help="A shape that the library must accept, for an input with sizes that vary. It becomes the default.",
        ),
    ] = None,
    signatures: Annotated[
        list[str] | None,
        typer.Option("--signature", metavar="KEY", help="A signature to export. The default is all of them."),
    ] = None,
    threads: Annotated[int, typer.Option(min=1, metavar="N", help="Threads for one run.")] = 1,
    precision: flags.PrecisionName = None,
    member: flags.Member = None,
    shared: Annotated[bool, typer.Option("--shared/--no-shared", help="Link libNAME.so, if there is a linker.")] = True,
) -> None:
    """Compile a model to a C library that needs neither Python nor LLVM.

    It writes NAME.h, libNAME.a, libNAME.so and NAME.py.
    """
    result = nnjit.load(model, member).export(
        output,
        name,
        target=target,
        cpu=cpus,
        shapes=_parse_shapes(shapes),
        example_shapes=_parse_shapes(example_shapes),
        signature=signatures or None,
        threads=threads,
        precision=precision,
        shared=shared,
    )
    print_notes(result.notes)
    for path in result.paths:
        print_line(str(path))


def _parse_shapes(texts: list[str] | None) -> dict[str | int, Any]:
    shapes = (flags.parse_shape(index, text, allows_dynamic_sizes=True) for index, text in enumerate(texts or ()))
    return {
        int(key) if str(key).isdecimal() else key: tuple([None if size < 0 else size for size in sizes])
        for key, sizes in shapes
    }
