"""Under the delegate, LiteRT keeps the StableHLO operators that have options."""

import numpy as np
import pytest
from stablehlo_models import make_binary_body

from nnjit.litert import delegate
from support import Input, Output, assert_same, create_litert_interpreter, operator, random, run_litert, write_model
from support.compare import invoke

SCATTER = {
    "update_window_dims": [1],
    "inserted_window_dims": [0],
    "scatter_dims_to_operand_dims": [0],
    "index_vector_dim": 1,
}
WINDOW = dict.fromkeys(["window_strides", "base_dilations", "window_dilations"], (1, 1)) | {
    "window_dimensions": [1, 2],
    "padding": [0, 0, 0, 1],
}


@pytest.mark.parametrize("name", ["STABLEHLO_SCATTER", "STABLEHLO_REDUCE_WINDOW"])
def test_litert_still_recognizes_the_body(name):
    x, body = Input(random((2, 3))), make_binary_body("STABLEHLO_ADD", "float32")
    square, result = operator("STABLEHLO_MULTIPLY", [x, x], Output("float32", (2, 3))), Output("float32", (2, 3))
    if name == "STABLEHLO_SCATTER":
        operator(name, [square, np.ones((2, 1), "i"), x], result, update_computation_subgraph_index=body, **SCATTER)
    else:
        operator(name, [square, 0.0], result, body_subgraph_index=body, **WINDOW)
    model, nnjit_delegate = write_model([x], [result]), delegate()
    interpreter = create_litert_interpreter(model, experimental_delegates=[nnjit_delegate])
    interpreter.allocate_tensors()
    assert_same(invoke(interpreter, [x.value]), run_litert(model, [x.value]))
    assert "STABLEHLO_MULTIPLY" in {decision.operator for decision in nnjit_delegate.report.taken}
    assert name in {decision.operator for decision in nnjit_delegate.report.left}
