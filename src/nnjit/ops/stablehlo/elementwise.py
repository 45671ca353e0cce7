"""StableHLO's elementwise functions, where they differ from the scalar operations of the IR.

Operands have a compute type: float16 has been cast to float32, and bool to uint8.
"""

import math

import numpy as np

from nnjit import prims
from nnjit.ir import FLOAT32, INT32, Value, get_value_range
from nnjit.ops import arithmetic
from nnjit.ops.conversion import dequantize, has_quantized_arithmetic
from nnjit.ops.quantization import QuantizedType, Tensor
from nnjit.prims import X


def get_real_value(x: Tensor) -> Value:
    """Dequantize `x` if it is quantized: StableHLO computes on real values."""
    return dequantize(x) if has_quantized_arithmetic(x) else x.value


def convert_result(x: Value, output: QuantizedType) -> Value:
    """Cast `x` to the `output` type, or quantize it. Unlike in QUANTIZE, ties round to even."""
    stored = Tensor(x.cast(output.dtype), output.quantization)
    if not has_quantized_arithmetic(stored):
        return stored.value
    return prims.round_even(x.cast(FLOAT32) / output.scale + output.zero_point).cast(output.dtype)


def negate(x: Value) -> Value:
    return 0 - x if x.dtype.kind == "u" else -x


@prims.fused
def cube_root(x: X) -> X:
    """One Newton step removes the error that comes from rounding the exponent 1/3."""
    magnitude = prims.absolute(x)
    estimate = prims.power(magnitude, 1 / 3)
    root = estimate - (estimate - magnitude / (estimate * estimate)) / 3
    return prims.select((magnitude > 0) & (magnitude < math.inf), prims.select(x < 0, -root, root), x)


@prims.fused
def remainder(dividend: X, divisor: X) -> X:
    """The result has the sign of `dividend`, even where it is a floating-point zero."""
    if dividend.dtype.kind != "f":
        return dividend - (dividend / divisor) * divisor
    result = arithmetic.float_remainder(dividend, divisor)
    return prims.select(result.equal(0) & (dividend.bitcast(INT32) < 0), -0.0, result)


def power(base: Value, exponent: Value) -> Value:
    """Integers wrap. A negative integer `exponent` truncates the result, to 0 unless `base` is 1 or -1."""
    result = arithmetic.power(base, exponent)
    if base.dtype.kind == "f":
        return result
    # `arithmetic.power` ignores the exponent's top bit, which cannot change a power of an odd base modulo 2**bits.
    has_top_bit = ~(exponent >> (8 * base.dtype.itemsize - 1)).equal(0)
    is_result_zero = (base & 1).equal(0) if base.dtype.kind == "u" else ~abs(base).equal(1)
    return prims.select(has_top_bit & is_result_zero, 0, result)


@prims.fused
def shift_left(x: X, count: X) -> X:
    """A `count` that is negative, or at least the bit width, gives 0."""
    return prims.select((count >= 0) & (count < 8 * x.dtype.itemsize), x << count, 0)


@prims.fused
def make_total_order_key(x: X) -> X:
    """Map floats to integers in IEEE 754's total order: -NaN < -inf < -0 < +0 < +inf < +NaN."""
    bits = x.bitcast(np.dtype(f"i{x.dtype.itemsize}"))
    return prims.select(bits < 0, bits ^ get_value_range(bits.dtype)[1], bits)


@prims.fused
def canonicalize_float(x: X) -> X:
    """Replace -0 by +0 and every NaN by +NaN, so that the total order ties the zeros and puts NaN last."""
    return prims.select(x.equal(x), prims.select(x.equal(0), 0, x), math.nan)
