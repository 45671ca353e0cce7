"""Text, JSON and NumPy inputs, and the assignment of sources to a model's inputs."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
from PIL import Image
from tool_models import make_accumulator_model, make_difference_model, make_echo_model, read_input, write_file

import nnjit
from nnjit.tools import Options
from nnjit.tools.inference.model_context import ModelContext
from support import Input, Output, Subgraph, operator, random, write_model

PIXELS = random((4, 6, 3), "uint8")


@pytest.mark.parametrize(
    "text",
    [
        "1 2.5 -3 4e1",
        "\ufeff1,2.5\r\n-3,4e1\r\n",
        "[[1, 2.5],\n [-3, 40]]",
        "# values\n1;2.5\n\n-3\t+40\n",
        '"1","2.5"\n"-3","40"',
    ],
)
def test_numbers_in_text(tmp_path, text):
    array = read_input(make_echo_model((None, 2)), write_file(tmp_path / "numbers.txt", text.encode()))
    np.testing.assert_array_equal(array, np.float32([[1, 2.5], [-3, 40]]), strict=True)


@pytest.mark.parametrize(
    ("name", "content", "dtype", "message"),
    [
        ("a.txt", b"1 2\n3 x", "float32", "line 2: 'x' is not a number"),
        ("a.txt", b"1,5;2,5", "float32", "line 1 may have commas inside numbers"),
        ("a.txt", b"1 2 3", "float32", r"3 values, but the shape \[\?, 2\] needs a multiple of 2"),
        ("a.csv", b"1,2\n#DIV/0!,4", "float32", "line 2: '#DIV/0!' is not a number"),
        ("a.csv", b"Readings\n1,2", "float32", "line 1: 'Readings' is not a number"),
        ("a.csv", b",2\n,4", "float32", "line 1 has an empty cell"),
        ("a.csv", b"1,2\n3,\n4,\n", "float32", "line 2 has an empty cell, in column 2"),
        ("a.tsv", b"1\t\t2\n3\t\t4", "float32", "line 1 has an empty cell, in column 2"),
        ("a.csv", b'"1,5","2,5"', "float32", "'1,5' is not a number"),
        ("a.txt", b"", "float32", "0 values"),
        ("a.txt", b"1 2.5", "int32", "2.5 cannot be stored as int32"),
        ("a.txt", b"1 256", "uint8", "256 cannot be stored as uint8"),
        ("a.txt", "1 2".encode("utf-16"), "float32", "not UTF-8"),
        ("a.bin", b"12345", "float32", "5 bytes are not a whole number of float32"),
        ("a.npy", b"text", "float32", "not a NumPy file"),
        ("a.npy", b"\x93NUMPY\1\0\2\0{ ", "float32", "NumPy cannot read the file"),
        ("a.json", b"[1, 2", "float32", "invalid JSON"),
        ("a.json", b"[[1, 2], [3]]", "float32", "lists of equal lengths"),
        ("a.json", b"[1, null]", "float32", "only numbers"),
        ("a.npz", b"PK\x03\x04cut", "float32", "NumPy cannot read the file"),
        ("a.wav", b"RIFF", "float32", "cannot decode the audio file"),
        ("a.jpg", b"", "float32", "not an image"),
    ],
)
def test_error_names_the_file_and_the_cause(tmp_path, name, content, dtype, message):
    with pytest.raises(nnjit.InputError, match=f"{name}, for input 'x': .*{message}"):
        read_input(make_echo_model((None, 2), dtype), write_file(tmp_path / name, content))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", '1, 2.5,\r\n"-3","40",\r\n,,\r\n'),
        ("a.csv", "1;2.5\n-3;40"),
        ("a.csv", "1\t2.5\n-3\t40"),
        ("a.tsv", "1\t2.5\t\n-3\t40\t\n"),
    ],
)
def test_tables(tmp_path, name, text):
    assert read_input(make_echo_model((None, 2)), write_file(tmp_path / name, text.encode())).tolist() == [
        [1, 2.5],
        [-3, 40],
    ]


def test_pickled_arrays_are_rejected(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}], object))
    with pytest.raises(nnjit.InputError, match="NumPy cannot read the file"):
        read_input(make_echo_model((1,)), tmp_path / "objects.npy")


def test_real_and_stored_values_of_a_quantised_input(tmp_path):
    model = make_echo_model((1, 2), "int8", scale=0.5, zero_point=10)
    assert read_input(model, "3,-4").tolist() == [[3, -4]]
    assert read_input(model, "3,-4", quantize=True).tolist() == [[16, 2]]
    assert read_input(model, np.array([3.0, 1000])).tolist() == [[16, 127]]
    assert read_input(model, write_file(tmp_path / "a.bin", b"\x03\xff")).tolist() == [[3, -1]]
    assert read_input(model, "zeros").tolist() == [[10, 10]]
    with pytest.raises(nnjit.InputError, match="--quantize"):
        read_input(model, "0.5,1")


def test_random_inputs_depend_on_seed_and_shape():
    model = make_echo_model((None, 3))
    first, repeated, other = (read_input(model, (), seed=seed, shapes={"x": (5, 3)}) for seed in (1, 1, 2))
    assert first.shape == (5, 3)
    assert (first == repeated).all() and (first != other).all()


def test_inputs_by_position_by_name_or_in_one_archive(tmp_path):
    np.savez(tmp_path / "both.npz", b=np.float32([3, 4]), a=np.float32([1, 2]))
    files = tmp_path / "both.npz", write_file(tmp_path / "both.json", b'{"b": [3, 4], "a": [1, 2]}')
    context = ModelContext(make_difference_model())
    for sources in (["1,2", "3,4"], ["a=1,2", "3,4"], ["1=3,4", "1,2"], {"b": "3,4", 0: "1,2"}, *files):
        assert [array.tolist() for array in context.read_inputs(sources).arrays] == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        (["1,2"], r"input 1 \('b'\) needs"),
        (["1,2"] * 3, "3 were given"),
        (["a=1,2", "0=1,2"], "given twice"),
        (["c=1,2"], "no input 'c'; its inputs are 'a', 'b'"),
        (["nowhere.npy", "zeros"], "nowhere.npy: No such file"),
    ],
)
def test_inputs_that_do_not_match(sources, message):
    with pytest.raises(nnjit.InputError, match=message):
        ModelContext(make_difference_model()).read_inputs(sources)


def test_signature_selects_the_subgraph(backend):
    x, y = (Input(np.zeros(1, np.float32), name=name) for name in "xy")
    negate = Subgraph([y], [operator("NEG", [y], Output("float32", name="negated"))])
    model = write_model([x], [operator("ABS", [x], Output("float32"))], signatures={"negate": negate})
    prediction = nnjit.tools.predict(model, "y=3", Options(signature="negate", backend=backend))
    assert prediction.outputs["negated"] == -3
    with pytest.raises(nnjit.InputError, match=r"no signature 'other'; its signatures are \['negate'\]"):
        ModelContext(model, Options(signature="other"))


TWO_ROWS = [
    ("a.csv", b"1,2,3\n4,5,6"),
    ("a.txt", b"1 2 3\n4 5 6"),
    ("a.txt", b"[[1, 2, 3], [4, 5, 6]]"),
    ("a.json", b"[[1,2,3],[4,5,6]]"),
    ("a.json", b'{"other": 0, "x": [[1, 2, 3], [4, 5, 6]]}'),
]


@pytest.mark.parametrize(("name", "content"), TWO_ROWS)
@pytest.mark.parametrize(("declared", "shape"), [((None, None), (2, 3)), ((1, 6), (1, 6)), ((2, 3, 1), (2, 3, 1))])
def test_rows_are_kept_or_merged(tmp_path, name, content, declared, shape):
    array = read_input(make_echo_model(declared), write_file(tmp_path / name, content))
    np.testing.assert_array_equal(array, np.arange(1, 7, dtype=np.float32).reshape(shape), strict=True)


@pytest.mark.parametrize(("name", "content"), TWO_ROWS)
@pytest.mark.parametrize("declared", [(1, 3, 2), (None, 2)])
def test_incompatible_row_length_is_rejected(tmp_path, name, content, declared):
    with pytest.raises(nnjit.InputError, match=r"values of shape \[2, 3\]"):
        read_input(make_echo_model(declared), write_file(tmp_path / name, content))


@pytest.mark.parametrize("content", [b"1\n2\n3\n4\n5\n6", b"1, 2, 3,\n4, 5, 6", b"1 2 3 4\n5 6"])
def test_column_and_wrapped_lines_are_one_vector(tmp_path, content):
    assert read_input(make_echo_model((None, None)), write_file(tmp_path / "a.txt", content)).tolist() == [
        [1, 2, 3, 4, 5, 6]
    ]


def test_json_booleans_and_infinity_strings(tmp_path):
    assert read_input(make_echo_model((2,), "bool"), write_file(tmp_path / "a.json", b"[true, false]")).tolist() == [
        True,
        False,
    ]
    assert read_input(make_echo_model((2,)), write_file(tmp_path / "a.json", b'[1, "-Infinity"]')).tolist() == [
        1,
        -np.inf,
    ]


def test_strings_from_json_are_saved_as_lines(tmp_path):
    x = Input(np.array([b"", b""], object), name="x")
    prediction = nnjit.tools.predict(write_model([x], [x]), write_file(tmp_path / "a.json", '["a b", "é"]'.encode()))
    prediction.save(tmp_path / "out.txt")
    assert (tmp_path / "out.txt").read_text("utf-8") == "a b\né\n"


def test_wide_integers_saturate():
    (narrow,), (wide,) = (nnjit.load(make_echo_model((2,), dtype)).inputs for dtype in ("int32", "int64"))
    assert nnjit.tools.quantize(np.float32([3e9, -3e9]), narrow).tolist() == [2**31 - 1, -(2**31)]
    assert nnjit.tools.quantize([1e30, -1e30], wide).tolist() == [2**63 - 1024, -(2**63)]


def test_python_objects_as_sources_and_options():
    array = read_input(make_echo_model((1, 4, 6, 3)), Image.fromarray(PIXELS), mean=np.array([1, 2, 3]), std=2)
    np.testing.assert_array_equal(array[0], (PIXELS - [1.0, 2, 3]) / 2)
    assert read_input(make_echo_model(()), np.float32(3)) == 3
    with pytest.raises(nnjit.InputError, match=r"input 'x': expected a path.* not a list"):
        read_input(make_echo_model((2,)), {"x": [1, 2]})


@pytest.mark.parametrize("invalid", [{"task": "class"}, {"top": -1}, {"seed": -1}, {"landmark_values": 1}])
def test_options_out_of_range(invalid):
    with pytest.raises(nnjit.InputError, match=f"{next(iter(invalid))} must be"):
        Options(**invalid)


@pytest.mark.parametrize("name", ["only_a.npz", "only_a.json", "list.json"])
def test_one_array_is_not_used_for_several_inputs(tmp_path, name):
    np.savez(tmp_path / "only_a.npz", a=np.float32([1, 2]))
    write_file(tmp_path / "only_a.json", b'{"a": [1, 2]}')
    write_file(tmp_path / "list.json", b"[1, 2]")
    with pytest.raises(nnjit.InputError, match="input's name"):
        ModelContext(make_difference_model()).read_inputs(tmp_path / name)


def test_strings_are_split_only_at_line_ends(tmp_path):
    x = Input(np.array([b"", b""], object), name="x")
    path = write_file(tmp_path / "a.txt", "a\u2028b\r\nc\x0cd\n".encode())
    assert read_input(write_model([x], [x]), path).tolist() == ["a\u2028b", "c\x0cd"]


def test_random_inputs_differ_from_each_other_and_are_valid_indices():
    a, b = ModelContext(make_difference_model()).read_inputs().arrays
    assert (a != b).all()
    assert set(read_input(make_echo_model((100,), "int32"), "random")) == {0, 1}


def test_per_channel_quantization_along_the_first_axis():
    info = nnjit.TensorInfo("x", np.dtype("int8"), (2, 2), nnjit.Quantization((1.0, 0.5), (0, 10), axis=0))
    stored = nnjit.tools.quantize([[1, 2], [1, 2]], info)
    assert stored.tolist() == [[1, 2], [12, 14]]
    assert nnjit.tools.dequantize(stored, info).tolist() == [[1, 2], [1, 2]]


def test_concurrent_calls_do_not_share_state(monkeypatch):
    predictor, barrier = nnjit.tools.Predictor(make_accumulator_model(1)), threading.Barrier(2)
    reset = nnjit.CompiledModel.reset

    def reset_and_wait(compiled):
        reset(compiled)
        with suppress(threading.BrokenBarrierError):
            barrier.wait(timeout=0.2)  # both calls arrive only if neither holds a lock

    monkeypatch.setattr(nnjit.CompiledModel, "reset", reset_and_wait)
    with ThreadPoolExecutor(2) as pool:
        assert [prediction.outputs["total"].item() for prediction in pool.map(predictor, ["1", "2"])] == [1, 2]
