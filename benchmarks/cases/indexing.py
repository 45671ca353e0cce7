"""Operators with data-dependent indexing: gather, scatter, search and selection."""

import numpy as np

from benchmarks.cases.registry import make_input, make_output, register_case
from support import Constant, Input, Output, random


def make_index_input(shape, count):
    return make_input("int32", shape, 0, count - 1)


def _make_sorted_indices(length, count):
    return np.sort(random((length,), "int32", 0, count - 1))


@register_case("GATHER", "float32 int8")
def build_row_gather(type, size):
    return [make_input(type, size.matrix), make_index_input((size.pixels,), size.pixels)], make_output(type), {}


@register_case("GATHER", "float32 int8")
def build_element_gather(type, size):
    return (
        [make_input(type, size.matrix), make_index_input((size.channels,), size.channels)],
        make_output(type),
        {"axis": 1},
    )


@register_case("GATHER_ND", "float32 int8")
def build_pixel_gather(type, size):
    return [make_input(type, size.image[1:]), make_index_input((size.pixels, 2), size.side)], make_output(type), {}


@register_case("EMBEDDING_LOOKUP", "float32")
def build_embedding_lookup(type, size):
    return [make_index_input((size.pixels,), size.pixels), Constant(random(size.matrix))], make_output(type), {}


@register_case("EMBEDDING_LOOKUP_SPARSE", "float32")
def build_embedding_bag(type, size):
    coordinates = np.stack(np.divmod(np.arange(size.pixels, dtype=np.int32), size.side), 1)
    inputs = [
        make_index_input((size.pixels,), size.pixels),
        Input(coordinates),
        [size.side, size.side],
        make_input(type, (size.pixels,)),
    ]
    return [*inputs, Constant(random(size.matrix))], make_output(type), {"combiner": "MEAN"}


@register_case("HASHTABLE_LOOKUP", "float32")
def build_key_lookup(type, size):
    keys = np.arange(0, 2 * size.pixels, 2, np.int32)
    return (
        [make_index_input((size.pixels,), 2 * size.pixels), keys, random(size.matrix)],
        [make_output(type), Output("uint8")],
        {},
    )


@register_case("LSH_PROJECTION", "int32")
def build_lsh_projection(type, size):
    return [random((4, 4)), make_input(type, (size.side, 2))], make_output(type), {"type": "DENSE"}


@register_case("ONE_HOT", "float32")
def build_one_hot(type, size):
    return [make_index_input((size.pixels,), size.channels), size.channels, 1.0, 0.0], make_output(type), {"axis": -1}


@register_case("SCATTER_ND", "float32")
def build_row_scatter(type, size):
    return (
        [make_index_input((size.pixels, 1), size.pixels), make_input(type, size.matrix), list(size.matrix)],
        make_output(type),
        {},
    )


@register_case("SPARSE_TO_DENSE", "float32")
def build_element_scatter(type, size):
    coordinates = Input(
        np.stack([np.arange(size.pixels), random((size.pixels,), "int32", 0, size.channels - 1)], 1), "int32"
    )
    return [coordinates, list(size.matrix), make_input(type, (size.pixels,)), 0.0], make_output(type), {}


@register_case("DYNAMIC_UPDATE_SLICE", "float32 int8")
def build_row_update(type, size):
    return (
        [make_input(type, size.image), make_input(type, (1, 1, *size.image[2:])), Input([0, 2, 0, 0])],
        make_output(type),
        {},
    )


@register_case("REVERSE_SEQUENCE", "float32")
def build_reverse_sequence(type, size):
    return (
        [make_input(type, size.image[1:]), make_index_input((size.side,), size.side)],
        make_output(type),
        {"seq_dim": 1},
    )


@register_case("SEGMENT_SUM", "float32")
def build_sorted_segments(type, size):
    return [make_input(type, size.matrix), Input(_make_sorted_indices(size.pixels, size.side))], make_output(type), {}


@register_case("UNSORTED_SEGMENT_SUM UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_MIN", "float32")
def build_unsorted_segments(type, size):
    return (
        [make_input(type, size.matrix), make_index_input((size.pixels,), size.side), size.side],
        make_output(type),
        {},
    )


@register_case("TOPK_V2", "float32 int8")
def build_top_5(type, size):
    return [make_input(type, (size.channels, size.pixels)), 5], [make_output(type), Output("int32")], {}


@register_case("WHERE", "bool")
def build_nonzero(type, size):
    return [make_input(type, size.matrix)], Output("int64"), {}


@register_case("UNIQUE", "int32")
def build_unique(type, size):
    return [make_index_input((size.pixels,), 4 * size.side)], [make_output(type), Output("int32")], {}


@register_case("NON_MAX_SUPPRESSION_V4", "float32")
def build_hard_nms(type, size):
    corners = random((size.pixels, 2), low=0, high=1)
    inputs = [Input(np.hstack([corners, corners + np.float32(0.2)])), make_input(type, (size.pixels,), 0, 1)]
    return [*inputs, size.side, 0.5, 0.3], [Output("int32"), Output("int32")], {}


@register_case("NON_MAX_SUPPRESSION_V5", "float32")
def build_soft_nms(type, size):
    return [*build_hard_nms(type, size)[0], 0.5], [Output("int32"), make_output(type), Output("int32")], {}


@register_case("TFLite_Detection_PostProcess", "float32")
def build_detection_postprocess(type, size):
    inputs = [make_input(type, (1, size.pixels, 4)), make_input(type, (1, size.pixels, size.channels + 1), 0, 1)]
    options = {"max_detections": 10, "max_classes_per_detection": 1, "num_classes": size.channels}
    options |= {"nms_score_threshold": 0.3, "nms_iou_threshold": 0.6}
    options |= {"y_scale": 10.0, "x_scale": 10.0, "h_scale": 5.0, "w_scale": 5.0}
    return [*inputs, random((size.pixels, 4), low=0.1, high=0.9)], [make_output(type) for _ in range(4)], options
