"""AOSP's vectors and Mask R-CNN2Go, through the C functions."""

import importlib
import json
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from c_client import CModel

from support.nnapi_graphs import collect_failures, sample_vectors


@pytest.fixture
def graph_builder(nn, shared, monkeypatch):
    """The module that builds the shared graphs, patched to use the C API."""
    monkeypatch.syspath_prepend(shared / "checks")
    module = importlib.import_module("nnapi_build")
    monkeypatch.setattr(module, "nnapi", SimpleNamespace(Model=partial(CModel, nn)))
    return module


def test_one_vector_per_operation(graph_builder, shared):
    check = partial(importlib.import_module("nnapi_cases").check_vector, backend="native")
    assert collect_failures(check, sample_vectors(shared)) == {}


def test_mask_rcnn_with_fixed_output_buffers(graph_builder, shared):
    directory = shared / "nnapi/maskrcnn2go"
    graph, weights = json.loads((directory / "graph.json").read_text()), np.load(directory / "weights.npz")

    def get_operand_value(index, operand):
        return np.array(operand["value"], graph_builder.dtype(operand)) if "value" in operand else weights[str(index)]

    compiled = graph_builder.build(graph, value=get_operand_value).compile()
    for name in ("run_2.npz", "run_3.npz"):  # The second has no detections.
        run = np.load(directory / name)
        results = compiled.run(*(run[f"input_{n}"] for n in range(4)), output_bytes=graph["output_buffer_bytes"])
        for n, result in enumerate(results):
            np.testing.assert_allclose(result, run[f"output_{n}"], rtol=5 * 2.0**-23, atol=1e-5, strict=True)
