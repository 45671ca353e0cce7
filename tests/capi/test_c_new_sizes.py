"""Executions with unspecified dimensions share one compilation."""

import numpy as np
import pytest
from c_client import CModel

from support import random
from support.nnapi_graphs import add_arithmetic, add_constant, finish_model


@pytest.mark.parametrize("dims", [(0, 0), ()], ids=["unknown sizes", "unknown rank"])
def test_one_compilation_serves_every_size(nn, dims, compilations, monkeypatch, tmp_path):
    monkeypatch.setenv("NNJIT_CACHE_DIR", str(tmp_path))
    model = CModel(nn)
    x, mean = (model.add_operand("TENSOR_FLOAT32", dims) for _ in range(2))
    axes, keep_dims = add_constant(model, "TENSOR_INT32", np.int32([1]), [1]), add_constant(model, "INT32", np.int32(1))
    model.add_operation("MEAN", [x, axes, keep_dims], [mean])
    compiled = finish_model(model, [x], [add_arithmetic(model, "SUB", x, mean, dims)]).compile()
    for shape in [(1, 1), (1, 4), (2, 3), (4, 1), (3, 1000), (17, 2)]:
        values = random(shape)
        np.testing.assert_allclose(compiled.run(values)[0], values - values.mean(1, keepdims=True), atol=1e-5)
    assert len(compilations) == 1
