"""Signatures of convolutions, matrix multiplications, pooling and resizing."""

from collections.abc import Sequence

from nnjit.nnapi.enums import OperandType
from nnjit.nnapi.validation import rules
from nnjit.nnapi.validation.signature import Overload, Param, Signature, Types, make_overloads, make_params
from nnjit.nnapi.validation.signatures.common import (
    ACTIVATION,
    BOOL,
    FLOATS,
    INPUT,
    INPUT_UP_TO_4D,
    INT32,
    NCHW,
    PER_CHANNEL8,
    REALS,
    SIGNED8,
    TENSOR_INT32,
    get_float_scalar_type,
    make_quantized_type_rule,
    make_same_scale_signature,
)


def _get_filter_types(main: OperandType) -> OperandType | Types:
    return main if main in FLOATS else frozenset({main, PER_CHANNEL8})


_BIAS_TYPE = make_quantized_type_rule(TENSOR_INT32)
_BIAS = Param("bias", _BIAS_TYPE)
_CONV_TENSORS = [INPUT, Param("filter", _get_filter_types), _BIAS]
_CONV_TENSORS_4D = [Param("input", rank=4), Param("filter", _get_filter_types, rank=4), _BIAS]
_PADDING_SCHEME = Param("padding_scheme", INT32)
_PADDINGS = make_params("padding_left padding_right padding_top padding_bottom", INT32)
_STRIDES = make_params("stride_width stride_height", INT32)
_DILATIONS = [Param("dilation_width", INT32, default=1), Param("dilation_height", INT32, default=1)]
_RESIZE_FLAGS = [Param("align_corners", BOOL, default=False)], [Param("half_pixel_centers", BOOL, default=False)]


def _make_window_overloads(
    tensors: Sequence[Param], options: Sequence[Param], *optional_groups: Sequence[Param]
) -> list[Overload]:
    """Return the overloads with implicit padding, and those with explicit padding."""
    implicit = make_overloads([*tensors, _PADDING_SCHEME, *_STRIDES, *options], *optional_groups)
    explicit = make_overloads([*tensors, *_PADDINGS, *_STRIDES, *options], *optional_groups)
    return implicit + explicit


def _make_resize_overloads(required: Sequence[Param], *optional_groups: Sequence[Param]) -> list[Overload]:
    """Return the overloads that take an output size, and those that take scale factors."""
    by_size = make_overloads([INPUT, *make_params("width height", INT32), *required], *optional_groups)
    by_factor = make_overloads(
        [INPUT, *make_params("width_scale height_scale", get_float_scalar_type), *required], *optional_groups
    )
    return by_size + by_factor


_POOL = _make_window_overloads([INPUT], [*make_params("filter_width filter_height", INT32), ACTIVATION], [NCHW])

SIGNATURES = {
    "CONV_2D": Signature(
        REALS,
        _make_window_overloads(_CONV_TENSORS_4D, [ACTIVATION], [NCHW], _DILATIONS),
        rules=[rules.make_filter_axis_rule(0)],
    ),
    "DEPTHWISE_CONV_2D": Signature(
        REALS,
        _make_window_overloads(_CONV_TENSORS, [Param("multiplier", INT32), ACTIVATION], [NCHW], _DILATIONS),
        rules=[rules.make_filter_axis_rule(3)],
    ),
    "GROUPED_CONV_2D": Signature(
        REALS,
        _make_window_overloads(_CONV_TENSORS, [Param("groups", INT32), ACTIVATION, NCHW]),
        rules=[rules.make_filter_axis_rule(0)],
    ),
    "TRANSPOSE_CONV_2D": Signature(
        REALS,
        [
            (*_CONV_TENSORS, Param("output_shape", TENSOR_INT32), _PADDING_SCHEME, *_STRIDES, ACTIVATION, NCHW),
            (*_CONV_TENSORS, *_PADDINGS, *_STRIDES, ACTIVATION, NCHW),
        ],
        rules=[rules.make_filter_axis_rule(0)],
    ),
    "FULLY_CONNECTED": Signature(
        REALS,
        make_overloads([INPUT_UP_TO_4D, Param("weights", rank=2), Param("bias", _BIAS_TYPE, rank=1), ACTIVATION]),
        rules=[rules.check_fully_connected_shapes],
    ),
    "BATCH_MATMUL": Signature(
        FLOATS | {SIGNED8, TENSOR_INT32},
        make_overloads([*make_params("left right"), *make_params("adjoint_left adjoint_right", BOOL)]),
    ),
    "AVERAGE_POOL_2D MAX_POOL_2D": make_same_scale_signature(REALS, _POOL),
    "L2_POOL_2D": Signature(FLOATS, _POOL),
    "RESIZE_BILINEAR": make_same_scale_signature(REALS, _make_resize_overloads([], [NCHW], *_RESIZE_FLAGS)),
    "RESIZE_NEAREST_NEIGHBOR": make_same_scale_signature(REALS, _make_resize_overloads([NCHW], *_RESIZE_FLAGS)),
}
