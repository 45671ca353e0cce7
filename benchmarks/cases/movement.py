"""Data movement operators with static access patterns."""

import numpy as np

from benchmarks.cases.registry import make_input, make_output, register_case
from support import Output

TYPES = "float32 int8"
SPATIAL_PADDINGS = [[0, 0], [1, 1], [1, 1], [0, 0]]


@register_case("RESHAPE", TYPES)
def build_flatten(type, size):
    return [make_input(type, size.image), [1, -1]], make_output(type), {}


@register_case("SQUEEZE ZEROS_LIKE", "float32")
def build_unary(type, size):
    return [make_input(type, size.image)], make_output(type), {}


@register_case("EXPAND_DIMS", "float32")
def build_new_axis(type, size):
    return [make_input(type, size.image), 0], make_output(type), {}


@register_case("BITCAST", "float32")
def build_bitcast(type, size):
    return [make_input(type, size.image)], Output("int32"), {}


@register_case("TRANSPOSE", "float32 int8 int16")
def build_nhwc_to_nchw(type, size):
    return [make_input(type, size.image), [0, 3, 1, 2]], make_output(type), {}


@register_case("TRANSPOSE", TYPES)
def build_nchw_to_nhwc(type, size):
    return [make_input(type, (1, 3, 4 * size.side, 4 * size.side)), [0, 2, 3, 1]], make_output(type), {}


@register_case("TRANSPOSE", TYPES)
def build_spatial_transpose(type, size):
    return [make_input(type, size.image), [0, 2, 1, 3]], make_output(type), {}


@register_case("CONCATENATION", TYPES)
def build_channel_concat(type, size):
    return [make_input(type, size.image, seed=n) for n in range(2)], make_output(type), {"axis": 3}


@register_case("PACK", TYPES)
def build_last_axis_stack(type, size):
    return [make_input(type, size.matrix, seed=n) for n in range(3)], make_output(type), {"axis": 2, "values_count": 3}


@register_case("PACK", "float32")
def build_first_axis_stack(type, size):
    return [make_input(type, size.matrix, seed=n) for n in range(3)], make_output(type), {"axis": 0, "values_count": 3}


@register_case("UNPACK", TYPES)
def build_last_axis_unstack(type, size):
    return [make_input(type, (*size.matrix, 3))], [make_output(type) for _ in range(3)], {"axis": 2, "num": 3}


@register_case("SPLIT", TYPES)
def build_equal_split(type, size):
    return [3, make_input(type, size.image)], [make_output(type), make_output(type)], {"num_splits": 2}


@register_case("SPLIT_V", "float32")
def build_unequal_split(type, size):
    return [make_input(type, size.image), [3, -1], 3], [make_output(type), make_output(type)], {"num_splits": 2}


@register_case("SLICE", TYPES)
def build_crop(type, size):
    return [make_input(type, size.image), [0, 1, 1, 0], [1, size.side - 2, size.side - 2, -1]], make_output(type), {}


@register_case("STRIDED_SLICE", TYPES)
def build_stride_2(type, size):
    return [make_input(type, size.image), [0, 0, 0, 0], list(size.image), [1, 2, 1, 2]], make_output(type), {}


@register_case("PAD MIRROR_PAD", TYPES)
def build_spatial_padding(type, size):
    return [make_input(type, size.image), SPATIAL_PADDINGS], make_output(type), {}


@register_case("PAD", TYPES)
def build_channel_padding(type, size):
    return [make_input(type, size.image), [[0, 0], [0, 0], [0, 0], [0, 8]]], make_output(type), {}


@register_case("PADV2", "float32")
def build_constant_padding(type, size):
    return [make_input(type, size.image), SPATIAL_PADDINGS, 1.5], make_output(type), {}


@register_case("REVERSE_V2", TYPES)
def build_channel_reverse(type, size):
    return [make_input(type, size.image), [3]], make_output(type), {}


@register_case("TILE", TYPES)
def build_tile(type, size):
    return [make_input(type, size.image), [1, 2, 1, 2]], make_output(type), {}


@register_case("BROADCAST_TO", TYPES)
def build_broadcast(type, size):
    return [make_input(type, (size.channels,)), list(size.image)], make_output(type), {"version": 2}


@register_case("FILL", "float32")
def build_fill(type, size):
    return [list(size.image), make_input(type, ())], make_output(type), {}


@register_case("SPACE_TO_DEPTH DEPTH_TO_SPACE", TYPES)
def build_block_2x2(type, size):
    return [make_input(type, size.image)], make_output(type), {"block_size": 2}


@register_case("SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND", TYPES)
def build_batch_block_2x2(type, size):
    return [make_input(type, (4, *size.image[1:])), [2, 2], [[1, 1], [1, 1]]], make_output(type), {}


@register_case("DILATE", "float32")
def build_dilation_2(type, size):
    return [make_input(type, size.image), [1, 2, 2, 1], 0.0], make_output(type), {}


@register_case("MATRIX_DIAG", "float32")
def build_diagonal(type, size):
    return [make_input(type, (size.side, size.channels))], make_output(type), {}


@register_case("MATRIX_SET_DIAG", "float32")
def build_diagonal_update(type, size):
    shape = size.side, size.channels
    return [make_input(type, (*shape, size.channels)), make_input(type, shape)], make_output(type), {}


@register_case("RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR", "float32 int8 uint8")
def build_upscale_2x(type, size):
    return (
        [make_input(type, size.image), np.int32([2 * size.side] * 2)],
        make_output(type),
        {"half_pixel_centers": True},
    )


@register_case("RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR", "float32 uint8")
def build_rgb_downscale(type, size):
    return (
        [make_input(type, (1, 6 * size.side, 8 * size.side, 3)), np.int32([4 * size.side] * 2)],
        make_output(type),
        {},
    )
