"""Postprocessed outputs: classes, boxes, points or a mask. Coordinates are fractions of the image's size."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from nnjit.ir import Array
from nnjit.tools.io.labels import Labels, get_label

_RESULT_FIELDS = ("classes", "boxes", "points", "regions")


@dataclass(frozen=True)
class Classification:
    index: int
    label: str
    score: float


@dataclass(frozen=True)
class RowClassification(Classification):
    row: int  # of an output that scores several images or frames


@dataclass(frozen=True)
class Box(Classification):
    left: float
    top: float
    right: float
    bottom: float


@dataclass(frozen=True)
class Point:
    index: int
    label: str
    score: float | None
    x: float
    y: float


@dataclass(frozen=True)
class Region:
    index: int
    label: str
    share: float  # the fraction of the image's pixels


class ClassScores(NamedTuple):
    scores: Array  # one for each class
    labels: Labels | None

    def select_top(self, count: int) -> list[Classification]:
        indices = np.argsort(-self.scores, kind="stable")[:count].tolist()
        return [Classification(index, get_label(self.labels, index), float(self.scores[index])) for index in indices]


@dataclass
class DecodedOutputs:
    """A field is None if the outputs were not decoded as that kind of result."""

    classes: list[Classification] | None = None
    boxes: list[Box] | None = None
    points: list[Point] | None = None
    regions: list[Region] | None = None
    mask: Array | None = field(default=None, repr=False)  # the class of each pixel
    skeleton: Sequence[tuple[int, int]] = field(default=(), repr=False)  # pairs of point indices to connect
    class_scores: ClassScores | None = field(default=None, repr=False)  # of all classes, averaged over any rows
    assumptions: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        """Return the results by kind. The dictionary is empty if the outputs were not decoded."""
        return {name: results for name in _RESULT_FIELDS if (results := getattr(self, name)) is not None}
