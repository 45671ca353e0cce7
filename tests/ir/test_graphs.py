"""Values, the verifier and the printer."""

import numpy as np
import pytest

from nnjit import prims
from nnjit.ir import FLOAT32, INT32, Graph, TensorType, Value, constant, placeholder
from nnjit.ir.value import ConcretizationError

PAIR = TensorType(INT32, (2,))


def test_only_constants_can_be_read():
    x = placeholder(PAIR)
    assert (constant([1, 2], INT32) * 3).read().tolist() == [3, 6]
    assert prims.slice_axis(x, 0, 0, 0).read().shape == (0,)
    with pytest.raises(ConcretizationError):
        (x * 3).read()


def test_a_constant_has_the_same_key_whenever_it_is_made_the_same_way():
    first, repeated, other = ((constant([1, 2], INT32) + n).constant_key for n in (1, 1, 2))
    assert first == repeated != other
    assert constant(0, INT32).constant_key != constant(0, FLOAT32).constant_key


def test_a_deep_graph_needs_no_recursion():
    x = y = placeholder(PAIR)
    for _ in range(3000):
        y = y + 1
    assert Graph((x,), (y,)).evaluate([np.array([0, 5], INT32)])[0].tolist() == [3000, 3005]


def test_the_verifier_finds_a_missing_input_and_a_wrong_type():
    x = placeholder(PAIR)
    total = x + x
    Graph((x,), (total,)).verify()
    with pytest.raises(AssertionError, match="not an input"):
        Graph((), (total,)).verify()
    with pytest.raises(AssertionError, match="should have type"):
        Graph((x,), (Value(total.primitive, total.operands, TensorType(INT32, (3,))),)).verify()


def test_the_printer_lists_what_a_run_computes():
    x = placeholder(PAIR)
    assert repr(Graph((x,), (x * (constant([1, 2], INT32) + 1),))).splitlines() == [
        "graph(%0: int32[2]):",
        "  %1: int32[2] = Elementwise(expr=t0 = mul($0:int32, $1:int32)) of %0, constant int32[2]",
        "  return %1",
    ]
