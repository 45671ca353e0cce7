"""No pass changes a result, for any target. NumPy evaluates the graphs, so no kernel takes part."""

from hypothesis import strategies as st

from fuzzing.harness import fuzz
from fuzzing.networks import draw_network
from fuzzing.sampler import make_strategy
from nnjit.artifact.target import ISA_LEVELS, Target
from nnjit.artifact.weights import WeightStore
from nnjit.compiler.llvm.isa import select_isa
from nnjit.compiler.passes import PASSES, PassContext
from nnjit.jit.cache import Cache
from support import assert_same

TARGETS = [Target(architecture, isa) for architecture, levels in ISA_LEVELS.items() for isa in levels]


@fuzz(40, False, case=make_strategy(draw_network, max_length=5), target=st.sampled_from(TARGETS))
def test_each_pass_keeps_the_results(case, target):
    graph, (inputs,), context = (
        case.graph,
        case.input_sets,
        PassContext(select_isa(target), WeightStore(Cache(None), "")),
    )
    expected = graph.evaluate(inputs)
    for graph_pass in PASSES:
        before, graph = graph, graph_pass(graph, context)
        if graph is not before:
            graph.verify()
            assert_same(graph.evaluate(inputs), expected, tolerance=0)
