import json
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from tool_models import (
    COLORS,
    UNIT_RANGE,
    make_bare_color_model,
    make_color_model,
    make_constant_model,
    make_difference_model,
    make_echo_model,
    make_model_with_metadata,
    record_backends,
    run_cli,
    run_cli_expecting_error,
    run_cli_json,
    write_file,
)

import nnjit
from nnjit.tools.inference.drawing import PALETTE
from support import Input, Output, operator, write_model


@pytest.fixture
def make_arguments(tmp_path, backend):
    """Returns the arguments of `nnjit run` for a model."""
    return lambda model, *arguments: (
        "run",
        write_file(tmp_path / "model.tflite", model),
        "--backend",
        backend,
        *arguments,
    )


@pytest.fixture
def green_image(tmp_path):
    Image.new("RGB", (200, 100), (0, 255, 0)).save(tmp_path / "green.png")
    return tmp_path / "green.png"


def test_top_classes_with_labels(make_arguments, green_image, tmp_path):
    labels = write_file(tmp_path / "labels.txt", "\n".join(COLORS).encode())
    result = run_cli(*make_arguments(make_color_model(), green_image, "--labels", labels, "--top", 2))
    assert [line.split() for line in result.out.splitlines()[1:]] == [["0.987", "1", "green"], ["0.007", "0", "red"]]
    assert "(pixel - 0) / 255, from the model's metadata" in result.err


def test_labels_come_from_metadata(make_arguments, green_image):
    result = run_cli_json(
        *make_arguments(
            make_model_with_metadata(make_bare_color_model, [UNIT_RANGE], [{"labels": COLORS}]), green_image
        )
    )
    assert result["classes"][0]["label"] == "green"
    assert "labels from the model's metadata" in result["assumptions"]


def test_each_row_of_scores_gets_its_classes(make_arguments, tmp_path):
    labels = write_file(tmp_path / "labels.txt", "\n".join(COLORS).encode())
    result = run_cli(*make_arguments(make_echo_model((None, 3)), "0,0,1,2,0,0", "--labels", labels, "--top", 1))
    rows = [line.split() for line in result.out.splitlines()[1:]]
    assert rows == [["0", "1.000", "2", "blue"], ["1", "2.000", "0", "red"]]


def test_arrays_are_printed_in_rows_and_large_ones_are_summarized(make_arguments):
    assert (
        run_cli(*make_arguments(make_echo_model((1, 2, 2)), "1,2,3,4")).out
        == "y: float32[1, 2, 2]\n  [[1. 2.]\n   [3. 4.]]\n"
    )
    numbers = ",".join(map(str, range(101)))
    assert "from 0 to 100, mean 50" in run_cli(*make_arguments(make_echo_model((101,)), numbers)).out


def test_labels_that_fit_no_output(make_arguments, green_image, tmp_path):
    labels = write_file(tmp_path / "labels.txt", b"red\ngreen")
    assert "the 2 labels of" in run_cli_expecting_error(
        *make_arguments(make_color_model(), green_image, "--labels", labels)
    )


def test_labels_are_escaped(make_arguments, green_image):
    model = make_model_with_metadata(
        make_bare_color_model, [UNIT_RANGE], [{"labels": ["[bold]red", "\x1b[2Jgreen", ":cat:"]}]
    )
    out = run_cli(*make_arguments(model, green_image)).out
    assert all(text in out for text in ("[bold]red", r"\x1b[2Jgreen", ":cat:")) and "\x1b" not in out


def test_outputs_are_dequantised_unless_raw(make_arguments):
    model = make_echo_model((2,), "int8", scale=0.5, zero_point=1)
    assert run_cli_json(*make_arguments(model, "3,6"))["outputs"] == {"y": [1, 2.5]}
    assert run_cli_json(*make_arguments(model, "3,6", "--raw"))["outputs"] == {"y": [3, 6]}


def test_json_encodes_nan_as_a_string(make_arguments, tmp_path):
    numbers = write_file(tmp_path / "x.txt", b"nan -inf")
    assert run_cli_json(*make_arguments(make_echo_model((2,)), numbers))["outputs"] == {"y": ["NaN", "-Infinity"]}


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("out.npy", np.load),
        ("out.npz", lambda path: np.load(path)["difference"]),
        ("out.json", lambda path: json.loads(path.read_text())["difference"]),
        ("out.txt", np.loadtxt),
        ("out.bin", lambda path: np.fromfile(path, np.float32)),
    ],
)
def test_saved_outputs(make_arguments, tmp_path, name, read):
    assert (
        run_cli(*make_arguments(make_difference_model(), "b=1,1", "a=3,0.5", "--output", tmp_path / name)).status == 0
    )
    assert list(read(tmp_path / name)) == [2, -0.5]


def test_shape_flag_overrides_a_static_shape(make_arguments):
    assert np.shape(run_cli_json(*make_arguments(make_echo_model((1, 2)), "--shape", "x=3,4"))["outputs"]["y"]) == (
        3,
        4,
    )


def test_boxes_are_drawn_at_their_coordinates(make_arguments, green_image, tmp_path):
    edges = np.float32([[[0.2, 0.1, 0.9, 0.6], [0, 0, 1, 1], [0, 0, 1, 1]]])
    model = make_constant_model(np.float32([[0.9, 0.1, 0.8]]), edges, np.float32([2]), np.float32([[3, 1, 1]]))
    (box,) = run_cli_json(*make_arguments(model, green_image, "--task", "boxes", "--draw", tmp_path / "out.png"))[
        "boxes"
    ]
    assert [box[key] for key in ("index", "left", "top", "right", "bottom")] == pytest.approx([3, 0.1, 0.2, 0.6, 0.9])
    drawn = Image.open(tmp_path / "out.png")
    assert (drawn.getpixel((20, 70)), drawn.getpixel((60, 70))) == (tuple(PALETTE[3]), (0, 255, 0))


@pytest.mark.parametrize(
    ("task", "output"), [("keypoints", [[[0.5, 0.25, 0.9], [0, 0, 0.1]]]), ("landmarks", [[2.5, 5, 0]])]
)
def test_points_are_drawn_at_their_coordinates(make_arguments, green_image, tmp_path, task, output):
    model = make_constant_model(np.float32(output))
    (point,) = run_cli_json(*make_arguments(model, green_image, "--task", task, "--draw", tmp_path / "out.png"))[
        "points"
    ]
    assert (point["x"], point["y"]) == (0.25, 0.5)
    assert Image.open(tmp_path / "out.png").getpixel((50, 50)) == tuple(PALETTE[2])


def test_pose_has_keypoint_names_and_a_skeleton(make_arguments, green_image, tmp_path):
    pose = np.zeros((1, 1, 17, 3), np.float32)
    pose[0, 0, 5:7] = (0.5, 0.75, 0.9), (0.5, 0.25, 0.9)
    points = run_cli_json(*make_arguments(make_constant_model(pose), green_image, "--draw", tmp_path / "out.png"))[
        "points"
    ]
    assert [point["label"] for point in points] == ["left shoulder", "right shoulder"]
    assert Image.open(tmp_path / "out.png").getpixel((100, 50)) == tuple(PALETTE[3])


@pytest.mark.parametrize("form", ["scores", "probability", "classes"])
def test_masks_are_drawn_at_their_coordinates(make_arguments, green_image, tmp_path, form):
    right = np.broadcast_to(np.arange(8) >= 6, (1, 8, 8))
    output = {"scores": np.eye(2, dtype=np.float32)[1 * right], "probability": np.float32(right[..., None])}
    model = make_constant_model(output.get(form, np.int64(right)))
    regions = run_cli_json(*make_arguments(model, green_image, "--task", "mask", "--draw", tmp_path / "out.png"))[
        "regions"
    ]
    assert [(region["index"], region["share"]) for region in regions] == [(0, 0.75), (1, 0.25)]
    drawn = Image.open(tmp_path / "out.png")
    assert drawn.getpixel((50, 80)) == (0, 255, 0) != drawn.getpixel((190, 80))
    assert drawn.getpixel((145, 80))[0] < drawn.getpixel((145, 80))[2]  # the edge is as blue as the mask


def test_errors_are_one_line(make_arguments, green_image, tmp_path):
    x = Input(np.zeros(1, np.float32))
    unknown = operator("Second", [operator("First", [x], Output("float32"))], Output("float32"))
    assert "No such file" in run_cli_expecting_error("run", tmp_path / "absent.tflite")
    assert all(
        f"{green_image}: this is not a .tflite model" in run_cli_expecting_error(name, green_image)
        for name in ("run", "inspect")
    )
    assert "'Second'" in run_cli_expecting_error(*make_arguments(write_model([x], [unknown])))
    assert "--shape takes sizes" in run_cli_expecting_error(*make_arguments(make_color_model(), "--shape", "big"))
    assert "cannot normalise 3 channel" in run_cli_expecting_error(
        *make_arguments(make_color_model(), green_image, "--std", "0")
    )
    assert "no output has the form of boxes" in run_cli_expecting_error(
        *make_arguments(make_color_model(), green_image, "--task", "boxes")
    )
    assert "no image format" in run_cli_expecting_error(
        *make_arguments(make_color_model(), green_image, "--draw", tmp_path / "out")
    )
    assert "no input is an image" in run_cli_expecting_error(
        *make_arguments(make_color_model(), "--draw", tmp_path / "out.png")
    )
    assert "No such file" in run_cli_expecting_error(
        *make_arguments(make_color_model(), "--output", tmp_path / "absent" / "out.npy")
    )


def test_demo_runs_as_a_program():
    process = subprocess.run([sys.executable, "-m", "nnjit", "demo", "--json"], capture_output=True, check=True)
    demo = json.loads(process.stdout)
    assert demo["correct"] / demo["digits"] > 0.97 and demo["equals_reference"]


def test_demo_shows_predictions_accuracy_and_time():
    out = run_cli("demo").out
    assert all(text in out for text in ("predicted", "held-out digits", "per digit"))


def test_importing_nnjit_does_not_import_tool_dependencies():
    code = "import sys, nnjit; assert not {'typer', 'rich', 'PIL', 'ai_edge_litert'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_cache_info_and_clear(tmp_path, monkeypatch):
    monkeypatch.setenv("NNJIT_CACHE_DIR", str(tmp_path))
    model = write_file(tmp_path / "model.tflite", make_color_model())
    assert run_cli("run", model, "--no-cache").status == 0 and run_cli_json("cache", "info")["entries"] == 0
    assert run_cli("run", model).status == 0
    usage = run_cli_json("cache", "info")
    assert usage["directory"] == str(tmp_path) and usage["entries"] > 0 and usage["bytes"] > 0
    assert "0 entries" in run_cli("cache", "clear").out
    assert list(tmp_path.iterdir()) == [model]


def test_negative_literal_is_not_a_flag(make_arguments):
    assert run_cli_json(*make_arguments(make_difference_model(), "-1,2", "-.5,0", "--threshold", "-1"))["outputs"] == {
        "difference": [-0.5, 2]
    }


@pytest.mark.parametrize("name", ["run", "inspect", "profile", "compare", "bench"])
def test_every_command_has_the_preprocessing_flags(name):
    usage = run_cli(name, "-h").out
    assert all(flag in usage for flag in ("--shape", "--mean", "--std", "--sample-rate", "--quantize"))


def test_threshold_selects_boxes_in_score_order(make_arguments):
    model = make_constant_model(np.zeros((1, 3, 4), np.float32), np.float32([[0, 1, 2]]), np.float32([[0.3, 0.1, 0.7]]))
    for flags, expected in (([], [2]), (["--threshold", 0.2], [2, 0])):
        boxes = run_cli_json(*make_arguments(model, "--task", "boxes", *flags))["boxes"]
        assert [box["index"] for box in boxes] == expected


def test_landmark_values(make_arguments):
    model = make_constant_model(np.float32([1, 2, 3, 4, 5, 6]))
    points = run_cli_json(*make_arguments(model, "--task", "landmarks", "--landmark-values", 2))["points"]
    assert [(point["x"], point["y"]) for point in points] == [(0.1, 0.2), (0.3, 0.4), (0.5, 0.6)]


def test_backend_flag_selects_the_back_end(make_arguments, backend, monkeypatch):
    backends = record_backends(monkeypatch)
    assert run_cli(*make_arguments(make_echo_model((1,)))).status == 0
    assert backends == [backend]


def test_demo_reports_a_mismatch_with_the_reference(monkeypatch):
    compile_model = nnjit.Model.compile

    def compile_faulty_reference(model, **options):
        compiled = compile_model(model)
        is_reference = options.get("backend") == "reference"
        return SimpleNamespace(run=lambda x: [compiled.run(x)[0] ^ 1]) if is_reference else compiled

    monkeypatch.setattr(nnjit.Model, "compile", compile_faulty_reference)
    assert "NO: some bytes differ" in run_cli("demo").out
