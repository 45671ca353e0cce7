"""Elementary unary functions."""

from functools import lru_cache

import numpy as np

from nnjit import prims
from nnjit.ir import INT16, INT32, Value, get_value_range
from nnjit.ops import fixed_point, lookup_tables
from nnjit.ops.conversion import cast_to_compute_type, dequantize, has_quantized_arithmetic
from nnjit.ops.quantization import QuantizedType, Tensor, requantize_accumulator, saturate
from nnjit.prims import X

_RSQRT_BITS = 20


def absolute(x: Tensor, output: QuantizedType) -> Value:
    if not has_quantized_arithmetic(x):
        return abs(cast_to_compute_type(x.value)).cast(x.dtype)
    return requantize_accumulator(abs(x.subtract_zero_point()), x.scale / output.scale, output)


@prims.fused
def sign(x: X) -> X:
    return prims.select(x > 0, 1, prims.select(x < 0, -1, x))


def log(x: Tensor, output: QuantizedType) -> Value:
    """Compute the logarithm. Quantised inputs that are not positive return the minimum value."""
    return lookup_tables.apply_function(
        _extend_to_nonpositive(prims.log, output, 0) if has_quantized_arithmetic(x) else prims.log, x, output
    )


def sqrt(x: Tensor, output: QuantizedType) -> Value:
    """Compute the square root. A quantised result is rounded down."""
    if not has_quantized_arithmetic(x):
        return prims.sqrt(x.value)
    truncated = prims.minimum(prims.sqrt(dequantize(x)) / output.scale, 2**16).cast(INT32)
    return saturate(truncated + output.zero_point, output.dtype)


def reciprocal_sqrt(x: Value) -> Value:
    return 1 / prims.sqrt(x)


def rsqrt(x: Tensor, output: QuantizedType) -> Value:
    """Compute 1 / sqrt(x). Quantised inputs that are not positive return the maximum value."""
    if not has_quantized_arithmetic(x):
        return prims.rsqrt(x.value)
    if x.dtype == INT16:
        return lookup_tables.apply_function(_extend_to_nonpositive(reciprocal_sqrt, output, 1), x, output)
    centered = x.subtract_zero_point()
    multiplier, shift = fixed_point.inverse_sqrt(centered)
    inverse = prims.high_product(1 << (shift + _RSQRT_BITS), multiplier)
    with np.errstate(all="ignore"):
        factor = float(1 / np.float64(np.sqrt(np.float32(x.scale)) * np.float32(output.scale)))
    return prims.select(
        centered > 0, requantize_accumulator(inverse, factor / 2**_RSQRT_BITS, output), get_value_range(x.dtype)[1]
    )


@lru_cache(maxsize=256)
def _extend_to_nonpositive(
    function: lookup_tables.UnaryFunction, output: QuantizedType, bound_index: int
) -> lookup_tables.UnaryFunction:
    """Extend `function` to x <= 0 with the minimum (`bound_index` 0) or the maximum (1) of the output's range."""
    fallback = (get_value_range(output.dtype)[bound_index] - output.zero_point) * output.scale
    return lambda x: prims.select(x > 0, function(x), fallback)
