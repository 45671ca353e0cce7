"""Evaluation of values with NumPy. Large constants are computed in row chunks, so that memory stays bounded."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Protocol, Self

import numpy as np

from nnjit.ir.order import topological_sort
from nnjit.ir.primitive import Constant, Primitive
from nnjit.ir.types import Array, TensorType
from nnjit.support import limits

CHUNK_ELEMENTS = 1 << 20
_FREE_STEPS_PER_STORED_ELEMENT = 32  # so that the limit on folding is no limit on the size of a model's weights


class Node(Protocol):
    primitive: Primitive
    type: TensorType
    size: int

    @property
    def operands(self) -> tuple[Self, ...]: ...


def evaluate[N: Node](outputs: Sequence[N], arguments: Mapping[N, Array]) -> list[Array]:
    """Compute `outputs` from the values in `arguments`."""
    order = topological_sort(outputs, lambda value: () if value in arguments else value.operands)
    output_set = set(outputs)
    last_user = {operand: value for value in order for operand in value.operands if operand not in output_set}
    results = dict(arguments)
    with np.errstate(all="ignore"):
        for value in order:
            if value not in results:
                results[value] = value.primitive.evaluate(*(results[x] for x in value.operands))
                for operand in value.operands:
                    if last_user.get(operand) is value:
                        results.pop(operand, None)
    # The token of a primitive with several results is their list.
    return [x if isinstance(x := results[value], list) else np.asarray(x) for value in outputs]


def evaluate_constant(value: Node) -> Array:
    """Like `evaluate`, but compute in row chunks where rows are independent, to bound the memory."""
    order = topological_sort([value], lambda x: x.operands)
    arguments: dict[Node, Array] = {}
    for node in order:
        is_row_reduction = any(x.size > max(node.size, CHUNK_ELEMENTS) for x in node.operands)
        if (is_row_reduction or node is value) and node.size > 1 and _find_row_operands(node):
            arguments[node] = np.concatenate(list(iterate_row_chunks(node, arguments=arguments)))
    return evaluate([value], arguments)[0]


def iterate_row_chunks(value: Node, multiple: int = 1, arguments: Mapping[Node, Array] = {}) -> Iterator[Array]:
    """Yield a constant in consecutive ranges of axis 0. All but the last have a `multiple` of rows."""
    reader = RowReader(value, arguments)
    row_count = value.type.shape[0]
    step = max(1, reader.chunk_rows // multiple) * multiple
    for start in range(0, row_count, step):
        yield reader.read_rows(start, min(start + step, row_count))


class RowReader:
    """Computes ranges of axis 0 of a constant. `arguments` has values that are already computed."""

    def __init__(self, value: Node, arguments: Mapping[Node, Array] = {}) -> None:
        self._row_operands: dict[Node, Sequence[bool] | None] = {}

        def get_sliced_operands(node: Node) -> Iterable[Node]:
            flags = self._row_operands[node] = None if node in arguments else _find_row_operands(node)
            return [x for x, is_sliced in zip(node.operands, flags or (), strict=False) if is_sliced]

        self._order = topological_sort([value], get_sliced_operands)
        unsliced_nodes: list[Node] = []
        for node in self._order:
            if (flags := self._row_operands[node]) is not None:
                unsliced_nodes += _select_unsliced(node, flags)
            elif not isinstance(node.primitive, Constant):
                unsliced_nodes.append(node)
        self._unsliced_arrays = dict(zip(unsliced_nodes, evaluate(unsliced_nodes, arguments), strict=True))
        max_size = max(node.size for node in self._order)
        self.chunk_rows = max(1, value.type.shape[0] * CHUNK_ELEMENTS // max(max_size, 1))

    def read_rows(self, start: int, stop: int) -> Array:
        rows: dict[Node, Array] = {}
        with np.errstate(all="ignore"):
            for node in self._order:
                if (flags := self._row_operands[node]) is not None:
                    sources = [rows if is_sliced else self._unsliced_arrays for is_sliced in flags]
                    rows[node] = node.primitive.evaluate_rows(*map(dict.__getitem__, sources, node.operands))
                elif isinstance(node.primitive, Constant):
                    rows[node] = node.primitive.data[start:stop]
                else:
                    rows[node] = self._unsliced_arrays[node][start:stop]
        return rows[node]


def _find_row_operands(node: Node) -> Sequence[bool] | None:
    if not node.type.shape or node.type.shape[0] < 2:
        return None
    return node.primitive.find_row_operands(node.type, *[x.type for x in node.operands])


def _select_unsliced(node: Node, flags: Sequence[bool]) -> list[Node]:
    return [x for x, is_sliced in zip(node.operands, flags, strict=True) if not is_sliced]


def check_folding(constants: Iterable[Node]) -> None:
    """Apply the limits to the computation of `constants`. NumPy computes them, far more slowly than kernels."""
    work = streaming_work = stored_size = 0
    for node in topological_sort(constants, lambda x: x.operands):
        if not node.operands:
            stored_size += node.size
        elif _find_row_operands(node) and any(x.size >= node.size for x in node.operands):
            streaming_work += node.size
        else:
            work += node.primitive.estimate_work(node.type, *[x.type for x in node.operands])
            for materialized in (node, *node.operands):
                check_constant_size(materialized)
    work += max(0, streaming_work - _FREE_STEPS_PER_STORED_ELEMENT * stored_size)
    limits.FOLDING.check(work, "constant folding")


def check_constant_size(node: Node) -> None:
    if node.operands and node.size > CHUNK_ELEMENTS // 16:  # reading the limit for every small constant is slow
        limits.TENSOR_BYTES.check(node.type.nbytes, f"a constant of shape {list(node.type.shape)}")
