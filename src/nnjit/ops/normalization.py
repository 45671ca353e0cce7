"""L2 and instance normalisation."""

from nnjit import prims
from nnjit.ir import INT32, INT64, Value, get_value_range
from nnjit.ir.symbolic import get_upper_bound
from nnjit.ops import fixed_point
from nnjit.ops.conversion import cast_to_compute_type
from nnjit.ops.quantization import Tensor, saturate
from nnjit.ops.reduction import reduce_mean_float
from nnjit.ops.validation import check_rank

_MIN_NORM = 1e-6


def l2_normalize(x: Tensor, axis: int, scale_input_first: bool = True) -> Value:
    """Normalise along `axis`. An 8-bit result covers [-1, 1).

    Its factor of 128 is applied to the input if `scale_input_first`. Otherwise it is folded into the final shift, which
    has less rounding error.
    """
    if x.dtype.kind == "f":
        real = cast_to_compute_type(x.value)
        norm = prims.sqrt(prims.reduce(real * real, "add", axis))
        return (real / prims.maximum(norm, _MIN_NORM)).cast(x.dtype)
    centered = x.subtract_zero_point()
    multiplier, shift = _compute_inverse_norm(centered * centered, axis)
    if scale_input_first:
        result = prims.rescale(centered << 7, multiplier, shift)
    else:
        result = prims.rescale(centered, multiplier, shift + 7)
    return saturate(result + (int(get_value_range(x.dtype)[0]) + 128), x.dtype)


def _compute_inverse_norm(squares: Value, axis: int) -> tuple[Value, Value]:
    if get_upper_bound(squares.shape[prims.normalize_axis(axis, squares.rank)]) * 255**2 < 2**31:
        return fixed_point.inverse_sqrt(prims.reduce(squares, "add", axis))
    total = prims.reduce(squares.cast(INT64), "add", axis)
    dropped_bit_pairs = prims.maximum(34 - prims.leading_zeros(total), 0) >> 1
    multiplier, shift = fixed_point.inverse_sqrt((total >> (dropped_bit_pairs * 2)).cast(INT32))
    return multiplier, shift - dropped_bit_pairs.cast(INT32)


def instance_normalize(x: Value, axes: tuple[int, int], gamma: float, beta: float, epsilon: float) -> Value:
    """Normalise each channel of each image over the two spatial `axes`."""
    check_rank(x, "input", 4)
    deviation = cast_to_compute_type(x) - reduce_mean_float(cast_to_compute_type(x), axes)
    gain = gamma / prims.sqrt(reduce_mean_float(deviation * deviation, axes) + epsilon)
    return (deviation * gain + beta).cast(x.dtype)
