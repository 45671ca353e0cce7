"""Published models, against LiteRT's reference kernels."""

import json

import numpy as np
import pytest
from PIL import Image

import nnjit
from support import run_litert

QUANTISED = ["mobilenet_v2_224_int8", "mobilenet_v2_224_uint8", "resnet8_cifar_int8", "resnet8_cifar_int16x8"]
FLOAT = ["mobilenet_v1_025_224_f32", "resnet8_cifar_f32", "face_detection_short_128_f16", "deeplabv3_257_f32"]


def load_photo(info, shared):
    _, height, width, _ = info.default_shape or info.shape
    pixels = np.asarray(Image.open(shared / "models/images/cat.png").convert("RGB").resize((width, height)), int)[None]
    if info.dtype.kind == "f":
        return (pixels / 127.5 - 1).astype(info.dtype)
    limits = np.iinfo(info.dtype)
    return (pixels * ((limits.max - limits.min) // 255) + limits.min).astype(info.dtype)


def run_nnjit_and_litert(name, shared):
    data = (shared / "models" / f"{name}.tflite").read_bytes()
    model = nnjit.load(data)
    photo = load_photo(model.inputs[0], shared)
    return zip(model.compile(threads=2).run(photo), run_litert(data, [photo]), strict=True)


@pytest.mark.parametrize("name", QUANTISED)
def test_quantised_models_give_the_same_bytes(name, isa, shared):
    for result, expected in run_nnjit_and_litert(name, shared):
        np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize("name", FLOAT)
def test_float_models_agree(name, isa, shared):
    for result, expected in run_nnjit_and_litert(name, shared):
        np.testing.assert_allclose(result, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


def test_no_model_has_a_step_in_python(shared):
    for entry in json.loads((shared / "models/manifest.json").read_text())["models"]:
        compiled = nnjit.load(shared / "models" / entry["file"]).compile()
        steps = compiled.explain(*(np.zeros(spec["shape"], spec["type"]) for spec in entry["inputs"])).steps
        assert steps and not any(step.in_python for step in steps), entry["file"]
