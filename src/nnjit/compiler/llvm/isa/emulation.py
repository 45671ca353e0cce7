"""Operations that some processors have no instruction for, in terms of those that all have."""

import numpy as np

from nnjit.compiler.llvm.builder import Vector, get_unsigned_type
from nnjit.ir import FLOAT16, FLOAT32, INT32, UINT16, UINT32
from nnjit.prims import elementwise, select


def _copy_sign(magnitude: Vector, x: Vector) -> Vector:
    bits = get_unsigned_type(x.dtype)
    return (magnitude.view(bits) | (x.view(bits) & (1 << (8 * bits.itemsize - 1)))).view(x.dtype)


def round_even(x: Vector) -> Vector:
    min_integral = 2.0**23 if x.dtype == FLOAT32 else 2.0**52
    return select(abs(x) < min_integral, _copy_sign(abs(x) + min_integral - min_integral, x), x)


def floor(x: Vector) -> Vector:
    nearest = round_even(x)
    return select(nearest > x, nearest - 1, nearest)


def ceil(x: Vector) -> Vector:
    return -floor(-x)


def trunc(x: Vector) -> Vector:
    return _copy_sign(floor(abs(x)), x)


def round_away(x: Vector) -> Vector:
    half_minus_ulp = 0.5 - (2.0**-25 if x.dtype == FLOAT32 else 2.0**-54)
    return elementwise.trunc(x + _copy_sign(x.f.constant(half_minus_ulp, x.dtype, x.lanes), x))


def round_small_to_integer(x: Vector) -> Vector:
    """Round a float32 below 2**22 half away from zero. Setting its lowest bit breaks ties, and changes nothing else."""
    rounder = np.float32(1.5 * 2**23)  # adding it leaves no bits for a fraction
    return ((x.view(INT32) | 1).view(FLOAT32) + float(rounder)).view(INT32) - int(rounder.view(INT32))


def from_half(x: Vector) -> Vector:
    bits = x.view(UINT16).cast(UINT32)
    shifted = (bits & 0x7FFF) << 13
    finite = (shifted.view(FLOAT32) * 2.0**112).view(UINT32)
    magnitude = select(shifted >= 0x7C00 << 13, shifted | 0x7F800000, finite)
    return (magnitude | ((bits & 0x8000) << 16)).view(FLOAT32)


def to_half(x: Vector) -> Vector:
    magnitude = abs(x).view(INT32)
    # Adding one half leaves a float whose last place is that of a subnormal float16.
    subnormal = (abs(x) + 0.5).view(INT32) - 0x3F000000
    normal = (magnitude - (112 << 23) + 0xFFF + ((magnitude >> 13) & 1)) >> 13
    finite = elementwise.minimum(select(magnitude < 113 << 23, subnormal, normal), 0x7C00)
    bits = select(x.equal(x), finite, 0x7E00) | ((x.view(INT32) >> 16) & 0x8000)
    return bits.cast(UINT16).view(FLOAT16)


def narrow_to_odd(x: Vector) -> Vector:
    """float64 as float32, such that rounding again to float16 is the same as rounding once."""
    nearest = x.cast(FLOAT32)
    widened = nearest.cast(x.dtype)
    towards_zero = nearest.view(INT32) - (abs(widened) > abs(x)).cast(INT32)
    return (towards_zero | (~widened.equal(x)).cast(INT32)).view(FLOAT32)
