"""The pass manager runs, verifies, times and dumps each pass."""

import re

import pytest

from nnjit import prims
from nnjit.artifact.weights import WeightStore
from nnjit.compiler.llvm.isa import Isa
from nnjit.compiler.passes.manager import PassContext, run_passes
from nnjit.ir import INT32, Graph, TensorType, Value, placeholder
from nnjit.jit.cache import Cache

X = placeholder(TensorType(INT32, (3, 2)))
GRAPH = Graph((X,), (X + 1,))


@pytest.fixture
def context():
    return PassContext(Isa(), WeightStore(Cache(None), ""))


def keep_graph(graph, context):
    return graph


def negate_outputs(graph, context):
    return Graph(graph.inputs, tuple(-x for x in graph.outputs))


def change_output_type(graph, context):
    return Graph(graph.inputs, (graph.outputs[0].cast("int8"),))


def read_unknown_input(graph, context):
    return Graph(graph.inputs, (placeholder(X.type) + 1,))


def declare_wrong_type(graph, context):
    narrow = graph.outputs[0].cast("int8")
    return Graph(graph.inputs, (Value(narrow.primitive, narrow.operands, X.type),))


@pytest.mark.parametrize("faulty_pass", [change_output_type, read_unknown_input, declare_wrong_type])
def test_verification_names_the_faulty_pass(faulty_pass, context, monkeypatch):
    with pytest.raises(AssertionError, match=f"after the pass {faulty_pass.__name__}: "):
        run_passes([keep_graph, faulty_pass, keep_graph], GRAPH, context)
    monkeypatch.delenv("NNJIT_VERIFY")
    run_passes([faulty_pass], GRAPH, context)


def test_each_pass_is_timed(context, monkeypatch):
    clock = iter([0.0, 1.0, 10.0, 12.0, 20.0, 24.0])
    with monkeypatch.context() as patch:
        patch.setattr("time.perf_counter", clock.__next__)
        run_passes([keep_graph, negate_outputs, keep_graph], GRAPH, context)
    assert context.seconds_by_pass == {"keep_graph": 5, "negate_outputs": 2}


def test_each_pass_is_dumped_on_request(context, monkeypatch, capsys):
    run_passes([negate_outputs], GRAPH, context)
    assert not capsys.readouterr().err
    monkeypatch.setenv("NNJIT_DUMP_PASSES", "1")
    result = run_passes([keep_graph, negate_outputs], GRAPH, context)
    dump = re.sub(r"[\d.]+ ms", "time", capsys.readouterr().err)
    assert dump == f"// after keep_graph (time)\nunchanged\n// after negate_outputs (time)\n{result}\n"


def test_passes_run_on_the_body_of_a_loop(context):
    _, (rows,) = prims.loop(lambda _, elements: ([], [elements[0] + 1]), [], [X])
    result = run_passes([negate_outputs], Graph((X,), (rows,)), context)
    assert result.evaluate([prims.full(X.shape, 4, INT32).read()])[0].tolist() == [[5, 5]] * 3
