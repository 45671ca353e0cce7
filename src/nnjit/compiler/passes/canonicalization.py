"""Local rewrites that bring equal computations into one form."""

import dataclasses
import functools
from collections.abc import Hashable

import numpy as np

from nnjit import prims
from nnjit.compiler.passes.manager import PassContext
from nnjit.compiler.weight_format import get_packed_integers
from nnjit.ir import FLOAT32, INT64, Elementwise, Graph, Value, apply, constant, get_contiguous_strides
from nnjit.ir.symbolic import are_static, is_provably_equal
from nnjit.prims.movement import Concatenate, Gather, Pad, UpdateSlice
from nnjit.prims.reductions import Combine, Reduce, WindowReduce
from nnjit.prims.views import View, apply_view, reshape_to_rank_4, split_view
from nnjit.prims.windows import Window

_LARGE_INPUT_BYTES = 256 << 10
_MIN_TABLE_SIZE = 1 << 16
_STEP_COST = 8  # for each element, in taps of a window


def canonicalize(graph: Graph, context: PassContext) -> Graph:
    def rule(value: Value, operands: tuple[Value, ...]) -> Value | None:
        match value.primitive:
            case Elementwise() if value.rank <= 4:
                return _convert_to_rank_4(value, operands)
            case Reduce(combine, axes) if value.rank < 4:
                last_axes = [axis - value.rank for axis in axes]
                return prims.reshape(prims.reduce(reshape_to_rank_4(operands[0]), combine, last_axes), value.shape)
            case View() as view if operands != value.operands:
                if view.is_contiguous and value.size == operands[0].size:
                    return prims.reshape(operands[0], view.shape)
                return apply_view(operands[0], view)
            case Pad(widths) if isinstance(inner := operands[0].primitive, Pad):
                x, fill = operands[0].operands
                if fill.is_constant and fill.constant_key == operands[1].constant_key:
                    return prims.pad(
                        x, [(a + c, b + d) for (a, b), (c, d) in zip(widths, inner.widths, strict=True)], fill
                    )
            case WindowReduce(combine, window) if window.size == operands[0].shape[1:3]:
                return prims.reduce(operands[0], combine, (1, 2))
            case WindowReduce(combine, window) if _is_worth_separating(window):
                return _separate_window(operands[0], combine, window)
            case WindowReduce(combine, window) if _is_padding_large_input(operands[0], window):
                return _gather_taps(value, operands[0], combine, window)
            case Concatenate(axis):
                update = _convert_to_update(value, operands, axis)
                return _rejoin_slices(operands, axis) if update is None else update
            case Gather(0, is_tied=False) if operands[0].is_constant:
                return _gather_stored_rows(*operands)
        return None

    return graph.rewrite(rule)


def _convert_to_update(result: Value, parts: tuple[Value, ...], axis: int) -> Value | None:
    """Recognise a tensor with one slice replaced, which is how converters write an element of a TensorList."""
    strides, start = get_contiguous_strides(result.shape), 0
    bases: set[Value] = set()
    updates = []
    for part in parts:
        source, view = split_view(part)
        has_same_strides = all(
            size == 1 or a == b for size, a, b in zip(part.shape, view.strides, strides, strict=True)
        )
        if (
            source is not part
            and source.size == result.size
            and has_same_strides
            and view.offset == start * strides[axis]
        ):
            bases.add(source)
        else:
            updates.append((part, start))
        start += part.shape[axis]
    if len(bases) != 1 or len(updates) != 1:
        return None
    ((update, start),), (base,) = updates, bases
    starts = constant([start if other == axis else 0 for other in range(result.rank)], INT64)
    return Value(UpdateSlice(), (prims.reshape(base, result.shape), update, starts), result.type)


def _rejoin_slices(parts: tuple[Value, ...], axis: int) -> Value | None:
    """Replace consecutive parts that a split made by their source, which can then be computed in the result."""
    joined = [parts[0]]
    for part in parts[1:]:
        (source, view), (previous_source, previous) = split_view(part), split_view(joined[-1])
        next_offset = previous.offset + previous.shape[axis] * previous.strides[axis]
        if source is previous_source and all(
            map(is_provably_equal, (view.offset, *view.strides), (next_offset, *previous.strides))
        ):
            shape = (*view.shape[:axis], previous.shape[axis] + view.shape[axis], *view.shape[axis + 1 :])
            joined[-1] = apply_view(source, dataclasses.replace(previous, shape=shape))
        else:
            joined.append(part)
    return prims.concatenate(joined, axis) if len(joined) < len(parts) else None


def _is_worth_separating(window: Window) -> bool:
    (rows, columns), passes = window.size, window.strides[1]
    return min(rows, columns) > 1 and rows * columns > passes * (rows + _STEP_COST) + columns


def _separate_window(x: Value, combine: Combine, window: Window) -> Value:
    (rows, columns), (row_stride, column_stride) = window.size, window.strides
    tall = prims.window_reduce(x, combine, (rows, 1), (row_stride, 1), (window.dilations[0], 1))
    return prims.window_reduce(tall, combine, (1, columns), (1, column_stride), (1, window.dilations[1]))


def _is_padding_large_input(x: Value, window: Window) -> bool:
    """Nothing computes a caller's array, so padding it takes a copy, which costs more than a small, strided pool."""
    if (
        not isinstance(x.primitive, Pad)
        or x.operands[0].operands
        or not are_static(x.shape)
        or x.type.nbytes < _LARGE_INPUT_BYTES
    ):
        return False
    is_spatial = x.primitive.widths[0] == x.primitive.widths[3] == (0, 0)
    return is_spatial and min(window.strides) > 1 and max(window.size) <= 3 and x.dtype == FLOAT32 and x.shape[3] >= 16


def _gather_taps(result: Value, padded: Value, combine: Combine, window: Window) -> Value:
    assert isinstance(padded.primitive, Pad)
    x, fill = padded.operands
    # An index outside the image is clamped to the nearest pixel. If that is in the window, a maximum is unchanged.
    paddings = [(max(widths), size) for widths, size in zip(padded.primitive.widths[1:3], window.size, strict=True)]
    is_neutral = combine == "max" and fill.is_constant and fill.read().item() == -np.inf
    needs_fill = not (is_neutral and window.dilations == (1, 1) and all(width < size for width, size in paddings))
    taps = []
    for tap in np.ndindex(*window.size):
        gathered, is_inside = x, np.ones((1, 1, 1, 1), bool)
        for axis in (1, 2):
            first = tap[axis - 1] * window.dilations[axis - 1] - padded.primitive.widths[axis][0]
            index = first + np.arange(result.shape[axis]) * window.strides[axis - 1]
            gathered = prims.gather(gathered, constant(index.clip(0, x.shape[axis] - 1)), axis)
            is_inside = is_inside & np.moveaxis(((index >= 0) & (index < x.shape[axis])).reshape(-1, 1, 1, 1), 0, axis)
        if needs_fill and not is_inside.all():
            gathered = prims.select(constant(is_inside), gathered, reshape_to_rank_4(fill))
        taps.append(gathered)
    return functools.reduce(lambda a, b: a.operate(combine, a, b), taps)


def _convert_to_rank_4(value: Value, operands: tuple[Value, ...]) -> Value | None:
    """At rank 4, so that the reshapes between it and its neighbours cancel."""
    if value.rank == 4 and all(x.rank == 4 or x.is_constant for x in operands):
        return None
    return prims.reshape(apply(value.primitive, *map(reshape_to_rank_4, operands)), value.shape)


def _gather_stored_rows(table: Value, indices: Value) -> Value:
    """An embedding table stays as small as it is stored: only the rows that are looked up are widened."""
    if table.size < _MIN_TABLE_SIZE:
        return prims.gather(table, indices)
    shape, row_size = indices.shape + table.shape[1:], table.size // table.shape[0]
    if (packed := get_packed_integers(table)) and not row_size * packed.bits % 8:
        stored = constant(packed.packed.view(packed.dtype).reshape(table.shape[0], -1))
        rows = prims.reshape(prims.gather(stored, indices), (1, indices.size, stored.shape[1], 1))
        shifts = constant(np.arange(8 - packed.bits, -1, -packed.bits), packed.dtype)
        return prims.reshape((rows << shifts) >> (8 - packed.bits), shape)
    if not isinstance(table.primitive, Elementwise) or table.rank + indices.rank > 5:
        return prims.gather(table, indices)
    parts = [_gather_stored_rows(x, indices) if x.rank == table.rank and x.shape[0] > 1 else x for x in table.operands]
    parts = [x if not x.is_constant or x.rank < table.rank else prims.reshape(x, x.shape[1:]) for x in parts]
    return prims.reshape(apply(table.primitive, *map(reshape_to_rank_4, parts)), shape)


def eliminate_common_subexpressions(graph: Graph, context: PassContext) -> Graph:
    """Compute once what several operators compute alike, such as the quantised input of three projections."""
    seen: dict[Hashable, Value] = {}

    def rule(value: Value, operands: tuple[Value, ...]) -> Value | None:
        if value.primitive.has_effect:
            return None
        key = (value.primitive, *[x.constant_key or x for x in operands])
        if key not in seen:
            seen[key] = value if operands == value.operands else Value(value.primitive, operands, value.type)
        return seen[key]

    return graph.rewrite(rule)
