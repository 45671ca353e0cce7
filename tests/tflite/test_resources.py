"""Resource variables, CALL_ONCE and hash tables."""

import numpy as np
import pytest

import nnjit
from support import (
    Constant,
    Input,
    Output,
    Subgraph,
    Variable,
    check_model,
    make_variable_handle,
    operator,
    random,
    run_nnjit,
    write_model,
    write_operator_model,
)


def call_once(*effects):
    return operator("CALL_ONCE", [], [], init_subgraph_index=Subgraph([], [], effects))


def write_delay_model(dtype="float32"):
    """Return a model whose output is its input of the previous run, and an input."""
    x = Input(random((2, 3), dtype))
    first = call_once(operator("ASSIGN_VARIABLE", [make_variable_handle(), np.ones((2, 3), dtype)], []))
    variable = make_variable_handle()
    previous = operator("READ_VARIABLE", [variable], Output(dtype, (2, 3)))
    return write_model([x], [previous], [first, operator("ASSIGN_VARIABLE", [variable, x], [])]), x.value


@pytest.mark.parametrize("dtype", ["float32", "int8", "int64", "bool"])
@pytest.mark.parametrize("runs", [1, 2])
def test_variables_keep_their_value(backend, dtype, runs):
    model, x = write_delay_model(dtype)
    check_model(model, [x], backend, runs=runs)


def test_variables_need_no_host_operators():
    program = nnjit.load(write_delay_model()[0]).program
    assert all(step.lower for part in (program, *program.setup) for step in part.operators)


def test_reset_reinitializes(backend):
    model, x = write_delay_model()
    compiled = nnjit.load(model).compile(backend=backend)
    compiled.run(x)
    np.testing.assert_array_equal(compiled.run(x)[0], x)
    compiled.reset()
    np.testing.assert_array_equal(compiled.run(x)[0], np.ones_like(x))


def test_reading_an_unset_variable(backend):
    model = write_model([], [operator("READ_VARIABLE", [make_variable_handle()], Output("float32"))])
    with pytest.raises(nnjit.Error, match=r"READ_VARIABLE \(operator 1\).*is read before initialization"):
        nnjit.load(model).compile(backend=backend).run()


WORDS = np.array([b"one", b"", b"three", b"one"], object)
NUMBERS = np.array([1, 0, 3, 1], np.int64)


@pytest.mark.parametrize(
    ("keys", "values", "queries", "default"),
    [
        (WORDS, NUMBERS + np.arange(4), np.array([[b"three", b"two"], [b"one", b""]], object), np.int64([-1])),
        (NUMBERS, np.array([b"a", b"b", b"c", b"d"], object), np.int64([3, 7, 1]), np.array([b"?"], object)),
    ],
)
def test_hash_tables(backend, keys, values, queries, default):
    keys, values, queries = Constant(keys), Constant(values), Input(queries)

    def make_table_handle():
        return operator(
            "HASHTABLE", [], Output("resource", [1]), table_id=7, key_dtype=keys.type, value_dtype=values.type
        )

    first = call_once(operator("HASHTABLE_IMPORT", [make_table_handle(), keys, values], []))
    results = operator("HASHTABLE_FIND", [make_table_handle(), queries, default], Output(values.type))
    size = operator("HASHTABLE_SIZE", [make_table_handle()], Output("int64"))
    check_model(write_model([queries], [results, size], [first]), [queries.value], backend, kernels="BUILTIN")


def test_operator_that_writes_a_variable_tensor(backend):
    x, total = Input([1.0, 2.0]), Variable("float32", (2,))
    updated = operator("ADD", [x, total], Output("float32"))
    writes = operator("ABS", [updated], total)
    (_, result) = check_model(write_model([x], [updated, writes]), [x.value], backend, runs=3)
    assert result.tolist() == [3, 6]


def test_variable_tensor_as_a_shape_is_rejected(backend):
    model = write_operator_model("RESHAPE", [Input([1.0]), Variable("int32", (1,))], Output("float32"))
    with pytest.raises(nnjit.UnsupportedError, match=r"RESHAPE.*cannot be a variable tensor"):
        run_nnjit(*model, backend)
