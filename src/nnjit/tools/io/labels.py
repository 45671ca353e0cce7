"""Class labels: the plain-text formats, and matching labels to a model's class count."""

import re
from collections import Counter
from collections.abc import Mapping
from itertools import pairwise

from nnjit import InputError
from nnjit.tools.io.files import decode_text, split_lines

type Labels = Mapping[int, str]

_INDEXED_LINE = re.compile(r"(?P<index>\d{1,9})(?P<separator>\s*[:,;=]\s*|[.)]?\s+)(?P<name>.+)")
_IMAGENET_CLASS_COUNT = 1000
_BACKGROUND_NAMES = {"background", "bg", "dummy", "???", "", "unlabeled", "unlabelled", "n/a", "none", "null", "void"}
_IGNORED_CLASS_NAMES = {"void", "unlabeled", "unlabelled", "ambiguous", "border", "boundary", "ignore"}
_HEADER_WORDS = {
    *("name", "names", "label", "labels", "class", "classes", "category", "categories"),
    *("id", "idx", "index", "display", "description"),
}


class IndexedLabels(dict[int, str]):
    """Labels whose file states the class indices, so that entry 0 cannot be a header."""


def parse_plain_labels(content: bytes) -> Labels:
    """Parse one label per line, verbatim. This is the format of the label files in a model's metadata."""
    return dict(enumerate(split_label_lines(decode_text(content))))


def split_label_lines(text: str) -> list[str]:
    """Return the stripped lines. A blank line is an unnamed class, except at the end."""
    lines = [line.strip() for line in split_lines(text.rstrip())]
    if not lines:
        raise InputError("the file has no labels")
    return lines


def parse_label_lines(lines: list[str]) -> Labels:
    """Parse one label per line, removing leading indices if all lines have them, or all but the first."""
    first_line, *other_lines = lines
    if labels := _parse_indexed_lines(lines):
        return labels
    if len(other_lines) > 1 and (labels := _parse_indexed_lines(other_lines)):
        return IndexedLabels({0: first_line, **labels}) if is_background(first_line) and first_line else labels
    return dict(enumerate(lines))


def match_indexed_lines(lines: list[str]) -> list[re.Match[str]]:
    """Return a match for each non-blank line if they all start with numbers that increase from 0 or 1."""
    matches = [match for line in lines if (match := _INDEXED_LINE.fullmatch(line))]
    indices = [int(match["index"]) for match in matches]
    is_indexed = len(matches) == sum(map(bool, lines)) and all(a < b for a, b in pairwise(indices))
    return matches if is_indexed and matches and indices[0] <= 1 else []


def _parse_indexed_lines(lines: list[str]) -> Labels | None:
    matches = match_indexed_lines(lines)
    # In "1 star", "2 stars", ... the numbers are part of the labels: without them, most would be the same.
    units = Counter(
        match["name"].removesuffix("s")
        for match in matches
        if match["separator"] == " " and not is_background(match["name"])
    )
    if max(units.values(), default=0) > max(len(matches) / 2, 1):
        return None
    return IndexedLabels({int(match["index"]): match["name"] for match in matches}) or None


def is_background(label: str) -> bool:
    return label.strip("_<>[]() ").lower() in _BACKGROUND_NAMES


def is_header(label: str) -> bool:
    """Return whether `label` is a comment or consists of column names, such as "name" or "Class ID"."""
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", label).lower())
    return label.startswith("# ") or (bool(words) and _HEADER_WORDS.issuperset(words))


def may_have_header(labels: Labels) -> bool:
    return not isinstance(labels, IndexedLabels) and len(labels) > 1 and is_header(labels[0])


def get_label(labels: Labels | None, index: int) -> str:
    return (labels or {}).get(index) or f"#{index}"


def count_labels(labels: Labels) -> int:
    return max(labels) + 1


def _remove_first_label(labels: Labels) -> Labels:
    return {index - 1: label for index, label in labels.items() if index}


def align_labels(labels: Labels, class_count: int) -> Labels | None:
    """Return `labels` renumbered for a model with `class_count` classes, or None if the counts cannot be reconciled.

    A surplus first entry is removed only if it is recognisably a header, the background class or an unused index 0.
    Otherwise the surplus entry could be anywhere.
    """
    if count_labels(labels) > class_count and may_have_header(labels):
        labels = _remove_first_label(labels)
    label_count = count_labels(labels)
    if label_count == class_count:
        return labels
    if label_count == class_count + 1 and class_count and is_background(labels.get(0, "")):
        # Segmentation datasets list a last class that models omit, and then the background is a real class.
        return None if labels[class_count].lower() in _IGNORED_CLASS_NAMES else _remove_first_label(labels)
    if label_count == _IMAGENET_CLASS_COUNT == class_count - 1:  # TensorFlow's ImageNet models add a background class
        return {0: "background"} | {index + 1: label for index, label in labels.items()}
    return None
