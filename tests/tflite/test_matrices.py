import numpy as np
import pytest

import nnjit
from support import (
    Constant,
    Input,
    Output,
    assert_same,
    check_operator,
    random,
    run_litert,
    run_nnjit,
    write_operator_model,
)
from support import layers as schemes
from support.layers import Scheme, make_activations, make_layer

FULLY_CONNECTED = [
    schemes.FLOAT,
    schemes.UINT8,
    schemes.INT8,
    schemes.INT8_PER_CHANNEL,
    schemes.INT4,
    schemes.INT16,
    schemes.INT16_WITH_INT32_BIAS,
    Scheme("int8", "int2", "int32", per_channel=True),
    Scheme("int16", "int4", "int64"),
    Scheme("int16", "int16", "int64"),
    Scheme("int16", "int16", "int64", per_channel=True),
]


@pytest.mark.parametrize("scheme", FULLY_CONNECTED, ids=str)
@pytest.mark.parametrize(
    ("shape", "weights", "options", "has_bias"),
    [
        ((1, 67), (35, 67), {}, True),
        ((3, 2, 5, 4), (17, 20), {"fused_activation_function": "RELU"}, False),
        ((7, 9, 12), (40, 12), {"keep_num_dims": True, "fused_activation_function": "RELU6"}, True),
    ],
)
def test_fully_connected(scheme, shape, weights, options, has_bias, backend):
    x, weights, bias, output = make_layer(scheme, shape, weights)
    inputs = [x, weights, bias if has_bias else None]
    check_operator("FULLY_CONNECTED", inputs, output, backend, tolerance=1e-4, **options, **scheme.options)


@pytest.mark.parametrize("kind", ["float32", "int8", "uint8"])
def test_all_zero_weights_need_no_scale(kind, backend):
    weights = Constant(np.zeros((3, 4), "uint8" if kind == "uint8" else "int8"), scale=0.0)
    bias = random((3,)) if kind == "float32" else None
    output = Output(kind, scale=0.5, zero_point=9)
    check_operator("FULLY_CONNECTED", [make_activations(kind, (2, 4)), weights, bias], output, backend)


def test_nonzero_weights_require_a_scale(backend):
    inputs = [make_activations("int8", (2, 4)), np.ones((3, 4), np.int8)]
    with pytest.raises(nnjit.InvalidModelError, match="int8 weights have no scale"):
        run_nnjit(*write_operator_model("FULLY_CONNECTED", inputs, Output("int8", scale=0.5)), backend)


@pytest.mark.parametrize(("input_type", "output_type"), [("int8", "int16"), ("uint8", "int16"), ("int16", "int8")])
def test_fully_connected_to_another_integer_type(input_type, output_type, backend):
    x = Input(np.array([[1, 2], [90, 120]], input_type), scale=0.5)
    weights = Constant(np.array([[2, 4]], "uint8" if input_type == "uint8" else "int8"), scale=0.5)
    (result,) = run_nnjit(
        *write_operator_model("FULLY_CONNECTED", [x, weights], Output(output_type, scale=0.5)), backend
    )
    assert_same([result], [np.array([[5], [min(330, np.iinfo(output_type).max)]], output_type)])


def test_fully_connected_rounds_halves_away_from_zero(backend):
    x = Input(np.arange(-128, 128, dtype=np.int8)[:, None], scale=0.5)
    weights = Constant(np.int8([[1], [3]]), scale=0.5)
    (result,) = check_operator("FULLY_CONNECTED", [x, weights], Output("int8", scale=1.0), backend)
    assert result[[126, 130], 0].tolist() == [-1, 1]


def test_fully_connected_with_a_zero_point_on_int8_weights(backend):
    x, weights, bias, output = make_layer(schemes.INT8, (4, 21), (9, 21))
    weights.zero_point = 11
    check_operator("FULLY_CONNECTED", [x, weights, bias], output, backend)


def test_fully_connected_from_uint8_to_int16(backend):
    *inputs, _ = make_layer(schemes.UINT8, (4, 21), (9, 21))
    check_operator("FULLY_CONNECTED", inputs, Output("int16", scale=2**-12), backend)


@pytest.mark.parametrize("batch", [1, 4])
def test_fully_connected_with_shuffled_weights(batch, backend):
    x, weights, bias, _ = make_layer(schemes.UINT8, (batch, 32), (8, 32))
    x.zero_point = weights.zero_point = 128
    outputs = [Output("int16", scale=2**-11), Output("uint8", (batch, 32))]
    model = write_operator_model("FULLY_CONNECTED", [x, weights, bias], outputs, weights_format="SHUFFLED4x16INT8")
    assert_same(run_nnjit(*model, backend)[:1], run_litert(*model)[:1])


@pytest.mark.parametrize(
    "scheme", [schemes.DYNAMIC_RANGE, schemes.DYNAMIC_RANGE_PER_CHANNEL, Scheme("float32", "int4", "")], ids=str
)
@pytest.mark.parametrize("activation", ["NONE", "RELU", "TANH"])
def test_dynamic_range_fully_connected(scheme, activation, backend):
    x, weights, bias, output = make_layer(scheme, (50, 37), (19, 37))
    x.value[1], x.value[2], x.value[3] = 0, abs(x.value[2]), -abs(x.value[3])
    options = {"asymmetric_quantize_inputs": True, "fused_activation_function": activation}
    check_operator("FULLY_CONNECTED", [x, weights, bias], output, backend, **options)


def test_blockwise_fully_connected(backend):
    scales = random((8, 3), "float16", 0.01, 0.1)
    weights = Constant(random((8, 96), "int8", -8, 7), "int4", scale=scales, block_size=32)
    inputs = [Input(random((5, 96))), weights, Constant(random((8,)))]
    kernels = "BUILTIN_WITHOUT_DEFAULT_DELEGATES"
    check_operator("FULLY_CONNECTED", inputs, Output("float32"), backend, kernels=kernels, tolerance=1e-4)


@pytest.mark.parametrize(
    "scheme",
    [
        schemes.FLOAT,
        schemes.INT8,
        schemes.DYNAMIC_RANGE,
        Scheme("int16", "int8", "int64"),
        Scheme("int16", "int16", "int64"),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("left", "right", "adj_x", "adj_y", "right_as"),
    [
        ((2, 5, 19), (19, 7), False, False, Constant),
        ((3, 19, 5), (3, 18, 19), True, True, Input),
        ((3, 5, 6), (3, 6, 9), False, False, Input),
    ],
)
def test_batch_matmul(scheme, left, right, adj_x, adj_y, right_as, backend):
    x, weights, _, output = make_layer(scheme, left, right, axis=len(right) - 1 - adj_y, weights_as=right_as)
    options = {"adj_x": adj_x, "adj_y": adj_y, "asymmetric_quantize_inputs": True}
    check_operator("BATCH_MATMUL", [x, weights], output, backend, tolerance=1e-4, **options)


@pytest.mark.parametrize(("kind", "result"), [("float32", "float32"), ("int8", "int8"), ("int8", "int32")])
def test_batch_matmul_broadcasts_both_operands(kind, result, backend):
    inputs = [make_activations(kind, (2, 1, 4, 5)), make_activations(kind, (3, 5, 6))]
    if result == "int32":
        inputs[0].zero_point = inputs[1].zero_point = 0
    output = Output(result, scale=None if kind == "float32" else 0.06)
    check_operator("BATCH_MATMUL", inputs, output, backend)


@pytest.mark.parametrize("right_as", [Constant, Input])
def test_batch_matmul_with_a_zero_point_on_the_right(right_as, backend):
    x, weights, _, output = make_layer(schemes.INT8, (2, 4, 65), (2, 65, 17), axis=2, weights_as=right_as)
    weights.zero_point = 5
    check_operator("BATCH_MATMUL", [x, weights], output, backend)


def test_dynamic_range_batch_matmul_with_a_scale_for_each_column(backend):
    x, weights, _, output = make_layer(schemes.DYNAMIC_RANGE_PER_CHANNEL, (2, 5, 19), (19, 7), axis=1)
    check_operator("BATCH_MATMUL", [x, weights], output, backend, asymmetric_quantize_inputs=True)


@pytest.mark.parametrize(
    ("kind", "left", "right"),
    [
        ("FULLY_CONNECTED", (3, 5), (2, 4)),
        ("FULLY_CONNECTED", (3, 4), (1, 2, 4)),
        ("BATCH_MATMUL", (3, 5), (4, 2)),
        ("BATCH_MATMUL", (2, 3, 4), (3, 4, 2)),
        ("BATCH_MATMUL", (4,), (4, 2)),
    ],
)
def test_incompatible_shapes_are_rejected(kind, left, right, backend):
    with pytest.raises(nnjit.InvalidModelError, match=kind):
        run_nnjit(
            *write_operator_model(kind, [Input(random(left)), Constant(random(right))], Output("float32")), backend
        )


# With so small a factor, the step from 120 to 121 moves by many units if the scales are multiplied in float32.
INPUT_SCALE, WEIGHT_SCALE, OUTPUT_SCALE = (float(np.float32(scale)) for scale in (1.3e-4, 7.7e-4, 0.93))
BOUNDARY = round(120.5 * OUTPUT_SCALE / (INPUT_SCALE * WEIGHT_SCALE))


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize("kind", ["FULLY_CONNECTED", "CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV"])
def test_sums_near_a_rounding_boundary(kind, dtype, backend):
    sums = np.arange(BOUNDARY - 64, BOUNDARY + 64, dtype=np.int32)
    shape = {"FULLY_CONNECTED": (128, 1), "DEPTHWISE_CONV_2D": (1, 1, 1, 128)}.get(kind, (128, 1, 1, 1))
    x = Input(np.zeros((1,) * len(shape), dtype), scale=INPUT_SCALE)
    weights = Constant(np.ones(shape, dtype), scale=WEIGHT_SCALE)
    bias = Constant(sums, scale=INPUT_SCALE * WEIGHT_SCALE)
    inputs = [[1, 1, 1, 128], weights, x, bias] if kind == "TRANSPOSE_CONV" else [x, weights, bias]
    options = {} if kind == "FULLY_CONNECTED" else {"stride_h": 1, "stride_w": 1}
    (result,) = check_operator(kind, inputs, Output(dtype, scale=OUTPUT_SCALE), backend, **options)
    assert set(result.ravel().tolist()) == {120, 121}


def test_batch_matmul_near_a_rounding_boundary(backend):
    count, remainder = divmod(BOUNDARY, 127 * 127)
    row = np.int8([127] * count + [remainder // 127, 1, 1])
    columns = np.full((2, len(row)), 127, np.int8)
    columns[:, -2:] = [[remainder % 127, -10], [remainder % 127, 10]]
    inputs = [Input(row[None], scale=INPUT_SCALE), Constant(columns, scale=WEIGHT_SCALE)]
    (result,) = check_operator("BATCH_MATMUL", inputs, Output("int8", scale=OUTPUT_SCALE), backend, adj_y=True)
    assert set(result.ravel().tolist()) == {120, 121}
