"""A model for each .tflite operator, as a function of two sizes."""

import struct

import numpy as np
from dynamic_models import (
    apply,
    get_shape,
    get_size,
    make_floats,
    make_integers,
    make_quantized,
    make_weights,
    make_window_options,
    pack,
    trace_subgraph,
)

from recurrent.recurrent_models import FEATURES, LstmCase, Operands, make_intermediates
from support import Constant, Input, Output, Variable, make_output_like, random

CASES = {}
UNARY = """RELU_0_TO_1 RELU_N1_TO_1 RELU6 RELU LEAKY_RELU HARD_SWISH ELU GELU LOGISTIC TANH EXP LOG RSQRT SQRT ABS COS
    SIN ROUND CEIL FLOOR SQUARE SIGN NEG ZEROS_LIKE SOFTMAX LOG_SOFTMAX L2_NORMALIZATION custom_call.LayerNorm
    custom_call.RmsNorm"""
BINARY = "ADD SUB MUL DIV FLOOR_DIV FLOOR_MOD POW SQUARED_DIFFERENCE ATAN2 MINIMUM MAXIMUM PRELU"
STABLEHLO_UNARY = "ABS CBRT COSINE EXPONENTIAL FLOOR LOG LOGISTIC NEGATE RSQRT TANH CONVERT"
STABLEHLO_BINARY = "ADD AND DIVIDE MAXIMUM MINIMUM MULTIPLY OR POWER REMAINDER SHIFT_LEFT SUBTRACT"


def register_case(function):
    CASES[function.__name__.removeprefix("build_")] = function
    return function


def make_body(kind, dtype="float32", output=None, **options):
    return trace_subgraph(lambda a, b: apply(kind, a, b, output=output, **options), [Output(dtype)] * 2)


@register_case
def build_unary(n, m):
    x = make_floats(n, m + 1, low=0.5, high=3)
    return [apply(kind, x, **({"beta": 1.0} if kind == "SOFTMAX" else {})) for kind in UNARY.split()]


@register_case
def build_binary(n, m):
    x, y = make_floats(n, m, low=0.5, high=3), make_floats(m, low=1, high=2)
    return [*(apply(kind, x, y) for kind in BINARY.split()), apply("ADD_N", x, x, make_floats(n, m))]


@register_case
def build_comparisons_and_logic(n, m):
    x, y = make_integers(n, 1), make_integers(m)
    kinds = ["GREATER_EQUAL", "GREATER", "LESS_EQUAL", "LESS", "NOT_EQUAL", "EQUAL"]
    a, b, *others = (apply(kind, x, y, output="bool") for kind in kinds)
    logic = [apply("LOGICAL_OR", a, b), apply("LOGICAL_AND", a, b), apply("LOGICAL_NOT", a)]
    return [*others, *logic, apply("RIGHT_SHIFT", x, y), apply("BITWISE_XOR", x, y)]


@register_case
def build_selections(n, m):
    x, y = make_floats(n, m), make_floats(n, m, seed=1)
    conditions = [Input(random(shape, "bool")) for shape in ((n,), (n, m), (m,))]
    return [
        apply(kind, c, x, y, output="float32")
        for kind, c in zip(["SELECT", "SELECT", "SELECT_V2"], conditions, strict=True)
    ]


@register_case
def build_conversions(n, m):
    x = make_floats(n, m)
    stored = apply("QUANTIZE", x, output=Output("int8", scale=0.02, zero_point=1))
    return [
        apply("DEQUANTIZE", stored, output="float32"),
        apply("NumericVerify", stored, x, output="float32", tolerance=5.0, log_if_failed=True),
        apply("FAKE_QUANT", x, min=-1.0, max=1.0, num_bits=8),
        apply("CAST", x, output="int32"),
        apply("BITCAST", x, output="uint8"),
        apply("BUCKETIZE", x, output="int32", boundaries=[-1.0, 0.0, 0.5]),
    ]


@register_case
def build_creation(n, m):
    x, y = make_floats(n, 1), make_floats(m)
    shape = apply("BROADCAST_ARGS", get_shape(x), get_shape(y))
    return [
        apply("FILL", shape, 1.5, output="float32"),
        apply("BROADCAST_TO", y, shape),
        apply("RANK", x, output="int32"),
        apply("RANGE", get_size(x, 0), -3, -2),
        apply("ONE_HOT", make_integers(n), get_size(y, 0), 1.0, 0.0, output="float32", axis=-1),
        apply("TILE", x, pack(2, get_size(y, 0))),
    ]


@register_case
def build_floor_division_of_sizes(n, m):
    """A frame count, as `tf.signal.frame` computes it."""
    x = make_floats(n, m)
    count = apply("MAXIMUM", apply("ADD", apply("FLOOR_DIV", apply("SUB", get_size(x, 0), 4), 3), 1), 0)
    quotient = apply("ADD", apply("DIV", apply("SUB", get_size(x, 1), 5), 2), 2)
    return apply("FILL", pack(count, quotient), 2.0, output="float32")


@register_case
def build_float_arithmetic_on_sizes(n, m):
    x = make_floats(1, n + 1, m + 1, 2)
    sides = apply("CAST", pack(get_size(x, 1), get_size(x, 2)), output="float32")
    size = apply("CAST", apply("MUL", sides, 1.7), output="int32")
    return [apply("RESIZE_BILINEAR", x, size), apply("RANGE", 0.0, apply("SUM", sides, [0]), 0.75, output="float32")]


@register_case
def build_sizes_from_data(n, m):
    x, size = make_floats(6, 4), Input([n, m])
    return [
        apply("FILL", size, 1.5, output="float32"),
        apply("TILE", x, size),
        apply("PAD", x, Input([[n, 1], [0, m]])),
        apply("RANGE", Input(-n), Input(m), 2),
        apply("STRIDED_SLICE", x, Input([n - 3, 0]), Input([m - 2, 4]), [1, 1]),
        apply("STRIDED_SLICE", x, Input([m - 2, 3]), Input([n - 9, 0]), [-2, -1]),
        apply("SLICE", x, Input([n % 3, 0]), Input([m % 4, 4])),
        apply("TOPK_V2", x, Input(n % 5), output=[make_output_like(x), Output("int32")])[0],
    ]


def add_reduction_case(dtype):
    def build(n, m):
        x = (
            make_quantized(n, m, 3, dtype=dtype)
            if dtype in ("int8", "uint8", "int16")
            else Input(random((n, m, 3), dtype))
        )
        output = {"scale": 0.011, "zero_point": x.zero_point} if x.scale else {}
        rescaled = [
            apply(kind, x, axes, output=Output(dtype, **output))
            for kind in ("MEAN", "SUM")
            for axes in ([0, 1], [1], [2])
        ]
        return [*rescaled, apply("REDUCE_MAX", x, [1]), apply("REDUCE_MIN", x, [0]), apply("REDUCE_PROD", x, [2])]

    CASES[f"reductions_{dtype}"] = build


def add_resize_case(dtype):
    def build(n, m):
        x = make_floats(2, n, m, 3) if dtype == "float32" else make_quantized(2, n, m, 3, dtype=dtype)
        size = pack(apply("ADD", get_size(x, 2), 1), apply("MUL", get_size(x, 1), 3))
        mappings = [{}, {"align_corners": True}, {"half_pixel_centers": True}]
        kinds = ["RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"]
        return [apply("RESIZE_BILINEAR", x, [5, 1]), *(apply(kind, x, size, **y) for kind in kinds for y in mappings)]

    CASES[f"resizing_{dtype}"] = build


def add_pool_case(dtype):
    def build(n, m):
        x = make_floats(2, n, m, 3) if dtype == "float32" else make_quantized(2, n, m, 3, dtype=dtype)
        kinds = ["AVERAGE_POOL_2D", "MAX_POOL_2D", *["L2_POOL_2D"] * (dtype == "float32")]
        windows = [make_window_options("SAME", 2), make_window_options("SAME", 3), make_window_options("VALID", 1)]
        return [apply(kind, x, filter_height=3, filter_width=2, **options) for kind in kinds for options in windows]

    CASES[f"pools_{dtype}"] = build


for element_type in ("float32", "int8", "uint8", "int16"):
    add_reduction_case(element_type)
    add_resize_case(element_type)
add_reduction_case("int32")
add_pool_case("float32")
add_pool_case("int8")


@register_case
def build_other_reductions(n, m):
    x, flags = make_floats(n, m), Input(random((n, m), "bool"))
    return [
        apply("REDUCE_ALL", flags, [1]),
        apply("REDUCE_ANY", flags, [0]),
        apply("REDUCE_PROD", x, [1]),
        apply("CUMSUM", x, 1, exclusive=True, reverse=True),
        apply("CUMSUM", x, 0),
        apply("REDUCE_WINDOW", x, 0.0, [2, 3], [2, 1], [1, 2], reduce_function="ADD"),
    ]


@register_case
def build_quantized_normalization(n, m):
    x = make_quantized(n, m)
    return [
        apply("SOFTMAX", x, output=Output("int8", scale=2**-8, zero_point=-128), beta=1.0),
        apply("LOG_SOFTMAX", x, output=Output("int8", scale=1 / 16, zero_point=127)),
        apply("L2_NORMALIZATION", x, output=Output("int8", scale=1 / 128)),
        apply(
            "SOFTMAX", make_quantized(n, m, dtype="int16", scale=1e-4), output=Output("int16", scale=2**-15), beta=1.0
        ),
    ]


@register_case
def build_convolutions(n, m):
    x = make_floats(n % 3, n, m, 3)
    return [
        apply("CONV_2D", x, make_weights(5, 3, 3, 3), make_weights(5), **make_window_options("SAME", 2)),
        apply("CONV_2D", x, make_weights(4, 1, 1, 3), make_weights(4), **make_window_options("SAME", 2)),
        apply("CONV_2D", x, make_weights(4, 2, 2, 3), make_weights(4), **make_window_options("SAME", 3)),
        apply(
            "DEPTHWISE_CONV_2D",
            x,
            make_weights(1, 3, 3, 6),
            make_weights(6),
            **make_window_options("SAME", 1, dilation_h_factor=2),
        ),
        apply(
            "CONV_2D",
            x,
            Constant(random((4, 3, 3, 3), "int8"), scale=0.01),
            make_weights(4),
            **make_window_options("SAME", 1),
        ),
    ]


@register_case
def build_quantized_convolutions(n, m):
    x, bias = make_quantized(1, n, m, 4), Constant(random((4,), "int32"), scale=5e-4)
    for kind, shape in [("CONV_2D", (4, 3, 3, 4)), ("DEPTHWISE_CONV_2D", (1, 5, 5, 4))] * 2:
        x = apply(kind, x, Constant(random(shape, "int8", -3, 3), scale=0.1), bias, **make_window_options("SAME", 2))
    return x


@register_case
def build_valid_convolutions(n, m):
    x = make_floats(1, 2 * n + 3, 2 * m + 3, 2)
    for stride in (2, 1):
        x = apply("CONV_2D", x, make_weights(2, 3, 3, 2), make_weights(2), **make_window_options("VALID", stride))
    return x


@register_case
def build_transposed_convolutions(n, m):
    x = make_floats(1, n, m, 3)

    def get_output_shape(extra):
        return pack(1, *(apply("ADD", apply("MUL", get_size(x, axis), 2), extra) for axis in (1, 2)), 4)

    results = [
        apply(
            "TRANSPOSE_CONV",
            get_output_shape(extra),
            make_weights(4, size, size, 3),
            x,
            output="float32",
            **make_window_options(padding, 2),
        )
        for padding, size, extra in [("SAME", 3, 0), ("SAME", 4, -1), ("VALID", 3, 1), ("SAME", 2, 0)]
    ]
    options = struct.pack("<3i", 1, 2, 2)
    return [
        *results,
        apply("Convolution2DTransposeBias", x, make_weights(4, 2, 2, 3), make_weights(4), custom_options=options),
    ]


@register_case
def build_transposed_convolution_to_a_skip_connection(n, m):
    x = make_floats(1, n, m, 3)
    smaller = apply("CONV_2D", x, make_weights(4, 3, 3, 3), make_weights(4), **make_window_options("SAME", 2))
    larger = apply(
        "TRANSPOSE_CONV",
        get_shape(x),
        make_weights(3, 3, 3, 4),
        smaller,
        output="float32",
        **make_window_options("SAME", 2),
    )
    return apply("CONCATENATION", x, larger, axis=3)


@register_case
def build_volumes(n, m):
    x, options = make_floats(1, n, m, 3, 2), make_window_options("SAME", 2, stride_d=2)
    smaller = apply("CONV_3D", x, make_weights(3, 2, 2, 2, 4), **options)
    pool = {"data_format": "NDHWC", "padding": "SAME", "ksize": [1, 2, 3, 2, 1], "strides": [1, 2, 1, 1, 1]}
    return [
        apply("CONV_3D_TRANSPOSE", get_shape(x), make_weights(3, 2, 2, 2, 4), smaller, output="float32", **options),
        *(apply(kind, x, **pool) for kind in ("MaxPool3D", "AveragePool3D")),
    ]


@register_case
def build_products(n, m):
    x, integer_weights = make_floats(n, m, 6), Constant(random((5, 6), "int8"), scale=0.01)
    return [
        apply("FULLY_CONNECTED", x, make_weights(5, 6), make_weights(5), keep_num_dims=True),
        apply("FULLY_CONNECTED", x, integer_weights),
        apply("FULLY_CONNECTED", make_quantized(n, 6), integer_weights),
        apply("BATCH_MATMUL", x, x, adj_y=True),
        apply("BATCH_MATMUL", x, x, adj_x=True),
        apply("BATCH_MATMUL", make_quantized(2, n, m), make_quantized(2, m, n, zero_point=0)),
        apply("aeq.hadamard_rotation", make_floats(n, 8), hadamard_size=4),
    ]


@register_case
def build_attention(n, m):
    query, key, mask = make_floats(1, n, 4, 8), make_floats(1, m + 1, 2, 8), make_floats(1, 1, n, m + 1)
    return apply("odml.scaled_dot_product_attention", query, key, key, mask)


@register_case
def build_key_value_caches(n, m):
    cache, entries, outputs = (
        make_floats(1, n + m, 2, 3),
        make_floats(1, n, 2, 3),
        [Output("float32") for _ in range(4)],
    )
    positions = np.arange(n) + m
    apply(
        "odml.update_external_kv_cache", cache, cache, Input(positions, "int32"), entries, entries, output=outputs[:2]
    )
    apply("odml.update_kv_cache", Input(np.arange(n)), entries, entries, output=outputs[2:], kv_cache_max=40)
    return outputs


@register_case
def build_mediapipe(n, m):
    x, transform, landmarks = make_floats(1, n + 1, m + 1, 2), make_floats(1, 4, 4), make_floats(1, n + 3, 3)
    options = struct.pack("<6i", 1, 2, 2, 2, 2, 0)
    pooled = apply(
        "MaxPoolingWithArgmax2D", x, output=[make_output_like(x), make_output_like(x)], custom_options=options
    )
    crop = {"subset_idxs": [0, 2], "left_rotation_idx": 0, "right_rotation_idx": 1, "target_rotation_radians": 0.0}
    size = {"output_height": 3, "output_width": 4}
    return [
        apply("MaxUnpooling2D", *pooled, custom_options=options),
        apply("Resampler", x, make_floats(1, m, n, 2, low=-1, high=4)),
        apply("TransformTensorBilinear", x, transform, **size),
        apply("TransformLandmarks", landmarks, transform),
        apply("Landmarks2TransformMatrix", landmarks, scale_x=1.0, scale_y=2.0, **crop, **size),
    ]


@register_case
def build_image_normalization(n, m):
    x = make_floats(2, n, m, 4)
    return [
        apply("LOCAL_RESPONSE_NORMALIZATION", make_floats(1, 2, n, m), radius=2, bias=1.0, alpha=0.5, beta=0.75),
        apply("custom_call.GroupNorm", x, num_groups=2),
        apply("custom_call.PixelShuffle", x, block_size=2),
    ]


@register_case
def build_reshaping(n, m):
    x = make_floats(n, 1, m, 2)
    return [
        apply("RESHAPE", x, [-1, 2]),
        apply("RESHAPE", x, pack(get_size(x, 2), get_size(x, 0), 2)),
        apply("SQUEEZE", x, squeeze_dims=[1]),
        apply("EXPAND_DIMS", x, 2),
        apply("TRANSPOSE", x, [2, 3, 0, 1]),
        apply("REVERSE_V2", x, [0, 2]),
        apply("TILE", x, [2, 3, 2, 1]),
        apply("CONCATENATION", x, make_floats(n, 1, n, 2), axis=2),
        apply("PACK", x, make_floats(n, 1, m, 2, seed=1), values_count=2, axis=1),
        *apply("UNPACK", x, output=[make_output_like(x), make_output_like(x)], num=2, axis=3),
    ]


@register_case
def build_splitting(n, m):
    x = make_floats(2 * n, m + 1)
    return [
        *apply("SPLIT", 0, x, output=[make_output_like(x), make_output_like(x)], num_splits=2),
        *apply("SPLIT_V", x, [1, -1], 1, output=[make_output_like(x), make_output_like(x)], num_splits=2),
    ]


@register_case
def build_strided_slices(n, m):
    x = make_floats(n, m)
    previous = pack(apply("SUB", get_size(x, 0), 2), get_size(x, 1))
    return [
        apply("STRIDED_SLICE", x, [1, -3], [-1, 5], [1, 1]),
        apply("STRIDED_SLICE", x, [4, -2], [0, -9], [-1, -2]),
        apply("STRIDED_SLICE", x, [0, 0], [0, 0], [2, 3], begin_mask=3, end_mask=3),
        apply("STRIDED_SLICE", x, [0, 0], previous, [1, 1]),
        apply("STRIDED_SLICE", x, [1, -2], [3, 1], [1, 1], offset=True),
        apply("SUB", apply("STRIDED_SLICE", x, [1], [0], [1], end_mask=1), apply("STRIDED_SLICE", x, [0], [-1], [1])),
    ]


@register_case
def build_blocks_and_rows(n, m):
    x = make_floats(n, m)
    last = apply("SUB", get_size(x, 0), 1)
    return [
        apply("SLICE", x, [1, 0], [-1, -1]),
        apply("SLICE", x, pack(last, 0), [1, -1]),
        apply("SLICE", x, Input([n // 2, m // 2]), [1, 1]),
        apply("STRIDED_SLICE", x, [-1], [0], [1], shrink_axis_mask=1),
        apply("STRIDED_SLICE", x, pack(last), [0], [1], shrink_axis_mask=1),
        apply("STRIDED_SLICE", x, Input([-n]), [0], [1], shrink_axis_mask=1),
        apply("DYNAMIC_UPDATE_SLICE", x, make_floats((n + 1) // 2, m // 2), Input([m, 1])),
        apply("ARG_MAX", x, 1, output="int32"),
        apply("ARG_MIN", x, 0, output="int64"),
    ]


@register_case
def build_padding(n, m):
    x = make_floats(n, m)
    return [
        apply("PAD", x, [[1, 2], [0, 1]]),
        apply("PADV2", x, apply("RESHAPE", pack(0, get_size(x, 1), get_size(x, 0), 1), [2, 2]), 1.5),
        apply("DILATE", x, [2, 3], 0.5),
        *(
            apply("MIRROR_PAD", make_floats(n + 3, m + 2), [[2, 1], [0, 1]], mode=mode)
            for mode in ("REFLECT", "SYMMETRIC")
        ),
    ]


@register_case
def build_space_and_depth(n, m):
    x = make_floats(2, 2 * n, 2 * m, 4)
    return [apply(kind, x, block_size=2) for kind in ("SPACE_TO_DEPTH", "DEPTH_TO_SPACE")]


@register_case
def build_dilated_convolution_by_blocks(n, m):
    """TensorFlow computes the paddings and the crops from the input's shape."""
    x = make_floats(1, n, m, 2)
    extra = [
        apply("FLOOR_MOD", apply("SUB", 2, apply("FLOOR_MOD", get_size(x, axis), 2), output="int32"), 2)
        for axis in (1, 2)
    ]
    paddings = pack(2, apply("ADD", extra[0], 2), 2, apply("ADD", extra[1], 2))
    blocks = apply("SPACE_TO_BATCH_ND", x, [2, 2], apply("RESHAPE", paddings, [2, 2]))
    blocks = apply("CONV_2D", blocks, make_weights(3, 3, 3, 2), make_weights(3), **make_window_options("VALID", 1))
    return apply("BATCH_TO_SPACE_ND", blocks, [2, 2], apply("RESHAPE", pack(0, extra[0], 0, extra[1]), [2, 2]))


@register_case
def build_gathers(n, m):
    x, rows = make_floats(n + 1, m + 1), make_integers(m, high=n)
    return [
        apply("GATHER", x, rows),
        apply("GATHER", x, 0, axis=1),
        apply("GATHER", x, make_integers(n + 1, 3, high=m), axis=1, batch_dims=1),
        apply("GATHER_ND", x, make_integers(n, 2, high=min(n, m))),
        apply("EMBEDDING_LOOKUP", rows, x, output="float32"),
        apply("REVERSE_SEQUENCE", x, make_integers(n + 1, high=m + 1), seq_dim=1, batch_dim=0),
    ]


@register_case
def build_scatters(n, m):
    x, ids = make_floats(n, 2), make_integers(n, high=m)
    size = get_size(make_floats(m + 1), 0)
    return [
        apply("SCATTER_ND", make_integers(n, 1, high=m), x, pack(size, 2), output="float32"),
        apply("SPARSE_TO_DENSE", ids, pack(size), 1.0, 0.0, output="float32"),
        apply("SEGMENT_SUM", x, Input(np.arange(n) // 2, "int32")),
        *(apply(f"UNSORTED_SEGMENT_{kind}", x, ids, size) for kind in ("MAX", "MIN", "PROD", "SUM")),
        apply("MATRIX_DIAG", make_floats(2, n)),
        apply("MATRIX_SET_DIAG", make_floats(n, m), make_floats(min(n, m))),
    ]


@register_case
def build_searching(n, m):
    x, values = make_floats(n, m), make_integers(n, high=4)
    count = apply("MINIMUM", get_size(x, 1), 3)
    coordinates = apply("WHERE", apply("GREATER", x, 0.5, output="bool"), output="int64")
    return [
        *apply("TOPK_V2", x, count, output=[make_output_like(x), Output("int32")]),
        *apply("UNIQUE", values, output=[make_output_like(values), Output("int32")]),
        apply("MEAN", apply("GATHER_ND", x, coordinates), [0]),
    ]


@register_case
def build_lookups(n, m):
    keys, table = Input(np.arange(m) * 2, "int32"), make_floats(m + 1, 3)
    coordinates, dense_shape = make_integers(n, 2, high=m), Input([m + 1, m + 1])
    sparse = [make_integers(n, high=m), coordinates, dense_shape, make_floats(n, low=1, high=2), table]
    return [
        *apply(
            "HASHTABLE_LOOKUP", make_integers(n), keys, make_floats(m, 2), output=[Output("float32"), Output("uint8")]
        ),
        apply("EMBEDDING_LOOKUP_SPARSE", *sparse, output="float32", combiner="MEAN"),
        apply(
            "LSH_PROJECTION",
            make_weights(3, 2),
            make_integers(n + 1, 2),
            make_floats(n + 1),
            output="int32",
            type="DENSE",
        ),
    ]


@register_case
def build_sampling(n, m):
    x, seeds = make_floats(n, m + 1), {"seed": 1, "seed2": 2}
    samples = [
        apply(f"RANDOM_{kind}", get_shape(x), output="float32", **seeds) for kind in ("UNIFORM", "STANDARD_NORMAL")
    ]
    return [*samples, apply("MULTINOMIAL", x, Input(m), output="int32", **seeds)]


@register_case
def build_signals(n, m):
    spectrum = apply("RFFT2D", make_floats(n, m, 7), [2, 8], output="complex64")
    power = apply("AudioSpectrogram", make_floats(9 * n, m), window_size=16, stride=4, magnitude_squared=True)
    filters = {"filterbank_channel_count": 3, "lower_frequency_limit": 20, "upper_frequency_limit": 4000}
    return [
        *(apply(kind, spectrum, output="float32") for kind in ("REAL", "IMAG", "COMPLEX_ABS")),
        apply("Mfcc", power, 8000, dct_coefficient_count=2, **filters),
    ]


@register_case
def build_suppression(n, m):
    boxes, scores, index_types = make_floats(n, 4), make_floats(n), [Output("int32") for _ in range(4)]
    kept, count = apply("NON_MAX_SUPPRESSION_V4", boxes, scores, Input(m), 0.3, -1.0, output=index_types[:2])
    soft_outputs = [index_types[2], Output("float32"), index_types[3]]
    return [
        apply("GATHER", boxes, apply("SLICE", kept, [0], pack(count))),
        *apply("NON_MAX_SUPPRESSION_V5", boxes, scores, 4, 0.6, 0.0, 0.5, output=soft_outputs),
    ]


@register_case
def build_detection_postprocessing(n, m):
    inputs = [make_floats(1, n, 4), make_floats(1, n, 4, seed=1), make_floats(n, 4, low=0.1, high=1)]
    options = {f"{axis}_scale": 5.0 for axis in "yxhw"} | {"max_detections": 4, "max_classes_per_detection": 1}
    options |= {"nms_iou_threshold": 0.4, "num_classes": 3}
    outputs = [Output("float32") for _ in range(8)]
    for index in (0, 1):
        apply(
            "TFLite_Detection_PostProcess",
            *inputs,
            output=outputs[4 * index :][:4],
            use_regular_nms=bool(index),
            **options,
        )
    return outputs


@register_case
def build_recurrent_sequences(n, m):
    """A variable tensor fixes the batch size, so only the number of steps varies."""
    x, operands, options = make_floats(2, n, FEATURES), Operands(), {"fused_activation_function": "TANH"}

    def make_cell():
        return [*(operands.make_floats(*shape) for shape in [(4, FEATURES), (4, 4), (4,)]), Variable("float32", (2, 4))]

    lstm, integer_lstm = LstmCase(), LstmCase("integer")
    bidirectional_operands = [
        *lstm.make_cell_operands(),
        *lstm.make_cell_operands(),
        *lstm.make_states(2),
        *lstm.make_states(2),
    ]
    integer_inputs = integer_lstm.make_inputs(make_quantized(2, n, FEATURES), batch=2)
    return [
        apply("UNIDIRECTIONAL_SEQUENCE_RNN", x, *make_cell(), **options),
        apply("BIDIRECTIONAL_SEQUENCE_RNN", x, *make_cell(), *make_cell(), *[None] * 3, merge_outputs=True, **options),
        apply("UNIDIRECTIONAL_SEQUENCE_LSTM", *LstmCase("int8", "norm").make_inputs(x, batch=2), **options),
        apply(
            "BIDIRECTIONAL_SEQUENCE_LSTM",
            x,
            *bidirectional_operands,
            *[None] * 9,
            merge_outputs=True,
            time_major=False,
            **options,
        ),
        apply(
            "UNIDIRECTIONAL_SEQUENCE_LSTM",
            *integer_inputs,
            output=integer_lstm.make_output(),
            intermediates=make_intermediates(),
            **options,
        ),
    ]


@register_case
def build_recurrent_steps(n, m):
    x, lstm = make_floats(n, FEATURES), LstmCase()
    return [
        apply("RNN", x, make_weights(4, FEATURES), make_weights(4, 4), make_weights(4), make_floats(n, 4)),
        apply(
            "LSTM",
            x,
            *lstm.make_cell_operands(),
            make_floats(n, 9),
            make_floats(n, 9, seed=1),
            fused_activation_function="TANH",
        ),
        apply("SVDF", x, make_weights(6, FEATURES), make_weights(6, 3), make_weights(3), make_floats(n, 18), rank=2),
    ]


@register_case
def build_stablehlo_elementwise(n, m):
    x, y = make_floats(n, m, low=0.5, high=3), make_integers(n, m, low=1)
    is_less = apply("STABLEHLO_COMPARE", x, make_floats(n, m), output="bool", comparison_direction="LT")
    return [
        *(apply(f"STABLEHLO_{kind}", x) for kind in STABLEHLO_UNARY.split()),
        *(apply(f"STABLEHLO_{kind}", y, y) for kind in STABLEHLO_BINARY.split()),
        apply("STABLEHLO_CLAMP", y, y, y),
        apply("STABLEHLO_SELECT", is_less, y, y, output="int32"),
    ]


@register_case
def build_stablehlo_movement(n, m):
    x, starts = make_floats(n + 2, m), [Input(n), Input(0)]
    edges = {"edge_padding_low": [1, 0], "edge_padding_high": [0, 2], "interior_padding": [0, 1]}
    return [
        apply("STABLEHLO_RESHAPE", x, output=Output("float32", (1, 1), signature=[1, -1])),
        apply(
            "STABLEHLO_BROADCAST_IN_DIM",
            x,
            output=Output("float32", (1, 3, 1), signature=[-1, 3, -1]),
            broadcast_dimensions=[0, 2],
        ),
        apply("STABLEHLO_TRANSPOSE", x, permutation=[1, 0]),
        apply("STABLEHLO_CONCATENATE", x, x, dimension=1),
        apply("STABLEHLO_SLICE", x, start_indices=[1, 0], limit_indices=[2, 0], strides=[1, 1]),
        apply("STABLEHLO_PAD", x, 0.5, **edges),
        apply("STABLEHLO_PAD", x, 0.5, edge_padding_low=[-1, 1], edge_padding_high=[-1, 0], interior_padding=[0, 0]),
        apply("STABLEHLO_DYNAMIC_SLICE", make_floats(n + 2, 3), *starts, slice_sizes=[2, 3]),
        apply("STABLEHLO_DYNAMIC_UPDATE_SLICE", x, make_floats(1, m), *starts),
    ]


@register_case
def build_stablehlo_indexing(n, m):
    x, indices, updates = make_floats(n + 1, 3), make_integers(m, 1, low=-1, high=n + 1), make_floats(m, 3)
    rows = {"offset_dims": [1], "collapsed_slice_dims": [0], "start_index_map": [0], "slice_sizes": [1, 3]}
    scatter = {"update_window_dims": [1], "inserted_window_dims": [0], "scatter_dims_to_operand_dims": [0]}
    bodies = map(make_body, ["STABLEHLO_ADD", "STABLEHLO_SUBTRACT"])
    return [
        apply("STABLEHLO_GATHER", x, indices, index_vector_dim=1, **rows),
        *(
            apply(
                "STABLEHLO_SCATTER",
                x,
                indices,
                updates,
                index_vector_dim=1,
                update_computation_subgraph_index=body,
                **scatter,
            )
            for body in bodies
        ),
    ]


@register_case
def build_stablehlo_regions(n, m):
    x, maximum = make_floats(n, m), make_body("STABLEHLO_MAXIMUM")
    less = make_body("STABLEHLO_COMPARE", output="bool", comparison_direction="LT")
    windows = {"window_dimensions": [2, 11], "window_strides": [2, 1], "padding": [0, 1, 4, 4]}
    return [
        apply("STABLEHLO_SORT", x, dimension=1, comparator_subgraph_index=less),
        apply("STABLEHLO_REDUCE", x, -1.0, dimensions=[1], body_subgraph_index=maximum),
        apply("STABLEHLO_REDUCE_WINDOW", x, -1.0, body_subgraph_index=maximum, **windows),
    ]


@register_case
def build_stablehlo_contractions(n, m):
    x, depth = make_floats(n, m), {"lhs_contracting_dimensions": [1], "rhs_contracting_dimensions": [1]}
    layouts = {"kernel_output_feature_dimension": 0, "kernel_input_feature_dimension": 3}
    layouts |= {f"{name}_spatial_dimensions": [1, 2] for name in ("input", "kernel", "output")}
    layouts |= {"input_feature_dimension": 3, "output_feature_dimension": 3}
    options = {"padding": [1, 1, 0, 1], "window_strides": [2, 1], "feature_group_count": 1, "batch_group_count": 1}
    return [
        apply("STABLEHLO_DOT_GENERAL", x, x, **depth),
        apply("STABLEHLO_DOT_GENERAL", make_integers(n, m), make_integers(3, m), **depth),
        apply("STABLEHLO_CONVOLUTION", make_floats(1, n, m, 2), make_weights(3, 3, 3, 2), **layouts, **options),
    ]
