"""Exact simplification of integer expressions, based on the bounds of their values."""

import dataclasses
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache

from nnjit.ir import INT32, DType, Expr, Macro, get_value_range, literal
from nnjit.prims import Requantize
from nnjit.prims.lowered import BoundedCast, Saturate
from nnjit.prims.rescaling import Rescale

type Bounds = tuple[int, int]
"""The minimum and the maximum, both inclusive."""

_COMMUTATIVE = frozenset(["add", "mul", "min", "max", "and", "or", "xor"])
_IDENTITY_ELEMENTS = {"add": 0, "sub": 0, "mul": 1, "or": 0, "xor": 0, "shift_left": 0, "shift_right": 0}
_MAX_OFFSET = 2**24  # sums of a few such literals cannot overflow


@dataclass(frozen=True)
class AssumeBounds(Macro):
    """The identity. It records what is known about an argument from the value that it reads."""

    dtype: DType
    low: int
    high: int

    def expand(self, *operands: Expr) -> Expr:
        return operands[0]


@lru_cache(maxsize=8192)
def get_bounds(node: Expr) -> Bounds:
    """Return bounds of an integer or bool expression. Query operands first, so that the recursion stays shallow."""
    low, high = map(int, get_value_range(node.dtype))
    extremes = _list_extremes(node)
    if extremes and low <= min(extremes) and max(extremes) <= high:
        return min(extremes), max(extremes)
    return low, high


def _list_extremes(node: Expr) -> list[int]:
    """Return values whose range contains the result, if the operation does not wrap."""
    if node.op == "literal":
        return [int(node.number)]
    if node.op == "lookup":
        return [int(node.attribute.entries.min()), int(node.attribute.entries.max())]
    if isinstance(node.attribute, Requantize | Saturate | BoundedCast | AssumeBounds):
        return [node.attribute.low, node.attribute.high]
    if not node.operands or any(x.dtype.kind == "f" for x in node.operands):
        return []
    a, b = get_bounds(node.operands[0]), get_bounds(node.operands[-1])
    match node.op:
        case "cast" if node.dtype.kind != "b":
            return list(a)
        case "select":
            return [*get_bounds(node.operands[1]), *b]
        case "add":
            return [a[0] + b[0], a[1] + b[1]]
        case "sub":
            return [a[0] - b[1], a[1] - b[0]]
        case "mul":
            return [x * y for x in a for y in b]
        case "abs":
            return [0, max(-a[0], a[1])]
        case "min" | "max":
            return list(map(min if node.op == "min" else max, a, b, strict=True))
        case "shift_right" if b[0] >= 0 and b[1] < 8 * node.dtype.itemsize:
            return [x >> y for x in a for y in b]
        case "shift_left" if b[0] >= 0 and b[1] < 8 * node.dtype.itemsize:
            return [x << y for x in a for y in b]
        case "high_product":
            return [(x * y + 2**30) >> 31 for x in a for y in b]
        case "and" if b[0] >= 0:
            return [0, b[1]]
        case "macro" if isinstance(node.attribute, Rescale) and b[0] >= -31 and b[1] <= 30:
            if max(-a[0], a[1]) << max(b[1], 0) < 2**31:
                products = [x * y >> (31 - shift) for x in a for y in get_bounds(node.operands[1]) for shift in b]
                return [min(products) - 1, max(products) + 1]
    return []


def simplify(expr: Expr) -> Expr:
    return expr.transform(simplify_node)


def simplify_node(node: Expr) -> Expr:
    """Simplify a node whose operands are already simplified."""
    if not node.operands:
        return node
    if all(x.op == "literal" for x in node.operands):
        return literal(node.evaluate([]).flat[0], node.dtype)
    if node.op == "select" and node.operands[0].op == "literal":
        return node.operands[1 if node.operands[0].number else 2]
    if node.op == "less" and node.operands[0].dtype.kind in "iu":
        (left_min, left_max), (right_min, right_max) = map(get_bounds, node.operands)
        return literal(left_max < right_min, node.dtype) if left_max < right_min or left_min >= right_max else node
    if node.dtype.kind not in "iu":
        return node
    get_bounds(node)
    if isinstance(macro := node.attribute, Requantize) and macro.dtype != INT32:
        return Expr("macro", node.operands, INT32, dataclasses.replace(macro, dtype=INT32)).cast(macro.dtype)
    if node.op == "cast" and is_lossless_cast(node.operands[0]):
        return node.operands[0].operands[0].cast(node.dtype)
    if len(node.operands) == 2 and node.op in _COMMUTATIVE and node.operands[0].op == "literal":
        node = node.rebuild(node.operands[::-1])
    if len(node.operands) == 2 and node.operands[1].op == "literal":
        return _simplify_with_literal(node, node.operands[0], int(node.operands[1].number))
    return node


def is_lossless_cast(node: Expr) -> bool:
    """Return whether `node` converts an integer to another integer type and keeps its value."""
    if node.op != "cast" or node.dtype.kind not in "iu" or node.operands[0].dtype.kind not in "iu":
        return False
    return get_bounds(node) == get_bounds(node.operands[0])


def _simplify_with_literal(node: Expr, x: Expr, number: int) -> Expr:
    if _IDENTITY_ELEMENTS.get(node.op) == number:
        return x
    if (node.op == "max" and get_bounds(x)[0] >= number) or (node.op == "min" and get_bounds(x)[1] <= number):
        return x
    if node.op == "and" and number == 0:
        return node.operands[1]
    if node.op == "high_product" and x.op == "shift_left" and x.operands[1].op == "literal":
        # The product is a multiple of 2**31 if the remainder is 0, so nothing is rounded.
        factor, remainder = divmod(number << (int(x.operands[1].number) & 31), 2**31)
        if not remainder and abs(factor) < 2**31 and get_bounds(x) != get_value_range(INT32):
            return simplify_node(x.operands[0] * factor)
    if node.op not in ("add", "sub") or node.dtype != INT32 or abs(number) >= _MAX_OFFSET:
        return node
    if node.op == "sub":
        return simplify_node(x + -number)
    if x.op == "add" and x.operands[1].op == "literal" and abs(int(x.operands[1].number)) < _MAX_OFFSET:
        return simplify_node(x.operands[0] + (int(x.operands[1].number) + number))
    return node


def fold_zero_points(expr: Expr) -> Expr:
    """Fold a literal that is added to a Requantize into it, unless that would duplicate the Requantize."""
    use_counts = Counter(operand for node in expr.list_nodes() for operand in set(node.operands))
    rebuilt: dict[Expr, Expr] = {}
    for node in expr.list_nodes():
        rebuilt[node] = result = node.rebuild([rebuilt[x] for x in node.operands])
        is_offset = node.op == "add" and node.dtype == INT32 and node.operands[1].op == "literal"
        if is_offset and use_counts[node.operands[0]] == 1:
            x, offset = result.operands[0], int(node.operands[1].number)
            if isinstance(old := x.attribute, Requantize) and max(map(abs, (old.low, old.high, offset))) < _MAX_OFFSET:
                new = dataclasses.replace(
                    old, zero_point=old.zero_point + offset, low=old.low + offset, high=old.high + offset
                )
                rebuilt[node] = Expr("macro", x.operands, INT32, new)
    return rebuilt[expr]


def sort_commutative_operands(expr: Expr) -> Expr:
    """Put the deeper operand of each sum and product first, so that `a + b` and `b + a` share a kernel."""
    depths: dict[Expr, int] = {}

    def sort_operands(node: Expr) -> Expr:
        if node.op in ("add", "mul") and depths[node.operands[0]] < depths[node.operands[1]]:
            node = node.rebuild(node.operands[::-1])
        depths[node] = max([depths[x] for x in node.operands], default=-(node.op == "literal")) + 1
        return node

    return expr.transform(sort_operands)
