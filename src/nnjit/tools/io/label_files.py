"""Parses a user's label file: text, CSV, JSON, or a TensorFlow Object Detection label map (.pbtxt)."""

import ast
import csv
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from nnjit import InputError
from nnjit.tools.io.files import InMemoryFile, add_error_context, decode_text, get_suffix
from nnjit.tools.io.labels import IndexedLabels, Labels, is_header, parse_label_lines, split_label_lines
from nnjit.tools.io.text_tensors import parse_json

# Field names in lower case without separators, in order of preference.
_NAME_FIELDS = (
    *("displayname", "name", "classname", "labelname", "categoryname"),
    *("label", "class", "category", "description"),
)
_INDEX_FIELDS = ("index", "idx", "id", "classid", "classindex", "labelid", "categoryid", "label", "class", "")
_JSON_CONTAINER_KEYS = ("id2label", "categories", "names", "labels", "classes", "class_names", "label2id")
_INDEX = re.compile(r"\d{1,9}")
_MAX_TITLE_LINES = 5  # above a table's header
_LABEL_MAP_START = re.compile(r"^\s*item\s*:?\s*\{", re.MULTILINE)
_LABEL_MAP_TOKEN = re.compile(r"""#.*|"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|[{}]|[-\w.]+""")


def parse_label_file(file: InMemoryFile) -> Labels:
    with add_error_context(file.path):
        text, suffix = decode_text(file.content), get_suffix(file)
        lines = split_label_lines(text)
        if suffix == ".json":
            return _convert_json(parse_json(text))
        if suffix == ".pbtxt" or _LABEL_MAP_START.search(text):
            return _convert_records(_parse_label_map(text))
        if lines[0].startswith(("{", "[")):
            # JSON or a Python literal under another suffix. A plain list may also start so, as with "[PAD]".
            with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
                if isinstance(document := ast.literal_eval(text.strip()), dict | list):
                    return _convert_json(document)
        return _parse_table(lines, is_csv=suffix in (".csv", ".tsv")) or parse_label_lines(lines)


def _build_labels(entries: Iterable[tuple[Any, Any]]) -> Labels:
    """Validate (index, name) pairs, which may be in any order."""
    labels: dict[int, str] = {}
    for index, name in entries:
        if not _is_index(index):
            raise InputError(f"class index {index!r:.40} is not a non-negative integer")
        if not isinstance(name, str | int):
            raise InputError(f"the label of class {index} must be a string, not {name!r:.40}")
        if int(index) in labels:
            raise InputError(f"class {index} has two labels: {labels[int(index)]!r} and {name!r}")
        labels[int(index)] = str(name)
    if not labels:
        raise InputError("the file has no labels")
    return IndexedLabels(sorted(labels.items()))


def _is_index(value: object) -> bool:
    return isinstance(value, str | int) and bool(_INDEX.fullmatch(str(value)))


def _normalize_field_name(name: object) -> str:
    return re.sub(r"[\s_#-]", "", str(name).lower())


def _convert_records(records: list[dict[str, Any]]) -> Labels:
    """Convert records with a name field and, optionally, an index field."""
    records = [{_normalize_field_name(key): value for key, value in record.items()} for record in records]
    fields = {key: [record.get(key) for record in records] for key in {*_INDEX_FIELDS, *_NAME_FIELDS}}
    # A field such as "id" may hold something else, such as WordNet IDs. One index in it shows that it holds indices.
    index_field = next((key for key in _INDEX_FIELDS if any(map(_is_index, fields[key]))), None)
    name_fields = [key for key in _NAME_FIELDS if key != index_field]
    names = [next((record[key] for key in name_fields if record.get(key) not in (None, "")), "") for record in records]
    if records and all(name == "" for name in names):
        raise InputError(f"none of the fields {list(records[0])} holds class names; call that field 'name'")
    return _build_labels(enumerate(names) if index_field is None else zip(fields[index_field], names, strict=True))


def _convert_json(document: Any) -> Labels:
    if isinstance(document, dict):
        containers = (document.get(key) for key in _JSON_CONTAINER_KEYS)
        document = next((value for value in containers if isinstance(value, dict | list)), document)
    match document:
        case list() if all(isinstance(item, dict) for item in document):
            return _convert_records(document)
        case list():
            return _build_labels(enumerate(document))
        case dict() if all(isinstance(value, int) for value in document.values()):
            return _build_labels((index, name) for name, index in document.items())
        case dict():  # Keras's ImageNet index has [WordNet ID, name] for each class
            return _build_labels(
                (index, value[-1] if isinstance(value, list) and value else value) for index, value in document.items()
            )
    raise InputError(f"labels in JSON must be a list or an object, not {document!r:.40}")


def _parse_label_map(text: str) -> list[dict[str, Any]]:
    """Return the scalar fields of each top-level message, skipping nested ones such as `keypoints`."""
    records: list[dict[str, Any]] = []
    depth, field_name = 0, None
    for token in _LABEL_MAP_TOKEN.findall(text):
        if token in ("{", "}"):
            depth, field_name = depth + (1 if token == "{" else -1), None
            if (token, depth) == ("{", 1):
                records.append({})
        elif token.startswith("#") or depth != 1:
            continue
        elif field_name is None:
            field_name = token
        else:
            records[-1][field_name], field_name = _unescape(token), None
    if depth:
        raise InputError("the label map has unbalanced braces")
    return records


def _unescape(token: str) -> str:
    """Decode a protobuf text string, in which non-ASCII text is often written as octal escapes of UTF-8 bytes."""
    if token[0] not in "\"'":
        return token
    try:
        return token[1:-1].encode().decode("unicode_escape").encode("latin-1").decode()
    except UnicodeError:
        raise InputError(f"the string {token[:40]} has an invalid escape sequence") from None


def _parse_table(lines: list[str], is_csv: bool) -> Labels | None:
    """Parse a table with a header or, if `is_csv`, one without. Return None for a list of one label per line."""
    tables = [_split_rows(lines, delimiter) for delimiter in ",;\t"]
    for rows in tables:
        for header_index, header in enumerate(rows[: _MAX_TITLE_LINES + 1]):
            if len(header) > 1 and _is_table_header(header, is_csv):
                data_rows = [row for row in rows[header_index + 1 :] if row]
                # Unquoted delimiters in a last column are part of its text.
                last = len(header) - 1
                return _convert_records(
                    [dict(zip(header, [*row[:last], ", ".join(row[last:])], strict=False)) for row in data_rows]
                )
    if not is_csv:
        return None
    for rows in tables:
        if labels := _convert_two_columns([row for row in rows if row]):
            return labels
    if all(len(row) <= 1 for row in tables[0]):  # one column, in which the CSV writer quoted some names
        return parse_label_lines(split_label_lines("\n".join("".join(row) for row in tables[0])))
    return None


def _split_rows(lines: list[str], delimiter: str) -> list[list[str]]:
    try:
        rows = [
            next(csv.reader([line.rstrip(delimiter)], delimiter=delimiter, skipinitialspace=True)) for line in lines
        ]
    except csv.Error as error:
        raise InputError(f"invalid CSV: {error}") from None
    return [[cell.strip() for cell in row] for row in rows]


def _is_table_header(cells: list[str], is_csv: bool) -> bool:
    """In a text file "label, tag" may be one class's synonyms, so a header must have two known column names."""
    has_name_field = any(_normalize_field_name(cell) in _NAME_FIELDS for cell in cells)
    return has_name_field and not any(map(_is_index, cells)) and (is_csv or sum(map(is_header, cells)) > 1)


def _convert_two_columns(rows: list[list[str]]) -> Labels | None:
    """Convert (index, name) or (name, index) rows, which may follow a header with any column names."""
    data_rows = rows[1:] if rows and not any(map(_is_index, rows[0])) else rows
    if data_rows and all(len(row) == 2 for row in data_rows):
        for index_column in (0, 1):
            if all(_is_index(row[index_column]) for row in data_rows):
                return _build_labels((row[index_column], row[1 - index_column]) for row in data_rows)
    return None
