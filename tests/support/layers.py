"""Operands of a convolution or matrix multiplication, for each of LiteRT's quantisation schemes."""

import math
from typing import NamedTuple

import numpy as np

from support.compare import random
from support.writer import PACKED_BITS, Constant, Input, Output


class Scheme(NamedTuple):
    activations: str
    weights: str
    bias: str
    per_channel: bool = False

    def __str__(self):
        return f"{self.activations}x{self.weights}+{self.bias}{'-per-channel' * self.per_channel}"

    @property
    def is_dynamic_range(self):
        return self.activations == "float32" != self.weights

    @property
    def options(self):
        return {"quantized_bias_type": self.bias} if self.activations == "int16" else {}


FLOAT = Scheme("float32", "float32", "float32")
UINT8 = Scheme("uint8", "uint8", "int32")
INT8 = Scheme("int8", "int8", "int32")
INT8_PER_CHANNEL = Scheme("int8", "int8", "int32", per_channel=True)
INT4 = Scheme("int8", "int4", "int32", per_channel=True)
INT16 = Scheme("int16", "int8", "int64", per_channel=True)
INT16_WITH_INT32_BIAS = Scheme("int16", "int8", "int32", per_channel=True)
DYNAMIC_RANGE = Scheme("float32", "int8", "float32")
DYNAMIC_RANGE_PER_CHANNEL = Scheme("float32", "int8", "float32", per_channel=True)

_ZERO_POINTS = {"uint8": 121, "int8": -7}


def _get_max_value(dtype):
    return 2 ** ((PACKED_BITS.get(dtype) or 8 * np.dtype(dtype).itemsize) - 1) - 1


def make_activations(dtype, shape):
    """Return an input whose real values are approximately in [-2, 2]."""
    if dtype == "float32":
        return Input(random(shape, low=-1.5))
    return Input(random(shape, dtype), scale=2.1 / _get_max_value(dtype), zero_point=_ZERO_POINTS.get(dtype, 0))


def make_layer(scheme, input_shape, weights_shape, axis=0, weights_as=Constant):
    """Return the input, weights, bias and output, scaled to fill the output's range. `axis` is the output channels."""
    x, channel_count = make_activations(scheme.activations, input_shape), weights_shape[axis]
    if scheme.weights == "float32":
        return x, weights_as(random(weights_shape)), Constant(random((channel_count,))), Output("float32")
    max_weight, depth = _get_max_value(scheme.weights), math.prod(weights_shape) // channel_count
    scales = random((channel_count,), low=2, high=4) if scheme.per_channel else np.float32(2.9)
    scales = scales / np.float32(max_weight * math.sqrt(depth))
    if scheme.weights == "uint8":
        values, zero_point = random(weights_shape, "uint8"), 133
    else:
        values, zero_point = random(weights_shape, "int16" if max_weight > 127 else "int8", -max_weight, max_weight), 0
    weights = weights_as(values, scheme.weights, scale=scales.tolist(), zero_point=zero_point, axis=axis)
    if scheme.activations == "float32":
        return x, weights, Constant(random((channel_count,))), Output("float32")
    bias_scales = scales * np.float32(x.scale)
    bias = Constant((random((channel_count,)) / bias_scales).astype(scheme.bias), scale=bias_scales.tolist())
    return x, weights, bias, Output(scheme.activations, scale=3.3 * x.scale, zero_point=x.zero_point // 2)
