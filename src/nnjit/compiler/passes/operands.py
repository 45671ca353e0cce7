"""The operands of an expression that is being specialised, and the evaluation of its constant parts."""

import math
from collections.abc import Sequence

import numpy as np

from nnjit.ir import Array, Elementwise, Expr, Shape, Value, apply, argument, broadcast_shapes, constant

MAX_EAGER_SIZE = 1 << 16
"""Constants of more elements are not read while specialising. They stay lazy, and are computed in chunks."""


class OperandTable:
    """Entry i is the constant that argument i reads, or else the index of the original operand."""

    def __init__(self, operands: Sequence[Value]) -> None:
        self.entries: list[int | Value] = [x if x.is_constant else index for index, x in enumerate(operands)]
        self._arrays: dict[Expr, Array] = {}
        self._is_constant: dict[Expr, bool] = {}

    def add_constant(self, data: Array | Value) -> Expr:
        value = data if isinstance(data, Value) else constant(data)
        self.entries.append(value)
        return argument(len(self.entries) - 1, value.dtype)

    def is_constant(self, expr: Expr) -> bool:
        is_constant = self._is_constant
        if expr not in is_constant:
            for node in [expr] if all(x in is_constant for x in expr.operands) else expr.list_nodes():
                is_variable = node.op == "argument" and isinstance(self.entries[node.attribute], int)
                is_constant[node] = not is_variable and all(map(is_constant.get, node.operands))
        return is_constant[expr]

    def list_constants(self, expr: Expr) -> dict[Expr, Value]:
        """Return the constant arguments of `expr`, with their values."""
        arguments = (node for node in expr.list_nodes() if node.op == "argument")
        return {node: value for node in arguments if isinstance(value := self.entries[node.attribute], Value)}

    def get_constant_shape(self, expr: Expr) -> Shape:
        """Return the shape that the constant arguments of `expr` broadcast to."""
        return broadcast_shapes((), *[value.shape for value in self.list_constants(expr).values()])

    def is_readable(self, expr: Expr) -> bool:
        if expr in self._arrays or expr.op == "literal":
            return True
        return self.is_constant(expr) and math.prod(self.get_constant_shape(expr)) <= MAX_EAGER_SIZE

    def read(self, expr: Expr) -> Array:
        """Evaluate an expression that `is_readable`."""
        if expr.op == "literal":
            return np.asarray(expr.number)
        if expr not in self._arrays:
            constants = self.list_constants(expr)
            arguments = [np.empty(0)] * len(self.entries)
            for node, value in constants.items():
                if node not in self._arrays:
                    self._arrays[node] = value.read()
                arguments[node.attribute] = self._arrays[node]
            self._arrays[expr] = expr.evaluate(arguments) if expr.operands else self._arrays[expr]
        return self._arrays[expr]

    def precompute(self, expr: Expr) -> Expr:
        """Return one argument in place of a constant expression."""
        if expr.op == "argument" and expr not in self._arrays:
            return expr
        if self.is_readable(expr):
            return self.add_constant(self.read(expr))
        constants = self.list_constants(expr)
        renumbered = {node.attribute: argument(index, node.dtype) for index, node in enumerate(constants)}
        return self.add_constant(apply(Elementwise(expr.substitute(renumbered)), *constants.values()))
