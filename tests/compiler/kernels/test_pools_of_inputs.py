"""Pools that read a caller's large array in place, though it is padded."""

import numpy as np
import pytest

import nnjit
from support import Input, Output, check_model, random, write_operator_model


@pytest.mark.parametrize("name", ["MAX_POOL_2D", "AVERAGE_POOL_2D"])
@pytest.mark.parametrize("shape", [(1, 57, 70, 19), (2, 48, 41, 20)])
def test_pools_agree_with_litert_without_copying_the_input(name, shape, isa):
    window = {"filter_height": 3, "filter_width": 3, "stride_h": 2, "stride_w": 2, "padding": "SAME"}
    model, arrays = write_operator_model(name, [Input(random(shape) - np.float32(3))], Output("float32"), **window)
    check_model(model, arrays, "native")
    assert {step.kernel for step in nnjit.load(model).compile().explain(*arrays).steps} == {"elementwise"}
