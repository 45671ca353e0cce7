"""Models for the tests of whole runs."""

import numpy as np

from support import Constant, Input, Output, Subgraph, Variable, operator, random, write_model


def write_quantized_network(seed=0, size=24, channels=16):
    """A convolution, a depthwise one, a residual sum and a table, for any batch and image size."""
    x = Input(make_image(1, size, channels), scale=0.05, zero_point=3, signature=[-1, -1, -1, channels])
    window_options = {"padding": "SAME", "stride_w": 1, "stride_h": 1}
    weights = Constant(random((channels, 3, 3, channels), "int8", -127, 127, seed), scale=0.002)
    bias = Constant(random((channels,), "int32", seed=seed), scale=0.0001)
    y = operator("CONV_2D", [x, weights, bias], Output("int8", scale=0.1), **window_options)
    weights = Constant(random((1, 3, 3, channels), "int8", -127, 127, seed), scale=0.001)
    y = operator(
        "DEPTHWISE_CONV_2D", [y, weights, bias], Output("int8", scale=0.03), depth_multiplier=1, **window_options
    )
    y = operator("ADD", [x, y], Output("int8", scale=0.07))
    return write_model([x], [operator("HARD_SWISH", [y], Output("int8", scale=0.05 + seed / 9999, zero_point=-90))])


def make_image(batch=1, size=24, channels=16, seed=0):
    return random((batch, size, size, channels), "int8", seed=seed)


def write_running_sum():
    """Takes a row of [[1], [2], [3]] by its index, and returns the sum of the rows since the last reset."""
    index = Input([0], name="index")
    row = operator("GATHER", [[[1.0], [2.0], [3.0]], index], Output("float32", (1, 1)))
    weights = [[[1.0]], [[1.0]], [0.0]]
    return write_model([index], [operator("RNN", [row, *weights, Variable("float32", (1, 1))], Output("float32"))])


def make_index(number):
    return np.array([number], np.int32)


def write_doubling_loop():
    """Adds its input to itself while it is below 1. The loop is infinite for 0."""
    x, condition_input, body_input = (Input([0.0]) for _ in range(3))
    condition = Subgraph([condition_input], [operator("LESS", [condition_input, [1.0]], Output("bool"))])
    body = Subgraph([body_input], [operator("ADD", [body_input, body_input], Output("float32"))])
    result = operator("WHILE", [x], Output("float32"), cond_subgraph_index=condition, body_subgraph_index=body)
    return write_model([x], [result])


def write_dense_layers(size=512, seed=0):
    """Two signatures, `one` and `many`, that multiply 1 row or 9 by the same float weights."""
    weights = Constant(random((size, size), seed=seed))

    def create_signature(row_count):
        x = Input(np.zeros((row_count, size), np.float32), name="x")
        return Subgraph([x], [operator("FULLY_CONNECTED", [x, weights, None], Output("float32", name="y"))])

    one = create_signature(1)
    return write_model(one.inputs, one.outputs, signatures={"one": None, "many": create_signature(9)})
