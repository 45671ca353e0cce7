"""One compilation of each .tflite operator serves every size."""

import pytest
from dynamic_models import (
    SAVED_SIZES,
    DynamicModel,
    apply,
    collect_graph,
    make_floats,
    make_integers,
    make_weights,
    sweep_sizes,
)
from dynamic_networks import NETWORKS
from dynamic_tflite_cases import CASES

from nnjit.tflite import operators  # noqa: F401 - fills the registry
from nnjit.tflite.registry import OPERATOR_REGISTRY

WITHOUT_DYNAMIC_INPUTS = {"CALL_ONCE", "DENSIFY", "HASHTABLE", "STABLEHLO_IOTA", "STABLEHLO_RNG_BIT_GENERATOR"}
CONTROL_FLOW = {"IF", "WHILE", "STABLEHLO_CASE", "STABLEHLO_WHILE", "STABLEHLO_COMPOSITE"}  # see the tests of loops
VARIABLES = {"VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE"}  # likewise


@pytest.mark.parametrize("name", CASES)
def test_one_compilation_serves_every_size(name, compilations):
    model = DynamicModel(CASES[name])
    sweep_sizes(model.compile(), model.compile(backend="reference"), model.create_inputs)
    assert len(compilations) == 1


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("build", NETWORKS)
def test_one_compilation_of_a_network_serves_every_size(build, threads, compilations):
    model = DynamicModel(build)
    sweep_sizes(model.compile(threads=threads), model.compile(backend="reference"), model.create_inputs)
    assert len(compilations) == 1


def build_experts(n, m):
    routes = make_floats(1, n, 2), make_integers(1, n, 2, high=2)
    projections = make_weights(6, 3, 1, 4), make_weights(6, 3, 1, 4), make_weights(4, 3, 1, 6), make_weights(1, 1, 1, 3)
    sizes = {"num_experts": 3, "num_active_experts": 2, "model_dim": 4, "hidden_dim": 6}
    return apply("moe", make_floats(1, n, 4), *routes, *projections, weight_type="fp32", **sizes)


def test_experts_are_compiled_for_few_and_for_many_tokens(compilations):
    model = DynamicModel(build_experts)
    sweep_sizes(model.compile(), model.compile(backend="reference"), model.create_inputs)
    assert len(compilations) == 2


def test_every_operator_has_a_case():
    cases = [*CASES.values(), build_experts]
    covered = {node.kind for build in cases for node in collect_graph(build(*SAVED_SIZES)).operators}
    compiled = {name for name, spec in OPERATOR_REGISTRY.items() if spec.lower}
    assert compiled - covered == WITHOUT_DYNAMIC_INPUTS | CONTROL_FLOW | VARIABLES
