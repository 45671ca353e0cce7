"""Repeated runs through the native entry, whose result shapes depend on the input values."""

import numpy as np
import pytest

import nnjit
import nnjit.litert
from support import Input, Output, assert_same, create_litert_interpreter, random, run_litert, write_operator_model
from support.compare import invoke

MASKS = [np.ones((4, 5), bool), random((4, 5), "bool"), np.eye(4, 5, dtype=bool), np.ones((4, 5), bool)]
CASES = {
    "WHERE": ([Output("int64")], [[mask] for mask in MASKS]),
    "UNIQUE": ([Output("int32"), Output("int32")], [[random((9,), "int32", 0, high)] for high in (999, 3, 0, 999)]),
    "RANGE": ([Output("int32")], [list(map(np.array, np.int32(x))) for x in [(0, 5, 1), (0, 9, 2), (1, 9, 1)]]),
    "ZEROS_LIKE": ([Output("float32")], [[random((3, 2))]]),
}


def test_a_result_may_have_no_rows():
    model, _ = write_operator_model("WHERE", [Input(MASKS[0])], Output("int64"))
    run = nnjit.load(model).compile(threads=1).run
    assert [run(mask)[0].shape for mask in (MASKS[0], ~MASKS[0], MASKS[0])] == [(20, 2), (0, 2), (20, 2)]


@pytest.mark.parametrize("interface", ["api", "delegate"])
@pytest.mark.parametrize("kind", CASES)
def test_each_run_has_its_own_shapes(kind, interface):
    outputs, runs = CASES[kind]
    model, _ = write_operator_model(kind, list(map(Input, runs[0])), outputs)
    compiled = nnjit.load(model).compile(threads=1)
    host = create_litert_interpreter(model, experimental_delegates=[nnjit.litert.delegate(fallback=False)])
    host.allocate_tensors()
    for inputs in runs * 2:
        for _ in range(3):
            results = compiled.run(*inputs) if interface == "api" else invoke(host, inputs)
            assert_same(results, run_litert(model, inputs))
            for result in results:
                result[...] = 7  # the caller owns the array, so this must not affect a later run
