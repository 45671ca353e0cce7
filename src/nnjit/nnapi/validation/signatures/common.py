"""The types, type rules and parameters that many signatures share."""

from functools import partial

from nnjit.nnapi.enums import OperandType
from nnjit.nnapi.validation.rules import check_same_quantization
from nnjit.nnapi.validation.signature import Param, Signature, TypeRule, Types

BOOL = OperandType.BOOL
INT32 = OperandType.INT32
FLOAT32 = OperandType.FLOAT32
MODEL = OperandType.MODEL
TENSOR_BOOL8 = OperandType.TENSOR_BOOL8
TENSOR_INT32 = OperandType.TENSOR_INT32
UNSIGNED8 = OperandType.TENSOR_QUANT8_ASYMM
SIGNED8 = OperandType.TENSOR_QUANT8_ASYMM_SIGNED
SYMMETRIC8 = OperandType.TENSOR_QUANT8_SYMM
PER_CHANNEL8 = OperandType.TENSOR_QUANT8_SYMM_PER_CHANNEL
UNSIGNED16 = OperandType.TENSOR_QUANT16_ASYMM
SYMMETRIC16 = OperandType.TENSOR_QUANT16_SYMM

FLOATS: Types = frozenset({OperandType.TENSOR_FLOAT32, OperandType.TENSOR_FLOAT16})
QUANT8: Types = frozenset({UNSIGNED8, SIGNED8})
BOOLS: Types = frozenset({TENSOR_BOOL8})
REALS = FLOATS | QUANT8
NUMBERS = REALS | {TENSOR_INT32}

INPUT = Param("input")
INPUT_UP_TO_4D = Param("input", max_rank=4)
ACTIVATION = Param("activation", INT32)
AXIS = Param("axis", INT32)
LAST_AXIS = Param("axis", INT32, default=-1)
NCHW = Param("nchw", BOOL, default=False)

make_same_scale_signature = partial(Signature, late_rules=[check_same_quantization])
"""For operations that select or average stored values, and so must preserve the scale and the zero point."""


def get_float_scalar_type(main: OperandType) -> OperandType:
    """Return the scalar type of float options: FLOAT16 with float16 tensors, and otherwise FLOAT32."""
    return OperandType.FLOAT16 if main == OperandType.TENSOR_FLOAT16 else FLOAT32


def get_element_scalar_type(main: OperandType) -> OperandType:
    """Return the scalar type that holds one element of the `main` type."""
    return get_float_scalar_type(main) if main in FLOATS else INT32


def make_quantized_type_rule(quantized_type: OperandType) -> TypeRule:
    """Return a rule that selects `quantized_type` if the main type is quantised, and otherwise the main type."""
    return lambda main: main if main in FLOATS else quantized_type
