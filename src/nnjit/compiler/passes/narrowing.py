"""Expresses conversions to narrow integers as the saturating macros that processors have instructions for."""

from nnjit import prims
from nnjit.compiler.passes.algebra import get_bounds
from nnjit.ir import FLOAT32, INT8, INT16, INT32, UINT8, DType, Expr, get_value_range
from nnjit.prims.lowered import BoundedCast, BoundedRound, RoundToByte, Saturate, SaturateToHalfWidth


def introduce_bounded_cast(node: Expr) -> Expr:
    """Convert a float to a narrow integer through a BoundedCast, so that `introduce_saturation` can narrow it."""
    if node.dtype in (INT8, UINT8, INT16) and _is_cast_from(node, FLOAT32):
        return _create_bounded_cast(node.operands[0], *get_value_range(node.dtype)).cast(node.dtype)
    if len(node.operands) != 2 or node.operands[1].op != "literal":
        return node
    x, number = node.operands[0], node.operands[1].number
    if node.op == "min" and node.dtype == INT32 and x.op == "max" and x.operands[1].op == "literal":
        inner, low = x.operands[0], x.operands[1].number
        if _is_cast_from(inner, FLOAT32) and -(2**24) < low <= number < 2**24:
            return _create_bounded_cast(inner.operands[0], low, number)
    if node.op == "xor" and node.dtype == UINT8 and number == 128 and x.op == "bitcast":
        signed = x.operands[0]
        if signed.dtype == INT8 and _is_cast_from(signed, INT32) and type(signed.operands[0].attribute) is BoundedCast:
            return (signed.operands[0] + 128).cast(UINT8)
    return node


def introduce_bounded_round(node: Expr) -> Expr:
    """Merge a rounding into the BoundedCast after it, for processors that cannot round half away from zero."""
    if type(cast := node.attribute) is not BoundedCast or node.operands[0].op != "round_away":
        return node
    is_small = max(-cast.low, cast.high) < 2**21
    return Expr("macro", node.operands[0].operands, INT32, BoundedRound(cast.low, cast.high)) if is_small else node


def introduce_round_to_byte(node: Expr) -> Expr:
    """Merge the parts of a quantisation, from its BoundedRound to its Saturate."""
    if type(node.attribute) is not Saturate:
        return node
    (x,), zero_point = node.operands, 0
    if x.op == "add" and x.operands[1].op == "literal":
        x, zero_point = x.operands[0], int(x.operands[1].number)
    if type(rounding := x.attribute) is not BoundedRound or max(-rounding.low, rounding.high) >= 2**15:
        return node
    low, high = (min(max(y + zero_point, node.attribute.low), node.attribute.high) for y in get_bounds(x))
    if not low <= zero_point <= high:  # the result for NaN
        return node
    return Expr("macro", x.operands, node.dtype, RoundToByte(node.dtype, low, high, zero_point))


def _create_bounded_cast(x: Expr, low: float, high: float) -> Expr:
    return Expr("macro", (x,), INT32, BoundedCast(int(low), int(high)))


def _is_cast_from(x: Expr, dtype: DType) -> bool:
    return x.op == "cast" and x.operands[0].dtype == dtype


def introduce_saturation(node: Expr) -> Expr:
    """Merge a narrowing cast that cannot wrap with the clamp before it."""
    if node.op != "cast" or node.dtype not in (INT8, UINT8, INT16):
        return node
    (x,) = node.operands
    if x.dtype not in (INT16, INT32):
        return node
    minimum, maximum = get_bounds(x)
    dtype = node.dtype
    if dtype != INT16 and get_bounds(node) != (minimum, maximum):  # the bits may fit the other signedness
        dtype = INT8 if minimum < 0 else UINT8
    type_low, type_high = low, high = get_value_range(dtype)
    if minimum < low or maximum > high:
        return node
    if x.op == "min" and x.operands[1].op == "literal":
        x, high = x.operands[0], min(high, int(x.operands[1].number))
    if x.op == "max" and x.operands[1].op == "literal" and x.operands[1].number <= high:
        x, low = x.operands[0], max(low, int(x.operands[1].number))
    if x.dtype.itemsize == 4 * dtype.itemsize:
        return Expr("macro", (x,), dtype, Saturate(dtype, low, high)).bitcast(node.dtype)
    x = Expr("macro", (x,), dtype, SaturateToHalfWidth(dtype))
    x = prims.maximum(x, low) if low > type_low else x
    return (prims.minimum(x, high) if high < type_high else x).bitcast(node.dtype)
