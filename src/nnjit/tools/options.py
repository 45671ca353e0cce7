"""The options that the tools share. Each is also a flag of the `nnjit` command."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, get_args

from nnjit import InputError

type FilePath = str | os.PathLike[str]
# Typer lists the choices of a plain Literal only, not of a `type` alias.
Backend = Literal["native", "reference"]
Precision = Literal["full", "relaxed"]
Task = Literal["auto", "classes", "boxes", "keypoints", "landmarks", "mask", "none"]


@dataclass(frozen=True, kw_only=True)
class Options:
    # Compilation
    threads: int | None = None
    backend: Backend = "native"
    precision: Precision | None = None  # None is the model's own default
    cache: bool | FilePath = True  # the cache directory; True selects the default one, and False disables caching
    member: str | None = None  # the model in a bundle that has several
    signature: str | None = None
    shapes: Mapping[str | int, Sequence[int]] = field(default_factory=dict)

    # Preprocessing
    mean: float | Sequence[float] | None = None  # a pixel in [0, 255] becomes (pixel - mean) / std
    std: float | Sequence[float] | None = None
    sample_rate: int | None = None  # the model's, in Hz
    quantize: bool = False  # numbers in text are real values, not stored integers
    seed: int = 0

    # Postprocessing
    task: Task = "auto"
    labels: FilePath | None = None
    top: int = 5
    threshold: float | None = None  # the minimum score of a box, a keypoint or a pixel of a binary mask
    landmark_values: int = 3  # the number of values per landmark; the first two are x and y
    layers: bool = False  # return every layer's result instead of the outputs
    raw: bool = False  # do not dequantise the outputs

    def __post_init__(self) -> None:
        if self.task not in get_args(Task):
            raise InputError(f"task must be one of {', '.join(get_args(Task))}, not {self.task!r}")
        for name, minimum in (("seed", 0), ("top", 1), ("landmark_values", 2)):
            if (value := getattr(self, name)) < minimum:
                raise InputError(f"{name} must be at least {minimum}, not {value}")
