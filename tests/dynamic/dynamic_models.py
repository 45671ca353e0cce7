"""Models whose input sizes vary, and a sweep that runs one compiled model on many sizes."""

import numpy as np
import pytest

import nnjit
from nnjit.dispatch.dispatcher import Dispatcher
from support import Constant, Input, Output, Subgraph, assert_same, make_output_like, operator, random, write_model
from support.writer import Tensor

# The first sizes are the likeliest to be taken for special cases, and the model is compiled for them.
SIZES = [(0, 2), (1, 1), (2, 0), (1, 4), (3, 5), (4, 2), (2, 3), (9, 17), (16, 8), (33, 6)]
SAVED_SIZES = 5, 7
MIN_VALID_COUNT = 5


def make_floats(*shape, **arguments):
    return Input(random(shape, **arguments))


def make_integers(*shape, low=0, high=9, dtype="int32"):
    return Input(random(shape, dtype, low, max(low, high)))


def make_quantized(*shape, dtype="int8", scale=0.05, zero_point=3):
    return Input(random(shape, dtype), scale=scale, zero_point=0 if dtype == "int16" else zero_point)


def make_weights(*shape):
    return Constant(random(shape, "float32", -0.5, 0.5))


def make_window_options(padding, stride, **options):
    return {"padding": padding, "stride_h": stride, "stride_w": stride, **options}


def apply(kind, *inputs, output=None, **options):
    """Apply a .tflite operator. `output` is a type or the outputs; by default, the result is like the first input."""
    outputs = make_output_like(inputs[0]) if output is None else Output(output) if isinstance(output, str) else output
    return operator(kind, inputs, outputs, **options)


def get_shape(x):
    return apply("SHAPE", x, output="int32", out_type="int32")


def get_size(x, axis):
    return apply("STRIDED_SLICE", get_shape(x), [axis], [axis + 1], [1], shrink_axis_mask=1)


def pack(*sizes):
    return apply("PACK", *sizes, output="int32", values_count=len(sizes))


def trace_subgraph(function, tensors):
    """Return the subgraph that `function` builds on parameters like `tensors`. It may also return effects."""
    parameters = [Input(np.zeros((), tensor.type)) for tensor in tensors]
    results = function(*parameters)
    return Subgraph(parameters, *_separate_effects(results))


def _separate_effects(results):
    results = results if isinstance(results, tuple | list) else [results]
    return [x for x in results if isinstance(x, Tensor)], [x for x in results if not isinstance(x, Tensor)]


def repeat_while(condition, body, *tensors, kind="WHILE"):
    tensors = [x if isinstance(x, Tensor) else Constant(x) for x in tensors]
    subgraphs = {"cond_subgraph_index": trace_subgraph(condition, tensors)}
    subgraphs["body_subgraph_index"] = trace_subgraph(body, tensors)
    return apply(kind, *tensors, output=list(map(make_output_like, tensors)), **subgraphs)


def collect_graph(outputs):
    """Return the subgraph that computes one tensor or a list of them, from all the Inputs that they depend on."""
    graph = Subgraph([], *_separate_effects(outputs))
    operands = [*(x for node in graph.operators for x in node.inputs), *graph.outputs]
    graph.inputs = list(dict.fromkeys(x for x in operands if isinstance(x, Input)))
    return graph


def find_dynamic_shapes(create_inputs):
    """Return `shapes` for `compile`, with None for each size that depends on the arguments of `create_inputs`."""
    shapes_by_input = zip(*([x.shape for x in create_inputs(*sizes)] for sizes in SIZES), strict=True)
    return {
        index: [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True)]
        for index, shapes in enumerate(shapes_by_input)
    }


class DynamicModel:
    """The .tflite model that `build(n, m)` describes. Its constants must not depend on the two sizes."""

    def __init__(self, build):
        self._build, graph = build, collect_graph(build(*SAVED_SIZES))
        self.shapes = find_dynamic_shapes(self.create_inputs)
        for tensor, shape in zip(graph.inputs, self.shapes.values(), strict=True):
            tensor.signature = [-1 if size is None else size for size in shape]
        self.content = write_model(graph.inputs, graph.outputs, graph.operators)

    def create_inputs(self, n, m):
        return [x.value for x in collect_graph(self._build(n, m)).inputs]

    def compile(self, **options):
        return nnjit.load(self.content).compile(**{"threads": 1, "cache": False} | options)


def sweep_sizes(compiled, reference, create_inputs, sizes=SIZES):
    """Assert that both give the same results. Sizes that the reference rejects must be an InputError."""
    valid_count = 0
    for n, m in sizes:
        inputs = create_inputs(n, m)
        try:
            expected = reference.run(*inputs)
        except nnjit.InputError:
            with pytest.raises(nnjit.InputError, match=r"\(operator \d+\)"):
                compiled.run(*inputs)
            continue
        assert_same(compiled.run(*inputs), expected, tolerance=1e-4)
        valid_count += 1
    assert valid_count >= min(MIN_VALID_COUNT, len(sizes)), "too few sizes are valid for the case to test anything"


def forbid_python_runs(monkeypatch):
    """Make any run fail that the native entry does not complete."""
    monkeypatch.setattr(Dispatcher, "run", lambda *_: pytest.fail("the run was dispatched in Python"))
