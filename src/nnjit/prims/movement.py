"""Primitives that move elements: pad, concatenate, gather and scatter."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from nnjit.ir import INT32, INT64, Array, Dim, Number, Primitive, TensorType, Value, apply, constant
from nnjit.ir.scalar import OPERATIONS
from nnjit.ir.symbolic import is_provably_at_least, is_provably_equal
from nnjit.prims.views import as_dim, broadcast_to, full, is_empty, normalize_axis, reshape
from nnjit.support.errors import InvalidModelError


@dataclass(frozen=True)
class Pad(Primitive):
    """The operands are the tensor and the scalar fill value."""

    widths: tuple[tuple[Dim, Dim], ...]

    def result_type(self, x: TensorType, fill: TensorType) -> TensorType:
        if len(self.widths) != len(x.shape) or any(width < 0 for pair in self.widths for width in pair):
            raise InvalidModelError(f"cannot pad {x} by {[list(pair) for pair in self.widths]}")
        if fill != TensorType(x.dtype, ()):
            raise InvalidModelError(f"cannot pad {x} with {fill}")
        return TensorType(x.dtype, tuple(size + sum(pair) for size, pair in zip(x.shape, self.widths, strict=True)))

    def evaluate(self, x: Array, fill: Array) -> Array:
        return np.pad(x, self.widths, constant_values=fill)

    def find_row_operands(self, result: TensorType, /, *operands: TensorType) -> Sequence[bool] | None:
        return (True, False) if self.widths[0] == (0, 0) else None


@dataclass(frozen=True)
class Concatenate(Primitive):
    axis: int

    def result_type(self, *parts: TensorType) -> TensorType:
        before, after = parts[0].shape[: self.axis], parts[0].shape[self.axis + 1 :]
        for part in parts:
            part_signature = (part.dtype, len(part.shape), part.shape[: self.axis], part.shape[self.axis + 1 :])
            if part_signature != (parts[0].dtype, len(parts[0].shape), before, after):
                raise InvalidModelError(f"cannot concatenate {parts[0]} and {part} along axis {self.axis}")
        return TensorType(parts[0].dtype, (*before, sum(part.shape[self.axis] for part in parts), *after))

    def evaluate(self, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)


@dataclass(frozen=True)
class Gather(Primitive):
    """`numpy.take`. Indices are clamped, so none is out of bounds."""

    axis: int
    is_tied: bool = False  # the operand is also the weights of a matrix product, so both should share one copy

    def result_type(self, x: TensorType, indices: TensorType) -> TensorType:
        _check_indices(indices)
        return TensorType(x.dtype, (*x.shape[: self.axis], *indices.shape, *x.shape[self.axis + 1 :]))

    def evaluate(self, x: Array, indices: Array) -> Array:
        return np.asarray(x.take(indices, self.axis, mode="clip"))


@dataclass(frozen=True)
class Scatter(Primitive):
    """The target with `target[indices[i]]` combined with `updates[i]`, in order. Indices out of range are skipped."""

    combine: Literal["set", "add", "mul", "min", "max"]

    def result_type(self, target: TensorType, indices: TensorType, updates: TensorType) -> TensorType:
        _check_indices(indices)
        expected = TensorType(target.dtype, indices.shape + target.shape[1:])
        if len(indices.shape) != 1 or not target.shape or updates != expected:
            raise InvalidModelError(f"cannot scatter {updates} by {indices} into {target}")
        return target

    def evaluate(self, target: Array, indices: Array, updates: Array) -> Array:
        result, is_in_range = target.copy(), (indices >= 0) & (indices < len(target))
        if self.combine == "set":
            result[indices[is_in_range]] = updates[is_in_range]
        else:
            OPERATIONS[self.combine].evaluate.at(result, indices[is_in_range], updates[is_in_range])  # type: ignore[attr-defined]
        return result


@dataclass(frozen=True)
class UpdateSlice(Primitive):
    """The base with the update written at `starts`, an int64 vector. Each start is clamped so that the update fits.

    Bufferization reuses the base's memory where nothing reads the base afterwards.
    """

    def result_type(self, base: TensorType, update: TensorType, starts: TensorType) -> TensorType:
        rank = len(base.shape)
        is_compatible = (update.dtype, len(update.shape)) == (base.dtype, rank) and starts == (INT64, (rank,))
        # No guard checks a symbolic update: in a loop that runs once for each row, the base may have none.
        if not is_compatible or any(
            is_provably_at_least(a, b + 1) for a, b in zip(update.shape, base.shape, strict=True)
        ):
            raise InvalidModelError(f"cannot write {update} into {base} at start indices {starts}")
        return base

    def evaluate(self, base: Array, update: Array, starts: Array) -> Array:
        result, first = base.copy(), starts.clip(0, np.subtract(base.shape, update.shape, dtype=INT64))
        result[tuple(map(slice, first, first + update.shape))] = update
        return result


def pad(x: Value, widths: Sequence[Sequence[Dim]] | Array, fill: Value | Number = 0) -> Value:
    """`widths` has a (before, after) pair for each axis."""
    primitive = Pad(tuple((as_dim(before), as_dim(after)) for before, after in widths))
    scalar = reshape(fill, ()) if isinstance(fill, Value) else constant(fill, x.dtype)
    shape = primitive.result_type(x.type, scalar.type).shape
    if all(map(is_provably_equal, shape, x.shape)):
        return x
    return broadcast_to(scalar, shape) if is_empty(x) else apply(primitive, x, scalar)


def concatenate(parts: Sequence[Value], axis: int) -> Value:
    if not parts:
        raise InvalidModelError("cannot concatenate zero tensors")
    primitive = Concatenate(normalize_axis(axis, parts[0].rank))
    primitive.result_type(*(part.type for part in parts))
    nonempty_parts = [part for part in parts if not is_empty(part)]
    return nonempty_parts[0] if len(nonempty_parts) == 1 else apply(primitive, *(nonempty_parts or parts))


def gather(x: Value, indices: Value, axis: int = 0, is_tied: bool = False) -> Value:
    """Gathering from an empty axis returns zeros."""
    primitive = Gather(normalize_axis(axis, x.rank), is_tied)
    if is_empty(x):
        return full(primitive.result_type(x.type, indices.type).shape, 0, x.dtype)
    return apply(primitive, x, indices)


def scatter(
    target: Value, indices: Value, updates: Value, combine: Literal["set", "add", "mul", "min", "max"] = "set"
) -> Value:
    result = apply(Scatter(combine), target, indices, updates)
    return target if is_empty(updates) else result


def update_slice(base: Value, update: Value, starts: Value) -> Value:
    result = apply(UpdateSlice(), base, update, starts.cast(INT64))
    if all(map(is_provably_equal, base.shape, update.shape)):
        return update
    return base if is_empty(update) else result


def _check_indices(indices: TensorType) -> None:
    if indices.dtype not in (INT32, INT64):
        raise InvalidModelError(f"indices must be int32 or int64, not {indices.dtype}")
