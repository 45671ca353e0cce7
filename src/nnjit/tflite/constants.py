"""Decodes the stored bytes of a constant tensor."""

import math
from itertools import pairwise

import numpy as np

from nnjit.ir.packed import PackedIntegers
from nnjit.support.errors import InvalidModelError
from nnjit.tflite.records import DimensionRecord, SparsityRecord, TensorRecord

PACKED_BITS = {"int4": 4, "uint4": 4, "int2": 2}
"""Types with several elements to a byte, the first in the lowest bits."""

FLOAT8_FORMATS = {"float8_e4m3fn": (4, 3), "float8_e5m2": (5, 2)}
_UNPACKED_DTYPES = {
    "int4": "int8",
    "int2": "int8",
    "uint4": "uint8",
    "bfloat16": "float32",
    "float8_e4m3fn": "float32",
    "float8_e5m2": "float32",
    "string": "object",
    "resource": "int32",
}


def get_numpy_dtype(tensor_type: str) -> np.dtype:
    """Return a dtype that represents every value of a tensor type. A string is a `bytes` object."""
    return np.dtype(_UNPACKED_DTYPES.get(tensor_type, tensor_type))


def decode(tensor: TensorRecord) -> np.ndarray:
    """Return the elements as a read-only array. It is a view of the stored bytes if they need no conversion."""
    assert tensor.data is not None
    if tensor.sparsity:
        positions = _locate_sparse_values(tensor.shape, tensor.sparsity)
        elements = np.zeros(math.prod(tensor.shape), get_numpy_dtype(tensor.type))
        elements[positions] = _decode_elements(tensor.type, tensor.data, positions.size)
    else:
        elements = _decode_elements(tensor.type, tensor.data, math.prod(tensor.shape))
    elements.flags.writeable = False
    return elements.reshape(tensor.shape)


def is_kept_packed(tensor: TensorRecord) -> bool:
    """Return whether `decode_lazily` leaves the elements in the file."""
    is_packed = tensor.type in PACKED_BITS and tensor.data is not None and not tensor.sparsity
    return is_packed and len(tensor.shape) > 1 and 0 not in tensor.shape


def decode_lazily(tensor: TensorRecord) -> np.ndarray | PackedIntegers:
    assert tensor.data is not None
    return _view_packed_integers(tensor.type, tensor.data, tensor.shape) if is_kept_packed(tensor) else decode(tensor)


def _view_packed_integers(tensor_type: str, data: np.ndarray, shape: tuple[int, ...]) -> PackedIntegers:
    bits, count = PACKED_BITS[tensor_type], math.prod(shape)
    return PackedIntegers(_take_bytes(data, -(-count * bits // 8), count), bits, get_numpy_dtype(tensor_type), shape)


def _decode_elements(tensor_type: str, data: np.ndarray, count: int) -> np.ndarray:
    if tensor_type == "string":
        return unpack_strings(data, count)
    if tensor_type in PACKED_BITS:
        return np.asarray(_view_packed_integers(tensor_type, data, (count,)))
    if tensor_type == "bfloat16":
        return (_take_bytes(data, 2 * count, count).view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    if tensor_type in FLOAT8_FORMATS:
        return np.asarray(_list_float8_values(*FLOAT8_FORMATS[tensor_type]).take(_take_bytes(data, count, count)))
    if tensor_type == "bool":
        return _take_bytes(data, count, count).astype(bool)
    dtype = get_numpy_dtype(tensor_type)
    return _take_bytes(data, count * dtype.itemsize, count).view(dtype)


def _take_bytes(data: np.ndarray, size: int, count: int) -> np.ndarray:
    if data.size < size:
        raise InvalidModelError(f"{count} elements need {size} bytes, but the buffer has {data.size}")
    return data[:size]


def _list_float8_values(exponent_bits: int, fraction_bits: int) -> np.ndarray:
    """Return the value of each of the 256 bit patterns."""
    exponent, fraction = np.divmod(np.arange(128), 2**fraction_bits)
    bias = 2 ** (exponent_bits - 1) - 1
    values = np.ldexp((exponent > 0) + fraction / 2**fraction_bits, np.maximum(exponent, 1) - bias)
    if exponent_bits == 5:
        values[124:] = [np.inf, np.nan, np.nan, np.nan]
    else:
        values[127] = np.nan
    return np.concatenate([values, -values]).astype(np.float32)


def unpack_strings(data: np.ndarray, count: int) -> np.ndarray:
    """The buffer has the string count, `count + 1` offsets, and then the bytes of the strings."""
    header = _take_bytes(data, 4 * (count + 2), count).view("<i4").astype(np.int64)
    bounds = header[1:]
    if header[0] != count or bounds[0] < 0 or bounds[-1] > data.size or np.any(np.diff(bounds) < 0):
        raise InvalidModelError(f"the buffer of {data.size} bytes does not hold {count} strings")
    strings = np.empty(count, object)
    strings[:] = [data[start:end].tobytes() for start, end in pairwise(bounds)]
    return strings


def pack_strings(strings: np.ndarray) -> np.ndarray:
    items = strings.ravel().tolist()
    bounds = np.cumsum([4 * (len(items) + 2), *map(len, items)])
    return np.frombuffer(np.array([len(items), *bounds], "<i4").tobytes() + b"".join(items), np.uint8)


def _locate_sparse_values(shape: tuple[int, ...], sparsity: SparsityRecord) -> np.ndarray:
    """Return the index of each stored value in the flattened dense tensor."""
    positions = np.zeros(1, np.int64)
    for level, (extent, stride) in zip(sparsity.dimensions, _list_sparse_levels(shape, sparsity), strict=True):
        if level.indices is not None:
            counts, indices = _read_compressed_level(level, positions.size, extent)
            positions = np.repeat(positions, counts) + indices * stride
        elif level.dense_size == extent:
            positions = np.add.outer(positions, np.arange(extent) * stride).ravel()
        else:
            raise InvalidModelError(f"a dense level of the sparse form has size {level.dense_size}, not {extent}")
    return positions


def _list_sparse_levels(shape: tuple[int, ...], sparsity: SparsityRecord) -> list[tuple[int, int]]:
    """Return the extent and the stride of each level. Levels past the tensor's rank index within a block."""
    order, block_map, rank = sparsity.traversal_order, sparsity.block_map, len(shape)
    if sorted(order) != list(range(rank + len(block_map))) or len(order) != len(sparsity.dimensions):
        raise InvalidModelError(
            f"{len(sparsity.dimensions)} sparse levels, traversal order {list(order)} and block map"
            f" {list(block_map)} do not fit the shape {list(shape)}"
        )
    levels = [(size, math.prod(shape[axis + 1 :])) for axis, size in enumerate(shape)]
    for number, axis in enumerate(block_map):
        block = sparsity.dimensions[order.index(rank + number)].dense_size
        if not 0 <= axis < rank or block <= 0 or levels[axis][0] % block:
            raise InvalidModelError(f"sparse blocks of {block} along dimension {axis} do not fit {list(shape)}")
        extent, stride = levels[axis]
        levels[axis] = (extent // block, stride * block)
        levels.append((block, stride))
    return [levels[axis] for axis in order]


def _read_compressed_level(level: DimensionRecord, parent_count: int, extent: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the child count of each parent, and the index of each child."""
    assert level.segments is not None and level.indices is not None
    segments, indices = level.segments.astype(np.int64), level.indices.astype(np.int64)
    counts = np.diff(segments)
    if segments.size != parent_count + 1 or segments[0] != 0 or segments[-1] > indices.size:
        raise InvalidModelError(
            f"{segments.size} sparse segments do not divide {indices.size} indices among {parent_count} rows"
        )
    indices = indices[: segments[-1]]
    if np.any((counts < 0) | (counts > extent)) or np.any((indices < 0) | (indices >= extent)):
        raise InvalidModelError(f"a sparse index is out of range for a dimension of size {extent}")
    return counts, indices
