"""What each pass rewrites. `fuzzing/test_random_passes.py` checks on random graphs that none changes a result."""

import numpy as np
import pytest

from nnjit import prims
from nnjit.artifact.target import Target
from nnjit.artifact.weights import WeightStore
from nnjit.compiler import passes
from nnjit.compiler.llvm.isa import select_isa
from nnjit.ir import FLOAT32, INT8, INT16, INT32, UINT8, Graph, TensorType, constant, placeholder
from nnjit.ir.symbolic import SymbolKind, SymbolScope, divide_exactly
from nnjit.jit.cache import Cache
from nnjit.prims.contractions import Contraction
from support import assert_same, random

AVX2, VNNI, DOTPROD = Target("x86_64", "avx2"), Target("x86_64", "avxvnni"), Target("aarch64", "dotprod")
IMAGE = random((1, 6, 7, 4), INT8)
WEIGHTS = constant(random((5, 1, 1, 4), INT8))


def create_context(target=AVX2):
    return passes.PassContext(select_isa(target), WeightStore(Cache(None), ""))


def run_pass(graph_pass, function, *arrays, target=AVX2):
    """Return the graph of `function` after the pass, having checked that its results are unchanged."""
    inputs = tuple(placeholder(TensorType(x.dtype, x.shape)) for x in arrays)
    before = Graph(inputs, tuple(function(*inputs)))
    after = graph_pass(before, create_context(target))
    after.verify()
    assert_same(after.evaluate(arrays), before.evaluate(arrays))
    return after


def list_primitives(graph):
    return [type(value.primitive).__name__ for value in graph.values]


def find_contractions(graph):
    return [value for value in graph.values if isinstance(value.primitive, Contraction)]


def test_softmax_is_decomposed():
    graph = run_pass(passes.decompose_softmax, lambda x: [prims.softmax(x)], random((3, 9), low=-200, high=200))
    assert set(list_primitives(graph)) == {"Reduce", "Elementwise"}


def pad_rows(x, fill):
    return prims.pad(x, [(0, 0), (1, 2), (0, 0), (0, 0)], fill)


def replace_third_row(x):
    rows = prims.slice_axis(x, 1, 0, 2), prims.full((1, 1, 7, 4), 9, INT8), prims.slice_axis(x, 1, 3, None)
    return prims.concatenate(rows, 1)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: pad_rows(pad_rows(x, 3), 3), ["Pad"]),
        (lambda x: pad_rows(pad_rows(x, 3), 4), ["Pad", "Pad"]),
        (lambda x: prims.window_reduce(x, "add", (6, 7)), ["Reduce"]),
        (lambda x: prims.window_reduce(x, "add", (5, 6)), ["WindowReduce", "WindowReduce"]),
        (lambda x: prims.window_reduce(x, "max", (2, 2)), ["WindowReduce"]),
        (lambda x: prims.reshape(x, (42, 4)) + 1 - 2, ["View", "Elementwise", "Elementwise", "View"]),
        (replace_third_row, ["UpdateSlice"]),
    ],
)
def test_canonical_forms(function, expected):
    assert list_primitives(run_pass(passes.canonicalize, lambda x: [function(x)], IMAGE)) == expected


def test_only_equal_computations_are_merged():
    def compute(x):
        return [(x + constant([n] * 4, INT8)) * 3 for n in (1, 1, 2)]

    first, second, third = run_pass(passes.eliminate_common_subexpressions, compute, IMAGE).outputs
    assert first is second is not third


def test_symbolic_columns_are_padded_to_whole_panels():
    scope = SymbolScope()
    x = placeholder(TensorType(FLOAT32, (1, 2, scope.create_symbol(SymbolKind.INPUT, 9, 3).dim, 4)))
    before = Graph((x,), (prims.matmul(x, x),))
    scope.is_tracing = False
    after = passes.pad_symbolic_columns(before, create_context())
    assert after.outputs[0].type == before.outputs[0].type
    assert divide_exactly(find_contractions(after)[0].shape[3], 16) is not None


@pytest.mark.parametrize(("target", "expected"), [(VNNI, UINT8), (DOTPROD, INT8)])
@pytest.mark.parametrize("dtype", [INT8, UINT8])
def test_activations_take_the_signedness_of_the_dot_product(target, dtype, expected):
    def compute(x):
        pooled = prims.window_reduce(pad_rows(x ^ 5, 7), "max", (2, 2))
        return [prims.convolution(pooled, WEIGHTS, zero_point=7), pooled]

    graph = run_pass(passes.unify_signedness, compute, IMAGE.view(dtype), target=target)
    assert [x.operands[0].dtype for x in find_contractions(graph)] == [expected]


@pytest.mark.parametrize(("target", "expected"), [(AVX2, INT16), (DOTPROD, INT8)])
def test_a_legal_product_has_no_zero_point_and_operands_that_the_processor_multiplies(target, expected):
    graph = run_pass(
        passes.legalize_contractions, lambda x: [prims.convolution(x, WEIGHTS, zero_point=-9)], IMAGE, target=target
    )
    assert [(x.primitive.zero_point, x.operands[0].dtype) for x in find_contractions(graph)] == [(0, expected)]


@pytest.mark.parametrize(("depth", "part_count"), [(1, 1), (200, 2), (300, 4)])
def test_int64_sums_are_split_into_parts_that_fit_int32(depth, part_count):
    extreme = np.full((1, 1, 1, depth), -(2**15), INT16)
    graph = run_pass(passes.legalize_contractions, lambda x: [prims.convolution(x, constant(extreme))], extreme)
    assert [x.dtype for x in find_contractions(graph)] == [INT32] * part_count


def test_only_a_gather_by_known_indices_becomes_an_index_map():
    def compute(x, indices):
        return [prims.gather(x, constant([-1, 2, 2, 99], INT32), 1), prims.gather(x, indices, 2)]

    graph = run_pass(passes.use_index_maps, compute, IMAGE, np.int32([1, 0]))
    assert list_primitives(graph) == ["IndexMap", "Gather"]


def test_a_widened_tensor_is_recomputed_for_each_reader():
    def compute(x):
        wide = x.cast(INT32) - 3
        return [wide * 2, wide >> 1]

    graph = run_pass(passes.rematerialize_widening, compute, IMAGE)
    assert all(count == 1 for value, count in graph.use_counts.items() if value.dtype == INT32)


def test_elementwise_chains_fuse_into_their_producer():
    def compute(x):
        return [prims.maximum(prims.convolution(x * 2 + 1, WEIGHTS.cast(FLOAT32)) - 3, 0)]

    assert list_primitives(run_pass(passes.fuse_elementwise, compute, IMAGE.astype(FLOAT32))) == [
        "Elementwise",
        "Fused",
    ]


def test_a_value_that_is_broadcast_or_is_an_output_is_not_fused():
    def compute(x, row):
        shared = x + 1
        return [shared, shared * prims.sqrt(abs(row))]

    graph = run_pass(passes.fuse_elementwise, compute, random((3, 4)), random((4,)))
    assert [x.shape for x in graph.values] == [(3, 4), (4,), (3, 4)]
