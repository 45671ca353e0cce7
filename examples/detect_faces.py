"""Draw the faces in a photo, with MediaPipe's BlazeFace. The model, and a photo if you give none, are downloaded."""

import argparse
from pathlib import Path

import numpy as np
from downloads import download
from PIL import Image, ImageDraw, ImageOps

import nnjit

INPUT_SIZE = 128
ANCHOR_GRIDS = ((16, 2), (8, 6))  # cells per side, and anchors per cell
SCORE_THRESHOLD = 0.5
IOU_THRESHOLD = 0.3


def compute_anchor_centers() -> np.ndarray:
    """Return the (x, y) of each of the model's 896 anchors, as fractions of the input size."""
    centers = []
    for cell_count, anchor_count in ANCHOR_GRIDS:
        y, x = (np.mgrid[:cell_count, :cell_count] + 0.5) / cell_count
        centers.append(np.stack([x.ravel(), y.ravel()], axis=1).repeat(anchor_count, axis=0))
    return np.concatenate(centers)


def compute_iou(a: np.ndarray, b: np.ndarray) -> float:
    """Return the intersection over union of two boxes, each given as two corners."""
    intersection = np.prod(np.maximum(np.minimum(a[1], b[1]) - np.maximum(a[0], b[0]), 0))
    return intersection / (np.prod(a[1] - a[0]) + np.prod(b[1] - b[0]) - intersection)


def detect_faces(compiled: nnjit.CompiledModel, photo: Image.Image) -> list[tuple[float, np.ndarray, np.ndarray]]:
    """Return each face's score, its box's two corners and its six keypoints, in the photo's pixels."""
    square = ImageOps.pad(photo, (INPUT_SIZE, INPUT_SIZE), centering=(0, 0))
    offsets, logits = compiled.run(np.asarray(square, np.float32)[None] / 127.5 - 1)

    pairs = offsets.reshape(-1, 8, 2) / INPUT_SIZE  # the centre, the size, and the keypoints
    points = (pairs + compute_anchor_centers()[:, None]) * max(photo.size)
    half_sizes = pairs[:, 1] / 2 * max(photo.size)
    boxes = np.stack([points[:, 0] - half_sizes, points[:, 0] + half_sizes], axis=1)
    scores = 1 / (1 + np.exp(-logits.ravel().clip(-50, 50)))

    faces = []  # non-maximum suppression
    for index in np.argsort(-scores)[: np.sum(scores >= SCORE_THRESHOLD)]:
        if all(compute_iou(boxes[index], box) < IOU_THRESHOLD for _, box, _ in faces):
            faces.append((scores[index], boxes[index], points[index, 2:]))
    return faces


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", nargs="?")
    parser.add_argument("--output", default="faces.png", type=Path)
    arguments = parser.parse_args()
    if arguments.photo and arguments.output.exists() and arguments.output.samefile(arguments.photo):
        parser.error(f"--output {arguments.output} would overwrite the photo")

    compiled = nnjit.load(download("face_detection_short_range.tflite")).compile()
    photo = ImageOps.exif_transpose(Image.open(arguments.photo or download("grace_hopper.jpg"))).convert("RGB")
    canvas, stroke = ImageDraw.Draw(photo), max(2, max(photo.size) // 200)
    for score, box, points in detect_faces(compiled, photo):
        corners = box.ravel().round().astype(int).tolist()
        print(f"face at {corners}, score {score:.2f}")
        canvas.rectangle(corners, outline="orange", width=stroke)
        for point in points.tolist():
            canvas.circle(point, 1.5 * stroke, fill="cyan")
    photo.save(arguments.output)
    print(f"wrote {arguments.output}")


if __name__ == "__main__":
    main()
