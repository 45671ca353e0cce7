"""One step of the basic LSTM, which has no optional features and one weight matrix for all gates."""

from typing import NamedTuple

from nnjit import prims
from nnjit.ir import FLOAT32, INT16, INT32, UINT8, Value
from nnjit.ir.program import Quantization
from nnjit.ops import fixed_point
from nnjit.ops.quantization import Tensor, multiply_by_factor, quantize_multiplier, saturate
from nnjit.ops.recurrent.integer_arithmetic import GATE_INTEGER_BITS, GATE_SCALE, get_integer_bits
from nnjit.ops.recurrent.operands import get_matrix_shape
from nnjit.ops.validation import check_dtype, check_shape
from nnjit.ops.weights import subtract_weight_zero_point
from nnjit.prims import X
from nnjit.support.errors import InvalidModelError

GATE_ORDER = ("input", "cell", "forget", "output")
ACTIVATION_QUANTIZATION = Quantization((1 / 128,), (128,))  # For uint8 inputs and outputs.

_CELL_INTEGER_BITS = 4
_ZERO_POINT = ACTIVATION_QUANTIZATION.zero_point


class BasicLstmResult(NamedTuple):
    output: Value
    cell: Value
    concatenated_input: Value  # The input, followed by the previous output.
    preactivations: Value


def basic_lstm(
    x: Tensor, output: Tensor, cell: Tensor, weights: Tensor, bias: Tensor, rounds_half_up: bool
) -> BasicLstmResult:
    """Run one step in float32 or uint8. The rows of `weights` are in GATE_ORDER; its columns are `x`, then `output`.

    Integer preactivations are rounded twice. The second rounding is half up or half away from zero.
    """
    (batch, input_size), (_, cell_count) = get_matrix_shape("input", x), get_matrix_shape("output_state", output)
    check_dtype(x, "input", FLOAT32, UINT8)
    is_quantized = x.dtype == UINT8
    for name, tensor, shape, dtype in [
        ("output_state", output, (batch, cell_count), x.dtype),
        ("cell_state", cell, (batch, cell_count), INT16 if is_quantized else FLOAT32),
        ("weights", weights, (4 * cell_count, input_size + cell_count), x.dtype),
        ("bias", bias, (4 * cell_count,), INT32 if is_quantized else FLOAT32),
    ]:
        check_shape(tensor, name, *shape)
        check_dtype(tensor, name, dtype)
    concatenated = prims.concatenate([x.value, output.value], 1)
    if is_quantized:
        if get_integer_bits("cell_state", cell.scale) != _CELL_INTEGER_BITS:
            raise InvalidModelError(f"the scale of cell_state must be 2**{_CELL_INTEGER_BITS - 15}, not {cell.scale:g}")
        preactivations = prims.matmul(concatenated, subtract_weight_zero_point(weights), _ZERO_POINT) + bias.value
        preactivations = _rescale_gate_sums(preactivations, bias.scale / GATE_SCALE, rounds_half_up)
    else:
        preactivations = prims.matmul(concatenated, weights.value) + bias.value
    input_gate, cell_gate, forget_gate, output_gate = (
        prims.slice_axis(preactivations, 1, gate_index * cell_count, (gate_index + 1) * cell_count)
        for gate_index in range(4)
    )
    next_cell = (_update_integer_cell if is_quantized else _update_float_cell)(
        cell.value, forget_gate, cell_gate, input_gate
    )
    return BasicLstmResult(
        (_compute_integer_output if is_quantized else _compute_float_output)(next_cell, output_gate),
        next_cell,
        concatenated,
        preactivations,
    )


@prims.fused
def _update_float_cell(cell: X, forget_gate: X, cell_gate: X, input_gate: X) -> X:
    return prims.logistic(input_gate) * prims.tanh(cell_gate) + prims.logistic(forget_gate) * cell


@prims.fused
def _compute_float_output(cell: X, output_gate: X) -> X:
    return prims.logistic(output_gate) * prims.tanh(cell)


def _rescale_gate_sums(preactivations: Value, factor: float, rounds_half_up: bool) -> Value:
    multiplier, shift = quantize_multiplier(factor)
    if not rounds_half_up or shift >= 0:
        return saturate(multiply_by_factor(preactivations, factor), INT16)
    doubled = prims.high_product(preactivations, multiplier) >> (-shift - 1)
    return saturate((doubled >> 1) + (doubled & 1), INT16)


@prims.fused
def _update_integer_cell(cell: X, forget_gate: X, cell_gate: X, input_gate: X) -> X:
    gated_input = prims.rounding_shift(
        _apply_gate(input_gate, fixed_point.tanh(cell_gate, GATE_INTEGER_BITS)), _CELL_INTEGER_BITS
    )
    return saturate(gated_input.cast(INT32) + _apply_gate(forget_gate, cell).cast(INT32), INT16)


@prims.fused
def _compute_integer_output(cell: X, output_gate: X) -> X:
    cell_tanh = fixed_point.tanh(
        fixed_point.saturating_shift(cell, _CELL_INTEGER_BITS - GATE_INTEGER_BITS), GATE_INTEGER_BITS
    )
    return saturate(prims.rounding_shift(_apply_gate(output_gate, cell_tanh), 8) + _ZERO_POINT, UINT8)


def _apply_gate(preactivation: X, x: X) -> X:
    return fixed_point.multiply(fixed_point.logistic(preactivation, GATE_INTEGER_BITS), x)
