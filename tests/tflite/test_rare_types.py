"""Types and edge cases that few models have."""

import ml_dtypes
import numpy as np
import pytest

import nnjit
from nnjit.litert import Interpreter
from support import (
    Constant,
    Input,
    Output,
    check_operator,
    create_litert_interpreter,
    operator,
    random,
    run_litert,
    run_nnjit,
    write_model,
    write_operator_model,
)
from support.compare import invoke


def test_bfloat16_inputs_and_outputs(backend):
    x = Input(np.append(random((9,)), [np.inf, np.nan]).astype(ml_dtypes.bfloat16))
    y = operator("TANH", [x], Output("bfloat16"))
    model = write_model([x], [y, operator("NEG", [y], Output("bfloat16")), x, Constant(x.value)])
    expected = run_litert(model, [x.value])
    interpreter = Interpreter(model_content=model, backend=backend, experimental_preserve_all_tensors=True)
    interpreter.allocate_tensors()
    assert interpreter.get_input_details()[0]["dtype"] is ml_dtypes.bfloat16
    for results in (*(run_nnjit(model, [x.value], backend) for _ in "12"), invoke(interpreter, [x.value])):
        assert [result.dtype for result in results] == [array.dtype for array in expected]
        np.testing.assert_array_equal(np.float32(results), np.float32(expected))


def test_bfloat16_runs_again_from_the_cache(backend):
    model, inputs = write_operator_model("NEG", [Input(random((2, 3)).astype(ml_dtypes.bfloat16))], Output("bfloat16"))
    for _ in range(2):
        compiled = nnjit.load(model).compile(backend=backend)
        assert all(np.array_equal(compiled.run(*inputs)[0], -inputs[0]) for _ in range(2))


@pytest.mark.parametrize("type", ["int2", "int4", "uint4"])
def test_cast_to_fewer_than_8_bits(type, backend):
    x = Input([0, 1, -1.6, 0.9, 5.5, -7.9, 300, -1e9, np.inf, np.nan, 14.9, -2])
    check_operator("CAST", [x], Output(type), backend)


def test_uint4_is_moved(backend):
    x = Input(random((4, 6), "uint8", 0, 15), "uint4")
    check_operator("RESHAPE", [x, [3, 8]], Output("uint4"), backend)


@pytest.mark.parametrize("type", ["int8", "uint8", "int16"])
def test_quantize_float16(type, backend):
    check_operator("QUANTIZE", [Input(random((999,), "float16"))], Output(type, scale=0.0137), backend)


@pytest.mark.parametrize("zero_point", [5, -30000])
def test_int16_weights_with_a_zero_point(zero_point, backend):
    x = Input(random((5, 19), "int16"), scale=0.01)
    weights = Constant(random((7, 19), "int16"), scale=0.0001, zero_point=zero_point)
    inputs = [x, weights, Constant(random((7,), "int64"), scale=1e-6)]
    check_operator("FULLY_CONNECTED", inputs, Output("int16", scale=0.7), backend)


@pytest.mark.parametrize("result", ["float32", "float16"])
def test_integer_products_with_float_results(result, backend):
    x = Input(random((2, 5, 19), "int8"), scale=0.02, zero_point=-3)
    weights = Constant(random((7, 19), "int8", -127), scale=random((7,), "float32", 0.001, 0.002))
    inputs = [x, weights, random((7,), result)]
    check_operator("FULLY_CONNECTED", inputs, Output(result), backend, fused_activation_function="RELU")
    right = Input(random((2, 19, 4), "int8"), scale=0.01, zero_point=9)
    check_operator("BATCH_MATMUL", [x, right], Output(result), backend)


@pytest.mark.parametrize("name", ["MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D"])
def test_pool_with_an_oversized_window(name, backend):
    options = {"padding": "VALID", "stride_w": 2, "stride_h": 1, "filter_width": 1, "filter_height": 9}
    model, inputs = write_operator_model(name, [Input(random((1, 3, 3, 2)))], Output("float32"), **options)
    interpreter = create_litert_interpreter(model)
    interpreter.allocate_tensors()
    assert run_nnjit(model, inputs, backend)[0].shape == tuple(interpreter.get_output_details()[0]["shape"])


@pytest.mark.parametrize("weights", [None, [0.3, -1.0, 2.0]])
@pytest.mark.parametrize("type", ["DENSE", "SPARSE"])
def test_lsh_projection_of_strings(type, weights, backend):
    strings = Input(np.array([b"ab", b"", b"a longer one"], object))
    inputs = [random((5, 6)), strings, *([weights] if weights else [])]
    check_operator("LSH_PROJECTION", inputs, Output("int32"), backend, type=type)


def test_approximate_gelu_on_many_int16_scales():
    x = np.arange(-(2**15), 2**15, 64, np.int16)
    for scale in random((60,), "float32", 1e-5, 3e-4):
        check_operator("GELU", [Input(x, scale=scale)], Output("int16", scale=scale), "reference", approximate=True)
