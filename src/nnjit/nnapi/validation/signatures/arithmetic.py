"""Signatures of elementwise operations, reductions and normalisations."""

from nnjit.nnapi.enums import OperandType
from nnjit.nnapi.graph import TENSOR_TYPES
from nnjit.nnapi.validation import rules
from nnjit.nnapi.validation.signature import Param, Signature, Types, make_overloads, make_params
from nnjit.nnapi.validation.signatures.common import (
    ACTIVATION,
    AXIS,
    BOOL,
    BOOLS,
    FLOATS,
    INPUT,
    INPUT_UP_TO_4D,
    INT32,
    LAST_AXIS,
    NCHW,
    NUMBERS,
    PER_CHANNEL8,
    QUANT8,
    REALS,
    SYMMETRIC8,
    TENSOR_BOOL8,
    TENSOR_INT32,
    UNSIGNED8,
    get_float_scalar_type,
    make_same_scale_signature,
)

_UNARY = make_overloads([INPUT])
_UNARY_UP_TO_4D = make_overloads([INPUT_UP_TO_4D])
_BINARY = make_overloads(make_params("left right"))
_FUSED_BINARY = make_overloads([Param("left", max_rank=4), Param("right", max_rank=4), ACTIVATION])
_REDUCTION = make_overloads([INPUT_UP_TO_4D, Param("axes", TENSOR_INT32), Param("keep_dims", BOOL)])
_CONVERTIBLE = FLOATS | {TENSOR_INT32, UNSIGNED8}


def _get_cast_target_types(main: OperandType) -> OperandType | Types:
    """Return the output types of CAST. Four types convert to one another, and any other is only copied."""
    return _CONVERTIBLE if main in _CONVERTIBLE else main


SIGNATURES = {
    "ADD SUB": Signature(NUMBERS, _FUSED_BINARY),
    "MUL": Signature(NUMBERS, _FUSED_BINARY, rules=[rules.check_output_scale_exceeds_product]),
    "DIV": Signature(FLOATS | {TENSOR_INT32}, _FUSED_BINARY),
    "MAXIMUM MINIMUM": Signature(NUMBERS, _BINARY),
    "POW": Signature(FLOATS, _BINARY),
    "PRELU": Signature(REALS, make_overloads(make_params("input alpha"))),
    "EQUAL NOT_EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL": Signature(
        NUMBERS | BOOLS, _BINARY, make_overloads([Param("output", TENSOR_BOOL8)])
    ),
    "LOGICAL_AND LOGICAL_OR": Signature(BOOLS, _BINARY),
    "LOGICAL_NOT": Signature(BOOLS, _UNARY),
    "SELECT": Signature(NUMBERS, make_overloads([Param("condition", TENSOR_BOOL8), *make_params("if_true if_false")])),
    "ABS NEG": Signature(FLOATS | {TENSOR_INT32}, _UNARY),
    "EXP LOG SIN SQRT": Signature(FLOATS, _UNARY),
    "RSQRT HARD_SWISH": Signature(REALS, _UNARY),
    "FLOOR": Signature(FLOATS, _UNARY_UP_TO_4D),
    "RELU RELU1 RELU6 LOGISTIC TANH": Signature(REALS, _UNARY_UP_TO_4D),
    "ELU": Signature(FLOATS, make_overloads([INPUT, Param("alpha", get_float_scalar_type)])),
    "CAST": Signature(
        TENSOR_TYPES - {PER_CHANNEL8},
        _UNARY,
        make_overloads([Param("output", _get_cast_target_types)]),
        [rules.check_same_dimensions],
    ),
    "QUANTIZE": Signature(FLOATS, _UNARY, make_overloads([Param("output", QUANT8)])),
    "DEQUANTIZE": Signature(
        QUANT8 | {SYMMETRIC8, PER_CHANNEL8}, _UNARY_UP_TO_4D, make_overloads([Param("output", FLOATS)])
    ),
    "REDUCE_SUM REDUCE_PROD": Signature(FLOATS, _REDUCTION),
    "REDUCE_MAX REDUCE_MIN": make_same_scale_signature(REALS, _REDUCTION),
    "REDUCE_ALL REDUCE_ANY": Signature(BOOLS, _REDUCTION),
    "MEAN": make_same_scale_signature(
        REALS, make_overloads([INPUT_UP_TO_4D, Param("axes", TENSOR_INT32), Param("keep_dims", INT32)])
    ),
    "ARGMAX ARGMIN": Signature(NUMBERS, make_overloads([INPUT, AXIS]), make_overloads([Param("output", TENSOR_INT32)])),
    "SOFTMAX": Signature(REALS, make_overloads([INPUT_UP_TO_4D, Param("beta", get_float_scalar_type)], [LAST_AXIS])),
    "LOG_SOFTMAX": Signature(FLOATS, make_overloads([INPUT, Param("beta", get_float_scalar_type), AXIS])),
    "L2_NORMALIZATION": Signature(REALS, make_overloads([INPUT_UP_TO_4D], [LAST_AXIS])),
    "INSTANCE_NORMALIZATION": Signature(
        FLOATS, make_overloads([INPUT, *make_params("gamma beta epsilon", get_float_scalar_type), NCHW])
    ),
    "LOCAL_RESPONSE_NORMALIZATION": Signature(
        FLOATS,
        make_overloads(
            [INPUT_UP_TO_4D, Param("radius", INT32), *make_params("bias alpha beta", get_float_scalar_type)],
            [LAST_AXIS],
        ),
    ),
}
