"""Small .tflite models in a few lines, and their comparison with LiteRT's reference kernels.

One operator:

    x = Input(random((1, 5, 5, 3), "int8"), scale=0.1, zero_point=3)
    w = Constant(random((4, 3, 3, 3), "int8"), scale=[0.01, 0.02, 0.03, 0.04])
    b = Constant(random((4,), "int32", -99, 99), scale=[0.001, 0.002, 0.003, 0.004])
    check_operator("CONV_2D", [x, w, b], Output("int8", scale=0.5), backend, stride_w=1, stride_h=2, padding="VALID")

A graph:

    x = Input(random((2, 3)))
    y = operator("ADD", [x, x], Output("float32"), fused_activation_function="RELU")
    z = operator("TANH", [y], Output("float32"))
    check_model(write_model([x], [z]), [x.value], backend)
"""

from support.compare import (
    assert_same,
    check_model,
    check_operator,
    create_litert_interpreter,
    random,
    run_litert,
    run_nnjit,
    run_operator,
)
from support.writer import (
    Constant,
    Input,
    Output,
    Subgraph,
    Variable,
    make_output_like,
    make_variable_handle,
    operator,
    write_model,
    write_operator_model,
)

__all__ = [
    "Constant",
    "Input",
    "Output",
    "Subgraph",
    "Variable",
    "assert_same",
    "check_model",
    "check_operator",
    "create_litert_interpreter",
    "make_output_like",
    "make_variable_handle",
    "operator",
    "random",
    "run_litert",
    "run_nnjit",
    "run_operator",
    "write_model",
    "write_operator_model",
]
