"""Decoding, resizing and normalising images."""

import io
import struct
import zlib
from functools import partial

import numpy as np
import pytest
from PIL import Image
from tool_models import (
    attach_metadata,
    make_echo_model,
    make_model_with_metadata,
    read_input,
    write_file,
)

import nnjit
from nnjit.tools.inference.model_context import ModelContext
from support import random

PIXELS = random((4, 6, 3), "uint8")


def write_image(directory, image, name="image.png", **options):
    image.save(directory / name, **options)
    return directory / name


@pytest.fixture
def photo(tmp_path):
    return write_image(tmp_path, Image.fromarray(PIXELS))


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    path = write_image(tmp_path, Image.fromarray(np.rot90(PIXELS)), exif=exif)
    np.testing.assert_array_equal(read_input(make_echo_model((1, 4, 6, 3), "uint8"), path)[0], PIXELS)


@pytest.mark.parametrize(
    "malformed_tag",
    [(0x011A, 2, 3, b"72"), (0x0128, 4, 1, b"\0\0\1"), (0x0131, 11, 1, b"\0\0\x80?")],
    ids=["text for a number", "too large", "a number for text"],
)
def test_malformed_exif_tags_do_not_prevent_rotation(tmp_path, malformed_tag):
    entries = b"".join(struct.pack("<HHI4s", *tag) for tag in [(0x0112, 3, 1, b"\6"), malformed_tag])
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    path = write_image(tmp_path, Image.fromarray(np.rot90(PIXELS)), exif=exif)
    np.testing.assert_array_equal(read_input(make_echo_model((1, 4, 6, 3), "uint8"), path)[0], PIXELS)


def test_unreadable_exif_is_ignored(tmp_path):
    path = write_image(tmp_path, Image.fromarray(PIXELS), exif=b"Exif\0\0not any tags")
    np.testing.assert_array_equal(read_input(make_echo_model((1, 4, 6, 3), "uint8"), path)[0], PIXELS)


@pytest.mark.parametrize(
    ("image", "name", "expected"),
    [
        (Image.new("L", (3, 3), 77), "grey.png", (77, 77, 77)),
        (Image.new("I;16", (3, 3), 77 * 257), "deep.png", (77, 77, 77)),
        (Image.new("F", (3, 3), 0.2), "real.tiff", (51, 51, 51)),
        (Image.new("1", (3, 3), 1), "bits.bmp", (255, 255, 255)),
        (Image.new("RGBA", (3, 3), (9, 9, 9, 0)), "clear.png", (255, 255, 255)),
        (Image.new("LA", (3, 3), (0, 51)), "faint.png", (204, 204, 204)),
        (Image.new("RGB", (3, 3), (10, 20, 30)).quantize(), "palette.gif", (10, 20, 30)),
        (Image.new("CMYK", (3, 3), (0, 255, 255, 0)), "print.tiff", (255, 0, 0)),
    ],
)
def test_image_modes(tmp_path, image, name, expected):
    array = read_input(make_echo_model((1, 2, 2, 3), "uint8"), write_image(tmp_path, image, name))
    np.testing.assert_array_equal(array, np.broadcast_to(expected, (1, 2, 2, 3)))


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((1, 3, 4, 6), PIXELS.transpose(2, 0, 1)[None]),
        ((4, 6, 3), PIXELS),
        ((None, None, None, 3), PIXELS[None]),
        ((1, 4, 6), np.asarray(Image.fromarray(PIXELS).convert("L"))[None]),
        ((1, 4, 6, 1), np.asarray(Image.fromarray(PIXELS).convert("L"))[None, ..., None]),
    ],
)
def test_image_layouts(photo, shape, expected):
    np.testing.assert_array_equal(read_input(make_echo_model(shape, "uint8"), photo), expected)


@pytest.mark.parametrize(
    ("dtype", "details", "options", "expected"),
    [
        ("float32", {}, {"std": 255}, PIXELS / 255),
        ("float32", {}, {"mean": [1, 2, 3], "std": [4]}, (PIXELS - [1.0, 2, 3]) / 4),
        ("int8", {"scale": 0.5, "zero_point": 3}, {}, PIXELS - 128.0),
        ("int16", {"scale": 1 / 128}, {}, PIXELS * 128.0),
        ("uint8", {"scale": 1 / 255}, {"mean": [255], "std": [-255]}, 255 - PIXELS),
    ],
)
def test_normalization(photo, dtype, details, options, expected):
    array = read_input(make_echo_model((1, 4, 6, 3), dtype, **details), photo, **options)
    assert array.dtype == dtype
    np.testing.assert_allclose(array[0], expected, rtol=1e-6)


def test_flags_override_normalization_in_metadata(photo):
    model = make_model_with_metadata(partial(make_echo_model, (1, 4, 6, 3)), [{"mean": [100], "std": [50]}])
    inputs = ModelContext(model).read_inputs(photo)
    np.testing.assert_allclose(inputs.arrays[0][0], (PIXELS - 100.0) / 50, rtol=1e-6)
    assert "(pixel - 100) / 50, from the model's metadata" in inputs.assumptions[0]
    np.testing.assert_array_equal(read_input(model, photo, mean=[0], std=[1])[0], PIXELS)


@pytest.mark.parametrize("content", [b"M", b"\xff" * 40])
def test_corrupt_metadata_is_reported_and_ignored(photo, content):
    inputs = ModelContext(make_echo_model((1, 4, 6, 3), "uint8", edit=attach_metadata(content))).read_inputs(photo)
    assert "metadata is ignored" in inputs.assumptions[0]
    np.testing.assert_array_equal(inputs.arrays[0][0], PIXELS)


def test_int32_image_is_rejected(tmp_path):
    with pytest.raises(nnjit.InputError, match="have no white level"):
        read_input(make_echo_model((1, 2, 2, 3)), write_image(tmp_path, Image.new("I", (3, 3), 200), "counts.tiff"))


def test_float_image_outside_the_unit_range_is_rejected(tmp_path):
    with pytest.raises(nnjit.InputError, match=r"from 300 to 300, outside \[0, 1\]"):
        read_input(make_echo_model((1, 2, 2, 3)), write_image(tmp_path, Image.new("F", (3, 3), 300), "depth.tiff"))


def test_truncated_image_is_rejected(tmp_path):
    path = write_image(tmp_path, Image.fromarray(random((64, 64, 3), "uint8")), "whole.jpg")
    with pytest.raises(nnjit.InputError, match="truncated"):
        read_input(make_echo_model((1, 4, 4, 3)), write_file(tmp_path / "cut.jpg", path.read_bytes()[:1500]))


def encode_png(bit_depth, color_type, pixels, transparent_color):
    """One row of pixels with a tRNS chunk, which Pillow cannot write at 16 bits."""

    def encode_chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", len(pixels), 1, bit_depth, color_type, 0, 0, 0),
        b"tRNS": np.array(transparent_color, ">u2").tobytes(),
        b"IDAT": zlib.compress(b"\0" + np.array(pixels, f">u{bit_depth // 8}").tobytes()),
        b"IEND": b"",
    }
    return b"\x89PNG\r\n\x1a\n" + b"".join(encode_chunk(*chunk) for chunk in chunks.items())


def encode_tiff(data, bit_depth, photometric, sample_format=1):
    """A little-endian greyscale image of 2x1 pixels."""
    tags = {
        256: 2,
        257: 1,
        258: bit_depth,
        259: 1,
        262: photometric,
        273: 8,
        278: 1,
        279: len(data),
        339: sample_format,
    }
    entries = b"".join(struct.pack("<HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I", 16) + data.ljust(8, b"\0") + struct.pack("<H", len(tags)) + entries + bytes(4)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (encode_tiff(bytes([0, 51]), 8, 0), [255, 204]),
        (encode_tiff(struct.pack("<2H", 0, 51 * 257), 16, 0), [255, 204]),
        (encode_tiff(struct.pack("<2H", 0, 51 * 257), 16, 1), [0, 51]),
        (encode_tiff(struct.pack("<2f", 0, 0.2), 32, 0, sample_format=3), [255, 204]),
        (encode_tiff(bytes([0xFF, 0xF3, 0x33]), 12, 1), [255, 51]),
    ],
    ids=["8-bit WhiteIsZero", "16-bit WhiteIsZero", "16-bit BlackIsZero", "float WhiteIsZero", "12-bit"],
)
def test_tiff_white_level(tmp_path, content, expected):
    path = write_file(tmp_path / "scan.tiff", content)
    for source in (path, Image.open(io.BytesIO(content))):
        assert read_input(make_echo_model((1, None, 2, 1), "uint8"), source).ravel().tolist() == expected


def test_signed_8_bit_tiff_is_rejected(tmp_path):
    path = write_file(tmp_path / "signed.tiff", encode_tiff(bytes([0xFF, 1]), 8, 1, sample_format=2))
    with pytest.raises(nnjit.InputError, match="have no white level"):
        read_input(make_echo_model((1, None, 2, 1), "uint8"), path)


@pytest.mark.parametrize(
    ("content", "expected_alpha"),
    [
        (encode_png(8, 0, [7, 8], 7), [0, 255]),
        (encode_png(16, 0, [0x1234, 0x1235, 0x3400], 0x1234), [0, 255, 255]),
        (encode_png(16, 2, [[0x1234] * 3, [0x1234, 0x1234, 0x1235], [0x3434] * 3], [0x1234] * 3), [0, 255, 255]),
    ],
    ids=["8-bit grey", "16-bit grey", "16-bit RGB"],
)
def test_png_transparent_color(tmp_path, content, expected_alpha):
    path = write_file(tmp_path / "keyed.png", content)
    assert read_input(make_echo_model((1, None, None, 4), "uint8"), path)[0, 0, :, 3].tolist() == expected_alpha
    assert read_input(make_echo_model((1, None, None, 3), "uint8"), path)[0, 0, 0].tolist() == [255, 255, 255]


@pytest.mark.parametrize("alpha", [0, 1, 255])
def test_resizing_rgba_keeps_colors_at_any_alpha(tmp_path, alpha):
    path = write_image(tmp_path, Image.new("RGBA", (5, 5), (10, 100, 200, alpha)))
    array = read_input(make_echo_model((1, 2, 2, 4), "uint8"), path)
    np.testing.assert_array_equal(array, np.broadcast_to([10, 100, 200, alpha], (1, 2, 2, 4)))


def test_pillow_image_is_not_modified():
    image = Image.fromarray(np.rot90(PIXELS))
    image.getexif()[0x0112] = 6
    image.info["exif"] = image.getexif().tobytes()
    np.testing.assert_array_equal(read_input(make_echo_model((1, 4, 6, 3), "uint8"), image)[0], PIXELS)
    np.testing.assert_array_equal(image, np.rot90(PIXELS))


@pytest.mark.parametrize(("dtype", "quantization"), [("float32", {}), ("float16", {}), ("int16", {"scale": 2**-15})])
def test_unknown_normalization_is_an_error_that_lists_flags(photo, dtype, quantization):
    with pytest.raises(nnjit.InputError, match=r"--mean 0 --std 255 .* --mean 127.5 --std 127.5 .* --mean 0 --std 1 "):
        read_input(make_echo_model((1, 4, 6, 3), dtype, **quantization), photo)


def test_analysis_tools_need_no_normalization(photo):
    report = nnjit.tools.compare(make_echo_model((1, 4, 6, 3)), photo)
    assert "(pixel - 0) / 255, assumed" in report.assumptions[0]
