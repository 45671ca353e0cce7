"""The dictionaries in which LiteRT's Interpreter describes tensors and operators."""

import importlib.util
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnjit.ir import Array, DType, Shape
from nnjit.tflite import bfloat16, constants
from nnjit.tflite.codes import TENSOR_TYPES
from nnjit.tflite.records import OMITTED, AffineRecord, BlockwiseRecord, SparsityRecord, SubgraphRecord, TensorRecord

_OPAQUE_TYPES = {"string": np.bytes_, "resource": np.object_, "variant": np.object_}


def get_array_dtype(record: TensorRecord) -> DType:
    """Return the dtype of the arrays that `set_tensor` takes and `get_tensor` returns."""
    if record.type == "bfloat16" and importlib.util.find_spec("ml_dtypes"):
        return bfloat16.get_numpy_dtype()
    return constants.get_numpy_dtype(record.type)


def _get_scalar_type(record: TensorRecord) -> type:
    if record.type in _OPAQUE_TYPES or record.type not in TENSOR_TYPES:
        return _OPAQUE_TYPES.get(record.type, np.void)
    return get_array_dtype(record).type


def get_tensor_details(records: Sequence[TensorRecord], index: int, shape: Shape) -> dict[str, Any]:
    record = records[index]
    affine = record.quantization
    per_tensor = (0.0, 0)
    if isinstance(affine, AffineRecord) and affine.scales.size == 1:
        per_tensor = (affine.scales.item(), affine.zero_points.item())
    has_signature = record.data is None and record.shape_signature
    return {
        "name": record.name,
        "index": index,
        "shape": _to_int32(shape),
        "shape_signature": _to_int32(record.shape_signature if has_signature else shape),
        "dtype": _get_scalar_type(record),
        "quantization": per_tensor,
        "quantization_parameters": _get_quantization_parameters(records, record),
        "sparsity_parameters": _get_sparsity_parameters(record.sparsity) if record.sparsity else {},
    }


def compress_zero_points(details: dict[str, Any]) -> None:
    """Reduce equal per-channel zero points to one, as `experimental_compress_quantization_zero_points` does."""
    parameters = details["quantization_parameters"]
    if not parameters["block_size"] and len(set(parameters["zero_points"])) == 1:
        parameters["zero_points"] = parameters["zero_points"][:1]


def get_operator_details(subgraph: SubgraphRecord, index: int) -> dict[str, Any]:
    operator, tensors = subgraph.operators[index], subgraph.tensors
    return {
        "index": index,
        "op_name": operator.name,
        "inputs": _to_int32(operator.inputs),
        "outputs": _to_int32(operator.outputs),
        "operand_types": [_get_scalar_type(tensors[tensor]) for tensor in operator.inputs if tensor != OMITTED],
        "result_types": [_get_scalar_type(tensors[tensor]) for tensor in operator.outputs],
    }


def _get_quantization_parameters(records: Sequence[TensorRecord], record: TensorRecord) -> dict[str, Any]:
    scales, zero_points, axis, block_size = np.empty(0, np.float32), _to_int32(()), 0, 0
    match record.quantization:
        case AffineRecord() as affine:
            scales, zero_points, axis = affine.scales.copy(), _to_int32(affine.zero_points), affine.axis
        case BlockwiseRecord() as blocks:
            block_size = blocks.block_size
            if records[blocks.scales].data is not None:
                scales = constants.decode(records[blocks.scales]).flatten()
            if blocks.zero_points != OMITTED and records[blocks.zero_points].data is not None:
                zero_points = _to_int32(constants.decode(records[blocks.zero_points]).ravel())
    return {"scales": scales, "zero_points": zero_points, "quantized_dimension": axis, "block_size": block_size}


def _get_sparsity_parameters(sparsity: SparsityRecord) -> dict[str, Any]:
    details: dict[str, Any] = {"traversal_order": _to_int32(sparsity.traversal_order)}
    if sparsity.block_map:
        details["block_map"] = _to_int32(sparsity.block_map)
    details["dim_metadata"] = [
        {"format": 0, "dense_size": level.dense_size}
        if level.segments is None or level.indices is None
        else {"format": 1, "array_segments": _to_int32(level.segments), "array_indices": _to_int32(level.indices)}
        for level in sparsity.dimensions
    ]
    return details


def _to_int32(values: Sequence[int] | Array) -> Array:
    return np.array(values).astype(np.int32)
