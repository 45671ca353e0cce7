"""A drop-in replacement for LiteRT's TensorBuffer."""

import math
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from nnjit.dispatch.host import copy_array
from nnjit.ir import Array, DType, Shape
from nnjit.litert.arguments import convert_index
from nnjit.litert.errors import add_exception_base, make_runtime_error, make_value_error

_REINTERPRETABLE_DTYPES = frozenset(
    ["bool", "uint8", "int8", "int32", "int64", "float16", "float32", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
)
"""As in LiteRT, any buffer can be written and read as these types. Others must be the buffer's own."""


class TensorBuffer:
    """The memory of one tensor. A run reads and writes it directly."""

    def __init__(self, capsule: Array, environment: object = None) -> None:
        """`capsule` is a C-contiguous array. Use `create_from_host_memory`, or a method of `CompiledModel`."""
        self._array = capsule
        self._type: tuple[DType, Shape] | None = capsule.dtype, capsule.shape  # None once destroyed

    @classmethod
    def create_from_host_memory(cls, data_array: Array) -> Self:
        """Return a buffer that shares the array's memory, whatever its alignment."""
        _check_is_array(data_array)
        if not _is_reinterpretable(dtype := data_array.dtype) and not (dtype.kind in "iufc" and dtype.isnative):
            raise make_value_error(f"data_array has the unsupported dtype {dtype}")
        if not data_array.flags.c_contiguous:
            raise make_value_error(f"data_array must be C-contiguous, but has strides {data_array.strides}")
        return cls(data_array.view(np.ndarray))

    @property
    def capsule(self) -> Array:
        """The buffer's array. LiteRT returns a pointer for C++ code instead."""
        return get_array(self)

    def write(self, data_array: Array) -> None:
        """Copy the array's bytes to the start of the buffer. Nothing is converted."""
        array = self._array
        if type(data_array) is np.ndarray and (data_array.dtype, data_array.shape) == self._type:
            array[...] = data_array
            return
        _check_is_array(data_array)
        view_buffer(self, self._check_dtype(data_array.dtype), data_array.shape, "data_array")[...] = data_array

    def read(self, num_elements: int | Shape, output_dtype: DTypeLike) -> Array:
        """Return a copy of the first elements. Nothing is converted."""
        array = self._array
        if array.size == num_elements and array.dtype.type is output_dtype and self._type:
            return copy_array(array.ravel())
        shape = tuple(convert_index(size, "num_elements") for size in np.ravel(num_elements))
        if min(shape, default=0) < 0:
            raise make_value_error(f"num_elements must not be negative, but is {num_elements}")
        return copy_array(view_buffer(self, self._check_dtype(output_dtype), shape, "num_elements"))

    def get_tensor_details(self) -> dict[str, Any]:
        array = get_array(self)
        return {"dtype": format_dtype(array.dtype), "shape": list(array.shape)}

    def destroy(self) -> None:
        self._array, self._type = np.empty(0, np.uint8), None

    def _check_dtype(self, dtype_like: DTypeLike) -> DType:
        try:
            dtype = np.dtype(dtype_like)
        except TypeError:
            raise make_value_error(f"{dtype_like!r} is not a dtype") from None
        if dtype != get_array(self).dtype and not _is_reinterpretable(dtype):
            raise make_value_error(f"cannot access a TensorBuffer of {self._array.dtype} as {dtype}")
        return dtype


def get_array(buffer: TensorBuffer) -> Array:
    if buffer._type is None:
        raise add_exception_base(make_runtime_error("the TensorBuffer has been destroyed"), ValueError)
    return buffer._array


def view_buffer(buffer: TensorBuffer, dtype: DType, shape: Shape, subject: str) -> Array:
    """Return the start of the buffer's memory as an array of this type. `subject` names the caller in errors."""
    array = get_array(buffer)
    if (nbytes := math.prod(shape) * dtype.itemsize) > array.nbytes:
        raise make_runtime_error(
            f"{subject} needs {nbytes} bytes for {dtype}{list(shape)}, but the TensorBuffer has {array.nbytes}"
        )
    return array.reshape(-1).view(np.uint8)[:nbytes].view(dtype).reshape(shape)


def format_dtype(dtype: DType) -> str:
    return "string" if dtype.hasobject else dtype.name


def _is_reinterpretable(dtype: DType) -> bool:
    return dtype.isnative and dtype.name in _REINTERPRETABLE_DTYPES


def _check_is_array(data_array: object) -> None:
    if not isinstance(data_array, np.ndarray):
        raise make_value_error(f"data_array must be a NumPy array, not a {type(data_array).__name__}")
