"""Terminal output. Text from a model or a file is never interpreted as markup or as a control sequence."""

import re
import sys
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from nnjit.tools import to_json
from nnjit.tools.io.formatting import escape_unprintable

NAME_WIDTH = 40
_UNBOUNDED_WIDTH = 10_000
# All but tab and line feed, and the characters that override the direction of text.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def print_line(text: str = "", style: str = "") -> None:
    Console(soft_wrap=True).print(Text(_encode_for_stdout(text), style))


def write_text(text: str) -> None:
    """Write a piece of running text at once. Unlike in a name, joiners and special spaces are kept."""
    sys.stdout.write(_replace_unencodable(_CONTROL_CHARACTERS.sub(lambda match: escape_unprintable(match[0]), text)))
    sys.stdout.flush()


def print_notes(assumptions: Iterable[str]) -> None:
    """Print to standard error, so that notes stay out of piped output."""
    for text in assumptions:
        Console(stderr=True, soft_wrap=True).print(Text(f"note: {escape_unprintable(text)}", "dim"))


def print_error(message: str) -> None:
    first, *others = (line.strip() for line in message.strip().split("\n"))
    print(escape_unprintable(f"nnjit: {first} {'; '.join(others)}".rstrip()), file=sys.stderr)


def print_json(report: object) -> None:
    print(to_json(report, indent=2))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print `rows` without wrapping or truncation. A heading that starts with > aligns right, and None is blank."""
    table = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        table.add_column(heading.removeprefix(">"), justify="right" if heading.startswith(">") else "left")
    for row in rows:
        table.add_row(*(Text("" if cell is None else _encode_for_stdout(str(cell))) for cell in row))
    console = Console(width=_UNBOUNDED_WIDTH, soft_wrap=True)
    for line in console.render_lines(table, pad=False):
        text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
        text.rstrip()
        console.print(text)


def _encode_for_stdout(text: str) -> str:
    return _replace_unencodable(escape_unprintable(text))


def _replace_unencodable(text: str) -> str:
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "replace").decode(encoding)
