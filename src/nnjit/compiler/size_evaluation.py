"""Partial evaluation of small integer tensors to symbolic dimensions, such as the results of SHAPE arithmetic."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from nnjit.ir import BOOL, Array, Dim, Elementwise, Expr, Input, Sizes, Value
from nnjit.ir.evaluation import evaluate
from nnjit.ir.order import topological_sort
from nnjit.ir.symbolic import are_static, find_symbols, get_hint, indicate_less, max_dim, min_dim
from nnjit.prims.division import FloorDivide, FloorModulo
from nnjit.prims.movement import Concatenate, Gather, Pad
from nnjit.prims.reductions import Reduce
from nnjit.prims.views import View

MAX_ELEMENTS = 64
_MAX_PREDICTED_ELEMENTS = 4096


def _divide(a: Dim, b: Dim) -> Dim:
    """Rounds towards zero."""
    return -_divide(a, -b) if b < 0 else _floor_divide(max_dim(a, 0), b) - _floor_divide(max_dim(-a, 0), b)


def _floor_divide(a: Dim, b: Dim) -> Dim:
    return 0 if b == 0 else a // b


# A bool is 0 or 1, so that a comparison needs no guard.
_INTEGER_OPERATIONS: dict[str, Callable[..., Dim]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "div": _divide,
    "min": min_dim,
    "max": max_dim,
    "abs": lambda a: max_dim(a, -a),
    "less": indicate_less,
    "less_equal": lambda a, b: 1 - indicate_less(b, a),
    "equal": lambda a, b: 1 - indicate_less(a, b) - indicate_less(b, a),
    "select": lambda condition, a, b: b + condition * (a - b),
    "cast": lambda a: a,
}
_MACROS: dict[type, Callable[..., Dim]] = {
    FloorDivide: _floor_divide,
    FloorModulo: lambda a, b: a - _floor_divide(a, b) * b,
}
_BOOL_OPERATIONS: dict[str, Callable[..., Dim]] = {
    "and": min_dim,
    "or": max_dim,
    "xor": lambda a, b: max_dim(a - b, b - a),
    "not": lambda a: 1 - a,
    "cast": lambda a: min_dim(max_dim(a, -a), 1),
}


def has_symbolic_form(value: Value) -> bool:
    """Return whether `evaluate_symbolically` can compute `value` from its operands' elements."""
    tensors = (value, *value.operands)
    if not all(x.dtype.kind in "bi" and are_static(x.shape) and x.size <= MAX_ELEMENTS for x in tensors):
        return False
    match value.primitive:
        case Elementwise(expr):
            return all(node.op in ("argument", "literal") or _find_operation(node) for node in expr.list_nodes())
        case Gather():
            return value.operands[1].is_constant
        case View() | Pad():
            return not find_symbols(value.primitive)
    return isinstance(value.primitive, Sizes | Concatenate | Reduce)


def has_selection(value: Value) -> bool:
    """The symbolic form of a selection is long, so it is better left to a kernel where one has to run anyway."""
    return isinstance(value.primitive, Elementwise) and any(x.op == "select" for x in value.primitive.expr.list_nodes())


def evaluate_symbolically(value: Value, operands: Sequence[Array]) -> Array:
    """The operands and the result are object arrays of dimensions."""
    match value.primitive:
        case Sizes(dims):
            return create_dim_array(dims, value.shape)
        case Elementwise(expr):
            columns = zip(*(np.broadcast_to(x, value.shape).flat for x in operands), strict=True)
            return create_dim_array([_evaluate_expression(expr, arguments) for arguments in columns], value.shape)
        case Reduce(combine, axes):
            rows = np.moveaxis(operands[0], axes, range(-len(axes), 0)).reshape(value.size, -1)
            return create_dim_array([functools.reduce(_INTEGER_OPERATIONS[combine], row) for row in rows], value.shape)
        case Gather():
            return _move_elements(value, operands[:1], value.operands[1].read())
    return _move_elements(value, operands)


def _move_elements(value: Value, operands: Sequence[Array], *parameters: Array) -> Array:
    """Apply a data-movement primitive to the elements' indices."""
    elements = [element for x in operands for element in x.flat]
    starts = np.cumsum([0, *(x.size for x in operands)])
    indices = [np.arange(start, start + x.size).reshape(x.shape) for start, x in zip(starts, operands, strict=False)]
    moved = value.primitive.evaluate(*indices, *parameters)
    return create_dim_array([elements[index] for index in moved.flat], value.shape)


def create_dim_array(dims: Sequence[Dim], shape: Sequence[int]) -> Array:
    return np.fromiter(dims, object, len(dims)).reshape(shape)


def _find_operation(node: Expr) -> Callable[..., Dim] | None:
    is_narrow = node.dtype != BOOL and (node.dtype.kind != "i" or node.dtype.itemsize < 4)
    if is_narrow or any(x.dtype.kind == "f" for x in node.operands):
        return None
    if node.op == "macro":
        return _MACROS.get(type(node.attribute))
    return (_BOOL_OPERATIONS.get(node.op) if node.dtype == BOOL else None) or _INTEGER_OPERATIONS.get(node.op)


def _evaluate_expression(expr: Expr, arguments: Sequence[Dim]) -> Dim:
    results: dict[Expr, Dim] = {}
    for node in expr.list_nodes():
        if operation := node.operands and _find_operation(node):
            results[node] = operation(*[results[x] for x in node.operands])
        else:
            results[node] = arguments[node.attribute] if node.op == "argument" else int(node.number)
    return results[expr]


def predict_contents(value: Value, examples: Mapping[Value, Array]) -> Array | None:
    """Return what `value` holds for the example inputs and the hints, if that is cheap to compute."""
    arguments: dict[Value, Array] = {}
    for node in topological_sort([value], lambda x: () if x.is_constant or x in examples else x.operands):
        if node in examples:
            arguments[node] = examples[node]
        elif isinstance(node.primitive, Sizes) and node.primitive.dims:
            arguments[node] = np.array(list(map(get_hint, node.primitive.dims)), node.dtype).reshape(node.shape)
        elif (
            isinstance(node.primitive, Input) or node.primitive.has_effect or find_symbols((node.type, node.primitive))
        ):
            return None
        if not are_static(node.shape) or node.size > _MAX_PREDICTED_ELEMENTS:
            return None
    return evaluate([value], arguments)[0]
