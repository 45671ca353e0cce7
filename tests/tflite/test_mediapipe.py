"""MediaPipe's custom operators, and the `custom_call.*` ones. NumPy is the oracle where LiteRT has no CPU kernel."""

import struct

import numpy as np
import pytest

import nnjit
from support import (
    Constant,
    Input,
    Output,
    assert_same,
    check_model,
    operator,
    random,
    run_nnjit,
    write_model,
    write_operator_model,
)

SAME, VALID = 1, 2


def pack_pool_options(padding, window, strides=None, activation=0):
    return struct.pack("<10i", padding, *(strides or window)[::-1], *window[::-1], activation, 0, 0, 0, 0)


def run_float_operator(name, inputs, backend, outputs=1, **options):
    return run_nnjit(
        *write_operator_model(name, inputs, [Output("float32") for _ in range(outputs)], **options), backend
    )


@pytest.mark.parametrize(
    ("size", "window", "padding"),
    [((6, 8), (2, 2), VALID), ((7, 9), (2, 4), VALID), ((7, 5), (2, 2), SAME), ((7, 10), (3, 4), SAME)],
)
def test_pooling_and_unpooling_agree_with_xnnpack(backend, size, window, padding):
    x = Input(random((2, *size, 5), "int8", -6, 3).astype("f"))
    pooled = [-(-n // k) if padding == SAME else n // k for n, k in zip(size, window, strict=True)]
    results = [Output("float32", (2, *pooled, 5)) for _ in range(2)]
    operator("MaxPoolingWithArgmax2D", [x], results, custom_options=pack_pool_options(padding, window))
    unpooled = Output("float32", (2, *np.multiply(pooled, window), 5))
    operator("MaxUnpooling2D", results, unpooled, custom_options=pack_pool_options(VALID, window))
    check_model(write_model([x], [*results, unpooled]), [x.value], backend, kernels="AUTO", tolerance=0)


def test_overlapping_windows_and_an_activation(backend):
    x = random((1, 5, 6, 3))
    options = pack_pool_options(VALID, (3, 2), (1, 2), activation=1)
    maxima, indices = run_float_operator("MaxPoolingWithArgmax2D", [Input(x)], backend, 2, custom_options=options)
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 2), (1, 2))[:, :, ::2].mT.reshape(1, 3, 3, 3, 6)
    assert_same([maxima, indices.view("i")], [windows.max(-1).clip(0), windows.argmax(-1).astype("i")])


def test_truncated_pool_options_are_invalid():
    with pytest.raises(nnjit.InvalidModelError, match="must have 24 bytes, not 8"):
        run_float_operator(
            "MaxPoolingWithArgmax2D", [Input(random((1, 2, 2, 1)))], "reference", 2, custom_options=bytes(8)
        )


def sample_bilinear(image, x, y):
    """Weigh every pixel of an [height, width, channels] image by the tent function."""
    rows, columns = (
        np.maximum(1 - abs(z[..., None] - np.arange(n)), 0) for z, n in zip((y, x), image.shape, strict=False)
    )
    return np.einsum("...r,...c,rcd->...d", rows, columns, image).astype("f")


def test_resampler(backend):
    images, coordinates = random((2, 5, 7, 3)), random((2, 5, 7, 2), "float32", -2, 8)
    coordinates[0, 0, :3] = [[-1, 0], [6, 4], [1e30, -1e30]]
    expected = np.stack(
        [sample_bilinear(x, *np.moveaxis(xy, -1, 0)) for x, xy in zip(images, coordinates, strict=True)]
    )
    assert_same(run_float_operator("Resampler", [Input(images), Input(coordinates)], backend), [expected])


def test_transforms(backend):
    matrix = np.array([[[0.9, 0.3, 5, -1.2], [-0.2, 1.1, 6, 0.7], [0, 0, 1, 0], [0, 0, 0, 1]]], "f")

    def transform(points):
        return points @ matrix[0, :2, :2].T + matrix[0, :2, 3]

    landmarks = random((1, 9, 3))
    expected = np.concatenate([transform(landmarks[..., :2]), landmarks[..., 2:]], -1)
    assert_same(run_float_operator("TransformLandmarks", [Input(landmarks), Input(matrix)], backend), [expected])
    image, centres = random((1, 6, 7, 2)), np.stack(np.meshgrid(np.arange(8), np.arange(5)), -1) + 0.5
    x, y = np.moveaxis(transform(centres) - 0.5, -1, 0)
    expected = sample_bilinear(image[0], x, y) * ((x >= 0) & (x <= 6) & (y >= 0) & (y <= 5))[..., None]
    results = run_float_operator(
        "TransformTensorBilinear", [Input(image), Input(matrix)], backend, output_height=5, output_width=8
    )
    assert_same(results, [expected[None]])


def test_landmarks_to_transform_matrix_recovers_a_crop(backend):
    cos, sin = np.cos(0.7), np.sin(0.7)
    expected = np.array([[2 * cos, -3 * sin, 0, 40], [2 * sin, 3 * cos, 0, -9], [0, 0, 1, 0], [0, 0, 0, 1]])
    # In a 16x12 crop, the subset spans the middle half of the width and two thirds of the height.
    in_crop = np.array([[4, 3, 0, 1], [12, 7, 0, 1], [6, 2, 0, 1], [6, 10, 0, 1], [99, 99, 0, 1]])
    options = {"subset_idxs": [0, 1, 2, 3], "left_rotation_idx": 2, "right_rotation_idx": 3}
    options |= {
        "target_rotation_radians": np.pi / 2,
        "output_width": 16,
        "output_height": 12,
        "scale_x": 2,
        "scale_y": 1.5,
    }
    landmarks = Input((in_crop @ expected.T)[None, :, :3], "float32")
    assert_same(
        run_float_operator("Landmarks2TransformMatrix", [landmarks], backend, **options),
        [expected[None].astype("f")],
        tolerance=1e-4,
    )


def test_normalizations(backend):
    x, scale, bias = random((2, 3, 4, 6)), random((6,)), random((6,), seed=1)

    def standardize(values, axes):
        return ((values - values.mean(axes, keepdims=True)) / np.sqrt(values.var(axes, keepdims=True) + 0.1)).reshape(
            x.shape
        )

    inputs = [Input(x), Constant(scale), Constant(bias)]
    expected = standardize(x.reshape(2, 12, 3, 2), (1, 3)) * scale + bias
    assert_same(run_float_operator("custom_call.GroupNorm", inputs, backend, num_groups=3, epsilon=0.1), [expected])
    assert_same(
        run_float_operator("custom_call.LayerNorm", inputs, backend, epsilon=0.1), [standardize(x, -1) * scale + bias]
    )
    expected = x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.1) * scale
    assert_same(run_float_operator("custom_call.RmsNorm", inputs[:2], backend, epsilon=0.1), [expected])


def test_pixel_shuffle(backend):
    x = random((1, 2, 3, 8))
    expected = x.reshape(1, 2, 3, 2, 2, 2).swapaxes(2, 3).reshape(1, 4, 6, 2)
    assert_same(run_float_operator("custom_call.PixelShuffle", [Input(x)], backend, block_size=2), [expected])
