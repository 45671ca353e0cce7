"""Gathers, scatters, lookups and segments, against LiteRT's reference kernels."""

import numpy as np
import pytest

import nnjit
from support import Constant, Input, Output, check_operator, random, run_nnjit, write_operator_model

DEFAULT_KERNELS = "BUILTIN_WITHOUT_DEFAULT_DELEGATES"


@pytest.mark.parametrize("dtype", ["float32", "int8", "int16", "int64", "bool"])
@pytest.mark.parametrize("index_type", ["int16", "int32", "int64"])
def test_gather_types(dtype, index_type, backend):
    inputs = [Input(random((3, 5, 7), dtype)), Input(random((2, 3), index_type, 0, 4))]
    check_operator("GATHER", inputs, Output(dtype), backend, axis=1, tolerance=0)


@pytest.mark.parametrize(
    ("shape", "axis", "batch_dims"),
    [((), 0, 0), ((9,), -1, 0), ((0,), 1, 0), ((3, 2), 1, 1), ((3, 5, 2), 2, 1), ((3, 4, 2), 2, -1), ((3,), 1, 1)],
)
def test_gather_axes(shape, axis, batch_dims, backend):
    inputs = [Input(random((3, 4, 5))), Input(random(shape, "int32", 0, 2))]
    check_operator("GATHER", inputs, Output("float32"), backend, axis=axis, batch_dims=batch_dims, tolerance=0)


@pytest.mark.parametrize("indices", [3, [1, 3], [4, 2, 0], [4, 1], [[0, 1], [2, 3]], [2, 2], [0, 1, 3]])
def test_gather_by_constants(indices, backend):
    check_operator("GATHER", [Input(random((2, 5, 3))), indices], Output("float32"), backend, axis=1, tolerance=0)


def test_gather_of_strings(backend):
    words = Constant(np.array([b"a", b"", b"three"], object))
    check_operator("GATHER", [words, Input([2, 0, 1, 2])], Output("string"), backend)


@pytest.mark.parametrize("shape", [(1,), (3,), (4, 2), (2, 3, 3), (2, 1)])
@pytest.mark.parametrize(("dtype", "index_type"), [("float32", "int32"), ("uint8", "int64"), ("bool", "int16")])
def test_gather_nd(shape, dtype, index_type, backend):
    inputs = [Input(random((3, 4, 5), dtype)), Input(random(shape, index_type, 0, 2))]
    check_operator("GATHER_ND", inputs, Output(dtype), backend, tolerance=0)


@pytest.mark.parametrize("dtype", ["float32", "int8", "uint8", "int32", "int64", "bool"])
@pytest.mark.parametrize(("indices", "updates"), [((6, 1), (6, 4, 2)), ((2, 9, 3), (2, 9)), ((2,), (2,))])
def test_scatter_nd(dtype, indices, updates, backend):
    inputs = [Input(random(indices, "int32", 0, 1)), Input(random(updates, dtype)), [3, 4, 2]]
    check_operator("SCATTER_ND", inputs, Output(dtype), backend)


@pytest.mark.parametrize(
    ("indices", "shape", "values"),
    [(2, [4], 7), ([3, 1, 3], [5], [1, 2, 3]), ([[0, 1], [2, 0]], [3, 2], 9), ([[1, 0, 2]], [2, 1, 3], [4])],
)
@pytest.mark.parametrize("dtype", ["float32", "int8", "int64"])
def test_sparse_to_dense(indices, shape, values, dtype, backend):
    inputs = [Input(indices), shape, Input(values, dtype), Input(-1, dtype)]
    check_operator("SPARSE_TO_DENSE", inputs, Output(dtype), backend)


@pytest.mark.parametrize(("axis", "dtype"), [(-1, "float32"), (0, "int32"), (1, "uint8"), (2, "bool")])
def test_one_hot(axis, dtype, backend):
    inputs = [Input(random((2, 3), "int32", -1, 4)), 4, Input(1, dtype), Constant(0, dtype)]
    check_operator("ONE_HOT", inputs, Output(dtype), backend, axis=axis)


@pytest.mark.parametrize("dtype", ["float32", "int8", "int64"])
def test_diagonals(dtype, backend):
    check_operator("MATRIX_DIAG", [Input(random((2, 3), dtype))], Output(dtype), backend)
    for shape in [(2, 3, 3), (2, 3, 5), (2, 5, 3)]:
        inputs = [Input(random(shape, dtype)), Input(random((2, 3), dtype))]
        check_operator("MATRIX_SET_DIAG", inputs, Output(dtype), backend)


@pytest.mark.parametrize(("seq_dim", "batch_dim"), [(1, 0), (0, 2), (3, 1), (0, 1)])
def test_reverse_sequence(seq_dim, batch_dim, backend):
    inputs = [Input(random((4, 4, 4, 4))), Input([2, 4, 0, 3])]
    check_operator("REVERSE_SEQUENCE", inputs, Output("float32"), backend, seq_dim=seq_dim, batch_dim=batch_dim)


@pytest.mark.parametrize(
    ("table", "output"),
    [
        (Constant(random((5, 2, 3))), "float32"),
        (Constant(random((5, 3), "int8"), scale=0.1), "int8"),
        (Constant(random((5, 2, 3), "int8"), scale=0.1), "float32"),
        (Constant(random((5, 3), "uint8"), scale=0.1), "float32"),
        (Constant(random((5, 3), "int8"), scale=[0.1, 0.2, 0.3, 0.4, 0.5]), "float32"),
        (Constant(random((5, 4), "int8", -8, 7), "int4", scale=[0.1, 0.2, 0.3, 0.4, 0.5]), "float32"),
        (Constant(random((5, 4), "int8", -2, 1), "int2", scale=0.3), "float16"),
        (Constant(random((5, 64), "int8", -8, 7), "int4", scale=random((5, 2), "float16"), block_size=32), "float32"),
    ],
)
def test_embedding_lookup(table, output, backend):
    check_operator("EMBEDDING_LOOKUP", [Input([4, 0, 4, 2]), table], Output(output), backend, tolerance=0)


@pytest.mark.parametrize("combiner", ["SUM", "MEAN", "SQRTN"])
def test_embedding_lookup_sparse(combiner, backend):
    coordinates = Input([[0, 0, 0], [0, 0, 1], [1, 0, 0], [2, 1, 0], [2, 1, 3]])
    inputs = [Input([1, 3, 0, 3, 2]), coordinates, [3, 2, 4], Input(random((5,), low=0.5)), random((4, 3, 2))]
    check_operator("EMBEDDING_LOOKUP_SPARSE", inputs, Output("float32"), backend, combiner=combiner)


@pytest.mark.parametrize("count", [1, 4, 7])
@pytest.mark.parametrize("row", [(), (2, 3)])
def test_hashtable_lookup(count, row, backend):
    keys = np.arange(count, dtype=np.int32) * 3 - 4
    inputs = [Input(np.arange(-6, 17, dtype=np.int32)), keys, Input(random((count, *row)))]
    check_operator("HASHTABLE_LOOKUP", inputs, [Output("float32"), Output("uint8")], backend)


@pytest.mark.parametrize("row_bytes", [0, 1, 4, 12, 13, 28, 29, 60, 61, 124, 200])
def test_lsh_projection_of_every_length(row_bytes, backend):
    inputs = [random((3, 16)), Input(random((3, row_bytes), "uint8")), Input(random((3,)))]
    check_operator("LSH_PROJECTION", inputs, Output("int32"), backend, type="DENSE")


def test_sparse_lsh_projection(backend):
    inputs = [random((4, 5)), Input(random((6, 2), "int32"))]
    check_operator("LSH_PROJECTION", inputs, Output("int32"), backend, type="SPARSE")


@pytest.mark.parametrize("dtype", ["float32", "int32"])
@pytest.mark.parametrize("ids", [[0, 0, 1, 2, 2], [0, 0, 0, 0, 0], [0, 1, 2, 3, 4]])
def test_segment_sum(dtype, ids, backend):
    inputs = [Input(random((5, 3), dtype)), Input(ids)]
    check_operator("SEGMENT_SUM", inputs, Output(dtype), backend, kernels=DEFAULT_KERNELS)


@pytest.mark.parametrize("kind", ["SUM", "PROD", "MIN", "MAX"])
@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_unsorted_segments(kind, dtype, backend):
    inputs = [Input(random((2, 3, 5), dtype)), Input([[3, 0, -1], [0, 0, 1]]), 5]
    check_operator(f"UNSORTED_SEGMENT_{kind}", inputs, Output(dtype), backend)


@pytest.mark.parametrize(
    ("function", "dtype", "start"),
    [
        ("ADD", "float32", 1.5),
        ("ADD", "int8", 3),
        ("MUL", "int32", 2),
        ("MINIMUM", "uint8", 40),
        ("MAXIMUM", "float32", 1.7),
        ("ALL", "bool", True),
        ("ANY", "bool", False),
    ],
)
def test_reduce_window(function, dtype, start, backend):
    geometry = [np.array(sizes, np.int64) for sizes in ([1, 2, 2], [1, 2, 3], [1, 3, 1])]
    inputs = [Input(random((2, 7, 9), dtype)), Constant(start, dtype), *geometry]
    check_operator("REDUCE_WINDOW", inputs, Output(dtype), backend, reduce_function=function)


TABLE = random((3, 4))


@pytest.mark.parametrize(
    ("kind", "inputs", "options", "message"),
    [
        ("GATHER", [TABLE, Input([0, 3])], {}, r"index 3 is out of range \[0, 3\)"),
        ("GATHER", [TABLE, Input([-1])], {}, "index -1 "),
        ("GATHER", [TABLE, Input([2**32], "int64")], {}, "index 4294967296 "),
        ("GATHER", [Input(TABLE), [1, 2, 3]], {}, "index 3 "),
        ("GATHER", [Input(TABLE[:0]), Input([0])], {}, "index 0 "),
        ("GATHER_ND", [TABLE, Input([[0, 4]])], {}, r"index 4 is out of range for shape \[3, 4\]"),
        ("SCATTER_ND", [Input([[5]]), [1.0], [5]], {}, "index 5 "),
        ("SPARSE_TO_DENSE", [Input([-2]), [5], 1.0, 0.0], {}, "index -2 "),
        ("EMBEDDING_LOOKUP", [Input([7]), TABLE], {}, "index 7 "),
        ("REVERSE_SEQUENCE", [TABLE, Input([0, 5, 1])], {"seq_dim": 1}, "sequence length 5 "),
        ("SEGMENT_SUM", [TABLE, Input([0, 2, 2])], {}, "but 2 does not"),
        ("SEGMENT_SUM", [TABLE, Input([-1, 0, 0])], {}, "but -1 does not"),
        ("UNSORTED_SEGMENT_SUM", [TABLE, Input([0, 2, 1]), 2], {}, "segment id 2 "),
    ],
)
def test_indices_out_of_range_fail_the_run(kind, inputs, options, message, backend):
    model, values = write_operator_model(kind, inputs, Output("float32"), **options)
    with pytest.raises(nnjit.InputError, match=f"{kind} .*{message}"):
        run_nnjit(model, values, backend)
