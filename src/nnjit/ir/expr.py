"""Scalar expressions: what an elementwise primitive computes for each element."""

import operator
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, ClassVar, NamedTuple, Self, cast

import numpy as np

from nnjit.ir.arithmetic import Arithmetic
from nnjit.ir.order import topological_sort
from nnjit.ir.scalar import OPERATIONS, convert
from nnjit.ir.types import BOOL, FLOAT16, INT32, UINT8, Array, DType, Number, get_value_range
from nnjit.support.errors import InvalidModelError


class Table(NamedTuple):
    """The entries of a `lookup`."""

    dtype: DType
    data: bytes

    @property
    def entries(self) -> Array:
        return np.frombuffer(self.data, self.dtype)

    def __repr__(self) -> str:
        return f"{self.dtype}[{len(self.entries)}]"


class Macro:
    """The attribute of a `macro`: a composite operation, which stays unexpanded so that passes can match it."""

    dtype: DType

    def expand(self, *operands: Expr) -> Expr:
        raise NotImplementedError


class Expr(Arithmetic):
    """An immutable node. Equal expressions are the same object.

    Besides `scalar.OPERATIONS`, `op` may be: `argument`, `literal`, `select`, `cast`, `bitcast`, `lookup` or `macro`.
    """

    op: str
    operands: tuple[Expr, ...]
    attribute: Any
    _interned: ClassVar[weakref.WeakValueDictionary[Hashable, Expr]] = weakref.WeakValueDictionary()

    def __new__(cls, op: str, operands: tuple[Expr, ...], dtype: DType, attribute: Hashable = None) -> Self:
        key = (op, operands, dtype, attribute)
        node = cls._interned.get(key)
        if node is None:
            node = super().__new__(cls)
            node.op, node.operands, node.dtype, node.attribute = key
            node = cls._interned.setdefault(key, node)  # last, so that no thread reads it before its fields are set
        return cast(Self, node)

    @classmethod
    def operate(cls, op: str, *operands: Any, attribute: Hashable = None) -> Self:
        typed_operands = operands[1:] if op == "select" else operands
        common_dtype = (
            next((x.dtype for x in typed_operands if isinstance(x, Expr)), None) or np.asarray(typed_operands[0]).dtype
        )
        nodes = tuple(x if isinstance(x, Expr) else literal(x, common_dtype) for x in operands)
        return cls(op, nodes, _infer_result_type(op, [node.dtype for node in nodes], attribute), attribute)

    @cached_property
    def number(self) -> Any:
        """The value of a literal, as a NumPy scalar."""
        return np.frombuffer(self.attribute, self.dtype)[0]

    def list_nodes(self) -> list[Expr]:
        """Return each node once, in topological order."""
        return [*self._dependencies, self]

    @cached_property
    def _dependencies(self) -> list[Expr]:
        return topological_sort(self.operands, operator.attrgetter("operands"))

    def rebuild(self, operands: Sequence[Expr]) -> Expr:
        new_operands = tuple(operands)
        return self if new_operands == self.operands else Expr(self.op, new_operands, self.dtype, self.attribute)

    def transform(self, rewrite_node: Callable[[Expr], Expr]) -> Expr:
        """Pass each node to `rewrite_node`, bottom up."""
        replacements: dict[Expr, Expr] = {}
        for node in self.list_nodes():
            replacements[node] = rewrite_node(
                node.rebuild([replacements[x] for x in node.operands]) if node.operands else node
            )
        return replacements[self]

    def substitute(self, arguments: Mapping[int, Expr]) -> Expr:
        """Return this expression with `arguments[i]` in place of argument i."""
        replacements: dict[Expr, Expr] = {}
        for node in self.list_nodes():
            is_argument = node.op == "argument"
            replacements[node] = (
                arguments[node.attribute] if is_argument else node.rebuild([replacements[x] for x in node.operands])
            )
        return replacements[self]

    def expand_macros(self) -> Expr:
        """Return this expression with every macro replaced by its definition."""
        return self.transform(lambda x: x.attribute.expand(*x.operands).expand_macros() if x.op == "macro" else x)

    def evaluate(self, arguments: Sequence[Array]) -> Array:
        nodes = self.list_nodes()
        last_user = {operand: node for node in nodes for operand in node.operands}
        results: dict[Expr, Array] = {}
        with np.errstate(all="ignore"):
            for node in nodes:
                result = node._compute([results[x] for x in node.operands], arguments)
                results[node] = np.asarray(result, node.dtype)
                for operand in node.operands:
                    if last_user[operand] is node:
                        results.pop(operand, None)
        return results[nodes[-1]]

    def _compute(self, operands: list[Array], arguments: Sequence[Array]) -> Any:
        match self.op:
            case "argument":
                return arguments[self.attribute]
            case "literal":
                return self.number
            case "select":
                return np.where(*operands)
            case "cast":
                return convert(operands[0], self.dtype)
            case "bitcast":
                return operands[0].view(self.dtype)
            case "lookup":
                return self.attribute.entries.take(operands[0], mode="clip")
            case "macro":
                return get_macro_definition(self.attribute, *[x.dtype for x in self.operands]).evaluate(operands)
        return OPERATIONS[self.op].evaluate(*operands)

    @cached_property
    def _text(self) -> str:
        names: dict[Expr, str] = {}
        lines: list[str] = []
        for node in self.list_nodes():
            if node.op == "argument":
                names[node] = f"${node.attribute}:{node.dtype}"
            elif node.op == "literal":
                names[node] = f"{node.number}:{node.dtype}"
            else:
                names[node] = f"t{len(lines)}"
                detail = "" if node.attribute is None else f"<{node.attribute}>"
                lines.append(f"{names[node]} = {node.op}{detail}({', '.join(names[x] for x in node.operands)})")
        return "; ".join(lines) or names[self]

    def __repr__(self) -> str:
        return self._text


def argument(index: int, dtype: DType) -> Expr:
    return Expr("argument", (), dtype, index)


@lru_cache(maxsize=1024)
def get_macro_definition(macro: Macro, *operand_types: DType) -> Expr:
    """Return the expansion of `macro` with argument i as operand i."""
    return macro.expand(*[argument(index, dtype) for index, dtype in enumerate(operand_types)])


def literal(number: Number, dtype: DType) -> Expr:
    if dtype.kind in "iu":
        low, high = get_value_range(dtype)
        python_number = number.item() if isinstance(number, np.generic) else number
        if not low <= python_number <= high or python_number != int(python_number):
            raise InvalidModelError(f"{number} is not a value of type {dtype}")
    with np.errstate(over="ignore"):
        return Expr("literal", (), dtype, dtype.type(number).tobytes())


def _infer_result_type(op: str, types: list[DType], attribute: Any) -> DType:
    first = types[0]
    if op == "macro" or (op == "lookup" and first in (INT32, UINT8)):
        return cast(DType, attribute.dtype)
    if op == "cast" and first.kind in "biuf" and attribute.kind in "biuf":
        return cast(DType, attribute)
    if op == "bitcast" and first.itemsize == attribute.itemsize and BOOL not in (first, attribute):
        return cast(DType, attribute)
    if op == "select" and first == BOOL and types[1] == types[2]:
        return types[1]
    # float16 is for storage: cast it to compute.
    if op in OPERATIONS and first.kind in OPERATIONS[op].kinds and first != FLOAT16 and set(types) == {first}:
        return BOOL if OPERATIONS[op].is_comparison else first
    raise InvalidModelError(f"cannot apply {op} to {', '.join(map(str, types))}")
