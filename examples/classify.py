"""Classify a photo with a model such as MobileNet, using only the core API."""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import nnjit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="with a uint8 input, or a float32 input in [-1, 1]")
    parser.add_argument("photo")
    parser.add_argument("labels", type=Path, help="one label per line, for each output class")
    arguments = parser.parse_args()

    model = nnjit.load(arguments.model)
    (input_info,), (output_info,) = model.inputs, model.outputs
    _, height, width, _ = input_info.shape
    photo = ImageOps.exif_transpose(Image.open(arguments.photo)).convert("RGB")
    pixels = np.asarray(photo.resize((width, height), Image.Resampling.BILINEAR))[None]
    if input_info.dtype == np.float32:
        pixels = pixels.astype(np.float32) / 127.5 - 1

    (scores,) = model.compile().run(pixels)

    scores = scores[0].astype(np.float32)
    if output_info.quantization:
        scores = (scores - output_info.quantization.zero_point) * output_info.quantization.scale
    labels = arguments.labels.read_text("utf-8-sig").rstrip().splitlines()
    if len(labels) != len(scores):
        parser.error(f"{arguments.labels} has {len(labels)} labels, but the model has {len(scores)} classes")
    for index in np.argsort(-scores)[:3]:
        print(f"{scores[index]:.2f} {labels[index]}")


if __name__ == "__main__":
    main()
