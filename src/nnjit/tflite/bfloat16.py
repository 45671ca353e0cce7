"""bfloat16 tensors. Inside a model they are float32 with the low 16 bits cleared."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from nnjit import prims
from nnjit.ir import FLOAT32, UINT32, DType, Value
from nnjit.ir.program import Operator, Program, Tracer
from nnjit.prims import X
from nnjit.support.errors import UnsupportedError
from nnjit.tflite.records import TensorRecord

_STORAGE_DTYPE = np.dtype(np.uint16)
_QUIET_NAN_BIT = 0x400000  # Keeps a NaN from becoming infinity when its low bits are dropped.


def get_numpy_dtype() -> DType:
    """Return `ml_dtypes.bfloat16`, which LiteRT's Interpreter also uses. NumPy has no bfloat16."""
    try:
        import ml_dtypes
    except ImportError as error:
        raise UnsupportedError(
            "bfloat16 inputs and outputs need the ml-dtypes package: pip install ml-dtypes"
        ) from error
    dtype: DType = np.dtype(ml_dtypes.bfloat16)
    return dtype


@prims.fused
def round_to_bfloat16(x: X) -> X:
    """Round float32 to the nearest bfloat16 value, with ties to even."""
    bits = x.bitcast(UINT32)
    nearest = prims.select(x.equal(x), bits + 0x7FFF + ((bits >> 16) & 1), bits | _QUIET_NAN_BIT)
    return (nearest & 0xFFFF0000).bitcast(x.dtype)


def add_boundary_casts(program: Program, records: Sequence[TensorRecord]) -> Program:
    """Give bfloat16 inputs and outputs their real dtype, with casts to and from the float32 tensors inside."""
    boundary_tensors = [
        tensor for tensor in dict.fromkeys(program.inputs + program.outputs) if records[tensor].type == "bfloat16"
    ]
    if not boundary_tensors:
        return program
    float32_aliases = {tensor: len(program.tensors) + offset for offset, tensor in enumerate(boundary_tensors)}
    tensors = [*program.tensors, *(program.tensors[tensor] for tensor in boundary_tensors)]
    for tensor in boundary_tensors:
        tensors[tensor] = dataclasses.replace(tensors[tensor], dtype=get_numpy_dtype(), data=None)
    inner_operators = [
        dataclasses.replace(
            operator,
            inputs=tuple(None if tensor is None else float32_aliases.get(tensor, tensor) for tensor in operator.inputs),
            outputs=tuple(float32_aliases.get(tensor, tensor) for tensor in operator.outputs),
        )
        for operator in program.operators
    ]
    input_casts = [
        Operator("CAST", 0, (tensor,), (float32_aliases[tensor],), lower=_widen_to_float32)
        for tensor in boundary_tensors
        if tensor in program.inputs
    ]
    output_casts = [
        Operator("CAST", len(inner_operators), (float32_aliases[tensor],), (tensor,), lower=_narrow_to_bfloat16)
        for tensor in boundary_tensors
        if tensor not in program.inputs
    ]
    return dataclasses.replace(program, tensors=tensors, operators=[*input_casts, *inner_operators, *output_casts])


def _widen_to_float32(_: Tracer, values: Sequence[Value | None]) -> list[Value]:
    return [
        (prims.reinterpret(x, _STORAGE_DTYPE, x.shape).cast(UINT32) << 16).bitcast(FLOAT32)
        for x in values
        if x is not None
    ]


def _narrow_to_bfloat16(_: Tracer, values: Sequence[Value | None]) -> list[Value]:
    upper_halves = [(x.bitcast(UINT32) >> 16).cast(_STORAGE_DTYPE) for x in values if x is not None]
    return [prims.reinterpret(x, get_numpy_dtype(), x.shape) for x in upper_halves]
