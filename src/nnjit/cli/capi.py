"""nnjit capi"""

from pathlib import Path
from typing import Annotated

import typer

from nnjit.cli.terminal import print_line


def capi(directory: Annotated[Path, typer.Argument(help="The directory for lib/ and include/.")]) -> None:
    """Build the C libraries.

    They are libneuralnetworks.so, with its header and pkg-config file, and an external delegate for LiteRT.
    """
    from nnjit.capi.build import build  # imported here, so that other commands do not load the NNAPI tables.

    for path in build(directory):
        print_line(str(path))
