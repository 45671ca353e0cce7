"""Elementwise comparisons."""

import operator

from nnjit.ir import INT16, Value
from nnjit.ops.arithmetic import BinaryFunction, rescale_to_common_scale
from nnjit.ops.conversion import cast_to_compute_type, dequantize, has_quantized_arithmetic
from nnjit.ops.quantization import Tensor, multiply_by_factor

COMPARISONS: dict[str, BinaryFunction] = {
    "EQUAL": Value.equal,
    "NOT_EQUAL": lambda a, b: ~a.equal(b),
    "LESS": operator.lt,
    "LESS_EQUAL": operator.le,
    "GREATER": operator.gt,
    "GREATER_EQUAL": operator.ge,
}


def compare(comparison: BinaryFunction, a: Tensor, b: Tensor) -> Value:
    """Compare the real values of `a` and `b`."""
    if has_quantized_arithmetic(a) and a.quantization != b.quantization:
        return comparison(dequantize(a), dequantize(b))
    return comparison(cast_to_compute_type(a.value), cast_to_compute_type(b.value))


def compare_in_fixed_point(comparison: BinaryFunction, a: Tensor, b: Tensor) -> Value:
    """Compare as LiteRT does: 8-bit values are rounded to multiples of 1/256 first, unless a scale is 1 or more."""
    if has_quantized_arithmetic(a) and a.dtype == INT16:
        left, right, _ = rescale_to_common_scale(a, b, 14)
        return comparison(left, right)
    if has_quantized_arithmetic(a) and max(a.scale, b.scale) < 1:
        return comparison(
            multiply_by_factor(a.subtract_zero_point() << 8, a.scale),
            multiply_by_factor(b.subtract_zero_point() << 8, b.scale),
        )
    return compare(comparison, a, b)
