"""Convolutions, matrix multiplications, pooling and recurrent layers."""

from benchmarks.cases.registry import make_input, make_output, make_rescaled_output, register_case
from recurrent.recurrent_models import LstmCase, Operands, make_intermediates
from support import Variable, layers, random

SCHEMES = {
    "float32": layers.FLOAT,
    "int8": layers.INT8_PER_CHANNEL,
    "uint8": layers.UINT8,
    "int16": layers.INT16,
    "hybrid": layers.DYNAMIC_RANGE_PER_CHANNEL,
}
ALL_SCHEMES = " ".join(SCHEMES)
RECURRENT_KINDS = {"float32": "float32", "hybrid": "int8", "int8": "integer"}


def _make_window_options(stride=1):
    return {"padding": "SAME", "stride_w": stride, "stride_h": stride}


def _build_layer(type, input_shape, weights_shape, axis=0, **options):
    *inputs, output = layers.make_layer(SCHEMES[type], input_shape, weights_shape, axis)
    return inputs, output, options


@register_case("CONV_2D", ALL_SCHEMES)
def build_kernel_3x3(type, size):
    return _build_layer(type, size.image, (size.channels, 3, 3, size.channels), **_make_window_options())


@register_case("CONV_2D", "float32 int8 uint8")
def build_pointwise(type, size):
    return _build_layer(type, size.image, (2 * size.channels, 1, 1, size.channels), **_make_window_options())


@register_case("CONV_2D", "float32 int8")
def build_rgb_stem(type, size):
    return _build_layer(
        type, (1, 4 * size.side, 4 * size.side, 3), (size.channels // 2, 3, 3, 3), **_make_window_options(2)
    )


@register_case("DEPTHWISE_CONV_2D", ALL_SCHEMES)
def build_depthwise_3x3(type, size):
    return _build_layer(type, size.image, (1, 3, 3, size.channels), 3, depth_multiplier=1, **_make_window_options())


@register_case("DEPTHWISE_CONV_2D", "float32 int8")
def build_depthwise_5x5(type, size):
    return _build_layer(type, size.image, (1, 5, 5, size.channels), 3, depth_multiplier=1, **_make_window_options(2))


@register_case("TRANSPOSE_CONV", "float32 int8")
def build_upsampling(type, size):
    (x, weights, bias), output, _ = _build_layer(type, size.image, (size.channels // 2, 3, 3, size.channels))
    return [[1, 2 * size.side, 2 * size.side, size.channels // 2], weights, x, bias], output, _make_window_options(2)


@register_case("CONV_3D", "float32")
def build_conv_3d(type, size):
    channels = size.channels // 4
    inputs = [make_input(type, (1, 4, size.side, size.side, channels)), random((3, 3, 3, channels, channels))]
    return inputs, make_output(type), {"stride_d": 1, **_make_window_options()}


@register_case("CONV_3D_TRANSPOSE", "float32")
def build_upsampling_3d(type, size):
    (x, weights), output, _ = build_conv_3d(type, size)
    return (
        [[1, 8, 2 * size.side, 2 * size.side, x.shape[-1]], weights, x],
        output,
        {"stride_d": 2, **_make_window_options(2)},
    )


@register_case("FULLY_CONNECTED", ALL_SCHEMES)
def build_single_row(type, size):
    return _build_layer(type, (1, 8 * size.channels), (8 * size.channels, 8 * size.channels))


@register_case("FULLY_CONNECTED", ALL_SCHEMES)
def build_batched_rows(type, size):
    return _build_layer(type, (2 * size.side, 4 * size.channels), (4 * size.channels, 4 * size.channels))


@register_case("BATCH_MATMUL", "float32 int8 int16")
def build_attention_scores(type, size):
    shape = 4, 2 * size.side, size.channels
    return [make_input(type, shape), make_input(type, shape, seed=1)], make_rescaled_output(type), {"adj_y": True}


@register_case("AVERAGE_POOL_2D MAX_POOL_2D", "float32 int8 uint8 int16")
@register_case("L2_POOL_2D", "float32")
def build_pool(type, size):
    return (
        [make_input(type, size.image)],
        make_output(type),
        {"filter_width": 3, "filter_height": 3, **_make_window_options(2)},
    )


def _build_lstm(type, size, shape):
    cell = LstmCase(RECURRENT_KINDS[type], cells=2 * size.channels)
    x = make_input("int8" if type == "int8" else "float32", shape)
    inputs = [
        x,
        *cell.make_input_weights(size.channels),
        *cell.make_cell_operands()[4:],
        *cell.make_states(1),
        *cell.make_norm_weights(),
    ]
    options = {"fused_activation_function": "TANH", "intermediates": make_intermediates() if type == "int8" else ()}
    return inputs, cell.make_output(), options


@register_case("LSTM", "float32 hybrid int8")
def build_lstm_step(type, size):
    return _build_lstm(type, size, (1, size.channels))


@register_case("UNIDIRECTIONAL_SEQUENCE_LSTM", "float32 hybrid int8")
def build_lstm_sequence(type, size):
    return _build_lstm(type, size, (1, size.side, size.channels))


@register_case("BIDIRECTIONAL_SEQUENCE_LSTM", "float32")
def build_bidirectional_lstm(type, size):
    forward, backward = (_build_lstm(type, size, (size.side, 1, size.channels))[0] for _ in range(2))
    inputs = [*forward[:18], *backward[1:18], *forward[18:20], *backward[18:20], *[None] * 9]
    return inputs, [make_output(type), make_output(type)], {"fused_activation_function": "TANH"}


def _make_rnn_operands(type, size):
    operands, units = Operands(RECURRENT_KINDS[type]), 2 * size.channels
    weights = [operands.make_weights(units, size.channels), operands.make_weights(units, units)]
    return [*weights, operands.make_floats(units), Variable("float32", (1, units))]


@register_case("RNN", "float32 hybrid")
def build_rnn_step(type, size):
    inputs = [make_input("float32", (1, size.channels)), *_make_rnn_operands(type, size)]
    return inputs, make_output("float32"), {"fused_activation_function": "TANH"}


@register_case("UNIDIRECTIONAL_SEQUENCE_RNN", "float32")
def build_rnn_sequence(type, size):
    inputs = [make_input(type, (1, size.side, size.channels)), *_make_rnn_operands(type, size)]
    return inputs, make_output(type), {"fused_activation_function": "TANH"}


@register_case("BIDIRECTIONAL_SEQUENCE_RNN", "float32")
def build_bidirectional_rnn(type, size):
    inputs, _, options = build_rnn_sequence(type, size)
    return [*inputs, *_make_rnn_operands(type, size), None, None, None], [make_output(type), make_output(type)], options


@register_case("SVDF", "float32 hybrid")
def build_svdf(type, size):
    operands, count = Operands(RECURRENT_KINDS[type]), 4 * size.channels
    weights = [operands.make_weights(count, size.channels), operands.make_weights(count, size.side)]
    state = Variable("float32", (1, count * size.side))
    inputs = [make_input("float32", (1, size.channels)), *weights, operands.make_floats(count), state]
    return inputs, make_output("float32"), {"rank": 1, "fused_activation_function": "RELU"}
