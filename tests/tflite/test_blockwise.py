"""Weights, and inputs, with a scale for each block."""

import numpy as np
import pytest
from flatbuffers import flexbuffers

import nnjit
from support import Constant, Input, Output, check_operator, random, run_nnjit, write_operator_model

STORAGE = {
    "int2": ("int8", -2, 1),
    "int4": ("int8", -8, 7),
    "uint4": ("uint8", 0, 15),
    "int8": ("int8", -127, 127),
    "uint8": ("uint8", 0, 255),
    "int16": ("int16", -999, 999),
}
LAYOUTS = [  # the shape of a block, of the scales and of the zero points, for weights of [7, 22]
    ((1, 22), (7, 1), None),
    ((1, 8), (7, 3), (1, 1)),
    ((2, 5), (4, 5), (4, 5)),
    ((3, 2**31 - 1), (1, 1), (3, 1)),
]


def make_weights(type, block, scales, zero_points):
    scale = random(scales, "float32", 0.3, 1) / STORAGE[type][2]
    zero_point = np.round(2 * random(zero_points)) / 2 if zero_points else 0
    return Constant(random((7, 22), *STORAGE[type]), type, scale=scale, zero_point=zero_point, block_shape=block)


@pytest.mark.parametrize("type", STORAGE)
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_int8_inputs(type, layout, backend):
    x = Input(random((2, 9, 22), "int8"), scale=0.0213, zero_point=-7)
    bias = Constant(random((7,), "int32"), scale=random((7,), "float32", 0.001, 0.002))
    output = Output("int8", scale=0.13, zero_point=5)
    options = {"keep_num_dims": True, "fused_activation_function": "RELU" if layout[2] else "NONE"}
    (result,) = check_operator("FULLY_CONNECTED", [x, make_weights(type, *layout), bias], output, backend, **options)
    assert len(np.unique(result)) > 15


@pytest.mark.parametrize("result", ["float32", "float16"])
@pytest.mark.parametrize("bias", [None, "float32"])
def test_int8_inputs_with_float_results(result, bias, backend):
    inputs = [
        Input(random((3, 22), "int8"), scale=0.02),
        make_weights("int4", *LAYOUTS[2]),
        bias and random((7,), bias),
    ]
    check_operator("FULLY_CONNECTED", inputs, Output(result), backend, fused_activation_function="RELU6")


@pytest.mark.parametrize(("type", "layout"), list(zip(STORAGE, LAYOUTS * 2, strict=False)), ids=str)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_float_inputs(type, layout, dtype, backend):
    inputs = [Input(random((5, 22), dtype)), make_weights(type, *layout), random((7,), dtype)]
    check_operator("FULLY_CONNECTED", inputs, Output(dtype), backend, asymmetric_quantize_inputs=True)


@pytest.mark.parametrize(("type", "layout"), list(zip(STORAGE, LAYOUTS * 2, strict=False)), ids=str)
def test_tables_are_dequantized(type, layout, backend):
    check_operator("DEQUANTIZE", [make_weights(type, *layout)], Output("float32"), backend)
    check_operator("EMBEDDING_LOOKUP", [Input([6, 0, 3, 6]), make_weights(type, *layout)], Output("float32"), backend)


@pytest.mark.parametrize(
    "layout",
    [((22,), (7, 1), None), ((0, 22), (7, 1), None), ((1, 8), (7, 2), None), ((1, 8), (7, 3), (2, 1))],
    ids=str,
)
def test_incompatible_block_shapes_are_rejected(layout, backend):
    model = write_operator_model(
        "FULLY_CONNECTED", [Input(random((1, 22))), make_weights("int4", *layout)], Output("float32")
    )
    with pytest.raises(nnjit.InvalidModelError, match="FULLY_CONNECTED"):
        run_nnjit(*model, backend)


def make_microscaled_operands(**spec):
    x = random((4, 96)) * np.float32([[1], [1e-3], [300], [0]])
    x[0, :6] = [7, 8.5, 0.5, 1.5, -2.5, -7.5]
    filters = Constant(random((5, 96), "int8", -2, 1), "int2", scale=random((5,), "float32", 0.001, 0.002))
    return [Input(x), filters, random((5,))], {"quant_spec": list(flexbuffers.Dumps(spec))}


@pytest.mark.parametrize("dilation", [0.0, 0.7, 1.5])
def test_quant_spec(dilation, backend):
    inputs, options = make_microscaled_operands(spec="cint2_fp32_int4_e8m0_drq", act_dilation=dilation)
    check_operator("FULLY_CONNECTED", inputs, Output("float32"), backend, fused_activation_function="RELU", **options)


def test_unknown_quant_spec(backend):
    inputs, options = make_microscaled_operands(spec="other")
    with pytest.raises(nnjit.UnsupportedError, match="quant_spec is 'other'"):
        run_nnjit(*write_operator_model("FULLY_CONNECTED", inputs, Output("float32"), **options), backend)
