"""Requantisation with rounding shifts and saturating narrows, for instruction sets that have them.

Every form here equals the reference arithmetic by an integer identity, so none needs a search or a fallback.
"""

from collections.abc import Callable

import numpy as np

from nnjit import prims
from nnjit.compiler.llvm.isa.arm_macros import BoundedHighProduct, RoundingShift, SaturateInSteps
from nnjit.compiler.passes.algebra import get_bounds, simplify
from nnjit.ir import FLOAT32, INT8, INT16, INT32, UINT8, Array, Expr, Macro, literal
from nnjit.prims.lowered import BoundedCast, Saturate
from nnjit.prims.rescaling import Requantize, Rounding, rounding_shift

type ConstantFactory = Callable[[Array], Expr]

_MIN_INT32 = -(2**31)


def requantize_by_shift(node: Expr, multiplier: Array, shift: Array, magnitude: Array, add: ConstantFactory) -> Expr:
    """Take a `Requantize` with the values of its constant operands. `magnitude` bounds its accumulator."""
    macro: Requantize = node.attribute
    x, factor, _ = node.operands
    if macro.rounding is not Rounding.DOUBLE or multiplier.min() < 0 or not -31 <= shift.min() <= shift.max() <= 30:
        return node
    if shift.max() > 0:
        x <<= add(np.maximum(shift, 0))
    product, exponent = _apply(BoundedHighProduct(), x, factor), add(np.minimum(shift, 0))
    if macro.low < macro.zero_point:  # otherwise the clamp hides how a negative half is rounded
        # Rounding a negative half away from zero is rounding up after subtracting 1, unless nothing is shifted out.
        product += (product if shift.max() < 0 else product & exponent) >> 31
    fits_int16 = bool((np.ldexp(magnitude * multiplier, shift - 31) < 2**15 - 2).all())
    return prims.clamp(_apply(RoundingShift(fits_int16), product, exponent) + macro.zero_point, macro.low, macro.high)


def select_instructions(expr: Expr, add: ConstantFactory) -> Expr:
    """The last step for an expression, since the other rewrites cannot infer the macros' bounds."""
    return expr.transform(_select_rounding_forms).transform(lambda node: _select_narrowing_forms(node, add))


def _select_rounding_forms(node: Expr) -> Expr:
    """Recognise the parts of `rescale`, as operators other than convolutions use them."""
    if node.op == "high_product" and any(get_bounds(x)[0] > _MIN_INT32 for x in node.operands):
        return _apply(BoundedHighProduct(), *node.operands)
    if (node.op, node.dtype) == ("add", INT32) and (floored := node.operands[0]).op == "shift_right":
        x, count = floored.operands
        is_literal = count.op == "literal" and 0 < count.number < 32
        if is_literal and node.operands[1].op == "cast" and node is simplify(rounding_shift(x, count)):
            low = _get_lower_bound(x)
            if low > _MIN_INT32:
                return _apply(RoundingShift(), x if low >= 0 else x + (x >> 31), literal(-count.number, INT32))
    return node


def _get_lower_bound(x: Expr) -> int:
    return _MIN_INT32 + 1 if isinstance(x.attribute, BoundedHighProduct) else get_bounds(x)[0]


def _select_narrowing_forms(node: Expr, add: ConstantFactory) -> Expr:
    """Move the last operations before a `Saturate` to int16 lanes, where each instruction handles twice as many."""
    if type(macro := node.attribute) is not Saturate:
        return node
    (x,), offset = node.operands, 0
    if isinstance(cast := x.attribute, BoundedCast) and x.operands[0].dtype == FLOAT32:
        # The conversion saturates, so one clamp of bytes replaces that of each vector of floats.
        low, high = (min(max(limit, macro.low), macro.high) for limit in (cast.low, cast.high))
        return _apply(Saturate(macro.dtype, low, high), x.operands[0].cast(INT32))
    if x.op == "shift_right" and x.operands[1].op == "literal" and 16 <= (shift := int(x.operands[1].number)) <= 24:
        return _apply(SaturateInSteps(macro.dtype, macro.low, macro.high, shift, fits_int16=True), x.operands[0])
    if x.op == "add" and x.operands[1].op == "literal" and isinstance(x.operands[0].attribute, RoundingShift):
        x, offset = x.operands[0], int(x.operands[1].number)
    if abs(offset) >= 2**14:
        return node
    fits_int16 = (
        x.attribute.fits_int16 if isinstance(x.attribute, RoundingShift) else max(map(abs, get_bounds(x))) < 2**15
    )
    if (offset, macro.dtype) == (-128, INT8):  # as after a ReLU
        unsigned = _apply(SaturateInSteps(UINT8, macro.low + 128, macro.high + 128, 0, fits_int16), x)
        return (unsigned ^ 128).bitcast(INT8)
    # As an operand, the offset lets layers with different zero points share a kernel.
    offsets = [add(np.array(offset, INT16))] if offset else []
    return _apply(SaturateInSteps(macro.dtype, macro.low, macro.high, 0, fits_int16), x, *offsets)


def _apply(macro: Macro, *operands: Expr) -> Expr:
    return Expr("macro", operands, macro.dtype, macro)
