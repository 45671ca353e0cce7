"""Trace-time checks of operand shapes and types. An optional operand that is None passes them."""

from collections.abc import Sequence

from nnjit.ir import DType, Value
from nnjit.ops.quantization import Tensor
from nnjit.support.errors import InvalidModelError


def check_rank(x: Tensor | Value, name: str, rank: int) -> None:
    if x.rank != rank:
        raise InvalidModelError(f"{name} must have rank {rank}, not shape {list(x.shape)}")


def check_shape(x: Tensor | Value | None, name: str, *sizes: int | None) -> None:
    """Check that `x` has the shape `sizes`, in which None matches any size."""
    if x is None:
        return
    if x.rank != len(sizes) or any(size not in (None, actual) for size, actual in zip(sizes, x.shape, strict=True)):
        expected = ", ".join("any" if size is None else str(size) for size in sizes)
        raise InvalidModelError(f"{name} must have shape [{expected}], not {list(x.shape)}")


def check_dtype(x: Tensor | Value | None, name: str, *allowed: DType) -> None:
    if x is not None and x.dtype not in allowed:
        raise InvalidModelError(f"{name} must be {' or '.join(map(str, allowed))}, not {x.dtype}")


def check_same_shape(*values: Value) -> None:
    if any(x.shape != values[0].shape for x in values):
        raise InvalidModelError(f"input shapes {' and '.join(str(list(x.shape)) for x in values)} must be equal")


def check_per_axis(x: Value, **parameters: Sequence[object]) -> None:
    """Check that each keyword argument has one entry for each axis of `x`."""
    for name, entries in parameters.items():
        if len(entries) != x.rank:
            raise InvalidModelError(f"{name} has {len(entries)} entries, but the input has shape {list(x.shape)}")
