"""Random operators for both front ends. Each function draws one that reads `x`, which the front end may reject."""

import math
from typing import NamedTuple

import numpy as np

from fuzzing.sampler import Sampler
from support import make_output_like
from support.writer import Constant, Input, Output

_ACTIVATIONS = ["NONE", "RELU", "RELU_N1_TO_1", "RELU6"]
_PADDINGS = {"SAME": 1, "VALID": 2}


class OperatorCall(NamedTuple):
    kind: str
    inputs: list
    output: Output
    options: dict


class OperatorSampler(Sampler):
    def __init__(self, sampler, front_end):
        super().__init__(sampler.draw_integer)
        self.is_nnapi = front_end == "nnapi"
        self.tensors = []

    def create_call(self, kinds, tensors, output, **options):
        """`kinds` is the .tflite name, then NNAPI's if it differs. NNAPI takes the options as scalars, in order."""
        names = kinds.split("/")
        tensors = [Constant(item) if isinstance(item, list) else item for item in tensors]
        if self.is_nnapi:
            return OperatorCall(names[-1], [*tensors, *map(_convert_to_nnapi_scalar, options.values())], output, {})
        return OperatorCall(names[0], tensors, output, options)

    def draw_quantization(self, dtype, magnitude):
        if dtype == "float32":
            return {}
        info = np.iinfo(dtype)
        zero_point = 0 if dtype == "int16" else self.draw_integer(info.min, info.max)
        return {
            "scale": float(np.float32(self.generate_reals(1, 4) * magnitude / (info.max - info.min))),
            "zero_point": zero_point,
        }

    def create_tensor(self, shape, dtype, tensor_class=None):
        value = (
            self.generate_reals(-2, 2, shape).astype(dtype)
            if dtype == "float32"
            else self.generate_integers(shape, dtype)
        )
        return (tensor_class or self.draw_tensor_class())(value, **self.draw_quantization(dtype, 2))

    def draw_tensor_class(self):
        return Input if self.draw_flag(0.15) else Constant

    def create_output(self, x, gain=1.0):
        return Output(x.type, **self.draw_quantization(x.type, gain * _get_magnitude(x)))

    def draw_activation(self):
        return self.draw_choice(["NONE", "NONE", *_ACTIVATIONS])

    def draw_sliding_options(self):
        return {
            "padding": self.draw_choice(["SAME", "SAME", "VALID"]),
            "stride_w": self.draw_stride(),
            "stride_h": self.draw_stride(),
        }

    def draw_stride(self):
        return self.draw_choice([1, 1, 1, 2, 3])

    def draw_window(self):
        return self.draw_choice([(1, 1), (3, 3), (3, 3), (5, 5), (self.draw_integer(1, 4), self.draw_integer(1, 4))])

    def draw_dilations(self):
        factors = {name: self.draw_choice([1, 1, 1, 2]) for name in ("dilation_w_factor", "dilation_h_factor")}
        return {"nchw": False, **factors} if self.is_nnapi else factors


def _convert_to_nnapi_scalar(option):
    return _PADDINGS.get(option) or _ACTIVATIONS.index(option) if isinstance(option, str) else option


def _get_magnitude(x):
    real = x.value if x.scale is None else (x.value.astype(float) - x.zero_point) * x.scale
    return float(np.clip(np.abs(real).max(), 0.1, 8))


def _draw_weights_and_bias(sampler, x, shape, axis, per_channel=True):
    """Weights and a bias that keep the results about as large as the input."""
    channel_count, tensor_class = shape[axis], sampler.draw_tensor_class()
    gain = 1.5 / math.sqrt(math.prod(shape) / channel_count)
    if x.type == "float32":
        return tensor_class(np.float32(sampler.generate_reals(-gain, gain, shape))), sampler.draw_tensor_class()(
            np.float32(sampler.generate_reals(-1, 1, channel_count))
        )
    per_channel = per_channel and x.type != "uint8" and sampler.draw_flag()
    scales = np.float32(sampler.generate_reals(0.5, 1.5, channel_count if per_channel else None) * gain / 127)
    if x.type == "uint8":
        weights = tensor_class(
            sampler.generate_integers(shape, "uint8"), scale=scales.tolist(), zero_point=sampler.draw_integer(100, 156)
        )
    else:
        weights = tensor_class(sampler.generate_integers(shape, "int8", -127, 127), scale=scales.tolist(), axis=axis)
    bias = sampler.generate_integers(channel_count, "int64" if x.type == "int16" else "int32", -5000, 5000)
    bias_scale = None if per_channel and sampler.is_nnapi else (scales * np.float32(x.scale)).tolist()
    return weights, sampler.draw_tensor_class()(bias, scale=bias_scale)


def draw_convolution(sampler, x):
    layer = _draw_weights_and_bias(sampler, x, (sampler.draw_channel_count(), *sampler.draw_window(), x.shape[-1]), 0)
    options = {
        **sampler.draw_sliding_options(),
        "fused_activation_function": sampler.draw_activation(),
        **sampler.draw_dilations(),
    }
    return sampler.create_call("CONV_2D", [x, *layer], sampler.create_output(x), **options)


def draw_depthwise_convolution(sampler, x):
    multiplier = sampler.draw_choice([1, 1, 1, 2, 3])
    layer = _draw_weights_and_bias(sampler, x, (1, *sampler.draw_window(), x.shape[-1] * multiplier), 3)
    options = {
        **sampler.draw_sliding_options(),
        "depth_multiplier": multiplier,
        "fused_activation_function": sampler.draw_activation(),
    }
    return sampler.create_call(
        "DEPTHWISE_CONV_2D", [x, *layer], sampler.create_output(x), **options, **sampler.draw_dilations()
    )


def draw_transposed_convolution(sampler, x):
    weights, bias = _draw_weights_and_bias(
        sampler, x, (sampler.draw_channel_count(), *sampler.draw_window(), x.shape[-1]), 0
    )
    stride = sampler.draw_integer(1, 2)
    shape = [x.shape[0], *(size * stride for size in x.shape[1:3]), weights.shape[0]]
    options = {
        "padding": "SAME",
        "stride_w": stride,
        "stride_h": stride,
        "fused_activation_function": sampler.draw_activation(),
    }
    if sampler.is_nnapi:
        return sampler.create_call(
            "TRANSPOSE_CONV_2D", [x, weights, bias, shape], sampler.create_output(x), **options, nchw=False
        )
    return sampler.create_call("TRANSPOSE_CONV", [shape, weights, x, bias], sampler.create_output(x), **options)


def draw_fully_connected(sampler, x):
    layer = _draw_weights_and_bias(
        sampler, x, (sampler.draw_channel_count(), x.shape[-1]), 0, per_channel=not sampler.is_nnapi
    )
    return sampler.create_call(
        "FULLY_CONNECTED", [x, *layer], sampler.create_output(x), fused_activation_function=sampler.draw_activation()
    )


def draw_batch_matmul(sampler, x):
    other = (
        sampler.create_tensor((*x.shape[:-2], sampler.draw_integer(1, 9), x.shape[-1]), x.type)
        if sampler.draw_flag()
        else x
    )
    return sampler.create_call(
        "BATCH_MATMUL", [x, other], sampler.create_output(x, math.sqrt(x.shape[-1])), adj_x=False, adj_y=True
    )


def draw_pool(sampler, x):
    height, width = sampler.draw_window()
    options = {"filter_width": width, "filter_height": height, "fused_activation_function": sampler.draw_activation()}
    return sampler.create_call(
        sampler.draw_choice(["AVERAGE_POOL_2D", "MAX_POOL_2D"]),
        [x],
        make_output_like(x),
        **sampler.draw_sliding_options(),
        **options,
    )


def draw_binary_operator(sampler, x):
    same_type = [other for other in sampler.tensors if (other.shape, other.type) == (x.shape, x.type)]
    other = (
        sampler.draw_choice(same_type)
        if sampler.draw_flag(0.7)
        else sampler.create_tensor([sampler.draw_choice([1, size, size]) for size in x.shape], x.type)
    )
    operands = [x, other] if sampler.draw_flag() else [other, x]
    if sampler.draw_flag(0.25):
        return sampler.create_call(
            sampler.draw_choice(["MAXIMUM", "MINIMUM", "PRELU", "SQUARED_DIFFERENCE/MAXIMUM"]),
            operands,
            make_output_like(x),
        )
    kind = sampler.draw_choice(["ADD", "ADD", "SUB", "MUL"])
    return sampler.create_call(
        kind, operands, sampler.create_output(x, 2), fused_activation_function=sampler.draw_activation()
    )


def draw_unary_operator(sampler, x):
    kind = sampler.draw_choice(
        ["RELU", "RELU6", "HARD_SWISH", "ABS", "NEG", "LEAKY_RELU/RELU1", "QUANTIZE/SIN", "GELU/EXP", "FLOOR"]
    )
    options = {"alpha": 0.2} if kind.startswith("LEAKY") and not sampler.is_nnapi else {}
    return sampler.create_call(
        kind, [x], make_output_like(x) if sampler.draw_flag() else sampler.create_output(x), **options
    )


def draw_normalizing_operator(sampler, x):
    """These have fixed quantisation parameters for their results."""
    kind = sampler.draw_choice(["LOGISTIC", "SOFTMAX", "TANH", "L2_NORMALIZATION"])
    is_signed, output = kind in ("TANH", "L2_NORMALIZATION"), Output(x.type)
    if x.type == "int16":
        output = Output(x.type, scale=2**-15)
    elif x.type != "float32":
        output = Output(x.type, scale=2 ** (is_signed - 8), zero_point=np.iinfo(x.type).min + 128 * is_signed)
    return sampler.create_call(kind, [x], output, **({"beta": 1.0} if kind == "SOFTMAX" else {}))


def draw_conversion(sampler, x):
    if x.type != "float32":
        return sampler.create_call("DEQUANTIZE", [x], Output("float32"))
    dtype = sampler.draw_choice(["int8", "uint8", "int16"])
    return sampler.create_call("QUANTIZE", [x], Output(dtype, **sampler.draw_quantization(dtype, _get_magnitude(x))))


def draw_reduction(sampler, x):
    axes, kind = (
        sampler.draw_permutation(len(x.shape))[: sampler.draw_integer(1, 2)],
        sampler.draw_choice(["MEAN", "REDUCE_MAX", "SUM/REDUCE_SUM"]),
    )
    return sampler.create_call(kind, [x, axes], make_output_like(x), keep_dims=1 if kind == "MEAN" else True)


def draw_resize(sampler, x):
    kind = sampler.draw_choice(["RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"])
    height, width = (sampler.draw_choice([2 * size, sampler.draw_integer(1, 12)]) for size in (x.shape * 3)[1:3])
    sampling = dict(
        zip(["align_corners", "half_pixel_centers"], sampler.draw_choice([(0, 0), (0, 1), (1, 0)]), strict=True)
    )
    sampling = {name: bool(flag) for name, flag in sampling.items()}
    if sampler.is_nnapi:
        return sampler.create_call(kind, [x], make_output_like(x), width=width, height=height, nchw=False, **sampling)
    return sampler.create_call(kind, [x, [height, width]], make_output_like(x), **sampling)


def draw_concatenation(sampler, x):
    axis = sampler.draw_choice([len(x.shape) - 1, sampler.draw_integer(0, len(x.shape) - 1)])
    fitting = [
        other
        for other in sampler.tensors
        if (other.type, other.shape[:axis], other.shape[axis + 1 :]) == (x.type, x.shape[:axis], x.shape[axis + 1 :])
    ]
    return sampler.create_call(
        "CONCATENATION",
        [x, *(sampler.draw_choice(fitting) for _ in range(sampler.draw_integer(1, 2)))],
        make_output_like(x),
        axis=axis,
    )


def draw_movement(sampler, x):
    rank, axis = len(x.shape), sampler.draw_integer(0, len(x.shape) - 1)
    match sampler.draw_integer(0, 6):
        case 0:
            return sampler.create_call("TRANSPOSE", [x, sampler.draw_permutation(rank)], make_output_like(x))
        case 1:
            return sampler.create_call(
                "PAD",
                [x, [[sampler.draw_integer(0, 2) * sampler.draw_flag(), sampler.draw_integer(0, 1)] for _ in x.shape]],
                make_output_like(x),
            )
        case 2:
            widths = [[sampler.draw_integer(0, min(2, size - 1))] * 2 for size in x.shape]
            return sampler.create_call("MIRROR_PAD", [x, widths], make_output_like(x), mode=sampler.draw_integer(0, 1))
        case 3:
            strides = [sampler.draw_choice([1, 1, 1, 2, -1]) for _ in x.shape]
            begin = [
                sampler.draw_integer(0, size // 3) * (step > 0) - (step < 0)
                for size, step in zip(x.shape, strides, strict=True)
            ]
            masks = {"begin_mask": 0, "end_mask": 2**rank - 1, "shrink_axis_mask": 0}
            return sampler.create_call("STRIDED_SLICE", [x, begin, [0] * rank, strides], make_output_like(x), **masks)
        case 4:
            return sampler.create_call(
                sampler.draw_choice(["SPACE_TO_DEPTH", "DEPTH_TO_SPACE"]), [x], make_output_like(x), block_size=2
            )
        case 5:
            return sampler.create_call("TILE", [x, [1 + (n == axis) for n in range(rank)]], make_output_like(x))
    indices = sampler.draw_tensor_class()(
        sampler.generate_integers(sampler.draw_integer(1, 9), "int32", 0, x.shape[axis] - 1)
    )
    if sampler.is_nnapi:
        return sampler.create_call("GATHER", [x, axis, indices], make_output_like(x))
    return sampler.create_call("GATHER", [x, indices], make_output_like(x), axis=axis)


def draw_reshape(sampler, x):
    sizes = (1, 1, 1, *x.shape)[-4:]
    shape = [sizes[axis] for axis in sampler.draw_permutation(4)] if len(x.shape) == 4 else list(sizes)
    return sampler.create_call("RESHAPE", [x, sampler.draw_tensor_class()(shape)], make_output_like(x))


_COMMON = [
    draw_convolution,
    draw_depthwise_convolution,
    draw_binary_operator,
    draw_unary_operator,
    draw_movement,
    draw_concatenation,
    draw_pool,
]
_RARE = [
    draw_transposed_convolution,
    draw_fully_connected,
    draw_batch_matmul,
    draw_normalizing_operator,
    draw_conversion,
    draw_reduction,
    draw_resize,
    draw_reshape,
]
OPERATOR_DRAWS = _COMMON * 2 + _RARE
