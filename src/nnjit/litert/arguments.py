"""Conversion and validation of arguments, accepting whatever LiteRT's bindings accept."""

import mmap
import operator
import os
from collections.abc import Sequence
from typing import Any, SupportsIndex

import numpy as np

from nnjit.ir import Array, Shape
from nnjit.litert.errors import make_runtime_error, make_type_error, make_value_error
from nnjit.support.snapshot import Snapshot

type ModelPath = str | bytes | os.PathLike[str] | os.PathLike[bytes]


def convert_index(index: SupportsIndex, parameter: str) -> int:
    """Return `index` as an int. NumPy integers and 0-d integer arrays are indices too."""
    try:
        return operator.index(index)
    except TypeError:
        raise make_type_error(f"{parameter} must be an integer, not {index!r}") from None


def check_index(index: SupportsIndex, count: int, parameter: str) -> int:
    """Return `index` as an int in `range(count)`."""
    index = convert_index(index, parameter)
    if not 0 <= index < count:
        raise make_value_error(f"{parameter} {index} is out of range [0, {count})")
    return index


def convert_shape(tensor_size: Any) -> Shape:
    """Return `tensor_size` as a shape. Fractional dimensions are truncated, as in LiteRT."""
    if type(tensor_size) in (tuple, list):  # the common case, without NumPy
        for size in tensor_size:
            if type(size) is not int or not 0 <= size < 2**31:
                break
        else:
            return tuple(tensor_size)
    try:
        dimensions = np.array(tensor_size, np.float64)
        if dimensions.ndim == 1 and (abs(dimensions) < 2**31).all():
            return tuple(map(int, dimensions))
    except TypeError, ValueError, OverflowError:
        pass
    raise make_value_error(f"tensor_size must be a sequence of integers below 2**31, not {tensor_size!r}")


def check_resized_shape(subject: str, shape: Shape, declared: Sequence[int], strict: bool) -> None:
    """`declared` has -1 for each dynamic size. With `strict`, only those sizes may differ."""
    if min(shape, default=0) < 0:
        problem = "dimensions must not be negative"
    elif strict and (
        len(shape) != len(declared) or any(size not in (-1, n) for size, n in zip(declared, shape, strict=True))
    ):
        problem = f"strict=True and the shape signature is {list(declared)}"
    else:
        return
    raise make_runtime_error(f"cannot resize {subject} to {list(shape)}: {problem}")


def convert_array(value: object, is_string: bool) -> Array:
    """Return `value` as an array for a numeric tensor or, if `is_string`, for a string tensor."""
    if is_string and isinstance(value, np.ndarray) and value.dtype.kind == "S" and not value.ndim:
        value = value.tobytes()  # LiteRT copies a scalar's whole buffer; NumPy's item() drops trailing NULs
    try:
        return np.asarray(value, object if is_string and isinstance(value, bytes | str | list | tuple) else None)
    except (TypeError, ValueError) as error:
        raise make_value_error(f"cannot convert a {type(value).__name__} to an array: {error}") from error


def open_model(model_path: ModelPath | None, model_content: bytes | None) -> Snapshot:
    if not isinstance(model_path, str | bytes | os.PathLike | None):
        raise make_type_error(
            f"model_path must be a path, not {type(model_path).__name__}; pass a model's bytes as model_content"
        )
    if not isinstance(model_content, bytes | bytearray | memoryview | mmap.mmap | None):
        raise make_type_error(f"model_content must be bytes, not {type(model_content).__name__}")
    if model_content and not model_path:
        return Snapshot(bytes(model_content))
    if model_content or not model_path:
        raise make_value_error("exactly one of model_path and model_content must be given")
    path = os.fsdecode(model_path)
    if "\0" in path:
        raise make_value_error("model_path contains a NUL byte; pass a model's bytes as model_content")
    try:
        return Snapshot.from_file(path)
    except OSError as error:
        raise make_value_error(f"cannot read model_path {path!r}: {error.strerror}") from error
