"""Decodes an image file into the 8-bit RGB or RGBA pixels that a viewer shows."""

import io
from contextlib import suppress

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.ExifTags import Base as TiffTag

from nnjit import InputError

_WHITE_LEVELS = {"I": 65535, "F": 1}  # of high-precision greyscale, by the first letter of Pillow's mode
_TIFF_WHITE_IS_ZERO = 0  # a PhotometricInterpretation
_TIFF_SIGNED_INTEGER = 2  # a SampleFormat


def decode_image(content: bytes) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(content))
        is_16_bit_rgb_png = image.format == "PNG" and any(tile.args == "RGB;16B" for tile in image.tile)
        image.load()
        if is_16_bit_rgb_png and "transparency" in image.info:
            _apply_16_bit_color_key(image, content)
    except UnidentifiedImageError:
        raise InputError("not an image, and the file suffix names no other supported format") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot decode the image: {error}") from error
    return convert_to_display_form(image, in_place=True)


def _apply_16_bit_color_key(image: Image.Image, content: bytes) -> None:
    """Turn the transparent colour of a 48-bit PNG into an alpha channel.

    Pillow keeps the high byte of each sample but compares it with the low byte of the key. Decoding the file again as
    little-endian yields the samples' low bytes.
    """
    low_bytes = Image.open(io.BytesIO(content))
    low_bytes.tile = [tile._replace(args="RGB;16L") for tile in low_bytes.tile]
    samples = np.asarray(image).astype(np.uint16) << 8 | np.asarray(low_bytes)
    image.putalpha(Image.fromarray((samples != image.info.pop("transparency")).any(axis=-1)))


def convert_to_display_form(image: Image.Image, *, in_place: bool = False) -> Image.Image:
    """Return `image` in its EXIF orientation, as 8-bit RGB or RGBA. `in_place` allows modifying `image`."""
    tiff_tags = dict(getattr(image, "tag_v2", {}))  # a copy of the image has none
    if tiff_tags and (image.mode == "I" or _TIFF_SIGNED_INTEGER in tiff_tags.get(TiffTag.SampleFormat, ())):
        raise InputError("signed and 32-bit integer pixels have no white level; pass them as a .npy file")
    if not in_place:
        image = image.copy()
    # Pillow rotates the pixels and then rewrites the tags, which raises many exception types on malformed tags.
    with suppress(Exception):
        ImageOps.exif_transpose(image, in_place=True)
    if white_level := _WHITE_LEVELS.get(image.mode[0]):
        if tiff_tags.get(TiffTag.BitsPerSample) == (12,):
            white_level = 2**12 - 1
        is_inverted = tiff_tags.get(TiffTag.PhotometricInterpretation) == _TIFF_WHITE_IS_ZERO
        image = _scale_to_8_bits(image, white_level, is_inverted)
    return convert_mode(image, "RGBA" if image.has_transparency_data else "RGB")


def _scale_to_8_bits(image: Image.Image, white_level: int, is_inverted: bool) -> Image.Image:
    """Scale 12-bit, 16-bit or float greyscale to 8 bits. Pillow would clip it, and ignores WhiteIsZero."""
    pixels = np.asarray(image)
    if not 0 <= pixels.min() <= pixels.max() <= white_level:
        raise InputError(
            f"pixel values range from {pixels.min():g} to {pixels.max():g}, outside [0, {white_level}]; "
            "pass them as a .npy file"
        )
    grey = np.rint(pixels * (255 / white_level)).astype(np.uint8)
    result = Image.fromarray(255 - grey if is_inverted else grey)
    if "transparency" in image.info:
        result.putalpha(Image.fromarray(pixels != image.info["transparency"]))
    return result


def convert_mode(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)  # convert always copies, which slows a batch


def composite_on_white(image: Image.Image) -> Image.Image:
    if image.mode == "RGB":
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
