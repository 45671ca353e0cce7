"""Implement a custom operator in NumPy.

MediaPipe's selfie segmenter, which is downloaded, ends in a custom operator that nnjit has built in. This example
renames it to one that nnjit does not know, implements that, and compares the result with the original model's.
"""

import struct

import numpy as np
from downloads import download
from PIL import Image

import nnjit
from nnjit.tflite import CustomOperator, custom_operator


@custom_operator("ExampleConvolutionUpsample")
def upsample(operator: CustomOperator, x: np.ndarray, weights: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """A transposed convolution whose filter size equals its stride, so that the output patches do not overlap."""
    _, stride_width, stride_height = struct.unpack_from("<3i", operator.raw_options)
    if weights.shape[1:3] != (stride_height, stride_width):
        raise nnjit.UnsupportedError("the filter size must equal the stride")
    batch, height, width, _ = x.shape
    patches = np.einsum("nyxi,orci->nyrxco", x, weights)
    return patches.reshape(batch, height * stride_height, width * stride_width, -1) + bias


def main() -> None:
    original = download("selfie_segmentation.tflite").read_bytes()
    renamed = original.replace(b"Convolution2DTransposeBias", b"ExampleConvolutionUpsample")  # the same length
    photo = Image.open(download("grace_hopper.jpg")).resize((256, 256))
    pixels = np.asarray(photo, np.float32)[None] / 255

    compiled = nnjit.load(renamed).compile()
    (mask,) = compiled.run(pixels)
    (expected,) = nnjit.load(original).compile().run(pixels)

    print(f"{sum(step.in_python for step in compiled.explain(pixels).steps)} step runs in Python")
    print(f"a person covers {np.mean(mask > 0.5):.0%} of the photo")
    print(f"the largest difference from the built-in operator is {np.abs(mask - expected).max():.1e}")


if __name__ == "__main__":
    main()
