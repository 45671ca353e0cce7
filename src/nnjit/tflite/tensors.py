"""Converts tensor records to the runtime's TensorInfo."""

import numpy as np

from nnjit.ir import DType, TensorType
from nnjit.ir.program import Quantization, TensorInfo
from nnjit.ir.value import check_tensor_limits
from nnjit.support import limits
from nnjit.support.errors import Error, InvalidModelError
from nnjit.tflite import constants
from nnjit.tflite.codes import TENSOR_TYPES
from nnjit.tflite.records import AffineRecord, TensorRecord

_CONSTANT_ONLY_TYPES = {"float8_e4m3fn", "float8_e5m2"}
_SUPPORTED_TYPES = set(TENSOR_TYPES) - {"variant"}


def get_unsupported_reason(record: TensorRecord) -> str:
    """Return the reason that no operator can use the tensor, or "" if it is supported."""
    if record.type not in _SUPPORTED_TYPES:
        return f"{record.type} tensors"
    if record.type in _CONSTANT_ONLY_TYPES and record.data is None:
        return f"{record.type} tensors that are not constant"
    return record.unsupported


class TensorReader:
    """Describes the tensors of one model, and limits the total memory that unpacking them takes."""

    def __init__(self) -> None:
        self._unpacked_bytes = 0

    def describe(self, index: int, record: TensorRecord) -> TensorInfo:
        if get_unsupported_reason(record):
            return TensorInfo(record.name, np.dtype(np.void), record.shape, None, record.shape)
        try:
            return self._describe(record)
        except Error as error:
            raise error.add_context(f"tensor {index} ({record.name!r})") from None

    def _describe(self, record: TensorRecord) -> TensorInfo:
        dtype, shape = constants.get_numpy_dtype(record.type), record.shape
        tensor = TensorType(dtype, shape)
        is_small = 0 < tensor.nbytes <= 2**16 and len(shape) <= 8
        is_packed = constants.is_kept_packed(record)
        if is_packed:
            limits.RANK.check(len(shape), "a tensor")
        elif not is_small:  # Reading the limits for every tensor would slow down loading.
            check_tensor_limits(tensor)
        is_expanded = record.data is not None and tensor.nbytes > record.data.size and not is_packed
        if record.sparsity or record.is_variable or is_expanded:
            self._unpacked_bytes += tensor.nbytes
            limits.ARENA_BYTES.check(self._unpacked_bytes, "the model's variables and unpacked weights")
        data = None if record.data is None else constants.decode_lazily(record)
        return TensorInfo(
            record.name, dtype, _get_declared_shape(record), _read_quantization(record, dtype), shape, data
        )


def _get_declared_shape(record: TensorRecord) -> tuple[int | None, ...]:
    signature = record.shape_signature
    if len(signature) != len(record.shape):
        return record.shape
    return tuple(None if declared < 0 else size for declared, size in zip(signature, record.shape, strict=True))


def _read_quantization(record: TensorRecord, dtype: DType) -> Quantization | None:
    affine = record.quantization
    if not isinstance(affine, AffineRecord) or dtype.kind not in "iu":
        return None
    scales, zero_points = affine.scales.tolist(), affine.zero_points.tolist()
    if scales == [0]:  # Converters write scale 0 for a tensor that is not quantised.
        return None
    # Operators check the parameters that they use. Many never use them, such as those of a bias.
    if abs(zero_point := max(zero_points, key=abs)) >= 2**31:
        raise InvalidModelError(f"zero point {zero_point} does not fit in int32")
    return Quantization(tuple(scales), tuple(zero_points), affine.axis if len(scales) > 1 else 0)
