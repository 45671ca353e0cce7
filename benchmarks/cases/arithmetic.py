"""Elementwise operators, conversions, reductions and normalisations."""

import numpy as np

from benchmarks.cases.registry import make_input, make_output, make_positive_input, make_rescaled_output, register_case
from support import Constant, Input, Output, random


@register_case("ABS RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 ELU GELU HARD_SWISH EXP", "float32 int8")
@register_case("NEG SQUARE SIGN CEIL FLOOR ROUND SIN COS", "float32")
@register_case("ABS RELU EXP", "int16")
@register_case("ABS NEG", "int32")
@register_case("LOGICAL_NOT", "bool")
def build_unary(type, size):
    return [make_input(type, size.image)], make_rescaled_output(type), {}


@register_case("SQRT RSQRT LOG", "float32 int8")
def build_positive_input(type, size):
    return [make_positive_input(type, size.image)], make_rescaled_output(type), {}


@register_case("LEAKY_RELU", "float32 int8 int16")
def build_leaky_relu(type, size):
    return [make_input(type, size.image)], make_rescaled_output(type), {"alpha": 0.2}


def _make_probability_output(type):
    quantization = {"int8": {"scale": 2**-8, "zero_point": -128}, "uint8": {"scale": 2**-8}, "int16": {"scale": 2**-15}}
    return Output(type, **quantization.get(type, {}))


def _make_unit_range_output(type):
    return Output(type, **{"int8": {"scale": 2**-7}, "int16": {"scale": 2**-15}}.get(type, {}))


@register_case("LOGISTIC", "float32 int8 int16")
def build_sigmoid(type, size):
    return [make_input(type, size.image)], _make_probability_output(type), {}


@register_case("TANH", "float32 int8 int16")
@register_case("L2_NORMALIZATION", "float32 int8")
def build_unit_range_output(type, size):
    return [make_input(type, size.image)], _make_unit_range_output(type), {}


@register_case("SOFTMAX", "float32 int8 uint8 int16")
def build_over_last_axis(type, size):
    return [make_input(type, size.matrix)], _make_probability_output(type), {"beta": 1.0}


@register_case("SOFTMAX", "float32 int8")
def build_two_classes(type, size):
    return [make_input(type, (size.pixels, 2))], _make_probability_output(type), {"beta": 1.0}


@register_case("LOG_SOFTMAX", "float32 int8")
def build_log_softmax(type, size):
    quantization = {"scale": 2**-4, "zero_point": 127} if type == "int8" else {}
    return [make_input(type, size.matrix)], Output(type, **quantization), {}


@register_case("LOCAL_RESPONSE_NORMALIZATION", "float32")
def build_across_channels(type, size):
    return [make_input(type, size.image)], make_output(type), {"radius": 2, "bias": 1.0, "alpha": 0.01, "beta": 0.75}


@register_case("ADD SUB MUL", "float32 int8 uint8 int16 int32")
@register_case("SQUARED_DIFFERENCE", "float32 int8")
@register_case("ADD_N ATAN2", "float32")
@register_case("BITWISE_XOR", "int32")
@register_case("LOGICAL_AND LOGICAL_OR", "bool")
@register_case("MUL", "complex64")
def build_binary(type, size):
    return [make_input(type, size.image), make_input(type, size.image, seed=1)], make_rescaled_output(type), {}


@register_case("ADD MUL", "float32 int8")
def build_channel_broadcast(type, size):
    return [make_input(type, size.image), make_input(type, (size.channels,))], make_rescaled_output(type), {}


@register_case("ADD MUL", "float32 int8")
def build_rgb_broadcast(type, size):
    return (
        [make_input(type, (1, 4 * size.side, 4 * size.side, 3)), make_input(type, (3,))],
        make_rescaled_output(type),
        {},
    )


@register_case("PRELU", "float32 int8")
def build_per_channel_alpha(type, size):
    quantization = {"scale": 0.004} if type == "int8" else {}
    return (
        [make_input(type, size.image), Constant(random((size.channels,), type), **quantization)],
        make_rescaled_output(type),
        {},
    )


@register_case("MAXIMUM MINIMUM", "float32 int8 int32")
def build_min_max(type, size):
    return [make_input(type, size.image), make_input(type, size.image, seed=1)], make_output(type), {}


@register_case("DIV", "float32 uint8 int32")
@register_case("FLOOR_DIV FLOOR_MOD", "float32 int32")
@register_case("POW", "float32")
def build_positive_operands(type, size):
    return (
        [make_positive_input(type, size.image), make_positive_input(type, size.image, seed=1)],
        make_rescaled_output(type),
        {},
    )


@register_case("RIGHT_SHIFT", "int32")
def build_shift(type, size):
    return [make_input(type, size.image), make_input(type, size.image, 0, 9)], make_output(type), {}


@register_case("EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL", "float32 int8 int32")
def build_comparison(type, size):
    return [make_input(type, size.image), make_input(type, size.image, seed=1)], Output("bool"), {}


@register_case("SELECT SELECT_V2", "float32 int8")
def build_select(type, size):
    return (
        [make_input("bool", size.image), make_input(type, size.image), make_input(type, size.image, seed=1)],
        make_output(type),
        {},
    )


@register_case("DEQUANTIZE", "int8 uint8 int16 float16")
@register_case("CAST", "uint8 int32 bool float16")
def build_to_float(type, size):
    return [make_input(type, size.image)], Output("float32"), {}


@register_case("QUANTIZE", "int8 uint8 int16")
@register_case("CAST", "uint8 int32 int64 float16")
def build_from_float(type, size):
    return [make_input("float32", size.image, 0, 2)], make_output(type), {}


@register_case("QUANTIZE", "int8 uint8 int16")
def build_from_int8(type, size):
    return [make_input("int8", size.image)], make_rescaled_output(type), {}


@register_case("FAKE_QUANT", "float32")
def build_fake_quant(type, size):
    return [make_input(type, size.image)], make_output(type), {"min": -1.0, "max": 1.5, "num_bits": 8}


@register_case("BUCKETIZE", "float32")
def build_bucketize(type, size):
    return [make_input(type, size.image)], Output("int32"), {"boundaries": np.linspace(-2, 2, 16).tolist()}


@register_case("REAL IMAG COMPLEX_ABS", "complex64")
def build_complex_to_real(type, size):
    return [make_input(type, size.image)], Output("float32"), {}


@register_case("RFFT2D", "float32")
def build_frames(type, size):
    length = 8 * size.channels
    return [make_input(type, (size.side, 1, length)), [1, length]], Output("complex64"), {}


@register_case("MEAN SUM REDUCE_MAX REDUCE_MIN", "float32 int8")
@register_case("REDUCE_PROD", "float32")
@register_case("REDUCE_ANY REDUCE_ALL", "bool")
def build_channel_reduction(type, size):
    return [make_input(type, size.image), [3]], make_output(type), {}


@register_case("MEAN SUM REDUCE_MAX", "float32 int8")
@register_case("MEAN", "uint8 int16")
def build_spatial_reduction(type, size):
    return [make_input(type, size.image), [1, 2]], make_output(type), {}


@register_case("ARG_MAX ARG_MIN", "float32 int8")
def build_index_reduction(type, size):
    return [make_input(type, size.image), [3]], Output("int32"), {"output_type": "int32"}


@register_case("CUMSUM", "float32 int32")
def build_last_axis_scan(type, size):
    return [make_input(type, size.matrix), 1], make_output(type), {}


@register_case("CUMSUM", "float32")
def build_first_axis_scan(type, size):
    return [make_input(type, size.matrix), 0], make_output(type), {}


@register_case("REDUCE_WINDOW", "float32")
def build_window_sum(type, size):
    shape, strides, dilations = np.array([[1, 2, 2, 1], [1, 2, 2, 1], [1, 1, 1, 1]], np.int64)
    return [make_input(type, size.image), 0.0, shape, strides, dilations], make_output(type), {"reduce_function": "ADD"}


@register_case("RANDOM_UNIFORM RANDOM_STANDARD_NORMAL", "float32")
def build_random_tensor(type, size):
    return [list(size.image)], make_output(type), {"seed": 1, "seed2": 2}


@register_case("MULTINOMIAL", "float32")
def build_multinomial(type, size):
    return [make_input(type, (size.side, size.channels)), size.side], Output("int32"), {"seed": 1, "seed2": 2}


@register_case("RANGE", "float32 int32")
def build_range(type, size):
    return [Input(number, type) for number in (0, size.pixels, 1)], make_output(type), {}
