import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image
from tool_models import COLORS, make_color_model, write_file

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run_example(tmp_path):
    def run(name, *arguments):
        process = subprocess.run(
            [sys.executable, EXAMPLES / name, *arguments], cwd=tmp_path, capture_output=True, text=True
        )
        if "Cannot download" in process.stderr and not os.environ.get("CI"):
            pytest.skip("needs PyPI")
        assert process.returncode == 0, process.stderr
        return process.stdout

    return run


def test_classify(run_example, tmp_path):
    Image.new("RGB", (9, 9), "blue").save(tmp_path / "photo.jpg")
    labels = write_file(tmp_path / "labels.txt", "\n".join(COLORS).encode())
    assert run_example(
        "classify.py", write_file(tmp_path / "model", make_color_model()), "photo.jpg", labels
    ).startswith("1.00 blue")


def test_detect_objects(run_example, shared, tmp_path):
    models = shared / "models"
    out = run_example("detect_objects.py", models / "ssd_mobilenet_v1_300_uint8.tflite", models / "images/coffee.png")
    assert out.startswith("0.79 cup, from (0.28, 0.05) to (0.71, 0.79)")
    assert Image.open(tmp_path / "objects.png").size == Image.open(models / "images/coffee.png").size


def test_stream_audio(run_example, shared, tmp_path):
    noise = np.random.default_rng(0).normal(0, 0.02, 16_000)
    soundfile.write(tmp_path / "noise.wav", noise, 16_000)
    run_example("stream_audio.py", shared / "models/dtln_lstm_int8.tflite", "noise.wav")
    denoised, _ = soundfile.read(tmp_path / "denoised.wav")
    assert denoised.size == noise.size
    assert 0 < denoised.std() < noise.std() / 2


def test_the_examples_that_download(run_example, tmp_path):
    """One test, so that two workers do not fill the same cache at once."""
    (face,) = re.findall(r"face at \[(\d+), (\d+), (\d+), (\d+)\]", run_example("detect_faces.py"))
    np.testing.assert_allclose([int(edge) for edge in face], [160, 130, 360, 330], atol=25)
    assert Image.open(tmp_path / "faces.png").size == (512, 600)

    out = run_example("custom_operator.py")
    share, difference = re.search(r"^1 step.*covers (\d+)%.* is (\S+)", out, re.DOTALL).groups()
    assert 40 < int(share) < 70 and float(difference) < 1e-4


@pytest.mark.parametrize("arguments", [["detect_faces.py"], ["stream_audio.py", "model"]])
def test_examples_do_not_overwrite_their_input(tmp_path, arguments):
    path = write_file(tmp_path / "input", b"data")
    name, *others = arguments
    process = subprocess.run([sys.executable, EXAMPLES / name, *others, path, "--output", path], capture_output=True)
    assert b"would overwrite" in process.stderr and path.read_bytes() == b"data"
