"""No command overwrites a file that it reads."""

import numpy as np
import pytest
from PIL import Image
from tool_models import COLORS, make_color_model, make_echo_model, run_cli, run_cli_expecting_error, write_file

import nnjit
from nnjit.tools import Options, predict


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """Fails the test if any of the files that it creates is changed."""
    monkeypatch.chdir(tmp_path)
    write_file(tmp_path / "model.bin", make_color_model())
    write_file(tmp_path / "labels.txt", "\n".join(COLORS).encode())
    Image.new("RGB", (4, 4), "red").save("photo.png")
    np.save("pixels.npy", np.zeros((1, 4, 4, 3), np.float32))
    (tmp_path / "symlink.png").symlink_to("photo.png")
    (tmp_path / "hardlink.png").hardlink_to("photo.png")
    contents = {path: path.read_bytes() for path in tmp_path.iterdir()}
    yield
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == contents


@pytest.mark.parametrize(
    "command_line",
    [
        "run model.bin photo.png --draw photo.png",
        "run model.bin image=photo.png --draw ./photo.png",
        "run model.bin photo.png --draw symlink.png",
        "run model.bin symlink.png --draw hardlink.png",
        "run model.bin photo.png --output new.npy --draw photo.png",
        "run model.bin pixels.npy --output pixels.npy",
        "run model.bin photo.png --output model.bin",
        "run model.bin photo.png --labels labels.txt --output labels.txt",
        "run model.bin *.png --labels labels.txt --output labels.txt",
        "inspect model.bin --dot model.bin",
        "profile model.bin --html model.bin",
        "profile model.bin photo.png --trace photo.png",
        "profile model.bin --html report --trace report",
    ],
)
def test_command_rejects_an_output_that_is_an_input(workspace, command_line):
    assert "would overwrite" in run_cli_expecting_error(*command_line.split())


def test_batch_does_not_append_to_one_of_its_files(workspace):
    assert "is not a row" in run_cli_expecting_error("run", "model.bin", ".", "--output", "photo.png")


def test_prediction_rejects_an_output_that_is_an_input(workspace):
    prediction = predict("model.bin", "photo.png", Options(labels="labels.txt"))
    for write, path in (
        (prediction.draw, "photo.png"),
        (prediction.save, "model.bin"),
        (prediction.save, "labels.txt"),
    ):
        with pytest.raises(nnjit.InputError, match="would overwrite the input"):
            write(path)


def test_earlier_output_is_replaced(tmp_path):
    model, output = write_file(tmp_path / "model", make_echo_model((1,))), write_file(tmp_path / "out.txt", b"old")
    assert run_cli("run", model, "2", "--output", output).status == 0
    assert output.read_text() == "2.0\n"
