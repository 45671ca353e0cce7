"""Primitives that have several results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from nnjit.ir import UINT8, Array, Primitive, TensorType, Value, apply
from nnjit.ir.value import check_work

TOKEN_TYPE = TensorType(UINT8, ())
"""The type of a value that has no contents of its own."""


class MultiResultPrimitive(Primitive):
    """A primitive whose value is a token, from which `Result` extracts each result."""

    result_types: Callable[..., tuple[TensorType, ...]]

    def result_type(self, *operands: TensorType) -> TensorType:
        self.result_types(*operands)
        return TOKEN_TYPE


@dataclass(frozen=True)
class Result(Primitive):
    index: int
    type: TensorType

    def result_type(self, _: TensorType) -> TensorType:
        return self.type

    def evaluate(self, results: Sequence[Array]) -> Array:
        return results[self.index]


def apply_multi_result(primitive: MultiResultPrimitive, *operands: Value) -> list[Value]:
    return extract_results(check_work(apply(primitive, *operands)))


def extract_results(token: Value) -> list[Value]:
    assert isinstance(token.primitive, MultiResultPrimitive)
    types = token.primitive.result_types(*(x.type for x in token.operands))
    return [apply(Result(index, type), token) for index, type in enumerate(types)]
