"""The float32 arithmetic that recurrent layers share."""

import enum
from collections.abc import Sequence

from nnjit import prims
from nnjit.ir import FLOAT32, INT8, INT32, UINT8, Value
from nnjit.ir.program import Quantization
from nnjit.ops.dynamic_range import as_signed_weights, quantize_rows, quantized_matmul
from nnjit.ops.quantization import Activation, Tensor, apply_activation
from nnjit.ops.recurrent.integer_arithmetic import get_row_scales, get_weight_scale
from nnjit.support.errors import InvalidModelError

WEIGHT_TYPES = (FLOAT32, INT8, UINT8)


class RecurrentActivation(enum.Enum):
    """The activation of a recurrent layer. Both formats use these codes."""

    NONE = 0
    RELU = 1
    RELU1 = 2
    RELU6 = 3
    TANH = 4
    SIGN_BIT = 5
    SIGMOID = 6

    @classmethod
    def from_code(cls, code: int) -> RecurrentActivation:
        if not 0 <= code < len(cls):
            raise InvalidModelError(f"activation must be in [0, {len(cls) - 1}], not {code}")
        return cls(code)

    def apply(self, x: Value) -> Value:
        match self:
            case RecurrentActivation.TANH:
                return prims.tanh(x)
            case RecurrentActivation.SIGMOID:
                return prims.logistic(x)
            case RecurrentActivation.SIGN_BIT:
                return (x.bitcast(INT32) < 0).cast(FLOAT32)
        return apply_activation(x, Activation[self.name])


def matmul_stacked(x: Value, matrices: Sequence[Tensor]) -> Value:
    """Multiply `x` by the concatenated rows of `matrices`. For 8-bit matrices, each row of `x` is quantised first."""
    if any(matrix.dtype == FLOAT32 for matrix in matrices):
        return prims.matmul(x, prims.concatenate([matrix.value for matrix in matrices], 0))
    scales = tuple(get_row_scales(matrices).tolist())
    stacked = prims.concatenate([as_signed_weights(matrix) for matrix in matrices], 0)
    return quantized_matmul(quantize_rows(x), Tensor(stacked, Quantization(scales, (0,) * len(scales))))


def dequantize_weights(weights: Tensor) -> Value:
    if weights.dtype == FLOAT32:
        return weights.value
    return as_signed_weights(weights).cast(FLOAT32) * get_weight_scale(weights)


def add_bias(x: Value, bias: Tensor | None) -> Value:
    return x if bias is None else x + bias.value
