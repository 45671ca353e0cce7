"""Resizes and normalises an image into a model's input tensor."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from nnjit import InputError, TensorInfo
from nnjit.ir import INT8, UINT8, Array, get_value_range
from nnjit.tools.io.arrays import dequantize, is_quantized, quantize
from nnjit.tools.io.errors import PreprocessingError
from nnjit.tools.io.formatting import format_count, format_shape
from nnjit.tools.io.images import composite_on_white, convert_mode
from nnjit.tools.io.metadata import TensorMetadata
from nnjit.tools.options import Options

_MODES_BY_CHANNEL_COUNT = {1: "L", 3: "RGB", 4: "RGBA"}
_LAYOUTS = ("NHWC", "NCHW", "HWC", "CHW", "NHW", "HW")
_COMMON_NORMALIZATIONS = (
    "--mean 0 --std 255 for [0, 1]",
    "--mean 127.5 --std 127.5 for [-1, 1]",
    "--mean 0 --std 1 for [0, 255]",
    "--mean 123.675,116.28,103.53 --std 58.395,57.12,57.375 for PyTorch's ImageNet models",
)


class _Normalization(NamedTuple):
    mean: Sequence[float]
    std: Sequence[float]
    origin: str


_DEFAULT_NORMALIZATION = _Normalization([0], [255], "assumed, as the model does not specify it; pass --mean and --std")


def find_image_layout(info: TensorInfo) -> str | None:
    """Return the axis order of an input that takes one image, such as "NHWC", or None for any other input."""
    shape = info.shape or ()
    for layout in _LAYOUTS:
        sizes = dict(zip(layout, shape, strict=False))
        if len(layout) == len(shape) and sizes.get("N") in (None, 1) and sizes.get("C", 1) in _MODES_BY_CHANNEL_COUNT:
            is_greyscale_batch = layout in ("HWC", "CHW") and shape[0] in (None, 1)
            if not is_greyscale_batch and sizes["H"] != 1:
                return layout
    return None


def convert_image_to_tensor(
    image: Image.Image, info: TensorInfo, metadata: TensorMetadata, options: Options, allow_default: bool
) -> tuple[Array, str]:
    """Return the input array for an RGB or RGBA `image`, and a description of the preprocessing.

    An unknown normalisation is an error, unless `allow_default` permits scaling to [0, 1].
    """
    layout = find_image_layout(info)
    if layout is None:
        raise InputError(f"an image does not fit the shape {format_shape(info.shape)}")
    declared = dict(zip(layout, info.shape or (), strict=True))
    mode = _MODES_BY_CHANNEL_COUNT[declared.get("C") or 1]
    width, height = declared["W"] or image.width, declared["H"] or image.height
    pixels = _resize(convert_mode(image if mode == "RGBA" else composite_on_white(image), mode), width, height)
    normalization = _select_normalization(info, metadata, options)
    if normalization is _DEFAULT_NORMALIZATION and not allow_default:
        raise PreprocessingError(
            f"the model does not specify how to normalise pixels for this {info.dtype} input; "
            f"pass the values that it was trained with, such as {'; '.join(_COMMON_NORMALIZATIONS)}"
        )
    tensor, formula = _normalize(pixels, info, normalization)
    if layout.endswith("CHW"):
        tensor = tensor.transpose(2, 0, 1)
    sizes = {"N": 1, "W": width, "H": height, "C": len(mode)}
    resizing = f"resized to {width}x{height}" if declared["W"] or declared["H"] else "at its original size"
    description = f"{'greyscale' if mode == 'L' else mode} {resizing}; {formula}"
    return tensor.reshape([sizes[axis] for axis in layout]), description


def _resize(image: Image.Image, width: int, height: int) -> Array:
    """Return the resized pixels as [height, width, channels]."""
    # Pillow premultiplies RGBA by alpha to resize it, which loses the colours of transparent pixels.
    bands = image.split() if image.mode == "RGBA" else [image]
    return np.dstack([np.asarray(band.resize((width, height), Image.Resampling.BILINEAR)) for band in bands])


def _select_normalization(info: TensorInfo, metadata: TensorMetadata, options: Options) -> _Normalization | None:
    """Return None if the pixels map directly to stored values, as they do for most integer inputs."""
    mean, std = convert_to_floats(options.mean), convert_to_floats(options.std)
    if mean or std:
        return _Normalization(mean or metadata.mean or [0], std or metadata.std or [1], "from --mean and --std")
    if info.dtype == UINT8 or (info.dtype.kind in "iu" and not is_quantized(info)):
        return None
    if metadata.mean and metadata.std:
        return _Normalization(metadata.mean, metadata.std, "from the model's metadata")
    if info.dtype == INT8:
        return None
    if is_quantized(info) and dequantize(np.array(get_value_range(info.dtype)[1]), info) > 127:
        return _Normalization([0], [1], "from the input's quantised range")
    return _DEFAULT_NORMALIZATION


def requires_explicit_normalization(info: TensorInfo, metadata: TensorMetadata) -> bool:
    return _select_normalization(info, metadata, Options()) is _DEFAULT_NORMALIZATION


def convert_to_floats(numbers: float | Sequence[float] | None) -> list[float]:
    return [] if numbers is None else [float(number) for number in np.ravel(numbers)]


def _normalize(pixels: Array, info: TensorInfo, normalization: _Normalization | None) -> tuple[Array, str]:
    """Return the stored values, and the formula that was applied."""
    if normalization is None:
        if info.dtype == INT8:
            return (pixels.astype(np.int16) - 128).astype(INT8), "pixel - 128"
        return pixels.astype(info.dtype), "pixel values unchanged"
    mean, std, origin = normalization
    channel_count = pixels.shape[-1]
    if not {len(mean), len(std)} <= {1, channel_count} or not np.isfinite([*mean, *std]).all() or 0 in std:
        raise PreprocessingError(
            f"mean {list(mean)} and std {list(std)} cannot normalise {format_count(channel_count, 'channel')}"
        )
    real = (pixels - np.array(mean, np.float32)) / np.array(std, np.float32)
    mean_text, std_text = (",".join(f"{value:g}" for value in values) for values in (mean, std))
    return quantize(real, info), f"(pixel - {mean_text}) / {std_text}, {origin}"
