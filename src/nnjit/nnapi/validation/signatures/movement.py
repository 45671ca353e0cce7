"""Signatures of the operations that move, select or create data, and of control flow."""

from nnjit.nnapi.enums import OperandType
from nnjit.nnapi.graph import TENSOR_TYPES
from nnjit.nnapi.validation import rules
from nnjit.nnapi.validation.signature import Param, Signature, make_overloads, make_params
from nnjit.nnapi.validation.signatures.common import (
    AXIS,
    FLOATS,
    INPUT,
    INPUT_UP_TO_4D,
    INT32,
    MODEL,
    NCHW,
    NUMBERS,
    REALS,
    TENSOR_BOOL8,
    TENSOR_INT32,
    UNSIGNED8,
    get_element_scalar_type,
    make_same_scale_signature,
)

_PADDINGS = Param("paddings", TENSOR_INT32)
_BLOCK_SHAPE = Param("block_shape", TENSOR_INT32)
_INTEGER_OUTPUT = make_overloads([Param("output", TENSOR_INT32)])
_VALUE_TYPES = frozenset(OperandType) - {MODEL}
_ARGUMENTS = Param("arguments", _VALUE_TYPES, is_repeated=True)
_RESULTS = make_overloads([Param("results", _VALUE_TYPES, is_repeated=True)])

SIGNATURES = {
    "RESHAPE": make_same_scale_signature(NUMBERS, make_overloads([INPUT_UP_TO_4D, Param("shape", TENSOR_INT32)])),
    "SQUEEZE": make_same_scale_signature(
        REALS, make_overloads([INPUT_UP_TO_4D, Param("axes", TENSOR_INT32, is_optional=True)])
    ),
    "EXPAND_DIMS": make_same_scale_signature(NUMBERS, make_overloads([INPUT, AXIS])),
    "TRANSPOSE": make_same_scale_signature(
        REALS, make_overloads([INPUT_UP_TO_4D, Param("permutation", TENSOR_INT32, is_optional=True)])
    ),
    "CHANNEL_SHUFFLE": make_same_scale_signature(REALS, make_overloads([INPUT_UP_TO_4D, Param("groups", INT32), AXIS])),
    "DEPTH_TO_SPACE SPACE_TO_DEPTH": make_same_scale_signature(
        REALS, make_overloads([INPUT, Param("block_size", INT32)], [NCHW])
    ),
    "BATCH_TO_SPACE_ND": make_same_scale_signature(REALS, make_overloads([INPUT, _BLOCK_SHAPE], [NCHW])),
    "SPACE_TO_BATCH_ND": make_same_scale_signature(REALS, make_overloads([INPUT, _BLOCK_SHAPE, _PADDINGS], [NCHW])),
    "CONCATENATION": Signature(REALS, make_overloads([Param("inputs", max_rank=4, is_repeated=True), AXIS])),
    "PACK": Signature(
        NUMBERS,
        make_overloads([AXIS, Param("inputs", is_repeated=True)]),
        rules=[rules.check_same_quantization, rules.check_pack_ranks],
    ),
    "SPLIT": make_same_scale_signature(
        NUMBERS,
        make_overloads([INPUT, AXIS, Param("count", INT32)]),
        make_overloads([Param("outputs", is_repeated=True)]),
    ),
    "SLICE": make_same_scale_signature(NUMBERS, make_overloads([INPUT, *make_params("begin size", TENSOR_INT32)])),
    "STRIDED_SLICE": make_same_scale_signature(
        REALS,
        make_overloads(
            [
                INPUT_UP_TO_4D,
                *make_params("begin end strides", TENSOR_INT32),
                *make_params("begin_mask end_mask shrink_axis_mask", INT32),
            ]
        ),
    ),
    "TILE": make_same_scale_signature(NUMBERS, make_overloads([INPUT, Param("multiples", TENSOR_INT32)])),
    "REVERSE": Signature(
        NUMBERS,
        make_overloads([INPUT, Param("axis", TENSOR_INT32)]),
        rules=[rules.make_input_shape_rule(1, (1,)), rules.check_same_quantization, rules.check_same_rank],
    ),
    "PAD": make_same_scale_signature(REALS, make_overloads([INPUT_UP_TO_4D, _PADDINGS])),
    "PAD_V2": make_same_scale_signature(
        REALS, make_overloads([INPUT_UP_TO_4D, _PADDINGS, Param("value", get_element_scalar_type)])
    ),
    "MIRROR_PAD": Signature(
        NUMBERS,
        make_overloads([INPUT, _PADDINGS, Param("mode", INT32)]),
        rules=[rules.check_paddings_shape, rules.check_same_quantization, rules.check_same_rank],
    ),
    "GATHER": make_same_scale_signature(NUMBERS, make_overloads([INPUT, AXIS, Param("indices", TENSOR_INT32)])),
    "EMBEDDING_LOOKUP": make_same_scale_signature(
        NUMBERS, make_overloads([Param("lookups", TENSOR_INT32), Param("values")])
    ),
    "HASHTABLE_LOOKUP": Signature(
        frozenset({OperandType.TENSOR_FLOAT32, TENSOR_INT32, UNSIGNED8}),
        make_overloads([*make_params("lookups keys", TENSOR_INT32), Param("values")]),
        make_overloads([Param("output"), Param("hits", UNSIGNED8)]),
        late_rules=[rules.check_first_output_quantization],
    ),
    "TOPK_V2": make_same_scale_signature(
        NUMBERS,
        make_overloads([INPUT, Param("k", INT32)]),
        make_overloads([Param("values"), Param("indices", TENSOR_INT32)]),
    ),
    "LSH_PROJECTION": Signature(
        FLOATS,
        make_overloads(
            [
                Param("hashes"),
                Param("input", FLOATS | {TENSOR_INT32, UNSIGNED8}),
                Param("weights", is_optional=True),
                Param("kind", INT32),
            ]
        ),
        _INTEGER_OUTPUT,
    ),
    "RANDOM_MULTINOMIAL": Signature(
        FLOATS,
        make_overloads([Param("logits"), Param("samples", INT32), Param("seeds", TENSOR_INT32)]),
        _INTEGER_OUTPUT,
    ),
    "FILL": Signature(
        FLOATS | {TENSOR_INT32}, make_overloads([Param("shape", TENSOR_INT32), Param("value", get_element_scalar_type)])
    ),
    "RANK": Signature(TENSOR_TYPES, make_overloads([INPUT]), make_overloads([Param("output", INT32)])),
    "IF": Signature(
        _VALUE_TYPES,
        make_overloads([Param("condition", TENSOR_BOOL8), *make_params("then_model else_model", MODEL)], [_ARGUMENTS]),
        _RESULTS,
        [rules.check_if_branches],
    ),
    "WHILE": Signature(
        _VALUE_TYPES,
        make_overloads([*make_params("condition_model body_model", MODEL), _ARGUMENTS]),
        _RESULTS,
        [rules.check_while_models],
    ),
}
