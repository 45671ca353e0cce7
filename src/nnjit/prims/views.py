"""Strided views: reshaping, transposing, slicing, reversing and broadcasting are one primitive."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from nnjit.ir import (
    Array,
    Dim,
    DType,
    Primitive,
    Shape,
    TensorType,
    Value,
    apply,
    broadcast_shapes,
    constant,
    get_contiguous_strides,
)
from nnjit.ir.symbolic import (
    SymbolicDim,
    are_static,
    divide_exactly,
    estimate_offset,
    get_upper_bound,
    indicate_less,
    is_provably_equal,
    is_static,
    max_dim,
    min_dim,
)
from nnjit.support.errors import InvalidModelError

_MAX_STEP = 2**32


@dataclass(frozen=True)
class View(Primitive):
    """Element `index` of the result is element `offset + sum(index * strides)` of the flattened operand."""

    shape: Shape
    strides: Shape
    offset: Dim = 0

    @property
    def is_contiguous(self) -> bool:
        """Whether the elements are provably in row-major order, with no gaps."""
        return all(
            is_provably_equal(stride, expected) or is_provably_equal(size, 1)
            for size, stride, expected in zip(self.shape, self.strides, get_contiguous_strides(self.shape), strict=True)
        )

    def find_memory_order(self, element_count: Dim) -> list[int] | None:
        """If the view only reshapes and transposes an operand of this size, return its axes, the outermost first.

        Axes of size 1 come before the others.
        """
        axes = range(len(self.shape))
        order = sorted(axes, key=lambda axis: (self.shape[axis] != 1, -estimate_offset(self.strides[axis])))
        shape, strides = (tuple([sizes[axis] for axis in order]) for sizes in (self.shape, self.strides))
        is_whole = is_provably_equal(self.offset, 0) and is_provably_equal(math.prod(shape), element_count)
        return order if is_whole and View(shape, strides).is_contiguous else None

    def find_first_channel(self, operand_shape: Shape) -> int | None:
        """If the view only slices consecutive elements of the operand's last axis, return the first one's index."""
        if not self.shape or not operand_shape or not are_same_shape(self.shape[:-1], operand_shape[:-1]):
            return None
        stop = self.offset + self.shape[-1]
        if not are_static((self.offset, stop, operand_shape[-1])) or stop > operand_shape[-1]:
            return None
        axes = zip(self.shape, self.strides, get_contiguous_strides(operand_shape), strict=True)
        return int(self.offset) if all(size == 1 or stride == expected for size, stride, expected in axes) else None

    def result_type(self, x: TensorType) -> TensorType:
        # Symbolic views are in bounds by construction, so they need no guards.
        if are_static((*self.shape, *self.strides, self.offset, *x.shape)):
            self.check_bounds(x)
        return TensorType(x.dtype, self.shape)

    def check_bounds(self, x: TensorType) -> None:
        first = last = self.offset
        for size, stride in zip(self.shape, self.strides, strict=True):
            if stride < 0:
                first += (size - 1) * stride
            else:
                last += (size - 1) * stride
        if any(size < 0 for size in self.shape) or not ((first >= 0 and last < x.size) or 0 in self.shape):
            raise InvalidModelError(f"a view of shape {list(self.shape)} exceeds the bounds of {x}")

    def evaluate(self, x: Array) -> Array:
        return _create_strided_array(x, self.shape, self.strides, self.offset)

    def find_row_operands(self, result: TensorType, /, *operands: TensorType) -> Sequence[bool] | None:
        (x,) = operands
        if x.shape[:1] != self.shape[:1] or self.strides[0] * x.shape[0] != x.size or min(self.strides) < 0:
            return None
        last = self.offset + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (True,) if last < x.size else None

    def evaluate_rows(self, *operands: Array) -> Array:
        (x,) = operands
        return _create_strided_array(x, (len(x), *self.shape[1:]), self.strides, self.offset)


def _create_strided_array(x: Array, shape: Shape, strides: Shape, offset: int) -> Array:
    byte_strides = [stride * x.itemsize if size > 1 else 0 for size, stride in zip(shape, strides, strict=True)]
    return np.lib.stride_tricks.as_strided(x.ravel()[offset:], shape, byte_strides, writeable=False)


@dataclass(frozen=True)
class Reinterpret(Primitive):
    """Reinterprets the operand's bytes as `type`."""

    type: TensorType

    def result_type(self, x: TensorType) -> TensorType:
        if x.nbytes != self.type.nbytes:
            raise InvalidModelError(f"cannot reinterpret {x} as {self.type}")
        return self.type

    def evaluate(self, x: Array) -> Array:
        return x.ravel().view(self.type.dtype).reshape(self.type.shape)


def as_dim(size: Dim | np.integer) -> Dim:
    """Convert a NumPy integer to an int, without specialising a symbolic dimension."""
    return size if type(size) is int or isinstance(size, SymbolicDim) else int(size)


def is_empty(x: Value) -> bool:
    """Return whether `x` is known to have no elements. A symbolic size may still be 0 at run time."""
    return is_provably_equal(x.size, 0)


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise InvalidModelError(f"axis {axis} is out of range for a tensor of rank {rank}")
    return int(axis) % rank


def split_view(x: Value) -> tuple[Value, View]:
    """Return the tensor that `x` is a view of, and that view, so that views of views can be merged."""
    if isinstance(x.primitive, View):
        return x.operands[0], x.primitive
    return x, View(x.shape, get_contiguous_strides(x.shape))


def as_strided(x: Value, shape: Sequence[Dim], strides: Sequence[Dim], offset: Dim = 0) -> Value:
    """Return an arbitrary view. Strides count elements of `x`, and may be 0 or negative, or make elements overlap."""
    view = View(tuple(map(as_dim, shape)), tuple(map(as_dim, strides)), as_dim(offset))
    view.result_type(x.type)
    return apply_view(x, view)


def limit_step(step: int, length: Dim) -> int:
    """A step beyond the end of an axis is never taken, but could overflow a byte offset."""
    return int(min(step, get_upper_bound(length), _MAX_STEP))


def apply_view(x: Value, view: View) -> Value:
    """The view must be within the bounds of `x`."""
    if isinstance(inner := x.primitive, View) and inner.is_contiguous:
        x, view = x.operands[0], View(view.shape, view.strides, view.offset + inner.offset)
    is_identity = are_same_shape(view.shape, x.shape) and is_provably_equal(view.offset, 0) and view.is_contiguous
    return x if is_identity else apply(view, x)


def are_same_shape(a: Sequence[Dim], b: Sequence[Dim]) -> bool:
    """Return whether two shapes are provably equal."""
    return len(a) == len(b) and all(map(is_provably_equal, a, b))


def reshape(x: Value, shape: Sequence[Dim]) -> Value:
    """One size may be -1."""
    if are_same_shape(shape, x.shape):
        return x
    sizes = list(map(as_dim, shape))
    if sizes.count(-1) == 1:
        known_size = -math.prod(sizes)
        if not is_static(known_size) and (quotient := divide_exactly(x.size, known_size)) is not None:
            sizes[sizes.index(-1)] = quotient
        elif known_size > 0:
            sizes[sizes.index(-1)] = x.size // known_size
    if math.prod(sizes) != x.size or any(size < 0 for size in sizes):
        raise InvalidModelError(f"cannot reshape {list(x.shape)} ({x.size} elements) to {list(map(as_dim, shape))}")
    new_shape = tuple(sizes)
    if not is_empty(x) and isinstance(view := x.primitive, View):
        strides = reshape_strides(view.shape, view.strides, new_shape)
        if strides is not None:
            return apply_view(x.operands[0], View(new_shape, strides, view.offset))
    return apply_view(x, View(new_shape, get_contiguous_strides(new_shape)))


def reshape_to_static(x: Value) -> Value:
    """Guard on the exact value of each symbolic size."""
    shape = tuple(map(int, x.shape))
    return x if are_static(x.shape) else apply(View(shape, get_contiguous_strides(shape)), x)


def reshape_to_rank_4(x: Value) -> Value:
    """Add or merge leading axes."""
    return x if x.rank == 4 else reshape(x, (math.prod(x.shape[:-3]), *(1, 1, 1, *x.shape)[-3:]))


def reshape_strides(shape: Shape, strides: Shape, new_shape: Shape) -> Shape | None:
    """Return strides that visit the same elements in the same order under `new_shape`, or None if there are none."""
    old_axes = [axis for axis in zip(shape, strides, strict=True) if not is_provably_equal(axis[0], 1)]
    result: list[Dim] = []
    remaining, step = 1, 1  # the part of the current run of old axes that no new axis covers yet
    for size in reversed(new_shape):
        while (quotient := divide_exactly(remaining, size)) is None:
            if not old_axes:
                return None
            old_size, old_stride = old_axes.pop()
            if is_provably_equal(remaining, 1):
                step = old_stride
            elif not is_provably_equal(old_stride, remaining * step):
                return None
            remaining *= old_size
        result.append(step)
        remaining, step = quotient, step * size
    return tuple(reversed(result))


def transpose(x: Value, order: Sequence[int]) -> Value:
    axes = [normalize_axis(axis, x.rank) for axis in order]
    if sorted(axes) != list(range(x.rank)):
        raise InvalidModelError(f"{list(map(int, order))} is not a permutation of {x.rank} axes")
    source, view = split_view(x)
    shape, strides = (tuple([sizes[axis] for axis in axes]) for sizes in (x.shape, view.strides))
    return apply_view(source, View(shape, strides, view.offset))


def undo_transpose(x: Value, order: Sequence[int]) -> Value:
    """Return the tensor that `transpose` by `order` turns into `x`."""
    return transpose(x, [order.index(axis) for axis in range(len(order))])


def move_axis(x: Value, axis: int, to: int) -> Value:
    order = list(range(x.rank))
    moved = order.pop(normalize_axis(axis, x.rank))
    order.insert(normalize_axis(to, x.rank), moved)
    return transpose(x, order)


def slice_axes(x: Value, *ranges: slice) -> Value:
    """`x[ranges]`, as in NumPy. Starts and stops may be symbolic."""
    if len(ranges) > x.rank or any(part.step == 0 for part in ranges):
        raise InvalidModelError(f"cannot slice {list(x.shape)} by {ranges}")
    source, view = split_view(x)
    shape, strides, offset = list(x.shape), list(view.strides), view.offset
    for axis, part in enumerate(ranges):
        start, shape[axis], step = resolve_slice(part, x.shape[axis])
        offset += start * strides[axis]
        strides[axis] *= step
    return apply_view(source, View(tuple(shape), tuple(strides), offset))


def resolve_slice(part: slice, length: Dim) -> tuple[Dim, Dim, int]:
    """Return the first index, the number of indices and the step of `range(length)[part]`. This adds no guard."""
    step = 1 if part.step is None else int(part.step)
    if are_static((part.start, part.stop, length)):
        indices = range(length)[part]
        return indices.start, len(indices), step if len(indices) > 1 else 1
    # An index beyond the other end needs no clamp, since it makes the slice empty. That keeps the sizes simple.
    if step > 0:
        start = 0 if part.start is None else _select_by_sign(part.start, lambda n: max_dim(n + length, 0), as_dim)
        stop = (
            length
            if part.stop is None
            else _select_by_sign(part.stop, lambda n: n + length, lambda n: min_dim(n, length))
        )
        return start, max_dim(0, (stop - start + step - 1) // step), limit_step(step, length) or 1
    start = (
        length - 1
        if part.start is None
        else _select_by_sign(part.start, lambda n: n + length, lambda n: min_dim(n, length - 1))
    )
    stop = -1 if part.stop is None else _select_by_sign(part.stop, lambda n: max_dim(n + length, -1), as_dim)
    return start, max_dim(0, (start - stop - step - 1) // -step), -(limit_step(-step, length) or 1)


def _select_by_sign(index: Dim, if_negative: Callable[[Dim], Dim], if_non_negative: Callable[[Dim], Dim]) -> Dim:
    is_negative = indicate_less(index := as_dim(index), 0)
    return is_negative * if_negative(index) + (1 - is_negative) * if_non_negative(index)


def slice_in_bounds(x: Value, axis: int, start: Dim, count: Dim, step: int = 1) -> Value:
    """Take `count` elements of `axis`, which the caller has validated. Nothing is clamped, so the size is `count`."""
    source, view = split_view(x)
    shape, strides = list(x.shape), list(view.strides)
    shape[axis], strides[axis] = count, strides[axis] * (1 if is_provably_equal(count, 1) else step)
    return apply_view(source, View(tuple(shape), tuple(strides), view.offset + start * view.strides[axis]))


def slice_axis(x: Value, axis: int, start: Dim | None, stop: Dim | None, step: int = 1) -> Value:
    return slice_axes(x, *[slice(None)] * normalize_axis(axis, x.rank), slice(start, stop, step))


def broadcast_to(x: Value, shape: Sequence[Dim]) -> Value:
    target = tuple(map(as_dim, shape))
    if any(size < 0 for size in target) or broadcast_shapes(x.shape, target) != target:
        raise InvalidModelError(f"cannot broadcast {list(x.shape)} to {list(target)}")
    source, view = split_view(x)
    strides = [0 if is_provably_equal(size, 1) else stride for size, stride in zip(x.shape, view.strides, strict=True)]
    return apply_view(source, View(target, (*[0] * (len(target) - x.rank), *strides), view.offset))


def full(shape: Sequence[Dim], fill: object, dtype: DTypeLike) -> Value:
    return broadcast_to(constant(np.array(fill, dtype)), shape)


def get_splat_scalar(x: Value) -> Value | None:
    """Return the scalar constant that `x` repeats, if `full` made it."""
    source, _ = split_view(x)
    return source if source.is_constant and source is not x and not source.shape else None


def reinterpret(x: Value, dtype: DType, shape: Sequence[Dim]) -> Value:
    return apply(Reinterpret(TensorType(dtype, tuple(map(as_dim, shape)))), x)
