"""nnjit cache"""

import typer

from nnjit.cli import flags
from nnjit.cli.terminal import print_json, print_line
from nnjit.jit import cache
from nnjit.tools.io.formatting import format_quantity

app = typer.Typer(no_args_is_help=True, help="Show or clear the cache of compiled code.")


@app.command()
def info(json: flags.Json = False) -> None:
    """Show the cache's directory and size. NNJIT_CACHE_DIR sets the directory."""
    usage = cache.info()
    if json:
        print_json(usage._asdict() | {"directory": str(usage.directory)})
    else:
        size = f"{format_quantity(usage.bytes, 'B')} of at most {format_quantity(usage.limit, 'B')}"
        print_line(f"{usage.directory}: {usage.entries} entries, {size}")


@app.command()
def clear(json: flags.Json = False) -> None:
    """Delete all cache entries. Other files in the directory are kept."""
    cache.clear()
    info(json)
