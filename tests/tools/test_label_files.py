"""The formats of label files, and their alignment with a model's class count."""

import json

import pytest

import nnjit
from nnjit.tools.io.files import InMemoryFile
from nnjit.tools.io.label_files import parse_label_file
from nnjit.tools.io.labels import align_labels

NAMES = ["cat", "sea lion, eared", "7up"]
LABEL_MAP = """# item { id: 9 }
item { id: 2 name: '/m/02' display_name: "sea lion, eared" keypoints { id: 0 label: "nose" } }
item {
  name: "cat"  # a comment
  id: 1
}
item: { id: 3, name: "7\\165p" }
"""


def parse(text, name="labels.txt"):
    return parse_label_file(InMemoryFile(name, text.encode()))


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        (".txt", "cat\nsea lion, eared\n7up"),
        (".txt", "\ufeffcat\r\nsea lion, eared\r\n7up\r\n\r\n"),
        (".txt", "cat \rsea lion, eared\t\r 7up\r"),
        (".txt", "0 cat\n1  sea lion, eared\n2 7up\n"),
        (".txt", "  0: cat\n\n  1: sea lion, eared\n  2: 7up\n"),
        (".txt", "0,cat\n1,sea lion, eared\n2,7up\n"),
        (".txt", "1.\tcat\n2.\tsea lion, eared\n3.\t7up\n"),
        (".txt", "Class name\ncat\nsea lion, eared\n7up"),
        (".txt", "# My classes\nbackground\ncat\nsea lion, eared\n7up"),
        (".txt", "Things\n1 cat\n2 sea lion, eared\n3 7up"),
        (".txt", "id\tname\n2\t7up\n0\tcat\n1\tsea lion, eared"),
        (".txt", "{0: 'cat',\n 1: 'sea lion, eared',\n 2: '7up'}"),
        (".yaml", "names:\n  0: cat\n  1: sea lion, eared\n  2: 7up"),
        (".csv", 'index,mid,display_name\n0,/m/0,cat\n1,/m/1,"sea lion, eared"\n2,/m/2,7up\n'),
        (".csv", 'Export\r\n\r\nName;Class ID;;\r\n7up;3;;\r\ncat;1;;\r\n"sea lion, eared";2;;\r\n;;;\r\n'),
        (".csv", ',label\n0,cat\n1,"sea lion, eared"\n2,7up'),
        (".csv", 'id,name\nn01,cat\nn02,"sea lion, eared"\nn03,7up'),
        (".csv", 'Nummer,Art\n0,cat\n1,"sea lion, eared"\n2,7up'),
        (".csv", 'cat,0\n"sea lion, eared",1\n7up,2'),
        (".csv", "0,cat\n1,sea lion, eared\n2,7up\n"),
        (".csv", 'name\ncat\n"sea lion, eared"\n7up'),
        (".tsv", "label\tname\n0\tcat\n1\tsea lion, eared\n2\t7up"),
        (".json", json.dumps(NAMES, indent=1)),
        (".json", json.dumps({"2": NAMES[2], "0": NAMES[0], "1": NAMES[1]})),
        (".json", json.dumps({name: index for index, name in enumerate(NAMES)})),
        (".json", json.dumps({index: [f"n0{index}", name] for index, name in enumerate(NAMES)})),
        (".json", json.dumps({"hidden_size": 8, "id2label": dict(enumerate(NAMES))})),
        (".json", json.dumps({"categories": [{"id": n, "name": name} for n, name in enumerate(NAMES, start=1)]})),
        (".pbtxt", LABEL_MAP),
        (".txt", LABEL_MAP),
    ],
)
def test_formats(suffix, text):
    assert align_labels(parse(text, f"labels{suffix}"), 3) == dict(enumerate(NAMES))


@pytest.mark.parametrize(
    "lines",
    [
        ["0", "1", "2"],
        ["10 pence", "20 pence"],
        ["1 star", "2 stars", "3 stars"],
        ["0 cat", "dog"],
        ["cat", "", "dog"],
        ["[PAD]", "[UNK]"],
        ["label, tag", "name"],
    ],
)
def test_lines_that_resemble_another_format_are_verbatim(lines):
    assert parse("\n".join(lines)) == dict(enumerate(lines))


def test_indices_may_have_gaps():
    assert parse("0 person\n12 stop sign") == {0: "person", 12: "stop sign"}


def test_label_map_with_escaped_utf8():
    assert parse(r'item { id: 1 name: "caf\303\251 \"é\"" }') == {1: 'café "é"'}


def test_imagenet_background_is_added_or_removed():
    imagenet = dict.fromkeys(range(1000), "thing") | {0: "tench"}
    with_background = align_labels(imagenet, 1001)
    assert (with_background[0], with_background[1]) == ("background", "tench")
    assert align_labels(with_background, 1000) == imagenet


@pytest.mark.parametrize("text", ["Animals\ncat\ndog", "cat", "background\ncat\nvoid", "0 name\n1 cat\n2 dog"])
def test_other_count_mismatches_are_not_reconciled(text):
    assert align_labels(parse(text), 2) is None


def test_class_named_like_a_header_is_kept_if_the_count_matches():
    assert align_labels(parse("name\naddress"), 2) == {0: "name", 1: "address"}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "no labels"),
        ("a.txt", b"\n\n", "no labels"),
        ("a.txt", "cat".encode("utf-16"), "not UTF-8"),
        ("a.json", b"[]", "no labels"),
        ("a.json", b'["cat"', "invalid JSON"),
        ("a.json", b"7", "must be a list or an object"),
        ("a.json", b'["cat", null]', "class 1 must be a string"),
        ("a.json", b'{"cat": "dog"}', "index 'cat' is not a non-negative integer"),
        ("a.json", b'[{"id": 0, "title": "cat"}]', "holds class names"),
        ("a.csv", b"id,name\n", "no labels"),
        ("a.csv", b"id,name\n0,cat\n0,dog", "class 0 has two labels"),
        ("a.csv", b"id,name\n0,cat\n,dog", "index '' is not a non-negative integer"),
        ("a.pbtxt", b'item { id: 1 name: "cat"', "unbalanced braces"),
    ],
)
def test_invalid_files(name, content, message):
    with pytest.raises(nnjit.InputError, match=f"^{name}: .*{message}"):
        parse_label_file(InMemoryFile(name, content))
