"""Makes a fused expression as cheap as its constant operands and the bounds of its other operands allow."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nnjit import prims
from nnjit.compiler.llvm.isa import Isa
from nnjit.compiler.passes import fixed_point
from nnjit.compiler.passes.activations import shorten_activations
from nnjit.compiler.passes.algebra import (
    AssumeBounds,
    Bounds,
    fold_zero_points,
    get_bounds,
    simplify,
    simplify_node,
    sort_commutative_operands,
)
from nnjit.compiler.passes.float_requantize import fit_floor_fma
from nnjit.compiler.passes.manager import PassContext
from nnjit.compiler.passes.narrowing import (
    introduce_bounded_cast,
    introduce_bounded_round,
    introduce_round_to_byte,
    introduce_saturation,
)
from nnjit.compiler.passes.operands import MAX_EAGER_SIZE, OperandTable
from nnjit.compiler.passes.reciprocal import multiply_by_reciprocal
from nnjit.compiler.passes.sum_bounds import SumBounds
from nnjit.compiler.passes.tables import tabulate
from nnjit.ir import FLOAT32, FLOAT64, INT32, Array, Expr, Shape, Value, argument, literal
from nnjit.ir.expr import get_macro_definition
from nnjit.ir.symbolic import estimate_dim
from nnjit.prims.lowered import FloorFma
from nnjit.prims.rescaling import Requantize, RequantizeInDouble, Rescale

_MIN_PIXELS_PER_FIT = 4  # with fewer, a form that is fitted for each channel does not amortise its search time


class Specialization(NamedTuple):
    expr: Expr
    operands: list[Value]
    bounds: Bounds | None  # of an integer result


def specialize(
    expr: Expr,
    shape: Shape,
    operands: Sequence[Value],
    operand_bounds: Sequence[Bounds | None],
    sums: SumBounds | None,
    context: PassContext,
) -> Specialization:
    """`sums` is given for an epilogue. Argument 0 is then the anchor's result, and stays argument 0."""
    fits_channels = estimate_dim(math.prod(shape[:-1])) >= _MIN_PIXELS_PER_FIT
    key = ("specialize", expr, fits_channels, sums and sums.key, *operand_bounds, *(x.constant_key for x in operands))
    result, entries, bounds = context.weights.get_or_compute(
        key, lambda: _Specializer(operands, sums, context.isa, fits_channels).run(expr, operand_bounds)
    )
    return Specialization(result, [operands[x] if isinstance(x, int) else x for x in entries], bounds)


class _Specializer:
    def __init__(self, operands: Sequence[Value], sums: SumBounds | None, isa: Isa, fits_channels: bool) -> None:
        self._operands, self._sums, self._isa, self._fits_channels = OperandTable(operands), sums, isa, fits_channels

    def run(self, expr: Expr, operand_bounds: Sequence[Bounds | None]) -> tuple[Expr, list[int | Value], Bounds | None]:
        replacements = self._annotate_arguments(expr, operand_bounds)
        expr = expr.transform(lambda node: simplify_node(self._expand_if_wrapping(replacements.get(node, node))))
        if (tabulated := tabulate(expr, self._operands, self._isa.has_fast_tables, self._fits_channels)) is not expr:
            expr = simplify(tabulated)
        bounds = get_bounds(expr) if expr.dtype.kind in "iu" else None
        if self._sums and expr.dtype == INT32:  # a partial sum, which another epilogue may requantise
            minimum, maximum = self._get_channel_bounds(expr, is_tight=False)
            bounds = int(minimum.min(initial=0)), int(maximum.max(initial=0))
        if any(isinstance(node.attribute, Requantize | Rescale) for node in expr.list_nodes()):
            expr = self._lower_rescaling(fold_zero_points(expr))
        if self._operands.list_constants(expr):
            expr = self._hoist_constants(expr)
        if any(node.op == "cast" and node.operands[0].dtype == FLOAT32 for node in expr.list_nodes()):
            expr = simplify(expr.transform(introduce_bounded_cast))
        expr = expr.transform(introduce_saturation)
        expr = shorten_activations(expr, self._isa.has_fma)
        has_rounding = any(node.op == "round_away" for node in expr.list_nodes())
        if has_rounding and self._isa.has_fma:
            expr = expr.transform(multiply_by_reciprocal)
        if self._isa.has_rounding_shifts:
            expr = fixed_point.select_instructions(expr, self._operands.add_constant)
        elif has_rounding:
            expr = expr.transform(introduce_bounded_round)
            expr = expr.transform(introduce_round_to_byte) if self._isa.rounds_to_bytes else expr
        if any(operand_bounds):
            expr = expr.transform(lambda node: node.operands[0] if isinstance(node.attribute, AssumeBounds) else node)
        return *self._renumber_arguments(sort_commutative_operands(expr)), bounds

    def _lower_rescaling(self, expr: Expr) -> Expr:
        if self._isa.has_floor_fma and self._allows_rounding_down(expr):
            expr = expr.transform(self._convert_to_floor_fma)
        if self._isa.has_rounding_shifts:
            expr = expr.transform(self._requantize_by_shift)
        return simplify(expr.transform(self._expand_rescaling))

    def _annotate_arguments(self, expr: Expr, operand_bounds: Sequence[Bounds | None]) -> dict[Expr, Expr]:
        """Map uniform constants to literals, and the other arguments to themselves with their known bounds."""
        constants = self._operands.list_constants(expr)
        variables = [node for node in expr.list_nodes() if node.op == "argument" and node not in constants]
        is_unary = len(variables) == 1 and not self._sums  # so it may become a table
        replacements = {}
        for node, value in constants.items():
            if value.size == 1 or (is_unary and value.size <= MAX_EAGER_SIZE and value.dtype.kind != "f"):
                elements = self._operands.read(node).ravel()
                if value.size == 1 or elements.min() == elements.max():
                    replacements[node] = literal(elements[0], node.dtype)
        for node in variables:
            if node.dtype.itemsize > 1 and (bounds := operand_bounds[node.attribute]):
                replacements[node] = Expr("macro", (node,), node.dtype, AssumeBounds(node.dtype, *bounds))
        return replacements

    def _get_channel_bounds(self, node: Expr, is_tight: bool) -> tuple[Array, Array]:
        """Return bounds of an int32 for each channel. `is_tight` reads the anchor's weights to narrow them."""
        if self._operands.is_readable(node):
            values = self._operands.read(node).astype(FLOAT64)
            return values, values
        if self._sums and node.op == "argument" and node.attribute == 0:
            extremes = list(self._sums.get_channel_bounds() if is_tight else self._sums.get_common_bounds())
        elif node.op in ("add", "sub", "mul", "min", "max") and self._operands.is_readable(node.operands[1]):
            operation = {"sub": np.subtract, "mul": np.multiply, "min": np.minimum, "max": np.maximum}.get(
                node.op, np.add
            )
            values = self._operands.read(node.operands[1])
            extremes = [operation(x, values) for x in self._get_channel_bounds(node.operands[0], is_tight)]
        elif node.op == "add":
            pairs = zip(self._get_channel_bounds(node.operands[0], is_tight), get_bounds(node.operands[1]), strict=True)
            extremes = [left + right for left, right in pairs]
        else:
            extremes = []
        if not extremes or max(np.abs(x).max(initial=0) for x in extremes) >= 2**31:
            extremes = [np.array(x, FLOAT64) for x in get_bounds(node)]
        return np.minimum(*extremes), np.maximum(*extremes)

    def _read_parameters(self, node: Expr) -> list[Array] | None:
        """Return the values of the operands after the first, if they are small constants."""
        parameters = node.operands[1:]
        return list(map(self._operands.read, parameters)) if all(map(self._operands.is_readable, parameters)) else None

    def _expand_if_wrapping(self, node: Expr) -> Expr:
        """Simplification moves zero points, which would change a result whose sum with one wraps around int32."""
        if type(node.attribute) is not Requantize:
            return node
        if parameters := self._read_parameters(node):
            factor = np.abs(np.ldexp(parameters[0].astype(FLOAT64), parameters[1] - 31))
            if factor.max() <= 0.5:
                return node
            minimum, maximum = self._get_channel_bounds(node.operands[0], is_tight=False)
            if (np.maximum(-minimum, maximum) * factor).max() <= 2**30:
                return node
        return simplify(node.attribute.expand(*node.operands))

    def _allows_rounding_down(self, expr: Expr) -> bool:
        """Return whether no other float arithmetic would remain beside a FloorFma, which may set the rounding mode."""
        nodes = expr.list_nodes()
        factors = [node.operands[1] for node in nodes if isinstance(node.attribute, RequantizeInDouble)]
        requantization_count = sum(isinstance(node.attribute, Requantize) for node in nodes)
        has_floats = any(node.dtype.kind == "f" and node not in factors for node in nodes)
        # A requantisation in float64 stays float arithmetic if it has no FloorFma form.
        return not has_floats and requantization_count > 0 and (not factors or requantization_count == 1)

    def _convert_to_floor_fma(self, node: Expr) -> Expr:
        macro, add_constant = node.attribute, self._operands.add_constant
        if not isinstance(macro, Requantize) or node.operands[0].dtype != INT32:
            return node
        parameters = self._read_parameters(node)
        if not parameters or (not self._fits_channels and any(x.size > 1 for x in parameters)):
            return node
        accumulator = self._remove_inactive_clamp(node.operands[0])
        fit = fit_floor_fma(macro, parameters, *self._get_channel_bounds(accumulator, is_tight=False))
        if fit is None and self._sums:
            fit = fit_floor_fma(macro, parameters, *self._get_channel_bounds(accumulator, is_tight=True))
        if fit is None:
            return node
        origin = add_constant(fit.origin)
        x, offset = accumulator + origin, add_constant(fit.offset)
        if fit.negative_offset is not None:
            offset = prims.select(x < origin, add_constant(fit.negative_offset), offset)
        floored = x.operate("macro", x, *map(add_constant, fit.factors), offset, attribute=FloorFma())
        return prims.clamp(floored, macro.low, macro.high)

    def _requantize_by_shift(self, node: Expr) -> Expr:
        if type(node.attribute) is not Requantize or not (parameters := self._read_parameters(node)):
            return node
        node = node.rebuild([self._remove_inactive_clamp(node.operands[0]), *node.operands[1:]])
        minimum, maximum = self._get_channel_bounds(node.operands[0], is_tight=True)
        multiplier, shift = parameters
        magnitude = np.maximum(-minimum, maximum)
        return fixed_point.requantize_by_shift(node, multiplier, shift, magnitude, self._operands.add_constant)

    def _remove_inactive_clamp(self, node: Expr) -> Expr:
        """Operators clamp an accumulator that is shifted left, but sums rarely reach those limits."""
        if node.op == "min" and node.operands[0].op == "max":
            (x, low), high = node.operands[0].operands, node.operands[1]
            if self._operands.is_readable(low) and self._operands.is_readable(high):
                minimum, maximum = self._get_channel_bounds(x, is_tight=True)
                if ((self._operands.read(low) <= minimum) & (maximum <= self._operands.read(high))).all():
                    return x
        return node

    def _expand_rescaling(self, node: Expr) -> Expr:
        if not isinstance(node.attribute, Requantize | Rescale):
            return node
        definition = get_macro_definition(node.attribute, *[x.dtype for x in node.operands])
        return definition.transform(self._expand_rescaling).substitute(dict(enumerate(node.operands)))

    def _hoist_constants(self, expr: Expr) -> Expr:
        """Compute at compile time each part that depends only on constants."""
        is_constant, precomputed = self._operands.is_constant, dict[Expr, Expr]()

        def reassociate(node: Expr) -> Expr:
            if node.op == "add" and node.dtype.kind != "f" and is_constant(node.operands[1]):
                inner = node.operands[0]
                if inner.op == "add" and is_constant(inner.operands[1]):
                    return inner.operands[0] + (inner.operands[1] + node.operands[1])
            return node

        def precompute(node: Expr) -> Expr:
            if node.op != "literal" and is_constant(node) and node not in precomputed:
                precomputed[node] = self._operands.precompute(node)
            return precomputed.get(node, node)

        def hoist_operands(node: Expr) -> Expr:
            if not node.operands or is_constant(node):
                return node
            count = node.operands[-1]
            if node.op == "shift_left" and self._operands.is_readable(count) and not self._operands.read(count).any():
                return node.operands[0]
            return node.rebuild(list(map(precompute, node.operands)))

        return expr.transform(reassociate).transform(hoist_operands)

    def _renumber_arguments(self, expr: Expr) -> tuple[Expr, list[int | Value]]:
        """Number the arguments in order of use, so that equal computations have equal expressions."""
        entries = self._operands.entries
        arguments = {node.attribute: node.dtype for node in expr.list_nodes() if node.op == "argument"}
        indices = list(dict.fromkeys([0, *arguments] if self._sums else arguments))
        if not any(isinstance(entries[index], int) for index in indices):  # the result must not become a constant
            indices.append(next(index for index, entry in enumerate(entries) if isinstance(entry, int)))
        renumbered = {old: argument(new, arguments[old]) for new, old in enumerate(indices) if old in arguments}
        return expr.substitute(renumbered), [entries[index] for index in indices]
