"""Runs the code in the manual, on real models under the names that it gives them."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
from tool_models import run_cli

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *(f"docs/{name}.md" for name in ("api", "batches", "cli", "dynamic-shapes", "export", "litert"))]
FILES = {
    "model.tflite": "mobilenet_v2_224_int8.tflite",
    "mobilenet_v2.tflite": "mobilenet_v2_224_int8.tflite",
    "resnet8_int8.tflite": "resnet8_cifar_int8.tflite",
    "resnet8_f32.tflite": "resnet8_cifar_f32.tflite",
    "ssd.tflite": "ssd_mobilenet_v1_300_uint8.tflite",
    "deeplab.tflite": "deeplabv3_257_f32.tflite",
    "dtln.tflite": "dtln_lstm_int8.tflite",
    "yamnet.tflite": "yamnet_int8.tflite",
    "minilm.tflite": "minilm_l6_hybrid.tflite",
    "imagenet.txt": "labels/imagenet.txt",
    "cat.png": "images/cat.png",
}


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.fixture
def workspace(shared, tmp_path, monkeypatch):
    for name, source in FILES.items():
        (tmp_path / name).symlink_to(shared / "models" / source)
    (tmp_path / "photos").mkdir()
    shutil.copy(tmp_path / "cat.png", tmp_path / "photos")
    soundfile.write(tmp_path / "speech.wav", np.zeros(8000), 8000)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", [page for page in PAGES if find_code_blocks(page, "python")])
def test_python(workspace, monkeypatch, page):
    monkeypatch.setattr("nnjit.frontend.overrides.CUSTOM_OPERATORS", {})
    monkeypatch.setattr(sys, "path", sys.path.copy())
    exec(
        compile("\n".join(find_code_blocks(page, "python")), page, "exec"),
        {"image": np.zeros((1, 224, 224, 3), np.uint8)},
    )


def test_the_nnapi_page():
    building, running = find_code_blocks("docs/nnapi.md", "python")
    names = {}
    exec(building, names)
    rows = np.zeros((2, 3), np.float32)
    names |= {"image": rows, "frame": rows, "other": names["compiled"]}
    exec(running, names)
    np.testing.assert_allclose(names["results"][0], 1 / 3, rtol=1e-6)


@pytest.mark.parametrize(
    "line",
    [
        line
        for page in PAGES
        for block in find_code_blocks(page, "sh")
        for line in block.splitlines()
        if line.startswith("nnjit ")
    ],
)
def test_commands(workspace, monkeypatch, tmp_path, line):
    if " cache " in line:
        monkeypatch.setenv("NNJIT_CACHE_DIR", str(tmp_path / "cache"))
    result = run_cli(*shlex.split(line, comments=True)[1:])
    assert result.status == 0, result.err


def test_link_targets_exist():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/**/*.md")]:
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text("utf-8")):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name} links to {file}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
                assert anchor in anchors, f"{page.name} links to {file}#{anchor}"
