"""Replaces arithmetic on one or two 8-bit quantities by a cheaper form that agrees on every possible input.

A function of one quantity becomes a lookup table. A function that is linear up to rounding, such as a quantised sum,
becomes a multiply-add and a shift. A quantity is *narrow* if it has at most 256 values, whatever its dtype.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from nnjit import prims
from nnjit.compiler.passes.algebra import get_bounds, is_lossless_cast
from nnjit.compiler.passes.linear_fit import FINE_BITS, fit_linear
from nnjit.compiler.passes.operands import OperandTable
from nnjit.compiler.passes.two_piece_fit import fit_two_pieces
from nnjit.ir import FLOAT64, INT8, INT32, UINT8, Array, Expr, Shape, Table, argument, get_value_range
from nnjit.ir.order import topological_sort
from nnjit.prims.elementwise import TRANSCENDENTAL_OPERATIONS
from nnjit.prims.rescaling import Requantize, RequantizeInDouble, Rescale

# Costs are instructions for one vector of int32.
_COSTS = {"cast": 0, "bitcast": 0, "literal": 0, "argument": 0, "div": 4, "sqrt": 4, "lookup": 8, "high_product": 7}
_COSTS |= dict.fromkeys(["macro", *TRANSCENDENTAL_OPERATIONS], 20)
_RESCALE_COST = 14
_BYTE_TABLE_COST = 3
_WIDE_TABLE_COST = 19
_LINEAR_COST = 12
_PER_CHANNEL_LINEAR_COST = 30  # one requantisation costs less, and has a float form that is faster to prove
_MAX_GRID_SIZE = 1 << 18
_ROUNDINGS = frozenset(["cast", "floor", "ceil", "trunc", "round_even", "round_away"])


class _Replacement(NamedTuple):
    inputs: Sequence[Expr]
    build: Callable[[Sequence[Expr]], Expr]  # takes the rewritten inputs


def tabulate(expr: Expr, operands: OperandTable, has_fast_tables: bool, fits_channels: bool) -> Expr:
    """`fits_channels` allows linear forms whose coefficients are fitted for each channel."""
    tabulator = _Tabulator(expr, operands, has_fast_tables, fits_channels)
    if not tabulator.has_narrow_nodes:
        return expr
    replacements: dict[Expr, _Replacement] = {}

    def list_inputs(node: Expr) -> Sequence[Expr]:
        replacements[node] = tabulator.find_replacement(node) or _Replacement(node.operands, node.rebuild)
        return replacements[node].inputs

    rewritten: dict[Expr, Expr] = {}
    for node in topological_sort([expr], list_inputs):
        inputs, build = replacements[node]
        rewritten[node] = build([rewritten[x] for x in inputs])
    return rewritten[expr]


class _Tabulator:
    def __init__(self, expr: Expr, operands: OperandTable, has_fast_tables: bool, fits_channels: bool) -> None:
        self._operands, self._has_fast_tables, self._fits_channels = operands, has_fast_tables, fits_channels
        self._narrow_bases: dict[Expr, Expr] = {}  # each narrow node without its casts and offsets
        self._sources: dict[Expr, Expr | None] = {}  # the earliest narrow node that alone determines a node
        for node in expr.list_nodes():
            if not operands.is_constant(node) and (base := _find_narrow_base(node)) is not None:
                self._narrow_bases[node] = base
            sources = {self._sources[x] for x in node.operands if x.op != "literal"}
            source = sources.pop() if len(sources) == 1 else None
            self._sources[node] = node if source is None and node in self._narrow_bases else source
        self.has_narrow_nodes = bool(self._narrow_bases)

    def find_replacement(self, node: Expr) -> _Replacement | None:
        source, is_narrow = self._sources[node], self._narrow_bases.get(node) is node
        if source is None or source is node:
            return self._create_linear_form(node) if is_narrow or isinstance(node.attribute, Requantize) else None
        if node in self._narrow_bases:
            return self._replace_byte_function(node, source)
        if isinstance(node.attribute, Requantize) and (linear_form := self._create_linear_form(node)):
            return linear_form
        if _estimate_cost(node, self._find_narrow_inputs(node)) <= _WIDE_TABLE_COST:
            return None
        return _create_table(node, source, self._evaluate(node, [source])[1][0])

    def _replace_byte_function(self, node: Expr, source: Expr) -> _Replacement | None:
        keeps_width = node.dtype.itemsize == 1 == source.dtype.itemsize
        avoids_widening = keeps_width and any(x.dtype.itemsize > 1 for x in _list_nodes_between(node, [source]))
        if _estimate_cost(node, [source]) <= _BYTE_TABLE_COST and not avoids_widening:
            return None
        (inputs,), (results,) = self._evaluate(node, [source])
        if keeps_width and len(masks := set(results.view(UINT8) ^ inputs.astype(UINT8))) == 1:
            return _Replacement([source], lambda x: (x[0].bitcast(UINT8) ^ int(masks.pop())).bitcast(node.dtype))
        if (offsets := results.astype(INT32) - inputs).min() == offsets.max():
            return _Replacement([source], lambda x: (x[0].cast(INT32) + int(offsets[0])).cast(node.dtype))
        if self._has_fast_tables:
            return _create_table(node, source, results)
        # An input that is already in int32 registers would first have to be packed.
        is_loaded = _maps_loaded_bytes(node, source)
        form = self._create_two_piece_form(node, source, inputs, results) if is_loaded else None
        form = form or self._create_linear_form(node, [source])
        if form is None and not is_loaded:
            form = self._create_two_piece_form(node, source, inputs, results)
        return form or _create_table(node, source, results)

    def _create_two_piece_form(self, node: Expr, source: Expr, inputs: Array, results: Array) -> _Replacement | None:
        """The pieces meet at the input's zero point."""
        offsets = (
            x for x in _list_nodes_between(node, [source]) if x.op == "add" and self._narrow_bases.get(x) is source
        )
        knot = next((-int(x.operands[1].number) for x in offsets), 0)
        if max(map(abs, (knot, *get_bounds(source), *get_bounds(node)))) > 255:
            return None
        if (fit := fit_two_pieces(inputs, results, knot, get_bounds(node))) is None:
            return None
        if _maps_loaded_bytes(node, source):
            return _Replacement([source], lambda x: fit.build_in_bytes(x[0], results))
        return _Replacement([source], lambda x: fit.build_in_int16(x[0]))

    def _find_narrow_inputs(self, node: Expr) -> list[Expr]:
        """Return the nearest narrow nodes that `node` depends on, and the other variable arguments."""

        def list_operands(x: Expr) -> Sequence[Expr]:
            return () if x is not node and x in self._narrow_bases else x.operands

        leaves = (x for x in topological_sort([node], list_operands) if not list_operands(x))
        return list(dict.fromkeys(self._narrow_bases.get(x, x) for x in leaves if not self._operands.is_constant(x)))

    def _evaluate(self, node: Expr, sources: Sequence[Expr]) -> tuple[list[Array], Array]:
        """Return each source's values, and the results as [channels, *values of each source]."""
        first_index = len(self._operands.entries)
        function = _extract_function(node, sources, first_index)
        axes = [np.arange(low, high + 1, dtype=INT32) for low, high in map(get_bounds, sources)]
        arguments = [np.empty(0)] * first_index + [
            x.astype(y.dtype) for x, y in zip(np.ix_(*axes), sources, strict=True)
        ]
        channel_shape = self._get_channel_shape(node, sources)
        for x in self._list_constants(node, sources):
            values = np.broadcast_to(self._operands.read(x), channel_shape)
            arguments[x.attribute] = values.reshape(-1, *[1] * len(sources))
        return axes, np.broadcast_to(function.evaluate(arguments), (math.prod(channel_shape), *map(len, axes)))

    def _list_constants(self, node: Expr, sources: Sequence[Expr]) -> list[Expr]:
        return [x for x in _list_nodes_between(node, sources) if x.op == "argument"]

    def _get_channel_shape(self, node: Expr, sources: Sequence[Expr]) -> Shape:
        return np.broadcast_shapes(*map(self._operands.get_constant_shape, self._list_constants(node, sources)))

    def _create_linear_form(self, node: Expr, sources: list[Expr] | None = None) -> _Replacement | None:
        sources = sources or self._find_narrow_inputs(node)
        if not 0 < len(sources) <= 2 or not all(x in self._narrow_bases for x in sources):
            return None
        shape = self._get_channel_shape(node, sources)
        is_per_channel, (low, high) = math.prod(shape) > 1, get_bounds(node)
        if math.prod(shape) * 256 ** len(sources) > _MAX_GRID_SIZE or (is_per_channel and not self._fits_channels):
            return None
        if _estimate_cost(node, sources) <= (_PER_CHANNEL_LINEAR_COST if is_per_channel else _LINEAR_COST):
            return None
        # A computed input comes before a loaded one, so that the order of the operator's inputs does not matter.
        sources.sort(key=lambda x: -len(x.list_nodes()))
        slopes = np.stack([np.broadcast_to(self._differentiate(node, sources, x), shape).ravel() for x in sources], 1)
        if not np.isfinite(slopes).all():
            return None
        if (fit := fit_linear(*self._evaluate(node, sources), slopes, low, high)) is None:
            return None

        def multiply_add(inputs: Sequence[Expr], coefficients: Array) -> Expr:
            *factors, offset = (self._operands.add_constant(x.reshape(shape)) for x in coefficients)
            first, *others = (x.cast(INT32) * factor for x, factor in zip(inputs, factors, strict=True))
            return sum(others, first) + offset

        def build(inputs: Sequence[Expr]) -> Expr:
            total = multiply_add(inputs, fit.coarse)
            if fit.fine is not None:
                total += multiply_add(inputs, fit.fine) >> FINE_BITS
            return prims.clamp(total >> fit.shift, low, high).cast(node.dtype)

        return _Replacement(sources, build)

    def _differentiate(self, expr: Expr, sources: Sequence[Expr], variable: Expr) -> Array:
        """Return the slope of `expr` without its roundings and clamps, or NaN if it is not linear."""
        slopes: dict[Expr, Array] = {source: np.asarray(float(source is variable)) for source in sources}
        with np.errstate(all="ignore"):
            for node in _list_nodes_between(expr, sources):
                if self._operands.is_constant(node) or node.dtype.kind == "b":
                    slopes[node] = np.zeros(())
                elif node.op in ("add", "sub"):
                    slopes[node] = slopes[node.operands[0]] + slopes[node.operands[1]] * (1 if node.op == "add" else -1)
                else:
                    x, *parameters = sorted(node.operands, key=self._operands.is_constant)
                    is_linear = all(map(self._operands.is_constant, parameters))
                    if is_linear and (x is node.operands[0] or node.op == "mul"):
                        arrays = [self._operands.read(y).astype(FLOAT64) for y in parameters]
                        slopes[node] = slopes[x] * _get_gain(node, arrays)
                    else:
                        slopes[node] = np.asarray(np.nan)
        return slopes[expr]


def _maps_loaded_bytes(node: Expr, source: Expr) -> bool:
    return source.op == "argument" and source.dtype.itemsize == node.dtype.itemsize == 1


def _get_gain(node: Expr, parameters: Sequence[Array]) -> Array | float:
    """Return the factor by which `node` scales its one variable operand, given the values of the others."""
    if node.op in _ROUNDINGS or node.op in ("min", "max"):
        return 1
    if node.op == "mul" or isinstance(node.attribute, RequantizeInDouble):
        return parameters[0]
    if isinstance(node.attribute, Rescale | Requantize):
        return np.asarray(parameters[0] * 2 ** (parameters[1] - 31))
    match node.op:
        case "neg":
            return -1
        case "div":
            return 1 / parameters[0]
        case "high_product":
            return parameters[0] / 2**31
        case "shift_left":
            return 2 ** parameters[0]
        case "shift_right":
            return 2 ** -parameters[0]
    return np.nan


def _find_narrow_base(node: Expr) -> Expr | None:
    """If `node` is narrow, return it without casts and offsets. Bit fields and carries do not count as narrow."""
    if node.dtype.kind not in "iu" or node.dtype.itemsize > 4:
        return None
    low, high = get_bounds(node)
    if high - low > 255 or max(-low, high) >= 2**16:
        return None
    x = node.operands[0] if node.operands else node
    is_offset = node.op == "add" and node.operands[1].op == "literal" and node.dtype == INT32
    if (is_offset or is_lossless_cast(node)) and (base := _find_narrow_base(x)) is not None:
        return base
    return node if node.dtype.itemsize == 1 or node.op in ("macro", "min", "max", "lookup", "select") else None


def _list_nodes_between(node: Expr, sources: Sequence[Expr]) -> list[Expr]:
    """Return the nodes that compute `node` from `sources`, operands first."""
    return [x for x in topological_sort([node], lambda x: () if x in sources else x.operands) if x not in sources]


def _extract_function(node: Expr, sources: Sequence[Expr], first_index: int) -> Expr:
    """Return `node` with arguments from `first_index` on in place of `sources`."""
    rebuilt = {source: argument(index, source.dtype) for index, source in enumerate(sources, first_index)}
    for inner in _list_nodes_between(node, sources):
        rebuilt[inner] = inner.rebuild([rebuilt[x] for x in inner.operands])
    return rebuilt[node]


def _estimate_cost(node: Expr, sources: Sequence[Expr]) -> int:
    nodes = _list_nodes_between(node, sources)
    return sum(_RESCALE_COST if isinstance(x.attribute, Rescale) else _COSTS.get(x.op, 1) for x in nodes)


def _create_table(node: Expr, source: Expr, results: Array) -> _Replacement:
    """No two of 256 consecutive integers have the same low byte, so that is the index."""
    dtype, offset = node.dtype, 0
    if dtype.itemsize > 1 and _find_narrow_base(node) is not None:
        low, high = get_bounds(node)
        dtype = INT8 if get_value_range(INT8)[0] <= low and high <= get_value_range(INT8)[1] else UINT8
        offset = low if dtype == UINT8 and not 0 <= low <= high <= 255 else 0
    stored = (results - offset if offset else results).astype(dtype)
    entries, (first, last) = np.full(256, stored[0]), get_bounds(source)
    entries[np.arange(first, last + 1) & 255] = stored

    def build(inputs: Sequence[Expr]) -> Expr:
        looked_up = Expr.operate("lookup", inputs[0].cast(UINT8), attribute=Table(entries.dtype, entries.tobytes()))
        return looked_up.cast(node.dtype) + offset if offset else looked_up.cast(node.dtype)

    return _Replacement([source], build)
