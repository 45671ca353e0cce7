"""Parses tensors from text, CSV and JSON. A missing or ambiguous value is an error: it would shift all later ones."""

import csv
import json
import re
from contextlib import suppress
from typing import Any

import numpy as np

from nnjit import InputError
from nnjit.ir import Array

_TOKEN = re.compile(r"""[^\s,;"\[\]]+""")
_COMMENT = re.compile(r"#\s")


def parse_numbers(text: str) -> Array:
    """Parse numbers separated by spaces, commas, semicolons or brackets.

    Each line is a row, unless the lines differ in length or end in commas, as in a C initialiser.
    """
    if text.lstrip().startswith("["):
        with suppress(InputError):
            return convert_json_to_array(parse_json(text))
    lines, rows = _get_data_lines(text), []
    for line_number, line in lines:
        if re.search(r"(^|[,;])\s*[,;]", line):
            raise InputError(f"line {line_number} has an empty cell")
        if re.search(r"\d,\d", line) and re.search(r'[;"]|\d\s+[-+]?\d', line):
            raise InputError(f"line {line_number} may have commas inside numbers; write 1234.5, not 1,234.5 or 1234,5")
        rows.append([_parse_number(token, line_number) for token in _TOKEN.findall(line)])
    if len(set(map(len, rows))) > 1 or any(line.rstrip().endswith(",") for _, line in lines):
        rows = [[number for row in rows for number in row]]
    return _convert_rows_to_array(rows)


def parse_table(text: str, delimiter: str) -> Array:
    """Parse a CSV or TSV file with no header. Trailing columns that are empty in every row are ignored."""
    lines, rows = _get_data_lines(text), {}
    separators = {separator for _, line in lines for separator in ",;\t" if separator in line}
    if ";" in separators:  # spreadsheets write semicolons in locales with a decimal comma
        delimiter = ";"
    elif separators == {"\t"}:
        delimiter = "\t"
    for line_number, line in lines:
        try:
            cells = next(csv.reader([line.rstrip(f"{delimiter} ")], delimiter=delimiter, skipinitialspace=True))
        except csv.Error as error:
            raise InputError(f"line {line_number}: {error}") from None
        rows[line_number] = [cell.strip() for cell in cells]
    column_count = max(map(len, rows.values()), default=0)
    # Parse before checking row lengths, so that a title is reported as text and not as a short row.
    numbers = [[_parse_number(cell, line_number) for cell in cells if cell] for line_number, cells in rows.items()]
    for line_number, cells in rows.items():
        if len(cells) < column_count or not all(cells):
            raise InputError(f"line {line_number} has an empty cell, in column {[*cells, ''].index('') + 1}")
    return _convert_rows_to_array(numbers)


def parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"invalid JSON: {error}") from None


def convert_json_to_array(nested_lists: Any) -> Array:
    """Convert nested lists of numbers. A number may be a string, as NaN and the infinities must be."""
    with suppress(ValueError):
        numbers = np.array(nested_lists)
        if numbers.dtype.kind != "O":
            return numbers.astype(np.float64) if numbers.dtype.kind == "U" else numbers
    raise InputError("the JSON value must contain only numbers, in lists of equal lengths")


def _convert_rows_to_array(rows: list[list[int | float]]) -> Array:
    """A single row or column becomes a vector."""
    table = np.array(rows)
    return table.ravel() if 1 in table.shape else table


def _get_data_lines(text: str) -> list[tuple[int, str]]:
    """Return the lines that are neither blank nor comments, with their line numbers."""
    numbered_lines = enumerate(text.splitlines(), start=1)
    return [(number, line) for number, line in numbered_lines if _TOKEN.search(line) and not _COMMENT.match(line)]


def _parse_number(token: str, line_number: int) -> int | float:
    try:
        return int(token) if re.fullmatch(r"-?\d{1,18}", token) else float(token)
    except ValueError:
        raise InputError(f"line {line_number}: {token[:40]!r} is not a number") from None
