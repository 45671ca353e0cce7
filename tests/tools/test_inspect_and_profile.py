import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
from tool_models import make_residual_model, run_cli, run_cli_expecting_error, run_cli_json, write_file

from nnjit import tools
from nnjit.tflite import custom_operator
from nnjit.tools.analysis.macs import count_macs
from support import Input, Output, Variable, operator, random, write_model

DEMO_MACS = 6 * 6 * 16 * 9 + 4 * 4 * 32 * 9 * 16 + 10 * 4 * 4 * 32
MARKUP_NAMES = ["<script>document.title=1</script>", "[bold]\x1b[31m", '"><img src=x>', '\\N"];&amp;\\']


def require_program(name):
    if not shutil.which(name):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {name}")
    return name


@pytest.fixture
def markup_model(tmp_path):
    """A chain of layers that are not fused, with names that look like markup."""
    x = value = Input(np.zeros((2, 3), np.float32), name=MARKUP_NAMES[0])
    layers = []
    for number, name in enumerate(MARKUP_NAMES):
        weights = np.full((3, 3), number + 1, np.float32)
        value = operator("FULLY_CONNECTED", [value, weights, None], Output("float32", (2, 3), name=name))
        layers.append(value)
    return write_file(tmp_path / "<b>.tflite", write_model([x], layers))


def make_custom_operator_model():
    x = Input(np.zeros(2, np.float32), name="x")
    value = operator("Mystery", [operator("ABS", [x], Output("float32", (2,)))], Output("float32", (2,), name="y"))
    return write_model([x], [value], signatures={"main": None})


def test_inspect_describes_the_model():
    result = run_cli_json("inspect", tools.DEMO_MODEL)
    (image,) = result["inputs"]
    assert (image["name"], image["type"], image["shape"], image["zero_point"]) == (
        "image",
        "int8",
        [None, 8, 8, 1],
        -128,
    )
    assert result["operator_counts"] == {"CONV_2D": 3, "RESHAPE": 1, "SOFTMAX": 1}
    assert result["operators"][0]["weights"][0]["quantization"] == "per channel, along axis 0"
    assert result["macs"] == sum(step["macs"] for step in result["plan"]["steps"]) == DEMO_MACS
    assert run_cli_json("inspect", tools.DEMO_MODEL, "--shape", "7,8,8,1")["macs"] == 7 * DEMO_MACS


def test_inspect_shows_fused_operators():
    result = tools.inspect(make_residual_model())
    assert any({"CONV_2D", "ADD"} <= {x.name for x in step.operators} for step in result.plan.steps)
    assert "subgraph cluster" in tools.to_dot(result)


def test_inspect_works_on_a_model_that_cannot_be_compiled(tmp_path):
    path = write_file(tmp_path / "model.tflite", make_custom_operator_model())
    result = run_cli_json("inspect", path, "--dot", tmp_path / "graph.dot")
    assert result["plan"] is None and result["signatures"] == {"main": {"inputs": {"x": "x"}, "outputs": {"y": "y"}}}
    assert [bool(operator["unsupported"]) for operator in result["operators"]] == [False, True]
    assert "unsupported" in (tmp_path / "graph.dot").read_text()
    assert "operator 1: the custom operator 'Mystery', which is not registered" in run_cli("inspect", path).out
    assert "Mystery" in run_cli_expecting_error("inspect", path, "--asm")


def test_inspect_reports_the_compilation_error():
    a, b = Input(np.zeros(2, np.float32)), Input(np.zeros(3, np.float32))
    assert "do not broadcast" in tools.inspect(write_model([a, b], [operator("ADD", [a, b], Output("float32"))])).error


def test_steps_in_python_are_shown(monkeypatch):
    monkeypatch.setattr("nnjit.frontend.overrides.CUSTOM_OPERATORS", {})
    custom_operator("Mystery")(lambda operator, x: x)
    steps = [timed.step for timed in tools.profile(make_custom_operator_model(), seconds=0).steps]
    assert [(step.kind, step.in_python) for step in steps] == [("ABS", False), ("Mystery", True)]


def test_listings():
    assert "define " in run_cli("inspect", tools.DEMO_MODEL, "--ir").out
    assembly = run_cli_json("inspect", tools.DEMO_MODEL, "--asm")["asm"]
    assert ".globl" in assembly and "define " not in assembly


def test_profile_attributes_time_to_operators(tmp_path):
    arguments = ("profile", tools.DEMO_MODEL, "--shape", "64,8,8,1", "--seconds", 0.1)
    result = run_cli_json(*arguments, "--trace", tmp_path / "trace.json")
    assert sum(timed["share"] for timed in result["steps"]) == pytest.approx(1)
    covered = {operator["index"] for timed in result["steps"] for operator in timed["step"]["operators"]}
    assert {0, 1, 2, 4} <= covered and len(result["steps"]) <= 5
    largest = max(result["steps"], key=lambda timed: timed["step"]["macs"])
    assert largest["gmacs_per_second"] == pytest.approx(largest["step"]["macs"] / largest["seconds"] / 1e9)
    assert largest["share_of_peak"] == pytest.approx(
        largest["gmacs_per_second"] / result["peak_gmacs_per_second"][largest["step"]["product"]]
    )
    spans = [event for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if event["ph"] == "X"]
    assert [span["dur"] for span in spans] == pytest.approx([x["seconds"] * 1e6 for x in result["steps"]], abs=1e-3)
    assert [span["ts"] for span in spans[1:]] == pytest.approx([span["ts"] + span["dur"] for span in spans[:-1]])
    header, row, blank, *_, last_line = run_cli(*arguments, "--top", 1).out.splitlines()
    assert header.startswith("step") and "#" * 10 in row and not blank and last_line.startswith("The slowest layer is")


def test_winograd_layer_is_one_step_with_both_mac_counts(tmp_path):
    shape = 1, 24, 24, 64  # large enough that every instruction set selects Winograd's method
    image, result = Input(random(shape)), Output("float32", shape)
    convolved = operator("CONV_2D", [image, random((64, 3, 3, 64)), random((64,))], result, stride_w=1, stride_h=1)
    total = operator("ADD", [convolved, image], Output("float32", shape))
    path = write_file(tmp_path / "model.tflite", write_model([image], [total]))
    assert "21.2 MMAC in the model, 9.44 MMAC as compiled" in run_cli("inspect", path).out
    assert [timed.step.title for timed in tools.profile(path, seconds=0).steps] == ["CONV_2D 0 + ADD 1"]


def test_recurrent_steps_are_attributed_to_their_operator():
    x, result = Input(random((1, 5, 3))), Output("float32", (1, 5, 3))
    inputs = [x, random((3, 3)), random((3, 3), seed=1), random((3,)), Variable("float32", (1, 3))]
    plan = tools.inspect(write_model([x], [operator("UNIDIRECTIONAL_SEQUENCE_RNN", inputs, result)])).plan
    assert [(step.kind, step.macs) for step in plan.steps if step.macs] == [("UNIDIRECTIONAL_SEQUENCE_RNN", 2 * 5 * 9)]


def test_names_are_escaped_in_the_terminal(markup_model):
    out = run_cli("inspect", markup_model).out
    assert MARKUP_NAMES[0] in out and r"[bold]\x1b[31m" in out and "\x1b" not in out


def test_names_are_escaped_in_dot(markup_model, tmp_path):
    run_cli("inspect", markup_model, "--dot", tmp_path / "graph.dot")
    svg = subprocess.run(
        [require_program("dot"), "-Tsvg", tmp_path / "graph.dot"], capture_output=True, check=True
    ).stdout
    texts = {element.text for element in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")}
    assert {name.replace("\x1b", r"\x1b") for name in MARKUP_NAMES} <= texts


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes


def test_names_are_escaped_in_html(markup_model, tmp_path):
    steps = run_cli_json("profile", markup_model, "--seconds", 0, "--html", tmp_path / "page.html")["steps"]
    flags = "--headless --disable-gpu --no-first-run --disable-background-networking --disable-component-update"
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
    profile, url = f"--user-data-dir={tmp_path / 'browser'}", (tmp_path / "page.html").as_uri()
    arguments = [require_program("chromium"), *flags.split(), *as_root, profile, "--dump-dom", url]
    page = ParsedPage(subprocess.run(arguments, capture_output=True, text=True, check=True, timeout=120).stdout)
    assert not {"script", "img", "b", "link"} & set(page.tags)
    assert page.tags.count("circle") == len(steps) and page.tags.count("path") >= len(MARKUP_NAMES) - 1
    assert {("title", name.replace("\x1b", r"\x1b")) for name in MARKUP_NAMES} <= set(page.attributes)


def test_dot_has_an_edge_for_each_use_of_a_tensor():
    edges = re.findall(r"(input|op\d)\d* -> (output|op\d)", tools.to_dot(tools.inspect(make_residual_model())))
    assert edges == [("input", "op0"), ("op0", "op1"), ("op0", "op2"), ("op1", "op2"), ("op2", "output")]


def test_weight_bytes():
    assert tools.inspect(make_residual_model(bias_error=1)).weight_bytes == 2 * (4 * 3 * 3 * 4 + 4) * 4


def test_step_predecessors_in_two_branches():
    x = Input(random((2, 3)))

    def add_layer(source, seed):
        return operator("FULLY_CONNECTED", [source, random((3, 3), seed=seed), None], Output("float32", (2, 3)))

    first = add_layer(x, 0)
    steps = tools.inspect(write_model([x], [first, add_layer(first, 1), add_layer(first, 2)])).plan.steps
    assert [step.after for step in steps] == [[], [0], [0]]


def test_slowest_first():
    report = tools.profile(tools.DEMO_MODEL, seconds=0)
    times = [timed.seconds for timed in report.slowest_first()]
    assert times == sorted((timed.seconds for timed in report.steps), reverse=True) and times[0] > times[-1]


@pytest.mark.parametrize(
    ("name", "input_shapes", "output_shape", "expected"),
    [
        ("FULLY_CONNECTED", [(2, 3), (5, 3)], (2, 5), 2 * 5 * 3),
        ("DEPTHWISE_CONV_2D", [(1, 9, 9, 2), (1, 3, 5, 4)], (1, 7, 5, 4), 7 * 5 * 4 * 3 * 5),
        ("CONV_3D", [(1, 4, 4, 4, 2), (3, 3, 3, 2, 5)], (1, 2, 2, 2, 5), 8 * 5 * 27 * 2),
        ("TRANSPOSE_CONV", [(4,), (5, 3, 3, 2), (1, 4, 4, 2)], (1, 8, 8, 5), 4 * 4 * 2 * 9 * 5),
        ("BATCH_MATMUL", [(7, 2, 3), (7, 3, 5)], (7, 2, 5), 7 * 2 * 5 * 3),
        ("UNIDIRECTIONAL_SEQUENCE_RNN", [(1, 5, 3), (4, 3), (4, 4), (4,), ()], (1, 5, 4), 5 * (4 * 3 + 4 * 4)),
        ("ADD", [(2,), (2,)], (2,), 0),
    ],
)
def test_mac_counts(name, input_shapes, output_shape, expected):
    record = SimpleNamespace(name=name, is_custom=False, options=SimpleNamespace(adj_x=False))
    assert count_macs(record, input_shapes, [output_shape]) == expected
