"""SORT: a radix sort where the comparator orders by keys, and otherwise a sorting network. Both are stable."""

from collections.abc import Sequence
from typing import NamedTuple

from nnjit import prims
from nnjit.ir import BOOL, INT32, Expr, Value, argument, constant
from nnjit.ir.symbolic import is_provably_equal
from nnjit.ops.indexing import take
from nnjit.ops.ranges import iota
from nnjit.ops.reshaping import expand_dims, flatten_to_matrix
from nnjit.ops.stablehlo.computation import Computation
from nnjit.ops.stablehlo.elementwise import canonicalize_float, make_total_order_key
from nnjit.ops.validation import check_same_shape
from nnjit.prims.views import is_empty
from nnjit.support.errors import InvalidModelError


class _SortKey(NamedTuple):
    expr: Expr  # of the comparator's even arguments
    is_descending: bool


def sort(inputs: Sequence[Value], dimension: int, comparator: Computation) -> list[Value]:
    """`comparator` takes the left and the right element of each input in turn, and tests that the left sorts first."""
    check_same_shape(*inputs)
    expected, result_types = tuple(x.dtype for x in _duplicate_each(inputs)), [x.dtype for x in comparator.results]
    if comparator.parameter_types != expected or result_types != [BOOL]:
        raise InvalidModelError(
            f"the comparator must map {list(map(str, expected))} to one bool, "
            f"not {list(map(str, comparator.parameter_types))} to {list(map(str, result_types))}"
        )
    moved = [prims.move_axis(x, dimension, -1) for x in inputs]
    if is_empty(moved[0]) or is_provably_equal(moved[0].shape[-1], 1):
        return list(inputs)
    matrices = [flatten_to_matrix(x, x.rank - 1) for x in moved]
    if keys := _match_keys(comparator.results[0]):
        order = _argsort_by_keys(matrices, keys, comparator)
    else:
        order = _argsort_by_network(matrices, comparator)
    return [prims.move_axis(prims.reshape(_permute_rows(x, order), moved[0].shape), -1, dimension) for x in matrices]


def _match_keys(expr: Expr) -> list[_SortKey] | None:
    """Parse `key(a) < key(b)`, or a lexicographic chain `key(a) < key(b) or (key(a) == key(b) and rest)`."""
    if expr.op in ("less", "less_equal"):
        left, right = expr.operands
        sides = {node.attribute % 2 for node in left.list_nodes() if node.op == "argument"}
        if len(sides) != 1 or _swap_sides(left) is not right:
            return None
        return [_SortKey(left, False) if sides == {0} else _SortKey(right, True)]
    if expr.op != "or":
        return None
    for first, tie_break in (expr.operands, expr.operands[::-1]):
        if first.op == "less" and tie_break.op == "and":
            for tie, rest in (tie_break.operands, tie_break.operands[::-1]):
                if tie.op == "equal" and set(tie.operands) == set(first.operands):
                    major, minor = _match_keys(first), _match_keys(rest)
                    return major + minor if major and minor else None
    return None


def _swap_sides(expr: Expr) -> Expr:
    return expr.transform(lambda x: argument(x.attribute ^ 1, x.dtype) if x.op == "argument" else x)


def _argsort_by_keys(matrices: Sequence[Value], keys: Sequence[_SortKey], comparator: Computation) -> Value:
    """One stable sort for each key, from the least significant."""

    def evaluate_key(key: _SortKey) -> Value:
        (values,) = Computation(comparator.parameter_types, (key.expr,)).apply(*_duplicate_each(matrices))
        if values.dtype.kind == "f":
            values = make_total_order_key(canonicalize_float(values))
        return values if key.is_descending else ~values

    length = matrices[0].shape[1]
    order = prims.top_indices(evaluate_key(keys[-1]), length)
    for key in reversed(keys[:-1]):
        order = _permute_rows(order, prims.top_indices(_permute_rows(evaluate_key(key), order), length))
    return order


def _argsort_by_network(matrices: Sequence[Value], comparator: Computation) -> Value:
    """A bitonic network whose exchanges all put the lesser element first, so that any length can omit the rest.

    Stage `mask` pairs position `i` with `i ^ mask`. Only the inputs that the comparator reads move through it.
    """
    row_count, length = matrices[0].shape
    masks = [
        mask
        for level in range((length - 1).bit_length())
        for mask in ((2 << level) - 1, *(1 << bit for bit in reversed(range(level))))
    ]
    compared = sorted({node.attribute // 2 for node in comparator.results[0].list_nodes() if node.op == "argument"})
    positions = iota(length)

    def precedes(left: Sequence[Value], right: Sequence[Value]) -> Value:
        pairs = dict(zip(compared, zip(left, right, strict=True), strict=True))
        operands = [y for index, x in enumerate(matrices) for y in pairs.get(index, [constant(0, x.dtype)] * 2)]
        return comparator.apply(*operands)[0]

    def run_stage(current: list[Value], elements: list[Value]) -> tuple[list[Value], list[Value]]:
        partners = positions ^ elements[0]
        partners = prims.select(partners < length, partners, positions)
        other = [prims.gather(x, partners) for x in current]
        forward, backward = precedes(current[1:], other[1:]), precedes(other[1:], current[1:])
        # Ties go by original index. The test is antisymmetric, so even an inconsistent comparator gives a permutation.
        is_current_first = prims.select(forward ^ backward, forward, current[0] < other[0])
        exchanges = is_current_first ^ expand_dims(positions < partners, 1)
        return [prims.select(exchanges, new, old) for old, new in zip(current, other, strict=True)], []

    indices = prims.broadcast_to(expand_dims(positions, 1), (length, row_count))
    columns = [indices, *(prims.transpose(matrices[index], (1, 0)) for index in compared)]
    (order, *_), _ = prims.loop(run_stage, columns, [constant(masks, INT32)])
    return prims.transpose(order, (1, 0))


def _permute_rows(matrix: Value, order: Value) -> Value:
    return take(matrix, order, 1, batch_axes=1)


def _duplicate_each(values: Sequence[Value]) -> list[Value]:
    return [x for x in values for _ in range(2)]
