"""Validation of one operand: its dimensions, its quantisation and its value."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnjit.nnapi.enums import OperandType
from nnjit.nnapi.graph import ChannelScales, Operand
from nnjit.support import limits
from nnjit.support.errors import InvalidModelError

MAX_OPERAND_BYTES = 2**32 - 1

# The types that require a positive scale, with the zero point range of each.
_ZERO_POINT_RANGES = {
    OperandType.TENSOR_QUANT8_ASYMM: (0, 255),
    OperandType.TENSOR_QUANT8_ASYMM_SIGNED: (-128, 127),
    OperandType.TENSOR_QUANT8_SYMM: (0, 0),
    OperandType.TENSOR_QUANT16_ASYMM: (0, 65535),
    OperandType.TENSOR_QUANT16_SYMM: (0, 0),
}


def _check(condition: bool, operand: Operand, message: str) -> None:
    if not condition:
        raise InvalidModelError(f"{operand}: {message}")


def check_operand(operand: Operand) -> None:
    """Check that the dimensions and the quantisation are valid for the operand's type."""
    limits.RANK.check(len(operand.dims), f"operand {operand.index}")
    _check(operand.is_tensor or not operand.dims, operand, "a scalar has no dimensions")
    _check(all(size >= 0 for size in operand.dims), operand, "a dimension cannot be negative")
    known_bytes = math.prod(size for size in operand.dims if size) * operand.dtype.itemsize
    _check(known_bytes <= MAX_OPERAND_BYTES, operand, "NNAPI limits an operand to less than 4 GiB")

    scale, zero_point = operand.scale, operand.zero_point
    if operand.type in _ZERO_POINT_RANGES:
        low, high = _ZERO_POINT_RANGES[operand.type]
        _check(0 < scale < math.inf, operand, f"scale must be positive and finite, not {scale}")
        _check(low <= zero_point <= high, operand, f"zero_point must be in [{low}, {high}], not {zero_point}")
    elif operand.type == OperandType.TENSOR_INT32:  # A bias has a scale; other integers have none.
        _check(0 <= scale < math.inf, operand, f"scale must be finite and not negative, not {scale}")
        _check(-(2**31) <= zero_point < 2**31, operand, f"zero_point must fit 32 bits, not {zero_point}")
    else:
        _check(scale == 0, operand, f"scale must be 0, not {scale}")
        _check(zero_point == 0, operand, f"zero_point must be 0, not {zero_point}")


def check_channel_scales(operand: Operand, channels: ChannelScales) -> None:
    """Check that the per-channel scales are valid for `operand`."""
    is_per_channel = operand.type == OperandType.TENSOR_QUANT8_SYMM_PER_CHANNEL
    _check(is_per_channel, operand, "only TENSOR_QUANT8_SYMM_PER_CHANNEL takes per-channel scales")
    _check(0 <= channels.dim < len(operand.dims), operand, f"channel dimension {channels.dim} is out of range")
    size = operand.dims[channels.dim]
    _check(size > 0, operand, f"the size of the channel dimension, {channels.dim}, must be known")
    _check(len(channels.scales) == size, operand, f"{size} channels, but {len(channels.scales)} scales")
    for scale in channels.scales:
        _check(0 < scale < math.inf, operand, f"every channel's scale must be positive and finite, not {scale}")


def make_constant_value(operand: Operand, value: object) -> NDArray[Any]:
    """Return a copy of `value`, with the operand's dtype and shape."""
    _check(operand.type != OperandType.MODEL, operand, "a MODEL operand takes its value from set_operand_model")
    _check(operand.has_known_shape, operand, "a constant's dimensions must all be known")
    data = _as_buffer(operand, value)
    _check(data.nbytes == operand.nbytes, operand, f"value must have {operand.nbytes} bytes, not {data.nbytes}")
    raw_bytes = np.frombuffer(data.tobytes(), np.uint8)
    if operand.dtype == np.bool_:  # Any non-zero byte is true, and kernels require 1.
        raw_bytes = np.minimum(raw_bytes, 1)
    return raw_bytes.view(operand.dtype).reshape(operand.dims)


def _as_buffer(operand: Operand, value: object) -> memoryview:
    if isinstance(value, bytes | bytearray | memoryview):
        return memoryview(value)
    if isinstance(value, np.ndarray | np.generic):
        _check(value.dtype == operand.dtype, operand, f"value must be {operand.dtype}, not {value.dtype}")
        return np.asarray(value).data
    return _convert_python_numbers(operand, value).data


def _convert_python_numbers(operand: Operand, value: object) -> NDArray[Any]:
    """Convert Python numbers to the operand's dtype. Only float precision may be lost."""
    conversion_error = InvalidModelError(
        f"{operand}: value of type {type(value).__name__} is not convertible to {operand.dtype}"
    )
    try:
        numbers = np.asarray(value)
    except ValueError as error:
        raise conversion_error from error
    if numbers.dtype.kind not in "biuf":
        raise conversion_error
    with np.errstate(all="ignore"):
        converted = numbers.astype(operand.dtype)
    if operand.dtype.kind == "f":
        is_lossless = np.array_equal(np.isfinite(converted), np.isfinite(numbers))
    else:
        is_lossless = np.array_equal(converted, numbers)
    if not is_lossless:
        raise conversion_error
    return converted
