"""Validation of the dimension numbers that StableHLO's operations take."""

from collections.abc import Sequence

from nnjit import prims
from nnjit.ir import Value
from nnjit.support.errors import InvalidModelError


def get_remaining_axes(rank: int, axes: Sequence[int], name: str) -> list[int]:
    """Check that `axes` are distinct axes of a tensor of the given rank, and return the other axes in order."""
    if len(set(axes)) != len(axes) or not all(0 <= axis < rank for axis in axes):
        raise InvalidModelError(f"{name} {list(axes)} must be distinct and in the range [0, {rank})")
    return [axis for axis in range(rank) if axis not in axes]


def check_permutation(rank: int, axes: Sequence[int], name: str) -> None:
    if get_remaining_axes(rank, axes, name):
        raise InvalidModelError(f"{name} {list(axes)} must list all {rank} axes")


def check_ascending(**parameters: Sequence[int]) -> None:
    for name, axes in parameters.items():
        if list(axes) != sorted(axes):
            raise InvalidModelError(f"{name} {list(axes)} must be in ascending order")


def check_positive(**parameters: Sequence[int]) -> None:
    for name, entries in parameters.items():
        if min(entries, default=1) < 1:
            raise InvalidModelError(f"{name} {list(entries)} must be positive")


def move_axes_to(x: Value, destinations: Sequence[int]) -> Value:
    """Transpose `x` so that axis `i` becomes axis `destinations[i]`."""
    return prims.transpose(x, sorted(range(x.rank), key=destinations.__getitem__))
