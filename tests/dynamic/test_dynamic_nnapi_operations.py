"""One compilation of each NNAPI operation serves every value of its unspecified dimensions."""

import numpy as np
import pytest
from dynamic_models import (
    SAVED_SIZES,
    find_dynamic_shapes,
    make_floats,
    make_integers,
    make_quantized,
    make_weights,
    sweep_sizes,
)

from nnjit import nnapi
from recurrent.recurrent_models import FEATURES, LstmCase
from support import Constant, Input, Output, Variable, make_output_like, random
from support.nnapi_graphs import finish_model
from support.operations import TypedOperand, add_operand, get_initial_values

SAME, TANH = 1, 4
FLOAT, INT, BOOL = Output("float32"), Output("int32"), Output("bool")


def make_flags(*shape):
    return Input(random(shape, "bool"))


def make_boxes(*shape, extent=1):
    low = random((*shape, 2), "float32", 0, extent / 2)
    return np.concatenate([low, low + random((*shape, 2), "float32", 0.1, extent / 2)], -1)


def make_image_indices(count, image_count=2):
    return Input(np.arange(count) * image_count // max(count, 1), "int32")


def build_elementwise(n, m):
    x, y, a, b = make_floats(n, m, low=0.5, high=3), make_floats(m, low=1, high=2), make_flags(n, m), make_flags(m)
    unary = "ABS NEG EXP LOG SIN SQRT FLOOR RSQRT RELU RELU1 RELU6 HARD_SWISH LOGISTIC TANH"
    comparisons = "EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL"
    return [
        *((name, [x, y, 0], [FLOAT]) for name in ("ADD", "SUB", "MUL", "DIV")),
        *((name, [x, y], [FLOAT]) for name in ("MAXIMUM", "MINIMUM", "POW", "PRELU")),
        *((name, [x, y], [BOOL]) for name in comparisons.split()),
        *((name, [a, b], [BOOL]) for name in ("LOGICAL_AND", "LOGICAL_OR")),
        *((name, [x], [FLOAT]) for name in unary.split()),
        ("LOGICAL_NOT", [a], [BOOL]),
        ("ELU", [x, 0.5], [FLOAT]),
        ("SELECT", [a, x, make_floats(n, m)], [FLOAT]),
        ("CAST", [x], [INT]),
        ("QUANTIZE", [x], [Output("uint8", scale=0.1)]),
        ("DEQUANTIZE", [make_quantized(n, m)], [FLOAT]),
    ]


def build_reductions(n, m):
    x, stored, axes = make_floats(n, m + 1), make_quantized(n, m + 1), Constant([1])
    return [
        ("MEAN", [stored, Constant([0, 1]), 1], [make_output_like(stored)]),
        *((f"REDUCE_{name}", [x, axes, True], [FLOAT]) for name in ("SUM", "PROD", "MAX", "MIN")),
        *((f"REDUCE_{name}", [make_flags(n, m), axes, False], [BOOL]) for name in ("ANY", "ALL")),
        *((name, [x, 1], [INT]) for name in ("ARGMAX", "ARGMIN")),
        *((name, [x, 1.0, 1], [FLOAT]) for name in ("SOFTMAX", "LOG_SOFTMAX")),
        ("L2_NORMALIZATION", [x, 0], [FLOAT]),
        ("INSTANCE_NORMALIZATION", [make_floats(1, n, m, 2), 1.5, 0.5, 0.01, False], [FLOAT]),
        ("LOCAL_RESPONSE_NORMALIZATION", [x, 2, 1.0, 0.5, 0.75, 1], [FLOAT]),
    ]


def build_layers(n, m):
    x, bias = make_floats(m % 3, n + 1, m + 1, 4), make_weights(4)
    return [
        ("CONV_2D", [x, make_weights(4, 3, 3, 4), bias, SAME, 2, 2, 1], [FLOAT]),
        (
            "CONV_2D",
            [make_floats(1, 4, n + 1, m + 1), make_weights(4, 3, 3, 4), bias, 1, 1, 1, 1, 2, 1, 0, True],
            [FLOAT],
        ),
        ("GROUPED_CONV_2D", [x, make_weights(4, 2, 2, 2), bias, SAME, 1, 1, 2, 0, False], [FLOAT]),
        ("DEPTHWISE_CONV_2D", [x, make_weights(1, 3, 3, 4), bias, SAME, 1, 2, 1, 0], [FLOAT]),
        ("TRANSPOSE_CONV_2D", [x, make_weights(4, 3, 3, 4), bias, 0, 1, 1, 0, 2, 2, 0, False], [FLOAT]),
        (
            "TRANSPOSE_CONV_2D",
            [x, make_weights(4, 3, 3, 4), bias, Input([m % 3, 2 * n + 1, 2 * m + 2, 4]), SAME, 2, 2, 0, False],
            [FLOAT],
        ),
        ("FULLY_CONNECTED", [x, make_weights(4, 4), bias, 0], [FLOAT]),
        ("BATCH_MATMUL", [make_floats(2, n, m), make_floats(2, n, m, seed=1), False, True], [FLOAT]),
        *((f"{name}_POOL_2D", [x, SAME, 2, 2, 3, 3, 0], [FLOAT]) for name in ("AVERAGE", "MAX", "L2")),
    ]


def build_resizing(n, m):
    x = make_quantized(1, n + 2, m + 2, 3, dtype="uint8")
    return [
        (name, [x, *size, False], [make_output_like(x)])
        for name in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
        for size in ([5, 3], [2.0, 0.5], [1.3, 0.7])
    ]


def build_movement(n, m):
    x, image, widths = make_floats(n + 1, m + 1, 1), make_floats(4, 2 * n, 2 * m, 4), Constant([[1, 1], [0, 1], [0, 0]])
    return [
        ("RESHAPE", [x, Constant([1, -1])], [FLOAT]),
        ("RESHAPE", [x, Input([m + 1, n + 1])], [FLOAT]),
        ("SQUEEZE", [x, Constant([2])], [FLOAT]),
        ("EXPAND_DIMS", [x, 1], [FLOAT]),
        ("TRANSPOSE", [x, Constant([1, 2, 0])], [FLOAT]),
        ("REVERSE", [x, Constant([1])], [FLOAT]),
        ("TILE", [x, Constant([2, 1, 3])], [FLOAT]),
        ("CHANNEL_SHUFFLE", [image, 2, 3], [FLOAT]),
        ("CONCATENATION", [x, make_floats(n + 1, n, 1), 1], [FLOAT]),
        ("PACK", [1, x, x], [FLOAT]),
        ("SPLIT", [image, 1, 2], [FLOAT, FLOAT]),
        ("SLICE", [x, Constant([1, 0, 0]), Constant([-1, 1, -1])], [FLOAT]),
        ("STRIDED_SLICE", [x, *map(Constant, ([0, -1, 0], [1, 0, 1], [1, -2, 1])), 0, 2, 1], [FLOAT]),
        ("PAD", [x, widths], [FLOAT]),
        ("PAD_V2", [x, widths, 2.0], [FLOAT]),
        ("MIRROR_PAD", [x, widths, 1], [FLOAT]),
        *((name, [image, 2], [FLOAT]) for name in ("SPACE_TO_DEPTH", "DEPTH_TO_SPACE")),
        ("SPACE_TO_BATCH_ND", [image, Constant([2, 2]), Constant([[1, 1], [0, 2]])], [FLOAT]),
        ("BATCH_TO_SPACE_ND", [image, Constant([2, 2])], [FLOAT]),
        ("FILL", [Input([n, m]), 1.0], [FLOAT]),
    ]


def build_lookups(n, m):
    table, rows = make_floats(n + 1, 3), make_integers(m, high=n)
    return [
        ("GATHER", [table, 0, rows], [FLOAT]),
        ("EMBEDDING_LOOKUP", [rows, table], [FLOAT]),
        ("HASHTABLE_LOOKUP", [rows, Input(np.arange(n + 1) * 2, "int32"), table], [FLOAT, Output("uint8", scale=1.0)]),
        ("TOPK_V2", [make_floats(n, m + 2), 2], [FLOAT, INT]),
        ("LSH_PROJECTION", [make_weights(3, 2), make_integers(n + 1, 2), make_floats(n + 1), 2], [INT]),
        ("RANDOM_MULTINOMIAL", [make_floats(n, m + 1), 3, Constant([1, 2])], [INT]),
    ]


def build_regions(n, m):
    x, regions = make_floats(2, n + 1, m + 1, 3), [Input(make_boxes(m)), make_image_indices(m)]
    stored = make_quantized(2, n + 1, m + 1, 3, dtype="uint8")
    stored_regions = Input(make_boxes(m) * 8, "uint16", scale=0.125)
    return [
        ("ROI_ALIGN", [x, *regions, 2, 3, 1.0, 1.0, 0, 2, False], [FLOAT]),
        ("ROI_ALIGN", [stored, stored_regions, regions[1], 2, 2, 0.5, 1.0, 0, 0, False], [make_output_like(stored)]),
        ("ROI_POOLING", [x, *regions, 2, 3, 1.0, 1.0, False], [FLOAT]),
        (
            "AXIS_ALIGNED_BBOX_TRANSFORM",
            [regions[0], make_floats(m, 8), regions[1], make_floats(2, 2, low=1, high=2)],
            [FLOAT],
        ),
        ("HEATMAP_MAX_KEYPOINT", [make_floats(m, n + 2, n + 2, 2), regions[0], False], [FLOAT, FLOAT]),
    ]


def build_suppression(n, m):
    image_count, anchors = 1 + n % 3, Constant(make_boxes(2, extent=9))
    maps = [make_floats(image_count, n, m, 2), make_floats(image_count, n, m, 8, low=-0.3, high=0.3)]
    regions = [make_floats(n, 3), Input(make_boxes(n, 3).reshape(n, 12)), make_image_indices(n, 1 + m % 3)]
    detections = [
        make_floats(image_count, m, 3),
        make_floats(image_count, m, 4),
        make_floats(m, 4, low=0.1, high=1),
        *[5.0] * 4,
    ]
    return [
        (
            "GENERATE_PROPOSALS",
            [*maps, anchors, make_floats(image_count, 2, low=30, high=40), 4.0, 4.0, 20, 6, 0.5, 1.0, False],
            [FLOAT, FLOAT, INT],
        ),
        *(
            ("BOX_WITH_NMS_LIMIT", [*regions, 0.1, limit, 1, 0.3, 0.5, 0.1], [FLOAT, FLOAT, INT, INT])
            for limit in (3, -1)
        ),
        *(
            ("DETECTION_POSTPROCESSING", [*detections, is_regular, 4, 2, 2, 0.1, 0.4, False], [FLOAT, FLOAT, INT, INT])
            for is_regular in (False, True)
        ),
    ]


def build_recurrent(n, m):
    batch, lstm = m + 1, LstmCase()
    x, sequence = make_floats(batch, FEATURES), make_floats(batch, n, FEATURES)

    def make_rnn():
        return [make_weights(4, FEATURES), make_weights(4, 4), make_weights(4), make_floats(batch, 4)]

    cell = [*lstm.make_cell_operands(), *lstm.make_states(batch), TANH, 0.0, 0.0]
    bidirectional_operands = [
        *lstm.make_cell_operands(),
        *lstm.make_cell_operands(),
        *lstm.make_states(batch),
        *lstm.make_states(batch),
    ]
    return [
        ("RNN", [x, *make_rnn(), TANH], [FLOAT] * 2),
        ("UNIDIRECTIONAL_SEQUENCE_RNN", [sequence, *make_rnn(), TANH, 0], [FLOAT] * 2),
        ("BIDIRECTIONAL_SEQUENCE_RNN", [sequence, *make_rnn(), *make_rnn(), *[None] * 3, TANH, False, True], [FLOAT]),
        ("LSTM", [x, *cell], [FLOAT] * 4),
        ("UNIDIRECTIONAL_SEQUENCE_LSTM", [sequence, *cell, False, *[None] * 4], [FLOAT] * 3),
        (
            "BIDIRECTIONAL_SEQUENCE_LSTM",
            [sequence, *bidirectional_operands, *[None] * 9, TANH, 0.0, 0.0, True, False, *[None] * 8],
            [FLOAT],
        ),
        (
            "SVDF",
            [x, make_weights(6, FEATURES), make_weights(6, 3), make_weights(3), make_floats(batch, 18), 2, 0],
            [FLOAT] * 2,
        ),
    ]


def build_quantized_lstms(n, m):
    batch, lstm = n + 1, LstmCase("integer")
    x, *operands = lstm.make_inputs(make_quantized(batch, FEATURES), batch)
    int8_type, int16_type, bias_type = "TENSOR_QUANT8_SYMM", "TENSOR_QUANT16_SYMM", "TENSOR_INT32"
    types = [*[int8_type] * 8, *[int16_type] * 3, *[bias_type] * 4, int8_type, bias_type]
    tensors = [x, *map(TypedOperand, types, operands), *operands[17:19], *[TypedOperand(int16_type, None)] * 4]
    unit = {"dtype": "uint8", "scale": 1 / 128, "zero_point": 128}
    matrices = [Constant(random((6, size), "uint8"), scale=2**-8, zero_point=100) for size in [FEATURES] * 4 + [6] * 4]
    biases = [Constant(random((6,), "int32"), scale=2**-15) for _ in range(4)]
    states = [make_quantized(batch, 6, dtype="int16", scale=2**-11), make_quantized(batch, 6, **unit)]
    return [
        (
            "QUANTIZED_LSTM",
            [*tensors, 0.0, 0.0, *[0.001] * 4, -5, 0.008],
            [*map(make_output_like, operands[17:19]), lstm.make_output()],
        ),
        (
            "QUANTIZED_16BIT_LSTM",
            [make_quantized(batch, FEATURES, **unit), *matrices, *biases, *states],
            list(map(make_output_like, states)),
        ),
    ]


CASES = [function for name, function in globals().items() if name.startswith("build_")]


def list_inputs(operations):
    return list(dict.fromkeys(x for _, inputs, _ in operations for x in inputs if isinstance(x, Input | Variable)))


def create_model(operations, shapes):
    model, inputs = nnapi.Model(), {}
    for tensor, shape in zip(list_inputs(operations), shapes.values(), strict=True):
        tensor.shape = [size or 0 for size in shape]
        inputs[tensor] = add_operand(model, tensor)
    results = []
    for name, operands, outputs in operations:
        indices = [inputs[x] if isinstance(x, Input | Variable) else add_operand(model, x) for x in operands]
        results += (output_indices := [add_operand(model, x) for x in outputs])
        model.add_operation(name, indices, output_indices)
    return finish_model(model, list(inputs.values()), results)


@pytest.mark.parametrize("build", CASES)
def test_one_compilation_serves_every_size(build, compilations):
    def create_inputs(n, m):
        return get_initial_values(list_inputs(build(n, m)))

    model = create_model(build(*SAVED_SIZES), find_dynamic_shapes(create_inputs))
    sweep_sizes(model.compile(threads=1, cache=False), model.compile(backend="reference"), create_inputs)
    assert len(compilations) == 1


def test_every_operation_has_a_case():
    covered = {name for build in CASES for name, _, _ in build(*SAVED_SIZES)}
    assert {x.name for x in nnapi.OperationType} - covered == {"IF", "WHILE", "RANK"}  # see the tests of loops
