"""`CompiledModel.run_into`. Calls are repeated, because the second one takes the native fast path."""

import pickle
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import MappingProxyType

import numpy as np
import pytest

import nnjit
from nnjit.tflite import custom_operator
from support import Input, Output, Subgraph, make_variable_handle, operator, random, write_model

SHAPE = (24, 24)
A, B = random((2, *SHAPE))
REPEATS = range(3)


def compile_graph(build_outputs, backend="native", **options):
    """`build_outputs` takes two inputs `a` and `b`, whose first size is dynamic, and returns outputs or effects."""
    a, b = (Input(x, name=name, signature=[-1, SHAPE[1]]) for x, name in ((A, "a"), (B, "b")))
    results = build_outputs(a, b)
    outputs = [x for x in results if isinstance(x, Input | Output)]
    data = write_model([a, b], outputs, [x for x in results if x not in outputs])
    return nnjit.load(data).compile(backend=backend, **options)


def apply(kind, *inputs, dtype="float32", name=None):
    return operator(kind, inputs, Output(dtype, name=name))


def build_sum_and_difference(a, b):
    return [apply("ADD", a, b, name="sum"), apply("SUB", a, b, name="difference")]


def build_with_host_operator(a, b):
    return [apply("TRANSPOSE", apply("Halve", a), [1, 0]), apply("MUL", a, b)]


def build_with_variable(build_outputs):
    """Adds to `a` the sum of all earlier values of `a`."""

    def build(a, b):
        initializer = Subgraph([], [], [operator("ASSIGN_VARIABLE", [make_variable_handle(), np.zeros_like(A)], [])])
        call_once = operator("CALL_ONCE", [], [], init_subgraph_index=initializer)
        total = apply("ADD", operator("READ_VARIABLE", [make_variable_handle()], Output("float32", SHAPE)), a)
        return [call_once, operator("ASSIGN_VARIABLE", [make_variable_handle(), total], []), *build_outputs(total, b)]

    return build


def build_positive_indices(a, b):
    return [apply("WHERE", apply("GREATER", a, b, dtype="bool"), dtype="int64"), apply("ADD", a, b)]


@pytest.fixture(autouse=True)
def _register_host_operator(monkeypatch):
    monkeypatch.setattr("nnjit.frontend.overrides.CUSTOM_OPERATORS", {})
    custom_operator("Halve")(lambda _, x: x / 2)


GRAPHS = {
    "elementwise": build_sum_and_difference,
    "swap": lambda a, b: [b, a],
    "transpose": lambda a, b: [apply("TRANSPOSE", a, [1, 0]), apply("REVERSE_V2", b, [0])],
    "product": lambda a, b: [apply("BATCH_MATMUL", a, b), apply("BATCH_MATMUL", b, a)],
    "chain": lambda a, b: [x := apply("TRANSPOSE", apply("BATCH_MATMUL", a, a), [1, 0]), apply("BATCH_MATMUL", x, b)],
    "slice_update": lambda a, b: [
        apply("DYNAMIC_UPDATE_SLICE", a, apply("SLICE", b, [0, 0], [1, 24]), [3, 0]),
        apply("BATCH_MATMUL", a, b),
    ],
    "one_result_twice": lambda a, b: [apply("ADD", a, b)] * 2,
    "two_stages": build_with_host_operator,
    "stateful": build_with_variable(build_sum_and_difference),
    "stateful_two_stages": build_with_variable(build_with_host_operator),
}


@pytest.mark.parametrize("graph", GRAPHS)
@pytest.mark.parametrize("positions", [(0, 1, 2, 3), (0, 1, 0, 1), (0, 1, 1, 0), (0, 1, 2, 0), (0, 0, 0, 1)], ids=str)
@pytest.mark.parametrize("step", [1, -2], ids=["contiguous", "strided"])
def test_any_aliasing_gives_the_result_of_separate_arrays(graph, positions, step, backend):
    compiled, separate = (compile_graph(GRAPHS[graph], backend) for _ in range(2))
    storage = random((4, SHAPE[0], SHAPE[1] * abs(step))) / 8
    for _ in REPEATS:
        arrays = [storage[position, :, ::step] for position in positions]
        expected = storage.copy()
        for position, result in zip(positions[2:], separate.run(*arrays[:2]), strict=True):
            expected[position, :, ::step] = result
        assert compiled.run_into(arrays[:2], arrays[2:]) is None
        np.testing.assert_array_equal(storage, expected)


def test_aliasing_and_shapes_may_change_between_runs():
    compiled, generator = (
        compile_graph(lambda a, b: [apply("REVERSE_V2", a, [0]), apply("SUB", a, b)]),
        np.random.default_rng(0),
    )
    for row_count in [24, 5, 40, 0, 5]:
        arrays = list(random((4, row_count, SHAPE[1])))
        for _ in range(30):
            (a, b), (x, y) = generator.integers(3, size=2), generator.permutation(4)[:2]
            expected = arrays[a][::-1].copy(), arrays[a] - arrays[b]
            compiled.run_into([arrays[a], arrays[b]], [arrays[x], arrays[y]])
            np.testing.assert_array_equal([arrays[x], arrays[y]], expected)


def test_arrays_are_passed_by_name_or_position_in_any_collection(backend):
    compiled = compile_graph(build_sum_and_difference, backend)
    collections = [
        lambda x, y: ({"b": B, "a": A}, {"difference": y, "sum": x}),
        lambda x, y: ({1: B, "a": A}, {1: y, 0: x}),
        lambda x, y: ((A, B), MappingProxyType({"sum": x, 1: y})),
        lambda x, y: ([np.asfortranarray(A), B], [np.ma.asarray(x), y]),
    ]
    for arrange in collections:
        for _ in REPEATS:
            x, y = np.zeros((2, *SHAPE), np.float32)
            compiled.run_into(*arrange(x, y))
            np.testing.assert_array_equal([x, y], [A + B, A - B])


def make_read_only(array):
    return np.broadcast_to(array, array.shape)


def shift(memory, element_count):
    return memory.ravel()[element_count:][: A.size].reshape(SHAPE)


@pytest.mark.parametrize(
    ("arrange", "message"),
    [
        (lambda m: ([m[0], B], [shift(m, 1), m[2]]), "output 0 overlaps input 0"),
        (lambda m: ([m[0], B], [shift(m, A.size - 1), m[2]]), "output 0 overlaps input 0"),
        (lambda m: ([m[0].T, B], [m[0], m[1]]), "output 0 overlaps input 0"),
        (lambda m: ([m[0], B], [m[0].T, m[1]]), "output 0 overlaps input 0"),
        (lambda m: ([m[0], m[0, :1]], [m[0], m[1]]), "output 0 overlaps input 1"),
        (lambda m: ([m[0, :1], B], [m[0], m[1]]), "output 0 overlaps input 0"),
        (lambda m: ([A, B], [m[1], m[1]]), "output 1 overlaps output 0"),
        (lambda m: ([m[0], B], [m[0], m[0]]), "output 1 overlaps output 0"),
        (lambda m: ([A, B], [m[0], np.lib.stride_tricks.as_strided(m[1], strides=(0, 4))]), "overlaps itself"),
        (lambda m: ([A, B], [m[0], m[1, 1:]]), r"output 1 must have shape \[24, 24\], not \[23, 24\]"),
        (lambda m: ([A, B], [m[0], m[1].ravel()]), r"output 1 must have shape \[24, 24\], not \[576\]"),
        (lambda m: ([A, B], [m[0], m[1].view(np.int32)]), "output 1 .* must have dtype float32, not int32"),
        (lambda m: ([A, B], [m[0], make_read_only(m[1])]), "output 1 .* is read-only"),
        (lambda m: ([A, B], [m[0], m[1].tolist()]), "output 1 .* must be a NumPy array of float32, not a list"),
        (lambda m: ([A, B], [m[0], None]), "output 1 .* must be a NumPy array"),
        (lambda m: ([A, B.astype(np.float64)], [m[0], m[1]]), "input 1 .* must have dtype float32"),
        (lambda m: ([A, B[:, 1:]], [m[0], m[1]]), "input 1 .* must have shape"),
        (lambda m: ([A, B], [m[0]]), "no array was given for output 1"),
        (lambda m: ([A, B], list(m)), "the model has 2 output.s., but 3 were given"),
        (lambda m: ({"a": A, "c": B}, [m[0], m[1]]), "the model has no input 'c'"),
        (lambda m: ({"a": A, 0: B}, [m[0], m[1]]), "input 0 was given twice"),
        (lambda m: ([A, B], m[:2]), "outputs must be a mapping or a list of arrays, not a ndarray"),
    ],
)
@pytest.mark.parametrize("graph", ["elementwise", "stateful", "stateful_two_stages"])
def test_invalid_arrays_are_rejected_and_nothing_changes(arrange, message, graph, backend):
    compiled, memory = compile_graph(GRAPHS[graph], backend), random((3, *SHAPE))
    other_compiled = compile_graph(GRAPHS[graph], backend)  # reading the state would remove the fast path
    for _ in REPEATS:
        other_compiled.run(memory[0], B)
        compiled.run_into([memory[0], B], [memory[0], memory[1]])
    expected_memory, expected_state = memory.copy(), other_compiled.read_state()
    with pytest.raises(nnjit.InputError, match=message):
        compiled.run_into(*arrange(memory))
    np.testing.assert_array_equal(memory, expected_memory)
    np.testing.assert_equal(compiled.read_state(), expected_state)


def test_interleaved_outputs_do_not_overlap(backend):
    memory = np.zeros((*SHAPE, 2), np.float32)
    compile_graph(build_sum_and_difference, backend).run_into([A, B], [memory[..., 0], memory[..., 1]])
    np.testing.assert_array_equal(memory, np.stack([A + B, A - B], axis=-1))


def test_failed_run_leaves_an_updated_input_unchanged(backend):
    def build(a, b):
        return [
            x := apply("ADD", a, a),
            apply("GATHER", x, apply("CAST", apply("SLICE", b, [0, 0], [1, 1]), dtype="int32")),
        ]

    compiled, a, row = compile_graph(build, backend), A.copy(), np.empty((1, 1, SHAPE[1]), np.float32)
    for _ in REPEATS:
        compiled.run_into([a, np.zeros_like(B)], [a, row])
    with pytest.raises(nnjit.InputError, match="GATHER"):
        compiled.run_into([a, np.full_like(B, 99)], [a, row])
    np.testing.assert_array_equal(a, A * 8)


def test_output_whose_size_depends_on_data_must_have_that_size(backend):
    compiled, a, total = compile_graph(build_with_variable(build_positive_indices), backend), A.copy(), 0
    for _ in REPEATS:
        total = total + a
        expected = np.argwhere(total > B)
        with pytest.raises(nnjit.InputError, match=rf"output 0 must have shape \[{len(expected)}, 2\], not \[1, 2\]"):
            compiled.run_into([a, B], [np.empty((1, 2), np.int64), a])
        compiled.run_into([a, B], [indices := np.empty(expected.shape, np.int64), a])
        np.testing.assert_array_equal(indices, expected)
        np.testing.assert_array_equal(a, total + B)


@pytest.mark.parametrize("graph", ["elementwise", "transpose", "slice_update", "stateful"])
@pytest.mark.parametrize("is_in_place", [False, True])
def test_repeated_run_allocates_no_array_and_runs_no_dispatcher(graph, is_in_place, monkeypatch):
    compiled, (a, b, x, y) = compile_graph(GRAPHS[graph]), random((4, *SHAPE))
    inputs, outputs = {"a": a, "b": b}, [a, b] if is_in_place else [x, y]
    compiled.run_into(inputs, outputs)
    monkeypatch.delattr("nnjit.dispatch.dispatcher.Dispatcher.run")
    reference_counts = list(map(sys.getrefcount, (a, b, x, y)))
    tracemalloc.start()
    for _ in range(20):
        compiled.run_into(inputs, outputs)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < A.nbytes / 2
    assert list(map(sys.getrefcount, (a, b, x, y))) == reference_counts


def test_run_and_run_into_share_the_state():
    compiled, total = compile_graph(build_with_variable(lambda total, _: [total])), np.zeros_like(A)
    output = np.empty_like(A)
    for _ in REPEATS:
        total += A
        np.testing.assert_array_equal(compiled.run(A, B)[0], total)
        total += B
        compiled.run_into([B, A], [output])
        np.testing.assert_array_equal(output, total)


def test_threads_update_their_own_arrays_at_once():
    compiled = compile_graph(lambda a, b: [apply("ADD", apply("TRANSPOSE", a, [1, 0]), b)])

    def update(increment):
        a, b = np.float32(np.arange(A.size).reshape(SHAPE)), np.full_like(B, increment)
        for _ in range(200):
            compiled.run_into([a, b], [a])
        return a.ravel() - np.arange(A.size)

    with ThreadPoolExecutor(4) as pool:
        assert [set(x) for x in pool.map(update, range(4))] == [{0}, {200}, {400}, {600}]


def test_run_into_pickles():
    x, y = np.empty((2, *SHAPE), np.float32)
    pickle.loads(pickle.dumps(compile_graph(build_sum_and_difference).run_into))([A, B], [x, y])
    np.testing.assert_array_equal([x, y], [A + B, A - B])
