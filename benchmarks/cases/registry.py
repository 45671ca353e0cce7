"""The registry of benchmark cases, and helpers that create their tensors."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from support import Input, Output, random


class Size(NamedTuple):
    name: str
    side: int
    channels: int

    @property
    def image(self):
        return 1, self.side, self.side, self.channels

    @property
    def pixels(self):
        return self.side**2

    @property
    def matrix(self):
        return self.pixels, self.channels


SIZES = Size("small", 4, 8), Size("large", 56, 64)


class Case(NamedTuple):
    operator: str
    type: str
    variant: str
    build: Callable  # takes a Size, and returns the inputs, the outputs and the options

    def __str__(self):
        return f"{self.operator} {self.type} {self.variant}"


_CASES = []


def register_case(operators, types):
    """Register `build_VARIANT(type, size)` as a case for each of `operators` with each of `types`."""

    def register(build):
        for operator, type in itertools.product(operators.split(), types.split()):
            _CASES.append(Case(operator, type, build.__name__.removeprefix("build_"), partial(build, type)))
        return build

    return register


def get_all_cases():
    return list(_CASES)


def get_quantization(type, max_magnitude=2.0):
    """Return quantisation parameters that cover [-max_magnitude, max_magnitude]."""
    return {
        "int8": {"scale": max_magnitude / 128, "zero_point": -3},
        "uint8": {"scale": max_magnitude / 128, "zero_point": 125},
        "int16": {"scale": max_magnitude / 32768},
    }.get(type, {})


def make_input(type, shape, low=None, high=None, seed=0):
    return Input(random(shape, type, low, high, seed), **get_quantization(type))


def make_positive_input(type, shape, seed=0):
    low, high = {"float32": (0.1, 2), "uint8": (140, 255), "int16": (900, 32767)}.get(type, (9, 127))
    return make_input(type, shape, low, high, seed)


def make_output(type):
    """Return an output with the same quantisation as the inputs."""
    return Output(type, **get_quantization(type))


def make_rescaled_output(type):
    return Output(type, **get_quantization(type, 3.7))
