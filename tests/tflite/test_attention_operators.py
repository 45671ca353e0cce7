"""The `odml.*` custom operators, against the kernels in LiteRT's wheel."""

import numpy as np
import pytest
from ai_edge_litert import interpreter as litert
from ai_edge_litert import pywrap_genai_ops

import nnjit
from support import Input, Output, assert_same, check_operator, random, write_operator_model
from support.compare import invoke

ATTENTION = "odml.scaled_dot_product_attention"


def check_runs(model, runs, backend):
    """Compare nnjit with LiteRT's generative kernels on each list of inputs in turn. Return the compiled model."""
    interpreter = litert.InterpreterWithCustomOps(
        [pywrap_genai_ops.GenAIOpsRegisterer],
        model_content=model,
        experimental_op_resolver_type=litert.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    )
    interpreter.allocate_tensors()
    compiled = nnjit.load(model).compile(threads=1, backend=backend)
    for inputs in runs:
        assert_same(compiled.run(*inputs), invoke(interpreter, inputs))
    return compiled


def make_attention_inputs(batch, key_heads):
    shapes = [(batch, 3, 4, 8), (batch, 7, key_heads, 8), (batch, 7, key_heads, 8)]
    mask = np.where(np.tri(3, 7, 2), 0, -np.inf).astype("f")[None, None]
    return [*(Input(random(shape, seed=seed)) for seed, shape in enumerate(shapes)), Input(mask)]


@pytest.mark.parametrize("options", [{}, {"scale": 0.25}, {"logit_cap": 1.5}])
@pytest.mark.parametrize(("batch", "key_heads", "input_count"), [(2, 4, 4), (2, 2, 4), (1, 1, 4), (1, 2, 3)])
def test_attention_agrees_with_xnnpack(backend, batch, key_heads, input_count, options):
    inputs = make_attention_inputs(batch, key_heads)[:input_count]
    check_operator(ATTENTION, inputs, Output("float32", inputs[0].shape), backend, kernels="AUTO", **options)


def test_attention_agrees_with_the_generative_kernel(backend):
    """With several key heads, that kernel gives results outside the range of the values, so it is no oracle."""
    inputs = make_attention_inputs(1, 1)
    model, arrays = write_operator_model(ATTENTION, inputs, Output("float32", inputs[0].shape))
    check_runs(model, [arrays], backend)


def test_external_kv_cache(backend):
    caches, entries = ([random((1, length, 2, 4), seed=seed) for seed in range(2)] for length in (8, 4))
    runs = [[*caches, np.array(positions, "i"), *entries] for positions in ([4, 5, 6, 7], [1, 3, 3, 6], [2, 3, 0, 9])]
    outputs = [Output("float32", x.shape) for x in caches]
    model, _ = write_operator_model("odml.update_external_kv_cache", list(map(Input, runs[0])), outputs)
    compiled = check_runs(model, runs, backend)
    with pytest.raises(nnjit.InputError, match="position 8 is out of range"):
        compiled.run(*caches, np.arange(5, 9, dtype="i"), *entries)


def test_internal_kv_cache_evicts_its_oldest_entries(backend):
    runs = [
        [np.arange(first, first + 2), *(random((1, 2, 2, 4), seed=first + seed) for seed in (0, 100))]
        for first in (0, 2, 3, 4, 6, 5, 10, 15)
    ]
    outputs = [Output("float32", (1, 5, 2, 4)) for _ in range(2)]
    options = {"kv_cache_max": 5, "num_layers": 2, "layer_index": 1}
    model, _ = write_operator_model("odml.update_kv_cache", list(map(Input, runs[0])), outputs, **options)
    compiled = check_runs(model, runs, backend)
    with pytest.raises(nnjit.InputError, match="position 0 precedes the oldest entry"):
        compiled.run(*runs[0])
    compiled.reset()
    assert not compiled.run(*runs[0])[0][:, 2:].any()


def test_internal_kv_cache_moves_entries_only_to_evict():
    entries = random((1, 1, 2, 4))
    outputs = [Output("float32", (1, 64, 2, 4)) for _ in range(2)]
    inputs = [Input(np.arange(1)), Input(entries), Input(entries)]
    model, _ = write_operator_model("odml.update_kv_cache", inputs, outputs, kv_cache_max=64)
    compiled = nnjit.load(model).compile()

    def count_gathered_elements(position):
        steps = compiled.explain(np.array([position]), entries, entries).steps
        return sum(np.prod(step.shape) for step in steps if step.kernel == "gather")

    assert count_gathered_elements(63) == 0
    assert count_gathered_elements(64) == 2 * 63 * entries.size
