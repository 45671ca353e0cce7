"""AOSP's execution vectors and operation signatures, verified by the checks that come with them."""

import base64
import gzip
import importlib
import json

import numpy as np
import pytest

from support.nnapi_graphs import collect_failures, sample_vectors


@pytest.fixture
def cases(shared, monkeypatch):
    monkeypatch.syspath_prepend(shared / "checks")
    return importlib.import_module("nnapi_cases")


def test_sample_that_covers_every_operation(shared, cases, backend):
    assert collect_failures(lambda case: cases.check_vector(case, backend), sample_vectors(shared, every=41)) == {}


def convert_constants_to_inputs(graph):
    for index, operand in enumerate(graph["operands"]):
        if operand["lifetime"] in ("CONSTANT_COPY", "CONSTANT_REFERENCE", "NO_VALUE"):
            operand["lifetime"] = "SUBGRAPH_INPUT"
            graph["inputs"].append(index)


def convert_inputs_to_constants(graph):
    while graph["inputs"]:
        operand = graph["operands"][graph["inputs"].pop()]
        operand["lifetime"] = "CONSTANT_COPY" if operand["data"] else "NO_VALUE"


def reverse_and_drop_ranks(graph):
    graph["operations"].reverse()
    for operand in graph["operands"]:
        if operand["lifetime"] == "TEMPORARY_VARIABLE":
            operand["dims"] = []


def convert_to_signed(graph):
    unsigned_only = {"CAST", "HASHTABLE_LOOKUP", "LSH_PROJECTION", "PAD_V2", "QUANTIZED_16BIT_LSTM"}
    if any(operation["type"] in unsigned_only for operation in graph["operations"]):
        return
    for operand in graph["operands"]:
        if operand["type"] == "TENSOR_QUANT8_ASYMM":
            stored = np.frombuffer(base64.b64decode(operand["data"]), np.uint8)
            operand["type"] = "TENSOR_QUANT8_ASYMM_SIGNED"
            operand["zero_point"] -= 128
            operand["data"] = base64.b64encode((stored ^ 128).tobytes())


@pytest.mark.parametrize(
    "transform", [convert_constants_to_inputs, convert_inputs_to_constants, reverse_and_drop_ranks, convert_to_signed]
)
def test_equivalent_graphs(transform, shared, cases):
    """These transformations affect only lowering, which the back ends share."""
    sample = sample_vectors(shared, every=101)
    sample = [case for case in sample if not (case["referenced"] or case["multinomial_tolerance"])]
    for case in sample:
        transform(case["main"])
    assert collect_failures(lambda case: cases.check_vector(case, "reference"), sample) == {}


def test_signatures(shared, cases):
    lines = gzip.decompress((shared / "nnapi/signatures.jsonl.gz").read_bytes()).splitlines()
    rows = [
        {"name": f"line {number}", **json.loads(line)}
        for number, line in enumerate(lines, 1)
        if number % 5 == 0 or b'"accept"' in line
    ]
    assert len(rows) > 9000
    assert collect_failures(cases.check_signature, rows) == {}
