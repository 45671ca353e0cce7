"""The back ends, as NNAPI devices."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Device:
    name: str
    backend: Literal["native", "reference"]
    """The `backend` argument of `compile` that selects this device."""
    feature_level: int = 7


DEVICES = (Device("nnjit-native", "native"), Device("nnjit-reference", "reference"))
"""In order of decreasing speed."""
